//! Percentiles, mean and deviation of the times that a benchmark has measured.

use std::time::Duration;

/// At least one time, in ascending order.
pub struct Samples(Vec<Duration>);

impl Samples {
    pub fn new(times: impl IntoIterator<Item = Duration>) -> Option<Self> {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_unstable();
        (!times.is_empty()).then_some(Self(times))
    }

    /// The percentile by nearest rank: `at(500)` is the median, and `at(1000)` the maximum.
    pub fn at(&self, thousandths: usize) -> Duration {
        self.0[(self.0.len() * thousandths).div_ceil(1000).saturating_sub(1)]
    }

    pub fn mean(&self) -> Duration {
        self.0.iter().sum::<Duration>().div_f64(self.0.len() as f64)
    }

    /// The standard deviation.
    pub fn deviation(&self) -> Duration {
        let mean = self.mean();
        let squares = self.0.iter().map(|time| time.abs_diff(mean).as_secs_f64().powi(2));
        Duration::from_secs_f64((squares.sum::<f64>() / self.0.len() as f64).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_nearest_rank() {
        let samples = Samples::new((1..=200).rev().map(Duration::from_secs)).unwrap();
        let seconds = [0, 500, 990, 999, 1000].map(|rank| samples.at(rank).as_secs());
        assert_eq!(seconds, [1, 100, 198, 200, 200]);
        assert_eq!(samples.mean(), Duration::from_millis(100_500));
        assert_eq!(samples.deviation().as_millis(), 57_734);
        assert!(Samples::new([]).is_none());
    }
}
