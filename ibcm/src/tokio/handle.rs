//! What every async connection has, whatever its queues: its state, and the ways to end it. A
//! `Handle` wraps a blocking connection with no queues, and leaves its slow calls to workers.

use std::ops::Deref;
use std::sync::Arc;

use ibcm_sys::workers;

use super::driver::until;
use super::pool::{self, DropOnWorker};
use super::support::within;
use crate::deadline::Deadline;
use crate::runtime::ConnState;
use crate::{Connection, Error, Result};

/// A share in a connection. Dropping the last one has a worker drop the connection.
pub(super) struct Handle(Option<Arc<Connection<()>>>);

impl Handle {
    pub fn new(connection: Arc<Connection<()>>) -> Self {
        Self(Some(connection))
    }

    /// Has a worker make a slow call.
    pub async fn run<R: Send + 'static>(
        &self,
        call: impl FnOnce(&Connection<()>) -> Result<R> + Send + 'static,
    ) -> Result<R> {
        let connection = Arc::clone(self);
        pool::run(move || call(&connection)).await.map(DropOnWorker::into_inner)
    }

    /// Ends the connection now, and has a worker flush and tell the peer.
    pub fn disconnect(&self) {
        self.control.end(None);
        let connection = Arc::clone(self);
        workers::submit(move || connection.disconnect());
    }

    /// Ends the connection, and waits until a worker has flushed it and told the peer.
    pub async fn disconnect_and_wait(&self) -> Result<()> {
        self.control.end(None);
        self.run(|connection| {
            connection.disconnect();
            Ok(())
        })
        .await
    }

    /// Waits until the state is as wanted or the deadline comes, and returns whether it is.
    pub async fn wait(
        &self,
        deadline: Deadline,
        is_reached: fn(&ConnState) -> bool,
    ) -> Result<bool> {
        let state = &self.control.state;
        let reached = until(&state.changed, || Ok(is_reached(state).then_some(())));
        Ok(within(deadline, reached).await?.is_some())
    }

    /// Waits for the end, and gives its cause.
    pub async fn ended(&self) -> Error {
        let state = &self.control.state;
        until(&state.changed, || Ok(state.require_open().err())).await.unwrap_or_else(|cause| cause)
    }
}

impl Deref for Handle {
    type Target = Arc<Connection<()>>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        drop(self.0.take().and_then(Arc::into_inner).map(DropOnWorker::new));
    }
}
