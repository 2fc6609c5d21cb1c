//! The rules of rdma_cm that need a port or a queue pair, one test each.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use ibcm::cm::{EventKind, Id, IdKind, Parameters};
use ibcm::datapath::{CompletionQueue, QueuePair};
use ibcm::mad::port::{Envelope, MadPort};
use ibcm::mad::{QpAttributes, QpState, Qpn};
use ibcm::{ErrorKind, PortSpace, QueueSizes, RejectReason, Stack};
use ibcm_tests::{TIMEOUT, both, connect, eventually, listen, options, soft};

fn synchronous(stack: &Stack) -> Id {
    stack.synchronous_id(IdKind::default()).unwrap()
}

fn with_qpn(number: u32) -> Parameters {
    let mut parameters = Parameters::default();
    parameters.qpn = Some(Qpn(number));
    parameters
}

#[test]
fn an_id_with_no_channel_is_synchronous() {
    let stack = soft();
    let [listener, client, refused] = [(); 3].map(|()| synchronous(&stack));
    listener.bind((stack.addresses()[0], 7007)).and_then(|()| listener.listen(0)).unwrap();
    for (id, port) in [(&client, 7007), (&refused, 7008)] {
        id.resolve_address((stack.addresses()[0], port), TIMEOUT).unwrap();
        id.resolve_route(TIMEOUT).unwrap();
    }
    assert_eq!(refused.connect(&with_qpn(3)).unwrap_err().kind(), ErrorKind::Rejected);
    let ((), server) = both(
        || client.connect(&with_qpn(1)).and_then(|()| client.establish()).unwrap(),
        || {
            listener
                .next_request()
                .and_then(|(id, _)| id.accept(&with_qpn(2)).map(|()| id))
                .unwrap()
        },
    );
    assert!(
        matches!(client.take_event(), Some(EventKind::ConnectResponse(terms)) if terms.qpn == Qpn(2))
    );
    assert!(matches!(server.take_event(), Some(EventKind::Established(None))));
    both(|| client.disconnect().unwrap(), || server.disconnect().unwrap());

    let member = stack.synchronous_id(PortSpace::Udp.into()).unwrap();
    member
        .bind(stack.addresses()[0])
        .and_then(|()| member.join(Ipv4Addr::new(239, 7, 7, 7), TIMEOUT))
        .unwrap();
    assert!(matches!(member.take_event(), Some(EventKind::Joined(..))));
}

#[test]
fn a_synchronous_call_ends_on_its_own_event_and_not_on_one_left_unread() {
    let stack = soft();
    let id = stack.event_channel().create_id().unwrap();
    id.resolve_address((stack.addresses()[0], 8), TIMEOUT).unwrap();
    eventually(|| id.resolve_route(TIMEOUT).is_ok());
    eventually(|| id.path().is_some());
    id.make_synchronous().unwrap();
    assert_eq!(id.connect(&with_qpn(3)).unwrap_err().kind(), ErrorKind::Rejected);
}

#[test]
fn no_other_thread_can_take_away_the_event_that_a_synchronous_call_awaits() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let id = synchronous(&stack);
    id.resolve_address(listener.addresses()[0], TIMEOUT).unwrap();
    id.resolve_route(TIMEOUT).unwrap();
    let (refusal, meanwhile) = both(
        || id.connect(&with_qpn(3)).unwrap_err().kind(),
        || {
            let _unanswered = listener.next_request().unwrap();
            [id.migrate(&stack.event_channel()), id.disconnect()]
                .map(|call| call.unwrap_err().kind())
        },
    );
    assert_eq!((refusal, meanwhile), (ErrorKind::Rejected, [ErrorKind::WrongState; 2]));
}

#[test]
fn ece_reaches_the_peer_whole_or_is_refused() {
    let stack = soft();
    let [listener, client] = [(); 2].map(|()| synchronous(&stack));
    listener.bind((stack.addresses()[0], 7007)).and_then(|()| listener.listen(0)).unwrap();
    client.resolve_address((stack.addresses()[0], 7007), TIMEOUT).unwrap();
    client.resolve_route(TIMEOUT).unwrap();
    let mut parameters = with_qpn(1);
    (parameters.ece.vendor, parameters.ece.options) = (1 << 24, 5);
    assert_eq!(client.connect(&parameters).unwrap_err().kind(), ErrorKind::InvalidInput);
    parameters.ece.vendor -= 1;
    let (_, ece) = both(|| client.connect(&parameters), || listener.next_request().unwrap().1.ece);
    assert_eq!(ece, parameters.ece);
}

#[test]
fn listen_without_bind_picks_a_port() {
    let id = synchronous(&soft());
    id.listen(0).unwrap();
    assert!(id.local_address().is_some_and(|address| address.is_wildcard() && address.port() != 0));
}

