//! Tests of shared receive queues with RC queue pairs.

use std::ptr;

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_datapath::backend::{ReceiveRequest, WorkCompletion};
use ibcm_mad::{QpAttributes, QpState};

use super::network::{DOMAIN, Host, LATENCY, Network};

const SLOT: usize = 6000;

fn share(host: &mut Host, depth: u32) {
    host.shared_queue = Some(host.transport.create_shared(DOMAIN, depth, 1));
}

/// Posts one slot of the host's memory as a receive, with the slot's number as its ID.
fn offer(host: &mut Host, slot: usize) -> Result<(), Option<i32>> {
    let segments = &host.at(slot * SLOT..(slot + 1) * SLOT);
    let request = ReceiveRequest { id: slot as u64, next: ptr::null(), segments, segment_count: 1 };
    // SAFETY: the segment is alive.
    let result = unsafe { host.transport.post_shared(host.shared_queue.unwrap(), &[request]) };
    result.map_err(|refusal| refusal.cause.raw_os_error())
}

fn outcomes(host: &Host) -> Vec<(u64, u32, u32)> {
    host.completed().iter().map(|done| (done.id, done.qpn, done.status)).collect()
}

#[test]
fn interleaved_messages_each_get_a_receive_of_their_own_through_trouble() {
    for mut net in Network::lossy() {
        share(&mut net.server, 24);
        let pairs = [(); 3].map(|()| net.connect(|_| ()));
        // A message's length says which it is.
        for index in 0..24 {
            net.post(pairs[index % 3].0, SEND, index..SLOT);
        }
        for slot in 0..24 {
            offer(&mut net.server, slot).unwrap();
            net.run_for(LATENCY * (slot as u32 / 12) * 50);
        }
        net.settle();
        assert_eq!(net.client.statuses(), [SUCCESS; 24]);
        let (done, mut due) = (net.server.completed(), [0, 1, 2]);
        assert_eq!(done.len(), 24);
        for WorkCompletion { id, qpn, length, .. } in done {
            let index = SLOT - length as usize;
            assert_eq!((index, qpn), (due[index % 3], pairs[index % 3].1.0));
            due[index % 3] += 3;
            let arrived = &net.server.memory()[id as usize * SLOT..][..length as usize];
            assert!(arrived == &net.client.original[index..SLOT]);
        }
    }
}

#[test]
fn a_queue_pair_that_ends_flushes_only_the_receive_that_it_has_begun() {
    for end in [QpState::Error, QpState::Reset] {
        let mut net = Network::new(0.0, 0);
        share(&mut net.server, 2);
        let [cut, idle, live] = [(); 3].map(|()| net.connect(|_| ()));
        (0..2).for_each(|slot| offer(&mut net.server, slot).unwrap());
        assert_eq!(offer(&mut net.server, 2), Err(Some(libc::ENOMEM)));
        net.cable.loses = Box::new(|header| !header.opcode.first);
        net.post(cut.0, SEND, 0..1000);
        net.run_for(LATENCY * 2);
        for (_, qpn) in [idle, cut] {
            let change = QpAttributes::for_state(end);
            net.server.transport.modify(qpn, &change, net.cable.now, &mut net.cable).unwrap();
        }
        net.post(live.0, WRITE_WITH_IMMEDIATE, 0..8);
        net.settle();
        assert_eq!(outcomes(&net.server), [(0, cut.1.0, FLUSHED), (1, live.1.0, SUCCESS)]);
    }
}

#[test]
fn a_message_that_does_not_fit_costs_one_receive() {
    let mut net = Network::new(0.0, 0);
    share(&mut net.server, 2);
    let pairs = [(); 2].map(|()| net.connect(|_| ()));
    (0..2).for_each(|slot| offer(&mut net.server, slot).unwrap());
    for ((ours, _), length) in pairs.into_iter().zip([SLOT + 1, SLOT]) {
        net.post(ours, SEND, 0..length);
        net.settle();
    }
    assert_eq!(
        outcomes(&net.server),
        [(0, pairs[0].1.0, LOCAL_LENGTH), (1, pairs[1].1.0, SUCCESS)]
    );

    let queue = net.server.shared_queue.unwrap();
    for (_, theirs) in pairs {
        assert!(net.server.transport.destroy_shared(queue).is_err());
        net.server.transport.destroy(theirs, net.cable.now, &mut net.cable).unwrap();
    }
    net.server.transport.destroy_shared(queue).unwrap();
}
