//! A compressed block, whose bit streams are read from their ends.

use std::ops::Range;

use super::BLOCK_BYTES;

/// Bytes before a block, so that a batch that runs off its start stays in bounds.
pub const PADDING: usize = 2048;

/// [`PADDING`], the block and eight more bytes. Bits are counted from the start of the padding.
#[repr(transparent)]
pub struct Stored([u8; PADDING + BLOCK_BYTES + 8]);

impl Stored {
    pub fn block(&self) -> &[u8] {
        &self.0[PADDING..][..BLOCK_BYTES]
    }

    /// Room for a block, and for a few bytes after it.
    pub fn room(&mut self) -> &mut [u8] {
        &mut self.0[PADDING..]
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *const u8 {
        self.0.as_ptr()
    }

    /// The bits of the stream in these bytes of the block. The highest that is set only marks its end.
    pub fn bits(&self, bytes: Range<usize>) -> Option<Range<usize>> {
        let mark = self.block().get(bytes.clone())?.last()?.checked_ilog2()? as usize;
        Some(8 * (PADDING + bytes.start)..8 * (PADDING + bytes.end - 1) + mark)
    }

    /// The number that the `count` bits before `end` make, which are at most 32.
    #[inline]
    pub fn below(&self, end: usize, count: u32) -> u32 {
        let start = end - count as usize;
        let window = self.0[start / 8..].first_chunk().expect("eight bytes follow the block");
        (u64::from_le_bytes(*window) >> (start % 8) & ((1 << count) - 1)) as u32
    }
}
