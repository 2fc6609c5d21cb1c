//! The methods for UD: the Q_Key and MTU of a port space, a source address, and multicast groups.
//!
//! On InfiniBand a join goes to the subnet administrator through `subnet`. On RoCE the group's GID
//! is computed, and the join completes at once.

use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::addr::{ResolveError, is_link_local};
use ibcm_cm_core::PortId;
use ibcm_cm_core::id::{Address, IbAddress, IdKey};
use ibcm_mad::cm::PortSpace;
use ibcm_mad::port::GidKind;
use ibcm_mad::{AddressVector, GlobalRoute, Lid, Pkey};
use ibcm_mcast::{Group, GroupAddress, Join, roce_mgid};
use ibcm_sys::Private;

use super::LocalHost;
use super::host::LONGEST_QUERY;
use super::resolving::as_ip;
use crate::outcome::Member;
use crate::port::{Kind, Port};
use crate::subnet::{State, Subnet};
use crate::{DatagramParams, Error, JoinRequest, Result, infiniband};

/// The Q_Key of the UDP and IB port spaces, as in Linux's `cma_set_default_qkey`.
const UDP_QKEY: u32 = 0x0123_4567;
const BROADCAST_TIMEOUT: Duration = Duration::from_secs(15);
const ROUTED_HOP_LIMIT: u8 = 64;

fn group_address(group: Address) -> GroupAddress {
    match group {
        Address::Ip(group) => GroupAddress::Ip(group.ip()),
        Address::Ib(group) => GroupAddress::Gid(group.gid),
    }
}

impl DatagramParams {
    /// Takes the Q_Key of a broadcast group, and limits the MTU to the group's.
    fn in_group(self, group: &Group) -> Self {
        Self { qkey: group.qkey, mtu: self.mtu.min(group.mtu), ..self }
    }
}

impl LocalHost {
    /// The parameters for datagrams at a local address, in its partition unless `pkey` names one.
    /// In the IPoIB port space, the first call for a partition waits for the subnet administrator.
    pub fn datagram_params(
        &self,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<DatagramParams> {
        let deadline = Instant::now() + BROADCAST_TIMEOUT;
        let port = self.port(port)?;
        let (params, subnet) = self.params_of_port(&port, local, pkey, space)?;
        let Some(subnet) = subnet else { return Ok(params) };
        let ask = |state: &mut State, now| state.groups.broadcast(now, params.pkey, deadline);
        Ok(params.in_group(&subnet.wait(|| self.poller.wake(), ask)?))
    }

    /// [`datagram_params`](Self::datagram_params) without waiting. While it is pending, call again
    /// with the same deadline.
    pub fn poll_datagram_params(
        &self,
        port: PortId,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
        deadline: Instant,
    ) -> Result<Poll<DatagramParams>> {
        let port = self.port(port)?;
        let (params, subnet) = self.params_of_port(&port, local, pkey, space)?;
        let Some(subnet) = subnet else { return Ok(Poll::Ready(params)) };
        let group = subnet.with(|state, now| state.groups.broadcast(now, params.pkey, deadline))?;
        Ok(group.map(|group| params.in_group(&group)))
    }

    /// The port's own parameters. In the IPoIB port space it also returns the subnet, whose
    /// broadcast group overrides them.
    fn params_of_port<'a>(
        &self,
        port: &'a Port,
        local: Address,
        pkey: Option<Pkey>,
        space: PortSpace,
    ) -> Result<(DatagramParams, Option<&'a Subnet>)> {
        // A broker's client may ask about an event that the broker has yet to read.
        port.cache.refresh();
        let (claim, status) = (self.claim(port)?, port.active_status()?);
        let own = || {
            self.resolvers
                .owner(&self.ports(), &self.roce.routes, local)
                .map(|local_end| local_end.pkey)
        };
        let pkey = pkey.or_else(own).unwrap_or_else(|| port.usual_pkey()).as_full();
        let pkey_index = port.pkey_index(pkey)?;
        let subnet = claim.subnet.as_ref().filter(|_| space == PortSpace::IpOverIb);
        if space == PortSpace::IpOverIb {
            port.update_subnet(subnet.ok_or_else(|| Error::NotInfiniBand(port.name.clone()))?);
        }
        let mtu = infiniband::largest_mtu(&status);
        let params =
            DatagramParams { port: claim.local.number, pkey, pkey_index, qkey: UDP_QKEY, mtu };
        Ok((params, subnet))
    }

    /// An address of ours that `wildcard` covers, or else an InfiniBand port's GID.
    pub fn first_address(&self, wildcard: Address) -> Result<Address> {
        self.first_address_on(&self.port_ids(), wildcard)
    }

