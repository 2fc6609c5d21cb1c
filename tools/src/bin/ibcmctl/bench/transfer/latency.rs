//! Both ends of `bench latency`. One message is in flight at a time. A sample is half of a round
//! trip, or the whole of an RDMA read.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde_json::{Map, Value};

use super::link::Link;
use crate::Result;
use crate::bench::samples::Samples;

pub const HEAD: &str = "  t_min[usec]  t_max[usec]  t_typical[usec]  t_avg[usec]  t_stdev[usec]  \
                        99%[usec]  99.9%[usec]";
const NAMES: [&str; 7] = ["min", "max", "typical", "avg", "stdev", "p99", "p99_9"];
/// The progress bar is updated after this many samples, outside the measured time.
const STRIDE: u32 = 64;

/// Runs the measurement. Returns the cells to print under `HEAD`, and the same figures for JSON.
pub fn run_client(link: &mut Link, bar: &ProgressBar) -> Result<(String, Map<String, Value>)> {
    let (count, is_read) = (link.plan.count, link.plan.is_one_sided());
    let (mut times, mut start) = (Vec::with_capacity(count as usize), Instant::now());
    for number in 1..=count {
        link.post(true)?;
        link.until(|link| link.completed == number && (is_read || link.has_received(number)))?;
        let now = Instant::now();
        times.push((now - start) / if is_read { 1 } else { 2 });
        start = now;
        if number % STRIDE == 0 {
            bar.set_position(number.into());
            start = Instant::now();
        }
    }
    let samples = Samples::new(times).expect("there is at least one");
    let [min, typical, p99, p99_9, max] = [0, 500, 990, 999, 1000].map(|rank| samples.at(rank));
    let figures = [min, max, typical, samples.mean(), samples.deviation(), p99, p99_9];
    let figures = figures.map(|time: Duration| time.as_nanos() as f64 / 1e3);
    let cell = |(head, figure): (&str, f64)| format!("  {figure:>0$.2}", head.len());
    let json = Value::from_iter(NAMES.into_iter().zip(figures));
    let cells = HEAD.split_whitespace().zip(figures).map(cell).collect();
    Ok((cells, Map::from_iter([("latency_us".into(), json)])))
}

pub fn run_server(link: &mut Link) -> Result<()> {
    (1..=link.plan.count).try_for_each(|number| {
        link.until(|link| link.completed == number - 1 && link.has_received(number))?;
        Ok(link.post(true)?)
    })
}
