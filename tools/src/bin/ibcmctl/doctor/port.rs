//! The doctor's checks of one hardware port: its `link`, its verbs and umad device nodes, and who
//! has its CM class. The results decide the port's `ways`.

use std::io;

use ibcm::Devices;
use ibcm::datapath::Error as VerbsError;
use ibcm::mad::port::HardwarePort;
use rustix::io::Errno;

use super::broker::enter_host_namespace;
use super::finding::{Finding, Fix, shell_quote};
use super::link;
use super::machine::{Machine, listed};
use super::report::PortReport;
use super::ways::{self, PortFacts};

pub fn select(machine: &Machine, devices: &Devices) -> io::Result<Vec<HardwarePort>> {
    let mut ports = HardwarePort::all_under(&machine.path("/sys/class"))?;
    if let Devices::Hardware { name, port } = devices {
        ports.retain(|it| it.device() == name && port.is_none_or(|port| port == it.number()));
    }
    Ok(ports)
}

pub fn name_of(port: &HardwarePort) -> String {
    format!("{}:{}", port.device(), port.number())
}

pub fn examine(machine: &Machine, port: &HardwarePort) -> PortReport {
    let name = name_of(port);
    if port.is_iwarp().unwrap_or(false) {
        let text = "it is an iWARP device, which has no MADs; choose a RoCE or InfiniBand one";
        let findings = vec![Finding::fault("device", text, Fix::as_user("rdma link show"))];
        return PortReport { name, findings, ways: ways::none("iWARP has no MADs") };
    }
    let mut findings = link::examine(machine, port);
    findings.push(verbs(machine, port));
    let node = node_in(machine, "infiniband_mad", "umad", port);
    let is_broken = node.is_none() || findings.iter().any(Finding::is_fault);

    let mut umad = umad(machine, node.as_deref());
    let has_umad = !umad.is_fault();
    if !has_umad && machine.broker.serves(&name).is_some() {
        umad = Finding::fact(
            umad.check,
            format!("{}, which the broker's clients do not need", umad.text),
        );
    }
    findings.push(umad);

    // The kernel does not say who has a class, so this is a guess. ibcm opens the umad node once
    // for each direction, while subnet managers and diagnostics open it once.
    let holders = node.map(|node| machine.holders(&node)).unwrap_or_default();
    let (mut owners, others): (Vec<_>, Vec<_>) =
        holders.into_iter().partition(|holder| holder.descriptors > 1);
    let facts = PortFacts { port, name: &name, is_broken, has_umad, owner: owners.pop() };
    let mut text = facts.describe(machine);
    if !(owners.is_empty() && others.is_empty()) {
        text += &format!("; umad is also open in {}", listed(owners.iter().chain(&others)));
    }
    findings.push(Finding::fact("cm-class", text));
    if let Some(reach) = facts.reach(machine) {
        findings.push(Finding::fact("reaches", reach.reaches()));
        findings.push(Finding::fact("reached-by", reach.reached_by()));
    }
    let ways = facts.ways(machine);
    PortReport { name, findings, ways }
}

/// The path of the port's device node in a sysfs class. A uverbs node names no port, as it serves
/// the whole device.
fn node_in(machine: &Machine, class: &str, prefix: &str, port: &HardwarePort) -> Option<String> {
    let folder = format!("/sys/class/{class}");
    let is_ours = |name: &String| {
        let file = |file| machine.text(&format!("{folder}/{name}/{file}"));
        name.starts_with(prefix)
            && file("ibdev").is_some_and(|device| device == port.device())
            && file("port").is_none_or(|number| number == port.number().to_string())
    };
    machine.names(&folder).into_iter().find(is_ours).map(|name| format!("/dev/infiniband/{name}"))
}

fn umad(machine: &Machine, node: Option<&str>) -> Finding {
    const ABI_VERSION: &str = "5";
    match (machine.text("/sys/class/infiniband_mad/abi_version").as_deref(), node) {
        (None, _) => not_loaded("ib_umad"),
        (Some(ABI_VERSION), Some(node)) => access(machine, "umad", "infiniband_mad", node),
        (Some(ABI_VERSION), None) => {
            let text = "ib_umad gives this port no node, as with a function that has no QP1";
            Finding::fault(
                "umad",
                text,
                Fix::as_root("modprobe -r ib_umad").then("modprobe ib_umad"),
            )
        }
        (Some(other), _) => {
            let text =
                format!("the umad ABI is version {other}, and this ibcm knows {ABI_VERSION}");
            Finding::fault("umad", text, Fix::as_root("apt install --only-upgrade ibcm"))
        }
    }
}

fn verbs(machine: &Machine, port: &HardwarePort) -> Finding {
    let Some(node) = node_in(machine, "infiniband_verbs", "uverbs", port) else {
        return not_loaded("ib_uverbs");
    };
    let access = access(machine, "verbs", "infiniband_verbs", &node);
    if access.is_fault() {
        return access;
    }
    let Err(error) = (machine.open_verbs)(port.device()) else { return access };
    let fix = match error {
        VerbsError::NoLibrary { .. } | VerbsError::NoProvider { .. } => {
            Fix::as_root("apt install libibverbs1 ibverbs-providers")
        }
        _ => Fix::as_user(format!("ibv_devinfo -d {}", shell_quote(port.device()))),
    };
    Finding::fault("verbs", error, fix)
}

fn not_loaded(module: &'static str) -> Finding {
    let text = format!("the {module} module is not loaded");
    Finding::fault(module, text, Fix::as_root(format!("modprobe {module}")))
}

fn access(machine: &Machine, check: &'static str, class: &str, node: &str) -> Finding {
    let Err(error) = (machine.open_node)(&machine.path(node)) else {
        return Finding::fact(check, format!("{node} opens"));
    };
    let (text, fix) = match Errno::from_io_error(&error) {
        Some(Errno::ACCESS) => (
            format!("no permission to open {node}"),
            Fix::as_root(format!("setfacl -m u:{}:rw {node}", machine.uid)),
        ),
        Some(Errno::PERM) => (
            format!("no permission to open {node} from this network namespace or container"),
            enter_host_namespace(),
        ),
        Some(Errno::NOENT) => {
            let name = node.rsplit('/').next().unwrap_or_default();
            let numbers = machine.text(&format!("/sys/class/{class}/{name}/dev"));
            let numbers = numbers.unwrap_or_default().replace(':', " ");
            let make = format!("mknod -m 600 {node} c {numbers}");
            (
                format!("{node} does not exist; in a container, pass /dev/infiniband in"),
                Fix::as_root("mkdir -p /dev/infiniband").then(make),
            )
        }
        _ => (format!("cannot open {node}: {error}"), Fix::as_root("dmesg")),
    };
    Finding::fault(check, text, fix)
}
