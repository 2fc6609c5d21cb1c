//! Finding where datagrams go. A service's queue pair number comes from a SIDR request, and is
//! cached for a while. A group's address comes from joining it.

use std::time::{Duration, Instant};

use ibcm_mad::AddressVector;

use super::{Datagram, Peer, is_group};
use crate::address::try_each;
use crate::cm::{EventKind, Parameters};
use crate::deadline::Deadline;
use crate::{Address, Error, ErrorKind, Gid, Group, Result, ToAddresses, dial};

/// How long a lookup is cached. A service that restarts has another queue pair, and datagrams to
/// the old one vanish.
const LOOK_UP_AGAIN_AFTER: Duration = Duration::from_secs(10);

/// A [`Peer`], or anything that [names an address](ToAddresses).
pub trait ToPeer {
    /// The peer, from the socket's cache where it can.
    ///
    /// It fails as [`Datagram::look_up`] or [`Datagram::join`] does.
    fn to_peer(&self, socket: &Datagram) -> Result<Peer>;

    /// The addresses that it has to look up or join, if any. An async socket then does that
    /// without blocking, and otherwise calls [`to_peer`](Self::to_peer).
    fn addresses_to_look_up(&self) -> Option<&dyn ToAddresses> {
        None
    }
}

impl ToPeer for Peer {
    fn to_peer(&self, socket: &Datagram) -> Result<Peer> {
        match self.service {
            Some(address) => socket.cached(address).map_or_else(|| socket.look_up(address), Ok),
            None => Ok(Self { private_data: Vec::new(), ..*self }),
        }
    }

    fn addresses_to_look_up(&self) -> Option<&dyn ToAddresses> {
        Some(self.service.as_ref()?)
    }
}

impl ToPeer for &Peer {
    fn to_peer(&self, socket: &Datagram) -> Result<Peer> {
        (**self).to_peer(socket)
    }

    fn addresses_to_look_up(&self) -> Option<&dyn ToAddresses> {
        (**self).addresses_to_look_up()
    }
}

impl<T: ToAddresses> ToPeer for T {
    fn to_peer(&self, socket: &Datagram) -> Result<Peer> {
        socket.state.require_open()?;
        try_each(socket.member.stack(), self, |address| {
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

impl Datagram {
    /// Asks a host which queue pair serves a port (SIDR), within the options' timeout.
    /// [`send_to`](Self::send_to) does so by itself, and again when the answer is 10 s old, also
    /// for the peer that this gives.
    ///
    /// # Errors
    ///
    /// Those of [`Stack::route`](crate::Stack::route). Also [`ErrorKind::Rejected`] if nothing
    /// listens there or the service has another Q_Key, [`ErrorKind::TimedOut`] if no answer comes,
    /// and [`ErrorKind::NoRoute`] if the route leaves by another RDMA port than the socket's.
    #[doc(alias("SIDR", "rdma_connect"))]
    pub fn look_up(&self, service: impl ToAddresses) -> Result<Peer> {
        let ask = async |address, deadline| self.ask(address, deadline).await;
        self.member.stack().for_each_address(service, &self.options, "look up", ask)
    }

    /// Finds the path to a host, which must leave by our port, and then asks it for a service.
    pub(crate) async fn ask(&self, address: Address, deadline: Deadline) -> Result<Peer> {
        let mut options = self.options.clone().pkey(self.params.pkey);
        let is_usable =
            !self.address.is_wildcard() && self.address.wildcard() == address.wildcard();
        options.source = is_usable.then(|| self.address.with_port(0));
        let id = options.create_id(self.member.stack(), None)?;
        dial::resolve_route(&id, address, &options, deadline).await?;
        let (runtime, key) = (id.runtime(), id.key());
        if runtime.lock().ids.port(key) != Some(self.port) {
            let cause = "the way there leaves by another RDMA port; bind the socket to an address of that one";
            return Err(Error::new(ErrorKind::NoRoute, cause));
        }
        runtime.connect(
            key,
            &Parameters { private_data: options.private_data, ..Parameters::default() },
        )?;
        let answer =
            id.next_event(deadline).await?.filter(|it| !matches!(it, EventKind::Unreachable));
        let answer = answer.map(EventKind::into_result);
        let Some(Ok(EventKind::ServiceFound(found))) = answer else {
            runtime.invalidate_path(key);
            return Err(answer.and_then(Result::err).unwrap_or_else(|| runtime.unanswered(key)));
        };
        let path = runtime.lock().ids.link(key).map(|link| link.path);
        let is_routed = path.is_some_and(|path| path.source.0[..8] != path.destination.0[..8]);
        let peer = Peer {
            service: Some(address),
            is_routed,
            ..Peer::new(found.address, found.qpn, found.mtu)
        };
        self.peers.lock().insert(address, peer.clone(), Instant::now() + LOOK_UP_AGAIN_AFTER);
        Ok(Peer { private_data: found.private_data, ..peer })
    }

    /// The group at an address, which for a new one on InfiniBand is a wildcard.
    pub(crate) fn joined(&self, address: Address) -> Option<Group> {
        (is_group(&address) || address.is_wildcard()).then(|| self.member.group(address)).flatten()
    }

    pub(crate) fn cached(&self, address: Address) -> Option<Peer> {
        self.peers.lock().get(Instant::now(), &address).cloned()
    }

    /// A reply leaves from the GID that its datagram came to, or after a multicast from our own.
    pub(crate) fn address_of(&self, peer: &Peer) -> AddressVector {
        let mut address = peer.address;
        if let Some((route, reached)) = address.global.as_mut().zip(peer.reached) {
            let own = self.member.local_address().and_then(|own| own.ip()).map(Gid::from);
            let index = |gid| self.member.runtime().host.gid_index(self.port, gid);
            let unicast = Some(reached).filter(|gid| !gid.to_ip().is_multicast());
            route.gid_index = unicast.or(own).and_then(index).unwrap_or(0);
            // On Ethernet, a completion does not say in which VLAN priority the datagram came.
            let level = self.member.runtime().host.service_level(
                self.port,
                route.gid_index,
                route.traffic_class,
            );
            address.service_level = level.unwrap_or(address.service_level);
        }
        address
    }
}
