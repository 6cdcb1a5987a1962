//! Merges ranges that overlap or lie close together.

use std::ops::{Add, Range};

/// The fewest ranges, in rising order, that cover `ranges` and bridge only gaps of up to `gap`.
pub fn merged<T: Ord + Copy + Add<Output = T>>(ranges: impl IntoIterator<Item = Range<T>>, gap: T) -> Vec<Range<T>> {
    let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end + gap;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
    ranges
}