    /// [`first_address`](Self::first_address) among some ports.
    pub fn first_address_on(&self, wanted: &[PortId], wildcard: Address) -> Result<Address> {
        let all = self.ports();
        let ports = || all.iter().filter(|port| wanted.contains(&port.id));
        let mut candidates = Vec::new();
        for port in ports().filter(|port| port.is_active()) {
            for own in self.addresses_of(&all, port).into_iter().map(|ip| (ip, 0)) {
                let rank = (false, is_link_local(own.0), own.0.is_ipv4());
                candidates.extend(wildcard.covers(&own.into()).then(|| (rank, port, own.into())));
            }
            for entry in
                port.gids().iter().filter(|_| port.is_infiniband || wildcard.ip().is_none())
            {
                let rank = (true, !port.is_infiniband, is_link_local(entry.gid.to_ip()));
                candidates.push((rank, port, IbAddress::new(entry.gid, 0).into()));
            }
        }
        candidates.sort_by_key(|&(rank, ..)| rank);
        // Trying a port that is not ours yet is slow, so only the best ones are tried.
        let _claiming = self.wrappers.lock();
        let mut unusable = Vec::new();
        for (_, port, address) in candidates {
            if !unusable.contains(&port.id) && port.obstacle().is_none() {
                return Ok(address);
            }
            unusable.push(port.id);
        }
        let no_gid = ResolveError::NoGid { address: as_ip(wildcard).ip(), interface: None };
        Err(ports().find_map(|port| port.obstacle()).unwrap_or(no_gid.into()))
    }

    /// Joins a group. A pending answer comes as an [`Input`](crate::Input) within `timeout`.
    pub fn join(&self, id: IdKey, joining: &JoinRequest, timeout: Duration) -> Result<Poll<Group>> {
        let JoinRequest { group, space, terms, send_only, .. } = *joining;
        let port = &*self.port(joining.port)?;
        let Some(subnet) = &self.claim(port)?.subnet else {
            return self.join_on_ethernet(id, port, joining).map(Poll::Ready);
        };
        let qkey = Some(terms.qkey).filter(|_| space != PortSpace::IpOverIb);
        let join = Join { address: group_address(group), space, pkey: terms.pkey, send_only, qkey };
        port.update_subnet(subnet);
        subnet.with(|state, now| {
            state.groups.join(now, Member::Id(id, group), &join, now + timeout.min(LONGEST_QUERY))
        });
        self.poller.wake();
        Ok(Poll::Pending)
    }

    /// Joins a group on RoCE. There is no subnet administrator, but for RoCE v2 the switches learn
    /// of the member by IGMP, as in Linux's `cma_iboe_join_multicast`.
    fn join_on_ethernet(&self, id: IdKey, port: &Port, joining: &JoinRequest) -> Result<Group> {
        let own = as_ip(joining.local);
        let entry = self.roce.owner(&self.ports(), own)?.entry;
        let gid = roce_mgid(group_address(joining.group), entry.kind)?;
        let is_routed = entry.kind == GidKind::RoceV2;
        // A soft device joins by its own socket.
        let needs_igmp = is_routed && !joining.send_only && matches!(port.kind, Kind::Hardware(_));
        match (gid.to_ip(), own.ip()) {
            (IpAddr::V4(group), IpAddr::V4(own)) if needs_igmp => {
                self.igmp.lock().insert((id, joining.group), igmp_membership(group, own)?);
            }
            (destination, from @ IpAddr::V6(_)) if is_routed => {
                return Err(ResolveError::MixedFamilies { destination, from }.into());
            }
            _ => {}
        }
        let hop_limit = if is_routed { ROUTED_HOP_LIMIT } else { 1 };
        let route =
            GlobalRoute { gid, gid_index: entry.index, hop_limit, ..GlobalRoute::default() };
        let address = AddressVector { global: Some(route), ..AddressVector::default() };
        Ok(Group { gid, lid: Lid(0), qkey: joining.terms.qkey, mtu: joining.terms.mtu, address })
    }

    /// Leaves a group, or cancels the join.
    pub fn leave(&self, id: IdKey, group: Address) {
        self.igmp.lock().remove(&(id, group));
        for (_, subnet) in self.ports().subnets() {
            subnet.with(|state, now| state.groups.leave(now, &Member::Id(id, group)));
            self.poller.wake();
        }
    }
}

/// The host is a member for as long as the socket is open.
fn igmp_membership(group: Ipv4Addr, own: Ipv4Addr) -> io::Result<Private<UdpSocket>> {
    let socket = Private::open(|| UdpSocket::bind((own, 0)))?;
    socket.join_multicast_v4(&group, &own)?;
    Ok(socket)
}
