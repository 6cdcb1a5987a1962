//! Cuts reads at chunk borders into placements.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{
    Axis, AxisSelection, Indices, Offsets, Placement, Plan, Read,
    grouping::{Cut, PlacementPattern, SortedCuts},
};
use crate::zarr::{Address, Layout, grid::Cells};

/// The most placements that are grouped together. A larger request is cut a part at a time, so that its bookkeeping
/// stays small.
const PLACEMENTS: usize = 16_384;

/// An iterator over the plans of a request, which makes each one when it is asked for.
pub struct Planner {
    layouts: Vec<Arc<Layout>>,
    reads: Vec<Read>,
    /// The index of the read that is being cut.
    current: usize,
    /// For each dimension of that read, the entries that the next placement takes.
    segments: SmallVec<[AxisSegment; 6]>,
    /// Whether `segments` belong to the current read.
    started: bool,
    /// The most placements that are grouped together.
    group_limit: usize,
    /// A plan that has this many placements takes no further object.
    plan_limit: usize,
    grouping: SortedCuts,
}

/// A run of entries of one axis's selection whose indices rise within one chunk.
struct AxisSegment {
    entries: Range<u64>,
    /// The indices that the chunk spans.
    chunk: Range<u64>,
    address: Address,
}

impl AxisSegment {
    /// The longest segment that begins with the entry numbered `first`.
    #[inline]
    fn new(layout: &Layout, axis: usize, selection: &AxisSelection, first: u64) -> Self {
        let (cell, chunk, count);
        match selection.indices {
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

    /// The offsets of the segment's first element, and its axis of a placement. Neighbours along the axis are `stride`
    /// elements apart in the chunk.
    #[inline]
    fn place(&self, selection: &AxisSelection, stride: i64) -> (Offsets, Axis) {
        let len = (self.entries.end - self.entries.start) as usize;
        let at = |index: u64, position| selection.offsets((index - self.chunk.start) as i64 * stride, position);
        match selection.indices {
            Indices::Range { start, step, position, direction, .. } => {
                let first = self.entries.start;
                let direction = i64::from(direction);
                // A step that leaves the chunk is never taken, and may be too large to scale.
                let source = if len > 1 { step as i64 * stride } else { 1 };
                let axis = Axis::Strided { len, step: selection.offsets(source, direction) };
                (at(start + first * step, position + first as i64 * direction), axis)
            }
            Indices::List(ref entries) => {
                let entries = &entries[self.entries.start as usize..][..len];
                let (index, position) = entries[0];
                let offsets =
                    |entry: &(u64, i64)| selection.offsets((entry.0 - index) as i64 * stride, entry.1 - position);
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
        let grouping = SortedCuts::default();
        Self {
            layouts,
            reads,
            current: 0,
            segments,
            started: false,
            group_limit: PLACEMENTS,
            plan_limit: PLACEMENTS,
            grouping,
        }
    }

    /// Makes smaller plans, of about this many `placements`, to save memory. This never splits an object between more
    /// plans.
    pub fn in_plans_of(self, placements: usize) -> Self {
        // In one read of ranges from an unsharded array, no two placements share an object. So grouping more of them
        // gains nothing.
        let is_range = |selection: &AxisSelection| matches!(selection.indices, Indices::Range { .. });
        let is_plain_box = matches!(&self.reads[..], [read]
            if self.layouts[read.source as usize].shards.is_empty() && read.axes.iter().all(is_range));
        Self { group_limit: if is_plain_box { placements } else { self.group_limit }, plan_limit: placements, ..self }
    }

    /// Moves to the next combination of segments, of this read or the next. Returns false at the end.
    fn advance(&mut self) -> bool {
        while let Some(read) = self.reads.get(self.current) {
            let layout = &self.layouts[read.source as usize];
            if self.started {
                let has_more = |(segment, selection): (&AxisSegment, &AxisSelection)| {
                    segment.entries.end < selection.indices.len()
                };
                let Some(axis) = self.segments.iter().zip(&read.axes).rposition(has_more) else {
                    (self.current, self.started) = (self.current + 1, false);
                    continue;
                };
                self.segments[axis] = AxisSegment::new(layout, axis, &read.axes[axis], self.segments[axis].entries.end);
                for faster in axis + 1..read.axes.len() {
                    if self.segments[faster].entries.start > 0 {
                        self.segments[faster] = AxisSegment::new(layout, faster, &read.axes[faster], 0);
                    }
                }
            } else {
                self.segments.clear();
                self.segments.extend(
                    read.axes.iter().enumerate().map(|(axis, selection)| AxisSegment::new(layout, axis, selection, 0)),
                );
            }
            self.started = true;
            return true;
        }
        false
    }

    /// The address and the decoded bytes of the chunk that the current segments lie in, and their placement.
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
            let (first, axis) = segment.place(&read.axes[axis], stride(position + 1));
            placement.base = placement.base + first;
            placement.push(axis);
        }
        (address, stride(0) as usize * layout.element.dtype.size(), placement)
    }

    /// Whether the read takes several rows that are each a chunk, and is cut along no other dimension. One pattern then
    /// serves all the rows.
    fn is_row_by_row(&self) -> bool {
        let read = &self.reads[self.current];
        let is_uncut =
            |(segment, selection): (&AxisSegment, &AxisSelection)| segment.entries == (0..selection.indices.len());
        self.layouts[read.source as usize].grid.first() == Some(&Cells::Regular(1))
            && read.axes[0].indices.len() > 1
            && self.segments.iter().zip(&read.axes).skip(1).all(is_uncut)
    }

    /// Adds `cut` and a copy of it for each further row, until the read ends or the group is full.
    fn repeat_for_rows(&mut self, cut: Cut, cuts: &mut Vec<Cut>) {
        let read = &self.reads[self.current];
        let segment = &mut self.segments[0];
        let layout = &self.layouts[read.source as usize];
        let selection = &read.axes[0];
        let at = cut.address;
        let first = segment.address;
        let position = selection.indices.position(segment.entries.start);
        loop {
            let object = at.object - first.object + segment.address.object;
            let inner = at.inner - first.inner + segment.address.inner;
            let positions = selection.indices.position(segment.entries.start) - position;
            cuts.push(Cut { address: Address { object, inner }, positions, ..cut });
            if cuts.len() == self.group_limit || segment.entries.end == selection.indices.len() {
                return;
            }
            *segment = AxisSegment::new(layout, 0, selection, segment.entries.end);
        }
    }

    /// Cuts the next group of placements.
    fn cut(&mut self) -> SortedCuts {
        // An index list tends to make a placement of each entry.
        let listed = |read: &Read| match read.axes.first().map(|selection| &selection.indices) {
            Some(Indices::List(entries)) => entries.len(),
            _ => 1,
        };
        let reads = self.reads[self.current..].iter().take(self.group_limit);
        let expected = reads.clone().map(listed).sum::<usize>().min(self.group_limit);
        let mut patterns = Vec::with_capacity(reads.len());
        let mut cuts = Vec::with_capacity(expected);
        while cuts.len() < self.group_limit && self.advance() {
            let read = &self.reads[self.current];
            let (address, bytes, placement) = self.place();
            let cut = Cut { source: read.source, address, pattern: patterns.len() as u32, positions: 0 };
            let step = read.axes.first().map_or(Offsets::default(), |selection| selection.offsets(0, 1));
            patterns.push(PlacementPattern { placement, bytes, step });
            if self.is_row_by_row() { self.repeat_for_rows(cut, &mut cuts) } else { cuts.push(cut) }
        }
        SortedCuts::new(patterns, cuts)
    }
}

impl Iterator for Planner {
    type Item = Plan;

    fn next(&mut self) -> Option<Plan> {
        self.grouping.next(self.plan_limit).or_else(|| {
            self.grouping = self.cut();
            self.grouping.next(self.plan_limit)
        })
    }
}

#[cfg(test)]
mod tests;
