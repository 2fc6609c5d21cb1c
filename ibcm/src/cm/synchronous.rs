//! IDs with no channel, whose calls wait for their events. Such an ID has a private event queue.
//! Each call that starts a step goes through `Call`, which reads that queue until the step ends.

use std::sync::Arc;
use std::time::Duration;

use ibcm_cm_core::id::{IdKind, IdState};

use super::id::{EventKind, Id, Synchronous};
use super::queue::EventQueue;
use crate::deadline::Deadline;
use crate::{ConnParams, Error, ErrorKind, Result, Stack};

impl Stack {
    /// Makes an ID with no channel. Resolving, connecting, accepting, disconnecting and joining
    /// then wait for their event, and return a bad one as their error. Meanwhile, such a call from
    /// another thread fails with [`ErrorKind::WrongState`], as do `reject`, `leave` and `migrate`.
    ///
    /// Making the ID fails with [`ErrorKind::Stopped`] after a shutdown.
    #[doc(alias = "rdma_create_id")]
    pub fn synchronous_id(&self, kind: IdKind) -> Result<Id> {
        let id = Id::create(self, None, kind, |_| Ok(()))?;
        id.make_synchronous()?;
        Ok(id)
    }
}

impl Id {
    /// Takes it off its channel, with its unread events: see [`Stack::synchronous_id`].
    ///
    /// It fails with [`ErrorKind::WrongState`] while another thread is in a synchronous call on the
    /// ID.
    #[doc(alias = "rdma_migrate_id")]
    pub fn make_synchronous(&self) -> Result<()> {
        let queue = Arc::new(EventQueue::new(self.stack()));
        self.move_to(&queue, Some(Synchronous { queue: queue.clone(), latest: None }))
    }

    pub(super) fn move_to(
        &self,
        queue: &EventQueue,
        synchronous: Option<Synchronous>,
    ) -> Result<()> {
        let _call = self.begin_call()?;
        self.runtime().report(|core| core.ids.migrate(self.key(), queue.key))?;
        *self.synchronous.lock() = synchronous;
        Ok(())
    }

    /// On a synchronous ID, the event with which the latest call succeeded, such as the peer's
    /// parameters.
    pub fn take_event(&self) -> Option<EventKind> {
        Some(*self.synchronous.lock().as_mut()?.latest.take()?)
    }

    /// On a synchronous listener, waits for a request. Its ID is synchronous too.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WrongState`] if the ID is not a synchronous listener, and
    /// [`ErrorKind::AddressChanged`] if its address is removed or fails over.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self) -> Result<(Id, ConnParams)> {
        let is_listening = self.state() == IdState::Listening;
        let queue = self.synchronous.lock().as_ref().map(|own| own.queue.clone());
        let queue = queue.filter(|_| is_listening).ok_or_else(|| {
            Error::new(ErrorKind::WrongState, "the ID is no synchronous listener")
        })?;
        loop {
            if let EventKind::ConnectRequest(id, params) = next(&queue)?.into_result()? {
                id.make_synchronous()?;
                return Ok((id, params));
            }
        }
    }

    /// Starts a call that waits, or that would take away the event which another is waiting for.
    pub(super) fn begin_call(&self) -> Result<Call<'_>> {
        if self.stack().is_inherited() {
            return Err(Error::stopped());
        }
        let synchronous = self.synchronous.lock();
        let queue = synchronous.as_ref().map(|own| &own.queue);
        if queue.is_some_and(|queue| Arc::strong_count(queue) > 1) {
            let cause = "another thread is in a call on this synchronous ID";
            return Err(Error::new(ErrorKind::WrongState, cause));
        }
        Ok(Call { id: self, queue: queue.cloned() })
    }
}

fn next(queue: &EventQueue) -> Result<EventKind> {
    Ok(queue.next_by(Deadline::NEVER)?.ok_or_else(Error::late)?.kind)
}

/// One call's sole use of a synchronous ID. On any other ID it does nothing.
pub(super) struct Call<'a> {
    id: &'a Id,
    queue: Option<Arc<EventQueue>>,
}

impl Call<'_> {
    pub fn waits(&self) -> bool {
        self.queue.is_some()
    }

    /// Discards the unread events, so that a call does not take an earlier event for its own.
    pub fn skip_unread(&self) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        while queue.next_by(Deadline::after(Duration::ZERO))?.is_some() {}
        Ok(())
    }

    /// Waits for one of the call's own events, or for the connection's end.
    pub fn complete(self, is_its_own: impl Fn(&EventKind) -> bool) -> Result<()> {
        let Some(queue) = &self.queue else { return Ok(()) };
        let success = loop {
            match next(queue)? {
                event if is_its_own(&event) => break event.into_result()?,
                EventKind::Rejected(rejection) => return Err(rejection.into()),
                gone @ EventKind::DeviceRemoval => return gone.into_result().map(drop),
                EventKind::Disconnected => {
                    return Err(Error::new(ErrorKind::Closed, "the peer has disconnected"));
                }
                _ => {}
            }
        };
        if let Some(synchronous) = &mut *self.id.synchronous.lock() {
            synchronous.latest = Some(Box::new(success));
        }
        Ok(())
    }
}
