//! Counts the latencies of reads in buckets, so that a run of any length takes the same memory.
//!
//! A bucket is the leading bits of the nanoseconds as an `f32`, which divides each doubling into 32 equal parts.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use super::report::ReadLatency;

/// The bits of an `f32` that do not choose the bucket.
const DROPPED_BITS: u32 = 23 - 5;

/// The buckets span 40 doublings from a nanosecond on, which is 18 minutes.
const FIRST: u32 = 1f32.to_bits() >> DROPPED_BITS;
const BUCKETS: usize = 40 * 32;

/// Takes latencies from many threads at once.
pub struct Recorder(Vec<AtomicU64>);

impl Recorder {
    pub fn new() -> Self {
        Self((0..BUCKETS).map(|_| AtomicU64::new(0)).collect())
    }

    pub fn record(&self, latency: Duration) {
        let bucket = ((latency.as_nanos() as u64 as f32).to_bits() >> DROPPED_BITS).saturating_sub(FIRST);
        self.0[(bucket as usize).min(BUCKETS - 1)].fetch_add(1, Relaxed);
    }

    /// Returns the counts so far, and starts again from none.
    pub fn take(&self) -> Histogram {
        Histogram(self.0.iter().map(|count| count.swap(0, Relaxed)).collect())
    }
}

/// The number of latencies in each bucket.
#[derive(Default)]
pub struct Histogram(Vec<u64>);

impl Histogram {
    pub fn add(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(count, other)| *count += other);
    }

    pub fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Returns the percentiles, or `None` if nothing has been counted.
    pub fn percentiles(&self) -> Option<ReadLatency> {
        let seconds_at = |per_mille: u64| {
            let rank = (self.count() * per_mille).div_ceil(1000).max(1);
            let mut below = 0;
            let bucket = self.0.iter().position(|count| {
                below += count;
                below >= rank
            })?;
            let middle = (FIRST + bucket as u32) << DROPPED_BITS | 1 << (DROPPED_BITS - 1);
            Some(f64::from(f32::from_bits(middle)) / 1e9)
        };
        Some(ReadLatency {
            median_seconds: seconds_at(500)?,
            p90_seconds: seconds_at(900)?,
            p99_seconds: seconds_at(990)?,
            p999_seconds: seconds_at(999)?,
            max_seconds: seconds_at(1000)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_over_several_passes_are_right_to_within_a_bucket() {
        let recorder = Recorder::new();
        let mut all = Histogram::default();
        assert!(all.percentiles().is_none());
        for pass in [5001..=10_000, 1..=5000] {
            pass.for_each(|micros| recorder.record(Duration::from_micros(micros)));
            all.add(&recorder.take());
        }
        let found = all.percentiles().unwrap();
        let found = [found.median_seconds, found.p90_seconds, found.p99_seconds, found.max_seconds];
        for (found, exact) in found.into_iter().zip([5e-3, 9e-3, 9.9e-3, 10e-3]) {
            assert!((found / exact - 1.0).abs() < 0.02, "{found} is not {exact}");
        }
        assert_eq!(all.count(), 10_000);
    }
}
