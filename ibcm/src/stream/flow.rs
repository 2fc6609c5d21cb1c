//! The stream's framing and flow control.
//!
//! Data travels in sends of up to [`CHUNK`] bytes, each spending one of [`WINDOW`] credits. An
//! empty send is a control message: its immediate data returns credits in the low 16 bits, and may
//! set [`END`] or [`ALL_READ`], or ask for [`FILLERS`].

use std::io::IoSlice;
use std::time::Duration;

use ibcm_datapath::{Bell, Buffer, Completion, Pool, QueuePair};

use super::memory::Extra;
use super::receiving::{FEW_RECEIVES, Receiving};
use super::sizes::{CHUNK, CREDITS_AT_ONCE, DEPTH, WINDOW};
use crate::cm::MAX_RETRIES;
use crate::connection::{BlockingProtocol, Handshake, Protocol, Shared, UNREAD_BYTES, View};
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, QueueSizes, Queues, Result};

/// With only this many credits left, small writes are gathered into full chunks. The remaining
/// credits then suffice for `UNREAD_BYTES`.
const SCARCE_CREDITS: u32 = (UNREAD_BYTES / CHUNK) as u32 + 1;
/// The sender will write no more.
const END: u32 = 1 << 31;
/// The sender has read everything up to our `END`.
const ALL_READ: u32 = 1 << 30;
/// How many control messages the sender asks for. It wants to free its posted receives, and only a
/// message can complete one. A peer that does not know these bits ignores them.
const FILLERS: u32 = 0xff << FILLERS_SHIFT;
const FILLERS_SHIFT: u32 = 16;
/// The count and size of the send buffers of a stream that is not busy.
const SMALL_SENDS: (usize, usize) = (4, 4096);
/// A direction that moves little in this time gives its extra memory back.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// One end of a stream. Its calls never wait: they give `None` if the caller must.
pub(crate) struct Flow {
    receiving: Receiving,
    small_sends: Pool,
    extra_sends: Extra,
    bell: Bell,
    /// When to look whether the extra memory is still needed.
    idle_check: Deadline,
    credits: u32,
    /// Bytes that are written but not sent. They have a credit, so they never wait for the peer to
    /// read.
    gathered: Option<Buffer>,
    /// The chunks that a write has filled, which it sends with one doorbell. Each has its credit.
    filled: Vec<Buffer>,
    /// A small write is sent at once if fewer chunks than this are unacknowledged.
    eager_chunks: u32,
    /// Of `END` and `ALL_READ`: those that we mean to send, have sent, and have got.
    flags_due: u32,
    flags_sent: u32,
    flags_received: u32,
    wants_fillers: bool,
    fillers_owed: u32,
    unacknowledged: u32,
    unacknowledged_chunks: u32,
    /// Once `END` is sent: how many sends up to that one are unacknowledged.
    until_end: Option<u32>,
    lost_data: bool,
    is_aborted: bool,
}

pub(super) fn foreign(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("{what}; both ends must use ibcm's byte stream"))
}

impl Protocol for Flow {
    type Tag = ();

    fn absorb(&mut self, mut completion: Completion<()>) -> Result<()> {
        if completion.status.is_err() {
            self.lost_data |= !completion.kind.is_receive() && !completion.buffers.is_empty();
            return Ok(());
        }
        let has_credit = self.receiving.credits_held < WINDOW && self.flags_received & END == 0;
        match (completion.kind.is_receive(), completion.take_buffer(), completion.immediate) {
            (false, chunk, _) => {
                self.unacknowledged -= 1;
                self.unacknowledged_chunks -= u32::from(chunk.is_some());
                self.until_end = self.until_end.map(|left| left.saturating_sub(1));
            }
            (true, Some(data), None) if !data.is_empty() && has_credit => {
                self.receiving.add_chunk(data)
            }
            (true, Some(empty), Some(control))
                if empty.is_empty() && self.credits + (control & 0xffff) <= WINDOW =>
            {
                self.credits += control & 0xffff;
                self.flags_received |= control & (END | ALL_READ);
                let fillers = ((control & FILLERS) >> FILLERS_SHIFT).min(DEPTH);
                self.fillers_owed = self.fillers_owed.max(fillers);
                self.receiving.add_spent(empty);
            }
            _ => return Err(foreign("the peer sent something that is no part of a stream")),
        }
        Ok(())
    }

