//! IDs with no channel, whose calls wait for their events.

use super::{EventChannel, EventKind, Id, IdKind};
use crate::{Error, ErrorKind, Result, Stack, Terms};

/// A synchronous ID's own channel, and the event that ended its latest call.
pub(super) struct Waiting {
    channel: EventChannel,
    latest: Option<Box<EventKind>>,
}

impl Stack {
    /// Makes an ID with no channel. Resolving, connecting, accepting, disconnecting and joining then
    /// wait for their event, and return a bad one as their error.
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
        *self.waiting.lock() = Some(Waiting { channel, latest: None });
        Ok(())
    }

    /// On a synchronous ID, the event with which the latest call succeeded, such as the peer's terms.
    pub fn take_event(&self) -> Option<EventKind> {
        Some(*self.waiting.lock().as_mut()?.latest.take()?)
    }

    /// On a synchronous listener, waits for a request. Its ID is synchronous too.
    pub fn next_request(&self) -> Result<(Id, Terms)> {
        let is_listening = self.state() == super::IdState::Listening;
        let channel = self.own_channel().filter(|_| is_listening);
        let channel = channel.ok_or_else(|| {
            Error::new(ErrorKind::WrongState, "the ID is no synchronous listener")
        })?;
        loop {
            if let EventKind::ConnectRequest(id, terms) = channel.next_event()?.kind {
                id.make_synchronous()?;
                return Ok((id, terms));
            }
        }
    }

    /// Ends a call that an event follows.
    pub(super) fn complete(&self) -> Result<()> {
        // A group says at any time that it has moved.
        self.complete_with(|event| {
            !matches!(event, EventKind::Joined(..) | EventKind::JoinError(..))
        })
    }

    /// Likewise, passing over the events that are not its own.
    pub(super) fn complete_with(&self, is_its_own: impl Fn(&EventKind) -> bool) -> Result<()> {
        let Some(channel) = self.own_channel() else { return Ok(()) };
        loop {
            let event = channel.next_event()?.kind;
            if is_its_own(&event) {
                let success = event.into_result()?;
                self.waiting
                    .lock()
                    .as_mut()
                    .map(|waiting| waiting.latest.insert(Box::new(success)));
                return Ok(());
            }
        }
    }

    fn own_channel(&self) -> Option<EventChannel> {
        Some(self.waiting.lock().as_ref()?.channel.clone())
    }
}
