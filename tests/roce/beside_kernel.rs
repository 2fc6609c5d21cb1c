//! `--beside-kernel` and `--own-class`, on a device that the kernel's CM has.

use std::net::SocketAddr;

use crate::harness::{BARE, Device, Job, LINUX, RXE, eventually, shared};
use crate::rping;

pub const ON_LINUX: Device = Device { node: LINUX, ip: LINUX.v4, ..RXE };

/// Loads the kernel's CM on bare1, until the result is dropped.
pub fn load_kernel_cm() -> impl Drop {
    BARE.change(
        "modprobe rdma_ucm",
        "for try in {1..50}; do rmmod rdma_ucm rdma_cm iw_cm ib_cm; \
         [[ -d /sys/module/ib_cm ]] || exit 0; sleep 0.2; done; false",
    )
}

/// Stock rping from bare1 to linux1, which goes on until it is dropped.
pub fn start_rping() -> ([Job; 2], SocketAddr) {
    let (server, address) = rping::server(LINUX.v4, 64);
    let port = address.port();
    let mut client = BARE.start(format!(
        "nice -n 19 stdbuf -oL rping -c -V -v -a {} -p {port} | stdbuf -oL awk 'NR % 200 == 1'",
        LINUX.v4
    ));
    client.wait_for("ping data");
    ([client, server], address)
}

pub fn assert_pings(client: Job) {
    assert!(client.succeed().contains("3 pings transmitted, 3 received and verified"));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ping_passes_while_stock_rping_runs_on_the_same_port_number() {
    let _kernel_cm = load_kernel_cm();
    let (status, refusal) = RXE.ibcmctl("--own-class ping 192.0.2.11:9 -c 1").finish();
    assert_ne!(status, 0);
    for way_on in ["modprobe -r", "ibcmd --device", "--own-class", "IBCM_OWN_CLASS"] {
        assert!(refusal.contains(way_on), "{refusal}");
    }

    let (rping, address) = start_rping();
    let (port, capture) = (address.port(), shared("beside-kernel.pcap").display().to_string());
    let mut server = ON_LINUX.serve(format!("--beside-kernel ping --listen 0.0.0.0:{port}"));
    assert_pings(RXE.ibcmctl(format!("--beside-kernel --capture {capture} ping {address} -c 3")));
    assert!(server.wait_for("pings answered").ends_with(": 3 pings answered"));

    // Only one process can own our class version too, and the error must not blame ib_cm.
    let (_, refusal) = ON_LINUX.ibcmctl("--beside-kernel ping 192.0.2.21:9 -c 1").finish();
    assert!(refusal.contains("another process owns") && refusal.contains("ibcmd"), "{refusal}");

    let is_connected = || {
        let ids = LINUX.run("rdma resource show cm_id");
        ids.lines().any(|id| id.contains("state CONNECT ") && id.contains(&format!(":{port} ")))
    };
    assert!(is_connected(), "rping has ended");
    drop(rping);
    eventually("rping's connection ends", || !is_connected());

    // The kernel still takes new connections on the same port number, and we see none of them.
    let stock = LINUX.start(format!("rping -s -V -a 0.0.0.0 -p {port}"));
    eventually("rping listens", || {
        LINUX.run("rdma resource show cm_id").contains(&format!("0.0.0.0:{port} "))
    });
    BARE.run(format!("timeout 60 rping -c -V -C 3 -a {} -p {port}", LINUX.v4));
    assert!(stock.succeed().contains("server DISCONNECT EVENT"));

    let decoded = BARE.run(format!("ibcmctl --json decode {capture}"));
    assert!(["REQ", "REP", "RTU", "DREQ"].iter().all(|name| decoded.contains(name)), "{decoded}");
    assert!(decoded.replace(' ', "").contains("\"class_version\":66"), "{decoded}");
    let replayed = BARE.run(format!("ibcmctl replay {capture}"));
    assert!(replayed.contains("1 clean, 0 partial, 0 not replayed"), "{replayed}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn brokers_run_beside_the_kernel_too() {
    const SOCKET: &str = "--socket /run/beside-kernel.sock";
    let _kernel_cm = load_kernel_cm();
    let _brokers = [BARE, LINUX].map(|node| {
        let mut broker = node.start(format!("ibcmd --beside-kernel --device rxe0 {SOCKET}"));
        broker.wait_for("beside the kernel's CM");
        broker
    });
    let (_rping, address) = start_rping();
    let mut server = ON_LINUX.serve(format!("{SOCKET} --beside-kernel ping --listen {address}"));
    assert_pings(RXE.ibcmctl(format!("{SOCKET} --beside-kernel ping {address} -c 3")));
    assert!(server.wait_for("pings answered").ends_with(": 3 pings answered"));
}
