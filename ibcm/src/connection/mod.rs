//! An open connection, whatever its queues.

pub(crate) mod copying;
mod handshake;
mod life;
mod messages;
mod queues;
mod shared;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use handshake::Handshake;
use ibcm_datapath::{AsyncEvent, QpControl};
use ibcm_mad::{Path, QpAttributes};
pub(crate) use life::{Life, keep_house};
pub use messages::Messages;
pub use queues::Queues;
#[cfg(feature = "tokio")]
pub(crate) use shared::View;
pub(crate) use shared::{Protocol, Shared};

use crate::cm::Id;
use crate::deadline::Deadline;
use crate::{Address, ConnParams, Domain, Error, Paths, Result};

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
    local: Address,
    peer: Address,
    path: Path,
    terms: ConnParams,
    pub(crate) timeout: Duration,
    pub(crate) confirm_by: Deadline,
}

impl<Q> Connection<Q> {
    /// Our address and port.
    pub fn local_address(&self) -> Address {
        self.local
    }

    /// The peer's address and port.
    pub fn peer_address(&self) -> Address {
        self.peer
    }

    /// The peer's bytes from the handshake. No length travels, so they are padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.terms.private_data
    }

    /// All that the peer brought to the handshake.
    pub fn terms(&self) -> &ConnParams {
        &self.terms
    }

    /// The path to the peer, with the MTU that both ends use.
    pub fn path(&self) -> Path {
        self.id.runtime().follow_migration(self.id.key());
        self.id.path().unwrap_or(self.path)
    }

    /// The path to fail over to, if there is one.
    pub fn alternate_path(&self) -> Option<Path> {
        self.id.runtime().follow_migration(self.id.key());
        self.id.alternate_path()
    }

    /// Gives both ends a path to fail over to, within the options' timeout. Whatever the outcome,
    /// the connection stays open. Linux never answers: give it one by [`Route::set_paths`](crate::Route::set_paths).
    pub fn load_alternate(&self, paths: impl Into<Paths>) -> Result<()> {
        self.wait_confirmed()?;
        self.life.settle_alternate(None);
        let settled = || {
            let seen = self.life.wait(Deadline::after(self.timeout), |seen| {
                seen.alternate.is_some() || seen.end.is_some()
            });
            seen.alternate
                .unwrap_or_else(|| Err(seen.end.map_or_else(Error::late, life::End::error)))
        };
        self.id
            .load_alternate(paths)
            .and_then(|()| settled())
            .map_err(|error| error.during("load a path to", self.peer))
    }

    /// Moves to the alternate path now, as the device would on a fault. The peer's device follows.
    pub fn migrate(&self) -> Result<()> {
        self.id.migrate_path().map_err(|error| error.during("migrate the path to", self.peer))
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

    /// Why it has ended, if that was by a failure. The first cause stands.
    pub fn failure(&self) -> Option<Error> {
        match self.life.now().end? {
            life::End::Orderly => None,
            life::End::Failed(cause) => Some(cause.during("connection with", self.peer)),
        }
    }

    /// Waits until it has ended, without reading from it. Gives the cause of a failure, `Ok` if
    /// either end closed it, and [`TimedOut`](crate::ErrorKind::TimedOut) while it is still open.
    pub fn wait_ended(&self, timeout: Duration) -> Result<()> {
        let end = self.life.wait(Deadline::after(timeout), |seen| seen.end.is_some()).end;
        end.ok_or_else(|| Error::late().during("wait for", self.peer))?;
        self.failure().map_or(Ok(()), Err)
    }

    pub(crate) fn follow_incident(&self, incident: AsyncEvent) {
        self.id.runtime().minder.follow(self.id.key(), &self.life, incident);
    }

    /// As if the device had reported a fatal error of the queue pair.
    pub(crate) fn force_error(&self) {
        self.follow_incident(AsyncEvent::Fatal);
        crate::runtime::flush(&self.queue_pair);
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
        let Self { id, life, queues, queue_pair, local, peer, path, terms, timeout, confirm_by } =
            self;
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
