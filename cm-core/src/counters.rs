//! What an endpoint has sent, received and dropped.

use std::ops::Add;

/// Why a MAD was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dropped {
    /// It is no CM message.
    Malformed,
    /// It has another class version, or is of a kind that is not served.
    Unsupported,
    /// It names no connection of ours.
    UnknownConnection,
    /// It names a connection, but does not come from that connection's peer.
    WrongSender,
    /// It makes no sense in the connection's state, or has the wrong QPN.
    Unexpected,
    /// It repeats one that is being dealt with.
    Duplicate,
    /// It is a request, and the listener has too many waiting.
    BacklogFull,
}

impl Dropped {
    /// Every cause.
    pub const ALL: &[Self] = &[
        Self::Malformed,
        Self::Unsupported,
        Self::UnknownConnection,
        Self::WrongSender,
        Self::Unexpected,
        Self::Duplicate,
        Self::BacklogFull,
    ];
}

/// Totals since the endpoint was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// MADs sent, resends included.
    pub sent: u64,
    /// MADs sent again because no answer came.
    pub resent: u64,
    /// MADs received, dropped ones included.
    pub received: u64,
    pub(crate) dropped: [u64; Dropped::ALL.len()],
}

impl Counters {
    /// MADs dropped for this cause.
    pub fn dropped(&self, cause: Dropped) -> u64 {
        self.dropped[cause as usize]
    }

    /// Counts one more.
    pub fn count_drop(&mut self, cause: Dropped) {
        self.dropped[cause as usize] += 1;
    }
}

impl Add for Counters {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            resent: self.resent + other.resent,
            received: self.received + other.received,
            dropped: std::array::from_fn(|cause| self.dropped[cause] + other.dropped[cause]),
        }
    }
}
