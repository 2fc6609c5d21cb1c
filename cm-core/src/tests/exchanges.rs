//! Exchanges of several packets: loss, repetition, restarts and timers.

use std::collections::HashSet;

use ibcm_mad::cm::Mra;
use ibcm_mad::{Psn, QpState};

use super::*;

#[test]
fn every_message_is_lost_once_while_the_numbers_wrap() {
    let mut client = Side::new(CLIENT, SERVER, CountingChoices::below_wrap(2));
    let mut server = Side::new(SERVER, CLIENT, CountingChoices::below_wrap(1));
    let mut numbers = Vec::new();
    for _ in 0..3 {
        client.connect();
        let request = client.sends("REQ");
        client.waits();
        assert_eq!(client.sends("REQ"), request);
        server.gets(&request);
        server.accept();
        server.sends("REP");
        server.waits();
        server.delivers_to(&mut client, "REP");
        client.confirm();
        client.sends("RTU");
        server.waits();
        server.delivers_to(&mut client, "REP");
        client.delivers_to(&mut server, "RTU");
        let psn = server.cm.qp_attributes(server.id, QpState::ReadyToSend).unwrap().send_psn;
        numbers.push((client.id.0, server.id.0, psn.unwrap(), request.transaction_id));

        client.disconnect();
        client.sends("DREQ");
        client.waits();
        client.delivers_to(&mut server, "DREQ");
        server.disconnect();
        server.sends("DREP");
        client.waits();
        client.delivers_to(&mut server, "DREQ");
        server.delivers_to(&mut client, "DREP");
        assert_eq!((client.waits(), server.waits()), (time(17), time(17)));
        assert_eq!(client.output(), "Replied, Disconnected, TimeWaitOver");
        assert_eq!(server.output(), "Established, DisconnectRequested, TimeWaitOver");
    }
    let last = u32::MAX;
    let expected = [
        (last - 1, last, Psn(0xff_fffe), 0xffff_fffe),
        (last, 1, Psn(0xff_ffff), 0),
        (1, 2, Psn(0), 2),
    ];
    assert_eq!(numbers, expected);
}

#[test]
fn a_comm_id_in_use_is_skipped() {
    let (mut client, _) = side_in(State::Established);
    client.cm.choices = Box::new(counting(0x100));
    client.connect();
    assert_eq!(client.id, CommId(0x101));
}

#[test]
fn jitter_only_lengthens_and_by_an_eighth_at_most() {
    let mut client = Side::new(CLIENT, SERVER, RandomChoices::from_seed([1; 32]));
    client.connect();
    let waits: HashSet<_> = (0..16).map(|_| client.waits()).collect();
    let interval = time(20) + time(17);
    assert_eq!(waits.len(), 16);
    assert!(waits.iter().all(|wait| (interval..=interval * 9 / 8).contains(wait)));
}

#[test]
fn a_repeated_req_draws_mra_until_it_is_accepted_and_then_the_rep() {
    let (mut client, mut server) = pair();
    client.connect();
    let request = client.sends("REQ");
    server.gets(&request);
    assert_eq!(server.output(), "");
    for _ in 0..2 {
        server.gets(&request);
        server.delivers_to(&mut client, "MRA REQ");
        assert_eq!(client.waits(), time(24) + time(17));
    }
    server.accept();
    server.gets(&request);
    assert_eq!((server.output().as_str(), server.cm.connection_count()), ("REP, REP", 1));
    assert_eq!(client.cm.counters().dropped(Dropped::Duplicate), 1);
}

#[test]
fn a_repeated_rep_draws_mra_which_lengthens_the_wait() {
    let (mut client, mut server) = side_in(State::ReplyReceived);
    server.waits();
    server.delivers_to(&mut client, "REP");
    client.delivers_to(&mut server, "MRA REP");
    assert_eq!(server.waits(), time(24) + time(17));
}

#[test]
fn no_time_that_a_peer_names_is_under_a_millisecond_or_over_minutes() {
    let sane = Duration::from_millis(1)..=2 * time(24);
    for extreme in [0, 31].map(Timeout::from_exponent) {
        let (mut client, mut server) = pair();
        client.link.path.packet_lifetime = extreme;
        client.link.port.ack_delay = extreme;
        let proposal = ReqParams { cm_timeout: extreme, ..proposal() };
        client.id = client.cm.connect(client.now, client.link, &proposal);
        client.delivers_to(&mut server, "REQ");
        server.accept();
        server.delivers_to(&mut client, "REP");
        assert!(sane.contains(&server.waits()), "REP, {extreme:?}");

        server.delivers_to(&mut client, "REP");
        let mad = client.sends("MRA REP");
        let Message::Mra(mra) = mad.message else { panic!() };
        let message = Message::Mra(Mra { service_timeout: extreme, ..mra });
        server.gets(&CmMad { message, ..mad });
        assert!(sane.contains(&server.waits()), "MRA, {extreme:?}");

        server.release();
        assert!(sane.contains(&server.waits()), "time-wait, {extreme:?}");
    }
}

#[test]
fn a_requester_that_gives_up_is_found_by_its_guid() {
    for state in [State::RequestReceived, State::ReplySent] {
        let (mut server, mut client) = side_in(state);
        client.release();
        client.delivers_to(&mut server, "REJ 4 other");
        assert_eq!((server.output().as_str(), server.state()), ("Rejected 4", State::Idle));
    }
}

