//! What a route and a request have in common: an ID with a link, on its way to a connection.

use std::sync::{Arc, OnceLock};

use ibcm_datapath::{Bell, QpControl};
use ibcm_mad::Path;

use super::{Connection, Life};
use crate::cm::{Id, Parameters};
use crate::deadline::Deadline;
use crate::{Address, ConnParams, Domain, Error, Options, Result};

#[derive(Debug)]
pub(crate) struct Handshake {
    pub id: Id,
    pub options: Options,
    pub local: Address,
    pub peer: Address,
    pub path: Path,
    pub domain: Domain,
    attached: OnceLock<(QpControl, Arc<Life>)>,
}

impl Handshake {
    pub fn new(id: Id, options: Options) -> Result<Self> {
        let (Some(local), Some(peer), Some(path)) =
            (id.local_address(), id.peer_address(), id.path())
        else {
            return Err(Error::stopped());
        };
        Ok(Self { domain: id.domain()?, id, options, local, peer, path, attached: OnceLock::new() })
    }

    /// `bell` is rung whenever the connection's life changes.
    pub fn attach(&self, queue_pair: QpControl, bell: Option<Bell>) -> Result<()> {
        self.attach_with(queue_pair, Arc::new(Life::new(false, bell)))
    }

    pub(super) fn attach_with(&self, queue_pair: QpControl, life: Arc<Life>) -> Result<()> {
        self.id.attach(queue_pair.clone())?;
        self.attached.get_or_init(|| (queue_pair, life));
        Ok(())
    }

    pub fn parameters(&self, request: Option<&ConnParams>) -> Parameters {
        self.options.parameters(&self.domain.device().limits(), request)
    }

    /// Hands the ID's events to the stack's workers from now on.
    pub fn into_connection<Q>(
        self,
        terms: ConnParams,
        confirmed: bool,
        queues: Q,
    ) -> Result<Connection<Q>> {
        let Self { id, options, local, peer, attached, .. } = self;
        let (queue_pair, life) =
            attached.into_inner().expect("only a `Pending` gets here, and it has attached");
        confirmed.then(|| life.begin_confirmed());
        let runtime = id.runtime();
        let keepalive = options.keepalive.filter(|_| life.sentry.get().is_some());
        runtime.minder.mind(id.key(), &life, &queue_pair, keepalive);
        let link = runtime.with(|state, _| {
            state.manager.migrate(id.key(), runtime.housekeeping)?;
            state.lives.insert(id.key(), life.clone());
            // The MTU may have been lowered during the handshake.
            state.manager.link(id.key()).filter(|_| !state.stopped).ok_or_else(Error::stopped)
        })?;
        let (timeout, path) = (options.timeout, link.path);
        Ok(Connection {
            id,
            life,
            queues,
            queue_pair,
            local,
            peer,
            path,
            terms,
            timeout,
            confirm_by: Deadline::after(timeout),
        })
    }
}
