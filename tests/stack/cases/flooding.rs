//! A flood of requests. `benches/flood.rs` measures the memory that a million take.

use std::time::Duration;

use ibcm::cm::{EventKind, Parameters};
use ibcm::mad::Qpn;
use ibcm_tests::flood::{Flood, connect_after_flood};
use ibcm_tests::{TIMEOUT, connect, exchange, listen, options, soft};

#[test]
fn a_flood_fills_only_the_backlog_and_spares_real_clients() {
    const SOURCES: usize = 8;
    const BACKLOG: usize = 100;
    let server = soft();
    let listener = listen(&server, &options().backlog(BACKLOG));
    let established = connect(&soft(), &listener, &options());
    Flood::new(&listener, SOURCES).run(&server, 5000, || exchange(&established));
    let held = server.counters().connections;
    assert!((BACKLOG + 1..=BACKLOG + 1 + SOURCES).contains(&held), "{held} are held");
    exchange(&connect_after_flood(&listener));
    exchange(&established);
}

#[test]
fn requests_that_are_never_confirmed_take_only_their_senders_share_of_the_backlog() {
    let (listener, silent) = (listen(&soft(), &options().backlog(8)), soft());
    let channel = silent.event_channel();
    let await_event = |is_it: fn(&EventKind) -> bool| {
        while !is_it(&channel.next_event().unwrap().kind) {}
    };
    let request = |number| {
        let (id, mut parameters) = (channel.create_id().unwrap(), Parameters::default());
        parameters.qpn = Some(Qpn(number));
        id.resolve_address(listener.addresses()[0], TIMEOUT).unwrap();
        await_event(|kind| matches!(kind, EventKind::AddressResolved));
        id.resolve_route(TIMEOUT).unwrap();
        await_event(|kind| matches!(kind, EventKind::RouteResolved));
        id.connect(&parameters).unwrap();
        id
    };
    let _ids: Vec<_> = (100..120).map(request).collect();
    let _unconfirmed = [(); 4].map(|()| listener.accept_timeout(TIMEOUT).unwrap());
    assert!(listener.accept_timeout(Duration::from_millis(500)).is_err());
    exchange(&connect(&soft(), &listener, &options()));
}
