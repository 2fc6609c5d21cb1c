//! Asking again in our own class version. One manager plays the peer's kernel, and one its ibcm.

use std::time::Duration;

use ibcm_cm_core::Versions;
use ibcm_mad::CommId;
use ibcm_mad::cm::{Answered, Reject};

use super::*;

fn ask(client: &mut Host, versions: Versions, is_early: bool) -> IdKey {
    let id = client.resolved(SERVICE, |options| options.early_resends = is_early);
    client.cm.set_versions(id, versions);
    client.cm.connect(client.now, id, &params(1, b"")).unwrap();
    id
}

fn one(host: &mut Host, version: u8, name: &str) -> CmMad {
    let [mad] = &host.sent()[..] else { panic!("not one {name}") };
    assert_eq!((mad.class_version, mad.message.name()), (version, name));
    mad.clone()
}

/// A client that the kernel has refused, its ID, and its second REQ.
fn refused(is_early: bool) -> (Host, IdKey, CmMad) {
    let (mut client, mut kernel) = pair();
    let id = ask(&mut client, Versions::Both, is_early);
    kernel.gets(&one(&mut client, 2, "REQ"));
    client.gets(&one(&mut kernel, 2, "REJ"));
    assert_eq!(client.events(), "");
    let second = one(&mut client, 0x42, "REQ");
    (client, id, second)
}

fn listening(backlog: usize) -> Host {
    let mut server = Host::new();
    server.listen(SERVICE, backlog);
    server
}

#[test]
fn a_listener_beside_the_kernel_is_found_and_every_message_has_its_version() {
    let ((mut client, ours, request), mut server) = (refused(true), listening(0));
    server.gets(&request);
    let (theirs, _) = server.event();
    server.accept(theirs).unwrap();
    client.gets(&one(&mut server, 0x42, "REP"));
    client.cm.establish(client.now, ours).unwrap();
    server.gets(&one(&mut client, 0x42, "RTU"));
    assert_eq!(server.cm.next_deadline(), None, "no MRA is left to send");
    server.cm.disconnect(server.now, theirs).unwrap();
    client.gets(&one(&mut server, 0x42, "DREQ"));
    client.cm.disconnect(client.now, ours).unwrap();
    server.gets(&one(&mut client, 0x42, "DREP"));
    assert_eq!(server.events(), "Established, Disconnected");
}

#[test]
fn after_silence_the_first_refusal_stands_and_a_late_rep_is_rejected() {
    for is_early in [false, true] {
        let ((mut client, _, request), mut server) = (refused(is_early), listening(0));
        let start = client.now;
        for _ in 0..4 {
            client.waits();
            assert_eq!(one(&mut client, 0x42, "REQ"), request);
        }
        client.waits();
        assert_eq!(client.events(), "Rejected 8");
        // Jitter adds up to an eighth.
        assert!((client.now - start) * 9 / 8 <= Duration::from_millis(250));

        server.gets(&request);
        let (theirs, _) = server.event();
        server.accept(theirs).unwrap();
        assert_eq!([server.talks(&mut client), server.events()], ["REP, REJ 4", "Rejected 4"]);
    }
}

#[test]
fn only_rej_31_gives_way_to_the_first_refusal() {
    for (reason, reported) in [(31, 8), (8, 8), (28, 28)] {
        let (mut client, _, request) = refused(true);
        let id = request.message.comm_ids()[0].unwrap();
        let reject = Reject::new(CommId(0), id, Answered::Request, RejectReason::from(reason));
        client.gets(&CmMad { message: Message::Reject(reject), ..request });
        assert_eq!((client.events(), client.sent()), (format!("Rejected {reported}"), vec![]));
    }
}

#[test]
fn a_slow_listener_sends_mra_after_50_ms_and_the_client_then_waits() {
    for is_early in [false, true] {
        let ((mut client, _, request), mut server) = (refused(is_early), listening(0));
        let start = server.now;
        server.gets(&request);
        server.waits();
        assert_eq!(server.now - start, Duration::from_millis(50));
        client.gets(&one(&mut server, 0x42, "MRA"));
        assert_eq!((client.sent(), server.cm.next_deadline()), (vec![], None));
        while client.now < start + Duration::from_secs(30) {
            client.waits();
        }
        let (theirs, _) = server.event();
        server.accept(theirs).unwrap();
        client.gets(&one(&mut server, 0x42, "REP"));
        assert_eq!(client.events(), "ConnectResponse");
    }
}

#[test]
fn a_request_that_finds_no_room_gets_an_mra_and_comes_again_at_the_usual_interval() {
    let ((mut client, _, request), mut server, mut other) =
        (refused(false), listening(1), Host::new());
    other.connect(SERVICE);
    other.talks(&mut server);
    server.gets(&request);
    client.gets(&one(&mut server, 0x42, "MRA"));
    let start = client.now;
    client.waits();
    assert!((4..6).contains(&(client.now - start).as_secs()));
    assert_eq!((one(&mut client, 0x42, "REQ"), client.events()), (request, "".into()));
}

#[test]
fn a_client_that_reads_no_standard_answer_never_asks_in_that_version() {
    let mut client = Host::new();
    let (id, start) = (ask(&mut client, Versions::BesideKernel, false), client.now);
    while client.cm.next_deadline().is_some() {
        one(&mut client, 0x42, "REQ");
        client.waits();
    }
    assert!(
        client.cm.has_skipped_standard_version(id) && client.now > start + Duration::from_secs(60)
    );
    assert_eq!(client.events(), "Unreachable");
}

#[test]
fn a_request_in_our_version_makes_no_connection_of_the_kernels_stale() {
    let (_kernel, _, mut server, _) = connected();
    let (.., request) = refused(true);
    server.gets(&request);
    assert_eq!((server.sent(), server.events()), (vec![], "ConnectRequest".into()));
}

#[test]
fn missed_answers_end_the_standard_connections_in_any_state_and_no_others() {
    let (mut client, _, mut server, _) = accepted();
    client.cm.end_standard_connections(client.now, PortId(0));
    assert_eq!(
        [client.talks(&mut server), client.events(), server.events()],
        ["REJ 4", "Unreachable", "Rejected 4"]
    );

    let (mut client, _, mut server, _) = connected();
    client.cm.end_standard_connections(client.now, PortId(1));
    assert_eq!(client.sent(), []);
    client.cm.end_standard_connections(client.now, PortId(0));
    assert_eq!([client.talks(&mut server), server.events()], ["DREQ", "Disconnected"]);

    let (mut client, ..) = refused(true);
    client.cm.end_standard_connections(client.now, PortId(0));
    assert_eq!(client.sent(), []);
}
