//! An open `ibv_context`: its limits, its asynchronous events, and its provider's functions for
//! posting and polling.
//!
//! `Verbs` is the back end that a `Device` holds. Its implementation of the trait is in
//! `backend.rs`.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;

use ibcm_mad::{Qpn, Timeout};
use ibcm_sys::{Mutex, PrivateRawFd, without_fork};

use super::errno::check;
use super::library::Library;
use super::{abi, open};
use crate::backend::{
    AsyncEvent, DeviceEvent, DirectVerbs, Handle, Limits, PortEvent, WorkCompletion,
    completion_flag,
};
use crate::{Error, Result};

const RXE_VENDOR: u32 = 0xff_ffff;
const BROADCOM_VENDOR: u32 = 0x14e4;
const MELLANOX_VENDORS: [u32; 2] = [0x02c9, 0x15b3];

pub(super) struct Context {
    library: &'static Library,
    pub raw: *mut abi::Context,
    /// Whether we opened the context, and so must close it.
    is_ours: bool,
    /// For a private device: its descriptors and those of its channels, which a child of `fork`
    /// must not keep.
    private: Option<Mutex<HashMap<RawFd, PrivateRawFd>>>,
    /// Whether its asynchronous events are ours to read.
    reads_events: bool,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_ours {
            without_fork(|| {
                self.private = None;
                // SAFETY: the context is open, and every object made on it has kept it alive.
                unsafe { (self.library.ibv_close_device)(self.raw) };
            });
        }
    }
}

pub(crate) struct Verbs {
    pub(super) library: &'static Library,
    pub(super) context: Context,
    pub(super) name: String,
    pub(super) limits: Limits,
    pub(super) port_count: u8,
    /// Whether it is Linux's Soft-RoCE, whose faults we work around.
    pub(super) is_rxe: bool,
    pub(super) is_mellanox: bool,
    pub(super) direct: DirectVerbs,
    pub(super) arm: abi::ReqNotifyCq,
    /// Whether a window has ever been made. Until then, no post is searched for binds.
    pub(super) has_windows: AtomicBool,
    /// Each queue pair's port. An address must repeat it, and asking the device is slow.
    pub(super) ports: Mutex<HashMap<Handle, u8>>,
}

impl Verbs {
    pub fn open(name: &str) -> Result<Self> {
        open::require_descriptors()?;
        let library = Library::get()?;
        Self::new(Context {
            library,
            raw: open::open(library, name)?,
            is_ours: true,
            private: None,
            reads_events: false,
        })
    }

    /// # Safety
    ///
    /// `raw` is of the shared library that we load, and stays open for as long as this lives.
    pub unsafe fn borrow(raw: *mut abi::Context) -> Result<Self> {
        let library = Library::get()?;
        Self::new(Context { library, raw, is_ours: false, private: None, reads_events: false })
    }

    /// Keeps its descriptors from a child of `fork`.
    pub fn private(mut self) -> Self {
        self.context.private = Some(Mutex::default());
        // SAFETY: the context is open, and so are its descriptors.
        unsafe {
            self.context.mark((*self.context.raw).cmd_fd);
            self.context.mark((*self.context.raw).async_fd);
        }
        self
    }

    /// Makes the context's asynchronous events ours to read, and their descriptor non-blocking.
    pub fn reading_events(mut self) -> Result<Self> {
        // SAFETY: the context is open, and so is its descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*self.context.raw).async_fd) };
        rustix::io::ioctl_fionbio(events, true)
            .map_err(|cause| Error::system("watch the device's events", cause))?;
        self.context.reads_events = true;
        Ok(self)
    }

    pub(super) fn port(&self, number: u8) -> Option<abi::PortAttr> {
        let mut port = abi::PortAttr::default();
        // SAFETY: the context is open, and the structure is the library's whole one.
        check(unsafe { (self.library.ibv_query_port)(self.context.raw, number, &mut port) })
            .ok()?;
        Some(port)
    }

