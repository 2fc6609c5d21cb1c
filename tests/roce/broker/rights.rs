//! What the broker refuses, and to whom.

use std::env;

use ibcm::cm::{EventKind, Id, Parameters};
use ibcm::datapath::{CompletionQueue, QueuePair};
use ibcm::mad::Qpn;
use ibcm::{QueueSizes, Stack};
use ibcm_tests::TIMEOUT;

use super::{assert_fails, ping_linux};
use crate::harness::{AS_NOBODY, BARE, Broker, LINUX, is_entered};

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn outsiders_low_ports_and_second_brokers_are_told_why_not() {
    let (broker, socket, folder) = (Broker::start(), Broker::SOCKET, Broker::FOLDER);
    let listen = |port| format!("ping --listen {}:{port}", BARE.v4);
    assert_fails(broker.ibcmctl(listen(1023)).job, "ports below 1024 are root");
    broker.ibcmctl_as(0, listen(1023)).job.wait_for("listening on");

    let (client, user) = (format!("ibcmctl {}", listen(1024)), broker.as_user(Broker::USER));
    assert_fails(BARE.start(format!("unshare --net {user} {client}")), "another network namespace");
    assert_fails(
        BARE.start(format!("IBCM_SOCKET={socket} {AS_NOBODY} {client}")),
        "join the group",
    );

    let second = |flags| BARE.start(format!("timeout 60 ibcmd --device {flags}"));
    assert_fails(second(format!("rxe0 --beside-kernel --socket {socket}")), "another ibcmd serves");
    assert_fails(second(format!("rxe0 --socket {folder}/second.sock")), "another process owns");
    broker.serve(listen(1024));
}

/// Offers a queue pair to a port of Linux's where nobody listens, and describes the answer.
fn offer(stack: &Stack, qpn: impl FnOnce(Qpn) -> Qpn) -> String {
    let channel = stack.event_channel();
    let id: Id = channel.create_id().unwrap();
    let next = || channel.next_event().unwrap().kind;
    id.resolve_address((LINUX.v4, 9), TIMEOUT).unwrap();
    assert!(matches!(next(), EventKind::AddressResolved));
    id.resolve_route(TIMEOUT).unwrap();
    assert!(matches!(next(), EventKind::RouteResolved));
    let (domain, sizes) = (id.domain().unwrap(), QueueSizes::default());
    let mut completions = CompletionQueue::<()>::new(domain.device(), sizes.completions()).unwrap();
    let own = QueuePair::new(&domain, &mut completions, &sizes).unwrap();
    let mut parameters = Parameters::default();
    parameters.qpn = Some(qpn(own.number()));
    id.connect(&parameters).unwrap();
    format!("{:?}", next())
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn another_users_queue_pair_is_refused_and_its_comm_ids_are_hidden() {
    const OWNER: u32 = 60_000;
    if is_entered() {
        let (stack, theirs) = (Stack::open().unwrap(), env::var("QPN").unwrap().parse().unwrap());
        let refusal = offer(&stack, |_| Qpn(theirs));
        assert!(refusal.contains("NoQueuePair"), "{refusal}");
        for answer in [offer(&stack, |own| own), offer(&stack, |_| Qpn(0xf_fff0))] {
            assert!(answer.contains("InvalidServiceId"), "{answer}");
        }
        return;
    }
    let broker = Broker::start();
    let (client, _server) = ping_linux(&broker, OWNER);
    let [owners, roots, strangers] = [OWNER, 0, Broker::USER].map(|uid| {
        let mut rows = broker.rows(uid).into_iter();
        rows.find(|row| row["kind"] == "connection" && row["process"]["pid"] == client.pid).unwrap()
    });
    assert!(owners["comm_ids"][0].is_u64() && owners["comm_ids"][1].is_u64(), "{owners}");
    assert_eq!(roots["comm_ids"], owners["comm_ids"]);
    assert_eq!(strangers["comm_ids"], serde_json::json!([null, null]));
    BARE.start_test(format!("QPN={} {}", owners["qpns"][0], broker.as_user(Broker::USER))).pass();
}
