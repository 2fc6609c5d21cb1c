//! Tests of RC requests that must fail, and of packets that must change nothing.

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_datapath::backend::{Handle, Segment, Sharing};
use ibcm_mad::{Access, Pkey, Psn, QpState, Qpn};
use proptest::collection::vec;
use proptest::prelude::*;

use super::network::{DOMAIN, FIRST_PSN, Host, LATENCY, MEMORY, Network};
use crate::packet::{Header, Opcode, Operation, Remote, Syndrome};

fn under_key(host: &mut Host, domain: Handle, access: Access) -> Segment {
    Segment { local_key: host.register(domain, access, Sharing::Exclusive), ..host.at(0..1000) }
}

/// Ways to name 1000 bytes that must not be written, nor read by a peer.
const FORBIDDEN: [fn(&mut Host) -> Segment; 6] = [
    |host| host.at(MEMORY - 999..MEMORY + 1),
    |host| Segment { address: host.at(0..0).address - 1, ..host.at(0..1000) },
    |host| Segment { address: u64::MAX - 10, ..host.at(0..1000) },
    |host| under_key(host, Handle(2), Access::all()),
    |host| under_key(host, DOMAIN, Access::empty()),
    |host| {
        let dead = under_key(host, DOMAIN, Access::all());
        host.transport.memory.deregister(dead.local_key).unwrap();
        dead
    },
];

#[test]
fn a_forbidden_remote_access_fails_both_ends_and_touches_nothing() {
    for forbidden in FORBIDDEN {
        for operation in [WRITE, READ] {
            let (mut net, ours, theirs) = Network::connected();
            let remote = forbidden(&mut net.server);
            net.server.receive(theirs, &[]);
            // An empty access needs no key.
            net.client.post(ours, operation, &[], remote);
            (0..2)
                .for_each(|_| net.client.post(ours, operation, &[net.client.at(0..1000)], remote));
            net.settle();
            assert_eq!(net.client.statuses(), [SUCCESS, REMOTE_ACCESS, FLUSHED]);
            assert_eq!(net.server.statuses(), [FLUSHED]);
            assert_eq!([net.client.state(ours), net.server.state(theirs)], [QpState::Error; 2]);
            assert!(net.client.is_untouched() && net.server.is_untouched());
        }
    }
}

#[test]
fn a_forbidden_local_buffer_fails_in_its_turn() {
    for forbidden in FORBIDDEN {
        let (mut net, ours, _) = Network::connected();
        let local = forbidden(&mut net.client);
        net.post(ours, WRITE, 0..0);
        net.client.post(ours, READ, &[local], net.server.at(0..1000));
        net.settle();
        assert_eq!(net.client.statuses(), [SUCCESS, LOCAL_PROTECTION]);
        assert!(net.client.is_untouched());

        let (mut net, ours, theirs) = Network::connected();
        let local = forbidden(&mut net.server);
        net.server.receive(theirs, &[local]);
        net.post(ours, SEND, 0..8);
        net.settle();
        assert_eq!(
            [net.client.statuses(), net.server.statuses()],
            [[REMOTE_OPERATION], [LOCAL_PROTECTION]]
        );
        assert!(net.server.is_untouched());
    }
}

#[test]
fn a_send_that_does_not_fit_fails_both_ends() {
    let (mut net, ours, theirs) = Network::connected();
    net.server.receive(theirs, &[net.server.at(0..999)]);
    net.post(ours, SEND, 0..1000);
    net.settle();
    assert_eq!(
        [net.client.statuses(), net.server.statuses()],
        [[REMOTE_INVALID_REQUEST], [LOCAL_LENGTH]]
    );
    assert_eq!(net.server.memory()[999], net.server.original[999]);
}

#[test]
fn the_queue_pairs_own_rights_and_depth_are_enforced() {
    for (operation, right) in [(WRITE, Access::REMOTE_WRITE), (READ, Access::REMOTE_READ)] {
        let (mut net, ours, _) = Network::adjusted(|[init, ..]| init.access = Some(!right));
        net.post(ours, operation, 0..8);
        net.settle();
        assert_eq!(net.client.statuses(), [REMOTE_INVALID_REQUEST]);
    }
    let (mut net, ours, _) = Network::adjusted(|[.., send]| send.initiator_depth = Some(3));
    (0..3).for_each(|_| net.post(ours, READ, 0..8));
    net.settle();
    assert_eq!(net.client.statuses(), [SUCCESS, SUCCESS, REMOTE_INVALID_REQUEST]);
}

#[test]
fn packets_for_somebody_else_are_counted_and_ignored() {
    let (mut net, _, theirs) = Network::connected();
    net.server.receive(theirs, &[]);
    let send = Header::new(Opcode::only(Operation::Send), theirs, FIRST_PSN.0.into());
    let (peer, transport) = (net.client.address, &mut net.server.transport);
    transport.receive([192, 0, 2, 9].into(), &send, &[], net.start);
    transport.receive(peer, &Header { pkey: Pkey(0x8001), ..send }, &[], net.start);
    transport.receive(peer, &Header { destination: Qpn(theirs.0 ^ 1), ..send }, &[], net.start);
    let counters = transport.counters;
    assert_eq!(
        [counters.dropped_wrong_source, counters.dropped_wrong_key, counters.dropped_no_queue_pair],
        [1; 3]
    );
    assert!(!transport.has_output() && net.server.completed().is_empty());
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(200))]

    #[test]
    fn after_any_packets_each_request_completes_once_and_other_memory_is_intact(
        packets in vec((
            any::<bool>(),
            0..0x18u8,
            0..12u32,
            prop_oneof![Just(0x1f), Just(0x21), 0x60..0x65u8, any::<u8>()],
            prop_oneof![Just(0), Just(256), 0..300usize],
            prop_oneof![Just(256), 0..2000u32, any::<u32>()],
        ), 1..30),
    ) {
        let (mut net, ours, theirs) = Network::adjusted(|[.., send]| send.rnr_retry_count = Some(3));
        net.server.receive(theirs, &[net.server.at(0..600)]);
        [SEND, READ, WRITE].into_iter().for_each(|operation| net.post(ours, operation, 0..600));
        net.run_for(LATENCY / 10);
        for (to_server, code, ahead, syndrome, size, length) in packets {
            let (from, host, destination) = match to_server {
                true => (net.client.address, &mut net.server, theirs),
                false => (net.server.address, &mut net.client, ours),
            };
            let mut bytes = [0; 44];
            bytes[0] = code;
            let Some((blank, _)) = Header::parse(&bytes) else { continue };
            let header = Header {
                pkey: Pkey::DEFAULT,
                destination,
                psn: Psn((FIRST_PSN.0 + ahead - 1) & Psn::MASK),
                syndrome: Syndrome(syndrome),
                remote: Remote { address: host.at(MEMORY - 1000..MEMORY).address, key: host.key, length },
                ..blank
            };
            host.transport.receive(from, &header, &vec![0; size], net.cable.now);
            net.run_for(LATENCY / 10);
        }
        net.settle();
        prop_assert_eq!(net.client.completed().len(), 3);
        for host in [&net.client, &net.server] {
            prop_assert!(host.memory()[600..MEMORY - 1000] == host.original[600..MEMORY - 1000]);
        }
    }
}
