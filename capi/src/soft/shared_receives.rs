//! Creates, modifies, queries and destroys the soft device's shared receive queues. Only a queue's
//! limit can be modified, and not its size. `posting` posts the receives.

use std::ffi::c_int;
use std::sync::Arc;

use ibcm_datapath::backend::{Backend, Handle, Object as Kind};
use ibcm_datapath::verbs::abi::SrqInitAttr;

use super::abi::{self, Srq, SrqAttr};
use super::events::Source;
use super::memory::Domain;
use super::object::{Object, error_number, new_object, supported};
use crate::abi::Opaque;
use crate::entry::{given, given_mut};
use crate::error::require;

pub type SharedQueue = Object<Srq, SharedState>;

pub struct SharedState {
    pub handle: Handle,
    pub source: Arc<Source>,
    max_wr: u32,
    max_sge: u32,
    _domain: Arc<Domain>,
}

verbs! {
    fn ibv_create_srq(pd: Opaque, wanted: *mut SrqInitAttr) -> Opaque {
        // SAFETY: the program's promise, and the reference keeps the domain alive.
        new_object("ibv_create_srq", || unsafe {
            let (domain, wanted) = (Domain::share(pd)?, given_mut("the attributes", wanted)?);
            wanted.max_sge = wanted.max_sge.max(1);
            let (context, &mut SrqInitAttr { srq_context, max_wr, max_sge, .. }) = (&domain.context.clone(), wanted);
            let handle = context.device.create_shared_queue(**domain, max_wr, max_sge)?;
            context.add(Kind::SharedReceiveQueue, handle);
            let public = Srq { context: context.public(), srq_context, pd, handle: handle.0 as u32, mutex: Default::default() };
            let source = Arc::<Source>::default();
            let state = SharedState { handle, source: source.clone(), max_wr, max_sge, _domain: domain };
            let queue = SharedQueue::create(context, public, state);
            source.set_object(queue);
            Ok(queue)
        })
    }

    fn ibv_modify_srq(queue: Opaque, wanted: *const SrqAttr, mask: c_int) -> c_int {
        error_number("ibv_modify_srq", || {
            // SAFETY: the program's promise.
            let (queue, wanted) = unsafe { (SharedQueue::at(queue)?, given("the attributes", wanted)?) };
            supported(mask & abi::IBV_SRQ_MAX_WR == 0, "shared receive queues that change their size")?;
            if mask & abi::IBV_SRQ_LIMIT == 0 {
                return Ok(());
            }
            require(wanted.srq_limit <= queue.max_wr, "the limit is above the queue's size")?;
            let (events, source) = (queue.context.async_events.clone(), queue.source.clone());
            let report = move || events.push(&source, abi::IBV_EVENT_SRQ_LIMIT_REACHED);
            Ok(queue.context.device.set_shared_limit(queue.handle, wanted.srq_limit, report)?)
        })
    }

    fn ibv_query_srq(queue: Opaque, out: *mut SrqAttr) -> c_int {
        error_number("ibv_query_srq", || {
            // SAFETY: the program's promise.
            let (queue, out) = unsafe { (SharedQueue::at(queue)?, given_mut("the attributes", out)?) };
            let srq_limit = queue.context.device.shared_limit(queue.handle)?;
            *out = SrqAttr { max_wr: queue.max_wr, max_sge: queue.max_sge, srq_limit };
            Ok(())
        })
    }

    fn ibv_destroy_srq(queue: Opaque) -> c_int {
        const NAME: &str = "ibv_destroy_srq";
        let release = |queue: &SharedQueue| {
            queue.context.async_events.discard(&queue.source);
            queue.source.await_acknowledgements(NAME);
            // SAFETY: no queue pair has it.
            unsafe { queue.context.destroy(Kind::SharedReceiveQueue, queue.handle) }
        };
        // SAFETY: the program's promise.
        unsafe { SharedQueue::destroy(NAME, queue, release) }
    }
}
