//! Host-wide names, held as abstract Unix sockets. `loopback` uses them to claim ports and to find
//! listeners.
//!
//! Like a TCP port, a name has one holder, becomes free when that process dies, and belongs to one
//! network namespace. A lookup needs no answer from the holder, so it works even while the holder
//! is stopped in a debugger.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Weak};
use std::{fs, io};

use ibcm_sys::{Mutex, PerProcess, Private};

pub const PREFIX: &str = "ibcm/soft/";

/// This process's hold on a name, which its IDs share.
pub type HeldName = Arc<Private<UnixDatagram>>;

fn address(name: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("{PREFIX}{name}"))
}

/// Takes a name, or shares it if this process already has it. Fails with `EADDRINUSE` if another
/// process has it.
pub fn hold(name: &str) -> io::Result<HeldName> {
    static HELD: PerProcess<Mutex<BTreeMap<String, Weak<Private<UnixDatagram>>>>> =
        PerProcess::new();
    let mut held = HELD.get_or_init(Mutex::default).lock();
    held.retain(|_, hold| hold.strong_count() > 0);
    if let Some(hold) = held.get(name).and_then(Weak::upgrade) {
        return Ok(hold);
    }
    let hold = Arc::new(Private::open(|| UnixDatagram::bind_addr(&address(name)?))?);
    hold.shutdown(Shutdown::Read)?;
    held.insert(name.into(), Arc::downgrade(&hold));
    Ok(hold)
}

pub fn is_held(name: &str) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect_addr(&address(name)?) {
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionRefused => Ok(false),
        connected => connected.map(|()| true),
    }
}

/// What follows `start` in each name that is held. The kernel's list can miss a name while others
/// come and go, so an empty answer is checked once more.
pub fn endings(start: &str) -> io::Result<Vec<String>> {
    let start = format!(" @{PREFIX}{start}");
    let look = || -> io::Result<Vec<String>> {
        let sockets = fs::read("/proc/thread-self/net/unix")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let mut found: Vec<_> = sockets
            .lines()
            .filter_map(|line| Some(line.split_once(&start)?.1.to_owned()))
            .collect();
        found.dedup();
        Ok(found)
    };
    look().and_then(|found| if found.is_empty() { look() } else { Ok(found) })
}
