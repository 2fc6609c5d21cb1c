//! The client's side: from a name to a connection.

use std::time::Duration;

use ibcm_datapath::QpControl;
use ibcm_mad::Path;

use crate::address::try_each;
use crate::cm::{EventChannel, Id};
use crate::connection::Handshake;
use crate::deadline::Deadline;
use crate::dialing::{Dialing, Prepare, Requesting, Resolving, outcome};
use crate::errand::Errand;
use crate::{
    Address, Connection, Domain, Error, Messages, Options, PathRecord, Paths, Pending, QueueSizes,
    Queues, Resolved, Result, Stack, ToAddresses,
};

/// A peer whose address and path are resolved, so that its device is known. Nothing has been sent.
#[derive(Debug)]
pub struct Route {
    pub(crate) handshake: Handshake,
    channel: EventChannel,
    /// What resolving has left of the timeout.
    pub(crate) patience: Duration,
}

impl Stack {
    /// Connects with the default options, trying each address of a name in turn.
    pub fn connect(&self, peer: impl ToAddresses) -> Result<Connection> {
        self.connect_with(peer, &Options::default())
    }

    /// Connects, trying each address of a name in turn, all within the options' timeout.
    /// A request that is refused as stale is made once more, with a new comm ID and queue pair.
    pub fn connect_with(&self, peer: impl ToAddresses, options: &Options) -> Result<Connection> {
        self.dial(peer, options, Route::prepare_messages)
    }

    /// Resolves a peer, for connecting in steps.
    pub fn route(&self, peer: impl ToAddresses, options: &Options) -> Result<Route> {
        self.for_each_address(peer, options, "connect to", |channel, peer, deadline| {
            let id = Resolving::for_request(channel, peer, options, deadline)?.finish(channel)?;
            Route::new(id, channel, options, deadline)
        })
    }

    /// Finds the ports that a name or address leads to, and asks for no path.
    pub fn resolve(&self, peer: impl ToAddresses, options: &Options) -> Result<Resolved> {
        self.for_each_address(peer, options, "resolve", |channel, peer, deadline| {
            let resolving = Resolving::start(channel, peer, options, deadline)?;
            outcome(channel.next_by(resolving.deadline())?.map(|event| event.kind))?;
            resolving.id.resolved().ok_or_else(Error::stopped)
        })
    }

    pub(crate) fn dial<Q>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        prepare: Prepare<Q>,
    ) -> Result<Connection<Q>> {
        self.for_each_address(peer, options, "connect to", |channel, peer, deadline| {
            Dialing::start(channel, peer, options, deadline, prepare)?.finish(channel)
        })
    }

    fn for_each_address<T>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        step: &'static str,
        attempt: impl Fn(&EventChannel, Address, Deadline) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(options.timeout);
        try_each(self, peer, |peer| {
            attempt(&self.event_channel(), peer, deadline).map_err(|error| error.during(step, peer))
        })
    }
}

impl Route {
    pub(crate) fn new(
        id: Id,
        channel: &EventChannel,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        let handshake = Handshake::new(id, options.clone())?;
        Ok(Self { handshake, channel: channel.clone(), patience: deadline.left() })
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
        self.prepare_messages()?.connect()
    }

    fn prepare_messages(self) -> Result<Pending<Self, Messages>> {
        let queues = Messages::new(&self.handshake)?;
        Ok(Pending::new(self, queues))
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
        let (channel, peer) = (self.side.channel.clone(), self.side.peer_address());
        Requesting::start(self)
            .and_then(|requesting| requesting.finish(&channel))
            .map_err(|error| error.during("connect to", peer))
    }
}
