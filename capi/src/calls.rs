//! The common frame of calls on an ID. Exported functions run their bodies through `with`, or
//! through `start` if the outcome is an event, which a synchronous ID then waits for. This module
//! also exports the calls that create, migrate and destroy an ID.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Instant;

use ibcm::cm::IdState;
use ibcm_datapath::verbs::abi::{IBV_QPT_RC, IBV_QPT_UD};

use crate::abi::{self, CmId, EventChannel, Opaque};
use crate::channel::Channel;
use crate::entry::{ACK_WARNING_DELAY, enter, given_mut, status};
use crate::error::{Error, Result, require};
use crate::event::{self, event_name};
use crate::identifier::{Identifier, State, Unacknowledged, identifiers};

impl Identifier {
    /// Runs a call on this ID. If the ID's device has been removed, any failure becomes `ENODEV`.
    fn run(&self, call: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        call(self).map_err(|error| match self.id.state() {
            IdState::Removed => Error::new(libc::ENODEV, ibcm::PortError::DeviceRemoved),
            _ => error,
        })
    }

    /// Acknowledges the event in `id->event`, which the latest synchronous call left there.
    pub fn drop_event(&self) {
        let event = self.public.event.take();
        if !event.is_null() {
            // SAFETY: it is one of ours, which the program leaves to us.
            unsafe { event::acknowledge(event) };
        }
    }

    /// Waits until the program has acknowledged every event of this ID that `counts` selects. A
    /// long wait is logged, since it usually means a missing `rdma_ack_cm_event`.
    pub fn await_acknowledgements(&self, name: &str, counts: impl Fn(&Unacknowledged) -> bool) {
        let awaited =
            |state: &State| state.unacknowledged.iter().find(|it| counts(it)).map(|it| it.kind);
        let mut state = self.state.lock();
        if awaited(&state).is_none() {
            return;
        }
        let warn_at = Some(Instant::now() + ACK_WARNING_DELAY);
        while awaited(&state).is_some() && self.acknowledged.wait(&mut state, warn_at) {}
        if let Some(kind) = awaited(&state) {
            let (id, event) = (&raw const self.public, event_name(kind).to_string_lossy());
            tracing::warn!(
                "{name} waits for rdma_ack_cm_event: the ID {id:p} has a {event} that the program still holds"
            );
        }
        while awaited(&state).is_some() {
            self.acknowledged.wait(&mut state, None);
        }
    }

    /// Destroys the ID, and waits until its events are acknowledged. Returns the ID table's
    /// reference, which may be the last, so that `self` outlives this call.
    pub fn destroy(&self) -> Option<Arc<Self>> {
        self.state.lock().is_destroyed = true;
        self.id.destroy();
        self.state.lock().names.clear();
        self.drop_event();
        self.await_acknowledgements("rdma_destroy_id", |_| true);
        identifiers().lock().remove(&self.id.key())
    }

    /// Moves the ID to another channel, or makes it synchronous if `to` is `None`. Like rdma-core's
    /// `rdma_migrate_id`, it waits until the events from the old channel are acknowledged.
    fn migrate(&self, to: Option<Arc<Channel>>) -> Result<()> {
        let (was_synchronous, is_synchronous) = (self.state.lock().is_synchronous, to.is_none());
        require(!(was_synchronous && is_synchronous), "the ID is synchronous already")?;
        let to = to.map_or_else(Channel::new, Ok)?;
        if was_synchronous {
            self.drop_event();
        }
        // Hold the lock during the move, which may itself wake a reader of the new channel.
        let mut state = self.state.lock();
        self.id.migrate(&to.events)?;
        self.public.channel.set(to.public_pointer());
        (state.channel, state.is_synchronous) = (to, is_synchronous);
        let reported = state.reported;
        drop(state);
        self.await_acknowledgements("rdma_migrate_id", |event| event.serial < reported);
        Ok(())
    }

    /// Waits for an event on a synchronous ID's channel. Its last one is acknowledged first.
    pub fn await_event(&self, name: &'static str) -> Option<*mut abi::CmEvent> {
        enter(name, || {
            self.drop_event();
            Ok(())
        })?;
        // SAFETY: the channel is the ID's own, and is there when the program makes a call on that.
        unsafe { Channel::next_event(self.public.channel.get(), name) }
    }

    /// Finishes a call. A synchronous ID waits for the resulting event and returns its outcome, as
    /// in rdma-core's `ucma_complete`. Any other ID returns 0 at once.
    pub fn complete(&self, name: &'static str) -> c_int {
        let is_synchronous = self.state.lock().is_synchronous;
        if !is_synchronous {
            return 0;
        }
        let Some(event) = self.await_event(name) else { return -1 };
        self.public.event.set(event);
        // SAFETY: it is not acknowledged yet.
        status(name, || event::outcome(unsafe { &*event }))
    }
}

/// Runs the body of a function that takes an ID. The program's pointers must be valid.
pub unsafe fn with(
    name: &str,
    id: *const CmId,
    body: impl FnOnce(&Identifier) -> Result<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    status(name, || unsafe { Identifier::at(id) }?.run(body))
}

/// Runs the body of a function that takes an ID, and whose outcome is an event.
pub unsafe fn start(
    name: &'static str,
    id: *const CmId,
    body: impl FnOnce(&Identifier) -> Result<()>,
) -> c_int {
    // Once the call is made, another thread may take its event and destroy the ID. So we hold a
    // reference of our own during the call.
    let started = enter(name, || {
        // SAFETY: the caller's promise.
        let identifier = unsafe { Identifier::at(id) }?;
        let is_synchronous = identifier.state.lock().is_synchronous;
        // SAFETY: the table has a reference to it.
        let _kept = unsafe {
            Arc::increment_strong_count(id.cast::<Identifier>());
            Arc::from_raw(id.cast::<Identifier>())
        };
        identifier.run(body).map(|()| is_synchronous.then_some(identifier))
    });
    started.map_or(-1, |waiting| waiting.map_or(0, |identifier| identifier.complete(name)))
}

export! { "1.0"
    fn rdma_create_id(channel: *const EventChannel, id: *mut *const CmId, context: Opaque, space: u32) -> c_int {
        status("rdma_create_id", || {
            // SAFETY: the program's promise.
            let (channel, id) = unsafe { (Channel::share(channel)?, given_mut("the ID's address", id)?) };
            let is_for_datagrams = [abi::RDMA_PS_UDP, abi::RDMA_PS_IPOIB].contains(&space);
            let qp_type = if is_for_datagrams { IBV_QPT_UD } else { IBV_QPT_RC };
            *id = Identifier::create(channel, context, space, qp_type)?.pointer();
            Ok(())
        })
    }

    fn rdma_destroy_id(id: *const CmId) -> c_int {
        // SAFETY: the program's promise.
        status("rdma_destroy_id", || unsafe {
            if Identifier::is_inherited(id) { Ok(()) } else { Identifier::at(id).map(Identifier::destroy).map(drop) }
        })
    }

    fn rdma_migrate_id(id: *const CmId, channel: *const EventChannel) -> c_int {
        // SAFETY: the program's promise.
        unsafe { with("rdma_migrate_id", id, |identifier| identifier.migrate(Channel::share(channel)?)) }
    }
}
