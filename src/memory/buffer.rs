//! Host buffers, reused from one read to the next.
//!
//! Fresh memory costs a page fault and the zeroing of each page, which is slower than decoding into it. So freed
//! buffers are kept for a while, and large ones use huge pages.

use std::{
    alloc::{self, Layout},
    collections::BTreeMap,
    ops::{Deref, DerefMut},
    ptr::{self, NonNull},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use super::{Region, RegionMut};
use crate::{
    error::{Result, error},
    runtime::{PerProcess, is_exiting, lock},
};

/// The alignment of a buffer of a page or more, which is what O_DIRECT needs.
pub(super) const PAGE: usize = 4096;

/// The alignment of a smaller buffer, which is what DLPack asks for.
const LINE: usize = 256;

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// From this size on a buffer is mapped, so that freeing it returns it to the system.
const MAPPED: usize = 128 << 10;

/// This many idle bytes are kept however long they go unused.
const SLACK: usize = 16 << 20;

/// Idle bytes beyond [`SLACK`] are kept for this long, which is longer than a slow training step.
const KEEP: Duration = Duration::from_secs(30);

static POOL: PerProcess<Mutex<BufferPool>> = PerProcess::new();

/// A pooled host buffer. Its bytes are initialised, but their values are unspecified.
#[derive(Default)]
pub struct Buffer {
    block: Option<HostBlock>,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        let refused = || error!(OutOfMemory, "cannot allocate {len} bytes of host memory");
        let capacity = size_class(len).ok_or_else(refused)?;
        let taken = lock(POOL.get()).take(capacity);
        let block = taken.or_else(|evicted| {
            drop(evicted);
            let retry = || {
                drop(lock(POOL.get()).evict(0, |_| true));
                HostBlock::new(capacity)
            };
            HostBlock::new(capacity).or_else(retry).ok_or_else(refused)
        })?;
        Ok(Self { block: Some(block), len })
    }

    pub fn from_slice(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::new(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Returns the address of the first byte. Unlike a pointer from the slice, this one may be written through.
    pub fn start(&self) -> *mut u8 {
        self.block.as_ref().map_or(NonNull::dangling(), |block| block.start).as_ptr()
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// Frees the memory, and does not keep it for another buffer.
    pub(super) fn unmap(mut self) {
        self.block = None;
    }

    pub fn into_region(self) -> Region {
        // SAFETY: the region owns the buffer, and so is the only way to it.
        unsafe { Region::new(self.start(), self.len, Arc::new(self)) }
    }

    pub fn into_region_mut(self) -> RegionMut {
        // SAFETY: the region is new, and has no clone.
        unsafe { RegionMut::new(self.into_region()) }
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Returns the first `len` bytes, whose values are unspecified. A buffer that is too small is replaced by a larger
    /// one.
    pub fn first(&mut self, len: usize) -> Result<&mut [u8]> {
        if len > self.len {
            *self = Self::default();
            *self = Self::new(size_class(len).unwrap_or(len))?;
        }
        Ok(&mut self[..len])
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block holds at least `len` initialised bytes.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the buffer owns its block.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match self.block.take() {
            Some(block) if is_exiting() => std::mem::forget(block),
            Some(block) => BufferPool::put(block),
            None => {}
        }
    }
}

/// Returns the capacity for `len` bytes. There are 16 capacities to each doubling, so that similar sizes share buffers.
fn size_class(len: usize) -> Option<usize> {
    // A mapping is whole pages, which are 64 KiB on some systems.
    let least = if len < PAGE {
        LINE
    } else if len <= MAPPED {
        PAGE
    } else {
        64 << 10
    };
    len.max(1).checked_next_multiple_of((len.checked_next_power_of_two()? / 32).clamp(least, HUGE_PAGE))
}

#[derive(Default)]
struct BufferPool {
    /// The idle blocks by capacity, with when each was freed. The block that was freed last is at the end of its list.
    idle: BTreeMap<usize, Vec<(HostBlock, Instant)>>,
    idle_bytes: usize,
    has_sweeper: bool,
}

impl BufferPool {
    /// Takes an idle block that fits. If there is none, the error holds idle blocks to free in exchange for the new
    /// one, so that the pool adds no more than [`SLACK`] to the most that was ever in use.
    fn take(&mut self, capacity: usize) -> Result<HostBlock, Vec<HostBlock>> {
        let mut fitting = self.idle.range_mut(capacity..=capacity.saturating_add(capacity / 4));
        match fitting.find_map(|(_, blocks)| blocks.pop()) {
            Some((block, _)) => {
                self.idle_bytes -= block.capacity;
                Ok(block)
            }
            None => Err(self.evict(self.idle_bytes.saturating_sub(capacity).max(SLACK), |_| true)),
        }
    }

    fn put(block: HostBlock) {
        let mut pool = lock(POOL.get());
        pool.idle_bytes += block.capacity;
        pool.idle.entry(block.capacity).or_default().push((block, Instant::now()));
        if pool.idle_bytes > SLACK && !pool.has_sweeper {
            pool.has_sweeper = thread::Builder::new().name("zarrdirect-mem".into()).spawn(Self::sweep).is_ok();
        }
    }

    /// Removes the blocks that have been idle longest, while more than `keep` bytes are idle and `old` agrees.
    fn evict(&mut self, keep: usize, old: impl Fn(Instant) -> bool) -> Vec<HostBlock> {
        let mut evicted = Vec::new();
        while self.idle_bytes > keep
            && let Some(blocks) =
                self.idle.values_mut().filter(|blocks| !blocks.is_empty()).min_by_key(|blocks| blocks[0].1)
            && old(blocks[0].1)
        {
            self.idle_bytes -= blocks[0].0.capacity;
            evicted.push(blocks.remove(0).0);
        }
        evicted
    }

    fn sweep() {
        loop {
            thread::sleep(KEEP / 4);
            let mut pool = lock(POOL.get());
            let evicted = pool.evict(SLACK, |freed| freed.elapsed() >= KEEP);
            pool.idle.retain(|_, blocks| !blocks.is_empty());
            pool.has_sweeper = pool.idle_bytes > SLACK;
            let again = pool.has_sweeper;
            drop(pool);
            drop(evicted);
            if !again {
                return;
            }
        }
    }
}

/// An allocation, zeroed when it is made.
struct HostBlock {
    start: NonNull<u8>,
    capacity: usize,
}

// SAFETY: a block is plain bytes with one owner.
unsafe impl Send for HostBlock {}
// SAFETY: as above.
unsafe impl Sync for HostBlock {}

impl HostBlock {
    fn layout(capacity: usize) -> Layout {
        Layout::from_size_align(capacity, if capacity < PAGE { LINE } else { PAGE }).expect("the block is small")
    }

    fn new(capacity: usize) -> Option<Self> {
        let start = match capacity {
            // SAFETY: no size class is 0.
            ..MAPPED => unsafe { alloc::alloc_zeroed(Self::layout(capacity)) },
            _ => map(capacity)?,
        };
        Some(Self { start: NonNull::new(start)?, capacity })
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: the block is freed in the way that it was made, and nothing refers to it.
        unsafe {
            if self.capacity < MAPPED {
                alloc::dealloc(self.start.as_ptr(), Self::layout(self.capacity));
            } else {
                libc::munmap(self.start.as_ptr().cast(), self.capacity);
            }
        }
    }
}

/// Maps `len` bytes. A mapping that can hold a huge page starts at the boundary of one.
fn map(len: usize) -> Option<*mut u8> {
    let huge = len >= HUGE_PAGE;
    let spare = if huge { HUGE_PAGE } else { 0 };
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping touches no existing memory, and only its unused ends are unmapped.
    unsafe {
        let mapped = libc::mmap(ptr::null_mut(), len.checked_add(spare)?, protection, flags, -1, 0);
        if mapped == libc::MAP_FAILED {
            return None;
        }
        if !huge {
            return Some(mapped.cast());
        }
        let head = mapped.addr().next_multiple_of(HUGE_PAGE) - mapped.addr();
        let start = mapped.byte_add(head);
        libc::munmap(mapped, head);
        libc::munmap(start.byte_add(len), spare - head);
        #[cfg(target_os = "linux")]
        libc::madvise(start, len, libc::MADV_HUGEPAGE);
        Some(start.cast())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_for_dlpack_and_direct_reads() {
        for (len, alignment) in [(0, LINE), (1, LINE), (PAGE, PAGE), (MAPPED + 1, PAGE), (3 * HUGE_PAGE + 5, HUGE_PAGE)]
        {
            let mut buffer = Buffer::new(len).unwrap();
            buffer.fill(1);
            assert_eq!((buffer.len(), buffer.start().addr() % alignment), (len, 0));
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for len in [1 << 60, usize::MAX] {
            assert_eq!(Buffer::new(len).err().map(|error| error.kind()), Some(crate::ErrorKind::OutOfMemory));
        }
    }

    #[test]
    fn a_new_size_displaces_idle_blocks_but_a_known_one_reuses_them() {
        let mut pool = BufferPool::default();
        for _ in 0..4 {
            pool.idle.entry(SLACK).or_default().push((HostBlock::new(SLACK).unwrap(), Instant::now()));
            pool.idle_bytes += SLACK;
        }
        assert!(pool.take(SLACK - PAGE).is_ok());
        assert_eq!(pool.take(8 * SLACK).err().map(|evicted| evicted.len()), Some(2));
    }
}
