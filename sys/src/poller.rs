//! The epoll sets of a stack: one for its background thread, and one for a caller that is blocked.
//!
//! A descriptor in both is exclusive, and Linux wakes only the first of its sets that has a
//! sleeper. So input goes to a blocked caller if there is one, and to the background thread if not,
//! with no system call to change between them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use crate::descriptors::Private;
use crate::wakeup::{Wakeup, time_until, timespec};

/// The token of a wake-up or an alarm, which only end a wait.
const WAKE: u64 = !SHARED;
/// Set in the token of a descriptor that is in both sets.
const SHARED: u64 = 1 << 63;
const EVENTS_PER_WAIT: usize = 64;
/// Wake-ups and the alarm are edge-triggered, so nobody has to read them. That saves a system call.
const EDGE: EventFlags = EventFlags::IN.union(EventFlags::ET);

/// A descriptor that is ready.
#[derive(Clone, Copy)]
pub struct Ready {
    /// What it was watched under.
    pub token: u64,
    /// What it is ready for.
    pub flags: EventFlags,
}

/// Why the background thread's wait has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Woken {
    /// By a signal, such as SIGCONT. Nothing is known of what has come.
    Interrupted,
    /// Only by input that a caller could have taken.
    SharedInput,
    /// By other input, a wake-up, the alarm or the deadline.
    Other,
}

struct Set {
    epoll: Private<OwnedFd>,
    wakeup: Wakeup,
}

impl Set {
    fn new() -> io::Result<Self> {
        let epoll = Private::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        let set = Self { epoll, wakeup: Wakeup::new()? };
        set.add(&set.wakeup, WAKE, EDGE)?;
        Ok(set)
    }

    fn add(&self, descriptor: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::add(&self.epoll, descriptor, EventData::new_u64(token), flags)?)
    }

    fn wait(&self, timeout: Option<Timespec>, ready: &mut Vec<Ready>) -> io::Result<Woken> {
        let mut room = [MaybeUninit::uninit(); EVENTS_PER_WAIT];
        let events = match epoll::wait(&self.epoll, &mut room, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(Woken::Interrupted),
            outcome => outcome?.0,
        };
        let mut is_shared = !events.is_empty();
        for event in events {
            let token = event.data.u64();
            is_shared &= token & SHARED != 0;
            if token != WAKE {
                ready.push(Ready { token: token & !SHARED, flags: event.flags });
            }
        }
        Ok(if is_shared { Woken::SharedInput } else { Woken::Other })
    }
}

/// Descriptors to wait for, each named by a token below 2⁶³ − 1 of its owner's choice.
pub struct Poller {
    background: Set,
    caller: Set,
    alarm: Private<OwnedFd>,
}

impl Poller {
    /// One that watches nothing.
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let alarm = Private::open(|| timerfd_create(TimerfdClockId::Monotonic, flags))?;
        let background = Set::new()?;
        background.add(&alarm, WAKE, EDGE)?;
        Ok(Self { background, caller: Set::new()?, alarm })
    }

    /// Watches a descriptor for the background thread alone.
    pub fn watch(&self, descriptor: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
        self.background.add(descriptor, token, flags)
    }

    /// Changes the flags that [`watch`](Self::watch) has set.
    pub fn rewatch(&self, descriptor: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(&self.background.epoll, descriptor, EventData::new_u64(token), flags)?)
    }

    /// Watches a descriptor for input that a blocked caller may take. Whoever is woken must read
    /// all of it, since the other may never hear of it.
    pub fn watch_for_callers(&self, descriptor: impl AsFd, token: u64) -> io::Result<()> {
        let exclusive = EventFlags::IN | EventFlags::EXCLUSIVE;
        // Linux refuses that flag for another epoll, which a port's wrapper may have.
        match self.caller.add(&descriptor, token, exclusive) {
            Ok(()) => self.watch(descriptor, token | SHARED, exclusive),
            Err(_) => self.watch(descriptor, token, EventFlags::IN),
        }
    }

    /// Stops watching a descriptor, if it was watched.
    pub fn unwatch(&self, descriptor: impl AsFd) {
        for set in [&self.caller, &self.background] {
            let _ = epoll::delete(&set.epoll, &descriptor);
        }
    }

    /// The background thread's wait, which adds to `ready`.
    pub fn wait(&self, deadline: Option<Instant>, ready: &mut Vec<Ready>) -> io::Result<Woken> {
        self.background.wait(time_until(deadline), ready)
    }

    /// Ends the background thread's wait, or else its next one.
    pub fn wake(&self) {
        self.background.wakeup.raise();
    }

    /// Makes the background thread's wait end after this time, without waking it first.
    pub fn set_alarm(&self, after: Duration) {
        // A time of zero would cancel it.
        let it_value = after.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let once = Itimerspec { it_value, it_interval: Default::default() };
        let _ = timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &once);
    }

    pub(crate) fn wait_as_caller(&self, timeout: Option<Duration>, ready: &mut Vec<Ready>) {
        // The background thread reports a poller that does not work.
        let _ = self.caller.wait(timeout.and_then(timespec), ready);
    }

    pub(crate) fn wake_caller(&self) {
        self.caller.wakeup.raise();
    }
}
