//! Long lists of numbers that are held as ranges, and the cutting of a dimension into cells.

use std::ops::{Add, Range};

use serde::{Deserialize, Serialize};

/// A list of numbers. It takes memory only where a number does not follow the one before.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ranges {
    /// Each range is paired with the count of numbers before it. No range is empty.
    parts: Vec<(Range<u64>, u64)>,
    len: u64,
}

impl Ranges {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// The number at `place`.
    #[inline]
    pub fn at(&self, place: u64) -> u64 {
        self.from(place).start
    }

    /// The number at `place`, and those that follow it without a gap.
    #[inline]
    pub fn from(&self, place: u64) -> Range<u64> {
        let (range, before) = &self.parts[self.parts.partition_point(|(_, before)| *before <= place) - 1];
        range.start + (place - before)..range.end
    }

    /// The numbers at these places.
    pub fn slice(&self, mut places: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let range = (!places.is_empty()).then(|| self.from(places.start))?;
            let len = (range.end - range.start).min(places.end - places.start);
            places.start += len;
            Some(range.start..range.start + len)
        })
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut list = Self::default();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            let len = range.end - range.start;
            match list.parts.last_mut() {
                Some((last, _)) if last.end == range.start => last.end = range.end,
                _ => list.parts.push((range, list.len)),
            }
            list.len = list.len.saturating_add(len);
        }
        list
    }
}

/// The fewest ranges, in rising order, that hold each number of `ranges`.
pub fn union<T: Ord + Copy + Default + Add<Output = T>>(ranges: impl IntoIterator<Item = Range<T>>) -> Vec<Range<T>> {
    crate::plan::merged(ranges, T::default())
}

/// Whether a number is in one of these ranges, which rise and do not overlap.
pub fn holds(ranges: &[Range<u64>], number: u64) -> bool {
    ranges.get(ranges.partition_point(|range| range.end <= number)).is_some_and(|range| range.start <= number)
}

/// The numbers below `end` that are in none of these ranges.
pub fn complement(ranges: impl IntoIterator<Item = Range<u64>>, end: u64) -> impl Iterator<Item = Range<u64>> {
    let mut start = 0;
    let ranges = union(ranges).into_iter().chain(std::iter::once(end..end));
    ranges.map(move |range| std::mem::replace(&mut start, range.end)..range.start).filter(|gap| !gap.is_empty())
}

/// Section `number` of `0..len`, cut into `count` sections. The first are longer by one where they cannot all be equal.
pub fn section(len: u64, count: u64, number: u64) -> Range<u64> {
    let start = |number: u64| number * (len / count) + number.min(len % count);
    start(number)..start(number + 1)
}

/// The number of the [`section`] that holds `index`.
pub fn section_number(len: u64, count: u64, index: u64) -> u64 {
    let short = len / count;
    let longer = len % count;
    if index < longer * (short + 1) { index / (short + 1) } else { (index - longer) / short }
}

/// The [`section`] that holds `index`.
pub fn section_of(len: u64, count: u64, index: u64) -> Range<u64> {
    section(len, count, section_number(len, count, index))
}

/// A dimension cut into cells. It lists the start of each *section* and the length of the cells in it, and the last
/// section has no end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AxisTiling(Vec<(u64, u64)>);

impl AxisTiling {
    /// Makes a tiling of sections, of which the first must start at 0 and none may have cells of length 0. Where several
    /// have the same start, the last one counts.
    pub fn new(sections: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut kept: Vec<(u64, u64)> = Vec::new();
        for (start, length) in sections {
            kept.pop_if(|last| last.0 == start);
            if !kept.last().is_some_and(|last| last.1 == length && (start - last.0).is_multiple_of(length)) {
                kept.push((start, length));
            }
        }
        Self(kept)
    }

    /// Whether a deserialised tiling keeps the rules of [`Self::new`].
    pub fn is_valid(&self) -> bool {
        self.0.first().is_some_and(|first| first.0 == 0)
            && self.0.is_sorted_by(|a, b| a.0 < b.0)
            && self.0.iter().all(|section| (1..=i64::MAX as u64).contains(&section.1))
    }

    /// The length of the cells at `index`, and the indices that their section spans.
    #[inline]
    pub fn section(&self, index: u64) -> (u64, Range<u64>) {
        let next = self.0.partition_point(|section| section.0 <= index);
        let (start, length) = self.0[next - 1];
        (length, start..self.0.get(next).map_or(u64::MAX, |section| section.0))
    }

    /// The cell that holds `index`.
    #[inline]
    pub fn cell(&self, index: u64) -> Range<u64> {
        let (length, section) = self.section(index);
        let start = index - (index - section.start) % length;
        start..section.end.min(start + length)
    }

    /// The length of the longest cell.
    pub fn longest(&self) -> u64 {
        self.0.iter().map(|section| section.1).max().unwrap_or(1)
    }

    /// How many cells hold any of these rising, separate ranges.
    pub fn count(&self, ranges: impl IntoIterator<Item = Range<u64>>) -> u64 {
        let mut count = 0;
        let mut counted_to = 0;
        for range in ranges {
            while counted_to.max(range.start) < range.end {
                let first = self.cell(counted_to.max(range.start)).start;
                let (length, section) = self.section(first);
                counted_to = self.cell(range.end.min(section.end) - 1).end;
                count += (counted_to - first).div_ceil(length);
            }
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn ranges_act_as_the_list_of_their_numbers(parts in vec((0..40u64, 0..6u64), 0..8), a in 0..30u64, b in 0..30u64) {
            let ranges: Ranges = parts.iter().map(|&(start, len)| start..start + len).collect();
            let list: Vec<u64> = parts.iter().flat_map(|&(start, len)| start..start + len).collect();
            let start = a.min(b).min(ranges.len());
            let end = a.max(b).min(ranges.len());
            prop_assert_eq!(ranges.slice(start..end).flatten().collect::<Vec<_>>(), &list[start as usize..end as usize]);
        }

        #[test]
        fn cells_are_counted_once(sections in vec((0..12u64, 1..6u64), 1..5), parts in vec((0..50u64, 0..14u64), 0..6)) {
            let starts = sections.iter().scan(0, |start, &(len, step)| Some((std::mem::replace(start, *start + len), step)));
            let tiling = AxisTiling::new(starts);
            let ranges = union(parts.iter().map(|&(start, len)| start..start + len));
            let cells: BTreeSet<u64> = ranges.iter().cloned().flatten().map(|index| tiling.cell(index).start).collect();
            prop_assert!(tiling.is_valid());
            prop_assert_eq!(tiling.count(ranges), cells.len() as u64);
        }
    }
}
