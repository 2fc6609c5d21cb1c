//! The async listener. A task waits until the blocking listener's channel has an event, and a
//! worker then takes the request. That job stays in a `Slot`, so a dropped future leaves it for the
//! next.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use ibcm_sys::workers;

use super::calls::Calls;
use super::pool::{self, DropOnWorker, Slot, finish};
use super::request::accept_calls;
use super::support::{addresses, require_fit_runtime, runtime};
use super::{Connection, Request, Stream};
use crate::connection::Shared;
use crate::listener::ignore_peer_errors;
use crate::stream::Flow;
use crate::{Address, ErrorKind, Options, Result, Stack, ToAddresses};

type Accepted<P> = crate::Connection<Shared<P>>;

/// Takes requests on an address and port, as [`crate::Listener`] does, for any number of tasks.
///
/// Dropping a future loses nothing: the next call of the same method gets what it would have given.
///
/// The [module's example](crate::tokio) shows one.
///
/// # Errors
///
/// Each call fails as its counterpart on [`Stack`] or [`crate::Listener`] does, or [for want of a
/// runtime](crate::tokio#errors).
#[doc(alias = "rdma_listen")]
pub struct Listener {
    requests: Slot<crate::Request>,
    connections: Slot<Accepted<Calls>>,
    streams: Slot<Accepted<Flow>>,
    inner: Arc<DropOnWorker<crate::Listener>>,
}

/// Takes a request on a worker, and makes its domain there. That is slow, and so must not be left
/// to `Request::domain`.
fn take_request(listener: &crate::Listener) -> Result<crate::Request> {
    let request = listener.next_request_timeout(Duration::ZERO)?;
    request.handshake.make_domain();
    Ok(request)
}

impl Listener {
    /// Listens with the default options, on the same addresses as [`Stack::listen`].
    pub async fn bind(stack: &Stack, address: impl ToAddresses) -> Result<Self> {
        Self::bind_with(stack, address, &Options::default()).await
    }

    /// Listens, with options for the listener and for each of its connections.
    pub async fn bind_with(
        stack: &Stack,
        address: impl ToAddresses,
        options: &Options,
    ) -> Result<Self> {
        require_fit_runtime()?;
        let found = addresses(stack, &address);
        let (found, stack, options) = (found.await?, stack.clone(), options.clone());
        let inner = pool::bind(move || stack.listen_with(&found[..], &options)).await?;
        let (requests, connections, streams) = Default::default();
        Ok(Self { requests, connections, streams, inner: Arc::new(inner) })
    }

    /// The address and port that it listens on.
    pub fn local_address(&self) -> Address {
        self.inner.local_address()
    }

    /// Where peers can reach it now: for a wildcard, each address of the stack that it covers.
    pub async fn addresses(&self) -> Result<Vec<Address>> {
        let inner = self.inner.clone();
        pool::run(move || Ok(inner.addresses())).await.map(DropOnWorker::into_inner)
    }

    /// Waits for a request, to look at before answering. Requests that are accepted in tasks of
    /// their own have their queues made side by side.
    #[doc(alias = "rdma_get_request")]
    pub async fn next_request(&self) -> Result<Request> {
        runtime()?;
        let mut slot = self.requests.lock().await;
        loop {
            match finish(&mut slot).await {
                // The client gave up before its request was read.
                Some(Err(error)) if error.kind() == ErrorKind::TimedOut => {}
                Some(outcome) => return outcome.map(Request),
                None => {}
            }
            if !self.inner.is_removed() {
                let queue = self.inner.channel.queue();
                poll_fn(|context| queue.stack.runtime().poll_readable(queue.key, context.waker()))
                    .await;
            }
            let inner = self.inner.clone();
            *slot = Some(pool::run(move || take_request(&inner)));
        }
    }

    /// Waits for a request and [accepts](Request::accept) it, passing over those that were given
    /// up.
    pub async fn accept(&self) -> Result<Connection> {
        Connection::new(self.first_accepted(&self.connections, accept_calls).await?)
    }

    /// Waits for a client that asks for a byte stream, and refuses any others meanwhile.
    pub async fn accept_stream(&self) -> Result<Stream> {
        Stream::new(self.first_accepted(&self.streams, crate::Request::accept_flow).await?)
    }

    async fn first_accepted<T: Send + 'static>(
        &self,
        slot: &Slot<T>,
        accept: fn(crate::Request) -> Result<T>,
    ) -> Result<DropOnWorker<T>> {
        runtime()?;
        let mut slot = slot.lock().await;
        loop {
            if let Some(outcome) = finish(&mut slot).await.and_then(ignore_peer_errors) {
                return outcome;
            }
            let request = self.next_request().await?;
            *slot = Some(request.answer(accept));
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The job of a dropped future may hold it for a while yet.
        let inner = self.inner.clone();
        workers::submit_in_order(move || inner.unbind());
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_address())
    }
}
