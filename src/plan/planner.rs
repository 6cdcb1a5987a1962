//! Cuts reads at chunk borders, and groups the parts by chunk and by stored object.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::{Axis, Indices, Offsets, Pick, Placement, Read};
use crate::zarr::{Address, Layout, grid::Cells};

/// The most placements of one plan. A larger request is a series of plans, so that its bookkeeping stays small.
const PLACEMENTS: usize = 16_384;

/// See [`Planner::frugal`]. It is still many times the objects that are under way at once.
const LONE_PLACEMENTS: usize = 4096;

/// Each level holds ranges of the next.
#[derive(Debug, Default)]
pub struct Plan {
    pub objects: Vec<ObjectRead>,
    pub chunks: Vec<ChunkRead>,
    pub placements: Vec<Placement>,
}

impl Plan {
    /// Whether it is as large as a plan gets, and so is likely one of a series.
    pub fn is_full(&self) -> bool {
        self.placements.len() >= PLACEMENTS
    }
}

#[derive(Debug, Clone)]
pub struct ObjectRead {
    /// Which of the request's arrays.
    pub source: u32,
    /// [`Address::object`].
    pub object: u64,
    /// In the order of the shard index.
    pub chunks: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct ChunkRead {
    /// [`Address::inner`].
    pub inner: u64,
    /// Bytes of the decoded chunk.
    pub bytes: usize,
    pub placements: Range<usize>,
}

/// The plans of a request, made one at a time.
pub struct Planner {
    layouts: Vec<Arc<Layout>>,
    reads: Vec<Read>,
    /// The read being cut.
    current: usize,
    /// For each of its dimensions, the part of the pick that the next placement takes.
    segments: SmallVec<[Segment; 6]>,
    started: bool,
    /// Placements of a plan.
    most: usize,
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
    fn new(layout: &Layout, axis: usize, pick: &Pick, first: u64) -> Self {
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
    fn place(&self, pick: &Pick, stride: i64) -> (Offsets, Axis) {
        let len = (self.entries.end - self.entries.start) as usize;
        let at = |index: u64, position| pick.offsets((index - self.chunk.start) as i64 * stride, position);
        match pick.indices {
            Indices::Range { start, step, position, direction, .. } => {
                let (first, direction) = (self.entries.start, i64::from(direction));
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
        Self { layouts, reads, current: 0, segments: SmallVec::new(), started: false, most: PLACEMENTS }
    }

    /// Makes smaller plans where no two placements can share a stored object, and a larger one would only take memory.
    pub fn frugal(self) -> Self {
        let is_range = |pick: &Pick| matches!(pick.indices, Indices::Range { .. });
        let is_lone =
            |read: &Read| self.layouts[read.source as usize].shards.is_empty() && read.picks.iter().all(is_range);
        if matches!(&self.reads[..], [read] if is_lone(read)) { Self { most: LONE_PLACEMENTS, ..self } } else { self }
    }

    /// Moves to the next combination of segments, of this read or the next. Returns false at the end.
    fn advance(&mut self) -> bool {
        while let Some(read) = self.reads.get(self.current) {
            let layout = &self.layouts[read.source as usize];
            if self.started {
                let has_more = |(segment, pick): (&Segment, &Pick)| segment.entries.end < pick.indices.len();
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
        let (mut address, mut placement) =
            (Address::default(), Placement { target: read.target, base, axes: SmallVec::new() });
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
        let is_uncut = |(segment, pick): (&Segment, &Pick)| segment.entries == (0..pick.indices.len());
        self.layouts[read.source as usize].grid.first() == Some(&Cells::Regular(1))
            && read.picks[0].indices.len() > 1
            && self.segments.iter().zip(&read.picks).skip(1).all(is_uncut)
    }

    /// Gives `add` the present placement, and the same moved to each further row for as long as it wants more.
    fn repeat_for_rows(&mut self, at: Address, placement: &Placement, mut add: impl FnMut(Address, Placement) -> bool) {
        let (read, segment) = (&self.reads[self.current], &mut self.segments[0]);
        let (layout, pick) = (&self.layouts[read.source as usize], &read.picks[0]);
        let (first, position) = (segment.address, pick.indices.position(segment.entries.start));
        loop {
            let (object, inner) =
                (at.object - first.object + segment.address.object, at.inner - first.inner + segment.address.inner);
            let base = placement.base + pick.offsets(0, pick.indices.position(segment.entries.start) - position);
            let wants_more = add(Address { object, inner }, Placement { base, ..placement.clone() });
            if !wants_more || segment.entries.end == pick.indices.len() {
                return;
            }
            *segment = Segment::new(layout, 0, pick, segment.entries.end);
        }
    }
}

impl Iterator for Planner {
    type Item = Plan;

    fn next(&mut self) -> Option<Plan> {
        // An index list tends to make a placement of each entry.
        let listed = |read: &Read| match read.picks.first().map(|pick| &pick.indices) {
            Some(Indices::List(entries)) => entries.len(),
            _ => 1,
        };
        let most = self.most;
        let expected = self.reads[self.current..].iter().take(most).map(listed).sum::<usize>().min(most);
        let (mut keys, mut placements) = (Vec::with_capacity(expected), Vec::with_capacity(expected));
        while placements.len() < most && self.advance() {
            let (source, (address, bytes, placement)) = (self.reads[self.current].source, self.place());
            let mut add = |address, placement| {
                keys.push((source, address, placements.len() as u32, bytes));
                placements.push(placement);
                placements.len() < most
            };
            if self.is_row_by_row() {
                self.repeat_for_rows(address, &placement, add);
            } else {
                add(address, placement);
            }
        }
        if !keys.is_sorted() {
            keys.sort_unstable();
            placements = keys.iter().map(|key| std::mem::take(&mut placements[key.2 as usize])).collect();
        }
        let (mut objects, mut chunks, mut first) = (Vec::new(), Vec::with_capacity(keys.len()), 0);
        for object in keys.chunk_by(|a, b| (a.0, a.1.object) == (b.0, b.1.object)) {
            let first_chunk = chunks.len();
            for chunk in object.chunk_by(|a, b| a.1.inner == b.1.inner) {
                let (_, Address { inner, .. }, _, bytes) = chunk[0];
                chunks.push(ChunkRead { inner, bytes, placements: first..first + chunk.len() });
                first += chunk.len();
            }
            let (source, address, ..) = object[0];
            objects.push(ObjectRead { source, object: address.object, chunks: first_chunk..chunks.len() });
        }
        (!keys.is_empty()).then_some(Plan { objects, chunks, placements })
    }
}

#[cfg(test)]
mod tests;
