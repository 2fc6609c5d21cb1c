//! Implements the datapath's `Backend` trait for the soft device. Most calls take the engine's lock
//! and pass on to the transport.
//!
//! A region's handle is its key, a window's its first key, and a queue pair's its number. Channels
//! and completion queues are used without the engine's lock, so their handles are pointers.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ibcm_datapath::backend::{
    Backend, DeviceEvent, Handle, Limits, Object, PartialPost, QpInitAttributes, ReceiveRequest,
    Registration, RequestList, SendRequest, Sharing, WorkCompletion,
};
use ibcm_mad::port::PortTables;
use ibcm_mad::{Access, AddressVector, Gid, Lid, QpAttributes, Qpn, Timeout};
use rustix::event::PollFlags;
use rustix::io::Errno;

use super::SoftDevice;
use super::engine::Channel;
use super::event_queue::EventQueue;
use super::objects::{COMPLETIONS, Completions, QUEUE_DEPTH, SEGMENTS, checked_entries};
use crate::error::invalid;
use crate::transport::{Arm, CompletionQueue, CqEvent, READ_DEPTH, WindowType};

/// The local CA ACK delay, 134 ms. It is long because the engine is a thread, which may have to
/// wait for a core.
const ACK_DELAY: Timeout = Timeout::from_exponent(15);

fn number(queue_pair: Handle) -> Qpn {
    Qpn(queue_pair.0 as u32)
}

impl SoftDevice {
    /// Reads a simulated port's LID and P_Keys at once, without waiting for the monitor's next
    /// poll.
    fn refresh(&self) -> io::Result<()> {
        self.monitor_thread
            .as_ref()
            .map_or(Ok(()), |monitor_thread| monitor_thread.monitor.refresh())
    }
}

