//! Clients and the broker are killed.

use super::{assert_fails, fresh_address, ping_linux};
use crate::harness::{BARE, Broker, LINUX, eventually};
use crate::{idler, rping};

/// rping has no timeout, and reports a disconnect only for a DREQ or its own close.
#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn linux_hears_of_a_killed_client_or_server_and_the_port_is_free() {
    let broker = Broker::start();
    let (client, mut server) = ping_linux(&broker, Broker::USER);
    client.kill();
    server.wait_for("server DISCONNECT EVENT");

    let address = fresh_address();
    let server = broker.serve(format!("ping --listen {address}"));
    let mut client = LINUX.start(idler::staying(address));
    client.wait_for("connected");
    server.kill();
    let _successor = broker.serve(format!("ping --listen {address}"));
    client.wait_for("RDMA_CM_EVENT_DISCONNECTED");
    rping::client(address, "-C 3").succeed();
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn a_stream_loses_no_byte_while_the_broker_is_killed_and_started_again() {
    let (mut broker, address, folder) = (Broker::start(), fresh_address(), Broker::FOLDER);
    let receiver = broker.serve(format!("listen {address} >{folder}/received"));
    let numbers = format!(
        "for ((n = 0; ; n += 1000)); do [[ -e {folder}/stop ]] && break; \
         seq $n $((n + 999)); sleep 0.05; done | tee {folder}/sent"
    );
    let sender = broker.ibcmctl(format!("connect {address} < <({numbers})"));
    let received = || BARE.run(format!("stat -c %s {folder}/received")).trim().parse::<u64>();
    let flows = || {
        let before = received().unwrap();
        eventually("the stream flows", || received().unwrap() > before + 20_000);
    };
    flows();
    broker.kill();
    flows();
    broker.start_again();
    flows();
    let established = || broker.rows(0).iter().filter(|row| row["state"] == "established").count();
    assert_eq!(established(), 2);
    BARE.run(format!("touch {folder}/stop"));
    sender.job.succeed();
    receiver.job.succeed();
    BARE.run(format!("cmp {folder}/sent {folder}/received"));
    eventually("the connection is closed", || established() == 0);
}

#[test]
#[ignore = "needs the RoCE lab: run tests/lab/run"]
fn claims_outlive_the_broker_for_as_long_as_their_processes_live() {
    let (mut broker, awake, asleep) = (Broker::start(), fresh_address(), fresh_address());
    let _listener = broker.serve(format!("ping --listen {awake}"));
    let sleeper = broker.serve(format!("ping --listen {asleep}"));
    let (victim, mut victims_peer) = ping_linux(&broker, Broker::USER);
    let (survivor, mut survivors_peer) = ping_linux(&broker, Broker::USER);
    sleeper.signal("STOP");
    broker.kill();
    victim.kill();
    broker.start_again();

    victims_peer.wait_for("server DISCONNECT EVENT");
    rping::client(awake, "-C 3").succeed();
    survivor.signal("INT");
    assert!(survivor.job.succeed().contains("ping statistics"));
    survivors_peer.wait_for("server DISCONNECT EVENT");

    assert_fails(broker.ibcmctl(format!("ping --listen {asleep}")).job, "in use");
    let dropped = broker.count("owner_absent");
    let patient = rping::client(asleep, "-C 3");
    eventually("its request is dropped", || broker.count("owner_absent") > dropped);
    sleeper.signal("CONT");
    patient.succeed();
}
