//! Creates, modifies, queries and destroys the soft device's queue pairs, and attaches them to
//! multicast groups. The device checks the transitions. `posting` and `builders` post the work
//! requests.

use std::ffi::c_int;
use std::sync::Arc;

use ibcm::mad::{Lid, Psn, QpState, Qpn};
use ibcm_datapath::backend::{
    AsyncEvent, Backend, Capacity, Handle, Object as Kind, QpInitAttributes, Segment, opcode,
};
use ibcm_datapath::verbs::abi::{self as verbs, Gid, Qp, QpAttr, QpInitAttr};
use ibcm_datapath::verbs::{masked_attributes, raw_attributes};
use ibcm_softroce::{QpEvent, Watcher};
use ibcm_sys::Mutex;

use super::abi::{self, Builders, QpEx, WholeQpInitAttrEx};
use super::batch::Batch;
use super::completions::CompletionQueue;
use super::context::Context;
use super::events::Source;
use super::memory::Domain;
use super::object::{Object, error_number, new_object, require_port, supported};
use super::shared_receives::SharedQueue;
use crate::abi::{IBV_QP_INIT_ATTR_PD, Opaque};
use crate::entry::{given, given_mut};
use crate::error::{Error, Result, require};

/// Bit *n* of `send_ops_flags` asks for the opcode *n*.
const RC_OPERATIONS: u64 = (1 << (opcode::SEND_WITH_INVALIDATE + 1)) - 1;
const UD_OPERATIONS: u64 = 1 << opcode::SEND | 1 << opcode::SEND_WITH_IMMEDIATE;

pub type QueuePair = Object<QpEx, PairState>;

pub struct PairState {
    pub handle: Handle,
    pub qpn: Qpn,
    pub is_for_datagrams: bool,
    pub signals_all: bool,
    pub capacity: Capacity,
    pub source: Arc<Source>,
    /// The requests of the extended post. It is locked from `ibv_wr_start` to its end.
    pub batch: Mutex<Batch>,
    queues: [Arc<CompletionQueue>; 2],
    _other_parts: (Arc<Domain>, Option<Arc<SharedQueue>>),
}

impl PairState {
    /// Removes the queue pair's completions from its queues. rdma-core's mlx5 provider does this on
    /// a reset or a destroy (`mlx5_cq_clean`), so programs then free what their work request IDs
    /// point to.
    fn discard_completions(&self) {
        for queue in &self.queues {
            // SAFETY: our reference keeps the queue alive.
            unsafe { queue.context.device.discard_completions(queue.handle, self.qpn) };
        }
    }
}

fn watcher(context: &Context, source: Arc<Source>) -> Watcher {
    let events = context.async_events.clone();
    Box::new(move |event| {
        let kind = match event {
            QpEvent::LastReceive => abi::IBV_EVENT_QP_LAST_WQE_REACHED,
            QpEvent::Async(AsyncEvent::FirstPacket) => verbs::IBV_EVENT_COMM_EST,
            QpEvent::Async(AsyncEvent::InvalidRequest) => verbs::IBV_EVENT_QP_REQ_ERR,
            QpEvent::Async(AsyncEvent::AccessViolation) => verbs::IBV_EVENT_QP_ACCESS_ERR,
            QpEvent::Async(_) => verbs::IBV_EVENT_QP_FATAL,
        };
        events.push(&source, kind);
    })
}

/// The capacity that a queue pair really gets. As on adapters, a request has room for at least one
/// buffer, and for as much inline data as its buffer list would take.
fn granted(mut wanted: Capacity, has_shared_queue: bool) -> Capacity {
    wanted.send_segments = wanted.send_segments.max(1);
    wanted.receive_segments = wanted.receive_segments.max(1);
    let room = wanted.send_segments.saturating_mul(size_of::<Segment>() as u32);
    wanted.inline_bytes = wanted.inline_bytes.max(room);
    if has_shared_queue {
        (wanted.receives, wanted.receive_segments) = (0, 0);
    }
    wanted
}

