//! Tests of memory windows: binding, access through them, and invalidation from either end.

use std::ops::Range;

use ibcm_datapath::backend::opcode::*;
use ibcm_datapath::backend::status::*;
use ibcm_datapath::backend::{
    Bind, BindRange, Handle, Segment, SendRequest, Sharing, completion_flag, send_flag, wc_opcode,
};
use ibcm_mad::{Access, QpAttributes, QpState, Qpn};

use super::atomics::post_atomic;
use super::network::{DOMAIN, FIRST_PSN, Host, LATENCY, MEMORY, Network, request, steps};
use crate::packet::{Header, Opcode, Operation, Remote};

const BINDABLE: Access = Access::BIND_WINDOW.union(Access::LOCAL_WRITE);

/// A new window, and a region with no remote rights to bind it to.
fn plan(host: &mut Host, range: Range<usize>, access: Access) -> Bind {
    let region = Handle(host.register(DOMAIN, BINDABLE, Sharing::Concurrent) as usize);
    let key = host.transport.memory.create_window(DOMAIN, crate::WindowType::Two).unwrap();
    let (address, length) = (host.at(range.clone()).address, range.len() as u64);
    let range = BindRange { region, address, length, access: access.bits() };
    Bind { window: Handle(key as usize), key: key ^ 1, range }
}

fn post_bind(host: &mut Host, qpn: Qpn, bind: Bind) {
    host.submit(qpn, SendRequest { bind, ..request(BIND, &[]) }).unwrap();
}

fn whole(Bind { key, range, .. }: Bind) -> Segment {
    Segment { address: range.address, length: range.length as u32, local_key: key }
}

/// A connection whose server has bound a window.
fn opened(range: Range<usize>, access: Access) -> (Network, Qpn, Qpn, Bind) {
    let (mut net, ours, theirs) = Network::connected();
    let bind = plan(&mut net.server, range, access);
    post_bind(&mut net.server, theirs, bind);
    net.settle();
    assert_eq!(net.server.statuses(), [SUCCESS]);
    (net, ours, theirs, bind)
}

fn assert_write_is_refused(net: &mut Network, qpn: Qpn, remote: Segment) {
    net.client.post(qpn, WRITE, &[net.client.at(0..remote.length as usize)], remote);
    net.settle();
    assert_eq!(net.client.statuses().last(), Some(&REMOTE_ACCESS));
    assert!(net.server.is_untouched());
}

#[test]
fn a_window_is_bound_used_and_invalidated_by_the_peer_through_trouble() {
    for mut net in Network::lossy() {
        let (ours, theirs) = net.connect(|_| ());
        let mut bind = plan(&mut net.server, 1000..3000, Access::all());
        for (round, length) in [0, 16, 700].into_iter().enumerate() {
            bind.key ^= 1 << round;
            post_bind(&mut net.server, theirs, bind);
            net.server.receive(theirs, &[net.server.at(0..700)]);
            let data = round * 2000..round * 2000 + 2000;
            net.client.post(ours, WRITE, &[net.client.at(data.clone())], whole(bind));
            net.client.post(ours, READ, &[net.client.at(10_000..12_000)], whole(bind));
            post_atomic(&mut net.client, ours, FETCH_ADD, 2000, whole(bind), [0, 0]);
            let list = [net.client.at(0..length)];
            let flags = send_flag::SIGNALLED | send_flag::FENCE;
            let send = request(SEND_WITH_INVALIDATE, &list);
            net.client
                .submit(ours, SendRequest { flags, immediate_or_key: bind.key, ..send })
                .unwrap();
            net.settle();
            assert_eq!(net.client.statuses(), [SUCCESS; 4]);
            let [bound, got] = net.server.completed()[..] else { panic!("not two completions") };
            assert_eq!((bound.status, bound.opcode), (SUCCESS, wc_opcode::BIND));
            assert_eq!(
                (got.length as usize, got.flags, got.immediate_or_key),
                (length, completion_flag::INVALIDATED, bind.key)
            );
            assert!(net.server.memory()[1000..3000] == net.client.original[data.clone()]);
            assert!(net.client.memory()[10_000..12_000] == net.client.original[data]);
        }
        net.cable.fault_rate = 0.0;
        net.server.original = net.server.memory().to_vec();
        assert_write_is_refused(&mut net, ours, whole(bind));
    }
}

