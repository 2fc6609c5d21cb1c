//! An ID's handshake, and the queue pair transitions that go with it.
//!
//! Transitions are slow on hardware, so they never run under the runtime's lock.

use ibcm_cm_core::id::CallError;
use ibcm_datapath::QpControl;
use ibcm_mad::cm::Ece;
use ibcm_mad::{QpAttributes, QpState, Qpn};

use super::{EventKind, Id, IdKey, IdState, QpType};
use crate::runtime::{Runtime, flush};
use crate::{ConnParams, Error, ErrorKind, RejectReason, Result};

pub(crate) const MAX_RETRIES: u8 = 7;

const TO_READY: [QpState; 3] = [QpState::Init, QpState::ReadyToReceive, QpState::ReadyToSend];

/// What we bring to a handshake.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parameters {
    /// How many RDMA reads and atomics we serve at once. By default the device's most, and when
    /// accepting no more than the request asks for.
    pub responder_resources: Option<u8>,
    /// How many we have outstanding, with the same default.
    pub initiator_depth: Option<u8>,
    /// Resends after a missing ACK, for both ends: at most 7, the default. Only a request has it.
    pub retry_count: u8,
    /// How often the peer resends when we have no receive posted. 7, the default, means no limit.
    pub rnr_retry_count: u8,
    /// Whether our device sends receive credits.
    pub flow_control: bool,
    /// The queue pair's number, if none is attached.
    pub qpn: Option<Qpn>,
    /// Whether that queue pair uses a shared receive queue.
    pub srq: bool,
    /// Our vendor options (ECE), as the device gives them for a queue pair of your own.
    pub ece: Ece,
    /// At most 56 bytes in a request, or 92 that start with a zero by AF_IB, and 196 in an acceptance.
    /// For datagrams, 180, 216 and 136.
    pub private_data: Vec<u8>,
}

impl Default for Parameters {
    fn default() -> Self {
        Self {
            responder_resources: None,
            initiator_depth: None,
            retry_count: MAX_RETRIES,
            rnr_retry_count: MAX_RETRIES,
            flow_control: false,
            qpn: None,
            srq: false,
            ece: Ece::default(),
            private_data: Vec::new(),
        }
    }
}

pub(crate) fn at_most(what: &str, value: u8, most: u8) -> Result<u8> {
    let excess = || {
        Error::new(ErrorKind::InvalidInput, format!("{what} is {value}, but can be at most {most}"))
    };
    (value <= most).then_some(value).ok_or_else(excess)
}

fn ends_handshake(event: &EventKind) -> bool {
    use EventKind::*;
    matches!(
        event,
        ConnectResponse(_)
            | Established(_)
            | ConnectError(_)
            | Unreachable
            | ServiceFound(_)
            | LookupError(_)
    )
}

