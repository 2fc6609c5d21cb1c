//! The calls that the C library needs to behave exactly as librdmacm does. A Rust program seldom
//! needs them.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use ibcm_host::addr::{Routes, is_link_local, scope_of, scoped};
use ibcm_mad::QpAttributes;

use super::id::Id;
use super::parameters::Parameters;
use crate::resolved::hardware_port;
use crate::{Address, Error, ErrorKind, Gid, Path, Pkey, Result};

/// An ID's device, port and GIDs, as the fields of an `rdma_cm_id` show them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// Its device's name.
    pub device: String,
    /// Its port's number there.
    pub port: u8,
    /// Our GID, or zero if none has been chosen yet.
    pub source: Gid,
    /// The peer's GID.
    pub destination: Option<Gid>,
    /// The partition.
    pub pkey: Pkey,
}

impl Id {
    /// The ID's device, port and GIDs, or `None` until it has a device. It fails if that device
    /// cannot be opened, such as with [`ErrorKind::DeviceRemoved`].
    pub fn location(&self) -> Result<Option<Location>> {
        let (core, key) = (self.runtime().lock(), self.key());
        let linked = core
            .ids
            .link(key)
            .map(|it| (it.port, it.path.source, it.path.destination, it.path.pkey));
        let resolved =
            core.ids.resolution(key).map(|it| (it.port, it.source.gid, it.destination, it.pkey));
        let (port, known) = (core.ids.port(key), linked.or(resolved));
        drop(core);
        let (host, Some(id)) = (&self.runtime().host, port) else { return Ok(None) };
        let device = host.device(id)?.name().to_owned();
        if let Some((port, source, destination, pkey)) = known {
            return Ok(Some(Location {
                device,
                port: port.number,
                source,
                destination: Some(destination),
                pkey,
            }));
        }
        let (source, pkey) = match self.local_address() {
            Some(Address::Ib(own)) => (own.gid, own.pkey),
            own => {
                let gid = own.and_then(|own| own.ip()).map(Gid::from);
                (
                    gid.filter(|&gid| host.gid_index(id, gid).is_some()).unwrap_or_default(),
                    Pkey::DEFAULT,
                )
            }
        };
        let name = host.port_names().into_iter().find(|(port, _)| *port == id);
        let port = name.and_then(|(_, name)| hardware_port(&name)).map_or(1, |(_, number)| number);
        Ok(Some(Location { device, port, source, destination: None, pkey }))
    }

    /// Like [`resolve_address`](Self::resolve_address), but with no route the call itself fails,
    /// a multicast IP address leads to the port on which that group would be joined, and a
    /// link-local address needs no scope.
    ///
    /// Those immediate failures are of the kinds [`ErrorKind::NoRoute`] and
    /// [`ErrorKind::InvalidInput`].
    pub fn resolve_address_if_routable(
        &self,
        peer: impl Into<Address>,
        timeout: Duration,
    ) -> Result<()> {
        let peer = peer.into();
        let own = match peer {
            Address::Ip(group) if group.ip().is_multicast() => Some(self.source_for(group)?),
            Address::Ip(peer) if is_link_local(peer.ip()) && scope_of(peer).is_none() => {
                Some(self.with_scope(peer)?.into())
            }
            _ => None,
        };
        self.start_resolving(peer, own, timeout, &[ErrorKind::NoRoute, ErrorKind::InvalidInput])
    }

    /// A link-local address on the interface of the bound one, or else on the first that has a
    /// route.
    fn with_scope(&self, peer: SocketAddr) -> Result<SocketAddr> {
        let bound = match self.local_address() {
            Some(Address::Ip(own)) if !own.ip().is_unspecified() => {
                self.runtime().host.interface_with(own)
            }
            _ => None,
        };
        let scope = match bound {
            Some(scope) => Some(scope),
            None => Routes::open()?.usual_scope(peer.ip()),
        };
        let no_route = || Error::new(ErrorKind::NoRoute, format!("no route to {}", peer.ip()));
        Ok(scoped(peer.ip(), peer.port(), scope.ok_or_else(no_route)?))
    }

    /// The bound address, or else the one from which the kernel would send to a group.
    fn source_for(&self, group: SocketAddr) -> Result<Address> {
        if let Some(own) = self.local_address().filter(|own| !own.is_wildcard()) {
            return Ok(own);
        }
        let any = if group.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
        // Connecting it sends nothing.
        let own = UdpSocket::bind(any).and_then(|it| it.connect(group).and(it.local_addr()));
        own.map(Address::from).map_err(|cause| {
            let cause = format!("no route to {}: {cause}; bind an address first", group.ip());
            Error::new(ErrorKind::NoRoute, cause)
        })
    }

    /// Takes one path and fails as [`set_paths`](Self::set_paths) does, but `RouteResolved`
    /// follows.
    #[doc(alias = "RDMA_OPTION_IB_PATH")]
    pub fn set_route(&self, path: Path) -> Result<()> {
        self.set_paths(path, None)?;
        self.runtime().report(|core| core.ids.announce_route(self.key()));
        Ok(())
    }

    /// Gives an ID that is ready to connect another peer on this host. No event follows.
    #[doc(hidden)]
    pub fn redirect(&self, peer: Address) -> Result<()> {
        self.runtime().redirect(self.key(), peer)
    }

    /// Puts an event of the program's own behind the ID's others.
    #[doc(hidden)]
    pub fn post_event(&self, kind: u32, status: i32, argument: u64) {
        self.runtime().report(|core| core.ids.post_event(self.key(), kind, status, argument));
    }

    /// Ends its connection as the peer's DREQ would, for a peer that is known to have died.
    #[doc(hidden)]
    pub fn on_peer_death(&self) {
        self.runtime().step(|core, now| core.ids.on_peer_death(now, self.key()));
    }

    /// Whether `Disconnected` came because the peer never answered our disconnect.
    pub fn disconnect_timed_out(&self) -> bool {
        self.runtime().lock().ids.disconnect_timed_out(self.key())
    }

    /// Has `Joined` come again for a group that has been joined.
    pub fn announce_group(&self, address: Address) {
        if let Some(group) = self.group(address) {
            self.runtime().report(|core| core.ids.joined(self.key(), address, Ok(group)));
        }
    }

    /// Discards the unread event about a group.
    pub fn withdraw_announcement(&self, address: Address) {
        self.runtime().report(|core| core.ids.left(self.key(), address));
    }

    /// Checks and sets the read depths with which a request will be accepted, for a queue pair that
    /// [`make_ready`](Self::make_ready) moves before that.
    #[doc(hidden)]
    pub fn set_depths(&self, parameters: &Parameters) -> Result<()> {
        self.runtime().set_depths(self.key(), parameters)
    }

    /// Takes a queue pair that is not attached to RTS by `modify`. INIT is left out if it
    /// `is_initialised` with those attributes' port and partition.
    #[doc(hidden)]
    pub fn make_ready<E: From<Error>>(
        &self,
        is_initialised: impl FnOnce(&QpAttributes) -> bool,
        modify: impl Fn(&QpAttributes) -> Result<(), E>,
    ) -> Result<(), E> {
        self.runtime().make_ready(self.key(), is_initialised, modify)
    }

    /// Gives up a handshake after a failure on this side, and tells the peer. No event follows.
    pub fn abandon(&self) {
        self.runtime().step(|core, now| core.ids.abandon(now, self.key()));
    }

    /// Does now what dropping it would. Later calls fail.
    #[doc(alias = "rdma_destroy_id")]
    pub fn destroy(&self) {
        self.runtime().destroy(self.key());
    }
}
