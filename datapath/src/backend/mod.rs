//! The interface of a device: what libibverbs and the soft device both provide, and the safe API
//! builds on.
//!
//! The interface is as close to verbs as it can be, so that on hardware a batch goes to the
//! provider untranslated. Objects here are bare [`Handle`]s, and the safe API keeps track of who
//! owns them.

mod events;
mod handle;
mod list;
pub mod shared_memory;
mod work;

use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

pub use events::{AsyncEvent, DeviceEvent, PortAttributes, PortEvent};
pub use handle::Handle;
use ibcm_mad::cm::Ece;
use ibcm_mad::{Access, AddressVector, Gid, Lid, QpAttributes, Qpn, Timeout};
pub use list::{Linked, PartialPost, RequestList};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
pub use work::*;

/// Sleeps until one of the descriptors is readable, or for `timeout`, and gives the events of each.
pub fn poll_readable<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> Result<[PollFlags; N], Errno> {
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let mut watched = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    poll(&mut watched, timeout.as_ref())?;
    Ok(watched.map(|watched| watched.revents()))
}

/// The kinds of object that [`Backend::destroy`] takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Object {
    /// A protection domain.
    Domain,
    /// A memory region.
    Region,
    /// A completion channel.
    Channel,
    /// A completion queue.
    CompletionQueue,
    /// A queue pair.
    QueuePair,
    /// A memory window.
    Window,
    /// A shared receive queue.
    SharedReceiveQueue,
    /// An address handle.
    Address,
}

/// A device's limits and optional features (`ibv_device_attr`).
#[doc(alias = "ibv_device_attr")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Requests in one send or receive queue.
    #[doc(alias = "max_qp_wr")]
    pub queue_depth: u32,
    /// Buffers in one request.
    #[doc(alias = "max_sge")]
    pub segments: u32,
    /// Entries in one completion queue.
    #[doc(alias = "max_cqe")]
    pub completions: u32,
    /// Reads and atomics that a peer may have outstanding on one queue pair.
    #[doc(alias = "max_qp_rd_atom")]
    pub responder_resources: u8,
    /// Reads and atomics that one queue pair may have outstanding.
    #[doc(alias = "max_qp_init_rd_atom")]
    pub initiator_depth: u8,
    /// The longest that the device takes to send an ACK.
    #[doc(alias = "local_ca_ack_delay")]
    pub ack_delay: Timeout,
    /// Receives in one shared receive queue; 0 if it has none.
    #[doc(alias = "max_srq_wr")]
    pub shared_queue_depth: u32,
    /// Whether it has memory windows of type 2, which belong to a queue pair and can be
    /// invalidated.
    pub windows: bool,
    /// Whether it has atomic operations.
    #[doc(alias = "atomic_cap")]
    pub atomics: bool,
    /// Whether a send can invalidate a key of the peer's.
    pub send_with_invalidate: bool,
    /// Whether it serves RDMA FLUSH.
    pub flush: bool,
    /// The interrupt vectors that completion queues are spread over (`num_comp_vectors`).
    #[doc(alias = "num_comp_vectors")]
    pub completion_vectors: u16,
}

/// A registered range of memory.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
    /// The region.
    pub handle: Handle,
    /// Names it in our own requests.
    pub local_key: u32,
    /// Names it in a peer's requests, if it has a remote right.
    pub remote_key: u32,
}

/// Who may touch registered memory while the device does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody: each byte is the program's or the device's, in turn.
    Exclusive,
    /// The program, through [`shared_memory`], which a device in software must use too.
    /// Address and length are multiples of 8.
    Concurrent,
}

/// The sizes of a queue pair: `ibv_qp_cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Capacity {
    /// Requests in the send queue.
    pub sends: u32,
    /// Requests in the receive queue.
    pub receives: u32,
    /// Buffers in one send request.
    pub send_segments: u32,
    /// Buffers in one receive request.
    pub receive_segments: u32,
    /// Bytes in one inline request.
    pub inline_bytes: u32,
}

