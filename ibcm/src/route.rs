//! The client's side: from a name to a connection.

use std::time::Duration;

use ibcm_cm_id::request_private_data;
use ibcm_datapath::QpControl;
use ibcm_mad::{Lid, Path};

use crate::address::try_each;
use crate::cm::{EventChannel, EventKind, Id, IdState};
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::{
    Address, Connection, Domain, Error, ErrorKind, Messages, Options, PathRecord, Paths, Pending,
    QueueSizes, Queues, Resolved, Result, Stack, ToAddresses,
};

/// How long a request goes unanswered before we ask whether its path still holds.
const DOUBT_AFTER: Duration = Duration::from_secs(5);

/// A peer whose address and path are resolved, so that its device is known. Nothing has been sent.
#[derive(Debug)]
pub struct Route {
    pub(crate) handshake: Handshake,
    channel: EventChannel,
    /// What resolving has left of the timeout.
    patience: Duration,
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

    /// Finds the ports that a name or address leads to, and asks for no path.
    pub fn resolve(&self, peer: impl ToAddresses, options: &Options) -> Result<Resolved> {
        let deadline = Deadline::after(options.timeout);
        try_each(self, peer, |peer| {
            let found = resolve_address(&self.event_channel(), peer, options, deadline);
            found
                .and_then(|id| id.resolved().ok_or_else(Error::stopped))
                .map_err(|error| error.during("resolve", peer))
        })
    }

    pub(crate) fn through_each_route<T>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        then: impl Fn(Route) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(options.timeout);
        try_each(self, peer, |peer| {
            Route::resolve(self, peer, options, deadline)
                .and_then(&then)
                .map_err(|error| error.during("connect to", peer))
        })
    }
}

/// Waits for the one event that ends a step, and turns a bad one into its error.
pub(crate) fn outcome(channel: &EventChannel, deadline: Deadline) -> Result<EventKind> {
    channel.next_by(deadline)?.ok_or_else(Error::unanswered)?.kind.into_result()
}

fn resolve_address(
    channel: &EventChannel,
    peer: Address,
    options: &Options,
    deadline: Deadline,
) -> Result<Id> {
    let id = options.create_id(channel)?;
    options.source.map(|source| id.bind(source)).transpose()?;
    id.resolve_address(peer, deadline.left())?;
    // The host ends each step in time, with a better error than ours would be.
    outcome(channel, Deadline::NEVER)?;
    Ok(id)
}

pub(crate) fn resolve_route(
    channel: &EventChannel,
    peer: Address,
    options: &Options,
    deadline: Deadline,
) -> Result<Id> {
    let id = resolve_address(channel, peer, options, deadline)?;
    id.resolve_route(deadline.left())?;
    outcome(channel, Deadline::NEVER)?;
    if id.path().is_some_and(|path| path.destination_lid != Lid(0)) {
        options.suit_infiniband(&id)?;
    }
    Ok(id)
}

impl Route {
    fn resolve(
        stack: &Stack,
        peer: Address,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        request_private_data(peer, peer, &options.private_data)?;
        let channel = stack.event_channel();
        let id = resolve_route(&channel, peer, options, deadline)?;
        Ok(Self {
            handshake: Handshake::new(id, options.clone())?,
            channel,
            patience: deadline.left(),
        })
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.handshake.peer
    }

    /// The path to it.
    pub fn path(&self) -> Path {
        self.handshake.path
    }

    /// What was found: that path, or with [`Options::all_paths`] every one.
    pub fn paths(&self) -> Vec<PathRecord> {
        self.handshake.id.paths()
    }

    /// Takes paths of your own choosing. The alternate travels with the request.
    pub fn set_paths(&mut self, primary: impl Into<Paths>, alternate: Option<Paths>) -> Result<()> {
        self.handshake.id.set_paths(primary, alternate)?;
        self.handshake.path = self.handshake.id.path().ok_or_else(Error::stopped)?;
        Ok(())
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
            let deadline = Deadline::after(patience);
            let answer = loop {
                match outcome(&channel, deadline.or_sooner(Deadline::after(DOUBT_AFTER))) {
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        if deadline.has_passed() || handshake.id.state() == IdState::Closed {
                            handshake.id.runtime().doubt(handshake.id.key());
                            return Err(error);
                        }
                        handshake.id.recheck_route(deadline.left());
                    }
                    answer => break answer?,
                }
            };
            match answer {
                EventKind::Established(Some(terms)) => {
                    handshake.into_connection(terms, true, self.queues)
                }
                _ => Err(Error::unanswered()),
            }
        };
        connect().map_err(|error| error.during("connect to", peer))
    }
}
