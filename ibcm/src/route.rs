//! The client's side: from a name to a connection.

use std::net::SocketAddr;

use ibcm_cm_id::{CONNECT_PRIVATE_DATA, CallError};
use ibcm_datapath::QpControl;
use ibcm_mad::Path;
use ibcm_mad::cm::private_data;

use crate::address::try_each;
use crate::cm::{EventChannel, EventKind};
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::{
    Connection, Domain, Error, Messages, Options, Pending, QueueSizes, Queues, Result, Stack,
    ToAddresses,
};

/// A peer whose address and path are resolved, so that its device is known. Nothing has been sent.
#[derive(Debug)]
pub struct Route {
    pub(crate) handshake: Handshake,
    channel: EventChannel,
    /// What resolving has left of the timeout.
    patience: std::time::Duration,
}

impl Stack {
    /// Connects with the default options, trying each address of a name in turn.
    pub fn connect(&self, peer: impl ToAddresses) -> Result<Connection> {
        self.connect_with(peer, &Options::default())
    }

    /// Connects, trying each address of a name in turn, all within the options' timeout.
    pub fn connect_with(&self, peer: impl ToAddresses, options: &Options) -> Result<Connection> {
        self.through_each_route(peer, options, Route::connect)
    }

    /// Resolves a peer, for connecting in steps.
    pub fn route(&self, peer: impl ToAddresses, options: &Options) -> Result<Route> {
        self.through_each_route(peer, options, Ok)
    }

    pub(crate) fn through_each_route<T>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        then: impl Fn(Route) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(options.timeout);
        try_each(peer, |peer| {
            Route::resolve(self, peer, options, deadline)
                .and_then(&then)
                .map_err(|error| error.during("connect to", peer))
        })
    }
}

/// Waits for the one event that ends a step, and turns a bad one into its error.
fn outcome(channel: &EventChannel, deadline: Deadline) -> Result<EventKind> {
    match channel.next_by(deadline)?.map(|event| event.kind) {
        Some(
            EventKind::AddressError(error)
            | EventKind::RouteError(error)
            | EventKind::ConnectError(error),
        ) => Err(error),
        Some(EventKind::Rejected(rejection)) => Err(rejection.into()),
        Some(EventKind::Unreachable) | None => Err(Error::unanswered()),
        Some(success) => Ok(success),
    }
}

impl Route {
    fn resolve(
        stack: &Stack,
        peer: SocketAddr,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        private_data::<CONNECT_PRIVATE_DATA>(&options.private_data).map_err(CallError::from)?;
        let channel = stack.event_channel();
        let id = channel.create_id()?;
        options.configure(&id)?;
        options.source.map(|source| id.bind(source)).transpose()?;
        // The host ends each step in time, with a better error than ours would be.
        id.resolve_address(peer, deadline.left())?;
        outcome(&channel, Deadline::NEVER)?;
        id.resolve_route(deadline.left())?;
        outcome(&channel, Deadline::NEVER)?;
        Ok(Self {
            handshake: Handshake::new(id, options.clone())?,
            channel,
            patience: deadline.left(),
        })
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> SocketAddr {
        self.handshake.peer
    }

    /// The path to it.
    pub fn path(&self) -> Path {
        self.handshake.path
    }

    /// The domain for its buffers and queues, which all connections on that device share.
    pub fn domain(&self) -> &Domain {
        &self.handshake.domain
    }

    /// Connects, for messages by copy.
    pub fn connect(self) -> Result<Connection> {
        let queues = Messages::new(&self.handshake)?;
        Pending::new(self, queues).connect()
    }

    /// Makes queues for your own buffers, with tags of type `T`. Post receives, then connect.
    pub fn prepare<T: Send + 'static>(
        self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let queues = Queues::new(&self.handshake, sizes)?;
        Ok(Pending::new(self, queues))
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then connect.
    pub fn adopt(self, queue_pair: QpControl) -> Result<Pending<Self, ()>> {
        self.handshake.attach(queue_pair, None)?;
        Ok(Pending::new(self, ()))
    }
}

impl<Q> Pending<Route, Q> {
    /// The bytes for the server's application, at most 56, in place of the options'.
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.side.handshake.options.private_data = bytes.to_vec();
        self
    }

    /// Sends the request, and waits for the answer.
    pub fn connect(self) -> Result<Connection<Q>> {
        let Route { handshake, channel, patience } = self.side;
        let peer = handshake.peer;
        let connect = || {
            handshake.id.connect(&handshake.parameters(None))?;
            match outcome(&channel, Deadline::after(patience))? {
                EventKind::Established(Some(terms)) => {
                    handshake.into_connection(terms, true, self.queues)
                }
                _ => Err(Error::unanswered()),
            }
        };
        connect().map_err(|error| error.during("connect to", peer))
    }
}
