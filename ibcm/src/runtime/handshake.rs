//! The handshake, and the queue pair transitions that go with it.
//!
//! Transitions are slow on hardware, so a step only gives their attributes. REP and RTU leave once
//! the queue pair is in RTS, so that a failed transition is never announced as a success. Linux's
//! `cma_accept_ib` and `cma_rep_recv` keep the same order. `make_ready` is where a connection's
//! queue pair reaches RTS.

use std::sync::Arc;
use std::time::Duration;

use ibcm_cm_core::ReadDepths;
use ibcm_cm_core::id::{CallError, IdKey, IdState, QpType};
use ibcm_datapath::{Limits, QpControl};
use ibcm_mad::cm::Ece;
use ibcm_mad::{Access, QpAttributes, QpState};

use super::catch_up::FIRST_PERIOD;
use super::conn_state::ConnState;
use super::entry::{Entry, Phase};
use super::monitor::NAK_DELAY;
use super::state::Core;
use super::step::Runtime;
use super::teardown::flush;
use crate::cm::Parameters;
use crate::{ConnParams, Error, ErrorKind, Path, Reach, Result};

const TO_READY: [QpState; 3] = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];

/// A peer that may read may flush too, if the device can, as in Linux's `cm_init_qp_init_attr`.
fn grant_flush(attributes: &mut QpAttributes, limits: &Limits) {
    if let Some(access) = attributes.access.as_mut().filter(|it| it.contains(Access::REMOTE_READ))
        && limits.flush
    {
        *access |= Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
    }
}

impl Runtime {
    /// Moves a new queue pair to INIT, or one for datagrams to RTS, and gives it to an ID.
    pub fn attach(&self, key: IdKey, queue_pair: &QpControl) -> Result<()> {
        let invalid = |cause| Err(Error::new(ErrorKind::InvalidInput, cause));
        // By name, as it may have been made in another context of that device.
        if queue_pair.device().name() != self.domain(key)?.device().name() {
            return invalid("the queue pair belongs to another device than the ID");
        }
        let mut core = self.lock();
        if core.entry(key)?.qp.is_some() {
            return Err(Error::new(ErrorKind::WrongState, "the ID has a queue pair already"));
        }
        let wanted = if queue_pair.is_datagram() { QpType::Datagram } else { QpType::Reliable };
        if core.ids.kind(key).is_some_and(|kind| kind.qp_type != wanted) {
            return invalid("the queue pair is of another kind than the ID");
        }
        drop(core);
        for &state in &TO_READY[..if queue_pair.is_datagram() { 3 } else { 1 }] {
            let attributes = self.qp_attributes(key, state)?;
            if queue_pair.is_datagram() || !queue_pair.is_initialised_for(&attributes) {
                queue_pair.modify(&attributes)?;
            }
        }
        self.lock().entry(key)?.qp = Some(queue_pair.clone());
        Ok(())
    }

    pub fn attached(&self, key: IdKey) -> Option<QpControl> {
        self.lock().ids.data(key).ok()?.qp.clone()
    }

    /// What moves a queue pair to INIT, RTR or RTS.
    pub fn qp_attributes(&self, key: IdKey, state: QpState) -> Result<QpAttributes> {
        let mut core = self.lock();
        if !core.ids.is_for_datagrams(key) || !TO_READY.contains(&state) {
            let mut attributes = core.ids.qp_attributes(key, state)?;
            grant_flush(&mut attributes, &self.limits(&mut core, key)?);
            return Ok(attributes);
        }
        drop(core);
        let (.., own) = self.datagram_params(key)?;
        Ok(QpAttributes::for_datagrams(state, own.port, own.pkey_index, own.qkey))
    }

    /// Takes a queue pair to RTS by `modify`, from RESET or from an INIT that `is_initialised`.
    pub fn make_ready<E: From<Error>>(
        &self,
        key: IdKey,
        is_initialised: impl FnOnce(&QpAttributes) -> bool,
        modify: impl Fn(&QpAttributes) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut core = self.lock();
        let (limits, mut transitions) = (self.limits(&mut core, key), core.ids.transitions(key));
        drop(core);
        let [init, receiving, sending] =
            transitions.as_mut().map_err(|cause| Error::from(*cause))?;
        grant_flush(init, &limits?);
        if !is_initialised(init) {
            modify(init)?;
        }
        // Only now are the peer's rights known, and they need no transition of their own.
        receiving.access = init.access;
        modify(receiving)?;
        modify(sending)
    }

    /// Sends a request, or for datagrams a lookup.
    pub fn connect(&self, key: IdKey, given: &Parameters) -> Result<()> {
        let mut core = self.lock();
        let is_bare = core.entry(key)?.qp.is_none() && !core.ids.is_for_datagrams(key);
        if let Some(port) = core.ids.port(key) {
            let qpn = given.qpn.filter(|_| is_bare);
            let versions =
                ibcm_sys::MutexGuard::unlocked(&mut core, || self.host.versions(port, qpn));
            core.ids.set_versions(key, versions);
        }
        if core.ids.is_for_datagrams(key) {
            let mut params = ConnParams::default();
            params.private_data = given.private_data.clone();
            return Ok(self.step_with(core, true, |core, now| core.ids.connect(now, key, &params))?);
        }
        let limits = self.limits(&mut core, key)?;
        self.step_with(core, false, |core, now| {
            let mut params = core.conn_params(key, given, &limits)?;
            let entry = core.entry(key)?;
            if let Some(queue_pair) = entry.qp.as_ref().filter(|_| given.ece == Ece::default()) {
                params.ece = queue_pair.ece_to_offer();
                entry.has_offered_ece = params.ece.vendor != 0;
            }
            Ok(core.ids.connect(now, key, &params)?)
        })
    }

