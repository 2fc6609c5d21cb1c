//! `doctor PEER`: checks the route, GID, RoCE version, neighbour and path to a peer.
//!
//! It takes the steps of address and route resolution one at a time, to name the one that fails. It
//! sends no CM message. `infiniband` has the steps for InfiniBand.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, io};

use ibcm::mad::port::{GidKind, HardwarePort, PortTables};
use ibcm::{Devices, Gid};
use ibcm_host::addr::{Hosts, NeighbourWatch, ResolveError, Route, Routes, WantedGid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::finding::{Finding, Fix, shell_quote};
use super::machine::Machine;
use super::port::name_of;
use crate::{Context, Result};

const TIMEOUT: Duration = Duration::from_secs(5);

/// The local end of the route: the host, and the ports that the user selected.
pub struct Origin<'a> {
    pub context: &'a Context,
    pub machine: &'a Machine,
    pub devices: Devices,
    pub soft_address: Option<IpAddr>,
    pub ports: Vec<HardwarePort>,
}

impl Origin<'_> {
    pub fn examine(&self, name: &str) -> Result<Vec<Finding>> {
        if let Devices::Ibsim(node) = &self.devices {
            let ask =
                format!("ibcmctl --device ibsim:{} path {}", shell_quote(node), shell_quote(name));
            return Ok(vec![Finding::warning("path", "not checked", Fix::as_user(ask))]);
        }
        let host = host_in(name);
        let hosts = match self.hosts_file().map(|file| (Hosts::read(&file), file)) {
            None => Hosts::default(),
            Some((Ok(hosts), _)) => hosts,
            Some((Err(error), file)) => {
                let edit = Fix::as_user(format!("editor {}", shell_quote(file.display())));
                return Ok(vec![Finding::fault("hosts", error, edit)]);
            }
        };
        let given = host.trim_start_matches("gid:").parse::<Gid>().ok();
        let given = given.filter(|&gid| host.starts_with("gid:") || self.in_subnet(gid).is_some());
        let listed = || hosts.gid_of_name(host).filter(|_| self.has_infiniband());
        if let Some(gid) = given.or_else(listed) {
            return Ok(self.by_gid(
                gid,
                None,
                if given.is_some() { "given" } else { "hosts file" },
            ));
        }

        let addresses: Vec<_> = match (host, 0).to_socket_addrs() {
            Ok(addresses) => addresses.collect(),
            Err(error) => {
                let look = Fix::as_user(format!("getent hosts {}", shell_quote(host)));
                return Ok(vec![Finding::fault("name", format!("cannot find it: {error}"), look)]);
            }
        };
        // A connection tries each address in turn, so one good one is enough.
        let (routes, mut first) = (Routes::open()?, None);
        for address in addresses {
            let findings = match hosts.gid_of(address.ip()).filter(|_| self.has_infiniband()) {
                Some(gid) => self.by_gid(gid, None, "hosts file"),
                None => self.by_route(&routes, address)?,
            };
            if !findings.iter().any(Finding::is_fault) {
                return Ok(findings);
            }
            first.get_or_insert(findings);
        }
        Ok(first.unwrap_or_default())
    }

    fn hosts_file(&self) -> Option<PathBuf> {
        let named = env::var_os("IBCM_HOSTS").filter(|file| !file.is_empty());
        self.context.global().hosts.clone().or(named.map(PathBuf::from))
    }

    fn by_route(&self, routes: &Routes, peer: SocketAddr) -> Result<Vec<Finding>> {
        let ip = peer.ip();
        if let Some(findings) = self.by_own_arp(ip) {
            return Ok(findings);
        }
        let is_soft = matches!(self.devices, Devices::Soft(_));
        let loopback = is_soft.then_some(IpAddr::from([127, 0, 0, 1]));
        let route = match routes.route(peer, self.soft_address.or(loopback)) {
            Ok(route) => route,
            Err(error @ ResolveError::NoRoute { from: None, .. }) => {
                let add = Fix::as_root(format!("ip route add {ip} via GATEWAY"));
                return Ok(vec![Finding::fault("route", error, add)]);
            }
            Err(error) => {
                let look = Fix::as_user(format!("ip route get {ip}"));
                return Ok(vec![Finding::fault("route", error, look)]);
            }
        };
        let source = route.source;
        let interface =
            route.next_hop.map(|hop| routes.interface_name(hop.interface)).transpose()?;
        let mut findings = vec![Finding::fact(
            "route",
            match route.next_hop.zip(interface.as_ref()) {
                None => format!("{ip} is this host"),
                Some((hop, name)) if route.routed => {
                    format!("to {ip} from {source} on {name}, through {}", hop.address)
                }
                Some((_, name)) => format!("to {ip} from {source} on {name}"),
            },
        )];

        let ipoib = route.next_hop.map(|hop| routes.ipoib(hop.interface)).transpose()?.flatten();
        if let Some((ipoib, hop)) = ipoib.zip(route.next_hop).filter(|_| !is_soft) {
            findings.extend(neighbour(routes, &route)?);
            let gid = routes.ipoib_neighbour(hop)?;
            findings.extend(gid.into_iter().flat_map(|gid| self.by_gid(gid, Some(ipoib), "IPoIB")));
            return Ok(findings);
        }
        let mut link = interface
            .clone()
            .map(|name| (name, self.machine.tos.clone().ok().flatten().unwrap_or(0)));
        if is_soft {
            findings.push(Finding::fact("roce", "RoCE v2, the only version of a soft device"));
        } else {
            link = self.source_gid(&route, interface, &mut findings)?;
        }
        findings.extend(neighbour(routes, &route)?);
        if let Some((name, tos)) = link.filter(|_| !findings.iter().any(Finding::is_fault)) {
            findings.push(ethernet_path(routes, &route, &name, tos)?);
        }
        Ok(findings)
    }

    /// Finds the GID table entry that a connection would use, and returns its interface and type of
    /// service.
    fn source_gid(
        &self,
        route: &Route,
        interface: Option<String>,
        findings: &mut Vec<Finding>,
    ) -> io::Result<Option<(String, u8)>> {
        let prefers_v1 = self.context.global().roce_v1
            || ibcm_host::Variables::Environment.roce_v1(None) == Ok(true);
        let kinds = if prefers_v1 && !route.routed {
            &[GidKind::RoceV1, GidKind::RoceV2]
        } else {
            &[GidKind::RoceV2, GidKind::RoceV1]
        };
        let wanted = WantedGid { gid: route.source.into(), interface, kinds };
        let tables: Vec<_> = self.ports.iter().map(|port| port as &dyn PortTables).collect();
        let Some((position, entry)) = wanted.find(&tables)? else {
            let name = shell_quote(wanted.interface.as_deref().unwrap_or("INTERFACE"));
            let text = format!(
                "no GID for {} on {name}; route by an RDMA interface, or make this one",
                route.source
            );
            let add = format!(
                "rdma link add {} type rxe netdev {name}",
                shell_quote(format!("rxe_{name}"))
            );
            findings.push(Finding::fault("gid", text, Fix::as_root(add)));
            return Ok(None);
        };
        let port = &self.ports[position];
        let name = name_of(port);
        let text = format!("{} at index {} of {name}", entry.gid, entry.index);
        findings.push(Finding::fact("gid", text));
        if self.ports.len() > 1 {
            // The route needs this port, so its faults count even if other ports are healthy.
            let faults = super::port::examine(self.machine, port).findings.into_iter();
            findings.extend(faults.filter(Finding::is_fault));
        }
        findings.push(if route.routed && entry.kind == GidKind::RoceV1 {
            let text = "the port has only RoCE v1, which no gateway passes; put both on one link";
            let fix = format!(
                "ip address add ADDRESS/PREFIX dev {}",
                shell_quote(entry.interface.as_deref().unwrap_or("INTERFACE"))
            );
            Finding::fault("roce", text, Fix::as_root(fix))
        } else {
            Finding::fact("roce", format!("{}, which the peer must have too", entry.kind))
        });
        Ok(entry.interface.map(|name| (name, self.machine.default_tos(port).0)))
    }
}

