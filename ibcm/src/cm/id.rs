//! An ID, and the events that it gets. An `Id` is only a key into the runtime's table of IDs. The
//! other files of this module add its methods, step by step.

use std::fmt;
use std::sync::Arc;

use ibcm_cm_core::id::{ChannelKey, IdKey, IdKind, IdOptions, IdState};
use ibcm_sys::Mutex;

use super::queue::EventQueue;
use crate::runtime::{FoundService, Runtime};
use crate::{Address, ConnParams, Error, Group, Rejection, Result, Stack};

/// One end of a connection, or a listener: an `rdma_cm_id`, and what a socket is to TCP.
///
/// Dropping it cancels its work, flushes its queue pair and tells the peer, and never waits.
///
/// The [module's example](crate::cm#example) takes two IDs through a handshake.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// use ibcm::cm::IdState;
///
/// let stack = ibcm::Stack::on("soft")?;
/// let channel = stack.event_channel();
/// let id = channel.create_id()?;
/// id.bind((stack.addresses()[0], 0))?;
/// id.listen(8)?;
/// assert_eq!(id.state(), IdState::Listening);
/// assert_ne!(id.local_address().unwrap().port(), 0);
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// A call that does not fit the ID's [state](Self::state) fails with
/// [`WrongState`](crate::ErrorKind::WrongState), or with [`Closed`](crate::ErrorKind::Closed) if
/// the connection has ended or the peer has given up. A call that starts a step reports the step's
/// failure as an event. On a [synchronous](Stack::synchronous_id) ID it returns that failure as its
/// error.
#[doc(alias = "rdma_cm_id")]
pub struct Id {
    stack: Stack,
    key: IdKey,
    /// Present while it is synchronous.
    pub(super) synchronous: Mutex<Option<Synchronous>>,
}

/// A synchronous ID's own queue, and the event that ended its latest call.
pub(super) struct Synchronous {
    /// Each call under way holds a clone.
    pub queue: Arc<EventQueue>,
    pub latest: Option<Box<EventKind>>,
}

impl Id {
    pub(super) fn new(stack: &Stack, key: IdKey) -> Self {
        Self { stack: stack.clone(), key, synchronous: Mutex::default() }
    }

    /// Makes an ID. If it has no channel, `Id::next_event` takes its events.
    pub(crate) fn create(
        stack: &Stack,
        channel: Option<ChannelKey>,
        kind: IdKind,
        configure: impl FnOnce(&mut IdOptions) -> Result<()>,
    ) -> Result<Self> {
        let mut core = stack.runtime().lock();
        core.require_running()?;
        let key = core.ids.create_id(channel, kind);
        let configured = configure(core.ids.options(key)?);
        drop(core);
        let id = Self::new(stack, key);
        configured.map(|()| id)
    }

    /// The key by which an [`Event`] names this ID.
    pub fn key(&self) -> IdKey {
        self.key
    }

    /// The step that the ID has reached.
    pub fn state(&self) -> IdState {
        self.runtime().lock().ids.state(self.key).unwrap_or(IdState::Abandoned)
    }

    pub(crate) fn stack(&self) -> &Stack {
        &self.stack
    }

    #[inline]
    pub(crate) fn runtime(&self) -> &Runtime {
        self.stack.runtime()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.runtime().release(self.key);
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Id").field(&self.key).field(&self.state()).finish()
    }
}

/// Something that happened to an ID. It needs no acknowledging, and may outlive the ID.
#[doc(alias = "rdma_cm_event")]
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The ID's [`key`](Id::key); for a request, the listener's.
    pub id: IdKey,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to an ID.
