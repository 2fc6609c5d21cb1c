//! An event channel, and the socket that is readable while it has an event.

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use ibcm_sys::{Mutex, PerProcess, Private};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::abi::EventChannel;
use crate::error::Result;
use crate::library::Library;

/// How many destroyed channels keep their addresses, though nothing else. Programs such as rping
/// destroy one while a thread that has just acknowledged its last event is on its way back to it.
const KEPT_ADDRESSES: usize = 64;

#[repr(C)]
pub struct Channel {
    pub public: EventChannel,
    pub events: ibcm::cm::EventChannel,
    pub library: &'static Library,
    pub ready: Arc<ReadySocket>,
    /// Threads that wait on the descriptor. A cancelled one stays counted, which costs little.
    pub waiters: AtomicUsize,
    /// In a child of `fork`, what takes its place once it is given a new ID.
    successor: OnceLock<Arc<Channel>>,
    /// For such a one, the address of the channel that the program has.
    pub predecessor: Option<usize>,
}

/// A socket that is connected to itself, and holds a byte while an event waits.
///
/// Peeking at it waits as Linux's channel does: it obeys O_NONBLOCK and SA_RESTART, and a thread
/// can be cancelled there.
pub struct ReadySocket {
    pub socket: Private<OwnedFd>,
    /// Whether the latest reader blocked here, and so needs no edge for each event.
    pub is_blocked_on: AtomicBool,
}

impl ReadySocket {
    fn new() -> Result<Self> {
        let socket = Private::open(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        })?;
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::connect(&socket, &net::getsockname(&socket)?)?;
        let ready = Self { socket, is_blocked_on: AtomicBool::new(false) };
        // Until it was connected, anyone could send to it.
        while ready.take() {}
        Ok(ready)
    }

    fn put(&self) {
        net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL).ok();
    }

    /// Wakes an edge-triggered epoll, or one more waiter.
    pub fn make_edge(&self) {
        self.put();
        self.take();
    }

    fn take(&self) -> bool {
        net::recv(&self.socket, &mut [0], RecvFlags::DONTWAIT).is_ok()
    }
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        Self::after(None)
    }

    fn after(predecessor: Option<usize>) -> Result<Arc<Self>> {
        let library = Library::get()?;
        let (events, ready) = (library.stack.event_channel(), Arc::new(ReadySocket::new()?));
        let watched = ready.clone();
        let was_readable = AtomicBool::new(false);
        events.watch(move |_, is_readable| {
            // A stopped stack makes every channel readable, with no event.
            let is_readable = is_readable && !library.is_exiting();
            match (was_readable.swap(is_readable, SeqCst), is_readable) {
                (false, true) => watched.put(),
                (true, false) => _ = watched.take(),
                (true, true) if !watched.is_blocked_on.load(SeqCst) => watched.make_edge(),
                _ => {}
            }
        });
        let public = EventChannel { fd: ready.socket.as_raw_fd() };
        Ok(Arc::new(Self {
            public,
            events,
            library,
            ready,
            waiters: AtomicUsize::new(0),
            successor: OnceLock::new(),
            predecessor,
        }))
    }

    /// A share of one that the program has. See the crate's promise.
    pub unsafe fn share(channel: *const EventChannel) -> Result<Option<Arc<Self>>> {
        // SAFETY: the program's pointer is one from `Arc::into_raw`, whose share it still has.
        let given = (!channel.is_null()).then(|| unsafe {
            Arc::increment_strong_count(channel.cast::<Self>());
            Arc::from_raw(channel.cast::<Self>())
        });
        given.map(Self::renewed).transpose()
    }

    /// Itself, or in a child of `fork` a new one behind the same descriptor.
    fn renewed(self: Arc<Self>) -> Result<Arc<Self>> {
        if !self.library.stack.is_inherited() {
            return Ok(self);
        }
        let new = self
            .successor
            .get()
            .cloned()
            .map_or_else(|| Self::after(Some(self.public_pointer().expose_provenance())), Ok)?;
        let successor = self.successor.get_or_init(|| {
            // SAFETY: both descriptors are open, and stay so.
            unsafe {
                let number = (*self.public_pointer()).fd;
                libc::fcntl(new.public.fd, libc::F_SETFL, libc::fcntl(number, libc::F_GETFL));
                libc::dup3(new.public.fd, number, libc::O_CLOEXEC);
            }
            new
        });
        successor.clone().renewed()
    }

    pub fn latest(&self) -> &Self {
        self.successor.get().map_or(self, |successor| successor.latest())
    }

    pub fn public_pointer(&self) -> *const EventChannel {
        self.predecessor.map_or(&raw const self.public, ptr::with_exposed_provenance)
    }

    pub fn keep_address(self: &Arc<Self>) {
        static DESTROYED: PerProcess<Mutex<VecDeque<Weak<Channel>>>> = PerProcess::new();
        let mut destroyed = DESTROYED.get_or_init(Mutex::default).lock();
        destroyed.truncate(KEPT_ADDRESSES - 1);
        destroyed.push_front(Arc::downgrade(self));
    }
}
