//! A request in the send queue.

use std::ops::Range;

use ibcm_datapath::seam::{SendRequest, WorkCompletion, completed, opcode, send_flag};
use rustix::io::Errno;

use super::sequence;
use super::work_queue::LONGEST_MESSAGE;
use crate::packet::{Operation, Remote};

pub struct SendWork {
    pub id: u64,
    pub operation: Operation,
    pub immediate: Option<u32>,
    /// Its length is the message's, for a send too.
    pub remote: Remote,
    pub sequences: Range<u64>,
    flags: u32,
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
        let immediate = Some(u32::from_be(request.immediate_or_key));
        let (operation, immediate) = match request.opcode {
            opcode::SEND => (Operation::Send, None),
            opcode::SEND_WITH_IMMEDIATE => (Operation::Send, immediate),
            opcode::WRITE => (Operation::Write, None),
            opcode::WRITE_WITH_IMMEDIATE => (Operation::Write, immediate),
            opcode::READ if request.flags & send_flag::INLINE == 0 => {
                (Operation::ReadRequest, None)
            }
            _ => return Err(Errno::INVAL),
        };
        if length > LONGEST_MESSAGE.into() {
            return Err(Errno::INVAL);
        }
        let mut remote = Remote { length: length as u32, ..Remote::default() };
        if operation != Operation::Send {
            // SAFETY: reads and writes set this field.
            let target = unsafe { request.target.memory };
            (remote.address, remote.key) = (target.address, target.key);
        }
        let sequences = first..first + sequence::packets(remote.length, mtu);
        Ok(Self { id: request.id, operation, immediate, remote, sequences, flags: request.flags })
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// The offset and length of the bytes that these packets carry.
    pub fn bytes_of(&self, packets: Range<u64>, mtu: u32) -> (u32, u32) {
        let offset = |sequence: u64| {
            ((sequence - self.sequences.start) * u64::from(mtu)).min(self.remote.length.into())
                as u32
        };
        (offset(packets.start), offset(packets.end) - offset(packets.start))
    }

    pub fn success(&self) -> WorkCompletion {
        let opcode = match self.operation {
            Operation::Send => completed::SEND,
            Operation::Write => completed::WRITE,
            _ => completed::READ,
        };
        WorkCompletion { id: self.id, opcode, length: self.remote.length, ..Default::default() }
    }
}
