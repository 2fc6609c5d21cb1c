//! Copies of the CM's MADs from the kernel's tracepoints, whoever owns the class.
//!
//! umad sends any class version, but delivers only the one that it was given. So beside ib_cm, a
//! BPF program copies the answers to us. The kernel still gets each of them, and ignores those
//! whose comm IDs it does not know. The program is assembled here, with offsets from the kernel's
//! BTF.
//!
//! `program` is the BPF program, `assembler` encodes its instructions, and `btf` finds the offsets.
//! `bpf` loads it, and `ring` and `record` read what it writes.

mod assembler;
mod bpf;
mod btf;
mod error;
mod program;
mod record;
mod ring;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

pub use error::TraceError;
use ibcm_sys::{Mapping, Private};
pub use program::Scope;
use program::{LOST_COUNT, LOST_ENDS, PORTS};
pub use record::{KernelPort, Record};
use ring::Ring;

use crate::CommId;
use crate::port::Direction;

const RECEIVED: (Direction, &[&CStr]) = (Direction::Received, &[c"ib_mad_recv_done_handler"]);
/// The tracepoints for sent MADs. A MAD that finds the send queue full passes only the second.
const SENT: (Direction, &[&CStr]) =
    (Direction::Sent, &[c"ib_mad_ib_send_mad", c"ib_mad_send_done_resend"]);

/// The MADs for which the ring had no room.
pub struct Losses {
    /// How many there were.
    pub count: u64,
    ends: Vec<u8>,
}

impl Losses {
    /// Whether one of them may have been a DREQ or REJ for this comm ID of ours.
    pub fn may_end(&self, id: CommId) -> bool {
        let [.., high, low] = id.0.to_be_bytes();
        self.ends[usize::from(u16::from_ne_bytes([high, low]))] != 0
    }
}

/// Copies MADs until it is dropped. Its descriptor is readable while it has any.
pub struct Tracer {
    _links: Vec<Private<OwnedFd>>,
    ring: Ring,
    shared: Mapping<AtomicU64>,
}

impl Tracer {
    /// Starts with no port selected. Only this call needs privilege.
    pub fn attach(scope: Scope) -> Result<Self, TraceError> {
        // Room for 3,000 MADs, or for 48,000.
        let (size, tracepoints): (usize, &[_]) = match scope {
            Scope::Answers => (1 << 20, &[RECEIVED]),
            Scope::All => (16 << 20, &[RECEIVED, SENT]),
        };
        let (ring, memory) = (Ring::new(size)?, bpf::shared_memory(8 * LOST_ENDS.end)?);
        let (offsets, mut links) = (btf::Offsets::of_running_kernel()?, Vec::new());
        for &(direction, names) in tracepoints {
            let program =
                bpf::load(&program::assemble((direction, scope), &offsets, &ring.map, &memory)?)?;
            for name in names {
                links.push(bpf::attach(&program, name)?);
            }
        }
        Ok(Self { _links: links, ring, shared: Mapping::new(&memory, LOST_ENDS.end)? })
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.shared[PORTS]
            .iter()
            .any(|word| word.compare_exchange(old, new, AcqRel, Relaxed).is_ok())
    }

    /// Starts copying a port's MADs too. It fails past 128 ports.
    pub fn select(&self, port: KernelPort) -> io::Result<()> {
        let too_many = || io::Error::other(format!("at most {} ports can be traced", PORTS.len()));
        self.replace(0, port.word()).then_some(()).ok_or_else(too_many)
    }

    /// Undoes one [`select`](Self::select).
    pub fn deselect(&self, port: KernelPort) {
        self.replace(port.word(), 0);
    }

    /// The next MAD. It never waits.
    pub fn take(&self) -> Option<Record> {
        self.ring.take()
    }

    /// What has been lost since the last call, if anything.
    pub fn take_losses(&self) -> Option<Losses> {
        let count = Some(self.shared[LOST_COUNT].swap(0, AcqRel)).filter(|&count| count > 0)?;
        let ends =
            self.shared[LOST_ENDS].iter().flat_map(|word| word.swap(0, AcqRel).to_ne_bytes());
        Some(Losses { count, ends: ends.collect() })
    }
}

impl AsFd for Tracer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.map.as_fd()
    }
}
