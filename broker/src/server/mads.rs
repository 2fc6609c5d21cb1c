//! MADs on their way through: checking a client's, and acting on the switchboard's word.

use std::time::{Duration, Instant};

use ibcm_cm_core::id::{Address, Arrival};
use ibcm_cm_core::{PortId, Transmit, Via};
use ibcm_host::addr::Owner;
use ibcm_mad::cm::{self, CmMad, IpHeader, Message, RejectReason, SidrStatus};
use ibcm_mad::port::Envelope;
use ibcm_mad::{Gid, Guid, Qpn, ServiceId};

use super::claims::{Key, Value};
use super::lines::Offence;
use super::{Server, uptime};
use crate::Slot;
use crate::protocol::FromBroker;
use crate::switchboard::{Output, Reach};

/// For one client, besides what its socket holds.
const MAX_UNREAD_MADS: usize = 4096;

/// How long an entry of a GID table is trusted, unless an address is removed.
const GID_LIFETIME: Duration = Duration::from_secs(1);
const RESENDS_PER_TURN: usize = 64;

/// Why a client's MAD does not leave.
type Objection = (RejectReason, &'static str);

fn require(holds: bool, reason: RejectReason, fault: &'static str) -> Result<(), Objection> {
    holds.then_some(()).ok_or((reason, fault))
}

impl Server {
    pub(super) fn route(
        &mut self,
        via: Via,
        (bytes, mad): (Vec<u8>, Option<&CmMad>),
        arrival: Result<Arrival, RejectReason>,
    ) {
        let Some(parsed) = mad else { return self.switch(via, (bytes, mad), arrival) };
        self.metrics.received(&parsed.message);
        match &parsed.message {
            Message::Request(request) if self.should_hold(request.service_id) => {
                self.reopening.hold(request.service_id, (via, bytes, parsed.clone(), arrival))
            }
            _ => self.switch(via, (bytes, mad), arrival),
        }
    }

    pub(super) fn switch(
        &mut self,
        via: Via,
        (bytes, mad): (Vec<u8>, Option<&CmMad>),
        arrival: Result<Arrival, RejectReason>,
    ) {
        let reach = |slot, port| {
            let member = self.members.get(&slot).filter(|it| it.identity.ports.contains(&port));
            match member.map(|member| member.line().map(|key| self.lines[&key].backlog.len())) {
                None => Reach::Nobody,
                Some(None) => Reach::NotNow("owner_absent"),
                Some(Some(MAX_UNREAD_MADS..)) => Reach::NotNow("queue_full"),
                Some(Some(_)) => Reach::Ready,
            }
        };
        self.switchboard.incoming(self.now, via, (bytes, mad), arrival, &reach);
    }

    pub(super) fn send_for(&mut self, slot: Slot, via: Via, bytes: &[u8]) -> Result<(), Offence> {
        let mad = CmMad::parse(bytes).ok().filter(|mad| mad.class_version == cm::CLASS_VERSION);
        let mad = mad.ok_or("it sent a MAD that is not the CM's")?;
        let identity = &self.members[&slot].identity;
        if !identity.ports.contains(&via.port) {
            return Err("it sent a MAD by a port that is not its own".into());
        }
        let pid = identity.pid;
        let objection = self.vet(slot, via, &mad.message).err().map(|(reason, fault)| {
            let name = mad.message.name();
            self.refusals.log(format_args!("a {name} of process {pid} is refused: {fault}"));
            reason
        });
        let outcome = self.switchboard.outgoing(self.now, slot, Transmit { via, mad }, objection);
        outcome.map_err(|foreign| foreign.to_string())
    }

    /// Whether a message says only what is true of its sender.
    fn vet(&mut self, slot: Slot, via: Via, message: &Message) -> Result<(), Objection> {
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
                    .map(|path| self.vet_alternate(slot, path.local_gid))
                    .transpose()?;
                let source = request.primary.local_gid;
                self.vet_source(slot, port, source, request.service_id, &request.private_data)?;
                self.vet_queue_pair(slot, port, request.qpn)
            }
            Message::Reply(reply) => {
                own_guid(reply.node_guid)?;
                // XRC's is in the second field.
                [reply.qpn, Qpn(reply.eecn)]
                    .into_iter()
                    .try_for_each(|qpn| self.vet_queue_pair(slot, port, qpn))
            }
            Message::SidrRequest(request) => {
                let index = via.peer.vector.global.map_or(0, |route| route.gid_index);
                let (now, name) = (Instant::now(), (port, index));
                let (service, private_data) = (request.service_id, &request.private_data);
                // A refusal never rests on an old entry.
                if let Some(&source) = self.gids.get(now, &name)
                    && self.vet_source(slot, port, source, service, private_data).is_ok()
                {
                    return Ok(());
                }
                let entry = self.host.tables(port).ok().and_then(|it| it.gid(index).ok()?);
                let source = entry.map(|entry| entry.gid).unwrap_or_default();
                self.gids.insert(name, source, now + GID_LIFETIME);
                self.vet_source(slot, port, source, service, private_data)
            }
            // A refusal may come just after its listener has closed.
            Message::SidrReply(reply) if reply.status == SidrStatus::Success => {
                let holds = self.members[&slot].services.contains_key(&reply.service_id);
                require(holds, RejectReason::InvalidServiceId, "it has not bound that port")?;
                self.vet_queue_pair(slot, port, reply.qpn)
            }
            Message::LoadAlternatePath(proposal) => {
                self.vet_alternate(slot, proposal.path.local_gid)
            }
            _ => Ok(()),
        }
    }

    fn vet_source(
        &self,
        slot: Slot,
        port: PortId,
        gid: Gid,
        asked_for: ServiceId,
        private_data: &[u8],
    ) -> Result<(), Objection> {
        let source = IpHeader::parse(private_data).ok().map(|(header, _)| header.source);
        let is_ours = self.host.has_source(port, gid, source.map(|source| source.ip()));
        require(is_ours, RejectReason::InvalidGid, "the source address is not the port's")?;
        let is_bound = source.is_none_or(|source| {
            let service = ServiceId(asked_for.0 & !0xffff | u64::from(source.port()));
            let mut bindings = self.members[&slot].services.get(&service).into_iter().flatten();
            bindings.any(|bound| {
                bound.binding.is_loopback() || bound.binding.covers(&Address::from(source))
            })
        });
        require(is_bound, RejectReason::InvalidGid, "it has not bound the source address and port")
    }

    fn vet_alternate(&self, slot: Slot, gid: Gid) -> Result<(), Objection> {
        let mut ports = self.members[&slot].identity.ports.iter();
        let is_ours = ports.any(|&port| self.host.has_source(port, gid, None));
        require(is_ours, RejectReason::InvalidAlternateGid, "the alternate path starts elsewhere")
    }

    /// A number with no queue pair behind it passes: some programs reserve theirs.
    fn vet_queue_pair(&self, slot: Slot, port: PortId, qpn: Qpn) -> Result<(), Objection> {
        let uid = self.members[&slot].identity.uid;
        if uid == 0 || qpn == Qpn(0) {
            return Ok(());
        }
        let device = self.host.device(port).ok().filter(|device| device.as_raw().is_some());
        let Some(device) = device else { return Ok(()) };
        let owner = self.owners.owner(device.name(), qpn);
        let owner = owner.map_err(|_| {
            (RejectReason::NoResources, "the kernel does not say whose queue pair it is")
        })?;
        let is_its_own = owner.is_none_or(|owner| owner == Owner::User(uid));
        require(is_its_own, RejectReason::NoQueuePair, "the queue pair is another user's")
    }

    /// Stores what has changed, and then sends and delivers.
    pub(super) fn pass_on(&mut self) {
        self.store_services();
        while let Some((key, record)) = self.switchboard.poll_change() {
            self.claims.set(Key::Record(key), record.cloned().map(Value::Record).as_ref());
        }
        while let Some(output) = self.switchboard.poll_output() {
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
                    self.tell(slot, &FromBroker::Mad(via, &bytes, arrival))
                }
                Output::DeliverLast(slot, via, bytes) => {
                    match self.members.get(&slot).is_some_and(|member| member.leases.is_some()) {
                        true => self.tell(slot, &FromBroker::LastMad(via, &bytes)),
                        false => self.tell(
                            slot,
                            &FromBroker::Mad(via, &bytes, Err(RejectReason::Unsupported)),
                        ),
                    }
                }
                Output::Stale(slot, id) => self.tell(slot, &FromBroker::Stale(id)),
                Output::Dropped(cause) => self.metrics.dropped(cause),
                Output::Resent => self.metrics.resent(),
                Output::Established(active, took) => self.metrics.established(active, took),
            }
        }
    }

    pub(super) fn next_farewell(&self) -> Option<Instant> {
        let left = self.switchboard.next_deadline()?.saturating_sub(uptime());
        Some(Instant::now() + left)
    }

    /// A few at a time, so that live clients get their turns.
    pub(super) fn resend_farewells(&mut self) {
        if self.switchboard.next_deadline().is_some() {
            let now = uptime();
            let _more_next_turn = (0..RESENDS_PER_TURN).all(|_| self.switchboard.handle_timer(now));
        }
    }
}
