//! Finding out how much of a file the page cache holds, and evicting it. Neither changes the file.
//!
//! Linux lists the cached pages of a file only to a user who owns it or may write to it, which is seldom the case for a
//! shared data set. Any reader can still find out by trying to read a page.

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io,
    ops::Range,
    os::fd::AsRawFd,
};

use super::sys;

/// A file is mapped this many bytes at a time, which bounds the memory that the list of its pages takes.
const WINDOW: u64 = 1 << 30;

/// How many pages are tried to learn the cached share, where the kernel will not list them.
const PROBES: u64 = 16;

/// Returns whether the page cache holds `bytes`, judged by two of their pages, or `None` if that cannot be seen without
/// waiting. This blocks only if the file system has a server.
pub fn is_cached(file: &File, bytes: Range<u64>) -> Option<bool> {
    sample(bytes, |offset| holds_page(file, offset))
}

/// Does what [`is_cached`] does, but may block, and so has an answer on more file systems.
pub fn is_cached_blocking(file: &File, bytes: Range<u64>) -> Option<bool> {
    sample(bytes, |offset| holds_page_blocking(file, offset))
}

/// Tests two pages of `bytes`. Testing a page loads it, so they are chosen at random, and a page that an earlier test
/// loaded cannot decide.
fn sample(bytes: Range<u64>, holds: impl Fn(u64) -> Option<bool>) -> Option<bool> {
    let random = RandomState::new();
    let offset = |number: u8| bytes.start + random.hash_one(number) % bytes.end.saturating_sub(bytes.start).max(1);
    Some(holds(offset(0))? && holds(offset(1))?)
}

fn holds_page(file: &File, offset: u64) -> Option<bool> {
    sys::is_cached(file, offset)
        .or_else(|| sys::try_byte(file, offset))
        .or_else(|| Some(resident_pages(file, offset..offset + 1).ok()?.0 > 0))
}

fn holds_page_blocking(file: &File, offset: u64) -> Option<bool> {
    holds_page(file, offset).or_else(|| sys::faults_without_reading(file, offset))
}

/// Returns how many of the pages that `bytes` touch are in the page cache, and how many pages they touch.
pub fn resident_pages(file: &File, bytes: Range<u64>) -> io::Result<(u64, u64)> {
    if bytes.is_empty() {
        return Ok((0, 0));
    }
    // To a user who may not know, Linux calls every page resident, even one far beyond the end.
    let beyond = file.metadata()?.len().next_multiple_of(WINDOW) + WINDOW;
    if count_resident(file, beyond..beyond + 1)?.0 > 0 {
        let cause = "the system lists the cached pages of a file only to a user who owns it or may write to it";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, cause));
    }
    count_resident(file, bytes)
}

fn count_resident(file: &File, bytes: Range<u64>) -> io::Result<(u64, u64)> {
    let page = sys::page_size();
    let mut resident = 0;
    let mut all = 0;
    for start in (bytes.start - bytes.start % page..bytes.end).step_by(WINDOW as usize) {
        let len = (bytes.end - start).min(WINDOW) as usize;
        let mut pages = vec![0u8; len.div_ceil(page as usize)];
        // SAFETY: the mapping is never accessed and is gone at the end, and `pages` has a byte for each of its pages.
        unsafe {
            let map =
                libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), start as _);
            if map == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let failure = (libc::mincore(map, len, pages.as_mut_ptr().cast()) != 0).then(io::Error::last_os_error);
            libc::munmap(map, len);
            failure.map_or(Ok(()), Err)?;
        }
        resident += pages.iter().filter(|&&state| state & 1 == 1).count() as u64;
        all += pages.len() as u64;
    }
    Ok((resident, all))
}

fn resident_share(file: &File, len: u64) -> io::Result<f64> {
    resident_pages(file, 0..len).map(|(resident, all)| resident as f64 / all.max(1) as f64)
}

/// Evicts a file from the page cache, and returns the fraction of its first `len` bytes that is still cached.
pub fn evict(file: &File, len: u64) -> io::Result<f64> {
    sys::evict(file, 0, 0)?;
    if resident_share(file, len).is_ok_and(|share| share == 0.0) {
        return Ok(0.0);
    }
    // Dirty pages cannot be evicted until they have been written.
    let _ = file.sync_data();
    sys::evict(file, 0, 0)?;
    match resident_share(file, len) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => probed_share(file, len),
        share => share,
    }
}

/// Returns the fraction of some sample pages that are or may be cached. Testing loads them, so they are evicted again.
fn probed_share(file: &File, len: u64) -> io::Result<f64> {
    sys::advise_random(file);
    let probes = PROBES.min(len.div_ceil(1 << 20));
    let hits = (0..probes).filter(|number| holds_page_blocking(file, len / probes * number) != Some(false)).count();
    sys::evict(file, 0, 0)?;
    Ok(hits as f64 / probes as f64)
}

#[cfg(target_os = "linux")]
#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::fs::FileExt};

    use super::*;
    use crate::testing::skip;

    const LEN: u64 = 4 << 20;

    fn written() -> File {
        let mut file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        file.write_all(&vec![1; LEN as usize]).unwrap();
        file
    }

    #[test]
    fn a_written_file_is_resident_until_it_is_evicted() {
        let file = written();
        assert_eq!((resident_share(&file, LEN).unwrap(), probed_share(&file, LEN).unwrap()), (1.0, 1.0));
        assert_eq!(evict(&file, LEN).unwrap(), if sys::medium(&file) == sys::Medium::Memory { 1.0 } else { 0.0 });
        file.read_exact_at(&mut vec![0; LEN as usize], 0).unwrap();
        assert_eq!(resident_share(&file, LEN).unwrap(), 1.0);
    }

    #[test]
    fn a_user_who_may_only_read_a_file_tells_warm_from_cold() {
        let owned = written();
        let file = File::open(format!("/proc/self/fd/{}", owned.as_raw_fd())).unwrap();
        // SAFETY: the call changes only who this test's thread is to file systems. The second one reports the first.
        let is_another_user = [(); 2].map(|()| unsafe { libc::setfsuid(65534) })[1] == 65534;
        if !is_another_user || sys::medium(&file) == sys::Medium::Memory {
            return skip("needs root to become another user, and a file system on a drive");
        }
        assert_eq!(resident_pages(&file, 0..LEN).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
        assert_eq!(is_cached_blocking(&file, 0..LEN), Some(true));
        assert_eq!(sys::faults_without_reading(&file, LEN - 1), Some(true));
        sys::advise_random(&file);
        owned.sync_all().unwrap();
        sys::evict(&file, 0, 0).unwrap();
        assert_eq!(sys::faults_without_reading(&file, LEN - 1), Some(false));
        // A fast drive can finish the read that a probe starts before the probe looks again.
        assert!((0..20).any(|_| is_cached_blocking(&file, 0..LEN) == Some(false)));
    }
}
