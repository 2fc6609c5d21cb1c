//! `ibv_get_async_event` and `ibv_ack_async_event`. Queue pairs, completion queues and shared
//! receive queues push their events to their context's `Events`, and these calls hand them out.

use std::ffi::c_int;

use ibcm_datapath::verbs::abi::{self as verbs, AsyncEvent, EventElement};

use super::abi::IBV_EVENT_SRQ_LIMIT_REACHED;
use super::completions::CompletionQueue;
use super::context::Context;
use super::events::Events;
use super::queue_pair::QueuePair;
use super::shared_receives::SharedQueue;
use crate::entry::{enter, given};
use crate::error::require;

verbs! {
    fn ibv_get_async_event(context: *mut verbs::Context, out: *mut AsyncEvent) -> c_int {
        let event = Events::next("ibv_get_async_event", || {
            require(!out.is_null(), "the place for the event is null")?;
            // SAFETY: the program's promise.
            Ok(&unsafe { Context::at(context) }?.async_events)
        });
        let Some((object, event_type)) = event else { return -1 };
        // SAFETY: it was checked.
        unsafe { out.write(AsyncEvent { element: EventElement { cq: object }, event_type }) };
        0
    }

    fn ibv_ack_async_event(event: *const AsyncEvent) {
        // SAFETY: the program has it from `ibv_get_async_event`, so its object is still there.
        enter("ibv_ack_async_event", || unsafe {
            let AsyncEvent { element, event_type } = given("the event", event)?;
            let source = match *event_type {
                verbs::IBV_EVENT_CQ_ERR => &CompletionQueue::at(element.cq)?.source,
                IBV_EVENT_SRQ_LIMIT_REACHED => &SharedQueue::at(element.cq)?.source,
                _ => &QueuePair::at(element.cq)?.source,
            };
            source.acknowledge(1);
            Ok(())
        });
    }
}
