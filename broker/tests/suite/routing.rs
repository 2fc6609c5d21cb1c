//! Single MADs, and what the router does with each.

use std::iter::from_fn;
use std::time::{Duration, Instant};

use ibcm_broker::Slot;
use ibcm_broker::router::{Availability, ForeignId, Output, Router};
use ibcm_cm_core::{CountingChoices, Endpoint, RepParams, Transmit};
use ibcm_mad::cm::*;
use ibcm_mad::{CommId, Pkey, Qpn, ServiceId};

use crate::fixtures::{arrival, binding, link, proposal, via};
use crate::world::{BROKER, Plan, REMOTE, SLOTS, World};

/// The comm IDs of a world's two ends, and one of a third client.
const IDS: [CommId; 3] = [CommId(1 << 22 | 7), CommId(2 << 22 | 7), CommId(3 << 22 | 7)];

/// A REQ from a host and the REP to it, with the queue pairs of a world's ends.
fn handshake(from: u8, [asker, answerer]: [CommId; 2]) -> [Message; 2] {
    let (now, to) = (Instant::now(), BROKER + REMOTE - from);
    let [mut active, mut passive] = [asker, answerer].map(|CommId(comm_id)| {
        Endpoint::new(Box::new(CountingChoices { comm_id, psn: 1, transaction_id: 2 }))
    });
    active.connect(now, link(from, to), &proposal());
    let request = active.poll_transmit().unwrap().mad;
    let incoming = passive.receive(now, via(from), &request.encode()).unwrap();
    let id = passive.admit(incoming, link(to, from), None);
    let acceptance = RepParams {
        ece: Ece::default(),
        qpn: Qpn(0x5e),
        rnr_retry_count: 4,
        flow_control: false,
        srq: false,
        private_data: [0; 196],
    };
    passive.accept(now, id, &acceptance).unwrap();
    [request.message, passive.poll_transmit().unwrap().mad.message]
}

fn request(sender: CommId) -> Message {
    handshake(REMOTE, [sender, IDS[1]])[0].clone()
}

fn disconnect() -> Message {
    let (sender, receiver, receiver_qpn) = (IDS[0], IDS[1], Qpn(0x5e));
    let private_data = [0; 220];
    Message::DisconnectRequest(DisconnectRequest { sender, receiver, receiver_qpn, private_data })
}

fn lookup() -> Message {
    let (pkey, service_id) = (Pkey::DEFAULT, ServiceId(1));
    Message::SidrRequest(SidrRequest { request_id: 5, pkey, service_id, private_data: [0; 216] })
}

fn mad(message: Message) -> CmMad {
    CmMad { class_version: CLASS_VERSION, transaction_id: 3, message }
}

fn hear(router: &mut Router, message: Message, availability: Availability) -> Vec<Output> {
    let (mad, at) = (mad(message), Ok(arrival(REMOTE, BROKER)));
    router.incoming(Duration::ZERO, via(REMOTE), (mad.encode(), Some(&mad)), at, &|_, _| {
        availability
    });
    from_fn(|| router.poll_output()).collect()
}

fn say(router: &mut Router, slot: Slot, message: Message) -> Result<Vec<Output>, ForeignId> {
    router.outgoing(
        Duration::ZERO,
        slot,
        Transmit { via: via(REMOTE), mad: mad(message) },
        None,
    )?;
    Ok(from_fn(|| router.poll_output()).collect())
}

fn sent(outputs: &[Output]) -> &Message {
    let [Output::Send(transmit)] = outputs else { panic!("{outputs:?}") };
    &transmit.mad.message
}

fn is_rejection(outputs: &[Output], reason: RejectReason) -> bool {
    matches!(sent(outputs), Message::Reject(reject) if reject.reason == reason)
}

fn established(hosts: [u8; 2]) -> Router {
    let mut world = World::new(hosts, Plan::Stay, None);
    world.settle();
    world.router
}

