//! tokio with the program's own buffers, queues and IDs.

use std::time::Duration;

use ibcm::cm::{EventKind, Parameters};
use ibcm::datapath::Kind;
use ibcm::testing::Network;
use ibcm::tokio::cm::{EventChannel, Id};
use ibcm::tokio::{
    CompletionQueue, Connection, Event, Queues, Route, expose, register_pool, run_on_worker,
    shut_down_gracefully, window,
};
use ibcm::{Access, Domain, ErrorKind, QueueSizes, Stack};
use ibcm_tests::{TIMEOUT, nodes, options, soft};
use tokio::join;
use tokio::time::timeout;

use crate::cases::asynchronous::{listen, run};

const MOMENT: Duration = Duration::from_millis(30);

async fn shared_domain(stack: &Stack) -> Domain {
    let stack = stack.clone();
    run_on_worker(move || stack.domain(stack.addresses()[0])).await.unwrap().into_inner()
}

/// A client with its own buffers, and a server that copies.
async fn queued_and_copying(sizes: QueueSizes) -> (Connection<Queues<u8>>, Connection) {
    let (listener, to) = listen(&soft(), &options()).await;
    let route = Route::resolve(&soft(), to, &options()).await.unwrap();
    assert_eq!(route.peer_address(), to);
    let pending = route.prepare(&sizes).await.unwrap().private_data(b"hello");
    let (near, far) = join!(pending.connect(), listener.accept());
    (near.unwrap(), far.unwrap())
}

#[test]
fn buffers_come_back_whatever_is_dropped_and_then_the_cause_of_the_end() {
    run(async {
        let (mut near, far) = queued_and_copying(QueueSizes::default().loans(1)).await;
        assert!(far.private_data().starts_with(b"hello"));
        let pool = register_pool(near.domain(), 3, 64).await.unwrap();
        for tag in [1, 2] {
            near.post_recv(pool.take().unwrap(), tag).unwrap();
        }
        let mut batch = near.batch();
        let loan = batch.lend(pool.take().unwrap(), Access::REMOTE_WRITE, 3).unwrap();
        batch.submit().unwrap();
        timeout(MOMENT, near.next_completion()).await.unwrap_err();

        far.write(loan.remote(), b"lent").await.unwrap();
        far.send(b"sent").await.unwrap();
        // The connection moves to another task, which the next wake-up must reach.
        let rest = tokio::spawn(async move {
            let done = near.next_completion().await.unwrap();
            assert_eq!((done.tag, &done.buffers[0][..]), (1, &b"sent"[..]));
            near.batch().revoke(loan).unwrap();
            let done = near.next_completion().await.unwrap();
            assert_eq!((done.kind, &done.buffers[0][..4]), (Kind::Loan, &b"lent"[..]));
            let (flushed, closed) = join!(near.next_completion(), far.close());
            assert!(
                closed.is_ok() && flushed.is_ok_and(|done| done.tag == 2 && done.status.is_err())
            );
            near.next_completion().await.unwrap_err().kind()
        });
        assert_eq!((rest.await.unwrap(), pool.available()), (ErrorKind::Closed, 3));
    });
}

#[test]
fn a_window_opens_its_range_until_it_is_invalidated() {
    run(async {
        let (mut near, far) = queued_and_copying(QueueSizes::default()).await;
        let memory = expose(near.domain(), 64, Access::empty()).await.unwrap();
        memory.write_at(8, b"seen").unwrap();
        let mut window = window(near.queue_pair().control(), &memory).await.unwrap();
        let remote = near.batch().bind(&mut window, 8..12, Access::REMOTE_READ, 1).unwrap();
        near.next_completion().await.unwrap().status.unwrap();
        let mut read = [0; 4];
        far.read(remote, &mut read).await.unwrap();
        assert_eq!(&read, b"seen");
        near.batch().invalidate(&window, 2).unwrap();
        near.next_completion().await.unwrap().status.unwrap();
        far.read(remote, &mut read).await.unwrap_err();
    });
}

