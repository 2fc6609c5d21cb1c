//! `rdma_create_qp`, `rdma_create_srq` and their relatives. They create the objects through
//! libibverbs, and fill in what the program left out: the protection domain, the completion queues
//! and their channels. `transitions` moves the queue pair afterwards.

use std::cell::Cell;
use std::ffi::c_int;

use ibcm_datapath::verbs::abi::{Context, Qp, QpInitAttr, SrqInitAttr};

use crate::abi::{self, CmId, Opaque, QpInitAttrEx, SrqInitAttrEx};
use crate::calls::with;
use crate::entry::given_mut;
use crate::error::{Result, check, non_null, require};
use crate::identifier::Identifier;
use crate::transitions::{TO_READY, follow_ece, query_ece};
use crate::verbs::{extended, verbs};

fn fill_if_null(field: &mut Opaque, value: impl FnOnce() -> Result<Opaque>) -> Result<()> {
    if field.is_null() {
        *field = value()?;
    }
    Ok(())
}

/// Fills a field that is null, or that does not count because `mask` lacks `bit`.
fn fill(
    mask: &mut u32,
    bit: u32,
    field: &mut Opaque,
    value: impl FnOnce() -> Result<Opaque>,
) -> Result<()> {
    if *mask & bit == 0 {
        *field = std::ptr::null_mut();
    }
    fill_if_null(field, value).map(|()| *mask |= bit)
}

impl Identifier {
    /// Each completion queue with its channel: for sends, and for receives.
    fn completions(&self) -> [(&Cell<Opaque>, &Cell<Opaque>); 2] {
        let id = &self.public;
        [(&id.send_cq, &id.send_cq_channel), (&id.recv_cq, &id.recv_cq_channel)]
    }

    /// The ID's completion queue for sends (`side` 0) or receives (1). It is created if there is
    /// none and `depth` is not 0.
    fn completion_queue(&self, side: usize, depth: u32) -> Result<Opaque> {
        let ((queue, channel), context, verbs) =
            (self.completions()[side], self.device()?.context(), verbs()?);
        if queue.get().is_null() && depth > 0 {
            // SAFETY: the context is open. `rdma_verbs.h` expects the ID as the queue's context.
            unsafe {
                channel.set(non_null(
                    "ibv_create_comp_channel",
                    (verbs.ibv_create_comp_channel)(context),
                )?);
                let id = (&raw const *self).cast_mut().cast();
                queue.set(non_null(
                    "ibv_create_cq",
                    (verbs.ibv_create_cq)(context, depth as c_int, id, channel.get(), 0),
                )?);
            }
        }
        Ok(queue.get())
    }

    fn destroy_completion_queues(&self) {
        // An XRC target's shared receive queue still needs them.
        let is_needed =
            self.public.qp_type.get() == abi::IBV_QPT_XRC_RECV && !self.public.srq.get().is_null();
        let Some(verbs) = verbs().ok().filter(|_| !is_needed) else { return };
        let [sends, receives] = self.completions();
        for (pair, destroy) in [
            ([sends.0, receives.0], verbs.ibv_destroy_cq),
            ([sends.1, receives.1], verbs.ibv_destroy_comp_channel),
        ] {
            let mut objects = pair.map(Cell::take).to_vec();
            objects.dedup();
            for object in objects.into_iter().filter(|object| !object.is_null()) {
                // SAFETY: each is from libibverbs, and is destroyed once.
                unsafe { destroy(object) };
            }
        }
    }

    pub fn create_qp(&self, domain: Opaque, wanted: &mut QpInitAttr) -> Result<()> {
        let mut extended =
            QpInitAttrEx { comp_mask: abi::IBV_QP_INIT_ATTR_PD, pd: domain, ..(&*wanted).into() };
        // SAFETY: with this mask, nothing past our part of the structure is read.
        let outcome = unsafe { self.create_qp_ex(&raw mut extended) };
        *wanted = (&extended).into();
        outcome
    }

