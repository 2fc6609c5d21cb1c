//! The queues of a connection whose calls copy and block. A call copies into a registered buffer,
//! posts it, and waits in `Shared::wait` until the tracker has its completion.

use std::time::Duration;

use ibcm_datapath::{Buffer, Completion};

use super::copying::{Inbox, Operation, Tag, load};
use super::{BlockingProtocol, Control, Handshake, Protocol, Shared, View};
use crate::deadline::Deadline;
use crate::tracker::Tracker;
use crate::{Error, Result};

/// How many threads can have an operation in flight; more wait their turn.
const CONCURRENT_CALLS: u32 = 16;
const SMALLEST_SPARE: usize = 4096;
/// A larger buffer is not kept between calls, as it is locked memory.
const LARGEST_SPARE: usize = 1 << 20;

/// The queues of a [`Connection`](crate::Connection) that moves data by copy. Any number of threads
/// may share it.
///
/// [`Connection`](crate::Connection) has an example.
pub struct Messages(Shared<Calls>);

struct Calls {
    inbox: Inbox,
    tracker: Tracker<Buffer>,
    spare: Option<Buffer>,
}

impl Protocol for Calls {
    type Tag = Tag;

    fn absorb(&mut self, completion: Completion<Tag>) -> Result<()> {
        if let Some((number, buffer)) = self.inbox.absorb(completion) {
            self.tracker.complete(number, buffer);
        }
        Ok(())
    }
}

impl BlockingProtocol for Calls {
    fn catch_up(view: View<'_, Self>) -> Result<()> {
        view.protocol.inbox.free_receives(view.queue_pair, view.is_sound);
        Ok(())
    }
}

impl Messages {
    #[inline(never)]
    pub(crate) fn new(handshake: &mut Handshake) -> Result<Self> {
        let (queues, inbox) = Inbox::open(handshake, CONCURRENT_CALLS)?;
        let calls = Calls { inbox, tracker: Tracker::default(), spare: None };
        let shared = Shared::new(queues, calls);
        handshake.state().into_iter().for_each(|state| shared.serve_between_calls(state));
        Ok(Self(shared))
    }

    pub(super) fn recv(&self, control: &Control, deadline: Deadline) -> Result<Option<Vec<u8>>> {
        self.0.wait(control, deadline, |view| {
            Ok(view.protocol.inbox.take(view.queue_pair, view.is_sound, view.closed))
        })
    }

    pub(super) fn wait_settled(&self, control: &Control, deadline: Deadline) -> Result<bool> {
        let mut last = None;
        let completed = self.0.wait(control, deadline, |view| {
            let tracker = &view.protocol.tracker;
            Ok(tracker.has_completed(*last.get_or_insert(tracker.last_posted())).then_some(()))
        });
        match completed {
            Ok(()) => Ok(true),
            Err(error) if error.is_late() || !control.state.has_ended() => Err(error),
            Err(_) => {
                let (lifetime, left) = (control.packet_lifetime(), deadline.left());
                std::thread::sleep(lifetime.min(left));
                if left < lifetime { Err(Error::late()) } else { Ok(false) }
            }
        }
    }

    /// Performs an operation that carries `bytes`, or one that fills `answer`.
    pub(super) fn perform(
        &self,
        control: &Control,
        operation: Operation,
        bytes: &[u8],
        answer: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        let buffer = operation
            .require_agreed(control)
            .and_then(|()| self.buffer(control, bytes.len().max(answer.len())))
            .and_then(|buffer| load(buffer, bytes, answer.len()))
            .and_then(|buffer| self.post_and_wait(control, operation, buffer, timeout))
            .map_err(|error| error.during(operation.step(), control.peer))?;
        answer.copy_from_slice(&buffer[..answer.len()]);
        if buffer.capacity() <= LARGEST_SPARE {
            drop(self.0.change(|calls| calls.spare.replace(buffer)));
        }
        Ok(())
    }

    fn buffer(&self, control: &Control, length: usize) -> Result<Buffer> {
        let spare = self.0.change(|calls| calls.spare.take());
        let fitting = spare.filter(|spare| spare.capacity() >= length);
        Ok(fitting
            .map_or_else(|| control.queue_pair.domain().buffer(length.max(SMALLEST_SPARE)), Ok)?)
    }

    fn post_and_wait(
        &self,
        control: &Control,
        operation: Operation,
        buffer: Buffer,
        timeout: Duration,
    ) -> Result<Buffer> {
        let (mut unposted, mut number) = (Some(buffer), None);
        let outcome = self.0.wait(control, Deadline::after(timeout), |view| {
            let calls = view.protocol;
            calls.inbox.free_receives(view.queue_pair, view.is_sound);
            if let Some(buffer) =
                unposted.take_if(|_| view.can_send && view.queue_pair.send_room() > 0)
            {
                let number = *number.insert(calls.tracker.begin());
                calls.tracker.post(number, || operation.post(view.queue_pair, buffer, number))?;
            }
            Ok(number.and_then(|number| calls.tracker.take(number, None)))
        });
        if let Some(number) = number {
            self.0.change(|calls| calls.tracker.forget(number));
        }
        outcome
    }
}
