//! Notices when the process at the other end of a loopback connection dies, and tells the IDs that
//! were connected to it. `loopback` starts the watch for each connection.
//!
//! On hardware the kernel or a broker sends the DREQs for a dead process, but a soft device dies
//! with its process. So each process listens on a Unix socket that is named after its device. Its
//! peers connect to that socket, and see the kernel close it when the process dies.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use ibcm_sys::{Mutex, PerProcess, Private};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::error::Result;
use crate::identifier::identifiers;
use crate::socket_names::PREFIX;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LISTENER: u64 = 0;
/// Time for the device to read what the peer sent last, which may be its own DREQ.
const LAST_PACKETS: Duration = Duration::from_millis(20);

pub struct PeerWatch {
    epoll: Private<OwnedFd>,
    listener: Private<OwnedFd>,
    sockets: Mutex<Sockets>,
}

#[derive(Default)]
struct Sockets {
    /// The open sockets by number. Those that we made have the address of the peer's device, and
    /// those that we accepted have `None`.
    open: HashMap<u64, (Option<IpAddr>, Private<OwnedFd>)>,
    last_number: u64,
}

fn socket() -> Result<Private<OwnedFd>, Errno> {
    Private::open(|| net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None))
}

fn address(device: IpAddr) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("{PREFIX}{device}/alive").as_bytes())
}

impl PeerWatch {
    /// Returns this process's watch, and starts it on the first call. `own` is our device's
    /// address.
    pub fn get(own: IpAddr) -> Result<&'static Self> {
        static WATCH: PerProcess<(OnceLock<PeerWatch>, Mutex<()>)> = PerProcess::new();
        let (watch, one_at_a_time) = WATCH.get_or_init(Default::default);
        let _starting = one_at_a_time.lock();
        if let Some(watch) = watch.get() {
            return Ok(watch);
        }
        let (epoll, listener) = (Private::open(|| epoll::create(CreateFlags::CLOEXEC))?, socket()?);
        net::bind(&listener, &address(own)?)?;
        net::listen(&listener, i32::MAX)?;
        epoll::add(
            &epoll,
            &listener,
            EventData::new_u64(LISTENER),
            EventFlags::IN | EventFlags::ET,
        )?;
        ibcm_sys::spawn("ibcm-peers", || watch.wait().run())?;
        Ok(watch.get_or_init(|| Self { epoll, listener, sockets: Mutex::default() }))
    }

    /// Watches the process that has this device, and returns a number that stands for that process.
    /// Returns `None` if the peer does not use this library.
    pub fn watch(&self, device: IpAddr) -> Option<u64> {
        let mut sockets = self.sockets.lock();
        // A fixed address can pass to a new process before our thread has seen the old one die.
        let is_alive = |socket| net::recv(socket, &mut [0], RecvFlags::PEEK) == Err(Errno::AGAIN);
        let known =
            sockets.open.iter().find(|(_, (to, socket))| *to == Some(device) && is_alive(socket));
        if let Some((&number, _)) = known {
            return Some(number);
        }
        let socket = socket().ok()?;
        net::connect(&socket, &address(device).ok()?).ok()?;
        self.add(&mut sockets, Some(device), socket)
    }

    fn add(
        &self,
        sockets: &mut Sockets,
        to: Option<IpAddr>,
        socket: Private<OwnedFd>,
    ) -> Option<u64> {
        sockets.last_number += 1;
        let closing = EventFlags::RDHUP | EventFlags::ONESHOT;
        epoll::add(&self.epoll, &socket, EventData::new_u64(sockets.last_number), closing).ok()?;
        sockets.open.insert(sockets.last_number, (to, socket));
        Some(sockets.last_number)
    }

    fn run(&self) {
        let mut events = [MaybeUninit::uninit(); 64];
        while let result @ (Ok(_) | Err(Errno::INTR)) = epoll::wait(&self.epoll, &mut events, None)
        {
            let ready = result.into_iter().flat_map(|(ready, _)| ready);
            let mut numbers = Vec::from_iter(ready.map(|event| { event.data }.u64()));
            let mut sockets = self.sockets.lock();
            // Keep accepted sockets open: closing one would tell the peer that we have died.
            while let Ok(accepted) = Private::open(|| net::accept_with(&self.listener, FLAGS)) {
                self.add(&mut sockets, None, accepted);
            }
            numbers
                .retain(|number| sockets.open.remove(number).is_some_and(|(to, _)| to.is_some()));
            drop(sockets);
            if !numbers.is_empty() {
                thread::sleep(LAST_PACKETS);
                let all = Vec::from_iter(identifiers().lock().values().cloned());
                let has_lost_peer =
                    |process: Option<u64>| process.is_some_and(|it| numbers.contains(&it));
                all.iter()
                    .filter(|one| has_lost_peer(one.state.lock().peer_process))
                    .for_each(|one| one.id.on_peer_death());
            }
        }
    }
}
