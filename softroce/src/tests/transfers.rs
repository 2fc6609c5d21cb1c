//! Tests of RC on a network without faults: each kind of request, its flags, and the states of a
//! queue pair.

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::send_flag::{FENCE, INLINE, SIGNALLED};
use ibcm_datapath::backend::status::{FLUSHED, SUCCESS};
use ibcm_datapath::backend::{Segment, WorkCompletion, completion_flag, wc_opcode};
use ibcm_mad::{QpAttributes, QpState};

use super::network::{LATENCY, Network, steps};
use crate::packet::Operation;
use crate::transport::CompletionQueue;

#[test]
fn every_operation_moves_exactly_its_bytes() {
    for length in [0, 1, 255, 256, 257, 512, 60_001] {
        for operation in [SEND, SEND_WITH_IMMEDIATE, WRITE, WRITE_WITH_IMMEDIATE, READ] {
            let (mut net, ours, theirs) = Network::connected();
            let range = 3..3 + length;
            net.server.receive(theirs, &[net.server.at(3..70_000)]);
            net.post(ours, operation, range.clone());
            net.settle();

            let (from, to) = if operation == READ {
                (&net.server, &net.client)
            } else {
                (&net.client, &net.server)
            };
            let mut expected = to.original.clone();
            expected[range.clone()].copy_from_slice(&from.original[range]);
            assert!(to.memory() == expected && from.is_untouched(), "{operation} of {length}");
            assert_eq!(net.client.statuses(), [SUCCESS]);

            let summary = |done: &WorkCompletion| {
                (done.opcode, done.length as usize, done.flags, done.immediate_or_key)
            };
            let immediate = |kind| (kind, length, completion_flag::IMMEDIATE, 0x0102_0304);
            let expected = match operation {
                SEND => Some((wc_opcode::RECEIVE, length, 0, 0)),
                SEND_WITH_IMMEDIATE => Some(immediate(wc_opcode::RECEIVE)),
                WRITE_WITH_IMMEDIATE => Some(immediate(wc_opcode::RECEIVE_OF_WRITE)),
                _ => None,
            };
            assert_eq!(net.server.completed().first().map(summary), expected);
            assert_eq!(net.client.transport.counters.resends, 0);
        }
    }
}

#[test]
fn buffers_are_gathered_and_scattered_inline_or_not() {
    for inline in [0, INLINE] {
        let (mut net, ours, theirs) = Network::connected();
        let from = [1000..1300, 7..7, 5..205].map(|range| net.client.at(range));
        let from = from.map(|part| Segment { local_key: part.local_key ^ inline, ..part });
        net.server
            .receive(theirs, &[900..901, 2000..2400, 0..200].map(|range| net.server.at(range)));
        net.client.try_post(ours, SEND, SIGNALLED | inline, &from, Segment::default()).unwrap();
        net.settle();
        let (sent, got) = (net.client.memory(), net.server.memory());
        assert_eq!(
            [&sent[1000..1300], &sent[5..205]].concat(),
            [&got[900..901], &got[2000..2400], &got[..99]].concat()
        );
    }
}

#[test]
fn only_signalled_requests_complete_and_a_full_queue_says_so() {
    let (mut net, ours, _) = Network::connected();
    let remote = net.server.at(0..0);
    let mut write = |length: usize, flags| {
        net.client.try_post(ours, WRITE, flags, &[net.client.at(0..length)], remote)
    };
    assert_eq!(write(601, INLINE), Err(Some(libc::EINVAL)));
    (1..=32)
        .for_each(|length| write(length, if length % 16 == 0 { SIGNALLED } else { 0 }).unwrap());
    assert_eq!(write(1, 0), Err(Some(libc::ENOMEM)));
    net.settle();
    assert_eq!(net.client.completed().iter().map(|done| done.id).collect::<Vec<_>>(), [16, 32]);
}

#[test]
fn a_fenced_write_sends_what_the_read_before_it_brought() {
    let (mut net, ours, _) = Network::connected();
    net.post(ours, READ, 0..900);
    let copy = net.server.at(1000..1900);
    net.client.try_post(ours, WRITE, FENCE, &[net.client.at(0..900)], copy).unwrap();
    net.settle();
    assert_eq!(net.server.memory()[1000..1900], net.server.original[..900]);
}

