//! The server and the client on a test network, with faults.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ibcm::testing::{Network, Node};
use ibcm::tokio::{Connection, Listener, expose};
use ibcm::{Access, Options};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use zerocopy::{FromBytes, IntoBytes};

use crate::client::Client;
use crate::exercise::{BLOCKS, Exercise, pattern};
use crate::protocol::{self, *};
use crate::server::{Limits, serve};
use crate::{LIMITS, listen};

const PORT: u16 = 7471;
/// It only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(60);

/// For clients, which then meet faults sooner.
fn short_timeouts() -> Options {
    let moment = Duration::from_millis(100);
    protocol::options().ack_timeout(moment).resend_interval(moment).keepalive(moment)
}

struct Site {
    network: Network,
    near: Node,
    far: Node,
}

impl Site {
    fn new() -> Self {
        let network = Network::new(7);
        Self { near: network.add_node().unwrap(), far: network.add_node().unwrap(), network }
    }

    async fn serving(limits: Limits) -> Self {
        let site = Self::new();
        tokio::spawn(serve(site.listen().await, limits));
        site
    }

    async fn listen(&self) -> Listener {
        listen(&self.far.stack(), PORT).await.unwrap()
    }

    fn client_on(&self, node: &Node, retry_for: Duration) -> Client {
        let server = SocketAddr::new(self.far.address(), PORT).to_string().parse().unwrap();
        Client::new(node.stack(), vec![server], short_timeouts(), retry_for)
    }

    fn client(&self) -> Client {
        self.client_on(&self.near, TIMEOUT)
    }

    /// A connection with no `Client` to keep it to the protocol.
    async fn connect(&self, greeting: &[u8]) -> ibcm::Result<Connection> {
        let options = protocol::options().timeout(TIMEOUT).private_data(greeting);
        Connection::connect_with(&self.near.stack(), (self.far.address(), PORT), &options).await
    }
}

async fn ask(connection: &Connection, request: Message) -> Message {
    connection.send(request.as_bytes()).await.unwrap();
    Message::read_from_bytes(&connection.recv().await.unwrap().unwrap()).unwrap()
}

fn naming(operation: u8, block: u64, memory: &ibcm::Exposed) -> Message {
    let mut request = Message::new(operation, block);
    request.address.set(memory.remote().address());
    request.key.set(memory.remote().key());
    request
}

#[track_caller]
fn assert_fails<T>(outcome: crate::Result<T>, words: &str) {
    let error = outcome.err().expect("it fails").to_string();
    assert!(error.contains(words), "{error}");
}

#[tokio::test]
async fn the_demo_runs() {
    crate::demo().await.unwrap();
}

#[tokio::test]
async fn one_thread_and_one_completion_queue_serve_a_thousand_clients() {
    // Each client has a descriptor.
    let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    limit.current = limit.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    let site = Site::serving(Limits { clients: 1000, ..LIMITS }).await;
    let server = format!("{}:{PORT}", site.far.address());
    let new = || {
        let options = protocol::options().timeout(TIMEOUT);
        Client::new(site.near.stack(), vec![server.parse().unwrap()], options, TIMEOUT)
    };
    let mut tasks = JoinSet::new();
    for (number, client) in (0..1000).map(|number: u32| (number, new())) {
        tasks.spawn(async move {
            assert_eq!(client.echo([number as u8; 64]).await.unwrap(), [number as u8; 64]);
            if number.is_multiple_of(25) {
                client.put((number / 25).into(), pattern(number)).await.unwrap();
                assert!(client.get((number / 25).into()).await.unwrap() == Some(pattern(number)));
            }
            client
        });
    }
    let clients = tasks.join_all().await;
    let one_more = site.client_on(&site.near, Duration::ZERO);
    assert_fails(one_more.echo([0; 64]).await, "too many clients");
    for client in &clients {
        assert_eq!(client.echo([7; 64]).await.unwrap(), [7; 64]);
    }
}

