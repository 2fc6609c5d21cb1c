//! Reverse and alternate paths in the handshake, migration, and whose MADs count.

use ibcm_mad::{AlternatePath, Migration, QpState};

use super::*;

/// Between two ports of an InfiniBand subnet, whose LIDs are their numbers.
fn in_subnet(from: u8, to: u8, with_grh: bool) -> Link {
    let mut link = link(from, to);
    (link.path.source_lid, link.path.destination_lid) = (Lid(from.into()), Lid(to.into()));
    link.path.hop_limit = 0;
    for vector in [&mut link.data, &mut link.mads.vector] {
        vector.lid = Lid(to.into());
        vector.global = vector.global.filter(|_| with_grh);
    }
    link
}

fn sent_request(client: &mut Side, alternate: Option<Link>) -> (CmMad, Request) {
    client.id = client.cm.connect(client.now, client.link, &ReqParams { alternate, ..proposal() });
    let mad = client.sends("REQ");
    let Message::Request(request) = mad.message.clone() else { panic!() };
    (mad, request)
}

/// The client offers alternate 1.
fn with_alternate(taken: bool) -> [Side; 2] {
    let (mut client, mut server) = pair();
    client.link.port.ack_delay = Timeout::from_exponent(3);
    let offered = client.other_link(1);
    let (mad, request) = sent_request(&mut client, Some(offered));
    let back = request.path_back(request.alternate_path().unwrap());
    assert_eq!((back.source, back.destination), (offered.path.destination, offered.path.source));
    let incoming = server.cm.receive(server.now, server.link.via(), &mad.encode()).unwrap();
    server.id = server.cm.admit(incoming, server.link, taken.then(|| server.other_link(1)));
    server.accept();
    server.delivers_to(&mut client, "REP");
    client.confirm();
    client.delivers_to(&mut server, "RTU");
    assert_eq!([client.output(), server.output()], ["Replied", "Established"]);
    [client, server]
}

#[test]
fn a_req_describes_the_reverse_path_while_we_keep_our_own() {
    let (mut client, _) = pair();
    client.link = in_subnet(CLIENT, SERVER, false);
    let reverse = Path {
        source_lid: Lid(40),
        destination_lid: Lid(41),
        service_level: 5,
        flow_label: 6,
        traffic_class: 7,
        hop_limit: 1,
        rate: 8,
        packet_lifetime: Timeout::from_exponent(19),
        mtu: Mtu::Bytes512,
        ..client.link.path.reversed()
    };
    client.link.reverse = Some(reverse);
    let (_, request) = sent_request(&mut client, None);
    assert_eq!(request.path_back(&request.primary), reverse);
    client.link.path.mtu = Mtu::Bytes512;
    assert_eq!(client.cm.links(client.id), Some((client.link, None)));
}

#[test]
fn an_alternate_in_the_req_reaches_both_queue_pairs() {
    // The client adds the server's ACK delay of 15; the server takes the REQ's ACK timeout.
    for (side, timeout) in with_alternate(true).iter().zip([15, 11]) {
        let link = side.other_link(1);
        let ack_timeout = Timeout::from_exponent(timeout);
        let expected = AlternatePath { address: link.data, port: 2, pkey_index: 4, ack_timeout };
        let [rtr, rts] = [QpState::ReadyToReceive, QpState::ReadyToSend]
            .map(|state| side.cm.qp_attributes(side.id, state).unwrap());
        assert_eq!((rtr.alternate, rtr.migration), (Some(expected), None));
        assert_eq!((rts.alternate, rts.migration), (None, Some(Migration::Rearm)));
        let later = side.cm.alternate_attributes(side.id).unwrap();
        assert_eq!((later.alternate, later.migration), (rtr.alternate, rts.migration));
    }
}

#[test]
fn an_alternate_that_the_rep_declines_is_dropped() {
    for mut side in with_alternate(false) {
        assert_eq!(side.alternate(), None);
        assert_eq!(side.cm.alternate_attributes(side.id), Err(WrongState(State::Established)));
        assert_eq!(side.cm.migrated(side.id), Err(WrongState(State::Established)));
    }
}

