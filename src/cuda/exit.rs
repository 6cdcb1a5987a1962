//! Keeps our threads out of NVIDIA's libraries while those tear themselves down at exit.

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
const PATIENCE: Duration = Duration::from_secs(1);

static CALLS: PerProcess<AtomicUsize> = PerProcess::new();

/// A call that is under way.
pub(super) struct Call(&'static AtomicUsize);

impl Call {
    pub fn begin() -> Result<Self> {
        let call = Self(CALLS.get());
        call.0.fetch_add(1, SeqCst);
        if is_exiting() {
            bail!(Interrupted, "the process is exiting");
        }
        Ok(call)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Makes the exit stop our calls before it tears down any library that has started so far. Exit handlers run in
/// reverse order, so this is needed again after each library's start.
pub fn guard_exit() {
    extern "C" fn close() {
        let began = Instant::now();
        begin_exit();
        while CALLS.get().load(SeqCst) > 0 && began.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    }
    // SAFETY: the handler only uses atomics and sleeps.
    unsafe { libc::atexit(close) };
}
