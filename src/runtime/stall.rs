//! Decides when a job has stalled.
//!
//! No thread keeps watch. A caller that waits looks at its own job now and then, and while that stands still, at the
//! others too: one that no one waits for may hold the memory or the descriptors that this one needs.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use super::{PerProcess, job::Job, lock};
use crate::error::{Error, error};

/// How often a wait looks for an interrupt and for a stall.
pub(super) const TICK: Duration = Duration::from_millis(50);

/// After a longer gap between two looks, the whole process may have been suspended, and its reads with it.
const ABSENCE: Duration = Duration::from_secs(1);

/// The jobs that have ever waited for something outside the pool, by id.
pub(super) static WATCHED: PerProcess<Mutex<BTreeMap<u64, Weak<Job>>>> = PerProcess::new();

/// How long a counter has been seen to stand still.
pub(super) struct Stillness {
    count: u64,
    since: Instant,
    looked: Instant,
    /// Whether an absence has restarted the clock. Only one does, or a caller that seldom looks would never time out.
    excused: bool,
}

impl Stillness {
    pub fn new(now: Instant) -> Self {
        Self { count: 0, since: now, looked: now, excused: false }
    }

    fn look(&mut self, count: u64, now: Instant) -> Duration {
        let was_absent = now.saturating_duration_since(std::mem::replace(&mut self.looked, now)) > ABSENCE;
        if count != self.count || (was_absent && !self.excused) {
            (self.excused, self.count, self.since) = (count == self.count, count, now);
        }
        now.saturating_duration_since(self.since)
    }
}

/// Ends `job` if it has stalled, and any other stalled job that could be in its way.
pub(super) fn check(job: &Job) {
    let (still, pool_still) = look(job);
    if still < TICK.min(job.timeout) || job.is_polling() {
        return;
    }
    let watched: Vec<Arc<Job>> = lock(WATCHED.get()).values().filter_map(Weak::upgrade).collect();
    let mut queues_behind_a_wait = false;
    for other in watched.iter().filter(|other| !other.has_ended()) {
        if let Some(error) = overdue(other) {
            other.end(Err(error));
            // Its tasks are about to be dropped, which may set others free.
            job.pool.show_life();
        }
        queues_behind_a_wait |= Arc::ptr_eq(&other.ticket.lane, &job.ticket.lane) && other.longest_wait().is_some();
    }
    if let Err(cause) = job.pool.ensure_thread() {
        return job.end(Err(error!(Limit, "cannot start a thread: {cause}")));
    }
    // A job that only queues behind others, which move or will time out themselves, has not stalled.
    if still.min(pool_still).min(look(job).1) >= job.timeout && !queues_behind_a_wait && !job.pool.is_busy() {
        let seconds = job.timeout.as_secs_f64();
        job.end(Err(error!(Timeout, "timed out after {seconds} s, waiting for memory that other work holds")));
    }
}

/// How long the job, and the pool as a whole, have stood still.
fn look(job: &Job) -> (Duration, Duration) {
    let ([own, pool], now) = (&mut *lock(&job.stillness), Instant::now());
    (own.look(job.progress(), now), pool.look(job.pool.polls(), now))
}

/// The timeout of a job that waits for something outside the pool, if it is due.
fn overdue(job: &Job) -> Option<Error> {
    let is_still = look(job).0 >= job.timeout && !job.is_polling();
    let wait = job.longest_wait().filter(|wait| is_still && wait.since.elapsed() >= job.timeout)?;
    let (seconds, what) = (job.timeout.as_secs_f64(), wait.what);
    Some(error!(Timeout, "timed out after {seconds} s without progress, waiting for {what}").at(&wait.store, &wait.key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_absence_restarts_the_clock_and_progress_excuses_another() {
        let start = Instant::now();
        let mut stillness = Stillness::new(start);
        let looks = [(0, 1), (0, 100), (0, 101), (0, 200), (1, 201), (1, 300)];
        let seen = looks.map(|(count, at)| stillness.look(count, start + Duration::from_secs(at)).as_secs());
        assert_eq!(seen, [1, 0, 1, 100, 0, 0]);
    }
}
