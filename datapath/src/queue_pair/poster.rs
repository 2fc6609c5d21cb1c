//! Many threads on one queue pair.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::sync::Parker;

use ibcm_mad::QpState;

use super::relay::{Job, NOBODY, Queues, Relay, Seat};
use super::send::ATOMIC_SIZE;
use super::work_queue::describe;
use super::{QueuePair, QueueSizes, Refused};
use crate::lock_free::Baton;
use crate::{Buffers, Completion, CompletionQueue, Domain, Error, Kind, Remote, Result};

/// What a [`Poster`] can post. Each is as the method of that name on a [`Batch`](crate::Batch).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A receive, which takes the next message for the queue pair, whichever thread expects it.
    Receive,
    /// A send.
    Send,
    /// A send with immediate data.
    SendWithImmediate(u32),
    /// A send that kills this key of the peer's.
    SendAndInvalidate(u32),
    /// An RDMA write.
    Write(Remote),
    /// An RDMA write with immediate data.
    WriteWithImmediate(Remote, u32),
    /// An RDMA read.
    Read(Remote),
    /// A fetch-and-add, with one buffer.
    FetchAdd(Remote, u64),
    /// A compare-and-swap, with one buffer.
    CompareSwap {
        /// The peer's 8 bytes.
        at: Remote,
        /// What they must hold.
        expected: u64,
        /// What they then get.
        new: u64,
    },
}

impl Operation {
    pub(super) fn kind(self) -> Kind {
        self.describe().0
    }

    fn describe(self) -> (Kind, Option<Remote>) {
        match self {
            Self::Receive => (Kind::Receive, None),
            Self::Send | Self::SendWithImmediate(_) | Self::SendAndInvalidate(_) => {
                (Kind::Send, None)
            }
            Self::Write(to) | Self::WriteWithImmediate(to, _) => (Kind::Write, Some(to)),
            Self::Read(from) => (Kind::Read, Some(from)),
            Self::FetchAdd(at, _) | Self::CompareSwap { at, .. } => (Kind::Atomic, Some(at)),
        }
    }
}

/// One thread's share of a queue pair. It gets the completions of its own requests, and no others.
///
/// A request goes into a lock-free ring. Whichever thread finds the queue pair free posts all that
/// is in the ring with one doorbell, so no post waits for another thread. Each poster's requests
/// keep their order. One that the device refuses completes with
/// [`WcStatus::LocalOperation`](crate::WcStatus::LocalOperation).
pub struct Poster<T> {
    relay: Arc<Relay<T>>,
    seat: usize,
    parker: Parker,
    domain: Domain,
    sizes: QueueSizes,
    /// Of sends, and of receives.
    share: [u32; 2],
    outstanding: [u32; 2],
}

impl<T> QueuePair<T> {
    /// Splits it and its own completion queue into equal shares, one for each thread. The receives
    /// that are posted already are the first poster's, on top of its share. An error drops both.
    pub fn share(self, completions: CompletionQueue<T>, threads: usize) -> Result<Vec<Poster<T>>> {
        let (sizes, domain) = (self.sizes, self.domain().clone());
        let is_unused =
            self.send_room() == sizes.sends as usize && self.sends.lender.ledger.is_empty();
        let is_alone =
            completions.has_one_queue_pair() && self.control().completes_on(&completions.bell());
        if !is_unused || !is_alone || self.control().reached() < QpState::ReadyToSend.into() {
            return Err(Error::CannotShare);
        }
        Error::check_range("the number of threads", threads as u64, 1, sizes.sends)?;
        let posted = sizes.receives - self.recv_room() as u32;
        let each = [sizes.sends, sizes.receives - posted].map(|room| room / threads as u32);
        let share = |seat| [each[0], each[1] + if seat == 0 { posted } else { 0 }];
        let mut posters =
            [sizes.sends, sizes.receives].map(|depth| VecDeque::with_capacity(depth as usize));
        posters[1].resize(posted as usize, (0, Kind::Receive));
        let parkers: Vec<_> = (0..threads).map(|_| Parker::new()).collect();
        let seats = parkers.iter().enumerate().map(|(seat, parker)| Seat {
            inbox: ArrayQueue::new(share(seat).iter().sum::<u32>() as usize),
            sleeper: parker.unparker().clone(),
        });
        let relay = Arc::new(Relay {
            jobs: ArrayQueue::new(sizes.completions() as usize),
            seats: seats.collect(),
            bell: completions.bell(),
            watcher: NOBODY.into(),
            poll_wanted: false.into(),
            baton: Baton::new(Queues { queue_pair: self, completions, posters }),
        });
        let poster = |(seat, parker)| {
            let (relay, domain, share) = (relay.clone(), domain.clone(), share(seat));
            Poster {
                relay,
                seat,
                parker,
                domain,
                sizes,
                share,
                outstanding: [0, share[1] - each[1]],
            }
        };
        Ok(parkers.into_iter().enumerate().map(poster).collect())
    }
}

