//! `ibcmctl connect` and `listen` deliver every byte, in bounded memory.

use crate::harness::{BRIDGE, RXE, SOFT, fresh_port};

const MIB: usize = 1 << 20;

/// `ibcmctl` in an address space that cannot hold the stream. Each further arena of glibc's
/// would reserve more than that.
const CONFINED: &str = "MALLOC_ARENA_MAX=1 prlimit --as=$((48 << 20)) ibcmctl";

/// A bash process substitution that gives `length` bytes in which no stretch repeats.
fn numbers(first: u32, length: usize) -> String {
    format!("<(head -c {length} <(seq {first} inf))")
}

/// Sends between two soft devices on the lab's loopback, and on through `reader`.
fn send_over_loopback(length: usize, reader: &str) {
    let (data, address) = (numbers(1, length), format!("127.0.0.2:{} -w 120", fresh_port()));
    let listen = format!("{CONFINED} --device soft:127.0.0.2 listen {address}");
    let mut server = BRIDGE.start(format!("{listen} | {reader} | cmp - {data}"));
    server.wait_for("listening on");
    BRIDGE.run(format!("{CONFINED} --device soft:127.0.0.3 connect {address} < {data}"));
    server.succeed();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_gibibyte_arrives_in_constant_memory() {
    send_over_loopback(1024 * MIB, "cat");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stream_arrives_with_two_percent_of_packets_lost() {
    let rules = "add table ip loss; add chain ip loss in { type filter hook input priority 0; }; \
        add rule ip loss in udp dport 4791 numgen random mod 100 < 2 counter drop";
    let _loss = BRIDGE.change(format!("nft '{rules}'"), "nft delete table ip loss");
    send_over_loopback(100 * MIB, "cat");
    let table = BRIDGE.run("nft list table ip loss");
    let bytes = table.split_whitespace().skip_while(|&word| word != "bytes").nth(1);
    let dropped: usize = bytes.unwrap().parse().unwrap();
    assert!(dropped > MIB / 2, "only {dropped} bytes were dropped");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stream_outlasts_a_reader_that_pauses_for_30_seconds() {
    send_over_loopback(128 * MIB, "{ head -c 1M && sleep 30 && cat; }");
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn streams_cross_between_rxe_and_soft_both_ways() {
    let (up, down) = (numbers(1, 16 * MIB), numbers(5_000_000, 16 * MIB));
    for (client, server) in [(RXE, SOFT), (SOFT, RXE)] {
        let address = format!("{}:{}", server.ip, fresh_port());
        let server = server.serve(format!("listen {address} < {down} | cmp - {up}"));
        client.ibcmctl(format!("connect {address} < {up} | cmp - {down}")).succeed();
        server.succeed();
    }
}
