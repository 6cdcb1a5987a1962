//! How a field sees its arrays, as plain data: which part of each axis a sample takes, and where that part goes.

use std::{ops::Range, sync::Arc};

use smallvec::SmallVec;

use super::sample::Sample;
use crate::{Index, plan::Indices};

/// A range along each axis of a view, counted among the indices that the view selects.
pub type Bounds = SmallVec<[Range<u64>; 6]>;

/// What decides which part of an axis a sample takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// The sample's position and the field's offsets decide.
    Sample,
    /// The sample's box decides, along this dimension of the crop.
    Crop(usize),
    /// Every sample takes all that is selected.
    Whole,
}

/// A distance in a field's tensor and in its table of means and deviations, counted in elements.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Distance {
    pub output: i64,
    pub stats: i64,
}

impl Distance {
    #[inline]
    pub fn plus(self, other: Self, times: u64) -> Self {
        Self { output: self.output + other.output * times as i64, stats: self.stats + other.stats * times as i64 }
    }
}

/// One axis of an array, as a field sees it.
#[derive(Debug, Clone)]
pub struct ViewAxis {
    pub role: Role,
    /// The indices of the array that the field selects.
    pub indices: Indices,
    /// The distance between neighbours in a sample that is neither flipped nor turned. Along the sample axis, the
    /// neighbours are consecutive offsets.
    pub step: Distance,
    pub framing: Framing,
}

/// What the loader's crop and flips mean for one axis of an array.
#[derive(Debug, Clone, Copy)]
pub struct Framing {
    /// How many positions a sample has along the axis. For the sample axis, a run of offsets decides instead.
    pub len: u64,
    /// How many of the crop's pixels one position covers.
    pub scale: u64,
    /// The bit of [`Sample::flips`] that reverses the axis, or 0.
    pub flip: u32,
}

/// One array of one source, as a field sees it.
#[derive(Debug, Clone)]
pub struct FieldView {
    /// One entry for each axis of the array.
    pub axes: Vec<ViewAxis>,
    /// The two axes that `rot90` turns, if the array has them.
    pub turned_axes: Option<[usize; 2]>,
    /// The selection along each axis that has one. Views with equal selections can share tiles.
    pub select: Vec<Option<Index>>,
    /// Whether the array lies in one store, with a chunk for each position of its first axis.
    pub has_chunk_per_position: bool,
}

impl FieldView {
    pub fn sample_axis(&self) -> Option<usize> {
        self.axes.iter().position(|axis| axis.role == Role::Sample)
    }

    /// Whether a sample's flips or turns can change where the view's elements go.
    pub fn can_be_reoriented(&self) -> bool {
        self.turned_axes.is_some() || self.axes.iter().any(|axis| axis.framing.flip != 0)
    }
}

/// Consecutive offsets of a field, and where in a sample the first of them goes.
#[derive(Debug, Clone, PartialEq)]
pub struct OffsetRun {
    pub offsets: Range<i64>,
    pub start: Distance,
}

impl OffsetRun {
    /// How many offsets the run has.
    #[inline]
    pub fn len(&self) -> u64 {
        (self.offsets.end - self.offsets.start) as u64
    }
}

/// The part of a field that comes from one array.
pub struct Variable {
    /// The number of the field's tensor in a batch.
    pub output: usize,
    /// How many elements one sample has in that tensor.
    pub sample_elements: i64,
    /// The array's path in its source.
    pub name: String,
    /// The field's offsets. A variable without a sample axis gets a separate run for each offset.
    pub runs: Vec<OffsetRun>,
    /// Whether the mean or the deviation depends on the offset.
    pub normalised_by_offset: bool,
    /// Whether the array is a CSR matrix, whose rows the `sparse` module reads in the place of the planner.
    pub is_sparse: bool,
    /// The variable's view in each of its sources.
    pub views: Vec<FieldView>,
    pub source_rule: SourceRule,
}

/// How a sample chooses among the sources of a variable.
#[derive(Debug, Clone)]
pub enum SourceRule {
    /// There is one source, which may be joined from several stores.
    Single,
    /// The sources are the samples.
    BySample,
    /// The array lacks the sample dimension, and each joined store has its own copy. The list holds the first position
    /// of each store.
    ByStore(Arc<[u64]>),
}

impl Variable {
    /// The index of the source that a sample reads one run of offsets from.
    #[inline]
    pub fn source_index(&self, sample: &Sample, run: &OffsetRun) -> usize {
        match &self.source_rule {
            SourceRule::Single => 0,
            SourceRule::BySample => sample.position as usize,
            SourceRule::ByStore(starts) => store_at(starts, sample.position_at(run.offsets.start)),
        }
    }
}

fn store_at(starts: &[u64], position: u64) -> usize {
    starts.partition_point(|&start| start <= position) - 1
}

/// The numbers of the stores that hold these positions, given the first position of each store.
pub fn stores_holding(starts: &[u64], positions: Range<u64>) -> Range<usize> {
    store_at(starts, positions.start)..store_at(starts, positions.end.saturating_sub(1).max(positions.start)) + 1
}
