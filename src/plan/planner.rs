//! Cuts reads at chunk borders.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{
    Axis, AxisSelection, Indices, Offsets, Placement, Plan, Read,
    grouping::{Cut, Grouping, Pattern},
};
use crate::zarr::{Address, Layout, grid::Cells};

/// The most placements that are grouped together. A larger request is cut a part at a time, so that its bookkeeping
/// stays small.
const PLACEMENTS: usize = 16_384;

/// The plans of a request, made one at a time.
pub struct Planner {
    layouts: Vec<Arc<Layout>>,
    reads: Vec<Read>,
    /// The read being cut.
    current: usize,
    /// For each of its dimensions, the part of the pick that the next placement takes.
    segments: SmallVec<[Segment; 6]>,
    started: bool,
    /// The most placements that are grouped together.
    most: usize,
    /// A plan with so many placements takes no further object.
    enough: usize,
    grouping: Grouping,
}

/// The consecutive entries of a pick that rise within one chunk.
struct Segment {
    entries: Range<u64>,
    /// The indices that the chunk spans.
    chunk: Range<u64>,
    address: Address,
}

impl Segment {
    #[inline]
    fn new(layout: &Layout, axis: usize, pick: &AxisSelection, first: u64) -> Self {
        let (cell, chunk, count);
        match pick.indices {
            Indices::Range { start, step, len, .. } => {
                let index = start + first * step;
                (cell, chunk) = layout.grid[axis].locate(index);
                let room = chunk.end - index;
                count = (len - first).min(if step == 1 { room } else { room.div_ceil(step) });
            }
            Indices::List(ref entries) => {
                let entries = &entries[first as usize..];
                (cell, chunk) = layout.grid[axis].locate(entries[0].0);
                let rising = entries.windows(2).take_while(|pair| pair[0].0 < pair[1].0 && pair[1].0 < chunk.end);
                count = 1 + rising.count() as u64;
            }
        }
        Self { entries: first..first + count, chunk, address: layout.address(axis, cell) }
    }

    /// The first element and the axis, where neighbours in the chunk are `stride` elements apart.
    #[inline]
    fn place(&self, pick: &AxisSelection, stride: i64) -> (Offsets, Axis) {
        let len = (self.entries.end - self.entries.start) as usize;
        let at = |index: u64, position| pick.offsets((index - self.chunk.start) as i64 * stride, position);
        match pick.indices {
            Indices::Range { start, step, position, direction, .. } => {
                let first = self.entries.start;
                let direction = i64::from(direction);
                // A step that leaves the chunk is never taken, and may be too large to scale.
                let source = if len > 1 { step as i64 * stride } else { 1 };
                let axis = Axis::Strided { len, step: pick.offsets(source, direction) };
                (at(start + first * step, position + first as i64 * direction), axis)
            }
            Indices::List(ref entries) => {
                let entries = &entries[self.entries.start as usize..][..len];
                let (index, position) = entries[0];
                let offsets = |entry: &(u64, i64)| pick.offsets((entry.0 - index) as i64 * stride, entry.1 - position);
                let step = entries.get(1).map_or(Offsets::default(), offsets);
                let even = entries.iter().enumerate().all(|(number, entry)| offsets(entry) == step * number);
                let axis = if even {
                    Axis::Strided { len, step }
                } else {
                    Axis::Listed(entries.iter().map(offsets).collect())
                };
                (at(index, position), axis)
            }
        }
    }
}

impl Planner {
    /// Plans `reads`, whose `source` is an index into `layouts` and whose indices lie within that array.
    pub fn new(layouts: Vec<Arc<Layout>>, mut reads: Vec<Read>) -> Self {
        reads.retain(|read| !read.is_empty());
        let segments = SmallVec::new();
        let grouping = Grouping::default();
        Self { layouts, reads, current: 0, segments, started: false, most: PLACEMENTS, enough: PLACEMENTS, grouping }
    }

    /// Makes plans of about so many `placements`, which take less memory. No object is in more plans for it.
    pub fn in_plans_of(self, placements: usize) -> Self {
        // No two placements can then share an object, so there is no gain in grouping more.
        let is_range = |pick: &AxisSelection| matches!(pick.indices, Indices::Range { .. });
        let is_lone = matches!(&self.reads[..], [read]
            if self.layouts[read.source as usize].shards.is_empty() && read.picks.iter().all(is_range));
        Self { most: if is_lone { placements } else { self.most }, enough: placements, ..self }
    }

