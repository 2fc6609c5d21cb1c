//! Queries about a host's ports and addresses. They serve `ibcmctl`, the stack's setup of queue
//! pairs, and the broker's checks on its clients.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use ibcm_cm_core::PortId;
use ibcm_cm_core::id::IbAddress;
use ibcm_datapath::Device;
use ibcm_mad::Gid;
use ibcm_mad::port::PortTables;

use super::LocalHost;
use crate::ipoib::Interface;
use crate::port::Port;
use crate::subnet::Subnet;
use crate::{Losses, PortReport, Result};

impl LocalHost {
    /// Whether all of its ports are RoCE.
    pub fn is_all_roce(&self) -> bool {
        !self.ports.lock().iter().any(|port| port.is_infiniband)
    }

    /// Each port's number and name.
    pub fn port_names(&self) -> Vec<(PortId, String)> {
        self.ports().iter().map(|port| (port.id, port.name.clone())).collect()
    }

    /// The device of a port, for making queue pairs.
    pub fn device(&self, port: PortId) -> Result<Device> {
        Ok(self.claim(&*self.port(port)?)?.device.clone())
    }

    /// A port's tables.
    pub fn tables(&self, port: PortId) -> Result<Arc<dyn PortTables>> {
        Ok(self.port(port)?.cache.clone())
    }

    /// Describes each port's current state, and tests whether its CM class can be claimed.
    pub fn survey(&self) -> Vec<PortReport> {
        self.survey_of(&self.port_ids())
    }

    /// A [`survey`](Self::survey) of some ports.
    pub fn survey_of(&self, wanted: &[PortId]) -> Vec<PortReport> {
        let _claiming = self.wrappers.lock();
        let all = self.ports();
        let ports = all.iter().filter(|port| wanted.contains(&port.id));
        let report = |port: &Arc<Port>| {
            port.cache.forget_all();
            let mut pkeys = port.tables().pkeys().unwrap_or_default();
            pkeys.retain(|pkey| pkey.is_valid());
            let (status, addresses) = (port.tables().status().ok(), self.addresses_of(&all, port));
            let (reach, obstacle) =
                port.probe().map_or_else(|why| (None, Some(why)), |it| (it, None));
            let name = port.name.clone();
            PortReport { name, status, gids: port.gids(), addresses, pkeys, obstacle, reach }
        };
        ports.map(report).collect()
    }

    /// The IP addresses at which peers can reach a port.
    pub(super) fn addresses_of(&self, all: &[Arc<Port>], port: &Port) -> Vec<IpAddr> {
        if port.is_infiniband {
            return self.resolvers.addresses_of(all, port);
        }
        let ips = port.gids().into_iter().map(|entry| entry.gid.to_ip());
        ips.filter(|&ip| !self.is_of_other_namespace(port, (ip, 0).into())).collect()
    }

    /// The type of service for a port's connections that set none: the settings', or else
    /// `otherwise`, or else the kernel's. On InfiniBand it is 0, as the subnet manager decides.
    pub fn default_tos(&self, port: PortId, otherwise: Option<u8>) -> u8 {
        let Some(port) = self.port(port).ok().filter(|port| !port.is_infiniband) else { return 0 };
        let of_kernel = || port.tables().default_tos();
        self.default_tos.or(otherwise).or_else(of_kernel).unwrap_or(0)
    }

    /// On RoCE, the service level for a traffic class, from one of a port's GIDs.
    pub fn service_level(&self, port: PortId, gid_index: u8, traffic_class: u8) -> Option<u8> {
        let port = self.port(port).ok().filter(|port| !port.is_infiniband)?;
        let entry = port.cache.entry_at(gid_index).ok()??;
        Some(self.roce.link_settings(Instant::now(), &port, &entry, traffic_class).ok()?.1)
    }

    /// A port's entry for one of its GIDs.
    pub fn gid_index(&self, port: PortId, gid: Gid) -> Option<u8> {
        let port = self.port(port).ok()?;
        match port.is_infiniband {
            true => Some(port.entry(gid)?.index),
            false => {
                Some(self.roce.owner(&self.ports(), (gid.to_ip(), 0).into()).ok()?.entry.index)
            }
        }
    }

    /// Whether a request may say that it comes from this GID and IP address of a port.
    pub fn has_source(&self, port: PortId, gid: Gid, ip: Option<IpAddr>) -> bool {
        let Ok(own) = self.port(port) else { return false };
        let has_ip = |ip: IpAddr| match own.is_infiniband {
            true => self.owner(ip.into()).is_ok_and(|owner| owner.id == port),
            false => Gid::from(ip) == gid,
        };
        let has_gid = self.owner(IbAddress::new(gid, 0).into()).is_ok_and(|own| own.id == port);
        (has_gid || own.entry(gid).is_some()) && ip.is_none_or(has_ip)
    }

    /// The index of the network interface that has one of our addresses.
    pub fn interface_with(&self, address: SocketAddr) -> Option<u32> {
        self.roce.routes.interface_with(address)
    }

    /// What the hosts file has for a name: its GID, and the IP addresses of that GID.
    pub fn look_up(&self, name: &str) -> Option<(Gid, Vec<IpAddr>)> {
        let gid = self.resolvers.hosts.gid_of_name(name)?;
        Some((gid, self.resolvers.hosts.addresses_of(gid).collect()))
    }

    /// How many MADs could not be sent.
    pub fn unsent(&self) -> u64 {
        self.sender.unsent()
    }

    /// The counts of what the host could not send or has dropped.
    pub fn losses(&self) -> Losses {
        let frames = |(_, subnet): (_, &Subnet)| {
            subnet.with(|state, _| {
                state.interfaces.iter().map(Interface::malformed_frames).sum::<u64>()
            })
        };
        let ports = self.ports();
        let claims = ports.iter().filter_map(|port| port.claim.get());
        Losses {
            unsent: self.unsent(),
            malformed_frames: ports.subnets().map(frames).sum(),
            wrong_keys: claims.filter_map(|claim| claim.device.wrong_keys()).sum(),
        }
    }
}
