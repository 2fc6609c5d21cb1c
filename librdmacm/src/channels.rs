//! Event channels, and waiting on one.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use ibcm_process::Private;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::abi::{CmEvent, EventChannel};
use crate::entry::{enter, given, given_mut, status};
use crate::fault::{Fault, Outcome};
use crate::library::Library;

unsafe extern "C-unwind" {
    fn recv(socket: c_int, room: *mut c_void, length: usize, flags: c_int) -> isize;
}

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
struct Bell(Private<OwnedFd>);

impl Bell {
    fn new() -> Outcome<Self> {
        let socket = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        })?;
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        let bell = Self(socket);
        // Until it was connected, anyone could send to it.
        while bell.take() {}
        Ok(bell)
    }

    fn put(&self) {
        net::send(&self.0, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    }

    fn take(&self) -> bool {
        net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT).is_ok()
    }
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
        // Each event sends a byte, for edge-triggered epoll, and one byte stays.
        events.watch(move |is_readable| {
            is_readable.then(|| rung.put());
            was_readable.swap(is_readable, SeqCst).then(|| rung.take());
        });
        let public = EventChannel { fd: bell.0.as_raw_fd() };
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
            self.events.while_readable(|| {
                self.bell.put();
                self.bell.take();
            });
        }
    }

    /// Waits for the next event. If there is none to be had, it sets `errno`.
    pub fn next_event(&self, name: &'static str) -> Option<*mut CmEvent> {
        loop {
            let taken = enter(name, || {
                self.library
                    .require_own()
                    .and_then(|()| self.take_event())
                    .inspect(|_| self.pass_the_turn())
            });
            if self.library.is_left_behind() {
                // SAFETY: it takes nothing.
                unsafe { libc::pause() };
                continue;
            }
            if let Some(event) = taken? {
                return Some(event);
            }
            self.waiters.fetch_add(1, SeqCst);
            // SAFETY: there is room for no bytes.
            let errno = (unsafe { recv(self.public.fd, ptr::null_mut(), 0, libc::MSG_PEEK) } < 0)
                .then(|| std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO));
            self.waiters.fetch_sub(1, SeqCst);
            if let Some(errno) = errno {
                return enter(name, || Err(Fault::new(errno, "no event has come")));
            }
        }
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
        // SAFETY: the program's promise.
        let checked = enter(NAME, || unsafe { given_mut("the event's place", event).and(given("the channel", channel.cast::<Channel>())) });
        let Some(taken) = checked.and_then(|channel| channel.latest().next_event(NAME)) else { return -1 };
        // SAFETY: it was checked.
        unsafe { event.write(taken) };
        0
    }

    fn rdma_ack_cm_event(event: *mut CmEvent) -> c_int {
        // SAFETY: the program's promise.
        status("rdma_ack_cm_event", || unsafe { given("the event", event).map(|_| crate::events::acknowledge(event)) })
    }
}
