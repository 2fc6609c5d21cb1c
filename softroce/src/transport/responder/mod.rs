//! The responder of an RC queue pair, which accepts the peer's requests in PSN order and answers
//! them. This module checks the sequence and sends ACKs and NAKs. `requests` carries out each
//! request, and `read_replies` sends the responses that carry data. Linux's counterpart is
//! `rxe_resp.c`.

mod requests;

use std::collections::VecDeque;
use std::time::Instant;

use ibcm_datapath::backend::{AsyncEvent, Capacity, Segment, status};
use ibcm_mad::{Access, Psn};
use rustix::io::Errno;

use super::attributes::READ_DEPTH;
use super::endpoint::{Context, Endpoint, Failed};
use super::read_replies::{ReadReplies, Source};
use super::route::Wire;
use super::sequence;
use super::work_queue::{MAX_MESSAGE, WorkQueue};
use crate::packet::{Header, Opcode, Operation, Remote, Syndrome};

pub struct Responder {
    /// The IDs of the posted receives. With a shared queue, it holds only the receive that is being
    /// filled.
    receives: WorkQueue<u64>,
    reads: ReadReplies,
    /// The PSN and the result of each recent atomic. A duplicate is answered from here, and is not
    /// executed again.
    originals: VecDeque<(u64, u64)>,
    flow: Flow,
}

#[derive(Default)]
struct Flow {
    expected: u64,
    messages: u32,
    arriving: Option<Arriving>,
    /// The PSN of the newest send or write packet, which is the only PSN that our ACKs name. Linux
    /// would take an ACK of a read's last PSN as the end of that read, even if the data had not
    /// arrived.
    acknowledgeable: Option<u64>,
    /// The ACK or NAK that follows the read responses.
    pending_ack: Option<(u64, Syndrome)>,
    /// The requester has been told to go back to `expected`.
    gap_reported: bool,
    /// Why the pending ACK or NAK ends the connection, if it does.
    failing: Option<AsyncEvent>,
}

/// A message whose first packet has arrived, and whose last has not.
#[derive(Clone, Copy)]
struct Arriving {
    operation: Operation,
    remote: Remote,
    received: u32,
}

impl Responder {
    pub fn new(capacity: &Capacity) -> Self {
        Self {
            receives: WorkQueue::new(capacity.receives, capacity.receive_segments, 0),
            reads: ReadReplies::new(),
            originals: VecDeque::with_capacity(READ_DEPTH.into()),
            flow: Flow::default(),
        }
    }

    pub fn expect(&mut self, psn: Psn) {
        self.flow = Flow { expected: sequence::starting_at(psn), ..Flow::default() };
    }

    pub fn reset(&mut self) {
        self.receives.clear();
        self.reads.clear();
        self.originals.clear();
        self.flow = Flow::default();
    }

    pub fn flush(&mut self, endpoint: &Endpoint) {
        while let Some(id) = self.receives.pop() {
            endpoint.receives.fail(id, status::FLUSHED);
        }
        self.reset();
    }

    pub fn post(&mut self, id: u64, segments: &[Segment]) -> Result<(), Errno> {
        self.receives.push(id, segments, 0).map(drop)
    }

    pub fn has_output(&self) -> bool {
        if self.reads.is_empty() {
            self.flow.pending_ack.is_some()
        } else {
            self.deadline().is_none()
        }
    }

    pub fn has_only_an_ack(&self) -> bool {
        let has_an_ack = self.flow.pending_ack.is_some_and(|(_, syndrome)| syndrome.is_ack());
        has_an_ack && self.reads.is_empty() && self.flow.failing.is_none()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.reads.paused_until
    }

    pub fn expire(&mut self, now: Instant) {
        self.reads.paused_until.take_if(|end| *end <= now);
    }

    pub fn transmit(&mut self, context: &mut Context, wire: &mut dyn Wire) -> Result<(), Failed> {
        if let Err(at) = self.reads.transmit(context, wire) {
            self.reads.clear();
            self.flow.pending_ack = Some((at, Syndrome::ACCESS_ERROR));
            self.flow.failing = Some(AsyncEvent::AccessViolation);
        }
        if !self.reads.is_empty() {
            return Ok(());
        }
        self.send_pending_ack(context, wire);
        if self.flow.failing.is_some() { Err(Failed) } else { Ok(()) }
    }

    /// The asynchronous event for what the peer has done to end the connection.
    pub fn async_event(&self) -> Option<AsyncEvent> {
        self.flow.failing
    }

