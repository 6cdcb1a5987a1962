//! Asks how much of a file the page cache holds, and evicts it. Neither changes the file.

use std::{
    fs::File,
    io,
    ops::Range,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
};

use super::sys;

/// Bytes that are mapped at once, which bounds the memory that an answer takes.
const WINDOW: u64 = 1 << 30;

/// How many pages are tried where the kernel will not list them.
const PROBES: u64 = 16;

/// How many of the pages that `bytes` touch are in the page cache, and how many there are.
pub fn resident_pages(file: &File, bytes: Range<u64>) -> io::Result<(u64, u64)> {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let (mut resident, mut all, end) = (0, 0, if bytes.is_empty() { 0 } else { bytes.end });
    for start in (bytes.start - bytes.start % page..end).step_by(WINDOW as usize) {
        let bytes = (end - start).min(WINDOW) as usize;
        let mut pages = vec![0u8; bytes.div_ceil(page as usize)];
        // SAFETY: the mapping is never accessed and is gone at the end, and `pages` has a byte for each of its pages.
        unsafe {
            let map = libc::mmap(
                std::ptr::null_mut(),
                bytes,
                libc::PROT_NONE,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                start as _,
            );
            if map == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            let failure = (libc::mincore(map, bytes, pages.as_mut_ptr().cast()) != 0).then(io::Error::last_os_error);
            libc::munmap(map, bytes);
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

/// Evicts a file from the page cache, and gives the share of its first `len` bytes that it still holds.
pub fn evict(file: &File, len: u64) -> io::Result<f64> {
    sys::evict(file, 0, 0)?;
    if resident_share(file, len).is_ok_and(|share| share == 0.0) {
        return Ok(0.0);
    }
    // Pages that are yet to be written stay.
    let _ = file.sync_data();
    sys::evict(file, 0, 0)?;
    // SAFETY: `geteuid` has no preconditions.
    let (user, owner) = (unsafe { libc::geteuid() }, file.metadata()?.uid());
    match resident_share(file, len)? {
        // Linux calls every page of another user's file resident, so that one cannot spy on its reads.
        1.0 if user != 0 && user != owner && sys::medium(file) != sys::Medium::Memory => probe(file, len),
        share => Ok(share),
    }
}

/// The share of some pages that can be read without waiting. Trying brings them in, so they are evicted again.
fn probe(file: &File, len: u64) -> io::Result<f64> {
    sys::advise_random(file);
    let probes = PROBES.min(len.div_ceil(1 << 20));
    let hits = (0..probes).filter(|number| sys::read_cached(file, len / probes * number, &mut [0])).count();
    sys::evict(file, 0, 0)?;
    Ok(hits as f64 / probes as f64)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::{io::Write, os::unix::fs::FileExt};

    use super::*;

    #[test]
    fn a_written_file_is_resident_until_it_is_evicted() {
        const LEN: u64 = 4 << 20;
        let mut file = tempfile::tempfile_in(env!("CARGO_MANIFEST_DIR")).unwrap();
        file.write_all(&vec![1; LEN as usize]).unwrap();
        assert_eq!((resident_share(&file, LEN).unwrap(), probe(&file, LEN).unwrap()), (1.0, 1.0));
        assert_eq!(evict(&file, LEN).unwrap(), if sys::medium(&file) == sys::Medium::Memory { 1.0 } else { 0.0 });
        file.read_exact_at(&mut vec![0; LEN as usize], 0).unwrap();
        assert_eq!(resident_share(&file, LEN).unwrap(), 1.0);
    }
}
