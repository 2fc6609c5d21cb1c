//! Taking an event. The thread that reads an event first makes the queue pair transitions that the
//! event calls for, and then turns the state machines' event into a public `Event`.

use ibcm_cm_core::id::{Event as Raw, IdKey, IdState};

use super::id::{Event, EventKind, Id};
use super::queue::EventQueue;
use crate::deadline::Deadline;
use crate::runtime::{RawEvent, flush};
use crate::{Error, PortError, Result, Stack};

impl EventQueue {
    /// Blocks until it has the next event, or until the deadline.
    pub fn next_by(&self, deadline: Deadline) -> Result<Option<Event>> {
        let taken = self.stack.runtime().take_event(self.key, deadline)?;
        Ok(taken.map(|(key, event)| follow(&self.stack, key, event)))
    }
}

impl Id {
    /// The next event of an ID with no channel, or `None` at the deadline.
    pub(crate) async fn next_event(&self, deadline: Deadline) -> Result<Option<EventKind>> {
        let key = self.key();
        let taken = self.runtime().until(key, deadline, |core| core.ids.take_event_of(key)).await?;
        Ok(taken.map(|event| follow(self.stack(), key, event).kind))
    }
}

/// Makes the transitions that an event calls for.
fn follow(stack: &Stack, mut id: IdKey, event: RawEvent) -> Event {
    let runtime = stack.runtime();
    let is_removed = || runtime.lock().ids.state(id) == Some(IdState::Removed);
    let kind = match event {
        Raw::AddressResolved => EventKind::AddressResolved,
        Raw::AddressFailed(PortError::DeviceRemoved) if is_removed() => {
            runtime.attached(id).iter().for_each(flush);
            EventKind::DeviceRemoval
        }
        Raw::AddressFailed(cause @ (PortError::AddressRemoved(_) | PortError::Failover(_))) => {
            EventKind::AddressChange(cause.into())
        }
        Raw::AddressFailed(cause) => EventKind::AddressError(cause.into()),
        Raw::RouteResolved => EventKind::RouteResolved,
        Raw::RouteFailed(cause) => EventKind::RouteError(cause.into()),
        Raw::ConnectRequest { listener, params } => {
            EventKind::ConnectRequest(Id::new(stack, std::mem::replace(&mut id, listener)), params)
        }
        Raw::ConnectResponse(params) => match runtime.attached(id) {
            None => EventKind::ConnectResponse(params),
            Some(queue_pair) => match runtime.establish(id, &queue_pair) {
                Ok(()) => EventKind::Established(Some(params)),
                Err(error) => EventKind::ConnectError(error),
            },
        },
        Raw::Established => EventKind::Established(None),
        Raw::Rejected(rejection) => {
            runtime.attached(id).iter().for_each(flush);
            EventKind::Rejected(rejection)
        }
        Raw::Unreachable => {
            runtime.invalidate_path(id);
            // The event cannot say that Linux's CM was never asked, so the log does.
            if runtime.lock().ids.has_skipped_standard_version(id) {
                tracing::warn!("{}", runtime.unanswered(id));
            }
            EventKind::Unreachable
        }
        Raw::AlternateProposed(_) | Raw::AlternateLoaded | Raw::AlternateRefused(_) => {
            let outcome = runtime.follow_alternate(id, &event);
            outcome.map_or_else(EventKind::AlternateError, |()| EventKind::AlternateLoaded)
        }
        Raw::ServiceFound(params) => {
            let found = runtime.found_service(id, params);
            found.map_or_else(EventKind::LookupError, EventKind::ServiceFound)
        }
        Raw::ServiceRefused(status, bytes) => {
            EventKind::LookupError(Error::refused_lookup(status, bytes))
        }
        Raw::Joined(address, group) => EventKind::Joined(address, group),
        Raw::JoinFailed(address, cause) => EventKind::JoinError(address, cause.into()),
        Raw::Disconnected => EventKind::Disconnected,
        Raw::TimeWaitExit => EventKind::TimeWaitExit,
        Raw::Posted(kind, status, argument) => EventKind::Posted { kind, status, argument },
    };
    Event { id, kind }
}
