//! The parts of a port that no kernel drives: a soft device, or a node of a simulated subnet.
//!
//! `Port` uses these trait objects where a hardware port has sysfs, umad and libibverbs.

use std::net::IpAddr;
use std::sync::Arc;

use ibcm_datapath::backend::Backend;
use ibcm_mad::port::{BesideKernelPort, MadPort, PortTables};
use ibcm_softroce::{IbsimDevice, SoftDevice};

use crate::Result;

/// The one port of a device in software.
#[derive(Clone)]
#[non_exhaustive]
pub struct SoftwarePort {
    /// As `--device` takes it.
    pub name: String,
    /// A soft device's one address. Its packets go wherever the kernel routes them from there.
    pub address: Option<IpAddr>,
    /// Its status, GIDs and P_Keys.
    pub tables: Arc<dyn PortTables>,
    /// Carries the MADs of every class.
    pub mads: Arc<dyn MadPort>,
    /// The device, which makes the queue pairs.
    pub backend: Arc<dyn Backend>,
    /// A second context, which reports the port's events.
    pub events: Option<Arc<dyn Backend>>,
}

impl SoftwarePort {
    pub(crate) fn soft(device: Arc<SoftDevice>) -> Self {
        Self {
            name: format!("soft:{}", device.address()),
            address: Some(device.address()),
            tables: device.clone(),
            mads: device.clone(),
            backend: device,
            events: None,
        }
    }

    pub(crate) fn ibsim(node: &str) -> Result<Self> {
        let IbsimDevice { port, data } = IbsimDevice::open(node)?;
        Ok(Self {
            name: format!("ibsim:{node}"),
            address: None,
            tables: port.clone(),
            mads: Arc::new(BesideKernelPort::across_ibsim(port)),
            backend: data,
            events: None,
        })
    }
}
