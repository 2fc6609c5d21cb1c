//! The half of a queue pair that takes requests in order, and answers them.

use std::time::Instant;

use ibcm_datapath::seam::{Capacity, Segment, WorkCompletion, completed, completion_flag, status};
use ibcm_mad::{Access, Psn};
use rustix::io::Errno;

use super::endpoint::{Context, Endpoint, Failed};
use super::read_replies::ReadReplies;
use super::route::Wire;
use super::sequence;
use super::work_queue::{LONGEST_MESSAGE, WorkQueue, total_length};
use crate::packet::{Extra, Header, Opcode, Operation, Remote, Syndrome};

pub struct Responder {
    /// The IDs of the posted receives.
    receives: WorkQueue<u64>,
    reads: ReadReplies,
    flow: Flow,
}

#[derive(Default)]
struct Flow {
    expected: u64,
    messages: u32,
    arriving: Option<Arriving>,
    /// The newest send or write packet. An ACK names no other: Linux would take one that names
    /// a read's last PSN for that read's end, data or not.
    acknowledgeable: Option<u64>,
    /// The ACK or NAK that follows the read responses.
    owed: Option<(u64, Syndrome)>,
    /// The requester has been told to go back to `expected`.
    gap_reported: bool,
    /// What is owed ends the connection.
    failing: bool,
}

