//! The commands of the `bpf` system call that the tracer needs: to create a map, load a program,
//! and attach it to a raw tracepoint. Each returns a descriptor.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use ibcm_sys::Private;
use zerocopy::{Immutable, IntoBytes};

const MAP_CREATE: i32 = 0;
const PROG_LOAD: i32 = 5;
const RAW_TRACEPOINT_OPEN: i32 = 17;

const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_RINGBUF: u32 = 27;
const MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_RAW_TRACEPOINT: u32 = 17;

/// The kernel lets only a program whose licence is compatible with its own read its memory.
const LICENCE: &CStr = c"Dual MIT/GPL";

/// `bpf_insn`.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Instruction {
    pub code: u8,
    pub registers: u8,
    pub offset: i16,
    pub value: i32,
}

/// # Safety
///
/// The command makes a descriptor, and only reads what the addresses in `attributes` point to.
unsafe fn call(command: i32, attributes: &[&[u8]]) -> io::Result<Private<OwnedFd>> {
    let attributes = attributes.concat();
    Private::open(|| {
        // SAFETY: the caller's promise. The kernel takes the attributes that are left out as zero.
        match unsafe {
            libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), attributes.len())
        } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: it is new, and so ours.
            descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) }),
        }
    })
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// A ring of this many bytes, a power of two.
pub(super) fn ring(size: usize) -> io::Result<Private<OwnedFd>> {
    // SAFETY: these attributes hold no address.
    unsafe { call(MAP_CREATE, &[[MAP_TYPE_RINGBUF, 0, 0, size as u32].as_bytes()]) }
}

/// Zeroed memory that a program and this process share.
pub(super) fn shared_memory(size: usize) -> io::Result<Private<OwnedFd>> {
    // SAFETY: these attributes hold no address.
    unsafe { call(MAP_CREATE, &[[MAP_TYPE_ARRAY, 4, size as u32, 1, MMAPABLE].as_bytes()]) }
}

pub(super) fn load(program: &[Instruction]) -> io::Result<Private<OwnedFd>> {
    let numbers = [PROG_TYPE_RAW_TRACEPOINT, program.len() as u32];
    let addresses = [address(program.as_ptr()), address(LICENCE.as_ptr())];
    let (no_log_or_flags, name) = ([0; 24], b"ibcm_mads\0\0\0\0\0\0\0");
    // SAFETY: the program is as long as is said, and the licence ends in a zero.
    unsafe { call(PROG_LOAD, &[numbers.as_bytes(), addresses.as_bytes(), &no_log_or_flags, name]) }
}

/// The program runs at the tracepoint until the result is closed.
pub(super) fn attach(program: &OwnedFd, tracepoint: &CStr) -> io::Result<Private<OwnedFd>> {
    let (name, program) = (address(tracepoint.as_ptr()), program.as_raw_fd());
    // SAFETY: the name ends in a zero.
    unsafe { call(RAW_TRACEPOINT_OPEN, &[name.as_bytes(), program.as_bytes()]) }
}
