//! Asks what the page cache holds of a file, and empties it.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    path::PathBuf,
    time::Duration,
};

use super::call_blocking;
use crate::{
    error::Result,
    io::{page_cache, sys},
};

/// Runs `work` on a copy of the descriptor, which stays valid even if the call outlasts its caller.
fn with_file<T: Send + 'static>(
    descriptor: BorrowedFd<'_>,
    timeout: Duration,
    work: impl FnOnce(File) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let file = File::from(descriptor.try_clone_to_owned()?);
    call_blocking(&format!("descriptor {}", descriptor.as_raw_fd()), "the page cache", timeout, move || Ok(work(file)?))
}

/// Counts the cached pages, and all pages, of the `len` bytes at `offset`. A `len` of 0 means the rest of the file.
pub fn resident(descriptor: BorrowedFd<'_>, offset: u64, len: u64, timeout: Duration) -> Result<(u64, u64)> {
    with_file(descriptor, timeout, move |file| {
        let size = file.metadata()?.len();
        page_cache::resident_pages(&file, offset..if len == 0 { size } else { size.min(offset.saturating_add(len)) })
    })
}

/// Drops the clean pages within the `len` bytes at `offset`. A `len` of 0 means the rest of the file. `sync` first
/// writes the changed pages back, which makes them clean.
pub fn evict(descriptor: BorrowedFd<'_>, offset: i64, len: i64, sync: bool, timeout: Duration) -> Result<()> {
    with_file(descriptor, timeout, move |file| {
        if sync {
            file.sync_data()?;
        }
        sys::evict(&file, offset, len)
    })
}

/// Writes `level` to the kernel's `control` file for dropping caches, and says whether that is allowed.
pub fn evict_all(control: PathBuf, level: u8, sync: bool, timeout: Duration) -> Result<bool> {
    call_blocking("the page cache", "it to empty", timeout, move || {
        if sync {
            rustix::fs::sync();
        }
        Ok(fs::write(control, level.to_string()).is_ok())
    })
}
