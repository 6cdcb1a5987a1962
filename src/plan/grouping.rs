//! Groups placements by chunk and by stored object, into plans.

use std::ops::Range;

use super::{Offsets, Placement};
use crate::zarr::Address;

/// Each level holds ranges of the next.
#[derive(Debug)]
pub struct Plan {
    pub objects: Vec<ObjectRead>,
    pub chunks: Vec<ChunkRead>,
    pub placements: Vec<Placement>,
    /// Whether it was cut with as many placements as are ever grouped together.
    pub is_of_a_large_request: bool,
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
    pub address: Address,
    /// Bytes of the decoded chunk.
    pub bytes: usize,
    pub placements: Range<usize>,
}

/// A placement that serves for many chunks, which differ only in where they land.
pub(super) struct Pattern {
    pub placement: Placement,
    /// [`ChunkRead::bytes`].
    pub bytes: usize,
    /// The move in the output from one position to the next.
    pub step: Offsets,
}

/// A placement in a quarter of its size: a pattern, moved by some positions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cut {
    pub source: u32,
    pub address: Address,
    pub pattern: u32,
    pub positions: i64,
}

impl Cut {
    fn object(&self) -> (u32, u64) {
        (self.source, self.address.object)
    }
}

/// Cuts that are sorted together, so that each of their objects is in one plan.
#[derive(Default)]
pub(super) struct Grouping {
    patterns: Vec<Pattern>,
    cuts: Vec<Cut>,
    /// How many of the cuts are in plans already.
    planned: usize,
    is_of_a_large_request: bool,
}

impl Grouping {
    pub fn new(patterns: Vec<Pattern>, mut cuts: Vec<Cut>, is_of_a_large_request: bool) -> Self {
        cuts.sort_unstable();
        Self { patterns, cuts, planned: 0, is_of_a_large_request }
    }

    /// The plan of as many further objects as it takes to have `enough` placements.
    pub fn next(&mut self, enough: usize) -> Option<Plan> {
        let left = &self.cuts[self.planned..];
        let last = left.get(enough - 1).or(left.last())?;
        let cuts = &left[..left.partition_point(|cut| cut.object() <= last.object())];
        let each_object = || cuts.chunk_by(|a, b| a.object() == b.object());
        let mut objects = Vec::with_capacity(each_object().count());
        let mut chunks = Vec::with_capacity(cuts.len());
        let mut placements = Vec::with_capacity(cuts.len());
        for object in each_object() {
            let first_chunk = chunks.len();
            for chunk in object.chunk_by(|a, b| a.address == b.address) {
                let first = placements.len();
                let bytes = self.patterns[chunk[0].pattern as usize].bytes;
                placements.extend(chunk.iter().map(|cut| self.placement(cut)));
                chunks.push(ChunkRead { address: chunk[0].address, bytes, placements: first..placements.len() });
            }
            let (source, object) = object[0].object();
            objects.push(ObjectRead { source, object, chunks: first_chunk..chunks.len() });
        }
        let plan = Plan { objects, chunks, placements, is_of_a_large_request: self.is_of_a_large_request };
        self.planned += cuts.len();
        if self.planned == self.cuts.len() {
            *self = Self::default();
        }
        Some(plan)
    }

    #[inline]
    fn placement(&self, cut: &Cut) -> Placement {
        let Pattern { placement, step, .. } = &self.patterns[cut.pattern as usize];
        let moved = Offsets { source: 0, output: step.output * cut.positions, stats: step.stats * cut.positions };
        Placement { base: placement.base + moved, ..placement.clone() }
    }
}
