//! Threads for calls that may block, even for ever. They come and go with demand, and are never joined.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{PerProcess, job, lock, stall::no_thread};
use crate::error::Result;

/// Calls in progress at once: a queue depth that keeps an NVMe drive or an NFS server busy.
pub const THREADS: usize = 32;

/// A call older than this is stuck. It makes room for several others, so that the queue soon gets past the calls to a
/// dead mount, which then does not stop all reading.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const ROOM_PER_STUCK: usize = 8;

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
    /// Whether a thread stands by, to begin a call once those in progress prove stuck.
    standby: bool,
}

impl State {
    fn has_room(&self) -> bool {
        let stuck = || self.began.partition_point(|began| began.elapsed() > STUCK_AFTER);
        self.began.len() < THREADS || self.began.len() < THREADS + ROOM_PER_STUCK * stuck()
    }

    fn wants_thread(&self) -> bool {
        let idle = self.threads - self.began.len();
        self.threads < MOST_THREADS && self.calls.len() > idle && (idle == 0 || self.threads < THREADS)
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

/// Drops `value` on a thread where that may block.
pub fn drop_blocking(value: impl Send + 'static) {
    let _ = POOL.get().submit(Box::new(move || drop(value)));
}

impl Pool {
    fn submit(&'static self, call: Box<dyn FnOnce() + Send>) -> Result<()> {
        let mut state = lock(&self.state);
        state.calls.push_back(call);
        self.attend(state)
    }

    /// Sees that some thread will come for the next call.
    fn attend(&'static self, mut state: MutexGuard<'_, State>) -> Result<()> {
        if state.wants_thread() {
            match thread::Builder::new().name("zarrdirect-io".into()).spawn(|| self.work()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => {
                    let refused = state.calls.pop_back();
                    drop((state, refused));
                    return Err(no_thread(cause));
                }
                Err(_) => {}
            }
        }
        let wake = !state.calls.is_empty() && (!state.standby || state.has_room());
        drop(state);
        if wake {
            self.wake.notify_one();
        }
        Ok(())
    }

    fn work(&'static self) {
        let mut state = lock(&self.state);
        loop {
            let waited = self.wake.wait_timeout_while(state, LINGER, |state| state.calls.is_empty());
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            if !state.calls.is_empty() && !state.has_room() {
                state.standby = true;
                state = self.wake.wait_timeout(state, STUCK_AFTER / 4).unwrap_or_else(PoisonError::into_inner).0;
                state.standby = false;
                continue;
            }
            let Some(call) = state.calls.pop_front() else { break };
            let began = Instant::now();
            state.began.push(began);
            // It cannot fail while there is a thread.
            let _ = self.attend(state);
            call();
            state = lock(&self.state);
            let index = state.began.partition_point(|other| *other < began);
            state.began.remove(index);
        }
        state.threads -= 1;
    }
}
