//! Tests that the doctor reports each fault once, with the command that fixes it.

use ibcm::datapath::Error;
use rustix::io::Errno;
use rustix::process::Rlimit;

use super::super::broker_state::{Broker, Problem};
use super::super::soft;
use super::{FakeHost, PORT};

#[test]
fn a_sound_host_has_nothing_to_mend() {
    let report = FakeHost::bare().report();
    assert!(report.to_string().ends_with("Found no faults and no warnings."), "{report}");
    let checks: Vec<_> = report.findings().map(|finding| finding.check).collect();
    let expected = "ib_cm memlock broker link gid mtu tos namespace counters verbs umad cm-class reaches reached-by";
    assert_eq!(checks.join(" "), expected);
}

#[test]
fn what_is_missing_is_named() {
    for (path, fault) in [
        ("/sys/class/infiniband_mad", "ib_umad: modprobe ib_umad"),
        ("/sys/class/infiniband_verbs", "ib_uverbs: modprobe ib_uverbs"),
        (
            "/dev/infiniband/umad0",
            "umad: mkdir -p /dev/infiniband && mknod -m 600 /dev/infiniband/umad0 c 231 0",
        ),
        (&format!("{PORT}/gids/1"), "gid: ip address add ADDRESS/PREFIX dev eth0"),
        (&format!("{PORT}/gids"), "gid: ip address add ADDRESS/PREFIX dev eth0"),
        (&format!("{PORT}/state"), "link: dmesg"),
    ] {
        let host = FakeHost::bare();
        host.remove(path);
        assert_eq!(host.faults(), [fault]);
    }
}

#[test]
fn what_is_wrong_is_named() {
    for (path, text, fault) in [
        (&*format!("{PORT}/state"), "1: DOWN", "link: ip link set eth0 up"),
        ("/sys/class/net/eth0/mtu", "300", "mtu: ip link set eth0 mtu 1500"),
        ("/sys/class/infiniband/rxe0/node_type", "4: RNIC", "device: rdma link show"),
    ] {
        let host = FakeHost::bare();
        host.write(path, text);
        assert_eq!(host.faults(), [fault]);
        assert_eq!(host.answers(), ["no"; 4]);
    }
}

#[test]
fn infiniband_needs_a_subnet_manager() {
    let host = FakeHost::bare();
    host.remove(&format!("{PORT}/gid_attrs/ndevs"));
    host.remove(&format!("{PORT}/gids/1"));
    host.write(&format!("{PORT}/gid_attrs/types/0"), "IB/RoCE v1");
    host.write(&format!("{PORT}/link_layer"), "InfiniBand");
    host.write(&format!("{PORT}/state"), "2: INIT");
    assert_eq!(host.faults(), ["sm: systemctl restart opensm"]);
    host.write(&format!("{PORT}/state"), "4: ACTIVE");
    host.write(&format!("{PORT}/sm_lid"), "0x1");
    assert!(host.faults().is_empty());
}

#[test]
fn a_user_without_rights_needs_them_or_a_broker() {
    let mut host = FakeHost::bare();
    host.machine.uid = 1000;
    host.machine.open_node =
        |node| if node.ends_with("umad0") { Err(Errno::ACCESS.into()) } else { Ok(()) };
    assert_eq!(host.faults(), ["umad: sudo setfacl -m u:1000:rw /dev/infiniband/umad0"]);
    assert_eq!(host.answers(), ["no", "later", "no", "no"]);

    let serving = |port: &str| Broker::Live {
        pid: 9,
        beside_kernel: false,
        ports: vec![port.into()],
        view: Default::default(),
    };
    host.machine.broker = serving("rxe7:1");
    assert_eq!(host.faults().len(), 1);
    host.machine.broker = serving("rxe0:1");
    assert!(host.faults().is_empty());
    assert_eq!(host.answers(), ["no", "yes", "no", "no"]);
}

#[test]
fn a_broker_that_cannot_be_used_is_a_fault() {
    let mut host = FakeHost::bare();
    host.machine.broker = Broker::Unusable(Problem::OtherNamespace, String::new());
    assert_eq!(host.faults(), ["broker: nsenter --target 1 --net"]);
    host.machine.broker = Broker::Unusable(Problem::Other, String::new());
    assert_eq!(host.faults(), ["broker: systemctl restart ibcmd"]);
    assert_eq!(host.answers(), ["no"; 4]);
    host.write("/etc/passwd", "root:x:0:0::/:/bin/sh\nann:x:1000:7::/:/bin/sh");
    (host.machine.uid, host.machine.broker) = (1000, Broker::Unusable(Problem::Denied, "".into()));
    host.machine.socket = host.machine.path("/run/ibcmd.sock");
    assert!(host.faults()[0].contains(" ann"), "{:?}", host.faults());
}

#[test]
fn another_namespace_and_a_missing_provider_are_faults() {
    let mut host = FakeHost::bare();
    host.machine.has_address = |_| false;
    host.machine.open_verbs = |name| Err(Error::NoProvider { name: name.into() });
    let install = "verbs: apt install libibverbs1 ibverbs-providers";
    assert_eq!(host.faults(), ["namespace: nsenter --target 1 --net", install]);
}

