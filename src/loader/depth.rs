//! Chooses how many batches to keep under way, from whether the caller has to wait for them.
//!
//! A deeper queue helps in two cases: where threads idle while storage answers, and where batches take uneven times but
//! keep up on average. Where every thread is busy and the caller still waits, it would only take memory. Nor does it
//! help once storage is saturated, which shows in each batch taking longer.

use std::time::Duration;

/// The queue begins with about this many bytes, and with a number of batches within these bounds.
const FIRST_BYTES: u64 = 4 << 20;
const FIRST_BATCHES: (u64, u64) = (2, 32);

/// For an object store, the queue begins with what a fast network delivers in two slow round trips, since growing that
/// far would take many round trips. The limit on samples is about what can be requested at once.
const FIRST_REMOTE_BYTES: u64 = 512 << 20;
const FIRST_REMOTE_SAMPLES: u64 = 1024;

/// More batches than this hide no further latency.
const MOST_BATCHES: u64 = 256;

/// Waiting batches take at most one part in this many of the working memory.
const MEMORY_SHARE: u64 = 2;

/// After this many batches in a row that were ready, the queue shrinks by one.
const SHRINK_AFTER: usize = 256;

/// Batches that take this many times as long as they once did are queueing for storage.
const QUEUEING_SLOWDOWN: f64 = 1.3;

/// The queue grows by the share of a round that was spent waiting for I/O, if that is above the first of these numbers,
/// and by at most the second.
const NEGLIGIBLE_WAIT: f64 = 0.02;
const MOST_GROWTH: f64 = 0.5;

/// What the caller found when it came for a batch.
#[derive(Debug, Clone, Copy)]
pub enum Visit {
    /// The batch was ready. `with_plenty` says whether half the queue was ready too.
    Ready { with_plenty: bool },
    /// The caller had to wait. For `io_wait` of that time, threads were idle because storage or a GPU was the cause.
    Waited { io_wait: Duration },
}

/// The number of batches to keep under way, and the observations that adjust it.
#[derive(Debug)]
pub struct QueueDepth {
    pub batches: usize,
    least: usize,
    most: usize,
    /// How many batches in a row have been ready, with plenty behind them.
    ready_streak: usize,
    /// Whether such a streak has been as long as the queue since the caller last waited. That shows that the loader is
    /// faster than the caller on average.
    was_ahead: bool,
    /// How long each batch of this round took. A round is one whole queue of batches, since a change needs that long to
    /// show.
    round: Vec<Duration>,
    /// How long the caller has waited for I/O in this round.
    io_wait: Duration,
    /// The least median time, in seconds, of a round that waited for I/O, and the depth that the round had.
    quickest: (f64, usize),
}

impl QueueDepth {
    pub fn new(batch_bytes: u64, memory: u64) -> Self {
        let most = (memory / MEMORY_SHARE / batch_bytes.max(1)).clamp(1, MOST_BATCHES);
        let least = (FIRST_BYTES / batch_bytes.max(1)).clamp(FIRST_BATCHES.0, FIRST_BATCHES.1).min(most) as usize;
        let round = Vec::new();
        let quickest = (f64::INFINITY, least);
        Self {
            batches: least,
            least,
            most: most as usize,
            was_ahead: false,
            ready_streak: 0,
            round,
            io_wait: Duration::ZERO,
            quickest,
        }
    }

    /// Adapts the bounds to bundles of so many batches, since each batch takes memory to keep track of, however small
    /// it is.
    pub fn of_bundles(self, batches: u64) -> Self {
        let least = self.least.min((FIRST_BATCHES.1 / batches).max(FIRST_BATCHES.0) as usize);
        let most = self.most.min((MOST_BATCHES / batches).max(2 * FIRST_BATCHES.0) as usize);
        Self { batches: least, least, most, quickest: (f64::INFINITY, least), ..self }
    }

    /// Makes the queue begin deep enough for an object store.
    pub fn for_remote(self, batch_bytes: u64, batch_samples: u64) -> Self {
        let wanted = (FIRST_REMOTE_BYTES / batch_bytes.max(1)).min(FIRST_REMOTE_SAMPLES / batch_samples);
        Self { batches: (wanted as usize).clamp(self.least, self.most), ..self }
    }

