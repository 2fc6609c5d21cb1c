//! Creates and destroys the soft device's completion queues and completion channels, and delivers
//! their events. The completions themselves stay in the device, and `polling` reads them.

use std::ffi::{c_int, c_uint};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::SeqCst;

use ibcm_datapath::backend::{Backend, Handle, Object as Kind, WorkCompletion};
use ibcm_datapath::verbs::abi::{self as verbs, CompChannel};
use ibcm_softroce::CqEvent;
use ibcm_sys::Mutex;

use super::abi::{self, CqEx, CqInitAttrEx};
use super::context::Context;
use super::events::{Events, Source};
use super::object::{Object, error_number, new_object, supported};
use crate::abi::Opaque;
use crate::entry::{enter, given};
use crate::error::{Result, require};

type Channel = Object<CompChannel, Arc<Events>>;
pub type CompletionQueue = Object<CqEx, QueueState>;

pub struct QueueState {
    pub handle: Handle,
    channel: Option<Arc<Channel>>,
    pub source: Arc<Source>,
    /// The completion that the extended poll is at. It is locked from `ibv_start_poll` to
    /// `ibv_end_poll`.
    pub current: Mutex<WorkCompletion>,
}

/// Updates a channel's `refcnt`, from which programs read how many queues use the channel.
fn count_queues(channel: &Option<Arc<Channel>>, change: c_int) {
    if let Some(channel) = channel {
        // SAFETY: the channel is alive, and we change the field only here.
        unsafe { AtomicI32::from_ptr(&raw mut (*channel.public()).refcnt) }
            .fetch_add(change, SeqCst);
    }
}

/// The size that a queue really gets. rdma-core's mlx5 provider rounds it up to one below a power
/// of two, and programs rely on the extra room.
fn granted(context: &Context, entries: u32) -> Result<u32> {
    let most = context.device.limits().completions;
    require((1..=most).contains(&entries), "the size is not from 1 to max_cqe")?;
    Ok(((entries + 1).next_power_of_two() - 1).min(most))
}

/// Creates a completion queue. `readers` has the functions of the extended poll, or none for a
/// plain queue. The program's pointers must be valid.
unsafe fn create(
    public: *mut verbs::Context,
    wanted: &CqInitAttrEx,
    readers: CqEx,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let (context, channel) = unsafe {
        let context = Context::share(public)?;
        let channel =
            (!wanted.channel.is_null()).then(|| Channel::share_in(&context, wanted.channel));
        (context, channel.transpose()?)
    };
    require(wanted.comp_vector == 0, "the soft device has only completion vector 0")?;
    let (entries, source) = (granted(&context, wanted.cqe)?, Arc::<Source>::default());
    let notifications = channel.as_ref().map(|channel| Arc::<Events>::clone(channel));
    let (about, async_events) = (source.clone(), context.async_events.clone());
    let handle = context.device.create_notifying_queue(entries, move |event| match event {
        CqEvent::Completion => notifications.iter().for_each(|events| events.push(&about, 0)),
        CqEvent::Overrun => {
            tracing::warn!("a completion queue has overrun, and takes no more completions");
            async_events.push(&about, verbs::IBV_EVENT_CQ_ERR);
        }
    })?;
    context.add(Kind::CompletionQueue, handle);
    count_queues(&channel, 1);
    let (cq_context, cqe) = (wanted.cq_context, entries as c_int);
    let public =
        CqEx { context: public, channel: wanted.channel.cast(), cq_context, cqe, ..readers };
    let state = QueueState { handle, channel, source: source.clone(), current: Mutex::default() };
    let queue = CompletionQueue::create(&context, public, state);
    source.set_object(queue);
    Ok(queue)
}

