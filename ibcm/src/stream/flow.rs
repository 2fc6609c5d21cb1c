//! The stream's framing and flow control.
//!
//! Data travels in sends of up to [`CHUNK`] bytes, each spending one of [`WINDOW`] credits. An empty
//! send is a control message: its immediate data returns credits in the low 16 bits, and may set
//! [`END`] or [`ALL_READ`].

use std::collections::VecDeque;
use std::io::Read;

use ibcm_datapath::{Buffer, Completion, Pool, QueuePair};

use crate::connection::{BlockingProtocol, Handshake, Protocol, Shared, UNREAD_BYTES, View};
use crate::{Error, ErrorKind, QueueSizes, Queues, Result};

const CHUNK: usize = 32 * 1024;
const WINDOW: u32 = 16;
const CREDITS_AT_ONCE: u32 = WINDOW / 4;
/// With only this many credits left, small writes are gathered, so that these carry `UNREAD_BYTES`.
const SCARCE_CREDITS: u32 = (UNREAD_BYTES / CHUNK) as u32 + 1;
/// The control messages that can be unread at once: a window of credits, and the two flags.
const CONTROL_ROOM: u32 = WINDOW / CREDITS_AT_ONCE + 2;
/// The sender will write no more.
const END: u32 = 1 << 31;
/// The sender has read everything up to our `END`.
const ALL_READ: u32 = 1 << 30;

pub(crate) struct Flow {
    /// So that no poll has to deregister them, after a flush.
    _receive_buffers: Pool,
    send_buffers: Pool,
    /// Those of control messages, which go back before anything is sent that could cause more.
    unposted: Vec<Buffer>,
    credits: u32,
    /// Written but not sent. There is a credit for it, so it never waits for the peer to read.
    gathered: Option<Buffer>,
    /// The oldest unread bytes, copied out so that their credits go back.
    copied: VecDeque<u8>,
    /// The first is read up to `read_offset`.
    inbox: VecDeque<Buffer>,
    read_offset: usize,
    credits_owed: u32,
    /// Of `END` and `ALL_READ`: those that we mean to send, have sent, and have got.
    flags_due: u32,
    flags_sent: u32,
    flags_received: u32,
    unacknowledged: u32,
    /// Once `END` is sent: how many sends up to that one are unacknowledged.
    until_end: Option<u32>,
    lost_data: bool,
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
        match (completion.kind.is_receive(), completion.take_buffer(), completion.immediate) {
            (false, ..) => {
                self.unacknowledged -= 1;
                self.until_end = self.until_end.map(|left| left.saturating_sub(1));
            }
            (true, Some(data), None) if !data.is_empty() && self.flags_received & END == 0 => {
                self.inbox.push_back(data)
            }
            (true, Some(empty), Some(control))
                if empty.is_empty() && self.credits + (control & 0xffff) <= WINDOW =>
            {
                self.credits += control & 0xffff;
                self.flags_received |= control & (END | ALL_READ);
                self.unposted.push(empty);
            }
            _ => return Err(foreign("the peer sent something that is no part of a stream")),
        }
        Ok(())
    }
}

impl BlockingProtocol for Flow {
    fn catch_up(view: View<'_, Self>) -> Result<()> {
        view.protocol.with_control(view.queue_pair, view.can_send, Self::send_gathered)
    }
}

impl Flow {
    #[cfg(feature = "tokio")]
    pub const MAX_UNREAD: usize = CHUNK * WINDOW as usize;

    pub fn open(handshake: &mut Handshake) -> Result<Shared<Self>> {
        let depth = WINDOW + CONTROL_ROOM;
        let sizes = QueueSizes::default().sends(depth).receives(depth);
        let mut queues = Queues::new(handshake, &sizes, false)?;
        let receive_buffers = handshake.domain().pool(depth as usize, CHUNK)?;
        let flow = Self {
            _receive_buffers: receive_buffers.clone(),
            send_buffers: handshake.domain().pool(WINDOW as usize, CHUNK)?.without_clearing(),
            unposted: Vec::with_capacity(depth as usize),
            credits: WINDOW,
            gathered: None,
            copied: VecDeque::new(),
            inbox: VecDeque::new(),
            read_offset: 0,
            credits_owed: 0,
            flags_due: 0,
            flags_sent: 0,
            flags_received: 0,
            unacknowledged: 0,
            until_end: None,
            lost_data: false,
        };
        queues.post_all(&receive_buffers, || ())?;
        Ok(Shared::new(queues, flow))
    }

    /// Calls `attempt`, and keeps up the control messages around it.
    pub fn with_control<R>(
        &mut self,
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
        attempt: impl FnOnce(&mut Self, &mut QueuePair<()>, bool) -> Result<R>,
    ) -> Result<R> {
        // After the end, each would cost a flush.
        while can_send && let Some(buffer) = self.unposted.pop() {
            queue_pair.post_recv(buffer, ())?;
        }
        self.send_control(queue_pair, can_send)?;
        let result = attempt(self, queue_pair, can_send)?;
        self.free_receives(queue_pair, can_send)?;
        self.send_control(queue_pair, can_send)?;
        Ok(result)
    }

