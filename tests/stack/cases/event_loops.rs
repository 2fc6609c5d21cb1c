//! Driving the stack from an event loop of the program's own.

use std::collections::HashMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use ibcm::cm::{EventKind, Parameters};
use ibcm::datapath::{CompletionQueue, QueuePair, SharedReceiveQueue};
use ibcm::mad::RnrTimer;
use ibcm::testing::Network;
use ibcm::{Datagram, ErrorKind, QueueSizes, Remedy};
use ibcm_tests::{TIMEOUT, both, listen, nodes, options, pair, soft};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

fn register(poll: &Poll, descriptor: BorrowedFd<'_>, token: usize) {
    let source = &mut SourceFd(&descriptor.as_raw_fd());
    poll.registry().register(source, Token(token), Interest::READABLE).unwrap();
}

/// Nothing is done unless its descriptor has had an edge, so a missed one hangs the test.
#[test]
fn mio_alone_drives_the_connects_the_data_and_the_disconnects_of_both_ends() {
    const CLIENTS: usize = 8;
    const ROUNDS: u8 = 50;
    let (near, far, sizes) =
        (soft(), soft(), QueueSizes::default().sends(4).receives(2).inline_bytes(8));
    let listener = listen(&far, &options().shared_domain(true));
    let domains = [&near, &far].map(|stack| stack.domain(stack.addresses()[0]).unwrap());
    let [mut asking, mut serving] =
        domains.each_ref().map(|it| CompletionQueue::new(it.device(), 256).unwrap());
    let mut receives = SharedReceiveQueue::new(&domains[1], &mut serving, 16).unwrap();
    (0..16).for_each(|_| receives.post_recv(domains[1].buffer(8).unwrap(), None).unwrap());

    let (mut poll, mut events, channel) =
        (Poll::new().unwrap(), Events::with_capacity(8), near.event_channel());
    register(&poll, channel.descriptor().unwrap(), 0);
    register(&poll, listener.descriptor().unwrap(), 1);
    register(&poll, asking.descriptor().unwrap(), 2);
    register(&poll, serving.descriptor().unwrap(), 3);
    asking.arm().and(serving.arm()).unwrap();

    let (mut clients, mut servers, mut echoes, mut ends) = (HashMap::new(), HashMap::new(), 0, 0);
    for _ in 0..CLIENTS {
        let id = channel.create_id().unwrap();
        id.resolve_address(listener.addresses()[0], TIMEOUT).unwrap();
        clients.insert(id.key(), (id, QueuePair::new(&domains[0], &mut asking, &sizes).unwrap()));
    }
    let send = |queue_pair: &mut QueuePair<_>, byte: u8| {
        let mut batch = queue_pair.batch();
        batch.send_inline(&[byte], None).unwrap();
        batch.submit().unwrap();
    };
    while !clients.is_empty() || ends < CLIENTS {
        match poll.poll(&mut events, Some(TIMEOUT)) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => continue,
            outcome => assert!(
                outcome.is_ok() && !events.is_empty(),
                "after {echoes} echoes and {ends} ends"
            ),
        }
        for event in &events {
            match event.token().0 {
                0 => {
                    while let Some(event) = channel.try_next_event().unwrap() {
                        let (id, queue_pair) = clients.get_mut(&event.id).unwrap();
                        match event.kind {
                            EventKind::AddressResolved => id.resolve_route(TIMEOUT).unwrap(),
                            EventKind::RouteResolved => {
                                id.attach(queue_pair.control()).unwrap();
                                queue_pair
                                    .post_recv(domains[0].buffer(8).unwrap(), Some(event.id))
                                    .unwrap();
                                id.connect(&Parameters::default()).unwrap();
                            }
                            EventKind::Established(_) => send(queue_pair, 1),
                            EventKind::Disconnected => drop(clients.remove(&event.id)),
                            other => panic!("{other:?}"),
                        }
                    }
                }
                1 => loop {
                    let request = match listener.try_next_request() {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        request => request.unwrap(),
                    };
                    let queue_pair =
                        QueuePair::with_shared_receives(&receives, &mut serving, &sizes).unwrap();
                    let connection =
                        request.adopt(queue_pair.control()).unwrap().accept_unconfirmed();
                    servers.insert(queue_pair.number(), (connection.unwrap(), queue_pair));
                },
                2 => {
                    asking.arm().unwrap();
                    for mut done in asking.poll() {
                        let Some((key, buffer)) = done.tag.zip(done.take_buffer()) else {
                            continue;
                        };
                        let ((id, queue_pair), round) = (clients.get_mut(&key).unwrap(), buffer[0]);
                        echoes += 1;
                        if round == ROUNDS {
                            id.disconnect().unwrap();
                        } else {
                            queue_pair.post_recv(buffer, Some(key)).unwrap();
                            send(queue_pair, round + 1);
                        }
                    }
                }
                _ => {
                    serving.arm().unwrap();
                    for mut done in serving.poll().filter(|done| done.kind.is_receive()) {
                        let buffer = done.take_buffer().unwrap();
                        send(&mut servers.get_mut(&done.qpn).unwrap().1, buffer[0]);
                        receives.post_recv(buffer, None::<ibcm::cm::IdKey>).unwrap();
                    }
                    while let Some(end) = serving.next_end() {
                        assert!(
                            end.cause.is_none() && servers.remove(&end.qpn).is_some(),
                            "{end:?}"
                        );
                        ends += 1;
                    }
                }
            }
        }
    }
    assert_eq!(echoes, CLIENTS * ROUNDS as usize);
}

