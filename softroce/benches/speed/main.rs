//! The soft device's speed, and plain UDP's. `tests/bench/compare soft` alternates them.
//!
//! Each argument names a measurement, which prints one line of JSON. With none, all are made.

mod plain;
mod soft;

use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const MESSAGE: usize = 1 << 20;
const PING: usize = 64;
const WARM_UP: Duration = Duration::from_millis(200);
const RUN: Duration = Duration::from_millis(800);
/// The ping that ends a run. Every other starts with 0.
const LAST: [u8; PING] = [0xff; PING];

#[derive(Clone, Copy, PartialEq)]
enum Waiting {
    Polling,
    Blocking,
}

/// One end of a round trip.
trait Player: Send {
    fn send(&mut self, ping: &[u8; PING]);
    fn receive(&mut self) -> [u8; PING];
}

/// Moves this thread, and those that it starts, to one core.
fn pin(core: usize) {
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).unwrap();
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

/// How long each step takes, once warm.
fn time(mut step: impl FnMut()) -> Vec<Duration> {
    let (mut times, start) = (Vec::with_capacity(1 << 20), Instant::now());
    let mut before = start;
    while before < start + WARM_UP + RUN {
        step();
        let after = Instant::now();
        times.extend((after > start + WARM_UP).then_some(after - before));
        before = after;
    }
    times
}

fn round_trips<P: Player>([mut client, mut server]: [P; 2], server_core: usize) -> Vec<Duration> {
    thread::scope(|scope| {
        scope.spawn(|| {
            pin(server_core);
            while let ping @ [0, ..] = server.receive() {
                server.send(&ping);
            }
        });
        let mut ping = [0u8; PING];
        let times = time(|| {
            ping[1] = ping[1].wrapping_add(1);
            client.send(&ping);
            assert_eq!(client.receive(), ping);
        });
        client.send(&LAST);
        times
    })
}

fn main() {
    use Waiting::{Blocking, Polling};
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    let (first, second) = (cores[0], || *cores.get(1).expect("polling takes two cores"));
    let all: [(&str, &dyn Fn() -> Vec<Duration>); 8] = [
        ("soft-writes", &|| soft::writes(Polling)),
        ("soft-writes-blocking", &|| soft::writes(Blocking)),
        ("udp-offload", &|| plain::stream(true)),
        ("udp-sendto", &|| plain::stream(false)),
        ("soft-polling", &|| round_trips(soft::players(Polling, [first, second()]), second())),
        ("udp-polling", &|| round_trips(plain::players(Polling), second())),
        ("soft-blocking", &|| round_trips(soft::players(Blocking, [first; 2]), first)),
        ("udp-blocking", &|| round_trips(plain::players(Blocking), first)),
    ];
    let mut names: Vec<_> = std::env::args().skip(1).filter(|name| name != "--bench").collect();
    if names.is_empty() {
        names.extend(all.map(|(name, _)| name.into()));
    }
    for name in names {
        let Some((_, measure)) = all.iter().find(|(known, _)| *known == name) else {
            eprintln!("{name} is not one of {}", all.map(|(name, _)| name).join(", "));
            std::process::exit(2);
        };
        pin(first);
        let mut times = measure();
        times.sort();
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        let [mean, median] = [mean, times[times.len() / 2]].map(|time| time.as_secs_f64() * 1e6);
        println!(r#"{{"name": "{name}", "mean_us": {mean:.3}, "median_us": {median:.3}}}"#);
    }
}
