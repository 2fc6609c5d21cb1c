//! As much of datagram-mode IPoIB as ARP and neighbour discovery need, in one partition.
//!
//! An `Interface` connects the protocol in `addr::ipoib` to a UD queue pair (`wire`) and to the
//! multicast groups. It carries no IP traffic. `subnet` owns the interfaces and drives them.

mod kernel;
mod wire;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::addr::ResolveError;
use crate::addr::ipoib::{LinkAddress, Neighbours, To, solicited_node};
use ibcm_cm_core::id::{IdKey, Resolution};
use ibcm_datapath::{Attachment, Sender};
use ibcm_mad::cm::PortSpace;
use ibcm_mad::{Gid, Pkey, Qpn};
use ibcm_mcast::{Group, GroupAddress, GroupError, Join, Memberships};
use kernel::KernelWatch;
pub(crate) use wire::Wire;

use crate::outcome::{Member, Outcome};
use crate::{Error, Result};

const BROADCAST: IpAddr = IpAddr::V4(Ipv4Addr::BROADCAST);
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const JOIN_TIMEOUT: Duration = Duration::from_secs(15);
/// The pause before a group that we listen to is asked for again.
const REJOIN_AFTER: Duration = Duration::from_secs(5);
const MAX_PARKED_FRAMES: usize = 256;

type Waiter = (IdKey, Resolution, IpAddr);

/// A group that we listen to, or only send to.
#[derive(Default)]
struct Membership {
    listens: bool,
    is_requested: bool,
    group: Option<Group>,
    _attachment: Option<Attachment>,
    /// Frames that wait for the join.
    parked: Vec<Vec<u8>>,
}

/// What an interface uses of its port's tables, both of which the subnet manager can change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PortEntries {
    pub pkey_index: u16,
    pub gid: Gid,
}

pub(crate) struct Interface {
    pub pkey: Pkey,
    pub at: PortEntries,
    pub addresses: Vec<IpAddr>,
    wire: Wire,
    pub kernel: KernelWatch,
    neighbours: Neighbours<Waiter, Sender>,
    memberships: HashMap<IpAddr, Membership>,
    /// Why the broadcast group could not be joined. A failed lookup reports this, not "no answer".
    failure: Option<GroupError>,
    rejoin_at: Option<Instant>,
}

impl Interface {
    /// `is_polled` says that the port has no events.
    pub fn new(
        now: Instant,
        (pkey, at): (Pkey, PortEntries),
        wire: Wire,
        addresses: Vec<IpAddr>,
        is_polled: bool,
    ) -> Self {
        let mut neighbours = Neighbours::new(LinkAddress { qpn: wire.qpn(), gid: at.gid });
        let mut listened = vec![BROADCAST];
        for &address in &addresses {
            neighbours.add_address(now, address);
            if let IpAddr::V6(address) = address {
                listened.extend([ALL_NODES, solicited_node(address)].map(IpAddr::V6));
            }
        }
        let memberships = listened
            .into_iter()
            .map(|group| (group, Membership { listens: true, ..Membership::default() }))
            .collect();
        let (kernel, rejoin_at) = (KernelWatch::new(at.gid, is_polled), Some(now));
        Self {
            pkey,
            at,
            addresses,
            wire,
            kernel,
            neighbours,
            memberships,
            failure: None,
            rejoin_at,
        }
    }

    /// Switches to a new queue pair after the port's GID or P_Key index has changed, as one in RTS
    /// cannot take another index. Pending lookups are resent from the new one.
    pub fn move_to(&mut self, now: Instant, at: PortEntries, wire: Wire) {
        for membership in self.memberships.values_mut() {
            *membership = Membership { listens: membership.listens, ..Membership::default() };
        }
        self.neighbours.move_to(LinkAddress { qpn: wire.qpn(), gid: at.gid });
        (self.at, self.wire, self.rejoin_at) = (at, wire, Some(now));
    }

    /// Leaves its groups, and fails its lookups.
    pub fn close(
        mut self,
        now: Instant,
        groups: &mut Memberships<Member>,
        outcomes: &mut Vec<Outcome>,
    ) {
        for &address in self.memberships.keys() {
            groups.leave(now, &Member::Interface(self.pkey, address));
        }
        self.neighbours.handle_timers(now + JOIN_TIMEOUT);
        outcomes.extend(std::iter::from_fn(|| self.next_answer()));
    }

    /// Ends the pause after a failed join, as the subnet has changed.
    pub fn rejoin_soon(&mut self, now: Instant) {
        self.rejoin_at = self.rejoin_at.and(Some(now));
    }

