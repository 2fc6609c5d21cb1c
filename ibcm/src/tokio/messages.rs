//! The public calls of an async connection that copies: messages, reads, writes and atomic
//! operations, with any number under way. `calls` queues and posts them.

use super::calls::{Calls, perform};
use super::driver::until;
use super::link::Link;
use super::pool::DropOnWorker;
use super::support::{connect, within};
use super::{Connection, Messages};
use crate::connection::Shared;
use crate::connection::copying::Operation;
use crate::deadline::Deadline;
use crate::{Options, Remote, Result, Stack, ToAddresses};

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
        Link::start(connection).map(|link| Self { handle: link.handle(), queues: Messages(link) })
    }

    /// Sends one message, and waits until the peer's device has it. It must fit the peer's receive.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.perform(Operation::Send, message, &mut []).await
    }

    /// Waits for the next message. Gives `None` once the connection is closed and all are read.
    /// Dropping the future loses no message.
    pub async fn recv(&self) -> Result<Option<Vec<u8>>> {
        let link = &self.queues.0;
        let received = until(&link.waiters.arrival, || {
            link.attempt(|view| {
                let message = view.protocol.inbox.take(view.queue_pair, view.is_sound, view.closed);
                if !view.protocol.inbox.is_empty() {
                    link.waiters.arrival.notify_one();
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

    /// Adds to the peer's 8 bytes at `at`, whose address is a multiple of 8, and gives what they
    /// held.
    pub async fn fetch_add(&self, at: Remote, addend: u64) -> Result<u64> {
        self.atomic(Operation::FetchAdd { at, addend }).await
    }

    /// Replaces the peer's 8 bytes at `at` with `new` if they hold `expected`, and gives what they
    /// held.
    pub async fn compare_swap(&self, at: Remote, expected: u64, new: u64) -> Result<u64> {
        self.atomic(Operation::CompareSwap { at, expected, new }).await
    }

    /// Waits until each send, write, read and atomic operation that has been posted so far has
    /// taken effect or never will. That includes those whose futures were dropped.
    ///
    /// It gives true if all have. After false the connection has ended, some may have, and no
    /// packet of the others is left in the network. To be done sooner,
    /// [`disconnect`](Self::disconnect) first.
    pub async fn wait_settled(&self) -> Result<bool> {
        let link = &self.queues.0;
        let last = link.queues.change(|calls| calls.tracker.last_posted());
        let completed = until(&link.waiters.completion, || {
            link.attempt(|view| Ok(view.protocol.tracker.has_completed(last).then_some(())))
        });
        if completed.await.is_ok() {
            return Ok(true);
        }
        self.handle.disconnect_and_wait().await?;
        let lifetime = Deadline::after(self.handle.control.packet_lifetime());
        within(lifetime, std::future::pending::<()>()).await.map(|_| false)
    }

    async fn atomic(&self, operation: Operation) -> Result<u64> {
        let mut found = [0; 8];
        self.perform(operation, &[], &mut found).await?;
        Ok(u64::from_ne_bytes(found))
    }

    async fn perform(&self, operation: Operation, bytes: &[u8], answer: &mut [u8]) -> Result<()> {
        let performed = perform(&self.queues.0, operation, bytes, answer).await;
        performed.map_err(|error| error.during(operation.step(), self.peer_address()))
    }
}
