//! Parses the header of a Zstd frame, and checks the decoded content against it.

use super::{BLOCK_BYTES, number};

const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];

pub struct FrameHeader {
    size: Option<usize>,
    /// The largest size that a block may have, stored or decoded.
    pub largest_block: usize,
    /// The size of the checksum after the last block, which is 4 or 0.
    pub checksum_bytes: usize,
}

impl FrameHeader {
    /// Removes a header from the front of `input`, and parses it.
    pub fn parse(input: &mut &[u8]) -> Option<Self> {
        *input = input.strip_prefix(&MAGIC)?;
        let descriptor = number(input, 1)?;
        let single_segment = descriptor & 0x20 != 0;
        let window = if single_segment { None } else { Some(number(input, 1)?) };
        // The decoder declines a reserved bit, a dictionary, and a window that libzstd would refuse.
        if descriptor & 0x0b != 0 || window.is_some_and(|window| window >> 3 > 20) {
            return None;
        }
        let size = match descriptor >> 6 {
            0 if !single_segment => None,
            1 => Some(number(input, 2)? + 256),
            field => Some(number(input, 1 << field)?),
        };
        let largest_block = window.map(|window| (8 + (window & 7)) << (7 + (window >> 3))).or(size)?.min(BLOCK_BYTES);
        Some(Self { size, largest_block, checksum_bytes: descriptor & 0x04 })
    }

    /// Whether `content` has the size that the header states, and matches the frame's `checksum` if there is one.
    pub fn describes(&self, content: &[u8], checksum: usize) -> bool {
        self.size.is_none_or(|size| size == content.len())
            && (self.checksum_bytes == 0 || checksum == xxhash_rust::xxh64::xxh64(content, 0) as u32 as usize)
    }
}
