//! Datagrams and multicast with stock `udaddy` and `mckey`.

use std::net::SocketAddr;

use serde_json::Value;

use crate::harness::{BRIDGE, Job, LINUX, RXE, RXE_V6, SOFT, SOFT_V6, eventually};

/// The only port that udaddy uses.
const PORT: u16 = 7174;

pub fn udaddy_server(bound: &str) -> Job {
    let server = LINUX.start(format!("udaddy -b {bound} -C 3"));
    let listens = |line: &str| line.contains("LISTEN") && line.contains("UDP");
    eventually("udaddy listens", || LINUX.run("rdma resource show cm_id").lines().any(listens));
    server
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn udaddy_answers_our_pings() {
    for device in [RXE, RXE_V6, SOFT, SOFT_V6] {
        let ip = if device.ip.is_ipv4() { LINUX.v4 } else { LINUX.v6 };
        let server = udaddy_server(&ip.to_string());
        let output = device
            .ibcmctl(format!("--json ping --ud {} -c 3", SocketAddr::new(ip, PORT)))
            .succeed();
        assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["received"], 3);
        assert!(server.succeed().contains("data transfers complete"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn udaddy_gets_our_replies() {
    for device in [RXE, RXE_V6, SOFT, SOFT_V6] {
        let server =
            device.serve(format!("ping --ud --listen {}", SocketAddr::new(device.ip, PORT)));
        let output = LINUX.run(format!("udaddy -s {} -c 2 -C 5 -S 1000", device.ip));
        assert!(output.contains("data transfers complete"), "{output}");
        server.signal("TERM");
        assert!(server.succeed().contains("10 pings answered"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn our_own_pings_are_echoed_between_rxe_and_the_soft_device() {
    for (client, server) in [(RXE, SOFT), (SOFT, RXE), (RXE_V6, SOFT_V6), (SOFT_V6, RXE_V6)] {
        let address = SocketAddr::new(server.ip, PORT);
        let _server = server.serve(format!("ping --ud --listen {address}"));
        assert!(
            client
                .ibcmctl(format!("ping --ud {address} -c 3 -s 1024"))
                .succeed()
                .contains("3 verified")
        );
        let (status, output) = client.ibcmctl(format!("ping --ud {address} -c 1 -s 1025")).finish();
        assert!(status == 1 && output.contains("exceeds the MTU of 1024"), "{output}");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_lookup_of_a_closed_port_fails_as_linuxs_does() {
    let from_linux = LINUX.try_run(format!("udaddy -s {}", LINUX.v4));
    assert!(from_linux.1.contains("RDMA_CM_EVENT_UNREACHABLE, error: 1"), "{from_linux:?}");
    for device in [RXE, SOFT] {
        let elsewhere = device.serve(format!("ping --ud --listen {}:1", device.ip));
        assert_eq!(LINUX.try_run(format!("udaddy -s {}", device.ip)), from_linux);
        drop(elsewhere);
        let (status, output) = device.ibcmctl(format!("ping --ud {}:{PORT}", LINUX.v4)).finish();
        assert!(
            status == 1 && output.contains("nothing listens on that port (SIDR status 1"),
            "{output}"
        );
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn mckey_receives_our_lines() {
    for (device, group) in [(RXE, "239.1.2.3"), (SOFT, "239.1.2.4")] {
        let mut receiver = LINUX.start(format!("stdbuf -oL mckey -m {group} -b {} -C 3", LINUX.v4));
        receiver.wait_for("joined");
        device.node.run(format!("seq 3 | ibcmctl --device {} mcast send {group}", device.name));
        assert!(receiver.succeed().contains("data transfers complete"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn we_receive_mckeys_datagrams_and_are_in_the_ip_group_meanwhile() {
    let (group, devices) = ("239.1.2.5", [RXE, SOFT]);
    let in_ip_group = || devices.map(|device| device.node.run("ip maddress").contains(group));
    let receivers = devices.map(|device| {
        device.serve(format!(
            "--json mcast recv {group} -c 3 2>&1 | sed -u 's/\"listening\"/listening on/'"
        ))
    });
    assert_eq!(in_ip_group(), [true; 2]);
    // mckey exits without waiting for its sends, so that often only the first one leaves.
    for _ in 0..3 {
        LINUX.run(format!("mckey -m {group} -b {} -C 100 -S 50 -s", LINUX.v4));
    }
    for output in receivers.map(Job::succeed) {
        for line in output.lines().skip(1) {
            let datagram: Value = serde_json::from_str(line).unwrap();
            assert!(datagram["from"].as_str().unwrap().starts_with("192.0.2.11 QP"), "{line}");
            assert_eq!(datagram["data"].as_str().unwrap().len(), 2 * 50);
        }
        assert_eq!(output.lines().count(), 4);
    }
    assert_eq!(in_ip_group(), [false; 2]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_demo_sends_nothing_by_a_default_route() {
    // IGMP's reports are repeated for a second. The last datagram shows that the count works.
    let script = r#"
        sent() { awk '$1 == "out:" { print "sent", $11 }' /proc/net/dev; }
        echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
        ip link set lo up
        ip link add out type veth peer name far
        ip address add 198.51.100.2/24 dev out
        ip link set out up; ip link set far up
        ip route add default dev out
        ibcmctl demo | grep MULTICAST; sleep 2; sent
        echo >/dev/udp/239.1.2.3/9; sent"#;
    std::fs::write(crate::harness::shared("demo-alone"), script).unwrap();
    let output = BRIDGE.run("unshare --net bash -e $LAB/demo-alone");
    assert!(output.ends_with("sent 0\nsent 1\n"), "{output}");
}