#[test]
fn low_memlock_is_a_fault_where_it_binds() {
    let mut host = FakeHost::bare();
    for (maximum, fault) in [
        (None, "memlock: ulimit -l unlimited"),
        (Some(8 << 20), "memlock: ulimit -l 8192"),
        (Some(65536), "memlock: prlimit --pid $$ --memlock=unlimited"),
    ] {
        host.machine.memlock = Rlimit { current: Some(65536), maximum };
        assert_eq!(host.faults(), [fault]);
    }
    host.write("/proc/self/status", "CapEff:\t0000000000004000");
    assert_eq!(host.finding("memlock")["level"], "warning");
    host.write("/proc/self/uid_map", "0 1000 1");
    assert_eq!(host.finding("memlock")["level"], "fault");
    host.machine.memlock.current = Some(8 << 20);
    assert_eq!(host.finding("memlock")["level"], "ok");
}

#[test]
fn error_counters_give_a_warning() {
    let host = FakeHost::bare();
    host.write(&format!("{PORT}/counters/symbol_error"), "12");
    let finding = host.finding("counters");
    assert_eq!(finding["level"], "warning");
    assert!(finding["message"].as_str().unwrap().contains("symbol_error 12"));
}

#[test]
fn a_spare_port_is_a_fault_only_when_it_is_asked_for() {
    let host = FakeHost::bare();
    host.add_device(1);
    host.write(&format!("{PORT}/state"), "1: DOWN");
    assert_eq!((host.report().faults(), &host.finding("link")["level"]), (0, &"warning".into()));
    assert_eq!(host.report_on(&"rxe0".parse().unwrap()).faults(), 1);
}

#[test]
fn a_host_with_no_device_is_told_of_its_driver() {
    let host = FakeHost::empty();
    host.write("/sys/module/mlx5_core/initstate", "live");
    assert_eq!(host.finding("device")["mend"], "modprobe mlx5_ib");
    assert_eq!(host.report().faults(), 0);
}

#[test]
fn a_soft_device_needs_its_udp_port() {
    let host = FakeHost::empty();
    let is_healthy =
        || soft::examine(&host.machine, soft::address_in("soft:192.0.2.1")).is_healthy();
    host.write("/proc/net/udp", "  1: 00000000:12B6 00000000:0000 07");
    assert!(is_healthy());
    host.write("/proc/net/udp", "  1: 00000000:12B7 00000000:0000 07");
    assert!(!is_healthy());
}

#[test]
fn names_reach_neither_the_terminal_nor_the_shell_raw() {
    let host = FakeHost::bare();
    host.add_process(7, "a\x1b[2J", &["umad0", "umad0"]);
    assert!(host.report().to_string().contains(r"a\u{1b}[2J (pid 7)"));
    assert!(!host.report().to_string().contains('\x1b'));
    host.write(&format!("{PORT}/state"), "1: DOWN");
    host.write(&format!("{PORT}/gid_attrs/ndevs/0"), "a;b'c");
    assert_eq!(host.faults(), [r"link: ip link set 'a;b'\''c' up"]);
}

#[test]
fn the_type_of_service_is_shown_with_the_first_source_that_sets_it() {
    let mut host = FakeHost::bare();
    let says = |host: &FakeHost, start: &str, source: &str| {
        let text = host.finding("tos")["message"].as_str().unwrap().to_owned();
        assert!(text.starts_with(start) && text.contains(source), "{text}");
    };
    says(&host, "0 (DSCP 0)", "none of");
    host.write("/sys/kernel/config/rdma_cm/rxe0/ports/1/default_roce_tos", "106");
    says(&host, "106 (DSCP 26)", "from the kernel's");
    let ports = vec!["rxe0:1".into()];
    host.machine.broker = Broker::Live {
        pid: 9,
        beside_kernel: false,
        ports,
        view: ibcm_broker::ClientView { default_tos: Some(96), reach: Vec::new() },
    };
    says(&host, "96 (DSCP 24)", "from ibcmd --tos");
    host.machine.tos = Ok(Some(0));
    says(&host, "0 (DSCP 0)", "from IBCM_TOS");
    host.machine.tos = ibcm_host::parse_tos("256").map(Some);
    assert_eq!(host.faults(), ["tos: unset IBCM_TOS"]);
}

#[test]
fn the_modules_that_need_ib_cm_are_listed_loaded_or_not() {
    let host = FakeHost::bare();
    host.write("/proc/sys/kernel/osrelease", "6.12.0");
    let table = "kernel/fs/smb/client/cifs.ko.xz: core/rdma_cm.ko.xz core/ib_cm.ko.xz\n\
                 kernel/nvme-rdma.ko: core/ib_cm.ko\n\
                 core/ib_cm.ko.xz: core/ib_core.ko.xz\n\
                 kernel/other.ko: kernel/lib_cm.ko";
    host.write("/lib/modules/6.12.0/modules.dep", table);
    let text = host.finding("needs-ib_cm")["message"].as_str().unwrap().to_owned();
    assert!(text.ends_with(": cifs, nvme_rdma"), "{text}");
}

#[test]
fn a_kernel_with_no_gid_attrs_has_gids_all_the_same() {
    let host = FakeHost::bare();
    host.remove(&format!("{PORT}/gid_attrs"));
    assert_eq!(host.finding("gid")["message"], "192.0.2.21 (RoCE v1)");
    host.write(&format!("{PORT}/link_layer"), "InfiniBand");
    host.write(&format!("{PORT}/sm_lid"), "0x1");
    assert_eq!(host.faults(), [""; 0]);
}
