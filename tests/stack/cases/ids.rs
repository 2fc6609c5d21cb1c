//! IDs and event channels, step by step.

use std::time::Duration;

use ibcm::cm::{EventChannel, EventKind, Id, Parameters};
use ibcm::datapath::{CompletionQueue, QueuePair};
use ibcm::mad::{QpState, Qpn};
use ibcm::{ErrorKind, QueueSizes, Stack};
use ibcm_tests::{TIMEOUT, soft};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn next(channel: &EventChannel) -> EventKind {
    channel.next_event_timeout(TIMEOUT).unwrap().unwrap().kind
}

fn is_readable(channel: &EventChannel) -> bool {
    let mut watched = [PollFd::from_borrowed_fd(channel.descriptor().unwrap(), PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())).unwrap() == 1
}

fn attach(id: &Id) -> QueuePair<()> {
    let (domain, sizes) = (id.domain().unwrap(), QueueSizes::default());
    let mut completions = CompletionQueue::new(domain.device(), sizes.completions()).unwrap();
    let queue_pair = QueuePair::new(&domain, &mut completions, &sizes).unwrap();
    id.attach(queue_pair.control()).unwrap();
    queue_pair
}

/// A listener, and a client whose route to it is resolved.
fn routed(stack: &Stack, serving: &EventChannel, asking: &EventChannel) -> (Id, Id) {
    let (listener, client) = (serving.create_id().unwrap(), asking.create_id().unwrap());
    listener.bind((stack.addresses()[0], 0)).unwrap();
    listener.listen(0).unwrap();
    client.resolve_address(listener.local_address().unwrap(), TIMEOUT).unwrap();
    assert!(matches!(next(asking), EventKind::AddressResolved));
    client.resolve_route(TIMEOUT).unwrap();
    assert!(matches!(next(asking), EventKind::RouteResolved));
    (listener, client)
}

#[test]
fn attached_queue_pairs_follow_the_handshake_to_rts_and_the_disconnect_to_err() {
    let stack = soft();
    let (serving, asking) = (stack.event_channel(), stack.event_channel());
    let (_listener, client) = routed(&stack, &serving, &asking);
    let near = attach(&client);
    client.connect(&Parameters::default()).unwrap();
    let EventKind::ConnectRequest(server, terms) = next(&serving) else { panic!("no request") };
    assert_eq!(terms.qpn, near.number());
    let far = attach(&server);
    server.accept(&Parameters::default()).unwrap();
    assert!(matches!(next(&asking), EventKind::Established(Some(_))));
    assert!(matches!(next(&serving), EventKind::Established(None)));
    let states = || [&near, &far].map(|end| end.control().query().unwrap().state.unwrap());
    assert_eq!(states(), [QpState::ReadyToSend; 2]);

    client.disconnect().unwrap();
    assert!(matches!(next(&serving), EventKind::Disconnected));
    assert_eq!(states(), [QpState::Error, QpState::ReadyToSend]);
    server.disconnect().unwrap();
    assert!(matches!(next(&asking), EventKind::Disconnected));
    assert_eq!(states(), [QpState::Error; 2]);
    assert!(matches!(next(&asking), EventKind::TimeWaitExit));
}

#[test]
fn without_a_queue_pair_the_client_gets_the_response_and_establishes() {
    let stack = soft();
    let (serving, asking) = (stack.event_channel(), stack.event_channel());
    let (_listener, client) = routed(&stack, &serving, &asking);
    let mut parameters = Parameters::default();
    assert_eq!(client.connect(&parameters).unwrap_err().kind(), ErrorKind::InvalidInput);
    parameters.qpn = Some(Qpn(77));
    client.connect(&parameters).unwrap();
    let EventKind::ConnectRequest(server, _) = next(&serving) else { panic!("no request") };
    parameters.qpn = Some(Qpn(88));
    server.accept(&parameters).unwrap();
    assert!(matches!(next(&asking), EventKind::ConnectResponse(_)));
    assert_eq!(client.qp_attributes(QpState::ReadyToReceive).unwrap().peer_qpn, Some(Qpn(88)));
    client.establish().unwrap();
    assert!(matches!(next(&serving), EventKind::Established(None)));
}

#[test]
fn a_channel_is_readable_exactly_while_an_event_waits() {
    let stack = soft();
    let channel = stack.event_channel();
    let resolving = || {
        let id = channel.create_id().unwrap();
        id.resolve_address((stack.addresses()[0], 7), TIMEOUT).unwrap();
        id
    };
    assert!(!is_readable(&channel));
    let _read = resolving();
    ibcm_tests::eventually(|| is_readable(&channel));
    next(&channel);
    assert!(!is_readable(&channel));
    drop(resolving());
    assert!(!is_readable(&channel));
    assert!(channel.next_event_timeout(Duration::ZERO).unwrap().is_none());
}

#[test]
fn calls_out_of_order_are_errors() {
    let id = soft().event_channel().create_id().unwrap();
    let outcomes = [
        id.resolve_route(TIMEOUT),
        id.connect(&Parameters::default()),
        id.accept(&Parameters::default()),
        id.reject(&[]),
        id.establish(),
        id.disconnect(),
    ];
    assert_eq!(outcomes.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::WrongState; 6]);
}
