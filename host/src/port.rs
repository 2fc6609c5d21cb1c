//! One port, whose CM class is claimed when it is first used.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use ibcm_cm_core::{LocalPort, PortId};
use ibcm_datapath::Device;
use ibcm_mad::port::{
    BesideKernelPort, GidEntry, HardwarePort, LinkLayer, MadPort, PortState, PortStatus,
    PortTables, UmadPort,
};
use ibcm_mad::{Gid, Pkey};
use ibcm_softroce::{IbsimDevice, SoftDevice};
use ibcm_sys::Mutex;

use crate::outcome::Outcome;
use crate::subnet::Subnet;
use crate::{Error, Result};

pub(crate) const PKEYS_TRUSTED_FOR: Duration = Duration::from_millis(500);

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
    /// The IP addresses at which peers can reach it.
    pub addresses: Vec<IpAddr>,
    /// The partitions that it is in.
    pub pkeys: Vec<Pkey>,
    /// Why this process cannot run the CM on it, if it cannot.
    pub obstacle: Option<Error>,
}

impl PortReport {
    /// One of these parts, as a broker passes them on.
    pub fn new(
        name: String,
        status: Option<PortStatus>,
        gids: Vec<GidEntry>,
        addresses: Vec<IpAddr>,
        pkeys: Vec<Pkey>,
        obstacle: Option<Error>,
    ) -> Self {
        Self { name, status, gids, addresses, pkeys, obstacle }
    }
}

pub(crate) enum Kind {
    Hardware(HardwarePort),
    Soft(Arc<SoftDevice>),
    Ibsim(IbsimDevice, String),
}

impl Kind {
    pub fn name(&self) -> String {
        match self {
            Self::Hardware(port) => format!("{}:{}", port.device(), port.number()),
            Self::Soft(device) => format!("soft:{}", device.address()),
            Self::Ibsim(_, node) => format!("ibsim:{node}"),
        }
    }
}

pub(crate) struct Port {
    pub id: PortId,
    pub name: String,
    pub kind: Kind,
    pub is_infiniband: bool,
    pub is_beside_kernel: bool,
    /// A broker has its MADs.
    pub is_borrowed: bool,
    /// Of a hardware port, once it has a verbs node.
    pub incarnation: OnceLock<u64>,
    pkeys: Mutex<Option<(Instant, Vec<Pkey>)>>,
    pub claim: OnceLock<Claim>,
}

/// A port that is ours.
pub(crate) struct Claim {
    /// None if the port is borrowed.
    pub mads: Option<Arc<dyn MadPort>>,
    pub device: Device,
    pub local: LocalPort,
    /// On InfiniBand.
    pub subnet: Option<Subnet>,
}

impl Port {
    pub fn new(id: PortId, kind: Kind) -> Self {
        let name = kind.name();
        let mut port = Self {
            id,
            name,
            kind,
            is_infiniband: false,
            is_beside_kernel: false,
            is_borrowed: false,
            incarnation: OnceLock::new(),
            pkeys: Mutex::default(),
            claim: OnceLock::new(),
        };
        let status = port.tables().status();
        port.is_infiniband = status.is_ok_and(|status| status.link_layer == LinkLayer::InfiniBand);
        port
    }

    pub fn tables(&self) -> &dyn PortTables {
        match &self.kind {
            Kind::Hardware(port) => port,
            Kind::Soft(device) => &**device,
            Kind::Ibsim(device, _) => &*device.port,
        }
    }

    pub fn shared_tables(&self) -> Arc<dyn PortTables> {
        match &self.kind {
            Kind::Hardware(port) => Arc::new(port.clone()),
            Kind::Soft(device) => device.clone(),
            Kind::Ibsim(device, _) => device.port.clone(),
        }
    }

    /// A soft device's one address. Its packets go wherever the kernel routes them from there.
    pub fn soft_address(&self) -> Option<IpAddr> {
        match &self.kind {
            Kind::Hardware(_) | Kind::Ibsim(..) => None,
            Kind::Soft(device) => Some(device.address()),
        }
    }

    pub fn active_status(&self) -> Result<PortStatus> {
        match self.tables().status()? {
            status if status.state == PortState::Active => Ok(status),
            status if status.state == PortState::Init && self.is_infiniband => {
                Err(Error::NoSubnetManager(self.name.clone()))
            }
            status => Err(Error::PortDown { port: self.name.clone(), state: status.state }),
        }
    }

    /// Its entry for a GID, if it has one.
    pub fn entry(&self, gid: Gid) -> Option<GidEntry> {
        self.tables().gids().map_while(io::Result::ok).find(|entry| entry.gid == gid)
    }

