//! An RC queue pair whose buffers never move: each node of its rings keeps one for good.
//!
//! It uses the rings of `engine` directly, and polls a device queue of its own. It thus avoids the
//! cost of moving buffers and tags through a `CompletionQueue`.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::num::NonZeroUsize;
use std::sync::Weak;
use std::time::{Duration, Instant};
use std::{fmt, io, slice};

use ibcm_mad::{Access, QpState};
use rustix::io::Errno;

use super::control::CqLink;
use super::{Draft, QpControl, QueueSizes};
use crate::backend::{Segment, Sharing, WorkCompletion, status, wc_opcode};
use crate::cold::unusual;
use crate::completion::DeviceQueue;
use crate::completion::{EventSender, QueueId};
use crate::engine::{DirectPoll, FETCH, Node, RequestRing, Side, post_indirectly};
use crate::memory::Region;
use crate::owned::DropGuard;
use crate::{Bell, Domain, Error, MAX_MESSAGE, Memory, Result, WcStatus};

const CACHE_LINE: usize = 64;

/// An RC queue pair with its own completion queue and buffers, which it uses in turn.
///
/// Requests are built once and no buffer changes hands, so a send costs about what it does in C.
/// In exchange it has only sends, writes and receives, of one buffer each and with no tags: they
/// end in order, and the first failure ends them all. Connect it by adopting its
/// [`control`](Self::control). Dropping it moves it to ERR.
///
/// ```no_run
/// # fn connect(_: ibcm_datapath::QpControl) {}
/// # fn run(domain: &ibcm_datapath::Domain) -> ibcm_datapath::Result<()> {
/// let mut pair = ibcm_datapath::FixedQueuePair::new(domain, 64, 64, 4096)?;
/// connect(pair.control());
/// pair.post_receives()?;
///
/// let mut draft = pair.draft()?;
/// draft[..5].copy_from_slice(b"hello");
/// draft.send(5)?;
/// pair.submit()?;
///
/// pair.wait(None)?;
/// while let Some(message) = pair.recv() {
///     println!("{} bytes", message.len());
/// }
/// # Ok(())
/// # }
/// ```
pub struct FixedQueuePair {
    sends: RequestRing<()>,
    size: NonZeroUsize,
    direct_poll: DirectPoll,
    fetched: Box<[WorkCompletion; FETCH]>,
    /// Boxed, so that the compiler knows that a call on it changes none of the fields above.
    cold: Box<Cold>,
}

/// What the paths that send and poll seldom touch.
struct Cold {
    /// It keeps the buffers until the device's queue pair is destroyed.
    control: QpControl,
    bell: Bell,
    receives: RequestRing<()>,
    /// The newest receive that has completed.
    filled: Node<()>,
    /// The length of each message that is not read yet.
    unread: VecDeque<u32>,
    sends: u32,
    /// Whether the send ring has been given its room, which happens at the first draft in RTS.
    has_started: bool,
    failure: Option<WcStatus>,
}

// SAFETY: its pointers lead to what it owns or keeps alive, and any thread may call the device.
unsafe impl Send for FixedQueuePair {}

impl FixedQueuePair {
    /// Makes a queue pair in RESET, with these depths, and zeroed buffers of `size` bytes.
    ///
    /// # Errors
    ///
    /// - [`Error::OutOfRange`] if `size` is not from 1 to [`MAX_MESSAGE`], or the depths are more
    ///   than the device allows.
    /// - [`Error::MemoryLockLimit`] if the buffers do not fit under `RLIMIT_MEMLOCK`.
    /// - [`Error::OutOfDescriptors`] or [`Error::Device`] if the memory or a queue cannot be made.
    pub fn new(domain: &Domain, sends: u32, receives: u32, size: usize) -> Result<Self> {
        Error::check_range("the size of a buffer", size as u64, 1, MAX_MESSAGE)?;
        let (device, sizes) =
            (domain.device(), QueueSizes::default().sends(sends).receives(receives));
        let capacity = sizes.capacity(&device.limits())?;
        let stride = size.next_multiple_of(CACHE_LINE);
        // Each of the two rings has one node more than its depth.
        let memory = Memory::zeroed(stride.saturating_mul((sends + receives) as usize + 2))?;
        let region = Region::new(domain, memory, Access::empty(), Sharing::Exclusive)?;
        let (mut address, local_key) =
            (region.start().expose_provenance() as u64, region.local_key);
        let bell = Bell::new(device, sizes.completions())?;
        let mut control = QpControl::create(domain, capacity, &bell, None, false)?;
        control.link(CqLink {
            event_sender: EventSender { events: Weak::new(), bell: bell.clone() },
            cq_index: 0,
            on_ethernet: None,
            can_lend: false,
            watch: None,
            _slots: DropGuard::new(region),
        });
        let mut ring = |side: Side, depth: u32, id: QueueId| {
            let ring = RequestRing::new(device, control.handle(), side, depth, id.wr_id(0));
            let nodes = std::iter::successors(Some(ring.posted()), |node| Some(node.following()));
            for node in nodes.take(depth as usize + 1) {
                // SAFETY: the ring is new, and so all of it is ours.
                let own = unsafe { &mut *node.request() };
                own.segments[0] = Segment { address, length: size as u32, local_key };
                own.request.segment_count = 1;
                address += stride as u64;
            }
            ring
        };
        let id = QueueId::new(0, 1);
        let mut receive_ring = ring(Side::Receive, receives, id.receiving());
        receive_ring.nodes.refresh();
        Ok(Self {
            sends: ring(Side::Send, sends, id),
            size: NonZeroUsize::new(size).expect("it has just been checked"),
            direct_poll: DirectPoll::new(device, bell.queue()),
            fetched: Box::default(),
            cold: Box::new(Cold {
                control,
                bell,
                filled: receive_ring.posted(),
                receives: receive_ring,
                unread: VecDeque::with_capacity(receives as usize),
                sends,
                has_started: false,
                failure: None,
            }),
        })
    }

