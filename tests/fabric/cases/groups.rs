//! Datagrams and multicast, and what the subnet administrator lists meanwhile.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use ibcm::cm::EventKind;
use ibcm::mad::QpState;
use ibcm::{Address, Datagram, Gid, Options, Pkey, PortSpace, Stack};
use ibcm_tests::{TIMEOUT, eventually, options, receive};

use crate::cases::harness::{Sent, Server, builder, gid, in_fabric, open, run};

const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);

fn socket(stack: &Stack, space: PortSpace) -> Datagram {
    Datagram::bind_with(stack, "[gid:::]:0", &options().port_space(space)).unwrap()
}

/// Each membership at the SA, as its group and its port.
fn memberships() -> BTreeSet<(Gid, Gid)> {
    let dump = run("on h1 saquery --smkey 1 -m");
    let values = |name: &'static str| {
        let lines = dump.lines().filter_map(move |line| line.trim().strip_prefix(name));
        lines.map(|rest| {
            rest.trim_start_matches('.').split(' ').next().unwrap().parse::<Gid>().unwrap()
        })
    };
    values("MGID").zip(values("PortGid")).filter(|(_, port)| !port.is_zero()).collect()
}

fn members(group: Gid, hosts: &[u8]) -> BTreeSet<(Gid, Gid)> {
    hosts.iter().map(|&host| (group, gid(host))).collect()
}

