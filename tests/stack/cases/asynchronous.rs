//! Async listeners and connections.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use ibcm::mad::port::{Faults, FaultyPort};
use ibcm::testing::Network;
use ibcm::tokio::{Connection, Datagram, Listener};
use ibcm::{Access, Address, ErrorKind, Options, Remote, Stack};
use ibcm_tests::cancel::cut;
use ibcm_tests::{TIMEOUT, builder, eventually, nodes, options, pattern, soft};
use tokio::task::{JoinSet, spawn_blocking, yield_now};
use tokio::{join, runtime};

fn runtime() -> runtime::Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Runs a test on one thread, where any blocking call would hold up the peer too.
pub fn run(test: impl Future<Output = ()>) {
    runtime().block_on(async { tokio::time::timeout(TIMEOUT, test).await }).expect("it hung");
}

pub async fn listen(stack: &Stack, options: &Options) -> (Listener, Address) {
    let listener = Listener::bind_with(stack, "0.0.0.0:0", options).await.unwrap();
    let address = listener.addresses().await.unwrap()[0];
    (listener, address)
}

async fn between(from: &Stack, to: &Stack, options: &Options) -> (Connection, Connection) {
    let (listener, address) = listen(to, options).await;
    let name = address.to_string();
    let ends = join!(Connection::connect_with(from, &name, options), listener.accept());
    (ends.0.unwrap(), ends.1.unwrap())
}

pub async fn pair(options: &Options) -> (Connection, Connection) {
    between(&soft(), &soft(), options).await
}