#[test]
fn reads_keep_to_the_initiator_depth() {
    let (mut net, ours, _) = Network::connected();
    (0..5).for_each(|_| net.post(ours, READ, 0..8));
    net.settle();
    let asked = net.times(|header| header.opcode.operation == Operation::ReadRequest);
    assert_eq!(asked, [0, 0, 2, 2, 4].map(|trips| LATENCY * trips));
    assert_eq!(net.client.statuses(), [SUCCESS; 5]);
}

#[test]
fn queue_pairs_to_one_peer_take_turns_in_one_window() {
    let mut net = Network::new(0.0, 0);
    let pairs = [(); 8].map(|()| net.connect(|_| ()));
    pairs.iter().for_each(|&(ours, _)| net.post(ours, WRITE, 0..100_000));
    net.settle();
    let writes = net.times(|header| header.opcode.operation == Operation::Write);
    assert_eq!(writes.chunk_by(|a, b| a == b).map(<[_]>::len).max(), Some(64));
    for (_, theirs) in pairs {
        let end = *net.times(|header| header.destination == theirs).last().unwrap();
        assert!(end > *writes.last().unwrap() * 9 / 10, "one was done early, at {end:?}");
    }
}

#[test]
fn an_error_state_flushes_after_acknowledging_what_came() {
    let (mut net, ours, theirs) = Network::connected();
    (0..2).for_each(|_| net.server.receive(theirs, &[]));
    net.cable.loses = Box::new(|_| true);
    net.post(ours, SEND, 0..0);
    net.run_for(LATENCY);
    net.cable.loses = Box::new(|_| false);
    let (now, send) = net.cable.log[0];
    net.server.transport.receive(net.client.address, &send, &[], now);
    let error = QpAttributes::for_state(QpState::Error);
    net.server.transport.modify(theirs, &error, now, &mut net.cable).unwrap();
    net.server.post(theirs, SEND, &[], Segment::default());
    net.settle();
    assert_eq!(net.server.statuses(), [SUCCESS, FLUSHED, FLUSHED]);
    assert_eq!(net.client.statuses(), [SUCCESS]);
}

#[test]
fn transitions_are_checked_and_remembered() {
    let mut net = Network::new(0.0, 0);
    let qpn = net.client.create();
    let [init, receive, send] = steps(net.server.address, qpn);
    let (mut incomplete, mut excessive, mut too_deep) = (receive, receive, send);
    (incomplete.mtu, excessive.retry_count, too_deep.initiator_depth) = (None, Some(1), Some(17));
    for (step, refusal) in [
        (receive, Some("from RESET to RTR")),
        (init, None),
        (incomplete, Some("without mtu")),
        (excessive, Some("and set retry_count")),
        (receive, None),
        (too_deep, Some("initiator_depth 17 is out of range")),
        (send, None),
    ] {
        let early = net.client.try_post(qpn, SEND, 0, &[], Segment::default());
        assert_eq!(early, Err(Some(libc::EINVAL)));
        let result = net.client.transport.modify(qpn, &step, net.start, &mut net.cable);
        let words = result.err().map(|error| error.to_string());
        assert_eq!(words.is_some(), refusal.is_some(), "{words:?}");
        assert!(words.unwrap_or_default().ends_with(refusal.unwrap_or_default()));
    }
    let all = net.client.transport.query(qpn).unwrap();
    assert_eq!(
        (all.access, all.address, all.send_psn),
        (init.access, receive.address, send.send_psn)
    );
}

#[test]
fn a_completion_queue_reports_an_overrun() {
    let queue = CompletionQueue::new(1, Box::new(|_| ()));
    let mut into = [WorkCompletion::default(); 2];
    into.into_iter().for_each(|done| queue.push(done, false));
    assert_eq!(queue.poll(&mut into).unwrap(), 1);
    assert!(queue.poll(&mut into).is_err());
}
