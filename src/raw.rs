//! Plain bytes between a file and a caller's memory, which is what `zarrdirect.kvikio` offers.
//!
//! A [`Transfer`] is a job like any Zarr read, on the same threads, back ends and pools. Its [`FileRange`]s of the file lie
//! end to end in memory. They are cut into batches, and a few tasks each move one batch at a time: straight to or from
//! host memory, and by cuFile or a pinned buffer for a device. Transfers of the same bytes keep their `order`, and
//! those that are `streamed` keep to a caller's CUDA stream instead.

mod batches;
mod block_on;
pub mod cache;
mod device;
mod file;
mod mapping;
mod order;
mod remote;
mod settings;
mod streamed;
mod totals;
mod transfer;

use std::{sync::Arc, time::Duration};

pub use batches::FileRange;
pub use device::{RegisteredMemory, cufile_properties, prefers_cufile};
pub use file::RawFile;
pub use remote::RemoteFile;
pub use settings::{Storage, Tuning};
pub use streamed::start_on_stream;
pub use totals::{Route, Totals, TransferCount};
pub use transfer::{Transfer, Underway};

use crate::{
    error::Result,
    runtime::{JobHandle, PerProcess, ThreadQuota, blocking, named_wait},
};

/// All transfers together may use this rank's share of the cores.
fn quota() -> &'static Arc<ThreadQuota> {
    static LANE: PerProcess<Arc<ThreadQuota>> = PerProcess::new();
    LANE.get_or(|| ThreadQuota::new(None))
}

/// Makes the process's exit status 1, whatever it exits with. It is for a write that turns out lost during the exit.
pub fn fail_at_exit() {
    extern "C" fn fail() {
        // SAFETY: both calls may be made from an exit handler, and a null stream stands for all.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
    // SAFETY: the handler is a plain function.
    unsafe { libc::atexit(fail) };
}

/// Makes a call that may block for ever, and waits for it until `timeout` or an interrupt. Errors carry `name`.
fn call<T: Send + 'static>(
    name: &str,
    what: &'static str,
    timeout: Duration,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let name = name.to_owned();
    let work =
        async move { named_wait(&name, "", what, blocking(call)).await.flatten().map_err(|error| error.at(&name, "")) };
    JobHandle::start_here(quota(), timeout, work).wait()
}
