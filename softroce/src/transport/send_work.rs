//! A request in an RC send queue. `SendWork::new` checks a posted work request and assigns its
//! PSNs, and the requester builds packets from the result.

use std::ops::Range;
use std::ptr;

use ibcm_datapath::backend::{
    Bind, Segment, SendRequest, WorkCompletion, opcode, send_flag, wc_opcode,
};
use rustix::io::Errno;

use super::sequence;
use super::work_queue::MAX_MESSAGE;
use crate::packet::{ATOMIC_SIZE, Extra, Operands, Operation, Remote};

pub struct SendWork {
    pub id: u64,
    pub task: Task,
    /// The request's PSNs. The range is empty for a bind or a local invalidation.
    pub sequences: Range<u64>,
    flags: u32,
}

pub enum Task {
    Packets(Message),
    Bind(Bind),
    Invalidate(u32),
}

#[derive(Clone, Copy)]
pub struct Message {
    pub operation: Operation,
    /// The immediate data, or the key to invalidate, in its last packet.
    pub extra: (Extra, u32),
    /// The remote memory. `length` is the length of the message, and is set for a send too.
    pub remote: Remote,
    pub operands: Operands,
}

/// Copies inline data into `room`, which must be as long as all the buffers together.
///
/// # Safety
///
/// The buffers are readable.
pub unsafe fn copy_inline(segments: &[Segment], mut room: &mut [u8]) {
    for segment in segments.iter().filter(|segment| segment.length > 0) {
        let part;
        (part, room) = room.split_at_mut(segment.length as usize);
        let from = ptr::with_exposed_provenance(segment.address as usize);
        // SAFETY: the caller's promise; the room is ours and as long.
        unsafe { ptr::copy_nonoverlapping(from, part.as_mut_ptr(), part.len()) };
    }
}

impl Message {
    /// # Safety
    ///
    /// The request's target is set as its opcode says.
    unsafe fn new(request: &SendRequest, length: u64) -> Result<Self, Errno> {
        let plain = (Extra::None, 0);
        let immediate = (Extra::Immediate, u32::from_be(request.immediate_or_key));
        let key = (Extra::KeyToInvalidate, request.immediate_or_key);
        let (operation, extra) = match request.opcode {
            opcode::SEND => (Operation::Send, plain),
            opcode::SEND_WITH_IMMEDIATE => (Operation::Send, immediate),
            opcode::SEND_WITH_INVALIDATE => (Operation::Send, key),
            opcode::WRITE => (Operation::Write, plain),
            opcode::WRITE_WITH_IMMEDIATE => (Operation::Write, immediate),
            opcode::READ => (Operation::ReadRequest, plain),
            opcode::COMPARE_SWAP => (Operation::CompareSwap, plain),
            opcode::FETCH_ADD => (Operation::FetchAdd, plain),
            _ => return Err(Errno::INVAL),
        };
        if length > MAX_MESSAGE.into()
            || operation.is_atomic() && length != ATOMIC_SIZE.into()
            || operation.fetches() && request.flags & send_flag::INLINE != 0
        {
            return Err(Errno::INVAL);
        }
        let mut remote = Remote { length: length as u32, ..Remote::default() };
        let mut operands = Operands::default();
        if operation.is_atomic() {
            // SAFETY: atomics set this field.
            let target = unsafe { request.target.atomic };
            (remote.address, remote.key) = (target.address, target.key);
            (operands.swap_or_add, operands.compare) = match operation {
                Operation::CompareSwap => (target.swap, target.compare_or_add),
                _ => (target.compare_or_add, 0),
            };
        } else if operation != Operation::Send {
            // SAFETY: reads and writes set this field.
            let target = unsafe { request.target.memory };
            (remote.address, remote.key) = (target.address, target.key);
        }
        Ok(Self { operation, extra, remote, operands })
    }
}

impl SendWork {
    /// # Safety
    ///
    /// The request's target is set as its opcode says.
    pub unsafe fn new(
        request: &SendRequest,
        length: u64,
        first: u64,
        mtu: u32,
    ) -> Result<Self, Errno> {
        let (task, packets) = match request.opcode {
            opcode::BIND => (Task::Bind(request.bind), 0),
            opcode::INVALIDATE => (Task::Invalidate(request.immediate_or_key), 0),
            _ => {
                // SAFETY: the caller's promise.
                let message = unsafe { Message::new(request, length)? };
                (Task::Packets(message), sequence::packets(message.remote.length, mtu))
            }
        };
        Ok(Self { id: request.id, task, sequences: first..first + packets, flags: request.flags })
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    pub fn message(&self) -> Option<&Message> {
        if let Task::Packets(message) = &self.task { Some(message) } else { None }
    }

    pub fn length(&self) -> u32 {
        self.message().map_or(0, |message| message.remote.length)
    }

    /// The offset and length of the bytes that these packets carry.
    pub fn bytes_of(&self, packets: Range<u64>, mtu: u32) -> (u32, u32) {
        let offset = |sequence: u64| {
            ((sequence - self.sequences.start) * u64::from(mtu)).min(self.length().into()) as u32
        };
        (offset(packets.start), offset(packets.end) - offset(packets.start))
    }

    pub fn success(&self) -> WorkCompletion {
        let opcode = match &self.task {
            Task::Bind(_) => wc_opcode::BIND,
            Task::Invalidate(_) => wc_opcode::INVALIDATE,
            Task::Packets(message) => match message.operation {
                Operation::Send => wc_opcode::SEND,
                Operation::Write => wc_opcode::WRITE,
                Operation::CompareSwap => wc_opcode::COMPARE_SWAP,
                Operation::FetchAdd => wc_opcode::FETCH_ADD,
                _ => wc_opcode::READ,
            },
        };
        WorkCompletion { id: self.id, opcode, length: self.length(), ..Default::default() }
    }
}
