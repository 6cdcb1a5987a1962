//! Threads for calls that may block, even for ever. They come and go with demand, and are never joined.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{PerProcess, job, lock};
use crate::error::{Result, error};

/// Calls in progress at once: a queue depth that keeps an NVMe drive or an NFS server busy.
pub const THREADS: usize = 32;

/// A call older than this no longer counts against [`THREADS`], so that one dead mount does not stop all reading.
const STUCK_AFTER: Duration = Duration::from_secs(1);

/// The most threads, stuck ones included.
const MOST_THREADS: usize = 512;

/// How long an idle thread lives.
const LINGER: Duration = Duration::from_secs(10);

static POOL: PerProcess<Pool> = PerProcess::new();

#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    wake: Condvar,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// When each call in progress began, oldest first.
    began: Vec<Instant>,
}

impl State {
    fn wants_thread(&self) -> bool {
        let stuck = || self.began.partition_point(|began| began.elapsed() > STUCK_AFTER);
        self.calls.len() > self.threads - self.began.len() && self.threads < (THREADS + stuck()).min(MOST_THREADS)
    }
}

/// Runs `call` on a thread where it may block. If the future is dropped first, a call that has not begun is skipped,
/// and one that has keeps what it owns until it really ends.
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let (sender, receiver) = oneshot::channel();
    POOL.get().submit(Box::new(move || {
        if !sender.is_closed() {
            let _ = sender.send(catch_unwind(AssertUnwindSafe(call)).map_err(|panic| job::bug(&*panic)));
        }
    }))?;
    receiver.await.map_err(|_| job::cancelled())?
}

impl Pool {
    fn submit(&'static self, call: Box<dyn FnOnce() + Send>) -> Result<()> {
        let mut state = lock(&self.state);
        state.calls.push_back(call);
        if state.wants_thread() {
            match thread::Builder::new().name("zarrdirect-io".into()).spawn(|| self.work()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => return Err(error!(Limit, "cannot start a thread: {cause}")),
                Err(_) => {}
            }
        }
        drop(state);
        self.wake.notify_one();
        Ok(())
    }

    fn work(&self) {
        let mut state = lock(&self.state);
        loop {
            let waited = self.wake.wait_timeout_while(state, LINGER, |state| state.calls.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            let Some(call) = state.calls.pop_front() else { break };
            let began = Instant::now();
            state.began.push(began);
            drop(state);
            call();
            state = lock(&self.state);
            let index = state.began.partition_point(|other| *other < began);
            state.began.remove(index);
        }
        state.threads -= 1;
    }
}
