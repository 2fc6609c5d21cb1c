//! The requester of an RC queue pair, which turns the send queue into request packets. After a loss
//! it resends everything from the first unacknowledged packet (go-back-N).
//!
//! `responses` handles what the peer answers, and `local` the requests that send nothing. Linux's
//! counterparts are `rxe_req.c` and `rxe_comp.c`.

mod local;
mod responses;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use ibcm_datapath::backend::{Capacity, Segment, SendRequest, send_flag, status};
use ibcm_mad::{Access, Psn};
use rustix::io::Errno;

use super::attributes::READ_DEPTH;
use super::endpoint::{Context, Endpoint, Failed};
use super::memory::AccessDenied;
use super::retry::Retry;
use super::route::Wire;
use super::send_work::{SendWork, copy_inline};
use super::sequence;
use super::work_queue::{WorkQueue, total_length};
use crate::packet::{Extra, Header, Opcode, Operation, Remote};

/// How fast the requester may send.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pace {
    /// As the peer's window allows.
    #[default]
    Open,
    /// One packet at a time, outside the window, until the peer acknowledges it. A queue pair whose
    /// peer is gone or not ready thus takes none of the window from the others.
    Probing,
    /// The peer sent an RNR NAK, and its timer runs until then.
    PausedUntil(Instant),
}

pub struct Requester {
    queue: WorkQueue<SendWork>,
    /// The PSNs of the outstanding read requests and atomics. A resent request ends where the
    /// original did, because a responder may serve a duplicate only from what it saved of the
    /// original, as rxe's `duplicate_request` does.
    reads: VecDeque<Range<u64>>,
    flow: Flow,
}

/// The requester's progress, in 64-bit PSNs: `unacked <= next <= sent <= posted`.
#[derive(Default)]
struct Flow {
    /// The oldest PSN that is not acknowledged.
    unacked: u64,
    /// The PSN to send next. It moves back for a resend.
    next: u64,
    /// The first PSN that has never been sent.
    sent: u64,
    /// The first PSN of the next request to be posted.
    posted: u64,
    /// How many requests at the front have been sent in full, or done if they are local.
    issued: usize,
    local_posted: bool,
    pace: Pace,
    /// The next request waits for earlier ones to complete.
    stalled: bool,
    /// We have gone back to `unacked`, so further signs of that gap are ignored.
    repairing: bool,
    rnr_retries: u8,
    retry: Retry,
}

impl Flow {
    fn starting_at(psn: Psn) -> Self {
        let at = sequence::starting_at(psn);
        Self { unacked: at, next: at, sent: at, posted: at, ..Self::default() }
    }
}

