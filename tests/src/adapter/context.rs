//! The stand-in adapter's verbs.
//!
//! A `Context` passes each call on to the soft device. It first refuses what the profile lacks, and
//! it alters completions as the adapter's provider would.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ibcm::mad::cm::Ece;
use ibcm::mad::{Access, AddressVector, Gid, Lid, QpAttributes, QpState, Qpn};
use ibcm_datapath::backend::{
    Backend, DeviceEvent, Handle, Limits, Object, PartialPost, PortAttributes, QpInitAttributes,
    ReceiveRequest, Registration, RequestList, SendRequest, Sharing, WorkCompletion,
    completion_flag, opcode, send_flag, status, wc_opcode,
};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::events::Queue;
use super::profile::Profile;
use super::state::Adapter;
use super::sysfs::Sysfs;

const MELLANOX: u32 = 0x15b3;
const COMPLETION_VECTORS: u16 = 8;

pub(super) struct Context {
    adapter: Adapter,
    inner: Arc<dyn Backend>,
    sysfs: Arc<Sysfs>,
    events: Arc<Queue>,
    /// Whether this context also delivers the soft device's own events, such as those of queue
    /// pairs.
    has_queues: bool,
    /// An epoll descriptor that is readable when `events` or the soft device has an event.
    async_fd: OwnedFd,
    queue_pairs: Mutex<HashMap<Handle, QueuePair>>,
}

#[derive(Clone, Copy)]
struct QueuePair {
    inline_bytes: u32,
    ece_options: u32,
    /// What `ibv_set_ece` has asked of the next transition.
    asked_options: Option<u32>,
}

fn require(holds: bool, errno: Errno) -> io::Result<()> {
    if holds { Ok(()) } else { Err(errno.into()) }
}

impl Context {
    pub fn open(
        adapter: Adapter,
        inner: Arc<dyn Backend>,
        sysfs: Arc<Sysfs>,
        has_queues: bool,
    ) -> Self {
        let (events, async_fd) =
            (adapter.0.events.subscribe(), epoll::create(CreateFlags::CLOEXEC).unwrap());
        epoll::add(&async_fd, &events.wakeup, EventData::new_u64(0), EventFlags::IN).unwrap();
        if has_queues {
            // SAFETY: it is open for as long as the device.
            let own = unsafe { BorrowedFd::borrow_raw(inner.async_fd().unwrap()) };
            epoll::add(&async_fd, own, EventData::new_u64(0), EventFlags::IN).unwrap();
        }
        Self { adapter, inner, sysfs, events, has_queues, async_fd, queue_pairs: Mutex::default() }
    }

    fn profile(&self) -> &Profile {
        &self.adapter.0.profile
    }

    fn with<R>(&self, queue_pair: Handle, change: impl FnOnce(&mut QueuePair) -> R) -> R {
        change(self.queue_pairs.lock().unwrap().get_mut(&queue_pair).unwrap())
    }

    /// Refuses an address with no GRH on a port that needs one, as Linux's `rdma_check_ah_attr`
    /// does.
    fn check_address(&self, address: &AddressVector) -> io::Result<()> {
        require(address.global.is_some() || !self.sysfs.needs_grh(), Errno::INVAL)
    }

    /// Whether the adapter would accept this send request.
    ///
    /// # Safety
    ///
    /// The request's list of segments can be read.
    unsafe fn takes(&self, request: &SendRequest, inline_bytes: u32) -> bool {
        // SAFETY: the caller's promise.
        let length = |index| unsafe { (*request.segments.add(index as usize)).length };
        let inline = (request.flags & send_flag::INLINE != 0)
            .then(|| (0..request.segment_count).map(length).sum());
        inline.is_none_or(|length: u32| length <= inline_bytes)
            && match request.opcode {
                opcode::SEND_WITH_INVALIDATE => self.profile().invalidates,
                opcode::COMPARE_SWAP | opcode::FETCH_ADD => self.profile().atomics,
                _ => true,
            }
    }
}

/// Passes calls on to the soft device as they are.
macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { self.inner.$name($($argument),*) }
        }
    )+};
}

