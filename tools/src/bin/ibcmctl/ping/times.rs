//! Running statistics of round-trip times in milliseconds, for `ping` and `ping --ud`.

use serde_json::{Value, json};

#[derive(Default)]
pub struct Times {
    pub count: u64,
    sum: f64,
    sum_of_squares: f64,
    min: Option<f64>,
    max: f64,
}

impl Times {
    pub fn add(&mut self, time: f64) {
        self.count += 1;
        self.sum += time;
        self.sum_of_squares += time * time;
        self.min = Some(self.min.map_or(time, |min| min.min(time)));
        self.max = self.max.max(time);
    }

    /// ping(8)'s last line, after a line break, and the same for JSON.
    pub fn report(&self) -> (String, Value) {
        self.summary().map_or((String::new(), Value::Null), |[min, avg, max, mdev]| {
            let line = format!("\nrtt min/avg/max/mdev = {min:.3}/{avg:.3}/{max:.3}/{mdev:.3} ms");
            (line, json!({ "min": min, "avg": avg, "max": max, "mdev": mdev }))
        })
    }

    /// The minimum, mean, maximum and standard deviation.
    fn summary(&self) -> Option<[f64; 4]> {
        let mean = self.sum / self.count as f64;
        let variance = self.sum_of_squares / self.count as f64 - mean * mean;
        Some([self.min?, mean, self.max, variance.max(0.0).sqrt()])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_is_that_of_ping() {
        let mut times = Times::default();
        assert_eq!(times.summary(), None);
        [2.0, 4.0, 4.0, 4.0, 5.0, 5.0, 7.0, 9.0].into_iter().for_each(|time| times.add(time));
        assert_eq!(times.summary(), Some([2.0, 5.0, 9.0, 2.0]));
    }
}