#[test]
fn what_nobody_owns_is_answered() {
    let mut router = Router::default();
    let mut answer = |message| hear(&mut router, message, Availability::Nobody);
    assert!(is_rejection(&answer(request(IDS[0])), RejectReason::InvalidServiceId));
    let Message::SidrReply(reply) = sent(&answer(lookup())).clone() else { panic!() };
    assert_eq!((reply.request_id, reply.status), (5, SidrStatus::Unsupported));
    let confirmation = Message::DisconnectReply(Rtu::new(IDS[1], IDS[0]));
    assert_eq!(sent(&answer(disconnect())), &confirmation);
    assert!(router.holds_no_record());
}

#[test]
fn a_message_for_an_absent_owner_is_dropped_not_refused() {
    let mut router = established([REMOTE, BROKER]);
    let Message::Request(fresh) = request(CommId(99)) else { panic!() };
    let fresh = Message::Request(Request { qpn: Qpn(99), ..fresh });
    for message in [fresh, request(IDS[0]), lookup(), disconnect()] {
        assert_eq!(
            hear(&mut router, message, Availability::NotNow("absent")),
            [Output::Dropped("absent")]
        );
        assert!(router.poll_change().is_none());
    }
}

#[test]
fn duplicate_requests_and_rej_4_reach_the_owner_after_its_listener_closed() {
    let mut router = Router::default();
    router.listen(SLOTS[1], binding());
    let gives_up = Message::Reject(Reject {
        sender: IDS[0],
        receiver: CommId(0),
        answered: Answered::Other,
        reason: RejectReason::Timeout,
        info: AdditionalInfo::new(&u64::from(REMOTE).to_be_bytes()).unwrap(),
        private_data: [0; 148],
    });
    for message in [request(IDS[0]), request(IDS[0]), gives_up] {
        let outputs = hear(&mut router, message, Availability::Ready);
        assert!(matches!(outputs[..], [Output::Deliver(Slot(2), ..)]), "{outputs:?}");
        router.stop_listening(SLOTS[1], &binding());
    }
}

#[test]
fn a_request_shows_another_clients_connection_stale() {
    let mut router = established([REMOTE, BROKER]);
    router.stop_listening(SLOTS[1], &binding());
    router.listen(Slot(3), binding());
    let outputs = hear(&mut router, request(CommId(99)), Availability::Ready);
    assert_eq!(outputs[0], Output::Stale(SLOTS[1], IDS[1]));
    assert!(is_rejection(&outputs[1..], RejectReason::StaleConnection));
    let outputs = hear(&mut router, request(CommId(100)), Availability::Ready);
    assert!(matches!(outputs[..], [Output::Deliver(Slot(3), ..)]), "{outputs:?}");
}

#[test]
fn a_reply_shows_another_clients_connection_stale() {
    let mut router = established([BROKER, REMOTE]);
    let [request, reply] = handshake(BROKER, [IDS[2], CommId(99)]);
    say(&mut router, Slot(3), request).unwrap();
    let outputs = hear(&mut router, reply, Availability::Ready);
    assert_eq!(outputs[0], Output::Stale(SLOTS[0], IDS[0]));
    assert!(is_rejection(&outputs[1..], RejectReason::StaleConnection));
}

#[test]
fn a_client_cannot_use_anothers_ids() {
    let mut router = established([BROKER, REMOTE]);
    for message in [disconnect(), request(IDS[0]), lookup()] {
        assert!(say(&mut router, Slot(3), message).is_err());
    }
    for names in router.recorded(SLOTS[0]) {
        router.forget(Slot(3), names);
    }
    assert_eq!((router.record_count(), router.poll_output()), (1, None));
}

#[test]
fn a_client_cannot_answer_a_request_that_it_was_not_given() {
    let mut router = Router::default();
    router.listen(SLOTS[1], binding());
    let [request, reply] = handshake(REMOTE, [IDS[0], IDS[2]]);
    hear(&mut router, request, Availability::Ready);
    assert_eq!(say(&mut router, Slot(3), reply), Ok(vec![Output::Dropped("unasked")]));
}

