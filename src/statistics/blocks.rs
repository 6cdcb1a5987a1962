//! Cuts a selection into blocks of whole chunks, each of which is read and summarised on its own. Nothing here does
//! I/O.

use std::ops::Range;

use crate::plan::{AxisSelection, Indices, Read};

/// Small chunks are gathered into blocks of about this many elements, which still fit a core's cache.
const BLOCK_ELEMENTS: u64 = 1 << 18;

/// A block has at least this many values for each of its results, up to [`LARGE_BLOCK_ELEMENTS`]. Merging a result
/// costs as much as summarising that many.
const VALUES_PER_RESULT: u64 = 32;
const LARGE_BLOCK_ELEMENTS: u64 = 1 << 24;

/// A block with at least this many values for each result has those values next to one another.
const LONG_ROW: u64 = 128;

/// The positions that are taken along one axis of an array.
pub struct Taken {
    /// The positions in rising order, each with its place in the selection. `None` takes the whole axis.
    pub listed: Option<Vec<(u64, u64)>>,
    pub len: u64,
    /// For a dimension that is kept, the distance between its neighbours in the table of results.
    pub stride: Option<u64>,
}

impl Taken {
    /// Returns how many of the positions lie before this one.
    fn rank(&self, position: u64) -> u64 {
        self.listed.as_ref().map_or(position, |listed| listed.partition_point(|(own, _)| *own < position) as u64)
    }

    /// Returns the position of this rank, and its place in the selection.
    fn entry(&self, rank: u64) -> (u64, u64) {
        self.listed.as_ref().map_or((rank, rank), |listed| listed[rank as usize])
    }

    /// Returns the ranks of the positions in each cell of `span` positions, within `extent`. Empty cells are left out.
    fn cells(&self, extent: &Range<u64>, span: u64) -> Vec<Range<u64>> {
        let mut cells = Vec::new();
        let mut rank = self.rank(extent.start);
        while rank < self.rank(extent.end) {
            let cell = (self.entry(rank).0 - extent.start) / span;
            let end = self.rank(extent.end.min(extent.start + (cell + 1) * span));
            cells.push(rank..end);
            rank = end;
        }
        cells
    }
}

/// A box of the selection, as a range of ranks along each axis.
pub struct Block<'a> {
    taken: &'a [Taken],
    ranks: Vec<Range<u64>>,
}

/// Returns the blocks of one store, which covers these `extents` of the array with `chunks` of this shape. A chunk of
/// more than `most_elements` is split.
pub fn blocks<'a>(
    taken: &'a [Taken],
    extents: &[Range<u64>],
    chunks: &[u64],
    most_elements: u64,
) -> impl Iterator<Item = Block<'a>> + use<'a> {
    let spans = spans(taken, extents, chunks, most_elements);
    let cells: Vec<_> =
        taken.iter().zip(extents).zip(spans).map(|((own, extent), span)| own.cells(extent, span)).collect();
    (0..product(cells.iter().map(|cells| cells.len() as u64))).map(move |mut number| {
        let mut ranks = vec![0..0; cells.len()];
        for (range, cells) in ranks.iter_mut().zip(&cells).rev() {
            *range = cells[(number % cells.len() as u64) as usize].clone();
            number /= cells.len() as u64;
        }
        Block { taken, ranks }
    })
}

/// Returns how many positions of the array a block spans along each axis.
fn spans(taken: &[Taken], extents: &[Range<u64>], chunks: &[u64], most_elements: u64) -> Vec<u64> {
    let axes = 0..taken.len();
    let length = |axis: usize| (extents[axis].end - extents[axis].start).max(1);
    let count = |spans: &[u64], axis: usize| spans[axis].min(length(axis)).min(taken[axis].len).max(1);
    let elements = |spans: &[u64]| product(axes.clone().map(|axis| count(spans, axis)));
    let (kept, reduced): (Vec<usize>, Vec<usize>) = axes.clone().rev().partition(|&axis| taken[axis].stride.is_some());
    let grow = |spans: &mut [u64], along: &[usize], target: u64| {
        for &axis in along {
            spans[axis] *= (target / elements(spans)).clamp(1, length(axis).div_ceil(spans[axis]));
        }
    };
    let mut spans: Vec<u64> = chunks.iter().map(|&chunk| chunk.max(1)).collect();
    for axis in axes.clone() {
        while elements(&spans) > most_elements && spans[axis] > 1 {
            spans[axis] = spans[axis].div_ceil(2);
        }
    }
    let results = product(kept.iter().map(|&axis| count(&spans, axis)));
    grow(&mut spans, &reduced, results.saturating_mul(VALUES_PER_RESULT).clamp(BLOCK_ELEMENTS, LARGE_BLOCK_ELEMENTS));
    grow(&mut spans, &kept, BLOCK_ELEMENTS);
    spans
}