impl Requester {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            queue: WorkQueue::new(capacity.sends, capacity.send_segments, capacity.inline_bytes),
            reads: VecDeque::with_capacity(READ_DEPTH.into()),
            flow: Flow::starting_at(Psn(0)),
        }
    }

    /// Forgets every request, and starts again from `psn`.
    pub fn reset(&mut self, psn: Psn) {
        self.queue.clear();
        self.reads.clear();
        self.flow = Flow::starting_at(psn);
    }

    pub fn flush(&mut self, endpoint: &Endpoint) {
        while let Some(work) = self.queue.pop() {
            endpoint.sends.fail(work.id, status::FLUSHED);
        }
        self.reset(Psn(0));
    }

    /// # Safety
    ///
    /// The request's target is set as its opcode says, and inline data is readable.
    pub unsafe fn post(
        &mut self,
        request: &SendRequest,
        segments: &[Segment],
        mtu: u32,
    ) -> Result<(), Errno> {
        // SAFETY: the caller's promise.
        let work =
            unsafe { SendWork::new(request, total_length(segments), self.flow.posted, mtu)? };
        let (end, length) = (work.sequences.end, work.length() as usize);
        if work.message().is_none() {
            self.queue.push(work, &[], 0)?;
            self.flow.local_posted = true;
        } else if work.has(send_flag::INLINE) {
            let room = self.queue.push(work, &[], length)?;
            // SAFETY: the caller's promise.
            unsafe { copy_inline(segments, room) };
        } else {
            self.queue.push(work, segments, 0)?;
        }
        self.flow.posted = end;
        Ok(())
    }

    /// How many more requests its queue takes.
    pub fn room(&self) -> usize {
        self.queue.room()
    }

    /// How much of the peer's window it holds.
    pub fn in_flight(&self) -> u64 {
        if self.flow.pace == Pace::Open { self.flow.next - self.flow.unacked } else { 0 }
    }

    pub fn wants_turn(&self) -> bool {
        self.flow.pace == Pace::Open && self.has_more()
    }

    pub fn wants_probe(&self) -> bool {
        self.flow.pace == Pace::Probing && self.flow.next == self.flow.unacked && self.has_more()
    }

    fn has_more(&self) -> bool {
        !self.flow.stalled && self.flow.next < self.flow.posted
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.flow.pace {
            Pace::PausedUntil(end) => Some(end),
            _ => self.flow.retry.deadline,
        }
    }

    pub fn expire(&mut self, context: &mut Context) -> Result<(), Failed> {
        if self.deadline().is_none_or(|deadline| context.now < deadline) {
            return Ok(());
        }
        if !matches!(self.flow.pace, Pace::PausedUntil(_)) {
            context.counters.timeouts += 1;
            if !self.flow.retry.timed_out(self.flow.sent, context) {
                if !context.endpoint.is_armed() {
                    return Err(self.fail(self.flow.unacked, status::RETRIES_EXCEEDED, context));
                }
                context.path_failed = true;
                self.flow.retry.restart();
            }
        }
        if self.flow.pace == Pace::Open {
            context.window.lost(context.now);
        }
        self.go_back(Pace::Probing);
        Ok(())
    }

    /// Sends packets for up to `turn` PSNs. A read request may go past that, because it takes a PSN
    /// for each packet of its response.
    pub fn transmit(
        &mut self,
        turn: u64,
        context: &mut Context,
        wire: &mut dyn Wire,
    ) -> Result<(), Failed> {
        self.issue(context)?;
        let end = self.flow.next + turn;
        while self.flow.next < end && self.has_more() {
            let next = self.flow.next;
            match self.send_next(next + 1 == end, context, wire) {
                Ok(Some(after)) => {
                    context.counters.resends += u64::from(next < self.flow.sent);
                    (self.flow.next, self.flow.sent) = (after, after.max(self.flow.sent));
                    self.issue(context)?;
                }
                Err(AccessDenied) if self.index_of(next) == 0 => {
                    return Err(self.fail(next, status::LOCAL_PROTECTION, context));
                }
                // Completions come in order, so a bad request fails once it is the oldest.
                Ok(None) | Err(AccessDenied) => self.flow.stalled = true,
            }
        }
        Ok(())
    }

    /// Sends one packet and returns the sequence after it, unless the request has to wait.
    fn send_next(
        &mut self,
        ends_turn: bool,
        context: &mut Context,
        wire: &mut dyn Wire,
    ) -> Result<Option<u64>, AccessDenied> {
        let (next, mtu) = (self.flow.next, context.endpoint.mtu);
        let index = self.index_of(next);
        let Some((work, segments)) = self.queue.get(index) else { return Ok(None) };
        let Some(message) = work.message().filter(|_| index <= self.flow.issued) else {
            return Ok(None);
        };
        // A fence waits for all earlier reads and atomics, as in Linux's `rxe_wqe_is_fenced`.
        let earlier_read = self.reads.front().is_some_and(|read| read.start < work.sequences.start);
        if work.has(send_flag::FENCE) && earlier_read {
            return Ok(None);
        }
        let operation = message.operation;
        let view =
            context.view(if operation.fetches() { Access::LOCAL_WRITE } else { Access::empty() });
        let first = next == work.sequences.start;
        if first {
            view.check(segments)?;
        }

        if operation.fetches() {
            let depth = context.endpoint.attributes.initiator_depth.unwrap_or(0);
            let end = match self.reads.iter().find(|read| read.contains(&next)) {
                Some(read) => read.end,
                None if self.reads.len() >= depth.into() => return Ok(None),
                None => {
                    // A long read is requested in pieces, so that its responses fit the window.
                    let end = work.sequences.end.min(next + context.window.read_piece());
                    self.reads.push_back(next..end);
                    end
                }
            };
            let (offset, length) = work.bytes_of(next..end, mtu);
            let address = message.remote.address.wrapping_add(offset.into());
            let header = Header {
                ack_request: true,
                remote: Remote { address, length, ..message.remote },
                operands: message.operands,
                ..context.header(Opcode::only(operation), next)
            };
            context.send_empty(wire, &header);
            self.flow.retry.on_sent(next, context);
            return Ok(Some(end));
        }

        let last = next + 1 == work.sequences.end;
        let (extra, value) = if last { message.extra } else { (Extra::None, 0) };
        let takes_receive = operation == Operation::Send || extra == Extra::Immediate;
        let header = Header {
            solicited: last && takes_receive && work.has(send_flag::SOLICITED),
            ack_request: last || ends_turn,
            remote: message.remote,
            extra: value,
            ..context.header(Opcode { operation, first, last, extra }, next)
        };
        let (offset, length) = work.bytes_of(next..next + 1, mtu);
        context.send(wire, &header, length, |data| {
            if !work.has(send_flag::INLINE) {
                return view.gather(segments, offset, data);
            }
            data.copy_from_slice(&self.queue.inline(index)[offset as usize..][..data.len()]);
            Ok(())
        })?;
        if header.ack_request {
            self.flow.retry.on_sent(next, context);
        }
        Ok(Some(next + 1))
    }

    fn go_back(&mut self, pace: Pace) {
        let flow = &mut self.flow;
        (flow.next, flow.pace, flow.stalled, flow.repairing) = (flow.unacked, pace, false, true);
        flow.retry.stop();
    }

    /// Fails the request that contains packet `at` with `status`, and flushes the requests before
    /// it.
    fn fail(&mut self, at: u64, status: u32, context: &Context) -> Failed {
        while let Some(work) = self.queue.pop() {
            if at < work.sequences.end {
                context.endpoint.sends.fail(work.id, status);
                break;
            }
            context.endpoint.sends.fail(work.id, status::FLUSHED);
        }
        Failed
    }

    fn index_of(&self, sequence: u64) -> usize {
        self.queue.count_leading(|work| work.sequences.end <= sequence)
    }
}
