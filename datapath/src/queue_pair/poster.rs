//! Many threads on one queue pair.
//!
//! `QueuePair::share` gives each thread a `Poster`, which checks its requests and counts them
//! against its share of the queues. The posting and polling happen in `combiner.rs`.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::sync::Parker;

use ibcm_mad::QpState;

use super::combiner::{Combiner, NO_POSTER, PosterState, Queues, Submission};
use super::send::ATOMIC_SIZE;
use super::sg_list::{Rules, build_sg_list};
use super::{Operation, QueuePair, QueueSizes, Refused};
use crate::engine::Side;
use crate::lock_free::CombiningLock;
use crate::{Buffers, Completion, CompletionQueue, Domain, Error, Kind, Result};

/// One thread's share of a queue pair, on which it posts (`ibv_post_send`, `ibv_post_recv`) and
/// polls (`ibv_poll_cq`). It gets the completions of its own requests, and no others.
///
/// A request goes into a lock-free ring. Whichever thread finds the queue pair free posts all that
/// is in the ring with one doorbell, so no post waits for another thread. Each poster's requests
/// keep their order. One that the device refuses completes with
/// [`WcStatus::LocalOperation`](crate::WcStatus::LocalOperation).
///
/// ```
/// # use ibcm_datapath::*;
/// # use std::time::Duration;
/// # fn run(queue_pair: QueuePair<u32>, completions: CompletionQueue<u32>, pool: Pool)
/// # -> Result<()> {
/// for mut poster in queue_pair.share(completions, 4)? {
///     let pool = pool.clone();
///     std::thread::spawn(move || -> Result<()> {
///         poster.post(Operation::Send, pool.take()?, 1)?;
///         let done = poster.wait(Duration::from_secs(1))?;
///         Ok(())
///     });
/// }
/// # Ok(())
/// # }
/// ```
#[doc(alias("ibv_post_send", "ibv_post_recv", "ibv_poll_cq"))]
pub struct Poster<T> {
    combiner: Arc<Combiner<T>>,
    index: usize,
    parker: Parker,
    domain: Domain,
    sizes: QueueSizes,
    /// How many sends, and how many receives, it may have outstanding.
    share: [u32; 2],
    outstanding: [u32; 2],
}

