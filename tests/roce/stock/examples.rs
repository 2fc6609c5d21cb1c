//! rdma-core's own programs.

use super::{BOTH_ROLES, Listener, Pair, SOFT_IN_BOTH_ROLES, Side, assert_says, row};
use crate::harness::BARE;

/// With `-V`, the client compares what was written back with what was read.
fn assert_rping_verifies(flags: &str, roles: [(Side, Side); 2]) {
    let server = format!("rping -s -v -V -a 0.0.0.0 -p PORT -S 2000 {flags}");
    let client = format!("rping -c -v -V -a SERVER -p PORT -S 2000 -C 5 {flags}");
    for output in roles.into_iter().flat_map(|sides| Pair::new(&server, &client).run(sides)) {
        assert_eq!(output.matches("ping data: rdma-ping-").count(), 5, "{output}");
        assert!(!output.contains("mismatch"), "{output}");
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rping_verifies_its_data() {
    assert_rping_verifies("", BOTH_ROLES);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rping_moves_its_own_queue_pair() {
    assert_rping_verifies("-q", BOTH_ROLES);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rping_needs_no_broker() {
    assert_rping_verifies("", [(Side::Linux, Side::Alone), (Side::Alone, Side::Linux)]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rping_runs_on_the_soft_device() {
    assert_rping_verifies("", SOFT_IN_BOTH_ROLES);
}

fn assert_ucmatose_transfers(flags: &str, evidence: &[&str]) {
    let server = format!("ucmatose -p PORT -c 4 -C 5 {flags}");
    let client = format!("{server} -s SERVER");
    for [server, client] in Pair::new(&server, &client).run_in_both_roles() {
        assert_says(&server, &["\ndisconnected"]);
        for output in [server, client] {
            assert_says(&output, &["data transfers complete", "return status 0"]);
            assert_says(&output, evidence);
        }
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ucmatose_transfers_on_four_connections() {
    assert_ucmatose_transfers("", &[]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn ucmatose_disconnects_on_another_channel() {
    assert_ucmatose_transfers("-m", &["migrating to new event channel"]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn udaddy_gets_its_replies() {
    /// The only port that udaddy uses.
    const PORT: u16 = 7174;
    for (server, client) in BOTH_ROLES {
        let receiver = server.serve("udaddy -c 2 -C 5", Listener::Rdma, PORT);
        let sender = client.start(format!("udaddy -c 2 -C 5 -s {}", server.ip()));
        for output in [sender.succeed(), receiver.succeed()] {
            assert_says(&output, &["data transfers complete", "return status 0"]);
        }
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn mckey_hears_its_group() {
    for ((receiver, sender), group) in BOTH_ROLES.into_iter().zip(["239.1.3.1", "239.1.3.2"]) {
        // The sender does not wait for its sends, so that often only the first one leaves.
        let mut hearing = receiver.start(format!("mckey -m {group} -b {} -C 1", receiver.ip()));
        hearing.wait_for("joined dgid");
        let sending = sender.start(format!("mckey -m {group} -b {} -C 100 -s", sender.ip()));
        let joined = format!("joined dgid: ::ffff:{group} ");
        for output in [sending.succeed(), hearing.succeed()] {
            assert_says(&output, &[&joined, "data transfers complete", "return status 0"]);
        }
    }
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn an_unbound_mckey_joins_where_its_group_is_routed() {
    let mckey = "mckey -m 239.1.3.3 -C 0";
    for side in [Side::Linux, Side::Ours] {
        let (status, output) = side.start(mckey).finish();
        assert_ne!(status, 0);
        assert_says(&output, &["resolve addr failure: Network is unreachable"]);
    }
    let route = "239.1.3.3 dev eth0";
    let _route = BARE.change(format!("ip route add {route}"), format!("ip route del {route}"));
    assert_says(&Side::Ours.start(mckey).succeed(), &["joined dgid: ::ffff:239.1.3.3 "]);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rdma_client_and_rdma_server_exchange_a_message() {
    let pair = Pair::new("rdma_server -p PORT", "rdma_client -s SERVER -p PORT");
    for [server, client] in pair.run_in_both_roles() {
        assert_says(&server, &["rdma_server: end 0"]);
        assert_says(&client, &["rdma_client: end 0"]);
    }
}

/// The programs use RC, because rxe has no XRC.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn rdma_xclient_reaches_rdma_xserver() {
    let pair = Pair::new("rdma_xserver -p PORT", "rdma_xclient -s SERVER -p PORT");
    for [server, client] in pair.run_in_both_roles() {
        assert_says(&server, &["rdma_xserver: end 0"]);
        assert_says(&client, &["rdma_xclient: end 0"]);
    }
}

/// cmtime exits with success even after it prints a connection's failure, and its server never
/// ends.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn cmtime_makes_and_ends_twenty_connections() {
    let pair = Pair::new("cmtime -p PORT", "cmtime -s SERVER -p PORT -c 20");
    for sides in BOTH_ROLES {
        let [server, client] = pair.start(sides);
        let client = client.succeed();
        server.signal("TERM");
        for step in [&["connect", ":"], &["disconnect", ":"]] {
            assert!(row(&client, step)[1].parse::<f64>().unwrap() > 0.0, "{client}");
        }
        for output in [server.finish().1, client] {
            assert!(!output.contains("fail") && !output.contains("error"), "{output}");
        }
    }
}
