//! Passes MADs between the `LocalHost`, the router and the clients.
//!
//! Before a client's MAD reaches the router, this module checks that the GUID, addresses and queue
//! pair in it are the client's own. `flush` then carries out what the router has decided.

use std::task::{Poll, ready};
use std::time::Instant;

use ibcm_cm_core::id::{Address, Arrival};
use ibcm_cm_core::{PortId, Transmit, Via};
use ibcm_mad::cm::{self, CmMad, IpHeader, Message, RejectReason, SidrStatus};
use ibcm_mad::port::Envelope;
use ibcm_mad::{Gid, Guid, Qpn, ServiceId};

use super::client_state::ClientState;
use super::conn::Violation;
use super::journal::{Key, Value};
use super::quotas::UNREAD_MADS;
use super::{Server, uptime};
use crate::Slot;
use crate::protocol::FromBroker;
use crate::router::{Availability, Output};

const RESENDS_PER_TURN: usize = 64;

/// Why a client's MAD does not leave.
pub(super) type Refusal = (RejectReason, &'static str);

pub(super) fn require(
    holds: bool,
    reason: RejectReason,
    error: &'static str,
) -> Result<(), Refusal> {
    holds.then_some(()).ok_or((reason, error))
}

impl Server {
    /// Routes the held requests again. Those whose listener may still reopen stay held.
    pub(super) fn review_held_requests(&mut self) {
        for (via, bytes, mad, arrival) in self.reopening.take_held() {
            let _ = self.route(via, (bytes, Some(&mad)), arrival);
        }
    }

    /// Gives a received MAD to the router. Returns `Pending` if it is held for a listener to
    /// reopen.
    pub(super) fn route(
        &mut self,
        via: Via,
        (bytes, mad): (Vec<u8>, Option<&CmMad>),
        arrival: Result<Arrival, RejectReason>,
    ) -> Poll<()> {
        if let Some(mad @ CmMad { message: Message::Request(request), .. }) = mad
            && let Some(uid) =
                self.reopening.may_reopen(request.service_id, |it| self.clients.contains_key(&it))
            && !self.router.has_listener(request.service_id)
            && self.reopening.has_room(uid)
        {
            self.reopening.hold(uid, (via, bytes, mad.clone(), arrival));
            return Poll::Pending;
        }
        let standard =
            mad.filter(|mad| mad.class_version == cm::CLASS_VERSION).map(|mad| &mad.message);
        if standard.is_some_and(|message| self.is_the_kernels(via.port, message)) {
            return Poll::Ready(());
        }
        let availability = |slot, port| {
            let client = self.clients.get(&slot).filter(|it| {
                it.identity.ports.contains(&port)
                    && !(it.has_own_version_only && standard.is_some())
            });
            let unread = |it: &ClientState| it.conn().map(|key| self.conns[&key].backlog.len());
            let room = || UNREAD_MADS.room(&self.clients, slot, |it| unread(it).unwrap_or(0));
            match client.map(unread) {
                None => Availability::Nobody,
                Some(None) => Availability::NotNow("owner_absent"),
                Some(Some(1..)) if room().is_err() => Availability::NotNow("queue_full"),
                Some(Some(_)) => Availability::Ready,
            }
        };
        // The router is about to drop this DREQ. ib_cm has answered it, so the peer will not
        // resend.
        if let Some(Message::DisconnectRequest(request)) = standard
            && self.is_beside_kernel(via.port)
            && let Availability::NotNow(_) = availability(Slot::of(request.receiver), via.port)
        {
            self.router.end(request.receiver);
        }
        self.router.incoming(self.now, via, (bytes, mad), arrival, &availability);
        Poll::Ready(())
    }

    /// Checks a client's MAD and gives it to the router. Returns `Pending`, with nothing done,
    /// while the owner of its queue pair is not known.
    pub(super) fn send_for(
        &mut self,
        slot: Slot,
        via: Via,
        bytes: &[u8],
    ) -> Result<Poll<()>, Violation> {
        let mad = CmMad::parse(bytes).ok().filter(CmMad::has_known_version);
        let mut mad = mad.ok_or("it sent a MAD that is not the CM's")?;
        self.set_wire_version(slot, &via, &mut mad);
        let identity = &self.clients[&slot].identity;
        if !identity.ports.contains(&via.port) {
            return Err("it sent a MAD by a port that is not its own".into());
        }
        let pid = identity.pid;
        let checked = match self.check_version(slot, via.port, &mad) {
            Poll::Ready(Ok(())) => self.check_message(slot, via, &mad.message),
            other => other,
        };
        let Poll::Ready(checked) = checked else {
            return Ok(Poll::Pending);
        };
        let refusal = checked.err().map(|(reason, error)| {
            let name = mad.message.name();
            self.refusals.log(format_args!("a {name} of process {pid} is refused: {error}"));
            reason
        });
        let outcome = self.router.outgoing(self.now, slot, Transmit { via, mad }, refusal);
        outcome.map(Poll::Ready).map_err(|foreign| foreign.to_string())
    }

    /// Whether a message says only what is true of its sender.
    fn check_message(
        &mut self,
        slot: Slot,
        via: Via,
        message: &Message,
    ) -> Poll<Result<(), Refusal>> {
        let port = via.port;
        let own_guid = |guid: Guid| {
            require(
                guid == self.ports[&port].node_guid,
                RejectReason::InvalidGid,
                "the GUID is not the device's",
            )
        };
        match message {
            Message::Request(request) => {
                own_guid(request.node_guid)?;
                request
                    .alternate_path()
                    .map(|path| self.check_alternate(slot, path.local_gid))
                    .transpose()?;
                let source = request.primary.local_gid;
                self.check_source(slot, port, source, request.service_id, &request.private_data)?;
                self.check_queue_pair(slot, port, request.qpn)
            }
            Message::Reply(reply) => {
                own_guid(reply.node_guid)?;
                ready!(self.check_queue_pair(slot, port, reply.qpn))?;
                // An XRC REP has its QPN in the EECN field, as in Linux's `cm_rep_get_qpn`.
                self.check_queue_pair(slot, port, Qpn(reply.eecn))
            }
            Message::SidrRequest(request) => {
                let index = via.peer.vector.global.map_or(0, |route| route.gid_index);
                let entry = self.host.tables(port).ok().and_then(|it| it.gid(index).ok()?);
                let source = entry.map(|entry| entry.gid).unwrap_or_default();
                self.check_source(slot, port, source, request.service_id, &request.private_data)
                    .into()
            }
            // A refusal may come just after its listener has closed.
            Message::SidrReply(reply) if reply.status == SidrStatus::Success => {
                let holds = self.clients[&slot].services.contains_key(&reply.service_id);
                require(holds, RejectReason::InvalidServiceId, "it has not bound that port")?;
                self.check_queue_pair(slot, port, reply.qpn)
            }
            Message::LoadAlternatePath(proposal) => {
                self.check_alternate(slot, proposal.path.local_gid).into()
            }
            _ => Poll::Ready(Ok(())),
        }
    }

    fn check_source(
        &self,
        slot: Slot,
        port: PortId,
        gid: Gid,
        asked_for: ServiceId,
        private_data: &[u8],
    ) -> Result<(), Refusal> {
        let source = IpHeader::parse(private_data).ok().map(|(header, _)| header.source);
        let is_ours = self.host.has_source(port, gid, source.map(|source| source.ip()));
        require(is_ours, RejectReason::InvalidGid, "the source address is not the port's")?;
        let is_bound = source.is_none_or(|source| {
            let service = ServiceId(asked_for.0 & !0xffff | u64::from(source.port()));
            let mut bindings = self.clients[&slot].services.get(&service).into_iter().flatten();
            bindings.any(|bound| {
                bound.binding.is_loopback() || bound.binding.covers(&Address::from(source))
            })
        });
        require(is_bound, RejectReason::InvalidGid, "it has not bound the source address and port")
    }

    fn check_alternate(&self, slot: Slot, gid: Gid) -> Result<(), Refusal> {
        let mut ports = self.clients[&slot].identity.ports.iter();
        let is_ours = ports.any(|&port| self.host.has_source(port, gid, None));
        require(is_ours, RejectReason::InvalidAlternateGid, "the alternate path starts elsewhere")
    }

    /// Checks that a queue pair belongs to the client's user. A QPN with no queue pair passes,
    /// because some programs only reserve a number.
    fn check_queue_pair(
        &mut self,
        slot: Slot,
        port: PortId,
        qpn: Qpn,
    ) -> Poll<Result<(), Refusal>> {
        let uid = self.clients[&slot].identity.uid;
        let device = (uid != 0 && qpn != Qpn(0)).then(|| self.host.device(port).ok()).flatten();
        let Some(device) = device.filter(|device| device.as_raw().is_some()) else {
            return Poll::Ready(Ok(()));
        };
        let owner = ready!(self.owners.owner(device.name(), qpn)).map_err(|_| {
            (RejectReason::NoResources, "the kernel does not say whose queue pair it is")
        })?;
        let is_its_own = owner.is_none_or(|owner| owner.is_user(uid));
        require(is_its_own, RejectReason::NoQueuePair, "the queue pair is another user's").into()
    }

    /// Writes all changes to the journal, and only then sends and delivers the router's output.
    pub(super) fn flush(&mut self) {
        self.store_services();
        while let Some((key, record)) = self.router.poll_change() {
            let value =
                record.map(|record| Value::Connection(record.clone(), record.class_version));
            self.journal.set(Key::Record(key), value.as_ref());
        }
        while let Some(output) = self.router.poll_output() {
            match output {
                Output::Send(Transmit { via, ref mad }) => {
                    let mut envelope =
                        Envelope { peer: via.peer, bytes: std::mem::take(&mut self.mad_bytes) };
                    mad.encode_into(&mut envelope.bytes);
                    self.metrics.sent(&mad.message);
                    self.host.send(via.port, &envelope);
                    self.mad_bytes = envelope.bytes;
                }
                Output::Deliver(slot, via, bytes, arrival) => {
                    let bytes = self.with_known_version(slot, bytes);
                    self.send_to_client(slot, &FromBroker::Mad(via, &bytes, arrival))
                }
                Output::DeliverLast(slot, via, bytes) => {
                    let bytes = self.with_known_version(slot, bytes);
                    match self.clients.get(&slot).is_some_and(|client| client.leases.is_some()) {
                        true => self.send_to_client(slot, &FromBroker::LastMad(via, &bytes)),
                        false => self.send_to_client(
                            slot,
                            &FromBroker::Mad(via, &bytes, Err(RejectReason::Unsupported)),
                        ),
                    }
                }
                Output::Stale(slot, id) => self.send_to_client(slot, &FromBroker::Stale(id)),
                Output::Dropped(cause) => self.metrics.dropped(cause),
                Output::Resent => self.metrics.resent(),
                Output::Established(active, took) => self.metrics.established(active, took),
            }
        }
    }

    pub(super) fn next_cleanup(&self) -> Option<Instant> {
        let left = self.router.next_deadline()?.saturating_sub(uptime());
        Some(Instant::now() + left)
    }

    /// Runs a bounded number of the router's timers, so that live clients still get their turns.
    pub(super) fn fire_router_timers(&mut self) {
        if self.router.next_deadline().is_some() {
            let now = uptime();
            let _ = (0..RESENDS_PER_TURN).all(|_| self.router.handle_timer(now));
        }
    }
}