/// `ibv_create_cq_ex`. The program's pointers must be valid.
pub unsafe fn create_extended(
    context: *mut verbs::Context,
    wanted: *const CqInitAttrEx,
    readers: CqEx,
) -> Result<Opaque> {
    // SAFETY: the caller's promise.
    let wanted = unsafe { given("the attributes", wanted) }?;
    supported(
        wanted.wc_flags & !abi::IBV_WC_STANDARD_FLAGS == 0,
        "time stamps, VLANs or tags in its completions",
    )?;
    supported(wanted.comp_mask & !abi::IBV_CQ_INIT_ATTR_MASK_FLAGS == 0, "parent domains")?;
    let is_plain =
        wanted.comp_mask == 0 || wanted.flags & !abi::IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0;
    supported(is_plain, "completion queues that ignore an overrun")?;
    // SAFETY: the caller's promise.
    unsafe { create(context, wanted, readers) }
}

verbs! {
    fn ibv_create_comp_channel(public: *mut verbs::Context) -> Opaque {
        new_object("ibv_create_comp_channel", || {
            // SAFETY: the program's promise.
            let (context, events) = (unsafe { Context::share(public) }?, Events::new()?);
            Ok(Channel::create(&context, CompChannel { context: public, fd: events.descriptor(), refcnt: 0 }, events))
        })
    }

    fn ibv_destroy_comp_channel(channel: Opaque) -> c_int {
        // SAFETY: the program's promise.
        unsafe { Channel::destroy("ibv_destroy_comp_channel", channel, |_| Ok(())) }
    }

    fn ibv_create_cq(context: *mut verbs::Context, cqe: u32, cq_context: Opaque, channel: Opaque, comp_vector: u32) -> Opaque {
        let wanted = CqInitAttrEx { cqe, cq_context, channel, comp_vector, wc_flags: 0, comp_mask: 0, flags: 0 };
        // SAFETY: the program's promise.
        new_object("ibv_create_cq", || unsafe { create(context, &wanted, CqEx::default()) })
    }

    fn ibv_resize_cq(queue: Opaque, entries: u32) -> c_int {
        // SAFETY: the program's promise.
        error_number("ibv_resize_cq", || unsafe {
            let queue = CompletionQueue::at(queue)?;
            let entries = granted(&queue.context, entries)?;
            queue.context.device.resize_completion_queue(queue.handle, entries)?;
            (*queue.public()).cqe = entries as c_int;
            Ok(())
        })
    }

    fn ibv_destroy_cq(queue: Opaque) -> c_int {
        const NAME: &str = "ibv_destroy_cq";
        let release = |queue: &CompletionQueue| {
            queue.context.async_events.discard(&queue.source);
            queue.channel.iter().for_each(|channel| channel.discard(&queue.source));
            // The thread that holds an event may still poll.
            queue.source.await_acknowledgements(NAME);
            count_queues(&queue.channel, -1);
            // SAFETY: no queue pair has it.
            unsafe { queue.context.destroy(Kind::CompletionQueue, queue.handle) }
        };
        // SAFETY: the program's promise.
        unsafe { CompletionQueue::destroy(NAME, queue, release) }
    }

    fn ibv_get_cq_event(channel: Opaque, queue: *mut Opaque, context: *mut Opaque) -> c_int {
        let event = Events::next("ibv_get_cq_event", || {
            require(!queue.is_null() && !context.is_null(), "a place for the answer is null")?;
            // SAFETY: the program's promise.
            Ok(&**unsafe { Channel::at(channel) }?)
        });
        let Some((notified, _)) = event else { return -1 };
        // SAFETY: both places were checked, and the queue lasts until its event is acknowledged.
        unsafe { (*queue, *context) = (notified, (*notified.cast::<CqEx>()).cq_context) };
        0
    }

    fn ibv_ack_cq_events(queue: Opaque, count: c_uint) {
        // SAFETY: the program's promise.
        enter("ibv_ack_cq_events", || unsafe { CompletionQueue::at(queue) }.map(|it| it.source.acknowledge(count)));
    }
}
