//! Latencies, and their percentiles.

use std::time::Duration;

#[derive(Debug, Clone, Default)]
pub struct Samples(pub Vec<Duration>);

impl Samples {
    /// In milliseconds.
    pub fn mean(&self) -> f64 {
        let count = u32::try_from(self.0.len()).map_or(f64::NAN, f64::from);
        self.0.iter().sum::<Duration>().as_secs_f64() * 1000.0 / count
    }

    /// The smallest sample that `percent` of them do not exceed, in milliseconds.
    pub fn percentile(&mut self, percent: usize) -> f64 {
        self.0.sort_unstable();
        let rank = (self.0.len() * percent).div_ceil(100).saturating_sub(1);
        self.0.get(rank).map_or(f64::NAN, |sample| sample.as_secs_f64() * 1000.0)
    }
}
