//! The async client's side, in steps. Each step moves the blocking `Route` to a worker and back.

use ibcm_datapath::QpControl;

use super::calls::Calls;
use super::pool::{self, DropOnWorker};
use super::support::{for_each_address, runtime};
use super::{Connection, Queues};
use crate::{
    Address, Domain, Options, Path, PathRecord, Paths, Pending, QueueSizes, Result, Stack,
    ToAddresses,
};

/// A peer whose address and path are resolved, as a [`crate::Route`] is. Nothing has been sent.
///
/// # Errors
///
/// Each call fails as its counterpart on [`Stack`] or [`crate::Route`] does, or [for want of a
/// runtime](crate::tokio#errors).
#[derive(Debug)]
pub struct Route(DropOnWorker<crate::Route>);

impl Route {
    /// Resolves a peer as [`Stack::route`] does.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub async fn resolve(stack: &Stack, peer: impl ToAddresses, options: &Options) -> Result<Self> {
        let resolved =
            for_each_address(stack, peer, options, |stack, peer, options, by| async move {
                let route = crate::Route::resolve(&stack, peer, &options, by).await?;
                route.handshake.make_domain();
                Ok(route)
            });
        resolved.await.map(Self)
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.0.peer_address()
    }

    /// The path to it.
    pub fn path(&self) -> Path {
        self.0.path()
    }

    /// The path records that were found: one, or with [`Options::all_paths`] all of them.
    pub fn paths(&self) -> Vec<PathRecord> {
        self.0.paths()
    }

    /// Takes paths of your own choosing, as [`crate::Route::set_paths`] does.
    pub async fn with_paths(
        self,
        primary: impl Into<Paths>,
        alternate: Option<Paths>,
    ) -> Result<Self> {
        let primary = primary.into();
        self.step(move |mut route| route.set_paths(primary, alternate).map(|()| route))
            .await
            .map(Self)
    }

    /// The connection's own domain, as [`crate::Route::domain`] gives it.
    pub fn domain(&self) -> &Domain {
        self.0.domain()
    }

    /// Connects, for messages by copy.
    #[doc(alias = "rdma_connect")]
    pub async fn connect(self) -> Result<Connection> {
        runtime()?;
        let connected = pool::spawn(async move {
            let mut route = self.0.into_inner();
            let queues = Calls::open(&mut route.handshake)?;
            Ok(crate::Connection { control: route.establish().await?, queues })
        });
        Connection::new(connected.await?)
    }

    /// Makes queues for your own buffers, as [`crate::Route::prepare`] does.
    pub async fn prepare<T: Send + 'static>(
        self,
        sizes: &QueueSizes,
    ) -> Result<Pending<Self, Queues<T>>> {
        let sizes = *sizes;
        Queues::watch(self.step(move |route| route.prepare(&sizes)).await?, Self)
    }

    /// Takes a new queue pair of your own making, and moves it to INIT. Post receives, then
    /// connect.
    pub async fn adopt(self, queue_pair: QpControl) -> Result<Pending<Self, ()>> {
        let route = self.step(move |route| Ok(route.adopt(queue_pair)?.side)).await?;
        Ok(Pending::new(Self(route), ()))
    }

    async fn step<T: Send + 'static>(
        self,
        step: impl FnOnce(crate::Route) -> Result<T> + Send + 'static,
    ) -> Result<DropOnWorker<T>> {
        pool::run(move || step(self.0.into_inner())).await
    }
}

impl<Q> Pending<Route, Q> {
    /// The bytes for the server's application, at most 56, in place of the options'.
    pub fn private_data(mut self, bytes: &[u8]) -> Self {
        self.side.0.handshake.options.private_data = bytes.to_vec();
        self
    }

    /// Sends the request, and waits for the answer. Dropping the future withdraws the request.
    ///
    /// It fails with [`Rejected`](crate::ErrorKind::Rejected) if the peer refuses, with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) if no answer comes, and with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the private data or a read depth is past
    /// its limit.
    pub async fn connect(self) -> Result<Connection<Q>> {
        let Self { side, queues } = self;
        let control = pool::spawn(async move { side.0.into_inner().establish().await }).await?;
        Ok(Connection::with_queues(control, queues))
    }
}
