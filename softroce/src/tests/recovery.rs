//! Tests of how RC recovers from loss, silence and RNR NAKs, and of when it gives up.

use std::time::Duration;

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_mad::{RnrTimer, Timeout};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::network::{FIRST_PSN, LATENCY, MEMORY, Network};
use crate::packet::{Header, Opcode, Operation, Remote, Syndrome};

#[test]
fn mixed_traffic_survives_loss_duplication_and_reordering_across_the_wrap() {
    for seed in 0..60 {
        let mut net = Network::new([0.02, 0.1, 0.2][seed as usize % 3], seed);
        let mut random = StdRng::seed_from_u64(seed);
        let pairs = [(); 3].map(|()| net.connect(|_| ()));
        let (mut client, mut server) = (net.client.original.clone(), net.server.original.clone());
        let (mut posted, mut receives) = (vec![], vec![]);
        for (index, start) in (0..MEMORY).step_by(MEMORY / 64).enumerate() {
            let (ours, theirs) = pairs[index % 3];
            let range = start..start + random.random_range(0..MEMORY / 64);
            let operation = [SEND, WRITE, WRITE_WITH_IMMEDIATE, READ][random.random_range(0..4)];
            let (from, to) =
                if operation == READ { (&server, &mut client) } else { (&client, &mut server) };
            to[range.clone()].copy_from_slice(&from[range.clone()]);
            if matches!(operation, SEND | WRITE_WITH_IMMEDIATE) {
                receives.push((theirs, range.clone()));
            }
            posted.push((ours.0, range.len() as u64, SUCCESS));
            net.post(ours, operation, range);
        }
        for (theirs, range) in &receives {
            net.run_for(LATENCY * 20);
            net.server.receive(*theirs, &[net.server.at(range.clone())]);
        }
        net.settle();

        let mut done: Vec<_> =
            net.client.completed().iter().map(|it| (it.qpn, it.id, it.status)).collect();
        [&mut done, &mut posted].into_iter().for_each(|list| list.sort_by_key(|entry| entry.0));
        assert_eq!(done, posted, "seed {seed}");
        assert_eq!(net.server.statuses(), vec![SUCCESS; receives.len()], "seed {seed}");
        assert!(net.client.memory() == client && net.server.memory() == server, "seed {seed}");
    }
}

#[test]
fn a_gap_is_reported_once_and_repaired_without_a_timeout() {
    for (operation, naks) in [(WRITE, 1), (READ, 0)] {
        let (mut net, ours, _) = Network::connected();
        let mut to_lose = Some(FIRST_PSN.0 + 2);
        net.cable.loses =
            Box::new(move |header| to_lose.take_if(|psn| *psn == header.psn.0).is_some());
        net.post(ours, operation, 0..10_000);
        net.settle();
        assert_eq!(net.client.memory()[..10_000], net.server.memory()[..10_000]);
        let counters = net.client.transport.counters;
        assert_eq!((counters.naks_received, counters.timeouts), (naks, 0));
        let after_an_ack = net.cable.log.windows(2).filter(|pair| {
            let [(_, ack), (_, nak)] = [pair[0], pair[1]];
            let is_ack = ack.opcode == nak.opcode && ack.psn.0 + 1 == nak.psn.0;
            is_ack && nak.syndrome == Syndrome::OUT_OF_SEQUENCE
        });
        assert_eq!(after_an_ack.count() as u64, naks);
    }
}

#[test]
fn silence_is_fatal_exactly_when_timeout_and_retries_say() {
    for (exponent, retries) in [(14, 7), (14, 0), (20, 3)] {
        let timeout = Timeout::from_exponent(exponent);
        let (mut net, ours, _) = Network::adjusted(|[.., send]| {
            (send.ack_timeout, send.retry_count) = (Some(timeout), Some(retries));
        });
        net.cable.loses = Box::new(|_| true);
        (0..2).for_each(|_| net.post(ours, WRITE, 0..8));
        net.run_for(timeout.duration() * (u32::from(retries) + 1) - LATENCY);
        assert_eq!(net.client.statuses(), []);
        assert!(net.run_for(LATENCY));
        assert_eq!(net.client.statuses(), [RETRIES_EXCEEDED, FLUSHED]);
    }
}

#[test]
fn a_timeout_of_zero_waits_for_ever() {
    let (mut net, ours, _) =
        Network::adjusted(|[.., send]| send.ack_timeout = Some(Timeout::default()));
    net.cable.loses = Box::new(|_| true);
    net.post(ours, READ, 0..8);
    net.run_for(Duration::from_secs(3600));
    net.cable.loses = Box::new(|_| false);
    net.settle();
    assert_eq!(net.client.statuses(), [SUCCESS]);
}

#[test]
fn a_receiver_that_is_not_ready_is_asked_again_after_its_timer() {
    let (mut net, ours, _) = Network::adjusted(|[.., send]| send.rnr_retry_count = Some(2));
    net.post(ours, SEND, 0..8);
    net.settle();
    let period = RnrTimer::from_code(20).duration() + 2 * LATENCY;
    assert_eq!(
        net.times(|header| header.opcode.operation == Operation::Send),
        [0, 1, 2].map(|tries| period * tries)
    );
    assert_eq!(net.client.statuses(), [RNR_RETRIES_EXCEEDED]);
}

#[test]
fn seven_rnr_retries_outlast_any_pause() {
    let (mut net, ours, theirs) = Network::connected();
    net.post(ours, SEND, 0..5000);
    net.run_for(Duration::from_secs(30));
    net.server.receive(theirs, &[net.server.at(0..5000)]);
    net.settle();
    assert_eq!((net.client.statuses(), net.server.statuses()), (vec![SUCCESS], vec![SUCCESS]));
}

#[test]
fn dead_queue_pairs_give_the_window_back() {
    let (mut net, live, _) = Network::connected();
    for _ in 0..20 {
        let (ours, theirs) = net.connect(|_| ());
        net.server.transport.destroy(theirs, net.start, &mut net.cable).unwrap();
        net.post(ours, WRITE, 0..100_000);
    }
    net.post(live, WRITE, 0..MEMORY);
    net.run_for(Duration::from_millis(400));
    assert_eq!(net.client.statuses(), [SUCCESS]);
    net.settle();
    assert_eq!(net.client.statuses(), [RETRIES_EXCEEDED; 20]);
}

#[test]
fn a_long_read_is_paced_and_resumed_with_a_first_response() {
    let (mut net, _, theirs) = Network::connected();
    let ask = |net: &mut Network, from: usize| {
        let source = net.server.at(from * 256..200 * 256);
        let remote =
            Remote { address: source.address, key: source.local_key, length: source.length };
        let at = u64::from(FIRST_PSN.0) + from as u64;
        let header =
            Header { remote, ..Header::new(Opcode::only(Operation::ReadRequest), theirs, at) };
        net.cable.log.clear();
        net.server.transport.receive(net.client.address, &header, &[], net.cable.now);
        net.settle();
        let first = net.cable.log[0].1;
        assert_eq!((first.opcode.first, first.psn), (true, header.psn));
        net.times(|_| true).chunk_by(|a, b| a == b).map(<[_]>::len).collect::<Vec<_>>()
    };
    assert_eq!(ask(&mut net, 0), [64, 64, 64, 8]);
    assert_eq!(ask(&mut net, 130), [64, 6]);
}
