//! An assembler for the few BPF instructions that `program` needs, so that building ibcm takes no
//! BPF compiler. RFC 9669 has their encoding.

use std::os::fd::{AsRawFd, OwnedFd};

use super::bpf::Instruction;

pub(super) type Register = u8;

pub(super) const RESULT: Register = 0;
/// The end of the stack.
pub(super) const FRAME: Register = 10;

#[derive(Clone, Copy)]
pub(super) enum Width {
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

#[derive(Clone, Copy)]
pub(super) enum Helper {
    MonotonicTime = 5,
    /// `bpf_probe_read_kernel(to, size, from)`. It gives zeros for what it cannot read.
    ReadKernel = 113,
    /// `bpf_ringbuf_output(ring, from, size, flags)`. It returns 0 if there was room.
    WriteToRing = 130,
}

/// A jump whose target is yet to come.
#[must_use]
pub(super) struct Jump(usize);

#[derive(Default)]
pub(super) struct Assembler(pub Vec<Instruction>);

impl Assembler {
    fn push(&mut self, code: u8, [to, from]: [Register; 2], offset: i16, value: i32) {
        // The two registers are bit fields in C, so their order depends on the byte order.
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        self.0.push(Instruction { code, registers, offset, value });
    }

    pub fn set(&mut self, to: Register, value: i32) {
        self.push(0xb7, [to, 0], 0, value);
    }

    /// `to = from + offset`.
    pub fn offset(&mut self, to: Register, from: Register, offset: i32) {
        self.push(0xbf, [to, from], 0, 0);
        self.push(0x07, [to, 0], 0, offset);
    }

    pub fn add(&mut self, to: Register, from: Register) {
        self.push(0x0f, [to, from], 0, 0);
    }

    pub fn load(&mut self, width: Width, to: Register, (base, offset): (Register, i16)) {
        self.push(0x61 | width as u8, [to, base], offset, 0);
    }

    pub fn store(&mut self, width: Width, (base, offset): (Register, i16), from: Register) {
        self.push(0x63 | width as u8, [base, from], offset, 0);
    }

    pub fn store_value(&mut self, width: Width, (base, offset): (Register, i16), value: i32) {
        self.push(0x62 | width as u8, [base, 0], offset, value);
    }

    /// Adds to a word, after all earlier stores. `from` gets the old value.
    pub fn fetch_add(&mut self, (base, offset): (Register, i16), from: Register) {
        self.push(0xdb, [base, from], offset, 1);
    }

    pub fn set_to_map(&mut self, to: Register, map: &OwnedFd) {
        self.push(0x18, [to, 1], 0, map.as_raw_fd());
        self.push(0, [0, 0], 0, 0);
    }

    pub fn set_to_memory(&mut self, to: Register, memory: &OwnedFd) {
        self.push(0x18, [to, 2], 0, memory.as_raw_fd());
        self.push(0, [0, 0], 0, 0);
    }

    /// Calls a helper. Its arguments are in the registers from 1 on, and registers 1 to 5 are
    /// overwritten.
    pub fn call(&mut self, helper: Helper) {
        self.push(0x85, [0, 0], 0, helper as i32);
    }

    fn jump(&mut self, code: u8, registers: [Register; 2], value: i32) -> Jump {
        self.push(code, registers, 0, value);
        Jump(self.0.len())
    }

    pub fn jump_always(&mut self) -> Jump {
        self.jump(0x05, [0, 0], 0)
    }

    pub fn jump_if(&mut self, register: Register, value: i32) -> Jump {
        self.jump(0x15, [register, 0], value)
    }

    pub fn jump_unless(&mut self, register: Register, value: i32) -> Jump {
        self.jump(0x55, [register, 0], value)
    }

    pub fn jump_if_same(&mut self, one: Register, other: Register) -> Jump {
        self.jump(0x1d, [one, other], 0)
    }

    /// Makes the next instruction the target of these jumps.
    pub fn set_target(&mut self, jumps: impl IntoIterator<Item = Jump>) {
        for Jump(next) in jumps {
            self.0[next - 1].offset = (self.0.len() - next) as i16;
        }
    }

    pub fn exit(&mut self) {
        self.set(RESULT, 0);
        self.push(0x95, [0, 0], 0, 0);
    }
}
