//! A stream together with the memory that its work uses, which is freed only after that work.
//!
//! One watcher thread polls every stream that a task awaits or that was dropped with work pending. So a task can await
//! the GPU without blocking, and a read that is cancelled or times out frees no memory that a running kernel uses.

use std::{
    mem,
    ops::Deref,
    sync::{Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;

use super::{Context, Stream};
use crate::{
    error::{Result, bail, error},
    runtime::{PerProcess, interrupted, lock},
};

/// How long the watcher thread stays alive with nothing to watch.
const LINGER: Duration = Duration::from_secs(10);

/// The most idle streams that a context keeps.
const IDLE_STREAMS: usize = 16;

/// Returns how long to sleep before the next poll of work that has taken `waited` so far. Polling thus adds at most a
/// sixteenth to a wait.
fn poll_interval(waited: Duration) -> Duration {
    (waited / 16).clamp(Duration::from_micros(10), Duration::from_millis(5))
}

/// A stream for one user, together with the resources `T` that its work uses. They are dropped only after that work is
/// done.
pub struct GuardedStream<T: Send + 'static>(Option<(Stream, T)>);

impl<T: Send + 'static> GuardedStream<T> {
    pub fn new(context: &'static Context, resources: T) -> Result<Self> {
        context.check_usable()?;
        let idle = lock(&context.idle_streams).pop();
        Ok(Self(Some((idle.map_or_else(|| Stream::new(context), Ok)?, resources))))
    }

    fn parts(&self) -> &(Stream, T) {
        self.0.as_ref().expect("only `drop` and `finish` take the parts")
    }

    pub fn stream(&self) -> &Stream {
        &self.parts().0
    }

    /// Waits without blocking until the stream's work is done, and then returns the stream.
    pub async fn finish(mut self) -> Result<Self> {
        let (stream, resources) = self.0.take().expect("only `drop` and `finish` take the parts");
        let (sender, receiver) = oneshot::channel();
        // After an error the context runs nothing more, so it is safe to drop the resources then too.
        let done = move |idle: Result<Stream>| drop(sender.send(idle.map(|stream| Self(Some((stream, resources))))));
        WATCHER.get().add(stream, Box::new(done))?;
        receiver.await.map_err(|_| error!(Internal, "the thread that waits for the GPU has died"))?
    }

    /// Blocks this thread until the work is done.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        let began = Instant::now();
        while !self.stream().is_idle()? {
            if began.elapsed() > timeout {
                bail!(Timeout, "timed out after {timeout:?}, waiting for cuda:{}", self.stream().context().ordinal());
            }
            interrupted()?;
            thread::sleep(poll_interval(began.elapsed()));
        }
        Ok(())
    }
}

impl<T: Send + 'static> Deref for GuardedStream<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.parts().1
    }
}

impl<T: Send + 'static> Drop for GuardedStream<T> {
    fn drop(&mut self) {
        let Some((stream, resources)) = self.0.take() else { return };
        let context = stream.context();
        if context.check_usable().is_err() {
            return mem::forget((stream, resources));
        }
        let release = move |idle: Result<Stream>| {
            drop(resources);
            let mut streams = lock(&context.idle_streams);
            let room = IDLE_STREAMS - streams.len();
            streams.extend(idle.into_iter().take(room));
        };
        match stream.is_idle() {
            Ok(false) => drop(WATCHER.get().add(stream, Box::new(release))),
            idle => release(idle.map(|_| stream)),
        }
    }
}

static WATCHER: PerProcess<Watcher> = PerProcess::new();

#[derive(Default)]
struct Watcher {
    state: Mutex<WatcherState>,
    wake: Condvar,
}

#[derive(Default)]
struct WatcherState {
    arrivals: Vec<Watched>,
    running: bool,
}

type OnIdle = Box<dyn FnOnce(Result<Stream>) + Send>;

struct Watched {
    stream: Stream,
    since: Instant,
    done: OnIdle,
}

impl Watcher {
    /// Has the watcher thread call `done` once the stream is idle. If the thread cannot be started, the stream stays
    /// listed until a later call starts it.
    fn add(&'static self, stream: Stream, done: OnIdle) -> Result<()> {
        let mut state = lock(&self.state);
        state.arrivals.push(Watched { stream, since: Instant::now(), done });
        if !state.running {
            let thread = thread::Builder::new().name("zarrdirect-gpu".into()).spawn(|| self.work());
            thread.map_err(|cause| error!(Limit, "cannot start a thread: {cause}").caused_by(cause))?;
            state.running = true;
        }
        self.wake.notify_one();
        Ok(())
    }

    fn work(&self) {
        let mut pending: Vec<Watched> = Vec::new();
        loop {
            let pause = pending.last().map_or(LINGER, |youngest| poll_interval(youngest.since.elapsed()));
            let waited = self.wake.wait_timeout_while(lock(&self.state), pause, |state| state.arrivals.is_empty());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner).0;
            pending.append(&mut state.arrivals);
            if pending.is_empty() {
                state.running = false;
                return;
            }
            drop(state);
            for watched in mem::take(&mut pending) {
                match watched.stream.is_idle() {
                    Ok(false) => pending.push(watched),
                    idle => (watched.done)(idle.map(|_| watched.stream)),
                }
            }
        }
    }
}
