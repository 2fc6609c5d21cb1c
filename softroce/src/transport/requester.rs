//! The half of a queue pair that sends requests, and goes back to the first one that is missing.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr;
use std::time::Instant;

use ibcm_datapath::seam::{Capacity, Segment, SendRequest, send_flag, status};
use ibcm_mad::{Access, Psn, RnrTimer};
use rustix::io::Errno;

use super::attributes::READ_DEPTH;
use super::endpoint::{Context, Endpoint, Failed};
use super::memory::Denied;
use super::retry::Retry;
use super::route::Wire;
use super::send_work::SendWork;
use super::sequence;
use super::work_queue::{WorkQueue, total_length};
use crate::packet::{Extra, Header, Opcode, Operation, Remote, Syndrome};

const UNLIMITED_RNR_RETRIES: u8 = 7;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pace {
    /// As the peer's window allows.
    #[default]
    Open,
    /// One packet at a time, outside the window, until the peer takes it. A queue pair whose other
    /// end is gone or not ready thus costs its neighbours nothing.
    Probing,
    /// The peer had no receive posted.
    PausedUntil(Instant),
}

pub struct Requester {
    queue: WorkQueue<SendWork>,
    /// The read requests that are out. A resend keeps their ends, since a responder may serve
    /// a duplicate only from what it saved of the original.
    reads: VecDeque<Range<u64>>,
    flow: Flow,
}

/// `unanswered <= next <= sent <= posted`.
#[derive(Default)]
struct Flow {
    unanswered: u64,
    next: u64,
    sent: u64,
    posted: u64,
    pace: Pace,
    /// The next request waits for earlier ones to complete.
    stalled: bool,
    /// We have gone back to `unanswered`, so further signs of that gap are old news.
    repairing: bool,
    rnr_retries: u8,
    retry: Retry,
}

impl Flow {
    fn starting_at(psn: Psn) -> Self {
        let at = sequence::starting_at(psn);
        Self { unanswered: at, next: at, sent: at, posted: at, ..Self::default() }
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
            endpoint.complete_in_error(work.id, status::FLUSHED);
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
        let (end, length) = (work.sequences.end, work.remote.length as usize);
        if work.has(send_flag::INLINE) {
            let mut room = self.queue.push(work, &[], length)?;
            for segment in segments.iter().filter(|segment| segment.length > 0) {
                let part;
                (part, room) = room.split_at_mut(segment.length as usize);
                let from = ptr::with_exposed_provenance(segment.address as usize);
                // SAFETY: the caller's promise; the room is ours and as long.
                unsafe { ptr::copy_nonoverlapping(from, part.as_mut_ptr(), part.len()) };
            }
        } else {
            self.queue.push(work, segments, 0)?;
        }
        self.flow.posted = end;
        Ok(())
    }

    /// How much of the peer's window it holds.
    pub fn in_flight(&self) -> u64 {
        if self.flow.pace == Pace::Open { self.flow.next - self.flow.unanswered } else { 0 }
    }

    pub fn wants_turn(&self) -> bool {
        self.flow.pace == Pace::Open && self.has_more()
    }