    fn expire(&mut self) {
        if !self.idle_check.has_passed() {
            return;
        }
        if self.extra_sends.take_idleness() || self.extra_sends.is_refused() {
            self.extra_sends.release();
        }
        let receiving = &mut self.receiving;
        if receiving.extra.is_refused() {
            receiving.extra.release();
        }
        if receiving.extra.take_idleness() {
            self.wants_fillers |= !std::mem::replace(&mut receiving.is_shrinking, true);
            receiving.is_crowded = false;
        }
        let is_done =
            self.extra_sends.is_absent() && (receiving.extra.is_absent() || receiving.is_shrinking);
        self.idle_check = if is_done { Deadline::NEVER } else { Deadline::after(IDLE_AFTER) };
    }

    fn deadline(&self) -> Deadline {
        self.idle_check
    }
}

impl BlockingProtocol for Flow {
    fn catch_up(view: View<'_, Self>) -> Result<()> {
        view.protocol.with_control(view.queue_pair, view.can_send, Self::send_gathered)
    }

    fn has_unsent(&self) -> bool {
        self.flags_due != self.flags_sent
    }
}

impl Shared<Flow> {
    /// Filters the outcome of a wait for our end of file to arrive: an error becomes a success if
    /// `Flow::is_harmless` says so.
    pub fn excuse(&self, outcome: Result<()>) -> Result<()> {
        outcome.or_else(|error| {
            self.change(|flow| flow.is_harmless(&error)).then_some(()).ok_or(error)
        })
    }
}

impl Flow {
    pub fn open(handshake: &mut Handshake) -> Result<Shared<Self>> {
        // With few receives posted, the peer has to try for as long as it takes.
        handshake.options = handshake.options.clone().rnr_retry_count(MAX_RETRIES);
        let sizes = QueueSizes::default().sends(DEPTH).receives(DEPTH);
        let mut queues = Queues::new(handshake, &sizes, false)?;
        let few = handshake.domain().pool(FEW_RECEIVES as usize, CHUNK)?;
        queues.post_all(&few, || ())?;
        let flow = Self {
            receiving: Receiving::new(few),
            small_sends: handshake.domain().pool(SMALL_SENDS.0, SMALL_SENDS.1)?.without_clearing(),
            extra_sends: Extra::new(WINDOW),
            bell: queues.bell.clone(),
            idle_check: Deadline::NEVER,
            credits: WINDOW,
            gathered: None,
            filled: Vec::new(),
            eager_chunks: WINDOW,
            flags_due: 0,
            flags_sent: 0,
            flags_received: 0,
            wants_fillers: false,
            fillers_owed: 0,
            unacknowledged: 0,
            unacknowledged_chunks: 0,
            until_end: None,
            lost_data: false,
            is_aborted: false,
        };
        Ok(Shared::new(queues, flow))
    }

    /// Gathers all but the first writes of a burst, for a stream whose task sends them at once.
    #[cfg(feature = "tokio")]
    pub fn gather_bursts(&mut self) {
        self.eager_chunks = 2;
    }

    /// Calls `attempt`, and keeps up the receives and the control messages after it.
    pub fn with_control<R>(
        &mut self,
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
        attempt: impl FnOnce(&mut Self, &mut QueuePair<()>, bool) -> Result<R>,
    ) -> Result<R> {
        self.extra_sends.collect();
        self.receiving.extra.collect();
        // After the end, each receive would cost a flush.
        if can_send {
            self.post_receives(queue_pair)?;
        }
        let result = attempt(self, queue_pair, can_send)?;
        if can_send {
            self.post_receives(queue_pair)?;
            self.send_control(queue_pair)?;
        }
        Ok(result)
    }

    fn post_receives(&mut self, queue_pair: &mut QueuePair<()>) -> Result<()> {
        if std::mem::take(&mut self.receiving.is_crowded) {
            (self.receiving.is_shrinking, self.wants_fillers) = (false, false);
            self.receiving.extra.ask(queue_pair.domain(), &self.bell);
            self.look_for_idleness();
        }
        self.receiving.post(queue_pair)
    }

