//! What an endpoint has sent, received and dropped. Connections and SIDR each keep a `Counters`,
//! and a stack reports their sum.

use std::ops::Add;
use std::time::Duration;

use crate::cm::RejectReason;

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
    /// REJs that we sent.
    pub rejects_sent: Rejects,
    /// REJs that ended a connection or request of ours.
    pub rejects_received: Rejects,
    /// How long our connects took, from the first REQ to the RTU.
    pub setup: Latencies,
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
            rejects_sent: Rejects(sum(self.rejects_sent.0, other.rejects_sent.0)),
            rejects_received: Rejects(sum(self.rejects_received.0, other.rejects_received.0)),
            setup: Latencies {
                buckets: sum(self.setup.buckets, other.setup.buckets),
                total: self.setup.total + other.setup.total,
            },
            dropped: sum(self.dropped, other.dropped),
        }
    }
}

fn sum<const N: usize>(one: [u64; N], other: [u64; N]) -> [u64; N] {
    std::array::from_fn(|index| one[index] + other[index])
}

/// REJs, by reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rejects([u64; 36]);

impl Default for Rejects {
    fn default() -> Self {
        Self([0; 36])
    }
}

impl Rejects {
    /// Those with this reason. All reasons without a name count as one.
    pub fn of(&self, reason: RejectReason) -> u64 {
        self.0[Self::index(reason)]
    }

    /// Each reason that has occurred, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (RejectReason, u64)> {
        (0u16..).map(RejectReason::from).zip(self.0).filter(|&(_, count)| count > 0)
    }

    /// Counts one more.
    #[doc(hidden)]
    pub fn count(&mut self, reason: RejectReason) {
        self.0[Self::index(reason)] += 1;
    }

    fn index(reason: RejectReason) -> usize {
        match RejectReason::from(u16::from(reason)) {
            RejectReason::Unknown(_) => 0,
            named => u16::from(named).into(),
        }
    }
}

/// A histogram of times, whose bounds double from 1 µs on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latencies {
    buckets: [u64; 32],
    total: Duration,
}

impl Latencies {
    /// Each bound, with how many times lay below it but not below the one before.
    pub fn buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..).map(|power| Duration::from_micros(1 << power)).take(32).zip(self.buckets)
    }

    /// How many there were.
    pub fn len(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// Whether there were none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Their sum.
    pub fn total(&self) -> Duration {
        self.total
    }

    /// Counts one more.
    #[doc(hidden)]
    pub fn count(&mut self, time: Duration) {
        let bits = u128::BITS - time.as_micros().leading_zeros();
        self.buckets[bits.min(31) as usize] += 1;
        self.total += time;
    }
}
