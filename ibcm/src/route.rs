//! The client's side: from a name to a connection.

use std::time::Duration;

use ibcm_datapath::QpControl;
use ibcm_mad::Path;

use crate::address::try_each;
use crate::connection::{Control, Handshake};
use crate::deadline::Deadline;
use crate::{
    Address, Connection, Domain, Error, Messages, Options, PathRecord, Paths, Pending, QueueSizes,
    Queues, Resolved, Result, Stack, ToAddresses, dial,
};

/// A peer whose address and path are resolved, so that its device is known. Nothing has been sent.
#[derive(Debug)]
pub struct Route {
    pub(crate) handshake: Box<Handshake>,
    /// What resolving has left of the timeout.
    timeout: Duration,
}

impl Stack {
    /// Connects with the default options, trying each address of a name in turn.
    pub fn connect(&self, peer: impl ToAddresses) -> Result<Connection> {
        self.connect_with(peer, &Options::default())
    }

    /// Connects, trying each address of a name in turn, all within the options' timeout.
    /// A request that is refused as stale is made once more, with a new comm ID and queue pair.
    pub fn connect_with(&self, peer: impl ToAddresses, options: &Options) -> Result<Connection> {
        self.dial(peer, options, Messages::new)
    }

    /// Resolves a peer, for connecting in steps.
    pub fn route(&self, peer: impl ToAddresses, options: &Options) -> Result<Route> {
        self.for_each_address(peer, options, "connect to", async |peer, deadline| {
            Route::resolve(self, peer, options, deadline).await
        })
    }

    /// Finds the ports that a name or address leads to, and asks for no path.
    pub fn resolve(&self, peer: impl ToAddresses, options: &Options) -> Result<Resolved> {
        self.for_each_address(peer, options, "resolve", async |peer, deadline| {
            let id = options.create_id(self, None)?;
            dial::resolve_address(&id, peer, options, deadline).await?;
            id.resolved().ok_or_else(Error::stopped)
        })
    }

    pub(crate) fn dial<Q>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        prepare: fn(&mut Handshake) -> Result<Q>,
    ) -> Result<Connection<Q>> {
        self.for_each_address(peer, options, "connect to", async |peer, deadline| {
            dial::connect(self, peer, options, deadline, prepare).await
        })
    }

    pub(crate) fn for_each_address<T>(
        &self,
        peer: impl ToAddresses,
        options: &Options,
        step: &'static str,
        attempt: impl AsyncFn(Address, Deadline) -> Result<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(options.timeout);
        try_each(self, peer, |peer| {
            self.runtime()
                .block_on(attempt(peer, deadline))
                .map_err(|error| error.during(step, peer))
        })
    }
}

impl Route {
    pub(crate) async fn resolve(
        stack: &Stack,
        peer: Address,
        options: &Options,
        deadline: Deadline,
    ) -> Result<Self> {
        let handshake = dial::route(stack, peer, options, deadline).await?;
        Ok(Self { handshake, timeout: deadline.left() })
    }

    /// Sends the request, and opens the connection if that is accepted.
    pub(crate) async fn establish(self) -> Result<Control> {
        let answer = dial::request(&self.handshake, Deadline::after(self.timeout)).await;
        let peer = self.handshake.peer;
        let control = answer.and_then(|params| self.handshake.open(params, true));
        control.map_err(|error| error.during("connect to", peer))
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
        self.handshake.update_link()
    }

    /// The connection's own domain, for its buffers and queues. No other peer can reach what is
    /// exposed there. With [`Options::shared_domain`] it is the device's shared one.
    pub fn domain(&self) -> &Domain {
        self.handshake.domain()
    }

    /// Connects, for messages by copy.
    pub fn connect(mut self) -> Result<Connection> {
        let queues = Messages::new(&mut self.handshake)?;
        Pending::new(self, queues).connect()
    }

    /// Makes queues for your own buffers, with tags of type `T`. Post receives, then connect.
    /// They are in a domain of their own, unless the program shares one: see [`Stack::domain`].
    pub fn prepare<T: Send + 'static>(
        mut self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let queues = Queues::new(&mut self.handshake, sizes, true)?;
        Ok(Pending::new(self, queues))
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then connect.
    pub fn adopt(mut self, queue_pair: QpControl) -> Result<Pending<Self, ()>> {
        self.handshake.adopt(queue_pair)?;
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
        let stack = self.side.handshake.id.stack().clone();
        let control = stack.runtime().block_on(self.side.establish())?;
        Ok(Connection { control, queues: self.queues })
    }
}