    /// Creates the ID's queue pair, and any completion queue that it lacks. The program's pointers
    /// must be valid.
    unsafe fn create_qp_ex(&self, whole: *mut QpInitAttrEx) -> Result<()> {
        // SAFETY: the caller's promise.
        let (wanted, device) = (unsafe { given_mut("the attributes", whole) }?, self.device()?);
        require(!self.has_queue_pair(), "the ID has a queue pair already")?;
        fill(&mut wanted.comp_mask, abi::IBV_QP_INIT_ATTR_PD, &mut wanted.pd, || {
            Ok(self.public.pd.get())
        })?;
        // SAFETY: an `ibv_pd` starts with its context.
        let context = unsafe { wanted.pd.cast::<*mut Context>().as_ref() };
        require(context == Some(&device.context()), "the protection domain is not of id->verbs")?;
        let agrees = |given: Opaque, own: &Cell<Opaque>| {
            given.is_null() || own.get().is_null() || given == own.get()
        };
        require(
            agrees(wanted.send_cq, &self.public.send_cq)
                && agrees(wanted.recv_cq, &self.public.recv_cq),
            "the ID has other completion queues",
        )?;
        if self.public.qp_type.get() == abi::IBV_QPT_XRC_RECV {
            fill(&mut wanted.comp_mask, abi::IBV_QP_INIT_ATTR_XRCD, &mut wanted.xrcd, || {
                device.xrc_domain()
            })?;
        }
        let mut create = || -> Result<_> {
            let (sends, receives, verbs) = (wanted.cap.sends, wanted.cap.receives, verbs()?);
            fill_if_null(&mut wanted.send_cq, || self.completion_queue(0, sends))?;
            fill_if_null(&mut wanted.recv_cq, || self.completion_queue(1, receives))?;
            fill_if_null(&mut wanted.srq, || Ok(self.public.srq.get()))?;
            // SAFETY: the context is open, and the rest is the program's promise.
            unsafe {
                let queue_pair =
                    non_null(
                        "ibv_create_qp",
                        match wanted.comp_mask {
                            abi::IBV_QP_INIT_ATTR_PD => (verbs.ibv_create_qp)(wanted.pd, whole),
                            _ => extended(device.context(), "ibv_create_qp_ex", |ops| {
                                ops.create_qp_ex
                            })?(device.context(), whole),
                        },
                    )?;
                self.start_queue_pair(queue_pair)
                    .inspect_err(|_| _ = (verbs.ibv_destroy_qp)(queue_pair))?;
                Ok(((*queue_pair).pd, queue_pair))
            }
        };
        let (domain, queue_pair) = create().inspect_err(|_| self.destroy_completion_queues())?;
        self.public.pd.set(domain);
        let _using = self.using_qp.lock();
        self.public.qp.set(queue_pair);
        Ok(())
    }

    /// Moves a new queue pair to INIT, or a UD one to RTS as rdma-core's `ucma_init_ud_qp` does.
    /// For a request's ID, it first applies the requester's vendor options (ECE).
    fn start_queue_pair(&self, queue_pair: *mut Qp) -> Result<()> {
        let (mut ours, theirs) = (query_ece(queue_pair)?, self.state.lock().their_ece);
        let negotiates = theirs.vendor != 0;
        if negotiates {
            follow_ece(queue_pair, ours, theirs)?;
        }
        for &state in &TO_READY[..if self.is_for_datagrams() { 3 } else { 1 }] {
            let attributes = self.qp_attributes(state)?;
            self.modify(queue_pair, &attributes)?;
            self.state.lock().initialised =
                Some((queue_pair.addr(), attributes.port, attributes.pkey_index));
        }
        if negotiates {
            ours.options = query_ece(queue_pair)?.options;
        }
        self.state.lock().our_ece = ours;
        Ok(())
    }

    pub fn destroy_qp(&self) -> Result<()> {
        // A device refuses to destroy a queue pair that is attached to a group. A join's event
        // attaches under this lock, so holding it prevents a new attachment.
        let mut state = self.state.lock();
        state.groups.values_mut().for_each(|membership| self.detach(membership));
        let Some((queue_pair, using)) = self.queue_pair() else { return Ok(()) };
        self.public.qp.take();
        drop((using, state));
        // SAFETY: it is the program's, which has asked for this.
        let destroyed = check("ibv_destroy_qp", unsafe { (verbs()?.ibv_destroy_qp)(queue_pair) });
        self.destroy_completion_queues();
        destroyed
    }

