//! Programs as Debian ships them, on our libraries, against Linux's on linux1.

mod benchmarks;
mod examples;
mod exits;

use std::fmt::Display;
use std::net::IpAddr;

use crate::harness::{BARE, BRIDGE, Job, LINUX, Node, SOFT, eventually, fresh_port};

/// Where a program runs, and on which library.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Linux,
    Ours,
    /// Ours, with no broker.
    Alone,
    /// Ours, on the bridge's soft device.
    Soft,
}

/// The kind of listener that a server must have before its client starts.
#[derive(Clone, Copy)]
enum Listener {
    Rdma,
    Tcp,
}

/// Servers and their clients.
const BOTH_ROLES: [(Side, Side); 2] = [(Side::Linux, Side::Ours), (Side::Ours, Side::Linux)];

const SOFT_IN_BOTH_ROLES: [(Side, Side); 2] =
    [(Side::Linux, Side::Soft), (Side::Soft, Side::Linux)];

impl Side {
    fn node(self) -> Node {
        match self {
            Self::Linux => LINUX,
            Self::Ours | Self::Alone => BARE,
            Self::Soft => BRIDGE,
        }
    }

    fn ip(self) -> IpAddr {
        self.node().v4
    }

    /// Starts a program under a timeout, because most of them wait for ever for a peer that has
    /// failed.
    fn start(self, program: impl Display) -> Job {
        let runner = match self {
            Self::Linux => "",
            Self::Ours => "env IBCM_LOG=info ibcmctl run --",
            Self::Alone => "env IBCM_LOG=info ibcmctl run --alone --",
            Self::Soft => &format!("env IBCM_LOG=info ibcmctl --device {} run --", SOFT.name),
        };
        self.node().start(format!("timeout --foreground -k 5 90 {runner} stdbuf -oL {program}"))
    }

    /// Starts a server, and waits until it listens.
    fn serve(self, program: impl Display, listener: Listener, port: u16) -> Job {
        let mut server = self.start(program);
        let node = self.node();
        let listens = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port} "));
        let await_in = |table| eventually("it listens", || node.run(table).lines().any(listens));
        match (listener, self) {
            (Listener::Tcp, _) => await_in("ss -ltn"),
            (Listener::Rdma, Self::Linux) => await_in("rdma resource show cm_id"),
            (Listener::Rdma, _) => drop(server.wait_for("rdma_listen: listening on")),
        }
        server
    }
}

/// A server's line and its client's, in which `PORT` and `SERVER` stand for the server's.
struct Pair<'a> {
    server: &'a str,
    client: &'a str,
    listener: Listener,
}

impl<'a> Pair<'a> {
    fn new(server: &'a str, client: &'a str) -> Self {
        Self { server, client, listener: Listener::Rdma }
    }

    fn start(&self, (server, client): (Side, Side)) -> [Job; 2] {
        let port = fresh_port();
        let fill = |line: &str| {
            line.replace("PORT", &port.to_string()).replace("SERVER", &server.ip().to_string())
        };
        [server.serve(fill(self.server), self.listener, port), client.start(fill(self.client))]
    }

    /// Runs the server and the client, which must both succeed, and returns their outputs.
    #[track_caller]
    fn run(&self, sides: (Side, Side)) -> [String; 2] {
        let [server, client] = self.start(sides);
        let client = client.succeed();
        [server.succeed(), client]
    }

    fn run_in_both_roles(&self) -> impl Iterator<Item = [String; 2]> {
        BOTH_ROLES.into_iter().map(|sides| self.run(sides))
    }
}

#[track_caller]
fn assert_says(output: &str, texts: &[&str]) {
    for text in texts {
        assert!(output.contains(text), "there is no {text:?} in: {output}");
    }
}

/// The words that follow `start` on the first line that begins with those.
#[track_caller]
fn row<'a>(output: &'a str, start: &[&'a str]) -> Vec<&'a str> {
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let found = rows.find_map(|words| words.strip_prefix(start).map(<[_]>::to_vec));
    found.unwrap_or_else(|| panic!("no line begins with {start:?} in: {output}"))
}