    /// A handle that changes its state, from any thread.
    pub fn control(&self) -> QpControl {
        self.cold.control.clone()
    }

    /// The next send buffer, for the program to fill and send.
    ///
    /// # Errors
    ///
    /// - [`Error::NotReady`] before RTS.
    /// - [`Error::QueueFull`] if every buffer is drafted or in flight, until one has been polled.
    /// - [`Error::Failed`] in place of either, once a request has failed.
    #[inline(always)]
    pub fn draft(&mut self) -> Result<Draft<'_>> {
        let node = self.sends.nodes.newest().following();
        if self.sends.nodes.vacant().is_none() {
            unusual();
            self.cold.start()?;
            self.sends.nodes.retire(self.sends.nodes.newest());
        }
        Ok(Draft { ring: &mut self.sends, node, size: self.size })
    }

    /// Posts the sends and writes that are drafted, with one doorbell.
    ///
    /// # Errors
    ///
    /// [`Error::Device`] if the device refuses one. The queue pair then goes to ERR.
    #[doc(alias = "ibv_post_send")]
    #[inline(always)]
    pub fn submit(&mut self) -> Result<()> {
        post(&mut self.sends, Side::Send, &self.cold.control)
            .map_err(|cause| self.cold.post_failed(cause))
    }

    /// Takes up to 16 completions, without waiting. It returns how many sends and writes have
    /// ended, and keeps messages for [`recv`](Self::recv).
    ///
    /// # Errors
    ///
    /// [`Error::Failed`] if an earlier poll found a failed request, or a post was refused, and no
    /// completion is left. [`Error::Device`] if the device cannot be polled.
    #[doc(alias = "ibv_poll_cq")]
    #[inline(always)]
    pub fn poll(&mut self) -> Result<usize> {
        // SAFETY: the bell keeps the queue alive.
        let count = match unsafe { self.direct_poll.poll(&mut self.fetched) } {
            Some(count) => count,
            None => {
                unusual();
                self.cold.poll_indirectly(&mut *self.fetched)?
            }
        };
        if count <= 0 {
            return self.cold.check_empty_poll(count).map(|()| 0);
        }
        let (mut ended, mut left, mut next) = (count as usize, count, self.fetched.as_ptr());
        while left != 0 {
            // SAFETY: the device has filled in `count`, which is at most as many as there are.
            let work = unsafe { &*next };
            let oldest = self.sends.nodes.oldest();
            if work.status == status::SUCCESS && work.id == oldest.id() {
                self.sends.nodes.retire(oldest);
            } else {
                self.cold.complete(work);
                ended -= 1;
            }
            (left, next) = (left - 1, next.wrapping_add(1));
        }
        Ok(ended)
    }

    /// Polls, and sleeps until something has ended, a message is unread, or the timeout has come.
    /// It takes a `Duration`, or `None` for no limit.
    ///
    /// # Errors
    ///
    /// [`Error::Failed`] once a request has failed, and [`Error::Device`] or
    /// [`Error::OutOfDescriptors`] if polling or sleeping fails. A timeout is no error, and gives
    /// 0.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<usize> {
        let deadline = timeout.into().and_then(|timeout| Instant::now().checked_add(timeout));
        let mut is_armed = false;
        loop {
            let ended = self.poll()?;
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if ended > 0 || !self.cold.unread.is_empty() || is_late {
                return Ok(ended);
            }
            self.cold.check()?;
            if is_armed {
                self.cold.bell.wait(deadline)?;
            } else {
                self.cold.bell.arm()?;
            }
            is_armed = !is_armed;
        }
    }

    /// The oldest message that has been polled and not read, even after a failure. A peer's write
    /// with immediate data shows as an empty one.
    #[inline]
    pub fn recv(&mut self) -> Option<&[u8]> {
        let length = self.cold.unread.pop_front()? as usize;
        let oldest = self.cold.receives.nodes.oldest();
        self.cold.receives.nodes.retire(oldest);
        // SAFETY: the device is done with the buffer, and only `post_receives` gives it back.
        Some(unsafe { slice::from_raw_parts((*oldest.request()).segments[0].start(), length) })
    }

    /// Posts each receive buffer that is new, or whose message has been read.
    ///
    /// # Errors
    ///
    /// [`Error::NotReady`] before INIT, [`Error::Failed`] once a request has failed, and
    /// [`Error::Device`] if the device refuses a receive. After a refusal the queue pair goes to
    /// ERR.
    #[doc(alias = "ibv_post_recv")]
    pub fn post_receives(&mut self) -> Result<()> {
        let cold = &mut *self.cold;
        cold.require(QpState::Init)?;
        while let Some(vacant) = cold.receives.nodes.vacant() {
            // SAFETY: the node is vacant.
            unsafe { cold.receives.nodes.push(vacant, ()) };
        }
        post(&mut cold.receives, Side::Receive, &cold.control)
            .map_err(|cause| cold.post_failed(cause))?;
        // Linux's rxe does not notice a receive that is posted in ERR until it is moved there
        // again.
        if cold.control.is_failing() {
            cold.control.flush();
        }
        Ok(())
    }
}