#[test]
fn an_alternate_without_lids_still_shows_in_the_req() {
    let (mut client, _) = pair();
    let mut alternate = client.other_link(1);
    alternate.path.hop_limit = 1;
    assert!(sent_request(&mut client, Some(alternate)).1.alternate_path().is_some());
}

#[test]
fn after_a_migration_mads_take_the_new_way_and_count_from_both() {
    let [mut client, mut server] = with_alternate(true);
    let (former, new) = (client.link, client.other_link(1));
    client.cm.migrated(client.id).unwrap();
    assert_eq!(client.cm.links(client.id), Some((new, None)));
    client.link = new;
    client.disconnect();
    let request = client.sends("DREQ").encode();
    // The server has not noticed: it accepts MADs by its alternate, and answers by its primary.
    assert!(server.cm.receive(server.now, server.other_link(1).via(), &request).is_none());
    server.disconnect();
    assert!(client.cm.receive(client.now, former.via(), &server.sends("DREP").encode()).is_none());
    for mut side in [client, server] {
        assert_eq!((side.state(), side.drops()), (State::TimeWait, 0));
        side.release();
        side.run_out_timers();
        assert!(side.is_empty());
    }
}

#[test]
fn after_a_migration_a_repeated_req_is_known_by_either_way() {
    let [_, mut server] = with_alternate(true);
    let (mad, _) = sent_request(&mut pair().0, None);
    server.cm.migrated(server.id).unwrap();
    for link in [server.link, server.other_link(1)] {
        assert!(server.cm.receive(server.now, link.via(), &mad.encode()).is_none());
    }
    assert_eq!(server.cm.counters().dropped(Dropped::Duplicate), 2);
}

#[test]
fn within_a_subnet_the_lid_names_the_peer_with_or_without_a_grh() {
    for with_grh in [false, true] {
        let (mut client, mut server) = pair();
        client.link = in_subnet(CLIENT, SERVER, with_grh);
        server.link = in_subnet(SERVER, CLIENT, with_grh);
        let (request, _) = sent_request(&mut client, None);
        server.gets(&request);
        let other_form = in_subnet(SERVER, CLIENT, !with_grh).via();
        assert!(server.cm.receive(server.now, other_form, &request.encode()).is_none());
        server.sends("MRA REQ");
        server.accept();
        let reply = server.sends("REP").encode();
        for (peer, state) in [(99, State::RequestSent), (SERVER, State::ReplyReceived)] {
            let via = in_subnet(CLIENT, peer, !with_grh).via();
            assert!(client.cm.receive(client.now, via, &reply).is_none());
            assert_eq!(client.state(), state);
        }
        assert_eq!(client.cm.counters().dropped(Dropped::WrongSender), 1);
    }
}

#[test]
fn on_roce_and_behind_a_router_only_the_gid_names_the_peer() {
    let mut routed = in_subnet(CLIENT, SERVER, true);
    (routed.path.hop_limit, routed.path.source.0[0]) = (2, 0xfe);
    for own in [link(CLIENT, SERVER), routed] {
        let (mut client, mut server) = pair();
        client.link = own;
        server.gets(&sent_request(&mut client, None).0);
        server.accept();
        let reply = server.sends("REP").encode();
        for (peer, lid, state) in
            [(99, own.mads.vector.lid, State::RequestSent), (SERVER, Lid(77), State::ReplyReceived)]
        {
            let mut via = link(CLIENT, peer).via();
            via.peer.vector.lid = lid;
            assert!(client.cm.receive(client.now, via, &reply).is_none());
            assert_eq!(client.state(), state);
        }
    }
}

#[test]
fn the_round_trip_adds_an_eighth_of_the_cm_timeout_at_most() {
    for (lifetime, added) in [(10, 11), (16, 17), (18, 17), (31, 17)] {
        let (mut client, _) = pair();
        client.link.path.packet_lifetime = Timeout::from_exponent(lifetime);
        client.connect();
        assert_eq!(client.waits(), time(20) + time(added));
    }
}

#[test]
fn a_connection_with_one_path_holds_no_room_for_more() {
    let (side, _) = side_in(State::Established);
    assert!(side.cm.connections[&side.id].extra_paths.is_none());
    assert!(size_of::<crate::connection::Connection>() <= 256);
}