/// What a queue pair is made from: `ibv_qp_init_attr`.
#[derive(Clone, Copy, Debug)]
pub struct QpInitAttributes {
    /// Its protection domain.
    pub domain: Handle,
    /// Where both of its queues complete. Sends do so only if signalled, or on an error.
    pub completions: Handle,
    /// The queue of its domain that it takes receives from, in place of its own.
    pub shared_receives: Option<Handle>,
    /// Whether it is UD, and not RC. Each of its receives then starts with 40 bytes for a header.
    pub for_datagrams: bool,
    /// The sizes that it must have at least.
    pub capacity: Capacity,
}

/// A provider's `post_send`, `post_recv` or `post_srq_recv`.
pub type Post<R> = unsafe extern "C" fn(*mut c_void, *const R, *mut *const R) -> c_int;
/// A provider's `poll_cq`.
pub type PollCq = unsafe extern "C" fn(*mut c_void, c_int, *mut WorkCompletion) -> c_int;

/// A provider's own functions, which take a [`Handle`] as a pointer.
#[derive(Clone, Copy)]
pub struct DirectVerbs {
    /// It does what [`Backend::post_send`] does, for a list that binds no window.
    pub post_send: Post<SendRequest>,
    /// It does what [`Backend::post_receive`] does.
    pub post_receive: Post<ReceiveRequest>,
    /// It does what [`Backend::poll`] does.
    pub poll: PollCq,
}

