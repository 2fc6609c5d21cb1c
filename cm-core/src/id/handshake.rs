//! Connecting, accepting and disconnecting, and the events that a connection's changes become.

use std::time::Instant;

use crate::{self as core, Acceptance, Proposal, WrongState};
use ibcm_mad::cm::{Ece, IpHeader, PrivateDataTooLong, RejectReason, private_data};
use ibcm_mad::{CommId, QpAttributes, QpState};

use crate::id::{Address, CallError, ConnParams, Event, IdKey, IdState, Manager};

/// The private data of a request between two addresses: for IP a header and then up to 56 bytes,
/// and for AF_IB up to 92 bytes alone.
pub fn request_private_data(
    local: Address,
    peer: Address,
    bytes: &[u8],
) -> Result<[u8; 92], CallError> {
    with_header(local, peer, bytes)
}

/// Likewise, for a field of any size.
pub(crate) fn with_header<const ROOM: usize>(
    local: Address,
    peer: Address,
    bytes: &[u8],
) -> Result<[u8; ROOM], CallError> {
    let header = match (local, peer) {
        (Address::Ip(source), Address::Ip(peer)) => {
            &IpHeader { source, destination: peer.ip() }.encode()[..]
        }
        _ if bytes.first().is_some_and(|&first| first != 0) => return Err(CallError::FirstByte),
        _ => &[],
    };
    let too_long = PrivateDataTooLong { length: bytes.len(), limit: ROOM - header.len() };
    Ok(private_data(&[header, bytes].concat()).map_err(|_| too_long)?)
}

impl<F> Manager<F> {
    /// Sends a request. If the listener refuses its MTU, smaller ones are tried, with no event.
    pub fn connect(
        &mut self,
        now: Instant,
        key: IdKey,
        terms: &ConnParams,
    ) -> Result<(), CallError> {
        if self.is_for_datagrams(key) {
            return self.look_up(now, key, terms);
        }
        let id = self.in_state(key, IdState::RouteResolved)?;
        let (local, peer) = id.local.zip(id.peer).ok_or(id.refusal())?;
        let private_data = request_private_data(local, peer, &terms.private_data)?;
        id.proposal = Some(Box::new(Proposal {
            service_id: peer.service_id(id.kind.port_space),
            alternate: id.alternate.take().map(|link| *link),
            transport: id.kind.qp_type.transport(),
            ece: terms.ece,
            qpn: terms.qpn,
            psn: id.options.psn,
            depths: terms.depths(),
            retry_count: terms.retry_count,
            rnr_retry_count: terms.rnr_retry_count,
            flow_control: terms.flow_control,
            srq: terms.srq,
            cm_timeout: id.options.cm_timeout,
            max_cm_retries: id.options.max_cm_retries,
            private_data,
        }));
        id.state = IdState::Connecting;
        self.propose(now, key);
        Ok(())
    }

    pub(crate) fn propose(&mut self, now: Instant, key: IdKey) {
        self.release_connection(now, key);
        let Some(id) = self.ids.get_mut(&key) else { return };
        if let (Some(link), Some(proposal)) = (id.link, &id.proposal) {
            let connection = self.endpoint.connect_with(now, link, proposal, id.options.recovery());
            id.connection = Some(connection);
            // Its MTU is now the smallest of all its paths.
            id.link = self.endpoint.links(connection).map(|(primary, _)| primary);
            self.by_connection.insert(connection, key);
        }
    }

    /// Checks the terms of an acceptance to come, and lets the queue pair's attributes follow them.
    pub fn prepare_accept(&mut self, key: IdKey, terms: &ConnParams) -> Result<(), CallError> {
        acceptance(terms)?;
        self.step(key, &[IdState::Requested], IdState::Requested, |endpoint, connection| {
            endpoint.set_depths(connection, terms.depths())
        })
    }

    /// Accepts a request. The queue pair must be in RTS, as data may follow at once.
    pub fn accept(
        &mut self,
        now: Instant,
        key: IdKey,
        terms: &ConnParams,
    ) -> Result<(), CallError> {
        if self.is_for_datagrams(key) {
            return self.answer_lookup(now, key, Some(terms), &terms.private_data);
        }
        let mut acceptance = acceptance(terms)?;
        // librdmacm fails a connection whose reply names another vendor than its request.
        if acceptance.ece.vendor != self.id(key)?.peer_vendor || acceptance.ece.vendor == 0 {
            acceptance.ece = Ece::default();
        }
        self.apply_psn(key);
        let recovery = self.id(key)?.options.recovery();
        self.step(key, &[IdState::Requested], IdState::Accepting, |endpoint, connection| {
            endpoint.set_depths(connection, terms.depths())?;
            endpoint.accept_with(now, connection, &acceptance, recovery)
        })
    }

