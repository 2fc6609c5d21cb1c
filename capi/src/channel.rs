//! An `rdma_event_channel`: one of the stack's event channels, and a descriptor that is readable
//! while it has an event. `waiting` has the exported functions, and `convert` builds the events. A
//! child of `fork` that creates an ID on an inherited channel gets a replacement behind the same
//! descriptor.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use ibcm_sys::{Mutex, PerProcess};

use crate::abi::EventChannel;
use crate::error::Result;
use crate::library::Library;
use crate::ready::ReadySocket;

/// How many destroyed channels keep their memory allocated. Programs such as rping destroy a
/// channel while another thread is about to call `rdma_get_cm_event` on it again, and that call
/// must not read freed memory.
const KEPT_ADDRESSES: usize = 64;

#[repr(C)]
pub struct Channel {
    pub public: EventChannel,
    pub events: ibcm::cm::EventChannel,
    pub library: &'static Library,
    pub ready: Arc<ReadySocket>,
    /// Whether the latest reader made a blocking call. Such a reader does not use edge-triggered
    /// epoll, so it needs no new edge for each event.
    pub is_blocked_on: Arc<AtomicBool>,
    /// Threads that wait on the descriptor. A cancelled one stays counted, which costs little.
    pub waiters: AtomicUsize,
    /// In a child of `fork`: the channel that replaces this inherited one.
    successor: OnceLock<Arc<Channel>>,
    /// For a replacement: the address of the original channel, which the program still uses.
    pub predecessor: Option<usize>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        Self::after(None)
    }

    fn after(predecessor: Option<usize>) -> Result<Arc<Self>> {
        let library = Library::get()?;
        let (events, ready) = (library.stack.event_channel(), Arc::new(ReadySocket::new()?));
        let is_blocked_on = Arc::<AtomicBool>::default();
        let (watched, needs_no_edge) = (ready.clone(), is_blocked_on.clone());
        let was_readable = AtomicBool::new(false);
        events.watch(move |_, is_readable| {
            // A stopped stack makes every channel readable, with no event.
            let is_readable = is_readable && !library.is_exiting();
            match (was_readable.swap(is_readable, SeqCst), is_readable) {
                (false, true) => watched.put(),
                (true, false) => _ = watched.take(),
                (true, true) if !needs_no_edge.load(SeqCst) => watched.make_edge(),
                _ => {}
            }
        });
        let public = EventChannel { fd: ready.socket.as_raw_fd() };
        Ok(Arc::new(Self {
            public,
            events,
            library,
            ready,
            is_blocked_on,
            waiters: AtomicUsize::new(0),
            successor: OnceLock::new(),
            predecessor,
        }))
    }

    /// Takes a reference to a program's channel, or returns `None` for null. The program's pointers
    /// must be valid.
    pub unsafe fn share(channel: *const EventChannel) -> Result<Option<Arc<Self>>> {
        // SAFETY: the program's pointer is one from `Arc::into_raw`, whose reference it still has.
        let given = (!channel.is_null()).then(|| unsafe {
            Arc::increment_strong_count(channel.cast::<Self>());
            Arc::from_raw(channel.cast::<Self>())
        });
        given.map(Self::renewed).transpose()
    }

    /// Returns this channel, or if it is inherited, its replacement behind the same descriptor.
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

    /// Keeps the memory of a channel that is being destroyed. See `KEPT_ADDRESSES`.
    pub fn keep_address(self: &Arc<Self>) {
        static DESTROYED: PerProcess<Mutex<VecDeque<Weak<Channel>>>> = PerProcess::new();
        let mut destroyed = DESTROYED.get_or_init(Mutex::default).lock();
        destroyed.truncate(KEPT_ADDRESSES - 1);
        destroyed.push_front(Arc::downgrade(self));
    }
}
