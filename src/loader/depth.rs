//! How many batches to keep under way, from what the caller meets when it comes for one.
//!
//! A deeper queue helps in two cases: where threads idle while storage answers, and where batches take uneven times
//! but keep up on average. Where every thread is busy and the caller still waits, it would only take memory.

/// The queue begins with about this many bytes, within these bounds on its batches.
const FIRST_BYTES: u64 = 4 << 20;
const FIRST_BATCHES: (u64, u64) = (2, 32);

/// More batches than this hide no further latency.
const MOST_BATCHES: u64 = 256;

/// Waiting batches take at most this part of the working memory.
const MEMORY_SHARE: u64 = 2;

/// After this many batches in a row that were ready, the queue shrinks by one.
const CALM_BATCHES: usize = 256;

/// What the caller met.
#[derive(Debug, Clone, Copy)]
pub enum Visit {
    /// The batch was ready, and so was half the queue or not.
    Ready { with_plenty: bool },
    /// It had to wait: for storage or a GPU while threads were idle, or else for those threads.
    Waited { on_latency: bool },
}

#[derive(Debug)]
pub struct Depth {
    pub batches: usize,
    least: usize,
    most: usize,
    /// How many batches in a row have been ready, with plenty behind them.
    calm: usize,
    /// Whether a whole queue of those has gone by since the caller last waited, as it cannot if it is the faster.
    was_ahead: bool,
}

impl Depth {
    pub fn new(batch_bytes: u64, memory: u64) -> Self {
        let most = (memory / MEMORY_SHARE / batch_bytes.max(1)).clamp(1, MOST_BATCHES);
        let least = (FIRST_BYTES / batch_bytes.max(1)).clamp(FIRST_BATCHES.0, FIRST_BATCHES.1).min(most) as usize;
        Self { batches: least, least, most: most as usize, was_ahead: false, calm: 0 }
    }

    pub fn observe(&mut self, visit: Visit) {
        match visit {
            Visit::Ready { with_plenty } => {
                self.calm = if with_plenty { self.calm + 1 } else { 0 };
                self.was_ahead |= self.calm >= self.batches;
                if with_plenty && self.calm.is_multiple_of(CALM_BATCHES) {
                    self.batches = (self.batches - 1).max(self.least);
                }
            }
            Visit::Waited { on_latency } => {
                if on_latency || self.was_ahead {
                    self.batches = (self.batches + self.batches.div_ceil(2)).min(self.most);
                }
                (self.was_ahead, self.calm) = (false, 0);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn after(visits: impl IntoIterator<Item = Visit>) -> usize {
        let mut depth = Depth::new(10 * MIB, 200 * MIB);
        visits.into_iter().for_each(|visit| depth.observe(visit));
        depth.batches
    }

    #[test]
    fn slow_storage_deepens_the_queue_as_far_as_memory_allows() {
        assert_eq!(after([Visit::Waited { on_latency: true }; 50]), 10);
    }

    #[test]
    fn busy_threads_leave_the_queue_short() {
        assert_eq!(after([Visit::Waited { on_latency: false }; 50]), 2);
    }

    #[test]
    fn a_hiccup_deepens_the_queue_and_a_long_calm_undoes_that() {
        let (ready, hiccup) = (Visit::Ready { with_plenty: true }, Visit::Waited { on_latency: false });
        assert_eq!(after([ready, hiccup]), 2, "one batch that is ready shows nothing");
        assert_eq!(after([ready, ready, hiccup]), 3);
        assert_eq!(after([ready, ready, hiccup].into_iter().chain([ready; 1000])), 2);
    }
}
