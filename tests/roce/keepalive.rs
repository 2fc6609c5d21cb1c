//! Keepalive needs nothing of a stock program, and finds out when its host is gone.

use std::time::Duration;

use ibcm::datapath::WcStatus;
use ibcm::{ErrorKind, Stack};
use ibcm_tests::options;

use crate::harness::{BARE, Device, LINUX, RXE, SOFT, eventually};
use crate::rping;

const INTERVAL: Duration = Duration::from_secs(1);
/// An ACK timeout that the wire can carry exactly: 4.096 us times 2 to the 17th.
const ACK_TIMEOUT: Duration = Duration::from_micros(536_870);
const RETRIES: u8 = 3;

fn acks_from_linux() -> u64 {
    let counter = "/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts";
    LINUX.run(format!("cat {counter}")).trim().parse().unwrap()
}

fn cut_off_linux() -> impl Drop {
    let rules = "add table ip cut; add chain ip cut in { type filter hook input priority 0; }; \
        add rule ip cut in udp dport 4791 drop";
    LINUX.change(format!("nft '{rules}'"), "nft delete table ip cut")
}

fn idle_and_then_cut_off(device: Device) {
    let (_server, address) = rping::server(LINUX.v4, 64);
    let options = options().keepalive(INTERVAL).ack_timeout(ACK_TIMEOUT).retry_count(RETRIES);
    let connection = Stack::on(device.name).unwrap().connect_with(address, &options).unwrap();
    rping::ping(&connection, 64);
    let before = acks_from_linux();
    eventually("Linux has answered four probes", || acks_from_linux() >= before + 4);
    assert_eq!(connection.wait_ended(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
    rping::ping(&connection, 64);

    let _cut = cut_off_linux();
    // A device may take up to four times its ACK timeout.
    let bound = 4 * INTERVAL + 4 * ACK_TIMEOUT * (u32::from(RETRIES) + 1);
    let cause = connection.wait_ended(bound).unwrap_err();
    assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded), "{cause}");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_idle_rxe_connection_to_rping_stays_up_until_linux_is_cut_off() {
    BARE.enter(|| idle_and_then_cut_off(RXE));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_idle_soft_connection_to_rping_stays_up_until_linux_is_cut_off() {
    idle_and_then_cut_off(SOFT);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_default_connection_to_rping_learns_within_30_s_that_linux_is_cut_off() {
    BARE.enter(|| {
        let (_server, address) = rping::server(LINUX.v4, 64);
        let connection = Stack::on(RXE.name).unwrap().connect(address).unwrap();
        rping::ping(&connection, 64);
        let _cut = cut_off_linux();
        let cause = connection.wait_ended(Duration::from_secs(30)).unwrap_err();
        assert_eq!(cause.failure(), Some(WcStatus::RetriesExceeded), "{cause}");
    });
}