#[tokio::test]
async fn more_calls_than_may_be_in_flight_each_get_their_own_answer() {
    let site = Site::serving(LIMITS).await;
    let (client, mut tasks) = (Arc::new(site.client()), JoinSet::new());
    for number in 0..2 * MAX_CALLS as u8 {
        let client = client.clone();
        tasks.spawn(async move {
            assert_eq!(client.echo([number; 64]).await.unwrap(), [number; 64]);
            if number % 4 == 0 {
                client.put(number.into(), pattern(number.into())).await.unwrap();
            }
            let expected = (number % 4 == 0).then(|| pattern(number.into()));
            assert!(client.get(number.into()).await.unwrap() == expected);
        });
    }
    tasks.join_all().await;
}

#[tokio::test]
async fn blocks_survive_loss() {
    let site = Site::serving(LIMITS).await;
    let (client, mut exercise) = (site.client(), Exercise::default());
    site.network.set_loss(0.01);
    for _ in 0..3 {
        exercise.round(&client).await.unwrap();
    }
    assert!(site.network.lost_packets() > 0);
    assert_eq!((exercise.verified, exercise.refilled), (2 * BLOCKS, 0));
}

#[tokio::test]
async fn a_call_outlasts_a_partition_unless_its_retries_end() {
    let site = Site::serving(LIMITS).await;
    let (patient, impatient) = (site.client(), site.client_on(&site.near, Duration::ZERO));
    patient.put(0, pattern(1)).await.unwrap();
    site.network.partition_one_way(&site.far, &site.near);
    let (block, ()) = tokio::join!(patient.get(0), async {
        assert_fails(impatient.get(0).await, "connect to");
        site.network.heal(&site.near, &site.far);
    });
    assert!(block.unwrap() == Some(pattern(1)));
}

/// Long enough for some round trips, but too short for a block, on a network with this delay.
const PART_OF_A_TRANSFER: Duration = Duration::from_millis(70);
const DELAY: Duration = Duration::from_millis(20);

#[tokio::test]
async fn clients_that_die_in_a_transfer_spoil_no_block_and_keep_no_buffer() {
    // With one buffer and two places, the first leak would stop all that follows.
    let site = Site::serving(Limits { clients: 2, transfers: 1, ..LIMITS }).await;
    let (witness, victim) = (site.client(), site.network.add_node().unwrap());
    for round in 0..4 {
        witness.put(0, pattern(round)).await.unwrap();
        let doomed = site.client_on(&victim, TIMEOUT);
        doomed.echo([0; 64]).await.unwrap();
        site.network.set_delay(DELAY);
        let transfer = async {
            if round % 2 == 0 {
                doomed.put(0, pattern(99)).await
            } else {
                doomed.get(0).await.map(drop)
            }
        };
        let (outcome, ()) = tokio::join!(transfer, async {
            sleep(PART_OF_A_TRANSFER).await;
            victim.kill();
        });
        site.network.set_delay(Duration::ZERO);
        let block = witness.get(0).await.unwrap().unwrap();
        println!("round {round}: {outcome:?}, and the block is old: {}", block == pattern(round));
        assert!(block == pattern(round) || round % 2 == 0 && block == pattern(99));
        victim.restart().unwrap();
    }
}

#[tokio::test]
async fn a_server_that_dies_in_a_transfer_gives_no_part_of_a_block() {
    let site = Site::new();
    let mut server = tokio::spawn(serve(site.listen().await, LIMITS));
    let client = site.client();
    for round in 0..4 {
        client.put(0, pattern(round)).await.unwrap();
        site.network.set_delay(DELAY);
        let (got, put, ()) = tokio::join!(client.get(0), client.put(1, pattern(round)), async {
            sleep(PART_OF_A_TRANSFER).await;
            site.far.kill();
            site.network.set_delay(Duration::ZERO);
            assert_fails((&mut server).await.unwrap(), "shut down");
            site.far.restart().unwrap();
            server = tokio::spawn(serve(site.listen().await, LIMITS));
        });
        put.unwrap();
        // The new server has only what was repeated.
        let blocks = [got.unwrap(), client.get(1).await.unwrap()];
        println!("round {round}: present: {:?}", blocks.each_ref().map(Option::is_some));
        assert!(blocks.into_iter().flatten().all(|block| block == pattern(round)));
    }
}

