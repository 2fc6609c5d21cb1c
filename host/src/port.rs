//! One RDMA port, in hardware or software.
//!
//! A `Port` exists from the moment it is found, and answers from its `PortCache`. It gets a
//! `Claim`, with the CM class and an open device, only when it is first used.

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use ibcm_cm_core::{LocalPort, PortId};
use ibcm_datapath::Device;
use ibcm_mad::port::{
    GidEntry, HardwarePort, LinkLayer, MadPort, PortState, PortStatus, PortTables, UmadPort,
};
use ibcm_mad::{Gid, Pkey};
use ibcm_sys::Poller;

use crate::addr::{pkey_for_gid, pkey_index, sa_address, usual_pkey};
use crate::class::{ClassPolicy, TakenClass};
use crate::port_cache::{OpenEvents, PortCache};
use crate::subnet::Subnet;
use crate::traced_port::TracedPort;
use crate::{Error, Reach, Result, SoftwarePort};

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
    /// Whom it can reach, and who can reach it. A broker of release 0.1.0 does not tell.
    pub reach: Option<Reach>,
}

impl PortReport {
    /// Builds a report from the fields that cross the broker's socket. Its `reach` is `None`.
    pub fn new(
        name: String,
        status: Option<PortStatus>,
        gids: Vec<GidEntry>,
        addresses: Vec<IpAddr>,
        pkeys: Vec<Pkey>,
        obstacle: Option<Error>,
    ) -> Self {
        Self { name, status, gids, addresses, pkeys, obstacle, reach: None }
    }
}

pub(crate) enum Kind {
    Hardware(HardwarePort),
    Software(SoftwarePort),
}

impl Kind {
    pub fn name(&self) -> String {
        match self {
            Self::Hardware(port) => format!("{}:{}", port.device(), port.number()),
            Self::Software(port) => port.name.clone(),
        }
    }

    pub fn device_name(&self) -> &str {
        match self {
            Self::Hardware(port) => port.device(),
            Self::Software(port) => port.backend.name(),
        }
    }
}

pub(crate) struct Port {
    pub id: PortId,
    pub name: String,
    pub kind: Kind,
    pub is_infiniband: bool,
    /// None if a broker has its MADs.
    class: Option<Arc<ClassPolicy>>,
    /// Tells a hardware device from a later one of the same name. It is set once the device has a
    /// verbs node.
    pub incarnation: OnceLock<u64>,
    pub cache: Arc<PortCache>,
    pub claim: OnceLock<Claim>,
}

/// A port that is ours.
pub(crate) struct Claim {
    /// `mads`, `reach` and `traced` are `None` if a broker owns the port.
    pub mads: Option<Arc<dyn MadPort>>,
    pub reach: Option<Reach>,
    pub traced: Option<Arc<TracedPort>>,
    pub device: Device,
    pub local: LocalPort,
    /// The SA client and the groups, on InfiniBand.
    pub subnet: Option<Subnet>,
}

impl Port {
    pub fn new(
        id: PortId,
        kind: Kind,
        class: Option<Arc<ClassPolicy>>,
        poller: Arc<Poller>,
    ) -> Self {
        let (tables, number, open_events): (Arc<dyn PortTables>, u8, OpenEvents) = match &kind {
            Kind::Hardware(port) => {
                let name = port.device().to_owned();
                let open = move || Device::open_for_events(&name).ok();
                (Arc::new(port.clone()), port.number(), Box::new(open))
            }
            Kind::Software(port) => {
                let events = port.events.clone();
                (port.tables.clone(), 1, Box::new(move || events.clone().map(Device::from_backend)))
            }
        };
        let link_layer = tables.status().map(|status| status.link_layer);
        Self {
            id,
            name: kind.name(),
            kind,
            is_infiniband: link_layer.is_ok_and(|layer| layer == LinkLayer::InfiniBand),
            class,
            incarnation: OnceLock::new(),
            cache: Arc::new(PortCache::new(tables, (id, number), poller, open_events)),
            claim: OnceLock::new(),
        }
    }

    pub fn tables(&self) -> &dyn PortTables {
        &*self.cache
    }

    /// See [`SoftwarePort::address`].
    pub fn soft_address(&self) -> Option<IpAddr> {
        if let Kind::Software(port) = &self.kind { port.address } else { None }
    }

    pub fn is_active(&self) -> bool {
        self.cache.current_status().is_ok_and(|status| status.state == PortState::Active)
    }

    pub fn active_status(&self) -> Result<PortStatus> {
        let mut status = self.cache.current_status()?;
        if status.state != PortState::Active {
            self.cache.forget_status();
            status = self.cache.status()?;
        }
        match status.state {
            PortState::Active => Ok(status),
            PortState::Init if self.is_infiniband => Err(Error::NoSubnetManager(self.name.clone())),
            state => Err(Error::PortDown { port: self.name.clone(), state }),
        }
    }

