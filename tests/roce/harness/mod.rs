//! Runs shell lines and test code on the nodes of the lab that `tests/lab/run` has booted.
//!
//! `node` names the hosts and devices, and `job` runs a line on one under a deadline. `duet` runs
//! test code at both ends of a connection, and `broker` runs ibcmd and its clients.

mod broker;
pub use broker::{Broker, Process, alone_and_brokered};
mod duet;
mod job;
mod node;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use duet::{Side, duet, duet_behind};
use ibcm_tests::TIMEOUT;
pub use job::Job;
pub use node::{BARE, BRIDGE, Device, LINUX, Node, RXE, RXE_V6, SOFT, SOFT_V6, Undo, is_entered};

/// A prefix that runs the rest of a shell line without root's rights.
pub const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// A path in the writable folder that every node sees, which shell lines know as `$LAB`.
pub fn shared(name: &str) -> PathBuf {
    PathBuf::from(env::var_os("LAB").expect("this test needs the lab: run tests/lab/run"))
        .join(name)
}

/// A port number that no test has had, on any node.
pub fn fresh_port() -> u16 {
    let counter = shared("last-port");
    let port = fs::read_to_string(&counter).map_or(10_000, |last| last.parse().unwrap()) + 1;
    fs::write(counter, format!("{port}")).unwrap();
    port
}

/// Builds `tests/roce/NAME.c`, once, and gives the program's path on every node. The first call
/// must come before [`Node::enter`](node::Node::enter).
pub fn compile(name: &str, flags: &str) -> String {
    let program = shared(name).display().to_string();
    let source = format!("{}/roce/{name}.c", env!("CARGO_MANIFEST_DIR"));
    if !shared(name).exists() {
        BRIDGE.run(format!("cc -Wall -Wextra -Werror -o '{program}' '{source}' {flags}"));
    }
    program
}

/// Runs a line that must succeed on this process's own node. It starts faster than [`Node::run`].
#[track_caller]
pub fn here(line: impl AsRef<str>) {
    let line = line.as_ref();
    println!("$ {line}");
    assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "`{line}` failed");
}

/// Polls until `holds` is true. After `TIMEOUT` it panics with a message that names `what`.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "waited in vain until {what}");
        thread::sleep(Duration::from_millis(20));
    }
}
