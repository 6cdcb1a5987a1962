//! The runtime, which runs work without ever hanging its caller.
//!
//! A *job* is a tree of async tasks on the process's one pool of compute threads, and its caller holds a [`JobHandle`].
//! A task never blocks. A call that may block goes to [`blocking`] or to an I/O back end, and the task is suspended
//! meanwhile. So a read that never returns holds no compute thread, the caller's wait can time out and say what it
//! waited for, and dropping the handle stops the whole job.

mod blocking;
mod handle;
mod job;
pub mod launcher;
pub mod machine;
pub mod numa;
mod pool;
mod process;
mod stall;
mod stall_timer;
mod tasks;
pub mod trace;
mod warnings;

pub use blocking::{Blocker, THREADS as BLOCKING_THREADS, blocking, drop_blocking};
pub use handle::{JobHandle, interrupted, interruptible};
pub use job::{bug, keep_until_job_ends, named_wait, spawn};
pub use pool::ThreadQuota;
pub use process::{PerProcess, begin_exit, generation, is_background, is_exiting, lock, without_fork};
pub use tasks::{Tasks, yield_now};
pub use warnings::{take_warnings, warn};