// SAFETY: the transport reaches memory only through `Memory`, which checks the key, bounds and
// rights of each packet under the same lock that invalidates keys and destroys queue pairs.
unsafe impl Backend for SoftDevice {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::default();
        (limits.queue_depth, limits.segments) = (QUEUE_DEPTH, SEGMENTS);
        (limits.responder_resources, limits.initiator_depth) = (READ_DEPTH, READ_DEPTH);
        (limits.completions, limits.ack_delay) = (COMPLETIONS, ACK_DELAY);
        (limits.shared_queue_depth, limits.windows, limits.atomics) = (QUEUE_DEPTH, true, true);
        limits.send_with_invalidate = true;
        limits
    }

    fn create_domain(&self) -> io::Result<Handle> {
        Ok(Handle(self.domains_made.fetch_add(1, Relaxed) + 1))
    }

    unsafe fn register(
        &self,
        domain: Handle,
        memory: *mut [u8],
        access: Access,
        sharing: Sharing,
    ) -> io::Result<Registration> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.register_at(domain, memory, memory.addr() as u64, access, sharing) }
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        let channel =
            Arc::new(Channel { notifications: EventQueue::new()?, sleeps_here: false.into() });
        let descriptor = channel.notifications.wakeup.as_fd().as_raw_fd();
        Ok((Handle::of(Box::into_raw(Box::new(channel))), descriptor))
    }

    unsafe fn take_notification(&self, channel: Handle) -> io::Result<Option<Handle>> {
        // SAFETY: the handle is a live channel's.
        Ok(unsafe { &*channel.pointer::<Arc<Channel>>() }.notifications.pop())
    }

    unsafe fn sleep(
        &self,
        channel: Handle,
        descriptors: [BorrowedFd; 2],
        timeout: Option<Duration>,
    ) -> Result<[PollFlags; 2], Errno> {
        // SAFETY: the handle is a live channel's.
        let channel = unsafe { &*channel.pointer::<Arc<Channel>>() };
        self.engine.await_channel(channel, descriptors, timeout)
    }

    unsafe fn create_completion_queue(
        &self,
        entries: u32,
        channel: Handle,
        _: u16,
    ) -> io::Result<Handle> {
        let entries = checked_entries(entries)?;
        // SAFETY: the handle is a live channel's, or null for none.
        let channel = unsafe { channel.pointer::<Arc<Channel>>().as_ref() }.cloned();
        let memory = Box::into_raw(Box::<Completions>::new_uninit());
        let (handle, listener) = (Handle::of(memory), channel.clone());
        let notify = move |event| {
            if let (CqEvent::Completion, Some(channel)) = (event, &listener) {
                channel.notifications.push_with_edge(handle);
            }
        };
        let queue = Arc::new(CompletionQueue::new(entries, Box::new(notify)));
        // SAFETY: the memory was just allocated, and nobody has its handle yet.
        unsafe { (*memory).write(Completions { queue, channel }) };
        Ok(handle)
    }

    unsafe fn resize_completion_queue(&self, queue: Handle, entries: u32) -> io::Result<()> {
        // SAFETY: the handle is a live completion queue's.
        unsafe { &*queue.pointer::<Completions>() }.queue.resize(checked_entries(entries)?)
    }

    unsafe fn arm(&self, completions: Handle) -> io::Result<()> {
        // SAFETY: the handle is a live completion queue's.
        let completions = unsafe { &*completions.pointer::<Completions>() };
        completions.queue.arm(Arm::Any);
        if !completions.owner_sleeps_here() {
            self.engine.hand_to_thread();
        }
        Ok(())
    }

    unsafe fn poll(&self, completions: Handle, into: &mut [WorkCompletion]) -> io::Result<usize> {
        // SAFETY: the handle is a live completion queue's.
        let completions = unsafe { &*completions.pointer::<Completions>() };
        let queue = &completions.queue;
        match queue.poll(into)? {
            // The queue's owner is about to sleep on the socket, and will read it then.
            0 if self.engine.callers_drive()
                && completions.owner_sleeps_here()
                && queue.is_armed() =>
            {
                Ok(0)
            }
            0 => {
                self.engine.try_drive(|| !queue.is_empty());
                queue.poll(into)
            }
            count => Ok(count),
        }
    }

    unsafe fn create_queue_pair(&self, parts: &mut QpInitAttributes) -> io::Result<(Handle, Qpn)> {
        // SAFETY: the caller's promise covers the one completion queue.
        unsafe { self.create_queue_pair_with(parts, parts.completions, None) }
    }

    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()> {
        let names_a_path = attributes.address.is_some()
            || attributes.pkey_index.is_some()
            || attributes.alternate.is_some();
        if names_a_path {
            self.refresh()?;
        }
        if let Some(mtu) = attributes.mtu {
            let ours = self.status()?.mtu;
            if mtu.min(ours) != mtu {
                return Err(invalid(format!("an MTU of {mtu} is above the port's, {ours}")));
            }
        }
        self.engine.with(|state, now| {
            state.transport.modify(number(queue_pair), attributes, now, &mut state.send_port)
        })
    }

    unsafe fn query(&self, queue_pair: Handle) -> io::Result<QpAttributes> {
        self.engine.lock().transport.query(number(queue_pair))
    }

    unsafe fn post_send(
        &self,
        queue_pair: Handle,
        requests: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost> {
        let qpn = number(queue_pair);
        // SAFETY: the caller's promise.
        self.engine.with(|state, now| unsafe {
            state.arbiter.on_post(now);
            if state.transport.datagrams.has(qpn) {
                state.transport.send_datagrams(qpn, requests, &mut state.send_port)
            } else {
                state.transport.post_send(qpn, requests)
            }
        })
    }

    unsafe fn post_receive(
        &self,
        queue_pair: Handle,
        requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise.
        unsafe { self.engine.lock().transport.post_receive(number(queue_pair), requests) }
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        self.create_window_of(domain, WindowType::Two)
    }

    unsafe fn create_shared_queue(
        &self,
        domain: Handle,
        depth: u32,
        segments: u32,
    ) -> io::Result<Handle> {
        if !(1..=QUEUE_DEPTH).contains(&depth) || segments > SEGMENTS {
            return Err(Errno::INVAL.into());
        }
        Ok(self.engine.lock().transport.create_shared(domain, depth, segments))
    }

    unsafe fn post_shared_receive(
        &self,
        queue: Handle,
        requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise.
        unsafe { self.engine.lock().transport.post_shared(queue, requests) }
    }

    unsafe fn create_address(
        &self,
        domain: Handle,
        port: u8,
        address: &AddressVector,
    ) -> io::Result<Handle> {
        if port != 1 {
            return Err(invalid(format!("{} has only port 1, not {port}", self.name)));
        }
        self.refresh()?;
        self.cache_mtu()?;
        self.engine.lock().transport.create_address(domain, address)
    }

    unsafe fn attach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        self.refresh()?;
        let (state, sockets) = (&mut *self.engine.lock(), self.engine.sockets());
        let (group, address) = state.transport.port.group(gid, lid)?;
        state.groups.join(address, sockets.data.local, sockets.interface)?;
        let attached = state.transport.datagrams.attach(number(queue_pair), group);
        if attached.is_err() {
            state.groups.leave(address);
        }
        attached
    }

    unsafe fn detach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        let state = &mut *self.engine.lock();
        let (group, address) = state.transport.port.group(gid, lid)?;
        state.transport.datagrams.detach(number(queue_pair), group)?;
        state.groups.leave(address);
        Ok(())
    }

    fn async_fd(&self) -> Option<RawFd> {
        Some(self.engine.async_events.wakeup.as_fd().as_raw_fd())
    }

    fn take_async_event(&self) -> io::Result<Option<DeviceEvent>> {
        Ok(self.engine.async_events.pop().map(|(qpn, event)| DeviceEvent::QueuePair(qpn, event)))
    }

    fn wrong_keys(&self) -> Option<u64> {
        Some(self.counters().dropped_wrong_key)
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) -> io::Result<()> {
        match kind {
            Object::Domain => {}
            Object::Address => self.engine.lock().transport.destroy_address(handle)?,
            Object::Region => self.engine.lock().transport.memory.deregister(handle.0 as u32)?,
            Object::Window => {
                self.engine.lock().transport.memory.destroy_window(handle.0 as u32)?
            }
            Object::SharedReceiveQueue => self.engine.lock().transport.destroy_shared(handle)?,
            Object::QueuePair => self.engine.with(|state, now| {
                state.transport.destroy(number(handle), now, &mut state.send_port)
            })?,
            Object::Channel => {
                // SAFETY: the handle came from this kind of box, and is not used again.
                drop(unsafe { Box::from_raw(handle.pointer::<Arc<Channel>>()) });
            }
            Object::CompletionQueue => {
                // SAFETY: the handle came from this kind of box, and is not used again.
                let gone = unsafe { Box::from_raw(handle.pointer::<Completions>()) };
                if let Some(channel) = &gone.channel {
                    channel
                        .notifications
                        .change(|waiting| waiting.retain(|&queue| queue != handle));
                }
            }
            _ => return Err(Errno::INVAL.into()),
        }
        Ok(())
    }
}