#[test]
fn a_client_cannot_answer_a_lookup_that_it_was_not_given() {
    let mut router = Router::default();
    let Message::SidrRequest(mut asked) = lookup() else { panic!() };
    let refusal = sent(&hear(&mut router, lookup(), Availability::Nobody)).clone();
    asked.service_id = binding().service_id;
    router.listen(SLOTS[1], binding());
    hear(&mut router, Message::SidrRequest(asked), Availability::Ready);
    assert_eq!(say(&mut router, Slot(3), refusal.clone()), Ok(vec![Output::Dropped("unasked")]));
    assert_eq!(sent(&say(&mut router, SLOTS[1], refusal.clone()).unwrap()), &refusal);
}

#[test]
fn a_late_copy_of_a_request_that_nobody_wanted_reaches_no_new_listener() {
    let mut router = Router::default();
    let refusal = hear(&mut router, request(IDS[0]), Availability::Nobody);
    router.listen(SLOTS[1], binding());
    assert_eq!(hear(&mut router, request(IDS[0]), Availability::Ready), refusal);
    assert!(matches!(
        hear(&mut router, request(IDS[2]), Availability::Ready)[..],
        [Output::Deliver(..)]
    ));
}

fn hear_in_own_version(
    router: &mut Router,
    message: Message,
    availability: Availability,
) -> Vec<Output> {
    let (mad, at) = (
        CmMad { class_version: BESIDE_KERNEL_VERSION, ..mad(message) },
        Ok(arrival(REMOTE, BROKER)),
    );
    router.incoming(Duration::ZERO, via(REMOTE), (mad.encode(), Some(&mad)), at, &|_, _| {
        availability
    });
    from_fn(|| router.poll_output()).collect()
}

fn is_in_own_version(output: &Output, name: &str) -> bool {
    matches!(output, Output::Send(it) if it.mad.class_version == 0x42 && it.mad.message.name() == name)
}

#[test]
fn a_request_in_our_own_version_that_is_dropped_or_not_answered_in_time_gets_an_mra() {
    let mut router = Router::default();
    router.listen(SLOTS[1], binding());
    let outputs = hear_in_own_version(&mut router, request(IDS[0]), Availability::NotNow("absent"));
    assert!(outputs[0] == Output::Dropped("absent") && is_in_own_version(&outputs[1], "MRA"));

    hear_in_own_version(&mut router, request(IDS[0]), Availability::Ready);
    assert_eq!(router.next_deadline(), Some(Duration::from_millis(50)));
    router.handle_timer(Duration::from_millis(50));
    assert!(is_in_own_version(&router.poll_output().unwrap(), "MRA"));
    assert_eq!(router.next_deadline(), None);

    // An answer from a client of release 0.1.0, and what the broker sends for a dead client, both
    // have the class version of the REQ.
    let [_, reply] = handshake(REMOTE, [IDS[0], IDS[1]]);
    assert_eq!(router.version_for(Duration::ZERO, SLOTS[1], &via(REMOTE), &reply), Some(0x42));
    router.clean_up(Duration::ZERO, SLOTS[1]);
    assert!(is_in_own_version(&router.poll_output().unwrap(), "REJ"));
    assert!(is_in_own_version(
        &hear_in_own_version(&mut router, reply, Availability::Nobody)[0],
        "REJ"
    ));
}

#[test]
fn listeners_on_one_port_of_two_addresses_count_as_two() {
    let mut router = Router::default();
    for host in [1, 2] {
        let mut binding = binding();
        binding.address = std::net::SocketAddr::from(([192, 0, 2, host], 7471)).into();
        router.listen(Slot(1), binding);
    }
    assert_eq!(router.listener_count(), 2);
}