#[test]
fn local_work_is_done_once_and_completes_in_its_place_through_trouble() {
    for mut net in Network::lossy() {
        let (ours, _) = net.connect(|_| ());
        let mut bind = plan(&mut net.client, 0..8, Access::all());
        for round in 0..8 {
            bind.key ^= 1 << round;
            post_bind(&mut net.client, ours, bind);
            net.post(ours, READ, 0..3000);
            let flags = send_flag::SIGNALLED | [0, send_flag::FENCE][round % 2];
            let invalidate =
                SendRequest { flags, immediate_or_key: bind.key, ..request(INVALIDATE, &[]) };
            net.client.submit(ours, invalidate).unwrap();
            // It is no longer bound, which is harmless.
            net.client.post_key(ours, INVALIDATE, &[], bind.key);
        }
        net.settle();
        let done: Vec<_> = net.client.completed().iter().map(|it| (it.opcode, it.status)).collect();
        let round =
            [wc_opcode::BIND, wc_opcode::READ, wc_opcode::INVALIDATE, wc_opcode::INVALIDATE];
        assert_eq!(done, round.map(|opcode| (opcode, SUCCESS)).repeat(8));
    }
}

#[test]
fn a_window_opens_only_its_range_with_its_rights_and_key() {
    let wrong: [fn(Segment) -> Segment; 3] = [
        |it| Segment { address: it.address - 1, ..it },
        |it| Segment { length: it.length + 1, ..it },
        |it| Segment { local_key: it.local_key ^ 1, ..it },
    ];
    for wrong in wrong {
        let (mut net, ours, _, bind) = opened(100..1100, Access::all());
        assert_write_is_refused(&mut net, ours, wrong(whole(bind)));
    }
    let (mut net, ours, _, bind) = opened(100..1100, !Access::REMOTE_WRITE);
    assert_write_is_refused(&mut net, ours, whole(bind));

    let (mut net, _, theirs, bind) = opened(100..1100, Access::all());
    net.server.post(theirs, WRITE, &[whole(bind)], net.client.at(0..1000));
    net.settle();
    assert_eq!(net.server.statuses(), [LOCAL_PROTECTION]);
}

#[test]
fn a_window_serves_neither_another_queue_pair_nor_its_own_after_a_reset() {
    let (mut net, _, theirs, bind) = opened(0..1000, Access::all());
    let (other, _) = net.connect(|_| ());
    assert_write_is_refused(&mut net, other, whole(bind));

    let (ours, _) = net.connect(|[_, receive, _]| receive.peer_qpn = Some(theirs));
    let reset = QpAttributes::for_state(QpState::Reset);
    for step in [reset].into_iter().chain(steps(net.client.address, ours)) {
        net.server.transport.modify(theirs, &step, net.cable.now, &mut net.cable).unwrap();
    }
    assert_write_is_refused(&mut net, ours, whole(bind));
}

#[test]
fn a_bad_bind_fails_in_its_turn_and_holds_back_what_follows() {
    let spoilers: [fn(&mut Host, Qpn, &mut Bind); 7] = [
        |host, qpn, bind| {
            host.submit(qpn, SendRequest { bind: *bind, flags: 0, ..request(BIND, &[]) }).unwrap()
        },
        |_, _, bind| bind.key ^= 0x100,
        |_, _, bind| bind.range.length = MEMORY as u64 + 1,
        |host, _, bind| {
            bind.range.region.0 =
                host.register(DOMAIN, Access::LOCAL_WRITE, Sharing::Exclusive) as usize
        },
        |host, _, bind| {
            bind.range.region.0 =
                host.register(DOMAIN, Access::BIND_WINDOW, Sharing::Exclusive) as usize
        },
        |host, _, bind| {
            bind.range.region.0 = host.register(Handle(2), BINDABLE, Sharing::Exclusive) as usize
        },
        |host, _, bind| host.transport.memory.destroy_window(bind.key).unwrap(),
    ];
    for spoil in spoilers {
        let (mut net, ours, _) = Network::connected();
        let mut bind = plan(&mut net.client, 0..8, Access::REMOTE_WRITE);
        spoil(&mut net.client, ours, &mut bind);
        net.post(ours, READ, 0..8);
        post_bind(&mut net.client, ours, bind);
        net.post(ours, WRITE, 8..16);
        net.settle();
        assert_eq!(net.client.statuses(), [SUCCESS, WINDOW_BIND, FLUSHED]);
        assert!(net.server.is_untouched());
    }
}

