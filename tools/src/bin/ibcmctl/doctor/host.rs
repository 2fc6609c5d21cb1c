//! The doctor's checks of the host as a whole: whether it has a device, its kernel modules, the
//! memlock limit and the broker.

use ibcm::Devices;

use super::finding::{Finding, Fix, shell_quote};
use super::machine::Machine;
use super::{broker, modules};

const MIB: u64 = 1 << 20;
/// Linux's default, which holds 100 connections.
const USUAL_MEMLOCK: u64 = 8 * MIB;
/// Under this, hardly one stream fits.
const MIN_MEMLOCK: u64 = MIB;

pub fn examine(machine: &Machine, named: &Devices, has_ports: bool) -> Vec<Finding> {
    let mut findings = Vec::from_iter((!has_ports).then(|| no_device(machine, named)));
    findings.push(modules::kernel_cm(machine));
    findings.extend(modules::dependents(machine));
    if has_ports {
        findings.push(memlock(machine));
    }
    findings.push(broker::examine(machine));
    findings
}

fn no_device(machine: &Machine, named: &Devices) -> Finding {
    if let Devices::Hardware { name, port } = named {
        let port = port.map(|port| format!(":{port}")).unwrap_or_default();
        let text =
            format!("no RDMA device or port is named {name}{port}; this lists those that are");
        return Finding::fault("device", text, Fix::as_user("rdma link show"));
    }
    let fix = match modules::missing_driver(machine) {
        Some(driver) => Fix::as_root(format!("modprobe {driver}")),
        None => {
            let is_wired = |name: &String| machine.has(&format!("/sys/class/net/{name}/device"));
            let interface = machine.names("/sys/class/net").into_iter().find(is_wired);
            let interface = shell_quote(interface.as_deref().unwrap_or("INTERFACE"));
            Fix::as_root(format!("rdma link add rxe0 type rxe netdev {interface}"))
        }
    };
    let text = "no RDMA device in this network namespace; `--device soft` runs without one";
    Finding::warning("device", text, fix)
}

fn memlock(machine: &Machine) -> Finding {
    let Some(limit) = machine.memlock.current else {
        return Finding::fact("memlock", "unlimited");
    };
    if limit >= USUAL_MEMLOCK {
        return Finding::fact("memlock", format!("{} MiB", limit / MIB));
    }
    let fix = match machine.memlock.maximum {
        None => Fix::as_user("ulimit -l unlimited"),
        Some(max) if max >= USUAL_MEMLOCK => Fix::as_user(format!("ulimit -l {}", max / 1024)),
        Some(_) => Fix::as_root("prlimit --pid $$ --memlock=unlimited"),
    };
    let text = format!("the memlock limit is low: {} KiB, where 8 MiB is usual", limit / 1024);
    if may_lock_any_amount(machine) {
        Finding::warning("memlock", text + "; it binds programs without CAP_IPC_LOCK", fix)
    } else if limit >= MIN_MEMLOCK {
        Finding::warning("memlock", text, fix)
    } else {
        Finding::fault("memlock", text, fix)
    }
}

/// Whether this process has `CAP_IPC_LOCK`. That counts only in the initial user namespace, which
/// is recognised by its mapping of every ID.
fn may_lock_any_amount(machine: &Machine) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let status = machine.text("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    capabilities.is_some_and(|all| all & CAP_IPC_LOCK != 0)
        && machine.text("/proc/self/uid_map").is_none_or(|map| map.ends_with(" 4294967295"))
}
