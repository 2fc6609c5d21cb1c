//! An `rdma_cm_id`, from its making to its end.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ibcm::cm::{Id, IdKind, IdState, QpType};
use ibcm::mad::cm::Ece;
use ibcm::{Address, PortSpace};
use ibcm_datapath::verbs::abi::{IBV_QPT_RC, IBV_QPT_UD, QpInitAttr};
use ibcm_sys::{Condvar, Mutex};

use crate::abi::{self, CmId, EventChannel, Opaque, SaPathRec};
use crate::channels::Channel;
use crate::devices::Device;
use crate::entry::{enter, given, given_mut, status};
use crate::events::{self, event_name};
use crate::fault::{Fault, Outcome, require};
use crate::groups::Membership;
use crate::library::Library;

/// A wait for an acknowledgement is often over at once, and is logged only after this.
const SUSPICIOUS_WAIT: Duration = Duration::from_secs(1);

#[repr(C)]
pub struct Identifier {
    pub public: CmId,
    pub id: Id,
    pub library: &'static Library,
    pub device: OnceLock<Arc<Device>>,
    pub state: Mutex<State>,
    pub acknowledged: Condvar,
}

// SAFETY: the public fields are the program's to guard, as with rdma-core's library. The pointers in
// the state are only handed back to it, or to libibverbs, which any thread may call.
unsafe impl Send for Identifier {}
// SAFETY: as above.
unsafe impl Sync for Identifier {}

pub struct State {
    pub channel: Arc<Channel>,
    /// The channel is its own, and its calls wait for their events.
    pub is_synchronous: bool,
    pub is_destroyed: bool,
    /// The events that the program holds, and how many it has ever been given.
    pub unacknowledged: Vec<Unacknowledged>,
    pub reported: u64,
    /// The queue pair that we have moved to INIT, with the port and the P_Key index that it got.
    pub initialised: Option<(usize, Option<u8>, Option<u16>)>,
    pub our_ece: Ece,
    pub their_ece: Ece,
    pub groups: HashMap<Address, Membership>,
    /// What `route.path_rec` points to.
    pub path: Option<Box<SaPathRec>>,
    /// For an endpoint that listens: the queue pair of each request.
    pub template: Option<QpInitAttr>,
    /// For one that connects: what precedes its private data.
    pub preface: Vec<u8>,
}

pub struct Unacknowledged {
    /// How many had been reported before it.
    pub serial: u64,
    pub kind: u32,
    /// The group that it is about, and which of the joins of that.
    pub join: Option<(Address, usize)>,
}

fn kind(space: u32, qp_type: u32) -> Outcome<IdKind> {
    let known = [abi::RDMA_PS_TCP, abi::RDMA_PS_UDP, abi::RDMA_PS_IPOIB, abi::RDMA_PS_IB];
    require(known.contains(&space), "there is no such port space")?;
    let usual = IdKind::from(PortSpace::from(space as u16));
    let qp_type = match qp_type {
        _ if space != abi::RDMA_PS_IB => usual.qp_type,
        IBV_QPT_UD => QpType::Datagram,
        abi::IBV_QPT_UC => QpType::Unreliable,
        abi::IBV_QPT_XRC_SEND => QpType::XrcInitiator,
        abi::IBV_QPT_XRC_RECV => QpType::XrcTarget,
        _ => QpType::Reliable,
    };
    Ok(IdKind { qp_type, ..usual })
}

impl Identifier {
    /// With no channel it is synchronous.
    pub fn create(
        channel: Option<Arc<Channel>>,
        context: Opaque,
        space: u32,
        qp_type: u32,
    ) -> Outcome<Arc<Self>> {
        let is_synchronous = channel.is_none();
        let channel = channel.map_or_else(Channel::new, Ok)?;
        let id = channel.events.create_id_of(kind(space, qp_type)?)?;
        // C has no event for one, and the program's queue pair would not get the path.
        id.configure(|options| options.refuses_alternates = true)?;
        Ok(Self::adopt(id, channel, is_synchronous, context, space, qp_type))
    }

    /// The library's table keeps it until [`destroy`](Self::destroy).
    pub fn adopt(
        id: Id,
        channel: Arc<Channel>,
        is_synchronous: bool,
        context: Opaque,
        space: u32,
        qp_type: u32,
    ) -> Arc<Self> {
        let public = CmId {
            channel: channel.as_the_program_has_it().into(),
            context: context.into(),
            ps: space.into(),
            qp_type: qp_type.into(),
            ..CmId::default()
        };
        let library = channel.library;
        let state = State {
            channel,
            is_synchronous,
            is_destroyed: false,
            unacknowledged: Vec::new(),
            reported: 0,
            initialised: None,
            our_ece: Ece::default(),
            their_ece: Ece::default(),
            groups: HashMap::new(),
            path: None,
            template: None,
            preface: Vec::new(),
        };
        let (device, acknowledged) = Default::default();
        let new =
            Arc::new(Self { public, id, library, device, state: Mutex::new(state), acknowledged });
        library.identifiers.lock().insert(new.id.key(), new.clone());
        new
    }

