//! Short-lived memory for reads and writes that go past the page cache.
//!
//! The kernel pins each page of such a request, and gives the drive a segment for each run of pages that is contiguous
//! in physical memory. In ordinary pages that is up to 256 segments a MiB, and in a huge page it is one. Most requests
//! are smaller than a huge page, so they share one, which returns to the pool with the last of them.

use std::sync::{Arc, Mutex, Weak};

use super::{
    Buffer, Region, RegionMut,
    buffer::{HUGE_PAGE, PAGE},
};
use crate::{
    error::Result,
    runtime::{PerProcess, lock},
};

static CARVER: PerProcess<Mutex<Carver>> = PerProcess::new();

/// Allocates `len` bytes that begin at a page and lie in huge pages, where the system has those. The region keeps up to
/// 2 MiB more alive.
pub fn staging(len: usize) -> Result<Region> {
    if len < HUGE_PAGE {
        return lock(CARVER.get()).carve(len);
    }
    let pages = Arc::new(Pages::new(len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len))?);
    // SAFETY: the region is the only way to the pages.
    Ok(unsafe { Region::new(pages.0.start(), len, pages) })
}

/// Does what [`staging`] does, for a single writer.
pub fn staging_mut(len: usize) -> Result<RegionMut> {
    // SAFETY: the region is new, and has no clone.
    Ok(unsafe { RegionMut::new(staging(len)?) })
}

/// Whole huge pages that a forked child does not share. An older kernel would copy a shared page for the parent's next
/// request, and those under way in it would then arrive in the child's.
struct Pages(Buffer);

impl Pages {
    fn new(len: usize) -> Result<Self> {
        let pages = Self(Buffer::new(len)?);
        pages.hide_from_children(true);
        Ok(pages)
    }

    #[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
    fn hide_from_children(&self, hide: bool) -> bool {
        #[cfg(target_os = "linux")]
        let advice = if hide { libc::MADV_WIPEONFORK } else { libc::MADV_KEEPONFORK };
        #[cfg(target_os = "linux")]
        // SAFETY: the buffer is a mapping of its own, and a child only finds zeros in it.
        return unsafe { libc::madvise(self.0.start().cast(), self.0.size(), advice) } == 0;
        #[cfg(not(target_os = "linux"))]
        true
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // The buffer may next be a tensor, which a child must see.
        if !self.hide_from_children(false) {
            std::mem::take(&mut self.0).unmap();
        }
    }
}

/// An allocator that hands out a huge page from its start to its end, and no byte twice.
#[derive(Default)]
struct Carver {
    page: Weak<Pages>,
    used: usize,
}

impl Carver {
    fn carve(&mut self, len: usize) -> Result<Region> {
        let page = match self.page.upgrade().filter(|_| self.used + len <= HUGE_PAGE) {
            Some(page) => page,
            None => {
                let page = Arc::new(Pages::new(HUGE_PAGE)?);
                *self = Self { page: Arc::downgrade(&page), used: 0 };
                page
            }
        };
        let start = page.0.start().wrapping_add(self.used);
        self.used += len.next_multiple_of(PAGE);
        // SAFETY: the bytes lie within the page, and are given to no one else while it lives.
        Ok(unsafe { Region::new(start, len, page) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regions_begin_at_a_page_and_share_no_byte() {
        let lens = [0, 1, PAGE, PAGE + 1, 260_000, HUGE_PAGE / 2, HUGE_PAGE - 1, HUGE_PAGE, HUGE_PAGE + 1];
        let regions: Vec<_> = lens.iter().cycle().take(40).map(|&len| (staging(len).unwrap(), len)).collect();
        for ((region, len), mark) in regions.iter().zip(0..) {
            assert_eq!((region.len(), region.as_ptr().addr() % PAGE), (*len, 0));
            // SAFETY: nothing else has this region.
            unsafe { region.part(0, *len) }.fill(mark);
        }
        for ((region, _), mark) in regions.iter().zip(0..) {
            // SAFETY: all writing is over.
            assert!(unsafe { region.bytes() }.iter().all(|&byte| byte == mark));
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_forked_child_shares_no_page_that_is_in_use_and_every_buffer_that_follows() {
        let seen_by_a_child = |byte: *mut u8| {
            // SAFETY: the byte is this test's, and the child only reads it and exits.
            unsafe {
                byte.write(7);
                let child = libc::fork();
                let mut status = 0;
                if child == 0 {
                    libc::_exit(byte.read_volatile().into());
                }
                assert_eq!(libc::waitpid(child, &mut status, 0), child);
                libc::WEXITSTATUS(status)
            }
        };
        // No other test has buffers of this size, so the pool gives the same one again.
        let region = staging(23 * HUGE_PAGE).unwrap();
        assert_eq!(seen_by_a_child(region.as_ptr()), 0);
        drop(region);
        assert_eq!(seen_by_a_child(Buffer::new(23 * HUGE_PAGE).unwrap().start()), 7);
    }

    #[test]
    fn small_regions_fill_one_huge_page_which_the_last_of_them_frees() {
        let mut carver = Carver::default();
        let regions: Vec<_> = (0..9).map(|_| carver.carve(HUGE_PAGE / 8).unwrap()).collect();
        let pages: Vec<_> = regions.iter().map(|region| region.as_ptr().addr() / HUGE_PAGE).collect();
        assert!(pages[..8].iter().all(|&page| page == pages[0]) && pages[8] != pages[0]);
        assert!(carver.page.upgrade().is_some());
        drop(regions);
        assert!(carver.page.upgrade().is_none());
    }
}
