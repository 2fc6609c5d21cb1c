//! The safe API against a mock device.

mod allocations;
mod datagrams;
mod fixed;
mod groups;
mod lending;
mod memory;
mod mock;
mod parts;
mod posting;
mod provider;
mod senders;
mod sharing;
mod teardown;
mod waiting;

use std::sync::Arc;

use ibcm_mad::{QpAttributes, QpState};
use ibcm_sys::MutexGuard;
use mock::{Mock, State};

use crate::*;

const BUFFERS: usize = 32;

/// One queue pair in RTS, on a completion queue with room for another.
struct Fixture {
    mock: Arc<Mock>,
    domain: Domain,
    pool: Pool,
    completions: CompletionQueue<u32>,
    queue_pair: QueuePair<u32>,
}

fn sizes(depth: u32) -> QueueSizes {
    let sizes = QueueSizes::default().sends(depth).receives(depth);
    sizes.send_segments(3).receive_segments(3).inline_bytes(8).loans(2)
}

fn domain() -> (Arc<Mock>, Domain) {
    let mock = Arc::new(Mock::default());
    (mock.clone(), Device::from_backend(mock).create_domain().unwrap())
}

fn connected(domain: &Domain, on: &mut CompletionQueue<u32>, depth: u32) -> QueuePair<u32> {
    let queue_pair = QueuePair::new(domain, on, &sizes(depth)).unwrap();
    queue_pair.control().modify(&QpAttributes::for_state(QpState::ReadyToSend)).unwrap();
    queue_pair
}

fn fixture(depth: u32) -> Fixture {
    fixture_with(depth, |_| {})
}

fn fixture_with(depth: u32, prepare: fn(&mut State)) -> Fixture {
    let (mock, domain) = domain();
    prepare(&mut mock.state());
    let mut completions = CompletionQueue::new(domain.device(), 4 * depth).unwrap();
    let queue_pair = connected(&domain, &mut completions, depth);
    Fixture { mock, pool: domain.pool(BUFFERS, 16).unwrap(), domain, completions, queue_pair }
}

impl Mock {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

fn holding(pool: &Pool, bytes: &[u8]) -> Buffer {
    let mut buffer = pool.take().unwrap();
    buffer.fill_from(bytes).unwrap();
    buffer
}

/// Submits one send for each tag, as one batch.
fn send(queue_pair: &mut QueuePair<u32>, pool: &Pool, tags: impl IntoIterator<Item = u32>) {
    let mut batch = queue_pair.batch();
    for tag in tags {
        batch.send(pool.take().unwrap(), tag).unwrap();
    }
    batch.submit().unwrap();
}

const DONE: Result<(), WcStatus> = Ok(());
const FLUSHED: Result<(), WcStatus> = Err(WcStatus::Flushed);

fn outcomes(completions: &mut CompletionQueue<u32>) -> Vec<(u32, Result<(), WcStatus>)> {
    completions.poll().map(|done| (done.tag, done.status)).collect()
}

#[test]
fn handles_cross_threads() {
    fn shared<T: Send + Sync>() {}
    shared::<(Device, Domain, Pool, Buffer, Exposed, Bell, QpControl, Error, Refused<u32>)>();
    shared::<(Window, Loan, Memory, SharedReceiveQueue<u32>, CompletionQueue<u32>)>();
    shared::<(
        Frozen,
        DmabufPool,
        DmabufBuffer,
        AddressHandle,
        AddressCache,
        Destination,
        Attachment,
        DatagramQueuePair<u32>,
    )>();
    fn sent<T: Send>() {}
    type Unshared = std::cell::Cell<u32>;
    sent::<(QueuePair<Unshared>, CompletionQueue<Unshared>, Poster<Unshared>)>();
}
