//! The host that lives in a broker.

mod calls;
mod leased_ports;
mod line;
mod receiving;
mod taps;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ibcm_cm_core::PortId;
use ibcm_datapath::Device;
use ibcm_host::addr::Hosts;
use ibcm_host::{Devices, LocalHost, Settings};
use ibcm_mad::port::PortTables;
use ibcm_sys::{Mutex, Poller};
use line::Line;
use taps::Taps;

use crate::protocol::{FromBroker, LONGEST_FROM_BROKER};
use crate::socket::{Inbox, Visit};
use crate::{About, Error, Result, ServedPort, Slot};

/// How long a call waits for a broker that is stopped or restarting.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

const PACKETS_PER_READ: usize = 8;

type Lent = (Device, Arc<dyn PortTables>);

/// The devices of a [`Server`](crate::Server), for clients in its process.
#[derive(Clone)]
pub struct Lender {
    ports: HashMap<PortId, Lent>,
    _kept: Option<Arc<dyn Send + Sync>>,
}

impl Lender {
    pub(crate) fn new(ports: HashMap<PortId, Lent>) -> Self {
        Self { ports, _kept: None }
    }

    /// Has its clients keep something alive, such as the server's thread.
    pub(crate) fn keeping(self, kept: impl Send + Sync + 'static) -> Self {
        Self { _kept: Some(Arc::new(kept)), ..self }
    }
}

/// The ports of a broker, as one of its clients has them.
pub struct Client {
    line: Arc<Line>,
    hosts: Hosts,
    /// The ports as this process sees them: it opens their devices, and notices when they change.
    /// On RoCE it finds the paths too, as the kernel has all the answers. A lender takes its place.
    own: Option<LocalHost>,
    taps: Option<Taps>,
    inbox: Mutex<Inbox<PACKETS_PER_READ>>,
    /// Last, as it may wait for the line to close.
    lender: Option<Lender>,
}

/// Which of a broker's ports a client asks for.
#[derive(Clone)]
struct Wish {
    /// `None` for a lender's, whatever they are.
    devices: Option<Devices>,
    beside_kernel: bool,
}

impl Wish {
    fn among(&self, broker: &About) -> Vec<ServedPort> {
        let is_wanted = |served: &&ServedPort| match (&self.devices, served.name.parse()) {
            (None, _) => true,
            (Some(devices), Ok(Devices::Hardware { name, port: Some(port) })) => {
                devices.has(&name, port)
            }
            _ => false,
        };
        let speaks_ours = broker.beside_kernel || !self.beside_kernel;
        broker.ports.iter().filter(is_wanted).filter(|_| speaks_ours).cloned().collect()
    }
}

/// A broker that has greeted us, and those of its ports that we want.
pub(crate) struct Found {
    visit: Visit,
    wish: Wish,
    ports: Vec<ServedPort>,
}

fn numbers(ports: &[ServedPort]) -> Vec<(PortId, String)> {
    ports.iter().map(|port| (port.id, port.name.clone())).collect()
}

impl Client {
    /// The broker at `socket`, if one lives there and serves any of the ports that are asked for.
    pub(crate) fn find(settings: &Settings, socket: &Path, is_lent: bool) -> Result<Option<Found>> {
        if !is_lent && !matches!(settings.devices, Devices::All | Devices::Hardware { .. }) {
            return Ok(None);
        }
        let devices = (!is_lent).then(|| settings.devices.clone());
        let wish = Wish { devices, beside_kernel: settings.beside_kernel };
        match Visit::start(socket, Instant::now() + PATIENCE)? {
            Some((visit, FromBroker::About(broker))) => {
                let ports = wish.among(&broker);
                Ok((!ports.is_empty()).then_some(Found { visit, wish, ports }))
            }
            Some((_, FromBroker::OtherNamespace(broker))) if wish.among(&broker).is_empty() => {
                Ok(None)
            }
            Some((_, FromBroker::OtherNamespace(_))) => Err(Error::OtherNamespace(socket.into())),
            Some(_) => Err(Error::Garbled),
            None => Ok(None),
        }
    }

    pub(crate) fn enter(
        Found { visit, wish, ports }: Found,
        socket: &Path,
        settings: Settings,
        lender: Option<Lender>,
    ) -> Result<Self> {
        if !settings.addresses.is_empty() {
            tracing::warn!("through ibcmd, the port's addresses are ibcmd's to set");
        }
        let mut own = Settings::default();
        own.prefer_roce_v1 = settings.prefer_roce_v1;
        (own.is_borrowed, own.numbers) = (true, numbers(&ports));
        let own = lender.is_none().then(|| LocalHost::open(own)).transpose()?;
        let poller = match &own {
            Some(own) => own.poller().clone(),
            None => Arc::new(Poller::new()?),
        };
        let line = Arc::new(Line::enter(visit, socket, wish, ports.clone(), poller)?);
        let tables = |port: &ServedPort| match (&own, &lender) {
            (Some(own), _) => own.tables(port.id).ok(),
            (_, lender) => Some(lender.as_ref()?.ports.get(&port.id)?.1.clone()),
        };
        let taps = Taps::if_needed(&line, &ports, &settings, tables)?;
        let inbox = Mutex::new(Inbox::new(LONGEST_FROM_BROKER));
        Ok(Self { line, hosts: settings.hosts, own, taps, inbox, lender })
    }

    pub(crate) fn slot(&self) -> Slot {
        self.line.slot()
    }

    pub(crate) fn poller(&self) -> &Arc<Poller> {
        &self.line.poller
    }

    fn roce(&self) -> Option<&LocalHost> {
        self.own.as_ref().filter(|own| own.is_all_roce())
    }

    /// Has this process's view follow the broker's list.
    fn follow_ports(&self) {
        self.own.as_ref().inspect(|own| own.borrow(numbers(&self.line.state.lock().ports)));
    }
}
