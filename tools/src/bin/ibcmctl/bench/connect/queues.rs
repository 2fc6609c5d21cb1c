//! The queues of the measured connections: each one's own, or shared completion queues.

use ibcm::datapath::{CompletionQueue, QpControl, QueuePair};
use ibcm::{Connection, Domain, QueueSizes, Queues};
use ibcm_sys::Mutex;

use crate::Result;

/// The private data of a client's first connection, which is not counted.
pub const WARM_UP: &[u8] = b"ibcm bench warming";
const DEPTH: u32 = 16;

pub fn sizes() -> QueueSizes {
    QueueSizes::default().sends(DEPTH).receives(DEPTH)
}

/// The newest completion queue, with how many more queue pairs it takes.
#[derive(Default)]
pub struct SharedQueues(Mutex<Option<(CompletionQueue<()>, u32)>>);

impl SharedQueues {
    const PAIRS: u32 = 256;

    pub fn queue_pair(&self, domain: &Domain) -> Result<(QpControl, QueuePair<()>)> {
        let mut newest = self.0.lock();
        let fresh = || CompletionQueue::new(domain.device(), Self::PAIRS * sizes().completions());
        let (mut queue, room) = match newest.take() {
            Some((queue, room @ 1..)) if queue.device() == domain.device() => (queue, room),
            _ => (fresh()?, Self::PAIRS),
        };
        let pair = QueuePair::new(domain, &mut queue, &sizes())?;
        *newest = Some((queue, room - 1));
        Ok((pair.control(), pair))
    }
}

#[expect(clippy::large_enum_variant, reason = "a run has only one kind")]
pub enum Open {
    Own(Connection<Queues<()>>),
    Sharing(Connection<()>, #[expect(dead_code, reason = "held to be dropped")] QueuePair<()>),
}

/// Calls a method that connections of both kinds have.
macro_rules! on_either {
    ($open:expr, $($call:tt)+) => {
        match $open {
            Open::Own(connection) => connection.$($call)+,
            Open::Sharing(connection, _) => connection.$($call)+,
        }
    };
}
pub(super) use on_either;
