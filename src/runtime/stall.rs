//! Decides when a job has stalled, and ends it with a timeout.
//!
//! A caller that blocks on a job checks it at every [`TICK`]. While that job makes no progress, the caller checks the
//! others too, because one that nobody waits for may hold the memory or the descriptors that this one needs. An async
//! caller does not run until it is woken, so a timer thread makes the same checks for as long as any job is awaited.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    thread,
    time::{Duration, Instant},
};

use super::{
    PerProcess,
    job::{Job, WATCHED},
    lock,
};
use crate::error::{Error, error};

/// How often a wait checks for an interrupt and for a stall.
pub(super) const TICK: Duration = Duration::from_millis(50);

static TIMER: PerProcess<Mutex<Timer>> = PerProcess::new();

#[derive(Default)]
struct Timer {
    /// The jobs that async callers wait for, by id.
    awaited: BTreeMap<u64, Weak<Job>>,
    has_thread: bool,
}

/// Has the timer thread check `job` for a stall until it ends. The thread is started if there is none.
pub(super) fn check_in_background(job: &Arc<Job>) {
    let mut timer = lock(TIMER.get());
    timer.awaited.insert(job.ticket.job, Arc::downgrade(job));
    if !timer.has_thread {
        let started = thread::Builder::new().name("zarrdirect-timer".into()).spawn(run_timer);
        timer.has_thread = started.is_ok();
        drop(timer);
        if let Err(cause) = started {
            job.end(Err(no_thread(cause)));
        }
    }
}

fn run_timer() {
    loop {
        thread::sleep(TICK);
        let mut timer = lock(TIMER.get());
        timer.awaited.retain(|_, job| job.upgrade().is_some_and(|job| !job.has_ended()));
        let jobs: Vec<Arc<Job>> = timer.awaited.values().filter_map(Weak::upgrade).collect();
        if jobs.is_empty() {
            timer.has_thread = false;
            return;
        }
        drop(timer);
        check(&jobs);
    }
}

/// Ends each of `jobs` that has stalled, and any other stalled job that could be in its way.
pub(super) fn check(jobs: &[Arc<Job>]) {
    let mut waiting_quotas = None;
    for job in jobs {
        let (own_idle, pool_idle) = idle_times(job);
        if own_idle < TICK.min(job.timeout) || job.is_polling() {
            continue;
        }
        let waiting_quotas = waiting_quotas.get_or_insert_with(end_overdue_jobs);
        if let Err(cause) = job.pool.ensure_thread() {
            job.end(Err(no_thread(cause)));
            continue;
        }
        // A job has not stalled if it only queues behind others, which will make progress or time out themselves.
        let is_queued = waiting_quotas.contains(&Arc::as_ptr(&job.ticket.quota).addr());
        if own_idle.min(pool_idle).min(idle_times(job).1) >= job.timeout && !is_queued && !job.pool.is_busy() {
            let seconds = job.timeout.as_secs_f64();
            job.end(Err(error!(Timeout, "timed out after {seconds} s, waiting for memory that other work holds")));
        }
    }
}

/// Ends every job that has waited too long for something outside the pool. It gives the addresses of the thread quotas
/// that have a job with such a wait.
fn end_overdue_jobs() -> Vec<usize> {
    let watched: Vec<Arc<Job>> = lock(WATCHED.get()).values().filter_map(Weak::upgrade).collect();
    let mut quotas = Vec::new();
    for job in watched.iter().filter(|job| !job.has_ended()) {
        if let Some(error) = overdue(job) {
            job.end(Err(error));
            // Its tasks are about to be dropped, which may set others free.
            job.pool.note_progress();
        }
        let quota = Arc::as_ptr(&job.ticket.quota).addr();
        if !quotas.contains(&quota) && job.longest_wait().is_some() {
            quotas.push(quota);
        }
    }
    quotas
}

/// How long the job, and the pool as a whole, have made no progress.
fn idle_times(job: &Job) -> (Duration, Duration) {
    let [own, pool] = &mut *lock(&job.stall_timers);
    let now = Instant::now();
    (own.observe(job.progress(), now), pool.observe(job.pool.progress(), now))
}

/// The timeout error of a job that waits for something outside the pool, if that error is due.
fn overdue(job: &Job) -> Option<Error> {
    let is_idle = idle_times(job).0 >= job.timeout && !job.is_polling();
    let wait = job.longest_wait().filter(|wait| is_idle && wait.since.elapsed() >= job.timeout)?;
    let seconds = job.timeout.as_secs_f64();
    let what = wait.what;
    Some(error!(Timeout, "timed out after {seconds} s without progress, waiting for {what}").at(&wait.store, &wait.key))
}

/// The error for a thread that the system would not start.
pub(super) fn no_thread(cause: std::io::Error) -> Error {
    error!(Limit, "cannot start a thread: {cause}").caused_by(cause)
}
