//! A host with two ports, and a subnet that is full.

use std::net::Ipv4Addr;
use std::time::Duration;

use ibcm::cm::EventKind;
use ibcm::{Connection, Datagram, IbAddress, PortSpace, RejectReason};
use ibcm_tests::{connect, options, receive};

use crate::cases::harness::{gid, in_fabric, open};

/// The LIDs of both ends, as the far one has them, once data has crossed.
fn lids((near, far): (Connection, Connection)) -> [u16; 2] {
    near.send(b"hello").unwrap();
    assert_eq!(far.recv().unwrap().unwrap(), b"hello");
    [far.path().destination_lid.0, far.path().source_lid.0]
}

in_fabric! {
    fn a_host_with_two_ports_and_no_ip_listens_and_connects_through_the_one_named() {
        let twin = ibcm_tests::of_this_suite(ibcm_tests::builder().devices("ibsim:h2,h3".parse().unwrap()).open().unwrap());
        assert_eq!((twin.ports().len(), twin.addresses()), (2, Vec::new()));
        let peer = open(4);
        let at_peer = peer.listen(IbAddress::new(gid(4), 7)).unwrap();
        for (named, other) in [(2, 3), (3, 2)] {
            let from_named = options().source(IbAddress::new(gid(named), 0).into());
            assert_eq!(lids(connect(&twin, &at_peer, &from_named)), [named.into(), 4]);

            let listener = twin.listen(IbAddress::new(gid(named), named.into())).unwrap();
            assert_eq!(lids(connect(&peer, &listener, &options())), [4, named.into()]);
            let error = peer.connect_with(IbAddress::new(gid(other), named.into()), &options()).unwrap_err();
            assert_eq!(error.rejection().unwrap().reason, RejectReason::InvalidServiceId);
        }
    }

    fn a_join_beyond_the_sas_room_says_so_and_other_groups_keep_working() {
        const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
        let stacks = [2, 3].map(open);
        let [near, far] = stacks.each_ref().map(|stack| Datagram::bind_with(stack, "[gid:::]:0", &options()).unwrap());
        [&near, &far].iter().for_each(|socket| _ = socket.join(GROUP).unwrap());

        let channel = stacks[0].event_channel();
        let filler = channel.create_id_of(PortSpace::Udp.into()).unwrap();
        filler.bind(gid(2)).unwrap();
        // A subnet has at most 0x4000 multicast LIDs.
        let refusal = (0..0x4000).find_map(|number| {
            filler.join(Ipv4Addr::from(0xef09_0000 + number), Duration::from_secs(10)).unwrap();
            let EventKind::JoinError(_, error) = channel.next_event().unwrap().kind else { return None };
            Some(error.to_string())
        });
        assert!(refusal.as_ref().unwrap().contains("no room for another group"), "{refusal:?}");
        near.send_to(b"still here", (GROUP, 0)).unwrap();
        assert_eq!(receive(&far).0, b"still here");
    }
}