fn poll_once<F: Future>(future: std::pin::Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

async fn number(connection: &Connection) -> Option<u32> {
    let message = connection.recv().await.unwrap()?;
    assert!(message.chunks(4).all(|word| word == &message[..4]), "a message is torn");
    Some(u32::from_be_bytes(*message.first_chunk().unwrap()))
}

#[test]
fn messages_reads_writes_and_atomics_work_and_a_close_ends_both_sides() {
    run(async {
        let (client, server) = pair(&options()).await;
        for length in [0, 1, 4096] {
            client.send(&pattern(length)).await.unwrap();
            assert_eq!(server.recv().await.unwrap().unwrap(), pattern(length));
        }
        let memory = server.domain().expose(3 << 20, Access::all()).unwrap();
        assert_eq!(client.fetch_add(memory.remote(), 5).await.unwrap(), 0);
        assert_eq!(client.compare_swap(memory.remote(), 5, 9).await.unwrap(), 5);
        assert_eq!(memory.atomic(0).unwrap().load(Relaxed), 9);
        for length in [4097, 8191, 8192, 3 << 20] {
            let mut read = vec![0; length];
            client.write(memory.remote(), &pattern(length)).await.unwrap();
            client.read(memory.remote(), &mut read).await.unwrap();
            assert!(read == pattern(length));
        }
        let too_long = client.write(Remote::new(0, 0, 1), b"ab").await.unwrap_err();
        assert_eq!(too_long.kind(), ErrorKind::InvalidInput);

        server.send(b"last").await.unwrap();
        let (closed, cause) = join!(server.close(), client.closed());
        assert_eq!((closed.ok(), cause.kind()), (Some(()), ErrorKind::Closed));
        assert_eq!(client.recv().await.unwrap().unwrap(), b"last");
        assert_eq!(client.recv().await.unwrap(), None);
        assert_eq!(client.send(b"late").await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_request_can_be_looked_at_refused_or_accepted_on_other_terms() {
    run(async {
        let (stack, (listener, address)) = (soft(), listen(&soft(), &options()).await);
        let asking = options().private_data(b"knock");
        let connect = || Connection::connect_with(&stack, address, &asking);
        let refuse = async { listener.next_request().await.unwrap().reject(b"busy").await };
        let (refused, _) = join!(connect(), refuse);
        assert!(refused.unwrap_err().rejection().unwrap().private_data.starts_with(b"busy"));
        let (client, server) = join!(connect(), async {
            let request = listener.next_request().await.unwrap();
            assert!(request.private_data().starts_with(b"knock"));
            request.accept_with(&options().private_data(b"come in")).await.unwrap()
        });
        assert!(client.as_ref().unwrap().private_data().starts_with(b"come in"));
        drop(client);
        assert_eq!(server.recv().await.unwrap(), None);
    });
}

#[test]
fn hundreds_of_calls_keep_their_order_and_each_is_woken_only_for_itself() {
    const CALLS: u32 = 1000;
    fn counted<F: Future>(future: F, polls: Arc<AtomicUsize>) -> impl Future<Output = F::Output> {
        let mut future = Box::pin(future);
        std::future::poll_fn(move |context| {
            polls.fetch_add(1, Relaxed);
            future.as_mut().poll(context)
        })
    }
    run(async {
        let (client, server) = pair(&options().send_depth(512)).await;
        let (client, server, polls) = (Arc::new(client), Arc::new(server), Arc::default());
        let (mut sends, mut receives) = (JoinSet::new(), JoinSet::new());
        for _ in 0..CALLS {
            let server = server.clone();
            receives.spawn(counted(async move { number(&server).await }, Arc::clone(&polls)));
        }
        for round in 0..2 * CALLS {
            let client = client.clone();
            let send = async move { client.send(&round.to_be_bytes()).await.unwrap() };
            sends.spawn(counted(send, Arc::clone(&polls)));
        }
        let mut first = receives.join_all().await;
        first.sort();
        assert!(first.into_iter().eq((0..CALLS).map(Some)));
        for expected in CALLS..2 * CALLS {
            assert_eq!(number(&server).await, Some(expected));
        }
        sends.join_all().await;
        assert!(polls.load(Relaxed) <= 4 * 3 * CALLS as usize, "{polls:?} polls");
    });
}

#[test]
fn dropped_sends_go_whole_and_in_order_and_dropped_receives_lose_nothing() {
    run(async {
        let (client, server) = pair(&options().send_depth(4)).await;
        let send = async {
            let mut finished = Vec::new();
            for round in 0..2000u32 {
                let message = round.to_be_bytes().repeat(1 + round as usize % 1000);
                let waits = if round % 5 == 4 { u32::MAX } else { 0 };
                let sent = cut(client.send(&message), waits, round % 5 == 3).await;
                finished.extend(sent.map(|sent| sent.map(|()| round).unwrap()));
            }
            client.close().await.unwrap();
            finished
        };
        let receive = async {
            let mut received = Vec::new();
            for round in 0.. {
                match cut(number(&server), round % 2, round % 3 == 0).await {
                    Some(None) => break,
                    outcome => received.extend(outcome.flatten()),
                }
            }
            received
        };
        let (finished, received) = join!(send, receive);
        assert!(received.is_sorted_by(|earlier, later| earlier < later));
        assert!(finished.iter().all(|round| received.binary_search(round).is_ok()));
        assert!(received.len() > finished.len() && finished.len() >= 400);
    });
}

#[test]
fn a_send_left_unpolled_or_a_receive_dropped_when_woken_holds_up_no_other() {
    run(async {
        let (client, server) = pair(&options()).await;
        let mut neglected = pin!(client.send(b"first"));
        assert!(poll_once(neglected.as_mut()).is_pending());
        client.send(b"second").await.unwrap();
        assert_eq!(server.recv().await.unwrap().unwrap(), b"first");
        assert_eq!(server.recv().await.unwrap().unwrap(), b"second");

        let ends = join!(cut(server.recv(), 0, true), server.recv(), client.send(b"third"));
        assert_eq!(ends.1.unwrap().unwrap(), b"third");
    });
}

#[test]
fn dropped_accepts_lose_no_client() {
    const CLIENTS: u32 = 40;
    run(async {
        let (stack, (listener, address)) = (soft(), listen(&soft(), &options()).await);
        let connect = async {
            for round in 0..CLIENTS {
                let client = Connection::connect_with(&stack, address, &options()).await.unwrap();
                client.send(&round.to_be_bytes()).await.unwrap();
            }
        };
        let accept = async {
            for round in 0..CLIENTS {
                let server = loop {
                    match cut(listener.accept(), 0, round % 2 == 0).await {
                        Some(server) => break server.unwrap(),
                        None => yield_now().await,
                    }
                };
                assert_eq!(number(&server).await, Some(round));
                server.closed().await;
            }
        };
        join!(connect, accept);
    });
}

#[test]
fn a_connect_that_is_dropped_at_any_step_leaves_nothing_at_either_end() {
    run(async {
        let stacks = [soft(), soft()];
        let (listener, address) = listen(&stacks[1], &options()).await;
        tokio::spawn(async move {
            while let Ok(server) = listener.accept().await {
                tokio::spawn(async move { server.closed().await });
            }
        });
        for round in 0..40 {
            let options = options();
            let connect = Connection::connect_with(&stacks[0], address, &options);
            drop(cut(connect, round / 2 % 5, round % 2 == 0).await.transpose().unwrap());
        }
        assert!(stacks[1].counters().mads.received > 0);
        let are_empty = move || stacks.iter().all(|stack| stack.counters().connections == 0);
        spawn_blocking(move || eventually(are_empty)).await.unwrap();
    });
}

#[test]
fn silent_destinations_do_not_delay_a_live_one() {
    let mut faults = Faults::default();
    faults.receive_loss = 1.0;
    let deaf = builder().devices("soft".parse().unwrap());
    let deaf = deaf.wrap_ports(move |port| Arc::new(FaultyPort::new(port, faults))).open().unwrap();
    run(async {
        let (stack, silent, mut waiting) = (soft(), (deaf.addresses()[0], 7471), JoinSet::new());
        for _ in 0..32 {
            let stack = stack.clone();
            waiting
                .spawn(async move { Connection::connect_with(&stack, silent, &options()).await });
        }
        while stack.counters().connections < 32 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        between(&stack, &soft(), &options()).await;
        assert!(waiting.try_join_next().is_none());
        let brief = options().timeout(Duration::from_millis(50));
        let error = Connection::connect_with(&stack, silent, &brief).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_failure_reaches_every_waiter_with_its_cause_and_ends_the_peer() {
    run(async {
        let (client, server) = pair(&options()).await;
        let forbidden = client.write(Remote::new(4096, 1, 8), b"trespass");
        let ends = join!(forbidden, client.send(b"after"), client.recv(), client.closed());
        for error in [ends.0.unwrap_err(), ends.1.unwrap_err(), ends.2.unwrap_err(), ends.3] {
            assert_eq!(error.failure(), Some(ibcm::datapath::WcStatus::RemoteAccess), "{error}");
        }
        server.closed().await;
    });
}

#[test]
fn a_failure_is_the_cause_of_the_end_though_the_runtime_was_busy_until_the_peers_dreq() {
    run(async {
        let network = Network::new(0);
        let [near, far] = nodes(&network);
        let (client, _server) = between(&near.stack(), &far.stack(), &options()).await;
        network.set_delay(Duration::from_millis(50));
        let forbidden = client.write(Remote::new(4096, 1, 8), b"trespass");
        let busy = async {
            // The connection's task posts the write meanwhile, and the NAK comes later.
            tokio::time::sleep(Duration::from_millis(10)).await;
            yield_now().await;
            eventually(|| !client.is_open());
        };
        let (_, (), end) = join!(biased; forbidden, busy, client.closed());
        assert_eq!(end.failure(), Some(ibcm::datapath::WcStatus::RemoteAccess), "{end}");
    });
}

#[test]
fn keepalive_tells_a_waiting_task_of_a_dead_peer() {
    run(async {
        let [near, far] = nodes(&Network::new(0));
        let brisk = options().keepalive(Duration::from_millis(20)).retry_count(1);
        let (client, _server) = between(&near.stack(), &far.stack(), &brisk).await;
        far.kill();
        let (received, cause) = join!(client.recv(), client.closed());
        assert_eq!([received.unwrap_err().kind(), cause.kind()], [ErrorKind::Transfer; 2]);
    });
}

#[test]
fn a_shutdown_of_the_stack_fails_every_waiter() {
    run(async {
        let stack = soft();
        let (client, _server) = between(&stack, &soft(), &options()).await;
        let (listener, _) = listen(&stack, &options()).await;
        let (socket, mut room) = (Datagram::bind(&stack, "0.0.0.0:0").await.unwrap(), [0; 8]);
        let stop = async { stack.shut_down() };
        let ends = join!(client.recv(), listener.accept(), socket.recv_from(&mut room), stop);
        for error in [ends.0.unwrap_err(), ends.1.unwrap_err(), ends.2.unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Stopped, "{error}");
        }
    });
}

#[test]
fn a_port_can_be_bound_right_after_its_listener_is_dropped() {
    run(async {
        let stack = soft();
        for _ in 0..50 {
            let _held = Listener::bind(&stack, "0.0.0.0:7471").await.unwrap();
            let error = Listener::bind(&stack, "0.0.0.0:7471").await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddressInUse);
        }
    });
}

#[test]
fn a_port_can_be_bound_right_after_a_dropped_bind_or_accept() {
    run(async {
        let (stack, client) = (soft(), soft());
        let address = Address::from((stack.addresses()[0], 7471));
        for _ in 0..20 {
            cut(Listener::bind(&stack, address), 0, false).await;
            cut(Datagram::bind(&stack, address), 0, false).await;
            drop(Datagram::bind(&stack, address).await.unwrap());
            let (listener, client) =
                (Listener::bind(&stack, address).await.unwrap(), client.clone());
            let connect = tokio::spawn(async move {
                Connection::connect_with(&client, address, &options()).await
            });
            // The request wakes the future, which starts a background job and is then dropped.
            cut(listener.next_request(), 1, false).await;
            drop(listener);
            drop(Listener::bind(&stack, address).await.unwrap());
            connect.abort();
        }
    });
}

#[test]
fn calls_without_a_fit_runtime_fail_and_say_so() {
    let stack = soft();
    let Poll::Ready(outside) = poll_once(pin!(Connection::connect(&stack, "127.0.0.1:1"))) else {
        panic!("it waits for nothing")
    };
    let bare = runtime::Builder::new_current_thread().build().unwrap();
    let unfit = bare.block_on(Listener::bind(&stack, "0.0.0.0:0"));
    for error in [outside.unwrap_err(), unfit.unwrap_err()] {
        assert!(error.to_string().contains("needs a tokio runtime"), "{error}");
    }
    let (orphan, _server) = runtime().block_on(pair(&options()));
    run(async { assert_eq!(orphan.send(b"late").await.unwrap_err().kind(), ErrorKind::Stopped) });
}

#[test]
fn a_send_depth_of_zero_is_refused() {
    let (listener, none) = (ibcm_tests::listen(&soft(), &options()), options().send_depth(0));
    run(async {
        let refused = Connection::connect_with(&soft(), listener.addresses()[0], &none).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn a_client_that_never_confirms_is_given_up_with_nobody_waiting() {
    let (stack, mut parameters) = (soft(), ibcm::cm::Parameters::default());
    parameters.qpn = Some(ibcm::mad::Qpn(77));
    run(async {
        let brief = options().timeout(Duration::from_millis(50));
        let (listener, address) = listen(&soft(), &brief).await;
        let channel = stack.event_channel();
        let id = channel.create_id().unwrap();
        id.resolve_address(address, TIMEOUT).and_then(|()| channel.next_event()).unwrap();
        id.resolve_route(TIMEOUT).and_then(|()| channel.next_event()).unwrap();
        id.connect(&parameters).unwrap();
        let server = listener.accept().await.unwrap();
        while server.is_open() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(server.send(b"anyone?").await.unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_frugal_queue_keeps_a_ring_from_before_its_first_wait() {
    use ibcm::datapath::{CompletionQueue, Wake};
    let stack = soft();
    let domain = stack.domain(stack.addresses()[0]).unwrap();
    let bell = CompletionQueue::<()>::with_lazy_eventfd(domain.device(), 1).unwrap().bell();
    let look = || bell.wait(Some(std::time::Instant::now())).unwrap();
    for _ in 0..2 {
        bell.ring();
        assert_eq!([look(), look()], [Wake::Rung, Wake::TimedOut]);
    }
}
