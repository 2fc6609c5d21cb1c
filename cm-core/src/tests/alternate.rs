//! LAP and APR.

use ibcm_mad::cm::AlternatePathStatus::{self, InvalidGid, InvalidQpn, Loaded, Rejected};
use ibcm_mad::cm::LoadAlternatePath;

use super::*;

const BUSY: Result<(), WrongState> = Err(WrongState(State::Established));

impl Side {
    fn proposes(&mut self, number: u8) -> Result<(), WrongState> {
        self.cm.load_alternate(self.now, self.id, self.other_link(number))
    }

    fn answers(&mut self, answer: Result<u8, AlternatePathStatus>) -> Result<(), WrongState> {
        self.cm.answer_alternate(self.now, self.id, answer.map(|number| self.other_link(number)))
    }

    #[track_caller]
    fn has_alternate(&self, number: u8) {
        assert_eq!(self.alternate(), Some(self.other_link(number)));
    }
}

/// A connection seen from the client, then one seen from the server.
fn from_either_side() -> [(Side, Side); 2] {
    let (client, server) = side_in(State::Established);
    [side_in(State::Established), (server, client)]
}

fn status(mad: &CmMad) -> AlternatePathStatus {
    let Message::AlternatePathResponse(response) = &mad.message else { panic!() };
    response.status
}

#[test]
fn either_side_loads_one_alternate_at_a_time_though_each_message_is_lost() {
    for (mut requester, mut peer) in from_either_side() {
        for number in [1, 2] {
            assert_eq!((requester.proposes(number), requester.proposes(3)), (Ok(()), BUSY));
            let proposal = requester.sends("LAP");
            requester.waits();
            assert_eq!(requester.sends("LAP"), proposal);
            peer.gets(&proposal);
            assert_eq!((peer.output().as_str(), peer.proposes(3)), ("AlternateProposed", BUSY));
            assert_eq!((peer.answers(Ok(number)), peer.answers(Ok(3))), (Ok(()), BUSY));
            let response = peer.sends("APR");
            requester.waits();
            requester.delivers_to(&mut peer, "LAP");
            assert_eq!((peer.sends("APR"), peer.output().as_str()), (response.clone(), ""));
            // umad replaces the upper half of a transaction ID.
            requester
                .gets(&CmMad { transaction_id: response.transaction_id | 5 << 32, ..response });
            assert_eq!(requester.output(), "AlternateLoaded");
            for side in [&requester, &peer] {
                side.has_alternate(number);
                assert_eq!((side.cm.next_deadline(), side.drops()), (None, 0));
            }
        }
    }
}

#[test]
fn the_peer_is_shown_our_reverse_path_with_the_connections_pkey_and_mtu() {
    let (mut client, mut server) = side_in(State::Established);
    let mut link = client.other_link(1);
    let packet_lifetime = Timeout::from_exponent(18);
    let shown = Path {
        source_lid: Lid(40),
        destination_lid: Lid(41),
        service_level: 5,
        flow_label: 6,
        traffic_class: 7,
        hop_limit: 1,
        rate: 8,
        packet_lifetime,
        ..link.path.reversed()
    };
    link.reverse = Some(Path { pkey: Pkey(9), mtu: Mtu::Bytes4096, ..shown });
    client.cm.load_alternate(client.now, client.id, link).unwrap();
    client.delivers_to(&mut server, "LAP");
    assert_eq!(server.cm.poll_event(), Some((server.id, Event::AlternateProposed(shown))));
}

#[test]
fn a_refusal_changes_no_path() {
    for (given, sent) in [(InvalidGid, InvalidGid), (Loaded, Rejected)] {
        let (mut client, mut server) = side_in(State::Established);
        client.proposes(1).unwrap();
        client.delivers_to(&mut server, "LAP");
        server.answers(Err(given)).unwrap();
        server.delivers_to(&mut client, "APR");
        assert_eq!(client.cm.poll_event(), Some((client.id, Event::AlternateRefused(Some(sent)))));
        assert_eq!([client.alternate(), server.alternate()], [None; 2]);
    }
}

#[test]
fn a_peer_that_never_answers_leaves_the_connection_up() {
    let (mut client, _) = side_in(State::Established);
    client.proposes(1).unwrap();
    for _ in 0..16 {
        client.sends("LAP");
        assert_eq!(client.waits(), time(20) + time(17));
    }
    assert_eq!(client.output(), "AlternateRefused(None)");
    assert_eq!((client.state(), client.cm.next_deadline()), (State::Established, None));
    assert_eq!((client.alternate(), client.proposes(2)), (None, Ok(())));
}

