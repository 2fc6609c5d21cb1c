//! The easy path: messages, reads and writes by copy, each call waiting for its own.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use ibcm_datapath::{Batch, Buffer, Completion, QueuePair};

use super::{Connection, Handshake, Protocol, Queues, Shared};
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, QueueSizes, Remote, Result};

/// How many threads can have an operation in flight; more wait their turn.
const CONCURRENT_CALLS: u32 = 16;
const DEFAULT_MESSAGES: u32 = 8;
const SMALLEST_SPARE: usize = 4096;
/// A larger buffer is not kept between calls, as it is locked memory.
const LARGEST_SPARE: usize = 1 << 20;

/// The queues of a [`Connection`] that moves data by copy. Any number of threads may share it.
pub struct Messages(Shared<Mail>);

enum Tag {
    Receive,
    Probe,
    Call(u64),
}

#[derive(Default)]
struct Mail {
    inbox: VecDeque<Buffer>,
    /// Has an entry for each call that is still waiting.
    outcomes: HashMap<u64, Option<Completion<Tag>>>,
    calls: u64,
    spare: Option<Buffer>,
}

impl Protocol for Mail {
    type Tag = Tag;

    const PROBE: Tag = Tag::Probe;

    fn absorb(&mut self, mut completion: Completion<Tag>, _: &mut QueuePair<Tag>) -> Result<()> {
        match completion.tag {
            Tag::Receive if completion.status.is_ok() => {
                self.inbox.extend(completion.take_buffer())
            }
            Tag::Receive | Tag::Probe => {}
            Tag::Call(call) => {
                _ = self.outcomes.get_mut(&call).map(|outcome| outcome.insert(completion))
            }
        }
        Ok(())
    }
}

impl Messages {
    pub(crate) fn new(handshake: &Handshake) -> Result<Self> {
        let options = &handshake.options;
        let messages = options.messages.unwrap_or(DEFAULT_MESSAGES);
        let pool = handshake.domain.pool(messages as usize, options.message_size)?;
        let sizes = QueueSizes::default().sends(CONCURRENT_CALLS).receives(messages);
        let mut queues = Queues::new(handshake, &sizes)?;
        queues.post_all(&pool, || Tag::Receive)?;
        Ok(Self(Shared::new(queues, Mail::default())))
    }
}

impl Connection<Messages> {
    /// Sends one message, and waits until the peer's device has it. It must fit the peer's receive.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Likewise, but gives up waiting after `timeout`. The message may then still arrive.
    pub fn send_timeout(&self, message: &[u8], timeout: Duration) -> Result<()> {
        let send = |batch: &mut Batch<'_, Tag>, buffer, tag| Ok(_ = batch.send(buffer, tag)?);
        let sent = self.filled(message).and_then(|buffer| self.perform(buffer, timeout, send));
        sent.map(|buffer| self.keep(buffer)).map_err(|error| error.during("send to", self.peer))
    }

    /// Waits for the next message. Gives `None` once the connection is closed and all are read.
    pub fn recv(&self) -> Result<Option<Vec<u8>>> {
        self.recv_timeout(Duration::MAX)
    }