    /// Confirms the peer's acceptance, once the queue pair is in RTS. No event follows.
    pub fn establish(&mut self, now: Instant, key: IdKey) -> Result<(), CallError> {
        self.step(key, &[IdState::Responded], IdState::Connected, |endpoint, connection| {
            endpoint.confirm(now, connection)
        })
    }

    /// Takes data that has arrived in place of a lost confirmation.
    pub fn notify(&mut self, now: Instant, key: IdKey) -> Result<(), CallError> {
        self.step(key, &[IdState::Accepting], IdState::Accepting, |endpoint, connection| {
            endpoint.notify(now, connection)
        })?;
        self.follow_connections(now);
        Ok(())
    }

    /// Refuses a request or an acceptance. No event follows.
    pub fn reject(&mut self, now: Instant, key: IdKey, bytes: &[u8]) -> Result<(), CallError> {
        self.reject_for(now, key, RejectReason::Consumer, bytes)
    }

    /// Likewise, for another reason than the application's own.
    pub fn reject_for(
        &mut self,
        now: Instant,
        key: IdKey,
        reason: RejectReason,
        bytes: &[u8],
    ) -> Result<(), CallError> {
        if self.is_for_datagrams(key) {
            return self.answer_lookup(now, key, None, bytes);
        }
        let bytes = private_data(bytes)?;
        let undecided = [IdState::Requested, IdState::Accepting, IdState::Responded];
        self.step(key, &undecided, IdState::Abandoned, |endpoint, connection| {
            endpoint.reject(now, connection, reason, bytes)
        })?;
        self.abandon(now, key);
        Ok(())
    }

    /// Gives up after a failure on this side, and tells the peer. Unread events are discarded,
    /// since the caller reports the failure, and none follows.
    pub fn abandon(&mut self, now: Instant, key: IdKey) {
        if self.state(key) == Some(IdState::Removed) {
            return;
        }
        self.discard_events(key);
        self.release_connection(now, key);
        if let Some(id) = self.ids.get_mut(&key).filter(|id| id.link.is_some()) {
            id.state = IdState::Abandoned;
        }
    }

    /// Ends a connection, or confirms that the peer has. Either way there is one
    /// [`Event::Disconnected`] in all, and a second call does nothing.
    pub fn disconnect(&mut self, now: Instant, key: IdKey) -> Result<(), CallError> {
        let id = self.id(key)?;
        let (state, connection) = (id.state, id.connection);
        match (state, connection) {
            (IdState::Connected | IdState::Accepting, Some(connection)) => {
                id.state = IdState::Disconnecting;
                if state == IdState::Accepting {
                    // The peer has most likely confirmed, and may have data waiting.
                    self.endpoint.notify(now, connection).ok();
                }
                self.endpoint.disconnect(now, connection).ok();
                self.follow_connections(now);
            }
            (IdState::Closed, Some(connection)) => {
                self.endpoint.disconnect(now, connection).ok();
            }
            (IdState::Disconnecting | IdState::Removed, _) => {}
            _ => return Err(id.refusal()),
        }
        Ok(())
    }

    /// What moves the ID's queue pair to INIT, RTR or RTS. INIT is known once the address is, but
    /// gives the peer no rights until the handshake has begun: apply it again before RTR.
    pub fn qp_attributes(&mut self, key: IdKey, state: QpState) -> Result<QpAttributes, CallError> {
        self.apply_psn(key);
        let id = self.ids.get(&key).ok_or(CallError::Destroyed)?;
        let Some(connection) = id.connection else {
            let port = id
                .link
                .map(|link| link.port)
                .or(id.resolution.as_ref().map(|resolution| resolution.port));
            let port = port
                .filter(|_| {
                    state == QpState::Init
                        && !matches!(id.state, IdState::Abandoned | IdState::Removed)
                })
                .ok_or(id.refusal())?;
            let mut attributes = QpAttributes::for_state(state);
            attributes.port = Some(port.number);
            attributes.pkey_index = Some(id.link.map_or(0, |link| link.pkey_index));
            attributes.access = Some(Default::default());
            return Ok(attributes);
        };
        let mut attributes =
            self.endpoint.qp_attributes(connection, state).map_err(|_| id.refusal())?;
        attributes.rnr_timer = attributes.rnr_timer.map(|_| id.options.rnr_timer);
        attributes.ack_timeout =
            attributes.ack_timeout.map(|agreed| id.options.ack_timeout.unwrap_or(agreed));
        Ok(attributes)
    }

