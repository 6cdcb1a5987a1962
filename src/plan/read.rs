//! A [`Read`] is a selection in which each element has been given its place in an output.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::Offsets;

/// Some elements of one stored array, and where each one goes.
#[derive(Debug, Clone)]
pub struct Read {
    /// The index of the array among the request's sources.
    pub source: u32,
    /// The index among the request's targets, each of which is an output and a conversion.
    pub target: u32,
    /// The element of the output that the first position along every axis goes to.
    pub output: i64,
    /// The entry of the normalisation table for the first position along every axis.
    pub stats: i64,
    /// The selection along each dimension of the array.
    pub axes: SmallVec<[AxisSelection; 4]>,
}

/// The indices that are taken along one dimension. Each has a *position*, which is its place in the order that the
/// caller asked for.
#[derive(Debug, Clone)]
pub struct AxisSelection {
    pub indices: Indices,
    /// The distance in output elements from one position to the next.
    pub output_step: i64,
    /// The distance in entries of the normalisation table from one position to the next.
    pub stats_step: i64,
}

/// Indices along one dimension with their positions. They are sorted so that the planner meets each chunk as few times
/// as possible.
#[derive(Debug, Clone)]
pub enum Indices {
    /// The rising indices `start + k * step`, at the positions `position + k * direction`.
    Range { start: u64, step: u64, len: u64, position: i64, direction: i8 },
    /// Pairs of an index and its position, in rising runs. The first run has every distinct index, the next has every
    /// second occurrence, and so on.
    List(Arc<[(u64, i64)]>),
}

impl Indices {
    /// `len` indices from `first` on, `step` apart.
    #[inline]
    pub fn range(first: u64, len: u64, step: i64) -> Self {
        match len {
            0 | 1 => Self::Range { start: first, step: 1, len, position: 0, direction: 1 },
            _ if step > 0 => Self::Range { start: first, step: step as u64, len, position: 0, direction: 1 },
            _ => {
                let step = step.unsigned_abs();
                Self::Range { start: first - (len - 1) * step, step, len, position: len as i64 - 1, direction: -1 }
            }
        }
    }

    /// These indices, in this order.
    pub fn list(indices: &[u64]) -> Self {
        let gap = |pair: &[u64]| pair[1] as i64 - pair[0] as i64;
        let step = indices.get(..2).map_or(1, gap);
        if step != 0 && indices.windows(2).all(|pair| gap(pair) == step) {
            return Self::range(indices.first().copied().unwrap_or(0), indices.len() as u64, step);
        }
        let mut entries: Vec<(u64, i64)> = indices.iter().copied().zip(0..).collect();
        entries.sort_unstable_by_key(|entry| entry.0);
        if entries.is_sorted_by(|a, b| a.0 < b.0) {
            return Self::List(entries.into());
        }
        let repeats = entries.chunk_by(|a, b| a.0 == b.0);
        let mut layered: Vec<(usize, &(u64, i64))> = repeats.flat_map(|same| same.iter().enumerate()).collect();
        layered.sort_by_key(|(occurrence, _)| *occurrence);
        Self::List(layered.into_iter().map(|(_, entry)| *entry).collect())
    }

    /// The indices in the order of their positions.
    pub fn in_order(&self) -> Vec<u64> {
        match *self {
            Self::Range { start, step, len, direction, .. } => {
                (0..len).map(|place| start + step * if direction > 0 { place } else { len - 1 - place }).collect()
            }
            Self::List(ref entries) => {
                let mut entries = entries.to_vec();
                entries.sort_unstable_by_key(|&(_, position)| position);
                entries.into_iter().map(|(index, _)| index).collect()
            }
        }
    }

    /// A list as ranges of neighbours, if it is a few long ones, as a slice across the seam of a grid is.
    #[inline]
    pub fn as_few_ranges(&self) -> Option<Vec<Self>> {
        const MOST_RANGES: usize = 4;
        const LEAST_MEAN_LEN: usize = 16;
        let Self::List(entries) = self else { return None };
        let runs = entries.chunk_by(|a, b| b.0 == a.0 + 1 && b.1.abs_diff(a.1) == 1);
        let range = |run: &[(u64, i64)]| {
            let direction = run.get(1).map_or(1, |next| (next.1 - run[0].1) as i8);
            Self::Range { start: run[0].0, step: 1, len: run.len() as u64, position: run[0].1, direction }
        };
        let ranges: Vec<Self> = runs.take(MOST_RANGES + 1).map(range).collect();
        (ranges.len() <= MOST_RANGES.min(entries.len() / LEAST_MEAN_LEN)).then_some(ranges)
    }

