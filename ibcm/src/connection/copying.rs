//! What the blocking and the async calls that copy have in common: the inbox of received messages,
//! and how each operation is posted. `messages` and `tokio::calls` add the waiting.

use std::collections::VecDeque;
use std::io::Read;

use ibcm_datapath::{Buffer, Completion, Pool, QueuePair};

use super::{Control, Handshake, Queues, UNREAD_BYTES};
use crate::{Error, ErrorKind, QueueSizes, Remote, Result};

const DEFAULT_MESSAGES: u32 = 8;

pub(crate) enum Tag {
    Receive,
    Call(u64),
}

/// The messages that have arrived, and are not read yet.
pub(crate) struct Inbox {
    /// The oldest messages, copied out so that their receives can be posted again: all their bytes,
    /// and the length of each.
    copied: (VecDeque<u8>, VecDeque<u32>),
    messages: VecDeque<Buffer>,
    /// The pool of receive buffers. We keep it, or a poll that drops the last flushed buffer would
    /// have to deregister the memory.
    pool: Pool,
}

impl Inbox {
    /// Makes the queues and posts the receives. `send_depth` holds unless the options have one.
    pub fn open(handshake: &mut Handshake, send_depth: u32) -> Result<(Queues<Tag>, Self)> {
        let options = &handshake.options;
        let sends = options.send_depth.unwrap_or(send_depth);
        if sends == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "send_depth must be at least 1"));
        }
        let messages = options.messages.unwrap_or(DEFAULT_MESSAGES);
        let size = options.message_size;
        let sizes = QueueSizes::default().sends(sends).receives(messages);
        let mut queues = Queues::new(handshake, &sizes, false)?;
        let pool = handshake.domain().pool(messages as usize, size)?;
        queues.post_all(&pool, || Tag::Receive)?;
        Ok((queues, Self { copied: Default::default(), messages: VecDeque::new(), pool }))
    }

    /// Takes a completion. A received message is kept, and a call that has succeeded is returned
    /// with its number and buffer. A failed call is left to end with the connection, so that it
    /// reports the connection's first failure.
    pub fn absorb(&mut self, mut completion: Completion<Tag>) -> Option<(u64, Buffer)> {
        let buffer = completion.take_buffer().filter(|_| completion.status.is_ok())?;
        match completion.tag {
            Tag::Call(number) => return Some((number, buffer)),
            Tag::Receive => self.messages.push_back(buffer),
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.copied.1.is_empty()
    }

    /// Copies unread messages out and posts their receives again, once half of those are used.
    pub fn free_receives(&mut self, queue_pair: &mut QueuePair<Tag>, is_sound: bool) {
        let (bytes, lengths) = &mut self.copied;
        if !is_sound || 2 * self.messages.len() < self.pool.count() {
            return;
        }
        // An empty message counts as a byte.
        while bytes.len().max(lengths.len()) < UNREAD_BYTES
            && let Some(buffer) = self.messages.pop_front()
        {
            bytes.extend(&buffer[..]);
            lengths.push_back(buffer.len() as u32);
            // A queue pair that refuses this has failed, which the next call reports.
            queue_pair.post_recv(buffer, Tag::Receive).ok();
        }
    }

    /// Gives `Some(Some(_))` for the next message, `Some(None)` if the connection is `closed` and
    /// all are read, and `None` if the caller must wait.
    pub fn take(
        &mut self,
        queue_pair: &mut QueuePair<Tag>,
        is_sound: bool,
        closed: bool,
    ) -> Option<Option<Vec<u8>>> {
        if closed && self.is_empty() {
            return Some(None);
        }
        if let Some(length) = self.copied.1.pop_front() {
            let mut message = vec![0; length as usize];
            self.copied.0.read_exact(&mut message).expect("each length has its bytes");
            if self.copied.1.is_empty() {
                self.copied = Default::default();
            }
            self.free_receives(queue_pair, is_sound);
            return Some(Some(message));
        }
        let buffer = self.messages.pop_front()?;
        let message = buffer.to_vec();
        // After the end, a receive would only cost another flush, which is slow.
        if is_sound {
            // A queue pair that refuses this has failed, which the next call reports.
            queue_pair.post_recv(buffer, Tag::Receive).ok();
        }
        Some(Some(message))
    }
}

/// What a call does with its buffer.
#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Send,
    Write(Remote),
    Read(Remote),
    FetchAdd { at: Remote, addend: u64 },
    CompareSwap { at: Remote, expected: u64, new: u64 },
}

impl Operation {
    /// Its name in an error.
    pub fn step(self) -> &'static str {
        match self {
            Self::Send => "send to",
            Self::Write(_) => "write to",
            Self::Read(_) => "read from",
            Self::FetchAdd { .. } | Self::CompareSwap { .. } => "atomic operation at",
        }
    }

    /// Fails for a read or an atomic operation if the handshake allows none.
    pub fn require_agreed(self, control: &Control) -> Result<()> {
        if control.params.initiator_depth == 0 && !matches!(self, Self::Send | Self::Write(_)) {
            let cause = "the handshake agreed on a read depth of 0; raise its responder_resources";
            return Err(Error::new(ErrorKind::WrongState, cause));
        }
        Ok(())
    }

    pub fn post(self, queue_pair: &mut QueuePair<Tag>, buffer: Buffer, number: u64) -> Result<()> {
        let (mut batch, tag) = (queue_pair.batch(), Tag::Call(number));
        match self {
            Self::Send => _ = batch.send(buffer, tag)?,
            Self::Write(to) => _ = batch.write(buffer, to, tag)?,
            Self::Read(from) => _ = batch.read(buffer, from, tag)?,
            Self::FetchAdd { at, addend } => _ = batch.fetch_add(buffer, at, addend, tag)?,
            Self::CompareSwap { at, expected, new } => {
                _ = batch.compare_swap(buffer, at, expected, new, tag)?
            }
        }
        Ok(batch.submit()?)
    }
}

/// Copies `bytes` into a buffer, and makes it long enough for those or for an `answer` of that
/// many.
pub(crate) fn load(mut buffer: Buffer, bytes: &[u8], answer: usize) -> Result<Buffer> {
    buffer.set_len(bytes.len().max(answer))?;
    buffer[..bytes.len()].copy_from_slice(bytes);
    Ok(buffer)
}
