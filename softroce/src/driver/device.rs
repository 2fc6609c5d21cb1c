//! `SoftDevice` itself: opening and closing it, its counters, and its port's status, GID and P_Key
//! tables. `backend`, `objects` and `mad_port` add the rest of its calls.

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::thread::JoinHandle;
use std::{fmt, io};

use ibcm_mad::port::{GidEntry, GidKind, IbsimPort, LinkLayer, PortState, PortStatus, PortTables};
use ibcm_mad::{Gid, Guid, Lid, Mtu, Pkey};
use rustix::net::netdevice;

use super::bind::{bind, bind_loopback, take_over};
use super::engine::Engine;
use super::faults::Faults;
use super::port_monitor::MonitorThread;
use super::socket::Socket;
use super::{Cable, interface};
use crate::{Config, Counters, OpenError};

/// A RoCE v2 device on one IP address.
///
/// It is a datapath [`Backend`](ibcm_datapath::backend::Backend), a
/// [`MadPort`](ibcm_mad::port::MadPort), and that port's [`PortTables`].
/// Dropping it stops its thread and frees its UDP port.
pub struct SoftDevice {
    pub(super) name: String,
    pub(super) engine: Arc<Engine>,
    pub(super) mads_sent: AtomicU64,
    pub(super) domains_made: AtomicUsize,
    /// The simulated InfiniBand port whose data it carries, if it is not a RoCE device.
    pub(super) monitor_thread: Option<MonitorThread>,
    interface_index: u32,
    max_mtu: Mtu,
    thread: Option<JoinHandle<()>>,
}

impl SoftDevice {
    /// Takes the UDP port on the configured address, and starts the engine thread.
    pub fn open(config: Config) -> Result<Arc<Self>, OpenError> {
        Self::start(config).map(Arc::new)
    }

    pub(super) fn start(config: Config) -> Result<Self, OpenError> {
        for (valid, need) in [
            (config.udp_port != 0, "a UDP port other than 0"),
            (config.mtu.bytes().is_some(), "an MTU from 256 to 4096"),
            ((0.0..=1.0).contains(&config.loss), "a probability of loss from 0 to 1"),
        ] {
            if !valid {
                return Err(OpenError::InvalidConfig(need));
            }
        }
        let taken_over =
            config.cable.as_ref().map_or(Ok(None), |cable| take_over(cable, &config))?;
        let (sockets, interface_index) = match (taken_over, config.address) {
            (Some(bound), _) => bound,
            (None, Some(address)) => bind(address, &config)?,
            (None, None) => bind_loopback(&config)?,
        };
        let (_, mtu) = link(&sockets.data, interface_index, config.mtu)?;
        let name = format!("soft:{}", sockets.data.local.ip());
        let cable = config.cable.as_ref().map(Cable::faults);
        let faults = Faults { loss: config.loss, loss_seed: config.loss_seed, cable };
        let mtu = mtu.bytes().unwrap_or(0);
        let engine = Arc::new(Engine::new(sockets, mtu, config.receive_buffer, faults)?);
        if let Some(cable) = &config.cable {
            cable.plug_in(&engine);
        }
        let shared = Arc::clone(&engine);
        let thread = ibcm_sys::spawn("ibcm-softroce", move || shared.run())?;
        Ok(Self {
            name,
            engine,
            mads_sent: AtomicU64::new(0),
            domains_made: AtomicUsize::new(0),
            monitor_thread: None,
            interface_index,
            max_mtu: config.mtu,
            thread: Some(thread),
        })
    }

    /// Its IP address, which is also its one GID.
    pub fn address(&self) -> IpAddr {
        self.engine.sockets().data.local.ip()
    }

    /// What it has sent, received and dropped so far.
    pub fn counters(&self) -> Counters {
        let state = self.engine.lock();
        let Counters { packets_sent, dropped_send_failed, dropped_on_purpose, .. } =
            state.send_port.counters;
        Counters {
            packets_sent,
            dropped_send_failed: dropped_send_failed + state.transport.counters.dropped_send_failed,
            dropped_on_purpose,
            ..state.transport.counters
        }
    }

    fn simulated_port(&self) -> Option<&IbsimPort> {
        self.monitor_thread.as_ref().map(|monitor_thread| &*monitor_thread.monitor.port)
    }

    /// A locally administered EUI-64: the UDP port, then the IPv4 address or a digest of IPv6's.
    fn node_guid(&self) -> Guid {
        let (prefix, address) = match self.address() {
            IpAddr::V4(address) => (0x0204, address.to_bits()),
            IpAddr::V6(address) => (0x0206, crc32fast::hash(&address.octets())),
        };
        Guid(
            prefix << 48
                | u64::from(self.engine.sockets().data.local.port()) << 32
                | u64::from(address),
        )
    }
}

/// The port's state and MTU. An interface whose MTU is too small for 256 bytes of data counts as
/// down.
fn link(socket: &Socket, index: u32, max: Mtu) -> io::Result<(PortState, Mtu)> {
    let (running, link_mtu) = interface::condition(socket.as_fd(), index)?;
    let mtu = Mtu::over_ethernet(link_mtu);
    let state = if running && mtu.is_some() { PortState::Active } else { PortState::Down };
    Ok((state, mtu.unwrap_or(Mtu::Bytes256).min(max)))
}

impl PortTables for SoftDevice {
    fn status(&self) -> io::Result<PortStatus> {
        if let Some(port) = self.simulated_port() {
            return port.status();
        }
        let (state, mtu) = link(&self.engine.sockets().data, self.interface_index, self.max_mtu)?;
        Ok(PortStatus {
            state,
            link_layer: LinkLayer::Ethernet,
            node_guid: self.node_guid(),
            mtu,
            lid: Lid(0),
            lid_mask_bits: 0,
            sm_lid: Lid(0),
            sm_service_level: 0,
        })
    }

    fn gid(&self, index: u8) -> io::Result<Option<GidEntry>> {
        if let Some(port) = self.simulated_port() {
            return port.gid(index);
        }
        let interface =
            match netdevice::index_to_name(&self.engine.sockets().data, self.interface_index) {
                Err(rustix::io::Errno::NODEV) => return Ok(None),
                name => Some(name?),
            };
        let gid = Gid::from(self.address());
        Ok((index == 0).then_some(GidEntry { index, gid, kind: GidKind::RoceV2, interface }))
    }

    fn last_gid_index(&self) -> u8 {
        0
    }

    fn pkeys(&self) -> io::Result<Vec<Pkey>> {
        if let Some(port) = self.simulated_port() {
            return port.pkeys();
        }
        Ok(vec![Pkey::DEFAULT])
    }
}

impl Drop for SoftDevice {
    fn drop(&mut self) {
        self.engine.stop();
        if let Some(thread) = self.thread.take() {
            // A panic has been reported already.
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for SoftDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SoftDevice").field(&self.name).finish()
    }
}