    /// Adjusts the depth after one visit. `took` is the time from the start of the batch's job to its end.
    pub fn observe(&mut self, visit: Visit, took: Duration) {
        match visit {
            Visit::Ready { with_plenty } => {
                self.ready_streak = if with_plenty { self.ready_streak + 1 } else { 0 };
                self.was_ahead |= self.ready_streak >= self.batches;
                if with_plenty && self.ready_streak.is_multiple_of(SHRINK_AFTER) {
                    self.batches = (self.batches - 1).max(self.least);
                }
            }
            Visit::Waited { io_wait } => {
                if self.was_ahead {
                    self.grow(MOST_GROWTH);
                }
                (self.was_ahead, self.ready_streak, self.io_wait) = (false, 0, self.io_wait + io_wait);
            }
        }
        self.round.push(took);
        if self.round.len() >= self.batches {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        let middle = self.round.len() / 2;
        let median = self.round.select_nth_unstable(middle).1.as_secs_f64();
        self.round.clear();
        // A round lasts about as long as one of its batches takes.
        let idle = std::mem::take(&mut self.io_wait).as_secs_f64() / median;
        if idle > NEGLIGIBLE_WAIT {
            let (seconds, batches) = self.quickest;
            // Queueing slows a batch by no more than the queue has grown. Anything beyond that is storage becoming
            // slower.
            if median <= seconds || median > QUEUEING_SLOWDOWN * seconds * self.batches as f64 / batches as f64 {
                self.quickest = (median, self.batches);
            }
            if median <= QUEUEING_SLOWDOWN * self.quickest.0 {
                self.grow(idle.min(MOST_GROWTH));
            }
        }
    }

    fn grow(&mut self, share: f64) {
        self.batches = (self.batches + (self.batches as f64 * share).ceil() as usize).min(self.most);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;
    const STARVED: Visit = Visit::Waited { io_wait: Duration::from_millis(25) };
    const OUTRUN: Visit = Visit::Waited { io_wait: Duration::ZERO };

    fn after(visits: impl IntoIterator<Item = Visit>) -> usize {
        let mut depth = QueueDepth::new(10 * MIB, 200 * MIB);
        visits.into_iter().for_each(|visit| depth.observe(visit, Duration::from_millis(50)));
        depth.batches
    }

    #[test]
    fn slow_storage_deepens_the_queue_as_far_as_memory_allows() {
        assert_eq!(after([STARVED; 50]), 10);
    }

    #[test]
    fn the_queue_stops_growing_once_storage_is_saturated_and_until_it_changes() {
        // Storage answers in 50 ms, and gives at most a batch every 5 ms.
        let mut depth = QueueDepth::new(10 * MIB, 100_000 * MIB);
        for _ in 0..10_000 {
            depth.observe(STARVED, Duration::from_millis(50.max(5 * depth.batches as u64)));
        }
        assert!((10..=30).contains(&depth.batches), "{}", depth.batches);
        // Then it answers in a second.
        for _ in 0..10_000 {
            depth.observe(STARVED, Duration::from_millis(1000.max(5 * depth.batches as u64)));
        }
        assert!(depth.batches >= 200, "{}", depth.batches);
    }

    #[test]
    fn the_queue_grows_by_as_much_as_latency_costs() {
        let after_a_round = |lost| {
            let mut depth = QueueDepth::new(10 * MIB, 100_000 * MIB).for_remote(10 * MIB, 1);
            let visits = [Visit::Waited { io_wait: Duration::from_millis(lost) }].into_iter().chain([OUTRUN; 50]);
            visits.for_each(|visit| depth.observe(visit, Duration::from_millis(100)));
            depth.batches
        };
        assert_eq!([1, 10, 100].map(after_a_round), [51, 57, 77]);
    }

    #[test]
    fn an_object_store_begins_deep_as_far_as_memory_and_requests_allow() {
        let first = |bytes, samples, memory| QueueDepth::new(bytes, memory).for_remote(bytes, samples).batches;
        assert_eq!(first(64 * MIB, 2, 4096 * MIB), 8);
        assert_eq!(first(64 * MIB, 2, 512 * MIB), 4);
        assert_eq!(first(MIB, 64, 4096 * MIB), 16);
        assert_eq!(first(1024 * MIB, 1, 4096 * MIB), 2);
    }

    #[test]
    fn a_queue_of_bundles_holds_fewer_of_them() {
        let bounds = |batches| QueueDepth::new(1024, 4096 * MIB).of_bundles(batches);
        assert_eq!([1, 4, 256].map(bounds).map(|depth| (depth.batches, depth.most)), [(32, 256), (8, 64), (2, 4)]);
    }

    #[test]
    fn busy_threads_leave_the_queue_short() {
        assert_eq!(after([OUTRUN; 50]), 2);
    }

    #[test]
    fn one_slow_batch_deepens_the_queue_and_many_ready_ones_undo_that() {
        let ready = Visit::Ready { with_plenty: true };
        let hiccup = OUTRUN;
        assert_eq!(after([ready, hiccup]), 2, "one batch that is ready shows nothing");
        assert_eq!(after([ready, ready, hiccup]), 3);
        assert_eq!(after([ready, ready, hiccup].into_iter().chain([ready; 1000])), 2);
    }
}
