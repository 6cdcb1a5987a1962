//! How large a request's waves are, within its share of the memory budget.

use std::sync::Arc;

use super::{
    assemble::table_bytes,
    decode,
    decoder::{Decoder, Load},
    slab::{PAGE, Slab},
    tables::SCRATCH_ALIGNMENT,
    way::DecodeRoute,
};
use crate::{
    fetch::{Context, Gather, Source},
    plan::{Placement, Plan, Unit, granularity},
};

/// Waves of one request at once: one being read, one uploaded and one decoded.
pub const WAVES: usize = 3;

/// Tables that every wave has, however few its pieces.
pub const FIXED_TABLES: usize = 8 << 10;

/// What a wave decodes to, unless the budget is smaller or a piece is larger. That is a thousand Blosc streams or Zstd
/// blocks, and two or three such waves fill a large GPU. Larger ones would only overlap less.
const WAVE_BYTES: usize = 128 << 20;
const LEAST_SLAB_BYTES: usize = 1 << 20;

/// The greatest power of two, or three quarters of one, within `bytes`. The pool does not round such a size up.
fn whole(bytes: usize) -> usize {
    let half = (1 << bytes.max(4).ilog2()) / 2;
    [3 * half, 2 * half].into_iter().find(|&size| size <= bytes).unwrap_or(bytes)
}

/// `bytes` rounded up to one of four steps to each doubling, so that requests of similar sizes share their slabs.
fn rounded_up(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(PAGE))
}

/// The least slab in which pieces may take `bytes`.
pub fn slab_for(bytes: usize) -> usize {
    Slab::size_for(bytes + FIXED_TABLES + 2 * PAGE)
}

/// The size of a full wave's slab, where pieces that decode to `decoded` bytes take `needed`.
fn full_slab(context: &Context, decoded: usize, needed: usize) -> usize {
    let budget = context.budget.bytes() as usize;
    let wanted = whole(WAVE_BYTES.saturating_mul((needed / decoded.max(1)).clamp(2, 16)));
    whole(budget / WAVES).min(wanted).max(LEAST_SLAB_BYTES.min(whole(budget))).max(slab_for(0))
}

/// How many times a decoder's waves must run one after another to take `load`.
pub fn rounds_of_waves(context: &Context, decoder: Decoder, load: Load) -> usize {
    let needed = 2 * load.total + decode::scratch_bytes(decoder, load.streams, load.total, load.total);
    needed.div_ceil(WAVES * full_slab(context, load.total, needed)).min(load.streams)
}

/// The size of this request's slabs: that of a full wave, or less where `first` is all of it and needs less, or more
/// where one chunk may.
pub fn slab_bytes(
    context: &Context,
    sources: &[Arc<Source>],
    ways: &[DecodeRoute],
    first: Option<&Plan>,
    gathers: &[Gather],
    is_all: bool,
) -> usize {
    let mut total: usize = gathers.iter().flat_map(|gather| &gather.placements).map(whole_table_bytes).sum();
    let mut decoded = 0;
    let mut largest = 0;
    for (plan, object) in first.iter().flat_map(|plan| plan.objects.iter().map(move |object| (plan, object))) {
        let way = &ways[object.source as usize];
        let layout = &sources[object.source as usize].layout;
        let is_cut = granularity(&layout.codec).read != Unit::Chunk;
        let stream_bytes = way.stream_bytes(layout, layout.chunk_bytes);
        for chunk in &plan.chunks[object.chunks.clone()] {
            let placements: usize = plan.placements[chunk.placements.clone()].iter().map(whole_table_bytes).sum();
            let scratch = way.scratch_bytes(chunk.bytes.div_ceil(stream_bytes).max(1), chunk.bytes, chunk.bytes);
            let need = 2 * (chunk.bytes + SCRATCH_ALIGNMENT) + placements + scratch;
            total += need;
            decoded += chunk.bytes;
            largest = largest.max(if is_cut { 0 } else { need });
        }
    }
    let full = full_slab(context, decoded, total);
    let wanted = if is_all { rounded_up(slab_for(total)).max(LEAST_SLAB_BYTES).min(full) } else { full };
    wanted.max(slab_for(largest).min(whole(context.budget.bytes() as usize)))
}

pub fn whole_table_bytes(placement: &Placement) -> usize {
    table_bytes(placement, placement.len())
}
