//! Decides which objects of a plan are opened together.
//!
//! Most keys are objects of their own. In a store with [`Extents`], such as a kerchunk reference set, many small chunks
//! are ranges of one *container*, such as a NetCDF file. Those are opened as one object, much as a shard is, so that
//! the executors coalesce their reads.

use std::{ops::Range, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::Source;
use crate::{
    error::Result,
    io::{Extent, Extents},
    plan::{
        Plan,
        pieces::{CoalesceLimits, coalesce_ranges},
    },
    runtime::named_wait,
};

/// The keys that are looked up at once, since a lookup may have to fetch a manifest.
const LOOKUPS_AT_ONCE: usize = 64;

/// One opening of a local container serves all of its chunks, however far apart they lie.
const ANY_DISTANCE: CoalesceLimits = CoalesceLimits { gap: u64::MAX, longest: u64::MAX };

/// The part of a plan that one opened object serves.
#[derive(Clone)]
pub struct Opening {
    /// The index of the plan's object whose key is opened.
    pub(super) object: usize,
    /// The chunks that share the opening, if that object's chunk has neighbours in its container.
    pub(super) neighbours: Option<Arc<Neighbours>>,
}

/// Chunks of one array that lie in one container.
pub(super) struct Neighbours {
    /// The bytes of the container that are opened.
    pub range: Range<u64>,
    /// The index of each chunk in the plan, in rising order, with its bytes counted from the start of `range`.
    pub chunks: Vec<(usize, Range<u64>)>,
}

impl Opening {
    /// The opening of the plan's object with this index, and of nothing else.
    pub fn alone(object: usize) -> Self {
        Self { object, neighbours: None }
    }

    /// The opening of the plan's unsharded objects with these indices, which lie within `range` of one container.
    fn shared(plan: &Plan, objects: &[(usize, Extent)], range: Range<u64>) -> Self {
        let chunk = |(object, extent): &(usize, Extent)| {
            (plan.objects[*object].chunks.start, extent.range.start - range.start..extent.range.end - range.start)
        };
        let mut chunks: Vec<_> = objects.iter().map(chunk).collect();
        chunks.sort_unstable_by_key(|(chunk, _)| *chunk);
        let neighbours = (chunks.len() > 1).then(|| Arc::new(Neighbours { range, chunks }));
        Self { object: objects[0].0, neighbours }
    }

    /// The index of its array among the request's sources.
    pub fn source(&self, plan: &Plan) -> usize {
        plan.objects[self.object].source as usize
    }

    /// The indices of its chunks in the plan.
    pub(super) fn chunks(&self, plan: &Plan) -> impl Iterator<Item = usize> {
        let (own, shared) = match &self.neighbours {
            None => (plan.objects[self.object].chunks.clone(), &[][..]),
            Some(neighbours) => (0..0, &neighbours.chunks[..]),
        };
        own.chain(shared.iter().map(|(chunk, _)| *chunk))
    }

    /// The bytes that its chunks decode to.
    pub fn decoded_bytes(&self, plan: &Plan) -> usize {
        self.chunks(plan).map(|chunk| plan.chunks[chunk].bytes).sum()
    }

    /// The number of placements of its chunks.
    pub fn placements(&self, plan: &Plan) -> usize {
        self.chunks(plan).map(|chunk| plan.chunks[chunk].placements.len()).sum()
    }

    /// The offset in the opened object at which the key of a chunk begins.
    pub(super) fn key_start(&self, chunk: usize) -> u64 {
        self.neighbours.as_ref().map_or(0, |neighbours| {
            neighbours.chunks[neighbours.chunks.partition_point(|(other, _)| *other < chunk)].1.start
        })
    }
}

/// The openings that together serve a plan. It may read a store's manifests, but opens none of the plan's objects.
pub async fn openings(sources: &[Arc<Source>], plan: &Plan) -> Result<Vec<Opening>> {
    let mut openings = Vec::with_capacity(plan.objects.len());
    let mut first = 0;
    while let Some(object) = plan.objects.get(first) {
        let objects = first..plan.objects.partition_point(|other| other.source <= object.source);
        let source = &sources[object.source as usize];
        first = objects.end;
        match source.location.store.extents().filter(|_| objects.len() > 1 && source.layout.shards.is_empty()) {
            Some(extents) => Box::pin(add_by_container(source, extents, plan, objects, &mut openings)).await?,
            None => openings.extend(objects.map(Opening::alone)),
        }
    }
    Ok(openings)
}

/// Adds the openings for `objects` of one array, so that small chunks in one container share theirs.
async fn add_by_container(
    source: &Source,
    extents: &dyn Extents,
    plan: &Plan,
    objects: Range<usize>,
    openings: &mut Vec<Opening>,
) -> Result<()> {
    let store = &source.location.store;
    let look_up = |object: usize| async move {
        let key = source.key(plan.objects[object].object);
        let extent = named_wait(store.name(), &key, "its reference", extents.extent(&key)).await;
        extent.map(|extent| (object, extent)).map_err(|error| error.at(store.name(), &key))
    };
    let found: Vec<_> = stream::iter(objects).map(look_up).buffered(LOOKUPS_AT_ONCE).try_collect().await?;
    let profile = store.profile();
    // A larger chunk fills a read by itself, and is better opened with a hint of which part is wanted.
    let is_small = |Extent { range, .. }: &Extent| !range.is_empty() && range.end - range.start <= profile.whole_frames;
    let mut small = Vec::with_capacity(found.len());
    for (object, extent) in found {
        match extent.filter(is_small) {
            Some(extent) => small.push((object, extent)),
            None => openings.push(Opening::alone(object)),
        }
    }
    small.sort_unstable_by(|(_, a), (_, b)| (&a.container, a.range.start).cmp(&(&b.container, b.range.start)));
    // Opening a remote object is its first read. So each read gets an opening, and none waits for another.
    let limits = if profile.remote { profile.coalescing } else { ANY_DISTANCE };
    for container in small.chunk_by(|(_, a), (_, b)| a.container == b.container) {
        for read in coalesce_ranges(container.iter().map(|(_, extent)| &extent.range), limits) {
            openings.push(Opening::shared(plan, &container[read.pieces], read.stored));
        }
    }
    Ok(())
}