    pub fn wants_probe(&self) -> bool {
        self.flow.pace == Pace::Probing && self.flow.next == self.flow.unanswered && self.has_more()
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
                return Err(self.fail(self.flow.unanswered, status::RETRIES_EXCEEDED, context));
            }
        }
        if self.flow.pace == Pace::Open {
            context.window.lost(context.now);
        }
        self.go_back(Pace::Probing);
        Ok(())
    }

    /// Uses `turn` PSNs, or fewer; or more for a read request.
    pub fn transmit(
        &mut self,
        turn: u64,
        context: &mut Context,
        wire: &mut dyn Wire,
    ) -> Result<(), Failed> {
        let end = self.flow.next + turn;
        while self.flow.next < end && self.has_more() {
            let next = self.flow.next;
            match self.send_next(next + 1 == end, context, wire) {
                Ok(Some(after)) => {
                    context.counters.resends += u64::from(next < self.flow.sent);
                    (self.flow.next, self.flow.sent) = (after, after.max(self.flow.sent));
                }
                Err(Denied) if self.index_of(next) == 0 => {
                    return Err(self.fail(next, status::LOCAL_PROTECTION, context));
                }
                // Completions come in order, so a bad request fails once it is the oldest.
                Ok(None) | Err(Denied) => self.flow.stalled = true,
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
    ) -> Result<Option<u64>, Denied> {
        let (next, mtu) = (self.flow.next, context.endpoint.mtu);
        let index = self.index_of(next);
        let Some((work, segments)) = self.queue.get(index) else { return Ok(None) };
        let earlier_read = self.reads.front().is_some_and(|read| read.start < work.sequences.start);
        if work.has(send_flag::FENCE) && earlier_read {
            return Ok(None);
        }
        let is_read = work.operation == Operation::ReadRequest;
        let view = context.view(if is_read { Access::LOCAL_WRITE } else { Access::empty() });
        let first = next == work.sequences.start;
        if first {
            view.check(segments)?;
        }

        if is_read {
            let depth = context.endpoint.attributes.initiator_depth.unwrap_or(0);
            let end = match self.reads.iter().find(|read| read.contains(&next)) {
                Some(read) => read.end,
                None if self.reads.len() >= depth.into() => return Ok(None),
                None => {
                    let end = work.sequences.end.min(next + context.window.read_piece());
                    self.reads.push_back(next..end);
                    end
                }
            };
            let (offset, length) = work.bytes_of(next..end, mtu);
            let address = work.remote.address.wrapping_add(offset.into());
            let header = Header {
                ack_request: true,
                remote: Remote { address, length, ..work.remote },
                ..context.header(Opcode::only(Operation::ReadRequest), next)
            };
            context.send_empty(wire, &header);
            self.flow.retry.asked(next, context);
            return Ok(Some(end));
        }

        let last = next + 1 == work.sequences.end;
        let immediate = work.immediate.filter(|_| last);
        let extra = if immediate.is_some() { Extra::Immediate } else { Extra::None };
        let takes_receive = work.operation == Operation::Send || immediate.is_some();
        let header = Header {
            solicited: last && takes_receive && work.has(send_flag::SOLICITED),
            ack_request: last || ends_turn,
            remote: work.remote,
            extra: immediate.unwrap_or(0),
            ..context.header(Opcode { operation: work.operation, first, last, extra }, next)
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
            self.flow.retry.asked(next, context);
        }
        Ok(Some(next + 1))
    }

    /// Takes an ACK, a NAK or a read response.
    pub fn receive(
        &mut self,
        header: &Header,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Failed> {
        let is_data = header.opcode.operation == Operation::ReadResponse;
        let at = sequence::widen(header.psn, self.flow.unanswered);
        if at < self.flow.unanswered {
            context.counters.duplicates += 1;
        } else if at >= self.flow.sent
            || is_data && !self.reads.iter().any(|read| read.contains(&at))
        {
            context.counters.dropped_unexpected += 1;
        } else if is_data {
            return self.take_read_data(at, data, context);
        } else if header.syndrome.is_ack() {
            self.acknowledge(at + 1, context);
        } else if let Some(timer) = header.syndrome.rnr_timer() {
            return self.pause(at, timer, context);
        } else {
            return self.take_nak(at, header.syndrome, context);
        }
        Ok(())
    }

    /// A resumed read may start with any opcode, so only the PSN and the length count.
    fn take_read_data(
        &mut self,
        at: u64,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Failed> {
        if !self.acknowledge(at, context) {
            context.counters.dropped_out_of_sequence += 1;
            return Ok(());
        }
        let Some((work, segments)) = self.queue.get(0) else { return Ok(()) };
        let (offset, length) = work.bytes_of(at..at + 1, context.endpoint.mtu);
        if data.len() != length as usize {
            return Err(self.fail(at, status::BAD_RESPONSE, context));
        }
        if context.view(Access::LOCAL_WRITE).scatter(segments, offset, data).is_err() {
            return Err(self.fail(at, status::LOCAL_PROTECTION, context));
        }
        if self.reads.front().is_some_and(|read| read.end == at + 1) {
            self.reads.pop_front();
        }
        self.advance(at + 1, context);
        Ok(())
    }

    fn take_nak(&mut self, at: u64, nak: Syndrome, context: &mut Context) -> Result<(), Failed> {
        context.counters.naks_received += 1;
        self.acknowledge(at, context);
        let status = match nak {
            Syndrome::OUT_OF_SEQUENCE => {
                self.repair(context);
                return Ok(());
            }
            Syndrome::INVALID_REQUEST => status::REMOTE_INVALID_REQUEST,
            Syndrome::ACCESS_ERROR => status::REMOTE_ACCESS,
            Syndrome::OPERATION_ERROR => status::REMOTE_OPERATION,
            _ => status::BAD_RESPONSE,
        };
        Err(self.fail(at, status, context))
    }

    fn pause(&mut self, at: u64, timer: RnrTimer, context: &mut Context) -> Result<(), Failed> {
        context.counters.rnr_naks_received += 1;
        if !self.acknowledge(at, context) || matches!(self.flow.pace, Pace::PausedUntil(_)) {
            return Ok(());
        }
        match context.endpoint.attributes.rnr_retry_count.unwrap_or(0) {
            UNLIMITED_RNR_RETRIES => {}
            limit if self.flow.rnr_retries < limit => self.flow.rnr_retries += 1,
            _ => return Err(self.fail(at, status::RNR_RETRIES_EXCEEDED, context)),
        }
        self.flow.retry.answered(at + 1, false, context);
        self.go_back(Pace::PausedUntil(context.now + timer.duration()));
        Ok(())
    }

    /// The peer has taken everything below `end`. False if read data below it is missing.
    fn acknowledge(&mut self, end: u64, context: &mut Context) -> bool {
        let awaited = self.reads.front().map_or(end, |read| read.start.max(self.flow.unanswered));
        self.advance(end.min(awaited), context);
        if awaited < end {
            self.repair(context);
        }
        awaited >= end
    }

    fn advance(&mut self, to: u64, context: &mut Context) {
        let flow = &mut self.flow;
        if to <= flow.unanswered {
            return;
        }
        context.window.delivered(to - flow.unanswered);
        (flow.unanswered, flow.next) = (to, flow.next.max(to));
        (flow.pace, flow.stalled, flow.repairing, flow.rnr_retries) = (Pace::Open, false, false, 0);
        flow.retry.answered(to, flow.next > to, context);
        while let Some((work, _)) = self.queue.get(0).filter(|(work, _)| work.sequences.end <= to) {
            if work.has(send_flag::SIGNALLED) {
                context.endpoint.complete(work.success());
            }
            self.queue.pop();
        }
    }

    fn repair(&mut self, context: &mut Context) {
        if !self.flow.repairing {
            context.window.lost(context.now);
            self.go_back(Pace::Open);
        }
    }

    fn go_back(&mut self, pace: Pace) {
        let flow = &mut self.flow;
        (flow.next, flow.pace, flow.stalled, flow.repairing) = (flow.unanswered, pace, false, true);
        flow.retry.stop();
    }

    /// Completes the request that has packet `at` with `status`, after any before it.
    fn fail(&mut self, at: u64, status: u32, context: &Context) -> Failed {
        while let Some(work) = self.queue.pop() {
            if at < work.sequences.end {
                context.endpoint.complete_in_error(work.id, status);
                break;
            }
            context.endpoint.complete_in_error(work.id, status::FLUSHED);
        }
        Failed
    }

    fn index_of(&self, sequence: u64) -> usize {
        self.queue.count_leading(|work| work.sequences.end <= sequence)
    }
}
