//! Groups placements by chunk and by stored object, into plans.

use std::ops::Range;

use super::{Offsets, Placement};
use crate::zarr::Address;

/// The work for some of a request's stored objects. Each object has a range of `chunks`, and each chunk a range of
/// `placements`.
#[derive(Debug)]
pub struct Plan {
    pub objects: Vec<ObjectRead>,
    pub chunks: Vec<ChunkRead>,
    pub placements: Vec<Placement>,
}

/// One stored object that a plan needs. The objects are sorted by source.
#[derive(Debug, Clone)]
pub struct ObjectRead {
    /// The index of the array among the request's sources.
    pub source: u32,
    /// The object's number in its array, as in [`Address::object`].
    pub object: u64,
    /// The object's chunks in the plan, in the order of the shard index.
    pub chunks: Range<usize>,
}

/// One chunk that a plan needs.
#[derive(Debug, Clone)]
pub struct ChunkRead {
    pub address: Address,
    /// The size of the decoded chunk in bytes.
    pub bytes: usize,
    pub placements: Range<usize>,
}

/// A placement that can serve many chunks, which differ only in where they go in the output.
pub(super) struct PlacementPattern {
    pub placement: Placement,
    /// The size of the decoded chunk in bytes.
    pub bytes: usize,
    /// The offsets from one position of the first axis to the next.
    pub step: Offsets,
}

/// A compact placement, for sorting. It is a pattern that is moved by some positions along the first axis.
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

/// A group of cuts that were sorted together, from which plans are taken. All the cuts of one object go into one plan.
#[derive(Default)]
pub(super) struct SortedCuts {
    patterns: Vec<PlacementPattern>,
    cuts: Vec<Cut>,
    /// How many of the cuts are in plans already.
    planned: usize,
}

impl SortedCuts {
    pub fn new(patterns: Vec<PlacementPattern>, mut cuts: Vec<Cut>) -> Self {
        cuts.sort_unstable();
        Self { patterns, cuts, planned: 0 }
    }

    /// Takes the next plan, with as many objects as it needs to have `enough` placements.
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
        let plan = Plan { objects, chunks, placements };
        self.planned += cuts.len();
        if self.planned == self.cuts.len() {
            *self = Self::default();
        }
        Some(plan)
    }

    #[inline]
    fn placement(&self, cut: &Cut) -> Placement {
        let PlacementPattern { placement, step, .. } = &self.patterns[cut.pattern as usize];
        let moved = Offsets { source: 0, output: step.output * cut.positions, stats: step.stats * cut.positions };
        Placement { base: placement.base + moved, ..placement.clone() }
    }
}
