//! Asks what the page cache holds of a file, and empties it.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    path::PathBuf,
    ptr,
    time::Duration,
};

use super::call;
use crate::{error::Result, io::sys};

/// Pages that are mapped at a time to ask about them.
const WINDOW_PAGES: u64 = 1 << 18;

/// Runs `work` on a copy of the descriptor, which stays valid even if the call outlasts its caller.
fn with_file<T: Send + 'static>(
    descriptor: BorrowedFd<'_>,
    timeout: Duration,
    work: impl FnOnce(File) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let file = File::from(descriptor.try_clone_to_owned()?);
    call(&format!("descriptor {}", descriptor.as_raw_fd()), "the page cache", timeout, move || Ok(work(file)?))
}

/// How many of the pages that `len` bytes at `offset` touch are cached, and how many there are. 0 bytes mean the rest.
pub fn resident(descriptor: BorrowedFd<'_>, offset: u64, len: u64, timeout: Duration) -> Result<(u64, u64)> {
    with_file(descriptor, timeout, move |file| {
        // SAFETY: `sysconf` has no preconditions.
        let (size, page) = (file.metadata()?.len(), unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);
        let end = if len == 0 { size } else { size.min(offset.saturating_add(len)) };
        let pages = if offset < end { offset / page..end.div_ceil(page) } else { 0..0 };
        let windows = pages.clone().step_by(WINDOW_PAGES as usize);
        let counts = windows.map(|first| count_resident(&file, page, first, WINDOW_PAGES.min(pages.end - first)));
        Ok((counts.sum::<io::Result<u64>>()?, pages.end - pages.start))
    })
}

fn count_resident(file: &File, page: u64, first: u64, pages: u64) -> io::Result<u64> {
    let (len, mut states) = ((pages * page) as usize, vec![0u8; pages as usize]);
    // SAFETY: the mapping is new and is never touched, and `states` has a byte for each of its pages.
    unsafe {
        let offset = (first * page) as libc::off_t;
        let mapped = libc::mmap(ptr::null_mut(), len, libc::PROT_READ, libc::MAP_SHARED, file.as_raw_fd(), offset);
        if mapped == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let failure = (libc::mincore(mapped, len, states.as_mut_ptr().cast()) != 0).then(io::Error::last_os_error);
        libc::munmap(mapped, len);
        failure.map_or_else(|| Ok(states.iter().filter(|&state| state & 1 == 1).count() as u64), Err)
    }
}

/// Drops the clean pages within `len` bytes at `offset`. 0 bytes mean the rest. `sync` first makes all pages clean.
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
    call("the page cache", "it to empty", timeout, move || {
        if sync {
            // SAFETY: `sync` has no preconditions.
            unsafe { libc::sync() };
        }
        Ok(fs::write(control, level.to_string()).is_ok())
    })
}
