//! Hosts that have loaded ib_cm, with no flag given.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use ibcm::cm::{IdKind, Parameters};
use ibcm::mad::cm::{CmMad, DisconnectRequest, Message};
use ibcm::mad::port::{Direction, Envelope, MadAddress, TappedPort};
use ibcm::mad::{AddressVector, CommId, GlobalRoute, Qpn};
use ibcm::{ErrorKind, RejectReason, Stack};
use ibcm_tests::{TIMEOUT, eventually as soon, options};
use serde_json::Value;

use crate::beside_kernel::{ON_LINUX, assert_pings, load_kernel_cm, start_rping};
use crate::datagrams::udaddy_server;
use crate::harness::{
    AS_NOBODY, BARE, BRIDGE, Broker, Device, Job, LINUX, Node, Process, RXE, SOFT, eventually,
    fresh_port, is_entered, shared,
};
use crate::{idler, nvme, rping};

/// Runs a line as root without CAP_BPF, CAP_PERFMON and CAP_SYS_ADMIN, which includes both.
const UNTRACED: &str = "setpriv --bounding-set -bpf,-perfmon,-sys_admin";

/// Runs a ping that must succeed, and gives its output. A second request waits for only 0.25 s, and
/// an emulated guest can pause for longer than that, so a refused ping is tried again.
fn ping(line: String, node: Node) -> String {
    let mut tries = (0..3).map(|_| node.try_run(&line));
    let (status, said) = tries.find(|it| !it.1.contains("REJ 8")).expect("it is always refused");
    assert_eq!(status, 0, "{said}");
    said
}

