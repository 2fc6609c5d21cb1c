//! Each obstacle gives status 1 and one line on standard error, with its cause and its remedy.

use std::fs;

use crate::harness::{AS_NOBODY, BARE, Device, LINUX, RXE, SOFT, eventually, fresh_port, shared};

const PING_LINUX: &str = "ping 192.0.2.11:9 -c 1";
const LISTEN: &str = "ping --listen 0.0.0.0:9";

#[track_caller]
fn assert_explains(device: Device, arguments: &str, cause: &str, remedy: &str) {
    assert_explains_under("", device, arguments, cause, remedy);
}

/// `wrapper` is a command that runs the rest of its line.
#[track_caller]
fn assert_explains_under(
    wrapper: &str,
    device: Device,
    arguments: &str,
    cause: &str,
    remedy: &str,
) {
    let line = format!("{wrapper} ibcmctl --device {} {arguments} >$LAB/results", device.name);
    let (status, errors) = device.node.try_run(line);
    assert_eq!((status, errors.lines().count()), (1, 1), "the status, and the lines of errors");
    assert!(errors.starts_with("ibcmctl: ") && errors.contains(cause), "no {cause:?}");
    assert!(errors.contains(remedy), "no {remedy:?}");
    assert_eq!(fs::read_to_string(shared("results")).unwrap(), "");
}

/// Gives the bare guest a second interface, with nothing at its other end.
fn spare_interface() -> impl Drop {
    let add = "modprobe dummy numdummies=0 && ip link add spare up type dummy";
    let address = "ip address add 198.51.100.21/24 dev spare";
    BARE.change(format!("{add} && {address}"), "ip link delete spare && modprobe -r dummy")
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn no_permission_on_umad() {
    let cause = "no permission to open /dev/infiniband/umad0";
    for arguments in [PING_LINUX, LISTEN] {
        assert_explains_under(AS_NOBODY, RXE, arguments, cause, "setfacl");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_cm_is_loaded_and_the_class_is_demanded() {
    let device = Device { node: LINUX, ip: LINUX.v4, ..RXE };
    for arguments in ["ping 192.0.2.21:9 -c 1", LISTEN].map(|it| format!("--own-class {it}")) {
        assert_explains(device, &arguments, "ib_cm module owns", "modprobe -r");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn another_process_has_the_cm_class() {
    let _owner = RXE.serve(format!("ping --listen 0.0.0.0:{}", fresh_port()));
    for arguments in [PING_LINUX, LISTEN] {
        assert_explains(RXE, arguments, "another process owns", "fuser -v /dev/infiniband/umad0");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_port_is_down() {
    let _interface = spare_interface();
    let _device = BARE.change("rdma link add rxe1 type rxe netdev spare", "rdma link delete rxe1");
    for unplug in ["carrier off", "down"] {
        BARE.run(format!("ip link set spare {unplug}"));
        eventually("rxe1 is down", || BARE.run("rdma link show rxe1/1").contains("state DOWN"));
        for arguments in ["ping 198.51.100.11:9 -c 1", LISTEN] {
            let device = Device { name: "rxe1", ..RXE };
            assert_explains(device, arguments, "port rxe1:1 is down", "bring its link up");
        }
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn there_is_no_route() {
    for device in [RXE, SOFT] {
        assert_explains(device, "ping 203.0.113.9:9", "no route to 203.0.113.9", "ip route get");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_route_leaves_by_an_interface_with_no_gid() {
    let _interface = spare_interface();
    let cause = "no RDMA port has a GID for 198.51.100.21";
    for arguments in ["ping 198.51.100.11:9", "ping --listen 198.51.100.21:9"] {
        assert_explains(RXE, arguments, cause, "ibcmctl devices");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_host_is_absent() {
    for device in [RXE, SOFT] {
        let cause = "192.0.2.250 does not answer";
        assert_explains(device, "ping 192.0.2.250:9", cause, "check the address");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn nobody_listens() {
    for device in [RXE, SOFT] {
        assert_explains(
            device,
            PING_LINUX,
            "nothing listens on that port (REJ 8,",
            "check the port",
        );
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_holds_udp_4791() {
    let device = Device { name: "soft:192.0.2.21", ..RXE };
    assert_explains(device, PING_LINUX, "UDP port 4791 of 192.0.2.21 is in use", "another address");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_memlock_limit_is_too_low() {
    let _access = BARE.change("chmod 666 /dev/infiniband/umad0", "chmod 600 /dev/infiniband/umad0");
    let address = format!("{}:{}", SOFT.ip, fresh_port());
    let server = SOFT.serve(format!("listen {address}"));
    let (connect, cause) = (format!("connect {address}"), "fit in 65536 bytes (RLIMIT_MEMLOCK)");
    // 64 KiB is Linux's old default. At half of that, libibverbs adds a warning of its own.
    let wrapper = format!("prlimit --memlock=65536 {AS_NOBODY}");
    assert_explains_under(&wrapper, RXE, &connect, cause, "ulimit -l");
    // The same user gets through with Linux's current default, 8 MiB.
    BARE.run(format!("prlimit --memlock=8388608 {AS_NOBODY} ibcmctl {connect}"));
    server.succeed();
}

/// Debian builds its kernel without siw, so rxe0 is given an iWARP adapter's node type.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_device_is_iwarp() {
    let file = "/sys/class/infiniband/rxe0/node_type";
    let disguise = format!("echo '4: RNIC' >/run/node_type && mount --bind /run/node_type {file}");
    let _disguise = BARE.change(disguise, format!("umount {file}"));
    for arguments in [PING_LINUX, LISTEN] {
        assert_explains(RXE, arguments, "it is an iWARP device", "use a RoCE or InfiniBand device");
    }
}
