//! How a requester handles ACKs, NAKs, read responses and the results of atomics. Each may complete
//! requests, start a resend or fail the queue pair. Linux's counterpart is `rxe_completer`.

use ibcm_datapath::backend::status;
use ibcm_mad::{Access, RnrTimer};

use super::{Pace, Requester};
use crate::packet::{Header, Operation, Syndrome};
use crate::transport::endpoint::{Context, Failed};
use crate::transport::sequence;

/// An RNR retry count of 7 means no limit, as in Linux's `rxe_completer`.
const UNLIMITED_RNR_RETRIES: u8 = 7;

impl Requester {
    /// Handles any packet from the peer's responder.
    pub fn receive(
        &mut self,
        header: &Header,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Failed> {
        self.take(header, data, context)?;
        self.issue(context)
    }

    fn take(&mut self, header: &Header, data: &[u8], context: &mut Context) -> Result<(), Failed> {
        let is_data = header.opcode.operation != Operation::Acknowledge && header.syndrome.is_ack();
        let at = sequence::widen(header.psn, self.flow.unacked);
        if at < self.flow.unacked {
            context.counters.duplicates += 1;
        } else if at >= self.flow.sent
            || is_data && !self.reads.iter().any(|read| read.contains(&at))
        {
            context.counters.dropped_unexpected += 1;
        } else if is_data {
            return self.take_fetched(at, header, data, context);
        } else if header.syndrome.is_ack() {
            self.acknowledge(at + 1, context);
        } else if let Some(timer) = header.syndrome.rnr_timer() {
            return self.pause(at, timer, context);
        } else {
            return self.take_nak(at, header.syndrome, context);
        }
        Ok(())
    }

    /// Handles a read response or an atomic's result. The response to a resent read may start with
    /// any opcode, so we check only the PSN and the length.
    fn take_fetched(
        &mut self,
        at: u64,
        header: &Header,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Failed> {
        if !self.acknowledge(at, context) {
            context.counters.dropped_out_of_sequence += 1;
            return Ok(());
        }
        let Some((work, segments)) = self.queue.get(0) else { return Ok(()) };
        let (offset, length) = work.bytes_of(at..at + 1, context.endpoint.mtu);
        let is_result = header.opcode.operation == Operation::AtomicAcknowledge;
        let wants_result = work.message().is_some_and(|message| message.operation.is_atomic());
        let data = if is_result { &header.original.to_ne_bytes() } else { data };
        if is_result != wants_result || data.len() != length as usize {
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

    /// Handles an RNR NAK: waits for the peer's timer and resends, unless the retries are used up.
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
        self.flow.retry.on_response(at + 1, false, context);
        self.go_back(Pace::PausedUntil(context.now + timer.duration()));
        Ok(())
    }

    /// Notes that the peer has received everything below `end`. If a read response below `end` is
    /// missing, this starts a resend and returns false.
    fn acknowledge(&mut self, end: u64, context: &mut Context) -> bool {
        let awaited = self.reads.front().map_or(end, |read| read.start.max(self.flow.unacked));
        self.advance(end.min(awaited), context);
        if awaited < end {
            self.repair(context);
        }
        awaited >= end
    }

    fn advance(&mut self, to: u64, context: &mut Context) {
        let flow = &mut self.flow;
        if to <= flow.unacked {
            return;
        }
        context.window.delivered(to - flow.unacked);
        (flow.unacked, flow.next) = (to, flow.next.max(to));
        (flow.pace, flow.stalled, flow.repairing, flow.rnr_retries) = (Pace::Open, false, false, 0);
        flow.retry.on_response(to, flow.next > to, context);
        self.retire(context);
    }

    /// Resends from the first unacknowledged packet, once for each gap.
    fn repair(&mut self, context: &mut Context) {
        if !self.flow.repairing {
            context.window.lost(context.now);
            self.go_back(Pace::Open);
        }
    }
}