// SAFETY: only the soft device touches memory, and it gets each request and handle unchanged.
unsafe impl Backend for Context {
    forward! {
        take_notification(channel: Handle) -> io::Result<Option<Handle>>;
        sleep(channel: Handle, descriptors: [BorrowedFd<'_>; 2], timeout: Option<Duration>) -> Result<[PollFlags; 2], Errno>;
        resize_completion_queue(queue: Handle, entries: u32) -> io::Result<()>;
        arm(queue: Handle) -> io::Result<()>;
        query(queue_pair: Handle) -> io::Result<QpAttributes>;
        post_receive(queue_pair: Handle, requests: RequestList<'_, ReceiveRequest>) -> Result<(), PartialPost>;
        post_shared_receive(queue: Handle, requests: RequestList<'_, ReceiveRequest>) -> Result<(), PartialPost>;
        detach_group(queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()>;
        destroy(kind: Object, handle: Handle) -> io::Result<()>;
    }

    fn name(&self) -> &str {
        self.inner.name()
    }

    /// Each limit is the smaller of the profile's and the soft device's. The ACK delay is always
    /// the soft device's.
    fn limits(&self) -> Limits {
        let (profile, mut limits) = (self.profile(), self.inner.limits());
        limits.queue_depth = limits.queue_depth.min(profile.depths[0]);
        limits.shared_queue_depth = limits.shared_queue_depth.min(profile.depths[1]);
        limits.segments = limits.segments.min(profile.segments);
        limits.responder_resources = limits.responder_resources.min(profile.read_depths[0]);
        limits.initiator_depth = limits.initiator_depth.min(profile.read_depths[1]);
        (limits.windows, limits.atomics) = (profile.advertises_windows, profile.atomics);
        limits.send_with_invalidate = profile.invalidates;
        limits.completion_vectors = COMPLETION_VECTORS;
        limits
    }

    fn create_domain(&self) -> io::Result<Handle> {
        self.inner.create_domain()
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        self.inner.create_channel()
    }

    unsafe fn register(
        &self,
        domain: Handle,
        memory: *mut [u8],
        access: Access,
        sharing: Sharing,
    ) -> io::Result<Registration> {
        // No profile supports RDMA FLUSH, so Linux's `ib_check_mr_access` would refuse these flags.
        require(!access.intersects(Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT), Errno::INVAL)?;
        self.adapter.log().regions.push(access);
        // SAFETY: the caller's promise.
        unsafe { self.inner.register(domain, memory, access, sharing) }
    }

    unsafe fn create_completion_queue(
        &self,
        entries: u32,
        channel: Handle,
        vector: u16,
    ) -> io::Result<Handle> {
        require(vector < COMPLETION_VECTORS, Errno::INVAL)?;
        // SAFETY: the caller's promise.
        let queue = unsafe { self.inner.create_completion_queue(entries, channel, 0) }?;
        self.adapter.log().completion_queues.push((queue, vector));
        Ok(queue)
    }

    unsafe fn poll(&self, completions: Handle, into: &mut [WorkCompletion]) -> io::Result<usize> {
        // SAFETY: the caller's promise.
        let (count, profile) = (unsafe { self.inner.poll(completions, into) }?, self.profile());
        for done in &mut into[..count] {
            if done.status != status::SUCCESS && profile.stale_opcode {
                done.opcode ^= wc_opcode::RECEIVE;
            }
            if done.flags & completion_flag::INVALIDATED != 0 && profile.stale_flags {
                done.flags |= completion_flag::IMMEDIATE;
            }
            if let Some(level) = profile.roce_service_level.filter(|_| !self.sysfs.is_infiniband())
            {
                done.service_level = level;
            }
        }
        Ok(count)
    }

    unsafe fn create_queue_pair(&self, parts: &mut QpInitAttributes) -> io::Result<(Handle, Qpn)> {
        let (asked, limits) = (parts.capacity, self.limits());
        require(asked.sends.max(asked.receives) <= limits.queue_depth, Errno::INVAL)?;
        require(asked.send_segments.max(asked.receive_segments) <= limits.segments, Errno::INVAL)?;
        let inline_bytes = (self.profile().inline)(asked.inline_bytes).ok_or(Errno::INVAL)?;
        parts.capacity.inline_bytes = inline_bytes;
        // SAFETY: the caller's promise.
        let made = unsafe { self.inner.create_queue_pair(parts) }?;
        let ece_options = self.profile().ece_options.unwrap_or(0);
        let queue_pair = QueuePair { inline_bytes, ece_options, asked_options: None };
        self.queue_pairs.lock().unwrap().insert(made.0, queue_pair);
        Ok(made)
    }

    unsafe fn query_ece(&self, queue_pair: Handle) -> Option<Ece> {
        let options = self.with(queue_pair, |own| own.ece_options);
        self.profile().ece_options.map(|_| Ece { vendor: MELLANOX, options })
    }

    unsafe fn set_ece(&self, queue_pair: Handle, ece: Ece) -> io::Result<()> {
        require(self.profile().ece_options.is_some(), Errno::OPNOTSUPP)?;
        require(ece.vendor == MELLANOX, Errno::INVAL)?;
        self.with(queue_pair, |own| own.asked_options = Some(ece.options));
        Ok(())
    }

    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()> {
        let (profile, alternate) = (self.profile(), attributes.alternate.map(|it| it.address));
        attributes.address.iter().chain(&alternate).try_for_each(|it| self.check_address(it))?;
        let takes_alternates = self.sysfs.is_infiniband() || profile.roce_alternates;
        require(alternate.is_none() || takes_alternates, Errno::INVAL)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.modify(queue_pair, attributes) }?;
        let options = self.with(queue_pair, |own| {
            let chosen =
                own.asked_options.take().zip(profile.ece_options).map(|(asked, has)| asked & has);
            own.ece_options = chosen.unwrap_or(own.ece_options);
            chosen.unwrap_or(0)
        });
        if attributes.state == Some(QpState::ReadyToReceive) {
            self.adapter.log().ece_options.push(options);
        }
        Ok(())
    }

    /// Refuses the whole list if the driver would refuse any request in it.
    unsafe fn post_send(
        &self,
        queue_pair: Handle,
        requests: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost> {
        let inline_bytes = self.with(queue_pair, |own| own.inline_bytes);
        // SAFETY: the caller's promise, for both calls.
        unsafe {
            match { requests }.all(|request| self.takes(request, inline_bytes)) {
                true => self.inner.post_send(queue_pair, requests),
                false => Err(PartialPost { accepted: 0, cause: Errno::INVAL.into() }),
            }
        }
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        require(self.profile().makes_windows, Errno::OPNOTSUPP)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.create_window(domain) }
    }

    unsafe fn create_shared_queue(
        &self,
        domain: Handle,
        depth: u32,
        segments: u32,
    ) -> io::Result<Handle> {
        let limits = self.limits();
        require(depth <= limits.shared_queue_depth && segments <= limits.segments, Errno::INVAL)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.create_shared_queue(domain, depth, segments) }
    }

    unsafe fn create_address(
        &self,
        domain: Handle,
        port: u8,
        address: &AddressVector,
    ) -> io::Result<Handle> {
        self.check_address(address)?;
        self.adapter.log().addresses.push(*address);
        // SAFETY: the caller's promise.
        unsafe { self.inner.create_address(domain, port, address) }
    }

    unsafe fn attach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        require(self.profile().multicast, Errno::OPNOTSUPP)?;
        // SAFETY: the caller's promise.
        unsafe { self.inner.attach_group(queue_pair, gid, lid) }
    }

    fn query_port(&self, _port: u8) -> Option<PortAttributes> {
        self.sysfs.query_port()
    }

    fn wrong_keys(&self) -> Option<u64> {
        self.inner.wrong_keys()
    }

    fn async_fd(&self) -> Option<RawFd> {
        Some(self.async_fd.as_raw_fd())
    }

    fn take_async_event(&self) -> io::Result<Option<DeviceEvent>> {
        match self.events.take() {
            None if self.has_queues => self.inner.take_async_event(),
            own => Ok(own),
        }
    }
}
