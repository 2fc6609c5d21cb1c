//! perftest, qperf, libfabric and fio.

use serde_json::Value;

use super::{BOTH_ROLES, Listener, Pair, SOFT_IN_BOTH_ROLES, Side, assert_says, row};
use crate::harness::{BARE, LINUX, Node};

/// Has a guest drop every REQ until its comm ID is a second old. The servers of perftest and qperf
/// listen only while their client connects, and under emulation they would often be too late.
fn delay_requests_to(node: Node) -> impl Drop {
    // The offsets count bits from the UDP header.
    let (request, id) = ("udp dport 4791 @th,64,8 0x64 @th,352,16 0x10", "@th,416,32");
    let rules = format!(
        "add table ip late; add chain ip late in {{ type filter hook input priority 0; }}; \
         add set ip late seen {{ typeof {id}; flags dynamic; }}; \
         add set ip late young {{ typeof {id}; flags dynamic; timeout 1s; }}; \
         add rule ip late in {request} {id} != @seen add @seen {{ {id} }} add @young {{ {id} }}; \
         add rule ip late in {request} {id} @young drop"
    );
    node.change(format!("nft '{rules}'"), "nft delete table ip late")
}

/// The servers' outputs and the clients'.
fn perftest(program: &str, roles: [(Side, Side); 2]) -> [[String; 2]; 2] {
    let server = format!("{program} -R -F -p PORT -s 2048 -n 50");
    let client = format!("{server} SERVER");
    let _delay = delay_requests_to(LINUX);
    // On a very busy machine, any server can still lose that race.
    let attempt = |sides| {
        let [server, client] = Pair::new(&server, &client).start(sides);
        let (status, output) = client.finish();
        if output.contains("RDMA_CM_EVENT_REJECTED; error: 8.") {
            server.signal("TERM");
            println!("refused: {:?}", server.finish());
            return None;
        }
        assert_eq!(status, 0, "{output}");
        Some([server.succeed(), output])
    };
    roles.map(|sides| (0..3).find_map(|_| attempt(sides)).expect("it is always refused"))
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_send_bw_sends_every_message() {
    for output in perftest("ib_send_bw", BOTH_ROLES).concat() {
        assert_eq!(row(&output, &["rdma_cm", "QPs", ":"]), ["ON"]);
        assert_eq!(row(&output, &["2048"])[0], "50");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_read_lat_times_every_read() {
    for [_, client] in perftest("ib_read_lat", BOTH_ROLES) {
        assert_eq!(row(&client, &["rdma_cm", "QPs", ":"]), ["ON"]);
        assert_eq!(row(&client, &["2048"])[0], "50");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_write_bw_writes_on_four_queue_pairs() {
    for output in perftest("ib_write_bw -q 4", BOTH_ROLES).concat() {
        assert_eq!(output.matches("remote address:").count(), 4, "{output}");
        assert_eq!(row(&output, &["2048"])[0], "200");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ib_write_bw_runs_on_the_soft_device() {
    for output in perftest("ib_write_bw", SOFT_IN_BOTH_ROLES).concat() {
        assert_eq!(row(&output, &["2048"])[0], "50");
    }
}

/// qperf's server opens the library in a child process.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn qperf_counts_messages_at_both_ends() {
    let client = "qperf SERVER -lp PORT -cm1 -to 60 -t 1 -vvs -uu rc_lat quit";
    let _delays = [LINUX, BARE].map(delay_requests_to);
    let pair = Pair { server: "qperf -lp PORT", client, listener: Listener::Tcp };
    for [_, client] in pair.run_in_both_roles() {
        for count in ["loc_recv_msgs", "rem_recv_msgs"] {
            assert!(row(&client, &[count, "="])[0].parse::<u64>().unwrap() > 0, "{client}");
        }
    }
}

/// With `-c`, each end checks the data.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn fi_pingpong_verifies_its_data() {
    let program = "fi_pingpong -p verbs -e msg -c -S 1024 -I 10";
    let (server, client) = (&format!("{program} -B PORT"), &format!("{program} -P PORT SERVER"));
    for output in (Pair { server, client, listener: Listener::Tcp }).run_in_both_roles().flatten() {
        assert_eq!(row(&output, &["1k"])[..3], ["10", "=10", "20k"]);
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn fio_moves_every_block() {
    let fio = "fio --output-format=json --name=job --ioengine=rdma --port=PORT --bs=4k --size=64k";
    let server = format!("{fio} --rw=read --iodepth=16");
    let client = format!("{fio} --rw=write --hostname=SERVER --verb=send");
    for outputs in Pair::new(&server, &client).run_in_both_roles() {
        for (output, direction) in outputs.iter().zip(["read", "write"]) {
            assert_says(output, &["\"fio version\""]);
            let report = &output[output.find('{').unwrap()..=output.rfind('}').unwrap()];
            let job = &serde_json::from_str::<Value>(report).unwrap()["jobs"][0];
            assert_eq!(job["error"], 0);
            assert_eq!(job[direction]["io_bytes"], 64 * 1024);
        }
    }
}
