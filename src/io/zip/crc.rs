//! The CRC-32 check of an uncompressed zip member that is read whole, whether at once or in parts.
//!
//! A member that is read only in part is not checked, since that would take reading the rest.

use std::{ops::Range, sync::Mutex};

use flate2::Crc;

use crate::{runtime::lock, zarr::codec::crc32};

/// A read of fewer bytes than this is counted but not summed, so that scattered rows and Blosc tables cost nothing
/// more.
const SUMMED_BYTES: usize = 64 << 10;

/// A member counts as read whole if at most one in so many bytes is unread, since its index or table may have been
/// cached.
const UNREAD_SHARE: u64 = 8;

/// The checksums of the reads of one opening of a member.
pub struct CrcCheck {
    len: u64,
    expected: u32,
    reads: Mutex<Reads>,
}

#[derive(Default)]
struct Reads {
    bytes: u64,
    sums: Vec<(Range<u64>, Crc)>,
}

/// A range of the member, with its checksum if that is known.
pub type CrcPart = (Range<u64>, Option<Crc>);

impl CrcCheck {
    pub fn new(len: u64, expected: u32) -> Self {
        Self { len, expected, reads: Mutex::default() }
    }

    /// Records that `bytes` were read from `offset` on. Returns false if they are the whole member and do not match.
    pub fn note(&self, offset: u64, bytes: &[u8]) -> bool {
        if bytes.len() as u64 == self.len {
            return crc32(bytes) == self.expected;
        }
        let sum = (bytes.len() >= SUMMED_BYTES).then(|| (offset..offset + bytes.len() as u64, sum(bytes)));
        let mut reads = lock(&self.reads);
        reads.bytes += bytes.len() as u64;
        reads.sums.extend(sum);
        true
    }

    /// Returns the whole member as consecutive parts, if it has been read whole in parts since the last call.
    pub fn take_parts(&self) -> Option<Vec<CrcPart>> {
        let Reads { bytes, mut sums } = std::mem::take(&mut *lock(&self.reads));
        if bytes == 0 || bytes < self.len - self.len / UNREAD_SHARE {
            return None;
        }
        sums.sort_by_key(|(range, _)| range.start);
        let mut parts = Vec::new();
        let mut end = 0;
        for (range, sum) in sums {
            if range.start >= end {
                parts.push((end..range.start, None));
                end = range.end;
                parts.push((range, Some(sum)));
            }
        }
        parts.push((end..self.len, None));
        Some(parts)
    }

    pub fn matches(&self, whole: &Crc) -> bool {
        whole.sum() == self.expected
    }
}

fn sum(bytes: &[u8]) -> Crc {
    let mut sum = Crc::new();
    sum.update(bytes);
    sum
}
