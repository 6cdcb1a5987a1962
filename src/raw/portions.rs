//! Cuts a transfer into the portions that its tasks take.

use std::{collections::VecDeque, ops::Range};

use smallvec::SmallVec;

/// The most ranges of one portion. They are all in flight at once.
const MOST_RANGES: usize = 32;

/// A run of bytes in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FileRange {
    /// The offset of the first byte.
    pub offset: u64,
    /// The number of bytes.
    pub len: usize,
}

impl FileRange {
    pub(super) fn end(&self) -> u64 {
        self.offset + self.len as u64
    }
}

/// Ranges of a file that lie end to end in one part of memory.
#[derive(Debug)]
pub struct Portion {
    pub memory: Range<usize>,
    pub ranges: SmallVec<[FileRange; 1]>,
}

impl Portion {
    /// Lists each range with its place in memory, counted from the start of the portion.
    pub fn places(&self) -> impl Iterator<Item = (FileRange, Range<usize>)> {
        self.ranges.iter().scan(0, |end, &range| {
            *end += range.len;
            Some((range, *end - range.len..*end))
        })
    }
}

/// Yields portions of at most `bytes` each. Ranges that are adjacent in the file are joined. A longer range is cut at
/// the file's multiples of `bytes`, so that its inner parts are aligned for direct I/O wherever it starts.
pub struct Portions {
    ranges: VecDeque<FileRange>,
    bytes: usize,
    done: usize,
}

impl Portions {
    pub fn new(mut ranges: Vec<FileRange>, bytes: usize) -> Self {
        ranges.retain(|range| range.len > 0);
        Self { ranges: ranges.into(), bytes, done: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }
}

impl Iterator for Portions {
    type Item = Portion;

    fn next(&mut self) -> Option<Portion> {
        let start = self.done;
        let mut ranges = SmallVec::<[FileRange; 1]>::new();
        while ranges.len() < MOST_RANGES
            && let Some(rest) = self.ranges.front_mut()
        {
            let to_border = self.bytes - (rest.offset % self.bytes as u64) as usize;
            let len = if rest.len <= self.bytes { rest.len } else { to_border };
            if self.done - start + len > self.bytes {
                break;
            }
            match ranges.last_mut() {
                Some(last) if last.end() == rest.offset => last.len += len,
                _ => ranges.push(FileRange { offset: rest.offset, len }),
            }
            self.done += len;
            *rest = FileRange { offset: rest.offset + len as u64, len: rest.len - len };
            self.ranges.pop_front_if(|rest| rest.len == 0);
        }
        (self.done > start).then_some(Portion { memory: start..self.done, ranges })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn portions_put_each_byte_in_its_place_once(ranges in vec((0..60u64, 0..40usize), 0..80), bytes in 1..2000usize) {
            let ranges: Vec<FileRange> = ranges.into_iter().map(|(offset, len)| FileRange { offset, len }).collect();
            let expected: Vec<u64> = ranges.iter().flat_map(|range| range.offset..range.end()).collect();
            let mut placed = Vec::new();
            for portion in Portions::new(ranges, bytes) {
                prop_assert!(portion.memory.len() <= bytes && portion.ranges.len() <= MOST_RANGES);
                for (range, place) in portion.places() {
                    prop_assert_eq!(portion.memory.start + place.start, placed.len());
                    placed.extend(range.offset..range.end());
                }
                prop_assert_eq!(portion.memory.end, placed.len());
            }
            prop_assert_eq!(placed, expected);
        }
    }

    #[test]
    fn a_long_range_is_cut_at_multiples_of_the_portion_size() {
        let portions = Portions::new(vec![FileRange { offset: 7, len: 30 }], 10);
        assert_eq!(portions.map(|portion| portion.ranges[0].offset).collect::<Vec<_>>(), [7, 10, 20, 30]);
    }
}
