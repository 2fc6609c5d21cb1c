//! Why `Tracer::attach` fails: a missing privilege, or something that the kernel lacks.

use std::{fs, io};

use rustix::io::Errno;

/// Why the tracepoints cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TraceError {
    /// We lack a capability, or may not make the system call.
    #[error("the process lacks CAP_BPF and CAP_PERFMON, or may not call bpf")]
    NoPrivilege,
    /// The kernel does not describe its types.
    #[error("the kernel has no readable BTF in /sys/kernel/btf (CONFIG_DEBUG_INFO_BTF)")]
    NoBtf,
    /// It does not describe those of ib_core, or they have changed.
    #[error("the kernel's BTF has no {0}; it needs ib_core, and CONFIG_DEBUG_INFO_BTF_MODULES")]
    NoMember(&'static str),
    /// No program may read the kernel's memory.
    #[error("the kernel is locked down (lockdown=confidentiality)")]
    LockedDown,
    /// Anything else.
    #[error("the kernel refuses the BPF program, which needs Linux 5.12: {0}")]
    Io(io::Error),
}

impl From<io::Error> for TraceError {
    fn from(cause: io::Error) -> Self {
        let lockdown = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
        match Errno::from_io_error(&cause) {
            _ if lockdown.contains("[confidentiality]") => Self::LockedDown,
            Some(Errno::PERM) => Self::NoPrivilege,
            _ => Self::Io(cause),
        }
    }
}
