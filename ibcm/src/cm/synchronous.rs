//! IDs with no channel, whose calls wait for their events.

use std::sync::Arc;
use std::time::Duration;

use super::{EventChannel, EventKind, Id, IdKind};
use crate::{ConnParams, Error, ErrorKind, Result, Stack};

/// A synchronous ID's own channel, and the event that ended its latest call.
pub(super) struct Waiting {
    /// Each call under way holds a clone.
    channel: Arc<EventChannel>,
    latest: Option<Box<EventKind>>,
}

impl Stack {
    /// Makes an ID with no channel. Resolving, connecting, accepting, disconnecting and joining then
    /// wait for their event, and return a bad one as their error. Meanwhile, such a call from
    /// another thread fails with [`ErrorKind::WrongState`], as do `reject`, `leave` and `migrate`.
    pub fn synchronous_id(&self, kind: IdKind) -> Result<Id> {
        let id = self.event_channel().create_id_of(kind)?;
        id.make_synchronous()?;
        Ok(id)
    }
}

impl Id {
    /// Takes it off its channel, with its unread events: see [`Stack::synchronous_id`].
    pub fn make_synchronous(&self) -> Result<()> {
        let channel = self.stack().event_channel();
        self.migrate(&channel)?;
        *self.waiting.lock() = Some(Waiting { channel: Arc::new(channel), latest: None });
        Ok(())
    }

    /// On a synchronous ID, the event with which the latest call succeeded, such as the peer's terms.
    pub fn take_event(&self) -> Option<EventKind> {
        Some(*self.waiting.lock().as_mut()?.latest.take()?)
    }

    /// On a synchronous listener, waits for a request. Its ID is synchronous too.
    pub fn next_request(&self) -> Result<(Id, ConnParams)> {
        let is_listening = self.state() == super::IdState::Listening;
        let channel =
            self.waiting.lock().as_ref().filter(|_| is_listening).map(|own| own.channel.clone());
        let channel = channel.ok_or_else(|| {
            Error::new(ErrorKind::WrongState, "the ID is no synchronous listener")
        })?;
        loop {
            if let EventKind::ConnectRequest(id, terms) =
                channel.next_event()?.kind.into_result()?
            {
                id.make_synchronous()?;
                return Ok((id, terms));
            }
        }
    }

    /// Starts a call that waits, or that would take away the event which another is waiting for.
    pub(super) fn take_turn(&self) -> Result<Turn<'_>> {
        (!self.stack().is_inherited()).then_some(()).ok_or_else(Error::stopped)?;
        let waiting = self.waiting.lock();
        let channel = waiting.as_ref().map(|waiting| &waiting.channel);
        if channel.is_some_and(|channel| Arc::strong_count(channel) > 1) {
            let cause = "another thread is in a call on this synchronous ID";
            return Err(Error::new(ErrorKind::WrongState, cause));
        }
        Ok(Turn { id: self, channel: channel.cloned() })
    }
}

/// One call's sole use of a synchronous ID. On any other ID it does nothing.
pub(super) struct Turn<'a> {
    id: &'a Id,
    channel: Option<Arc<EventChannel>>,
}

impl Turn<'_> {
    /// For a call whose event may also come unasked.
    pub fn skip_unread(&self) -> Result<()> {
        let Some(channel) = &self.channel else { return Ok(()) };
        while channel.next_event_timeout(Duration::ZERO)?.is_some() {}
        Ok(())
    }

    /// Waits for one of the call's own events, or for the connection's end.
    pub fn complete(self, is_its_own: impl Fn(&EventKind) -> bool) -> Result<()> {
        let Some(channel) = &self.channel else { return Ok(()) };
        let success = loop {
            match channel.next_event()?.kind {
                event if is_its_own(&event) => break event.into_result()?,
                EventKind::Rejected(rejection) => return Err(rejection.into()),
                gone @ EventKind::DeviceRemoval => return gone.into_result().map(drop),
                EventKind::Disconnected => {
                    return Err(Error::new(ErrorKind::Closed, "the peer has disconnected"));
                }
                _ => {}
            }
        };
        if let Some(waiting) = &mut *self.id.waiting.lock() {
            waiting.latest = Some(Box::new(success));
        }
        Ok(())
    }
}