impl<T> Poster<T> {
    /// The domain whose buffers it takes.
    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    /// How many more sends, writes, reads and atomic operations fit in its share.
    pub fn send_room(&self) -> usize {
        (self.share[0] - self.outstanding[0]) as usize
    }

    /// How many more receives fit in its share.
    pub fn recv_room(&self) -> usize {
        (self.share[1] - self.outstanding[1]) as usize
    }

    /// Posts one request.
    pub fn post(
        &mut self,
        operation: Operation,
        buffers: impl Into<Buffers>,
        tag: T,
    ) -> Result<(), Refused<T>> {
        let buffers = buffers.into();
        if let Err(error) = self.admit(operation, &buffers) {
            return Err(Refused { error, buffers, tag });
        }
        let _has_room_for_every_share =
            self.relay.jobs.push(Job { seat: self.seat, operation, buffers, tag });
        self.relay.baton.demand(|queues| self.relay.work(queues, self.seat));
        Ok(())
    }

    /// Its next completion, if one is ready.
    pub fn poll(&mut self) -> Option<Completion<T>> {
        if self.inbox().is_empty() {
            self.relay.baton.offer(self.polling());
        }
        let done = self.inbox().pop()?;
        self.outstanding[usize::from(done.kind.is_receive())] -= 1;
        Some(done)
    }

    /// Sleeps until its next completion. Gives `None` after `timeout`, or at once if it has no
    /// request outstanding.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion<T>>> {
        if let Some(done) = self.poll() {
            return Ok(Some(done));
        }
        let slept = self.sleep(Instant::now().checked_add(timeout));
        if self.relay.watcher.compare_exchange(self.seat, NOBODY, SeqCst, SeqCst).is_ok() {
            // One of them takes over the bell.
            self.relay.seats.iter().for_each(|seat| seat.sleeper.unpark());
        }
        slept.map(|()| self.poll())
    }

    fn sleep(&self, deadline: Option<Instant>) -> Result<()> {
        let relay = &*self.relay;
        let in_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
        while self.outstanding != [0, 0] && self.inbox().is_empty() && in_time() {
            let watcher = relay.watcher.compare_exchange(NOBODY, self.seat, SeqCst, SeqCst);
            if watcher.is_err_and(|watcher| watcher != self.seat) {
                deadline.map_or_else(|| self.parker.park(), |end| self.parker.park_deadline(end));
                continue;
            }
            relay.bell.arm()?;
            relay.poll_wanted.store(true, SeqCst);
            relay.baton.demand(|queues| relay.work(queues, self.seat));
            fence(SeqCst);
            if self.inbox().is_empty() {
                relay.bell.wait(deadline)?;
            }
        }
        Ok(())
    }

    /// Polls in its first round only, however many follow.
    fn polling(&self) -> impl FnMut(&mut Queues<T>) {
        let mut is_first = true;
        move |queues| {
            if std::mem::take(&mut is_first) {
                self.relay.poll_wanted.store(true, SeqCst);
            }
            self.relay.work(queues, self.seat);
        }
    }

    fn inbox(&self) -> &ArrayQueue<Completion<T>> {
        &self.relay.seats[self.seat].inbox
    }

    /// The checks that the queue pair will make, while the buffers can still be handed back.
    fn admit(&mut self, operation: Operation, buffers: &Buffers) -> Result<()> {
        let (kind, remote) = operation.describe();
        let mut room = remote.map_or(u64::MAX, |remote| remote.length());
        if kind == Kind::Atomic {
            self.domain
                .device()
                .limits()
                .atomics
                .then_some(())
                .ok_or(Error::Unsupported("atomic operations"))?;
            Error::check_range("the number of buffers", buffers.len() as u64, 1, 1)?;
            Error::check_bounds(0, ATOMIC_SIZE as u64, room.min(buffers[0].capacity() as u64))?;
            room = u64::MAX;
        }
        let queue = usize::from(kind.is_receive());
        let most = [self.sizes.send_segments, self.sizes.receive_segments][queue];
        describe(buffers, (&self.domain, most, kind.is_receive()), room, &mut Default::default())?;
        if self.outstanding[queue] == self.share[queue] {
            return Err(Error::QueueFull { depth: self.share[queue] });
        }
        self.outstanding[queue] += 1;
        Ok(())
    }
}

impl<T> fmt::Debug for Poster<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Poster({} of {})", self.seat, self.relay.seats.len())
    }
}