impl Id {
    /// Moves a new queue pair to INIT, where it takes receives, and has the ID make its other
    /// transitions; one for datagrams goes on to RTS at once. The ID must have a device, and the
    /// queue pair must be of that device.
    pub fn attach(&self, queue_pair: QpControl) -> Result<()> {
        // By name, as it may have been made in another context of that device.
        if queue_pair.device().name() != self.domain()?.device().name() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the queue pair belongs to another device than the ID",
            ));
        }
        if self.attached().is_some() {
            return Err(Error::new(ErrorKind::WrongState, "the ID has a queue pair already"));
        }
        let kind = if queue_pair.is_datagram() { QpType::Datagram } else { QpType::Reliable };
        if self.look(|manager| manager.kind(self.key())).is_some_and(|ours| ours.qp_type != kind) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "the queue pair is of another kind than the ID",
            ));
        }
        for &state in &TO_READY[..if queue_pair.is_datagram() { 3 } else { 1 }] {
            let attributes = self.qp_attributes(state)?;
            if queue_pair.is_datagram() || !queue_pair.is_initialised_for(&attributes) {
                queue_pair.modify(&attributes)?;
            }
        }
        self.runtime().look(|state| {
            state.manager.state(self.key()).ok_or(CallError::Destroyed)?;
            state.queue_pairs.insert(self.key(), queue_pair.clone());
            Ok(())
        })
    }

    /// Sends a request, once the route is resolved.
    pub fn connect(&self, parameters: &Parameters) -> Result<()> {
        let terms = if self.is_for_datagrams() {
            let mut terms = ConnParams::default();
            terms.private_data = parameters.private_data.clone();
            terms
        } else {
            self.terms(parameters, [u8::MAX; 2])?
        };
        let turn = self.take_turn()?;
        self.call(|manager, now| manager.connect(now, self.key(), &terms))?;
        turn.complete(ends_handshake)
    }

    /// Accepts a request. An attached queue pair is moved to RTS first; if that fails, the request
    /// is refused. Without one, move yours beforehand.
    pub fn accept(&self, parameters: &Parameters) -> Result<()> {
        if self.is_for_datagrams() {
            let mut terms = self.terms(parameters, [0; 2])?;
            terms.qkey = self.runtime().datagram_terms(self.key())?.2.qkey;
            return Ok(self.call(|manager, now| manager.accept(now, self.key(), &terms))?);
        }
        let turn = self.take_turn()?;
        let asked =
            [QpState::ReadyToReceive, QpState::ReadyToSend].map(|state| self.qp_attributes(state));
        let [receiving, sending] = asked;
        let asked = [receiving?.responder_resources, sending?.initiator_depth];
        let terms = self.terms(parameters, asked.map(Option::unwrap_or_default))?;
        self.call(|manager, _| manager.prepare_accept(self.key(), &terms))?;
        let accept = || Ok(self.call(|manager, now| manager.accept(now, self.key(), &terms))?);
        match self.attached() {
            Some(queue_pair) => make_ready(self.runtime(), self.key(), &queue_pair, accept),
            None => accept(),
        }?;
        turn.complete(ends_handshake)
    }

    /// Refuses a request, or an acceptance, with at most 148 bytes.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.reject_for(RejectReason::Consumer, private_data)
    }

    /// Likewise, for another reason than the application's own.
    pub fn reject_for(&self, reason: RejectReason, private_data: &[u8]) -> Result<()> {
        let _turn = self.take_turn()?;
        self.call(|manager, now| manager.reject_for(now, self.key(), reason, private_data))?;
        self.attached().inspect(flush);
        Ok(())
    }

    /// Confirms the peer's acceptance, once your own queue pair is in RTS. No event follows.
    pub fn establish(&self) -> Result<()> {
        Ok(self.call(|manager, now| manager.establish(now, self.key()))?)
    }

    /// Says that data has arrived on an accepted connection, which establishes it even if the
    /// peer's confirmation was lost.
    pub fn notify(&self) -> Result<()> {
        Ok(self.call(|manager, now| manager.notify(now, self.key()))?)
    }

    /// Flushes the attached queue pair, and ends the connection or confirms that the peer has.
    /// There is one `Disconnected` event in all.
    pub fn disconnect(&self) -> Result<()> {
        let turn = self.take_turn()?;
        let was_open = matches!(self.state(), IdState::Accepting | IdState::Connected);
        self.runtime().disconnect(self.key())?;
        if was_open {
            turn.complete(|event| matches!(event, EventKind::Disconnected))
        } else {
            Ok(())
        }
    }

    /// What moves a queue pair of your own to INIT, RTR or RTS. Apply INIT again before RTR:
    /// only then are the peer's rights known.
    ///
    /// For datagrams they are known once the ID has a device, the Q_Key too. In the IPoIB port
    /// space, the first ID of a partition waits here for the subnet administrator.
    pub fn qp_attributes(&self, state: QpState) -> Result<QpAttributes> {
        if self.is_for_datagrams() && TO_READY.contains(&state) {
            let (.., terms) = self.runtime().datagram_terms(self.key())?;
            return Ok(QpAttributes::for_datagrams(
                state,
                terms.port,
                terms.pkey_index,
                terms.qkey,
            ));
        }
        Ok(self.call(|manager, _| manager.qp_attributes(self.key(), state))?)
    }

    fn attached(&self) -> Option<QpControl> {
        self.runtime().look(|state| state.queue_pairs.get(&self.key()).cloned())
    }

    /// `asked` bounds the two read depths where they are left to us.
    fn terms(&self, parameters: &Parameters, asked: [u8; 2]) -> Result<ConnParams> {
        let limits = self.domain()?.device().limits();
        let depth = |what, given: Option<u8>, asked: u8, most| {
            at_most(what, given.unwrap_or(asked.min(most)), most)
        };
        let no_qpn =
            || Error::new(ErrorKind::InvalidInput, "attach a queue pair, or give its number");
        let mut terms = ConnParams::default();
        terms.qpn = self
            .attached()
            .map(|attached| attached.number())
            .or(parameters.qpn)
            .ok_or_else(no_qpn)?;
        terms.responder_resources = depth(
            "responder_resources",
            parameters.responder_resources,
            asked[0],
            limits.responder_resources,
        )?;
        terms.initiator_depth =
            depth("initiator_depth", parameters.initiator_depth, asked[1], limits.initiator_depth)?;
        terms.retry_count = at_most("retry_count", parameters.retry_count, MAX_RETRIES)?;
        terms.rnr_retry_count =
            at_most("rnr_retry_count", parameters.rnr_retry_count, MAX_RETRIES)?;
        if parameters.ece.vendor >> 24 != 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "an ECE vendor has only 24 bits"));
        }
        terms.ece = parameters.ece;
        terms.flow_control = parameters.flow_control;
        terms.srq = self.attached().map_or(parameters.srq, |ours| ours.has_shared_receives());
        terms.private_data = parameters.private_data.clone();
        Ok(terms)
    }
}

