//! Makes the soft devices of several processes look like one host, as loopback TCP does. The calls
//! that bind, listen, resolve and connect go through here when the device is on loopback.
//!
//! With `--device soft` each process has a random address in 127.0.0.0/8, which its user never
//! sees. An address of this host that the program names, such as 127.0.0.1, is an alias. In a bind
//! it means the process's own device. In a connect it means the device of the process that holds
//! the port.
//!
//! The processes find each other by these [`socket_names`]:
//!
//! | Name | Held |
//! |---|---|
//! | `SPACE/PORT` | By the process that has bound this port of the host |
//! | `SPACE/PORT/DEVICE` | By that process, while it listens |
//! | `DEVICE` | By a process that was given its device's address |
//! | `DEVICE/SPACE/PORT` | By such a process, while it listens |

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};
use std::{io, thread};

use ibcm::Address;
use ibcm::cm::IdState;
use ibcm_softroce::ROCE_UDP_PORT;
use ibcm_sys::{Mutex, PerProcess};

use crate::error::{Error, Result};
use crate::identifier::Identifier;
use crate::library::Soft;
use crate::peer_watch::PeerWatch;
use crate::socket_names::{self, HeldName};

const LOCALHOST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
/// What Debian's `/etc/hosts` gives for the host's own name.
const HOST_NAME: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
/// How many ports to try for a bind to port 0. A port that is free in this process may be held by
/// another.
const MAX_PORT_TRIES: usize = 1024;
/// How long a connect waits for a missing listener, unless its channel is non-blocking. perftest
/// and qperf tell their client to connect just before they listen. That works on Linux only because
/// the client is slower than ours.
const LISTENER_TIMEOUT: Duration = Duration::from_millis(250);
/// After a wait for a listener has timed out, connects do not wait for this long. A series of
/// refusals is then quick.
const LISTENER_WAIT_HOLDOFF: Duration = Duration::from_secs(2);

