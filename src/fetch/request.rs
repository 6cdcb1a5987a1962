//! A request, which is all the work that the pipeline is given at once.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;

use super::{Counters, MetadataGuard};
use crate::{
    Device, Missing, Tensor,
    io::location::Location,
    plan::{Conversion, Placement, Read},
    zarr::Layout,
};

/// Reads and gathers that together write to `outputs`.
///
/// # Exclusive writes
///
/// Many threads write to the outputs without locks, so every function that runs a request is `unsafe`. Its caller
/// promises that the request is *exclusive* until it has stopped running:
///
/// - No two selected elements, of any reads or gathers, go to the same element of an output.
/// - Nothing else reads or writes those elements.
/// - Nothing writes to the parts of a gather's input that its placements span.
#[derive(Default)]
pub struct Request {
    pub sources: Vec<Arc<Source>>,
    /// The tensors to fill, which are all on one device.
    pub outputs: Vec<Tensor>,
    pub targets: Vec<Target>,
    pub reads: Vec<Read>,
    pub gathers: Vec<Gather>,
}

/// One stored array that a request reads from.
pub struct Source {
    /// A unique number, which tells this array's cache entries from all others.
    pub id: u64,
    pub location: Location,
    pub layout: Arc<Layout>,
    pub missing: Missing,
    /// Whether the data set is too large for the page cache, so that passing through that cache gains nothing.
    pub outgrows_cache: bool,
    pub counters: Arc<Counters>,
    /// This is `None` for an array that cannot change, such as one in memory.
    pub guard: Option<MetadataGuard>,
}

/// An output, and the conversion that elements undergo on their way there.
#[derive(Clone)]
pub struct Target {
    /// The index among the request's outputs.
    pub output: usize,
    pub conversion: Conversion,
}

/// A copy of elements that are decoded already. Its placements take from a tensor on the outputs' device instead of
/// from a chunk.
pub struct Gather {
    pub input: Tensor,
    pub placements: Vec<Placement>,
    /// The counters that get the CPU time of the gather.
    pub counters: Arc<Counters>,
}

impl Request {
    /// The ordinal of the GPU that the outputs are on, if they are on one.
    pub fn gpu(&self) -> Option<u32> {
        if let Device::Cuda(ordinal) = self.outputs.first()?.device() { Some(ordinal) } else { None }
    }

    /// Combines requests for one device into one, so that an object which several of them need is opened once.
    pub fn merged(mut requests: Vec<Self>) -> Self {
        if requests.len() == 1 {
            return requests.remove(0);
        }
        let mut all = Self::default();
        let mut numbers = HashMap::default();
        for request in requests {
            let outputs = all.outputs.len();
            let targets = all.targets.len() as u32;
            let number = |source: Arc<Source>| {
                *numbers.entry(source.id).or_insert_with(|| {
                    all.sources.push(source);
                    all.sources.len() as u32 - 1
                })
            };
            let sources: Vec<u32> = request.sources.into_iter().map(number).collect();
            all.outputs.extend(request.outputs);
            all.targets.extend(request.targets.into_iter().map(|own| Target { output: outputs + own.output, ..own }));
            let moved = |own: Read| Read { source: sources[own.source as usize], target: targets + own.target, ..own };
            all.reads.extend(request.reads.into_iter().map(moved));
            for mut gather in request.gathers {
                gather.placements.iter_mut().for_each(|placement| placement.target += targets);
                all.gathers.push(gather);
            }
        }
        all
    }
}

impl Source {
    /// The array at `location`, whose absent chunks read as its fill value.
    pub fn new(location: Location, layout: Arc<Layout>) -> Self {
        let counters = Arc::default();
        Self {
            id: Self::new_id(),
            location,
            layout,
            missing: Missing::Fill,
            outgrows_cache: false,
            counters,
            guard: None,
        }
    }

    /// The key in the store of the array's object with this number.
    pub fn key(&self, object: u64) -> String {
        self.location.key(&self.layout.key(object))
    }

    fn new_id() -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Ordering::Relaxed)
    }
}
