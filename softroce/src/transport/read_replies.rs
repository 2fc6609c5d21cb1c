//! The reads and atomics that a responder has yet to answer.
//!
//! Nothing acknowledges a read response, so a long read is paced by the clock: it pauses between
//! bursts, and for longer once the requester has had to ask again.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use ibcm_mad::Access;

use super::attributes::READ_DEPTH;
use super::endpoint::Context;
use super::route::Wire;
use crate::packet::{Extra, Header, Opcode, Operation, Remote};

/// Packets before another queue pair has its turn.
const TURN: usize = 16;
/// Packets of one read between pauses. A soft device never asks for more at once.
pub const BURST: u64 = 64;
const MIN_PAUSE: Duration = Duration::from_micros(100);
const MAX_PAUSE: Duration = Duration::from_millis(8);

/// What a reply carries.
#[derive(Clone, Copy)]
pub enum Source {
    /// Its key is checked for each packet.
    Memory(Remote),
    /// What an atomic found.
    Original(u64),
}

struct Reply {
    source: Source,
    sequences: Range<u64>,
    next: u64,
    messages: u32,
    is_repeat: bool,
}

/// In the order of their PSNs: at most [`READ_DEPTH`] new ones, and as many repeats.
pub struct ReadReplies {
    replies: VecDeque<Reply>,
    pause: Duration,
    pub paused_until: Option<Instant>,
}

impl ReadReplies {
    pub fn new() -> Self {
        let replies = VecDeque::with_capacity(2 * usize::from(READ_DEPTH));
        Self { replies, pause: Duration::ZERO, paused_until: None }
    }

    pub fn is_empty(&self) -> bool {
        self.replies.is_empty()
    }

    /// How many the requester must still be counting as outstanding.
    pub fn outstanding(&self) -> usize {
        self.replies.iter().filter(|reply| !reply.is_repeat).count()
    }

    /// Whether a read by this key has yet to be answered for the first time.
    pub fn needs_key(&self, key: u32) -> bool {
        let mut new = self.replies.iter().filter(|reply| !reply.is_repeat);
        new.any(|reply| matches!(reply.source, Source::Memory(remote) if remote.key == key))
    }

    pub fn add(&mut self, source: Source, sequences: Range<u64>, messages: u32) {
        self.pause -= self.pause / 8;
        let next = sequences.start;
        self.replies.push_back(Reply { source, sequences, next, messages, is_repeat: false });
    }

    /// Replies again, from where the requester says. False if there is no room.
    pub fn repeat(&mut self, source: Source, sequences: Range<u64>, messages: u32) -> bool {
        let next = sequences.start;
        let index = self.replies.partition_point(|reply| reply.sequences.end <= next);
        let full = self.replies.len() - self.outstanding() >= READ_DEPTH.into();
        match self.replies.get(index).filter(|reply| reply.sequences.start < sequences.end) {
            Some(under_way) if under_way.next <= next => return true,
            Some(under_way) if under_way.is_repeat || !full => drop(self.replies.remove(index)),
            _ if full => return false,
            _ => {}
        }
        self.pause = (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE);
        self.replies.insert(index, Reply { source, sequences, next, messages, is_repeat: true });
        true
    }

    pub fn clear(&mut self) {
        self.replies.clear();
        self.paused_until = None;
    }

    /// Sends one turn's responses. Fails with the sequence of one whose key is no longer valid.
    pub fn transmit(&mut self, context: &mut Context, wire: &mut dyn Wire) -> Result<(), u64> {
        let (view, mtu) = (context.view(Access::REMOTE_READ), context.endpoint.mtu);
        for _ in 0..TURN {
            let Some(reply) = self.replies.front_mut().filter(|_| self.paused_until.is_none())
            else {
                break;
            };
            let done = reply.next - reply.sequences.start;
            let (first, last) = (done == 0, reply.next + 1 == reply.sequences.end);
            let opcode =
                Opcode { operation: Operation::ReadResponse, first, last, extra: Extra::None };
            let header = Header { messages: reply.messages, ..context.header(opcode, reply.next) };
            let sent = match reply.source {
                Source::Memory(remote) => {
                    let offset = done as u32 * mtu;
                    let length = (remote.length - offset).min(mtu);
                    let source = [remote.into()];
                    context.send(wire, &header, length, |to| view.gather(&source, offset, to))
                }
                Source::Original(original) => {
                    let opcode = Opcode::only(Operation::AtomicAcknowledge);
                    context.send_empty(wire, &Header { opcode, original, ..header });
                    Ok(())
                }
            };
            if sent.is_err() && !reply.is_repeat {
                return Err(reply.next);
            }
            reply.next += 1;
            if last || sent.is_err() {
                self.replies.pop_front();
            } else if (done + 1) % BURST == 0 {
                self.paused_until = Some(context.now + self.pause.max(MIN_PAUSE));
            }
        }
        Ok(())
    }
}
