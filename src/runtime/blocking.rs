//! Threads for calls that may block, even for ever. They come and go with demand, and are never joined.
//!
//! There are two pools, since a network mount needs many more calls in progress than a drive does. Each adapts to its
//! calls: while they return at once, as reads from the page cache do, a few threads take them one after another, because
//! waking a thread for each would cost more than the call.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{PerProcess, job, lock, machine};
use crate::error::{Result, error};

/// The number of calls in progress at once: a queue depth that keeps an NVMe drive busy.
pub const THREADS: usize = 32;

/// The same for calls that wait for a file server, each of which may take milliseconds.
const SERVER_THREADS: usize = 256;

/// A call that takes less than this is quick. After so many in a row, only one thread works for each so many cores.
const QUICK: Duration = Duration::from_micros(30);
const QUICK_STREAK: u32 = 16;
const CORES_PER_QUICK_THREAD: usize = 4;

/// A call that is still in progress after this long ends the streak, so it holds up the others for no longer.
const SLOW_AFTER: Duration = Duration::from_millis(1);

/// A call older than this is stuck. It makes room for several others, so that the queue soon gets past the calls to a
/// dead mount, which then does not stop all reading.
const STUCK_AFTER: Duration = Duration::from_secs(1);
const ROOM_PER_STUCK: usize = 8;

/// The most threads of a pool, stuck ones included.
const MOST_THREADS: usize = 512;

/// How long an idle thread lives.
const LINGER: Duration = Duration::from_secs(10);

/// What a blocking call may wait for, which chooses its pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Blocker {
    /// A local drive, or anything else but a file server.
    Local,
    /// The server of a network mount.
    Server,
}

struct BlockingPool {
    /// The number of calls in progress at once, and that number while calls are quick.
    width: usize,
    quick_width: usize,
    state: Mutex<BlockingState>,
    wake: Condvar,
}

#[derive(Default)]
struct BlockingState {
    calls: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    /// The threads that wait for the condition variable, and how many of them have been woken.
    sleeping: usize,
    woken: usize,
    /// When each call in progress began, oldest first.
    began: Vec<Instant>,
    /// Whether a thread stands by, to begin a call once those in progress prove slow or stuck.
    standby: bool,
    /// The number of quick calls since the last slow one, up to [`QUICK_STREAK`].
    streak: u32,
}

/// Runs `call` on a thread where it may block. See [`Blocker::run`].
pub async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    Blocker::Local.run(call).await
}

/// Drops `value` on a thread where that may block.
pub fn drop_blocking(value: impl Send + 'static) {
    Blocker::Local.drop_value(value);
}

impl Blocker {
    /// Runs `call` on a thread where it may block. If the future is dropped first, a call that has not begun is
    /// skipped, and one that has begun keeps what it owns until it really ends.
    pub async fn run<T: Send + 'static>(self, call: impl FnOnce() -> T + Send + 'static) -> Result<T> {
        let (sender, receiver) = oneshot::channel();
        self.pool().submit(Box::new(move || {
            if !sender.is_closed() {
                let _ = sender.send(catch_unwind(AssertUnwindSafe(call)).map_err(|panic| job::bug(&*panic)));
            }
        }))?;
        receiver.await.map_err(|_| job::cancelled())?
    }

    /// Drops `value` on a thread where that may block.
    pub fn drop_value(self, value: impl Send + 'static) {
        let _ = self.pool().submit(Box::new(move || drop(value)));
    }

    fn pool(self) -> &'static BlockingPool {
        static LOCAL: PerProcess<BlockingPool> = PerProcess::new();
        static SERVER: PerProcess<BlockingPool> = PerProcess::new();
        let quick_width = || machine::core_share().div_ceil(CORES_PER_QUICK_THREAD);
        match self {
            Self::Local => LOCAL.get_or(|| BlockingPool::new(THREADS, quick_width())),
            // A quick call says little about a server: the next one may not be in the client's cache.
            Self::Server => SERVER.get_or(|| BlockingPool::new(SERVER_THREADS, SERVER_THREADS)),
        }
    }
}

impl BlockingState {
    fn is_quick(&self) -> bool {
        self.streak == QUICK_STREAK && self.began.first().is_none_or(|began| began.elapsed() < SLOW_AFTER)
    }
}

