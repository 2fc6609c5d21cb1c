//! A socket's UD queue pair and its buffers, for calls that copy. The blocking socket waits here,
//! and the async one polls the same `Inner` from its driver task.

use std::collections::VecDeque;
use std::time::Duration;

use ibcm_datapath::{
    AddressCache, Bell, Buffer, CompletionQueue, DatagramQueuePair, Destination, HEADER_ROOM, Pool,
    QpControl, Sender, WcStatus,
};
use ibcm_host::DatagramParams;
use ibcm_mad::{AddressVector, QpAttributes, QpState, Qpn};
use ibcm_sys::Mutex;

use crate::deadline::Deadline;
use crate::queue_lock::QueueLock;
use crate::runtime::{ConnState, Restart};
use crate::tracker::Tracker;
use crate::{Domain, Error, QueueSizes, Result};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
const CONCURRENT_SENDS: u32 = 16;
pub(crate) const CACHED_ADDRESSES: usize = 1024;

pub(crate) struct Queues {
    pub qpn: Qpn,
    qkey: u32,
    /// It has its own lock, as making a handle can wait for the kernel to find a neighbour.
    addresses: Mutex<AddressCache>,
    /// For sends, and for receives.
    pools: [Pool; 2],
    pub queue_lock: QueueLock<Inner>,
}

pub(crate) struct Inner {
    /// A send's tag is its number.
    queue_pair: DatagramQueuePair<u64>,
    pub completions: CompletionQueue<u64>,
    pub inbox: VecDeque<(Buffer, Sender)>,
    pub sends: Tracker<Result<(), WcStatus>>,
    /// The first failure of a receive.
    pub failure: Option<WcStatus>,
}

impl Queues {
    pub fn new(
        domain: &Domain,
        params: &DatagramParams,
        receives: u32,
    ) -> Result<(Self, QpControl, Bell)> {
        let sizes = QueueSizes::default().sends(CONCURRENT_SENDS).receives(receives);
        let mut completions = CompletionQueue::new(domain.device(), sizes.completions())?;
        let queue_pair = DatagramQueuePair::new(domain, &mut completions, &sizes)?;
        // Buffers fit the largest MTU, as a longer datagram would fail the receive and with it the
        // queue pair.
        let largest = 4096;
        let pools = [
            domain.pool(CONCURRENT_SENDS as usize, largest)?.without_clearing(),
            domain.pool(receives as usize, HEADER_ROOM + largest)?,
        ];
        let (qpn, control, bell) = (queue_pair.number(), queue_pair.control(), completions.bell());
        let inner = Inner {
            queue_pair,
            completions,
            inbox: VecDeque::new(),
            sends: Tracker::default(),
            failure: None,
        };
        let addresses = Mutex::new(AddressCache::new(domain, params.port, CACHED_ADDRESSES));
        let queue_lock = QueueLock::new(inner, bell.clone());
        Ok((Self { qpn, qkey: params.qkey, addresses, pools, queue_lock }, control, bell))
    }

    pub fn post_receives(&self) -> Result<()> {
        let mut inner = self.queue_lock.lock()?;
        while let Ok(buffer) = self.pools[1].take() {
            inner.queue_pair.post_recv(buffer, 0)?;
        }
        Ok(())
    }

    pub fn send(
        &self,
        state: &ConnState,
        deadline: Deadline,
        bytes: &[u8],
        (address, qpn): (&AddressVector, Qpn),
        immediate: Option<u32>,
    ) -> Result<()> {
        state.require_open()?;
        let handle = AddressCache::get_shared(&self.addresses, address)?;
        let to = Destination { handle, qpn, qkey: self.qkey };
        let mut number = None;
        let outcome = self.wait(state, deadline, |inner| {
            if number.is_none() {
                number = self.post(inner, bytes, &to, immediate)?;
            }
            Ok(number.and_then(|number| inner.sends.take(number, None)).transpose()?)
        });
        if let Some((number, mut inner)) = number.zip(self.queue_lock.lock().ok()) {
            inner.sends.forget(number);
        }
        outcome
    }

