//! The client of `bench connect`. It makes all the connections, then disconnects them all, and
//! prints percentiles of the time that each step took.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use ibcm::{Address, Options, Stack, Target};
use ibcm_sys::Mutex;
use indicatif::ProgressBar;
use serde_json::{Map, Value, json};

use super::Arguments;
use super::queues::{Open, SharedQueues, WARM_UP, on_either, sizes};
use crate::bench::progress;
use crate::bench::samples::Samples;
use crate::format::milliseconds;
use crate::{Context, Failure, Result, private_data};

const STEPS: [&str; 5] = ["resolve", "create_qp", "handshake", "disconnect", "destroy"];
/// The name of each column, and its percentile in thousandths.
const COLUMNS: [(&str, usize); 5] =
    [("min", 0), ("p50", 500), ("p90", 900), ("p99", 990), ("max", 1000)];

/// Times one step after another.
struct Stopwatch(Instant);

impl Stopwatch {
    fn next(&mut self) -> Duration {
        let start = std::mem::replace(&mut self.0, Instant::now());
        self.0 - start
    }
}

pub fn run(
    context: &Context,
    peer: &Target,
    options: &Options,
    shared: Option<&SharedQueues>,
    arguments: &Arguments,
) -> Result<()> {
    let (stack, count) = (context.open()?, arguments.count);
    let peer = stack.route(peer, options)?.peer_address();
    // The first connection is not counted, as it pays for what each end sets up only once.
    let warming = options.clone().private_data(&private_data::for_peer(peer, WARM_UP));
    let (_warm_up, _) = connect(&stack, peer, &warming, shared)?;
    stack.fill_pools()?;

    let (bar, before) = (progress::bar(context, 2 * u64::from(count)), stack.counters().mads);
    bar.set_message("connecting");
    let (took, made) = in_parallel(0..count, arguments.in_flight, &bar, |_| {
        connect(&stack, peer, options, shared)
    })?;
    let after = stack.counters().mads;
    bar.set_message("disconnecting");
    let (_, times) = in_parallel(made, arguments.in_flight, &bar, |(open, [a, b, c])| {
        let mut stopwatch = Stopwatch(Instant::now());
        on_either!(&open, disconnect());
        if !on_either!(&open, wait_closed(arguments.tuning.timeout)) {
            return Err(Failure::Peer(format!("{peer} does not confirm a disconnect")));
        }
        let disconnecting = stopwatch.next();
        drop(open);
        Ok([a, b, c, disconnecting, stopwatch.next()])
    })?;
    drop(bar);

    let rate = f64::from(count) / took.as_secs_f64();
    let (sent, resent) = (after.sent - before.sent, after.resent - before.resent);
    let heads = COLUMNS.map(|(name, _)| format!("{name:>10}")).concat();
    let mut text = format!("{:<12}{:>10}{heads}\n", "step, in ms", "mean");
    let mut row = |name, time: &dyn Fn(&[Duration; 5]) -> Duration| {
        let samples = Samples::new(times.iter().map(time)).expect("there is at least one");
        let ranks = COLUMNS.map(|(column, rank)| (column, samples.at(rank)));
        let cells = [("mean", samples.mean())].into_iter().chain(ranks);
        let cells: Vec<_> = cells.map(|(column, time)| (column, milliseconds(time))).collect();
        let figures: String = cells.iter().map(|(_, time)| format!("{time:>10.3}")).collect();
        text += &format!("{name:<12}{figures}\n");
        Value::from_iter(cells)
    };
    let steps = STEPS.into_iter().enumerate();
    let steps: Map<_, _> = steps.map(|(at, name)| (name.into(), row(name, &|it| it[at]))).collect();
    let whole = row("connect", &|steps| steps[..3].iter().sum());
    context.result(
        format!(
            "{text}{count} connections, {rate:.1} a second; {resent} of {sent} MADs were resends"
        ),
        json!({
            "connections": count, "in_flight": arguments.in_flight, "per_second": rate,
            "mads_sent": sent, "mads_resent": resent, "connect_ms": whole, "steps_ms": steps,
        }),
    )
}

/// Makes one connection, and returns it with the times of the first three `STEPS`.
fn connect(
    stack: &Stack,
    peer: Address,
    options: &Options,
    shared: Option<&SharedQueues>,
) -> Result<(Open, [Duration; 3])> {
    let mut stopwatch = Stopwatch(Instant::now());
    let (route, resolving) = (stack.route(peer, options)?, stopwatch.next());
    let (creating, open) = if let Some(shared) = shared {
        let (control, pair) = shared.queue_pair(route.domain())?;
        let pending = route.adopt(control)?;
        (stopwatch.next(), Open::Sharing(pending.connect()?, pair))
    } else {
        let pending = route.prepare(&sizes())?;
        (stopwatch.next(), Open::Own(pending.connect()?))
    };
    Ok((open, [resolving, creating, stopwatch.next()]))
}

/// Runs `work` on each job, on threads that start together. Returns the time taken and the results,
/// or else the first failure.
fn in_parallel<J, T: Send>(
    jobs: impl IntoIterator<Item = J, IntoIter: Send>,
    threads: u32,
    bar: &ProgressBar,
    work: impl Fn(J) -> Result<T> + Sync,
) -> Result<(Duration, Vec<T>)> {
    let (jobs, done) = (Mutex::new(Some(jobs.into_iter())), Mutex::new(Ok(Vec::new())));
    let ended = Mutex::new(Instant::now());
    let next = || jobs.lock().as_mut()?.next();
    let barrier = Barrier::new(2);
    let serve = || {
        barrier.wait();
        for outcome in std::iter::from_fn(next).map(&work) {
            match (outcome, &mut *done.lock()) {
                (Ok(result), Ok(results)) => results.push(result),
                (Err(failure), first @ Ok(_)) => (*first, *jobs.lock()) = (Err(failure), None),
                _ => {}
            }
            *ended.lock() = Instant::now();
            if !bar.is_hidden() {
                bar.inc(1);
            }
        }
    };
    let began = thread::scope(|scope| {
        // Holding the lock keeps every thread from its first job until all have started.
        let mut locked_jobs = jobs.lock();
        for _ in 0..threads {
            if let Err(cause) = thread::Builder::new().spawn_scoped(scope, serve) {
                *locked_jobs = None;
                return Err(cause.into());
            }
            barrier.wait();
        }
        Ok::<_, Failure>(Instant::now())
    })?;
    let took = ended.lock().duration_since(began);
    Ok((took, std::mem::replace(&mut *done.lock(), Ok(Vec::new()))?))
}
