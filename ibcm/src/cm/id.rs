//! An ID, and the events that it gets.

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

    /// With no channel, its events are taken by `next_event`.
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

    /// What its events call it.
    pub fn key(&self) -> IdKey {
        self.key
    }

    /// How far it has come.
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
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The ID's [`key`](Id::key); for a request, the listener's.
    pub id: IdKey,
    /// What happened.
    pub kind: EventKind,
}

/// What happened to an ID.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// The peer's address leads to a port: the ID has a device.
    AddressResolved,
    /// It does not. For an absent host, [`Error::errno`] is `ETIMEDOUT`.
    AddressError(Error),
    /// There is a path: the ID can connect.
    RouteResolved,
    /// There is none.
    RouteError(Error),
    /// A peer asks for a connection. Dropping the new ID refuses it.
    ConnectRequest(Id, ConnParams),
    /// The peer has accepted, and the ID has no queue pair attached. Move yours to RTS by
    /// [`Id::qp_attributes`], then call [`Id::establish`].
    ConnectResponse(ConnParams),
    /// The peer accepted, but our queue pair could not follow. The peer has been told.
    ConnectError(Error),
    /// Both ends may send. The client gets the server's parameters.
    Established(Option<ConnParams>),
    /// The peer refused or gave up. An attached queue pair has been flushed.
    Rejected(Rejection),
    /// The peer never answered.
    Unreachable,
    /// The connection is over. If the peer asked, call [`Id::disconnect`] to confirm and flush.
    Disconnected,
    /// Both ends have a new alternate path, whichever proposed it. An attached queue pair has it
    /// too; give it to one of your own by [`Id::alternate_attributes`].
    AlternateLoaded,
    /// The peer refused an alternate path or never answered, or we could not take its own.
    /// The connection goes on.
    AlternateError(Error),
    /// For datagrams: the lookup has succeeded.
    ServiceFound(FoundService),
    /// It was refused, or the service has another Q_Key than ours.
    LookupError(Error),
    /// The ID is a member of the group at this address, and an attached queue pair receives it.
    /// It comes again if the group has moved to another LID.
    Joined(Address, Group),
    /// It is not, or no longer. Other groups go on.
    JoinError(Address, Error),
    /// No packet of the connection is left in the network.
    TimeWaitExit,
    /// The ID's device has gone, and an attached queue pair is flushed. It is the ID's last event.
    /// Drop the ID and all that was made on the device: some drivers wait for that.
    DeviceRemoval,
    /// The ID's own address has been removed, or its bond has failed over. The ID is as it was.
    AddressChange(Error),
    #[doc(hidden)]
    Posted { kind: u32, status: i32, argument: u64 },
}

impl EventKind {
    /// A bad one as its error.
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
