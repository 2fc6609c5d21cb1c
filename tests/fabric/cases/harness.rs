//! Runs a test inside `tests/lab/ib-fabric`, and programs beside it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use ibcm::mad::port::{Direction, Envelope, TappedPort};
use ibcm::{Builder, Gid, Stack};

/// Declares tests that run in a subnet.
macro_rules! in_fabric {
    ($(fn $name:ident() $body:block)+) => {$(
        #[test]
        #[ignore = "needs ibsim and OpenSM: run `.ci/run fabric`"]
        fn $name() {
            $crate::cases::harness::enter(|| $body);
        }
    )+};
}
pub(crate) use in_fabric;

/// Starts the current test again, in a new subnet.
pub fn enter(body: fn()) {
    enter_with("", body);
}

/// Starts the current test again, in a new subnet with this text as OpenSM's partitions.conf. An
/// empty text keeps the default partitions.
pub fn enter_with(partitions: &str, body: fn()) {
    if env::var_os("IB_FABRIC").is_some() {
        return body();
    }
    let binary = env::current_exe().unwrap();
    let programs = binary.ancestors().nth(2).unwrap().display();
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/lab/ib-fabric"))
        .env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()))
        .env("IB_PARTITIONS", partitions)
        .args(["timeout", "300"])
        .arg(&binary)
        .args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed;"), "{text}");
}

fn shell(line: &str) -> Command {
    println!("$ {line}");
    let mut command = Command::new("bash");
    command.args(["-o", "pipefail", "-c", &format!("exec 2>&1; {line}")]);
    command.current_dir(env::var_os("IB_FABRIC").unwrap()).stdin(Stdio::null());
    command
}

/// Runs a line of bash in the subnet's folder, and gives whether it succeeded and its output.
pub fn try_run(line: &str) -> (bool, String) {
    let output = shell(line).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[track_caller]
pub fn run(line: &str) -> String {
    let (succeeded, output) = try_run(line);
    assert!(succeeded, "{output}");
    output
}

#[track_caller]
pub fn fails_with(line: &str, words: &str) {
    let (succeeded, output) = try_run(line);
    assert!(!succeeded && output.lines().count() == 1 && output.contains(words), "{output}");
}

pub fn write_file(name: &str, text: &str) -> String {
    let path = format!("{}/{name}", env::var("IB_FABRIC").unwrap());
    fs::write(&path, text).unwrap();
    path
}

/// An `ibcmctl` that has said that it is ready, and is stopped on drop.
pub struct Server(pub Child);

impl Server {
    pub fn start(arguments: &str) -> Self {
        let mut child =
            shell(&format!("exec ibcmctl {arguments}")).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("listening on"), "{line}");
        Self(child)
    }

    /// Waits for it to succeed by itself, and gives the rest of its output.
    pub fn finish(mut self) -> String {
        let output = std::io::read_to_string(self.0.stdout.take().unwrap()).unwrap();
        assert!(self.0.wait().unwrap().success(), "{output}");
        output
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.0.try_wait().unwrap().is_none() {
            try_run(&format!("kill {}", self.0.id()));
        }
        self.0.wait().unwrap();
    }
}

pub fn gid(host: u8) -> Gid {
    format!("fe80::2:c900:0:{host}1").parse().unwrap()
}

pub fn builder(host: u8) -> Builder {
    ibcm_tests::builder().devices(format!("ibsim:h{host}").parse().unwrap())
}

pub fn open(host: u8) -> Stack {
    ibcm_tests::of_this_suite(builder(host).open().unwrap())
}

/// The MADs that a stack has sent.
#[derive(Clone, Default)]
pub struct Sent(Arc<Mutex<Vec<Envelope>>>);

impl Sent {
    pub fn by(builder: Builder) -> (Stack, Self) {
        let sent = Self::default();
        let log = sent.clone();
        let note = move |direction, mad: &Envelope| {
            if direction == Direction::Sent {
                log.0.lock().unwrap().push(mad.clone());
            }
        };
        (
            builder
                .wrap_ports(move |port| Arc::new(TappedPort::new(port, note.clone())))
                .open()
                .unwrap(),
            sent,
        )
    }

    /// The MADs sent with this management class and attribute, but for resends to the SA.
    pub fn of(&self, class: u8, attribute: u8) -> Vec<Envelope> {
        let all = self.0.lock().unwrap();
        all.iter()
            .filter(|mad| (mad.bytes[1], mad.bytes[17]) == (class, attribute))
            // The last byte of a query's transaction ID counts its attempts.
            .filter(|mad| class != ibcm::mad::sa::CLASS || mad.bytes[15] == 0)
            .cloned()
            .collect()
    }
}
