//! Tests of fetch-add and compare-swap: exactly-once execution, access checks and the wire format.

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_datapath::backend::{AtomicTarget, Segment, SendRequest, Sharing, Target, wc_opcode};
use ibcm_mad::{Access, QpState, Qpn};

use super::network::{DOMAIN, Host, MEMORY, Network, request};
use crate::packet::{Header, MAX_PACKET, Operation};

/// Posts an atomic, whose result goes to the host's 64-bit word number `into`.
pub fn post_atomic(
    host: &mut Host,
    qpn: Qpn,
    opcode: u32,
    into: usize,
    remote: Segment,
    operands: [u64; 2],
) {
    let [compare_or_add, swap] = operands;
    let atomic =
        AtomicTarget { address: remote.address, key: remote.local_key, compare_or_add, swap };
    let list = [host.at(into * 8..into * 8 + 8)];
    host.submit(qpn, SendRequest { target: Target { atomic }, ..request(opcode, &list) }).unwrap();
}

fn word(host: &Host, index: usize) -> u64 {
    u64::from_ne_bytes(host.memory().as_chunks().0[index])
}

#[test]
fn each_atomic_is_done_once_and_in_order_through_trouble() {
    let mut duplicates = 0;
    for (round, mut net) in Network::lossy().enumerate() {
        let (ours, theirs) = net.connect(|_| ());
        // The hosts differ in how they share their memory.
        let qpn = [ours, theirs][round % 2];
        if qpn == theirs {
            std::mem::swap(&mut net.client, &mut net.server);
        }
        let (target, mut value, mut found) = (net.server.at(0..8), word(&net.server, 0), vec![]);
        for index in 0..21 {
            found.push(value);
            let (opcode, operands, next) = match index % 3 {
                0 => (FETCH_ADD, [u64::MAX - 7, 99], value.wrapping_sub(8)),
                1 => (COMPARE_SWAP, [value, value.rotate_left(9)], value.rotate_left(9)),
                _ => (COMPARE_SWAP, [!value, 0], value),
            };
            value = next;
            post_atomic(&mut net.client, qpn, opcode, index, target, operands);
            if index % 2 == 0 {
                net.post(qpn, [READ, WRITE][index / 2 % 2], 1000..2000);
            }
        }
        net.settle();
        let done = net.client.completed();
        assert_eq!(done.iter().map(|it| it.status).collect::<Vec<_>>(), [SUCCESS; 32]);
        assert_eq!(
            [done[0].opcode, done[2].opcode],
            [wc_opcode::FETCH_ADD, wc_opcode::COMPARE_SWAP]
        );
        assert_eq!((0..21).map(|index| word(&net.client, index)).collect::<Vec<_>>(), found);
        assert_eq!(word(&net.server, 0), value);
        duplicates +=
            net.times(|it| it.opcode.operation == Operation::AtomicAcknowledge).len() - 21;
    }
    assert!(duplicates > 0);
}

#[test]
fn a_bad_atomic_fails_both_ends_and_touches_nothing() {
    let no_right = Access::all() - Access::REMOTE_ATOMIC;
    for (start, of_key, of_queue_pair, status) in [
        (4, Access::all(), Access::all(), REMOTE_INVALID_REQUEST),
        (MEMORY, Access::all(), Access::all(), REMOTE_ACCESS),
        (0, no_right, Access::all(), REMOTE_ACCESS),
        (0, Access::all(), no_right, REMOTE_INVALID_REQUEST),
    ] {
        let (mut net, ours, theirs) =
            Network::adjusted(|[init, ..]| init.access = Some(of_queue_pair));
        let local_key = net.server.register(DOMAIN, of_key, Sharing::Concurrent);
        let target = Segment { local_key, ..net.server.at(start..start + 8) };
        post_atomic(&mut net.client, ours, FETCH_ADD, 0, target, [1, 0]);
        net.settle();
        assert_eq!(net.client.statuses(), [status]);
        assert_eq!([net.client.state(ours), net.server.state(theirs)], [QpState::Error; 2]);
        assert!(net.client.is_untouched() && net.server.is_untouched());
    }
}

#[test]
fn atomics_count_against_the_read_depths() {
    let (mut net, ours, _) = Network::adjusted(|[.., send]| send.initiator_depth = Some(3));
    net.post(ours, READ, 8..16);
    for _ in 0..2 {
        post_atomic(&mut net.client, ours, FETCH_ADD, 0, net.server.at(0..8), [1, 0]);
    }
    net.settle();
    assert_eq!(net.client.statuses(), [SUCCESS, SUCCESS, REMOTE_INVALID_REQUEST]);

    for (depth, length) in [(0, 8), (2, 7), (2, 9)] {
        let (mut net, ours, _) = Network::adjusted(|[.., send]| send.initiator_depth = Some(depth));
        let list = [net.client.at(0..length)];
        assert_eq!(net.client.submit(ours, request(FETCH_ADD, &list)), Err(Some(libc::EINVAL)));
    }
}

#[test]
fn the_operands_and_the_result_are_where_the_specification_has_them() {
    let packet = |code, length| {
        [vec![code, 0x40, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0], (1..=length).collect(), vec![0; 4]]
            .concat()
    };
    let (swap, result) = (packet(0x13, 28), packet(0x12, 12));
    let [request, answer] = [&swap, &result].map(|bytes| Header::parse(bytes).unwrap().0);
    assert_eq!(request.opcode.operation, Operation::CompareSwap);
    assert_eq!((request.remote.address, request.remote.key), (0x0102_0304_0506_0708, 0x090a_0b0c));
    assert_eq!(request.operands.swap_or_add, 0x0d0e_0f10_1112_1314);
    assert_eq!(request.operands.compare, 0x1516_1718_191a_1b1c);
    assert_eq!(answer.original, 0x0506_0708_090a_0b0c);
    assert_eq!(request.emit(0, &mut [0; MAX_PACKET]).0, swap);
    assert_eq!(answer.emit(0, &mut [0; MAX_PACKET]).0, result);
}
