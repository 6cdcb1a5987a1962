//! Moves plain bytes between a file and a caller's memory, for `zarrdirect.kvikio`.
//!
//! A [`Transfer`] is a job like any Zarr read, and uses the same threads, back ends and pools. It moves [`FileRange`]s
//! that lie end to end in the caller's memory. The ranges are grouped into [`portions`], and a few tasks each move one
//! portion at a time. Host memory is read and written directly, and device memory by cuFile or through a pinned buffer.
//!
//! [`order`] makes transfers of the same bytes run in the order of their calls. [`streamed`] runs a transfer in the
//! order of a caller's CUDA stream instead.

mod block_on;
pub mod cache;
mod device;
mod file;
mod mapping;
mod order;
mod portions;
mod remote;
mod settings;
mod streamed;
mod totals;
mod transfer;

use std::{sync::Arc, time::Duration};

pub use device::{RegisteredMemory, cufile_properties, prefers_cufile};
pub use file::RawFile;
pub use portions::FileRange;
pub use remote::RemoteFile;
pub use settings::{Storage, Tuning};
pub use streamed::start_on_stream;
pub use totals::{TransferCount, TransferRoute, TransferTotals};
pub use transfer::{StartedTransfer, Transfer};

use crate::{
    error::Result,
    runtime::{JobHandle, PerProcess, ThreadQuota, blocking, named_wait},
};

/// Returns the limit that all transfers share, which is this rank's share of the cores.
fn quota() -> &'static Arc<ThreadQuota> {
    static QUOTA: PerProcess<Arc<ThreadQuota>> = PerProcess::new();
    QUOTA.get_or(|| ThreadQuota::new(None))
}

/// Makes the process exit with status 1, whatever status it asks for. This reports a write that fails during the exit.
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
fn call_blocking<T: Send + 'static>(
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
