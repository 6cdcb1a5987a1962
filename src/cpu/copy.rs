//! The short copies that LZ decoders are made of, and cache prefetches.
//!
//! Most of the copies move whole vectors, and so read and write past their last byte.

use std::ptr;

/// A vector has this many bytes.
pub const VECTOR: usize = 16;

/// The most bytes that [`literals`] or [`matched`] touch beyond their count.
pub const OVERRUN: usize = 2 * VECTOR;

/// For each distance up to a vector, this says which byte of the source each byte of a match repeats.
static PATTERNS: Patterns = {
    let mut patterns = [[0; VECTOR]; VECTOR + 1];
    let mut index = VECTOR;
    while index < VECTOR * (VECTOR + 1) {
        patterns[index / VECTOR][index % VECTOR] = (index % VECTOR % (index / VECTOR)) as u8;
        index += 1;
    }
    Patterns(patterns)
};

#[repr(align(64))]
struct Patterns([[u8; VECTOR]; VECTOR + 1]);

/// Copies one vector.
///
/// # Safety
///
/// Both pointers must be valid for a vector.
#[inline(always)]
pub unsafe fn vector(from: *const u8, to: *mut u8) {
    // SAFETY: the caller vouches for the pointers.
    unsafe { to.cast::<[u8; VECTOR]>().write(from.cast::<[u8; VECTOR]>().read()) }
}

/// Writes the first vector of a match from `distance` bytes back. One shuffle serves for every distance, where a
/// branch on whether the match overlaps itself would often be mispredicted.
///
/// # Safety
///
/// The bytes from `distance` before `to`, which is not 0, to a vector after it must be valid. On x86-64 the CPU must
/// have SSSE3.
#[inline(always)]
pub unsafe fn match_vector(to: *mut u8, distance: usize) {
    let pattern = &PATTERNS.0[distance.min(VECTOR)];
    // SAFETY: the caller vouches for the bytes and the CPU, and a pattern is one vector long.
    unsafe {
        let from = to.sub(distance);
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::*;
            _mm_storeu_si128(
                to.cast(),
                _mm_shuffle_epi8(_mm_loadu_si128(from.cast()), _mm_loadu_si128(pattern.as_ptr().cast())),
            );
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::aarch64::*;
            vst1q_u8(to, vqtbl1q_u8(vld1q_u8(from), vld1q_u8(pattern.as_ptr())));
        }
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        to.cast::<[u8; VECTOR]>().write(pattern.map(|index| *from.add(index.into())));
    }
}

/// Copies `count` bytes between two buffers.
///
/// # Safety
///
/// Both pointers must be valid for `count + OVERRUN` bytes.
#[inline(always)]
pub unsafe fn literals(from: *const u8, to: *mut u8, count: usize) {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        if count > 16 * VECTOR {
            return ptr::copy_nonoverlapping(from, to, count);
        }
        let mut done = 0;
        loop {
            ptr::copy_nonoverlapping(from.add(done), to.add(done), OVERRUN);
            done += OVERRUN;
            if done >= count {
                return;
            }
        }
    }
}

/// Writes a match of any length.
///
/// # Safety
///
/// The conditions of [`match_vector`] apply, and `to` must be valid for `count + OVERRUN` bytes.
#[inline(always)]
pub unsafe fn matched(to: *mut u8, distance: usize, count: usize) {
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        if count > 16 * VECTOR {
            return repeat(std::slice::from_raw_parts_mut(to.sub(distance), distance + count), distance);
        }
        let mut done = 0;
        while done < count {
            match_vector(to.add(done), distance);
            match_vector(to.add(done + VECTOR), distance);
            done += 2 * VECTOR;
        }
    }
}

/// Fills `bytes` with repeats of its first `period` bytes, and touches nothing else.
#[inline]
pub fn repeat(bytes: &mut [u8], period: usize) {
    if period == 1 {
        return bytes.fill(bytes[0]);
    }
    let mut filled = period;
    while filled < bytes.len() {
        let count = filled.min(bytes.len() - filled);
        bytes.copy_within(..count, filled);
        filled += count;
    }
}

/// Prefetches the cache lines of `len` bytes that are about to be used.
#[inline(always)]
pub fn prefetch(start: *const u8, len: usize) {
    let mut line = start.map_addr(|address| address & !63);
    let end = start.wrapping_add(len);
    while line < end {
        prefetch_line(line);
        line = line.wrapping_add(64);
    }
}

/// Prefetches the cache line of one byte.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch_line(byte: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, at any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(byte.cast());
    }
}

/// Does what [`prefetch`] does, but only into the L2 cache, so that the tables in use stay in L1.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch_far(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    for line in 0..len.div_ceil(64) {
        // SAFETY: a prefetch is only a hint, at any address.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(start.wrapping_add(64 * line).cast())
        };
    }
}
