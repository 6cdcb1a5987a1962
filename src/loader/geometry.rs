//! The geometry of a sample in one field: which boxes of an array it takes, and where they go in the batch.
//!
//! [`cut`] is the only code that knows of scales, padded edges, flips, turns and repeated steps. What it gives is plain
//! data, which a direct read and the shuffle buffer both carry out.

use std::{cmp::Reverse, ops::Range};

use smallvec::SmallVec;

use super::{
    sample::Sample,
    view::{Bounds, Distance, FieldView, OffsetRun, Role},
};
use crate::plan::{Axis, AxisSelection, Indices, Offsets, Placement, Read};

/// A box that lies inside a view, and its place in a field's tensor.
#[derive(Debug, Clone)]
pub struct StoredBox {
    pub bounds: Bounds,
    /// Where the box's first element goes.
    pub start: Distance,
    /// The distance between neighbours along each axis. In the tensor it is negative where the axis is reversed.
    pub steps: SmallVec<[Distance; 6]>,
}

/// One of the parts that [`cut`] divides a sample into.
pub enum Portion<'a> {
    /// These elements come from the array.
    Stored(&'a StoredBox),
    /// These elements lie outside the array, and take the field's `outside` value.
    Outside(Placement),
}

/// Divides one run of a sample's offsets into portions, which cover the run's part of the tensor exactly once. The
/// sample begins at element `sample_start` of the tensor.
#[inline]
pub fn cut(view: &FieldView, sample: &Sample, run: &OffsetRun, sample_start: i64, mut visit: impl FnMut(Portion)) {
    let start = Distance { output: sample_start + run.start.output, ..run.start };
    let mut stored = StoredBox { bounds: Bounds::new(), start, steps: SmallVec::new() };
    for axis in &view.axes {
        stored.bounds.push(0..if axis.role == Role::Sample { run.len() } else { axis.framing.len });
        stored.steps.push(axis.step);
    }
    if stored.bounds.iter().any(Range::is_empty) {
        return;
    }
    if sample.flips != 0 || sample.turns != 0 {
        stored.orient(view, sample);
    }
    for (number, axis) in view.axes.iter().enumerate() {
        let Role::Crop(dimension) = axis.role else { continue };
        let origin = sample.origin[dimension].div_euclid(axis.framing.scale as i64);
        // The positions of the sample from `first` to `end` lie inside the array.
        let len = axis.framing.len;
        let position_of = |index: u64| (index as i64).saturating_sub(origin).clamp(0, len as i64) as u64;
        let first = position_of(0);
        let end = position_of(axis.indices.len());
        for outside in [0..first, end..len].into_iter().filter(|outside| !outside.is_empty()) {
            visit(Portion::Outside(stored.fill(number, outside)));
        }
        if first == end {
            return;
        }
        let first_index = first.wrapping_add_signed(origin);
        stored.start.output += stored.steps[number].output * first as i64;
        stored.start.stats += stored.steps[number].stats * first_index as i64;
        stored.bounds[number] = first_index..first_index + (end - first);
    }
    let Some(axis) = view.sample_axis() else { return visit(Portion::Stored(&stored)) };
    // A box takes consecutive positions, so a repeated step or a jump begins a new one.
    let mut offset = run.offsets.start;
    while offset < run.offsets.end {
        let position = sample.position_at(offset);
        let count = if sample.is_regular() {
            run.len()
        } else {
            let steps = (offset..run.offsets.end).zip(position..);
            steps.take_while(|&(offset, expected)| sample.position_at(offset) == expected).count() as u64
        };
        stored.bounds[axis] = position..position + count;
        visit(Portion::Stored(&stored));
        stored.start = stored.start.plus(stored.steps[axis], count);
        offset += count as i64;
    }
}

impl StoredBox {
    /// Applies a sample's turns and flips to a box that is still the whole sample.
    fn orient(&mut self, view: &FieldView, sample: &Sample) {
        let mut reversed: SmallVec<[bool; 6]> =
            view.axes.iter().map(|axis| sample.flips & axis.framing.flip != 0).collect();
        if let Some([first, second]) = view.turned_axes {
            // One quarter turn reverses the second axis, and then exchanges the two.
            reversed[first] ^= matches!(sample.turns, 2 | 3);
            reversed[second] ^= matches!(sample.turns, 1 | 2);
            if sample.turns % 2 == 1 {
                self.steps[first].output = view.axes[second].step.output;
                self.steps[second].output = view.axes[first].step.output;
            }
        }
        for ((step, range), _) in self.steps.iter_mut().zip(&self.bounds).zip(reversed).filter(|(_, is)| *is) {
            self.start.output += step.output * (range.end - 1) as i64;
            step.output = -step.output;
        }
    }

    /// The placement that repeats one element over the part of the box that has these `positions` along an axis.
    fn fill(&self, axis: usize, positions: Range<u64>) -> Placement {
        let mut output = self.start.output + self.steps[axis].output * positions.start as i64;
        let mut axes = SmallVec::<[(i64, usize); 6]>::new();
        for (number, (range, step)) in self.bounds.iter().zip(&self.steps).enumerate() {
            let range = if number == axis { &positions } else { range };
            let len = (range.end - range.start) as usize;
            // The order of equal elements does not matter, so a fill always runs forwards, in the tensor's order.
            output += step.output.min(0) * (len as i64 - 1);
            axes.push((step.output.abs(), len));
        }
        axes.sort_unstable_by_key(|&(step, _)| Reverse(step));
        let mut placement = Placement { base: Offsets { output, ..Offsets::default() }, ..Placement::default() };
        for (output, len) in axes {
            placement.push(Axis::Strided { len, step: Offsets { output, ..Offsets::default() } });
        }
        placement
    }

    /// The part of the box that lies in `tile`, which it must overlap.
    pub fn within(&self, tile: &Bounds) -> Self {
        let mut part = self.clone();
        for ((range, tile), step) in part.bounds.iter_mut().zip(tile).zip(&self.steps) {
            part.start = part.start.plus(*step, tile.start.saturating_sub(range.start));
            *range = range.start.max(tile.start)..range.end.min(tile.end);
        }
        part
    }

    /// The read that brings the box from storage to its place. Its source and target are set when it is bound.
    pub fn read(&self, view: &FieldView) -> Read {
        let along = view.axes.iter().zip(&self.bounds).zip(&self.steps);
        let axes = along.map(|((axis, range), step)| AxisSelection {
            indices: indices_at(&axis.indices, range),
            output_step: step.output,
            stats_step: step.stats,
        });
        Read { source: 0, target: 0, output: self.start.output, stats: self.start.stats, axes: axes.collect() }
    }
}

/// The greatest common divisor of two lengths.
pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The indices at these positions of a selection. Their positions are counted anew from 0.
#[inline]
fn indices_at(indices: &Indices, positions: &Range<u64>) -> Indices {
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
