//! `ibcmctl ping` and stock `rping`, in both roles, with the data verified.

use std::net::{IpAddr, SocketAddr};

use ibcm::Stack;
use ibcm_tests::{TIMEOUT, connect, options, pattern};

use crate::harness::{
    BARE, BRIDGE, Device, LINUX, RXE, RXE_V6, SOFT, SOFT_V6, eventually, fresh_port,
};
use crate::rping;

const SIZES: [usize; 2] = [64, 60_000];

/// Pings `linux`, which we know as `host`.
fn ping_as(device: Device, linux: IpAddr, host: &str, size: usize) {
    let (server, address) = rping::server(linux, size);
    let output = device.ibcmctl(format!("ping {host}:{} -c 3 -s {size}", address.port())).succeed();
    assert!(output.contains("3 pings transmitted, 3 received and verified"));
    assert_eq!(output.matches(&format!("\n{size} bytes from ")).count(), 3);
    assert!(server.succeed().contains("server DISCONNECT EVENT"));
}

fn pings(device: Device, linux: IpAddr) {
    let host = if linux.is_ipv4() { format!("{linux}") } else { format!("[{linux}]") };
    SIZES.into_iter().for_each(|size| ping_as(device, linux, &host, size));
}

fn answers(device: Device) {
    let address = SocketAddr::new(device.ip, fresh_port());
    let mut server = device.serve(format!("ping --listen {address}"));
    for size in SIZES {
        rping::client(address, &format!("-C 3 -S {size}")).succeed();
        assert!(server.wait_for("pings answered").ends_with(": 3 pings answered"));
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_pings_linux_over_ipv4() {
    pings(RXE, LINUX.v4);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_answers_linux_over_ipv4() {
    answers(RXE);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_pings_linux_over_ipv6() {
    pings(RXE_V6, LINUX.v6);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rxe_answers_linux_over_ipv6() {
    answers(RXE_V6);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn soft_pings_linux_over_ipv4() {
    pings(SOFT, LINUX.v4);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn soft_answers_linux_over_ipv4() {
    answers(SOFT);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn soft_pings_linux_over_ipv6() {
    pings(SOFT_V6, LINUX.v6);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn soft_answers_linux_over_ipv6() {
    answers(SOFT_V6);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn pings_cross_a_vlan() {
    let (ours, theirs) = (IpAddr::from([198, 51, 100, 21]), IpAddr::from([198, 51, 100, 11]));
    let _vlans = [(BARE, ours), (LINUX, theirs)].map(|(node, ip)| {
        let add = "ip link add vlan7 up link eth0 type vlan id 7";
        node.change(format!("{add} && ip address add {ip}/24 dev vlan7"), "ip link delete vlan7")
    });
    for node in [BARE, LINUX] {
        let gid = "grep -qs ffff:c633:64 /sys/class/infiniband/rxe0/ports/1/gids/*";
        eventually("the VLAN has a GID", || node.try_run(gid).0 == 0);
    }
    let mut tagged = BRIDGE.start("tcpdump -n -i br0 -c 10 vlan 7 and udp port 4791");
    tagged.wait_for("listening on");
    pings(RXE, theirs);
    answers(Device { ip: ours, ..RXE });
    tagged.succeed();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn pings_cross_link_local_addresses() {
    for node in [BARE, LINUX] {
        eventually("addresses are usable", || node.run("ip address show tentative").is_empty());
    }
    ping_as(RXE, "fe80::ff:fe00:11".parse().unwrap(), "[fe80::ff:fe00:11%eth0]", 64);

    let (ours, port) = ("fe80::ff:fe00:21%eth0", fresh_port());
    let mut server = RXE.serve(format!("ping --listen [{ours}]:{port}"));
    LINUX.run(format!("rping -c -V -C 3 -a {ours} -p {port}"));
    server.wait_for(": 3 pings answered");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_host_name_resolves() {
    let add = format!("printf '\\n{} peer.test\\n' >>/etc/hosts", LINUX.v4);
    let _name = BARE.change(format!("cp /etc/hosts /run && {add}"), "cp /run/hosts /etc");
    ping_as(RXE, LINUX.v4, "peer.test", 64);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn one_process_connects_to_itself_on_rxe() {
    BARE.enter(|| {
        let stack = Stack::on(RXE.name).unwrap();
        for ip in [BARE.v4, BARE.v6] {
            let listener = stack.listen_with((ip, fresh_port()), &options()).unwrap();
            let (client, server) = connect(&stack, &listener, &options());
            for (from, to) in [(&client, &server), (&server, &client)] {
                from.send(&pattern(4000)).unwrap();
                assert_eq!(to.recv_timeout(TIMEOUT).unwrap(), Some(pattern(4000)));
            }
            client.close().unwrap();
            assert_eq!(server.recv_timeout(TIMEOUT).unwrap(), None);
        }
    });
}

fn assert_marked(client: Device, server: SocketAddr) {
    let ping = || drop(client.ibcmctl(format!("ping {server} -c 5 --tos 104")).succeed());
    assert_dscp_26([client.ip, server.ip()], ping);
}

/// Checks the first RC packets in each direction, while two hosts exchange at least five pings.
pub fn assert_dscp_26([client, server]: [IpAddr; 2], ping: impl FnOnce()) {
    let captures = [(client, server), (server, client)].map(|(from, to)| {
        // RC's opcodes are those below 32, in the first byte after the UDP header.
        let opcode = if from.is_ipv4() { "udp[8]" } else { "ip6[48]" };
        let filter = format!("src {from} and dst {to} and udp port 4791 and {opcode} < 32");
        let mut capture = BRIDGE.start(format!("tcpdump -nv -i br0 -c 12 '{filter}'"));
        capture.wait_for("listening on");
        capture
    });
    ping();
    let mark = if client.is_ipv4() { "(tos 0x68," } else { "(class 0x68," };
    captures
        .into_iter()
        .for_each(|capture| assert_eq!(capture.succeed().matches(mark).count(), 12));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_type_of_service_marks_both_directions() {
    for (device, linux) in [(RXE, LINUX.v4), (SOFT, LINUX.v4), (SOFT_V6, LINUX.v6)] {
        let (_server, address) = rping::server(linux, 64);
        assert_marked(device, address);
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_listener_follows_its_clients_type_of_service() {
    for (client, server) in [(SOFT, RXE), (RXE, SOFT)] {
        let address = SocketAddr::new(server.ip, fresh_port());
        let _server = server.serve(format!("ping --listen {address}"));
        assert_marked(client, address);
    }
}