/// An RDMA device. Every call may come from any thread.
///
/// # Safety
///
/// An implementation touches the program's memory only as verbs allows: a request's buffers from
/// its post until it, or a later one in its queue, completes, or its queue pair is destroyed; and
/// a region for a peer only within its bounds and rights, until it is destroyed. It touches a
/// window's range only for the peer of the queue pair that bound it, until the window's
/// invalidation is reported, the window is destroyed, or that queue pair is in ERR.
///
/// A caller of any `unsafe` method passes only live handles of the right kind from this device.
pub unsafe trait Backend: Send + Sync + 'static {
    /// The name that users know it by.
    fn name(&self) -> &str;

    /// The device's limits and optional features.
    fn limits(&self) -> Limits;

    /// Makes a protection domain.
    fn create_domain(&self) -> io::Result<Handle>;

    /// Registers memory, which stays valid until the region is destroyed.
    /// Requests name it by its virtual address.
    unsafe fn register(
        &self,
        domain: Handle,
        memory: *mut [u8],
        access: Access,
        sharing: Sharing,
    ) -> io::Result<Registration>;

    /// Registers a range of a dma-buf. Requests name it by its offsets there.
    unsafe fn register_dmabuf(
        &self,
        _domain: Handle,
        _dmabuf: BorrowedFd<'_>,
        _offset: usize,
        _length: usize,
        _access: Access,
    ) -> io::Result<Registration> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a completion channel. Its descriptor is readable while a notification waits,
    /// and is open until the channel is destroyed.
    fn create_channel(&self) -> io::Result<(Handle, RawFd)>;

    /// Takes and acknowledges one notification, without waiting. Returns its completion queue.
    unsafe fn take_notification(&self, channel: Handle) -> io::Result<Option<Handle>>;

    /// Sleeps as [`poll_readable`] does, on the channel's descriptor and one more. A device in
    /// software may do its work meanwhile, and return early. If the channel has an event, the
    /// caller must take a notification.
    unsafe fn sleep(
        &self,
        _channel: Handle,
        descriptors: [BorrowedFd<'_>; 2],
        timeout: Option<Duration>,
    ) -> Result<[PollFlags; 2], Errno> {
        poll_readable(descriptors, timeout)
    }

    /// Makes a completion queue of at least `entries`, which notifies by the interrupt `vector`.
    unsafe fn create_completion_queue(
        &self,
        entries: u32,
        channel: Handle,
        vector: u16,
    ) -> io::Result<Handle>;

    /// Makes a completion queue hold at least `entries`. The completions in it are kept.
    unsafe fn resize_completion_queue(&self, _queue: Handle, _entries: u32) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Asks for one notification, at the next completion that is added.
    unsafe fn arm(&self, completions: Handle) -> io::Result<()>;

    /// Moves completions into the start of `into`, without waiting, and counts them.
    unsafe fn poll(&self, completions: Handle, into: &mut [WorkCompletion]) -> io::Result<usize>;

    /// Makes a queue pair in RESET, and writes the capacity that it was granted back to `parts`.
    unsafe fn create_queue_pair(&self, parts: &mut QpInitAttributes) -> io::Result<(Handle, Qpn)>;

    /// A queue pair's vendor options, if the device has any.
    unsafe fn query_ece(&self, _queue_pair: Handle) -> Option<Ece> {
        None
    }

    /// Asks for vendor options at the next transition. Only `query_ece`'s vendor is allowed.
    unsafe fn set_ece(&self, _queue_pair: Handle, _ece: Ece) -> io::Result<()> {
        Ok(())
    }

    /// Sets the attributes that are present. A move to ERR flushes both queues.
    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()>;

    /// Reads every attribute.
    unsafe fn query(&self, queue_pair: Handle) -> io::Result<QpAttributes>;

    /// Posts to the send queue with one doorbell. The requests, their segment lists and inline data
    /// are read during the call only.
    unsafe fn post_send(
        &self,
        queue_pair: Handle,
        requests: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost>;

    /// Posts to the receive queue, on the terms of [`post_send`](Self::post_send).
    unsafe fn post_receive(
        &self,
        queue_pair: Handle,
        requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost>;

    /// Makes a memory window of type 2, which is not bound, and gives its key.
    /// One post never binds a window twice.
    unsafe fn create_window(&self, _domain: Handle) -> io::Result<(Handle, u32)> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes a shared receive queue for `depth` receives of up to `segments` buffers.
    unsafe fn create_shared_queue(
        &self,
        _domain: Handle,
        _depth: u32,
        _segments: u32,
    ) -> io::Result<Handle> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Posts to a shared receive queue, on the terms of [`post_send`](Self::post_send). Its
    /// receives complete in any order, each on the completion queue of the queue pair that took it.
    unsafe fn post_shared_receive(
        &self,
        _queue: Handle,
        _requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        Err(PartialPost { accepted: 0, cause: io::ErrorKind::Unsupported.into() })
    }

    /// The provider's own functions for posting and polling, if the safe API may call them without
    /// going through this trait.
    fn direct_verbs(&self) -> Option<DirectVerbs> {
        None
    }

    /// Whether a window's key stops at the window's range, and not only at that of its region.
    fn enforces_window_bounds(&self) -> bool {
        true
    }

    /// Makes an address handle for datagrams that leave by `port`.
    unsafe fn create_address(
        &self,
        _domain: Handle,
        _port: u8,
        _address: &AddressVector,
    ) -> io::Result<Handle> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Attaches a datagram queue pair to a multicast group. The caller never attaches it twice, and
    /// detaches it before destroying it.
    unsafe fn attach_group(&self, _queue_pair: Handle, _gid: Gid, _lid: Lid) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Detaches a datagram queue pair from a multicast group.
    unsafe fn detach_group(&self, _queue_pair: Handle, _gid: Gid, _lid: Lid) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Asks the driver about a port, which on some devices takes several firmware commands.
    fn query_port(&self, _port: u8) -> Option<PortAttributes> {
        None
    }

    /// How many packets it has dropped for a wrong Q_Key or P_Key, if it can say.
    fn wrong_keys(&self) -> Option<u64> {
        None
    }

    /// A descriptor, open for as long as the device, that is readable while an asynchronous
    /// event may wait.
    fn async_fd(&self) -> Option<RawFd> {
        None
    }

    /// Takes an asynchronous event, without waiting.
    fn take_async_event(&self) -> io::Result<Option<DeviceEvent>> {
        Ok(None)
    }

    /// Its `ibv_context`, if its handles are libibverbs' pointers.
    fn verbs_context(&self) -> Option<Handle> {
        None
    }

    /// Destroys an object that nothing else refers to. On an error it is still alive.
    unsafe fn destroy(&self, kind: Object, handle: Handle) -> io::Result<()>;
}
