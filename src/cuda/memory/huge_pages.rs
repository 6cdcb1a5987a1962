//! Host memory in huge pages, ready for the driver to lock.

use std::ptr::{self, NonNull};

const HUGE_PAGE: usize = 2 << 20;

/// An anonymous mapping that a forked child does not inherit.
pub struct HugePages {
    mapping: NonNull<u8>,
    mapped: usize,
}

impl HugePages {
    /// Maps `len` bytes and faults them in. It returns `None` if they are less than a huge page, or the system has no
    /// huge pages.
    pub fn new(len: usize) -> Option<Self> {
        if len < HUGE_PAGE || !cfg!(target_os = "linux") {
            return None;
        }
        // The extra page costs only address space, and leaves room to align the start.
        let mapped = len.checked_add(HUGE_PAGE)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: the mapping is new.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), mapped, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        let mapping = NonNull::new(mapping.cast()).filter(|_| mapping != libc::MAP_FAILED)?;
        let pages = Self { mapping, mapped };
        #[cfg(target_os = "linux")]
        for advice in [libc::MADV_DONTFORK, libc::MADV_HUGEPAGE, libc::MADV_POPULATE_WRITE] {
            // SAFETY: the range is within the mapping, and no advice changes its contents.
            if unsafe { libc::madvise(pages.start().as_ptr().cast(), len, advice) } != 0 {
                return None;
            }
        }
        Some(pages)
    }

    pub fn start(&self) -> NonNull<u8> {
        // SAFETY: the mapping has a huge page to spare.
        unsafe { self.mapping.add(self.mapping.align_offset(HUGE_PAGE)) }
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing uses it any more.
        unsafe { libc::munmap(self.mapping.as_ptr().cast(), self.mapped) };
    }
}
