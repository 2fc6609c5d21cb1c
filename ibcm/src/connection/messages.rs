//! The easy path: messages, reads and writes by copy, each call waiting for its own.

use std::collections::HashMap;
use std::time::Duration;

use ibcm_datapath::{Buffer, Completion};

use super::copying::{Inbox, Operation, Tag, load};
use super::{Connection, Handshake, Protocol, Shared};
use crate::deadline::Deadline;
use crate::{Remote, Result};

/// How many threads can have an operation in flight; more wait their turn.
const CONCURRENT_CALLS: u32 = 16;
const SMALLEST_SPARE: usize = 4096;
/// A larger buffer is not kept between calls, as it is locked memory.
const LARGEST_SPARE: usize = 1 << 20;

/// The queues of a [`Connection`] that moves data by copy. Any number of threads may share it.
pub struct Messages(Shared<Mail>);

struct Mail {
    inbox: Inbox,
    /// Has an entry for each call that is still waiting.
    outcomes: HashMap<u64, Option<Buffer>>,
    calls: u64,
    spare: Option<Buffer>,
}

impl Protocol for Mail {
    type Tag = Tag;

    fn absorb(&mut self, completion: Completion<Tag>) -> Result<()> {
        if let Some((number, buffer)) = self.inbox.absorb(completion) {
            self.outcomes.entry(number).and_modify(|outcome| *outcome = Some(buffer));
        }
        Ok(())
    }
}

impl Messages {
    pub(crate) fn new(handshake: &Handshake) -> Result<Self> {
        let (queues, inbox) = Inbox::open(handshake, CONCURRENT_CALLS)?;
        let mail = Mail { inbox, outcomes: HashMap::new(), calls: 0, spare: None };
        Ok(Self(Shared::new(queues, mail)))
    }
}

impl Connection<Messages> {
    /// Sends one message, and waits until the peer's device has it. It must fit the peer's receive.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Likewise, but gives up waiting after `timeout`. The message may then still arrive.
    pub fn send_timeout(&self, message: &[u8], timeout: Duration) -> Result<()> {
        self.perform(Operation::Send, message, &mut [], timeout)
    }

    /// Waits for the next message. Gives `None` once the connection is closed and all are read.
    pub fn recv(&self) -> Result<Option<Vec<u8>>> {
        self.recv_timeout(Duration::MAX)
    }

    /// Likewise, but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let received = self.queues.0.wait(self, Deadline::after(timeout), |view| {
            Ok(view.protocol.inbox.take(view.queue_pair, view.is_sound, view.closed))
        });
        received.map_err(|error| error.during("receive from", self.peer))
    }

    /// Writes `bytes` to the start of the peer's memory `to`, and waits until they are there.
    pub fn write(&self, to: Remote, bytes: &[u8]) -> Result<()> {
        self.write_timeout(to, bytes, Duration::MAX)
    }

    /// Likewise, but gives up waiting after `timeout`. The bytes may then still be written.
    pub fn write_timeout(&self, to: Remote, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.perform(Operation::Write(to), bytes, &mut [], timeout)
    }

    /// Fills `into` from the start of the peer's memory `from`.
    pub fn read(&self, from: Remote, into: &mut [u8]) -> Result<()> {
        self.read_timeout(from, into, Duration::MAX)
    }

    /// Likewise, but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn read_timeout(&self, from: Remote, into: &mut [u8], timeout: Duration) -> Result<()> {
        self.perform(Operation::Read(from), &[], into, timeout)
    }

    /// Adds to the peer's 8 bytes at `at`, whose address is a multiple of 8, and gives what they held.
    pub fn fetch_add(&self, at: Remote, addend: u64) -> Result<u64> {
        self.atomic(Operation::FetchAdd { at, addend })
    }

    /// Likewise, but replaces them with `new` if they hold `expected`.
    pub fn compare_swap(&self, at: Remote, expected: u64, new: u64) -> Result<u64> {
        self.atomic(Operation::CompareSwap { at, expected, new })
    }

    fn atomic(&self, operation: Operation) -> Result<u64> {
        let mut found = [0; 8];
        self.perform(operation, &[], &mut found, Duration::MAX)?;
        Ok(u64::from_ne_bytes(found))
    }

    /// Performs an operation that carries `bytes`, or one that fills `answer`.
    fn perform(
        &self,
        operation: Operation,
        bytes: &[u8],
        answer: &mut [u8],
        timeout: Duration,
    ) -> Result<()> {
        let buffer = operation
            .require_agreed(self)
            .and_then(|()| self.buffer(bytes.len().max(answer.len())))
            .and_then(|buffer| load(buffer, bytes, answer.len()))
            .and_then(|buffer| self.post_and_wait(operation, buffer, timeout))
            .map_err(|error| error.during(operation.step(), self.peer))?;
        answer.copy_from_slice(&buffer[..answer.len()]);
        if buffer.capacity() <= LARGEST_SPARE {
            drop(self.queues.0.change(|mail| mail.spare.replace(buffer)));
        }
        Ok(())
    }

    fn buffer(&self, length: usize) -> Result<Buffer> {
        let spare = self.queues.0.change(|mail| mail.spare.take());
        let fitting = spare.filter(|spare| spare.capacity() >= length);
        Ok(fitting.map_or_else(|| self.domain().buffer(length.max(SMALLEST_SPARE)), Ok)?)
    }

    fn post_and_wait(
        &self,
        operation: Operation,
        buffer: Buffer,
        timeout: Duration,
    ) -> Result<Buffer> {
        let (mut unposted, mut number) = (Some(buffer), None);
        let outcome = self.queues.0.wait(self, Deadline::after(timeout), |view| {
            let mail = view.protocol;
            if let Some(buffer) =
                unposted.take_if(|_| view.can_send && view.queue_pair.send_room() > 0)
            {
                mail.calls += 1;
                operation.post(view.queue_pair, buffer, mail.calls)?;
                mail.outcomes.insert(*number.insert(mail.calls), None);
            }
            Ok(number.and_then(|number| mail.outcomes.get_mut(&number)?.take()))
        });
        number.map(|number| self.queues.0.change(|mail| mail.outcomes.remove(&number)));
        outcome
    }
}
