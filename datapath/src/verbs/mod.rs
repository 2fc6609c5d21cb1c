//! The libibverbs back end, which [`Device::open_verbs`](crate::Device::open_verbs) opens.
//!
//! Destroying an object waits until every event that was *read* for it is acknowledged. Completion
//! events are acknowledged as they are read. Asynchronous ones are never read, and the kernel
//! discards those with their object. So no destroy waits.

pub mod abi;
mod attributes;
mod library;
mod open;

use std::collections::HashMap;
use std::ffi::c_int;
use std::os::fd::{BorrowedFd, RawFd};
use std::{io, ptr};

use ibcm_mad::{Access, QpAttributes, Qpn, Timeout};
use library::Library;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::seam::{
    Backend, Handle, Limits, Object, PartialPost, QueuePairParts, ReceiveRequest, Registration,
    SendRequest, Sharing, WorkCompletion,
};
use crate::{Error, Result};

/// An open `ibv_context`.
struct Context {
    library: &'static Library,
    raw: *mut abi::Context,
}

// SAFETY: libibverbs may be called from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context is open, and every object made on it has kept it alive.
        unsafe { (self.library.ibv_close_device)(self.raw) };
    }
}

pub(crate) struct Verbs {
    library: &'static Library,
    context: Context,
    name: String,
    limits: Limits,
    poll: abi::PollCq,
    arm: abi::ReqNotifyCq,
    post_send: abi::Post<SendRequest>,
    post_receive: abi::Post<ReceiveRequest>,
    /// Each queue pair's port. An address must repeat it, and asking the device is slow.
    ports: Mutex<HashMap<Handle, u8>>,
}

impl Verbs {
    pub fn open(name: &str) -> Result<Self> {
        open::require_descriptors()?;
        let library = Library::get()?;
        let context = Context { library, raw: open::open(library, name)? };
        let mut device = abi::DeviceAttr::default();
        // SAFETY: the context is open, and the structure is the library's whole one.
        check(unsafe { (library.ibv_query_device)(context.raw, &mut device) })
            .map_err(|cause| Error::system("query the device", cause))?;
        let depth = |most: c_int| most.clamp(0, u8::MAX.into()) as u8;
        let limits = Limits {
            queue_depth: device.max_qp_wr as u32,
            segments: device.max_sge as u32,
            completions: device.max_cqe as u32,
            responder_resources: depth(device.max_qp_rd_atom),
            initiator_depth: depth(device.max_qp_init_rd_atom),
            ack_delay: Timeout::from_exponent(device.local_ca_ack_delay),
        };
        // SAFETY: the context is open, and its table no longer changes.
        let ops = unsafe { &(*context.raw).ops };
        let (Some(poll), Some(arm), Some(post_send), Some(post_receive)) =
            (ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv)
        else {
            return Err(Error::NoProvider { name: name.into() });
        };
        let (name, ports) = (name.into(), Mutex::default());
        Ok(Self { library, context, name, limits, poll, arm, post_send, post_receive, ports })
    }
}

// SAFETY: each method is the verb of the same meaning.
unsafe impl Backend for Verbs {
    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn create_domain(&self) -> io::Result<Handle> {
        // SAFETY: the context is open.
        made(unsafe { (self.library.ibv_alloc_pd)(self.context.raw) }).map(handle)
    }

