//! Stand-ins for randomness and for the network during a replay. A state machine gets its comm IDs,
//! PSNs and transaction IDs from the trace, so that its MADs can be compared with the captured
//! ones.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use ibcm_cm_core::{Choices, CountingChoices, PortId, Via};
use ibcm_mad::port::MadAddress;
use ibcm_mad::{AddressVector, CommId, Lid, Psn, Qpn};

/// Grouping has settled who sends to whom, so each machine has one peer, at this address.
pub(crate) const PEER: Via = Via {
    port: PortId(0),
    peer: MadAddress {
        vector: AddressVector {
            lid: Lid(1),
            service_level: 0,
            path_bits: 0,
            rate: 0,
            global: None,
        },
        qpn: Qpn::GENERAL_SERVICES,
        pkey_index: 0,
    },
};

/// The half of a transaction ID that Linux's `ib_umad_write` does not overwrite.
pub(crate) fn low_half(transaction_id: u64) -> u32 {
    transaction_id as u32
}

/// Choices that can be set from the trace while an endpoint owns them.
#[derive(Clone)]
pub(crate) struct TraceChoices(Arc<Mutex<CountingChoices>>);

impl TraceChoices {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(CountingChoices::below_wrap(0))))
    }

    pub fn next(&self) -> MutexGuard<'_, CountingChoices> {
        self.0.lock().expect("counting does not panic")
    }
}

impl Choices for TraceChoices {
    fn comm_id(&mut self) -> CommId {
        self.next().comm_id()
    }

    fn psn(&mut self) -> Psn {
        self.next().psn()
    }

    fn transaction_id(&mut self) -> u32 {
        self.next().transaction_id()
    }

    fn jitter(&mut self, interval: Duration) -> Duration {
        interval
    }
}
