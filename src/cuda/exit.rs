//! Stops our threads from calling NVIDIA's libraries while those shut down at the exit of the process.

use std::{
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use crate::{
    error::{Result, bail},
    runtime::{PerProcess, begin_exit, is_exiting},
};

/// How long the exit waits for calls that are under way.
const EXIT_TIMEOUT: Duration = Duration::from_secs(1);

static CALLS: PerProcess<AtomicUsize> = PerProcess::new();

/// A guard that counts one call into an NVIDIA library as being in progress.
pub(super) struct ActiveCall(&'static AtomicUsize);

impl ActiveCall {
    pub fn begin() -> Result<Self> {
        let call = Self(CALLS.get());
        call.0.fetch_add(1, SeqCst);
        if is_exiting() {
            bail!(Interrupted, "the process is exiting");
        }
        Ok(call)
    }
}

impl Drop for ActiveCall {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Registers an exit handler that stops our calls before any library that has started so far shuts down. Exit handlers
/// run in reverse order, so this must be called again after each library starts.
pub fn guard_exit() {
    extern "C" fn close() {
        let began = Instant::now();
        begin_exit();
        while CALLS.get().load(SeqCst) > 0 && began.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler only uses atomics and sleeps.
    unsafe { libc::atexit(close) };
}
