//! Measures how long a progress counter has not changed.

use std::time::{Duration, Instant};

/// If two observations are further apart than this, the whole process may have been suspended between them.
const LONG_GAP: Duration = Duration::from_secs(1);

/// A timer that restarts whenever a counter changes.
pub(super) struct StallTimer {
    count: u64,
    since: Instant,
    last_observed: Instant,
    /// Whether a long gap has restarted the timer since the counter last changed. Only one gap may, or a caller that
    /// seldom checks would never time out.
    excused: bool,
}

impl StallTimer {
    pub fn new(now: Instant) -> Self {
        Self { count: 0, since: now, last_observed: now, excused: false }
    }

    /// Takes the counter's present value, and returns how long it has been unchanged.
    pub fn observe(&mut self, count: u64, now: Instant) -> Duration {
        let follows_gap = now.saturating_duration_since(std::mem::replace(&mut self.last_observed, now)) > LONG_GAP;
        if count != self.count || (follows_gap && !self.excused) {
            (self.excused, self.count, self.since) = (count == self.count, count, now);
        }
        now.saturating_duration_since(self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_gap_restarts_the_timer_and_progress_allows_another() {
        let start = Instant::now();
        let mut stall_timer = StallTimer::new(start);
        let observations = [(0, 1), (0, 100), (0, 101), (0, 200), (1, 201), (1, 300)];
        let seen =
            observations.map(|(count, at)| stall_timer.observe(count, start + Duration::from_secs(at)).as_secs());
        assert_eq!(seen, [1, 0, 1, 100, 0, 0]);
    }
}