/// Posts what is staged. A request that the device refuses never completes, and so is never free.
#[inline(always)]
fn post(ring: &mut RequestRing<()>, side: Side, control: &QpControl) -> io::Result<()> {
    // SAFETY: each request has a buffer that outlives the queue pair, and that is not offered again
    // until it completes.
    unsafe {
        ring.post(|_| (), |list| post_indirectly(control.device(), control.handle(), side, list))
    }
    .inspect_err(|_| ring.skip_staged())
}

#[cold]
fn poll_failed(cause: io::Error) -> Error {
    Error::system("poll a completion queue", cause)
}

impl Cold {
    #[inline]
    fn check(&self) -> Result<()> {
        self.failure.map_or(Ok(()), |failure| Err(Error::Failed(failure)))
    }

    fn require(&self, state: QpState) -> Result<()> {
        self.check()?;
        match self.control.highest_state() {
            highest_state if highest_state < state.into() => {
                Err(Error::NotReady { state: highest_state.into() })
            }
            _ => Ok(()),
        }
    }

    /// Decides what a draft does when the send ring has no room. The ring starts with none, so that
    /// `draft` checks the state and the room in one test. The first call in RTS succeeds, and
    /// `draft` then opens the ring. Any later call means that the queue is full.
    #[cold]
    #[inline(never)]
    fn start(&mut self) -> Result<()> {
        self.require(QpState::ReadyToSend)?;
        if std::mem::replace(&mut self.has_started, true) || self.sends == 0 {
            return Err(Error::QueueFull { depth: self.sends });
        }
        Ok(())
    }

    /// Handles any completion but the success of the oldest send.
    #[cold]
    #[inline(never)]
    fn complete(&mut self, work: &WorkCompletion) {
        let next = self.filled.following();
        if work.status != status::SUCCESS {
            self.failure.get_or_insert(WcStatus::from_code(work.status));
        } else if self.filled != self.receives.posted() && work.id == next.id() {
            // SAFETY: the device has finished with the request.
            let size = unsafe { (*next.request()).segments[0].length };
            let is_write = work.opcode == wc_opcode::RECEIVE_OF_WRITE;
            self.unread.push_back(if is_write { 0 } else { work.length.min(size) });
            self.filled = next;
        }
    }

    #[inline(never)]
    fn poll_indirectly(&self, into: &mut [WorkCompletion]) -> Result<c_int> {
        Ok(self.bell.poll(into).map_err(poll_failed)? as c_int)
    }

    #[cold]
    fn check_empty_poll(&self, count: c_int) -> Result<()> {
        if count < 0 { Err(poll_failed(Errno::IO.into())) } else { self.check() }
    }

    #[cold]
    fn post_failed(&mut self, cause: io::Error) -> Error {
        self.failure.get_or_insert(WcStatus::LocalOperation);
        let _ = self.control.fail();
        Error::system("post a request", cause)
    }
}

impl Drop for Cold {
    fn drop(&mut self) {
        let _ = self.control.fail();
    }
}

impl fmt::Debug for FixedQueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FixedQueuePair").field(&self.cold.control.number()).finish()
    }
}
