//! What 10,000 idle async connections cost: `cargo bench -p ibcm-tests --bench idle`.
//!
//! The peers are in a child process, because each end of a connection takes a descriptor.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use ibcm::tokio::{Connection, Listener};
use ibcm::{Address, Options, Stack};
use ibcm_tests::{options, soft, usage};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

const FEW: usize = 100;
const MANY: usize = 10_000;
const AT_ONCE: usize = 50;
/// Longer than any timer of a handshake, each of which may wake its thread once.
const SETTLING: Duration = Duration::from_secs(6);
const WATCHED: Duration = Duration::from_secs(20);
const MAX_OF_A_CORE: f64 = 0.05;

/// Echoes on every connection, until standard input ends.
fn serve(runtime: &Runtime, options: &Options) {
    let stack = soft();
    let listener = runtime.block_on(Listener::bind_with(&stack, "0.0.0.0:7471", options)).unwrap();
    runtime.spawn(async move {
        while let Ok(connection) = listener.accept().await {
            tokio::spawn(async move {
                while let Ok(Some(message)) = connection.recv().await {
                    connection.send(&message).await.ok();
                }
            });
        }
    });
    println!("{}", stack.addresses()[0]);
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

/// Opens `count` connections. Each echoes one message, and then gets a task in `all` that waits for
/// another.
async fn open(
    stack: &Stack,
    peer: Address,
    options: &Options,
    count: usize,
    all: &mut JoinSet<()>,
) {
    for _ in 0..count / AT_ONCE {
        let mut opening = JoinSet::new();
        for _ in 0..AT_ONCE {
            let (stack, options) = (stack.clone(), options.clone());
            opening.spawn(async move {
                let connection = Connection::connect_with(&stack, peer, &options).await.unwrap();
                connection.send(b"hello").await.unwrap();
                assert_eq!(connection.recv().await.unwrap().unwrap(), b"hello");
                connection
            });
        }
        for connection in opening.join_all().await {
            all.spawn(async move { drop(connection.recv().await) });
        }
    }
}

fn measure(runtime: &Runtime, keepalive: bool) {
    let mut peers = again(if keepalive { "peers" } else { "quiet-peers" });
    let mut peers = peers.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(peers.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let peer = Address::from((line.parse::<std::net::IpAddr>().unwrap(), 7471));
    let options = if keepalive { options() } else { options().no_keepalive() };
    let (stack, mut all) = (soft(), JoinSet::new());
    let [few, many] = [FEW, MANY - FEW].map(|count| {
        runtime.block_on(open(&stack, peer, &options, count, &mut all));
        usage::threads()
    });
    thread::sleep(SETTLING);
    let (switches, time) = (usage::switches_of_other_threads(), usage::processor_time());
    let start = Instant::now();
    thread::sleep(WATCHED);
    let share = (usage::processor_time() - time).div_duration_f64(start.elapsed());
    let switches = usage::switches_of_other_threads() - switches;
    println!(
        "keepalive {}: {few} threads at {FEW} connections and {many} at {MANY}, {} descriptors, {} MiB; \
         in {WATCHED:?}, {switches} context switches and {:.2}% of a core",
        if keepalive { "every 5 s" } else { "off" },
        usage::descriptors(),
        usage::resident() / 1024,
        share * 100.0,
    );
    assert!(all.try_join_next().is_none(), "a connection has ended");
    peers.kill().and_then(|()| peers.wait()).unwrap();
    assert_eq!(few, many);
    assert!(if keepalive { switches > 0 && share < MAX_OF_A_CORE } else { switches == 0 });
}

/// A command that runs this program in another role.
fn again(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(role);
    command
}

fn main() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let runtime = Runtime::new().unwrap();
    match env::args().nth(1).as_deref() {
        Some("peers") => serve(&runtime, &options()),
        Some("quiet-peers") => serve(&runtime, &options().no_keepalive()),
        Some(role @ ("quiet" | "probing")) => measure(&runtime, role == "probing"),
        _ => {
            let held = ["quiet", "probing"].map(|role| again(role).status().unwrap().success());
            assert_eq!(held, [true; 2]);
        }
    }
    // Exit at once, since closing the connections is not part of the measurement.
    std::process::exit(0);
}