#[tokio::test]
async fn a_restarted_server_is_refilled() {
    let site = Site::new();
    let server = tokio::spawn(serve(site.listen().await, LIMITS));
    let (client, mut exercise) = (site.client(), Exercise::default());
    exercise.round(&client).await.unwrap();

    site.far.kill();
    assert_fails(server.await.unwrap(), "shut down");
    site.far.restart().unwrap();
    tokio::spawn(serve(site.listen().await, LIMITS));

    exercise.round(&client).await.unwrap();
    exercise.round(&client).await.unwrap();
    assert_eq!((exercise.verified, exercise.refilled), (BLOCKS, BLOCKS));
}

#[tokio::test]
async fn a_request_that_meets_a_qp_error_is_repeated() {
    let site = Site::new();
    let (listener, client) = (site.listen().await, site.client());
    let (stored, ()) = tokio::join!(client.put(0, pattern(1)), async {
        let doomed = listener.accept().await.unwrap();
        doomed.recv().await.unwrap().unwrap();
        site.far.force_qp_errors();
        assert_ne!(doomed.closed().await.kind(), ibcm::ErrorKind::Closed);
        tokio::spawn(serve(listener, LIMITS));
    });
    stored.unwrap();
    assert!(client.get(0).await.unwrap() == Some(pattern(1)));
}

#[tokio::test]
async fn the_reply_to_a_cancelled_call_reaches_no_other() {
    let site = Site::serving(LIMITS).await;
    let client = site.client();
    client.put(0, pattern(1)).await.unwrap();
    site.far.pause();
    timeout(Duration::from_millis(20), client.get(0)).await.unwrap_err();
    site.far.resume();
    assert_eq!(client.echo([3; 64]).await.unwrap(), [3; 64]);
    assert_eq!(client.get(1).await.unwrap(), None);
}

#[tokio::test]
async fn a_client_tries_each_address() {
    let site = Site::serving(LIMITS).await;
    let names = [PORT + 1, PORT].map(|port| format!("{}:{port}", site.far.address()));
    let names = names.map(|name| name.parse().unwrap()).into();
    let client = Client::new(site.near.stack(), names, short_timeouts(), TIMEOUT);
    assert_eq!(client.get(0).await.unwrap(), None);
}

#[tokio::test]
async fn a_wrong_block_is_fatal() {
    let site = Site::serving(LIMITS).await;
    let (client, mut exercise) = (site.client(), Exercise::default());
    exercise.round(&client).await.unwrap();
    client.put(1, vec![0; BLOCK]).await.unwrap();
    assert_fails(exercise.round(&client).await, "block 1 is wrong");
}

#[tokio::test]
async fn a_new_connection_ends_the_same_clients_old_one() {
    let site = Site::serving(LIMITS).await;
    let old = site.connect(GREETING).await.unwrap();
    let late = expose(old.domain(), BLOCK, Access::REMOTE_READ).await.unwrap();
    let new = site.connect(GREETING).await.unwrap();
    _ = old.send(naming(PUT, 0, &late).as_bytes()).await;
    timeout(TIMEOUT, old.closed()).await.unwrap();
    assert_eq!(ask(&new, Message::new(GET, 0)).await.status, MISSING);
}

#[tokio::test]
async fn a_bad_request_is_refused_and_a_broken_client_is_released() {
    let site = Site::serving(Limits { transfers: 1, ..LIMITS }).await;
    assert!(site.connect(b"block 2").await.unwrap_err().rejection().is_some());
    let client = site.client();
    assert_fails(client.put(LIMITS.blocks, pattern(0)).await, "no block 256");
    assert_fails(client.put(0, vec![0; BLOCK - 1]).await, "a block has");
    client.put(0, pattern(0)).await.unwrap();

    let with_bad_keys = [Message::new(PUT, 0), Message::new(GET, 0)];
    let broken =
        [&b""[..], &[0; MESSAGE + 1], with_bad_keys[0].as_bytes(), with_bad_keys[1].as_bytes()];
    for request in broken {
        let connection = site.connect(GREETING).await.unwrap();
        assert_eq!(ask(&connection, Message::new(b'X', 0)).await.status, NO_SUCH_OPERATION);
        _ = connection.send(request).await;
        timeout(TIMEOUT, connection.closed()).await.unwrap();
        assert!(client.get(0).await.unwrap() == Some(pattern(0)));
    }
}
