//! The four-byte checksums that codecs store before or after a chunk.

use crate::error::{Result, bail};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Crc32,
    Crc32c,
    Fletcher32,
}

impl Checksum {
    /// Verifies the checksum at one end of `stored`, and returns the other bytes.
    pub fn strip(self, stored: &[u8], at_start: bool) -> Result<&[u8]> {
        let split = if at_start {
            stored.split_first_chunk()
        } else {
            stored.split_last_chunk().map(|(body, sum)| (sum, body))
        };
        let (name, sum): (_, fn(&[u8]) -> u32) = match self {
            Self::Crc32 => ("crc32", crc32),
            Self::Crc32c => ("crc32c", crc32c),
            Self::Fletcher32 => ("fletcher32", fletcher32),
        };
        match split {
            Some((expected, body)) if u32::from_le_bytes(*expected) == sum(body) => Ok(body),
            _ => bail!(Corrupt, "its {} bytes do not match their {name} checksum", stored.len()),
        }
    }
}

/// Computes the CRC32C of `bytes`, with the CPU's CRC instructions where it has them.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// Computes the CRC32 that zip and gzip use.
pub fn crc32(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iso_hdlc(bytes)
}

/// Computes HDF5's Fletcher-32, which is two ones' complement sums of big-endian words. A last odd byte is the high
/// half of a word.
fn fletcher32(bytes: &[u8]) -> u32 {
    // Only zero reduces to zero. Any other multiple of 65535 reduces to 65535.
    let reduce = |sum: u64| sum.checked_sub(1).map_or(0, |less| less % 65_535 + 1);
    let mut low = 0;
    let mut high = 0;
    // Neither sum can overflow within a block of this size.
    for block in bytes.chunks(1 << 20) {
        let (words, rest) = block.as_chunks();
        for word in words.iter().copied().chain(rest.first().map(|&byte| [byte, 0])) {
            low += u64::from(u16::from_be_bytes(word));
            high += low;
        }
        low = reduce(low);
        high = reduce(high);
    }
    (high << 16 | low) as u32
}
