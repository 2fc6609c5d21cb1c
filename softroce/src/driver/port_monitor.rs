//! Keeps a soft device in step with its port on a simulated InfiniBand subnet. A thread polls the
//! port's LID and P_Keys, and moves the device to the loopback address that stands for the LID.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use ibcm_mad::port::{IbsimPort, PortState, PortTables};
use ibcm_sys::Mutex;

use super::bind::{bind, bind_loopback};
use super::engine::Engine;
use crate::transport::{Addressing, LidMap, Port};
use crate::{Config, OpenError};

/// ibsim has no events, so the port is read this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the last owner of our LID may take to notice that it has lost it.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(2);

/// Converts a failure to bind into an error that tells a user of ibsim what to do.
pub fn explain(error: OpenError) -> io::Error {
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
pub struct PortMonitor {
    pub port: Arc<IbsimPort>,
    engine: Arc<Engine>,
    config: Config,
    network: u8,
    /// The address for the port's LID. It is `None` while the port is down or has no LID, and the
    /// engine is then on a random address that no peer uses.
    address: Mutex<Option<IpAddr>>,
}

impl PortMonitor {
    /// The port's addresses are in 127.`network`.0.0/16.
    pub fn new(port: Arc<IbsimPort>, engine: Arc<Engine>, config: Config, network: u8) -> Self {
        Self { port, engine, config, network, address: Mutex::new(None) }
    }

    /// Reads the port now, and waits a while if another device still has its address.
    pub fn refresh(&self) -> io::Result<()> {
        let end = Instant::now() + HANDOVER_TIMEOUT;
        loop {
            match self.try_refresh() {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < end => {
                    thread::sleep(POLL_INTERVAL / 10);
                }
                result => return result,
            }
        }
    }

    fn try_refresh(&self) -> io::Result<()> {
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

/// A monitor, and the thread that runs it until this is dropped.
pub struct MonitorThread {
    pub monitor: Arc<PortMonitor>,
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl MonitorThread {
    pub fn new(monitor: PortMonitor) -> io::Result<Self> {
        let (monitor, (stop, stopped)) = (Arc::new(monitor), mpsc::channel());
        let shared = Arc::clone(&monitor);
        let thread = ibcm_sys::spawn("ibcm-ibsim-lid", move || {
            while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // The next poll retries after a failure. If it lasts, `modify` reports it.
                let _ = shared.try_refresh();
            }
        })?;
        Ok(Self { monitor, thread: Some((stop, thread)) })
    }
}

impl Drop for MonitorThread {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.thread.take() {
            drop(stop);
            // A panic has been reported already.
            let _ = thread.join();
        }
    }
}
