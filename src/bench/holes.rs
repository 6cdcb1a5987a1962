//! Finds the parts of a file that storage holds. The rest are holes, which read as zeros at memory's speed.

use std::{fs::File, ops::Range};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};

/// Lists the ranges within the first `len` bytes that are not holes, until they add up to `most` bytes.
pub fn data_ranges(file: &File, len: u64, mut most: u64) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    let mut position = 0;
    while position < len && most > 0 {
        let start = match seek(file, SeekFrom::Data(position)) {
            Ok(start) if start < len => start.max(position),
            // A file system that cannot tell is taken to hold everything.
            Err(cause) if cause != Errno::NXIO => position,
            _ => break,
        };
        let hole = seek(file, SeekFrom::Hole(start)).ok().filter(|&hole| hole > start);
        position = hole.unwrap_or(len).min(len).min(start.saturating_add(most));
        most -= position - start;
        ranges.push(start..position);
    }
    ranges
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const UNIT: u64 = 2 << 20;

    #[test]
    fn only_written_ranges_count_towards_the_limit() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(9 * UNIT).unwrap();
        assert_eq!(data_ranges(&file, 9 * UNIT, u64::MAX), []);
        for start in [2 * UNIT, 6 * UNIT] {
            file.write_all_at(&vec![1; UNIT as usize], start).unwrap();
        }
        assert_eq!(data_ranges(&file, 9 * UNIT, u64::MAX), [2 * UNIT..3 * UNIT, 6 * UNIT..7 * UNIT]);
        assert_eq!(data_ranges(&file, 9 * UNIT, UNIT + 5), [2 * UNIT..3 * UNIT, 6 * UNIT..6 * UNIT + 5]);
    }
}
