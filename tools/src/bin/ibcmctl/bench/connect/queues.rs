//! The queues of the connections that `bench connect` measures. Each connection has its own
//! completion queue, unless `--shared-queue` makes them share as in rdma-core's `cmtime`.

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

/// The newest shared completion queue, and how many more queue pairs it has room for.
#[derive(Default)]
pub struct SharedQueues(Mutex<Option<(CompletionQueue<()>, u32)>>);

impl SharedQueues {
    /// How many queue pairs share one completion queue.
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

/// An established connection, with its own completion queue or with a shared one.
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
