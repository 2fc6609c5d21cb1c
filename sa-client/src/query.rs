//! A query, its waiters, and its request in flight.
//!
//! A query may take several transactions in turn: ClassPortInfo to learn whether the SA has QoS,
//! then PathRecord, then NodeRecord to learn why there is no path. `send` starts them, and
//! `receive` ends them.

use std::collections::BTreeMap;
use std::time::Instant;

use ibcm_mad::port::MadAddress;
use ibcm_mad::sa::SaMad;
use ibcm_sys::Timer;

use crate::requests::QueryKind;

pub(crate) type QueryId = u64;
pub(crate) type WaiterId = u64;

/// The 24 bits of a transaction ID that all attempts at one request share. The 8 below them count
/// the attempts, as umad refuses an ID that it is waiting on (Linux: `is_duplicate`). umad
/// overwrites the 32 above them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tag(u32);

impl Tag {
    pub fn of(transaction_id: u64) -> Self {
        Self(transaction_id as u32 & !0xff)
    }

    pub fn transaction_id(self, attempt: u32) -> u64 {
        (self.0 | attempt & 0xff).into()
    }

    pub fn next(self) -> Self {
        Self(self.0.wrapping_add(0x100))
    }
}

pub(crate) struct Query<W> {
    pub kind: QueryKind,
    pub started: Instant,
    /// The waiters, each with the timer of its deadline. A waiter that is `None` is the client
    /// itself.
    pub waiters: BTreeMap<WaiterId, (Option<Timer>, Option<W>)>,
    pub transaction: Option<Tag>,
    /// A trap about the destination came meanwhile, so the answer may be outdated and is not
    /// cached.
    pub is_stale: bool,
}

/// A request that awaits its response.
pub(crate) struct Transaction {
    pub query: QueryId,
    pub request: SaMad,
    pub sent_to: MadAddress,
    pub attempts: u32,
    pub resend_timer: Option<Timer>,
    /// The attempts in a row that had no response.
    pub timeouts: u32,
    pub redirects: u32,
    pub found_busy: bool,
}
