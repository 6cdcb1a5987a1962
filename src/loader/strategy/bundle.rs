//! Chooses how many batches are read as one request.
//!
//! Opening a shard costs more than reading and decoding a small sample in it. A shuffled batch takes fewer samples from
//! each shard the more shards there are, so an epoch's time would grow faster than the data. Consecutive batches are
//! therefore *bundled*, until each opening serves several samples.
//!
//! Small batches that come wholly from the shuffle buffer are bundled too. Each request wakes threads, and on a GPU makes
//! some calls of the driver, which costs about as much as copying such a batch.

use crate::loader::schema::Schema;

/// A bundle should take this many samples from each shard that it opens. More would gain little, and take memory.
const SHARING: u64 = 4;

/// Only samples of up to this size are bundled, since opening a shard costs little beside reading a larger one.
const SAMPLE_BYTES: u64 = 64 << 10;

/// A bundle holds at most this many bytes, samples and batches, and one part in `MEMORY_SHARE` of the working memory.
/// The limit on samples is what the read planner groups together.
const MOST_BYTES: u64 = 16 << 20;
const MOST_SAMPLES: u64 = 16_384;
const MOST_BATCHES: u64 = 256;
const MEMORY_SHARE: u64 = 8;

/// A bundle of batches from the shuffle buffer holds at most this many bytes, which stay in the CPU's caches, and this
/// many batches.
const GATHERED_BYTES: u64 = 2 << 20;
const GATHERED_BATCHES: u64 = 64;

/// How many batches a bundle has, if every variable comes from the shuffle buffer.
pub fn gathered_batches(schema: &Schema, batch_size: u64) -> u64 {
    let bytes = GATHERED_BYTES.min(schema.engine.context().budget.bytes() / MEMORY_SHARE);
    let samples = (bytes / schema.sample_bytes().max(1)).min(MOST_SAMPLES);
    (samples / batch_size).clamp(1, GATHERED_BATCHES)
}

/// How many batches a bundle has, if these `direct` variables are read from storage in a uniform order.
pub fn batches(schema: &Schema, direct: &[usize], batch_size: u64) -> u64 {
    // An object store is asked for each range, and opens nothing.
    if schema.arrays.iter().flatten().any(|array| array.joined.is_remote()) {
        return 1;
    }
    let objects = direct.iter().filter_map(|&variable| {
        let axis = schema.variables[variable].views[0].sample_axis()?;
        let layouts = schema.arrays[variable][0].joined.parts_along(axis).map(|part| &part.source.layout);
        let objects = layouts.map(|layout| layout.shape[axis].div_ceil(layout.object_shape()[axis].max(1))).sum();
        (schema.length / SHARING >= objects).then_some(objects)
    });
    let memory = schema.engine.context().budget.bytes();
    objects.map(|objects| for_objects(objects, batch_size, schema.sample_bytes(), memory)).max().unwrap_or(1)
}

fn for_objects(objects: u64, batch_size: u64, sample_bytes: u64, memory: u64) -> u64 {
    let room = (MOST_BYTES.min(memory / MEMORY_SHARE) / sample_bytes.max(1)).min(MOST_SAMPLES);
    let batches = objects.saturating_mul(SHARING).div_ceil(batch_size).min(room / batch_size).min(MOST_BATCHES);
    // With fewer samples than half the objects, too few samples would share an object.
    let meet = batches * batch_size >= objects / 2;
    if meet && sample_bytes <= SAMPLE_BYTES { batches.max(1) } else { 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn a_bundle_grows_with_the_shards_as_far_as_its_limits_allow() {
        assert_eq!([1, 50, 500, 5000].map(|shards| for_objects(shards, 100, 1024, GIB)), [1, 2, 20, 163]);
        assert_eq!(for_objects(5000, 100, 4096, GIB), 40);
        assert_eq!(for_objects(500, 100, 1024, 8 << 20), 10);
        assert_eq!(for_objects(500, 1, 1024, GIB), 256);
    }

    #[test]
    fn batches_stay_alone_where_bundling_would_only_take_memory() {
        assert_eq!(for_objects(50_000, 100, 1024, GIB), 1, "too many shards");
        assert_eq!(for_objects(50, 2, 1 << 20, GIB), 1, "large samples");
        assert_eq!(for_objects(u64::MAX, 1 << 32, 0, GIB), 1, "a batch beyond the limits");
    }
}
