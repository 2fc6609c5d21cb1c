//! The client's side: from a name to a connection. These are the blocking calls, which run the
//! futures of `dial` on the caller's thread.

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
///
/// A route lets a client register memory on the right device before it connects.
///
/// ```
/// # fn main() -> ibcm::Result<()> {
/// let stack = ibcm::Stack::on("soft")?;
/// let listener = stack.listen("0.0.0.0:0")?;
/// let route = stack.route(listener.addresses()[0], &ibcm::Options::new())?;
/// println!("{} by way of {}", route.peer_address(), route.domain().device().name());
///
/// let server = std::thread::spawn(move || listener.accept()?.recv());
/// let client = route.connect()?;
/// client.send(b"hello")?;
/// assert_eq!(server.join().unwrap()?.unwrap(), b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Route {
    pub(crate) handshake: Box<Handshake>,
    /// What resolving has left of the timeout.
    timeout: Duration,
}

impl Stack {
    /// Connects with the default options, trying each address of a name in turn.
    ///
    /// # Errors
    ///
    /// Those of [`route`](Self::route), and then those of [`Route::connect`]. If every address
    /// fails, an error from a peer that was reached takes precedence over one about finding a
    /// route.
    #[doc(alias = "rdma_connect")]
    pub fn connect(&self, peer: impl ToAddresses) -> Result<Connection> {
        self.connect_with(peer, &Options::default())
    }

    /// Connects, trying each address of a name in turn, all within the options' timeout.
    /// A request that is refused as stale is made once more, with a new comm ID and queue pair.
    ///
    /// It fails as [`connect`](Self::connect) does.
    pub fn connect_with(&self, peer: impl ToAddresses, options: &Options) -> Result<Connection> {
        self.dial(peer, options, Messages::new)
    }

    /// Resolves a peer's address and route, for connecting in steps.
    ///
    /// # Errors
    ///
    /// Those of [`resolve`](Self::resolve), and [`InvalidInput`](crate::ErrorKind::InvalidInput) if
    /// the private data is too long for a request. On InfiniBand, the query for a path can fail
    /// with [`NoRoute`](crate::ErrorKind::NoRoute),
    /// [`NoSubnetManager`](crate::ErrorKind::NoSubnetManager) or
    /// [`SubnetBusy`](crate::ErrorKind::SubnetBusy).
    #[doc(alias("rdma_resolve_route", "rdma_create_ep"))]
    pub fn route(&self, peer: impl ToAddresses, options: &Options) -> Result<Route> {
        self.for_each_address(peer, options, "connect to", async |peer, deadline| {
            Route::resolve(self, peer, options, deadline).await
        })
    }

    /// Finds the ports that a name or address leads to, and asks for no path.
    ///
    /// # Errors
    ///
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput): the address is malformed, or an option
    ///   is out of range.
    /// - [`UnknownHost`](crate::ErrorKind::UnknownHost): the name has no address, or the address no
    ///   GID.
    /// - [`NoRoute`](crate::ErrorKind::NoRoute) or [`NoGid`](crate::ErrorKind::NoGid): no route
    ///   leads to the peer, or none from an RDMA port.
    /// - [`HostAbsent`](crate::ErrorKind::HostAbsent): the peer or its gateway does not answer on
    ///   the link.
    /// - [`PortDown`](crate::ErrorKind::PortDown) or
    ///   [`NotInPartition`](crate::ErrorKind::NotInPartition): our port cannot be used.
    /// - [`AddressInUse`](crate::ErrorKind::AddressInUse): the [source](Options::source) port is
    ///   taken.
    #[doc(alias = "rdma_resolve_addr")]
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

    /// The path records that were found: one, or with [`Options::all_paths`] all of them.
    pub fn paths(&self) -> Vec<PathRecord> {
        self.handshake.id.paths()
    }

    /// Takes paths of your own choosing. The alternate travels with the request.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if a path is malformed or
    /// does not join the resolved ports.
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
    ///
    /// # Errors
    ///
    /// - [`Rejected`](crate::ErrorKind::Rejected): nobody listens there, or the server refused. See
    ///   [`Error::rejection`].
    /// - [`TimedOut`](crate::ErrorKind::TimedOut): no answer came within the options' timeout.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput): an option is past the device's limits.
    /// - [`OutOfResources`](crate::ErrorKind::OutOfResources): the queues or their buffers cannot
    ///   be made.
    #[doc(alias = "rdma_connect")]
    pub fn connect(mut self) -> Result<Connection> {
        let queues = Messages::new(&mut self.handshake)?;
        Pending::new(self, queues).connect()
    }

    /// Makes queues for your own buffers, with tags of type `T`. Post receives, then connect.
    /// They are in a domain of their own, unless the program shares one: see [`Stack::domain`].
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the device does not allow
    /// `sizes`, and with [`OutOfResources`](crate::ErrorKind::OutOfResources) if it cannot make the
    /// queues.
    #[doc(alias = "rdma_create_qp")]
    pub fn prepare<T: Send + 'static>(
        mut self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let queues = Queues::new(&mut self.handshake, sizes, true)?;
        Ok(Pending::new(self, queues))
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then
    /// connect.
    ///
    /// It fails with [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue pair is of
    /// another device or is not RC.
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
    ///
    /// It fails with [`Rejected`](crate::ErrorKind::Rejected) if the peer refuses, with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if no answer comes, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the private data or a read depth is past
    /// its limit.
    #[doc(alias = "rdma_connect")]
    pub fn connect(self) -> Result<Connection<Q>> {
        let stack = self.side.handshake.id.stack().clone();
        let control = stack.runtime().block_on(self.side.establish())?;
        Ok(Connection { control, queues: self.queues })
    }
}