    /// A request's PSN is picked on arrival, before the application can ask for its own.
    fn apply_psn(&mut self, key: IdKey) {
        if let Some((psn, connection)) =
            self.ids.get(&key).and_then(|id| id.options.psn.zip(id.connection))
        {
            let _too_late_once_announced = self.endpoint.set_psn(connection, psn);
        }
    }

    /// Makes a call on the connection of an ID that is in one of the states `from`.
    pub(crate) fn step(
        &mut self,
        key: IdKey,
        from: &[IdState],
        to: IdState,
        call: impl FnOnce(&mut core::Endpoint, CommId) -> Result<(), WrongState>,
    ) -> Result<(), CallError> {
        let id = self.ids.get_mut(&key).ok_or(CallError::Destroyed)?;
        let connection = id.connection.filter(|_| from.contains(&id.state)).ok_or(id.refusal())?;
        call(&mut self.endpoint, connection).map_err(|_| id.refusal())?;
        id.state = to;
        Ok(())
    }

    pub(crate) fn follow_connections(&mut self, now: Instant) {
        while let Some((connection, change)) = self.endpoint.poll_event() {
            if let Some(&key) = self.by_connection.get(&connection)
                && let Some(event) = self.follow(now, key, connection, change)
            {
                self.report(key, event);
            }
        }
    }

    fn follow(
        &mut self,
        now: Instant,
        key: IdKey,
        connection: CommId,
        change: core::Event,
    ) -> Option<Event<F>> {
        let id = self.ids.get_mut(&key)?;
        let about_alternate = match &change {
            core::Event::AlternateProposed(_) if id.options.refuses_alternates => {
                let refusal = Err(ibcm_mad::cm::AlternatePathStatus::Unsupported);
                let _too_late_once_closed =
                    self.endpoint.answer_alternate(now, connection, refusal);
                return None;
            }
            core::Event::AlternateProposed(path) => Some(Event::AlternateProposed(*path)),
            core::Event::AlternateLoaded => Some(Event::AlternateLoaded),
            core::Event::AlternateRefused(status) => Some(Event::AlternateRefused(*status)),
            _ => None,
        };
        if about_alternate.is_some() {
            return about_alternate.filter(|_| id.state == IdState::Connected);
        }
        let (next, event) = match (id.state, change) {
            (IdState::Connecting, core::Event::Replied(reply)) => {
                (IdState::Responded, Event::ConnectResponse(ConnParams::of_reply(&reply)))
            }
            (IdState::Connecting, core::Event::Rejected(reject)) => {
                if reject.reason == RejectReason::InvalidMtu
                    && let Some(link) = &mut id.link
                    && let Some(smaller) = link.path.mtu.smaller()
                {
                    link.path.mtu = smaller;
                    self.propose(now, key);
                    return None;
                }
                (IdState::Closed, Event::Rejected((&*reject).into()))
            }
            // The request may be unread. Its reader finds out when accepting fails.
            (IdState::Requested, _) => {
                id.state = IdState::Abandoned;
                self.release_connection(now, key);
                return None;
            }
            (IdState::Accepting, core::Event::Established) => {
                (IdState::Connected, Event::Established)
            }
            (IdState::Disconnecting, core::Event::Established) => return None,
            (IdState::Disconnecting, _) => {
                // If the two DREQs crossed, ours says that the application agrees.
                self.endpoint.disconnect(now, connection).ok();
                (IdState::Closed, Event::Disconnected)
            }
            (IdState::Closed, core::Event::TimeWaitOver) => (IdState::Closed, Event::TimeWaitExit),
            (IdState::Closed, _) => return None,
            (_, core::Event::Rejected(reject)) => {
                (IdState::Closed, Event::Rejected((&*reject).into()))
            }
            (_, core::Event::TimedOut) => (IdState::Closed, Event::Unreachable),
            (_, core::Event::DisconnectRequested | core::Event::Disconnected) => {
                (IdState::Closed, Event::Disconnected)
            }
            _ => return None,
        };
        id.state = next;
        (id.proposal, id.resolution, id.records) = (None, None, None);
        Some(event)
    }
}

fn acceptance(terms: &ConnParams) -> Result<Acceptance, CallError> {
    Ok(Acceptance {
        ece: terms.ece,
        qpn: terms.qpn,
        rnr_retry_count: terms.rnr_retry_count,
        flow_control: terms.flow_control,
        srq: terms.srq,
        private_data: private_data(&terms.private_data)?,
    })
}
