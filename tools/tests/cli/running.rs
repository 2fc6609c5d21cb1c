//! Starting `ibcmctl`, and reading what it prints.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// `ibcmctl` with these words, on a soft device unless they name another.
pub fn ibcmctl(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ibcmctl"));
    command.args(words.split_whitespace()).env("IBCM_DEVICE", "soft");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Outcome {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: status.code(), stdout, stderr }
    }
}

impl Outcome {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    /// Asserts that the command failed with one line that has these words.
    #[track_caller]
    pub fn fails_with(&self, words: &str) {
        assert_eq!((self.status, self.stderr.lines().count()), (Some(1), 1), "{}", self.stderr);
        assert!(self.stderr.contains(words), "{}", self.stderr);
    }
}

pub fn run(words: &str) -> Outcome {
    ibcmctl(words).output().unwrap().into()
}

/// A command that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stderr: BufReader<ChildStderr>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stderr: BufReader::new(child.stderr.take().unwrap()), child }
    }

    /// Starts a listener, and waits for it to say where it is.
    pub fn listening(command: &mut Command) -> (Self, String) {
        let mut running = Self::start(command);
        let line = running.notice();
        (running, line.strip_prefix("listening on ").expect(&line).to_owned())
    }

    /// Its next line on standard error.
    pub fn notice(&mut self) -> String {
        (&mut self.stderr).lines().next().unwrap().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for its end. Its standard input stays open meanwhile.
    pub fn finish(mut self) -> Outcome {
        let _stdin = self.child.stdin.take();
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        if let Some(pipe) = &mut self.child.stdout {
            pipe.read_to_end(&mut stdout).unwrap();
        }
        self.stderr.read_to_end(&mut stderr).unwrap();
        Output { status: self.child.wait().unwrap(), stdout, stderr }.into()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
