//! Sending and receiving, for a socket whose calls block. These calls find the peer and check the
//! length, and `queues` posts and waits.

use std::time::Duration;

use super::{Datagram, Peer, ToPeer};
use crate::deadline::Deadline;
use crate::{Error, ErrorKind, Result};

impl Datagram {
    /// Sends one datagram, and waits until it has left. An address, or a peer from
    /// [`look_up`](Self::look_up), is looked up first if its answer is over 10 s old, and
    /// a group that has not been joined is joined for sending.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `bytes` exceeds the MTU, and those of
    /// [`look_up`](Self::look_up) or [`join`](Self::join). A datagram that is lost on its way is no
    /// error.
    #[doc(alias = "rdma_post_ud_send")]
    pub fn send_to(&self, bytes: &[u8], to: impl ToPeer) -> Result<()> {
        self.send(bytes, &to.to_peer(self)?, None)
    }

    /// Sends a datagram with immediate data. Linux's `udaddy` replies to the queue pair that it
    /// names.
    ///
    /// It fails as [`send_to`](Self::send_to) does.
    #[doc(alias = "IBV_WR_SEND_WITH_IMM")]
    pub fn send_to_with_immediate(
        &self,
        bytes: &[u8],
        to: impl ToPeer,
        immediate: u32,
    ) -> Result<()> {
        self.send(bytes, &to.to_peer(self)?, Some(immediate))
    }

    pub(crate) fn require_fit(&self, bytes: &[u8], to: &Peer) -> Result<()> {
        let limit = to.mtu.min(self.params.mtu).bytes().unwrap_or(0);
        if bytes.len() > limit {
            let cause = format!(
                "a datagram of {} bytes exceeds the MTU of {limit}; split it, or use a connection",
                bytes.len()
            );
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(())
    }

    fn send(&self, bytes: &[u8], to: &Peer, immediate: Option<u32>) -> Result<()> {
        self.require_fit(bytes, to)?;
        let deadline = Deadline::after(self.options.timeout);
        let sent = self.queues.send(
            &self.state,
            deadline,
            bytes,
            (&self.address_of(to), to.qpn),
            immediate,
        );
        sent.map_err(|error| error.during("send from", self.address))
    }

    /// Waits for a datagram, and gives its length and a peer to reply to. What does not fit in
    /// `into` is lost, as with UDP; [`mtu`](Self::mtu) bytes always suffice.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Transfer`] if the queue pair has failed, and [`ErrorKind::Stopped`] or
    /// [`ErrorKind::DeviceRemoved`] if the stack or the device has gone.
    pub fn recv_from(&self, into: &mut [u8]) -> Result<(usize, Peer)> {
        self.recv_from_timeout(into, Duration::MAX)
    }

    /// Takes a datagram if one has come, or fails with [`ErrorKind::WouldBlock`].
    pub fn try_recv_from(&self, into: &mut [u8]) -> Result<(usize, Peer)> {
        self.recv_from_timeout(into, Duration::ZERO).map_err(Error::of_try)
    }

    /// Waits for a datagram, or fails with [`ErrorKind::TimedOut`] after `timeout`.
    pub fn recv_from_timeout(&self, into: &mut [u8], timeout: Duration) -> Result<(usize, Peer)> {
        let received = self.queues.receive(&self.state, Deadline::after(timeout), into);
        let (length, sender) =
            received.map_err(|error| error.during("receive on", self.address))?;
        Ok((length, Peer::of_sender(sender, self.params.mtu)))
    }
}