impl<T> QueuePair<T> {
    /// Splits the queue pair and its completion queue into equal shares, one for each thread. The
    /// receives that are posted already are the first poster's, on top of its share.
    ///
    /// # Errors
    ///
    /// - [`Error::CannotShare`] if the queue pair has not reached RTS, has a send or a loan
    ///   outstanding, or is not the only queue on `completions`.
    /// - [`Error::OutOfRange`] unless `threads` is from 1 to the depth of the send queue.
    ///
    /// After an error, the queue pair and the completion queue have been dropped.
    pub fn share(self, completions: CompletionQueue<T>, threads: usize) -> Result<Vec<Poster<T>>> {
        let (sizes, domain) = (self.sizes, self.domain().clone());
        let is_unused =
            self.send_room() == sizes.sends as usize && self.sends.lender.loan_table.is_empty();
        let is_alone =
            completions.has_one_queue_pair() && self.control().completes_on(&completions.bell());
        if !is_unused || !is_alone || self.control().highest_state() < QpState::ReadyToSend.into() {
            return Err(Error::CannotShare);
        }
        Error::check_range("the number of threads", threads as u64, 1, sizes.sends)?;
        let posted = sizes.receives - self.recv_room() as u32;
        let each = [sizes.sends, sizes.receives - posted].map(|room| room / threads as u32);
        let share = |index| [each[0], each[1] + if index == 0 { posted } else { 0 }];
        let mut posted_by =
            [sizes.sends, sizes.receives].map(|depth| VecDeque::with_capacity(depth as usize));
        posted_by[1].resize(posted as usize, (0, Kind::Receive));
        let parkers: Vec<_> = (0..threads).map(|_| Parker::new()).collect();
        let posters = parkers.iter().enumerate().map(|(index, parker)| PosterState {
            inbox: ArrayQueue::new(share(index).iter().sum::<u32>() as usize),
            unparker: parker.unparker().clone(),
        });
        let combiner = Arc::new(Combiner {
            submissions: ArrayQueue::new(sizes.completions() as usize),
            posters: posters.collect(),
            bell: completions.bell(),
            channel_waiter: NO_POSTER.into(),
            poll_wanted: false.into(),
            queues: CombiningLock::new(Queues { queue_pair: self, completions, posted_by }),
        });
        let poster = |(index, parker)| {
            let (combiner, domain, share) = (combiner.clone(), domain.clone(), share(index));
            Poster {
                combiner,
                index,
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
    ///
    /// # Errors
    ///
    /// It hands the request back with:
    ///
    /// - [`Error::QueueFull`] if this poster's share of the queue is full.
    /// - [`Error::ForeignBuffer`] if a buffer is of another domain.
    /// - [`Error::OutOfRange`] for too many buffers or bytes, or for an atomic operation without
    ///   exactly one ordinary buffer.
    /// - [`Error::OutOfBounds`] if the bytes do not fit the remote range, or an atomic operation
    ///   has less than 8 bytes at either end.
    /// - [`Error::Unsupported`] for an atomic operation on a device that has none.
    /// - [`Error::Device`] if the queue pair was inherited through `fork`.
    pub fn post(
        &mut self,
        operation: Operation,
        buffers: impl Into<Buffers>,
        tag: T,
    ) -> Result<(), Refused<T>> {
        let buffers = buffers.into();
        if let Err(error) = self.validate(operation, &buffers) {
            return Err(Refused { error, buffers, tag });
        }
        // The ring has room for every share.
        let _ = self.combiner.submissions.push(Submission {
            index: self.index,
            operation,
            buffers,
            tag,
        });
        self.combiner.queues.run_or_delegate(|queues| self.combiner.work(queues, self.index));
        Ok(())
    }

    /// Its next completion, if one is ready.
    pub fn poll(&mut self) -> Option<Completion<T>> {
        self.require_own().ok()?;
        if self.inbox().is_empty() {
            self.combiner.queues.try_run(self.polling());
        }
        let done = self.inbox().pop()?;
        self.outstanding[usize::from(done.kind.is_receive())] -= 1;
        Some(done)
    }

    /// Sleeps until its next completion. Gives `None` after `timeout`, or at once if it has no
    /// request outstanding.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] or [`Error::OutOfDescriptors`] if the completion queue cannot be armed or
    /// slept on.
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion<T>>> {
        self.require_own()?;
        if let Some(done) = self.poll() {
            return Ok(Some(done));
        }
        let slept = self.sleep(Instant::now().checked_add(timeout));
        if self
            .combiner
            .channel_waiter
            .compare_exchange(self.index, NO_POSTER, SeqCst, SeqCst)
            .is_ok()
        {
            // Another poster must take over the wait on the completion channel.
            for poster in &self.combiner.posters {
                poster.unparker.unpark();
            }
        }
        slept.map(|()| self.poll())
    }

    /// Sleeps until the inbox has a completion. One poster at a time sleeps on the completion
    /// channel and polls for all. The others park until a completion is delivered to them.
    fn sleep(&self, deadline: Option<Instant>) -> Result<()> {
        let combiner = &*self.combiner;
        let in_time = || deadline.is_none_or(|deadline| Instant::now() < deadline);
        while self.outstanding != [0, 0] && self.inbox().is_empty() && in_time() {
            let channel_waiter =
                combiner.channel_waiter.compare_exchange(NO_POSTER, self.index, SeqCst, SeqCst);
            if channel_waiter.is_err_and(|channel_waiter| channel_waiter != self.index) {
                match deadline {
                    Some(end) => self.parker.park_deadline(end),
                    None => self.parker.park(),
                }
                continue;
            }
            combiner.bell.arm()?;
            combiner.poll_wanted.store(true, SeqCst);
            combiner.queues.run_or_delegate(|queues| combiner.work(queues, self.index));
            fence(SeqCst);
            if self.inbox().is_empty() {
                combiner.bell.wait(deadline)?;
            }
        }
        Ok(())
    }

    /// The work for the combining lock. It polls in its first round only, however many follow.
    fn polling(&self) -> impl FnMut(&mut Queues<T>) {
        let mut is_first = true;
        move |queues| {
            if std::mem::take(&mut is_first) {
                self.combiner.poll_wanted.store(true, SeqCst);
            }
            self.combiner.work(queues, self.index);
        }
    }

    /// Fails in a child of `fork`, where the shared queues may wait for a thread that is gone.
    fn require_own(&self) -> Result<()> {
        self.domain.device().require_own("use a queue pair")
    }

    fn inbox(&self) -> &ArrayQueue<Completion<T>> {
        &self.combiner.posters[self.index].inbox
    }

    /// Makes the checks that the queue pair will make, while the buffers can still be handed back.
    /// If they pass, it counts the request as outstanding.
    fn validate(&mut self, operation: Operation, buffers: &Buffers) -> Result<()> {
        self.require_own()?;
        let (kind, remote) = operation.kind_and_remote();
        let mut room = remote.map_or(u64::MAX, |remote| remote.length());
        if kind == Kind::Atomic {
            if !self.domain.device().limits().atomics {
                return Err(Error::Unsupported("atomic operations"));
            }
            for count in [buffers.len(), buffers.all().len()] {
                Error::check_range("the number of buffers", count as u64, 1, 1)?;
            }
            Error::check_bounds(0, ATOMIC_SIZE as u64, room.min(buffers[0].capacity() as u64))?;
            room = u64::MAX;
        }
        let queue = usize::from(kind.is_receive());
        let max = [self.sizes.send_segments, self.sizes.receive_segments][queue];
        let rules = Rules::new(&self.domain, [Side::Send, Side::Receive][queue], max);
        build_sg_list(buffers, None, &rules, room, &mut Default::default())?;
        if self.outstanding[queue] == self.share[queue] {
            return Err(Error::QueueFull { depth: self.share[queue] });
        }
        self.outstanding[queue] += 1;
        Ok(())
    }
}

impl<T> fmt::Debug for Poster<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Poster({} of {})", self.index, self.combiner.posters.len())
    }
}
