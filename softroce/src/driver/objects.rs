//! The soft device's calls beyond those of a [`Backend`](ibcm_datapath::backend::Backend). The C
//! library's verbs need them: separate completion queues for sends and receives, any IOVA for a
//! region, and events by callback.
//!
//! A callback runs under the device's lock, so it must not call the device.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ibcm_datapath::backend::{Handle, QpInitAttributes, Registration, Sharing};
use ibcm_mad::port::PortTables;
use ibcm_mad::{Access, Qpn};
use rustix::io::Errno;

use super::SoftDevice;
use super::engine::Channel;
use crate::transport::{Arm, CompletionQueue, CqEvent, Watcher, WindowType};

pub(super) const QUEUE_DEPTH: u32 = 16_384;
pub(super) const SEGMENTS: u32 = 32;
pub(super) const COMPLETIONS: u32 = 1 << 20;
const INLINE_BYTES: u32 = 1024;

/// What a completion queue's handle points to.
pub(super) struct Completions {
    pub queue: Arc<CompletionQueue>,
    pub channel: Option<Arc<Channel>>,
}

impl Completions {
    pub fn owner_sleeps_here(&self) -> bool {
        self.channel.as_ref().is_some_and(|channel| channel.sleeps_here.load(Relaxed))
    }
}

pub(super) fn checked_entries(entries: u32) -> io::Result<usize> {
    Ok((1..=COMPLETIONS).contains(&entries).then_some(entries as usize).ok_or(Errno::INVAL)?)
}

impl SoftDevice {
    /// Registers memory whose first byte requests name as `iova`.
    ///
    /// # Safety
    ///
    /// The memory stays valid until the region is destroyed.
    pub unsafe fn register_at(
        &self,
        domain: Handle,
        memory: *mut [u8],
        iova: u64,
        access: Access,
        sharing: Sharing,
    ) -> io::Result<Registration> {
        let regions = &mut self.engine.lock().transport.memory;
        // SAFETY: the caller's promise.
        let key = unsafe { regions.register(domain, memory, iova, access, sharing)? };
        Ok(Registration { handle: Handle(key as usize), local_key: key, remote_key: key })
    }

    /// Gives a region another range, domain and rights, under the same keys.
    ///
    /// # Safety
    ///
    /// The new memory stays valid until the region is destroyed.
    pub unsafe fn reregister(
        &self,
        region: Handle,
        domain: Handle,
        memory: *mut [u8],
        iova: u64,
        access: Access,
    ) -> io::Result<()> {
        let regions = &mut self.engine.lock().transport.memory;
        // SAFETY: the caller's promise.
        unsafe { regions.reregister(region.0 as u32, domain, memory, iova, access) }
    }

    /// Makes a memory window that is not bound, and gives its key.
    pub fn create_window_of(&self, domain: Handle, kind: WindowType) -> io::Result<(Handle, u32)> {
        let key = self.engine.lock().transport.memory.create_window(domain, kind)?;
        Ok((Handle(key as usize), key))
    }

    /// Makes a completion queue that calls `notify` in place of having a channel.
    pub fn create_notifying_queue(
        &self,
        entries: u32,
        notify: impl Fn(CqEvent) + Send + Sync + 'static,
    ) -> io::Result<Handle> {
        let queue = Arc::new(CompletionQueue::new(checked_entries(entries)?, Box::new(notify)));
        Ok(Handle::of(Box::into_raw(Box::new(Completions { queue, channel: None }))))
    }

    /// Asks for one notification, at the next failure or solicited receive.
    ///
    /// # Safety
    ///
    /// The handle is a live completion queue's.
    pub unsafe fn arm_for_solicited(&self, completions: Handle) {
        // SAFETY: the caller's promise.
        unsafe { &*completions.pointer::<Completions>() }.queue.arm(Arm::Solicited);
        self.engine.hand_to_thread();
    }

    /// Takes a queue pair's completions out of a queue.
    ///
    /// # Safety
    ///
    /// The handle is a live completion queue's.
    pub unsafe fn discard_completions(&self, completions: Handle, qpn: Qpn) {
        // SAFETY: the caller's promise.
        unsafe { &*completions.pointer::<Completions>() }.queue.discard(qpn);
    }

    /// Makes a queue pair whose receives complete on `receive_completions`. With a watcher, its
    /// events go there and not to the device's queue of asynchronous events.
    ///
    /// # Safety
    ///
    /// Both handles are those of live completion queues.
    pub unsafe fn create_queue_pair_with(
        &self,
        parts: &QpInitAttributes,
        receive_completions: Handle,
        watcher: Option<Watcher>,
    ) -> io::Result<(Handle, Qpn)> {
        let QpInitAttributes { domain, shared_receives, capacity, for_datagrams, .. } = *parts;
        if capacity.sends.max(capacity.receives) > QUEUE_DEPTH
            || capacity.send_segments.max(capacity.receive_segments) > SEGMENTS
            || capacity.inline_bytes > INLINE_BYTES
        {
            return Err(Errno::INVAL.into());
        }
        if for_datagrams {
            self.cache_mtu()?;
        }
        let queues = [parts.completions, receive_completions].map(|handle| {
            // SAFETY: the caller's promise.
            Arc::clone(&unsafe { &*handle.pointer::<Completions>() }.queue)
        });
        let transport = &mut self.engine.lock().transport;
        let qpn =
            transport.create(domain, queues, shared_receives, capacity, for_datagrams, watcher)?;
        Ok((Handle(qpn.0 as usize), qpn))
    }

    /// How many more requests a queue pair's send queue takes.
    pub fn send_room(&self, qpn: Qpn) -> usize {
        self.engine.lock().transport.send_room(qpn)
    }

    /// Sets a shared queue's limit. `report` is called once, when a message leaves fewer than
    /// `limit` receives in the queue. A limit of 0 disarms it.
    pub fn set_shared_limit(
        &self,
        queue: Handle,
        limit: u32,
        report: impl FnOnce() + Send + 'static,
    ) -> io::Result<()> {
        self.engine.lock().transport.shared_queue(queue)?.limit = Some((limit, Box::new(report)));
        Ok(())
    }

    /// A shared queue's limit, or 0 once it has been reached.
    pub fn shared_limit(&self, queue: Handle) -> io::Result<u32> {
        let transport = &mut self.engine.lock().transport;
        Ok(transport.shared_queue(queue)?.limit.as_ref().map_or(0, |(limit, _)| *limit))
    }

    /// Sends any ACK that is being held back to go out with a reply. A process must call this
    /// before it exits.
    pub fn flush(&self) {
        self.engine.with(|_, _| ());
    }

    /// Caches the port's MTU in the transport, so that a UD send need not query the interface.
    pub(super) fn cache_mtu(&self) -> io::Result<()> {
        let mtu = self.status()?.mtu.bytes().unwrap_or(0);
        self.engine.lock().transport.datagrams.mtu = mtu;
        Ok(())
    }
}
