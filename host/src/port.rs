//! One port, whose CM class is claimed when it is first used.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use ibcm_cm_core::{LocalPort, PortId};
use ibcm_datapath::Device;
use ibcm_mad::port::{
    GidEntry, HardwarePort, MadPort, PortState, PortStatus, PortTables, UmadPort,
};
use ibcm_softroce::SoftDevice;

use crate::{Devices, Error, Result};

/// One port as it is now.
#[derive(Debug)]
#[non_exhaustive]
pub struct PortReport {
    /// Its name, as `--device` takes it.
    pub name: String,
    /// Its condition, unless that could not be read.
    pub status: Option<PortStatus>,
    /// The GIDs in use.
    pub gids: Vec<GidEntry>,
    /// Why this process cannot run the CM on it, if it cannot.
    pub obstacle: Option<Error>,
}

pub(crate) enum Kind {
    Hardware(HardwarePort),
    Soft(Arc<SoftDevice>),
}

pub(crate) struct Port {
    pub id: PortId,
    pub name: String,
    pub kind: Kind,
    pub claim: OnceLock<Claim>,
}

/// A port that is ours.
pub(crate) struct Claim {
    pub mads: Arc<dyn MadPort>,
    pub device: Device,
    pub local: LocalPort,
}

impl Port {
    /// The ports that `devices` names, of which there is at least one.
    pub fn select(devices: Devices) -> Result<Vec<Self>> {
        let (kinds, if_none): (Vec<Kind>, _) = match devices {
            Devices::Soft(config) => (vec![Kind::Soft(SoftDevice::open(config)?)], Error::NoDevice),
            Devices::All => {
                (HardwarePort::all()?.into_iter().map(Kind::Hardware).collect(), Error::NoDevice)
            }
            Devices::Hardware { name, port } => {
                let mut ports = HardwarePort::all()?;
                ports.retain(|found| {
                    found.device() == name && port.is_none_or(|port| port == found.number())
                });
                let asked = port.map_or(name.clone(), |port| format!("{name}:{port}"));
                (ports.into_iter().map(Kind::Hardware).collect(), Error::UnknownDevice(asked))
            }
        };
        if kinds.is_empty() {
            return Err(if_none);
        }
        Ok((0..).zip(kinds).map(|(id, kind)| Self::new(PortId(id), kind)).collect())
    }

    fn new(id: PortId, kind: Kind) -> Self {
        let name = match &kind {
            Kind::Hardware(port) => format!("{}:{}", port.device(), port.number()),
            Kind::Soft(device) => format!("soft:{}", device.address()),
        };
        Self { id, name, kind, claim: OnceLock::new() }
    }

    pub fn tables(&self) -> &dyn PortTables {
        match &self.kind {
            Kind::Hardware(port) => port,
            Kind::Soft(device) => &**device,
        }
    }

    /// A soft device's one address. Its packets go wherever the kernel routes them from there.
    pub fn soft_address(&self) -> Option<IpAddr> {
        match &self.kind {
            Kind::Hardware(_) => None,
            Kind::Soft(device) => Some(device.address()),
        }
    }

    pub fn active_status(&self) -> Result<PortStatus> {
        match self.tables().status()? {
            status if status.state == PortState::Active => Ok(status),
            status => Err(Error::PortDown { port: self.name.clone(), state: status.state }),
        }
    }

    /// Takes the CM class and opens the device, unless one of `others` has that device open.
    pub fn open(&self, others: &[Self]) -> Result<Claim> {
        let (mads, device, number): (Arc<dyn MadPort>, _, _) = match &self.kind {
            Kind::Soft(device) => (device.clone(), Device::from_backend(device.clone()), 1),
            Kind::Hardware(port) => {
                let mads = UmadPort::claim_cm(port)
                    .map_err(|cause| Error::Claim { port: self.name.clone(), cause })?;
                let mut open = others.iter().filter_map(|other| Some(&other.claim.get()?.device));
                let device = match open.find(|device| device.name() == port.device()) {
                    Some(device) => device.clone(),
                    None => Device::open_verbs(port.device())?,
                };
                (Arc::new(mads), device, port.number())
            }
        };
        let node_guid = self.tables().status()?.node_guid;
        let local =
            LocalPort { id: self.id, number, node_guid, ack_delay: device.limits().ack_delay };
        Ok(Claim { mads, device, local })
    }

    pub fn report(&self) -> PortReport {
        let gids = self.tables().gids().map_while(io::Result::ok).collect();
        let obstacle = if self.claim.get().is_some() { None } else { self.open(&[]).err() };
        let obstacle = obstacle.or_else(|| self.active_status().err());
        PortReport { name: self.name.clone(), status: self.tables().status().ok(), gids, obstacle }
    }
}
