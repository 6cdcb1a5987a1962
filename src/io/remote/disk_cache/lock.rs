//! Locks on ranges of a file, which exclude other openings of that file in this process and in others.

use std::{fs::File, io, ops::Range, os::fd::AsRawFd, sync::Arc};

/// An exclusive lock on a range of positions, which need not lie within the file. Dropping it may block.
pub struct RangeLock {
    file: Arc<File>,
    range: Range<u64>,
}

impl RangeLock {
    /// Locks `range`, or returns `None` if another opening of the file holds a part of it.
    pub fn try_new(file: &Arc<File>, range: Range<u64>) -> io::Result<Option<Self>> {
        match set_lock(file, &range, libc::F_WRLCK as _) {
            Ok(()) => Ok(Some(Self { file: file.clone(), range })),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}

impl Drop for RangeLock {
    fn drop(&mut self) {
        // Closing the file would not be enough, since a forked child may have inherited it.
        let _ = set_lock(&self.file, &self.range, libc::F_UNLCK as _);
    }
}

fn set_lock(file: &File, range: &Range<u64>, kind: libc::c_short) -> io::Result<()> {
    // SAFETY: zeros are a valid `flock`.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind;
    lock.l_start = range.start as _;
    lock.l_len = (range.end - range.start) as _;
    // SAFETY: the call only reads `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
