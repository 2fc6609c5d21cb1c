//! Divides the comm IDs among the clients.
//!
//! The broker gives each client a [`Slot`]. The client's stack picks its comm IDs within that slot,
//! and the router reads the slot from the ID in a received MAD.

use std::time::Duration;

use ibcm_cm_core::Choices;
use ibcm_mad::{CommId, Psn};
use ibcm_sys::Nanos;

/// The bits of a comm ID that are left to its client.
const FREE_BITS: u32 = 22;

/// A client's number, which is the top 10 bits of each of its comm IDs. So no two clients pick the
/// same ID, and an answer finds its client even where no record is left.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Slot(pub u16);

impl Slot {
    /// Slots run from 1 to this.
    pub const LAST: Self = Self((1 << (32 - FREE_BITS)) - 1);

    /// The slot that a comm ID lies in.
    pub fn of(id: CommId) -> Self {
        Self((id.0 >> FREE_BITS) as u16)
    }

    /// Wraps a source of choices so that every comm ID that it picks lies in this slot.
    pub fn confine(self, choices: Box<dyn Choices>) -> Box<dyn Choices> {
        Box::new(Confined(self, choices))
    }
}

struct Confined(Slot, Box<dyn Choices>);

impl Choices for Confined {
    fn comm_id(&mut self) -> CommId {
        CommId(u32::from(self.0.0) << FREE_BITS | self.1.comm_id().0 & ((1 << FREE_BITS) - 1))
    }

    fn psn(&mut self) -> Psn {
        self.1.psn()
    }

    fn transaction_id(&mut self) -> u32 {
        self.1.transaction_id()
    }

    fn jitter(&mut self, interval: Duration) -> Duration {
        self.1.jitter(interval)
    }

    fn jittered(&mut self, interval: Nanos) -> Nanos {
        self.1.jittered(interval)
    }
}
