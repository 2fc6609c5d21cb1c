//! Event channels, and waiting on one.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ibcm_sys::{BlockedSignals, Mutex, PerProcess, Private};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::abi::{CmEvent, EventChannel};
use crate::entry::{enter, given, status};
use crate::fault::{Fault, Outcome, require};
use crate::library::Library;

unsafe extern "C-unwind" {
    fn recv(socket: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize;
    fn pause() -> c_int;
    fn pthread_testcancel();
}

/// How many destroyed channels keep their addresses, though nothing else. Programs such as rping
/// destroy one while a thread that has just acknowledged its last event is on its way back to it.
const REMEMBERED: usize = 64;
/// A wait begins on the ports themselves, which saves a switch of thread for each MAD. That wait
/// cannot restart after a signal, or be cancelled, so both are held back, and for no longer than this.
const DIRECT_WAIT: Duration = Duration::from_millis(20);

#[repr(C)]
pub struct Channel {
    pub public: EventChannel,
    pub events: ibcm::cm::EventChannel,
    pub library: &'static Library,
    bell: Arc<Bell>,
    /// Threads that wait on the descriptor. A cancelled one stays counted, which costs little.
    waiters: AtomicUsize,
    /// In a child of `fork`, what takes its place once it is given a new ID.
    successor: OnceLock<Arc<Channel>>,
    /// For such a one, the address of the channel that the program has.
    predecessor: Option<usize>,
}

/// A socket that is connected to itself, and holds a byte while an event waits.
///
/// Peeking at it waits as Linux's channel does: it obeys O_NONBLOCK and SA_RESTART, and a thread
/// can be cancelled there.
struct Bell {
    socket: Private<OwnedFd>,
    /// Whether the latest reader blocked here, and so needs no edge for each event.
    is_blocked_on: AtomicBool,
}

impl Bell {
    fn new() -> Outcome<Self> {
        let socket = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        })?;
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        let bell = Self { socket, is_blocked_on: AtomicBool::new(false) };
        // Until it was connected, anyone could send to it.
        while bell.take() {}
        Ok(bell)
    }

    fn put(&self) {
        net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    }

    /// Wakes an edge-triggered epoll, or one more waiter.
    fn make_edge(&self) {
        self.put();
        self.take();
    }

    fn take(&self) -> bool {
        net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).is_ok()
    }
}

/// What a reader does next.
#[derive(Clone, Copy)]
enum Turn {
    Return(*mut CmEvent),
    WaitOn(c_int),
    /// The channel has been destroyed. As on Linux, only a signal ends the wait.
    Sleep,
}

impl Channel {
    pub fn new() -> Outcome<Arc<Self>> {
        Self::after(None)
    }

    fn after(predecessor: Option<usize>) -> Outcome<Arc<Self>> {
        let library = Library::get()?;
        let (events, bell) = (library.stack.event_channel(), Arc::new(Bell::new()?));
        let rung = bell.clone();
        let was_readable = AtomicBool::new(false);
        events.watch(move |_, is_readable| {
            // A stopped stack makes every channel readable, with no event.
            let is_readable = is_readable && !library.is_exiting();
            match (was_readable.swap(is_readable, SeqCst), is_readable) {
                (false, true) => rung.put(),
                (true, false) => _ = rung.take(),
                (true, true) if !rung.is_blocked_on.load(SeqCst) => rung.make_edge(),
                _ => {}
            }
        });
        let public = EventChannel { fd: bell.socket.as_raw_fd() };
        Ok(Arc::new(Self {
            public,
            events,
            library,
            bell,
            waiters: AtomicUsize::new(0),
            successor: OnceLock::new(),
            predecessor,
        }))
    }

    /// A share of one that the program has. See the crate's promise.
    pub unsafe fn share(channel: *const EventChannel) -> Outcome<Option<Arc<Self>>> {
        // SAFETY: the program's pointer is one from `Arc::into_raw`, whose share it still has.
        let given = (!channel.is_null()).then(|| unsafe {
            Arc::increment_strong_count(channel.cast::<Self>());
            Arc::from_raw(channel.cast::<Self>())
        });
        given.map(Self::renewed).transpose()
    }

    /// Itself, or in a child of `fork` a new one behind the same descriptor.
    fn renewed(self: Arc<Self>) -> Outcome<Arc<Self>> {
        if !self.library.stack.is_inherited() {
            return Ok(self);
        }
        let new = self.successor.get().cloned().map_or_else(
            || Self::after(Some(self.as_the_program_has_it().expose_provenance())),
            Ok,
        )?;
        let successor = self.successor.get_or_init(|| {
            // SAFETY: both descriptors are open, and stay so.
            unsafe {
                let number = (*self.as_the_program_has_it()).fd;
                libc::fcntl(new.public.fd, libc::F_SETFL, libc::fcntl(number, libc::F_GETFL));
                libc::dup3(new.public.fd, number, libc::O_CLOEXEC);
            }
            new
        });
        successor.clone().renewed()
    }

    fn latest(&self) -> &Self {
        self.successor.get().map_or(self, |successor| successor.latest())
    }

    pub fn as_the_program_has_it(&self) -> *const EventChannel {
        self.predecessor.map_or(&raw const self.public, ptr::with_exposed_provenance)
    }

    /// A byte wakes one waiter only, so each that leaves wakes the next.
    fn pass_the_turn(&self) {
        if self.waiters.load(SeqCst) > 0 {
            self.events.while_readable(|| self.bell.make_edge());
        }
    }

