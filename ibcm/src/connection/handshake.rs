//! What a `Route` and a `Request` have in common: an ID with a path, on its way to a connection. A
//! `Handshake` chooses the protection domain, holds the queue pair, and ends as a `Control`.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use ibcm_datapath::QpControl;
use ibcm_mad::{Path, QpAttributes, QpState};
use ibcm_sys::Mutex;

use super::control::Control;
use crate::cm::{Id, Parameters};
use crate::deadline::Deadline;
use crate::runtime::{ConnState, Lease, QpSettings, ReadyQp};
use crate::{Access, Address, ConnParams, Domain, Error, Options, Result};

pub(crate) struct Handshake {
    pub id: Id,
    pub options: Options,
    pub local: Address,
    pub peer: Address,
    pub path: Path,
    /// The device's shared domain.
    pub shared_domain: Domain,
    /// The connection's own domain, if it is needed before the queue pair is made.
    own_domain: OnceLock<Result<Domain>>,
    /// Whether the program has been given `own_domain`, and so may have registered memory there.
    is_domain_given: AtomicBool,
    /// The pooled queue pair that `own_domain` belongs to, if it came from a pool.
    pub pooled: Mutex<Option<Box<(QpSettings, ReadyQp)>>>,
    /// The port's number and our entry in its P_Key table.
    port: (u8, u16),
    attached: Option<(QpControl, Arc<ConnState>)>,
}

pub(crate) enum DomainChoice {
    Shared,
    Own(Domain),
    New,
}

impl fmt::Debug for Handshake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handshake({} with {})", self.local, self.peer)
    }
}

impl Handshake {
    /// Starts from an ID that has a route or a request, and takes that ID off its channel.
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
        let shared_domain = known.map_or_else(|| runtime.domain(key), Ok)?;
        let (own_domain, is_domain_given, pooled) = Default::default();
        Ok(Box::new(Self {
            id,
            options: options.clone(),
            local,
            peer,
            path,
            shared_domain,
            own_domain,
            is_domain_given,
            pooled,
            port,
            attached: None,
        }))
    }

    pub fn set_options(&mut self, options: &Options) -> Result<()> {
        options.apply(self.id.runtime().lock().ids.options(self.id.key())?)?;
        self.options = options.clone();
        Ok(())
    }

    /// Reads the ID's path again, after the program has set paths of its own.
    pub fn update_link(&mut self) -> Result<()> {
        let link = *self.id.runtime().lock().ids.link(self.id.key()).ok_or_else(Error::stopped)?;
        (self.path, self.port) = (link.path, (link.port.number, link.pkey_index));
        Ok(())
    }

    /// The attributes that move the queue pair to INIT. The peer's rights are given on the way to
    /// RTR.
    pub fn init_attributes(&self) -> QpAttributes {
        let mut init = QpAttributes::for_state(QpState::Init);
        (init.port, init.pkey_index) = (Some(self.port.0), Some(self.port.1));
        init.access = Some(Access::empty());
        init
    }

    /// The domain that its queue pair has, or will have.
    pub fn domain(&self) -> &Domain {
        if let Some(queue_pair) = self.queue_pair() {
            return queue_pair.domain();
        }
        if self.options.shared_domain && !self.is_domain_given.load(Relaxed) {
            return &self.shared_domain;
        }
        self.is_domain_given.store(true, Relaxed);
        // If that could not be made, making the queue pair fails with the cause.
        self.own_domain().as_ref().unwrap_or(&self.shared_domain)
    }

    /// Does the slow part of [`domain`](Self::domain) now.
    #[cfg(feature = "tokio")]
    pub fn make_domain(&self) {
        if !self.options.shared_domain {
            self.own_domain();
        }
    }

    fn own_domain(&self) -> &Result<Domain> {
        self.own_domain.get_or_init(|| {
            let (shared, peer) = (&self.shared_domain, self.path.destination);
            let take = || self.id.runtime().take_likely(shared, &self.init_attributes(), peer);
            match (self.options.pool > 0).then(take).flatten() {
                Some(pooled) => Ok(self.pooled.lock().insert(Box::new(pooled)).1.domain.clone()),
                None => Ok(shared.device().create_domain()?),
            }
        })
    }

    /// Which domain its queue pair is to be made in. `may_share` is for the program's own buffers,
    /// which may be of the shared domain.
    pub fn choose_domain(&self, may_share: bool) -> Result<DomainChoice> {
        let is_meant = || may_share && self.id.runtime().was_given(&self.shared_domain);
        if !self.is_domain_given.load(Relaxed) && (self.options.shared_domain || is_meant()) {
            return Ok(DomainChoice::Shared);
        }
        Ok(self.own_domain.get().cloned().transpose()?.map_or(DomainChoice::New, DomainChoice::Own))
    }

    /// Takes a queue pair of the user's making, and moves it to INIT.
    pub fn adopt(&mut self, queue_pair: QpControl) -> Result<()> {
        self.own_domain.get().cloned().transpose()?;
        self.id.runtime().attach(self.id.key(), &queue_pair)?;
        let state = Arc::new(ConnState::new(None));
        state.key.get_or_init(|| self.id.key());
        if let Some(keepalive) = queue_pair.watch(state.reporter(self.id.runtime().monitor())) {
            state.keepalive.get_or_init(|| keepalive);
        }
        self.attached = Some((queue_pair, state));
        Ok(())
    }

    /// Takes a queue pair that was made in its domain, with its
    /// [`init_attributes`](Self::init_attributes).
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

    pub fn state(&self) -> Option<&ConnState> {
        self.attached.as_ref().map(|(_, state)| &**state)
    }

    pub fn parameters(&self, request: Option<&ConnParams>) -> Parameters {
        self.options.parameters(&self.shared_domain.device().limits(), request)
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
