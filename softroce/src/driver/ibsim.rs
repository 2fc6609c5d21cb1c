//! A node of a simulated InfiniBand subnet. Its MADs go through ibsim. ibsim carries no data, so a
//! soft device carries that over loopback, at an address that `port_monitor` derives from the LID.

use std::sync::Arc;

use ibcm_mad::port::{IbsimError, IbsimPort};

use super::SoftDevice;
use super::port_monitor::{MonitorThread, PortMonitor, explain};
use crate::Config;

/// Subnets use the UDP ports from here to twice this: above RoCE's, below the ephemeral ones.
const FIRST_UDP_PORT: u16 = 1 << 14;

/// Both halves of the device `ibsim:NODE`.
#[derive(Clone, Debug)]
pub struct IbsimDevice {
    /// The port, which carries the device's MADs and has its tables.
    pub port: Arc<IbsimPort>,
    /// The datapath back end, whose queue pairs address their peers by LID.
    pub data: Arc<SoftDevice>,
}

impl IbsimDevice {
    /// Attaches to `node` of the simulator that `IBSIM_SOCKNAME` names, `sim` by default.
    pub fn open(node: &str) -> Result<Self, IbsimError> {
        Self::attach(IbsimPort::open(node)?, node)
    }

    /// Attaches to `node` of the simulator whose sockets are named `subnet`.
    pub fn open_in(subnet: &str, node: &str) -> Result<Self, IbsimError> {
        Self::attach(IbsimPort::open_in(subnet, node)?, node)
    }

    fn attach(port: IbsimPort, node: &str) -> Result<Self, IbsimError> {
        let failed = |cause| IbsimError::System { node: node.into(), cause };
        let port = Arc::new(port);
        let digest = crc32fast::hash(port.subnet().as_bytes());
        let config = Config::loopback().udp_port(FIRST_UDP_PORT + digest as u16 % FIRST_UDP_PORT);
        let mut data = SoftDevice::start(config.clone()).map_err(|error| failed(explain(error)))?;
        // Not 127.0.x.y, where other programs have their fixed addresses.
        let network = 1 + ((digest >> 16) % 254) as u8;
        let monitor =
            PortMonitor::new(Arc::clone(&port), Arc::clone(&data.engine), config, network);
        monitor.refresh().map_err(failed)?;
        data.name = format!("ibsim:{node}");
        data.monitor_thread = Some(MonitorThread::new(monitor).map_err(failed)?);
        Ok(Self { port, data: Arc::new(data) })
    }
}