/// Creates a queue pair, and writes the granted capacity to `wanted`. The program's pointers must
/// be valid.
unsafe fn create(pd: Opaque, wanted: &mut QpInitAttr, builders: Builders) -> Result<Opaque> {
    let QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *wanted;
    supported(
        [verbs::IBV_QPT_RC, verbs::IBV_QPT_UD].contains(&qp_type),
        "queue pairs but RC and UD",
    )?;
    let (is_for_datagrams, source) = (qp_type == verbs::IBV_QPT_UD, Arc::<Source>::default());
    // SAFETY: the caller's promise, and the references keep each part alive.
    unsafe {
        let domain = Domain::share(pd)?;
        let context = &domain.context.clone();
        let queues = [
            CompletionQueue::share_in(context, send_cq)?,
            CompletionQueue::share_in(context, recv_cq)?,
        ];
        let shared = (!srq.is_null()).then(|| SharedQueue::share_in(context, srq)).transpose()?;
        let capacity = granted(cap, shared.is_some());
        let parts = QpInitAttributes {
            domain: **domain,
            completions: queues[0].handle,
            shared_receives: shared.as_ref().map(|queue| queue.handle),
            for_datagrams: is_for_datagrams,
            capacity,
        };
        let watcher = Some(watcher(context, source.clone()));
        let (handle, qpn) =
            context.device.create_queue_pair_with(&parts, queues[1].handle, watcher)?;
        context.add(Kind::QueuePair, handle);
        wanted.cap = capacity;

        let (qp_num, state) = (qpn.0, QpState::Reset.into());
        let qp_base = Qp {
            context: context.public(),
            qp_context,
            pd,
            send_cq,
            recv_cq,
            srq,
            handle: qp_num,
            qp_num,
            state,
            qp_type,
        };
        let public = QpEx {
            qp_base,
            mutex: Default::default(),
            comp_mask: 0,
            wr_id: 0,
            wr_flags: 0,
            builders,
        };
        let state = PairState {
            handle,
            qpn,
            is_for_datagrams,
            signals_all: sq_sig_all != 0,
            capacity,
            source: source.clone(),
            batch: Mutex::default(),
            queues,
            _other_parts: (domain, shared),
        };
        let queue_pair = QueuePair::create(context, public, state);
        source.set_object(queue_pair);
        Ok(queue_pair)
    }
}

/// `ibv_create_qp_ex`. The program's pointers must be valid.
pub unsafe fn create_extended(
    wanted: *mut WholeQpInitAttrEx,
    builders: Builders,
) -> Result<Opaque> {
    use abi::{
        IBV_QP_INIT_ATTR_CREATE_FLAGS as FLAGS, IBV_QP_INIT_ATTR_SEND_OPS_FLAGS as OPERATIONS,
    };
    require(!wanted.is_null(), "the attributes are null")?;
    // SAFETY: the caller's promise. Older programs have only the fields that their mask names.
    unsafe {
        let mask = (*wanted).comp_mask;
        supported(mask & !(IBV_QP_INIT_ATTR_PD | FLAGS | OPERATIONS) == 0, "XRC, TSO or RSS")?;
        supported(mask & FLAGS == 0 || (*wanted).create_flags == 0, "flags for a new queue pair")?;
        require(mask & IBV_QP_INIT_ATTR_PD != 0, "the attributes name no protection domain")?;
        let known =
            if (*wanted).qp_type == verbs::IBV_QPT_UD { UD_OPERATIONS } else { RC_OPERATIONS };
        let has_builders = mask & OPERATIONS != 0;
        supported(
            !has_builders || (*wanted).send_ops_flags & !known == 0,
            "such requests on this type of queue pair",
        )?;
        create(
            (*wanted).pd,
            &mut *wanted.cast(),
            if has_builders { builders } else { Builders::default() },
        )
    }
}

fn modify(queue_pair: &QueuePair, wanted: &QpAttr, mask: c_int) -> Result<()> {
    let sets = |bit| mask & bit != 0;
    supported(!sets(verbs::IBV_QP_STATE) || wanted.qp_state != abi::IBV_QPS_SQD, "state SQD")?;
    require(!sets(verbs::IBV_QP_TIMEOUT) || wanted.timeout < 32, "the timeout is above 31")?;
    require(
        !sets(verbs::IBV_QP_MIN_RNR_TIMER) || wanted.min_rnr_timer < 32,
        "the RNR timer is above 31",
    )?;
    if sets(verbs::IBV_QP_AV) {
        require_port(wanted.ah_attr.port_num)?;
    }
    let mut change = masked_attributes(wanted, mask & !abi::IBV_QP_CUR_STATE)
        .ok_or_else(|| Error::invalid("the mask names what a queue pair cannot change"))?;
    // Some programs pass 32 random bits as a PSN. Linux's `_ib_modify_qp` masks them too.
    for psn in [&mut change.send_psn, &mut change.receive_psn].into_iter().flatten() {
        psn.0 &= Psn::MASK;
    }
    // SAFETY: the queue pair is alive, and its `state` is ours to keep.
    unsafe {
        queue_pair.context.device.modify(queue_pair.handle, &change)?;
        if let Some(state) = change.state {
            (*queue_pair.public()).qp_base.state = state.into();
        }
    }
    if change.state == Some(QpState::Reset) {
        queue_pair.discard_completions();
    }
    Ok(())
}

