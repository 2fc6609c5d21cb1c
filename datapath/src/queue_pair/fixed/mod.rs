//! A queue pair whose buffers never move, for the least work per message.

mod receives;
mod sends;
mod verbs;

use std::num::NonZeroUsize;
use std::sync::Weak;
use std::time::{Duration, Instant};
use std::{fmt, io};

use ibcm_mad::{Access, QpState};
use ibcm_sys::Generation;
use receives::Receives;
pub use sends::Draft;
use sends::Sends;
use verbs::Verbs;

use super::control::CqLink;
use super::{QpControl, QueueSizes};
use crate::backend::{Segment, Sharing, WorkCompletion, status};
use crate::completion::EventSender;
use crate::memory::Region;
use crate::owned::DropGuard;
use crate::{Bell, Domain, Error, MAX_MESSAGE, Memory, Result, WcStatus, inherited};

/// How many completions one call to the device fetches.
const FETCH: usize = 16;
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
    sends: Sends,
    verbs: Verbs,
    generation: Generation,
    fetched: [WorkCompletion; FETCH],
    /// Boxed, so that the compiler knows that a call on it changes none of the fields above.
    cold: Box<Cold>,
}

/// What the paths that send and poll seldom touch.
struct Cold {
    /// It keeps the buffers until the device's queue pair is destroyed.
    control: QpControl,
    bell: Bell,
    receives: Receives,
    depth: u32,
    has_started: bool,
    failure: Option<WcStatus>,
}

// SAFETY: its pointers lead to what it owns or keeps alive, and any thread may call the device.
unsafe impl Send for FixedQueuePair {}

impl FixedQueuePair {
    /// Makes a queue pair in RESET, with these depths, and zeroed buffers of `size` bytes.
    pub fn new(domain: &Domain, sends: u32, receives: u32, size: usize) -> Result<Self> {
        Error::check_range("the size of a buffer", size as u64, 1, MAX_MESSAGE)?;
        let size = NonZeroUsize::new(size).expect("it has just been checked");
        let (device, sizes) =
            (domain.device(), QueueSizes::default().sends(sends).receives(receives));
        let capacity = sizes.capacity(&device.limits())?;
        let stride = size.get().next_multiple_of(CACHE_LINE);
        let memory = Memory::zeroed(stride.saturating_mul(sizes.completions() as usize + 1))?;
        let region = Region::new(domain, memory, Access::empty(), Sharing::Exclusive)?;
        let (start, local_key) = (region.start().expose_provenance(), region.local_key);
        let segment = |index: u32| Segment {
            address: (start + index as usize * stride) as u64,
            length: size.get() as u32,
            local_key,
        };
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
        Ok(Self {
            sends: Sends::new((0..=sends).map(segment), size),
            verbs: Verbs::new(&control, &bell),
            generation: device.generation(),
            fetched: Default::default(),
            cold: Box::new(Cold {
                control,
                bell,
                receives: Receives::new((sends + 1..=sends + receives).map(segment)),
                depth: sends,
                has_started: false,
                failure: None,
            }),
        })
    }

    /// A handle that changes its state, from any thread.
    pub fn control(&self) -> QpControl {
        self.cold.control.clone()
    }

    /// The next send buffer, from RTS on. It fails with [`Error::QueueFull`] until one is polled.
    #[inline]
    pub fn draft(&mut self) -> Result<Draft<'_>> {
        if self.sends.is_full() {
            self.cold.start()?;
            self.sends.open();
        }
        // SAFETY: there is room, and the buffers live as long as we do.
        Ok(unsafe { self.sends.draft() })
    }

    /// Posts the sends and writes that are drafted, with one doorbell. If the device refuses one,
    /// the queue pair goes to ERR.
    #[inline]
    pub fn submit(&mut self) -> Result<()> {
        if self.generation.is_inherited() {
            return Err(Cold::inherited());
        }
        // SAFETY: the list is whole, and its buffers are not offered again until they complete.
        match self.sends.post_drafted(|first| unsafe { self.verbs.post(first) }) {
            0 => Ok(()),
            code => Err(self.cold.post_failed(crate::verbs::cause(code))),
        }
    }

    /// Takes up to 16 completions, without waiting. It gives how many sends and writes have ended,
    /// and keeps messages for [`recv`](Self::recv). Once a request has failed, so does this.
    #[inline]
    pub fn poll(&mut self) -> Result<usize> {
        if self.generation.is_inherited() {
            return Err(Cold::inherited());
        }
        // SAFETY: the bell keeps the queue alive.
        let count = unsafe { self.verbs.poll(&mut self.fetched) };
        if count <= 0 {
            return self.cold.check_empty_poll(count).map(|()| 0);
        }
        let mut ended = count as usize;
        // SAFETY: the device has filled in `count`, which is at most as many as there are.
        for work in unsafe { self.fetched.get_unchecked(..ended) } {
            if work.status != status::SUCCESS || !self.sends.retire(work.id) {
                self.cold.complete(work);
                ended -= 1;
            }
        }
        Ok(ended)
    }

    /// Polls, and sleeps until something has ended, a message is unread, or the timeout has come.
    /// It takes a `Duration`, or `None` for no limit.
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<usize> {
        let deadline = timeout.into().and_then(|timeout| Instant::now().checked_add(timeout));
        let mut is_armed = false;
        loop {
            let ended = self.poll()?;
            let is_late = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if ended > 0 || self.cold.receives.has_unread() || is_late {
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
        self.cold.receives.read()
    }

    /// Posts, from INIT on, each receive buffer that is new or whose message has been read.
    /// If the device refuses one, the queue pair goes to ERR.
    pub fn post_receives(&mut self) -> Result<()> {
        let cold = &mut *self.cold;
        cold.require(QpState::Init)?;
        cold.receives.post(&cold.control).map_err(|cause| cold.post_failed(cause))?;
        // Linux's rxe does not notice a receive that is posted in ERR until it is moved there
        // again.
        if cold.control.is_failing() {
            cold.control.flush();
        }
        Ok(())
    }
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

    /// There is no room until RTS, so that a draft has one thing to check.
    #[cold]
    fn start(&mut self) -> Result<()> {
        self.require(QpState::ReadyToSend)?;
        if std::mem::replace(&mut self.has_started, true) || self.depth == 0 {
            return Err(Error::QueueFull { depth: self.depth });
        }
        Ok(())
    }

    /// Handles any completion but the success of the oldest send.
    #[cold]
    fn complete(&mut self, work: &WorkCompletion) {
        if work.status == status::SUCCESS {
            self.receives.complete(work);
        } else {
            self.failure.get_or_insert(WcStatus::from_code(work.status));
        }
    }

    #[cold]
    fn check_empty_poll(&self, count: i32) -> Result<()> {
        if count < 0 {
            return Err(Error::system("poll a completion queue", rustix::io::Errno::IO));
        }
        self.check()
    }

    #[cold]
    fn post_failed(&mut self, cause: io::Error) -> Error {
        self.failure.get_or_insert(WcStatus::LocalOperation);
        let _ = self.control.fail();
        Error::system("post a request", cause)
    }

    #[cold]
    fn inherited() -> Error {
        Error::system("use a queue pair", inherited::error())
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
