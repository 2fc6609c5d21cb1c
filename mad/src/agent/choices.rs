//! The numbers that the protocol leaves to us: comm IDs, PSNs, transaction IDs and jitter.
//!
//! The state machines take them from a `Choices`, so that a test or a replay can fix them.

use std::time::Duration;

use crate::{CommId, Psn};
use ibcm_sys::{Nanos, nanos};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// The source of the numbers that an endpoint is free to choose.
pub trait Choices: Send {
    /// A candidate comm ID. It is asked again if that one is 0 or in use.
    fn comm_id(&mut self) -> CommId;

    /// A starting PSN.
    fn psn(&mut self) -> Psn;

    /// The half of a transaction ID that umad leaves to us.
    fn transaction_id(&mut self) -> u32;

    /// How long to wait in place of `interval`, so that hosts do not resend in step.
    fn jitter(&mut self, interval: Duration) -> Duration;

    /// [`jitter`](Choices::jitter) for an interval in nanoseconds.
    fn jittered(&mut self, interval: Nanos) -> Nanos {
        nanos(self.jitter(Duration::from_nanos(interval)))
    }
}

/// Choices that a peer cannot predict. The CM has no other defence against forged messages.
pub struct RandomChoices(StdRng);

impl RandomChoices {
    /// Seeded by the caller, from the system's randomness except in tests.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self(StdRng::from_seed(seed))
    }
}

impl Choices for RandomChoices {
    fn comm_id(&mut self) -> CommId {
        CommId(self.0.random())
    }

    fn psn(&mut self) -> Psn {
        Psn(self.0.random_range(0..=Psn::MASK))
    }

    fn transaction_id(&mut self) -> u32 {
        self.0.random()
    }

    fn jitter(&mut self, interval: Duration) -> Duration {
        Duration::from_nanos(self.jittered(nanos(interval)))
    }

    fn jittered(&mut self, interval: Nanos) -> Nanos {
        // Only ever longer, by up to an eighth: the peer was promised the whole interval.
        interval + ((u128::from(interval) * u128::from(self.0.random::<u32>())) >> 35) as Nanos
    }
}

/// Choices that count up, with no jitter, for tests.
#[derive(Clone, Copy, Debug)]
pub struct CountingChoices {
    /// The next comm ID.
    pub comm_id: u32,
    /// The next PSN.
    pub psn: u32,
    /// The next transaction ID.
    pub transaction_id: u32,
}

impl CountingChoices {
    /// Every number starts `steps` short of wrapping to 0.
    pub fn below_wrap(steps: u32) -> Self {
        let start = steps.wrapping_neg();
        Self { comm_id: start, psn: start, transaction_id: start }
    }
}

fn count(next: &mut u32) -> u32 {
    std::mem::replace(next, next.wrapping_add(1))
}

impl Choices for CountingChoices {
    fn comm_id(&mut self) -> CommId {
        CommId(count(&mut self.comm_id))
    }

    fn psn(&mut self) -> Psn {
        Psn(count(&mut self.psn) & Psn::MASK)
    }

    fn transaction_id(&mut self) -> u32 {
        count(&mut self.transaction_id)
    }

    fn jitter(&mut self, interval: Duration) -> Duration {
        interval
    }
}