/// Reads the arguments of a multicast attach or detach. The program's pointers must be valid.
unsafe fn attachment<'a>(
    queue_pair: Opaque,
    gid: *const Gid,
) -> Result<(&'a Context, Handle, ibcm::Gid)> {
    // SAFETY: the caller's promise.
    let (queue_pair, gid) = unsafe { (QueuePair::at(queue_pair)?, given("the GID", gid)?) };
    Ok((&queue_pair.context, queue_pair.handle, ibcm::Gid(gid.raw)))
}

verbs! {
    fn ibv_create_qp(domain: Opaque, wanted: *mut QpInitAttr) -> Opaque {
        // SAFETY: the program's promise.
        new_object("ibv_create_qp", || unsafe { create(domain, given_mut("the attributes", wanted)?, Builders::default()) })
    }

    fn ibv_qp_to_qp_ex(queue_pair: *mut QpEx) -> *mut QpEx {
        // SAFETY: the program's promise.
        let has_builders = !queue_pair.is_null() && unsafe { (*queue_pair).builders.wr_start } != 0;
        if has_builders { queue_pair } else { std::ptr::null_mut() }
    }

    fn ibv_modify_qp(queue_pair: Opaque, wanted: *const QpAttr, mask: c_int) -> c_int {
        // SAFETY: the program's promise.
        error_number("ibv_modify_qp", || unsafe { modify(QueuePair::at(queue_pair)?, given("the attributes", wanted)?, mask) })
    }

    fn ibv_query_qp(queue_pair: Opaque, out: *mut QpAttr, _mask: c_int, made_with: *mut QpInitAttr) -> c_int {
        // SAFETY: the program's promise, and the queue pair's `state` is ours to keep.
        error_number("ibv_query_qp", || unsafe {
            let queue_pair = QueuePair::at(queue_pair)?;
            let (out, made_with) = (given_mut("the attributes", out)?, given_mut("the initial attributes", made_with)?);
            let (found, _) = raw_attributes(&queue_pair.context.device.query(queue_pair.handle)?, 1);
            let (public, cap) = (&raw mut (*queue_pair.public()).qp_base, queue_pair.capacity);
            (*public).state = found.qp_state;
            *out = QpAttr { cur_qp_state: found.qp_state, cap, ..found };
            let Qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *public;
            *made_with = QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all: queue_pair.signals_all.into() };
            Ok(())
        })
    }

    fn ibv_destroy_qp(queue_pair: Opaque) -> c_int {
        const NAME: &str = "ibv_destroy_qp";
        let release = |queue_pair: &QueuePair| {
            // SAFETY: a later call with its number finds no queue pair, and fails.
            unsafe { queue_pair.context.destroy(Kind::QueuePair, queue_pair.handle) }?;
            queue_pair.discard_completions();
            queue_pair.context.async_events.discard(&queue_pair.source);
            queue_pair.source.await_acknowledgements(NAME);
            Ok(())
        };
        // SAFETY: the program's promise.
        unsafe { QueuePair::destroy(NAME, queue_pair, release) }
    }

    fn ibv_attach_mcast(queue_pair: Opaque, gid: *const Gid, _lid: u16) -> c_int {
        // SAFETY: the program's promise.
        error_number("ibv_attach_mcast", || unsafe {
            let (context, handle, gid) = attachment(queue_pair, gid)?;
            let mut attachments = context.attachments.lock();
            // A second attach succeeds and changes nothing, as in Linux's `ib_uverbs_attach_mcast`.
            if !attachments.contains(&(handle, gid)) {
                context.device.attach_group(handle, gid, Lid(0))?;
                attachments.insert((handle, gid));
            }
            Ok(())
        })
    }

    fn ibv_detach_mcast(queue_pair: Opaque, gid: *const Gid, _lid: u16) -> c_int {
        // SAFETY: the program's promise.
        error_number("ibv_detach_mcast", || unsafe {
            let (context, handle, gid) = attachment(queue_pair, gid)?;
            let mut attachments = context.attachments.lock();
            context.device.detach_group(handle, gid, Lid(0))?;
            attachments.remove(&(handle, gid));
            Ok(())
        })
    }
}
