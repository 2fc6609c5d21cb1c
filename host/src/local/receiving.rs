//! Reads the host's ready descriptors and runs its timers, which both produce [`Input`]s.
//!
//! A received request gets an `Arrival` here: the checked link back to its sender, or the reason to
//! reject it. The owner's state machines need no other knowledge of the port.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use ibcm_cm_core::Via;
use ibcm_cm_core::id::Arrival;
use ibcm_mad::cm::{CLASS_VERSION, CmMad, Message, RejectReason, Request};
use ibcm_mad::port::{Envelope, MadAddress, MadPort};
use ibcm_mad::sa;

use super::LocalHost;
use crate::inbound::Inbound;
use crate::outcome::Outcome;
use crate::port::{Claim, Port};
use crate::source::Source;
use crate::{Input, infiniband, name_of};

/// The most MADs taken from one port before the others get their turn.
pub(super) const MADS_PER_TURN: usize = 128;
const MAX_HELD_MADS: usize = 256;

impl LocalHost {
    /// Reads the descriptor that has this token, and returns whether more may be waiting there.
    /// One thread at a time calls it, for ready tokens in ascending order.
    pub fn read(&self, token: u64, into: &mut Vec<Input>) -> bool {
        match Source::of(token) {
            Source::Changes => self.read_changes(into),
            Source::PortEvents(id) => {
                if let Ok(port) = self.port(id) {
                    port.cache.refresh();
                    self.follow_port(&port, into);
                }
            }
            Source::Tracer => return self.read_tracer(into),
            Source::Neighbours => self.read_neighbours(into),
            Source::ParkedMads => self.sender.unpark(&self.roce.routes),
            Source::Frames(id) => {
                for (_, subnet) in self.ports().subnets().filter(|(port, _)| port.id == id) {
                    subnet.with(|state, now| {
                        state.interfaces.iter_mut().for_each(|own| own.receive(now))
                    });
                }
            }
            source @ (Source::Cm(port) | Source::Sa(port)) => {
                return self.port(port).is_ok_and(|port| self.read_mads(&port, source, into));
            }
        }
        false
    }

    /// When [`handle_timers`](Self::handle_timers) next has work. The poller is woken if that
    /// becomes sooner.
    pub fn next_deadline(&self) -> Option<Instant> {
        let (ports, look) = (self.ports(), self.next_scan.lock().map(|(due, _)| due));
        let at_once = ports.iter().any(|port| port.cache.has_changes()).then(Instant::now);
        let own =
            [at_once, look, self.neighbours.lock().next_deadline(), self.sender.next_deadline()];
        ports.subnets().map(|(_, subnet)| subnet.next_deadline()).chain(own).flatten().min()
    }

    /// Does what is due, and takes the subnet administrator's answers.
    pub fn handle_timers(&self, now: Instant, into: &mut Vec<Input>) {
        let is_due = |deadline: Option<Instant>| deadline.is_some_and(|due| due <= now);
        let neighbours = self.neighbours.lock().next_deadline();
        if is_due(neighbours) {
            self.read_neighbours(into);
        }
        if is_due(self.sender.next_deadline()) {
            self.sender.unpark(&self.roce.routes);
        }
        self.ports().iter().for_each(|port| self.follow_port(port, into));
        self.scan_if_due(now, into);
        let ports = self.ports();
        let outcomes = ports.subnets().flat_map(|(_, subnet)| subnet.handle_timers());
        for outcome in outcomes {
            match outcome {
                Outcome::Paths(id, records) => {
                    into.push(Input::Path(id, records.and_then(|all| self.along_first(all))))
                }
                Outcome::Group(id, address, group) => into.push(Input::Group(id, address, group)),
                Outcome::Resolved(id, found) => into.push(Input::Resolved(id, found.map(Arc::new))),
                Outcome::Node => self.parse_held(into),
            }
        }
    }

    fn parse_held(&self, into: &mut Vec<Input>) {
        let held = std::mem::take(&mut *self.held_mads.lock());
        for (port, mad) in held {
            if let Ok(port) = self.port(port)
                && let Some(claim) = port.claim.get()
            {
                self.parse(&port, claim, mad, into);
            }
        }
    }

