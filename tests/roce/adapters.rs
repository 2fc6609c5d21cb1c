//! What matters on real adapters, as far as rxe shows it.

use std::{env, fs};

use ibcm::cm::{EventKind, Parameters};
use ibcm::datapath::{CompletionQueue, Device, QueuePair};
use ibcm::{QueueSizes, Stack};
use ibcm_tests::opened_files::OpenedFiles;
use ibcm_tests::{TIMEOUT, both, options};

use crate::changes::{ADD_DEVICE, SPARE, spare_interfaces};
use crate::harness::{
    BARE, Broker, LINUX, RXE, SOFT, compile, eventually, fresh_port, here, is_entered,
};

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_selftest_passes_on_rxe_alone_through_the_broker_and_against_a_second_host() {
    let assert_passed = |report: String| {
        assert!(
            report.contains("device   rxe0") && report.contains("8 passed, 0 skipped"),
            "{report}"
        );
    };
    // The link-layer multicast addresses are left out, because rxe never removes one, whoever has
    // attached to it.
    let state = || {
        BARE.run(
            "ip -br address; ip -4 maddress; ip -6 maddress; rdma resource show; ls /sys/module",
        )
    };
    let before = state();
    assert_passed(RXE.ibcmctl("selftest").succeed());
    assert_eq!(state(), before);

    let port = fresh_port();
    let server = SOFT.serve(format!("selftest --listen 0.0.0.0:{port}"));
    assert_passed(RXE.ibcmctl(format!("selftest {}:{port}", SOFT.ip)).succeed());
    server.succeed();
    assert_passed(Broker::start().ibcmctl("selftest").job.succeed());
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_thousand_connects_open_no_file_of_the_real_sysfs_after_the_first() {
    BARE.enter(|| {
        let (stack, options) = (Stack::open().unwrap(), options().pool(4));
        let listener = stack.listen_with((BARE.v4, 0), &options).unwrap();
        let address = listener.local_address();
        let connect = || {
            both(|| stack.connect_with(address, &options).unwrap(), || listener.accept().unwrap())
        };
        connect();
        let opened = OpenedFiles::under(&["/sys/class/infiniband/rxe0", "/sys/class/net/eth0"]);
        (1..1000).for_each(|_| drop(connect()));
        assert_eq!(opened.take(), [""; 0]);
        stack.ports();
        assert!(opened.take().contains(&"state".into()));
    });
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_port_that_comes_later_is_in_the_captures_of_the_broker_and_of_its_client() {
    if !is_entered() {
        let (_spare, broker) =
            (spare_interfaces(), Broker::start_with("--capture /run/broker-test/all.pcap"));
        let capture = format!("{}/own.pcap", Broker::FOLDER);
        BARE.start_test(format!("IBCM_CAPTURE={capture} {}", broker.as_user(0))).pass();
        for file in [&capture, "/run/broker-test/all.pcap"] {
            let ladder = BARE.run(format!("ibcmctl decode {file}"));
            assert!(ladder.contains(&SPARE.to_string()) && ladder.contains(" RTU "), "{ladder}");
        }
        return;
    }
    let stack = Stack::open().unwrap();
    let listener = stack.listen("0.0.0.0:0").unwrap();
    here(ADD_DEVICE);
    let address = (SPARE, listener.local_address().port());
    eventually("the port is served", || stack.route(address, &options()).is_ok());
    both(|| stack.connect_with(address, &options()).unwrap(), || listener.accept().unwrap());
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn requests_for_queue_pairs_in_reset_share_listings_that_the_serving_thread_does_not_make() {
    const REQUESTS: usize = 50;
    if !is_entered() {
        let (broker, tracing) = (Broker::start(), "/sys/kernel/tracing");
        let _probe = BARE.change(
            format!("mount -t tracefs none {tracing} && cd {tracing} && echo p:listing nldev_res_get_qp_dumpit >kprobe_events && echo 1 >events/kprobes/enable"),
            format!("cd {tracing}; echo 0 >events/kprobes/enable; : >kprobe_events; : >trace; cd /; umount {tracing}"),
        );
        BARE.start_test(broker.as_user(Broker::USER)).pass();
        let calls = BARE.run(format!("grep listing: {tracing}/trace"));
        assert!(calls.lines().all(|line| line.contains("ibcm-worker")), "{calls}");
        // The kernel is called for each page of a listing, and once more for its end.
        assert!(calls.lines().count() < REQUESTS, "{calls}");
        return;
    }
    let (stack, sizes) = (Stack::open().unwrap(), QueueSizes::default().sends(1).receives(1));
    let channel = stack.event_channel();
    let next = || channel.next_event_timeout(TIMEOUT).unwrap().unwrap().kind;
    let prepare = |_| {
        let id = channel.create_id().unwrap();
        id.resolve_address((LINUX.v4, 9), TIMEOUT).map(|()| next()).unwrap();
        id.resolve_route(TIMEOUT).map(|()| next()).unwrap();
        id.configure(|options| options.early_resends = false).unwrap();
        let domain = id.domain().unwrap();
        let mut completions =
            CompletionQueue::<()>::new(domain.device(), sizes.completions()).unwrap();
        (id, QueuePair::new(&domain, &mut completions, &sizes).unwrap(), completions)
    };
    let all: Vec<_> = (0..REQUESTS).map(prepare).collect();
    for (id, queue_pair, _) in &all {
        let mut parameters = Parameters::default();
        parameters.qpn = Some(queue_pair.number());
        id.connect(&parameters).unwrap();
    }
    for _ in 0..REQUESTS {
        let event = next();
        assert!(
            matches!(event, EventKind::Rejected(_))
                && format!("{event:?}").contains("InvalidServiceId"),
            "{event:?}"
        );
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn only_a_kernel_that_does_not_copy_on_fork_has_registered_pages_kept_from_children() {
    let old_kernel = compile("old_kernel", "-shared -fPIC");
    if !is_entered() {
        BARE.start_test("").pass();
        return BARE.start_test(format!("LD_PRELOAD={old_kernel}")).pass();
    }
    let _buffer =
        Device::open_verbs(RXE.name).unwrap().create_domain().unwrap().buffer(1 << 20).unwrap();
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let is_anonymous_and_kept = |flags: &str| {
        flags.starts_with("VmFlags:") && flags.contains(" dc") && !flags.contains(" sh")
    };
    assert_eq!(maps.lines().any(is_anonymous_and_kept), env::var_os("LD_PRELOAD").is_some());
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn each_server_of_ibcmctl_ends_when_its_device_is_removed() {
    let _spare = spare_interfaces();
    for server in ["ping", "bench connect", "bench latency"] {
        BARE.run(ADD_DEVICE);
        let mut server = BARE.start(format!("ibcmctl {server} --listen {SPARE}:7471"));
        server.wait_for("listening on");
        BARE.run("rdma link delete rxe5");
        let (status, said) = server.finish();
        assert_eq!((status, said.matches("the device has been removed").count()), (1, 1), "{said}");
    }
}
