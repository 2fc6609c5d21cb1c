//! Binds a device's receiving sockets to a given address, or to a random one on loopback. `device`
//! calls it to open a device, and `port_monitor` when a simulated port's LID changes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::net::netdevice;

use super::engine::Sockets;
use super::socket::Socket;
use super::{Cable, interface};
use crate::transport::is_unicast;
use crate::{Config, OpenError};

/// How many random loopback addresses to try. If all are taken, a socket on the wildcard address
/// most likely holds the port.
const LOOPBACK_TRIES: usize = 8;

/// How long `take_over` waits for the old device's address. The address is free only once that
/// device's thread has woken, and any child process that was just starting has closed its copy of
/// the socket.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

pub fn bind_loopback(config: &Config) -> Result<(Sockets, u32), OpenError> {
    // Children of one parent would otherwise all pick the same addresses.
    rand::rng().reseed().map_err(io::Error::other)?;
    // Not 127.0.x.y, where other programs have their fixed addresses.
    let attempt =
        || bind(Ipv4Addr::from(rand::random_range(0x7f01_0000..0x7fff_ffff)).into(), config);
    (1..LOOPBACK_TRIES).fold(attempt(), |result, _| match result {
        Err(OpenError::PortInUse(_)) => attempt(),
        other => other,
    })
}

/// The device's sockets, and the index of its interface.
pub fn bind(address: IpAddr, config: &Config) -> Result<(Sockets, u32), OpenError> {
    if !is_unicast(address) {
        return Err(OpenError::NotUnicast(address));
    }
    let name = interface::find(address, config.interface.as_deref())?;
    let any_socket = std::os::unix::net::UnixDatagram::unbound()?;
    let index = netdevice::name_to_index(any_socket, &name).map_err(io::Error::from)?;
    let local = match address {
        IpAddr::V4(_) => SocketAddr::new(address, config.udp_port),
        IpAddr::V6(address) => SocketAddrV6::new(address, config.udp_port, 0, index).into(),
    };
    match Socket::for_receiving(local, config.receive_buffer) {
        Ok([data, mads]) => Ok((Sockets { data, mads, interface: index }, index)),
        Err(error) => Err(match error.kind() {
            io::ErrorKind::AddrInUse => OpenError::PortInUse(local),
            io::ErrorKind::AddrNotAvailable => OpenError::NotLocal(address),
            _ => error.into(),
        }),
    }
}

/// Binds the address of the cable's previous device, if it had one. That device may still exist, so
/// it is first moved to another address.
pub fn take_over(cable: &Cable, config: &Config) -> Result<Option<(Sockets, u32)>, OpenError> {
    let Some(address) = cable.address() else { return Ok(None) };
    cable.unplug();
    if let Some(engine) = cable.engine() {
        engine.move_to(bind_loopback(config)?.0)?;
    }
    let deadline = Instant::now() + RELEASE_TIMEOUT;
    loop {
        match bind(address, config) {
            Err(OpenError::PortInUse(_)) if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(1));
            }
            outcome => return outcome.map(Some),
        }
    }
}
