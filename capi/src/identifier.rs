//! An `rdma_cm_id`. `Identifier` starts with the C structure, so a program's pointer leads straight
//! to it, and adds the stack's `Id` and our own state. This module creates one; the modules with
//! the exported functions add its other methods.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use ibcm::cm::{Id, IdKey, IdKind, QpType};
use ibcm::mad::cm::Ece;
use ibcm::{Address, Group, PortSpace};
use ibcm_datapath::verbs::abi::{IBV_QPT_UD, QpInitAttr};
use ibcm_sys::{Condvar, Mutex, PerProcess};

use crate::abi::{self, CmId, Opaque, SaPathRec};
use crate::addrinfo::AddrinfoList;
use crate::channel::Channel;
use crate::devices::Device;
use crate::entry::given;
use crate::error::{Error, Result, require};
use crate::library::Library;
use crate::socket_names::HeldName;

/// Every ID that the program has. A child of `fork` starts with none.
pub fn identifiers() -> &'static Mutex<HashMap<IdKey, Arc<Identifier>>> {
    static IDENTIFIERS: PerProcess<Mutex<HashMap<IdKey, Arc<Identifier>>>> = PerProcess::new();
    IDENTIFIERS.get_or_init(Mutex::default)
}

#[repr(C)]
pub struct Identifier {
    pub public: CmId,
    pub id: Id,
    pub library: &'static Library,
    pub device: OnceLock<Arc<Device>>,
    pub state: Mutex<State>,
    pub acknowledged: Condvar,
    /// Held while we use `public.qp`. It is taken after `state`, if both are.
    pub using_qp: Mutex<()>,
}

// SAFETY: the public fields are the program's to guard, as with rdma-core's library. The pointers
// in the state are only handed back to it, or to libibverbs, which any thread may call.
unsafe impl Send for Identifier {}
// SAFETY: the reasons for `Send` hold for shared use too.
unsafe impl Sync for Identifier {}

pub struct State {
    pub channel: Arc<Channel>,
    /// Whether the ID has a private channel, and its calls wait for their events.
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
    /// For a listening endpoint: the attributes of the queue pair that each request gets.
    pub template: Option<QpInitAttr>,
    /// For a connecting endpoint: the `ai_connect` bytes, which precede its private data.
    pub private_data_prefix: Vec<u8>,
    /// The addresses that the program gave, where those stand for soft devices.
    pub local_alias: Option<Address>,
    pub peer_alias: Option<Address>,
    /// The socket names that tell the host's other processes about this ID's port.
    pub names: Vec<HeldName>,
    /// On loopback, the number by which the process at the other end is watched.
    pub peer_process: Option<u64>,
    /// The answer to `rdma_resolve_addrinfo`, until the program takes it.
    pub addrinfo: Option<AddrinfoList>,
}

/// A program may join one group several times. Each join has its event, and needs its leave.
pub struct Membership {
    /// The program's context pointer for each join, oldest first.
    pub contexts: Vec<Opaque>,
    /// How many of the latest joins have not had their events yet.
    pub unreported: usize,
    pub send_only: bool,
    /// The group's parameters at the time when we attached the queue pair.
    pub attached: Option<Group>,
}

/// An event that the program has read and not yet acknowledged.
pub struct Unacknowledged {
    /// How many events of the ID had been reported before this one.
    pub serial: u64,
    pub kind: u32,
    /// For a multicast event: the group, and the index of the join.
    pub join: Option<(Address, usize)>,
}

fn kind(space: u32, qp_type: u32) -> Result<IdKind> {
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
    /// Creates an ID, which is synchronous if there is no channel.
    pub fn create(
        channel: Option<Arc<Channel>>,
        context: Opaque,
        space: u32,
        qp_type: u32,
    ) -> Result<Arc<Self>> {
        let is_synchronous = channel.is_none();
        let channel = channel.map_or_else(Channel::new, Ok)?;
        let id = channel.events.create_id_of(kind(space, qp_type)?)?;
        id.configure(|options| {
            // C programs expect Linux's pause of 655 ms after an RNR NAK.
            options.rnr_timer = ibcm::mad::RnrTimer::from_code(0);
            // librdmacm has no event for an alternate path, so the program's queue pair would never
            // get it.
            options.refuses_alternates = true;
        })?;
        Ok(Self::adopt(id, channel, is_synchronous, context, space, qp_type))
    }

    /// Wraps one of the stack's IDs. The table of IDs keeps the result until
    /// [`destroy`](Self::destroy).
    pub fn adopt(
        id: Id,
        channel: Arc<Channel>,
        is_synchronous: bool,
        context: Opaque,
        space: u32,
        qp_type: u32,
    ) -> Arc<Self> {
        let public = CmId {
            channel: channel.public_pointer().into(),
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
            groups: HashMap::default(),
            path: None,
            template: None,
            private_data_prefix: Vec::new(),
            local_alias: None,
            peer_alias: None,
            names: Vec::new(),
            peer_process: None,
            addrinfo: None,
        };
        let (device, acknowledged, using_qp) = Default::default();
        let new = Arc::new(Self {
            public,
            id,
            library,
            device,
            state: Mutex::new(state),
            acknowledged,
            using_qp,
        });
        identifiers().lock().insert(new.id.key(), new.clone());
        new
    }

    /// The ID behind a program's pointer. Fails if it is null or inherited. The program's pointers
    /// must be valid.
    pub unsafe fn at<'a>(id: *const CmId) -> Result<&'a Self> {
        // SAFETY: each `CmId` that a program has is the start of an `Identifier`.
        let identifier: &Self = unsafe { given("the ID", id.cast()) }?;
        identifier.library.require_own().map(|()| identifier)
    }

    /// Whether the ID belongs to the parent process. A child of `fork` must not touch its queues
    /// and locks.
    pub unsafe fn is_inherited(id: *const CmId) -> bool {
        // SAFETY: each `CmId` that a program has is the start of an `Identifier`.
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

    pub fn device(&self) -> Result<&Device> {
        self.device.get().map(|device| &**device).ok_or_else(|| {
            Error::invalid("the ID has no device yet; bind it, or resolve an address")
        })
    }
}
