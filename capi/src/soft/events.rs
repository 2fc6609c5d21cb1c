//! A queue of events behind a descriptor. It serves both completion channels and a context's
//! asynchronous events. Each object counts its unacknowledged events, because destroying it must
//! wait for them.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Instant;

use ibcm_sys::{Condvar, Mutex};

use crate::abi::Opaque;
use crate::entry::{ACK_WARNING_DELAY, enter};
use crate::error::{Error, Result};
use crate::ready::{ReadySocket, await_readable, test_cancel};

/// What events are about: a completion queue, a queue pair or a shared receive queue.
#[derive(Default)]
pub struct Source {
    object: AtomicPtr<std::ffi::c_void>,
    /// How many of its events the program has read, and not acknowledged.
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

impl Source {
    /// Records the pointer that events will carry. It is known only after the object has been
    /// created.
    pub fn set_object(&self, object: Opaque) {
        self.object.store(object, SeqCst);
    }

    pub fn acknowledge(&self, count: u32) {
        let mut held = self.unacknowledged.lock();
        *held = held.saturating_sub(count);
        self.acknowledged.notify_all();
    }

    /// Waits until the program has acknowledged every event that it has read, as a destroy does in
    /// libibverbs.
    pub fn await_acknowledgements(&self, name: &str) {
        let (mut held, warn_at) = (self.unacknowledged.lock(), Instant::now() + ACK_WARNING_DELAY);
        while *held > 0 && self.acknowledged.wait(&mut held, Some(warn_at)) {}
        if *held > 0 {
            tracing::warn!("{name} waits for the program to acknowledge {held} events");
        }
        while *held > 0 {
            self.acknowledged.wait(&mut held, None);
        }
    }
}

/// An event that has been read: its object, and for an asynchronous one its type.
pub type Event = (Opaque, u32);

pub struct Events {
    waiting: Mutex<Waiting>,
    descriptor: c_int,
}

struct Waiting {
    events: VecDeque<(Arc<Source>, u32)>,
    /// The socket that is readable exactly while there is an event. It is `None` once the context
    /// is closed.
    ready: Option<ReadySocket>,
}

impl Events {
    pub fn new() -> Result<Arc<Self>> {
        let ready = ReadySocket::new()?;
        let descriptor = ready.socket.as_raw_fd();
        Ok(Arc::new(Self {
            waiting: Waiting { events: VecDeque::new(), ready: Some(ready) }.into(),
            descriptor,
        }))
    }

    pub fn descriptor(&self) -> c_int {
        self.descriptor
    }

    /// Closes the descriptor at once, even though objects that the program has leaked may still
    /// refer to this queue.
    pub fn close(&self) {
        self.waiting.lock().ready = None;
    }

    pub fn push(&self, source: &Arc<Source>, kind: u32) {
        let Waiting { events, ready: Some(ready) } = &mut *self.waiting.lock() else { return };
        events.push_back((source.clone(), kind));
        if events.len() == 1 { ready.put() } else { ready.make_edge() }
    }

    /// Drops the unread events of an object that is being destroyed.
    pub fn discard(&self, gone: &Arc<Source>) {
        self.remove(|waiting| waiting.retain(|(source, _)| !Arc::ptr_eq(source, gone)));
    }

    fn take(&self) -> Option<Event> {
        self.remove(|waiting| {
            let (source, kind) = waiting.pop_front()?;
            *source.unacknowledged.lock() += 1;
            Some((source.object.load(SeqCst), kind))
        })
    }

    fn remove<T>(&self, remove: impl FnOnce(&mut VecDeque<(Arc<Source>, u32)>) -> T) -> T {
        let Waiting { events, ready } = &mut *self.waiting.lock();
        let was_empty = events.is_empty();
        let removed = remove(events);
        if let Some(ready) = ready.as_ref().filter(|_| events.is_empty() && !was_empty) {
            ready.take();
        }
        removed
    }

    /// Waits for the next event as a `read` of the descriptor would, or sets `errno`.
    ///
    /// A reader has only a weak reference while it waits, so that one which is cancelled keeps no
    /// descriptor open.
    pub fn next<'a>(name: &str, find: impl FnOnce() -> Result<&'a Arc<Self>>) -> Option<Event> {
        test_cancel();
        let share = enter(name, || Ok(Arc::downgrade(find()?).into_raw()))?;
        // SAFETY: it has just come from `into_raw`.
        let share = ManuallyDrop::new(unsafe { Weak::from_raw(share) });
        let mut failure = None;
        let event = loop {
            let taken = enter(name, || {
                let events = share
                    .upgrade()
                    .filter(|events| events.waiting.lock().ready.is_some())
                    .ok_or_else(|| Error::new(libc::EBADF, "it is destroyed"))?;
                match (events.take(), failure) {
                    (None, Some(errno)) => Err(Error::new(errno, "no event has come")),
                    (event, _) => Ok(event.ok_or(events.descriptor())),
                }
            });
            match taken {
                Some(Err(descriptor)) => failure = await_readable(descriptor).err(),
                _ => break taken.and_then(Result::ok),
            }
        };
        drop(ManuallyDrop::into_inner(share));
        event
    }
}