#[test]
fn one_queue_grows_for_its_connections_and_tells_of_each_end() {
    run(async {
        let (near, far) = (soft(), soft());
        let (domain, (listener, to)) = (shared_domain(&far).await, listen(&far, &options()).await);
        let mut queue = CompletionQueue::new(domain.device(), 1).await.unwrap();
        let (mut receives, template) = queue.shared_receive_queue(&domain, 4).await.unwrap();
        let (pool, mut all) = (register_pool(&domain, 4, 8).await.unwrap(), Vec::new());
        for number in 0..4 {
            receives.post_recv(pool.take().unwrap(), ()).unwrap();
            let queue_pair =
                queue.add(template.create(&QueueSizes::default()).await.unwrap()).await.unwrap();
            let accept = async {
                listener.next_request().await?.adopt(queue_pair.control()).await?.accept().await
            };
            let connect = async { Route::resolve(&near, to, &options()).await?.connect().await };
            let (client, server) = tokio::try_join!(connect, accept).unwrap();
            // The server's completion for this message is still queued when its queue next grows.
            client.send(&[number]).await.unwrap();
            all.push((client, server, queue_pair));
        }
        _ = timeout(Duration::ZERO, queue.grow(10_000)).await;
        for (number, (.., queue_pair)) in (0..).zip(&all) {
            let Event::Completed(done) = queue.next().await.unwrap() else {
                panic!("it has ended")
            };
            assert_eq!((done.qpn, &done.buffers[0][..]), (queue_pair.number(), &[number][..]));
        }
        assert!(queue.try_next().is_none());
        for (client, _server, queue_pair) in all {
            let (event, closed) = join!(queue.next(), client.close());
            let Event::Ended(end) = event.unwrap() else { panic!("nothing was posted") };
            assert!(closed.is_ok() && end.qpn == queue_pair.number() && end.cause.is_none());
        }

        let queue_pair =
            queue.add(template.create(&QueueSizes::default()).await.unwrap()).await.unwrap();
        let refuse = async {
            listener.next_request().await?.adopt(queue_pair.control()).await?.reject(b"no").await
        };
        let (client, refused) = join!(Connection::connect(&near, to), refuse);
        assert!(refused.is_ok() && client.unwrap_err().rejection().is_some());
        assert!(matches!(queue.next().await.unwrap(), Event::Ended(end) if end.cause.is_some()));
    });
}

#[test]
fn ids_connect_and_disconnect_by_events_and_a_dropped_wait_loses_none() {
    run(async {
        let (near, far) = (soft(), soft());
        let [asking, serving] = [&near, &far].map(EventChannel::new);
        let next = async |channel: &EventChannel| loop {
            if let Ok(event) = timeout(Duration::ZERO, channel.next_event()).await {
                break event.unwrap().kind;
            }
        };
        let attach = async |id: &Id| {
            let domain = id.domain().await.unwrap();
            let mut queue = CompletionQueue::<()>::new(domain.device(), 128).await.unwrap();
            let new = queue.template(&domain).create(&QueueSizes::default()).await.unwrap();
            let queue_pair = queue.add(new).await.unwrap();
            id.attach(queue_pair.control()).await.unwrap();
            (queue, queue_pair)
        };
        let (listener, client) = (serving.create_id().unwrap(), asking.create_id().unwrap());
        listener.bind((far.addresses()[0], 0)).await.unwrap();
        listener.listen(0).await.unwrap();
        client.resolve_address(listener.local_address().unwrap(), TIMEOUT).await.unwrap();
        assert!(matches!(next(&asking).await, EventKind::AddressResolved));
        client.resolve_route(TIMEOUT).await.unwrap();
        assert!(matches!(next(&asking).await, EventKind::RouteResolved));
        let _near_queues = attach(&client).await;
        client.connect(&Parameters::default()).await.unwrap();
        let EventKind::ConnectRequest(server, _) = next(&serving).await else {
            panic!("no request")
        };
        let server = Id::from(server);
        let _far_queues = attach(&server).await;
        server.accept(&Parameters::default()).await.unwrap();
        for channel in [&asking, &serving] {
            assert!(matches!(next(channel).await, EventKind::Established(_)));
        }
        client.disconnect().await.unwrap();
        assert!(matches!(next(&serving).await, EventKind::Disconnected));
    });
}

#[test]
fn a_dropped_write_is_settled_once_it_has_landed_or_never_will() {
    let network = Network::new(1);
    let [client, server] = nodes(&network);
    run(async {
        let (listener, to) = listen(&server.stack(), &options()).await;
        let stack = client.stack();
        let (near, far) =
            tokio::try_join!(Connection::connect(&stack, to), listener.accept()).unwrap();
        let memory = expose(far.domain(), 5, Access::REMOTE_WRITE).await.unwrap();
        let content = || {
            let mut bytes = [0; 5];
            memory.read_at(0, &mut bytes).map(|()| bytes).unwrap()
        };
        near.write(memory.remote(), b"first").await.unwrap();

        network.partition(&client, &server);
        timeout(MOMENT, near.write(memory.remote(), b"late!")).await.unwrap_err();
        timeout(MOMENT, near.wait_settled()).await.unwrap_err();
        network.heal(&client, &server);
        assert_eq!((near.wait_settled().await.unwrap(), &content()), (true, b"late!"));

        network.partition(&client, &server);
        timeout(MOMENT, near.write(memory.remote(), b"never")).await.unwrap_err();
        near.disconnect();
        assert!(!near.wait_settled().await.unwrap());
        network.heal(&client, &server);
        far.closed().await;
        assert_eq!(&content(), b"late!");
    });
}

#[test]
fn a_graceful_shutdown_tells_each_peer() {
    run(async {
        let (stack, (listener, to)) = (soft(), listen(&soft(), &options()).await);
        let (near, far) =
            tokio::try_join!(Connection::connect(&stack, to), listener.accept()).unwrap();
        far.wait_confirmed().await.unwrap();
        assert!(shut_down_gracefully(&stack, TIMEOUT).await.unwrap());
        assert_eq!((near.is_open(), far.closed().await.kind()), (false, ErrorKind::Closed));
    });
}
