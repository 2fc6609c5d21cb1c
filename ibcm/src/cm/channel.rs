//! Event channels. The events themselves wait in the runtime, so a channel is only a handle to its
//! queue there, plus the descriptor that an event loop can watch.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ibcm_cm_core::id::IdKind;
use ibcm_sys::Wakeup;

use super::id::{Event, Id};
use super::queue::EventQueue;
use crate::deadline::Deadline;
use crate::runtime::Signal;
use crate::{Error, ErrorKind, Result, Stack};

/// Where the events of any number of IDs wait, in order: an `rdma_event_channel`. Clones share it.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::on("soft")?;
/// let channel = stack.event_channel();
/// let id = channel.create_id()?;
/// assert!(channel.try_next_event()?.is_none());
///
/// id.resolve_address((stack.addresses()[0], 7471), std::time::Duration::from_secs(60))?;
/// let event = channel.next_event()?;
/// assert_eq!(event.id, id.key());
/// assert!(matches!(event.kind, ibcm::cm::EventKind::AddressResolved));
/// # Ok(())
/// # }
/// ```
#[doc(alias = "rdma_event_channel")]
#[derive(Clone)]
pub struct EventChannel(Arc<Shared>);

struct Shared {
    queue: EventQueue,
    /// These are made on demand, so that a channel which is only waited on costs no descriptor.
    descriptor: OnceLock<Arc<Wakeup>>,
    signal: OnceLock<Arc<Signal>>,
}

impl Stack {
    /// Makes a channel for IDs of your own.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn event_channel(&self) -> EventChannel {
        let (descriptor, signal) = Default::default();
        EventChannel(Arc::new(Shared { queue: EventQueue::new(self), descriptor, signal }))
    }
}

impl EventChannel {
    /// Makes an ID whose events come here. It fails with [`ErrorKind::Stopped`] after a shutdown.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id(&self) -> Result<Id> {
        self.create_id_of(IdKind::default())
    }

    /// Makes an ID in another port space, or for another kind of queue pair. It fails with
    /// [`ErrorKind::Stopped`] after a shutdown.
    #[doc(alias = "rdma_create_id")]
    pub fn create_id_of(&self, kind: IdKind) -> Result<Id> {
        Id::create(&self.0.queue.stack, Some(self.0.queue.key), kind, |_| Ok(()))
    }

    /// Waits for the next event. If it is a peer's acceptance, this moves the attached queue pair
    /// to RTS and confirms, on the calling thread.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Stopped`] after a shutdown. The failure of an ID's step is an event, not an
    /// error of this call.
    #[doc(alias("rdma_get_cm_event", "rdma_ack_cm_event"))]
    pub fn next_event(&self) -> Result<Event> {
        self.0.queue.next_by(Deadline::NEVER)?.ok_or_else(Error::late)
    }

    /// Waits and fails as [`next_event`](Self::next_event) does, but gives `None` after `timeout`.
    /// With a timeout of zero it does not wait.
    pub fn next_event_timeout(&self, timeout: Duration) -> Result<Option<Event>> {
        self.0.queue.next_by(Deadline::after(timeout))
    }

    /// Takes the next event, if one waits. It fails with [`ErrorKind::Stopped`] after a shutdown.
    pub fn try_next_event(&self) -> Result<Option<Event>> {
        self.next_event_timeout(Duration::ZERO)
    }

    /// For poll, epoll or mio: it is readable exactly while an event waits, or once the stack has
    /// stopped. An event that a blocked thread is about to take does not count.
    ///
    /// The first call makes the descriptor, and fails with [`ErrorKind::OutOfResources`] if the
    /// process can have no more.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        let descriptor = match self.0.descriptor.get() {
            Some(descriptor) => descriptor,
            None => {
                let new = Arc::new(Wakeup::new()?);
                self.0.descriptor.get_or_init(|| new)
            }
        };
        let shown = descriptor.clone();
        self.watch(move |was_readable, is_readable| match (was_readable, is_readable) {
            // Raising it for each event wakes an edge-triggered poller each time.
            (_, true) => shown.raise(),
            (true, false) => shown.clear(),
            _ => {}
        });
        Ok(descriptor.as_fd())
    }

    /// For a descriptor of another kind: calls `show`, on one thread at a time, with whether the
    /// channel was readable and whether it is now. Both are true when one more event has come.
    /// A channel keeps its first `show`.
    #[doc(hidden)]
    pub fn watch(&self, show: impl Fn(bool, bool) + Send + Sync + 'static) {
        let EventQueue { stack, key } = &self.0.queue;
        self.0.signal.get_or_init(|| {
            let signal = Arc::new(Signal::new(show));
            stack.runtime().report(|core| {
                if let Some((_, readers)) = core.ids.channel(*key) {
                    readers.signal = Some(signal.clone());
                }
                core.notify_readers(*key);
            });
            signal
        });
    }

    /// If [`watch`](Self::watch) has shown it as readable, runs `action` before that can change.
    #[doc(hidden)]
    pub fn while_readable(&self, action: impl FnOnce()) {
        let shown = self.0.signal.get().map(|signal| signal.shown.lock());
        if shown.as_deref() == Some(&true) {
            action();
        }
    }

    pub(crate) fn queue(&self) -> &EventQueue {
        &self.0.queue
    }
}

impl Id {
    /// Moves the ID to another channel, with its unread events. A synchronous ID stops being
    /// synchronous.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the channel belongs to another stack.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&self, to: &EventChannel) -> Result<()> {
        if !self.stack().is_same(&to.queue().stack) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the channel belongs to another stack",
            ));
        }
        self.move_to(to.queue(), None)
    }
}

impl fmt::Debug for EventChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.queue.key.fmt(f)
    }
}
