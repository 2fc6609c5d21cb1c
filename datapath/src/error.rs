//! The crate's error type. Each message is one line, with the cause and, where there is one, the
//! remedy.
//!
//! The constructors here turn the errno of a failed verb or system call into the right variant.

use std::io;

use ibcm_mad::QpState;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// The result of a datapath call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a datapath call failed.
///
/// Any call that goes to the device or the kernel may fail with [`Error::Device`], or with
/// [`Error::OutOfDescriptors`] if the cause is `EMFILE` or `ENFILE`. In a child of `fork`, such
/// calls on an inherited [private](crate::Device::open_private) or soft device fail with
/// [`Error::Device`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message says what its variant and fields mean")]
pub enum Error {
    #[error("cannot load libibverbs ({reason}); install rdma-core (Debian: libibverbs1)")]
    NoLibrary { reason: Box<str> },
    #[error("no RDMA device is named {name:?}; /sys/class/infiniband lists them")]
    NoDevice { name: Box<str> },
    #[error("{name} has no node in /dev/infiniband; load the module ib_uverbs, or pass it in")]
    NoDeviceNode { name: Box<str> },
    #[error("libibverbs has no provider for {name}; install it (Debian: ibverbs-providers)")]
    NoProvider { name: Box<str> },
    #[error("no permission on {node}; give this user read and write access to it")]
    NoPermission { node: Box<str> },
    #[error(
        "cannot register {size} bytes: all locked memory must fit in {limit} bytes \
         (RLIMIT_MEMLOCK); raise that with `ulimit -l`, or LimitMEMLOCK= in a systemd unit"
    )]
    MemoryLockLimit { size: usize, limit: u64 },
    #[error(
        "cannot {action}: out of file descriptors; raise the limit with `ulimit -n`, \
         or LimitNOFILE= in a systemd unit"
    )]
    OutOfDescriptors { action: &'static str },
    #[error("cannot {action}: {cause}")]
    Device { action: &'static str, cause: io::Error },
    #[error("{what} is {value}, but must be from {least} to {most}")]
    OutOfRange { what: &'static str, value: u64, least: u32, most: u32 },
    #[error("{length} bytes at offset {offset} do not fit in {size} bytes")]
    OutOfBounds { offset: u64, length: u64, size: u64 },
    #[error("{need}")]
    Misaligned { need: &'static str },
    #[error(
        "cannot map {pages} huge pages of 2 MiB: {cause}; set more aside with `sysctl vm.nr_hugepages`"
    )]
    NoHugePages { pages: usize, cause: io::Error },
    #[error("the device has no {0}")]
    Unsupported(&'static str),
    #[error(
        "all {count} loans of the queue pair are out; poll for one, or raise `QueueSizes::loans`"
    )]
    NoLoanLeft { count: u32 },
    #[error("the window is not bound, so there is no key to invalidate")]
    NotBound,
    #[error("the {0} belongs to another queue; use it where it was made")]
    Foreign(&'static str),
    #[error("the queue pair takes its receives from a shared queue; post them there")]
    ReceivesAreShared,
    #[error(
        "threads can share only a connected queue pair with queues of its own, before it sends or lends"
    )]
    CannotShare,
    #[error("all {count} buffers of the pool are in use; drop one, or make a larger pool")]
    PoolEmpty { count: usize },
    #[error("the queue is full, with {depth} requests; poll for completions, or make it deeper")]
    QueueFull { depth: u32 },
    #[error(
        "the queue pair needs {needed} completion entries, but {free} are free; \
         make a larger completion queue"
    )]
    CompletionQueueTooSmall { needed: u32, free: u32 },
    #[error("the buffer belongs to another protection domain; take it from the queue pair's")]
    ForeignBuffer,
    #[error("the address handle belongs to another protection domain; make it in the queue pair's")]
    ForeignAddress,
    #[error("only a datagram queue pair can receive a multicast group")]
    NotForDatagrams,
    #[error("the completion queue belongs to another device; make it on the domain's")]
    ForeignCompletionQueue,
    #[error("the queue pair is in {state}, too early for this request; connect it first")]
    NotReady { state: QpState },
    #[error("cannot move the queue pair from {from} to {to}: {reason}")]
    Transition { from: QpState, to: QpState, reason: Box<str> },
    #[error("a request failed: {0}")]
    Failed(crate::WcStatus),
}

impl Error {
    /// Explains a failed call to the device or the kernel.
    pub(crate) fn system(action: &'static str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        match Errno::from_io_error(&cause) {
            Some(Errno::MFILE | Errno::NFILE) => Self::OutOfDescriptors { action },
            _ => Self::Device { action, cause },
        }
    }

    /// Explains a failed call to a verb that only some devices have. `feature` names what the
    /// others lack.
    pub(crate) fn optional(feature: &'static str, action: &'static str, cause: io::Error) -> Self {
        let is_missing = cause.kind() == io::ErrorKind::Unsupported
            || Errno::from_io_error(&cause) == Some(Errno::PROTONOSUPPORT);
        if is_missing { Self::Unsupported(feature) } else { Self::system(action, cause) }
    }

    /// Explains a failure to register `size` bytes.
    pub(crate) fn registration(size: usize, cause: io::Error) -> Self {
        Self::registration_under(getrlimit(Resource::Memlock).current, size, cause)
    }

    /// Blames `RLIMIT_MEMLOCK` for `ENOMEM` or `EPERM`, but only if `limit` says that there is a
    /// limit.
    pub(crate) fn registration_under(limit: Option<u64>, size: usize, cause: io::Error) -> Self {
        match (Errno::from_io_error(&cause), limit) {
            (Some(Errno::NOMEM | Errno::PERM), Some(limit)) => {
                Self::MemoryLockLimit { size, limit }
            }
            _ => Self::system("register memory", cause),
        }
    }

    #[inline]
    pub(crate) fn check_range(what: &'static str, value: u64, least: u32, most: u32) -> Result<()> {
        if value < least.into() || value > most.into() {
            return Err(Self::OutOfRange { what, value, least, most });
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn check_bounds(offset: u64, length: u64, size: u64) -> Result<()> {
        match offset.checked_add(length) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Self::OutOfBounds { offset, length, size }),
        }
    }
}
