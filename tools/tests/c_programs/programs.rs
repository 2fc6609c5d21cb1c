//! Starting a program on a soft device, and waiting for it.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

/// How long a program may run. The limit only turns a hang into a failure.
const TIMEOUT: Duration = Duration::from_secs(120);

/// A program that is ended if the test ends first.
pub struct Program(Child);

impl Program {
    /// Starts a program. Standard output and error go to one pipe, which is large enough for all
    /// that these programs print.
    pub fn start(device: &str, line: &str) -> Self {
        let script = format!(
            "exec timeout -k 5 {} \"$0\" --device {device} run -- {line} 2>&1",
            TIMEOUT.as_secs()
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_ibcmctl")]).env("IBCM_LOG", "info");
        Self(shell.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Gives its output, once all that it has started has ended too.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        let mut output = Vec::new();
        self.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
        let (status, output) = (self.0.wait().unwrap(), String::from_utf8_lossy(&output));
        assert!(status.success(), "{status}: {output}");
        output.into_owned()
    }

    /// Reads its output up to the end of these words.
    pub fn wait_for(&mut self, words: &str) {
        let (pipe, mut output) = (self.0.stdout.as_mut().unwrap(), Vec::new());
        while !output.ends_with(words.as_bytes()) {
            let mut byte = [0];
            assert_eq!(pipe.read(&mut byte).unwrap(), 1, "{}", String::from_utf8_lossy(&output));
            output.extend(byte);
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
            self.0.wait().unwrap();
        }
    }
}

/// A port below those that the kernel picks, which no other test here has.
pub fn fresh_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(31_200);
    NEXT.fetch_add(1, Relaxed)
}

/// Waits until something listens on a TCP port, without connecting to it.
pub fn await_tcp_listener(port: u16) {
    let (start, local) = (Instant::now(), format!(":{port:04X}"));
    let listens = |row: &str| matches!(Vec::from_iter(row.split_whitespace())[..], [_, own, _, "0A", ..] if own.ends_with(&local));
    let has_it = |table| fs::read_to_string(table).unwrap_or_default().lines().any(listens);
    while !["/proc/net/tcp", "/proc/net/tcp6"].into_iter().any(has_it) {
        assert!(start.elapsed() < TIMEOUT, "nothing listens on TCP port {port}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// The words that follow `start` on the first line that begins with those.
#[track_caller]
pub fn row<'a>(output: &'a str, start: &[&'a str]) -> Vec<&'a str> {
    let mut rows = output.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let found = rows.find_map(|words| words.strip_prefix(start).map(<[_]>::to_vec));
    found.unwrap_or_else(|| panic!("no line begins with {start:?} in: {output}"))
}