in_fabric! {
    fn three_hosts_share_a_group_in_each_port_space_and_leave_nothing() {
        let stacks = [2, 3, 4].map(open);
        let named: Gid = "ff12:1234:ffff::7".parse().unwrap();
        // OpenSM requires every group with IPoIB's signature to have the broadcast group's Q_Key.
        for (space, own_key, address, mgid, qkey) in [
            (PortSpace::Udp, None, Address::from(GROUP), "ff12:4001:ffff::f01:203", 0x0123_4567),
            (PortSpace::IpOverIb, None, GROUP.into(), "ff12:401b:ffff::f01:203", 0xb1b),
            (PortSpace::InfiniBand, Some(0xb1b), GROUP.into(), "ff12:401b:ffff::f01:203", 0xb1b),
            (PortSpace::InfiniBand, None, named.into(), "ff12:1234:ffff::7", 0x0123_4567),
        ] {
            let options = own_key.into_iter().fold(options().port_space(space), Options::qkey);
            let sockets = stacks.each_ref().map(|stack| Datagram::bind_with(stack, "[gid:::]:0", &options).unwrap());
            let mgid = mgid.parse().unwrap();
            for socket in &sockets {
                let group = socket.join(address).unwrap();
                assert_eq!((group.gid, group.qkey), (mgid, qkey));
            }
            assert_eq!(memberships(), members(mgid, &[2, 3, 4]));
            for (host, sender) in (2..).zip(&sockets) {
                sender.send_to(&[host], address).unwrap();
                for (bytes, from) in sockets.iter().map(receive) {
                    assert_eq!((bytes, from.gid()), (vec![host], Some(gid(host))));
                }
            }
            sockets[0].send_to(b"unicast", sockets[1].reachable_address()).unwrap();
            sockets[1].send_to(b"reply", receive(&sockets[1]).1).unwrap();
            assert_eq!(receive(&sockets[0]).0, b"reply");
            sockets[0].leave(address).unwrap();
            eventually(|| memberships() == members(mgid, &[3, 4]));
            drop(sockets);
            eventually(|| memberships().is_empty());
        }
    }

    fn the_commands_join_send_and_leave() {
        for space in ["udp", "ipoib"] {
            let mcast = |host: u8, role: &str| format!("-d ibsim:h{host} mcast {role} {GROUP} --port-space {space}");
            let receivers = [3, 4].map(|host| Server::start(&mcast(host, "recv -c 2")));
            run(&format!("printf 'one\\ntwo\\n' | ibcmctl {}", mcast(2, "send")));
            assert_eq!(receivers.map(Server::finish), ["one\ntwo\n"; 2]);
            assert_eq!(memberships(), BTreeSet::new());

            let _server = Server::start(&format!("-d ibsim:h3 ping --ud --port-space {space} --listen [gid:::]:7"));
            run(&format!("ibcmctl -d ibsim:h2 ping --ud --port-space {space} [gid:{}]:7 -c 3 -s 2048", gid(3)));
        }
    }

    fn the_ib_port_space_takes_the_broadcast_groups_qkey_from_a_flag() {
        let mcast = |host: u8, role: &str| format!("-d ibsim:h{host} mcast {role} {GROUP} --port-space ib --source gid::: --qkey 0xb1b");
        let receiver = Server::start(&mcast(3, "recv -c 1"));
        run(&format!("echo one | ibcmctl {}", mcast(2, "send")));
        assert_eq!(receiver.finish(), "one\n");
    }

    fn after_a_failover_both_are_members_again_and_traffic_resumes_on_the_new_mlid() {
        let [near, far] = [2, 3].map(|host| socket(&open(host), PortSpace::Udp));
        // Only the old SM knows of these, so the new one gives our group a lower MLID.
        let fillers = [1, 2, 3].map(|last| Ipv4Addr::new(239, 9, 9, last));
        fillers.iter().for_each(|&filler| _ = near.join(filler).unwrap());
        let [old, _] = [&near, &far].map(|socket| socket.join(GROUP).unwrap());
        fillers.iter().for_each(|&filler| near.leave(filler).unwrap());
        eventually(|| memberships() == members(old.gid, &[2, 3]));

        run("start-sm h4; await-sm h4 STANDBY; stop-sm h1; await-sm h4");
        eventually(|| memberships() == members(old.gid, &[2, 3]));
        eventually(|| [&near, &far].iter().all(|socket| socket.join(GROUP).unwrap().lid != old.lid));
        let lid = near.join(GROUP).unwrap().lid.0;
        assert!(run("on h1 saquery -g").to_lowercase().contains(&format!("{lid:#x}")));
        near.send_to(b"again", (GROUP, 0)).unwrap();
        assert_eq!(receive(&far).0, b"again");
    }

    fn after_a_restart_at_the_same_lid_both_are_members_again() {
        let [near, far] = [2, 3].map(|host| socket(&open(host), PortSpace::Udp));
        let [group, _] = [&near, &far].map(|socket| socket.join(GROUP).unwrap());
        run("stop-sm h1; start-sm h1; await-sm h1");
        eventually(|| memberships() == members(group.gid, &[2, 3]));
        near.send_to(b"again", (GROUP, 0)).unwrap();
        assert_eq!(receive(&far).0, b"again");
    }

    fn a_port_joins_once_however_many_sockets_do() {
        let (stack, sent) = Sent::by(builder(2));
        let [first, second] = [(); 2].map(|()| socket(&stack, PortSpace::Udp));
        let [group, _] = [&first, &second].map(|socket| socket.join(GROUP).unwrap());
        drop(first);
        second.send_to(b"still in", (GROUP, 0)).unwrap();
        assert_eq!(receive(&second).0, b"still in");
        let methods: Vec<_> = sent.of(3, 0x38).iter().map(|mad| mad.bytes[3]).filter(|&method| method != 1).collect();
        assert_eq!((methods, memberships()), (vec![2], members(group.gid, &[2])));
    }

    fn the_sa_names_a_wildcards_group_and_a_refusal_leaves_the_others_alone() {
        let [near, far] = [2, 3].map(|host| socket(&open(host), PortSpace::InfiniBand));
        let made = near.join(Gid::default()).unwrap().gid;
        assert_eq!((&made.0[..4], far.join(made).unwrap().gid), (&[0xff, 0x12, 0xa0, 0x1b][..], made));
        let in_another_partition: Gid = "ff12:401b:8001::ffff:ffff".parse().unwrap();
        assert!(near.join(in_another_partition).unwrap_err().to_string().contains("refused"));
        far.send_to(b"hello", Address::from(made)).unwrap();
        assert_eq!(receive(&near).0, b"hello");
        near.send_to(b"by the name that it was joined by", Address::from(Gid::default())).unwrap();
        assert_eq!([receive(&far).0, receive(&far).0][1], b"by the name that it was joined by");

        let no_broadcast = options().port_space(PortSpace::IpOverIb).pkey(Pkey(0x8002));
        let error = Datagram::bind_with(&open(4), "[gid:::]:0", &no_broadcast).unwrap_err();
        assert!(error.to_string().contains("broadcast group"), "{error}");
    }

    fn eleven_hundred_rounds_of_mixed_joins_and_stepwise_leaves_leave_nothing() {
        let stack = open(2);
        let channel = stack.event_channel();
        let bound = |_| {
            let id = channel.create_id_of(PortSpace::IpOverIb.into()).unwrap();
            id.bind(gid(2)).unwrap();
            assert_eq!(id.qp_attributes(QpState::Init).unwrap().qkey, Some(0xb1b));
            id
        };
        let ids: Vec<_> = (0..3).map(bound).collect();
        for round in 0..1100_u32 {
            let group = Ipv4Addr::from(0xef00_0000 + round);
            let in_turn = || ids.iter().enumerate().cycle().skip(round as usize % 3).take(3);
            for (place, id) in in_turn() {
                if place == 0 { id.join_send_only(group, TIMEOUT) } else { id.join(group, TIMEOUT) }.unwrap();
            }
            // Every tenth round leaves while its joins are still under way.
            for _ in (0..3).filter(|_| round % 10 != 0) {
                let event = channel.next_event().unwrap().kind;
                assert!(matches!(event, EventKind::Joined(..)), "round {round}: {event:?}");
            }
            in_turn().skip(round as usize % 2).chain(in_turn()).take(3).for_each(|(_, id)| id.leave(group).unwrap());
        }
        eventually(|| memberships().is_empty() && run("on h1 saquery -g").matches("MGID").count() == 2);
        assert!(channel.next_event_timeout(Duration::ZERO).unwrap().is_none());
    }
}
