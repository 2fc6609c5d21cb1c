//! The BPF program, which fills in a [`Record`] on its stack and writes that to the ring.
//!
//! `Tracer::attach` assembles one for each direction. It skips other classes and ports that are not
//! selected. If the ring is full, it notes the loss in memory that it shares with us.

use std::mem::offset_of;
use std::os::fd::OwnedFd;

use super::assembler::{Assembler, FRAME, Helper, Jump, RESULT, Register, Width};
use super::bpf::Instruction;
use super::btf::Offsets;
use super::error::TraceError;
use super::record::{GRH_SIZE, Record};
use crate::cm;
use crate::port::{Direction, MAD_SIZE};

/// The layout of the shared memory, in words. First comes the count of records that found no room,
/// and then the selected ports. Last is a byte for each value of a comm ID's low 16 bits, which is
/// set if a DREQ or REJ for it was lost.
pub(super) const LOST_COUNT: usize = 0;
pub(super) const PORTS: std::ops::Range<usize> = 1..129;
pub(super) const LOST_ENDS: std::ops::Range<usize> = PORTS.end..PORTS.end + (1 << 16) / 8;

const ARGUMENTS: Register = 6;
const SHARED: Register = 7;
const RECORD: i16 = -(size_of::<Record>() as i16);
const POINTER: i16 = RECORD - 8;

/// Offsets in a CM MAD. Of the attribute ID, and of the receiver's comm ID, only the low half.
const CLASS: usize = 1;
const CLASS_VERSION: usize = 2;
const ATTRIBUTE: usize = 17;
const RECEIVER: usize = 30;

const REQ: i32 = 0x10;
const REJ: i32 = 0x12;
const RTU: i32 = 0x14;
const DREQ: i32 = 0x15;
const SIDR_REQ: i32 = 0x17;

/// Where a field is in the record, and its size.
macro_rules! field {
    ($name:ident) => {
        (
            offset_of!(Record, $name),
            size_of_val(&<Record as zerocopy::FromZeros>::new_zeroed().$name),
        )
    };
}

/// Which of the CM's MADs are copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Those that the end which has sent a REQ or SIDR_REQ may receive, in class version 2.
    Answers,
    /// All that are sent or received.
    All,
}

struct Program<'a> {
    code: Assembler,
    offsets: &'a Offsets,
    to_exit: Vec<Jump>,
}

fn in_mad(offset: usize) -> (Register, i16) {
    (FRAME, RECORD + (offset_of!(Record, mad) + offset) as i16)
}

