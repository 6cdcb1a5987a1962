//! Chooses the size of a request's slabs, within its share of the memory budget.

use std::sync::Arc;

use super::{
    assemble::table_bytes,
    decode,
    decoder::{DecodeLoad, GpuDecoder},
    route::DecodeRoute,
    slab::{PAGE, Slab},
    tables::SCRATCH_ALIGNMENT,
};
use crate::{
    fetch::{Gather, ReadContext, Source},
    plan::{Placement, Plan, Unit, granularity},
};

/// The waves of one request that may exist at once: one being read, one being uploaded and one being decoded.
pub const WAVES: usize = 3;

/// The bytes of tables that every wave has, however few its pieces are.
pub const FIXED_TABLES: usize = 8 << 10;

/// The bytes that a wave decodes to, unless the budget is smaller or one piece is larger. That is a thousand Blosc
/// streams or Zstd blocks, and two or three such waves fill a large GPU. Larger waves would only overlap less.
const WAVE_BYTES: usize = 128 << 20;
const LEAST_SLAB_BYTES: usize = 1 << 20;

/// The largest power of two, or three quarters of one, that is at most `bytes`. The pool does not round such a size up.
fn pool_size_within(bytes: usize) -> usize {
    let half = (1 << bytes.max(4).ilog2()) / 2;
    [3 * half, 2 * half].into_iter().find(|&size| size <= bytes).unwrap_or(bytes)
}

/// Rounds `bytes` up to one of four sizes between powers of two, so that requests of similar sizes can reuse each
/// other's slabs.
fn rounded_up(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(PAGE))
}

/// The size of the smallest slab that has `bytes` of room for pieces.
pub fn slab_for(bytes: usize) -> usize {
    Slab::size_for(bytes + FIXED_TABLES + 2 * PAGE)
}

/// The size of a full wave's slab, if pieces that decode to `decoded` bytes take `needed` bytes of it.
fn full_slab(context: &ReadContext, decoded: usize, needed: usize) -> usize {
    let budget = context.budget.bytes() as usize;
    let wanted = pool_size_within(WAVE_BYTES.saturating_mul((needed / decoded.max(1)).clamp(2, 16)));
    pool_size_within(budget / WAVES).min(wanted).max(LEAST_SLAB_BYTES.min(pool_size_within(budget))).max(slab_for(0))
}

/// How many times a decoder's waves must run one after another to take `load`.
pub fn rounds_of_waves(context: &ReadContext, decoder: GpuDecoder, load: DecodeLoad) -> usize {
    let needed = 2 * load.total + decode::scratch_bytes(decoder, load.streams, load.total, load.total);
    needed.div_ceil(WAVES * full_slab(context, load.total, needed)).min(load.streams)
}

/// The size of a request's slabs. It is that of a full wave, but less if `first` is the only plan and needs less, and
/// more if a single chunk may need more.
pub fn slab_bytes(
    context: &ReadContext,
    sources: &[Arc<Source>],
    routes: &[DecodeRoute],
    first: Option<&Plan>,
    gathers: &[Gather],
    is_only_plan: bool,
) -> usize {
    let mut total: usize = gathers.iter().flat_map(|gather| &gather.placements).map(whole_table_bytes).sum();
    let mut decoded = 0;
    let mut largest = 0;
    for (plan, object) in first.iter().flat_map(|plan| plan.objects.iter().map(move |object| (plan, object))) {
        let route = &routes[object.source as usize];
        let layout = &sources[object.source as usize].layout;
        let is_cut = granularity(&layout.codec).read != Unit::Chunk;
        let stream_bytes = route.stream_bytes(layout, layout.chunk_bytes);
        for chunk in &plan.chunks[object.chunks.clone()] {
            let placements: usize = plan.placements[chunk.placements.clone()].iter().map(whole_table_bytes).sum();
            let scratch = route.scratch_bytes(chunk.bytes.div_ceil(stream_bytes).max(1), chunk.bytes, chunk.bytes);
            let need = 2 * (chunk.bytes + SCRATCH_ALIGNMENT) + placements + scratch;
            total += need;
            decoded += chunk.bytes;
            largest = largest.max(if is_cut { 0 } else { need });
        }
    }
    let full = full_slab(context, decoded, total);
    let wanted = if is_only_plan { rounded_up(slab_for(total)).max(LEAST_SLAB_BYTES).min(full) } else { full };
    wanted.max(slab_for(largest).min(pool_size_within(context.budget.bytes() as usize)))
}

/// The bytes of tables that it takes to assemble all of a placement.
pub fn whole_table_bytes(placement: &Placement) -> usize {
    table_bytes(placement, placement.len())
}
