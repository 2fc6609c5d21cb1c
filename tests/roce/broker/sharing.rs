//! Many clients at once, unruly ones among them, and the kernel's CM on another device.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use ibcm::{Options, Stack};

use super::{assert_pings, fresh_address};
use crate::harness::{BARE, Broker, LINUX, eventually, fresh_port, is_entered};
use crate::rping;

/// Listens, and has a connection each way with Linux and with a neighbour, all open at once.
fn take_part(own: SocketAddr, neighbour: SocketAddr, linux: SocketAddr) {
    let await_file = |name| eventually(name, || Path::new(Broker::FOLDER).join(name).exists());
    let umad = std::fs::File::open("/dev/infiniband/umad0").unwrap_err();
    assert_eq!(umad.kind(), std::io::ErrorKind::PermissionDenied);
    let (stack, options) = (Stack::open().unwrap(), ibcm_tests::options());
    let listener = stack.listen_with(own, &options).unwrap();
    println!("listening");
    await_file("connect");
    let (outgoing, incoming) = ibcm_tests::both(
        || [linux, neighbour].map(|peer| stack.connect_with(peer, &options).unwrap()),
        || listener.accept_timeout(ibcm_tests::TIMEOUT).unwrap(),
    );
    rping::ping(&outgoing[0], 64);
    outgoing[1].send(neighbour.to_string().as_bytes()).unwrap();
    let greeting = incoming.recv_timeout(ibcm_tests::TIMEOUT).unwrap();
    assert_eq!(greeting.unwrap(), own.to_string().as_bytes());
    println!("connected");
    let from_linux = listener.accept_timeout(ibcm_tests::TIMEOUT).unwrap();
    assert_eq!(from_linux.peer_address().ip(), Some(LINUX.v4));
    println!("accepted");
    await_file("leave");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn eight_unprivileged_processes_listen_and_connect_at_once() {
    if is_entered() {
        let address = |name| env::var(name).unwrap().parse().unwrap();
        return take_part(address("OWN"), address("NEIGHBOUR"), address("LINUX"));
    }
    let broker = Broker::start();
    let addresses = [(); 8].map(|()| fresh_address());
    let servers = [(); 8].map(|()| rping::server(LINUX.v4, 64));
    let mut processes: [_; 8] = std::array::from_fn(|at| {
        let (own, neighbour, linux) = (addresses[at], addresses[(at + 1) % 8], servers[at].1);
        let user = broker.as_user(60_000 + at as u32);
        BARE.start_test(format!("OWN={own} NEIGHBOUR={neighbour} LINUX={linux} {user}"))
    });
    let mut all_say = |word| processes.iter_mut().for_each(|job| drop(job.wait_for(word)));
    all_say("listening");
    BARE.run(format!("touch {}/connect", Broker::FOLDER));
    all_say("connected");
    let _clients = addresses.map(|address| rping::client(address, "-C 1"));
    all_say("accepted");

    let count = |state| broker.rows(0).iter().filter(|row| row["state"] == state).count();
    eventually("each has four connections", || count("established") == 32);
    assert_eq!(count("listen"), 8);
    BARE.run(format!("touch {}/leave", Broker::FOLDER));
    processes.into_iter().for_each(|job| job.pass());
    for (server, _) in servers {
        assert!(server.finish().1.contains("server DISCONNECT EVENT"));
    }
}

/// Binds and frees ports, and sends requests to `target`, as fast as it can until told to stop.
fn flood(target: SocketAddr) {
    let (stack, stop) = (Stack::open().unwrap(), Path::new(Broker::FOLDER).join("stop"));
    let hasty = Options::new().timeout(Duration::from_millis(20));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.exists() {
                assert!(stack.connect_with(target, &hasty).is_err());
            }
        });
        for round in (0..).take_while(|_| !stop.exists()) {
            drop(stack.listen((BARE.v4, 0)).unwrap());
            if round == 100 {
                println!("flooding");
            }
        }
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_client_connects_while_one_is_stopped_and_one_floods() {
    if is_entered() {
        return flood(env::var("TARGET").unwrap().parse().unwrap());
    }
    let (broker, address) = (Broker::start(), fresh_address());
    let stopped = broker.serve(format!("ping --listen {address}"));
    stopped.signal("STOP");
    let (_server, linux) = rping::server(LINUX.v4, 64);
    let mut flooder = BARE.start_test(format!("TARGET={address} {}", broker.as_user(60_000)));
    flooder.wait_for("flooding");
    assert_pings(broker.ibcmctl_as(60_001, format!("ping {linux} -c 3")));
    BARE.run(format!("touch {}/stop", Broker::FOLDER));
    flooder.pass();
    stopped.signal("CONT");
    rping::client(address, "-C 3").succeed();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn datagrams_and_groups_work_through_the_broker() {
    let (broker, group) = (Broker::start(), "239.1.2.6");
    let _server = broker.serve(format!("ping --ud --listen {}:7174", BARE.v4));
    let output = LINUX.run(format!("timeout 60 udaddy -s {} -C 3", BARE.v4));
    assert!(output.contains("data transfers complete"), "{output}");

    let mut mckey = LINUX.start(format!("stdbuf -oL mckey -m {group} -b {} -C 3", LINUX.v4));
    mckey.wait_for("joined");
    let mut member = broker.ibcmctl(format!("--json mcast recv {group} -c 3"));
    member.job.wait_for("listening");
    assert!(broker.rows(0).iter().any(|row| row["group"] == group && row["state"] == "member"));
    broker.ibcmctl_as(60_000, format!("mcast send {group} < <(seq 3)")).job.succeed();
    assert!(mckey.succeed().contains("data transfers complete"));
    assert_eq!(member.job.succeed().matches("\"from\"").count(), 3);
    eventually("the group is left", || !BARE.run("ip maddress").contains(group));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_broker_keeps_its_device_when_the_kernels_cm_takes_another() {
    const OTHER: &str = "198.51.100.1";
    let _interface = BARE.change(
        format!(
            "modprobe dummy numdummies=0 && ip link add other up type dummy && \
             ip address add {OTHER}/24 dev other && rdma link add rxe1 type rxe netdev other"
        ),
        "rdma link delete rxe1 && ip link delete other && modprobe -r dummy",
    );
    let broker = Broker::start();
    let _kernel_cm = BARE.change(
        "modprobe rdma_ucm",
        "for try in {1..50}; do rmmod rdma_ucm rdma_cm iw_cm ib_cm; \
         [[ -d /sys/module/ib_cm ]] || exit 0; sleep 0.2; done; false",
    );
    let port = fresh_port();
    let stock = BARE.start(format!("rping -s -V -a {OTHER} -p {port}"));
    eventually("rping listens", || BARE.run("rdma resource show cm_id").contains("link rxe1/"));
    let address = SocketAddr::new(BARE.v4, port);
    let _ours = broker.serve(format!("ping --listen {address}"));

    BARE.run(format!("timeout 60 rping -c -V -C 3 -a {OTHER} -p {port}"));
    assert!(stock.succeed().contains("server DISCONNECT EVENT"));
    rping::client(address, "-C 3").succeed();
    let (_server, linux) = rping::server(LINUX.v4, 64);
    assert_pings(broker.ibcmctl(format!("ping {linux} -c 3")));
}
