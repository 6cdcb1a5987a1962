//! Decides, for each array of a request, whether the GPU or the CPU decodes it.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    decoder::{Decoder, Load},
    device::Gpu,
    health::{Feature, Health, Outcome},
};
use crate::{
    Decode,
    cuda::Nvcomp,
    error::{Result, bail},
    fetch::{Context, Source},
    plan::Plan,
    zarr::{Layout, codec::Compressor},
};

/// What c-blosc's streams and blocks usually decode to. Only each frame knows for sure.
const BLOSC_STREAM_BYTES: usize = 128 << 10;

/// How one array's chunks are decoded.
#[derive(Debug, Clone)]
pub struct Way {
    /// The decoder that the metadata leads one to expect, if the chunks are compressed.
    pub decoder: Option<Decoder>,
    pub on_gpu: bool,
    pub reason: String,
}

impl Way {
    /// The way that the layout, the caller and the device allow. It is on the GPU wherever that can be.
    fn allowed(layout: &Layout, decode: Decode, health: &Health) -> Result<Self> {
        let on_cpu = |decoder, reason| Ok(Self { decoder, on_gpu: false, reason });
        let decoder = match Decoder::of_chunks(&layout.codec, layout.chunk_bytes) {
            _ if decode == Decode::Cpu => return on_cpu(None, "decode=\"cpu\" asks for it".into()),
            Err(reason) => return on_cpu(None, reason.into()),
            Ok(decoder) => decoder,
        };
        if decoder.is_some_and(Decoder::needs_checksum) && !has_checksum(layout) {
            return on_cpu(decoder, "nvCOMP is undefined on damaged Zstd, and no CRC32C covers its chunks".into());
        }
        for feature in features(layout, decoder) {
            match health.outcome(feature).unwrap_or(&Outcome::Passed) {
                Outcome::Passed => {}
                Outcome::Missing(cause) => return on_cpu(decoder, cause.to_string()),
                Outcome::Failed(cause) if decode == Decode::Gpu => {
                    bail!(
                        Device,
                        "{feature} failed its self-check: {cause}; use decode=\"auto\", and see `zarrdirect doctor`"
                    )
                }
                Outcome::Failed(cause) => return on_cpu(decoder, format!("{feature} failed its self-check: {cause}")),
            }
        }
        let reason =
            decoder.map_or("its chunks are not compressed".into(), |decoder| format!("{decoder} takes its streams"));
        Ok(Self { decoder, on_gpu: true, reason })
    }

    /// As `stats()` and `info` put it.
    pub fn describe(&self) -> String {
        format!("{}: {}", if self.on_gpu { "GPU" } else { "CPU" }, self.reason)
    }
}

fn has_checksum(layout: &Layout) -> bool {
    layout.codec.fast().is_some_and(|chain| chain.crc32c)
}

/// What the GPU uses to decode an array with `decoder`.
pub fn features(layout: &Layout, decoder: Option<Decoder>) -> impl Iterator<Item = Feature> + use<> {
    let checksum = has_checksum(layout).then_some(Feature::Crc32c);
    [Some(Feature::Assembly), checksum, decoder.map(Feature::Decoder)].into_iter().flatten()
}

/// How an array would be decoded on its way to a GPU, as far as can be told without starting one.
pub fn describe(layout: &Layout, decode: Decode) -> String {
    let health = Health::default();
    let needed = Decoder::of_chunks(&layout.codec, layout.chunk_bytes)
        .ok()
        .flatten()
        .filter(|decoder| decoder.nvcomp_format().is_some());
    if let Some((decoder, cause)) = needed.and_then(|decoder| Some((decoder, Nvcomp::get().err()?))) {
        health.record(Feature::Decoder(decoder), Outcome::Missing(cause));
    }
    match Way::allowed(layout, decode, &health) {
        Ok(way @ Way { on_gpu: true, decoder: Some(_), .. }) if decode == Decode::Auto => {
            format!("{}, where a read has enough of them to beat the CPU", way.describe())
        }
        Ok(way) => way.describe(),
        Err(error) => error.to_string(),
    }
}

/// The way of each source. `plan` is the request's first, which stands for the rest.
pub fn choose(
    gpu: &Gpu,
    context: &Context,
    sources: &[Arc<Source>],
    plan: Option<&Plan>,
    decode: Decode,
) -> Result<Vec<Way>> {
    let allowed = |source: &Arc<Source>| {
        Way::allowed(&source.layout, decode, &gpu.health).map_err(|error| source.location.blame(error))
    };
    let mut ways = sources.iter().map(allowed).collect::<Result<Vec<_>>>()?;
    let (Decode::Auto, Some(plan)) = (decode, plan) else { return Ok(ways) };
    for (decoder, load) in loads(plan, sources, &ways) {
        // Streams beyond those that the budget holds must wait their turn, and add nothing to the GPU's speed.
        let at_once =
            load.total.min(context.budget.bytes() as usize / (2 + decoder.scratch_factor())).max(load.largest);
        let threads = context.lane.threads().min(load.streams);
        let against = match context.decoded {
            Some(_) => Some("the cache of decoded pieces is in host memory".into()),
            None if gpu.rates.prefer_gpu(decoder, Load { total: at_once, ..load }, threads) => None,
            None => Some(format!(
                "{threads} threads beat {decoder} on {} streams of up to {} bytes",
                load.streams, load.largest
            )),
        };
        let Some(reason) = against else { continue };
        for way in ways.iter_mut().filter(|way| way.on_gpu && way.decoder == Some(decoder)) {
            (way.on_gpu, way.reason) = (false, reason.clone());
        }
    }
    Ok(ways)
}

/// About what each decoder would have to do.
fn loads(plan: &Plan, sources: &[Arc<Source>], ways: &[Way]) -> BTreeMap<Decoder, Load> {
    let mut loads = BTreeMap::new();
    for object in &plan.objects {
        let Way { decoder: Some(decoder), on_gpu: true, .. } = ways[object.source as usize] else { continue };
        let layout = &sources[object.source as usize].layout;
        let is_blosc = layout.codec.fast().is_some_and(|chain| chain.compressor == Some(Compressor::Blosc));
        let load = loads.entry(decoder).or_insert(Load { streams: 0, largest: 0, total: 0 });
        for chunk in &plan.chunks[object.chunks.clone()] {
            let each = if is_blosc { chunk.bytes.min(BLOSC_STREAM_BYTES) } else { chunk.bytes }.max(1);
            let spanned = plan.placements[chunk.placements.clone()]
                .iter()
                .map(|placement| placement.hull().len() * layout.element.dtype.size());
            let streams = spanned.map(|bytes| bytes.div_ceil(each)).sum::<usize>().min(chunk.bytes.div_ceil(each));
            *load = Load {
                streams: load.streams + streams,
                largest: load.largest.max(each),
                total: load.total + streams * each,
            };
        }
    }
    loads
}