fn product(factors: impl Iterator<Item = u64>) -> u64 {
    factors.fold(1, u64::saturating_mul)
}

impl Block<'_> {
    fn lengths(&self) -> impl Iterator<Item = (&Taken, u64)> {
        self.taken.iter().zip(self.ranks.iter().map(|ranks| ranks.end - ranks.start))
    }

    pub fn elements(&self) -> u64 {
        product(self.lengths().map(|(_, length)| length))
    }

    /// Returns how many results the block adds to.
    pub fn results(&self) -> u64 {
        product(self.lengths().filter(|(taken, _)| taken.stride.is_some()).map(|(_, length)| length))
    }

    /// Returns whether [`Self::read`] gives a row for each result. Otherwise it gives a column for each.
    pub fn is_by_rows(&self) -> bool {
        self.elements() / self.results() >= LONG_ROW
    }

    /// Returns the read of the block into a matrix.
    pub fn read(&self) -> Read {
        let select = |(taken, ranks): (&Taken, &Range<u64>)| match taken.listed {
            Some(_) => Indices::list(&ranks.clone().map(|rank| taken.entry(rank).0).collect::<Vec<_>>()),
            None => Indices::range(ranks.start, ranks.end - ranks.start, 1),
        };
        let mut read = Read::dense(self.taken.iter().zip(&self.ranks).map(select).map(AxisSelection::new).collect(), 0);
        let mut fastest_first: Vec<usize> = (0..self.taken.len()).rev().collect();
        fastest_first.sort_by_key(|&axis| self.taken[axis].stride.is_some() == self.is_by_rows());
        let mut step = 1;
        for axis in fastest_first {
            read.axes[axis].output_step = step;
            step *= read.axes[axis].indices.len() as i64;
        }
        read
    }

    /// Returns the block's positions along an axis, in rising order.
    pub fn positions(&self, axis: usize) -> Vec<u64> {
        self.ranks[axis].clone().map(|rank| self.taken[axis].entry(rank).0).collect()
    }

    /// Returns the place of each of the block's results in the table of all results.
    pub fn places(&self) -> Vec<u64> {
        let mut places = vec![0];
        for (taken, ranks) in self.taken.iter().zip(&self.ranks) {
            let Some(stride) = taken.stride else { continue };
            let along = |start: u64| ranks.clone().map(move |rank| start + stride * taken.entry(rank).1);
            places = places.into_iter().flat_map(along).collect();
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_cover_the_selection_once_and_split_only_chunks_that_are_too_large() {
        let shape = [1000, 13, 700, 900];
        let whole = |axis: usize, stride| Taken { listed: None, len: shape[axis], stride };
        let levels = Taken { listed: Some(vec![(2, 1), (9, 0)]), len: 2, stride: Some(1) };
        let taken = [whole(0, None), levels, whole(2, None), whole(3, None)];
        let sizes = |chunks: [u64; 4]| -> Vec<u64> {
            blocks(&taken, &shape.map(|length| 0..length), &chunks, 1 << 22).map(|block| block.elements()).collect()
        };
        assert_eq!(sizes([1, 13, 700, 900]), [2 * 700 * 900; 1000]);
        for chunks in [[7, 1, 32, 32], shape] {
            assert_eq!(sizes(chunks).iter().sum::<u64>(), 1000 * 2 * 700 * 900);
            assert!(sizes(chunks).iter().all(|&size| size <= 1 << 22));
        }
    }
}
