//! A node of a simulated InfiniBand subnet: MADs through ibsim, data over loopback.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ibcm_mad::port::{IbsimError, IbsimPort, PortState, PortTables};
use ibcm_sys::Mutex;

use super::SoftDevice;
use super::device::{bind, bind_loopback};
use super::engine::Engine;
use crate::transport::{Addressing, LidMap, Port};
use crate::{Config, OpenError};

/// ibsim has no events, so the port is read this often.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// How long the last owner of our LID may take to notice that it has lost it.
const HANDOVER: Duration = Duration::from_secs(2);
/// Subnets use the UDP ports from here to twice this: above RoCE's, below the ephemeral ones.
const FIRST_UDP_PORT: u16 = 1 << 14;

/// Both halves of the device `ibsim:NODE`.
#[derive(Clone, Debug)]
pub struct IbsimDevice {
    /// Carries its MADs, and has its tables.
    pub port: Arc<IbsimPort>,
    /// Its datapath backend, whose queue pairs address their peers by LID.
    pub data: Arc<SoftDevice>,
}

impl IbsimDevice {
    /// Attaches to `node` of the simulator that `IBSIM_SOCKNAME` names, `sim` by default.
    pub fn open(node: &str) -> Result<Self, IbsimError> {
        Self::attach(IbsimPort::open(node)?, node)
    }

    /// The same, for the simulator whose sockets are named `subnet`.
    pub fn open_in(subnet: &str, node: &str) -> Result<Self, IbsimError> {
        Self::attach(IbsimPort::open_in(subnet, node)?, node)
    }

    fn attach(port: IbsimPort, node: &str) -> Result<Self, IbsimError> {
        let failed = |cause| IbsimError::System { node: node.into(), cause };
        let port = Arc::new(port);
        let digest = crc32fast::hash(port.subnet().as_bytes());
        let config = Config::loopback().udp_port(FIRST_UDP_PORT + digest as u16 % FIRST_UDP_PORT);
        let mut data = SoftDevice::start(config.clone()).map_err(|error| failed(explain(error)))?;
        let follower = Follower {
            port: Arc::clone(&port),
            engine: Arc::clone(&data.engine),
            config,
            // Not 127.0.x.y, where other programs have their fixed addresses.
            network: 1 + ((digest >> 16) % 254) as u8,
            address: Mutex::new(None),
        };
        follower.catch_up().map_err(failed)?;
        data.name = format!("ibsim:{node}");
        data.attachment = Some(Attachment::new(follower).map_err(failed)?);
        Ok(Self { port, data: Arc::new(data) })
    }
}

fn explain(error: OpenError) -> io::Error {
    let OpenError::PortInUse(SocketAddr::V4(address)) = error else {
        return io::Error::other(error);
    };
    let message = format!(
        "another program has the UDP address {address}; \
         stop it, or run the subnet under another IBSIM_SOCKNAME"
    );
    io::Error::new(io::ErrorKind::AddrInUse, message)
}

/// Keeps an engine's address and partitions in step with a simulated port.
pub struct Follower {
    pub port: Arc<IbsimPort>,
    engine: Arc<Engine>,
    config: Config,
    network: u8,
    /// With no LID or no cable there is none, and the engine is where no peer looks for it.
    address: Mutex<Option<IpAddr>>,
}

impl Follower {
    pub fn catch_up(&self) -> io::Result<()> {
        let end = Instant::now() + HANDOVER;
        loop {
            match self.follow() {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < end => {
                    thread::sleep(WATCH_INTERVAL / 10);
                }
                result => return result,
            }
        }
    }

    fn follow(&self) -> io::Result<()> {
        let mut address = self.address.lock();
        let (status, pkeys) = (self.port.status()?, self.port.pkeys()?);
        let map = LidMap { network: self.network, mask_bits: status.lid_mask_bits };
        let wanted = map.address(status.lid).filter(|_| status.state != PortState::Down);
        let gid = self.port.gid(0)?.map(|entry| entry.gid).unwrap_or_default();
        let addressing = Addressing::ByLid { map, lid: wanted.map(|_| status.lid), gid };
        self.engine.lock().transport.port = Port { addressing, pkeys };
        // The old address goes first, so that two ports can swap their LIDs.
        if address.is_some() && *address != wanted {
            self.engine.move_to(bind_loopback(&self.config).map_err(explain)?.0)?;
            *address = None;
        }
        if let (None, Some(new)) = (*address, wanted) {
            self.engine.move_to(bind(new, &self.config).map_err(explain)?.0)?;
            *address = wanted;
        }
        Ok(())
    }
}

/// A follower, and the thread that runs it until this is dropped.
pub struct Attachment {
    pub follower: Arc<Follower>,
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Attachment {
    fn new(follower: Follower) -> io::Result<Self> {
        let (follower, (stop, stopped)) = (Arc::new(follower), mpsc::channel());
        let shared = Arc::clone(&follower);
        let thread = ibcm_sys::spawn("ibcm-ibsim-lid", move || {
            while stopped.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let _tried_again_and_reported_by_modify = shared.follow();
            }
        })?;
        Ok(Self { follower, watcher: Some((stop, thread)) })
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.watcher.take() {
            drop(stop);
            let _a_panic_was_reported = thread.join();
        }
    }
}