#[test]
fn a_dead_peer_wakes_the_sleeper_of_a_shared_queue_with_its_number_and_the_cause() {
    let network = Network::new(1);
    let [near, far] = nodes(&network);
    let moment = Duration::from_millis(100);
    let listener = listen(&far.stack(), &options().keepalive(moment).ack_timeout(moment));
    let domain = far.stack().domain(far.address()).unwrap();
    let mut queue = CompletionQueue::<()>::new(domain.device(), 256).unwrap();
    let receives = SharedReceiveQueue::new(&domain, &mut queue, 4).unwrap();
    let queue_pair =
        QueuePair::with_shared_receives(&receives, &mut queue, &QueueSizes::default()).unwrap();
    let (control, to) = (queue_pair.control(), listener.addresses()[0]);
    let _ends = both(
        || listener.next_request().unwrap().adopt(control).unwrap().accept().unwrap(),
        || near.stack().connect_with(to, &options().ack_timeout(moment)).unwrap(),
    );
    near.kill();
    assert!(queue.wait_any(TIMEOUT).unwrap());
    assert!(queue.poll().next().is_none());
    let end = queue.next_end().unwrap();
    assert_eq!(
        (end.qpn, end.cause.unwrap().kind()),
        (queue_pair.number(), std::io::ErrorKind::TimedOut)
    );
    assert!(queue.next_end().is_none());
}

#[test]
fn each_try_form_would_block_until_there_is_something() {
    let (stack, (near, far)) = (soft(), pair());
    let listener = listen(&stack, &options());
    let socket = Datagram::bind(&stack, (stack.addresses()[0], 0)).unwrap();
    let [mut queued, _peer] = ibcm_tests::queued_pair::<()>(&QueueSizes::default());
    let errors = [
        listener.try_accept().err(),
        listener.try_next_request().err(),
        listener.try_accept_stream().err(),
        far.try_recv().err(),
        socket.try_recv_from(&mut []).err(),
        queued.try_next_completion().err(),
    ];
    for error in errors.map(Option::unwrap) {
        assert_eq!((error.kind(), error.remedy()), (ErrorKind::WouldBlock, Remedy::TryAgain));
        assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::WouldBlock);
    }
    near.send(b"now").unwrap();
    assert_eq!(far.try_recv().unwrap().unwrap(), b"now");
}

#[test]
fn a_bare_id_pauses_its_peer_for_as_long_as_a_connection_does() {
    let (id, mut timer) = (soft().event_channel().create_id().unwrap(), None);
    id.configure(|options| timer = Some(options.rnr_timer)).unwrap();
    assert_eq!(timer, Some(RnrTimer::at_least(Duration::from_millis(1))));
    assert_eq!(timer, pair().0.qp_attributes().unwrap().rnr_timer);
}
