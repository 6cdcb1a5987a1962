//! The state that the tasks of one job share: its outcome, its progress, and the things that it waits for.

use std::{
    any::Any,
    cell::RefCell,
    collections::BTreeMap,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc, Condvar, Mutex, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use async_task::Task;

use super::{
    PerProcess, ThreadQuota, lock,
    pool::{ComputePool, TaskKind, Ticket},
    stall_timer::StallTimer,
};
use crate::error::{Error, Result, error};

/// The jobs that have ever waited for something outside the pool, by id.
pub(super) static WATCHED: PerProcess<Mutex<BTreeMap<u64, Weak<Job>>>> = PerProcess::new();

thread_local! {
    /// The job whose task this thread is polling.
    static CURRENT: RefCell<Option<Arc<Job>>> = const { RefCell::new(None) };
}

/// A wait of one task for something outside the pool, with the names that a timeout reports.
#[derive(Clone)]
pub(super) struct Wait {
    pub since: Instant,
    pub store: String,
    pub key: String,
    pub what: &'static str,
}

pub(super) struct Job {
    pub pool: &'static ComputePool,
    pub ticket: Ticket,
    pub timeout: Duration,
    /// The task from which all others descend. It is dropped when the job ends.
    root: Mutex<Option<Task<Result<()>>>>,
    /// The values that were given to [`keep_until_job_ends`].
    kept: Mutex<Vec<Arc<dyn Send + Sync>>>,
    /// This is set after `outcome`, and no task is polled afterwards.
    ended: AtomicBool,
    pub outcome: Mutex<Option<Result<()>>>,
    pub on_end: Condvar,
    /// The async callers to wake when the job ends.
    wakers: Mutex<Vec<Waker>>,
    /// The number of tasks that are being polled at this moment.
    polling: AtomicUsize,
    /// The number of polls that have finished.
    progress: AtomicU64,
    /// The waits that are in progress, oldest first.
    waits: Mutex<BTreeMap<u64, Wait>>,
    /// Whether the job is in [`WATCHED`].
    watched: AtomicBool,
    /// These timers measure how long this job and the whole pool have made no progress.
    pub stall_timers: Mutex<[StallTimer; 2]>,
}

impl Drop for Job {
    fn drop(&mut self) {
        if *self.watched.get_mut() {
            lock(WATCHED.get()).remove(&self.ticket.job);
        }
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Job {
    pub fn new(quota: Arc<ThreadQuota>, is_peer: bool, timeout: Duration, now: Instant) -> Arc<Self> {
        Arc::new(Self {
            pool: ComputePool::get(),
            ticket: Ticket { job: next_id(), quota, is_peer },
            timeout,
            root: Mutex::new(None),
            kept: Mutex::default(),
            ended: AtomicBool::new(false),
            outcome: Mutex::new(None),
            on_end: Condvar::new(),
            wakers: Mutex::default(),
            polling: AtomicUsize::new(0),
            progress: AtomicU64::new(0),
            waits: Mutex::default(),
            watched: AtomicBool::new(false),
            stall_timers: Mutex::new([now; 2].map(StallTimer::new)),
        })
    }

    /// Starts the job's root task. `wake` is as for [`Self::spawn`].
    pub fn start(self: &Arc<Self>, root: impl Future<Output = Result<()>> + Send + 'static, wake: bool) {
        let mut slot = lock(&self.root);
        *slot = (!self.has_ended()).then(|| self.spawn(root, TaskKind::Fetching, wake));
    }

    /// Ends the job with this outcome, unless it has one already. Its tasks are dropped, which frees all that they
    /// hold.
    pub fn end(&self, outcome: Result<()>) {
        lock(&self.kept).clear();
        lock(&self.outcome).get_or_insert(outcome);
        self.ended.store(true, Ordering::SeqCst);
        self.on_end.notify_all();
        let root = lock(&self.root).take();
        drop(root);
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        wakers.into_iter().for_each(Waker::wake);
    }

    /// Has `waker` woken when the job ends. It may have ended already, so the caller must check afterwards.
    pub fn wake_on_end(&self, waker: &Waker) {
        let mut wakers = lock(&self.wakers);
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::SeqCst)
    }

    pub fn is_polling(&self) -> bool {
        self.polling.load(Ordering::SeqCst) > 0
    }

    pub fn progress(&self) -> u64 {
        self.progress.load(Ordering::Relaxed)
    }

    pub fn longest_wait(&self) -> Option<Wait> {
        lock(&self.waits).values().next().cloned()
    }

    /// Starts a task. If `wake` is false no thread is woken for it, so the caller must go on to call [`ComputePool::help`].
    fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        future: impl Future<Output = Result<T>> + Send + 'static,
        kind: TaskKind,
        wake: bool,
    ) -> Task<Result<T>> {
        let job = self.clone();
        let supervised = async move {
            let mut future = pin!(future);
            poll_fn(|context| job.supervise(|| future.as_mut().poll(context))).await
        };
        let job = self.clone();
        let resume = move |task| job.pool.push(&job.ticket, task, kind, true, true);
        let (runnable, task) = async_task::spawn(supervised, resume);
        self.pool.push(&self.ticket, runnable, kind, false, wake);
        task
    }

    /// Polls a task, unless the job has ended. An error or a panic in the task ends the job at once.
    fn supervise<T>(self: &Arc<Self>, poll: impl FnOnce() -> Poll<Result<T>>) -> Poll<Result<T>> {
        // The poll is counted before the check. So a thread that ends the job and then sees no poll knows that none
        // will follow.
        self.polling.fetch_add(1, Ordering::SeqCst);
        let polled = if self.has_ended() {
            Poll::Ready(Err(cancelled()))
        } else {
            let outer = CURRENT.replace(Some(self.clone()));
            let polled = catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| Poll::Ready(Err(bug(&*panic))));
            CURRENT.set(outer);
            polled
        };
        self.progress.fetch_add(1, Ordering::Relaxed);
        self.polling.fetch_sub(1, Ordering::SeqCst);
        if let Poll::Ready(Err(error)) = &polled {
            self.end(Err(error.clone()));
        }
        polled
    }
}

