//! Stock `rping` on the Linux guest.

use std::net::{IpAddr, SocketAddr};

use ibcm::{Access, Connection};
use ibcm_tests::TIMEOUT;

use crate::harness::{Job, LINUX, eventually, fresh_port};

/// Starts a server for one client, and waits until it listens.
pub fn server(ip: IpAddr, size: usize) -> (Job, SocketAddr) {
    let (any, port) = (if ip.is_ipv4() { "0.0.0.0" } else { "::" }, fresh_port());
    let server = LINUX.start(format!("rping -s -V -a {any} -p {port} -S {size}"));
    let listens = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port} "));
    eventually("rping listens", || LINUX.run("rdma resource show cm_id").lines().any(listens));
    (server, SocketAddr::new(ip, port))
}

/// Starts a client that verifies what comes back.
pub fn client(server: SocketAddr, flags: &str) -> Job {
    LINUX.start(format!("stdbuf -oL rping -c -V -a {} -p {} {flags}", server.ip(), server.port()))
}

/// Has a server read `size` bytes and write them back, and verifies them.
pub fn ping(connection: &Connection, size: usize) {
    let text: Vec<u8> = (1..size).map(|_| rand::random_range(1..=255)).chain([0]).collect();
    let expose = |access| connection.domain().expose(size, access).unwrap();
    let (source, sink) = (expose(Access::REMOTE_READ), expose(Access::REMOTE_WRITE));
    source.write_at(0, &text).unwrap();
    for memory in [source.remote(), sink.remote()] {
        let (key, length) = (memory.key().to_be_bytes(), (size as u32).to_be_bytes());
        connection.send(&[&memory.address().to_be_bytes()[..], &key, &length].concat()).unwrap();
        connection.recv_timeout(TIMEOUT).unwrap().expect("rping stays connected");
    }
    let mut echo = vec![0; size];
    sink.read_at(0, &mut echo).unwrap();
    assert!(echo == text, "the ping came back changed");
}