    /// The one that a program's pointer stands for. See the crate's promise.
    pub unsafe fn at<'a>(id: *const CmId) -> Outcome<&'a Self> {
        // SAFETY: each `CmId` that a program has is the start of one of us.
        let identifier: &Self = unsafe { given("the ID", id.cast()) }?;
        identifier.library.require_own().map(|()| identifier)
    }

    /// Whether it is the parent process's, whose queues and locks a child must leave alone.
    pub unsafe fn is_inherited(id: *const CmId) -> bool {
        // SAFETY: as above.
        unsafe { id.cast::<Self>().as_ref() }.is_some_and(|it| it.library.stack.is_inherited())
    }

    pub fn pointer(self: &Arc<Self>) -> *const CmId {
        Arc::as_ptr(self).cast()
    }

    pub fn channel(&self) -> Arc<Channel> {
        self.state.lock().channel.clone()
    }

    pub fn space(&self) -> PortSpace {
        PortSpace::from(self.public.ps.get() as u16)
    }

    pub fn is_for_datagrams(&self) -> bool {
        self.public.qp_type.get() == IBV_QPT_UD
    }

    pub fn device(&self) -> Outcome<&Device> {
        self.device.get().map(|device| &**device).ok_or_else(|| {
            Fault::invalid("the ID has no device yet; bind it, or resolve an address")
        })
    }

    /// Once its device has gone, that is the cause of any failure.
    fn run(&self, call: impl FnOnce(&Self) -> Outcome<()>) -> Outcome<()> {
        call(self).map_err(|fault| match self.id.state() {
            IdState::Removed => Fault::new(libc::ENODEV, ibcm::PortError::DeviceRemoved),
            _ => fault,
        })
    }

    /// Acknowledges the event of its latest synchronous call.
    pub fn drop_event(&self) {
        let event = self.public.event.take();
        // SAFETY: it is one of ours, which the program leaves to us.
        (!event.is_null()).then(|| unsafe { events::acknowledge(event) });
    }

    pub fn await_acknowledgements(&self, name: &str, counts: impl Fn(&Unacknowledged) -> bool) {
        let awaited =
            |state: &State| state.unacknowledged.iter().find(|it| counts(it)).map(|it| it.kind);
        let mut state = self.state.lock();
        let suspicious = Some(Instant::now() + SUSPICIOUS_WAIT);
        while awaited(&state).is_some() && self.acknowledged.wait(&mut state, suspicious) {}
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

    /// Returns the table's share, which may be the last.
    pub fn destroy(&self) -> Option<Arc<Self>> {
        self.state.lock().is_destroyed = true;
        self.id.destroy();
        self.drop_event();
        self.await_acknowledgements("rdma_destroy_id", |_| true);
        self.library.identifiers.lock().remove(&self.id.key())
    }

    /// With no channel it becomes synchronous. It waits for the events that the old one has given.
    fn migrate(&self, to: Option<Arc<Channel>>) -> Outcome<()> {
        let (was_synchronous, is_synchronous) = (self.state.lock().is_synchronous, to.is_none());
        require(!(was_synchronous && is_synchronous), "the ID is synchronous already")?;
        let to = to.map_or_else(Channel::new, Ok)?;
        was_synchronous.then(|| self.drop_event());
        // Held, as the move itself may wake a reader of the new channel.
        let mut state = self.state.lock();
        self.id.migrate(&to.events)?;
        self.public.channel.set(to.as_the_program_has_it());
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

    /// Ends a call: on a synchronous ID, with the event that it leads to.
    pub fn complete(&self, name: &'static str) -> c_int {
        let is_synchronous = self.state.lock().is_synchronous;
        if !is_synchronous {
            return 0;
        }
        let Some(event) = self.await_event(name) else { return -1 };
        self.public.event.set(event);
        // SAFETY: it is not acknowledged yet.
        status(name, || events::outcome(unsafe { &*event }))
    }
}

/// Runs the body of a function that takes an ID. See the crate's promise.
pub unsafe fn with(
    name: &str,
    id: *const CmId,
    body: impl FnOnce(&Identifier) -> Outcome<()>,
) -> c_int {
    // SAFETY: the caller's promise.
    status(name, || unsafe { Identifier::at(id) }?.run(body))
}

/// Likewise, for one whose outcome is an event.
pub unsafe fn start(
    name: &'static str,
    id: *const CmId,
    body: impl FnOnce(&Identifier) -> Outcome<()>,
) -> c_int {
    // Once the call is made, another thread may take its event and destroy the ID.
    let started = enter(name, || {
        // SAFETY: the caller's promise.
        let identifier = unsafe { Identifier::at(id) }?;
        let is_synchronous = identifier.state.lock().is_synchronous;
        // SAFETY: the table has a share of it.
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
            let (channel, id) = unsafe { (Channel::share(channel)?, given_mut("the ID's place", id)?) };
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
