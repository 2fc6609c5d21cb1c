//! An open connection, whatever its queues.

mod handshake;
mod life;
mod messages;
mod queues;
mod shared;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use handshake::Handshake;
use ibcm_datapath::QpControl;
use ibcm_mad::{Path, QpAttributes};
pub(crate) use life::{Life, keep_house};
pub use messages::Messages;
pub use queues::Queues;
pub(crate) use shared::{Protocol, Shared};

use crate::cm::Id;
use crate::deadline::Deadline;
use crate::{Domain, Error, Result, Terms};

/// An open reliable connection. It puts nothing of its own on the wire, so it can speak any protocol.
///
/// `Q` says how data moves: by copy ([`Messages`]), in your own buffers ([`Queues`]), or through
/// queues that you hold yourself (`()`).
///
/// When the peer disconnects, the stack confirms and flushes the queues by itself. Dropping the
/// connection does the same from this side, and never waits.
pub struct Connection<Q = Messages> {
    // First, so that the peer is told before the queues are torn down.
    pub(crate) id: Id,
    pub(crate) life: Arc<Life>,
    pub(crate) queues: Q,
    queue_pair: QpControl,
    local: SocketAddr,
    peer: SocketAddr,
    path: Path,
    terms: Terms,
    pub(crate) timeout: Duration,
    pub(crate) keepalive: Option<Duration>,
    pub(crate) confirm_by: Deadline,
}

impl<Q> Connection<Q> {
    /// Our address and port.
    pub fn local_address(&self) -> SocketAddr {
        self.local
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> SocketAddr {
        self.peer
    }

    /// The peer's bytes from the handshake. No length travels, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.terms.private_data
    }

    /// All that the peer brought to the handshake.
    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    /// The path to the peer, with the MTU that both ends use.
    pub fn path(&self) -> Path {
        self.path
    }

    /// The domain whose buffers it takes, and whose exposed memory the peer can reach.
    pub fn domain(&self) -> &Domain {
        self.queue_pair.domain()
    }

    /// The queue pair's attributes, as the device has them now.
    pub fn qp_attributes(&self) -> Result<QpAttributes> {
        Ok(self.queue_pair.query()?)
    }

    /// Whether neither end has ended it.
    pub fn is_open(&self) -> bool {
        self.life.now().end.is_none()
    }

    /// Waits until the client has confirmed our acceptance, within the options' timeout.
    pub fn wait_confirmed(&self) -> Result<()> {
        let seen = self.life.wait(self.confirm_by, |seen| seen.confirmed || seen.end.is_some());
        match seen.end {
            _ if seen.confirmed => Ok(()),
            Some(end) => Err(end.error()),
            None => Err(self.give_up()),
        }
        .map_err(|error| error.during("accept from", self.peer))
    }

    /// Ends it, without waiting. Operations under way are flushed, on any thread; messages that
    /// have arrived can still be read.
    pub fn disconnect(&self) {
        self.life.end(None);
        // It can only have ended already.
        self.id.disconnect().ok();
    }

    /// Waits until both ends agree that it is over, whichever ended it. Returns whether they do.
    pub fn wait_closed(&self, timeout: Duration) -> bool {
        self.life.wait(Deadline::after(timeout), |seen| seen.closed).closed
    }

    /// Ends it, and waits for the peer to confirm, within the options' timeout.
    pub fn close(self) -> Result<()> {
        self.disconnect();
        self.wait_closed(self.timeout)
            .then_some(())
            .ok_or_else(|| Error::late().during("disconnect from", self.peer))
    }

    fn take_queues(self) -> (Connection<()>, Q) {
        let Self {
            id,
            life,
            queues,
            queue_pair,
            local,
            peer,
            path,
            terms,
            timeout,
            keepalive,
            confirm_by,
        } = self;
        (
            Connection {
                id,
                life,
                queues: (),
                queue_pair,
                local,
                peer,
                path,
                terms,
                timeout,
                keepalive,
                confirm_by,
            },
            queues,
        )
    }

    /// Withdraws an acceptance that was not confirmed in time.
    pub(crate) fn give_up(&self) -> Error {
        let error = Error::unanswered();
        self.life.close(Some(error.clone()));
        if self.id.reject(&[]).is_err() {
            self.disconnect();
        }
        error
    }
}

impl<Q> fmt::Debug for Connection<Q> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({} to {})", self.local, self.peer)
    }
}
