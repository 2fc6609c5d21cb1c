//! The server and the client on a test network, with faults.

use std::net::SocketAddr;
use std::time::Duration;

use ibcm::Options;
use ibcm::testing::{Network, Node};
use ibcm::tokio::{Connection, Listener};

use crate::client::Client;
use crate::exercise::{Exercise, KEYS};
use crate::protocol::{self, GREETING, MAX_KEY, MAX_VALUE, Reply, Request};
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

async fn ask(connection: &Connection, request: &[u8]) -> Reply {
    connection.send(request).await.unwrap();
    Reply::decode(&connection.recv().await.unwrap().unwrap()).unwrap()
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
async fn values_survive_loss() {
    let site = Site::serving(LIMITS).await;
    let (client, mut exercise) = (site.client(), Exercise::default());
    site.network.set_loss(0.03);
    for _ in 0..4 {
        exercise.round(&client).await.unwrap();
    }
    assert!(site.network.lost_packets() > 0);
    assert_eq!((exercise.verified, exercise.refilled), (3 * KEYS, 0));
}

#[tokio::test]
async fn a_call_outlasts_a_partition_unless_its_retries_end() {
    let site = Site::serving(LIMITS).await;
    let (patient, impatient) = (site.client(), site.client_on(&site.near, Duration::ZERO));
    patient.put(b"key", b"value").await.unwrap();
    site.network.partition(&site.near, &site.far);
    let (value, ()) = tokio::join!(patient.get(b"key"), async {
        assert_fails(impatient.get(b"key").await, "connect to");
        site.network.heal(&site.near, &site.far);
    });
    assert_eq!(value.unwrap().unwrap(), b"value");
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
    assert_eq!((exercise.verified, exercise.refilled), (KEYS, KEYS));
}

#[tokio::test]
async fn a_request_that_meets_a_qp_error_is_repeated() {
    let site = Site::new();
    let (listener, client) = (site.listen().await, site.client());
    let (stored, ()) = tokio::join!(client.put(b"key", b"value"), async {
        let doomed = listener.accept().await.unwrap();
        doomed.recv().await.unwrap().unwrap();
        site.far.force_qp_errors();
        assert_ne!(doomed.closed().await.kind(), ibcm::ErrorKind::Closed);
        tokio::spawn(serve(listener, LIMITS));
    });
    stored.unwrap();
    assert_eq!(client.get(b"key").await.unwrap().unwrap(), b"value");
}

#[tokio::test]
async fn the_reply_to_a_cancelled_call_reaches_no_other() {
    let site = Site::new();
    let (listener, client) = (site.listen().await, site.client());
    let first = tokio::select! {
        _ = client.get(b"key") => panic!("nobody has replied"),
        first = async {
            let first = listener.accept().await.unwrap();
            first.recv().await.unwrap().unwrap();
            first
        } => first,
    };
    _ = first.send(&Reply::Missing.encode()).await;
    tokio::spawn(serve(listener, LIMITS));
    client.put(b"key", b"value").await.unwrap();
    assert_eq!(client.get(b"key").await.unwrap().unwrap(), b"value");
}

#[tokio::test]
async fn a_client_tries_each_address() {
    let site = Site::serving(LIMITS).await;
    let names = [PORT + 1, PORT].map(|port| format!("{}:{port}", site.far.address()));
    let names = names.map(|name| name.parse().unwrap()).into();
    let client = Client::new(site.near.stack(), names, short_timeouts(), TIMEOUT);
    assert_eq!(client.get(b"key").await.unwrap(), None);
}

#[tokio::test]
async fn a_wrong_value_is_fatal() {
    let site = Site::serving(LIMITS).await;
    let (client, mut exercise) = (site.client(), Exercise::default());
    exercise.round(&client).await.unwrap();
    client.put(b"exercise-3", b"wrong").await.unwrap();
    assert_fails(exercise.round(&client).await, "exercise-3 has the wrong value");
}

#[tokio::test]
async fn a_value_stays_as_it_was_for_a_slow_reader() {
    let site = Site::serving(LIMITS).await;
    let (writer, reader) = (site.client(), site.connect(GREETING).await.unwrap());
    writer.put(b"key", b"old").await.unwrap();
    let get = Request::Get { key: b"key" }.encode().unwrap();
    let Reply::Found(at) = ask(&reader, &get).await else { panic!("it is not found") };
    writer.put(b"key", b"new").await.unwrap();
    assert_eq!(writer.get(b"key").await.unwrap().unwrap(), b"new");
    let mut value = [0; 3];
    reader.read(at, &mut value).await.unwrap();
    assert_eq!(&value, b"old");
}

#[tokio::test]
async fn a_new_connection_ends_the_same_clients_old_one() {
    let site = Site::serving(LIMITS).await;
    let (old, new) = (site.connect(GREETING).await.unwrap(), site.connect(GREETING).await.unwrap());
    _ = old.send(b"P\x01klate").await;
    assert_eq!(ask(&new, b"G\x01k").await, Reply::Missing);
    tokio::time::timeout(TIMEOUT, old.closed()).await.unwrap();
}

#[tokio::test]
async fn a_dead_client_gives_up_its_place_and_its_memory() {
    let site = Site::serving(Limits { clients: 1, ..LIMITS }).await;
    let (doomed, other) = (site.connect(GREETING).await.unwrap(), site.network.add_node().unwrap());
    assert_eq!(ask(&doomed, b"P\x01kvalue").await, Reply::Stored);
    let Reply::Found(outbox) = ask(&doomed, b"G\x01k").await else { panic!("it is not found") };
    assert_fails(site.client_on(&other, Duration::ZERO).get(b"k").await, "too many clients");

    site.near.kill();
    let client = site.client_on(&other, TIMEOUT);
    assert_eq!(client.get(b"absent").await.unwrap(), None);
    let (prober, _end) = site.network.connect(&other, &site.far, &Options::new()).unwrap();
    assert!(prober.read(outbox, &mut [0; 5]).unwrap_err().failure().is_some());
}

#[tokio::test]
async fn bad_requests_get_an_error_and_the_connection_goes_on() {
    let site = Site::serving(LIMITS).await;
    assert!(site.connect(b"kv 2").await.unwrap_err().rejection().is_some());
    let connection = site.connect(GREETING).await.unwrap();
    let too_long = [&b"P\x01k"[..], &[0; MAX_VALUE + 1]].concat();
    for request in [&b""[..], b"G", b"G\x02k", b"G\x01kvalue", b"X\x01k", &too_long] {
        assert!(matches!(ask(&connection, request).await, Reply::Refused(_)));
    }
    assert_eq!(ask(&connection, b"G\x01k").await, Reply::Missing);
}

#[tokio::test]
async fn limits_hold_to_the_byte_and_a_full_store_says_so() {
    let site = Site::serving(Limits { bytes: 2 * MAX_VALUE, ..LIMITS }).await;
    let (client, key, value) = (site.client(), [1; MAX_KEY], vec![2; MAX_VALUE]);
    assert_fails(client.put(&[1; MAX_KEY + 1], b"").await, "at most");
    assert_fails(client.put(&key, &[2; MAX_VALUE + 1]).await, "at most");
    client.put(&key, &value).await.unwrap();
    assert_fails(client.put(b"second", &value).await, "the store is full");
    assert_eq!(client.get(&key).await.unwrap().unwrap(), value);
    client.put(&key, b"").await.unwrap();
    client.put(b"second", &value).await.unwrap();
    assert_eq!(client.get(&key).await.unwrap().unwrap(), b"");
}
