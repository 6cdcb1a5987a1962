//! Keeps the kernel's copy out of its slow case.
//!
//! On AMD's Zen 3 and Zen 4 it runs at a quarter of its speed if, within a page, the destination lies just after the
//! source. That is the usual case for NumPy, whose large arrays begin 16 bytes into a page.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const PAGE: usize = 4096;

/// The copy is slow for a distance below this.
const SLOW_DISTANCE: usize = 32;

/// A shorter read loses less than another system call costs.
const LEAST_BYTES: usize = 8 << 10;

/// Each part is read this far beyond its place, and moved back while it is in the core's cache.
const DETOUR: usize = 256;
const PART_BYTES: usize = 128 << 10;

/// Whether a read from `offset` of a file into this memory would be slow.
#[inline]
pub fn is_slow(offset: u64, into: &[u8]) -> bool {
    let distance = into.as_ptr().addr().wrapping_sub(offset as usize) % PAGE;
    into.len() >= LEAST_BYTES && (1..SLOW_DISTANCE).contains(&distance) && is_affected()
}

/// Fills `into` from `offset` by calls of `read` that are not slow, and says whether each of them did its part.
pub fn read_by_detour(mut offset: u64, mut into: &mut [u8], mut read: impl FnMut(u64, &mut [u8]) -> bool) -> bool {
    while into.len() > DETOUR {
        let len = (into.len() - DETOUR).min(PART_BYTES);
        if !read(offset, &mut into[DETOUR..DETOUR + len]) {
            return false;
        }
        into.copy_within(DETOUR..DETOUR + len, 0);
        (offset, into) = (offset + len as u64, &mut into[len..]);
    }
    read(offset, into)
}

fn is_affected() -> bool {
    // Asking the CPU leaves a virtual machine. Unlike a lock, an atomic is safe across a fork.
    static FAMILY: AtomicU8 = AtomicU8::new(0);
    if FAMILY.load(Relaxed) == 0 {
        FAMILY.store(amd_family().unwrap_or(u8::MAX), Relaxed);
    }
    FAMILY.load(Relaxed) == 0x19
}

fn amd_family() -> Option<u8> {
    #[cfg(target_arch = "x86_64")]
    {
        let [vendor, version] = [0, 1].map(std::arch::x86_64::__cpuid);
        (vendor.ebx.to_le_bytes() == *b"Auth").then(|| ((version.eax >> 8 & 0xf) + (version.eax >> 20 & 0xff)) as u8)
    }
    #[cfg(not(target_arch = "x86_64"))]
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_detour_gives_the_same_bytes_without_a_slow_read_and_stops_at_a_failure() {
        let file: Vec<u8> = (0..3 * PART_BYTES).map(|index| (index ^ index >> 8 ^ index >> 16) as u8).collect();
        let mut memory = vec![0; file.len() + 2 * PAGE];
        let start = memory.as_ptr().align_offset(PAGE) + 5 + 16;
        for len in [0, DETOUR, DETOUR + 1, LEAST_BYTES, PART_BYTES + DETOUR, file.len() - 5, file.len()] {
            let into = &mut memory[start..start + len];
            into.fill(0);
            let is_done = read_by_detour(5, into, |offset, part| {
                assert!(part.len() <= DETOUR || (part.as_ptr().addr() - offset as usize) % PAGE >= SLOW_DISTANCE);
                file.get(offset as usize..offset as usize + part.len())
                    .map(|bytes| part.copy_from_slice(bytes))
                    .is_some()
            });
            assert!(is_done.then_some(&*into) == file.get(5..5 + len), "{len}");
        }
    }
}
