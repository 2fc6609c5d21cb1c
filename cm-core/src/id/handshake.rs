//! Connecting, accepting and disconnecting, and the events that a connection's changes become.
//!
//! Each call checks the ID's state and calls the `Endpoint`. `follow` turns the endpoint's events
//! into the ID's, as `cma_ib_handler` does in Linux.

use std::time::Instant;

use crate::{self as core, ReadDepths, RepParams, ReqParams, Versions, WrongState};
use ibcm_mad::cm::{Ece, IpHeader, PrivateDataTooLong, RejectReason, private_data};
use ibcm_mad::{CommId, QpAttributes, QpState};

use crate::id::{Address, CallError, ConnParams, Event, IdKey, IdState, Manager};

/// The private data of a request between two addresses: for IP a header and then up to 56 bytes,
/// and for AF_IB up to 92 bytes alone. Linux writes the header in `cma_format_hdr`.
pub fn request_private_data(
    local: Address,
    peer: Address,
    bytes: &[u8],
) -> Result<[u8; 92], CallError> {
    with_header(local, peer, bytes)
}

/// A field of private data of any size, with the IP header if the addresses need one.
pub(crate) fn with_header<const ROOM: usize>(
    local: Address,
    peer: Address,
    bytes: &[u8],
) -> Result<[u8; ROOM], CallError> {
    let mut field = [0; ROOM];
    let room = match (local, peer) {
        (Address::Ip(source), Address::Ip(peer)) => {
            let (header, rest) = field.split_at_mut(IpHeader::SIZE);
            header.copy_from_slice(&IpHeader { source, destination: peer.ip() }.encode());
            rest
        }
        _ if bytes.first().is_some_and(|&first| first != 0) => return Err(CallError::FirstByte),
        _ => &mut field,
    };
    let too_long = PrivateDataTooLong { length: bytes.len(), limit: room.len() };
    room.get_mut(..bytes.len()).ok_or(too_long)?.copy_from_slice(bytes);
    Ok(field)
}

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Sets the class versions in which an ID will ask. By default that is only the standard one.
    #[inline]
    pub fn set_versions(&mut self, key: IdKey, versions: Versions) {
        if let Ok(id) = self.in_state(key, IdState::RouteResolved) {
            (id.versions, id.skips_standard_version) =
                (versions, versions == Versions::BesideKernel);
        }
    }

    /// Whether an ID has asked only in our own class version.
    pub fn has_skipped_standard_version(&self, key: IdKey) -> bool {
        self.ids.get(key.0).is_some_and(|id| id.skips_standard_version)
    }

    /// Sends a request. If the listener refuses its MTU, smaller ones are tried, with no event.
    pub fn connect(
        &mut self,
        now: Instant,
        key: IdKey,
        params: &ConnParams,
    ) -> Result<(), CallError> {
        if self.is_for_datagrams(key) {
            return self.look_up(now, key, params);
        }
        let id = self.ids.get_mut(key.0).ok_or(CallError::Destroyed)?;
        let (IdState::RouteResolved, Some(local), Some(peer)) = (id.state, id.local, id.peer)
        else {
            return Err(id.refusal());
        };
        let private_data = request_private_data(local, peer, &params.private_data)?;
        id.req = Some(self.free_reqs.boxed(ReqParams {
            service_id: peer.service_id(id.kind.port_space),
            alternate: id.alternate.take().map(|link| *link),
            transport: id.kind.qp_type.transport(),
            ece: params.ece,
            qpn: params.qpn,
            psn: id.options.psn,
            depths: params.depths(),
            retry_count: params.retry_count,
            rnr_retry_count: params.rnr_retry_count,
            flow_control: params.flow_control,
            srq: params.srq,
            cm_timeout: id.options.cm_timeout,
            max_cm_retries: id.options.max_cm_retries,
            private_data,
        }));
        id.state = IdState::Connecting;
        self.send_req(now, key);
        Ok(())
    }

    /// Sends the ID's REQ on a new connection, and releases any earlier attempt.
    pub(crate) fn send_req(&mut self, now: Instant, key: IdKey) {
        let Some(id) = self.ids.get_mut(key.0) else { return };
        if let Some(earlier) = id.connection.take() {
            self.endpoint.release(now, earlier);
        }
        if let (Some(link), Some(req)) = (&mut id.link, &id.req) {
            let (policy, class_version) = (id.options.resend_policy(), id.versions.first());
            let connection = self.endpoint.connect_with(now, link, req, policy, class_version);
            if id.first_refusal.is_some() {
                self.endpoint.shorten_wait(now, connection);
            }
            id.connection = Some(connection);
            self.endpoint.connection(connection).owner = key.slot();
        }
    }

    /// The vendor options of the peer's request or acceptance.
    pub fn peer_ece(&self, key: IdKey) -> Ece {
        self.ids.get(key.0).map(|id| id.peer_ece).unwrap_or_default()
    }

    /// Sets the read depths of an acceptance to come, which the queue pair's attributes then
    /// follow.
    pub fn set_depths(&mut self, key: IdKey, depths: ReadDepths) -> Result<(), CallError> {
        self.step(key, &[IdState::Requested], IdState::Requested, |endpoint, connection| {
            endpoint.set_depths(connection, depths)
        })
    }

    /// Checks the parameters of an acceptance to come, and sets its read depths.
    pub fn prepare_accept(&mut self, key: IdKey, params: &ConnParams) -> Result<(), CallError> {
        acceptance(params)?;
        self.set_depths(key, params.depths())
    }

    /// Accepts a request. The queue pair must be in RTS, as data may follow at once.
    pub fn accept(
        &mut self,
        now: Instant,
        key: IdKey,
        params: &ConnParams,
    ) -> Result<(), CallError> {
        if self.is_for_datagrams(key) {
            return self.answer_lookup(now, key, Some(params), &params.private_data);
        }
        let mut acceptance = acceptance(params)?;
        // librdmacm fails a connection whose REP names another vendor than its REQ
        // (`ucma_process_conn_resp_ece`).
        if acceptance.ece.vendor != self.id(key)?.peer_ece.vendor || acceptance.ece.vendor == 0 {
            acceptance.ece = Ece::default();
        }
        self.apply_psn(key);
        let resend_policy = self.id(key)?.options.resend_policy();
        self.step(key, &[IdState::Requested], IdState::Accepting, |endpoint, connection| {
            endpoint.set_depths(connection, params.depths())?;
            endpoint.accept_with(now, connection, &acceptance, resend_policy)
        })
    }

    /// Sends RTU, once the queue pair is in RTS. No event follows.
    pub fn establish(&mut self, now: Instant, key: IdKey) -> Result<(), CallError> {
        self.step(key, &[IdState::Responded], IdState::Connected, |endpoint, connection| {
            endpoint.send_rtu(now, connection)
        })
    }

    /// Establishes the connection because data has arrived, as `rdma_notify` does for a lost RTU.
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

    /// Refuses for another reason than the application's own.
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
        if let Some(id) = self.ids.get_mut(key.0).filter(|id| id.link.is_some()) {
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
                    // The RTU is most likely on its way, and the peer may have data to read. So the
                    // connection ends with DREQ, not with REJ.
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
        let id = self.ids.get(key.0).ok_or(CallError::Destroyed)?;
        let Some(connection) = id.connection else {
            let port = id
                .link
                .as_ref()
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
            attributes.pkey_index = Some(id.link.as_ref().map_or(0, |link| link.pkey_index));
            attributes.access = Some(Default::default());
            return Ok(attributes);
        };
        let agreed = self.endpoint.qp_attributes(connection, state).map_err(|_| id.refusal())?;
        Ok(id.options.applied_to(agreed))
    }

    /// What moves the ID's queue pair to INIT, to RTR and to RTS, once the peer is known.
    #[inline]
    pub fn transitions(&mut self, key: IdKey) -> Result<[QpAttributes; 3], CallError> {
        self.apply_psn(key);
        let id = self.ids.get(key.0).ok_or(CallError::Destroyed)?;
        let connection = id.connection.and_then(|open| self.endpoint.connections.get(&open));
        let for_state = |state| {
            let attributes = connection.and_then(|connection| connection.qp_attributes(state));
            attributes.map(|agreed| id.options.applied_to(agreed)).ok_or(id.refusal())
        };
        use QpState::{Init, ReadyToReceive, ReadyToSend};
        Ok([for_state(Init)?, for_state(ReadyToReceive)?, for_state(ReadyToSend)?])
    }

    /// Gives the connection the PSN from the ID's options. A random one was picked when the request
    /// arrived, before the application could set the option.
    fn apply_psn(&mut self, key: IdKey) {
        if let Some((psn, connection)) =
            self.ids.get(key.0).and_then(|id| id.options.psn.zip(id.connection))
        {
            // It is too late once the PSN has been announced.
            let _ = self.endpoint.set_psn(connection, psn);
        }
    }

    /// Makes a call on the connection of an ID that is in one of the states `from`. If the call
    /// succeeds, the ID moves to `to`.
    pub(crate) fn step(
        &mut self,
        key: IdKey,
        from: &[IdState],
        to: IdState,
        call: impl FnOnce(&mut core::Endpoint, CommId) -> Result<(), WrongState>,
    ) -> Result<(), CallError> {
        let id = self.ids.get_mut(key.0).ok_or(CallError::Destroyed)?;
        let connection = id.connection.filter(|_| from.contains(&id.state)).ok_or(id.refusal())?;
        call(&mut self.endpoint, connection).map_err(|_| id.refusal())?;
        id.state = to;
        Ok(())
    }

    /// Drains the endpoint's events, and queues what they mean for their IDs.
    pub(crate) fn follow_connections(&mut self, now: Instant) {
        while let Some((connection, change)) = &self.endpoint.poll_event() {
            let owner = self.endpoint.connections.get(connection).map(|it| it.owner);
            if let Some(key) = owner.and_then(|slot| self.ids.key_at(slot)).map(IdKey)
                && let Some(event) = self.follow(now, key, *connection, change)
            {
                self.report(key, event);
            }
        }
    }

    /// Applies one event of a connection to its ID, and returns the ID's event, if there is one.
    fn follow(
        &mut self,
        now: Instant,
        key: IdKey,
        connection: CommId,
        change: &core::Event,
    ) -> Option<Event<F>> {
        let id = self.ids.get_mut(key.0).filter(|id| id.connection == Some(connection))?;
        let about_alternate = match change {
            core::Event::AlternateProposed(_) if id.options.refuses_alternates => {
                let refusal = Err(ibcm_mad::cm::AlternatePathStatus::Unsupported);
                let _ = self.endpoint.answer_alternate(now, connection, refusal);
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
                id.peer_ece = reply.ece;
                (IdState::Responded, Event::ConnectResponse(ConnParams::of_reply(reply)))
            }
            (IdState::Connecting, core::Event::Rejected(reject)) => {
                let first_refusal = id.first_refusal.take();
                // Nothing listens in version 2, but ibcm may listen beside the kernel's CM.
                if reject.reason == RejectReason::InvalidServiceId && id.versions == Versions::Both
                {
                    id.versions = Versions::BesideKernel;
                    id.first_refusal = Some(Box::new((&**reject).into()));
                    self.send_req(now, key);
                    return None;
                }
                if reject.reason == RejectReason::InvalidMtu
                    && let Some(link) = &mut id.link
                    && let Some(smaller) = link.path.mtu.smaller()
                {
                    link.path.mtu = smaller;
                    self.send_req(now, key);
                    return None;
                }
                // If the peer does not know our class version, its first REJ is the answer.
                let first = first_refusal
                    .filter(|_| reject.reason == RejectReason::UnsupportedClassVersion);
                (
                    IdState::Closed,
                    Event::Rejected(first.map_or_else(|| (&**reject).into(), |it| *it)),
                )
            }
            (IdState::Connecting, core::Event::Ignored) => {
                (IdState::Closed, Event::Rejected(*id.first_refusal.take()?))
            }
            // The requester gave up. Its request may be unread, so there is no event: the
            // application finds out when accepting fails.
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
                // If the two DREQs crossed, this sends the DREP: the application has already asked
                // to disconnect.
                self.endpoint.disconnect(now, connection).ok();
                (IdState::Closed, Event::Disconnected)
            }
            (IdState::Closed, core::Event::TimeWaitOver) => (IdState::Closed, Event::TimeWaitExit),
            (IdState::Closed, _) => return None,
            (_, core::Event::Rejected(reject)) => {
                (IdState::Closed, Event::Rejected((&**reject).into()))
            }
            (_, core::Event::TimedOut) => (IdState::Closed, Event::Unreachable),
            (_, core::Event::DisconnectRequested | core::Event::Disconnected) => {
                (IdState::Closed, Event::Disconnected)
            }
            _ => return None,
        };
        id.state = next;
        if let Some(req) = id.req.take() {
            self.free_reqs.put(req);
        }
        (id.resolution, id.records, id.first_refusal) = (None, None, None);
        self.leave_backlog(key);
        Some(event)
    }
}

fn acceptance(params: &ConnParams) -> Result<RepParams, CallError> {
    Ok(RepParams {
        ece: params.ece,
        qpn: params.qpn,
        rnr_retry_count: params.rnr_retry_count,
        flow_control: params.flow_control,
        srq: params.srq,
        private_data: private_data(&params.private_data)?,
    })
}
