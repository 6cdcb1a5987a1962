//! Decides when a job has stalled.
//!
//! No thread keeps watch. A caller that waits looks at its own job now and then, and while that stands still, at the
//! others too: one that no one waits for may hold the memory or the descriptors that this one needs.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{
    job::{Job, WATCHED},
    lock,
};
use crate::error::{Error, error};

/// How often a wait looks for an interrupt and for a stall.
pub(super) const TICK: Duration = Duration::from_millis(50);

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
        queues_behind_a_wait |= Arc::ptr_eq(&other.ticket.quota, &job.ticket.quota) && other.longest_wait().is_some();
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
    let [own, pool] = &mut *lock(&job.stall_timer);
    let now = Instant::now();
    (own.look(job.progress(), now), pool.look(job.pool.polls(), now))
}

/// The timeout of a job that waits for something outside the pool, if it is due.
fn overdue(job: &Job) -> Option<Error> {
    let is_still = look(job).0 >= job.timeout && !job.is_polling();
    let wait = job.longest_wait().filter(|wait| is_still && wait.since.elapsed() >= job.timeout)?;
    let seconds = job.timeout.as_secs_f64();
    let what = wait.what;
    Some(error!(Timeout, "timed out after {seconds} s without progress, waiting for {what}").at(&wait.store, &wait.key))
}