    fn new(context: Context) -> Result<Self> {
        let library = context.library;
        let mut device = abi::DeviceAttr::default();
        // SAFETY: the context is open, and the structure is the library's whole one.
        check(unsafe { (library.ibv_query_device)(context.raw, &mut device) })
            .map_err(|cause| Error::system("query the device", cause))?;
        // SAFETY: the context is open, so its device has a name.
        let name = unsafe { CStr::from_ptr((library.ibv_get_device_name)((*context.raw).device)) };
        let name = name.to_string_lossy().into_owned();
        let ops = context.ops();
        let (Some(poll), Some(arm), Some(post_send), Some(post_receive)) =
            (ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv)
        else {
            return Err(Error::NoProvider { name: name.into() });
        };
        let (limits, ports, has_windows) =
            (context.limits(&device), Mutex::default(), false.into());
        let is_rxe = device.vendor_id == RXE_VENDOR;
        let poll = if is_rxe { poll_rxe } else { poll };
        Ok(Self {
            library,
            context,
            name,
            limits,
            port_count: device.phys_port_cnt,
            is_rxe,
            is_mellanox: MELLANOX_VENDORS.contains(&device.vendor_id),
            direct: DirectVerbs { post_send, post_receive, poll },
            arm,
            has_windows,
            ports,
        })
    }
}

impl Context {
    /// Keeps a descriptor from a child of `fork`, if the device is private.
    ///
    /// # Safety
    ///
    /// The descriptor is open until it is unmarked, or the context is closed.
    pub unsafe fn mark(&self, number: RawFd) {
        // SAFETY: the caller's promise.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        if let Some(marks) = &self.private {
            marks.lock().insert(number, PrivateRawFd::new(descriptor));
        }
    }

    pub fn unmark(&self, number: RawFd) {
        if let Some(marks) = &self.private {
            marks.lock().remove(&number);
        }
    }

    pub fn async_fd(&self) -> Option<RawFd> {
        // SAFETY: the context is open.
        self.reads_events.then(|| unsafe { (*self.raw).async_fd })
    }

    /// Reads and acknowledges events until it finds one that we act on, or none is left.
    pub fn take_async_event(&self) -> io::Result<Option<DeviceEvent>> {
        if !self.reads_events {
            return Ok(None);
        }
        loop {
            let mut event = abi::AsyncEvent::default();
            // SAFETY: the context is open, and the structure is whole.
            match check(unsafe { (self.library.ibv_get_async_event)(self.raw, &mut event) }) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                outcome => outcome?,
            }
            // SAFETY: the event has just been read, and is acknowledged only here.
            unsafe {
                let found = translate(&event);
                (self.library.ibv_ack_async_event)(&mut event);
                if found.is_some() {
                    return Ok(found);
                }
            }
        }
    }

    /// `device_cap_flags_ex`, or 0 if the provider has no extended query.
    fn extended_flags(&self) -> u64 {
        let mut device = abi::DeviceAttrEx::default();
        // SAFETY: the context is open, `abi_compat` says that the prefix is there, and the struct
        // is no smaller than the one that any provider writes.
        unsafe {
            if (*self.raw).abi_compat == usize::MAX
                && let Some(query) = (*self.raw.cast::<abi::ContextPrefix>().sub(1)).query_device_ex
            {
                query(self.raw, std::ptr::null(), &mut device, size_of::<abi::DeviceAttrEx>());
            }
        }
        device.device_cap_flags_ex
    }

    fn limits(&self, device: &abi::DeviceAttr) -> Limits {
        let depth = |max: c_int| max.clamp(0, u8::MAX.into()) as u8;
        let type_2 = abi::IBV_DEVICE_MEM_WINDOW_TYPE_2A | abi::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        let flush = abi::IB_UVERBS_DEVICE_FLUSH_GLOBAL | abi::IB_UVERBS_DEVICE_FLUSH_PERSISTENT;
        // SAFETY: the context is open.
        let vectors = unsafe { (*self.raw).num_comp_vectors };
        Limits {
            queue_depth: device.max_qp_wr as u32,
            segments: device.max_sge as u32,
            completions: device.max_cqe as u32,
            responder_resources: depth(device.max_qp_rd_atom),
            initiator_depth: depth(device.max_qp_init_rd_atom),
            ack_delay: Timeout::from_exponent(device.local_ca_ack_delay),
            shared_queue_depth: if device.max_srq > 0 { device.max_srq_wr as u32 } else { 0 },
            windows: device.device_cap_flags & type_2 != 0,
            atomics: device.atomic_cap != abi::IBV_ATOMIC_NONE,
            // No capability flag covers this. bnxt_re's provider posts such a send with an invalid
            // opcode.
            send_with_invalidate: device.vendor_id != BROADCOM_VENDOR,
            flush: self.extended_flags() & flush != 0,
            completion_vectors: vectors.clamp(0, u16::MAX.into()) as u16,
        }
    }

    #[inline]
    pub fn ops(&self) -> &abi::ContextOps {
        // SAFETY: the context is open, and its table no longer changes.
        unsafe { &(*self.raw).ops }
    }
}

