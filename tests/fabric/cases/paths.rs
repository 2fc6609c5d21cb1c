//! The path cache, the user's own paths, and alternates.

use ibcm::cm::{EventKind, Parameters};
use ibcm::mad::{Migration, Qpn};
use ibcm::{Connection, IbAddress, Path, Paths};
use ibcm_tests::{TIMEOUT, both, connect, options};

use crate::cases::harness::{Sent, builder, gid, in_fabric, open};

const SA: u8 = 3;
const PATH_RECORD: u8 = 0x35;

fn level(end: &Connection) -> u8 {
    end.qp_attributes().unwrap().address.unwrap().service_level
}

in_fabric! {
    fn a_thousand_concurrent_connects_send_one_query() {
        const COUNT: u32 = 1000;
        let ((near, sent), far) = (Sent::by(builder(2)), open(3));
        let (asking, serving) = (near.event_channel(), far.event_channel());
        let (listener, address) = (serving.create_id().unwrap(), IbAddress::new(gid(3), 7));
        listener.bind(address).and_then(|()| listener.listen(0)).unwrap();
        let clients: Vec<_> = (0..COUNT).map(|_| asking.create_id().unwrap()).collect();
        let with_qpn = |number| {
            let mut parameters = Parameters::default();
            parameters.qpn = Some(Qpn(100 + number));
            parameters
        };
        let each_event = |expected: fn(&EventKind) -> bool| {
            (0..COUNT).for_each(|_| assert!(expected(&asking.next_event().unwrap().kind)))
        };
        clients.iter().for_each(|id| id.resolve_address(address, TIMEOUT).unwrap());
        each_event(|kind| matches!(kind, EventKind::AddressResolved));
        clients.iter().for_each(|id| id.resolve_route(TIMEOUT).unwrap());
        each_event(|kind| matches!(kind, EventKind::RouteResolved));
        (0..).zip(&clients).for_each(|(number, id)| id.connect(&with_qpn(number)).unwrap());
        let accept = |number| {
            let EventKind::ConnectRequest(id, _) = serving.next_event().unwrap().kind else { panic!("no request") };
            id.accept(&with_qpn(number)).unwrap();
            id
        };
        let _servers: Vec<_> = (0..COUNT).map(accept).collect();
        each_event(|kind| matches!(kind, EventKind::ConnectResponse(_)));
        clients.iter().for_each(|id| id.establish().unwrap());
        (0..COUNT).for_each(|_| assert!(matches!(serving.next_event().unwrap().kind, EventKind::Established(_))));
        assert_eq!(sent.of(SA, PATH_RECORD).len(), 1);
    }

    fn the_service_is_no_part_of_the_caches_key_unless_asked_for() {
        for (host, by_service, queries) in [(2, false, 1), (4, true, 2)] {
            let (stack, sent) = Sent::by(builder(host).paths_by_service(by_service));
            for port in [1, 2, 1] {
                stack.route(IbAddress::new(gid(3), port), &options()).unwrap();
            }
            assert_eq!(sent.of(SA, PATH_RECORD).len(), queries);
        }
    }

    fn six_paths_are_each_used_for_their_own_purpose() {
        let ((near, sent), listener) = (Sent::by(builder(2)), open(3).listen("[gid:::]:7").unwrap());
        let mut route = near.route(listener.addresses()[0], &options().all_paths(true)).unwrap();
        let found = route.paths()[0].path;
        let on_levels = |forward: u8| {
            let on = |service_level| Path { service_level, ..found };
            let mut paths = Paths::from(on(forward));
            (paths.reverse, paths.cm) = (Some(on(forward + 1).reversed()), Some(on(forward + 2)));
            paths
        };
        route.set_paths(on_levels(1), Some(on_levels(4))).unwrap();
        let (client, server) = both(|| route.connect().unwrap(), || listener.accept().unwrap());
        assert_eq!([level(&client), level(&server), sent.of(7, 0x10)[0].peer.vector.service_level], [1, 2, 3]);

        client.migrate().unwrap();
        client.send(b"on the alternate").unwrap();
        server.recv().unwrap();
        assert_eq!([level(&client), level(&server), server.path().service_level], [4, 5, 5]);
        assert_eq!(client.alternate_path(), None);
        client.close().unwrap();
        assert_eq!(sent.of(7, 0x15)[0].peer.vector.service_level, 6);
    }

    fn an_alternate_that_leads_to_a_third_host_is_declined() {
        let (near, listener) = (open(2), open(3).listen("[gid:::]:7").unwrap());
        let route_to = |to: ibcm::Address| near.route(to, &options()).unwrap();
        let third = route_to(IbAddress::new(gid(4), 7).into()).paths()[0].path;
        let mut route = route_to(listener.addresses()[0]);
        let found = route.paths()[0].path;
        let mut astray = Paths::from(found);
        // The GID is still the client's own, but the LID decides where packets go.
        astray.reverse = Some(Path { destination_lid: third.destination_lid, ..found.reversed() });
        route.set_paths(found, Some(astray)).unwrap();
        let (client, server) = both(|| route.connect().unwrap(), || listener.accept().unwrap());
        assert_eq!([client.alternate_path(), server.alternate_path()], [None; 2]);
        server.wait_confirmed().unwrap();
        assert_eq!(client.load_alternate(astray).unwrap_err().kind(), ibcm::ErrorKind::Rejected);
        assert_eq!(server.alternate_path(), None);
    }

    fn either_end_loads_an_alternate_later() {
        let (client, server) = connect(&open(2), &open(3).listen("[gid:::]:7").unwrap(), &options());
        for (service_level, proposer, other) in [(1, &client, &server), (2, &server, &client)] {
            proposer.load_alternate(Path { service_level, ..proposer.path() }).unwrap();
            assert_eq!(other.qp_attributes().unwrap().migration, Some(Migration::Armed));
            proposer.migrate().unwrap();
            proposer.send(b"moved").unwrap();
            other.recv().unwrap();
            assert_eq!([level(proposer), level(other)], [service_level; 2]);
        }
        let elsewhere = Path { destination: gid(4), ..client.path() };
        assert_eq!(client.load_alternate(elsewhere).unwrap_err().kind(), ibcm::ErrorKind::Rejected);
        client.send(b"still open").unwrap();
    }
}
