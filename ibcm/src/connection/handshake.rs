//! What a route and a request have in common: an ID with a link, on its way to a connection.

use std::sync::Arc;

use ibcm_datapath::QpControl;
use ibcm_mad::{Path, QpAttributes, QpState};

use super::control::Control;
use crate::cm::{Id, Parameters};
use crate::deadline::Deadline;
use crate::runtime::{ConnState, Lease};
use crate::{Access, Address, ConnParams, Domain, Error, Options, Result};

#[derive(Debug)]
pub(crate) struct Handshake {
    pub id: Id,
    pub options: Options,
    pub local: Address,
    pub peer: Address,
    pub path: Path,
    pub domain: Domain,
    /// The port's number and our entry in its P_Key table.
    port: (u8, u16),
    attached: Option<(QpControl, Arc<ConnState>)>,
}

impl Handshake {
    /// It takes the ID off its channel, if it has one.
    pub fn new(id: Id, options: &Options) -> Result<Box<Self>> {
        let (runtime, key) = (id.runtime(), id.key());
        let (found, known) = runtime.report(|core| {
            core.ids.migrate(key, None)?;
            let ends = core.ids.local_address(key).zip(core.ids.peer_address(key));
            let link =
                core.ids.link(key).map(|link| (link.path, (link.port.number, link.pkey_index)));
            Ok::<_, Error>((ends.zip(link), core.domain(key)?.1.cloned()))
        })?;
        let ((local, peer), (path, port)) = found.ok_or_else(Error::stopped)?;
        let domain = known.map_or_else(|| runtime.domain(key), Ok)?;
        Ok(Box::new(Self {
            id,
            options: options.clone(),
            local,
            peer,
            path,
            domain,
            port,
            attached: None,
        }))
    }

    /// Takes note of paths that the ID has been given since.
    pub fn update_link(&mut self) -> Result<()> {
        let link = *self.id.runtime().lock().ids.link(self.id.key()).ok_or_else(Error::stopped)?;
        (self.path, self.port) = (link.path, (link.port.number, link.pkey_index));
        Ok(())
    }

    /// What moves its queue pair to INIT. The peer's rights are given on the way to RTR.
    pub fn init_attributes(&self) -> QpAttributes {
        let mut init = QpAttributes::for_state(QpState::Init);
        (init.port, init.pkey_index) = (Some(self.port.0), Some(self.port.1));
        init.access = Some(Access::empty());
        init
    }

    /// Takes a queue pair of the user's making, and moves it to INIT.
    pub fn adopt(&mut self, queue_pair: QpControl) -> Result<()> {
        self.id.runtime().attach(self.id.key(), &queue_pair)?;
        self.attached = Some((queue_pair, Arc::new(ConnState::new(None))));
        Ok(())
    }

    /// Takes a queue pair that was made in its domain, with its [`init_attributes`](Self::init_attributes).
    pub fn attach(
        &mut self,
        queue_pair: QpControl,
        state: Arc<ConnState>,
        lease: Option<Box<Lease>>,
    ) -> Result<()> {
        state.key.get_or_init(|| self.id.key());
        let mut core = self.id.runtime().lock();
        core.ids.require_undecided(self.id.key())?;
        let entry = core.entry(self.id.key())?;
        (entry.qp, entry.lease) = (Some(queue_pair.clone()), lease);
        drop(core);
        self.attached = Some((queue_pair, state));
        Ok(())
    }

    pub fn queue_pair(&self) -> Option<&QpControl> {
        self.attached.as_ref().map(|(queue_pair, _)| queue_pair)
    }

    pub fn parameters(&self, request: Option<&ConnParams>) -> Parameters {
        self.options.parameters(&self.domain.device().limits(), request)
    }

    /// Has the runtime follow the ID's events from now on.
    pub fn open(self: Box<Self>, params: ConnParams, is_confirmed: bool) -> Result<Control> {
        let Self { id, options, local, peer, attached, .. } = *self;
        let (queue_pair, state) =
            attached.expect("only a `Pending` gets here, and it has attached");
        let keepalive = options.keepalive.filter(|_| state.keepalive.get().is_some());
        let path = id.runtime().open(id.key(), &state, is_confirmed, keepalive)?;
        let timeout = options.timeout;
        let confirm_by = if is_confirmed { Deadline::NEVER } else { Deadline::after(timeout) };
        Ok(Control { id, state, queue_pair, local, peer, path, params, timeout, confirm_by })
    }
}