    /// Moves to the next combination of segments, of this read or the next. Returns false at the end.
    fn advance(&mut self) -> bool {
        while let Some(read) = self.reads.get(self.current) {
            let layout = &self.layouts[read.source as usize];
            if self.started {
                let has_more = |(segment, pick): (&Segment, &AxisSelection)| segment.entries.end < pick.indices.len();
                let Some(axis) = self.segments.iter().zip(&read.picks).rposition(has_more) else {
                    (self.current, self.started) = (self.current + 1, false);
                    continue;
                };
                self.segments[axis] = Segment::new(layout, axis, &read.picks[axis], self.segments[axis].entries.end);
                for faster in axis + 1..read.picks.len() {
                    if self.segments[faster].entries.start > 0 {
                        self.segments[faster] = Segment::new(layout, faster, &read.picks[faster], 0);
                    }
                }
            } else {
                self.segments.clear();
                self.segments
                    .extend(read.picks.iter().enumerate().map(|(axis, pick)| Segment::new(layout, axis, pick, 0)));
            }
            self.started = true;
            return true;
        }
        false
    }

    /// The placement of the present segments, with its chunk's address and decoded bytes.
    fn place(&self) -> (Address, usize, Placement) {
        let read = &self.reads[self.current];
        let layout = &self.layouts[read.source as usize];
        let length = |&axis: &usize| (self.segments[axis].chunk.end - self.segments[axis].chunk.start) as i64;
        let stride = |position: usize| layout.codec.order[position..].iter().map(length).product::<i64>();
        let base = Offsets { source: 0, output: read.output, stats: read.stats };
        let mut address = Address::default();
        let mut placement = Placement { target: read.target, base, axes: SmallVec::new() };
        for (position, &axis) in layout.codec.order.iter().enumerate() {
            let segment = &self.segments[axis];
            address.object += segment.address.object;
            address.inner += segment.address.inner;
            let (first, axis) = segment.place(&read.picks[axis], stride(position + 1));
            placement.base = placement.base + first;
            placement.push(axis);
        }
        (address, stride(0) as usize * layout.element.dtype.size(), placement)
    }

    /// Whether each index of the first dimension is a chunk, and no other dimension is cut.
    fn is_row_by_row(&self) -> bool {
        let read = &self.reads[self.current];
        let is_uncut = |(segment, pick): (&Segment, &AxisSelection)| segment.entries == (0..pick.indices.len());
        self.layouts[read.source as usize].grid.first() == Some(&Cells::Regular(1))
            && read.picks[0].indices.len() > 1
            && self.segments.iter().zip(&read.picks).skip(1).all(is_uncut)
    }

    /// Adds `cut`, and the same moved to each further row, for as long as there is room.
    fn repeat_for_rows(&mut self, cut: Cut, cuts: &mut Vec<Cut>) {
        let read = &self.reads[self.current];
        let segment = &mut self.segments[0];
        let layout = &self.layouts[read.source as usize];
        let pick = &read.picks[0];
        let at = cut.address;
        let first = segment.address;
        let position = pick.indices.position(segment.entries.start);
        loop {
            let object = at.object - first.object + segment.address.object;
            let inner = at.inner - first.inner + segment.address.inner;
            let positions = pick.indices.position(segment.entries.start) - position;
            cuts.push(Cut { address: Address { object, inner }, positions, ..cut });
            if cuts.len() == self.most || segment.entries.end == pick.indices.len() {
                return;
            }
            *segment = Segment::new(layout, 0, pick, segment.entries.end);
        }
    }

    /// Cuts as much as is grouped together.
    fn cut(&mut self) -> Grouping {
        // An index list tends to make a placement of each entry.
        let listed = |read: &Read| match read.picks.first().map(|pick| &pick.indices) {
            Some(Indices::List(entries)) => entries.len(),
            _ => 1,
        };
        let reads = self.reads[self.current..].iter().take(self.most);
        let expected = reads.clone().map(listed).sum::<usize>().min(self.most);
        let mut patterns = Vec::with_capacity(reads.len());
        let mut cuts = Vec::with_capacity(expected);
        while cuts.len() < self.most && self.advance() {
            let read = &self.reads[self.current];
            let (address, bytes, placement) = self.place();
            let cut = Cut { source: read.source, address, pattern: patterns.len() as u32, positions: 0 };
            let step = read.picks.first().map_or(Offsets::default(), |pick| pick.offsets(0, 1));
            patterns.push(Pattern { placement, bytes, step });
            if self.is_row_by_row() { self.repeat_for_rows(cut, &mut cuts) } else { cuts.push(cut) }
        }
        let is_full = cuts.len() == self.most;
        Grouping::new(patterns, cuts, is_full)
    }
}

impl Iterator for Planner {
    type Item = Plan;

    fn next(&mut self) -> Option<Plan> {
        self.grouping.next(self.enough).or_else(|| {
            self.grouping = self.cut();
            self.grouping.next(self.enough)
        })
    }
}

#[cfg(test)]
mod tests;
