//! The caller's side of a job, which starts it, waits for it with a timeout, and cancels it.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex, PoisonError},
    task::{Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use super::{
    ThreadQuota, generation, is_exiting,
    job::{Job, cancelled},
    lock,
    stall::{self, TICK},
};
use crate::error::{Result, bail, error};

thread_local! {
    static INTERRUPT: RefCell<Option<Box<dyn Fn() -> bool>>> = const { RefCell::new(None) };
}

/// Runs `work`, and calls `check` now and then whenever it waits on this thread. If `check` returns true, the wait ends
/// with an [`Interrupted`](crate::ErrorKind::Interrupted) error.
pub fn interruptible<T>(check: impl Fn() -> bool + 'static, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Box<dyn Fn() -> bool>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            INTERRUPT.set(self.0.take());
        }
    }
    let _restore = Restore(INTERRUPT.replace(Some(Box::new(check))));
    work()
}

/// Fails if this thread has been asked to stop. See [`interruptible`].
pub fn interrupted() -> Result<()> {
    // The check is taken out while it runs, since it may run a signal handler that starts a read of its own.
    let check = INTERRUPT.take();
    let stop = check.as_ref().is_some_and(|check| check());
    INTERRUPT.set(check);
    if stop {
        bail!(Interrupted, "interrupted");
    }
    Ok(())
}

#[derive(PartialEq)]
enum StartMode {
    InBackground,
    AmongPeers,
    Here,
}

/// The handle of a job that gives a `T`. Dropping it cancels the job.
pub struct JobHandle<T> {
    job: Arc<Job>,
    value: Arc<Mutex<Option<T>>>,
    /// The [`generation`] of the process that started the job.
    generation: u64,
    /// Whether the job writes to memory that its caller may use again as soon as the job is over.
    borrows: bool,
}

impl<T: Send + 'static> JobHandle<T> {
    /// Starts a job in the background. It fails once it has made no progress for `timeout`.
    pub fn start(
        quota: &Arc<ThreadQuota>,
        timeout: Duration,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        Self::new(quota, timeout, work, StartMode::InBackground)
    }

    /// Starts one of many small, similar jobs. Threads prefer to take one such job each, rather than to share one.
    pub fn start_among_peers(
        quota: &Arc<ThreadQuota>,
        timeout: Duration,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        Self::new(quota, timeout, work, StartMode::AmongPeers)
    }

    /// Starts a job, and works on it briefly on this thread. Each of its polls must be short, and must call neither
    /// zarrs' codecs nor CUDA.
    pub fn start_here(
        quota: &Arc<ThreadQuota>,
        timeout: Duration,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        Self::new(quota, timeout, work, StartMode::Here)
    }

    fn new(
        quota: &Arc<ThreadQuota>,
        timeout: Duration,
        work: impl Future<Output = Result<T>> + Send + 'static,
        start: StartMode,
    ) -> Self {
        let now = Instant::now();
        let here = start == StartMode::Here;
        let job = Job::new(quota.clone(), start == StartMode::AmongPeers, timeout, now);
        let value = Arc::new(Mutex::new(None));
        if is_exiting() {
            job.end(Err(error!(Interrupted, "the process is exiting")));
        }
        let own = job.clone();
        let slot = value.clone();
        let root = async move {
            let result = work.await?;
            *lock(&slot) = Some(result);
            own.end(Ok(()));
            Ok(())
        };
        job.start(root, !here);
        if here {
            job.pool.help(job.ticket.job, now + TICK, || job.has_ended());
        }
        Self { job, value, generation: generation(), borrows: false }
    }
}

impl<T> JobHandle<T> {
    /// Marks the job as using its caller's memory. After a failure or a cancellation, the caller then waits until no
    /// poll of the job is running.
    pub fn borrowing(mut self, borrows: bool) -> Self {
        self.borrows = borrows;
        self
    }

    /// Whether the job has ended. Unlike [`Self::is_done`], this does not check for a stall.
    pub fn has_ended(&self) -> bool {
        self.job.has_ended()
    }

