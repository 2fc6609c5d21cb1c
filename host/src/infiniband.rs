//! Turns InfiniBand paths into links: the address vectors and P_Key indices for data and for MADs.
//!
//! The active side gets its path from the subnet administrator, and the passive side from the REQ.
//! `roce` is the counterpart for Ethernet.

use std::net::SocketAddr;

use ibcm_cm_core::id::{Arrival, PathQuery};
use ibcm_cm_core::{Link, LocalPort};
use ibcm_mad::cm::{IpHeader, RejectReason};
use ibcm_mad::port::{MadAddress, PortStatus};
use ibcm_mad::{AddressVector, GlobalRoute, Lid, Mtu, Path, Qpn};
use ibcm_sa_client::{self as sa, Class};

use crate::inbound::Inbound;
use crate::port::Port;
use crate::{Error, Paths, Result};

/// Builds the PathRecord query. For IPv4 the type of service goes into the QoS class, and otherwise
/// into the traffic class, as in Linux's `cma_query_ib_route`. Linux takes the latter from the
/// address's flow information.
pub(crate) fn sa_query(query: &PathQuery) -> sa::PathQuery {
    let ends = &query.resolution;
    let is_ipv4 = ends.local.ip().is_some_and(|ip| ip.is_ipv4());
    let service = query.type_of_service;
    sa::PathQuery {
        source: ends.source.gid,
        destination: ends.destination,
        pkey: ends.pkey,
        service_id: query.service_id,
        class: if is_ipv4 { Class::Qos(service.into()) } else { Class::Traffic(service) },
        all: query.all,
    }
}

/// A path's address vector. It has a GRH only if `has_header` is set or the port needs one.
fn vector(port: &Port, path: &Path, has_header: bool) -> Result<AddressVector> {
    let entry = port.entry(path.source).ok_or(Error::NotOurGid(path.source))?;
    let global = (has_header || port.cache.needs_grh()).then_some(GlobalRoute {
        gid: path.destination,
        gid_index: entry.index,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        flow_label: path.flow_label,
    });
    let path_bits = path.source_lid.0 & ((1 << (port.tables().status()?.lid_mask_bits & 7)) - 1);
    Ok(AddressVector {
        lid: path.destination_lid,
        service_level: path.service_level,
        path_bits: path_bits as u8,
        rate: path.rate,
        global,
    })
}

pub(crate) fn link(port: &Port, local: LocalPort, paths: &Paths) -> Result<Link> {
    let along = |path: &Path| {
        Ok::<_, Error>((vector(port, path, path.hop_limit > 0)?, port.pkey_index(path.pkey)?))
    };
    let (data, pkey_index) = along(&paths.forward)?;
    let (vector, cm_pkey_index) = paths.cm.as_ref().map_or(Ok((data, pkey_index)), along)?;
    let mads = MadAddress { vector, qpn: Qpn::GENERAL_SERVICES, pkey_index: cm_pkey_index };
    Ok(Link { port: local, path: paths.forward, reverse: paths.reverse, data, pkey_index, mads })
}

/// A port's MTU, or the largest if its driver does not say.
pub(crate) fn largest_mtu(status: &PortStatus) -> Mtu {
    Some(status.mtu).filter(|mtu| mtu.bytes().is_some()).unwrap_or(Mtu::Bytes4096)
}

/// Replaces unset or permissive LIDs in a path with those of the MAD that carried it. Linux's
/// `cm_process_routed_req` does so for the permissive LIDs of a routed REQ.
pub(crate) fn fill_in_lids(path: &mut Path, status: &PortStatus, from: &MadAddress) {
    let is_unset = |lid| lid == Lid(0) || lid == Lid::PERMISSIVE;
    if is_unset(path.destination_lid) {
        (path.destination_lid, path.service_level) = (from.vector.lid, from.vector.service_level);
    }
    if is_unset(path.source_lid) {
        path.source_lid = Lid(status.lid.0 | u16::from(from.vector.path_bits));
    }
}

/// Checks a received request, and builds the link back. MADs return the way that the request came,
/// and data takes the path in the request.
pub(crate) fn arrival(
    port: &Port,
    local: LocalPort,
    from: &MadAddress,
    request: Inbound<'_>,
) -> Result<Arrival, RejectReason> {
    let mut path = request.path;
    let status = port.cache.current_status().map_err(|_| RejectReason::NoResources)?;
    fill_in_lids(&mut path, &status, from);
    // A listener on a loopback address trusts a request from its own port, so that claim is
    // checked. The request may come from any of the port's LIDs. Virtual functions share those, so
    // the GID must match too.
    let mask_bits = status.lid_mask_bits & 7;
    let is_ours = from.vector.lid.0 >> mask_bits == status.lid.0 >> mask_bits
        && from.vector.global.is_none_or(|route| route.gid == path.source);
    if path.source == path.destination && !is_ours {
        return Err(RejectReason::InvalidGid);
    }
    let pkey_index = port.pkey_index(path.pkey).map_err(|_| RejectReason::InvalidGid)?;
    let data =
        vector(port, &path, from.vector.global.is_some()).map_err(|_| RejectReason::InvalidGid)?;
    let asked = |header: IpHeader| SocketAddr::new(header.destination, request.service_id.port());
    Ok(Arrival {
        link: Link { port: local, path, reverse: None, data, pkey_index, mads: *from },
        alternate: None,
        ip: request.ip_header()?.map(|header| [asked(header), header.source]),
        largest_mtu: largest_mtu(&status),
    })
}
