//! Short-lived memory for reads and writes that go past the page cache.
//!
//! The kernel pins each page of such a request, and gives the drive a segment for each run of pages that is contiguous
//! in physical memory. In ordinary pages that is up to 256 segments a MiB, and in a huge page it is one. Most requests
//! are smaller than a huge page, so they share one, which returns to the pool with the last of them.

use std::sync::{Arc, Mutex, Weak};

use super::{
    Buffer, Region,
    buffer::{HUGE_PAGE, PAGE},
};
use crate::{
    error::Result,
    runtime::{PerProcess, lock},
};

static CARVER: PerProcess<Mutex<Carver>> = PerProcess::new();

/// `len` bytes that begin at a page and lie in huge pages, where the system has those. Keeping them keeps up to 2 MiB
/// more.
pub fn staging(len: usize) -> Result<Region> {
    match len {
        _ if len <= PAGE => Ok(Buffer::new(PAGE)?.into_region().slice(0..len)),
        ..HUGE_PAGE => lock(CARVER.get()).carve(len),
        _ => Ok(Buffer::new(len.checked_next_multiple_of(HUGE_PAGE).unwrap_or(len))?.into_region().slice(0..len)),
    }
}

/// Hands out a huge page from its start to its end, and no byte twice.
#[derive(Default)]
struct Carver {
    page: Weak<Buffer>,
    used: usize,
}

impl Carver {
    fn carve(&mut self, len: usize) -> Result<Region> {
        let page = match self.page.upgrade().filter(|_| self.used + len <= HUGE_PAGE) {
            Some(page) => page,
            None => {
                let page = Arc::new(Buffer::new(HUGE_PAGE)?);
                *self = Self { page: Arc::downgrade(&page), used: 0 };
                page
            }
        };
        let start = page.start().wrapping_add(self.used);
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