    #[inline]
    pub fn len(&self) -> u64 {
        match self {
            Self::Range { len, .. } => *len,
            Self::List(entries) => entries.len() as u64,
        }
    }

    /// The position of the entry with this `number`, where entries are counted in their sorted order.
    #[inline]
    pub(super) fn position(&self, number: u64) -> i64 {
        match *self {
            Self::Range { position, direction, .. } => position + number as i64 * i64::from(direction),
            Self::List(ref entries) => entries[number as usize].1,
        }
    }

    /// The indices that lie in `part`, counted from its start. They keep their positions.
    pub fn within(&self, part: Range<u64>) -> Self {
        match *self {
            Self::Range { start, step, len, position, direction } => {
                let before = |edge: u64| edge.saturating_sub(start).div_ceil(step).min(len);
                let skipped = before(part.start);
                let end = before(part.end);
                let start = if skipped < end { start + skipped * step - part.start } else { 0 };
                let position = position + skipped as i64 * i64::from(direction);
                Self::Range { start, step, len: end - skipped, position, direction }
            }
            Self::List(ref entries) => {
                let inside = entries.iter().filter(|(index, _)| part.contains(index));
                Self::List(inside.map(|&(index, position)| (index - part.start, position)).collect())
            }
        }
    }

    /// Splits the indices among the parts of an axis, such as joined stores. `part_of` gives the number and the range
    /// of the part that holds an index. The result has each part's number and its indices as [`Self::within`] gives
    /// them, and leaves out parts with none.
    pub fn split(&self, part_of: impl Fn(u64) -> (usize, Range<u64>)) -> SmallVec<[(usize, Self); 2]> {
        match *self {
            Self::Range { start, step, len, .. } => {
                let mut parts = SmallVec::new();
                let mut done = 0;
                while done < len {
                    let (number, span) = part_of(start + done * step);
                    let inside = self.within(span);
                    done += inside.len();
                    parts.push((number, inside));
                }
                parts
            }
            Self::List(ref entries) => {
                let mut runs = Vec::new();
                let mut rest = &entries[..];
                while let Some(&(first, _)) = rest.first() {
                    let (number, span) = part_of(first);
                    let count = rest.iter().take_while(|(index, _)| span.contains(index)).count();
                    runs.push((number, span.start, &rest[..count]));
                    rest = &rest[count..];
                }
                runs.sort_by_key(|(number, ..)| *number);
                let parts = runs.chunk_by(|a, b| a.0 == b.0).map(|runs| {
                    let (number, start, _) = runs[0];
                    let entries = runs.iter().flat_map(|(.., run)| *run);
                    (number, Self::List(entries.map(|&(index, position)| (index - start, position)).collect()))
                });
                parts.collect()
            }
        }
    }
}

impl AxisSelection {
    #[inline]
    pub fn new(indices: Indices) -> Self {
        Self { indices, output_step: 0, stats_step: 0 }
    }

    /// The offsets for moving `source` elements in the chunk and `positions` positions along this axis.
    #[inline]
    pub(super) fn offsets(&self, source: i64, positions: i64) -> Offsets {
        Offsets { source, output: positions * self.output_step, stats: positions * self.stats_step }
    }
}

impl Read {
    /// A read that fills the output in C order, from element `output` on.
    #[inline]
    pub fn dense(mut axes: SmallVec<[AxisSelection; 4]>, output: i64) -> Self {
        let mut step = 1;
        for selection in axes.iter_mut().rev() {
            selection.output_step = step;
            step = step.saturating_mul(selection.indices.len() as i64);
        }
        Self { source: 0, target: 0, output, stats: 0, axes }
    }

    pub fn is_empty(&self) -> bool {
        self.axes.iter().any(|selection| selection.indices.len() == 0)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_list_is_split_with_one_search_for_each_run_in_a_part() {
        let twice_each: Vec<u64> = (0..20_000).map(|number| number * 7919 % 10_000).collect();
        let indices = Indices::list(&twice_each);
        let searches = Cell::new(0);
        let parts = indices.split(|index| {
            searches.set(searches.get() + 1);
            ((index / 100) as usize, index / 100 * 100..index / 100 * 100 + 100)
        });
        assert_eq!((parts.len(), searches.get()), (100, 200));
        for (number, part) in parts {
            let start = number as u64 * 100;
            assert_eq!(format!("{part:?}"), format!("{:?}", indices.within(start..start + 100)));
        }
    }
}