    fn next_answer(&mut self) -> Option<Outcome> {
        let ((id, found, peer), neighbour) = self.neighbours.poll_answer()?;
        let failure =
            || self.failure.clone().map_or(ResolveError::Absent(peer).into(), Error::from);
        let answer = neighbour.map(|neighbour| Resolution { destination: neighbour.gid, ..found });
        Some(Outcome::Resolved(id, answer.ok_or_else(failure)))
    }

    pub fn malformed_frames(&self) -> u64 {
        self.neighbours.dropped()
    }

    /// `found` has all but the peer's GID.
    pub fn resolve(
        &mut self,
        now: Instant,
        id: IdKey,
        found: Resolution,
        [source, peer]: [IpAddr; 2],
        deadline: Instant,
    ) -> Poll<Resolution> {
        let known = self.neighbours.resolve(now, source, peer, deadline, (id, found.clone(), peer));
        known.map(|neighbour| Resolution { destination: neighbour.gid, ..found })
    }

    pub fn forget(&mut self, gid: Gid) {
        self.neighbours.forget(gid);
    }

    /// Reads the received frames. Call it when the completion queue's descriptor is readable.
    pub fn receive(&mut self, now: Instant) {
        self.wire.receive(|frame, sender| self.neighbours.receive(now, frame, sender, sender.qpn));
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.rejoin_at.into_iter().chain(self.neighbours.next_deadline()).min()
    }

    pub fn handle_timers(&mut self, now: Instant, groups: &mut Memberships<Member>) {
        self.neighbours.handle_timers(now);
        if self.rejoin_at.take_if(|due| *due <= now).is_some() {
            let listened = self.memberships.iter_mut().filter(|(_, membership)| membership.listens);
            listened.for_each(|(&address, membership)| {
                membership.join(now, groups, self.pkey, address)
            });
        }
        if !self.neighbours.is_resolving() {
            self.memberships.retain(|&address, membership| {
                if !membership.listens {
                    groups.leave(now, &Member::Interface(self.pkey, address));
                }
                membership.listens
            });
        }
    }

    pub fn joined(&mut self, now: Instant, address: IpAddr, outcome: Result<Group, GroupError>) {
        let Some(membership) = self.memberships.get_mut(&address) else { return };
        let parked = std::mem::take(&mut membership.parked);
        *membership = Membership { listens: membership.listens, ..Membership::default() };
        if address == BROADCAST {
            self.failure = outcome.as_ref().err().cloned();
        }
        let attached = outcome.map_err(Error::from).and_then(|group| {
            // In this port space every group has the broadcast group's Q_Key.
            self.wire.start(group.qkey)?;
            Ok((group, membership.listens.then(|| self.wire.attach(&group)).transpose()?))
        });
        match attached {
            Ok((group, attachment)) => {
                (membership.is_requested, membership.group, membership._attachment) =
                    (true, Some(group), attachment);
                parked
                    .iter()
                    .for_each(|frame| self.wire.send(frame, &group.address, Qpn::MULTICAST));
            }
            Err(error) => {
                tracing::debug!("no ARP or ND by {address} in partition {}: {error}", self.pkey);
                self.rejoin_at.get_or_insert(now + REJOIN_AFTER);
            }
        }
    }

    /// Passes on one frame or answer, and says whether there was any.
    pub fn step(
        &mut self,
        now: Instant,
        groups: &mut Memberships<Member>,
        outcomes: &mut Vec<Outcome>,
    ) -> bool {
        match self.neighbours.poll_transmit() {
            // The kernel runs IPoIB here, so every frame is dropped. Even a request would tell the
            // peers that the address is at our queue pair.
            Some(_) if self.kernel.has_interface(now) => {}
            // A reply takes the request's way back, which saves a query to the SA.
            Some((To::Sender(sender, qpn), frame)) => {
                self.wire.send(&frame, &sender.way_back(0), qpn)
            }
            Some((To::Group(address), frame)) => {
                let membership = self.memberships.entry(address).or_default();
                match membership.group {
                    Some(group) => self.wire.send(&frame, &group.address, Qpn::MULTICAST),
                    None if membership.parked.len() < MAX_PARKED_FRAMES => {
                        membership.parked.push(frame)
                    }
                    None => {}
                }
                membership.join(now, groups, self.pkey, address);
            }
            None => return self.next_answer().map(|answer| outcomes.push(answer)).is_some(),
        }
        true
    }
}

impl Membership {
    fn join(
        &mut self,
        now: Instant,
        groups: &mut Memberships<Member>,
        pkey: Pkey,
        address: IpAddr,
    ) {
        if !std::mem::replace(&mut self.is_requested, true) {
            let member = Member::Interface(pkey, address);
            let join = Join {
                address: GroupAddress::Ip(address),
                space: PortSpace::IpOverIb,
                pkey,
                send_only: !self.listens,
                qkey: None,
            };
            groups.leave(now, &member);
            groups.join(now, member, &join, now + JOIN_TIMEOUT);
        }
    }
}