    /// Creates the ID's shared receive queue. The program's pointers must be valid.
    unsafe fn create_srq_ex(&self, whole: *mut SrqInitAttrEx) -> Result<()> {
        const PLAIN: u32 = abi::IBV_SRQ_INIT_ATTR_TYPE | abi::IBV_SRQ_INIT_ATTR_PD;
        // SAFETY: the caller's promise.
        let (wanted, device) = (unsafe { given_mut("the attributes", whole) }?, self.device()?);
        require(
            wanted.comp_mask & abi::IBV_SRQ_INIT_ATTR_TYPE != 0,
            "the attributes have no type",
        )?;
        let mut create = || {
            fill(&mut wanted.comp_mask, abi::IBV_SRQ_INIT_ATTR_PD, &mut wanted.pd, || {
                Ok(self.public.pd.get())
            })?;
            if wanted.srq_type == abi::IBV_SRQT_XRC {
                let depth = wanted.max_wr;
                fill(&mut wanted.comp_mask, abi::IBV_SRQ_INIT_ATTR_XRCD, &mut wanted.xrcd, || {
                    device.xrc_domain()
                })?;
                fill(&mut wanted.comp_mask, abi::IBV_SRQ_INIT_ATTR_CQ, &mut wanted.cq, || {
                    self.completion_queue(1, depth)
                })?;
            }
            // SAFETY: the context is open, and the rest is the program's promise.
            non_null("ibv_create_srq", unsafe {
                match (wanted.comp_mask, wanted.srq_type) {
                    (PLAIN, abi::IBV_SRQT_BASIC) => (verbs()?.ibv_create_srq)(wanted.pd, whole),
                    _ => extended(device.context(), "ibv_create_srq_ex", |ops| ops.create_srq_ex)?(
                        device.context(),
                        whole,
                    ),
                }
            })
        };
        self.public.srq.set(create().inspect_err(|_| self.destroy_completion_queues())?);
        Ok(())
    }

    pub fn destroy_srq(&self) -> Result<()> {
        let queue = self.public.srq.take();
        if queue.is_null() {
            return Ok(());
        }
        // SAFETY: it is the program's, which has asked for this.
        let destroyed = check("ibv_destroy_srq", unsafe { (verbs()?.ibv_destroy_srq)(queue) });
        if !self.has_queue_pair() {
            self.destroy_completion_queues();
        }
        destroyed
    }
}

export! { "1.0"
    fn rdma_create_qp(id: *const CmId, domain: Opaque, wanted: *mut QpInitAttr) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_create_qp", id, |identifier| identifier.create_qp(domain, given_mut("the attributes", wanted)?)) }
    }

    fn rdma_create_qp_ex(id: *const CmId, wanted: *mut QpInitAttrEx) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_create_qp_ex", id, |identifier| identifier.create_qp_ex(wanted)) }
    }

    fn rdma_destroy_qp(id: *const CmId) {
        // SAFETY: the program's promise.
        unsafe { with("rdma_destroy_qp", id, Identifier::destroy_qp) };
    }

    fn rdma_create_srq(id: *const CmId, domain: Opaque, wanted: *mut SrqInitAttr) -> c_int {
        // SAFETY: the program's promise. With this mask, nothing past our part of the structure is
        // read.
        unsafe {
            with("rdma_create_srq", id, |identifier| {
                let wanted = given_mut("the attributes", wanted)?;
                let is_xrc = identifier.public.qp_type.get() == abi::IBV_QPT_XRC_RECV;
                let mut extended = SrqInitAttrEx {
                    comp_mask: abi::IBV_SRQ_INIT_ATTR_TYPE | abi::IBV_SRQ_INIT_ATTR_PD,
                    srq_type: if is_xrc { abi::IBV_SRQT_XRC } else { abi::IBV_SRQT_BASIC },
                    pd: domain,
                    ..(&*wanted).into()
                };
                identifier.create_srq_ex(&raw mut extended)?;
                (wanted.max_wr, wanted.max_sge) = (extended.max_wr, extended.max_sge);
                Ok(())
            })
        }
    }

    fn rdma_create_srq_ex(id: *const CmId, wanted: *mut SrqInitAttrEx) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_create_srq_ex", id, |identifier| identifier.create_srq_ex(wanted)) }
    }

    fn rdma_destroy_srq(id: *const CmId) {
        // SAFETY: the program's promise.
        unsafe { with("rdma_destroy_srq", id, Identifier::destroy_srq) };
    }
}
