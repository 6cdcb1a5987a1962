//! Chooses the decode route of each array in a request: the CPU, or one of the GPU's decoders.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    decoder::{Codec, DecodeLoad, GpuDecoder},
    device::Gpu,
    health::{CheckOutcome, Feature},
    rates::{Candidate, Demand},
    route::{self, DecodeRoute},
    sizes,
    tiled::LEAST_TILED_LZ_BYTES,
};
use crate::{
    Decode,
    error::{Result, bail},
    fetch::{ReadContext, Source},
    memory,
    plan::Plan,
    zarr::Layout,
};

const ASKED_FOR_CPU: &str = "decode=\"cpu\" asks for it";
const NOT_COMPRESSED: &str = "its chunks are not compressed";

/// The codec of an array that the GPU may decode, or the reason why it may not.
fn gpu_codec(layout: &Layout, decode: Decode) -> Result<Option<Codec>, &'static str> {
    if decode == Decode::Cpu { Err(ASKED_FOR_CPU) } else { Codec::of_chunks(&layout.codec, layout.chunk_bytes) }
}

/// Describes how an array would be decoded on its way to a GPU, as far as that is known without starting one.
pub fn describe(layout: &Layout, decode: Decode) -> String {
    match gpu_codec(layout, decode) {
        Err(reason) => format!("CPU: {reason}"),
        Ok(None) => format!("GPU: {NOT_COMPRESSED}"),
        Ok(Some(codec)) => {
            let condition =
                if decode == Decode::Auto { ", where a read has enough of them to beat the CPU" } else { "" };
            format!("GPU: {}{condition}", route::takes_streams(codec.decoder()))
        }
    }
}

/// The route that the layout, the caller and the device allow, before speed is considered. It uses the GPU if it can.
fn allowed(gpu: &Gpu, source: &Source, decode: Decode) -> Result<DecodeRoute> {
    let rates = gpu.rates.of(source);
    let mut route = DecodeRoute {
        codec: None,
        on_gpu: true,
        decoder: None,
        trial_decoder: None,
        reason: NOT_COMPRESSED.into(),
        rates,
    };
    match gpu_codec(&source.layout, decode) {
        Err(reason) => route.use_cpu(reason.into()),
        Ok(codec) => route.codec = codec,
    }
    if let Some(codec) = route.codec {
        route.use_decoder(codec.decoder());
    }
    for feature in route::features(&source.layout, route.decoder) {
        match gpu.health.outcome(feature).filter(|_| route.on_gpu) {
            None | Some(CheckOutcome::Passed) => {}
            Some(CheckOutcome::Missing(cause)) => route.use_cpu(cause.to_string()),
            Some(CheckOutcome::Failed(cause)) if decode == Decode::Gpu => {
                bail!(
                    Device,
                    "{feature} failed its self-check: {cause}; use decode=\"auto\", and see `zarrdirect doctor`"
                )
            }
            Some(CheckOutcome::Failed(cause)) => route.use_cpu(format!("{feature} failed its self-check: {cause}")),
        }
    }
    Ok(route)
}

/// Chooses the route of each source. `plan` is the request's first plan, which is taken as typical of the rest. A
/// feature that has not been checked yet is assumed to work.
pub fn choose(
    gpu: &Gpu,
    context: &ReadContext,
    sources: &[Arc<Source>],
    plan: Option<&Plan>,
    decode: Decode,
) -> Result<Vec<DecodeRoute>> {
    let allowed =
        |source: &Arc<Source>| allowed(gpu, source, decode).map_err(|error| source.location.with_location(error));
    let mut routes = sources.iter().map(allowed).collect::<Result<Vec<_>>>()?;
    let Some(plan) = plan else { return Ok(routes) };
    // Arrays of one codec share the launches of their waves, so they all take the same route.
    for (codec, loads) in loads(plan, sources, &routes) {
        let demand = Demand {
            codec,
            arrays: loads.iter().map(|(&source, &load)| (routes[source].rates.clone(), load)).collect(),
            threads: context.quota.threads(),
            requests: gpu.requests_under_way().max(1),
            is_shared: memory::has_consumer(gpu.context),
        };
        let load = demand.load();
        let takes_codec = |route: &DecodeRoute| route.on_gpu && route.codec == Some(codec);
        let all_checksummed = routes
            .iter()
            .zip(sources)
            .all(|(route, source)| !takes_codec(route) || route::has_checksum(&source.layout));
        let is_cached = decode == Decode::Auto && context.decoded.is_some();
        let mut candidates: Vec<(Candidate, usize)> = decoders(gpu, codec, load, all_checksummed)
            .map(|decoder| (Candidate::Gpu(decoder), sizes::rounds_of_waves(context, decoder, load)))
            .collect();
        candidates.extend((decode == Decode::Auto).then_some((Candidate::Cpu, 1)));
        let may_be_tried = |&decoder: &GpuDecoder| {
            demand.is_measured() && candidates.iter().any(|entry| entry.0 == Candidate::Gpu(decoder))
        };
        let trial_decoder = codec.nvcomp().filter(|_| !is_cached).filter(may_be_tried);
        let candidate = if is_cached { Candidate::Cpu } else { demand.choose(&candidates) };
        for route in routes.iter_mut().filter(|route| takes_codec(route)) {
            route.trial_decoder = trial_decoder;
            match candidate {
                Candidate::Gpu(decoder) => route.use_decoder(decoder),
                Candidate::Cpu if is_cached => route.use_cpu("the cache of decoded pieces is in host memory".into()),
                Candidate::Cpu => route.use_cpu(format!(
                    "{} threads are expected to be faster on {} streams of up to {} bytes",
                    demand.threads, load.streams, load.largest
                )),
            }
        }
    }
    Ok(routes)
}

/// The decoders that could decode the streams that `load` describes.
fn decoders(gpu: &Gpu, codec: Codec, load: DecodeLoad, is_checksummed: bool) -> impl Iterator<Item = GpuDecoder> {
    let tiled = Some(GpuDecoder::Tiled(codec))
        .filter(|&tiled| tiled != codec.decoder() && load.largest >= LEAST_TILED_LZ_BYTES);
    let others = [tiled, codec.nvcomp().filter(|_| is_checksummed)].into_iter().flatten();
    let may_work = |&decoder: &GpuDecoder| {
        matches!(gpu.health.outcome(Feature::Decoder(decoder)), None | Some(CheckOutcome::Passed))
    };
    [codec.decoder()].into_iter().chain(others.filter(may_work))
}

/// Estimates how much there is to decode, by codec and then by the index of the source.
fn loads(plan: &Plan, sources: &[Arc<Source>], routes: &[DecodeRoute]) -> BTreeMap<Codec, BTreeMap<usize, DecodeLoad>> {
    let mut loads: BTreeMap<Codec, BTreeMap<usize, DecodeLoad>> = BTreeMap::new();
    for object in &plan.objects {
        let source = object.source as usize;
        let route @ DecodeRoute { codec: Some(codec), on_gpu: true, .. } = &routes[source] else { continue };
        let layout = &sources[source].layout;
        let usual = route.stream_bytes(layout, layout.chunk_bytes);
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
