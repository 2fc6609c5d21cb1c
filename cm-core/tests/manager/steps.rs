//! The steps before a handshake, options, and calls out of order.

use ibcm_mad::{Access, QpState, RnrTimer};

use super::*;

#[test]
fn a_failed_step_can_be_tried_again() {
    let (mut host, peer) = (Host::new(), at(SERVICE));
    let id = host.bound("0.0.0.0:5000", None);
    host.cm.options(id).unwrap().type_of_service = 0x68;
    for answer in [Err("absent"), Ok(resolution("192.0.2.1".parse().unwrap()).into())] {
        host.cm.resolve_address(id, peer).unwrap();
        host.cm.address_resolved(id, answer);
    }
    for answer in [Err("no path"), Ok(link(host.mtu))] {
        let query = host.cm.resolve_route(id).unwrap();
        assert_eq!((query.service_id.0, query.source_port), (0x0106_0000 + 7000, 5000));
        assert_eq!(query.type_of_service, 0x68);
        host.cm.route_resolved(host.now, id, answer.map(found));
    }
    let events =
        r#"AddressFailed("absent"), AddressResolved, RouteFailed("no path"), RouteResolved"#;
    assert_eq!(host.events(), events);
    assert_eq!(host.cm.local_address(id), Some(at("192.0.2.2:5000")));
}

#[test]
fn a_channel_keeps_the_order_of_events_and_has_none_for_a_destroyed_id() {
    let mut host = Host::new();
    let ids = [(); 4].map(|()| host.bound("0.0.0.0:5000", None));
    for id in ids {
        host.cm.resolve_address(id, at(SERVICE)).unwrap();
    }
    host.cm.destroy_id(host.now, ids[3]);
    for position in [2, 3, 1, 0] {
        host.cm.address_resolved(ids[position], Err("absent"));
    }
    host.cm.destroy_id(host.now, ids[1]);
    assert_eq!([host.event().0, host.event().0], [ids[2], ids[0]]);
    assert!(!host.cm.has_event(host.channel));
}

#[test]
fn options_reach_the_request_and_the_queue_pair() {
    let time = Timeout::from_exponent;
    let (mut client, mut server) = pair();
    let listener = server.listen(SERVICE, 0);
    server.cm.options(listener).unwrap().rnr_timer = RnrTimer::from_code(12);
    let ours = client.resolved(SERVICE, |options| {
        (options.mtu, options.ack_timeout) = (Some(Mtu::Bytes512), Some(time(20)));
        (options.cm_timeout, options.max_cm_retries) = (time(14), 2);
    });
    let access = |host: &mut Host, id| host.cm.qp_attributes(id, QpState::Init).unwrap().access;
    assert_eq!(access(&mut client, ours), Some(Access::empty()));
    client.cm.connect(client.now, ours, &params(1, b"")).unwrap();
    let mad = client.sent().remove(0);
    let Message::Request(request) = &mad.message else { panic!() };
    assert_eq!((request.local_cm_timeout, request.max_cm_retries), (time(14), 2));
    server.gets(&mad);
    let (theirs, _) = server.event();
    server.accept(theirs).unwrap();
    server.talks(&mut client);
    for (mut host, id, rnr_code) in [(client, ours, 14), (server, theirs, 12)] {
        let [rtr, rts] = [QpState::ReadyToReceive, QpState::ReadyToSend]
            .map(|state| host.cm.qp_attributes(id, state).unwrap());
        assert_eq!((rtr.mtu, rts.ack_timeout), (Some(Mtu::Bytes512), Some(time(20))));
        assert_eq!(rtr.rnr_timer, Some(RnrTimer::from_code(rnr_code)));
        assert_eq!(access(&mut host, id), Some(Access::REMOTE_WRITE));
    }
}

/// An ID in `state`, or a destroyed one.
fn id_in(state: Option<IdState>) -> (Host, IdKey) {
    use IdState::*;
    let mut host = Host::new();
    let id = match state {
        None | Some(Idle) => host.cm.create_id(host.channel, IdKind::default()),
        Some(Bound) => host.bound(SERVICE, None),
        Some(Listening) => host.listen(SERVICE, 0),
        Some(RouteResolved) => host.resolved(SERVICE, |_| {}),
        Some(Connecting) => host.connect(SERVICE),
        _ => {
            let stages = [requested(), accepted(), connected()];
            let mut ends = stages.into_iter().flat_map(|(a, b, c, d)| [(a, b), (c, d)]);
            return ends.find(|(host, id)| host.cm.state(*id) == state).unwrap();
        }
    };
    if state.is_none() {
        host.cm.destroy_id(host.now, id);
    }
    host.sent();
    (host, id)
}

#[test]
fn a_call_out_of_order_changes_and_sends_nothing() {
    use IdState::*;
    type Call = fn(&mut Host, IdKey) -> Result<(), CallError>;
    fn address() -> Address {
        at(SERVICE)
    }
    let calls: [(Call, &[IdState]); 10] = [
        (|host, id| host.cm.bind(id, binding(address(), None)), &[Idle]),
        (|host, id| host.cm.listen(id, 0), &[Bound]),
        (|host, id| host.cm.resolve_address(id, address()).map(drop), &[Bound]),
        (|host, id| host.cm.resolve_route(id).map(drop), &[]),
        (|host, id| host.cm.connect(host.now, id, &params(1, b"")), &[RouteResolved]),
        (Host::accept, &[Requested]),
        (|host, id| host.cm.establish(host.now, id), &[Responded]),
        (|host, id| host.cm.notify(host.now, id), &[Accepting]),
        (|host, id| host.cm.reject(host.now, id, b""), &[Requested, Accepting, Responded]),
        (|host, id| host.cm.disconnect(host.now, id), &[Accepting, Connected]),
    ];
    let states = [
        Idle,
        Bound,
        Listening,
        RouteResolved,
        Connecting,
        Requested,
        Accepting,
        Responded,
        Connected,
    ];
    for state in states.map(Some).into_iter().chain([None]) {
        for (number, (call, allowed)) in calls.iter().enumerate() {
            let (mut host, id) = id_in(state);
            let outcome = call(&mut host, id);
            if state.is_some_and(|state| allowed.contains(&state)) {
                assert_eq!(outcome, Ok(()), "call {number} in {state:?}");
                assert_ne!(host.cm.state(id), state);
            } else {
                let error = state.map_or(CallError::Destroyed, CallError::WrongState);
                assert_eq!(outcome, Err(error), "call {number}");
                assert_eq!(
                    (host.cm.state(id), host.sent(), host.events()),
                    (state, vec![], "".into())
                );
            }
        }
    }
}