    /// The index of its best entry for a partition: a full member's, or else a limited one's.
    pub fn pkey_index(&self, pkey: Pkey) -> Result<u16> {
        let find = |age| {
            let entries = (0..).zip(self.pkeys(age)?);
            let entries =
                entries.filter(|(_, entry)| entry.is_valid() && entry.same_partition(pkey));
            let best = entries.min_by_key(|(_, entry)| !entry.is_full()).map(|(index, _)| index);
            best.ok_or_else(|| Error::NotInPartition { port: self.name.clone(), pkey })
        };
        find(PKEYS_TRUSTED_FOR).or_else(|_| find(PKEYS_TRUSTED_FOR / 10))
    }

    /// Its table, as it was less than `age` ago. Sysfs has a file for each entry.
    pub fn pkeys(&self, age: Duration) -> io::Result<Vec<Pkey>> {
        let mut seen = self.pkeys.lock();
        if let Some((_, table)) = seen.as_ref().filter(|(when, _)| when.elapsed() < age) {
            return Ok(table.clone());
        }
        Ok(seen.insert((Instant::now(), self.tables().pkeys()?)).1.clone())
    }

    /// Tells its subnet where the port and the SM are now.
    pub fn poll_status(&self, subnet: &Subnet) {
        subnet.set_port(self.tables().status().ok(), self.pkey_index(Pkey::DEFAULT).unwrap_or(0));
    }

    /// Does what is due in its subnet, and takes the answers that are ready.
    pub fn handle_timers(&self, subnet: &Subnet) -> Vec<Outcome> {
        if subnet.is_poll_due() {
            self.poll_status(subnet);
        }
        subnet.handle_timers()
    }

    /// The port for the SA's MADs, where that is not the CM's.
    pub fn open_sa(&self) -> Result<Option<UmadPort>> {
        let Kind::Hardware(port) = &self.kind else { return Ok(None) };
        let mads = UmadPort::open_sa(port)
            .map_err(|cause| Error::Claim { port: self.name.clone(), cause })?;
        Ok(Some(mads))
    }

    fn take_class(&self) -> Result<Arc<dyn MadPort>> {
        Ok(match &self.kind {
            Kind::Soft(device) => device.clone(),
            Kind::Ibsim(device, _) if self.is_beside_kernel => {
                Arc::new(BesideKernelPort::across_ibsim(device.port.clone()))
            }
            Kind::Ibsim(device, _) => device.port.clone(),
            Kind::Hardware(port) => {
                let claimed = match self.is_beside_kernel {
                    true => UmadPort::claim_cm_beside_kernel(port),
                    false => UmadPort::claim_cm(port),
                };
                Arc::new(claimed.map_err(|cause| Error::Claim { port: self.name.clone(), cause })?)
            }
        })
    }

    /// Takes the CM class and opens the device, unless one of `others` has that device open.
    pub fn open(&self, others: &[Arc<Self>]) -> Result<Claim> {
        let mads = (!self.is_borrowed).then(|| self.take_class()).transpose()?;
        let (device, number) = match &self.kind {
            Kind::Soft(device) => (Device::from_backend(device.clone()), 1),
            Kind::Ibsim(device, _) => (Device::from_backend(device.data.clone()), 1),
            Kind::Hardware(port) => {
                let mut open = others.iter().filter_map(|other| Some(&other.claim.get()?.device));
                let open = open.find(|device| device.name() == port.device()).cloned();
                (open.map_or_else(|| Device::open_private(port.device()), Ok)?, port.number())
            }
        };
        let node_guid = self.tables().status()?.node_guid;
        let local =
            LocalPort { id: self.id, number, node_guid, ack_delay: device.limits().ack_delay };
        Ok(Claim { mads, device, local, subnet: None })
    }

    /// `addresses` are those that it has besides its GIDs.
    pub fn report(&self, mut addresses: Vec<IpAddr>) -> PortReport {
        let gids: Vec<_> = self.tables().gids().map_while(io::Result::ok).collect();
        let obstacle = if self.claim.get().is_some() { None } else { self.open(&[]).err() };
        let obstacle = obstacle.or_else(|| self.active_status().err());
        addresses
            .extend(gids.iter().filter(|_| !self.is_infiniband).map(|entry| entry.gid.to_ip()));
        let mut pkeys = self.tables().pkeys().unwrap_or_default();
        pkeys.retain(|pkey| pkey.is_valid());
        let (name, status) = (self.name.clone(), self.tables().status().ok());
        PortReport { name, status, gids, addresses, pkeys, obstacle }
    }
}
