//! The blocking calls that copy: messages, RDMA reads and writes, and atomic operations. Each call
//! waits for its own completion. These are the public methods, and `messages` does the work.

use std::time::Duration;

use super::copying::Operation;
use super::messages::Messages;
use super::open::Connection;
use crate::deadline::Deadline;
use crate::{Error, Remote, Result};

impl Connection<Messages> {
    /// Sends one message, and waits until the peer's device has it. It must fit the peer's receive.
    ///
    /// # Errors
    ///
    /// [`Closed`](crate::ErrorKind::Closed) if either end has closed the connection, and
    /// [`Transfer`](crate::ErrorKind::Transfer) if an operation has failed, as when the message is
    /// too long or the peer is dead. After any other [failure](Self::failure) of the connection,
    /// the call gives that.
    #[doc(alias("rdma_post_send", "ibv_post_send", "IBV_WR_SEND"))]
    pub fn send(&self, message: &[u8]) -> Result<()> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Sends as [`send`](Self::send) does, but fails with [`TimedOut`](crate::ErrorKind::TimedOut)
    /// after `timeout`. The message may then still arrive.
    pub fn send_timeout(&self, message: &[u8], timeout: Duration) -> Result<()> {
        self.queues.perform(&self.control, Operation::Send, message, &mut [], timeout)
    }

    /// Waits for the next message. Gives `None` once the connection is closed and all are read.
    ///
    /// # Errors
    ///
    /// The cause of the connection's [failure](Self::failure), once all messages are read. A failed
    /// operation or a dead peer gives [`Transfer`](crate::ErrorKind::Transfer).
    #[doc(alias("rdma_post_recv", "rdma_get_recv_comp"))]
    pub fn recv(&self) -> Result<Option<Vec<u8>>> {
        self.recv_timeout(Duration::MAX)
    }

    /// Waits for a message, or fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        let received = self.queues.recv(&self.control, Deadline::after(timeout));
        received.map_err(|error| error.during("receive from", self.control.peer))
    }

    /// Takes a message if one has come, or fails with [`WouldBlock`](crate::ErrorKind::WouldBlock).
    pub fn try_recv(&self) -> Result<Option<Vec<u8>>> {
        self.recv_timeout(Duration::ZERO).map_err(Error::of_try)
    }

    /// Waits until each send, write, read and atomic operation that has been posted so far has
    /// taken effect or never will. That includes those whose calls have timed out.
    ///
    /// It gives true if all have. After false the connection has ended, some may have, and no
    /// packet of the others is left in the network.
    ///
    /// It fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn wait_settled(&self, timeout: Duration) -> Result<bool> {
        let settled = self.queues.wait_settled(&self.control, Deadline::after(timeout));
        settled.map_err(|error| error.during("wait for", self.control.peer))
    }

    /// Writes `bytes` to the start of the peer's memory `to`, and waits until they are there.
    ///
    /// # Errors
    ///
    /// Those of [`send`](Self::send). If the peer's key does not allow the write, the kind is
    /// [`Transfer`](crate::ErrorKind::Transfer) and the connection ends. It is
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is shorter than `bytes`.
    #[doc(alias("rdma_post_write", "IBV_WR_RDMA_WRITE"))]
    pub fn write(&self, to: Remote, bytes: &[u8]) -> Result<()> {
        self.write_timeout(to, bytes, Duration::MAX)
    }

    /// Writes as [`write`](Self::write) does, but fails with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`. The bytes may then still be
    /// written, until [`wait_settled`](Self::wait_settled) has returned.
    pub fn write_timeout(&self, to: Remote, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.queues.perform(&self.control, Operation::Write(to), bytes, &mut [], timeout)
    }

    /// Fills `into` from the start of the peer's memory `from`, by an RDMA read.
    ///
    /// # Errors
    ///
    /// Those of [`write`](Self::write), and [`WrongState`](crate::ErrorKind::WrongState) if the
    /// handshake agreed on a read depth of 0.
    #[doc(alias("rdma_post_read", "IBV_WR_RDMA_READ"))]
    pub fn read(&self, from: Remote, into: &mut [u8]) -> Result<()> {
        self.read_timeout(from, into, Duration::MAX)
    }

    /// Reads, or fails with [`TimedOut`](crate::ErrorKind::TimedOut) after `timeout`.
    pub fn read_timeout(&self, from: Remote, into: &mut [u8], timeout: Duration) -> Result<()> {
        self.queues.perform(&self.control, Operation::Read(from), &[], into, timeout)
    }

    /// Adds to the peer's 8 bytes at `at`, whose address is a multiple of 8, and gives what they
    /// held.
    ///
    /// It fails as [`read`](Self::read) does.
    #[doc(alias = "IBV_WR_ATOMIC_FETCH_AND_ADD")]
    pub fn fetch_add(&self, at: Remote, addend: u64) -> Result<u64> {
        self.atomic(Operation::FetchAdd { at, addend })
    }

    /// Replaces the peer's 8 bytes at `at` with `new` if they hold `expected`, and gives what they
    /// held.
    ///
    /// It fails as [`read`](Self::read) does.
    #[doc(alias = "IBV_WR_ATOMIC_CMP_AND_SWP")]
    pub fn compare_swap(&self, at: Remote, expected: u64, new: u64) -> Result<u64> {
        self.atomic(Operation::CompareSwap { at, expected, new })
    }

    fn atomic(&self, operation: Operation) -> Result<u64> {
        let mut found = [0; 8];
        self.queues.perform(&self.control, operation, &[], &mut found, Duration::MAX)?;
        Ok(u64::from_ne_bytes(found))
    }
}
