//! A device that does nothing until a test tells it to, and checks the order of teardown.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr, slice};

use ibcm_mad::{Access, AddressVector, Gid, Lid, QpAttributes, QpState, Qpn};
use ibcm_sys::{Mutex, Wakeup};
use rustix::io::Errno;

use super::provider;
use crate::backend::*;

/// The local key of every dma-buf, whose bytes are not in our memory.
const DMABUF_KEY: u32 = u32::MAX;

/// A request as the device took it.
#[derive(Clone, Debug, Default)]
pub struct Posted {
    pub id: u64,
    pub qpn: u32,
    pub opcode: u32,
    pub flags: u32,
    pub immediate: u32,
    pub target: (u64, u32),
    pub datagram: DatagramTarget,
    /// The address of its first buffer.
    pub start: usize,
    pub dmabuf_offset: Option<usize>,
    pub lengths: Vec<u32>,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct State {
    /// Each live object, with those that it refers to.
    pub live: BTreeMap<usize, (Object, Vec<Handle>)>,
    pub sends: VecDeque<Posted>,
    pub receives: VecDeque<Posted>,
    pub completions: VecDeque<WorkCompletion>,
    pub doorbells: usize,
    /// How many requests the next post takes before it fails.
    pub accept: Option<usize>,
    pub fail_create: Option<(Object, Errno)>,
    pub fail_destroy: Option<Object>,
    pub fail_modify: bool,
    pub fail_poll: bool,
    /// A move to ERR reports nothing.
    pub never_flush: bool,
    pub has_no_windows: bool,
    pub is_ethernet: bool,
    pub groups: Vec<(Handle, Gid, Lid)>,
    pub refused_lid: Option<Lid>,
    pub datagram_queue_pairs: Vec<Handle>,
    pub states: BTreeMap<usize, QpState>,
    channel: Option<Wakeup>,
    armed: bool,
    pub queue_entries: u32,
    /// The range of the latest dma-buf that was registered.
    pub dmabuf: Option<(usize, usize)>,
}

impl State {
    pub fn count(&self, kind: Object) -> usize {
        self.live.values().filter(|object| object.0 == kind).count()
    }

    pub fn report(&mut self, request: &Posted, work: WorkCompletion) {
        self.completions.push_back(WorkCompletion { id: request.id, qpn: request.qpn, ..work });
        if std::mem::take(&mut self.armed) {
            self.channel.as_ref().unwrap().raise();
        }
    }

    /// Ends the oldest request of the send queues.
    pub fn finish_send(&mut self, status: u32) {
        let request = self.sends.pop_front().unwrap();
        if status != status::SUCCESS || request.flags & send_flag::SIGNALLED != 0 {
            self.report(&request, WorkCompletion { status, ..Default::default() });
        }
    }

    pub fn finish_sends(&mut self) {
        while !self.sends.is_empty() {
            self.finish_send(status::SUCCESS);
        }
    }

    pub fn finish_receive(&mut self, work: WorkCompletion) {
        let request = self.receives.pop_front().unwrap();
        self.report(&request, work);
    }

    /// Ends the oldest receive with `bytes`, which must fit in its first buffer.
    pub fn deliver(&mut self, bytes: &[u8], work: WorkCompletion) {
        let request = &self.receives[0];
        assert!(bytes.len() <= request.lengths[0] as usize);
        let start = ptr::with_exposed_provenance_mut(request.start);
        // SAFETY: the buffer is the device's until it completes, and has the room.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
        self.finish_receive(WorkCompletion { length: bytes.len() as u32, ..work });
    }

    fn remove_requests(&mut self, queue_pair: Handle) -> Vec<Posted> {
        let mut removed = Vec::new();
        for queue in [&mut self.sends, &mut self.receives] {
            let is_its = |request: &Posted| request.qpn == queue_pair.0 as u32;
            removed.extend(queue.iter().filter(|request| is_its(request)).cloned());
            queue.retain(|request| !is_its(request));
        }
        removed
    }

    fn create(&mut self, kind: Object, needs: &[Handle]) -> io::Result<Handle> {
        if let Some((_, cause)) = self.fail_create.filter(|failure| failure.0 == kind) {
            return Err(cause.into());
        }
        static LAST: AtomicUsize = AtomicUsize::new(0);
        let handle = LAST.fetch_add(1, Relaxed) + 1;
        self.live.insert(handle, (kind, needs.to_vec()));
        Ok(Handle(handle))
    }

