//! The doctor's checks of soft and simulated devices. It does not open them, because that would
//! keep other processes from doing so.

use std::net::IpAddr;

use super::finding::{Finding, Fix};
use super::machine::Machine;
use super::report::PortReport;
use super::ways;

const ROCE_UDP_PORT: u16 = 4791;

/// The address in `soft:IP`, `soft:[IP]` or `soft:IP%INTERFACE`.
pub fn address_in(name: &str) -> Option<IpAddr> {
    let rest = name.strip_prefix("soft:")?.trim_matches(['[', ']']);
    rest.split('%').next()?.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

pub fn examine(machine: &Machine, address: Option<IpAddr>) -> PortReport {
    let elsewhere = || Fix::as_user("export IBCM_DEVICE=soft");
    let finding = match address {
        None => Finding::fact("device", "a soft device on loopback, which needs no rights"),
        Some(ip) if !ibcm_host::addr::is_link_local(ip) && !(machine.has_address)(ip) => {
            let text = format!("{ip} is not an address of this host; choose one of these");
            Finding::fault("device", text, Fix::as_user("ip -brief address"))
        }
        Some(ip) if is_taken(machine, ip) => {
            let text = format!(
                "UDP port {ROCE_UDP_PORT} of {ip} is in use, by rxe or another soft device; \
                 choose another address, or loopback"
            );
            Finding::fault("device", text, elsewhere())
        }
        Some(ip) => Finding::fact("device", format!("UDP port {ROCE_UDP_PORT} of {ip} is free")),
    };
    let ways =
        if finding.is_fault() { ways::none("mend the port first") } else { ways::only_alone() };
    let name = address.map_or("soft".into(), |ip| format!("soft:{ip}"));
    PortReport { name, findings: vec![finding], ways }
}

pub fn simulated(node: &str) -> PortReport {
    let text = "a simulated node is not checked, as looking takes it; this looks all the same";
    let look = Fix::as_user(format!(
        "ibcmctl --device ibsim:{} devices",
        super::finding::shell_quote(node)
    ));
    let findings = vec![Finding::warning("device", text, look)];
    PortReport { name: format!("ibsim:{node}"), findings, ways: ways::only_alone() }
}

/// Whether a socket is bound to RoCE's UDP port at this address or at the wildcard. `/proc/net/udp`
/// gives an address as 32-bit words in the host's byte order.
fn is_taken(machine: &Machine, ip: IpAddr) -> bool {
    let (table, bytes) = match ip {
        IpAddr::V4(ip) => ("/proc/net/udp", ip.octets().to_vec()),
        IpAddr::V6(ip) => ("/proc/net/udp6", ip.octets().to_vec()),
    };
    let words = bytes.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
    let ours: String = words.collect();
    let conflicts = ["0".repeat(ours.len()), ours].map(|ip| format!("{ip}:{ROCE_UDP_PORT:04X}"));
    let table = machine.text(table).unwrap_or_default();
    let mut bound = table.lines().filter_map(|line| line.split_whitespace().nth(1));
    bound.any(|local| conflicts.iter().any(|conflict| conflict == local))
}
