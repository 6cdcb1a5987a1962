//! One array as a field sees it, and the reads of its boxes.

use std::ops::Range;

use smallvec::SmallVec;

use super::samples::Sample;
use crate::{
    Array,
    plan::{AxisSelection, Indices, Read},
    zarr::grid::Cells,
};

/// A range along each axis of a view, counted among the indices that it selects.
pub type Bounds = SmallVec<[Range<u64>; 6]>;

/// What decides which part of an axis a sample takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The sample's position and the offsets.
    Sample,
    /// This dimension of the crop.
    Crop(usize),
    /// Nothing: it takes all that is selected.
    Whole,
}

/// A move in a field's tensor, and in its table of means and deviations.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Step {
    pub output: i64,
    pub stats: i64,
}

impl Step {
    #[inline]
    pub fn plus(self, other: Self, times: u64) -> Self {
        Self { output: self.output + other.output * times as i64, stats: self.stats + other.stats * times as i64 }
    }
}

#[derive(Debug, Clone)]
pub struct ViewAxis {
    pub role: Role,
    pub indices: Indices,
    /// Along the sample axis, that from one offset to the next.
    pub step: Step,
}

/// Offsets that follow one another, and where in a sample the first of them goes.
#[derive(Debug, Clone, PartialEq)]
pub struct Span {
    pub offsets: Range<i64>,
    pub start: Step,
}

#[derive(Debug, Clone)]
pub struct View {
    pub array: Array,
    /// One for each of the array's.
    pub axes: Vec<ViewAxis>,
}

impl View {
    pub fn sample_axis(&self) -> Option<usize> {
        self.axes.iter().position(|axis| axis.role == Role::Sample)
    }

    /// The box that a span of a sample takes, and where its first element goes if the sample begins at `output`.
    #[inline]
    pub fn locate(&self, sample: &Sample, span: &Span, crop: &[u64], output: i64) -> (Bounds, Step) {
        let mut start = Step { output: output + span.start.output, ..span.start };
        let bounds = self.axes.iter().map(|axis| match axis.role {
            Role::Sample => {
                sample.position.wrapping_add_signed(span.offsets.start)
                    ..sample.position.wrapping_add_signed(span.offsets.end)
            }
            Role::Crop(dimension) => {
                let origin = sample.origin[dimension] as u64;
                start.stats += origin as i64 * axis.step.stats;
                origin..origin + crop[dimension]
            }
            Role::Whole => 0..axis.indices.len(),
        });
        (bounds.collect(), start)
    }

    /// The samples as one read for each span, which is far less to plan and to hold than one for each sample. That takes
    /// samples that are not cropped, spans of one offset, and a chunk for each position of the first axis. Each
    /// sample has so many `elements`.
    pub fn read_positions(&self, samples: &[Sample], spans: &[Span], elements: i64) -> Option<Vec<Read>> {
        let (first, rest) = self.axes.split_first()?;
        // A list would be searched once for each joined store.
        let is_chunked =
            matches!(&self.array.joined.parts[..], [only] if only.source.layout.grid[0] == Cells::Regular(1));
        if first.role != Role::Sample || !is_chunked || rest.iter().any(|axis| axis.role != Role::Whole) {
            return None;
        }
        let read = |span: &Span| {
            let (bounds, start) = self.locate(&samples[0], span, &[], 0);
            let positions: Vec<u64> =
                samples.iter().map(|sample| sample.position.wrapping_add_signed(span.offsets.start)).collect();
            let mut read = self.read(&bounds, start);
            read.picks[0] = AxisSelection { indices: Indices::list(&positions), output_step: elements, stats_step: 0 };
            read
        };
        spans.iter().all(|span| span.offsets.end - span.offsets.start == 1).then(|| spans.iter().map(read).collect())
    }

    /// The read of a box into a batch, where its first element goes to `start`.
    pub fn read(&self, bounds: &Bounds, start: Step) -> Read {
        let picks = self.axes.iter().zip(bounds).map(|(axis, range)| AxisSelection {
            indices: part(&axis.indices, range),
            output_step: axis.step.output,
            stats_step: axis.step.stats,
        });
        Read { source: 0, target: 0, output: start.output, stats: start.stats, picks: picks.collect() }
    }
}

/// The indices at these positions, which are counted anew from 0.
#[inline]
fn part(indices: &Indices, positions: &Range<u64>) -> Indices {
    let count = positions.end - positions.start;
    match *indices {
        _ if count == indices.len() => indices.clone(),
        Indices::Range { start, step, len, direction, .. } => {
            let skipped = if direction > 0 { positions.start } else { len - 1 - positions.start };
            Indices::range(start + skipped * step, count, step as i64 * i64::from(direction))
        }
        Indices::List(ref entries) => {
            let inside = entries.iter().filter(|(_, position)| positions.contains(&(*position as u64)));
            Indices::List(inside.map(|&(index, position)| (index, position - positions.start as i64)).collect())
        }
    }
}
