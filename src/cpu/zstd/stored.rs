//! A padded buffer for one compressed block, whose bit streams are read backwards.

use std::ops::Range;

use super::BLOCK_BYTES;

/// The bytes of padding before a block. They keep loads in bounds when a batch of a corrupt stream runs past the
/// block's start.
pub const PADDING: usize = 2048;

/// Holds [`PADDING`], the block, and eight more bytes. Bit positions count from the start of the padding.
#[repr(transparent)]
pub struct StoredBlock([u8; PADDING + BLOCK_BYTES + 8]);

impl StoredBlock {
    pub fn block(&self) -> &[u8] {
        &self.0[PADDING..][..BLOCK_BYTES]
    }

    /// Returns the room to copy a block into, which includes a few bytes after it.
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.0[PADDING..]
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// Returns the bit positions of the stream in these bytes of the block. The highest set bit only marks the stream's
    /// end, and is left out.
    pub fn bits(&self, bytes: Range<usize>) -> Option<Range<usize>> {
        let mark = self.block().get(bytes.clone())?.last()?.checked_ilog2()? as usize;
        Some(8 * (PADDING + bytes.start)..8 * (PADDING + bytes.end - 1) + mark)
    }

    /// Reads the `count` bits below position `end` as a number. `count` is at most 32.
    #[inline]
    pub fn below(&self, end: usize, count: u32) -> u32 {
        let start = end - count as usize;
        let window = self.0[start / 8..].first_chunk().expect("eight bytes follow the block");
        (u64::from_le_bytes(*window) >> (start % 8) & ((1 << count) - 1)) as u32
    }
}