    /// Whether one of its tasks is suspended on something outside the pool, such as storage.
    pub fn is_waiting_outside(&self) -> bool {
        self.job.longest_wait().is_some()
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        if self.generation != generation() {
            return true;
        }
        if !self.job.has_ended() {
            stall::check(std::slice::from_ref(&self.job));
        }
        self.job.has_ended()
    }

    /// Says whether the job is done. If it is not, `waker` is woken when it ends or times out.
    pub fn poll_done(&self, waker: &Waker) -> Poll<()> {
        if self.generation != generation() || self.job.has_ended() {
            return Poll::Ready(());
        }
        self.job.wake_on_end(waker);
        stall::check_in_background(&self.job);
        if self.job.has_ended() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Waits until the job is done or `timeout` has passed, and says whether it is done. An interrupt leaves the job
    /// running.
    pub fn wait_for(&self, timeout: Duration) -> Result<bool> {
        let start = Instant::now();
        while !self.is_done() {
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return Ok(false) };
            if !self.ends_within(left.min(TICK)) {
                interrupted()?;
            }
        }
        Ok(true)
    }

    /// Waits up to `timeout` for the job to end, and checks for neither an interrupt nor a stall. The job must belong
    /// to this process.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let waited = self.job.on_end.wait_timeout_while(lock(&self.job.outcome), timeout, |outcome| outcome.is_none());
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Waits for the job's result.
    pub fn wait(self) -> Result<T> {
        self.take()
    }

    /// Waits for the job's result and takes it. After an error, such as an interrupt, this can be called again.
    pub fn take(&self) -> Result<T> {
        self.wait_for(Duration::MAX)?;
        self.outcome()?;
        lock(&self.value).take().ok_or_else(cancelled)
    }

    /// Waits for the job's result, and returns a copy of it.
    pub fn result(&self) -> Result<T>
    where
        T: Clone,
    {
        self.wait_for(Duration::MAX)?;
        self.outcome()?;
        lock(&self.value).clone().ok_or_else(cancelled)
    }

    /// Cancels the job, unless it has ended. The job must belong to this process.
    pub fn cancel(&self) {
        if !self.job.has_ended() {
            self.job.end(Err(cancelled()));
        }
        if lock(&self.job.outcome).as_ref().is_some_and(Result::is_err) {
            self.wait_for_polls();
        }
    }

    fn outcome(&self) -> Result<()> {
        if self.generation != generation() {
            bail!(Interrupted, "this read was started before the process forked; start it again in the child");
        }
        let outcome = lock(&self.job.outcome).clone().unwrap_or_else(|| Err(cancelled()));
        outcome.inspect_err(|_| self.wait_for_polls())
    }

    /// Waits for the polls that were running when a borrowing job ended. None of them blocks, so this is brief.
    fn wait_for_polls(&self) {
        while self.borrows && self.job.is_polling() {
            thread::sleep(Duration::from_micros(100));
        }
    }
}