    fn take_turn(&self, is_first: bool) -> Outcome<Turn> {
        let take = |timeout| {
            let taken = self.library.require_own().and_then(|()| self.take_event(timeout));
            let taken = if taken.is_err() && self.library.is_left_behind() { None } else { taken? };
            self.pass_the_turn();
            Outcome::Ok(taken.map(Turn::Return))
        };
        if let Some(event) = take(Duration::ZERO)? {
            return Ok(event);
        }
        let blocks =
            !rustix::fs::fcntl_getfl(&self.bell.socket)?.contains(rustix::fs::OFlags::NONBLOCK);
        self.bell.is_blocked_on.store(blocks, SeqCst);
        if !blocks {
            return Err(Fault::new(libc::EAGAIN, "no event has come"));
        }
        if is_first {
            let signals = BlockedSignals::new();
            if let Some(event) = take(DIRECT_WAIT)? {
                return Ok(event);
            }
            if signals.would_interrupt() {
                return Err(Fault::new(libc::EINTR, "no event has come"));
            }
        }
        self.waiters.fetch_add(1, SeqCst);
        Ok(Turn::WaitOn(self.public.fd))
    }

    /// Waits for the next event of a channel that the program has. If there is none to be had, it
    /// sets `errno`.
    ///
    /// Another thread may destroy the channel meanwhile. A reader has only a weak share while it
    /// waits, so that one which is cancelled keeps no descriptor open.
    pub unsafe fn next_event(
        given: *const EventChannel,
        name: &'static str,
    ) -> Option<*mut CmEvent> {
        // SAFETY: no frame has anything to drop yet. A busy channel may never get to `recv`.
        unsafe { pthread_testcancel() };
        // SAFETY: it points into an `Arc`, whose memory is still there. The clone is our own share.
        let channel = ManuallyDrop::new(unsafe { Weak::from_raw(given.cast::<Self>()) });
        let channel = ManuallyDrop::new(Weak::clone(&channel));
        let errno = || std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO);
        let (mut is_counted, mut failure) = (false, None);
        let event = loop {
            let turn = enter(name, || {
                let alive = channel.upgrade();
                let alive = alive.as_deref().map(Self::latest);
                alive.filter(|_| is_counted).inspect(|it| _ = it.waiters.fetch_sub(1, SeqCst));
                // Any other failure came of the descriptor's closing.
                match failure.filter(|&errno| errno == libc::EINTR || alive.is_some()) {
                    Some(errno) => Err(Fault::new(errno, "no event has come")),
                    None => alive.map_or(Ok(Turn::Sleep), |it| it.take_turn(!is_counted)),
                }
            });
            let has_failed = match turn {
                None => break None,
                Some(Turn::Return(event)) => break Some(event),
                // SAFETY: there is room for no bytes.
                Some(Turn::WaitOn(fd)) => unsafe {
                    recv(fd, ptr::null_mut(), 0, libc::MSG_PEEK) < 0
                },
                // SAFETY: it takes nothing.
                Some(Turn::Sleep) => unsafe { pause() < 0 },
            };
            (is_counted, failure) = (true, has_failed.then(errno));
        };
        drop(ManuallyDrop::into_inner(channel));
        event
    }

    fn remember(self: &Arc<Self>) {
        static DESTROYED: PerProcess<Mutex<VecDeque<Weak<Channel>>>> = PerProcess::new();
        let mut destroyed = DESTROYED.get_or_init(Mutex::default).lock();
        destroyed.truncate(REMEMBERED - 1);
        destroyed.push_front(Arc::downgrade(self));
    }
}

export! { "1.0"
    fn rdma_create_event_channel() -> *const EventChannel {
        enter("rdma_create_event_channel", || Ok(Arc::into_raw(Channel::new()?).cast())).unwrap_or_default()
    }

    fn rdma_destroy_event_channel(channel: *const EventChannel) {
        enter("rdma_destroy_event_channel", || {
            // SAFETY: the program's promise. It gives up its share.
            let channel = unsafe { given("the channel", channel).map(|_| Arc::from_raw(channel.cast::<Channel>())) }?;
            channel.remember();
            // As on Linux, its IDs end with it.
            let latest = channel.latest();
            if (Arc::strong_count(&channel) > 1 || latest.predecessor.is_some()) && !latest.library.stack.is_inherited() {
                let all: Vec<_> = latest.library.identifiers.lock().values().cloned().collect();
                all.iter().filter(|one| ptr::eq(&*one.channel(), latest)).for_each(|one| one.id.destroy());
            }
            Ok(())
        });
    }

    fn rdma_get_cm_event(channel: *const EventChannel, event: *mut *mut CmEvent) -> c_int {
        const NAME: &str = "rdma_get_cm_event";
        let checked = enter(NAME, || require(!channel.is_null() && !event.is_null(), "the channel or the event's place is null"));
        // SAFETY: the program's promise.
        let Some(taken) = checked.and_then(|()| unsafe { Channel::next_event(channel, NAME) }) else { return -1 };
        // SAFETY: it was checked.
        unsafe { event.write(taken) };
        0
    }

    fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
        // SAFETY: the program's promise.
        status("rdma_ack_cm_event", || unsafe { given("the event", event).map(|_| crate::events::acknowledge(event)) })
    }
}
