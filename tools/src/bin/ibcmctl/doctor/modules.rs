//! The doctor's checks of kernel modules: whether `ib_cm` is loaded, what uses it, how to unload
//! it, and whether an adapter's RDMA driver is missing.

use super::finding::{Finding, Fix};
use super::machine::{Machine, listed};

/// Network drivers whose RDMA half is a module of its own.
const RDMA_MODULES: [(&str, &str); 5] = [
    ("mlx5_core", "mlx5_ib"),
    ("mlx4_core", "mlx4_ib"),
    ("bnxt_en", "bnxt_re"),
    ("ice", "irdma"),
    ("qede", "qedr"),
];

pub fn is_loaded(machine: &Machine, module: &str) -> bool {
    machine.has(&format!("/sys/module/{module}"))
}

pub fn missing_driver(machine: &Machine) -> Option<&'static str> {
    let lacks =
        |(network, rdma): &(&str, &str)| is_loaded(machine, network) && !is_loaded(machine, rdma);
    RDMA_MODULES.into_iter().find(lacks).map(|(_, rdma)| rdma)
}

/// Adds a module after all that use it, which is the order in which they can be unloaded.
fn add_with_users(machine: &Machine, module: &str, order: &mut Vec<String>) {
    if !order.iter().any(|known| known == module) {
        for user in machine.names(&format!("/sys/module/{module}/holders")) {
            add_with_users(machine, &user, order);
        }
        order.push(module.to_owned());
    }
}

/// The modules that use ib_cm, followed by ib_cm itself. Empty unless ib_cm is a loaded module.
fn cm_and_users(machine: &Machine) -> Vec<String> {
    let mut order = Vec::new();
    if machine.has("/sys/module/ib_cm/initstate") {
        add_with_users(machine, "ib_cm", &mut order);
    }
    order
}

/// The command that unloads ib_cm, unless it is built in.
pub fn unload_cm(machine: &Machine) -> Option<Fix> {
    let order = cm_and_users(machine);
    (!order.is_empty()).then(|| Fix::as_root(format!("modprobe -r {}", order.join(" "))))
}

pub fn kernel_cm(machine: &Machine) -> Finding {
    // A built-in ib_cm shows only by the counters that it gives each port.
    let has_counters = |device: &String| {
        machine.has(&format!("/sys/class/infiniband/{device}/ports/1/cm_tx_msgs"))
    };
    let mut text = match &cm_and_users(machine)[..] {
        [] if machine.names("/sys/class/infiniband").iter().any(has_counters) => {
            "ib_cm is built into the kernel".to_owned()
        }
        [] => "ib_cm is not loaded".to_owned(),
        [_] => "ib_cm is loaded, and no module uses it".to_owned(),
        [users @ .., _] => format!("ib_cm is loaded, and held by {}", listed(users)),
    };
    let programs = machine.holders("/dev/infiniband/rdma_cm");
    if !programs.is_empty() {
        text += &format!("; in use by {}", listed(programs));
    }
    Finding::fact("ib_cm", text)
}

/// The installed modules that cannot load without ib_cm, such as cifs with SMB Direct.
pub fn dependents(machine: &Machine) -> Option<Finding> {
    /// `kernel/fs/smb/client/cifs.ko.xz` is `cifs`.
    fn name_in(path: &str) -> String {
        let file = path.rsplit('/').next().unwrap_or(path);
        file.split('.').next().unwrap_or(file).replace('-', "_")
    }
    let release = machine.text("/proc/sys/kernel/osrelease")?;
    let table = machine.text(&format!("/lib/modules/{release}/modules.dep"))?;
    // Each line has all that its module needs, however indirectly.
    let lines = table.lines().filter_map(|line| line.split_once(':'));
    let dependent =
        lines.filter(|(_, needed)| needed.split_whitespace().any(|it| name_in(it) == "ib_cm"));
    let mut names: Vec<_> = dependent.map(|(module, _)| name_in(module)).collect();
    names.sort();
    let text =
        format!("if ib_cm is blocked, these cannot load, even to use TCP: {}", listed(&names));
    (!names.is_empty()).then(|| Finding::fact("needs-ib_cm", text))
}