fn ping_between(wrapper: &str, client: Device, server: Device) {
    let port = fresh_port();
    let mut listener = server.node.start(format!("{wrapper} ibcmctl ping --listen 0.0.0.0:{port}"));
    listener.wait_for("listening on");
    let said = ping(format!("{wrapper} ibcmctl ping {}:{port} -c 3", server.ip), client.node);
    assert!(said.contains("3 pings transmitted, 3 received and verified"), "{said}");
    listener.wait_for("3 pings answered");
    listener.signal("TERM");
    listener.finish();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ibcm_reaches_ibcm_with_ib_cm_on_one_host_or_both_whatever_its_privileges() {
    let node = "/dev/infiniband/umad0";
    let _umad = [BARE, LINUX]
        .map(|it| it.change(format!("chmod o+rw {node}"), format!("chmod o-rw {node}")));
    let all_ways = || {
        for wrapper in ["", UNTRACED, AS_NOBODY] {
            ping_between(wrapper, RXE, ON_LINUX);
            ping_between(wrapper, ON_LINUX, RXE);
        }
    };
    all_ways();
    let _kernel_cm = load_kernel_cm();
    all_ways();

    for (flag, heading) in [("", "continued as #2"), ("--ud", "#1 SIDR lookup")] {
        let (port, capture) =
            (fresh_port(), shared(&format!("twice{flag}.pcap")).display().to_string());
        let _server = ON_LINUX.serve(format!("ping {flag} --listen 0.0.0.0:{port}"));
        ping(format!("ibcmctl --capture {capture} ping {flag} {}:{port} -c 1", LINUX.v4), BARE);
        let decoded = BRIDGE.run(format!("ibcmctl decode {capture}"));
        assert!(decoded.contains(heading) && !decoded.contains("nothing listens"), "{decoded}");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn what_is_missing_is_named_and_so_is_what_still_works() {
    let _kernel_cm = load_kernel_cm();
    let reach = |wrapper: &str| {
        let json: Value =
            serde_json::from_str(&BARE.run(format!("{wrapper} ibcmctl --json devices"))).unwrap();
        json["ports"][0]["reach"].clone()
    };
    assert_eq!([&reach("")["to_linux"], &reach("")["from_linux"]], [true, false]);
    let no_btf = "unshare -m sh -c 'mount -t tmpfs none /sys/kernel/btf && exec \"$@\"' sh";
    let (_server, address) = rping::server(LINUX.v4, 64);
    let requests = || LINUX.run("cat /sys/class/infiniband/rxe0/ports/1/cm_rx_msgs/req");
    let before = requests();
    for (wrapper, missing) in [(UNTRACED, "CAP_BPF"), (no_btf, "CONFIG_DEBUG_INFO_BTF")] {
        assert_eq!(reach(wrapper)["to_linux"], false);
        let (_, said) = BARE.try_run(format!("{wrapper} ibcmctl ping {address} -c 1 --timeout 2"));
        assert!(said.contains("Linux's CM was not asked") && said.contains(missing), "{said}");
        let (_, said) = BARE.try_run(format!("{wrapper} ibcmctl doctor; {wrapper} ibcmctl watch"));
        assert!(
            said.contains("ibcm, but not Linux's CM, as") && said.contains("cannot watch"),
            "{said}"
        );
        assert_eq!(said.matches(missing).count(), 2, "{said}");
    }
    assert_eq!(requests(), before);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn stock_listeners_are_reached_by_root_and_by_an_ordinary_client_of_the_broker() {
    let _kernel_cm = load_kernel_cm();
    let reach_all = |wrapper: &str| {
        for ip in [LINUX.v4, LINUX.v6] {
            let (server, address) = rping::server(ip, 64);
            assert_pings(BARE.start(format!("{wrapper} ibcmctl ping {address} -c 3")));
            assert!(server.succeed().contains("server DISCONNECT EVENT"));
        }
        let (server, address) = rping::server(LINUX.v4, 64);
        let (ip, port) = (address.ip(), address.port());
        let said =
            BARE.run(format!("{wrapper} ibcmctl run -- rping -c -vV -C 3 -a {ip} -p {port}"));
        assert_eq!(said.matches("ping data").count(), 3, "{said}");
        server.succeed();
        let server = udaddy_server(&ip.to_string());
        assert!(
            BARE.run(format!("{wrapper} ibcmctl run -- udaddy -s {ip} -C 3"))
                .contains("test complete")
        );
        server.succeed();
        let (_, said) = BARE.try_run(format!("{wrapper} ibcmctl ping {ip}:9 -c 1"));
        assert!(said.contains("REJ 8"), "{said}");
    };
    reach_all("");
    let broker = Broker::start_with("");
    reach_all(&broker.as_user(Broker::USER));
    let status = BARE.run("grep -h ^Cap[EPI] /proc/$(pidof ibcmd)/task/*/status");
    for set in status.lines().map(|line| u64::from_str_radix(&line[8..], 16).unwrap()) {
        assert_eq!(set >> 38 & 3, 0, "CAP_PERFMON or CAP_BPF is kept: {status}");
    }
    let (_, said) = BARE.try_run(format!("{} ibcmctl --own-class devices", broker.as_user(0)));
    assert!(said.contains("ibcmd leaves the CM class of rxe0:1 to the kernel"), "{said}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_closed_port_is_asked_twice_and_a_bare_number_never_in_the_standard_version() {
    if !is_entered() {
        let _kernel_cm = load_kernel_cm();
        BARE.start_test("").pass();
        let broker = Broker::start();
        return BARE.start_test(broker.as_user(0)).pass();
    }
    let (sender, sent) = mpsc::channel();
    let note = move |direction, mad: &Envelope| {
        _ = (direction == Direction::Sent).then(|| sender.send(mad.bytes[2]))
    };
    let stack =
        Stack::builder().wrap_ports(move |port| Arc::new(TappedPort::new(port, note.clone())));
    let (stack, closed) =
        (stack.early_resends(false).open().unwrap(), SocketAddr::new(LINUX.v4, 9));
    let error = stack.connect_with(closed, &options()).unwrap_err();
    assert_eq!(
        error.rejection().map(|it| it.reason),
        Some(RejectReason::InvalidServiceId),
        "{error}"
    );
    assert_eq!(sent.try_iter().collect::<Vec<_>>(), [2, 0x42, 0x42, 0x42, 0x42, 0x42]);

    let id = stack.synchronous_id(IdKind::default()).unwrap();
    id.configure(|it| {
        (it.cm_timeout, it.max_cm_retries) = (ibcm::mad::Timeout::from_exponent(14), 0)
    })
    .unwrap();
    id.resolve_address(closed, TIMEOUT).unwrap();
    id.resolve_route(TIMEOUT).unwrap();
    let mut given = Parameters::default();
    given.qpn = Some(Qpn(0xabcdef));
    assert_eq!(id.connect(&given).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(sent.try_iter().collect::<Vec<_>>(), [0x42]);
}

/// The kernel's established connections on a node.
fn connections(node: Node) -> Vec<String> {
    let ids = node.run("rdma resource show cm_id");
    ids.lines().filter(|id| id.contains("state CONNECT ")).map(str::to_owned).collect()
}

/// A stock server, and a client of the broker that is connected to it and idle.
fn idle_pair(broker: &Broker) -> (Job, Process) {
    let (server, address) = rping::server(LINUX.v4, 64);
    // Only root can read the lab's shared folder, so the client gets a copy of the program.
    let line = idler::staying(address);
    let ((program, arguments), copy) =
        (line.split_once(' ').unwrap(), format!("{}/idler", Broker::FOLDER));
    BARE.run(format!("[[ -e {copy} ]] || install -m 755 {program} {copy}"));
    let mut client = broker.ibcmctl(format!("run -- {copy} {arguments}"));
    client.job.wait_for("connected");
    (server, client)
}

/// Sends DREQs for nobody to bare1, until its kernel has had more than the ring holds.
fn overflow_the_ring() {
    let (sender, ports) = mpsc::channel();
    let builder = Stack::builder().devices(SOFT.name.parse().unwrap());
    let _stack = builder
        .wrap_ports(move |port| sender.send(port.clone()).map(|()| port).unwrap())
        .open()
        .unwrap();
    let (port, id) = (ports.recv().unwrap(), CommId(u32::MAX));
    let request = DisconnectRequest {
        sender: id,
        receiver: id,
        receiver_qpn: Qpn(2),
        private_data: [0; 220],
    };
    let bytes =
        CmMad { class_version: 2, transaction_id: 1, message: Message::DisconnectRequest(request) }
            .encode();
    let global = Some(GlobalRoute { gid: BARE.v4.into(), hop_limit: 64, ..GlobalRoute::default() });
    let peer = MadAddress {
        vector: AddressVector { global, ..AddressVector::default() },
        qpn: Qpn(1),
        pkey_index: 0,
    };
    let received = || -> u32 {
        BARE.run("cat /sys/class/infiniband/rxe0/ports/1/cm_rx_msgs/dreq").trim().parse().unwrap()
    };
    let (mad, before) = (Envelope { peer, bytes }, received());
    soon(|| {
        for _ in 0..400 {
            port.send(&mad).unwrap();
            std::thread::sleep(Duration::from_millis(1));
        }
        received() > before + 3100
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn no_end_leaves_a_connection_half_open_or_disturbs_the_kernels_own() {
    let _kernel_cm = load_kernel_cm();
    let (_target, nvme) = nvme::target(fresh_port());
    let _host = BARE.change(
        format!(
            "modprobe nvme-rdma; echo transport=rdma,traddr={},trsvcid={},nqn=one,keep_alive_tmo=120 >/dev/nvme-fabrics",
            nvme.ip(),
            nvme.port()
        ),
        "echo 1 >/sys/class/nvme/nvme0/delete_controller; rmmod nvme_rdma",
    );
    let _rping = start_rping();
    let kernels = [BARE, LINUX].map(connections);
    assert!(
        kernels[0].iter().any(|id| id.contains("nvme_rdma"))
            && kernels[0].iter().any(|id| id.contains("rping"))
    );
    let mut broker = Broker::start();
    let all_end = |broker: &Broker| {
        eventually("both ends close", || {
            broker.rows(0).is_empty() && connections(LINUX) == kernels[1]
        })
    };
    let is_told = |client: Process| assert!(client.job.succeed().contains("DISCONNECTED"));

    // The first REP is lost, and then we disconnect.
    let (server, address) = rping::server(LINUX.v4, 64);
    let rule = "udp dport 4791 @th,104,24 1 @th,352,16 0x13 numgen inc mod 1000 0 counter drop";
    let loss = BARE.change(
        format!(
            "nft 'table ip loss {{ chain c {{ type filter hook input priority 0; {rule}; }}; }}'"
        ),
        "nft delete table ip loss",
    );
    assert_pings(broker.ibcmctl(format!("ping {address} -c 3")).job);
    assert!(BARE.run("nft list table ip loss").contains("packets 1 "));
    drop(loss);
    server.succeed();
    all_end(&broker);

    let (server, client) = idle_pair(&broker);
    drop(server);
    is_told(client);
    all_end(&broker);

    let (server, client) = idle_pair(&broker);
    client.kill();
    assert!(server.succeed().contains("server DISCONNECT EVENT"));
    all_end(&broker);

    // One peer's DREQ is answered by ib_cm while no broker runs, and the other peer sends none.
    let [(gone, first), (staying, second)] = [(); 2].map(|()| idle_pair(&broker));
    broker.kill();
    drop(gone);
    eventually("it ends", || connections(LINUX).len() == kernels[1].len() + 1);
    broker.start_again();
    [first, second].into_iter().for_each(is_told);
    staying.succeed();
    all_end(&broker);

    // Only the connection whose DREQ was lost is ended.
    let [(gone, first), (staying, second)] = [(); 2].map(|()| idle_pair(&broker));
    BARE.run("kill -STOP $(pidof ibcmd)");
    overflow_the_ring();
    drop(gone);
    eventually("it ends", || connections(LINUX).len() == kernels[1].len() + 1);
    BARE.run("kill -CONT $(pidof ibcmd)");
    broker.wait_for("ending the 1 connections");
    is_told(first);
    eventually("the other stays", || broker.rows(0).len() == 1);
    drop(staying);
    is_told(second);
    all_end(&broker);

    assert_eq!(connections(BARE), kernels[0]);
    assert_eq!(BARE.run("cat /sys/class/nvme/nvme0/state").trim(), "live");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_broker_leaves_the_class_free_only_where_rdma_core_would_load_ib_cm() {
    let _lists = BARE.change(
        "mkdir -p /etc/rdma/modules /etc/modprobe.d; printf '# ib_iser\\nib_umad\\nrdma_ucm\\n' >/etc/rdma/modules/rdma.conf",
        "rm -rf /etc/rdma/modules /etc/modprobe.d/ibcm.conf",
    );
    let is_beside = |broker: &Broker| {
        BARE.run(format!("{} ibcmctl status", broker.as_user(0))).contains("beside")
    };
    assert!(!is_beside(&Broker::start_with("--own-class")) && !is_beside(&Broker::start()));
    BARE.run("echo 'install ib_cm /bin/false' >/etc/modprobe.d/ibcm.conf");
    assert!(!is_beside(&Broker::start_with("")));
    // A blacklist entry does not stop ib_cm from being loaded as another module's dependency.
    BARE.run("echo 'blacklist ib_cm' >/etc/modprobe.d/ibcm.conf");

    let mut broker = Broker::start_with("");
    let _late = BARE.change(
        "modprobe veth; ip link add late type veth peer name other; ip link set late up; rdma link add rxe7 type rxe netdev late",
        "rdma link delete rxe7; ip link delete late",
    );
    broker.wait_for("rxe7:1 has come");
    let _kernel_cm = load_kernel_cm();
    BARE.run("ls -d /sys/class/infiniband/rxe{0,7}/ports/1/cm_tx_msgs");
    let (_server, address) = rping::server(LINUX.v4, 64);
    assert_pings(broker.ibcmctl(format!("ping {address} -c 3")).job);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn watch_draws_a_stock_rping_live_and_its_capture_agrees_with_the_bridges() {
    let _kernel_cm = load_kernel_cm();
    let [wire, ours, theirs] = ["wire", "bare", "linux"]
        .map(|it| shared(&format!("watch-{it}.pcap")).display().to_string());
    let filter = "udp port 4791 and udp[12:4] & 0xffffff = 1";
    let mut tcpdump = BRIDGE
        .start(format!("exec tcpdump -Z root -U --immediate-mode -i br0 -w {wire} '{filter}'"));
    tcpdump.wait_for("listening on");
    let mut watches = [(BARE, &ours), (LINUX, &theirs)].map(|(node, file)| {
        let mut watch = node.start(format!("exec ibcmctl watch --capture {file}"));
        watch.wait_for("watching rxe0:1");
        watch
    });
    let (rping, _) = start_rping();
    for watch in &mut watches {
        ["REQ", "REP", "RTU"].iter().for_each(|name| _ = watch.wait_for(name));
    }
    drop(rping);
    for mut watch in watches {
        watch.wait_for("DREP");
        watch.signal("INT");
        assert!(watch.succeed().contains("in 1 conversation"));
    }
    let mads = |file: &str| {
        let lines = BRIDGE.run(format!("ibcmctl --json decode {file} 2>/dev/null"));
        let without_time = |line: &str| {
            let mut mad: Value = serde_json::from_str(line).unwrap();
            mad.as_object_mut()
                .unwrap()
                .retain(|key, _| key != "frame" && !key.starts_with("time"));
            mad.to_string()
        };
        let mut mads: Vec<_> = lines.lines().map(without_time).collect();
        // The MADs are sorted, because the two ends' DREQs may cross.
        mads.sort();
        mads
    };
    assert!(mads(&wire).len() >= 5);
    assert_eq!([mads(&ours), mads(&theirs)], [mads(&wire), mads(&wire)]);
}