impl Runtime {
    pub(crate) fn disconnect(&self, key: IdKey) -> Result<()> {
        self.follow_migration(key);
        let connected = self.with(|state, _| {
            use IdState::{Accepting, Closed, Connected, Removed};
            let connected =
                matches!(state.manager.state(key), Some(Accepting | Connected | Closed | Removed));
            state.queue_pairs.get(&key).filter(|_| connected).cloned()
        });
        connected.inspect(flush);
        Ok(self.with(|state, now| state.manager.disconnect(now, key))?)
    }
}

/// Follows the peer's acceptance with our queue pair, and confirms.
pub(super) fn complete_connect(
    runtime: &Runtime,
    key: IdKey,
    queue_pair: &QpControl,
) -> Result<()> {
    make_ready(runtime, key, queue_pair, || {
        Ok(runtime.with(|state, now| state.manager.establish(now, key))?)
    })
}

/// Moves a queue pair to RTS and then tells the peer by `announce`, or else gives up.
fn make_ready(
    runtime: &Runtime,
    key: IdKey,
    queue_pair: &QpControl,
    announce: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let advance = || -> Result<()> {
        let all = runtime.with(|held, _| TO_READY.map(|to| held.manager.qp_attributes(key, to)));
        let [init, receiving, sending] = all;
        let (init, mut receiving) = (init?, receiving?);
        if !queue_pair.is_initialised_for(&init) {
            queue_pair.modify(&init)?;
        }
        // Only now are the peer's rights known, and they need no transition of their own.
        receiving.access = init.access;
        queue_pair.modify(&receiving)?;
        Ok(queue_pair.modify(&sending?)?)
    };
    advance().and_then(|()| announce()).inspect_err(|_| {
        flush(queue_pair);
        runtime.with(|state, now| state.manager.abandon(now, key));
    })
}
