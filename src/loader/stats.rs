//! The statistics of a loader's work, stage by stage.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Batch, order::Scheme, schema::Schema, strategy::Strategy};
use crate::{Stats, Tensor, fetch::Counters};

/// The work of a [`Loader`](super::Loader) since it was built, including what it has read ahead.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct LoaderStats {
    /// How many batches the caller has had.
    pub batches: u64,
    /// How many samples those batches held.
    pub samples: u64,
    /// How long the caller has waited for batches.
    pub wait_seconds: f64,
    /// The time from the request for the first batch to the delivery of the latest.
    pub elapsed_seconds: f64,
    /// The order in use: `"off"`, `"uniform"` or `"chunks"`.
    pub shuffle: &'static str,
    /// The most memory that the shuffle buffer takes on each device.
    pub buffer_bytes: u64,
    /// How many batches are kept under way at present.
    pub depth: usize,
    /// The most threads that work at once. Only those for which there is work are awake.
    pub threads: usize,
    /// The work of reading, decoding and assembling. Its `bytes_delivered` counts the batches that the caller has had.
    #[serde(flatten)]
    pub stages: Stats,
}

/// The running counts from which [`LoaderStats`] is made.
#[derive(Clone)]
pub struct Meter {
    /// The counters of each array. A handle's may count earlier work too, which `before` holds.
    arrays: Arc<[Arc<Counters>]>,
    before: Arc<Stats>,
    batches: u64,
    samples: u64,
    bytes: u64,
    waited: Duration,
    first_asked: Option<Instant>,
    elapsed: Duration,
    pub depth: usize,
}

impl Meter {
    pub fn new(schema: &Schema) -> Self {
        let mut seen = HashSet::new();
        let counters = schema.arrays.iter().flatten().map(|array| &array.joined.counters);
        let arrays: Arc<[_]> =
            counters.chain([&schema.gathered]).filter(|counters| seen.insert(Arc::as_ptr(counters))).cloned().collect();
        Self {
            before: Arc::new(total(&arrays)),
            arrays,
            batches: 0,
            samples: 0,
            bytes: 0,
            waited: Duration::ZERO,
            first_asked: None,
            elapsed: Duration::ZERO,
            depth: 0,
        }
    }

    /// Counts a batch that was requested at the time `asked`, and is given now.
    pub fn count(&mut self, batch: &Batch, asked: Instant) {
        let now = Instant::now();
        self.batches += 1;
        self.samples += batch.samples() as u64;
        self.bytes += batch.tensors().map(Tensor::nbytes).sum::<usize>() as u64;
        self.waited += now - asked;
        self.elapsed = now - *self.first_asked.get_or_insert(asked);
    }

    pub fn stats(&self, strategy: &Strategy) -> LoaderStats {
        LoaderStats {
            batches: self.batches,
            samples: self.samples,
            wait_seconds: self.waited.as_secs_f64(),
            elapsed_seconds: self.elapsed.as_secs_f64(),
            shuffle: match strategy.order.scheme {
                Scheme::Sequential => "off",
                Scheme::Uniform => "uniform",
                Scheme::Chunks(_) => "chunks",
            },
            buffer_bytes: strategy.buffer_bytes(),
            depth: self.depth,
            threads: strategy.schema.engine.context().quota.threads(),
            stages: Stats { bytes_delivered: self.bytes, ..total(&self.arrays).since(&self.before) },
        }
    }
}

fn total(arrays: &[Arc<Counters>]) -> Stats {
    arrays.iter().fold(Stats::default(), |sum, counters| sum.plus(&counters.stats()))
}
