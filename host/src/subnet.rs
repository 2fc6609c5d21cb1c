//! Drives the SA client of one InfiniBand port.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_cm_id::IdKey;
use ibcm_mad::port::{MadAddress, MadPort, PortState};
use ibcm_mad::{AddressVector, Lid, Pkey, Qpn};
use ibcm_sa_client::{Answer, SaClient, SaError, Settings};
use parking_lot::Mutex;

use crate::port::Port;

/// Nothing tells us that the port's LID or SM has changed, so we look this often while it matters.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Subnet {
    pub mads: Arc<dyn MadPort>,
    state: Mutex<State>,
}

struct State {
    client: SaClient<IdKey>,
    looked: Instant,
}

impl Subnet {
    pub fn new(mads: Arc<dyn MadPort>, settings: Settings) -> Self {
        let client = SaClient::new(settings, rand::random());
        Self { mads, state: Mutex::new(State { client, looked: Instant::now() }) }
    }

    /// Runs a call on the client, and sends what it caused. A failure to send counts as a loss.
    pub fn with<R>(&self, call: impl FnOnce(&mut SaClient<IdKey>, Instant) -> R) -> R {
        let client = &mut self.state.lock().client;
        let result = call(client, Instant::now());
        while let Some(mad) = client.poll_transmit() {
            self.mads
                .send(&mad)
                .unwrap_or_else(|cause| tracing::debug!("an SA MAD was not sent: {cause}"));
        }
        result
    }

    /// Tells the client where the port and its SM are now.
    pub fn look(&self, port: &Port) {
        let status = port.tables().status().ok();
        let sa = status
            .filter(|status| status.state == PortState::Active && status.sm_lid != Lid(0))
            .map(|status| {
                let vector = AddressVector {
                    lid: status.sm_lid,
                    service_level: status.sm_service_level,
                    ..AddressVector::default()
                };
                MadAddress {
                    vector,
                    qpn: Qpn::GENERAL_SERVICES,
                    pkey_index: port.pkey_index(Pkey::DEFAULT).unwrap_or(0),
                }
            });
        self.with(|client, now| {
            client.set_port(now, status.map_or(Lid(0), |status| status.lid), sa)
        });
        self.state.lock().looked = Instant::now();
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.client.next_deadline().into_iter().chain(state.next_look()).min()
    }

    /// Does what is due, and takes the answers that are ready.
    pub fn tend(&self, port: &Port) -> Vec<(IdKey, Result<Answer, SaError>)> {
        if self.state.lock().next_look().is_some_and(|due| due <= Instant::now()) {
            self.look(port);
        }
        self.with(|client, now| {
            client.handle_timers(now);
            while client.poll_event().is_some() {}
            std::iter::from_fn(|| client.poll_answer()).collect()
        })
    }
}

impl State {
    fn next_look(&self) -> Option<Instant> {
        self.client.wants_port_polled().then(|| self.looked + LOOK_INTERVAL)
    }
}
