//! Carries out the request packet that has the expected PSN: places the data of a send or write,
//! starts a read, or does an atomic. A failure is returned as the syndrome of the NAK to send.

use std::sync::atomic::Ordering::SeqCst;

use ibcm_datapath::backend::{AsyncEvent, WorkCompletion, completion_flag, status, wc_opcode};
use ibcm_mad::Access;

use super::{Arriving, Responder, authorise};
use crate::packet::{Extra, Header, Opcode, Operands, Operation, Syndrome};
use crate::transport::endpoint::Context;
use crate::transport::read_replies::Source;
use crate::transport::work_queue::{MAX_MESSAGE, total_length};
use crate::transport::{READ_DEPTH, sequence};

impl Responder {
    pub(super) fn execute(
        &mut self,
        header: &Header,
        data: &[u8],
        context: &mut Context,
    ) -> Result<(), Syndrome> {
        let Opcode { operation, first, last, extra } = header.opcode;
        let message = match self.flow.arriving {
            None if first => Arriving { operation, remote: header.remote, received: 0 },
            Some(message) if !first && message.operation == operation => message,
            _ => return Err(Syndrome::INVALID_REQUEST),
        };
        let (length, mtu) = (data.len() as u32, context.endpoint.mtu);
        // Every packet but the last carries exactly one MTU, as in `rxe_resp_check_length`.
        if length > mtu || !last && length < mtu {
            return Err(Syndrome::INVALID_REQUEST);
        }
        // Earlier reads still need the key that this send would invalidate. The NAK goes out after
        // their responses, and makes the peer send this packet again.
        if extra == Extra::KeyToInvalidate && self.reads.needs_key(header.extra) {
            return Err(Syndrome::OUT_OF_SEQUENCE);
        }
        let takes_receive = operation == Operation::Send || extra == Extra::Immediate;
        if takes_receive && !self.find_receive(context) {
            let timer = context.endpoint.attributes.rnr_timer.unwrap_or_default();
            return Err(Syndrome::not_ready(timer));
        }
        match operation {
            Operation::Send => self.place_send(&message, data, context)?,
            Operation::Write => place_write(&message, data, last, context)?,
            _ if operation.fetches() && length == 0 => return self.fetch(header, context),
            _ => return Err(Syndrome::INVALID_REQUEST),
        }

        let (flow, received) = (&mut self.flow, message.received + length);
        if last || header.ack_request || flow.pending_ack.is_some() {
            flow.pending_ack = Some((flow.expected, Syndrome::ACK));
        }
        flow.acknowledgeable = Some(flow.expected);
        flow.expected += 1;
        flow.messages = flow.messages.wrapping_add(last.into());
        flow.arriving = (!last).then_some(Arriving { received, ..message });
        if last && takes_receive {
            self.complete_receive(header, received, context);
        }
        Ok(())
    }

    /// Whether a receive is available. If necessary, this takes one from the shared queue.
    fn find_receive(&mut self, context: &mut Context) -> bool {
        if self.receives.get(0).is_none()
            && let Some(shared) = &mut context.shared_receives
            && let Some((&id, segments)) = shared.get(0)
            && self.receives.push(id, segments, 0).is_ok()
        {
            shared.pop();
        }
        self.receives.get(0).is_some()
    }

    fn complete_receive(&mut self, header: &Header, length: u32, context: &Context) {
        let Some(id) = self.receives.pop() else { return };
        let (flags, immediate_or_key) = match header.opcode.extra {
            Extra::None => (0, 0),
            Extra::Immediate => (completion_flag::IMMEDIATE, header.extra.to_be()),
            Extra::KeyToInvalidate => {
                if context
                    .memory
                    .invalidate_for_peer(context.endpoint.accessor, header.extra)
                    .is_err()
                {
                    // The message has arrived and is acknowledged, so only this end fails. rxe does
                    // the same in `RESPST_ERR_INVALIDATE_RKEY`.
                    self.flow.failing = Some(AsyncEvent::InvalidRequest);
                    return context.endpoint.receives.fail(id, status::REMOTE_INVALID_REQUEST);
                }
                (completion_flag::INVALIDATED, header.extra)
            }
        };
        let opcode = match header.opcode.operation {
            Operation::Send => wc_opcode::RECEIVE,
            _ => wc_opcode::RECEIVE_OF_WRITE,
        };
        let blank = WorkCompletion::default();
        let completion = WorkCompletion { id, opcode, length, immediate_or_key, flags, ..blank };
        context.endpoint.receives.complete(completion, header.solicited);
    }

    fn place_send(
        &mut self,
        message: &Arriving,
        data: &[u8],
        context: &Context,
    ) -> Result<(), Syndrome> {
        let (&id, segments) = self.receives.get(0).ok_or(Syndrome::OPERATION_ERROR)?;
        let room = total_length(segments).min(MAX_MESSAGE.into());
        let view = context.endpoint.receive_view(context.memory);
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
        context.endpoint.receives.fail(id, status);
        Err(nak)
    }

    /// Starts a read, or does an atomic.
    fn fetch(&mut self, header: &Header, context: &Context) -> Result<(), Syndrome> {
        let resources = context.endpoint.attributes.responder_resources.unwrap_or(0);
        if self.reads.outstanding() >= resources.into() {
            return Err(Syndrome::INVALID_REQUEST);
        }
        let (flow, remote) = (&mut self.flow, header.remote);
        let start = flow.expected;
        let source = if header.opcode.operation.is_atomic() {
            let original = do_atomic(header, context)?;
            if self.originals.len() == READ_DEPTH.into() {
                self.originals.pop_front();
            }
            self.originals.push_back((start, original));
            Source::Original(original)
        } else {
            authorise(remote, Access::REMOTE_READ, context)?;
            Source::Memory(remote)
        };
        flow.expected += sequence::packets(remote.length, context.endpoint.mtu);
        flow.messages = flow.messages.wrapping_add(1);
        // The response to this request also acknowledges every earlier one.
        flow.pending_ack = None;
        self.reads.add(source, start..flow.expected, flow.messages);
        Ok(())
    }
}

/// Does an atomic operation, and returns the value that the target held before it.
fn do_atomic(header: &Header, context: &Context) -> Result<u64, Syndrome> {
    authorise(header.remote, Access::REMOTE_ATOMIC, context)?;
    let view = context.view(Access::REMOTE_ATOMIC);
    // The rights have been checked, so only a misaligned address can fail here. Linux's
    // `rxe_mr_do_atomic_op` refuses that too.
    let word = view.word(header.remote).or(Err(Syndrome::INVALID_REQUEST))?;
    let Operands { swap_or_add, compare } = header.operands;
    Ok(match header.opcode.operation {
        Operation::FetchAdd => word.fetch_add(swap_or_add, SeqCst),
        _ => word.compare_exchange(compare, swap_or_add, SeqCst, SeqCst).unwrap_or_else(|it| it),
    })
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