#[test]
fn a_lap_repeated_before_its_answer_draws_mra_which_lengthens_the_wait() {
    let (mut client, mut server) = side_in(State::Established);
    client.proposes(1).unwrap();
    client.delivers_to(&mut server, "LAP");
    client.waits();
    client.delivers_to(&mut server, "LAP");
    server.delivers_to(&mut client, "MRA other");
    assert_eq!(client.waits(), time(24) + time(17));
    assert_eq!(server.output(), "AlternateProposed");
}

#[test]
fn late_copies_of_an_earlier_exchange_change_nothing() {
    let (mut client, mut server) = side_in(State::Established);
    client.proposes(1).unwrap();
    let proposal = client.sends("LAP");
    server.gets(&proposal);
    server.answers(Ok(1)).unwrap();
    let response = server.sends("APR");
    client.gets(&response);
    client.proposes(2).unwrap();
    client.gets(&response);
    client.has_alternate(1);
    client.delivers_to(&mut server, "LAP");
    server.answers(Ok(2)).unwrap();
    server.output();
    server.gets(&proposal);
    assert_eq!((server.output().as_str(), server.drops(), client.drops()), ("", 1, 1));
}

#[test]
fn a_lap_with_the_wrong_qpn_is_refused_and_one_from_a_stranger_dropped() {
    let (mut client, mut server) = side_in(State::Established);
    client.proposes(1).unwrap();
    let mad = client.sends("LAP");
    assert!(server.cm.receive(server.now, link(SERVER, 99).via(), &mad.encode()).is_none());
    let Message::LoadAlternatePath(proposal) = mad.message else { panic!() };
    for wrong in [
        LoadAlternatePath { sender: CommId(9), ..proposal },
        LoadAlternatePath { receiver_qpn: Qpn(9), ..proposal },
    ] {
        server.gets(&CmMad { message: Message::LoadAlternatePath(wrong), ..mad });
    }
    assert_eq!((status(&server.sends("APR")), server.output().as_str()), (InvalidQpn, ""));
    for cause in [Dropped::WrongSender, Dropped::UnknownConnection, Dropped::Unexpected] {
        assert_eq!(server.cm.counters().dropped(cause), 1);
    }
}

#[test]
fn of_crossing_laps_the_requesters_wins() {
    let (mut client, mut server) = side_in(State::Established);
    client.proposes(1).unwrap();
    server.proposes(2).unwrap();
    let crossing = server.sends("LAP");
    client.delivers_to(&mut server, "LAP");
    assert_eq!(server.output(), "");
    client.gets(&crossing);
    client.delivers_to(&mut server, "APR");
    assert_eq!(server.output(), "AlternateRefused(Some(Rejected)), AlternateProposed");
    server.answers(Ok(1)).unwrap();
    server.delivers_to(&mut client, "APR");
    client.gets(&crossing);
    assert_eq!(client.output(), "APR, AlternateLoaded");
    client.has_alternate(1);
    server.has_alternate(1);
}

#[test]
fn either_side_may_disconnect_in_the_middle() {
    for (mut closer, mut other) in from_either_side() {
        let requester_closes = closer.link == link(CLIENT, SERVER);
        let (requester, responder) =
            if requester_closes { (&mut closer, &mut other) } else { (&mut other, &mut closer) };
        requester.proposes(1).unwrap();
        requester.delivers_to(responder, "LAP");
        responder.output();
        closer.disconnect();
        closer.delivers_to(&mut other, "DREQ");
        assert!(closer.answers(Ok(1)).is_err() && other.answers(Ok(1)).is_err());
        other.disconnect();
        other.delivers_to(&mut closer, "DREP");
        closer.run_out_timers();
        other.run_out_timers();
        assert_eq!(closer.output(), "Disconnected, TimeWaitOver");
        assert_eq!(other.output(), "DisconnectRequested, TimeWaitOver");
    }
}

#[test]
fn a_lap_stands_in_for_a_lost_rtu() {
    let (mut client, mut server) = side_in(State::ReplyReceived);
    assert_eq!(client.proposes(1), Err(WrongState(State::ReplyReceived)));
    client.confirm();
    client.sends("RTU");
    client.proposes(1).unwrap();
    client.delivers_to(&mut server, "LAP");
    assert_eq!(server.output(), "Established, AlternateProposed");
    assert_eq!(server.cm.next_deadline(), None);
}
