//! Times how long a sign of progress has not changed.

use std::time::{Duration, Instant};

/// After a longer gap between two looks, the whole process may have been suspended, and its reads with it.
const ABSENCE: Duration = Duration::from_secs(1);

/// How long a counter has been seen to stand still.
pub(super) struct StallTimer {
    count: u64,
    since: Instant,
    looked: Instant,
    /// Whether an absence has restarted the clock. Only one does, or a caller that seldom looks would never time out.
    excused: bool,
}

impl StallTimer {
    pub fn new(now: Instant) -> Self {
        Self { count: 0, since: now, looked: now, excused: false }
    }

    pub fn observe(&mut self, count: u64, now: Instant) -> Duration {
        let was_absent = now.saturating_duration_since(std::mem::replace(&mut self.looked, now)) > ABSENCE;
        if count != self.count || (was_absent && !self.excused) {
            (self.excused, self.count, self.since) = (count == self.count, count, now);
        }
        now.saturating_duration_since(self.since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_absence_restarts_the_clock_and_progress_excuses_another() {
        let start = Instant::now();
        let mut stall_timer = StallTimer::new(start);
        let looks = [(0, 1), (0, 100), (0, 101), (0, 200), (1, 201), (1, 300)];
        let seen = looks.map(|(count, at)| stall_timer.observe(count, start + Duration::from_secs(at)).as_secs());
        assert_eq!(seen, [1, 0, 1, 100, 0, 0]);
    }
}