#[test]
fn addresses_and_device_can_be_queried_after_bind() {
    let stack = soft();
    let (id, ip) = (synchronous(&stack), stack.addresses()[0]);
    assert_eq!(id.domain().unwrap_err().kind(), ErrorKind::WrongState);
    id.bind(ip).unwrap();
    assert_eq!((id.local_address().unwrap().ip(), id.peer_address()), (Some(ip), None));
    assert_eq!(id.domain().unwrap().device().name(), format!("soft:{ip}"));
}

#[test]
fn binding_the_wildcard_or_loopback_address_and_then_resolving_works() {
    let stack = soft();
    let ours = stack.addresses()[0];
    for (bound, peer) in [
        (Ipv4Addr::UNSPECIFIED, ours),
        (Ipv4Addr::LOCALHOST, ours),
        (Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED.into()),
    ] {
        let id = synchronous(&stack);
        id.bind((bound.into(), 7009))
            .and_then(|()| id.resolve_address((peer, 7007), TIMEOUT))
            .unwrap();
        assert_eq!(
            [id.local_address(), id.peer_address()],
            [7009, 7007].map(|port| Some((ours, port).into()))
        );
    }
}

#[test]
fn address_reuse_is_an_option_that_ends_at_listen() {
    let stack = soft();
    let bound = |reuse| {
        let id = synchronous(&stack);
        id.configure(|options| options.sharing.reuse_address = reuse).unwrap();
        id.bind((stack.addresses()[0], 7007)).map(|()| id).map_err(|error| error.kind())
    };
    let (first, second) = (bound(true).unwrap(), bound(true).unwrap());
    assert_eq!(bound(false).unwrap_err(), ErrorKind::AddressInUse);
    assert_eq!(first.listen(0).unwrap_err().kind(), ErrorKind::AddressInUse);
    drop(second);
    first.listen(0).unwrap();
    assert_eq!(bound(true).unwrap_err(), ErrorKind::AddressInUse);
}

#[test]
fn ipv6_only_is_an_option_that_frees_the_port_for_ipv4() {
    let stack = soft();
    let by_ipv6 = stack.listen_with("[::]:7007", &options().ipv6_only(true)).unwrap();
    assert_eq!(by_ipv6.addresses(), []);
    connect(&soft(), &stack.listen("0.0.0.0:7007").unwrap(), &options());
}

#[test]
fn the_callers_deadline_overrides_a_peers_mra() {
    let (stack, server) = (soft(), soft());
    let listener = listen(&server, &options());
    let hasty =
        options().resend_interval(Duration::from_secs(1)).timeout(Duration::from_millis(300));
    // An early resend asks for the MRA. On a busy machine the deadline may come before any MRA.
    eventually(|| {
        let before = stack.counters().mads.received;
        assert_eq!(
            stack.connect_with(listener.addresses()[0], &hasty).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        stack.counters().mads.received > before
    });
    eventually(|| server.counters().connections == 0);
}

#[test]
fn a_failed_accept_sends_rej_and_puts_the_queue_pair_in_error() {
    let (stack, listener) = (soft(), listen(&soft(), &options()));
    let (refusal, state) = both(
        || stack.connect_with(listener.addresses()[0], &options()).unwrap_err(),
        || {
            let (request, sizes) = (listener.next_request().unwrap(), QueueSizes::default());
            let mut completions =
                CompletionQueue::<()>::new(request.domain().device(), 128).unwrap();
            let queue_pair = QueuePair::new(request.domain(), &mut completions, &sizes).unwrap();
            let pending = request.adopt(queue_pair.control()).unwrap();
            queue_pair.control().modify(&QpAttributes::for_state(QpState::Error)).unwrap();
            assert_eq!(pending.accept().unwrap_err().kind(), ErrorKind::WrongState);
            queue_pair.control().query().unwrap().state
        },
    );
    assert_eq!(
        (refusal.rejection().unwrap().reason, state),
        (RejectReason::Consumer, Some(QpState::Error))
    );
}

struct WithoutRtu(Arc<dyn MadPort>);

impl MadPort for WithoutRtu {
    fn send(&self, mad: &Envelope) -> std::io::Result<()> {
        const RTU: u8 = 0x14;
        if mad.bytes[17] == RTU { Ok(()) } else { self.0.send(mad) }
    }

    fn receive(&self) -> std::io::Result<Option<Envelope>> {
        self.0.receive()
    }
}

impl std::os::fd::AsFd for WithoutRtu {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[test]
fn data_may_arrive_before_rtu_and_be_answered() {
    let builder = ibcm_tests::builder().devices("soft".parse().unwrap());
    let stack = builder.wrap_ports(|port| Arc::new(WithoutRtu(port))).open().unwrap();
    let (client, server) = connect(&stack, &listen(&soft(), &options()), &options());
    client.send(b"question").unwrap();
    assert_eq!(server.recv().unwrap().unwrap(), b"question");
    server.send(b"answer").and_then(|()| server.wait_confirmed()).unwrap();
    assert_eq!(client.recv().unwrap().unwrap(), b"answer");
}
