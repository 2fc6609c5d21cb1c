//! A shell line that is running on a node, as `Node::start` returns it. A test can wait for its
//! output, signal it, and check its status.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::node::{BRIDGE, Node};

/// How long a job may live. It only turns a hang into a failure.
const LIFETIME: Duration = Duration::from_secs(240);

/// A running line. Dropping it kills all that the line started; a failing test shows its output.
#[must_use]
pub struct Job {
    node: Node,
    line: String,
    shell: Child,
    /// The process on the node that leads the job's group, until the job ends.
    leader: Option<u32>,
    lines: Receiver<String>,
    output: String,
    deadline: Instant,
}

impl Job {
    pub(super) fn start(node: Node, line: String) -> Self {
        let binary = env::current_exe().unwrap();
        // `timeout` makes a process group, passes signals on to it, and outlives a killed test.
        let script = format!(
            "echo $$; PATH={}:$PATH exec timeout -s KILL {} bash -o pipefail -c {}",
            quote(binary.parent().unwrap().to_str().unwrap()),
            LIFETIME.as_secs(),
            quote(&line),
        );
        let mut command = node.shell(&script);
        let mut shell = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        let (sender, lines) = mpsc::channel();
        let output = BufReader::new(shell.stdout.take().unwrap()).split(b'\n');
        thread::spawn(move || {
            let mut texts = output.map(|line| String::from_utf8_lossy(&line.unwrap()).into_owned());
            texts.try_for_each(|text| sender.send(text))
        });
        let deadline = Instant::now() + LIFETIME;
        let mut job =
            Self { node, line, shell, leader: None, lines, output: String::new(), deadline };
        job.leader = job.next_line().and_then(|pid| pid.parse().ok());
        assert!(job.leader.is_some() || thread::panicking(), "{} does not answer", node.name);
        job.output.clear();
        job
    }

    /// Waits for the next line of output that contains `text`, and gives it.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let found = std::iter::from_fn(|| self.next_line()).find(|line| line.contains(text));
        found.unwrap_or_else(|| panic!("`{}` never printed {text:?}", self.line))
    }

    /// Sends a signal, such as `INT`, to all that the line started.
    pub fn signal(&self, name: &str) {
        self.node.run(format!("kill -{name} {}", self.leader.unwrap()));
    }

    /// Waits for the end, and gives the status and all of the output.
    pub fn finish(mut self) -> (i32, String) {
        (self.wait(), self.output.clone())
    }

    /// Waits for the end, which must be a success, and gives all of the output.
    #[track_caller]
    pub fn succeed(mut self) -> String {
        assert_eq!(self.wait(), 0, "the status of `{}` on {}", self.line, self.node.name);
        self.output.clone()
    }

    /// Waits for a job from `Node::start_test`, and asserts that its one test ran and passed.
    #[track_caller]
    pub fn pass(self) {
        assert!(self.succeed().contains(" 1 passed;"), "the test did not run there");
    }

    /// The status, or -1 for a job that was killed or is overdue.
    fn wait(&mut self) -> i32 {
        while self.next_line().is_some() {}
        if Instant::now() >= self.deadline {
            return -1;
        }
        self.leader = None;
        self.shell.wait().unwrap().code().unwrap_or(-1)
    }

    fn next_line(&mut self) -> Option<String> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        let line = self.lines.recv_timeout(left);
        match &line {
            Ok(line) => self.output.extend([line, "\n"]),
            Err(RecvTimeoutError::Timeout) => self.output.push_str("(out of time)\n"),
            Err(RecvTimeoutError::Disconnected) => {}
        }
        line.ok()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let (Some(leader), Ok(None)) = (self.leader, self.shell.try_wait()) {
            let mut kill = format!("kill -KILL -- -{leader} {leader} 2>/dev/null");
            // The next program needs the ports and devices, so every process must be gone. On the
            // bridge the output ends then, but on a guest it ends with the leader.
            if self.node != BRIDGE {
                kill += &format!(
                    "; for _ in {{1..200}}; do kill -0 -- -{leader} 2>/dev/null || break; sleep 0.05; done"
                );
            }
            let mut killer = self.node.shell(&kill).spawn().unwrap();
            self.deadline = Instant::now() + Duration::from_secs(30);
            while self.next_line().is_some() {}
            while killer.try_wait().unwrap().is_none() && Instant::now() < self.deadline {
                thread::sleep(Duration::from_millis(5));
            }
            killer.kill().and_then(|()| killer.wait()).unwrap();
        }
        self.shell.kill().and_then(|()| self.shell.wait()).unwrap();
        // The test runner shows this only for a test that fails.
        let lines: Vec<_> = self.output.lines().collect();
        println!("{}$ {}", self.node.name, self.line);
        lines[lines.len().saturating_sub(60)..].iter().for_each(|line| println!("    {line:.300}"));
    }
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