    /// Gives the send's number, or `None` if it must wait for room.
    pub fn post(
        &self,
        inner: &mut Inner,
        bytes: &[u8],
        to: &Destination,
        immediate: Option<u32>,
    ) -> Result<Option<u64>> {
        let Ok(mut buffer) = self.pools[0].take() else { return Ok(None) };
        buffer.fill_from(bytes)?;
        let Inner { sends, queue_pair, .. } = inner;
        let number = sends.begin();
        let posted = sends.post(number, || queue_pair.send(buffer, to, immediate, number));
        posted.inspect_err(|_| _ = sends.forget(number))?;
        Ok(Some(number))
    }

    pub fn receive(
        &self,
        state: &ConnState,
        deadline: Deadline,
        into: &mut [u8],
    ) -> Result<(usize, Sender)> {
        self.wait(state, deadline, |inner| Ok(inner.take(state, into)))
    }

    fn wait<R>(
        &self,
        state: &ConnState,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut Inner) -> Result<Option<R>>,
    ) -> Result<R> {
        let mut inner = self.queue_lock.lock()?;
        loop {
            if inner.drain() {
                inner.notify();
            }
            let failure = match attempt(&mut inner) {
                Ok(Some(result)) => return Ok(result),
                Ok(None) => {
                    inner.failure.map(Error::from).or(deadline.has_passed().then(Error::late))
                }
                Err(error) => Some(error),
            };
            match state.end().map(|end| end.error()).or(failure) {
                Some(failure) => return Err(failure),
                None => inner.sleep(deadline, |inner| inner.completions.arm())?,
            }
        }
    }
}

impl Restart for Queues {
    fn restart(&self, port: u8, pkey_index: u16) -> Result<()> {
        let mut inner = self.queue_lock.lock()?;
        let (failure, deadline) = (inner.failure, Deadline::after(FLUSH_TIMEOUT));
        inner.queue_pair.control().fail()?;
        while !inner.queue_pair.is_idle() && !deadline.has_passed() {
            // A send that is flushed is a datagram that is lost, which is no error.
            if !inner.drain_with(|status| {
                status.or_else(|it| if it == WcStatus::Flushed { Ok(()) } else { Err(it) })
            }) {
                std::thread::yield_now();
            }
        }
        inner.failure = failure;
        inner.queue_pair.restart(&QpAttributes::for_datagrams(
            QpState::Init,
            port,
            pkey_index,
            self.qkey,
        ))?;
        inner.notify();
        drop(inner);
        self.queue_lock.bell().ring();
        self.post_receives()
    }
}

impl Inner {
    pub fn take(&mut self, state: &ConnState, into: &mut [u8]) -> Option<(usize, Sender)> {
        let (buffer, sender) = self.inbox.pop_front()?;
        let length = into.len().min(buffer.len() - HEADER_ROOM);
        into[..length].copy_from_slice(&buffer[HEADER_ROOM..][..length]);
        // After the end, a receive would only cost another flush, which is slow.
        if self.failure.is_none() && !state.has_ended() {
            // A queue pair that refuses this has failed, which the next call reports.
            self.queue_pair.post_recv(buffer, 0).ok();
        }
        Some((length, sender))
    }

    /// Returns whether anything had completed.
    pub fn drain(&mut self) -> bool {
        self.drain_with(|status| status)
    }

    fn drain_with(
        &mut self,
        of_send: impl Fn(Result<(), WcStatus>) -> Result<(), WcStatus>,
    ) -> bool {
        let mut any = false;
        for mut done in self.completions.poll() {
            any = true;
            if done.kind.is_receive() {
                self.failure = self.failure.or(done.status.err());
                let sender = done.sender();
                self.inbox.extend(done.take_buffer().zip(sender));
            } else {
                self.sends.complete(done.tag, of_send(done.status));
            }
        }
        any
    }
}
