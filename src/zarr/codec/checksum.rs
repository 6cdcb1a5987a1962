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
        let Some((expected, body)) = split else {
            bail!(Corrupt, "its {} bytes are too few to hold a checksum", stored.len())
        };
        self.verify(body, *expected).map(|()| body)
    }

    /// Fails unless `expected` is the checksum of `body`, as it is stored.
    pub fn verify(self, body: &[u8], expected: [u8; 4]) -> Result<()> {
        let (name, sum) = match self {
            Self::Crc32 => ("crc32", crc32(body)),
            Self::Crc32c => ("crc32c", crc32c(body)),
            Self::Fletcher32 => ("fletcher32", fletcher32(body)),
        };
        if sum != u32::from_le_bytes(expected) {
            bail!(Corrupt, "its {} bytes do not match their {name} checksum", body.len() + expected.len());
        }
        Ok(())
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
pub fn fletcher32(bytes: &[u8]) -> u32 {
    /// The words are summed in this many columns, which the compiler turns into vectors.
    const COLUMNS: usize = 16;
    /// The most rows after which a column's weighted sum is sure to fit 32 bits.
    const ROWS: usize = 256;

    // Only zero reduces to zero. Any other multiple of 65535 reduces to 65535.
    let reduce = |sum: u64| sum.checked_sub(1).map_or(0, |less| less % 65_535 + 1);
    let (words, odd_byte) = bytes.as_chunks::<2>();
    let (rows, rest) = words.as_chunks::<COLUMNS>();
    let mut low = 0;
    let mut high = 0;
    for block in rows.chunks(ROWS) {
        let mut plain = [0u32; COLUMNS];
        let mut weighted = [0u32; COLUMNS];
        for row in block {
            for column in 0..COLUMNS {
                plain[column] += u32::from(u16::from_be_bytes(row[column]));
                weighted[column] += plain[column];
            }
        }
        high += low * (block.len() * COLUMNS) as u64;
        for (column, (plain, weighted)) in (0..).zip(plain.into_iter().zip(weighted)) {
            high += COLUMNS as u64 * u64::from(weighted) - column * u64::from(plain);
            low += u64::from(plain);
        }
        low = reduce(low);
        high = reduce(high);
    }
    for word in rest.iter().copied().chain(odd_byte.first().map(|&byte| [byte, 0])) {
        low += u64::from(u16::from_be_bytes(word));
        high += low;
    }
    (reduce(high) << 16 | reduce(low)) as u32
}