pub(super) fn cancelled() -> Error {
    error!(Interrupted, "the read was cancelled")
}

/// The error for a caught panic.
pub fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
    error!(Internal, "internal error, please report it: {}", text.unwrap_or("a panic without a message"))
}

fn current() -> Arc<Job> {
    CURRENT.with_borrow(Clone::clone).expect("only a job's task spawns or waits")
}

/// Starts a task of the current job. Dropping the returned handle cancels the task, and an error in it ends the whole
/// job.
pub fn spawn<T: Send + 'static>(future: impl Future<Output = Result<T>> + Send + 'static) -> Task<Result<T>> {
    current().spawn(future, TaskKind::Fetching, true)
}

/// Starts a task that only computes, and so lets tasks that fetch go first.
pub(super) fn spawn_computing(work: impl FnOnce() -> Result<()> + Send + 'static) -> Task<Result<()>> {
    current().spawn(async move { work() }, TaskKind::Computing, true)
}

/// Keeps `value` alive for the rest of the current job, if there is one. It is dropped before the job's caller
/// continues.
pub fn keep_until_job_ends(value: Arc<dyn Send + Sync>) {
    if let Some(job) = CURRENT.with_borrow(Clone::clone) {
        lock(&job.kept).push(value);
    }
}

/// Awaits something outside the pool. If it takes too long, the job's timeout names `store`, `key` and `what`.
pub async fn named_wait<T>(store: &str, key: &str, what: &'static str, future: impl Future<Output = T>) -> T {
    struct WaitGuard(Arc<Job>, u64);
    impl Drop for WaitGuard {
        fn drop(&mut self) {
            lock(&self.0.waits).remove(&self.1);
        }
    }
    let mut future = pin!(future);
    let mut entry = None;
    poll_fn(|context| {
        let polled = future.as_mut().poll(context);
        if polled.is_pending() && entry.is_none() {
            let WaitGuard(job, id) = entry.insert(WaitGuard(current(), next_id()));
            lock(&job.waits).insert(*id, Wait { since: Instant::now(), store: store.into(), key: key.into(), what });
            if !job.watched.swap(true, Ordering::Relaxed) {
                lock(WATCHED.get()).insert(job.ticket.job, Arc::downgrade(job));
            }
        }
        polled
    })
    .await
}