impl<T> Drop for JobHandle<T> {
    fn drop(&mut self) {
        if self.generation != generation() {
            // This is a forked child. The job's locks and threads belong to the parent, so the job is leaked.
            std::mem::forget((self.job.clone(), self.value.clone()));
        } else {
            self.cancel();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, sync::mpsc};

    use super::*;
    use crate::{
        ErrorKind,
        runtime::{Tasks, blocking, named_wait},
    };

    const LONG_TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn a_young_job_starts_its_reads_before_an_old_one_decodes_only_while_reads_wait() {
        for (waits, expected) in [(false, ["decode", "read"]), (true, ["read", "decode"])] {
            let quota = ThreadQuota::new(Some(1));
            let order = Arc::new(Mutex::new(Vec::new()));
            let (go, gate) = mpsc::channel();
            let note = |what| {
                let order = order.clone();
                move || {
                    lock(&order).push(what);
                    Ok(())
                }
            };
            let decode = note("decode");
            let read = note("read");
            let (began, beginning) = mpsc::channel();
            quota.note_read(waits);
            let old = JobHandle::start(&quota, Duration::from_secs(60), async move {
                let mut tasks = Tasks::new();
                tasks.compute(decode);
                began.send(()).unwrap();
                gate.recv().unwrap();
                tasks.join().await
            });
            beginning.recv().unwrap();
            let young = JobHandle::start(&quota, Duration::from_secs(60), async move { read() });
            go.send(()).unwrap();
            old.wait().and(young.wait()).unwrap();
            assert_eq!(*lock(&order), expected);
        }
    }

    #[test]
    fn a_wait_that_never_ends_times_out_by_name() {
        let (_keep, never) = mpsc::channel::<()>();
        let work = async { named_wait("store", "0.1", "a read", blocking(move || never.recv().ok())).await };
        let error = JobHandle::start(&ThreadQuota::new(None), Duration::from_millis(100), work).wait().unwrap_err();
        assert_eq!((error.kind(), error.key()), (ErrorKind::Timeout, Some("0.1")));
    }

    #[test]
    fn an_awaited_job_times_out_though_nobody_polls_it() {
        struct TestWaker(mpsc::Sender<()>);
        impl std::task::Wake for TestWaker {
            fn wake(self: Arc<Self>) {
                self.0.send(()).unwrap();
            }
        }
        let work = named_wait("store", "0.1", "a read", pending::<Result<()>>());
        let job = JobHandle::start(&ThreadQuota::new(None), Duration::from_millis(100), work);
        let (sender, woken) = mpsc::channel();
        assert!(job.poll_done(&Arc::new(TestWaker(sender)).into()).is_pending());
        woken.recv_timeout(LONG_TIMEOUT).unwrap();
        assert!(job.has_ended());
        assert_eq!(job.wait().unwrap_err().kind(), ErrorKind::Timeout);
    }

    #[test]
    fn a_panic_in_any_task_is_an_error_at_once() {
        let work = async {
            let mut tasks = Tasks::new();
            tasks.spawn(pending());
            tasks.spawn(async { panic!("boom") });
            tasks.join().await
        };
        let error = JobHandle::start_here(&ThreadQuota::new(None), LONG_TIMEOUT, work).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Internal);
        assert!(error.to_string().contains("boom"));
    }

    #[test]
    fn an_interrupt_ends_the_wait_and_drops_every_task() {
        let (held, released) = mpsc::channel::<()>();
        let work = async {
            let mut tasks = Tasks::new();
            tasks.spawn(async move {
                let _held = held;
                pending().await
            });
            tasks.join().await
        };
        let job = JobHandle::start(&ThreadQuota::new(None), LONG_TIMEOUT, work);
        assert_eq!(interruptible(|| true, || job.wait()).unwrap_err().kind(), ErrorKind::Interrupted);
        assert_eq!(released.recv_timeout(LONG_TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    }

    #[test]
    fn work_that_is_begun_in_place_becomes_a_task_only_if_it_waits() {
        let work = async {
            let mut tasks = Tasks::new();
            let (send, receive) = tokio::sync::oneshot::channel();
            tasks.begin(async { Ok(()) }).await?;
            tasks.begin(async { receive.await.map_err(|_| error!(Internal, "no answer")) }).await?;
            assert_eq!(tasks.len(), 1);
            send.send(()).unwrap();
            tasks.join().await
        };
        JobHandle::start(&ThreadQuota::new(None), LONG_TIMEOUT, work).wait().unwrap();
    }

    #[test]
    fn a_quota_of_one_thread_runs_one_task_at_a_time() {
        let work = async {
            let mut tasks = Tasks::new();
            let seat = Arc::new(Mutex::new(()));
            for _ in 0..50 {
                let seat = seat.clone();
                tasks.spawn(async move {
                    let _alone = seat.try_lock().map_err(|_| error!(Internal, "two at once"))?;
                    thread::sleep(Duration::from_micros(200));
                    Ok(())
                });
            }
            tasks.join().await
        };
        let _wide = ThreadQuota::new(Some(4));
        JobHandle::start_here(&ThreadQuota::new(Some(1)), LONG_TIMEOUT, work).wait().unwrap();
    }
}
