//! The situations in docs/troubleshooting.md that need no kernel, and the test network that stages
//! them.

mod deaths;
mod ends;
mod network;
mod parameters;
mod storms;
mod teardown;

use std::process::Command;
use std::{env, thread};

/// Runs the current test again, alone in a new process that has these variables.
fn in_new_process(variables: &[(&str, &str)], body: impl FnOnce()) {
    const MARK: &str = "IN_NEW_PROCESS";
    if env::var_os(MARK).is_some() {
        return body();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--nocapture", "--exact", thread::current().name().unwrap()])
        .envs(variables.iter().copied().chain([(MARK, "1")]))
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed;"), "{text}");
}
