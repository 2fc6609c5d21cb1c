//! Helpers that the integration tests and benchmarks of this package share.
//!
//! Some suites are built twice. In a test program with `_brokered` in its name, the functions here
//! make each stack the client of a broker of its own.
//! - [`adapter`] makes a soft or ibsim device behave like a real adapter.
//! - [`cancel`] drops futures part of the way through.
//! - [`flood`] floods a listener with REQs.
//! - [`forking`] checks what must hold across a `fork`.
//! - [`opened_files`] and [`usage`] observe the files and resources that are used.
//! - `manual` compiles the manual's Rust snippets as doctests.

pub mod adapter;
pub mod cancel;
pub mod flood;
pub mod forking;
#[cfg(doctest)]
mod manual;
pub mod opened_files;
pub mod usage;

use std::thread;
use std::time::{Duration, Instant};

use ibcm::testing::{Network, Node};
use ibcm::{Builder, Connection, Datagram, Listener, Options, Peer, QueueSizes, Queues, Stack};

/// How long a test waits for what must come. It only turns a hang into a failure.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Whether this program is one of the suites that run through a broker.
pub fn is_brokered_suite() -> bool {
    let binary = std::env::current_exe().unwrap();
    binary.file_name().unwrap().to_string_lossy().contains("_brokered")
}

/// Adds a broker in a brokered suite, and the stand-in adapter that `IBCM_TEST_ADAPTER` names.
fn for_this_suite(builder: Builder) -> Builder {
    let builder = builder.own_broker(is_brokered_suite());
    match adapter::Profile::of_this_suite() {
        Some(profile) => builder.stand_in(move |port| adapter::Adapter::new(profile).wrap(port)),
        None => builder,
    }
}

/// A stack builder with this suite's broker and stand-in adapter, if it has them.
pub fn builder() -> Builder {
    for_this_suite(Stack::builder())
}

/// Asserts that the stack is brokered exactly when this suite is, and returns it.
#[track_caller]
pub fn of_this_suite(stack: Stack) -> Stack {
    assert_eq!(stack.is_brokered(), is_brokered_suite());
    stack
}

/// Adds `N` nodes to the network, each with this suite's broker and stand-in adapter, if it has
/// them.
pub fn nodes<const N: usize>(network: &Network) -> [Node; N] {
    let nodes = [(); N].map(|()| network.add_node_with(for_this_suite).unwrap());
    nodes.iter().for_each(|node| drop(of_this_suite(node.stack())));
    nodes
}

/// A stack on a soft device of its own.
pub fn soft() -> Stack {
    of_this_suite(builder().devices("soft".parse().unwrap()).open().unwrap())
}

/// The default options, with a timeout that is long enough for an overloaded machine.
pub fn options() -> Options {
    Options::new().timeout(TIMEOUT)
}

/// Listens on a free port of a stack.
pub fn listen(stack: &Stack, options: &Options) -> Listener {
    stack.listen_with("0.0.0.0:0", options).unwrap()
}

/// Runs `first` on this thread and `second` on another, and returns both results.
pub fn both<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().unwrap())
    })
}

/// The client's and the server's end of a new connection.
pub fn connect(client: &Stack, listener: &Listener, options: &Options) -> (Connection, Connection) {
    both(
        || client.connect_with(listener.addresses()[0], options).unwrap(),
        || listener.accept_timeout(TIMEOUT).unwrap(),
    )
}

/// The two ends of a connection between two new soft devices.
pub fn pair() -> (Connection, Connection) {
    let network = Network::new(0);
    let [client, server] = nodes(&network);
    network.connect(&client, &server, &options()).unwrap()
}

/// Sends a message each way, and asserts that both arrive.
#[track_caller]
pub fn exchange((near, far): &(Connection, Connection)) {
    for (from, to) in [(near, far), (far, near)] {
        from.send(b"still here").unwrap();
        assert_eq!(to.recv_timeout(TIMEOUT).unwrap().unwrap(), b"still here");
    }
}

/// The next datagram, and its sender.
#[track_caller]
pub fn receive(socket: &Datagram) -> (Vec<u8>, Peer) {
    let mut bytes = vec![0; socket.mtu()];
    let (length, sender) = socket.recv_from_timeout(&mut bytes, TIMEOUT).unwrap();
    bytes.truncate(length);
    (bytes, sender)
}

/// Test data that does not repeat, so that a shifted or swapped block fails a comparison.
pub fn pattern(length: usize) -> Vec<u8> {
    (0..length as u64).map(|at| (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8).collect()
}

/// Polls until the condition holds, and panics after [`TIMEOUT`].
#[track_caller]
pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "it never came about");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The two ends of a connection with queues of these sizes, for the application's own buffers.
pub fn queued_pair<T: Send + 'static>(sizes: &QueueSizes) -> [Connection<Queues<T>>; 2] {
    let [client, server] = nodes(&Network::new(0)).map(|node| node.stack());
    let listener = listen(&server, &options());
    let route = client.route(listener.addresses()[0], &options()).unwrap();
    let ends = both(
        || route.prepare(sizes).unwrap().connect().unwrap(),
        || listener.next_request().unwrap().prepare(sizes).unwrap().accept().unwrap(),
    );
    ends.into()
}
