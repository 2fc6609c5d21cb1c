//! The doctor's checks of a port's link: state, GIDs, MTU, subnet manager, network namespace and
//! error counters. They read only sysfs and what `Machine` holds.

use std::net::IpAddr;

use ibcm::Mtu;
use ibcm::mad::port::{GidEntry, HardwarePort, LinkLayer, PortState, PortStatus, PortTables};
use ibcm_host::addr::is_link_local;

use super::broker::enter_host_namespace;
use super::finding::{Finding, Fix, shell_quote};
use super::machine::{Machine, listed};

/// Files in a port's sysfs folder: the standard error counters, then those of mlx5 and rxe.
const ERROR_COUNTERS: [&str; 15] = [
    "counters/symbol_error",
    "counters/link_error_recovery",
    "counters/link_downed",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/port_rcv_errors",
    "counters/port_rcv_remote_physical_errors",
    "counters/port_rcv_constraint_errors",
    "counters/port_xmit_constraint_errors",
    "counters/port_xmit_discards",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/packet_seq_err",
    "hw_counters/link_downed",
    "hw_counters/retry_exceeded_err",
    "hw_counters/send_err",
];

struct Link<'a> {
    machine: &'a Machine,
    port: &'a HardwarePort,
    status: PortStatus,
    gids: Vec<GidEntry>,
}

pub fn gids_of(port: &dyn PortTables) -> Vec<GidEntry> {
    port.gids().map_while(Result::ok).collect()
}

pub fn examine(machine: &Machine, port: &HardwarePort) -> Vec<Finding> {
    let status = match port.status() {
        Ok(status) => status,
        Err(error) => {
            let text = format!("cannot read the port's state: {error}");
            return vec![Finding::fault("link", text, Fix::as_root("dmesg"))];
        }
    };
    let link = Link { machine, port, status, gids: gids_of(port) };
    let mut findings = vec![link.state()];
    match (status.link_layer, status.state) {
        (LinkLayer::InfiniBand, PortState::Down) => {}
        (LinkLayer::InfiniBand, _) => findings.extend(link.subnet()),
        // Addresses come and go with the link.
        (LinkLayer::Ethernet, PortState::Active) => {
            findings.push(link.addresses());
            findings.extend(link.mtu());
            findings.push(link.tos());
            findings.extend(link.namespace());
        }
        (LinkLayer::Ethernet, _) => {}
    }
    findings.extend(link.counters());
    findings
}