    fn look_for_idleness(&mut self) {
        if self.idle_check.0.is_none() {
            self.idle_check = Deadline::after(IDLE_AFTER);
        }
    }

    /// Sends the control messages that are due, as far as there is room.
    fn send_control(&mut self, queue_pair: &mut QueuePair<()>) -> Result<()> {
        if self.is_eager() || self.flags_due & END != 0 {
            self.send_gathered(queue_pair, true)?;
        }
        while queue_pair.send_room() > 0 {
            let held_back = if self.gathered.is_some() { END } else { 0 };
            let (flags, credits) =
                (self.flags_due & !self.flags_sent & !held_back, self.receiving.credits_due());
            if flags == 0
                && credits < CREDITS_AT_ONCE
                && !self.wants_fillers
                && self.fillers_owed == 0
            {
                break;
            }
            let posted = DEPTH - queue_pair.recv_room() as u32;
            let fillers = if self.wants_fillers { posted << FILLERS_SHIFT } else { 0 };
            let mut batch = queue_pair.batch();
            batch.send((), ())?.immediate(flags | fillers | credits);
            batch.submit()?;
            self.unacknowledged += 1;
            self.receiving.credits_held -= credits;
            (self.wants_fillers, self.fillers_owed) = (false, self.fillers_owed.saturating_sub(1));
            self.flags_sent |= flags;
            if flags & END != 0 {
                self.until_end = Some(self.unacknowledged);
            }
        }
        Ok(())
    }

    fn is_eager(&self) -> bool {
        self.credits > SCARCE_CREDITS && self.unacknowledged_chunks < self.eager_chunks
    }

