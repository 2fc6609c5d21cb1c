//! The `Backend` trait for libibverbs. Each method calls the verb of the same meaning, and works
//! around the known faults of providers.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use ibcm_mad::cm::Ece;
use ibcm_mad::{Access, AddressVector, Gid, Lid, QpAttributes, Qpn};
use ibcm_sys::without_fork;
use rustix::io::Errno;

use super::context::Verbs;
use super::errno::{check, non_null};
use super::{abi, attributes, raw_address};
use crate::backend::{
    Backend, DeviceEvent, DirectVerbs, Handle, Limits, Linked, Object, PartialPost, PortAttributes,
    Post, QpInitAttributes, ReceiveRequest, Registration, RequestList, SendRequest, Sharing,
    WorkCompletion, opcode,
};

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
        non_null(unsafe { (self.library.ibv_alloc_pd)(self.context.raw) })
            .map(|object| Handle::of(object))
    }

    unsafe fn register(
        &self,
        domain: Handle,
        memory: *mut [u8],
        access: Access,
        _: Sharing,
    ) -> io::Result<Registration> {
        let (start, length, access) = (memory.cast(), memory.len(), access.bits() as c_int);
        // SAFETY: the caller vouches for the domain and the memory; the region is new.
        unsafe { registration((self.library.ibv_reg_mr)(raw(domain), start, length, access)) }
    }

    unsafe fn register_dmabuf(
        &self,
        domain: Handle,
        dmabuf: BorrowedFd<'_>,
        offset: usize,
        length: usize,
        access: Access,
    ) -> io::Result<Registration> {
        let register = self.library.ibv_reg_dmabuf_mr.ok_or(Errno::OPNOTSUPP)?;
        // mlx5 delivers a small payload in the completion, and its provider copies that to the
        // buffer's address, which here is no address of ours.
        if self.is_mellanox && std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|it| it != "0") {
            return Err(io::Error::other(
                "on this device it needs MLX5_SCATTER_TO_CQE=0 in the environment",
            ));
        }
        let (offset, access) = (offset as u64, access.bits() as c_int);
        // SAFETY: the caller vouches for the domain; the region is new.
        unsafe {
            registration(register(raw(domain), offset, length, offset, dmabuf.as_raw_fd(), access))
        }
    }

    fn create_channel(&self) -> io::Result<(Handle, RawFd)> {
        // SAFETY: the context is open, and the new channel and its descriptor are ours alone.
        unsafe {
            let channel = without_fork(|| -> io::Result<_> {
                let channel = non_null((self.library.ibv_create_comp_channel)(self.context.raw))?;
                self.context.mark((*channel).fd);
                Ok(channel)
            })?;
            let descriptor = (*channel).fd;
            if let Err(cause) = rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(descriptor), true)
            {
                let _ = self.destroy(Object::Channel, Handle::of(channel));
                return Err(cause.into());
            }
            Ok((Handle::of(channel), descriptor))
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
        Ok(Some(Handle::of(queue)))
    }

    unsafe fn create_completion_queue(
        &self,
        entries: u32,
        channel: Handle,
        vector: u16,
    ) -> io::Result<Handle> {
        let entries = c_int::try_from(entries).map_err(|_| Errno::INVAL)?;
        let create = self.library.ibv_create_cq;
        // SAFETY: the context is open, and the caller vouches for the channel.
        non_null(unsafe {
            create(self.context.raw, entries, ptr::null_mut(), raw(channel), vector.into())
        })
        .map(|object| Handle::of(object))
    }

    unsafe fn resize_completion_queue(&self, queue: Handle, entries: u32) -> io::Result<()> {
        let resize = self.library.ibv_resize_cq.ok_or(Errno::OPNOTSUPP)?;
        let entries = c_int::try_from(entries).map_err(|_| Errno::INVAL)?;
        // SAFETY: the caller vouches for the queue.
        check(unsafe { resize(raw(queue), entries) })
    }

    unsafe fn arm(&self, completions: Handle) -> io::Result<()> {
        // SAFETY: the caller vouches for the queue.
        check(unsafe { (self.arm)(raw(completions), 0) })
    }

    unsafe fn poll(&self, completions: Handle, into: &mut [WorkCompletion]) -> io::Result<usize> {
        let room = c_int::try_from(into.len()).unwrap_or(c_int::MAX);
        // SAFETY: the caller vouches for the queue, and `into` has this much room.
        let count = unsafe { (self.direct.poll)(raw(completions), room, into.as_mut_ptr()) };
        Ok(usize::try_from(count).map_err(|_| Errno::IO)?)
    }

    unsafe fn create_queue_pair(&self, parts: &mut QpInitAttributes) -> io::Result<(Handle, Qpn)> {
        let mut wanted = abi::QpInitAttr {
            send_cq: raw(parts.completions),
            recv_cq: raw(parts.completions),
            srq: raw(parts.shared_receives.unwrap_or_default()),
            cap: parts.capacity,
            qp_type: if parts.for_datagrams { abi::IBV_QPT_UD } else { abi::IBV_QPT_RC },
            ..Default::default()
        };
        // SAFETY: the caller vouches for the parts; the queue pair is new.
        unsafe {
            let queue_pair =
                non_null((self.library.ibv_create_qp)(raw(parts.domain), &mut wanted))?;
            parts.capacity = wanted.cap;
            Ok((Handle::of(queue_pair), Qpn((*queue_pair).qp_num)))
        }
    }

    unsafe fn query_ece(&self, queue_pair: Handle) -> Option<Ece> {
        let mut ece = abi::Ece::default();
        // SAFETY: the caller vouches for the queue pair.
        check(unsafe { self.library.ibv_query_ece?(raw(queue_pair), &mut ece) }).ok()?;
        Some(Ece { vendor: ece.vendor_id, options: ece.options })
    }

    unsafe fn set_ece(&self, queue_pair: Handle, ece: Ece) -> io::Result<()> {
        let set = self.library.ibv_set_ece.ok_or(Errno::OPNOTSUPP)?;
        let mut ece = abi::Ece { vendor_id: ece.vendor, options: ece.options, comp_mask: 0 };
        // SAFETY: the caller vouches for the queue pair.
        check(unsafe { set(raw(queue_pair), &mut ece) })
    }

    unsafe fn modify(&self, queue_pair: Handle, attributes: &QpAttributes) -> io::Result<()> {
        let (mut wanted, mask) = attributes::to_verbs(attributes);
        let port = attributes.port.or_else(|| self.ports.lock().get(&queue_pair).copied());
        wanted.ah_attr.port_num = port.unwrap_or_default();
        if self.is_rxe {
            // rxe takes 7 to mean no limit (`rxe_completer` in Linux), and would never notice a
            // dead peer.
            wanted.retry_cnt = wanted.retry_cnt.min(6);
        }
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
        // SAFETY: as above, and its type never changes.
        let qp_type = unsafe { (*raw::<abi::Qp>(queue_pair)).qp_type };
        Ok(attributes::of_type(qp_type, attributes::from_verbs(&found)))
    }

    unsafe fn post_send(
        &self,
        to: Handle,
        requests: RequestList<'_, SendRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise is the same.
        let posted = unsafe { post(self.direct.post_send, to, requests) };
        if self.has_windows.load(Relaxed) {
            let accepted = posted.as_ref().map_or_else(|part| part.accepted, |()| usize::MAX);
            for request in requests.take(accepted).filter(|taken| taken.opcode == opcode::BIND) {
                // rxe names a window by the key in its structure, and leaves updating that to us.
                // SAFETY: the caller vouches for the window, which only this queue pair binds.
                unsafe { (*raw::<abi::Mw>(request.bind.window)).rkey = request.bind.key };
            }
        }
        posted
    }

    unsafe fn post_receive(
        &self,
        to: Handle,
        requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        // SAFETY: the caller's promise is the same.
        unsafe { post(self.direct.post_receive, to, requests) }
    }

    unsafe fn create_window(&self, domain: Handle) -> io::Result<(Handle, u32)> {
        let allocate = self.context.ops().alloc_mw.ok_or(Errno::OPNOTSUPP)?;
        self.has_windows.store(true, Relaxed);
        // SAFETY: the caller vouches for the domain; the window is new.
        unsafe {
            let window = non_null(allocate(raw(domain), abi::IBV_MW_TYPE_2))?;
            Ok((Handle::of(window), (*window).rkey))
        }
    }

    unsafe fn create_shared_queue(
        &self,
        domain: Handle,
        depth: u32,
        segments: u32,
    ) -> io::Result<Handle> {
        let mut wanted =
            abi::SrqInitAttr { max_wr: depth, max_sge: segments, ..Default::default() };
        // SAFETY: the caller vouches for the domain.
        non_null(unsafe { (self.library.ibv_create_srq)(raw(domain), &mut wanted) })
            .map(|object| Handle::of(object))
    }

    unsafe fn post_shared_receive(
        &self,
        to: Handle,
        requests: RequestList<'_, ReceiveRequest>,
    ) -> Result<(), PartialPost> {
        let missing = || PartialPost { accepted: 0, cause: Errno::OPNOTSUPP.into() };
        // SAFETY: the caller's promise is the same.
        unsafe { post(self.context.ops().post_srq_recv.ok_or_else(missing)?, to, requests) }
    }

    fn direct_verbs(&self) -> Option<DirectVerbs> {
        Some(self.direct)
    }

    fn enforces_window_bounds(&self) -> bool {
        !self.is_rxe
    }

    unsafe fn create_address(
        &self,
        domain: Handle,
        port: u8,
        address: &AddressVector,
    ) -> io::Result<Handle> {
        let mut wanted = raw_address(*address, port);
        // SAFETY: the caller vouches for the domain.
        non_null(unsafe { (self.library.ibv_create_ah)(raw(domain), &mut wanted) })
            .map(|object| Handle::of(object))
    }

    unsafe fn attach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        // SAFETY: the caller vouches for the queue pair.
        check(unsafe {
            (self.library.ibv_attach_mcast)(raw(queue_pair), &abi::Gid::from(gid), lid.0)
        })
    }

    unsafe fn detach_group(&self, queue_pair: Handle, gid: Gid, lid: Lid) -> io::Result<()> {
        // SAFETY: the caller vouches for the queue pair.
        check(unsafe {
            (self.library.ibv_detach_mcast)(raw(queue_pair), &abi::Gid::from(gid), lid.0)
        })
    }

    fn query_port(&self, port: u8) -> Option<PortAttributes> {
        self.port(port).map(|port| PortAttributes {
            is_ethernet: port.link_layer == abi::IBV_LINK_LAYER_ETHERNET,
            mtu: (port.active_mtu as u8).into(),
            needs_grh: port.flags & abi::IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    fn wrong_keys(&self) -> Option<u64> {
        let both =
            |port: abi::PortAttr| u64::from(port.bad_pkey_cntr) + u64::from(port.qkey_viol_cntr);
        (1..=self.port_count).map(|number| self.port(number).map(both)).sum()
    }

    fn async_fd(&self) -> Option<RawFd> {
        self.context.async_fd()
    }

    fn take_async_event(&self) -> io::Result<Option<DeviceEvent>> {
        self.context.take_async_event()
    }

    fn verbs_context(&self) -> Option<Handle> {
        Some(Handle::of(self.context.raw))
    }

    unsafe fn destroy(&self, kind: Object, handle: Handle) -> io::Result<()> {
        // SAFETY: the caller vouches for the handle and its kind.
        check(unsafe {
            match kind {
                Object::Domain => (self.library.ibv_dealloc_pd)(raw(handle)),
                Object::Region => (self.library.ibv_dereg_mr)(raw(handle)),
                Object::Channel => without_fork(|| {
                    self.context.unmark((*raw::<abi::CompChannel>(handle)).fd);
                    (self.library.ibv_destroy_comp_channel)(raw(handle))
                }),
                Object::CompletionQueue => (self.library.ibv_destroy_cq)(raw(handle)),
                Object::Window => {
                    self.context.ops().dealloc_mw.ok_or(Errno::OPNOTSUPP)?(raw(handle))
                }
                Object::SharedReceiveQueue => (self.library.ibv_destroy_srq)(raw(handle)),
                Object::Address => (self.library.ibv_destroy_ah)(raw(handle)),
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
unsafe fn post<R: Linked>(
    verb: Post<R>,
    to: Handle,
    requests: RequestList<'_, R>,
) -> Result<(), PartialPost> {
    let mut refused = ptr::null();
    // SAFETY: the caller vouches for the queue pair and the list.
    check(unsafe { verb(raw(to), requests.as_ptr(), &mut refused) })
        .map_err(|cause| requests.stopped_at(refused, cause))
}

/// # Safety
///
/// The region is new, or null after a failure.
unsafe fn registration(region: *mut abi::Mr) -> io::Result<Registration> {
    let region = non_null(region)?;
    // SAFETY: by the caller's promise.
    let (local_key, remote_key) = unsafe { ((*region).lkey, (*region).rkey) };
    Ok(Registration { handle: Handle::of(region), local_key, remote_key })
}

fn raw<T>(handle: Handle) -> *mut T {
    handle.pointer()
}