impl Link<'_> {
    fn file(&self, name: &str) -> Option<String> {
        let (device, number) = (self.port.device(), self.port.number());
        self.machine.text(&format!("/sys/class/infiniband/{device}/ports/{number}/{name}"))
    }

    /// The network interface under a RoCE port, even one with no GIDs.
    fn interface(&self) -> String {
        let device = format!("/sys/class/infiniband/{}", self.port.device());
        let of_adapter = self.machine.names(&format!("{device}/device/net"));
        let name = (self.gids.iter().find_map(|entry| entry.interface.clone()))
            .or_else(|| self.machine.text(&format!("{device}/parent")))
            .or_else(|| of_adapter.get(usize::from(self.port.number()).checked_sub(1)?).cloned());
        shell_quote(name.as_deref().unwrap_or("INTERFACE"))
    }

    fn state(&self) -> Finding {
        let PortStatus { state, link_layer, .. } = self.status;
        let is_ethernet = link_layer == LinkLayer::Ethernet;
        if state == PortState::Active || !is_ethernet && state != PortState::Down {
            return Finding::fact("link", format!("{state}, {link_layer}"));
        }
        let fix = if is_ethernet {
            format!("ip link set {} up", self.interface())
        } else {
            let (device, number) = (shell_quote(self.port.device()), self.port.number());
            format!("ibportstate -C {device} -P {number} -D 0 {number} enable")
        };
        let text =
            format!("the link is {state}; if this leaves it so, check the cable and the switch");
        Finding::fault("link", text, Fix::as_root(fix))
    }

    fn subnet(&self) -> Vec<Finding> {
        let PortStatus { state, lid, sm_lid, .. } = self.status;
        let start_sm = || Fix::as_root("systemctl restart opensm");
        let sm = if state == PortState::Active && sm_lid.0 != 0 {
            Finding::fact("sm", format!("at LID {sm_lid}; our LID is {lid}"))
        } else {
            let text =
                "no subnet manager has configured the port; one host of the subnet must run one";
            Finding::fault("sm", text, start_sm())
        };
        let gid = match &self.gids[..] {
            [] => Finding::fault("gid", "no GID", start_sm()),
            all => Finding::fact("gid", listed(all.iter().map(|entry| entry.gid))),
        };
        let mut pkeys = self.port.pkeys().unwrap_or_default();
        pkeys.retain(|pkey| pkey.is_valid());
        let pkeys = if pkeys.is_empty() {
            let text = "in no partition; add the port to the subnet manager's partitions.conf";
            Finding::fault("pkey", text, start_sm())
        } else {
            Finding::fact("pkey", listed(pkeys))
        };
        let mtu = Finding::fact("mtu", "the subnet manager gives it with each path");
        vec![sm, gid, pkeys, mtu]
    }

    /// The IP addresses among the port's GIDs, without the link-local ones that every RoCE port
    /// has.
    fn ips(&self) -> Vec<IpAddr> {
        let mut ips: Vec<_> = self.gids.iter().map(|entry| entry.gid.to_ip()).collect();
        ips.retain(|&ip| !is_link_local(ip));
        ips
    }

    fn addresses(&self) -> Finding {
        if self.ips().is_empty() {
            let interface = self.interface();
            let text = format!("no GID but link-local ones, as {interface} has no IP address");
            let fix = Fix::as_root(format!("ip address add ADDRESS/PREFIX dev {interface}"));
            return Finding::fault("gid", text, fix);
        }
        let given = self.gids.iter().filter(|entry| !is_link_local(entry.gid.to_ip()));
        Finding::fact("gid", listed(given.map(|it| format!("{} ({})", it.gid.to_ip(), it.kind))))
    }

    fn mtu(&self) -> Option<Finding> {
        let name = self.gids.iter().find_map(|entry| entry.interface.as_deref())?;
        let frames = self.machine.text(&format!("/sys/class/net/{name}/mtu"))?.parse().ok()?;
        Some(match Mtu::over_ethernet(frames) {
            Some(mtu) => Finding::fact("mtu", format!("{mtu} bytes, from {frames} on {name}")),
            None => Finding::fault(
                "mtu",
                format!("the MTU of {name} is {frames}, too small for RoCE"),
                Fix::as_root(format!("ip link set {} mtu 1500", shell_quote(name))),
            ),
        })
    }

    fn tos(&self) -> Finding {
        if let Err(fault) = &self.machine.tos {
            return Finding::fault("tos", fault, Fix::as_user("unset IBCM_TOS"));
        }
        let (tos, source) = self.machine.default_tos(self.port);
        Finding::fact(
            "tos",
            format!("{tos} (DSCP {}) unless a program sets one, {source}", tos >> 2),
        )
    }

    /// Checks that the port's addresses are in our network namespace. By default every namespace
    /// sees the RDMA devices, but it can route only through its own interfaces.
    fn namespace(&self) -> Option<Finding> {
        let ips = self.ips();
        let first = ips.first()?;
        Some(if ips.iter().any(|&ip| (self.machine.has_address)(ip)) {
            Finding::fact("namespace", "the port's addresses are in this network namespace")
        } else {
            let text = format!(
                "{first} is in another network namespace; a container needs the host's network"
            );
            Finding::fault("namespace", text, enter_host_namespace())
        })
    }

    fn counters(&self) -> Option<Finding> {
        let read = |file: &'static str| {
            Some((file.split_once('/')?.1, self.file(file)?.parse::<u64>().ok()?))
        };
        let counts: Vec<_> = ERROR_COUNTERS.into_iter().filter_map(read).collect();
        counts.first()?;
        let raised = counts.iter().filter(|(_, count)| *count > 0);
        let raised = listed(raised.map(|(name, count)| format!("{name} {count}")));
        if raised.is_empty() {
            return Some(Finding::fact("counters", "no errors"));
        }
        let (device, number) = (shell_quote(self.port.device()), self.port.number());
        let watch = match self.status.link_layer {
            LinkLayer::InfiniBand => Fix::as_root(format!("perfquery -C {device} -P {number}")),
            LinkLayer::Ethernet => {
                Fix::as_user(format!("rdma statistic show link {device}/{number}"))
            }
        };
        let text = format!("errors so far: {raised}; if they grow, check the cable and the switch");
        Some(Finding::warning("counters", text, watch))
    }
}
