//! Messages, reads and writes by copy, with any number of calls under way.

use std::fmt;

use super::calls::{Calls, perform};
use super::driver::until;
use super::link::{Link, Running};
use super::pool::DropOnWorker;
use super::support::{connect, within};
use crate::connection::Shared;
use crate::connection::copying::Operation;
use crate::deadline::Deadline;
use crate::{Address, ConnParams, Domain, Error, Options, Remote, Result, Stack, ToAddresses};

/// An open reliable connection, which any number of tasks may share. Its peer may be of any kind.
///
/// Sends, writes, reads and atomic operations go in the order in which their futures are first
/// polled, up to [`Options::send_depth`] at once. One whose future is dropped goes whole or not at
/// all.
///
/// Dropping the connection ends it, shortly afterwards. Before the process exits, [`close`](Self::close) it.
pub struct Connection(Running<Calls>);

impl Connection {
    /// Connects with the default options.
    pub async fn connect(stack: &Stack, peer: impl ToAddresses) -> Result<Self> {
        Self::connect_with(stack, peer, &Options::default()).await
    }

    /// Connects as [`Stack::connect_with`] does. Dropping the future withdraws the request.
    pub async fn connect_with(
        stack: &Stack,
        peer: impl ToAddresses,
        options: &Options,
    ) -> Result<Self> {
        Self::new(connect(stack, peer, options, Calls::open).await?)
    }

    pub(super) fn new(connection: DropOnWorker<crate::Connection<Shared<Calls>>>) -> Result<Self> {
        Link::start(connection).map(Self)
    }

    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.0.connection.local_address()
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.0.connection.peer_address()
    }

    /// The peer's bytes from the handshake, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        self.0.connection.private_data()
    }

    /// All that the peer brought to the handshake.
    pub fn terms(&self) -> &ConnParams {
        self.0.connection.terms()
    }

    /// The domain whose exposed memory the peer can reach. Exposing memory is slow, as is dropping
    /// it: do both at the start and the end, or by `spawn_blocking`.
    pub fn domain(&self) -> &Domain {
        self.0.connection.domain()
    }

    /// Whether neither end has ended it.
    pub fn is_open(&self) -> bool {
        self.0.connection.is_open()
    }

    /// Sends one message, and waits until the peer's device has it. It must fit the peer's receive.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.perform(Operation::Send, message, &mut []).await
    }

    /// Waits for the next message. Gives `None` once the connection is closed and all are read.
    /// Dropping the future loses no message.
    pub async fn recv(&self) -> Result<Option<Vec<u8>>> {
        let link = &self.0;
        let received = until(&link.waiters, || {
            link.attempt(|view| {
                let message = view.protocol.inbox.take(view.queue_pair, view.is_sound, view.closed);
                if !view.protocol.inbox.is_empty() {
                    link.waiters.notify_one();
                }
                Ok(message)
            })
        });
        received.await.map_err(|error| error.during("receive from", self.peer_address()))
    }

    /// Writes `bytes` to the start of the peer's memory `to`, and waits until they are there.
    pub async fn write(&self, to: Remote, bytes: &[u8]) -> Result<()> {
        self.perform(Operation::Write(to), bytes, &mut []).await
    }

    /// Fills `into` from the start of the peer's memory `from`.
    pub async fn read(&self, from: Remote, into: &mut [u8]) -> Result<()> {
        self.perform(Operation::Read(from), &[], into).await
    }

    /// Adds to the peer's 8 bytes at `at`, whose address is a multiple of 8, and gives what they held.
    pub async fn fetch_add(&self, at: Remote, addend: u64) -> Result<u64> {
        self.atomic(Operation::FetchAdd { at, addend }).await
    }

    /// Replaces the peer's 8 bytes at `at` with `new` if they hold `expected`, and gives what they held.
    pub async fn compare_swap(&self, at: Remote, expected: u64, new: u64) -> Result<u64> {
        self.atomic(Operation::CompareSwap { at, expected, new }).await
    }

    /// Ends it, without waiting. Calls under way fail; messages that have arrived can still be read.
    pub fn disconnect(&self) {
        self.0.disconnect();
    }

    /// Ends it, and waits for the peer to confirm, within the options' timeout.
    pub async fn close(&self) -> Result<()> {
        self.disconnect();
        let closed =
            within(Deadline::after(self.0.connection.control.timeout), self.0.wait_closed()).await;
        closed
            .and_then(|closed| closed.ok_or_else(Error::late)?)
            .map_err(|error| error.during("disconnect from", self.peer_address()))
    }

    /// Waits until it ends, and gives the cause. If either end closed it in order, that is of the
    /// kind [`Closed`](crate::ErrorKind::Closed).
    pub async fn closed(&self) -> Error {
        self.0.ended().await.during("connection with", self.peer_address())
    }

    async fn atomic(&self, operation: Operation) -> Result<u64> {
        let mut found = [0; 8];
        self.perform(operation, &[], &mut found).await?;
        Ok(u64::from_ne_bytes(found))
    }

    async fn perform(&self, operation: Operation, bytes: &[u8], answer: &mut [u8]) -> Result<()> {
        let performed = perform(&self.0, operation, bytes, answer).await;
        performed.map_err(|error| error.during(operation.step(), self.peer_address()))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.connection.fmt(f)
    }
}
