//! Decides, for each array of a request, whether the CPU or which of the GPU's decoders takes it.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    decoder::{Codec, Decoder, Load},
    device::Gpu,
    health::{Feature, Outcome},
    rates::{Demand, Route},
    sizes,
    tiled::LEAST_TILED_LZ_BYTES,
    way::{self, DecodeRoute},
};
use crate::{
    Decode,
    error::{Result, bail},
    fetch::{Context, Source},
    memory,
    plan::Plan,
    zarr::Layout,
};

const ASKED_FOR_CPU: &str = "decode=\"cpu\" asks for it";
const NOT_COMPRESSED: &str = "its chunks are not compressed";

/// The codec of an array that the GPU may take, or why it may not.
fn gpu_codec(layout: &Layout, decode: Decode) -> Result<Option<Codec>, &'static str> {
    if decode == Decode::Cpu { Err(ASKED_FOR_CPU) } else { Codec::of_chunks(&layout.codec, layout.chunk_bytes) }
}

/// How an array would be decoded on its way to a GPU, as far as can be told without starting one.
pub fn describe(layout: &Layout, decode: Decode) -> String {
    match gpu_codec(layout, decode) {
        Err(reason) => format!("CPU: {reason}"),
        Ok(None) => format!("GPU: {NOT_COMPRESSED}"),
        Ok(Some(codec)) => {
            let condition =
                if decode == Decode::Auto { ", where a read has enough of them to beat the CPU" } else { "" };
            format!("GPU: {}{condition}", way::takes_streams(codec.decoder()))
        }
    }
}

/// The way that the layout, the caller and the device allow. It is on the GPU wherever that can be.
fn allowed(gpu: &Gpu, source: &Source, decode: Decode) -> Result<DecodeRoute> {
    let rates = gpu.rates.of(source);
    let mut way =
        DecodeRoute { codec: None, on_gpu: true, decoder: None, contender: None, reason: NOT_COMPRESSED.into(), rates };
    match gpu_codec(&source.layout, decode) {
        Err(reason) => way.use_cpu(reason.into()),
        Ok(codec) => way.codec = codec,
    }
    if let Some(codec) = way.codec {
        way.use_decoder(codec.decoder());
    }
    for feature in way::features(&source.layout, way.decoder) {
        match gpu.health.outcome(feature).filter(|_| way.on_gpu) {
            None | Some(Outcome::Passed) => {}
            Some(Outcome::Missing(cause)) => way.use_cpu(cause.to_string()),
            Some(Outcome::Failed(cause)) if decode == Decode::Gpu => {
                bail!(
                    Device,
                    "{feature} failed its self-check: {cause}; use decode=\"auto\", and see `zarrdirect doctor`"
                )
            }
            Some(Outcome::Failed(cause)) => way.use_cpu(format!("{feature} failed its self-check: {cause}")),
        }
    }
    Ok(way)
}

/// The way of each source. `plan` is the request's first, which stands for the rest. A feature that has not been
/// checked yet counts as working.
pub fn choose(
    gpu: &Gpu,
    context: &Context,
    sources: &[Arc<Source>],
    plan: Option<&Plan>,
    decode: Decode,
) -> Result<Vec<DecodeRoute>> {
    let allowed =
        |source: &Arc<Source>| allowed(gpu, source, decode).map_err(|error| source.location.with_location(error));
    let mut ways = sources.iter().map(allowed).collect::<Result<Vec<_>>>()?;
    let Some(plan) = plan else { return Ok(ways) };
    // Arrays of one codec share their waves' launches, so they go one way.
    for (codec, loads) in loads(plan, sources, &ways) {
        let demand = Demand {
            codec,
            arrays: loads.iter().map(|(&source, &load)| (ways[source].rates.clone(), load)).collect(),
            threads: context.quota.threads(),
            requests: gpu.requests_under_way().max(1),
            is_shared: memory::has_consumer(gpu.context),
        };
        let load = demand.load();
        let takes_codec = |way: &DecodeRoute| way.on_gpu && way.codec == Some(codec);
        let all_checksummed =
            ways.iter().zip(sources).all(|(way, source)| !takes_codec(way) || way::has_checksum(&source.layout));
        let is_cached = decode == Decode::Auto && context.decoded.is_some();
        let mut routes: Vec<(Route, usize)> = decoders(gpu, codec, load, all_checksummed)
            .map(|decoder| (Route::Gpu(decoder), sizes::rounds_of_waves(context, decoder, load)))
            .collect();
        routes.extend((decode == Decode::Auto).then_some((Route::Cpu, 1)));
        let is_contested =
            |&decoder: &Decoder| demand.is_measured() && routes.iter().any(|entry| entry.0 == Route::Gpu(decoder));
        let contender = codec.nvcomp().filter(|_| !is_cached).filter(is_contested);
        let route = if is_cached { Route::Cpu } else { demand.choose(&routes) };
        for way in ways.iter_mut().filter(|way| takes_codec(way)) {
            way.contender = contender;
            match route {
                Route::Gpu(decoder) => way.use_decoder(decoder),
                Route::Cpu if is_cached => way.use_cpu("the cache of decoded pieces is in host memory".into()),
                Route::Cpu => way.use_cpu(format!(
                    "{} threads are expected to be faster on {} streams of up to {} bytes",
                    demand.threads, load.streams, load.largest
                )),
            }
        }
    }
    Ok(ways)
}

/// The decoders that could take `load`.
fn decoders(gpu: &Gpu, codec: Codec, load: Load, is_checksummed: bool) -> impl Iterator<Item = Decoder> {
    let tiled =
        Some(Decoder::Tiled(codec)).filter(|&tiled| tiled != codec.decoder() && load.largest >= LEAST_TILED_LZ_BYTES);
    let others = [tiled, codec.nvcomp().filter(|_| is_checksummed)].into_iter().flatten();
    let may_work =
        |&decoder: &Decoder| matches!(gpu.health.outcome(Feature::Decoder(decoder)), None | Some(Outcome::Passed));
    [codec.decoder()].into_iter().chain(others.filter(may_work))
}

/// About what there is to decode of each codec, by the index of the source.
fn loads(plan: &Plan, sources: &[Arc<Source>], ways: &[DecodeRoute]) -> BTreeMap<Codec, BTreeMap<usize, Load>> {
    let mut loads: BTreeMap<Codec, BTreeMap<usize, Load>> = BTreeMap::new();
    for object in &plan.objects {
        let source = object.source as usize;
        let way @ DecodeRoute { codec: Some(codec), on_gpu: true, .. } = &ways[source] else { continue };
        let layout = &sources[source].layout;
        let usual = way.stream_bytes(layout, layout.chunk_bytes);
        let load = loads.entry(*codec).or_default().entry(source).or_default();
        for chunk in &plan.chunks[object.chunks.clone()] {
            let each = usual.min(chunk.bytes).max(1);
            let placements = &plan.placements[chunk.placements.clone()];
            let spanned: usize =
                placements.iter().map(|placement| placement.hull().len() * layout.element.dtype.size()).sum();
            load.add(spanned.div_ceil(each).min(chunk.bytes / each).max(1), each);
        }
    }
    loads
}
