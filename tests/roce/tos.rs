//! The host's default type of service, and the VLAN priority that follows from it.

use std::net::{IpAddr, Ipv4Addr};

use ibcm::Stack;
use ibcm_tests::options;

use crate::harness::{BARE, Broker, LINUX, eventually, here, is_entered};
use crate::ping::assert_dscp_26;
use crate::rping;

fn assert_rping_is_marked(wrapper: &str) {
    let (_server, address) = rping::server(LINUX.v4, 64);
    let line =
        format!("{wrapper} ibcmctl run rping -c -V -C 5 -a {} -p {}", LINUX.v4, address.port());
    assert_dscp_26([BARE.v4, LINUX.v4], || drop(BARE.run(line)));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stock_rping_is_marked_by_the_variable_or_else_by_the_broker() {
    assert_rping_is_marked("IBCM_TOS=104");
    let doctor = |wrapper: &str| BARE.run(format!("{wrapper} ibcmctl doctor | grep ' tos '"));
    let broker = Broker::start_with("--tos 0x68");
    assert_rping_is_marked(&broker.as_user(0));
    assert!(
        doctor(&broker.as_user(0)).contains("104 (DSCP 26) unless a program sets one, from ibcmd")
    );
    drop(broker);
    let broker = Broker::start_with("--tos 32");
    assert_rping_is_marked(&format!("IBCM_TOS=104 {}", broker.as_user(0)));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_kernels_own_default_is_read_from_configfs() {
    let folder = "/sys/kernel/config/rdma_cm/rxe0";
    let file = format!("{folder}/ports/1/default_roce_tos");
    let _set = LINUX.change(
        format!(
            "mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
            mkdir {folder} && echo 104 >{file}"
        ),
        format!("echo 0 >{file} && rmdir {folder}"),
    );
    let path = LINUX.run(format!("ibcmctl --beside-kernel --json path {}", BARE.v4));
    assert!(path.contains(r#""traffic_class":104"#), "{path}");
}

const ON_VLAN: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 21));

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn the_service_level_follows_egress_maps_lower_devices_and_mqprio() {
    if !is_entered() {
        let _modules = BARE.change(
            "modprobe -a 8021q sch_mqprio macvlan veth",
            "rdma link delete rxe8; ip link delete lower",
        );
        return BARE.start_test("").pass();
    }
    here("ip link add lower numtxqueues 8 type veth peer name other; ip link set lower up; ip link set other up
          ip link add link lower name tagged up type vlan id 7 egress-qos-map 2:3
          ip link add link tagged name upper up type macvlan");
    let routes = ibcm_host::addr::Routes::open().unwrap();
    let levels = || {
        ["lower", "tagged", "upper"].map(|name| routes.interface(name).unwrap().service_level(104))
    };
    assert_eq!(levels(), [0, 3, 3]);

    here(format!(
        "rdma link add rxe8 type rxe netdev lower; ip address add {ON_VLAN}/24 dev tagged"
    ));
    let (stack, marked) = (Stack::on("rxe8").unwrap(), options().type_of_service(104));
    let level = || stack.route((ON_VLAN, 9), &marked).map(|route| route.path().service_level).ok();
    eventually("the path has the VLAN's priority", || level() == Some(3));

    here(
        "tc qdisc add dev lower root mqprio num_tc 8 map 0 1 5 3 4 2 6 7 queues 1@0 1@1 1@2 1@3 1@4 1@5 1@6 1@7 hw 0",
    );
    assert_eq!(levels(), [5; 3]);
    eventually("the path has the traffic class", || level() == Some(5));
}
