//! The lab's hosts, and the devices on which ibcm runs there. The names and addresses are those
//! that `tests/lab/roce-lab` sets up.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::process::Command;
use std::{env, thread};

use super::{Job, shared};

/// One host of the lab.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub name: &'static str,
    pub v4: IpAddr,
    pub v6: IpAddr,
}

/// A guest with the kernel's CM.
pub const LINUX: Node = Node::new("linux1", 11, 0x11);
/// A guest with rxe0 and no CM.
pub const BARE: Node = Node::new("bare1", 21, 0x21);
/// This machine, in the lab's network namespace, where `br0` joins the guests.
pub const BRIDGE: Node = Node::new("bridge", 1, 1);

/// The variable that holds the node's name, in a test binary that [`Node::enter`] has started.
const ENTERED: &str = "LAB_ENTERED";

/// Whether this is the test that [`Node::start_test`] has started.
pub fn is_entered() -> bool {
    env::var_os(ENTERED).is_some()
}

impl Node {
    const fn new(name: &'static str, v4: u8, v6: u16) -> Self {
        let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, v6);
        Self { name, v4: IpAddr::V4(Ipv4Addr::new(192, 0, 2, v4)), v6: IpAddr::V6(v6) }
    }

    /// Starts a line of bash, with `pipefail` set and the project's programs on its path.
    pub fn start(self, line: impl Display) -> Job {
        Job::start(self, line.to_string())
    }

    /// Runs a line, and gives its status and its output.
    pub fn try_run(self, line: impl Display) -> (i32, String) {
        self.start(line).finish()
    }

    /// Runs a line that must succeed, and gives its output.
    #[track_caller]
    pub fn run(self, line: impl Display) -> String {
        self.start(line).succeed()
    }

    /// Runs `line` at once, and `undo` when the result is dropped.
    #[track_caller]
    pub fn change(self, line: impl Display, undo: impl Display) -> Undo {
        let undo = Undo(self, undo.to_string());
        self.run(line);
        undo
    }

    /// Runs `body` in a process of its own on this node, by starting the current test again there.
    /// The rest of the test therefore runs twice. Code on a guest can run lines on any node except
    /// the bridge.
    pub fn enter(self, body: impl FnOnce()) {
        if is_entered() {
            return body();
        }
        self.start_test("").pass();
    }

    /// Starts the current test again on this node, behind `wrapper`, such as `env A=1`.
    pub fn start_test(self, wrapper: impl Display) -> Job {
        let test = thread::current().name().expect("a test's thread has its name").to_owned();
        let binary = env::current_exe().unwrap().display().to_string();
        let arguments = format!("--ignored --nocapture --exact {test}");
        self.start(format!("{ENTERED}={} {wrapper} '{binary}' {arguments}", self.name))
    }

    /// A command that runs a script on this node, with standard error joined to standard output.
    pub(super) fn shell(self, script: &str) -> Command {
        let mut command = Command::new("bash");
        if self == BRIDGE {
            let here = env::var(ENTERED).unwrap_or(BRIDGE.name.into());
            assert_eq!(here, BRIDGE.name, "a guest cannot run lines on the bridge");
            command.env("LAB", shared("")).args(["-c", &format!("exec 2>&1; {script}")]);
        } else {
            command.arg(shared("bin/on")).args([self.name, script]);
        }
        command
    }
}

/// Undoes a [`Node::change`] when it is dropped.
#[must_use]
pub struct Undo(Node, String);

impl Drop for Undo {
    fn drop(&mut self) {
        let (status, _) = self.0.try_run(&self.1);
        assert!(status == 0 || thread::panicking(), "cannot undo a change with `{}`", self.1);
    }
}

/// A device on which ibcm can run, with its node and one of its addresses.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub node: Node,
    pub name: &'static str,
    pub ip: IpAddr,
}

pub const RXE: Device = Device { node: BARE, name: "rxe0", ip: BARE.v4 };
pub const RXE_V6: Device = Device { ip: BARE.v6, ..RXE };
pub const SOFT: Device = Device { node: BRIDGE, name: "soft:192.0.2.1", ip: BRIDGE.v4 };
pub const SOFT_V6: Device = Device { node: BRIDGE, name: "soft:2001:db8::1", ip: BRIDGE.v6 };

impl Device {
    /// Starts `ibcmctl` on it. The arguments may go on into a pipeline.
    pub fn ibcmctl(self, arguments: impl Display) -> Job {
        self.node.start(format!("ibcmctl --device {} {arguments}", self.name))
    }

    /// Starts a server, and waits until it listens.
    pub fn serve(self, arguments: impl Display) -> Job {
        let mut server = self.ibcmctl(arguments);
        server.wait_for("listening on");
        server
    }
}