    fn post<R: Linked>(
        &mut self,
        requests: RequestList<'_, R>,
        mut take: impl FnMut(&mut Self, &R),
    ) -> Result<(), PartialPost> {
        self.doorbells += 1;
        for (index, request) in requests.enumerate() {
            if self.accept.take_if(|accept| *accept == index).is_some() {
                return Err(PartialPost { accepted: index, cause: Errno::INVAL.into() });
            }
            take(self, request);
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Mock(pub Mutex<State>);

/// # Safety
///
/// The list and its memory are those of a request that is being posted.
unsafe fn posted(id: u64, to: Handle, segments: *const Segment, count: i32) -> Posted {
    let mut posted = Posted { id, qpn: to.0 as u32, ..Posted::default() };
    // SAFETY: by the caller's promise.
    for segment in unsafe { slice::from_raw_parts(segments, count as usize) } {
        let start = ptr::with_exposed_provenance::<u8>(segment.address as usize);
        if segment.local_key == DMABUF_KEY {
            posted.dmabuf_offset = Some(segment.address as usize);
        } else {
            // SAFETY: as above.
            posted.bytes.extend(unsafe { slice::from_raw_parts(start, segment.length as usize) });
        }
        if posted.lengths.is_empty() {
            posted.start = segment.address as usize;
        }
        posted.lengths.push(segment.length);
    }
    posted
}

// SAFETY: it reads a request's memory during the post, and writes only to a posted receive.
unsafe impl Backend for Mock {
    fn name(&self) -> &str {
        "mock"
    }

    fn limits(&self) -> Limits {
        let (windows, shared_queue_depth) = (!self.0.lock().has_no_windows, 256);
        let queues =
            Limits { queue_depth: 256, segments: 8, completions: 1024, ..Limits::default() };
        Limits { windows, shared_queue_depth, send_with_invalidate: true, ..queues }
    }

    fn create_domain(&self) -> io::Result<Handle> {
        self.0.lock().create(Object::Domain, &[])
    }

    unsafe fn register(
        &self,
        domain: Handle,
        _: *mut [u8],
        access: Access,
        _: Sharing,
    ) -> io::Result<Registration> {
        let handle = self.0.lock().create(Object::Region, &[domain])?;
        Ok(Registration { handle, local_key: handle.0 as u32, remote_key: access.bits() })
    }

    unsafe fn register_dmabuf(
        &self,
        domain: Handle,
        _: BorrowedFd<'_>,
        offset: usize,
        length: usize,
        _: Access,
    ) -> io::Result<Registration> {
        let mut state = self.0.lock();
        let handle = state.create(Object::Region, &[domain])?;
        state.dmabuf = Some((offset, length));
        Ok(Registration { handle, local_key: DMABUF_KEY, remote_key: 0 })
    }

    fn direct_verbs(&self) -> Option<DirectVerbs> {
        Some(provider::VERBS)
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        let mut state = self.0.lock();
        let handle = state.create(Object::Channel, &[])?;
        let descriptor = Wakeup::new()?;
        Ok((handle, state.channel.get_or_insert(descriptor).as_fd().as_raw_fd()))
    }

    unsafe fn take_notification(&self, _: Handle) -> io::Result<Option<Handle>> {
        Ok(self.0.lock().channel.as_ref().unwrap().take().then(Handle::default))
    }

    unsafe fn create_completion_queue(
        &self,
        entries: u32,
        channel: Handle,
        _: u16,
    ) -> io::Result<Handle> {
        let mut state = self.0.lock();
        state.queue_entries = entries;
        state.create(Object::CompletionQueue, &[channel]).inspect(|&it| provider::add(it, self))
    }

    unsafe fn resize_completion_queue(&self, _: Handle, entries: u32) -> io::Result<()> {
        let mut state = self.0.lock();
        if let Some((Object::CompletionQueue, cause)) = state.fail_create {
            return Err(cause.into());
        }
        state.queue_entries = entries;
        Ok(())
    }

    unsafe fn arm(&self, _: Handle) -> io::Result<()> {
        self.0.lock().armed = true;
        Ok(())
    }

    unsafe fn poll(&self, _: Handle, into: &mut [WorkCompletion]) -> io::Result<usize> {
        let mut state = self.0.lock();
        if state.fail_poll {
            return Err(Errno::IO.into());
        }
        let count = into.len().min(state.completions.len());
        into[..count].fill_with(|| state.completions.pop_front().unwrap());
        Ok(count)
    }

    unsafe fn create_queue_pair(&self, parts: &mut QpInitAttributes) -> io::Result<(Handle, Qpn)> {
        let needs = [parts.domain, parts.completions, parts.shared_receives.unwrap_or_default()];
        let mut state = self.0.lock();
        let handle = state.create(Object::QueuePair, &needs)?;
        provider::add(handle, self);
        state.datagram_queue_pairs.extend(parts.for_datagrams.then_some(handle));
        Ok((handle, Qpn(handle.0 as u32)))
    }

    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.fail_modify {
            return Err(Errno::INVAL.into());
        }
        state.states.extend(attributes.state.map(|to| (queue_pair.0, to)));
        if attributes.state == Some(QpState::Error) && !state.never_flush {
            let flushed = WorkCompletion { status: status::FLUSHED, ..Default::default() };
            for request in state.remove_requests(queue_pair) {
                state.report(&request, flushed);
            }
        }
        Ok(())
    }

    unsafe fn query(&self, queue_pair: Handle) -> io::Result<QpAttributes> {
        let state = self.0.lock().states.get(&queue_pair.0).copied();
        Ok(QpAttributes::for_state(state.unwrap_or(QpState::Reset)))
    }

    unsafe fn post_send(
        &self,
        to: Handle,
        requests: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost> {
        let take = |state: &mut State, request: &SendRequest| {
            // SAFETY: the request is being posted, and none is atomic.
            let (mut posted, target) = unsafe {
                let posted = posted(request.id, to, request.segments, request.segment_count);
                (posted, (request.target.memory.address, request.target.memory.key))
            };
            let SendRequest { opcode, flags, immediate_or_key: immediate, .. } = *request;
            if state.datagram_queue_pairs.contains(&to) {
                // SAFETY: this is the field that a datagram sets.
                posted.datagram = unsafe { request.target.datagram };
            }
            if opcode == opcode::BIND {
                // As on rxe, a window that was bound holds on to its queue pair.
                state.live.get_mut(&request.bind.window.0).unwrap().1.push(to);
            }
            state.sends.push_back(Posted { opcode, flags, immediate, target, ..posted });
        };
        self.0.lock().post(requests, take)
    }

    unsafe fn post_receive(
        &self,
        to: Handle,
        all: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        let take = |state: &mut State, request: &ReceiveRequest| {
            // SAFETY: the request is being posted.
            let posted = unsafe { posted(request.id, to, request.segments, request.segment_count) };
            state.receives.push_back(posted);
        };
        self.0.lock().post(all, take)
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        let handle = self.0.lock().create(Object::Window, &[domain])?;
        Ok((handle, (handle.0 as u32) << 8 | 0xfe))
    }

    unsafe fn create_shared_queue(&self, domain: Handle, _: u32, _: u32) -> io::Result<Handle> {
        self.0.lock().create(Object::SharedReceiveQueue, &[domain])
    }

    unsafe fn post_shared_receive(
        &self,
        to: Handle,
        all: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_receive(to, all) }
    }

    unsafe fn create_address(
        &self,
        domain: Handle,
        _: u8,
        _: &AddressVector,
    ) -> io::Result<Handle> {
        self.0.lock().create(Object::Address, &[domain])
    }

    unsafe fn attach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        let mut state = self.0.lock();
        assert!(state.groups.iter().all(|group| (group.0, group.1) != (queue_pair, gid)));
        if state.refused_lid == Some(lid) {
            return Err(Errno::INVAL.into());
        }
        state.groups.push((queue_pair, gid, lid));
        Ok(())
    }

    unsafe fn detach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        let groups = &mut self.0.lock().groups;
        groups.remove(groups.iter().position(|&group| group == (queue_pair, gid, lid)).unwrap());
        Ok(())
    }

    fn query_port(&self, _: u8) -> Option<PortAttributes> {
        let is_ethernet = self.0.lock().is_ethernet;
        Some(PortAttributes { is_ethernet, mtu: ibcm_mad::Mtu::Bytes4096, needs_grh: is_ethernet })
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) -> io::Result<()> {
        let mut state = self.0.lock();
        if state.fail_destroy == Some(kind) {
            return Err(Errno::BUSY.into());
        }
        assert_eq!(state.live.remove(&handle.0).map(|object| object.0), Some(kind));
        assert!(state.live.values().all(|object| !object.1.contains(&handle)), "{kind:?} in use");
        assert!(state.sends.iter().all(|send| send.datagram.address != handle), "address in use");
        assert!(state.groups.iter().all(|group| group.0 != handle), "still attached");
        if kind == Object::QueuePair {
            state.remove_requests(handle);
            // As mlx5 does.
            state.completions.retain(|work| work.qpn != handle.0 as u32);
        }
        Ok(())
    }
}
