//! Making the soft devices of many processes look like one host, as loopback TCP does.
//!
//! With `--device soft` each process has a random address in 127.0.0.0/8, which its user never
//! sees. An address of this host that the program names, such as 127.0.0.1, is an alias: to bind,
//! for its own device, and to connect, for the device whose process has the port.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};

use ibcm::Address;
use ibcm_softroce::ROCE_UDP_PORT;

use crate::error::{Error, Result};
use crate::identifier::Identifier;
use crate::loopback_ports;

/// What Debian's `/etc/hosts` gives for the host's own name.
const HOST_NAME: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
/// How many ports are tried that are free here, but may be another process's.
const PICKS: usize = 1024;

/// The rest of 127.0.0.0/8 names single devices.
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
    /// Its device's address, if that stands for the whole host.
    fn automatic_address(&self) -> Option<IpAddr> {
        self.library.soft.filter(|soft| soft.is_automatic).map(|soft| soft.address)
    }

    /// Binds the ID. On a device that stands for the host, no other process may have the port.
    pub fn bind_on_host(&self, wanted: Address) -> Result<ibcm::Result<()>> {
        let (Some(own), Address::Ip(given)) = (self.automatic_address(), wanted) else {
            return Ok(self.id.bind(wanted));
        };
        let is_alias = !given.ip().is_unspecified() && names_this_host(given);
        let address = if is_alias { SocketAddr::new(own, given.port()) } else { given };
        // Most IDs with a picked port never listen, so theirs is claimed only if they do.
        let (port, claim) = match given.port() {
            0 => (self.pick_port(address)?, None),
            port => (port, Some(self.claim(port, own)?)),
        };
        Ok(self.id.bind(with_port(address, port)).inspect(|()| {
            let mut state = self.state.lock();
            (state.claim, state.local_alias) = (claim, is_alias.then_some(wanted));
        }))
    }

    /// A port that nobody has, or 0 to have the bind itself fail.
    fn pick_port(&self, address: SocketAddr) -> Result<u16> {
        for _ in 0..PICKS {
            let probe = self.channel().events.create_id_of(self.space().into())?;
            let picked = probe.bind(address).ok().and_then(|()| probe.local_address());
            let Some(port) = picked.map(|address| address.port()) else { return Ok(0) };
            if !loopback_ports::is_held(self.space(), port)? {
                return Ok(port);
            }
        }
        Err(Error::new(libc::EADDRNOTAVAIL, "other processes have every port that was tried"))
    }

    fn claim(&self, port: u16, own: IpAddr) -> Result<std::sync::Arc<loopback_ports::Claim>> {
        loopback_ports::claim(self.space(), port, own).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => {
                Error::new(libc::EADDRINUSE, format!("another process has port {port}"))
            }
            _ => cause.into(),
        })
    }

    /// Lets the other processes of the host find a listener.
    pub fn claim_port(&self) -> Result<()> {
        if let (Some(own), Some(Address::Ip(bound))) =
            (self.automatic_address(), self.id.local_address())
        {
            let claim = self.claim(bound.port(), own)?;
            self.state.lock().claim = Some(claim);
        }
        Ok(())
    }

    /// The device that `peer` leads to now, if `peer` is an alias.
    pub fn device_behind(&self, peer: Address) -> Result<Option<Address>> {
        let own = self
            .library
            .soft
            .map(|soft| soft.address)
            .filter(|own| own.is_ipv4() && own.is_loopback());
        let (Some(own), Address::Ip(given)) = (own, peer) else { return Ok(None) };
        if !names_this_host(given) {
            return Ok(None);
        }
        // With no holder, our own device refuses the request as a closed port would.
        let unclaimed = || if has_soft_device(given) { given.ip() } else { own };
        let device = loopback_ports::holder(self.space(), given.port())?.unwrap_or_else(unclaimed);
        Ok(Some(SocketAddr::new(device, given.port()).into()))
    }

    /// Looks again before connecting, as the listener may have come since the address was resolved.
    pub fn follow_alias(&self) -> Result<()> {
        let alias = self.state.lock().peer_alias;
        let device = alias.map(|alias| self.device_behind(alias)).transpose()?.flatten();
        if let Some(device) = device.filter(|&device| Some(device) != self.id.peer_address()) {
            self.id.redirect(device)?;
            self.update_path();
            self.update_addresses()?;
        }
        Ok(())
    }
}