    pub fn send_pending_ack(&mut self, context: &mut Context, wire: &mut dyn Wire) {
        // Send an ACK ahead of a sequence NAK. Linux ignores further NAKs until progress makes it
        // call `reset_retry_counters`, which also refills its retry count.
        if let Some(taken) = self.flow.acknowledgeable
            && self.flow.pending_ack == Some((taken + 1, Syndrome::OUT_OF_SEQUENCE))
        {
            let ack = context.header(Opcode::only(Operation::Acknowledge), taken);
            context.send_empty(wire, &Header { messages: self.flow.messages, ..ack });
        }
        if let Some(header) = self.take_pending_ack(context) {
            context.send_empty(wire, &header);
        }
    }

    /// An ACK so old that a requester takes it for a duplicate.
    pub fn stale_ack(&self, context: &Context) -> Header {
        const FAR_BEHIND: u64 = 1 << 22;
        let at = self.flow.expected.wrapping_sub(FAR_BEHIND);
        context.header(Opcode::only(Operation::Acknowledge), at)
    }

    pub fn take_pending_ack(&mut self, context: &mut Context) -> Option<Header> {
        let (at, syndrome) = self.flow.pending_ack.take()?;
        if syndrome.rnr_timer().is_some() {
            context.counters.rnr_naks_sent += 1;
        } else if !syndrome.is_ack() {
            context.counters.naks_sent += 1;
        }
        let header = context.header(Opcode::only(Operation::Acknowledge), at);
        Some(Header { syndrome, messages: self.flow.messages, ..header })
    }

    /// Handles a request packet. As in `check_psn` in `rxe_resp.c`, an earlier PSN is a duplicate,
    /// and a later PSN gets one NAK for each gap.
    pub fn receive(&mut self, header: &Header, data: &[u8], context: &mut Context) {
        let expected = self.flow.expected;
        let at = sequence::widen(header.psn, expected);
        if self.flow.failing.is_some() {
            context.counters.dropped_no_queue_pair += 1;
        } else if at < expected {
            self.answer_again(at, header, context);
        } else if at > expected {
            context.counters.dropped_out_of_sequence += 1;
            if !std::mem::replace(&mut self.flow.gap_reported, true) {
                self.flow.pending_ack = Some((expected, Syndrome::OUT_OF_SEQUENCE));
            }
        } else if let Err(nak) = self.execute(header, data, context) {
            (self.flow.pending_ack, self.flow.gap_reported) = (Some((at, nak)), true);
            self.flow.failing = match nak {
                Syndrome::ACCESS_ERROR => Some(AsyncEvent::AccessViolation),
                Syndrome::INVALID_REQUEST => Some(AsyncEvent::InvalidRequest),
                Syndrome::OPERATION_ERROR => Some(AsyncEvent::Fatal),
                _ => None,
            };
        } else {
            self.flow.gap_reported = false;
        }
    }

    /// Answers a duplicate request. A duplicate may be very old, so one that cannot be served is
    /// dropped without an error, as in rxe's `duplicate_request`.
    fn answer_again(&mut self, at: u64, header: &Header, context: &mut Context) {
        let flow = &mut self.flow;
        let served = if header.opcode.operation == Operation::ReadRequest {
            let end = at + sequence::packets(header.remote.length, context.endpoint.mtu);
            end <= flow.expected
                && authorise(header.remote, Access::REMOTE_READ, context).is_ok()
                && self.reads.repeat(Source::Memory(header.remote), at..end, flow.messages)
        } else if header.opcode.operation.is_atomic() {
            let saved = self.originals.iter().find(|(sequence, _)| *sequence == at);
            saved.is_some_and(|&(_, original)| {
                self.reads.repeat(Source::Original(original), at..at + 1, flow.messages)
            })
        } else {
            flow.pending_ack =
                flow.pending_ack.or(flow.acknowledgeable.map(|at| (at, Syndrome::ACK)));
            flow.acknowledgeable.is_some()
        };
        if served {
            context.counters.duplicates += 1;
        } else {
            context.counters.dropped_unexpected += 1;
        }
    }
}

/// Checks that both the queue pair and the key give the peer `right` over the whole range. A right
/// that the queue pair lacks makes the request invalid, as in rxe's `check_op_valid`.
fn authorise(remote: Remote, right: Access, context: &Context) -> Result<(), Syndrome> {
    let enabled = context.endpoint.attributes.access.is_some_and(|access| access.contains(right));
    if !enabled || remote.length > MAX_MESSAGE {
        return Err(Syndrome::INVALID_REQUEST);
    }
    context.view(right).check(&[remote.into()]).or(Err(Syndrome::ACCESS_ERROR))
}
