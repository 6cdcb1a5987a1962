//! Measures the whole pipeline, from the store to tensors on the devices, through the public reader.

use std::time::Instant;

use super::{
    measure::{Measured, PassResult, PassRunner, Trial, or_reason},
    report::{Cache, Counted, Latency, Pipeline, Stage, ratio},
    survey::{Survey, required},
    workload::IN_FLIGHT,
};
use crate::{
    Array, Decode, Device, PendingRead, Stats,
    error::Result,
    reader::engine::{Engine, Settings},
};

/// Prepares the pipeline's trial. A cold run gets a second, warm one.
pub fn trials<'a>(survey: Option<&'a Survey>, devices: &[Device], cache: Cache) -> Result<Vec<Trial<'a>>> {
    let names = devices.iter().map(ToString::to_string).collect::<Vec<_>>().join(" + ");
    let trial = |stage, cache, method| {
        let work = or_reason(required(survey).and_then(|survey| work(survey, devices, None, IN_FLIGHT, cache)))?;
        Ok(Trial { stage, method, counts: Counted::Delivered, cache: Some(cache), work })
    };
    let bypasses_cache = |survey: &Survey| survey.workload.array.joined.parts[0].source.outgrows_cache;
    let also_warm = cache == Cache::Cold && survey.is_some_and(|survey| !bypasses_cache(survey));
    let warm = also_warm.then(|| trial(Stage::WarmPipeline, Cache::Warm, format!("to {names}, warm")));
    [trial(Stage::Pipeline, cache, format!("to {names}"))].into_iter().chain(warm).collect()
}

/// Prepares passes that send the batches to the devices in turn. Each device has its own memory budget, as a rank
/// would, and all share the cores.
pub fn work<'a>(
    survey: &'a Survey,
    devices: &[Device],
    decode: Option<Decode>,
    in_flight: usize,
    cache: Cache,
) -> Result<PassRunner<'a>> {
    let workload = &survey.workload;
    let array = &survey.workload.array;
    let handle_for = |&device| {
        let settings = array.engine.settings.clone();
        let engine = Engine::new(Settings { device, decode: decode.unwrap_or(settings.decode), ..settings })?;
        Ok(Array { engine, ..array.clone() })
    };
    let handles = devices.iter().map(handle_for).collect::<Result<Vec<_>>>()?;
    Ok(Box::new(move |deadline| {
        if cache == Cache::Cold {
            handles.iter().for_each(|handle| handle.engine.context().clear());
        }
        let before = array.stats();
        let start = |batch| Ok((Instant::now(), workload.select(&handles[batch % handles.len()], batch).submit()?));
        let finish = |(start, read): (Instant, PendingRead)| read.result().map(|_| start.elapsed().as_secs_f64());
        let latencies = survey.each_batch(in_flight * handles.len(), deadline, start, finish)?;
        let bytes = latencies.len() as u64 * workload.batch_bytes();
        Ok(PassResult { latencies, stats: Some([before, array.stats()]), ..PassResult::of(bytes) })
    }))
}

/// Sums up what the pipeline did over all of its repeats.
pub fn summarise(measured: &[Measured], survey: &Survey) -> Option<Pipeline> {
    let measured = measured.iter().find(|measured| measured.stage == Stage::Pipeline)?;
    let sum = |count: fn(&Stats) -> u64| -> u64 {
        measured.passes.iter().flat_map(|pass| &pass.stats).map(|[before, after]| count(after) - count(before)).sum()
    };
    let latencies: Vec<f64> = measured.passes.iter().flat_map(|pass| pass.latencies.iter().copied()).collect();
    let stored_bytes = sum(|stats| stats.bytes_read);
    let decoded_bytes = sum(|stats| stats.bytes_decoded);
    let delivered_bytes: u64 = measured.passes.iter().map(|pass| pass.bytes).sum();

    let workload = &survey.workload;
    let totals = &survey.totals;
    let wanted =
        (delivered_bytes / workload.dtype.size() as u64) as f64 * workload.array.layout().element.dtype.size() as f64;
    let compression_ratio = ratio(totals.decoded as f64, totals.stored as f64);
    let [on_cpu, on_gpu, absent] =
        [sum(|stats| stats.chunks_cpu), sum(|stats| stats.chunks_gpu), sum(|stats| stats.chunks_absent)]
            .map(|count| count as f64);
    Some(Pipeline {
        seconds: measured.wall_seconds,
        batches: latencies.len(),
        stored_bytes,
        decoded_bytes,
        delivered_bytes,
        uploaded_bytes: sum(|stats| stats.bytes_uploaded),
        cufile_bytes: sum(|stats| stats.bytes_cufile),
        reads: sum(|stats| stats.reads),
        compression_ratio,
        read_amplification: ratio(stored_bytes as f64 * compression_ratio, wanted),
        decode_amplification: ratio(decoded_bytes as f64, wanted),
        by_blosc_blocks: totals.has_blosc_blocks,
        gpu_share: ratio(on_gpu, on_cpu + on_gpu),
        absent_share: ratio(absent, on_cpu + on_gpu + absent),
        cores: measured.cores(),
        latency: Latency::of(latencies),
    })
}