    /// Sends the control message that is due, if any, once there is room.
    fn send_control(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<()> {
        if self.credits > SCARCE_CREDITS || self.flags_due & END != 0 {
            self.send_gathered(queue_pair, can_send)?;
        }
        let held_back = if self.gathered.is_some() { END } else { 0 };
        let flags = self.flags_due & !self.flags_sent & !held_back;
        let due = flags != 0 || self.credits_owed >= CREDITS_AT_ONCE;
        if !due || !can_send || queue_pair.send_room() == 0 {
            return Ok(());
        }
        let mut batch = queue_pair.batch();
        batch.send((), ())?.immediate(flags | self.credits_owed);
        batch.submit()?;
        self.unacknowledged += 1;
        self.credits_owed = 0;
        self.flags_sent |= flags;
        if flags & END != 0 {
            self.until_end = Some(self.unacknowledged);
        }
        Ok(())
    }

    /// Sends what has been gathered, if there is room.
    pub fn send_gathered(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<()> {
        if let Some(chunk) = self.gathered.take_if(|_| can_send && queue_pair.send_room() > 0) {
            let mut batch = queue_pair.batch();
            let posted = batch.send(chunk, ()).map(drop).map_err(Error::from);
            let posted = posted.and_then(|()| Ok(batch.submit()?));
            posted.inspect_err(|_| self.lost_data = true)?;
            self.credits -= 1;
            self.unacknowledged += 1;
        }
        Ok(())
    }

    /// Copies small chunks out, so that the peer is not out of credits while little is unread.
    fn free_receives(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<()> {
        let in_chunks = || self.inbox.iter().map(|chunk| chunk.len()).sum::<usize>();
        // The peer is still free to send, or much is on its way to being read.
        if !can_send
            || self.inbox.len() < (WINDOW - SCARCE_CREDITS - CREDITS_AT_ONCE) as usize
            || self.copied.len() + in_chunks() - self.read_offset >= UNREAD_BYTES
            || in_chunks()
                >= self.inbox.len() * (UNREAD_BYTES / (WINDOW - CREDITS_AT_ONCE) as usize)
        {
            return Ok(());
        }
        while let Some(chunk) = self.inbox.pop_front() {
            self.copied.extend(&chunk[std::mem::take(&mut self.read_offset)..]);
            self.credits_owed += 1;
            queue_pair.post_recv(chunk, ())?;
        }
        Ok(())
    }

    fn copy_out(
        &mut self,
        into: &mut [u8],
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
    ) -> Result<usize> {
        let mut filled = 0;
        while let count @ 1.. = self.copied.read(&mut into[filled..])? {
            filled += count;
        }
        if self.copied.is_empty() {
            self.copied = VecDeque::new();
        }
        while let Some(chunk) = self.inbox.front().filter(|_| filled < into.len()) {
            let count = (chunk.len() - self.read_offset).min(into.len() - filled);
            into[filled..][..count].copy_from_slice(&chunk[self.read_offset..][..count]);
            filled += count;
            self.read_offset += count;
            if self.read_offset == chunk.len() {
                self.read_offset = 0;
                self.credits_owed += 1;
                // With data here, only the end bars sending, and a receive would then cost a flush.
                let spent = self.inbox.pop_front().filter(|_| can_send);
                if let Some(chunk) = spent {
                    queue_pair.post_recv(chunk, ())?;
                }
            }
        }
        Ok(filled)
    }

    /// Gives `None` if it must wait.
    pub fn read(
        &mut self,
        into: &mut [u8],
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
    ) -> Result<Option<usize>> {
        if into.is_empty() || self.has_unread() {
            return self.copy_out(into, queue_pair, can_send).map(Some);
        }
        // The peer may be waiting for it before it answers.
        self.send_gathered(queue_pair, can_send)?;
        Ok(self.reach_end().then_some(0))
    }

    fn has_unread(&self) -> bool {
        !self.inbox.is_empty() || !self.copied.is_empty()
    }

    /// Gives `None` if it must wait.
    pub fn write(
        &mut self,
        bytes: &[u8],
        queue_pair: &mut QueuePair<()>,
        can_send: bool,
    ) -> Result<Option<usize>> {
        if self.flags_due & END != 0 {
            return Err(Error::new(ErrorKind::WrongState, "the writing half has been shut down"));
        }
        if self.gathered.is_none() && can_send && self.credits > 0 {
            self.gathered = self.send_buffers.take().ok();
            self.gathered.iter_mut().try_for_each(|chunk| chunk.set_len(0))?;
        }
        let Some(chunk) = self.gathered.as_mut().filter(|_| can_send) else { return Ok(None) };
        let (start, count) = (chunk.len(), bytes.len().min(CHUNK - chunk.len()));
        chunk.set_len(start + count)?;
        chunk[start..].copy_from_slice(&bytes[..count]);
        if chunk.len() == CHUNK || self.credits > SCARCE_CREDITS {
            self.send_gathered(queue_pair, can_send)?;
        }
        Ok((count > 0).then_some(count))
    }

    #[cfg(feature = "tokio")]
    pub fn has_gathered(&self) -> bool {
        self.gathered.is_some()
    }

    /// Whether the peer's data is read up to its end. If so, the peer is told.
    pub fn reach_end(&mut self) -> bool {
        let reached = !self.has_unread() && self.flags_received & END != 0;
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

    pub fn peer_has_read_all(&self) -> bool {
        self.flags_received & ALL_READ != 0
    }

    /// Gives `None` until the peer's device has all the data.
    pub fn flush(&mut self, queue_pair: &mut QueuePair<()>, can_send: bool) -> Result<Option<()>> {
        self.send_gathered(queue_pair, can_send)?;
        Ok((self.send_buffers.available() == WINDOW as usize && !self.lost_data).then_some(()))
    }

    /// Whether it has the control messages too.
    pub fn is_settled(&self) -> bool {
        self.flags_sent == self.flags_due && self.unacknowledged == 0
    }
}
