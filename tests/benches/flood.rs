//! The memory that a million requests add to a listener: `cargo bench -p ibcm-tests --bench flood`.
//!
//! The figure is the process's peak resident memory, less what it held before the flood. The
//! senders run in the same process, so it includes their memory.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, iter};

use ibcm_tests::flood::{Flood, connect_after_flood};
use ibcm_tests::{connect, exchange, listen, options, soft};

const REQUESTS: u64 = 1_000_000;
const SOURCES: usize = 64;
const MAX_MEBIBYTES: f64 = 64.0;
/// What the application does with the requests: it leaves them unread, or refuses each.
const HABITS: [&str; 2] = ["unread", "refused"];

fn mebibytes(field: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

fn measure(habit: &str) {
    let server = soft();
    let listener = listen(&server, &options());
    let established = connect(&soft(), &listener, &options());
    let flood = Flood::new(&listener, SOURCES);
    let (before, start) = (mebibytes("VmRSS:"), Instant::now());
    flood.run(&server, REQUESTS, || {
        if habit == "refused" {
            iter::from_fn(|| listener.next_request_timeout(Duration::ZERO).ok()).for_each(drop);
        }
        exchange(&established);
    });
    let (added, time) = (mebibytes("VmHWM:") - before, start.elapsed());
    exchange(&connect_after_flood(&listener));
    println!("{REQUESTS} requests, {habit}: {added:.1} MiB over {before:.1} MiB, in {time:.1?}");
    assert!(added < MAX_MEBIBYTES);
}

fn main() {
    match env::args().find(|word| HABITS.contains(&word.as_str())) {
        Some(habit) => measure(&habit),
        // Each case runs in its own process, because a process's peak memory never falls.
        None => HABITS.into_iter().for_each(|habit| {
            let status = Command::new(env::current_exe().unwrap()).arg(habit).status().unwrap();
            assert!(status.success());
        }),
    }
}
