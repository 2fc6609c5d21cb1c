//! The host's one wait, and what ends it.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use ibcm_cm_core::id::Arrival;
use ibcm_cm_core::{PortId, Via};
use ibcm_mad::cm::{CmMad, Message, RejectReason, Request};
use ibcm_mad::port::{Envelope, MadAddress, MadPort};
use ibcm_mad::sa;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::LocalHost;
use crate::asking::Asking;
use crate::port::{Claim, Port};
use crate::subnet::Outcome;
use crate::{Input, infiniband};
use ibcm_sys::time_until;

/// The most MADs taken from one port before the others get their turn.
const MADS_PER_TURN: usize = 128;
const SOURCES_PER_TURN: usize = 64;

/// What a readable descriptor stands for.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Wakeup,
    Neighbours,
    Cm(PortId),
    Sa(PortId),
    Frames(PortId),
    Changes,
}

impl Source {
    pub fn watch(self, epoll: &OwnedFd, descriptor: impl AsFd) -> io::Result<()> {
        let (kind, PortId(port)): (u64, _) = match self {
            Self::Wakeup => (0, PortId(0)),
            Self::Neighbours => (1, PortId(0)),
            Self::Cm(port) => (2, port),
            Self::Sa(port) => (3, port),
            Self::Frames(port) => (4, port),
            Self::Changes => (5, PortId(0)),
        };
        Ok(epoll::add(
            epoll,
            descriptor,
            EventData::new_u64(kind << 16 | u64::from(port)),
            EventFlags::IN,
        )?)
    }

    fn of(token: u64) -> Self {
        let port = PortId(token as u16);
        [
            Self::Wakeup,
            Self::Neighbours,
            Self::Cm(port),
            Self::Sa(port),
            Self::Frames(port),
            Self::Changes,
        ][(token >> 16) as usize]
    }
}

impl LocalHost {
    pub(super) fn wait_for_input(
        &self,
        deadline: Option<Instant>,
        into: &mut Vec<Input>,
    ) -> io::Result<bool> {
        let patience_ends = self.neighbours.lock().next_deadline();
        let timeout = time_until(self.next_deadline().into_iter().chain(deadline).min());
        let mut room = [MaybeUninit::uninit(); SOURCES_PER_TURN];
        let (ready, _) = match epoll::wait(&self.epoll, &mut room, timeout.as_ref()) {
            // As after SIGSTOP and SIGCONT, when there is all the more to read.
            Err(Errno::INTR) => return Ok(true),
            outcome => outcome?,
        };
        let mut more = false;
        // Changes first, as they bear on the requests that came after them.
        ready.sort_by_key(|event| !matches!(Source::of(event.data.u64()), Source::Changes));
        for source in ready.iter().map(|event| Source::of(event.data.u64())) {
            match source {
                Source::Wakeup => self.wakeup.clear(),
                Source::Neighbours => self.read_neighbours(into),
                Source::Changes => self.read_changes(),
                Source::Frames(id) => {
                    for (_, subnet) in self.ports().subnets().filter(|(port, _)| port.id == id) {
                        subnet.with(|state, now| {
                            state.interfaces.iter_mut().for_each(|own| own.receive(now))
                        });
                    }
                }
                Source::Cm(port) | Source::Sa(port) => {
                    more |= self.port(port).is_ok_and(|port| self.read_mads(&port, source, into))
                }
            }
        }
        if patience_ends.is_some_and(|end| end <= Instant::now()) {
            self.read_neighbours(into);
        }
        self.look_if_due(into);
        let ports = self.ports();
        let outcomes = ports.subnets().flat_map(|(port, subnet)| subnet.tend(port));
        into.extend(outcomes.map(|outcome| match outcome {
            Outcome::Paths(id, records) => {
                Input::Path(id, records.and_then(|records| self.along_first(records)))
            }
            Outcome::Group(id, address, group) => Input::Group(id, address, group),
            Outcome::Resolved(id, resolution) => Input::Resolved(id, resolution),
        }));
        Ok(more)
    }

    /// Returns whether more may be waiting.
    fn read_mads(&self, port: &Port, source: Source, into: &mut Vec<Input>) -> bool {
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
                }
                (Ok(Some(mad)), _) => into.push(self.examine(port, claim, mad)),
                (Ok(None), _) => return false,
                (Err(cause), _) => {
                    // Its descriptor would be readable for ever.
                    tracing::info!("{} receives no more MADs: {cause}", port.name);
                    self.look_soon();
                    epoll::delete(&self.epoll, mads).ok();
                    return false;
                }
            }
        }
        true
    }

    fn examine(&self, port: &Port, claim: &Claim, Envelope { peer, bytes }: Envelope) -> Input {
        let message = CmMad::parse(&bytes).map(|mad| mad.message);
        tracing::debug!(
            "{} received {}",
            port.name,
            message.as_ref().map_or("a malformed MAD", Message::name)
        );
        let arrival = match message {
            Ok(Message::Request(request)) => self.arrival(port, claim, &peer, &request),
            Ok(Message::SidrRequest(request)) => {
                let asking = Asking::of_lookup(port, &peer, &request);
                asking.and_then(|asking| self.primary_arrival(port, claim, &peer, asking))
            }
            _ => Err(RejectReason::Unsupported),
        };
        Input::Mad { via: Via { port: port.id, peer }, bytes, arrival }
    }

    fn arrival(
        &self,
        port: &Port,
        claim: &Claim,
        from: &MadAddress,
        request: &Request,
    ) -> Result<Arrival, RejectReason> {
        let arrival = self.primary_arrival(port, claim, from, Asking::of_request(request))?;
        if !port.is_infiniband {
            return Ok(arrival);
        }
        let alternate = request.alternate_path().map(|path| {
            let link = self.link_along(&request.path_back(path).into()).ok();
            link.filter(|link| link.port.node_guid == claim.local.node_guid)
                .ok_or(RejectReason::InvalidAlternateGid)
        });
        Ok(Arrival { alternate: alternate.transpose()?, ..arrival })
    }

    fn primary_arrival(
        &self,
        port: &Port,
        claim: &Claim,
        from: &MadAddress,
        asking: Asking<'_>,
    ) -> Result<Arrival, RejectReason> {
        if port.is_infiniband {
            infiniband::arrival(port, claim.local, from, asking)
        } else {
            self.roce.arrival(port, claim.local, from, asking)
        }
    }

    fn read_neighbours(&self, into: &mut Vec<Input>) {
        let settled = self.neighbours.lock().settle(&self.roce.routes);
        let answer = |(waiter, answered): (super::Unconfirmed, bool)| {
            Input::Resolved(waiter.id, self.confirm(waiter, answered))
        };
        into.extend(settled.into_iter().map(answer));
    }
}