/// Whether an address means this host as a whole. In 127.0.0.0/8 only 127.0.0.1 and 127.0.1.1 do;
/// every other address there names a single device.
fn names_this_host(address: SocketAddr) -> bool {
    match address.ip() {
        IpAddr::V4(ip) if ip.is_loopback() => [Ipv4Addr::LOCALHOST, HOST_NAME].contains(&ip),
        ip if ip.is_multicast() => false,
        ip if ip.is_loopback() || ip.is_unspecified() => true,
        _ => UdpSocket::bind(with_port(address, 0)).is_ok(),
    }
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

fn has_soft_device(address: SocketAddr) -> bool {
    let is_taken = |cause: io::Error| cause.kind() == io::ErrorKind::AddrInUse;
    address.is_ipv4()
        && !address.ip().is_unspecified()
        && UdpSocket::bind(with_port(address, ROCE_UDP_PORT)).is_err_and(is_taken)
}

impl Identifier {
    fn loopback_device(&self) -> Option<Soft> {
        self.library.soft.filter(|soft| soft.address.is_ipv4() && soft.address.is_loopback())
    }

    /// Binds the ID. For an alias, or on a device that picked its own address, it also claims the
    /// port for the whole host. The outer error is from that claim, and the inner one from the
    /// bind.
    pub fn bind_on_host(&self, wanted: Address) -> Result<ibcm::Result<()>> {
        let (Some(own), Address::Ip(given)) = (self.loopback_device(), wanted) else {
            return Ok(self.id.bind(wanted));
        };
        let is_alias =
            !given.ip().is_unspecified() && given.ip() != own.address && names_this_host(given);
        if !is_alias && !own.is_automatic {
            return Ok(self.id.bind(wanted));
        }
        let address = if is_alias { SocketAddr::new(own.address, given.port()) } else { given };
        let (port, claim) = match given.port() {
            0 => self.pick_port(address)?,
            port => (port, Some(self.claim(port)?)),
        };
        Ok(self.id.bind(with_port(address, port)).inspect(|()| {
            let mut state = self.state.lock();
            state.names.extend(claim);
            state.local_alias = is_alias.then_some(wanted);
        }))
    }

    /// Claims a port that no process holds. If `address` cannot be bound at all, it returns port 0,
    /// so that the real bind reports why.
    fn pick_port(&self, address: SocketAddr) -> Result<(u16, Option<HeldName>)> {
        for _ in 0..MAX_PORT_TRIES {
            let probe = self.channel().events.create_id_of(self.space().into())?;
            let picked = probe.bind(address).ok().and_then(|()| probe.local_address());
            let Some(port) = picked.map(|address| address.port()) else { return Ok((0, None)) };
            match self.claim(port) {
                Err(taken) if taken.errno == libc::EADDRINUSE => {}
                claim => return Ok((port, Some(claim?))),
            }
        }
        Err(Error::new(libc::EADDRNOTAVAIL, "other processes have every port that was tried"))
    }

    fn port_name(&self, port: u16) -> String {
        format!("{:04x}/{port}", u16::from(self.space()))
    }

    fn claim(&self, port: u16) -> Result<HeldName> {
        socket_names::hold(&self.port_name(port)).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => {
                Error::new(libc::EADDRINUSE, format!("another process has port {port}"))
            }
            _ => cause.into(),
        })
    }

    /// Calls `listen`, and then takes the socket names by which other processes find the listener.
    pub fn listen_on_host(&self, listen: impl FnOnce() -> Result<()>) -> Result<()> {
        let (Some(soft), Some(Address::Ip(bound))) =
            (self.loopback_device(), self.id.local_address())
        else {
            return listen();
        };
        let (device, port) = (soft.address, self.port_name(bound.port()));
        let is_of_host = soft.is_automatic || self.state.lock().local_alias.is_some();
        PeerWatch::get(device)?;
        listen()?;
        let mut names = Vec::new();
        for (is_held, name) in [
            (is_of_host, format!("{port}/{device}")),
            (!soft.is_automatic, format!("{device}/{port}")),
        ] {
            names.extend(is_held.then(|| socket_names::hold(&name)).transpose()?);
        }
        self.state.lock().names.extend(names);
        Ok(())
    }

    /// The device of the process that listens on a port of the host.
    fn listening_device(&self, port: u16) -> Result<Option<IpAddr>> {
        let name = self.port_name(port);
        if !socket_names::is_held(&name)? {
            return Ok(None);
        }
        match &socket_names::endings(&format!("{name}/"))?[..] {
            [] => Ok(None),
            [device] => Ok(device.parse().ok().filter(IpAddr::is_loopback)),
            _ => Err(Error::new(
                libc::EHOSTUNREACH,
                format!("several processes claim to listen on port {port}"),
            )),
        }
    }

    /// The device that `peer` leads to now, if `peer` is an alias.
    fn device_behind(&self, peer: Address) -> Result<Option<Address>> {
        let (Some(soft), Address::Ip(given)) = (self.loopback_device(), peer) else {
            return Ok(None);
        };
        if given.ip() == soft.address || !names_this_host(given) {
            return Ok(None);
        }
        // With no listener, our own device refuses the request as a closed port would.
        let otherwise = || if has_soft_device(given) { given.ip() } else { soft.address };
        let device = self.listening_device(given.port())?.unwrap_or_else(otherwise);
        Ok(Some(SocketAddr::new(device, given.port()).into()))
    }

    /// Returns the address to resolve in place of `peer`. The ID's public fields still show `peer`.
    /// As with TCP on loopback, an unbound ID also shows that address as its source.
    pub fn peer_on_host(&self, peer: Address) -> Result<Address> {
        let (device, is_unbound) = (
            self.device_behind(peer)?,
            self.id.local_address().is_none_or(|own| own.is_wildcard()),
        );
        let mut state = self.state.lock();
        // This ID will never listen, so release its names, each of which takes a descriptor.
        state.names.clear();
        state.peer_alias = device.and(Some(peer));
        if is_unbound && self.library.soft.is_some_and(|soft| soft.is_automatic) {
            state.local_alias = state
                .peer_alias
                .map(|alias| if alias.is_wildcard() { LOCALHOST.into() } else { alias });
        }
        Ok(device.unwrap_or(peer))
    }

    /// Sets the aliases of a request's ID, so that it shows the same addresses as its sender, as
    /// far as we can know them. Both ends appear at the listener's alias.
    pub fn show_request_on_host(&self, listener_alias: Option<Address>) {
        let (Some(own), Some(peer)) =
            (self.loopback_device(), self.id.peer_address().and_then(|it| it.ip()))
        else {
            return;
        };
        let alias = listener_alias.or(own.is_automatic.then_some(LOCALHOST.into()));
        let was_given = || socket_names::is_held(&peer.to_string()).unwrap_or(false);
        let peer_alias =
            alias.filter(|_| peer.is_loopback() && (listener_alias.is_some() || !was_given()));
        let mut state = self.state.lock();
        (state.local_alias, state.peer_alias) = (alias, peer_alias);
    }

    /// Has a connection on loopback end when the process at its other end does.
    pub fn watch_peer(&self) -> Result<()> {
        let Some(own) = self.loopback_device() else { return Ok(()) };
        let (watch, peer) =
            (PeerWatch::get(own.address)?, self.id.peer_address().and_then(|it| it.ip()));
        let peer = peer.filter(|&peer| peer != own.address && !self.is_for_datagrams());
        self.state.lock().peer_process = peer.and_then(|peer| watch.watch(peer));
        Ok(())
    }

    /// Where to connect now, and whether it is known that nobody listens there.
    fn locate_peer(&self, own: Soft) -> Result<Option<(Address, bool)>> {
        let alias = self.state.lock().peer_alias;
        let behind = alias.map(|alias| self.device_behind(alias)).transpose()?.flatten();
        let Some(Address::Ip(peer)) = behind.or(self.id.peer_address()) else { return Ok(None) };
        let (device, port) = (peer.ip(), self.port_name(peer.port()));
        let name = match socket_names::is_held(&device.to_string())? {
            true => Some(format!("{device}/{port}")),
            false => (device == own.address).then(|| format!("{port}/{device}")),
        };
        let is_open = name.map_or(Ok(true), |name| socket_names::is_held(&name))?;
        Ok(Some((peer.into(), !is_open)))
    }

    /// Looks for the listener just before connecting, as it may have come since the address was
    /// resolved.
    pub fn find_listener(&self) -> Result<()> {
        static LAST_TIMEOUT: PerProcess<Mutex<Option<Instant>>> = PerProcess::new();
        let is_ready = self.id.state() == IdState::RouteResolved;
        let Some(own) = self.loopback_device().filter(|_| is_ready) else { return Ok(()) };
        let (start, last_timeout) = (Instant::now(), LAST_TIMEOUT.get_or_init(Mutex::default));
        let waits = self.channel().ready.blocks()?
            && last_timeout.lock().is_none_or(|last| last.elapsed() > LISTENER_WAIT_HOLDOFF);
        let peer = loop {
            match self.locate_peer(own)? {
                None => return Ok(()),
                Some((_, true)) if waits && start.elapsed() < LISTENER_TIMEOUT => {
                    thread::sleep(Duration::from_millis(1))
                }
                Some((peer, is_closed)) => {
                    if is_closed && waits {
                        *last_timeout.lock() = Some(Instant::now());
                    }
                    break peer;
                }
            }
        };
        if Some(peer) != self.id.peer_address() {
            self.id.redirect(peer)?;
            self.update_path();
            self.update_addresses()?;
        }
        self.watch_peer()
    }
}