/// The host in `HOST`, `HOST:PORT` or `[HOST]:PORT`.
fn host_in(name: &str) -> &str {
    let name = name.trim();
    match (name.strip_prefix('['), name.split_once(':')) {
        (Some(rest), _) => rest.split(']').next().unwrap_or(rest),
        (None, Some((host, port))) if port.parse::<u16>().is_ok() => host,
        _ => name,
    }
}

/// Makes the kernel resolve the next hop's link address, as any packet to it would.
fn neighbour(routes: &Routes, route: &Route) -> io::Result<Option<Finding>> {
    let Some(hop) = route.next_hop else { return Ok(None) };
    let mut watch = NeighbourWatch::open()?;
    // On a link with no carrier the request itself fails, which counts as no answer.
    let mut answered = watch.watch(routes, route, TIMEOUT, ()).is_ok_and(|known| known.is_some());
    while let Some(deadline) = watch.next_deadline() {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        let _ = poll(&mut [PollFd::new(&watch, PollFlags::IN)], left.as_ref());
        answered |= watch.take_resolved(routes).iter().any(|&((), answered)| answered);
    }
    Ok(Some(if answered {
        Finding::fact("neighbour", format!("the link address of {} is known", hop.address))
    } else {
        let ping = Fix::as_user(format!("ping -c 3 {}", hop.address));
        Finding::fault("neighbour", ResolveError::Absent(hop.address), ping)
    }))
}

fn ethernet_path(routes: &Routes, route: &Route, name: &str, tos: u8) -> io::Result<Finding> {
    let interface = routes.interface(name)?;
    let (level, hops) = (interface.service_level(tos), route.hop_limit);
    Ok(match interface.mtu.and_then(|mtu| route.limit(mtu)) {
        Some(mtu) => {
            Finding::fact("path", format!("MTU {mtu}, service level {level}, hop limit {hops}"))
        }
        None => Finding::fault(
            "path",
            format!("the MTU of {name}, or of the route, is too small for RoCE"),
            Fix::as_root(format!("ip link set {} mtu 1500", shell_quote(name))),
        ),
    })
}

#[cfg(test)]
#[test]
fn a_peer_may_come_with_a_port() {
    let names = ["node7", "node7:7471", "2001:db8::1", "[2001:db8::1]:9", "[gid:fe80::1]:9", "::1"];
    let hosts = ["node7", "node7", "2001:db8::1", "2001:db8::1", "gid:fe80::1", "::1"];
    assert_eq!(names.map(host_in), hosts);
}
