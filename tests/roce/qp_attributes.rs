//! Our queue pair gets the attributes that Linux gives its own in the same role.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use ibcm::{Connection, Options, Stack};
use ibcm_tests::{TIMEOUT, options};

use crate::harness::{Device, Job, LINUX, RXE, SOFT, compile, fresh_port};

/// One end's responder resources, initiator depth, retry count and RNR retry count.
type Parameters = [u8; 4];

/// The client's and the server's parameters. In the last two cases, reads go one way only. Each
/// depth is 0 or a power of two, because rxe would round it up.
const CASES: [(Parameters, Parameters); 3] =
    [([16, 4, 6, 4], [2, 8, 1, 2]), ([4, 0, 2, 7], [0, 4, 5, 0]), ([0, 8, 0, 1], [8, 0, 7, 6])];

/// The rights for RDMA FLUSH, which rxe has and the soft device does not.
const FLUSH_ACCESS: u32 = 0x300;

/// A queue pair's attributes, by their names in `ibv_qp_attr`.
type Attributes = BTreeMap<String, u32>;

fn linux(role: &str, server: SocketAddr, parameters: Parameters) -> Job {
    let parameters = parameters.map(|value| value.to_string()).join(" ");
    let address = format!("{} {}", server.ip(), server.port());
    let mut job = LINUX.start(format!("{} {role} {address} {parameters}", program()));
    job.wait_for("ready");
    job
}

fn program() -> String {
    compile("qp_attributes", "-lrdmacm -libverbs")
}

fn reported(linux: &mut Job) -> Attributes {
    let line = linux.wait_for("qp_state=");
    let pairs = line.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

fn options_for([serves, asks, retries, rnr_retries]: Parameters) -> Options {
    let depths = options().responder_resources(serves).initiator_depth(asks);
    depths.retry_count(retries).rnr_retry_count(rnr_retries).rnr_delay(Duration::from_millis(655))
}

fn ours(connection: &Connection) -> Attributes {
    let qp = connection.qp_attributes().unwrap();
    let address = qp.address.unwrap();
    let values = [
        ("qp_state", qp.state.unwrap().into()),
        ("port_num", qp.port.unwrap().into()),
        ("pkey_index", qp.pkey_index.unwrap().into()),
        ("qp_access_flags", qp.access.unwrap().bits()),
        ("path_mtu", u8::from(qp.mtu.unwrap()).into()),
        ("max_dest_rd_atomic", qp.responder_resources.unwrap().into()),
        ("max_rd_atomic", qp.initiator_depth.unwrap().into()),
        ("min_rnr_timer", qp.rnr_timer.unwrap().code().into()),
        ("timeout", qp.ack_timeout.unwrap().exponent().into()),
        ("retry_cnt", qp.retry_count.unwrap().into()),
        ("rnr_retry", qp.rnr_retry_count.unwrap().into()),
        ("ah_attr.sl", address.service_level.into()),
        ("ah_attr.grh.hop_limit", address.global.unwrap().hop_limit.into()),
        ("ah_attr.grh.traffic_class", address.global.unwrap().traffic_class.into()),
        ("rq_psn", qp.receive_psn.unwrap().0),
        ("sq_psn", qp.send_psn.unwrap().0),
    ];
    values.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

/// Checks that the PSNs, which are random, pair up, and gives the rest.
fn without_psns(mut ends: [Attributes; 2]) -> [Attributes; 2] {
    for (from, to) in [(0, 1), (1, 0)] {
        assert_eq!(ends[from].remove("sq_psn").unwrap(), ends[to].remove("rq_psn").unwrap());
    }
    ends
}

fn match_linux(device: Device) {
    let stack = Stack::on(device.name).unwrap();
    for (client, server) in CASES {
        let address = SocketAddr::new(LINUX.v4, fresh_port());
        let mut accepting = linux("accept", address, server);
        let mut connecting = linux("connect", address, client);
        let reference = without_psns([reported(&mut connecting), reported(&mut accepting)]);

        let with_ours_at = |end: usize| {
            let mut expected = reference.clone();
            if device.name == SOFT.name {
                *expected[end].get_mut("qp_access_flags").unwrap() &= !FLUSH_ACCESS;
            }
            expected
        };

        let address = SocketAddr::new(LINUX.v4, fresh_port());
        let mut accepting = linux("accept", address, server);
        let connection = stack.connect_with(address, &options_for(client)).unwrap();
        let ends = without_psns([ours(&connection), reported(&mut accepting)]);
        assert_eq!(ends, with_ours_at(0), "as client, with {client:?} and {server:?}");

        let address = SocketAddr::new(device.ip, fresh_port());
        let listener = stack.listen_with(address, &options_for(server)).unwrap();
        let mut connecting = linux("connect", address, client);
        let connection = listener.accept_timeout(TIMEOUT).unwrap();
        let ends = without_psns([reported(&mut connecting), ours(&connection)]);
        assert_eq!(ends, with_ours_at(1), "as server, with {client:?} and {server:?}");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn they_match_linux_on_rxe() {
    program();
    RXE.node.enter(|| match_linux(RXE));
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn they_match_linux_on_soft() {
    SOFT.node.enter(|| match_linux(SOFT));
}