    /// Sends what has been gathered, if there is room.
    pub fn send_gathered(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<()> {
        if can_send {
            self.finish_chunk(queue_pair);
        }
        self.send_filled(queue_pair)
    }

    /// Spends a credit on the gathered chunk, if the send queue has room for it.
    fn finish_chunk(&mut self, queue_pair: &QueuePair<()>) {
        if let Some(chunk) = self.gathered.take_if(|_| queue_pair.send_room() > self.filled.len()) {
            self.filled.push(chunk);
            self.credits -= 1;
        }
    }

    fn send_filled(&mut self, queue_pair: &mut QueuePair<()>) -> Result<()> {
        let count = self.filled.len() as u32;
        if count == 0 {
            return Ok(());
        }
        self.filled.iter().for_each(|chunk| self.extra_sends.count(chunk.len()));
        let mut batch = queue_pair.batch();
        let staged = self.filled.drain(..).try_for_each(|chunk| batch.send(chunk, ()).map(drop));
        let posted = staged.map_err(Error::from).and(batch.submit().map_err(Error::from));
        self.unacknowledged += count;
        self.unacknowledged_chunks += count;
        posted.inspect_err(|_| {
            // Nothing may follow the hole, least of all the end of file.
            self.lost_data = true;
            queue_pair.drain();
        })
    }

    /// Gives `put` up to `room` bytes, and counts them as read unless it only `peeks`. It returns
    /// how many, or `None` if it must wait.
    pub fn read(
        &mut self,
        (room, peeks): (usize, bool),
        put: impl FnMut(&[u8]),
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
    ) -> Result<Option<usize>> {
        if room == 0 || !self.receiving.is_empty() {
            let count = self.receiving.peek(room, put);
            self.receiving.consume(if peeks { 0 } else { count });
            return Ok(Some(count));
        }
        // The peer may be waiting for our gathered bytes before it answers.
        self.send_gathered(queue_pair, can_send)?;
        Ok(self.reach_end().then_some(0))
    }

    /// Takes as much of `parts` as there are credits and buffers for. It gives `None` if it must
    /// wait.
    pub fn write(
        &mut self,
        parts: &[IoSlice<'_>],
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
    ) -> Result<Option<usize>> {
        let total = parts.iter().fold(0, |total: usize, part| total.saturating_add(part.len()));
        if total == 0 {
            return Ok(Some(0));
        }
        if self.flags_due & END != 0 {
            return Err(Error::write_after_shutdown());
        }
        let mut written = 0;
        'parts: for mut part in parts.iter().map(|part| &**part).filter(|_| can_send) {
            while !part.is_empty() {
                let Some(chunk) = self.chunk_with_room(total - written, queue_pair)? else {
                    break 'parts;
                };
                let (start, count) = (chunk.len(), part.len().min(chunk.capacity() - chunk.len()));
                chunk.set_len(start + count)?;
                chunk[start..].copy_from_slice(&part[..count]);
                (part, written) = (&part[count..], written + count);
                if chunk.len() == chunk.capacity() {
                    self.finish_chunk(queue_pair);
                }
            }
        }
        self.send_filled(queue_pair)?;
        Ok((written > 0).then_some(written))
    }

    /// The chunk for the next of `wanted` bytes, if there is one.
    fn chunk_with_room(
        &mut self,
        wanted: usize,
        queue_pair: &mut QueuePair<()>,
    ) -> Result<Option<&mut Buffer>> {
        if self.gathered.as_ref().is_some_and(|chunk| chunk.len() == chunk.capacity()) {
            self.finish_chunk(queue_pair);
        }
        if self.gathered.is_none() && self.credits > 0 {
            // Small chunks must not use up the credits that are to carry `UNREAD_BYTES`.
            let small_will_do = self.credits > SCARCE_CREDITS || self.extra_sends.is_refused();
            self.gathered = match self.extra_sends.pool() {
                Some(extra) => extra.take().ok(),
                None if small_will_do => self.small_sends.take().ok(),
                None => None,
            };
            if self.gathered.is_none() || wanted > SMALL_SENDS.0 * SMALL_SENDS.1 {
                self.extra_sends.ask(queue_pair.domain(), &self.bell);
                self.look_for_idleness();
            }
            self.gathered.iter_mut().try_for_each(|chunk| chunk.set_len(0))?;
        }
        Ok(self.gathered.as_mut().filter(|chunk| chunk.len() < chunk.capacity()))
    }

    /// Whether its task has work that no completion will wake it for: something gathered, or a
    /// timer.
    #[cfg(feature = "tokio")]
    pub fn work_for_task(&self) -> [bool; 2] {
        [self.gathered.is_some(), self.idle_check.0.is_some()]
    }

    /// Whether the peer's data is read up to its end. If so, the peer is told.
    pub fn reach_end(&mut self) -> bool {
        let reached = self.receiving.is_empty() && self.flags_received & END != 0;
        self.flags_due |= if reached { ALL_READ } else { 0 };
        reached
    }

    pub fn end(&mut self) {
        self.flags_due |= END;
    }

    /// Whether the peer's device has all the data, and the end of file.
    pub fn has_delivered_end(&self) -> bool {
        self.until_end == Some(0) && !self.lost_data || self.peer_has_read_all()
    }

    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    /// Whether `error` only says that the peer has closed the stream before our end of file could
    /// reach it, with all of our data there. As with TCP, that fails no shutdown.
    fn is_harmless(&self, error: &Error) -> bool {
        let has_all = self.gathered.is_none() && self.unacknowledged_chunks == 0 && !self.lost_data;
        error.kind() == ErrorKind::Closed
            && self.flags_received & END != 0
            && has_all
            && !self.is_aborted
    }

    pub fn peer_has_read_all(&self) -> bool {
        self.flags_received & ALL_READ != 0
    }

    /// Gives `None` until the peer's device has all the data.
    pub fn flush(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<Option<()>> {
        self.send_gathered(queue_pair, can_send)?;
        Ok((self.gathered.is_none() && self.unacknowledged_chunks == 0 && !self.lost_data)
            .then_some(()))
    }

    /// Whether the peer's device has all that we have sent, and no flag is left to send.
    pub fn is_settled(&self) -> bool {
        self.flags_sent == self.flags_due && self.unacknowledged == 0
    }
}

#[cfg(test)]
impl Flow {
    /// Whether it has more memory than an idle stream, for sending and for receiving.
    pub(super) fn has_extra(&self) -> [bool; 2] {
        [&self.extra_sends, &self.receiving.extra].map(|extra| !extra.is_absent())
    }
}