impl BlockingPool {
    fn new(width: usize, quick_width: usize) -> Self {
        Self { width, quick_width: quick_width.min(width), state: Mutex::default(), wake: Condvar::new() }
    }

    /// Returns how many more calls may begin now.
    fn room(&self, state: &BlockingState) -> usize {
        let width = match state.is_quick() {
            true => self.quick_width,
            false if state.began.len() < self.width => self.width,
            false => self.width + ROOM_PER_STUCK * state.began.partition_point(|began| began.elapsed() > STUCK_AFTER),
        };
        width.saturating_sub(state.began.len())
    }

    fn submit(&'static self, call: Box<dyn FnOnce() + Send>) -> Result<()> {
        let mut state = lock(&self.state);
        state.calls.push_back(call);
        self.attend(state)
    }

    /// Wakes or starts a thread, unless enough are already on their way to the queued calls.
    fn attend(&'static self, mut state: MutexGuard<'_, BlockingState>) -> Result<()> {
        let coming = state.threads - state.began.len() - state.sleeping + state.woken;
        let wanted = state.calls.len().min(self.room(&state).max(usize::from(!state.standby)));
        if coming >= wanted {
            return Ok(());
        }
        if state.sleeping > state.woken {
            state.woken += 1;
            drop(state);
            self.wake.notify_one();
        } else if state.threads < MOST_THREADS {
            match thread::Builder::new().name("zarrdirect-io".into()).spawn(|| self.work()) {
                Ok(_) => state.threads += 1,
                Err(cause) if state.threads == 0 => {
                    let refused = state.calls.pop_back();
                    drop((state, refused));
                    return Err(error!(Limit, "cannot start a thread: {cause}"));
                }
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Sleeps until woken, or for `timeout` at most, and returns whether the time ran out.
    fn sleep<'a>(
        &self,
        mut state: MutexGuard<'a, BlockingState>,
        timeout: Duration,
    ) -> (MutexGuard<'a, BlockingState>, bool) {
        state.sleeping += 1;
        let (mut state, waited) = self.wake.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner);
        state.sleeping -= 1;
        state.woken = state.woken.saturating_sub(1);
        (state, waited.timed_out())
    }

    fn work(&'static self) {
        let mut state = lock(&self.state);
        let mut last_end = Instant::now();
        loop {
            let has_room = self.room(&state) > 0;
            if has_room && let Some(call) = state.calls.pop_front() {
                let began = Instant::now();
                state.began.push(began);
                // This cannot fail while there is a thread.
                let _ = self.attend(state);
                call();
                last_end = Instant::now();
                state = lock(&self.state);
                let index = state.began.partition_point(|other| *other < began);
                state.began.remove(index);
                state.streak = if last_end - began < QUICK { QUICK_STREAK.min(state.streak + 1) } else { 0 };
            } else if !state.calls.is_empty() && !state.standby {
                let timeout = if state.is_quick() { SLOW_AFTER } else { STUCK_AFTER / 4 };
                state.standby = true;
                state = self.sleep(state, timeout).0;
                state.standby = false;
            } else if has_room && state.is_quick() && self.quick_width < self.width && last_end.elapsed() < QUICK {
                // The next quick call tends to follow at once, and then needs no wake-up.
                drop(state);
                thread::yield_now();
                state = lock(&self.state);
            } else {
                let timed_out;
                (state, timed_out) = self.sleep(state, LINGER);
                if timed_out && state.calls.is_empty() {
                    break;
                }
            }
        }
        state.threads -= 1;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier, mpsc};

    use super::*;

    #[test]
    fn calls_that_block_after_a_streak_of_quick_ones_still_all_begin() {
        let pool: &'static BlockingPool = Box::leak(Box::new(BlockingPool::new(8, 1)));
        let (done, finished) = mpsc::channel();
        for _ in 0..3 {
            lock(&pool.state).streak = QUICK_STREAK;
            // No call ends until all have begun.
            let barrier = Arc::new(Barrier::new(8));
            for _ in 0..8 {
                let barrier = barrier.clone();
                let done = done.clone();
                pool.submit(Box::new(move || done.send(barrier.wait()).unwrap())).unwrap();
            }
            assert!((0..8).all(|_| finished.recv_timeout(Duration::from_secs(60)).is_ok()));
        }
    }
}