#[test]
fn a_region_stays_until_its_window_is_invalidated_or_destroyed() {
    for destroy in [false, true] {
        let (mut net, ours, theirs, bind) = opened(0..1000, Access::all());
        let region = bind.range.region.0 as u32;
        let refusal = net.server.transport.memory.deregister(region).unwrap_err();
        assert_eq!(refusal.raw_os_error(), Some(libc::EBUSY));
        match destroy {
            true => net.server.transport.memory.destroy_window(bind.key).unwrap(),
            false => net.server.post_key(theirs, INVALIDATE, &[], bind.key),
        }
        assert_write_is_refused(&mut net, ours, whole(bind));
        net.server.transport.memory.deregister(region).unwrap();
    }
}

#[test]
fn no_byte_is_read_once_an_invalidation_is_reported() {
    let (mut net, _, theirs, bind) = opened(0..200 * 256, Access::all());
    let remote = Remote { address: bind.range.address, key: bind.key, length: 200 * 256 };
    let read = Header::new(Opcode::only(Operation::ReadRequest), theirs, FIRST_PSN.0.into());
    let ask = |net: &mut Network| {
        net.server.transport.receive(
            net.client.address,
            &Header { remote, ..read },
            &[],
            net.cable.now,
        );
    };
    let responses =
        |net: &Network| net.times(|it| it.opcode.operation == Operation::ReadResponse).len();
    ask(&mut net);
    net.run_for(LATENCY / 2);
    net.server.post_key(theirs, INVALIDATE, &[], bind.key);
    net.run_for(LATENCY / 2);
    assert_eq!((net.server.statuses(), responses(&net)), (vec![SUCCESS], 64));
    ask(&mut net);
    net.settle();
    assert_eq!(responses(&net), 64);
}

#[test]
fn a_send_with_invalidate_lets_the_read_before_it_finish() {
    let (mut net, ours, theirs, bind) = opened(0..1000, Access::all());
    net.server.receive(theirs, &[]);
    net.client.post(ours, READ, &[net.client.at(0..1000)], whole(bind));
    net.client.post_key(ours, SEND_WITH_INVALIDATE, &[], bind.key);
    net.settle();
    assert_eq!((net.client.statuses(), net.server.statuses()), (vec![SUCCESS; 2], vec![SUCCESS]));
    assert!(net.client.memory()[..1000] == net.server.original[..1000]);
}

#[test]
fn a_key_that_cannot_be_invalidated_fails_the_end_that_has_it() {
    let keys: [fn(&mut Host, Bind) -> u32; 4] = [
        |host, _| host.key,
        |_, bind| bind.key ^ 2,
        |_, bound_for_another_peer| bound_for_another_peer.key,
        |host, _| plan(host, 0..8, Access::all()).key,
    ];
    for key in keys {
        let (mut net, first, _, bind) = opened(0..1000, Access::all());
        let (ours, theirs) = net.connect(|_| ());
        (0..2).for_each(|_| net.server.receive(theirs, &[]));
        net.client.post_key(ours, SEND_WITH_INVALIDATE, &[], key(&mut net.server, bind));
        net.settle();
        net.client.post(first, READ, &[net.client.at(0..1000)], whole(bind));
        net.settle();
        assert_eq!(net.server.statuses(), [REMOTE_INVALID_REQUEST, FLUSHED]);
        assert_eq!(net.client.statuses(), [SUCCESS; 2]);
    }
    for key in &keys[..2] {
        let (mut net, _, theirs, bind) = opened(0..1000, Access::all());
        let key = key(&mut net.server, bind);
        net.server.post_key(theirs, INVALIDATE, &[], key);
        net.settle();
        assert_eq!(net.server.statuses(), [LOCAL_OPERATION]);
    }
}
