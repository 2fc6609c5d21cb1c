//! Connecting and accepting on an ID for datagrams, which is one lookup of a service (SIDR).
//!
//! `handshake` forwards such an ID's calls here, and the crate `ibcm_sidr` runs the protocol.
//! Listeners are chosen as for connections.

use std::time::Instant;

use crate::Via;
use ibcm_mad::Qpn;
use ibcm_mad::cm::{CmMad, IpHeader, RejectReason, SidrStatus, private_data};
use ibcm_sidr::{self as sidr, Answer, LookupParams};

use crate::id::handshake::with_header;
use crate::id::{Arrival, CallError, ConnParams, Event, IdKey, IdState, Manager, QpType};

impl<F, T: Default, C: Default> Manager<F, T, C> {
    /// Whether an ID is for datagrams.
    pub fn is_for_datagrams(&self, key: IdKey) -> bool {
        self.kind(key).is_some_and(|kind| kind.qp_type == QpType::Datagram)
    }

    pub(crate) fn look_up(
        &mut self,
        now: Instant,
        key: IdKey,
        params: &ConnParams,
    ) -> Result<(), CallError> {
        let id = self.in_state(key, IdState::RouteResolved)?;
        let ((local, peer), link) = id.local.zip(id.peer).zip(id.link).ok_or(id.refusal())?;
        let params = LookupParams {
            service_id: peer.service_id(id.kind.port_space),
            pkey: link.path.pkey,
            private_data: with_header(local, peer, &params.private_data)?,
            interval: id.options.cm_timeout.duration(),
            resends: id.options.max_cm_retries,
            versions: id.versions,
        };
        id.state = IdState::Connecting;
        let via = Via { port: link.port.id, peer: link.mads };
        let lookup = self.lookups.resolve(now, via, &params, self.endpoint.choices());
        self.id(key)?.lookup = Some(lookup);
        self.by_lookup.insert(lookup, key);
        Ok(())
    }

    /// Answers a peer's lookup with our queue pair, or rejects it if `params` is `None`. No event
    /// follows.
    pub(crate) fn answer_lookup(
        &mut self,
        now: Instant,
        key: IdKey,
        params: Option<&ConnParams>,
        bytes: &[u8],
    ) -> Result<(), CallError> {
        let answer = Answer {
            status: params.map_or(SidrStatus::Rejected, |_| SidrStatus::Success),
            qpn: params.map_or(Qpn(0), |params| params.qpn),
            qkey: params.map_or(0, |params| params.qkey),
            private_data: private_data(bytes)?,
        };
        let id = self.in_state(key, IdState::Requested)?;
        let lookup = id.lookup.ok_or(id.refusal())?;
        id.state = params.map_or(IdState::Abandoned, |_| IdState::Closed);
        self.lookups.answer(now, lookup, &answer).map_err(|_| CallError::Abandoned)
    }

    /// Handles a SIDR_REQ or SIDR_REP. A request for a service with no listener gets the status
    /// "unsupported", and any other refusal is "rejected" (Linux: `cm_sidr_req_handler`).
    pub(crate) fn on_lookup(
        &mut self,
        now: Instant,
        via: Via,
        mad: CmMad,
        arrival: &Result<Arrival, RejectReason>,
    ) {
        let Some(incoming) = self.lookups.receive(now, via, mad) else { return };
        let request = incoming.request();
        let chosen = self.choose_listener(request.service_id, via, Some(QpType::Datagram), arrival);
        let (listener, arrival, ends) = match chosen {
            Ok(chosen) if self.has_room(chosen.0) => chosen,
            Err(RejectReason::InvalidServiceId) => {
                return self.lookups.refuse(now, incoming, SidrStatus::Unsupported);
            }
            _ => return self.lookups.refuse(now, incoming, SidrStatus::Rejected),
        };
        let skipped = ends[0].ip().map_or(0, |_| IpHeader::SIZE);
        let params = ConnParams {
            private_data: request.private_data[skipped..].to_vec(),
            ..ConnParams::default()
        };
        let lookup = self.lookups.admit(incoming);
        let (key, id) = self.add_request(listener, arrival, ends, params);
        id.lookup = Some(lookup);
        self.by_lookup.insert(lookup, key);
    }

    pub(crate) fn follow_lookups(&mut self) {
        while let Some((lookup, outcome)) = self.lookups.poll_event() {
            let Some(&key) = self.by_lookup.get(&lookup) else { continue };
            let Ok(id) = self.in_state(key, IdState::Connecting) else { continue };
            (id.state, id.resolution, id.records) = (IdState::Closed, None, None);
            let event = match outcome {
                sidr::Event::Answered(reply) if reply.status == SidrStatus::Success => {
                    let private_data = reply.private_data.to_vec();
                    Event::ServiceFound(ConnParams {
                        qpn: reply.qpn,
                        qkey: reply.qkey,
                        private_data,
                        ..ConnParams::default()
                    })
                }
                sidr::Event::Answered(reply) => {
                    Event::ServiceRefused(reply.status, reply.private_data.to_vec())
                }
                sidr::Event::TimedOut => Event::Unreachable,
            };
            self.report(key, event);
        }
    }
}