/// A message that has begun.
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
            flow: Flow::default(),
        }
    }

    pub fn expect(&mut self, psn: Psn) {
        self.flow = Flow { expected: sequence::starting_at(psn), ..Flow::default() };
    }

    pub fn reset(&mut self) {
        self.receives.clear();
        self.reads.clear();
        self.flow = Flow::default();
    }

    pub fn flush(&mut self, endpoint: &Endpoint) {
        while let Some(id) = self.receives.pop() {
            endpoint.complete_in_error(id, status::FLUSHED);
        }
        self.reset();
    }

    pub fn post(&mut self, id: u64, segments: &[Segment]) -> Result<(), Errno> {
        self.receives.push(id, segments, 0).map(drop)
    }

    pub fn has_output(&self) -> bool {
        if self.reads.is_empty() { self.flow.owed.is_some() } else { self.deadline().is_none() }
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
            (self.flow.owed, self.flow.failing) = (Some((at, Syndrome::ACCESS_ERROR)), true);
        }
        if !self.reads.is_empty() {
            return Ok(());
        }
        self.send_owed(context, wire);
        if self.flow.failing { Err(Failed) } else { Ok(()) }
    }

    pub fn send_owed(&mut self, context: &mut Context, wire: &mut dyn Wire) {
        // Only an ACK refills Linux's retry count, and lets it heed the next NAK.
        if let Some(taken) = self.flow.acknowledgeable
            && self.flow.owed == Some((taken + 1, Syndrome::OUT_OF_SEQUENCE))
        {
            let ack = context.header(Opcode::only(Operation::Acknowledge), taken);
            context.send_empty(wire, &Header { messages: self.flow.messages, ..ack });
        }
        if let Some(header) = self.take_owed(context) {
            context.send_empty(wire, &header);
        }
    }

    pub fn take_owed(&mut self, context: &mut Context) -> Option<Header> {
        let (at, syndrome) = self.flow.owed.take()?;
        if syndrome.rnr_timer().is_some() {
            context.counters.rnr_naks_sent += 1;
        } else if !syndrome.is_ack() {
            context.counters.naks_sent += 1;
        }
        let header = context.header(Opcode::only(Operation::Acknowledge), at);
        Some(Header { syndrome, messages: self.flow.messages, ..header })
    }

    pub fn receive(&mut self, header: &Header, data: &[u8], context: &mut Context) {
        let expected = self.flow.expected;
        let at = sequence::widen(header.psn, expected);
        if self.flow.failing {
            context.counters.dropped_no_queue_pair += 1;
        } else if at < expected {
            self.answer_again(at, header, context);
        } else if at > expected {
            context.counters.dropped_out_of_sequence += 1;
            if !std::mem::replace(&mut self.flow.gap_reported, true) {
                self.flow.owed = Some((expected, Syndrome::OUT_OF_SEQUENCE));
            }
        } else if let Err(nak) = self.execute(header, data, context) {
            (self.flow.owed, self.flow.gap_reported) = (Some((at, nak)), true);
            self.flow.failing = nak.rnr_timer().is_none();
        } else {
            self.flow.gap_reported = false;
        }
    }

    /// A duplicate may be very old, so one that cannot be served is no error.
    fn answer_again(&mut self, at: u64, header: &Header, context: &mut Context) {
        let flow = &mut self.flow;
        let served = if header.opcode.operation == Operation::ReadRequest {
            let end = at + sequence::packets(header.remote.length, context.endpoint.mtu);
            end <= flow.expected
                && authorise(header.remote, Access::REMOTE_READ, context).is_ok()
                && self.reads.repeat(header.remote, at..end, flow.messages)
        } else {
            flow.owed = flow.owed.or(flow.acknowledgeable.map(|at| (at, Syndrome::ACK)));
            flow.acknowledgeable.is_some()
        };
        if served {
            context.counters.duplicates += 1;
        } else {
            context.counters.dropped_unexpected += 1;
        }
    }

    fn execute(&mut self, header: &Header, data: &[u8], context: &Context) -> Result<(), Syndrome> {
        let Opcode { operation, first, last, extra } = header.opcode;
        let message = match self.flow.arriving {
            None if first => Arriving { operation, remote: header.remote, received: 0 },
            Some(message) if !first && message.operation == operation => message,
            _ => return Err(Syndrome::INVALID_REQUEST),
        };
        let (length, mtu) = (data.len() as u32, context.endpoint.mtu);
        if length > mtu || !last && length < mtu || extra == Extra::KeyToInvalidate {
            return Err(Syndrome::INVALID_REQUEST);
        }
        let takes_receive = operation == Operation::Send || extra == Extra::Immediate;
        if takes_receive && self.receives.get(0).is_none() {
            let timer = context.endpoint.attributes.rnr_timer.unwrap_or_default();
            return Err(Syndrome::not_ready(timer));
        }
        match operation {
            Operation::Send => self.place_send(&message, data, context)?,
            Operation::Write => place_write(&message, data, last, context)?,
            Operation::ReadRequest if length == 0 => {
                return self.start_read(header.remote, context);
            }
            _ => return Err(Syndrome::INVALID_REQUEST),
        }

        let (flow, received) = (&mut self.flow, message.received + length);
        if last || header.ack_request || flow.owed.is_some() {
            flow.owed = Some((flow.expected, Syndrome::ACK));
        }
        flow.acknowledgeable = Some(flow.expected);
        flow.expected += 1;
        flow.messages = flow.messages.wrapping_add(last.into());
        flow.arriving = (!last).then_some(Arriving { received, ..message });
        if last
            && takes_receive
            && let Some(id) = self.receives.pop()
        {
            context.endpoint.complete(WorkCompletion {
                id,
                opcode: match operation {
                    Operation::Send => completed::RECEIVE,
                    _ => completed::RECEIVE_OF_WRITE,
                },
                length: received,
                immediate_or_key: header.extra.to_be(),
                flags: if extra == Extra::Immediate { completion_flag::IMMEDIATE } else { 0 },
                ..WorkCompletion::default()
            });
        }
        Ok(())
    }

    fn place_send(
        &mut self,
        message: &Arriving,
        data: &[u8],
        context: &Context,
    ) -> Result<(), Syndrome> {
        let (&id, segments) = self.receives.get(0).ok_or(Syndrome::OPERATION_ERROR)?;
        let room = total_length(segments).min(LONGEST_MESSAGE.into());
        let view = context.view(Access::LOCAL_WRITE);
        let (status, nak) = if u64::from(message.received) + data.len() as u64 > room {
            (status::LOCAL_LENGTH, Syndrome::INVALID_REQUEST)
        } else if message.received == 0 && view.check(segments).is_err()
            || view.scatter(segments, message.received, data).is_err()
        {
            (status::LOCAL_PROTECTION, Syndrome::OPERATION_ERROR)
        } else {
            return Ok(());
        };
        self.receives.pop();
        context.endpoint.complete_in_error(id, status);
        Err(nak)
    }

    fn start_read(&mut self, remote: Remote, context: &Context) -> Result<(), Syndrome> {
        let resources = context.endpoint.attributes.responder_resources.unwrap_or(0);
        if self.reads.outstanding() >= resources.into() {
            return Err(Syndrome::INVALID_REQUEST);
        }
        authorise(remote, Access::REMOTE_READ, context)?;
        let flow = &mut self.flow;
        let start = flow.expected;
        flow.expected += sequence::packets(remote.length, context.endpoint.mtu);
        flow.messages = flow.messages.wrapping_add(1);
        // Its response acknowledges everything before it.
        flow.owed = None;
        self.reads.add(remote, start..flow.expected, flow.messages);
        Ok(())
    }
}

fn place_write(
    message: &Arriving,
    data: &[u8],
    last: bool,
    context: &Context,
) -> Result<(), Syndrome> {
    if message.received == 0 {
        authorise(message.remote, Access::REMOTE_WRITE, context)?;
    }
    let left = (message.remote.length - message.received) as usize;
    if data.len() > left || last != (data.len() == left) {
        return Err(Syndrome::INVALID_REQUEST);
    }
    let view = context.view(Access::REMOTE_WRITE);
    view.scatter(&[message.remote.into()], message.received, data).or(Err(Syndrome::ACCESS_ERROR))
}

/// Whether both the queue pair and the key give the peer `right` over the whole range.
fn authorise(remote: Remote, right: Access, context: &Context) -> Result<(), Syndrome> {
    let enabled = context.endpoint.attributes.access.is_some_and(|access| access.contains(right));
    if !enabled || remote.length > LONGEST_MESSAGE {
        return Err(Syndrome::INVALID_REQUEST);
    }
    context.view(right).check(&[remote.into()]).or(Err(Syndrome::ACCESS_ERROR))
}
