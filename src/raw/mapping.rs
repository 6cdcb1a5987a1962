//! Finds out whether host memory is a mapping of a file, and so changes when that file is written.

use std::{fs, ops::Range};

/// Returns whether any of `addresses` may map the file with this inode. This blocks.
///
/// Device numbers are not compared, since some file systems report other ones in `/proc`.
pub(super) fn may_map(addresses: Range<usize>, inode: u64) -> bool {
    let maps_it = |line: &str| {
        let mut columns = line.split_ascii_whitespace();
        let (start, end) = columns.next()?.split_once('-')?;
        let mapped = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(mapped.start < addresses.end && addresses.start < mapped.end && columns.nth(3)?.parse() == Ok(inode))
    };
    match fs::read("/proc/self/maps") {
        Ok(maps) => String::from_utf8_lossy(&maps).lines().any(|line| maps_it(line) == Some(true)),
        Err(_) => true,
    }
}