    unsafe fn register(
        &self,
        domain: Handle,
        memory: *mut [u8],
        access: Access,
        _: Sharing,
    ) -> io::Result<Registration> {
        // Bits that we do not know could change how the region is addressed.
        let access = (access & Access::all()).bits() as c_int;
        let (start, length) = (memory.cast(), memory.len());
        // SAFETY: the caller vouches for the domain and the memory; the region is new.
        unsafe {
            let region = made((self.library.ibv_reg_mr)(raw(domain), start, length, access))?;
            let (local_key, remote_key) = ((*region).lkey, (*region).rkey);
            Ok(Registration { handle: handle(region), local_key, remote_key })
        }
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        // SAFETY: the context is open, and the new channel and its descriptor are ours alone.
        unsafe {
            let channel = made((self.library.ibv_create_comp_channel)(self.context.raw))?;
            let descriptor = (*channel).fd;
            if let Err(cause) = rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(descriptor), true)
            {
                (self.library.ibv_destroy_comp_channel)(channel);
                return Err(cause.into());
            }
            Ok((handle(channel), descriptor))
        }
    }

    unsafe fn take_notification(&self, channel: Handle) -> io::Result<Option<Handle>> {
        let (mut queue, mut unused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the caller vouches for the channel. The queue cannot be destroyed before its
        // event is acknowledged.
        unsafe {
            match check((self.library.ibv_get_cq_event)(raw(channel), &mut queue, &mut unused)) {
                Ok(()) => (self.library.ibv_ack_cq_events)(queue, 1),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
        Ok(Some(handle(queue)))
    }

    unsafe fn create_completion_queue(&self, entries: u32, channel: Handle) -> io::Result<Handle> {
        let entries = c_int::try_from(entries).map_err(|_| Errno::INVAL)?;
        let create = self.library.ibv_create_cq;
        // SAFETY: the context is open, and the caller vouches for the channel.
        made(unsafe { create(self.context.raw, entries, ptr::null_mut(), raw(channel), 0) })
            .map(handle)
    }

    unsafe fn arm(&self, completions: Handle) -> io::Result<()> {
        // SAFETY: the caller vouches for the queue.
        check(unsafe { (self.arm)(raw(completions), 0) })
    }

    unsafe fn poll(&self, completions: Handle, into: &mut [WorkCompletion]) -> io::Result<usize> {
        let room = c_int::try_from(into.len()).unwrap_or(c_int::MAX);
        // SAFETY: the caller vouches for the queue, and `into` has this much room.
        let count = unsafe { (self.poll)(raw(completions), room, into.as_mut_ptr()) };
        usize::try_from(count).map_err(|_| Errno::IO.into())
    }

    unsafe fn create_queue_pair(&self, parts: &QueuePairParts) -> io::Result<(Handle, Qpn)> {
        let mut wanted = abi::QpInitAttr {
            send_cq: raw(parts.completions),
            recv_cq: raw(parts.completions),
            cap: parts.capacity,
            qp_type: abi::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the caller vouches for the parts; the queue pair is new.
        unsafe {
            let queue_pair = made((self.library.ibv_create_qp)(raw(parts.domain), &mut wanted))?;
            Ok((handle(queue_pair), Qpn((*queue_pair).qp_num)))
        }
    }

    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()> {
        let (mut wanted, mask) = attributes::to_verbs(attributes);
        let port = attributes.port.or_else(|| self.ports.lock().get(&queue_pair).copied());
        wanted.ah_attr.port_num = port.unwrap_or_default();
        // SAFETY: the caller vouches for the queue pair.
        check(unsafe { (self.library.ibv_modify_qp)(raw(queue_pair), &mut wanted, mask) })?;
        if let Some(port) = attributes.port {
            self.ports.lock().insert(queue_pair, port);
        }
        Ok(())
    }

    unsafe fn query(&self, queue_pair: Handle) -> io::Result<QpAttributes> {
        let (mut found, mut parts) = (abi::QpAttr::default(), abi::QpInitAttr::default());
        let query = self.library.ibv_query_qp;
        // SAFETY: the caller vouches for the queue pair, and both structures are whole.
        check(unsafe { query(raw(queue_pair), &mut found, attributes::ALL, &mut parts) })?;
        Ok(attributes::from_verbs(&found))
    }

    unsafe fn post_send(&self, to: Handle, requests: &[SendRequest]) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise is the same.
        unsafe { post(self.post_send, to, requests) }
    }

    unsafe fn post_receive(
        &self,
        to: Handle,
        requests: &[ReceiveRequest],
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise is the same.
        unsafe { post(self.post_receive, to, requests) }
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) -> io::Result<()> {
        // SAFETY: the caller vouches for the handle and its kind.
        check(unsafe {
            match kind {
                Object::Domain => (self.library.ibv_dealloc_pd)(raw(handle)),
                Object::Region => (self.library.ibv_dereg_mr)(raw(handle)),
                Object::Channel => (self.library.ibv_destroy_comp_channel)(raw(handle)),
                Object::CompletionQueue => (self.library.ibv_destroy_cq)(raw(handle)),
                Object::QueuePair => {
                    self.ports.lock().remove(&handle);
                    (self.library.ibv_destroy_qp)(raw(handle))
                }
            }
        })
    }
}

/// # Safety
///
/// As for [`Backend::post_send`].
#[inline]
unsafe fn post<R>(verb: abi::Post<R>, to: Handle, requests: &[R]) -> Result<(), PartialPost> {
    let mut refused = ptr::null();
    // SAFETY: the caller vouches for the queue pair and the list.
    check(unsafe { verb(raw(to), requests.as_ptr(), &mut refused) }).map_err(|cause| {
        // rxe names no request when only its doorbell fails; it has then queued them all.
        let first_refused = requests.iter().position(|request| ptr::eq(request, refused));
        PartialPost { accepted: first_refused.unwrap_or(requests.len()), cause }
    })
}

fn handle<T>(object: *mut T) -> Handle {
    Handle(object.expose_provenance())
}

fn raw<T>(handle: Handle) -> *mut T {
    ptr::with_exposed_provenance_mut(handle.0)
}

/// For verbs that return null and set errno.
fn made<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

/// For verbs that return an error number. Some negate it, and some return -1 and set errno.
#[inline]
fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.saturating_abs())),
    }
}