#[doc(alias = "rdma_cm_event_type")]
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// The peer's address leads to a port: the ID has a device.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_RESOLVED")]
    AddressResolved,
    /// The peer's address leads to no port. For an absent host, [`Error::errno`] is `ETIMEDOUT`.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_ERROR")]
    AddressError(Error),
    /// There is a path: the ID can connect.
    #[doc(alias = "RDMA_CM_EVENT_ROUTE_RESOLVED")]
    RouteResolved,
    /// No path to the peer was found.
    #[doc(alias = "RDMA_CM_EVENT_ROUTE_ERROR")]
    RouteError(Error),
    /// A peer asks for a connection. Dropping the new ID refuses it.
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
    ConnectRequest(Id, ConnParams),
    /// The peer has accepted, and the ID has no queue pair attached. Move yours to RTS by
    /// [`Id::qp_attributes`], then call [`Id::establish`].
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_RESPONSE")]
    ConnectResponse(ConnParams),
    /// The peer accepted, but our queue pair could not be moved to RTS. The peer has been told.
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_ERROR")]
    ConnectError(Error),
    /// Both ends may send. The client gets the server's parameters.
    #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
    Established(Option<ConnParams>),
    /// The peer refused or gave up. An attached queue pair has been flushed.
    #[doc(alias = "RDMA_CM_EVENT_REJECTED")]
    Rejected(Rejection),
    /// The peer never answered.
    #[doc(alias = "RDMA_CM_EVENT_UNREACHABLE")]
    Unreachable,
    /// The connection is over. If the peer asked, call [`Id::disconnect`] to confirm and flush.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    Disconnected,
    /// Both ends have a new alternate path, whichever proposed it. An attached queue pair has it
    /// too; give it to one of your own by [`Id::alternate_attributes`].
    AlternateLoaded,
    /// The peer refused an alternate path or never answered, or we could not take its own.
    /// The connection goes on.
    AlternateError(Error),
    /// For datagrams: the lookup (SIDR) has succeeded.
    #[doc(alias = "RDMA_CM_EVENT_ESTABLISHED")]
    ServiceFound(FoundService),
    /// For datagrams: the lookup was refused, or the service has another Q_Key than ours.
    LookupError(Error),
    /// The ID is a member of the group at this address, and an attached queue pair receives it.
    /// It comes again if the group has moved to another LID.
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_JOIN")]
    Joined(Address, Group),
    /// The ID could not join the group at this address, or has lost it. Its other groups go on.
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_ERROR")]
    JoinError(Address, Error),
    /// No packet of the connection is left in the network.
    #[doc(alias = "RDMA_CM_EVENT_TIMEWAIT_EXIT")]
    TimeWaitExit,
    /// The ID's device has gone, and an attached queue pair is flushed. It is the ID's last event.
    /// Drop the ID and all that was made on the device: some drivers wait for that.
    #[doc(alias = "RDMA_CM_EVENT_DEVICE_REMOVAL")]
    DeviceRemoval,
    /// The ID's own address has been removed, or its bond has failed over. The ID is as it was.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_CHANGE")]
    AddressChange(Error),
    #[doc(hidden)]
    Posted { kind: u32, status: i32, argument: u64 },
}

impl EventKind {
    /// Turns an event that reports a failure into an error, and gives any other back.
    ///
    /// # Errors
    ///
    /// The error that the event carries. `Rejected` gives [`Rejected`](crate::ErrorKind::Rejected),
    /// `Unreachable` gives [`TimedOut`](crate::ErrorKind::TimedOut), and `DeviceRemoval` gives
    /// [`DeviceRemoved`](crate::ErrorKind::DeviceRemoved).
    pub fn into_result(self) -> Result<Self, Error> {
        match self {
            Self::AddressError(error)
            | Self::AddressChange(error)
            | Self::RouteError(error)
            | Self::ConnectError(error)
            | Self::AlternateError(error)
            | Self::LookupError(error)
            | Self::JoinError(_, error) => Err(error),
            Self::Rejected(rejection) => Err(rejection.into()),
            Self::Unreachable => Err(Error::unanswered()),
            Self::DeviceRemoval => Err(ibcm_host::Error::DeviceRemoved.into()),
            success => Ok(success),
        }
    }
}
