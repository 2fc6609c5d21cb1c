//! Which process has a port of "this host", when each process has a soft device of its own.
//!
//! The holder binds two abstract Unix sockets. The first is named for the port, and keeps others
//! out. The second adds the address of its device, and is found in `/proc/net/unix`. So a port is
//! free once its holder has died, and each network namespace has its own, as with TCP.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fs, io, thread};

use ibcm::PortSpace;
use ibcm_sys::{Mutex, PerProcess, Private};

/// How often a held port is looked for in the list, which can miss a name while others change.
const LOOKS: usize = 100;

/// This process's hold on a port. Its IDs share it, and its stack settles clashes among them.
pub struct Claim {
    _address: Private<UnixDatagram>,
    _port: Private<UnixDatagram>,
}

fn name(space: PortSpace, port: u16) -> String {
    format!("ibcm/soft/{:04x}/{port}/", u16::from(space))
}

fn bind(name: &str) -> io::Result<Private<UnixDatagram>> {
    let socket = Private::open(|| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?))?;
    socket.shutdown(std::net::Shutdown::Read).map(|()| socket)
}

/// Takes a port for the device at `address`. It fails with `EADDRINUSE` if another process has it.
pub fn claim(space: PortSpace, port: u16, address: IpAddr) -> io::Result<Arc<Claim>> {
    static CLAIMS: PerProcess<Mutex<BTreeMap<String, Weak<Claim>>>> = PerProcess::new();
    let (mut claims, name) = (CLAIMS.get_or_init(Mutex::default).lock(), name(space, port));
    claims.retain(|_, claim| claim.strong_count() > 0);
    if let Some(claim) = claims.get(&name).and_then(Weak::upgrade) {
        return Ok(claim);
    }
    let _port = bind(&name)?;
    let claim = Arc::new(Claim { _address: bind(&format!("{name}{address}"))?, _port });
    claims.insert(name, Arc::downgrade(&claim));
    Ok(claim)
}

pub fn is_held(space: PortSpace, port: u16) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect_addr(&SocketAddr::from_abstract_name(name(space, port))?)
    {
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        connected => connected.map(|()| true),
    }
}

/// The address of the device whose process has this port, if any has.
pub fn holder(space: PortSpace, port: u16) -> io::Result<Option<IpAddr>> {
    let prefix = format!(" @{}", name(space, port));
    for _ in 0..LOOKS {
        if !is_held(space, port)? {
            return Ok(None);
        }
        let sockets = fs::read("/proc/thread-self/net/unix")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let mut named =
            sockets.lines().filter_map(|line| line.split_once(&prefix)?.1.parse::<IpAddr>().ok());
        // With a second name, somebody else is trying to draw the holder's clients away.
        if let Some(address) = named.next().filter(IpAddr::is_loopback)
            && named.all(|other| other == address)
        {
            return Ok(Some(address));
        }
        thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other(format!("port {port} is held, but not for exactly one soft device")))
}