    /// Reads a batch of a port's MADs, and returns whether more may be waiting.
    pub(super) fn read_mads(&self, port: &Port, source: Source, into: &mut Vec<Input>) -> bool {
        let Some(claim) = port.claim.get() else { return true };
        let mads: &dyn MadPort = match (source, &claim.subnet, &claim.mads) {
            (Source::Sa(_), Some(subnet), _) => &*subnet.mads,
            (_, _, Some(mads)) => &**mads,
            _ => return false,
        };
        for _ in 0..MADS_PER_TURN {
            match (mads.receive(), &claim.subnet) {
                (Ok(Some(mad)), Some(subnet)) if mad.bytes.get(1) == Some(&sa::CLASS) => {
                    subnet.with(|state, now| state.client.receive(now, &mad));
                    // On ibsim the SA shares the CM's descriptor, which any caller's thread may
                    // read. The poller is woken because only `handle_timers` delivers the answer.
                    if matches!(source, Source::Cm(_)) {
                        self.poller.wake();
                    }
                }
                (Ok(Some(mad)), _) => self.parse(port, claim, mad, into),
                (Ok(None), _) => return false,
                (Err(cause), _) => {
                    // The descriptor would stay readable for ever, so it is no longer watched.
                    tracing::info!("{} receives no more MADs: {cause}", port.name);
                    self.poller.unwatch(mads);
                    self.scan_soon();
                    return false;
                }
            }
        }
        true
    }

    /// Parses a MAD into an input, or holds it while its alternate path is checked. The input is
    /// pushed first and filled in place, because it is large.
    fn parse(&self, port: &Port, claim: &Claim, mad: Envelope, into: &mut Vec<Input>) {
        let (via, bytes) = (Via { port: port.id, peer: mad.peer }, mad.bytes);
        into.extend(std::iter::once_with(|| Input::Mad {
            via,
            bytes,
            mad: None,
            arrival: Err(RejectReason::Unsupported),
        }));
        let Some(Input::Mad { bytes, mad, arrival, .. }) = into.last_mut() else { return };
        *mad = CmMad::parse(bytes).ok();
        tracing::debug!("{} received {}", port.name, name_of(mad));
        if let Some(CmMad { class_version: standard @ CLASS_VERSION, .. }) = mad
            && self.class.choice.is_beside_kernel()
        {
            // We were told not to use the standard version, but a device in software still delivers
            // it. Version 0 makes the owner count and drop the MAD as unknown.
            return *standard = 0;
        }
        let found = match mad.as_ref().map(|mad| &mad.message) {
            Some(Message::Request(request)) => self.arrival(port, claim, &via.peer, request),
            Some(Message::SidrRequest(request)) => {
                let inbound = Inbound::of_lookup(port, &via.peer, request);
                inbound.and_then(|it| self.primary_arrival(port, claim, &via.peer, it)).into()
            }
            Some(Message::LoadAlternatePath(lap)) if port.is_infiniband => {
                self.lap_arrival(port, &via.peer, lap)
            }
            _ => return,
        };
        if let Poll::Ready(found) = found {
            return *arrival = found;
        }
        if let Some(mra) = mad.as_ref().and_then(CmMad::mra_if_delayed) {
            self.send(port.id, &Envelope { peer: via.peer, bytes: mra.encode() });
        }
        // With no room it is dropped, and its sender tries again.
        let mut held = self.held_mads.lock();
        if held.len() < MAX_HELD_MADS {
            held.push((port.id, Envelope { peer: via.peer, bytes: std::mem::take(bytes) }));
        }
        into.pop();
    }

    fn arrival(
        &self,
        port: &Port,
        claim: &Claim,
        from: &MadAddress,
        request: &Request,
    ) -> Poll<Result<Arrival, RejectReason>> {
        let arrival = self.primary_arrival(port, claim, from, Inbound::of_request(request))?;
        let Some(path) = request.alternate_path().filter(|_| port.is_infiniband) else {
            return Poll::Ready(Ok(arrival));
        };
        let link = self.link_back(port, from, request.path_back(path)).ok();
        let link = link.filter(|link| link.port.node_guid == claim.local.node_guid);
        let link = link.ok_or(RejectReason::InvalidAlternateGid)?;
        self.if_to_sender(port, from, link).map(|alternate| Ok(Arrival { alternate, ..arrival }))
    }

    fn primary_arrival(
        &self,
        port: &Port,
        claim: &Claim,
        from: &MadAddress,
        inbound: Inbound<'_>,
    ) -> Result<Arrival, RejectReason> {
        if port.is_infiniband {
            infiniband::arrival(port, claim.local, from, inbound)
        } else {
            self.roce.arrival(port, claim.local, from, inbound)
        }
    }

    fn read_neighbours(&self, into: &mut Vec<Input>) {
        let settled = self.neighbours.lock().take_resolved(&self.roce.routes);
        let answer = |(waiter, answered): (super::host::Unconfirmed, bool)| {
            Input::Resolved(waiter.id, self.confirm(waiter, answered).map(Arc::new))
        };
        into.extend(settled.into_iter().map(answer));
    }
}