    /// Likewise, but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let received = self.queues.0.wait(self, Deadline::after(timeout), |view| {
            let Some(buffer) = view.protocol.inbox.pop_front() else {
                return Ok(view.closed.then_some(None));
            };
            let message = buffer.to_vec();
            // A queue pair that refuses this has failed, which the next call reports.
            view.queue_pair.post_recv(buffer, Tag::Receive).ok();
            Ok(Some(Some(message)))
        });
        received.map_err(|error| error.during("receive from", self.peer))
    }

    /// Writes `bytes` to the start of the peer's memory `to`, and waits until they are there.
    pub fn write(&self, to: Remote, bytes: &[u8]) -> Result<()> {
        self.write_timeout(to, bytes, Duration::MAX)
    }

    /// Likewise, but gives up waiting after `timeout`. The bytes may then still be written.
    pub fn write_timeout(&self, to: Remote, bytes: &[u8], timeout: Duration) -> Result<()> {
        let write = |batch: &mut Batch<'_, Tag>, buffer, tag| Ok(_ = batch.write(buffer, to, tag)?);
        let written = self.filled(bytes).and_then(|buffer| self.perform(buffer, timeout, write));
        written.map(|buffer| self.keep(buffer)).map_err(|error| error.during("write to", self.peer))
    }

    /// Fills `into` from the start of the peer's memory `from`.
    pub fn read(&self, from: Remote, into: &mut [u8]) -> Result<()> {
        self.read_timeout(from, into, Duration::MAX)
    }

    /// Likewise, but fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn read_timeout(&self, from: Remote, into: &mut [u8], timeout: Duration) -> Result<()> {
        let read = |batch: &mut Batch<'_, Tag>, buffer, tag| Ok(_ = batch.read(buffer, from, tag)?);
        let buffer = self.fetch(into.len(), timeout, read);
        let buffer = buffer.map_err(|error| error.during("read from", self.peer))?;
        into.copy_from_slice(&buffer);
        self.keep(buffer);
        Ok(())
    }

    /// Adds to the peer's 8 bytes at `at`, whose address is a multiple of 8, and gives what they held.
    pub fn fetch_add(&self, at: Remote, addend: u64) -> Result<u64> {
        self.atomic(|batch, buffer, tag| Ok(_ = batch.fetch_add(buffer, at, addend, tag)?))
    }

    /// Likewise, but replaces them with `new` if they hold `expected`.
    pub fn compare_swap(&self, at: Remote, expected: u64, new: u64) -> Result<u64> {
        self.atomic(
            |batch, buffer, tag| Ok(_ = batch.compare_swap(buffer, at, expected, new, tag)?),
        )
    }

    fn atomic(&self, add: impl Fn(&mut Batch<'_, Tag>, Buffer, Tag) -> Result<()>) -> Result<u64> {
        let mut found = [0; 8];
        let buffer = self
            .fetch(found.len(), Duration::MAX, add)
            .map_err(|error| error.during("atomic operation at", self.peer))?;
        found.copy_from_slice(&buffer);
        self.keep(buffer);
        Ok(u64::from_ne_bytes(found))
    }

    /// Performs a read or an atomic operation, whose answer has `length` bytes.
    fn fetch(
        &self,
        length: usize,
        timeout: Duration,
        add: impl Fn(&mut Batch<'_, Tag>, Buffer, Tag) -> Result<()>,
    ) -> Result<Buffer> {
        if self.terms.initiator_depth == 0 {
            let cause = "the handshake agreed on a read depth of 0; raise its responder_resources";
            return Err(Error::new(ErrorKind::WrongState, cause));
        }
        self.perform(self.buffer(length)?, timeout, add)
    }

    fn buffer(&self, length: usize) -> Result<Buffer> {
        let spare = self
            .queues
            .0
            .change(|mail| mail.spare.take())
            .filter(|spare| spare.capacity() >= length);
        let size = length.max(SMALLEST_SPARE);
        let mut buffer = spare.map_or_else(|| self.domain().buffer(size), Ok)?;
        buffer.set_len(length)?;
        Ok(buffer)
    }

    fn filled(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    fn keep(&self, buffer: Buffer) {
        if buffer.capacity() <= LARGEST_SPARE {
            drop(self.queues.0.change(|mail| mail.spare.replace(buffer)));
        }
    }

    /// Posts one request and waits for its buffer.
    fn perform(
        &self,
        buffer: Buffer,
        timeout: Duration,
        add: impl Fn(&mut Batch<'_, Tag>, Buffer, Tag) -> Result<()>,
    ) -> Result<Buffer> {
        let (mut unposted, mut number) = (Some(buffer), None);
        let outcome = self.queues.0.wait(self, Deadline::after(timeout), |view| {
            let mail = view.protocol;
            if let Some(buffer) =
                unposted.take_if(|_| view.can_send && view.queue_pair.send_room() > 0)
            {
                mail.calls += 1;
                let mut batch = view.queue_pair.batch();
                add(&mut batch, buffer, Tag::Call(mail.calls))?;
                batch.submit()?;
                number = Some(mail.calls);
                mail.outcomes.insert(mail.calls, None);
            }
            // After a failure the wait ends by itself, with the first cause.
            let done = number.and_then(|number| mail.outcomes.get_mut(&number)?.take());
            Ok(done.filter(|done| done.status.is_ok()).and_then(|mut done| done.take_buffer()))
        });
        number.map(|number| self.queues.0.change(|mail| mail.outcomes.remove(&number)));
        outcome
    }
}
