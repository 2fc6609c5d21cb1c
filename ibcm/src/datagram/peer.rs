//! Where datagrams go: a service that was looked up, a sender, or a group.

use std::fmt;
use std::net::IpAddr;
use std::ops::ControlFlow::{Break, Continue};
use std::time::Duration;

use ibcm_cm_core::PortId;
use ibcm_datapath::Sender;
use ibcm_mad::{AddressVector, Qpn};

use super::Datagram;
use super::groups::is_group;
use crate::address::try_each;
use crate::cm::{EventChannel, EventKind, Id, Parameters};
use crate::deadline::Deadline;
use crate::dialing::{Resolving, outcome};
use crate::errand::{Errand, Progress};
use crate::{Address, Error, ErrorKind, Gid, Group, Mtu, Result, ToAddresses};

/// A service that restarts has another queue pair, and datagrams to the old one vanish.
const LOOK_UP_AGAIN_AFTER: Duration = Duration::from_secs(10);
const MAX_CACHED_PEERS: usize = 4096;

/// Somewhere that a [`Datagram`] socket can send to. A datagram carries no port number, so its
/// sender is known by host and queue pair. Two are equal if those are.
#[derive(Clone, Debug)]
pub struct Peer {
    pub(crate) address: AddressVector,
    /// For a reply, the GID that the datagram came to.
    pub(crate) reached: Option<Gid>,
    pub(super) qpn: Qpn,
    pub(super) mtu: Mtu,
    private_data: Vec<u8>,
}

/// A [`Peer`], or anything that [names an address](ToAddresses).
pub trait ToPeer {
    /// The peer, from the socket's cache where it can.
    fn to_peer(&self, socket: &Datagram) -> Result<Peer>;

    /// The addresses that it has to look up or join, if any. An async socket then does that
    /// without blocking, and otherwise calls [`to_peer`](Self::to_peer).
    fn addresses_to_look_up(&self) -> Option<&dyn ToAddresses> {
        None
    }
}

impl ToPeer for Peer {
    fn to_peer(&self, _: &Datagram) -> Result<Peer> {
        Ok(Self { private_data: Vec::new(), ..*self })
    }
}

impl ToPeer for &Peer {
    fn to_peer(&self, socket: &Datagram) -> Result<Peer> {
        (**self).to_peer(socket)
    }
}

impl<T: ToAddresses> ToPeer for T {
    fn to_peer(&self, socket: &Datagram) -> Result<Peer> {
        socket.life.require_open()?;
        try_each(&socket.stack, self, |address| {
            if let Some(group) = socket.joined(address) {
                return Ok(Peer::of_group(group));
            }
            if is_group(&address) {
                return socket.join_send_only(address).map(Peer::of_group);
            }
            socket.cached(address).map_or_else(|| socket.look_up(address), Ok)
        })
    }

    fn addresses_to_look_up(&self) -> Option<&dyn ToAddresses> {
        Some(self)
    }
}

impl Peer {
    fn new(address: AddressVector, qpn: Qpn, mtu: Mtu) -> Self {
        Self { address, reached: None, qpn, mtu, private_data: Vec::new() }
    }

    pub(crate) fn of_group(group: Group) -> Self {
        Self::new(group.address, Qpn::MULTICAST, group.mtu)
    }

    pub(crate) fn of_sender(sender: Sender, mtu: Mtu) -> Self {
        let reached = sender.global.map(|route| route.destination);
        Self { reached, ..Self::new(sender.way_back(0), sender.qpn, mtu) }
    }

    /// Its queue pair.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Its port's GID, which within an InfiniBand subnet only multicast carries.
    pub fn gid(&self) -> Option<Gid> {
        Some(self.address.global?.gid)
    }

    /// On RoCE, its IP address.
    pub fn ip(&self) -> Option<IpAddr> {
        self.gid().filter(|_| self.address.lid.0 == 0).map(Gid::to_ip)
    }

    /// After [`Datagram::look_up`], the service's 136 bytes, padded with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn identity(&self) -> (u16, Option<IpAddr>, Qpn) {
        (self.address.lid.0, self.ip(), self.qpn)
    }
}

impl PartialEq for Peer {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Peer {}

impl std::hash::Hash for Peer {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.identity().hash(state);
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.identity() {
            (_, Some(ip), qpn) => write!(f, "{ip} QP {qpn}"),
            (lid, None, qpn) => write!(f, "LID {lid} QP {qpn}"),
        }
    }
}

