//! Where datagrams go: a service that was looked up, a sender, or a group.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use ibcm_datapath::Sender;
use ibcm_mad::{AddressVector, Qpn};

use super::Datagram;
use super::groups::is_group;
use crate::address::try_each;
use crate::cm::{EventKind, Parameters};
use crate::deadline::Deadline;
use crate::route::{outcome, resolve_route};
use crate::{Address, Error, ErrorKind, Gid, Mtu, Result, ToAddresses};

/// A service that restarts has another queue pair, and datagrams to the old one vanish.
const LOOK_UP_AGAIN_AFTER: Duration = Duration::from_secs(10);
const MOST_CACHED_PEERS: usize = 4096;

/// Somewhere that a [`Datagram`] socket can send to. A datagram carries no port number, so its
/// sender is known by host and queue pair. Two are equal if those are.
#[derive(Clone, Debug)]
pub struct Peer {
    address: AddressVector,
    /// For a reply, the GID that the datagram came to.
    reached: Option<Gid>,
    pub(super) qpn: Qpn,
    pub(super) mtu: Mtu,
    private_data: Vec<u8>,
}

/// A [`Peer`], or anything that [names an address](ToAddresses).
pub trait ToPeer {
    /// The peer, from the socket's cache where it can.
    fn to_peer(&self, socket: &Datagram) -> Result<Peer>;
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
            if is_group(&address) || (address.is_wildcard() && socket.home.group(address).is_some())
            {
                let group = socket.group_to_send_to(address)?;
                return Ok(Peer::new(group.address, Qpn::MULTICAST, group.mtu));
            }
            let cached =
                socket.peers.lock().get(&address).filter(|(_, until)| !until.has_passed()).cloned();
            cached.map_or_else(|| socket.look_up(address), |(peer, _)| Ok(peer))
        })
    }
}

impl Peer {
    fn new(address: AddressVector, qpn: Qpn, mtu: Mtu) -> Self {
        Self { address, reached: None, qpn, mtu, private_data: Vec::new() }
    }

    pub(super) fn of_sender(sender: Sender, mtu: Mtu) -> Self {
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
            let peer =
                self.ask(address, deadline).map_err(|error| error.during("look up", address))?;
            let mut peers = self.peers.lock();
            if peers.len() >= MOST_CACHED_PEERS {
                peers.clear();
            }
            peers.insert(address, (peer.to_peer(self)?, Deadline::after(LOOK_UP_AGAIN_AFTER)));
            Ok(peer)
        })
    }

    fn ask(&self, address: Address, deadline: Deadline) -> Result<Peer> {
        let mut options = self.options.clone().pkey(self.terms.pkey);
        let is_usable =
            |own: &Address| !self.address.is_wildcard() && own.wildcard() == address.wildcard();
        options.source = Some(self.address.with_port(0)).filter(is_usable);
        let channel = self.stack.event_channel();
        let id = resolve_route(&channel, address, &options, deadline)?;
        if id.call(|manager, _| manager.port(id.key())) != Some(self.port) {
            let cause = "the way there leaves by another RDMA port; bind the socket to an address of that one";
            return Err(Error::new(ErrorKind::NoRoute, cause));
        }
        id.connect(&Parameters { private_data: options.private_data, ..Parameters::default() })?;
        match outcome(&channel, deadline).inspect_err(|_| id.runtime().doubt(id.key()))? {
            EventKind::ServiceFound(found) => Ok(Peer {
                private_data: found.private_data,
                ..Peer::new(found.address, found.qpn, found.mtu)
            }),
            _ => Err(Error::unanswered()),
        }
    }

    /// A reply leaves from the GID that its datagram came to, or after a multicast from our own.
    pub(super) fn way_to(&self, peer: &Peer) -> AddressVector {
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
