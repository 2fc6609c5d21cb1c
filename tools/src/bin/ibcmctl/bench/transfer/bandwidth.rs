//! Both ends of `bench bandwidth`. The client keeps its send queue full, rings one doorbell for
//! each request, and measures from the first post to the last completion.

use std::time::Instant;

use indicatif::ProgressBar;
use serde_json::{Map, Value, json};

use super::link::Link;
use super::plan::{Operation, Plan};
use crate::Result;

pub const HEAD: &str = "  BW peak[MiB/sec]  BW average[MiB/sec]  MsgRate[Mpps]";
/// The run is divided into at most this many stretches, and the clock is read only at their ends.
const STRETCHES: u32 = 64;

/// A number of requests, and the time at which that many had been posted or had completed.
type Mark = (u32, Instant);

/// Runs the measurement. Returns the cells to print under `HEAD`, and the same figures for JSON.
pub fn run_client(
    link: &mut Link,
    signal_every: u32,
    bar: &ProgressBar,
) -> Result<(String, Map<String, Value>)> {
    let Plan { operation, size, count, depth, .. } = link.plan;
    let is_ud = operation == Operation::Ud;
    let signal_every = if is_ud { 1 } else { signal_every.min(depth / 2).max(1) };
    let stretch = count.div_ceil(STRETCHES).next_multiple_of(signal_every);
    let (mut starts, mut ends) = (Vec::new(), Vec::new());
    while link.completed < count {
        while link.posted < count && link.has_room() {
            if link.posted.is_multiple_of(stretch) {
                starts.push((link.posted, Instant::now()));
            }
            let number = link.posted + 1;
            link.post(number.is_multiple_of(signal_every) || number == count)?;
        }
        let awaited = (link.completed + signal_every).min(count);
        link.until(|link| link.completed == awaited)?;
        if awaited.is_multiple_of(stretch) || awaited == count {
            ends.push((awaited, Instant::now()));
            bar.set_position(awaited.into());
        }
    }

    let (rate, peak) =
        (best_rate(&starts[..1], &ends[ends.len() - 1..]), best_rate(&starts, &ends));
    let [average, peak] = [rate, peak].map(|rate| rate * f64::from(size) / f64::from(1 << 20));
    let mut cells = format!("{peak:>18.2}{average:>21.2}{:>15.6}", rate / 1e6);
    let receives = operation.needs_receives().then(|| link.plan.receives());
    let mut figures = vec![
        ("depth", json!(depth)),
        ("receive_depth", json!(receives)),
        ("signal_every", json!(signal_every)),
        ("peak_mib_per_second", json!(peak)),
        ("mib_per_second", json!(average)),
        ("messages_per_second", json!(rate)),
    ];
    if is_ud {
        // Datagrams can be lost, so ask the server how many it received.
        link.send_control(0)?;
        link.until(|link| link.control.is_some())?;
        let lost = count.saturating_sub(link.control.unwrap_or(0));
        if lost > 0 {
            cells += &format!("  ({lost} lost)");
        }
        figures.push(("lost", json!(lost)));
    }
    Ok((cells, figures.into_iter().map(|(name, value)| (name.into(), value)).collect()))
}

/// The most requests a second from any start to any later end, which is what perftest calls peak.
fn best_rate(starts: &[Mark], ends: &[Mark]) -> f64 {
    let rate = |&(first, start): &Mark, &(last, end): &Mark| {
        let seconds = end.duration_since(start).as_secs_f64().max(1e-9);
        f64::from(last.saturating_sub(first)) / seconds
    };
    starts.iter().flat_map(|start| ends.iter().map(move |end| rate(start, end))).fold(0.0, f64::max)
}

pub fn run_server(link: &mut Link) -> Result<()> {
    if link.plan.operation != Operation::Ud {
        return link.until(|link| link.received >= link.plan.count);
    }
    link.until(|link| link.control.is_some())?;
    while link.poll()? {}
    Ok(link.send_control(link.received)?)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_peak_counts_from_a_post_to_a_completion_and_so_is_not_a_burst_of_completions() {
        let zero = Instant::now();
        let at = |(count, seconds)| (count, zero + Duration::from_secs(seconds));
        let starts = [(0, 0), (100, 6), (200, 7)].map(at);
        let ends = [(100, 10), (200, 11), (300, 11)].map(at);
        assert_eq!(best_rate(&starts, &ends), 40.0);
        assert_eq!(best_rate(&starts[..1], &ends[2..]), 300.0 / 11.0);
    }
}