impl Datagram {
    /// Asks a host which queue pair serves a port (SIDR), within the options' timeout.
    /// [`send_to`](Self::send_to) does so by itself, and again when the answer is 10 s old.
    pub fn look_up(&self, service: impl ToAddresses) -> Result<Peer> {
        let deadline = Deadline::after(self.options.timeout);
        try_each(&self.stack, service, |address| {
            let channel = self.stack.event_channel();
            let found = self.ask(&channel, address, deadline).and_then(|it| it.finish(&channel));
            found
                .inspect(|peer| self.remember(address, peer))
                .map_err(|error| error.during("look up", address))
        })
    }

    /// The group at an address, which for a new one on InfiniBand is a wildcard.
    pub(crate) fn joined(&self, address: Address) -> Option<Group> {
        (is_group(&address) || address.is_wildcard()).then(|| self.home.group(address)).flatten()
    }

    pub(crate) fn cached(&self, address: Address) -> Option<Peer> {
        let peers = self.peers.lock();
        peers.get(&address).filter(|(_, until)| !until.has_passed()).map(|(peer, _)| peer.clone())
    }

    pub(crate) fn remember(&self, address: Address, peer: &Peer) {
        let mut peers = self.peers.lock();
        if peers.len() >= MAX_CACHED_PEERS {
            peers.clear();
        }
        let peer = Peer { private_data: Vec::new(), ..*peer };
        peers.insert(address, (peer, Deadline::after(LOOK_UP_AGAIN_AFTER)));
    }

    pub(crate) fn ask(
        &self,
        channel: &EventChannel,
        address: Address,
        deadline: Deadline,
    ) -> Result<Lookup> {
        let mut options = self.options.clone().pkey(self.terms.pkey);
        let is_usable =
            |own: &Address| !self.address.is_wildcard() && own.wildcard() == address.wildcard();
        options.source = Some(self.address.with_port(0)).filter(is_usable);
        let resolving = Box::new(Resolving::start(channel, address, &options, deadline)?);
        let question = Parameters { private_data: options.private_data, ..Parameters::default() };
        Ok(Lookup::Resolving(resolving, self.port, question, deadline))
    }

    /// A reply leaves from the GID that its datagram came to, or after a multicast from our own.
    pub(crate) fn way_to(&self, peer: &Peer) -> AddressVector {
        let mut address = peer.address;
        if let Some((route, reached)) = address.global.as_mut().zip(peer.reached) {
            let own = self.home.local_address().and_then(|own| own.ip()).map(Gid::from);
            let index = |gid| self.stack.runtime().host.gid_index(self.port, gid);
            let unicast = Some(reached).filter(|gid| !gid.to_ip().is_multicast());
            route.gid_index = unicast.or(own).and_then(index).unwrap_or(0);
        }
        address
    }
}

/// Finds the path to a host, which must leave by our port, and then asks it for a service.
pub(crate) enum Lookup {
    Resolving(Box<Resolving>, PortId, Parameters, Deadline),
    Asking(Box<Id>, Deadline),
}

impl Errand for Lookup {
    type Output = Peer;

    fn deadline(&self) -> Deadline {
        match self {
            Self::Resolving(resolving, ..) => resolving.deadline(),
            Self::Asking(_, deadline) => *deadline,
        }
    }

    fn advance(self, event: Option<EventKind>) -> Progress<Self> {
        match self {
            Self::Resolving(resolving, port, question, deadline) => {
                let id = match resolving.advance(event)? {
                    Break(id) => id,
                    Continue(next) => {
                        return Ok(Continue(Self::Resolving(
                            next.into(),
                            port,
                            question,
                            deadline,
                        )));
                    }
                };
                if id.call(|manager, _| manager.port(id.key())) != Some(port) {
                    let cause = "the way there leaves by another RDMA port; bind the socket to an address of that one";
                    return Err(Error::new(ErrorKind::NoRoute, cause));
                }
                id.connect(&question)?;
                Ok(Continue(Self::Asking(id.into(), deadline)))
            }
            Self::Asking(id, _) => {
                match outcome(event).inspect_err(|_| id.runtime().doubt(id.key()))? {
                    EventKind::ServiceFound(found) => Ok(Break(Peer {
                        private_data: found.private_data,
                        ..Peer::new(found.address, found.qpn, found.mtu)
                    })),
                    _ => Err(Error::unanswered()),
                }
            }
        }
    }
}
