//! What an executor is asked to do.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use super::Counters;
use crate::{
    Missing, Tensor,
    io::location::Location,
    plan::{Conversion, Placement, Read},
    zarr::Layout,
};

/// Reads and gathers that together write to `outputs`, no two to the same element.
#[derive(Default)]
pub struct Request {
    pub sources: Vec<Arc<Source>>,
    /// All on one device.
    pub outputs: Vec<Tensor>,
    pub targets: Vec<Target>,
    pub reads: Vec<Read>,
    pub gathers: Vec<Gather>,
}

/// One stored array.
pub struct Source {
    /// Tells this array's entries from all others in a cache.
    pub id: u64,
    pub location: Location,
    pub layout: Arc<Layout>,
    pub missing: Missing,
    /// The data set is too large for the page cache, so there is no gain in passing through it.
    pub outgrows_cache: bool,
    pub counters: Arc<Counters>,
}

/// An output, and what happens to elements on their way there.
#[derive(Clone)]
pub struct Target {
    /// Which of the request's outputs.
    pub output: usize,
    pub conversion: Conversion,
}

/// Placements whose source is a tensor on the outputs' device, and not a chunk.
pub struct Gather {
    pub input: Tensor,
    pub placements: Vec<Placement>,
    /// Where the time that it takes on the CPU is counted.
    pub counters: Arc<Counters>,
}

impl Request {
    /// Takes on all that another request for the same device asks for. Both then share each object's opening.
    pub fn absorb(&mut self, other: Self) {
        let (outputs, targets) = (self.outputs.len(), self.targets.len() as u32);
        let sources: Vec<u32> = other.sources.iter().map(|source| self.number_of(source)).collect();
        self.outputs.extend(other.outputs);
        self.targets.extend(other.targets.into_iter().map(|own| Target { output: outputs + own.output, ..own }));
        let moved = |read: Read| Read { source: sources[read.source as usize], target: targets + read.target, ..read };
        self.reads.extend(other.reads.into_iter().map(moved));
        for mut gather in other.gathers {
            gather.placements.iter_mut().for_each(|placement| placement.target += targets);
            self.gathers.push(gather);
        }
    }

    /// Where an array is among the sources, which it joins if it is not there.
    pub fn number_of(&mut self, source: &Arc<Source>) -> u32 {
        let known = self.sources.iter().position(|other| other.id == source.id);
        known.unwrap_or_else(|| {
            self.sources.push(source.clone());
            self.sources.len() - 1
        }) as u32
    }
}

impl Source {
    pub fn new_id() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }
}