#[test]
fn a_rep_that_may_be_stale_is_rejected_with_our_guid() {
    let (mut client, mut server) = side_in(State::ReplyReceived);
    client.cm.end_stale(client.now, client.id);
    let mad = client.cm.poll_transmit().unwrap().mad;
    let Message::Reject(reject) = &mad.message else { panic!("{mad:?}") };
    assert_eq!(reject.info.bytes(), u64::from(CLIENT).to_be_bytes());
    server.gets(&mad);
    assert_eq!((server.output().as_str(), server.state()), ("Rejected 4", State::Idle));
}

#[test]
fn the_withdrawal_of_a_lost_rep_ends_the_request() {
    let (mut server, mut client) = side_in(State::ReplySent);
    server.release();
    server.delivers_to(&mut client, "REJ 28 other");
    assert_eq!(client.output(), "Rejected 28");
}

#[test]
fn a_req_for_a_connected_queue_pair_ends_the_stale_connection() {
    let (_, mut server) = side_in(State::Established);
    let mut restarted = Side::new(CLIENT, SERVER, counting(0x300));
    restarted.connect();
    restarted.delivers_to(&mut server, "REQ");
    server.delivers_to(&mut restarted, "DREQ");
    server.delivers_to(&mut restarted, "REJ 10 REQ");
    restarted.delivers_to(&mut server, "DREP");
    assert_eq!([restarted.output(), server.output()], ["Rejected 10", "Disconnected"]);

    restarted.connect();
    restarted.delivers_to(&mut server, "REQ");
    assert_eq!(server.state(), State::RequestReceived);
    // The end of the old connection's time-wait leaves the new one's peer keys alone.
    server.waits();
    assert_eq!(server.cm.by_peer_key.len(), 2);
}

#[test]
fn a_rep_for_a_connected_queue_pair_ends_the_stale_connection() {
    let (mut client, _) = side_in(State::Established);
    let mut restarted = Side::new(SERVER, CLIENT, counting(0x300));
    client.id =
        client.cm.connect(client.now, client.link, &ReqParams { qpn: Qpn(7), ..proposal() });
    client.delivers_to(&mut restarted, "REQ");
    restarted.accept();
    restarted.delivers_to(&mut client, "REP");
    client.delivers_to(&mut restarted, "DREQ");
    client.delivers_to(&mut restarted, "REJ 10 REP");
    restarted.delivers_to(&mut client, "DREP");
    assert_eq!([client.output(), restarted.output()], ["Disconnected", "Rejected 10"]);
    assert_eq!(client.state(), State::RequestSent);
}

#[test]
fn a_third_host_with_the_peers_guid_and_qpn_ends_nothing() {
    let (_, mut server) = side_in(State::Established);
    let mut third = Side::new(CLIENT, SERVER, counting(0x300));
    third.connect();
    let incoming =
        server.cm.receive(server.now, link(SERVER, 99).via(), &third.sends("REQ").encode());
    assert!(incoming.is_some());
    assert_eq!((server.state(), server.output().as_str()), (State::Established, ""));
}

#[test]
fn a_dreq_from_another_address_or_port_counts_as_wrong_sender() {
    let (mut client, mut server) = side_in(State::Established);
    client.disconnect();
    let bytes = client.sends("DREQ").encode();
    for via in [link(SERVER, 99).via(), Via { port: PortId(1), ..server.link.via() }] {
        assert!(server.cm.receive(server.now, via, &bytes).is_none());
    }
    assert_eq!(server.cm.counters().dropped(Dropped::WrongSender), 2);
}

#[test]
fn crossing_dreqs_stop_the_resends_and_a_released_side_answers_by_itself() {
    let (mut client, mut server) = side_in(State::Established);
    client.disconnect();
    server.release();
    let crossing = client.sends("DREQ");
    server.delivers_to(&mut client, "DREQ");
    assert_eq!(client.cm.next_deadline(), None);
    server.gets(&crossing);
    let reply = server.sends("DREP");
    assert_eq!(reply.transaction_id, crossing.transaction_id);
    client.gets(&reply);
    assert_eq!([client.state(), server.state()], [State::TimeWait; 2]);
}

#[test]
fn a_req_repeated_after_its_reply_has_timed_out_is_new() {
    let (mut server, mut client) = side_in(State::RequestReceived);
    let first = server.id;
    server.accept();
    server.run_out_timers();
    client.waits();
    client.delivers_to(&mut server, "REQ");
    assert!(server.id != first && server.state() == State::RequestReceived);
}

#[test]
fn what_is_not_served_is_counted() {
    let (mut client, mut server) = pair();
    client.connect();
    server.gets(&CmMad { class_version: 1, ..client.sends("REQ") });
    assert!(server.cm.receive(server.now, server.link.via(), &[0; 256]).is_none());
    let counters = server.cm.counters();
    assert_eq!(
        [Dropped::Unsupported, Dropped::Malformed].map(|cause| counters.dropped(cause)),
        [1, 1]
    );
    assert_eq!((counters.received, counters.sent), (2, 0));
    assert!(server.is_empty());
}