    /// Looks something up in the cached tables. After a miss it reads pending events and retries.
    pub fn look_up<T>(&self, find: impl Fn(&PortCache) -> Option<T>) -> Option<T> {
        find(&self.cache).or_else(|| {
            self.cache.refresh();
            find(&self.cache)
        })
    }

    /// Its entry for a GID, if it has one.
    pub fn entry(&self, gid: Gid) -> Option<Arc<GidEntry>> {
        self.look_up(|cache| cache.entry_of(gid))
    }

    /// Its own GID on InfiniBand, or zero if it has none yet.
    pub fn first_gid(&self) -> Gid {
        self.cache.entry_at(0).ok().flatten().map(|entry| entry.gid).unwrap_or_default()
    }

    /// The index of its best entry for a partition.
    pub fn pkey_index(&self, pkey: Pkey) -> Result<u16> {
        self.look_up(|cache| pkey_index(&cache.pkey_table().ok()?, pkey)).ok_or_else(|| {
            let absent = Error::NotInPartition { port: self.name.clone(), pkey };
            self.cache.pkey_table().map_or_else(Error::from, |_| absent)
        })
    }

    /// The partition of an IP address that names none.
    pub fn usual_pkey(&self) -> Pkey {
        usual_pkey(&self.cache.pkey_table().unwrap_or_default())
    }

    /// The partition that the P_Key of an AF_IB address stands for.
    pub fn pkey_for_gid(&self, given: Pkey) -> Pkey {
        pkey_for_gid(&self.cache.pkey_table().unwrap_or_default(), given)
    }

    /// Gives the subnet the port's current LID and GID, and the subnet administrator's address.
    pub fn update_subnet(&self, subnet: &Subnet) {
        let (status, gid) = (self.cache.current_status().ok(), self.first_gid());
        let pkeys = self.cache.pkey_table().unwrap_or_default();
        let from = self.cache.needs_grh().then_some(gid);
        let sa = status.and_then(|status| sa_address(&status, &pkeys, from));
        let lid = status.map(|status| status.lid).unwrap_or_default();
        subnet.set_port((lid, gid), sa, self.cache.has_events());
    }

    /// The port for the SA's MADs, where that is not the CM's.
    pub fn open_sa(&self) -> Result<Option<UmadPort>> {
        let Kind::Hardware(port) = &self.kind else { return Ok(None) };
        let mads = UmadPort::open_sa(port)
            .map_err(|cause| Error::Claim { port: self.name.clone(), cause })?;
        Ok(Some(mads))
    }

    fn take_class(&self, policy: &ClassPolicy) -> Result<TakenClass> {
        match &self.kind {
            Kind::Software(port) => Ok(policy.take_in_software(port.mads.clone())),
            Kind::Hardware(port) => {
                policy.take(port).map_err(|cause| Error::Claim { port: self.name.clone(), cause })
            }
        }
    }

    /// Takes the CM class and opens the device, unless one of `others` has that device open.
    pub fn open(&self, others: &[Arc<Self>]) -> Result<Claim> {
        let (mads, reach, traced) =
            match self.class.as_ref().map(|policy| self.take_class(policy)).transpose()? {
                Some(TakenClass { mads, reach, traced }) => (Some(mads), Some(reach), traced),
                None => (None, None, None),
            };
        let (device, number) = match &self.kind {
            Kind::Software(port) => (Device::from_backend(port.backend.clone()), 1),
            Kind::Hardware(port) => {
                let mut open = others.iter().filter_map(|other| Some(&other.claim.get()?.device));
                let open = open.find(|device| device.name() == port.device()).cloned();
                (open.map_or_else(|| Device::open_private(port.device()), Ok)?, port.number())
            }
        };
        let node_guid = self.tables().status()?.node_guid;
        let local =
            LocalPort { id: self.id, number, node_guid, ack_delay: device.limits().ack_delay };
        Ok(Claim { mads, reach, traced, device, local, subnet: None })
    }

    /// Whom this process could reach through it now, or why it cannot run the CM there.
    pub fn probe(&self) -> Result<Option<Reach>> {
        let reach = match self.claim.get() {
            Some(claim) => claim.reach.clone(),
            None => self.open(&[])?.reach,
        };
        self.active_status().map(|_| reach)
    }

    pub fn obstacle(&self) -> Option<Error> {
        self.probe().err()
    }

    pub fn gids(&self) -> Vec<GidEntry> {
        self.tables().gids().map_while(io::Result::ok).collect()
    }
}
