//! The server's side. What a dropped future had begun is left for the next one.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use ibcm_sys::workers;
use tokio::sync::Mutex;

use super::calls::Calls;
use super::pool::{self, DropOnWorker, Job};
use super::support::{addresses, require_fit_runtime, runtime};
use super::{Connection, Stream};
use crate::connection::Shared;
use crate::listener::ignore_peer_errors;
use crate::stream::Flow;
use crate::{Address, ConnParams, Domain, ErrorKind, Options, Pending, Result, Stack, ToAddresses};

/// The job that the callers of one method wait for, in turn.
type Slot<T> = Mutex<Option<Job<T>>>;
type Accepted<P> = crate::Connection<Shared<P>>;

/// Takes requests on an address and port, as [`crate::Listener`] does, for any number of tasks.
///
/// Dropping a future loses nothing: the next call of the same method gets what it would have given.
pub struct Listener {
    requests: Slot<crate::Request>,
    connections: Slot<Accepted<Calls>>,
    streams: Slot<Accepted<Flow>>,
    inner: Arc<DropOnWorker<crate::Listener>>,
}

/// A peer's request. Dropping it refuses it, and dropping the future that accepts it ends the
/// connection.
pub struct Request(DropOnWorker<crate::Request>);

/// Awaits the job in a slot, where it stays if the future is dropped.
async fn finish<T: Send + 'static>(slot: &mut Option<Job<T>>) -> Option<Result<DropOnWorker<T>>> {
    let outcome = slot.as_mut()?.await;
    *slot = None;
    Some(outcome)
}

/// Making a domain is slow, and so must not be left to [`Request::domain`].
fn take_request(listener: &crate::Listener) -> Result<crate::Request> {
    let request = listener.next_request_timeout(Duration::ZERO)?;
    if !request.handshake.options.shared_domain {
        request.handshake.own_domain();
    }
    Ok(request)
}

fn accept_calls(mut request: crate::Request) -> Result<Accepted<Calls>> {
    let calls = Calls::open(&mut request.handshake).map_err(|error| request.failed(error))?;
    Pending::new(request, calls).accept_unconfirmed()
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

    /// Waits for a request and [accepts](Request::accept) it, passing over those that were given up.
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

impl Request {
    /// The client's address and port.
    pub fn peer_address(&self) -> Address {
        self.0.peer_address()
    }

    /// The address and port that it asked for.
    pub fn local_address(&self) -> Address {
        self.0.local_address()
    }

    /// The client's bytes, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.private_data()
    }

    /// All that the client offers.
    pub fn terms(&self) -> &ConnParams {
        self.0.terms()
    }

    /// The connection's own domain, as [`crate::Request::domain`] gives it.
    pub fn domain(&self) -> &Domain {
        self.0.domain()
    }

    /// Accepts, with the listener's options. It does not wait for the client to confirm: the
    /// connection's first call does.
    pub async fn accept(self) -> Result<Connection> {
        runtime()?;
        Connection::new(self.answer(accept_calls).await?)
    }

    /// Accepts with other options, such as private data for this client.
    pub async fn accept_with(self, options: &Options) -> Result<Connection> {
        runtime()?;
        let options = options.clone();
        Connection::new(self.answer(move |it| accept_calls(it.options(&options)?)).await?)
    }

    /// Accepts a request for a byte stream, or refuses any other with [`ErrorKind::Protocol`].
    pub async fn accept_stream(self) -> Result<Stream> {
        runtime()?;
        Stream::new(self.answer(crate::Request::accept_flow).await?)
    }

    /// Refuses, with at most 148 bytes for the client's application.
    pub async fn reject(self, private_data: &[u8]) -> Result<()> {
        let bytes = private_data.to_vec();
        self.answer(move |request| request.reject(&bytes)).await.map(DropOnWorker::into_inner)
    }

    fn answer<T: Send + 'static>(
        self,
        answer: impl FnOnce(crate::Request) -> Result<T> + Send + 'static,
    ) -> Job<T> {
        pool::run(move || answer(self.0.into_inner()))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_address())
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({} to {})", self.peer_address(), self.local_address())
    }
}
