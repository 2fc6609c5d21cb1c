//! A connection whose packets stop arriving.

use std::fs;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ibcm::datapath::WcStatus;
use ibcm::{Connection, Stack};
use ibcm_tests::{TIMEOUT, options};

use crate::harness::{BARE, LINUX, eventually, here, is_entered};
use crate::rping;

const RETRIES: u8 = 2;
/// This ACK timeout is rounded up to 537 ms, so the tries outlast a pause of a guest.
const ACK_TIMEOUT: Duration = Duration::from_millis(530);

fn hasty() -> ibcm::Options {
    options().retry_count(RETRIES).ack_timeout(ACK_TIMEOUT).no_keepalive()
}

fn resends() -> u64 {
    let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/completer_retry_err";
    fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

fn failure_of_a_send(connection: &Connection, length: usize) -> ibcm::Error {
    let error = connection.send_timeout(&vec![0; length], TIMEOUT).unwrap_err();
    assert!(error.failure().is_some() && !connection.is_open(), "{error}");
    error
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_silent_server_or_a_dead_link_fails_a_send_and_a_new_connect_works() {
    let (ours, theirs) = (IpAddr::from([198, 51, 100, 21]), IpAddr::from([198, 51, 100, 11]));
    if !is_entered() {
        // The test uses a VLAN, so that the lab's own shell connections are not cut.
        let _vlans = [(BARE, ours), (LINUX, theirs)].map(|(node, ip)| {
            let add = "ip link add vlan8 up link eth0 type vlan id 8";
            node.change(
                format!("{add} && ip address add {ip}/24 dev vlan8"),
                "ip link delete vlan8",
            )
        });
        return BARE.start_test("").pass();
    }
    let stack = Stack::open().unwrap();
    let connect = || {
        let (server, address) = rping::server(theirs, 64);
        eventually("there is a route", || stack.route(address, &hasty()).is_ok());
        let connection = stack.connect_with(address, &hasty()).unwrap();
        rping::ping(&connection, 64);
        (server, connection)
    };

    // As in a reboot, the server loses the connection and can tell nobody.
    let (server, connection) = connect();
    LINUX.run(format!("ip neighbour replace {ours} lladdr 02:00:00:00:00:99 dev vlan8"));
    drop(server);
    let (before, start) = (resends(), Instant::now());
    let error = failure_of_a_send(&connection, 16);
    assert_eq!(error.failure(), Some(WcStatus::RetriesExceeded));
    assert!(start.elapsed() >= ACK_TIMEOUT * RETRIES.into());
    assert_eq!(resends() - before, u64::from(RETRIES));
    LINUX.run(format!("ip neighbour delete {ours} dev vlan8"));

    let (_server, connection) = connect();
    here("ip link set vlan8 down");
    failure_of_a_send(&connection, 16);
    drop(connection);
    // If the DREQ had reached rxe while the link was down, QP1 would have gone into error.
    eventually("the DREQ is dropped", || stack.counters().unsent > 0);
    here("ip link set vlan8 up");
    drop(connect());
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_transfer_that_a_linux_listeners_mtu_cannot_carry_names_the_mtu() {
    if !is_entered() {
        let _jumbo = BARE.change("ip link set eth0 mtu 4200", "ip link set eth0 mtu 1500");
        return BARE.start_test("").pass();
    }
    let (_server, address) = rping::server(LINUX.v4, 64);
    let connection = Stack::open().unwrap().connect_with(address, &hasty()).unwrap();
    assert_eq!(connection.path().mtu.bytes(), Some(4096));
    rping::ping(&connection, 64);
    let error = failure_of_a_send(&connection, 4096);
    assert!(error.to_string().contains("lacks our MTU"), "{error}");
}
