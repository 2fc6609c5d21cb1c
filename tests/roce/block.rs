//! The block example through faults, with a server and a client on rxe at the same time.
//! Each has a device and a subnet of its own, and a peer on a soft device.

use std::time::{Duration, Instant};

use crate::harness::{BARE, BRIDGE, Job, Node, Undo};

/// The interface, the device on it and the subnet: for the server on rxe, and for the client.
const LINKS: [(&str, &str, &str); 2] =
    [("serving", "rxe5", "198.51.100"), ("asking", "rxe6", "203.0.113")];

/// The example's command, with a timeout that fails a hang before the job's own limit does.
const BLOCK: &str = "timeout --foreground 100 block";

/// The same commands for both links, with `$link`, `$device` and `$net` set.
fn on_both(commands: &str) -> String {
    let each = |(link, device, net)| format!("link={link} device={device} net={net}; {commands}");
    LINKS.map(each).join("\n")
}

fn change_both(commands: &str) {
    BARE.run(format!("set -e; {}", on_both(commands)));
}

fn make_links() -> [Undo; 2] {
    let arp_ignore = "/proc/sys/net/ipv4/conf/all/arp_ignore";
    let add = on_both(
        "ip link add $link up link eth0 type macvlan; ip address add $net.21/24 dev $link
        rdma link add $device type rxe netdev $link",
    );
    let delete = on_both("timeout 20 rdma link delete $device; ip link delete $link");
    [
        BRIDGE.change(
            on_both("ip address add $net.1/24 dev br0"),
            on_both("ip address delete $net.1/24 dev br0"),
        ),
        BARE.change(
            format!("set -e; echo 1 >{arp_ignore}; {add}"),
            format!("echo 0 >{arp_ignore}; {delete}"),
        ),
    ]
}

/// Starts two servers: the first on rxe, and the second on a soft device.
fn start_servers() -> [Job; 2] {
    let mut servers = [
        BARE.start(format!("{BLOCK} --device rxe5 serve")),
        BRIDGE.start(format!("{BLOCK} --device soft:203.0.113.1 serve")),
    ];
    servers.iter_mut().for_each(|server| _ = server.wait_for("listening on"));
    servers
}

/// `block exercise`, which ends at a wrong block or after 30 s without a server.
struct Exercise {
    job: Job,
    /// A time that is no earlier than the start of the client's own clock.
    started: Instant,
    refilled: u64,
}

impl Exercise {
    /// A client for each of the servers.
    fn start_both() -> [Self; 2] {
        let start = |node: Node, device: &str, server: &str| {
            node.start(format!(
                "IBCM_DEVICE={device} {BLOCK} exercise --retry-for 30 --server {server}"
            ))
        };
        let jobs = [
            start(BRIDGE, "soft:198.51.100.1", "198.51.100.21:7471,198.51.100.22:7471"),
            start(BARE, "rxe6", "203.0.113.1:7471"),
        ];
        jobs.map(|job| {
            let mut exercise = Self { job, started: Instant::now(), refilled: 0 };
            let (seconds, _) = exercise.next_round();
            exercise.started = Instant::now() - Duration::from_secs_f64(seconds);
            exercise
        })
    }

    /// Waits for the next round. Returns when it ended, and how many blocks had been verified by
    /// then.
    fn next_round(&mut self) -> (f64, u64) {
        let line = self.job.wait_for(" verified, ");
        let words: Vec<_> = line.split(' ').collect();
        self.refilled = words[4].parse().unwrap();
        (words[0].parse().unwrap(), words[2].parse().unwrap())
    }

    /// Waits for a round that begins after `moment` and verifies both its blocks.
    fn verifies_after(&mut self, moment: Instant) {
        let mut before = self.next_round();
        loop {
            let after = self.next_round();
            if before.0 > (moment - self.started).as_secs_f64() && after.1 == before.1 + 2 {
                return;
            }
            before = after;
        }
    }
}

#[track_caller]
fn assert_recover(clients: &mut [Exercise; 2], fault: &str, refilled: &[u64]) {
    let mended = Instant::now();
    for client in clients {
        client.verifies_after(mended);
        assert!(refilled.contains(&client.refilled), "{} lost after {fault}", client.refilled);
    }
    println!("verified again {:.1?} after {fault}", mended.elapsed());
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_example_survives_killed_peers_a_new_device_and_a_new_address() {
    let _links = make_links();
    let mut servers = start_servers();
    let mut clients = Exercise::start_both();
    assert_recover(&mut clients, "the start", &[0]);

    // Dropping a job kills it.
    drop(clients);
    servers.iter_mut().for_each(|server| _ = server.wait_for("released"));
    let mut clients = Exercise::start_both();
    assert_recover(&mut clients, "killed clients", &[0]);

    // The deletion ends only once the example has let go of the device.
    change_both("timeout 20 rdma link delete $device; rdma link add $device type rxe netdev $link");
    assert_recover(&mut clients, "a new device", &[0]);

    change_both("ip address delete $net.21/24 dev $link; ip address add $net.22/24 dev $link");
    assert_recover(&mut clients, "a new address", &[0]);

    drop(servers);
    let _servers = start_servers();
    // A put that was under way goes to the new server.
    assert_recover(&mut clients, "killed servers", &[1, 2]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_example_survives_ten_seconds_with_the_link_down() {
    let _links = make_links();
    let _servers = start_servers();
    let mut clients = Exercise::start_both();
    // The link loses only its carrier, because `ip link set down` leaves rxe's QP1 in error for
    // good.
    let [down, up] =
        ["on", "off"].map(|state| on_both(&format!("ip link set $link protodown {state}")));
    BARE.run(format!("set -e; {down}; sleep 10; {up}"));
    clients.iter_mut().for_each(|client| _ = client.job.wait_for("retrying"));
    assert_recover(&mut clients, "a dead link", &[0]);
}
