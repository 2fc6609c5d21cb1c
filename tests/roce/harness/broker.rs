//! Runs ibcmd on the guest bare1, and starts `ibcmctl` there as its unprivileged clients.

use std::fmt::Display;

use serde_json::Value;

use super::node::Undo;
use super::{BARE, Job};

const GROUP: u32 = 4242;
const METRICS_PORT: u16 = 9464;

/// A job that is a single process on bare1. Its PID is known, so a test can send it signals that
/// `timeout` does not pass on.
pub struct Process {
    pub job: Job,
    pub pid: u32,
}

impl Process {
    pub fn start(command: impl Display) -> Self {
        let mut job = BARE.start(format!("echo pid $$; exec {command}"));
        let pid = job.wait_for("pid ")["pid ".len()..].parse().unwrap();
        Self { job, pid }
    }

    pub fn signal(&self, name: &str) {
        BARE.run(format!("kill -{name} {}", self.pid));
    }

    /// Sends SIGKILL, and waits until it has gone.
    pub fn kill(self) {
        self.signal("KILL");
        self.job.finish();
    }
}

/// Runs `test` twice. Its argument is a prefix for shell lines: first an empty one, and then one
/// that runs the line as root and as a client of a broker that serves all devices.
pub fn alone_and_brokered(test: impl Fn(&str)) {
    test("");
    let broker = Broker::start_with("");
    test(&broker.as_user(0));
}

/// A running ibcmd. Dropping it ends the broker and removes its folder.
pub struct Broker {
    daemon: Option<Process>,
    /// Its flags, such as the one that names its devices.
    flags: &'static str,
    _folder: Undo,
}

impl Broker {
    /// The folder of the broker's socket. Tests may keep files here too.
    pub const FOLDER: &str = "/run/broker-test";
    pub const SOCKET: &str = "/run/broker-test/ibcmd.sock";
    /// The user ID under which clients run, unless a test gives another.
    pub const USER: u32 = 65534;

    pub fn start() -> Self {
        Self::start_with("--device rxe0")
    }

    pub fn start_with(flags: &'static str) -> Self {
        let folder = Self::FOLDER;
        let _folder = BARE.change(format!("mkdir -m 755 {folder}"), format!("rm -r {folder}"));
        let mut broker = Self { daemon: None, flags, _folder };
        broker.start_again();
        broker
    }

    pub fn kill(&mut self) {
        self.daemon.take().expect("the broker runs").kill();
    }

    pub fn start_again(&mut self) {
        let mut daemon = Process::start(format!(
            "ibcmd {} --socket {} --group {GROUP} --metrics 127.0.0.1:{METRICS_PORT}",
            self.flags,
            Self::SOCKET
        ));
        daemon.job.wait_for("serving");
        self.daemon = Some(daemon);
    }

    /// Waits for a line of its log.
    pub fn wait_for(&mut self, text: &str) {
        self.daemon.as_mut().expect("the broker runs").job.wait_for(text);
    }

    /// A prefix that runs the rest of a shell line as this user, in the broker's group.
    pub fn as_user(&self, uid: u32) -> String {
        let socket = Self::SOCKET;
        format!("env IBCM_SOCKET={socket} setpriv --reuid {uid} --regid {uid} --groups {GROUP}")
    }

    pub fn ibcmctl(&self, arguments: impl Display) -> Process {
        self.ibcmctl_as(Self::USER, arguments)
    }

    pub fn ibcmctl_as(&self, uid: u32, arguments: impl Display) -> Process {
        Process::start(format!("{} ibcmctl {arguments}", self.as_user(uid)))
    }

    /// Starts `ibcmctl`, and waits until it listens.
    pub fn serve(&self, arguments: impl Display) -> Process {
        let mut server = self.ibcmctl(arguments);
        server.job.wait_for("listening on");
        server
    }

    /// The rows of `ibcmctl --json status`, as that user sees them.
    pub fn rows(&self, uid: u32) -> Vec<Value> {
        let output = BARE.run(format!("{} ibcmctl --json status", self.as_user(uid)));
        serde_json::from_str::<Value>(&output).unwrap()["rows"].as_array().unwrap().clone()
    }

    /// The sum of the metrics whose name or labels contain `text`.
    pub fn count(&self, text: &str) -> f64 {
        let page = BARE.run(format!(
            r"exec 3<>/dev/tcp/127.0.0.1/{METRICS_PORT}
            env printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3"
        ));
        let lines = page.lines().filter(|line| line.contains(text) && !line.starts_with('#'));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