impl Program<'_> {
    /// Emits code that copies kernel memory into a field of the record. It starts at an argument of
    /// the tracepoint and adds each offset in `steps`. Each but the last leads to a pointer, which
    /// is followed.
    fn copy_at(&mut self, (field, size): (usize, usize), argument: i16, steps: &[i32]) {
        self.code.load(Width::U64, 3, (ARGUMENTS, 8 * argument));
        for (index, &step) in steps.iter().enumerate() {
            let is_last = index + 1 == steps.len();
            let (to, size) = if is_last { (RECORD + field as i16, size) } else { (POINTER, 8) };
            self.code.offset(1, FRAME, to.into());
            self.code.set(2, size as i32);
            self.code.offset(3, 3, step);
            self.code.call(Helper::ReadKernel);
            if !is_last {
                self.code.load(Width::U64, 3, (FRAME, POINTER));
            }
        }
    }

    fn copy(
        &mut self,
        field: (usize, usize),
        argument: i16,
        steps: &[&[&'static str]],
    ) -> Result<(), TraceError> {
        let steps: Result<Vec<_>, _> =
            steps.iter().map(|members| self.offsets.of(members)).collect();
        self.copy_at(field, argument, &steps?);
        Ok(())
    }

    fn require_class(&mut self, scope: Scope) {
        self.code.load(Width::U8, 1, in_mad(CLASS));
        self.to_exit.push(self.code.jump_unless(1, cm::CLASS.into()));
        if scope == Scope::Answers {
            self.code.load(Width::U8, 1, in_mad(CLASS_VERSION));
            self.to_exit.push(self.code.jump_unless(1, cm::CLASS_VERSION.into()));
            self.code.load(Width::U8, 1, in_mad(ATTRIBUTE));
            self.to_exit.extend([REQ, RTU, SIDR_REQ].map(|it| self.code.jump_if(1, it)));
        }
    }

    /// Emits code that exits unless the MAD's port is selected. `argument` is an `ib_mad_qp_info`.
    fn require_port(&mut self, argument: i16) -> Result<(), TraceError> {
        let port: &[&str] = &["ib_mad_qp_info.port_priv"];
        let device = [port, &["ib_mad_port_private.device"], &["ib_device.index"]];
        self.copy(field!(device), argument, &device)?;
        self.copy(field!(port), argument, &[port, &["ib_mad_port_private.port_num"]])?;
        self.code.load(Width::U64, 1, (FRAME, RECORD));
        let compare = |word: usize| {
            self.code.load(Width::U64, 2, (SHARED, 8 * word as i16));
            self.code.jump_if_same(1, 2)
        };
        let matches: Vec<_> = PORTS.map(compare).collect();
        self.to_exit.push(self.code.jump_always());
        self.code.set_target(matches);
        Ok(())
    }

    /// Emits code that records a received MAD. The tracepoint's arguments are an `ib_mad_qp_info`,
    /// an `ib_wc`, and the MAD, which follows its GRH.
    fn received(&mut self, scope: Scope) -> Result<(), TraceError> {
        self.copy_at((offset_of!(Record, grh), GRH_SIZE + MAD_SIZE), 2, &[-(GRH_SIZE as i32)]);
        self.require_class(scope);
        self.require_port(0)?;
        [
            (field!(qpn), "ib_wc.src_qp"),
            (field!(flags), "ib_wc.wc_flags"),
            (field!(lid), "ib_wc.slid"),
            (field!(pkey_index), "ib_wc.pkey_index"),
            (field!(service_level), "ib_wc.sl"),
            (field!(path_bits), "ib_wc.dlid_path_bits"),
        ]
        .into_iter()
        .try_for_each(|(field, member)| self.copy(field, 1, &[&[member]]))
    }

    /// Emits code that records a sent MAD. The tracepoint's arguments are an
    /// `ib_mad_send_wr_private` and an `ib_mad_qp_info`.
    fn sent(&mut self, scope: Scope) -> Result<(), TraceError> {
        const REQUEST: &str = "ib_mad_send_wr_private.send_wr";
        let buffer = ["ib_mad_send_wr_private.send_buf", "ib_mad_send_buf.mad"];
        self.copy(field!(mad), 0, &[&buffer, &[]])?;
        self.require_class(scope);
        self.require_port(1)?;
        self.code.store_value(Width::U16, (FRAME, RECORD + offset_of!(Record, is_sent) as i16), 1);
        self.copy(field!(qpn), 0, &[&[REQUEST, "ib_ud_wr.remote_qpn"]])?;
        self.copy(field!(pkey_index), 0, &[&[REQUEST, "ib_ud_wr.pkey_index"]])?;
        let source: [&[&str]; 3] =
            [&[REQUEST, "ib_ud_wr.ah"], &["ib_ah.sgid_attr"], &["ib_gid_attr.index"]];
        self.copy(field!(gid_index), 0, &source)
    }

    fn write(&mut self, ring: &OwnedFd, size: usize) {
        self.code.set_to_map(1, ring);
        self.code.offset(2, FRAME, RECORD.into());
        self.code.set(3, size as i32);
        self.code.set(4, 0);
        self.code.call(Helper::WriteToRing);
    }

    fn note_loss(&mut self, ring: &OwnedFd) {
        self.code.load(Width::U8, 1, in_mad(ATTRIBUTE));
        let is_dreq = self.code.jump_if(1, DREQ);
        let is_no_end = self.code.jump_unless(1, REJ);
        self.code.set_target([is_dreq]);
        self.code.load(Width::U16, 1, in_mad(RECEIVER));
        self.code.offset(2, SHARED, 8 * LOST_ENDS.start as i32);
        self.code.add(2, 1);
        self.code.store_value(Width::U8, (2, 0), 1);
        self.code.set_target([is_no_end]);
        self.code.set(1, 1);
        self.code.fetch_add((SHARED, 8 * LOST_COUNT as i16), 1);
        // A short record wakes the reader, which may have emptied the ring and gone to sleep.
        self.write(ring, 8);
    }
}

pub(super) fn assemble(
    (direction, scope): (Direction, Scope),
    offsets: &Offsets,
    ring: &OwnedFd,
    shared: &OwnedFd,
) -> Result<Vec<Instruction>, TraceError> {
    let mut program = Program { code: Assembler::default(), offsets, to_exit: Vec::new() };
    program.code.offset(ARGUMENTS, 1, 0);
    program.code.set_to_memory(SHARED, shared);
    (POINTER..0).step_by(8).for_each(|at| program.code.store_value(Width::U64, (FRAME, at), 0));
    match direction {
        Direction::Received => program.received(scope)?,
        Direction::Sent => program.sent(scope)?,
    }
    program.code.call(Helper::MonotonicTime);
    program.code.store(Width::U64, (FRAME, RECORD + offset_of!(Record, time) as i16), RESULT);
    program.write(ring, size_of::<Record>());
    program.to_exit.push(program.code.jump_if(RESULT, 0));
    program.note_loss(ring);
    program.code.set_target(program.to_exit);
    program.code.exit();
    Ok(program.code.0)
}