    /// The error for a request or lookup that has had no answer.
    pub fn unanswered(&self, key: IdKey) -> Error {
        let core = self.lock();
        let port = core.ids.port(key).filter(|_| core.ids.has_skipped_standard_version(key));
        drop(core);
        let why = match port.and_then(|port| self.host.reach(port)) {
            None => return Error::unanswered(),
            Some(Reach::OwnVersionOnly(why)) => why,
            Some(_) => "this process has no queue pair of that number, and beside ib_cm it may name no other".into(),
        };
        let cause = format!(
            "no answer in time from any ibcm at that address; Linux's CM was not asked, as {why}"
        );
        Error::new(ErrorKind::TimedOut, cause)
    }

    /// Sets the read depths with which a request will be accepted, for a queue pair that is moved
    /// before the acceptance.
    pub fn set_depths(&self, key: IdKey, given: &Parameters) -> Result<()> {
        let mut core = self.lock();
        let limits = self.limits(&mut core, key)?;
        let depths = given.depths(core.ids.asked_depths(key), &limits)?;
        // If the ID is no request, accepting says so.
        let _ = core.ids.set_depths(key, depths);
        Ok(())
    }

    /// Accepts a request. An attached queue pair is moved to RTS first.
    pub fn accept(&self, key: IdKey, given: &Parameters) -> Result<()> {
        let mut core = self.lock();
        let limits = self.limits(&mut core, key)?;
        if core.ids.is_for_datagrams(key) {
            let mut params = core.conn_params(key, given, &limits)?;
            drop(core);
            params.qkey = self.datagram_params(key)?.2.qkey;
            return Ok(self.step(|core, now| core.ids.accept(now, key, &params))?);
        }
        if core.ids.state(key) != Some(IdState::Requested) {
            return Err(core.ids.refusal(key).into());
        }
        let mut params = core.conn_params(key, given, &limits)?;
        core.ids.prepare_accept(key, &params)?;
        let attached = core.entry(key)?.qp.clone();
        let peer_ece = (given.ece == Ece::default()).then(|| core.ids.peer_ece(key));
        drop(core);
        let accept =
            |params: &ConnParams| self.quick_step(|core, now| core.ids.accept(now, key, params));
        let Some(queue_pair) = attached else { return Ok(accept(&params)?) };
        self.ready_then(key, &queue_pair, peer_ece, || {
            // The device has chosen among the peer's options on its way to RTS.
            if peer_ece.is_some_and(|theirs| theirs.vendor != 0) {
                params.ece = queue_pair.ece();
            }
            accept(&params)
        })
    }

    /// Follows the peer's REP: moves our queue pair to RTS, and sends the RTU.
    pub fn establish(&self, key: IdKey, queue_pair: &QpControl) -> Result<()> {
        let mut core = self.lock();
        let peer_ece = core.entry(key)?.has_offered_ece.then(|| core.ids.peer_ece(key));
        drop(core);
        self.ready_then(key, queue_pair, peer_ece, || {
            self.quick_step(|core, now| core.ids.establish(now, key))
        })
    }

    /// Moves a queue pair to RTS and then tells the peer by `announce`, or else gives up. The
    /// peer's vendor options are given unless the program handles those itself.
    fn ready_then(
        &self,
        key: IdKey,
        queue_pair: &QpControl,
        peer_ece: Option<Ece>,
        announce: impl FnOnce() -> Result<(), CallError>,
    ) -> Result<()> {
        let modify = |attributes: &QpAttributes| {
            if let Some(theirs) =
                peer_ece.filter(|_| attributes.state == Some(QpState::ReadyToReceive))
            {
                queue_pair.follow_ece(theirs)?;
            }
            queue_pair.modify(attributes).map_err(Error::from)
        };
        let moved = self.make_ready(key, |init| queue_pair.is_initialised_for(init), modify);
        moved.and_then(|()| Ok(announce()?)).inspect_err(|_| {
            flush(queue_pair);
            self.step(|core, now| core.ids.abandon(now, key));
        })
    }

    /// Has the runtime follow a connection's events from now on. Gives its path, whose MTU the
    /// handshake may have lowered.
    pub fn open(
        &self,
        key: IdKey,
        state: &Arc<ConnState>,
        is_confirmed: bool,
        keepalive: Option<Duration>,
    ) -> Result<Path> {
        self.quick_step(|core, now| {
            core.require_running()?;
            let Entry { phase, qp, state: own, .. } = core.ids.data(key)?;
            (*phase, *own) = (Phase::Open, Some(state.clone()));
            core.by_qp.extend(qp.as_ref().map(|qp| ((qp.device().clone(), qp.number()), key)));
            if is_confirmed {
                state.set_confirmed();
            }
            if let Some(interval) = keepalive {
                core.start_keepalive(now, key, interval);
            }
            if state.background.get().is_some() {
                core.schedule_catch_up(now, key, FIRST_PERIOD);
            }
            if let Some(&status) = state.failure.get() {
                core.fail(now, key, status.into(), NAK_DELAY);
            }
            // An event may have come already.
            core.ids.mark_changed(key);
            Ok(core.ids.link(key).ok_or_else(Error::stopped)?.path)
        })
    }
}

impl Core {
    fn conn_params(
        &mut self,
        key: IdKey,
        given: &Parameters,
        limits: &Limits,
    ) -> Result<ConnParams> {
        let asked: Option<ReadDepths> = self.ids.asked_depths(key);
        given.to_conn_params(self.entry(key)?.qp.as_ref(), asked, limits)
    }
}
