//! The reads and atomics that a responder has accepted and has yet to answer, and the sending of
//! their responses.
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

/// How many packets one queue pair sends before another has its turn.
const TURN: usize = 16;
/// How many packets of one read are sent between pauses. A soft device never asks for more in one
/// request, so only other devices see the pauses.
pub const BURST: u64 = 64;
const MIN_PAUSE: Duration = Duration::from_micros(100);
const MAX_PAUSE: Duration = Duration::from_millis(8);

/// What a reply carries.
#[derive(Clone, Copy)]
pub enum Source {
    /// The memory that a read names. The key is checked again for each packet.
    Memory(Remote),
    /// The value that an atomic's target held before the operation.
    Original(u64),
}

struct Reply {
    source: Source,
    sequences: Range<u64>,
    next: u64,
    messages: u32,
    is_repeat: bool,
}

/// The pending replies in PSN order: at most [`READ_DEPTH`] new ones, and as many repeats.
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

    /// How many replies are being sent for the first time. These use up responder resources.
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

    /// Queues a reply to a duplicate request, from the PSN that the duplicate names. Returns false
    /// if too many repeats are queued.
    pub fn repeat(&mut self, source: Source, sequences: Range<u64>, messages: u32) -> bool {
        let next = sequences.start;
        let index = self.replies.partition_point(|reply| reply.sequences.end <= next);
        let full = self.replies.len() - self.outstanding() >= READ_DEPTH.into();
        match self.replies.get(index).filter(|reply| reply.sequences.start < sequences.end) {
            // A queued reply has yet to send these packets anyway.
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