/// Polls an rxe queue and corrects its flags. rxe marks an invalidation with the kernel's bit,
/// which to libibverbs means a good IP checksum.
unsafe extern "C" fn poll_rxe(queue: *mut c_void, room: c_int, into: *mut WorkCompletion) -> c_int {
    const RXE_INVALIDATED: u32 = 1 << 2;
    // SAFETY: an `ibv_cq` starts with its context, and the provider has filled in `count`.
    unsafe {
        let context = *queue.cast::<*const abi::Context>();
        let count = (*context).ops.poll_cq.map_or(-1, |poll| poll(queue, room, into));
        for work in std::slice::from_raw_parts_mut(into, count.max(0) as usize) {
            if work.flags & RXE_INVALIDATED != 0 {
                work.flags |= completion_flag::INVALIDATED;
            }
        }
        count
    }
}

/// # Safety
///
/// The event has been read, and is not acknowledged yet, so that its queue pair lives.
unsafe fn translate(event: &abi::AsyncEvent) -> Option<DeviceEvent> {
    // SAFETY: the type says which field is set, and the rest is the caller's promise.
    unsafe {
        let of_queue_pair = |kind| DeviceEvent::QueuePair(Qpn((*event.element.qp).qp_num), kind);
        let of_port = |kind| DeviceEvent::Port(event.element.port_num as u8, kind);
        Some(match event.event_type {
            abi::IBV_EVENT_QP_FATAL => of_queue_pair(AsyncEvent::Fatal),
            abi::IBV_EVENT_QP_REQ_ERR => of_queue_pair(AsyncEvent::InvalidRequest),
            abi::IBV_EVENT_QP_ACCESS_ERR => of_queue_pair(AsyncEvent::AccessViolation),
            abi::IBV_EVENT_COMM_EST => of_queue_pair(AsyncEvent::FirstPacket),
            abi::IBV_EVENT_CQ_ERR => DeviceEvent::CqError(Handle::of(event.element.cq)),
            abi::IBV_EVENT_DEVICE_FATAL => DeviceEvent::Fatal,
            abi::IBV_EVENT_PORT_ACTIVE => of_port(PortEvent::Active),
            abi::IBV_EVENT_PORT_ERR => of_port(PortEvent::Error),
            abi::IBV_EVENT_LID_CHANGE => of_port(PortEvent::LidChange),
            abi::IBV_EVENT_PKEY_CHANGE => of_port(PortEvent::PkeyChange),
            abi::IBV_EVENT_GID_CHANGE => of_port(PortEvent::GidChange),
            abi::IBV_EVENT_SM_CHANGE => of_port(PortEvent::SmChange),
            abi::IBV_EVENT_CLIENT_REREGISTER => of_port(PortEvent::ClientReregister),
            _ => return None,
        })
    }
}
