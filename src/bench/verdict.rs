//! Names the stage that limits a run, and what to change.

use super::{
    report::{Cache, Expectation, Figure, Pipeline, Report, Stage, Verdict, fastest, ratio},
    text::{bytes, rate},
};

/// From this amplification on, wasted work matters more than a stage's speed.
const WASTEFUL: f64 = 1.5;

/// A figure below this share of its ceiling is held back by something else.
const FAR_BELOW: f64 = 0.5;

/// A pipeline that beats its limit by more than this shows that the stages were not measured well.
const NOISE: f64 = 1.15;

/// Storage serves smaller reads by their number, and not by their bytes.
const SMALL_READ: f64 = (64 << 10) as f64;

/// A smaller batch costs more to start than to make.
const SMALL_BATCH: f64 = (1 << 20) as f64;

/// Data that compresses less than this is as good as not compressed.
const COMPRESSED: f64 = 1.1;

/// From this share on, holes, absent chunks or repeated reads are worth a sentence.
const NOTABLE: f64 = 0.05;

/// Other processes distort the figures once they take this share of the cores.
const CONTENDED: f64 = 0.15;

/// The rate that one resource allows. The resources are storage, the cores, the bus and the GPU.
struct ResourceLimit<'a> {
    /// The stage that takes most of the resource's time.
    slowest: &'a Figure,
    /// The rate, in delivered bytes a second.
    ceiling: f64,
    /// Whether other stages use the resource too.
    is_shared: bool,
    on_cores: bool,
}

pub fn of(report: &Report) -> Verdict {
    let mut verdict = limit_and_remedy(report);
    caveats(report).iter().for_each(|caveat| verdict.sentence += &format!(" {caveat}."));
    verdict
}

/// Judges the best rate from storage to host against `expected`. A rate that is not storage's never meets it.
pub fn of_expectation(report: &Report, expected: f64) -> Expectation {
    let swept = fastest(&report.sweep).map(|point| point.bytes_per_second);
    let best = report.best(Stage::StorageToHost).map(|figure| figure.bytes_per_second);
    let any_rate = swept.into_iter().chain(best).reduce(f64::max);
    let measured = any_rate.filter(|_| report.settings.cache == Cache::Cold);
    let met = measured.is_some_and(|measured| measured >= expected);
    let finding = match (measured, any_rate) {
        (Some(measured), _) if !met && is_contended(report) => {
            format!("storage gave {}, but other processes kept the cores busy", rate(measured))
        }
        (Some(measured), _) if report.conditions.on_file_server => {
            format!("the file server gave {}, which may have come from its cache", rate(measured))
        }
        (Some(measured), _) => format!("storage gave {}", rate(measured)),
        (None, Some(_)) => "the data came from the page cache, so storage was not measured".into(),
        (None, None) => "no file could be read block by block, so storage was not measured".into(),
    };
    let sentence =
        format!("{}: {} was expected, and {finding}.", if met { "PASSED" } else { "FAILED" }, rate(expected));
    Expectation { expected_bytes_per_second: expected, measured_bytes_per_second: measured, met, sentence }
}

fn is_contended(report: &Report) -> bool {
    report.conditions.busy_cores >= CONTENDED * report.machine.cores as f64
}

/// Lists each reason why the figures are not those of this storage and these cores alone.
fn caveats(report: &Report) -> Vec<String> {
    let Report { conditions, machine, settings, pipeline, .. } = report;
    let is_cold = settings.cache == Cache::Cold;
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let mut caveats = Vec::new();
    if is_contended(report) {
        caveats.push(format!(
            "Other processes kept the cores busy for {} of the time, so the figures are below an idle machine's",
            percent(conditions.busy_cores / machine.cores as f64)
        ));
    }
    if !is_cold && report.best(Stage::StorageToHost).is_some() {
        caveats.push("The data came from memory, so no figure is a drive's".into());
    }
    if is_cold && conditions.on_file_server {
        caveats.push("The file server's own cache could not be emptied, so the figures may not be its drives'".into());
    }
    if conditions.hole_share >= NOTABLE {
        let effect = match pipeline {
            Some(_) => "the store's reads and the pipeline get without any storage",
            None => "were left out",
        };
        caveats.push(format!("{} of the bytes lie in holes, which {effect}", percent(conditions.hole_share)));
    }
    if is_cold && conditions.reread_share >= NOTABLE {
        caveats.push(format!(
            "At least {} of the store's reads repeat earlier ones, which the page cache may serve",
            percent(conditions.reread_share)
        ));
    }
    if let Some(share) = pipeline.as_ref().map(|it| it.absent_share).filter(|share| (NOTABLE..1.0).contains(share)) {
        caveats.push(format!("{} of the chunks are absent, and are delivered without any read", percent(share)));
    }
    caveats
}

fn limit_and_remedy(report: &Report) -> Verdict {
    let verdict = |limiting_stage, finding: String, remedy: String| Verdict {
        limiting_stage,
        sentence: format!("{finding}: {remedy}."),
        remedy,
    };
    let Some((pipeline, whole)) = report.pipeline.as_ref().zip(report.best(Stage::Pipeline)) else {
        return match report.best(Stage::StorageToHost) {
            Some(storage) => {
                let upload = report.best(Stage::HostToDevice).filter(|upload| upload.ceiling < storage.ceiling);
                let limit = upload.unwrap_or(storage);
                let is_cached = limit.stage == Stage::StorageToHost && report.settings.cache == Cache::Warm;
                let stage = if is_cached { "the copy from the page cache" } else { name(limit.stage) };
                let finding = format!("The limiting stage is {stage}, at {} ({})", rate(limit.ceiling), limit.method);
                verdict(Some(limit.stage), finding, remedy_for_file(report, limit))
            }
            None => verdict(None, "No stage could run".into(), "see the reasons above".into()),
        };
    };
    let Some(ResourceLimit { slowest: limit, ceiling, is_shared, on_cores }) = limit(report, pipeline) else {
        let finding = "No stage limits these batches, since none of their chunks is stored".into();
        return verdict(None, finding, "measure a store that has been written".into());
    };
    let stage = if on_cores && limit.stage == Stage::StoreReads {
        "reading, by the cores that it takes"
    } else {
        name(limit.stage)
    };
    let sharing = match (is_shared, on_cores) {
        (false, _) => "",
        (true, true) => " with the cores' other work",
        (true, false) => " with the GPU's other work",
    };
    let allowed = rate(ceiling);
    let delivered = rate(whole.ceiling);
    let finding = if whole.ceiling <= NOISE * ceiling {
        format!(
            "The limiting stage is {stage}, which{sharing} allows {allowed} where the pipeline delivers {delivered}"
        )
    } else {
        format!(
            "The limiting stage is likely {stage}, though the pipeline's {delivered} is more than the {allowed} that it gave alone{sharing} (a longer --seconds or a quieter machine would tell)"
        )
    };
    let remedy = match limit.stage {
        _ if whole.ceiling < FAR_BELOW * ceiling
            && ratio(pipeline.delivered_bytes as f64, pipeline.batches as f64) < SMALL_BATCH =>
        {
            "use larger batches, since starting each of these costs more than any stage".into()
        }
        Stage::StorageToDevice | Stage::StoreReads => waste(pipeline, "read", pipeline.read_amplification)
            .or_else(|| small_reads(report, pipeline, limit))
            .unwrap_or_else(|| {
                if on_cores { more_cores(report, ceiling) } else { remedy_for_storage(report, pipeline, limit) }
            }),
        Stage::HostToDevice if pipeline.gpu_share < 0.5 && pipeline.compression_ratio > COMPRESSED => {
            "decode on the GPU (--decode gpu), so that only compressed bytes cross the bus".into()
        }
        Stage::HostToDevice => waste(pipeline, "read", pipeline.read_amplification).unwrap_or_else(|| {
            "store a narrower type or compress harder, and keep each rank on the socket of its GPU".into()
        }),
        Stage::CpuAssembly | Stage::GpuAssembly
            if report.subject.array.as_ref().is_some_and(|array| array.transposed) =>
        {
            "store the chunks in C order, so that assembly is a copy and not a transpose".into()
        }
        Stage::GpuAssembly => "deliver a narrower type, or crops that are longer along the last dimension".into(),
        Stage::CpuAssembly => more_cores(report, ceiling),
        _ => waste(pipeline, "decode", pipeline.decode_amplification)
            .unwrap_or_else(|| remedy_for_decoding(report, limit, ceiling)),
    };
    verdict(Some(limit.stage), finding, remedy)
}

fn name(stage: Stage) -> &'static str {
    match stage {
        Stage::StorageToHost | Stage::StoreReads | Stage::StorageToDevice => "storage",
        Stage::HostToDevice => "the copy from host to device",
        Stage::CpuDecode => "decoding on the CPU",
        Stage::GpuDecode => "decoding on the GPU",
        Stage::CpuAssembly => "assembly on the CPU",
        Stage::GpuAssembly => "assembly on the GPU",
        Stage::Pipeline | Stage::WarmPipeline => "the pipeline",
    }
}

/// Finds the resource that allows the lowest rate.
///
/// Stages on different resources overlap. Those on one resource take turns, so their times add up.
fn limit<'a>(report: &'a Report, pipeline: &Pipeline) -> Option<ResourceLimit<'a>> {
    let to_gpu = !report.machine.gpus.is_empty();
    let by_gpu = pipeline.gpu_share >= 0.5;
    let by_cufile = pipeline.cufile_bytes > pipeline.stored_bytes / 2;
    let is_copy = report.settings.cache == Cache::Warm && report.best(Stage::StorageToHost).is_some();
    // Reading takes the cores that decode too: some of their time, or all of it for a copy from the page cache.
    let cores = report.best(Stage::StoreReads).map_or(0.0, |reads| reads.cores / report.machine.cores as f64);
    let reading = if is_copy { 1.0 } else { cores.min(1.0) };
    let share = |is_used: bool| f64::from(is_used);
    let storage = [(Stage::StoreReads, share(!by_cufile && !is_copy)), (Stage::StorageToDevice, share(by_cufile))];
    let cpu = [
        (Stage::StoreReads, reading * share(!by_cufile)),
        (Stage::CpuDecode, share(!by_gpu)),
        (Stage::CpuAssembly, share(!to_gpu)),
    ];
    let bus = [(Stage::HostToDevice, share(to_gpu && !by_cufile))];
    let gpu = [(Stage::GpuDecode, share(by_gpu)), (Stage::GpuAssembly, share(to_gpu))];

    let limit_of = |(stages, on_cores): (&[(Stage, f64)], bool)| {
        let time =
            |&(stage, share): &(Stage, f64)| report.best(stage).map(|figure| (figure, ratio(share, figure.ceiling)));
        let times: Vec<(&Figure, f64)> = stages.iter().filter_map(time).filter(|(_, time)| *time > 0.0).collect();
        let (slowest, _) = times.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let ceiling = 1.0 / times.iter().map(|(_, time)| time).sum::<f64>();
        Some(ResourceLimit { slowest, ceiling, is_shared: times.len() > 1, on_cores })
    };
    let resources = [(&storage[..], false), (&cpu, true), (&bus, false), (&gpu, false)];
    resources.into_iter().filter_map(limit_of).min_by(|a, b| a.ceiling.total_cmp(&b.ceiling))
}

fn waste(pipeline: &Pipeline, verb: &str, amplification: f64) -> Option<String> {
    let piece =
        if pipeline.by_blosc_blocks { "a smaller Blosc block, or chunks" } else { "smaller chunks, in shards," };
    (amplification >= WASTEFUL).then(|| {
        format!("these batches {verb} {amplification:.1} times what they use, so store {piece} closer to the shape of a sample")
    })
}

fn small_reads(report: &Report, pipeline: &Pipeline, reads: &Figure) -> Option<String> {
    let mean = ratio(pipeline.stored_bytes as f64, pipeline.reads as f64);
    // Blocks of small files are small reads too, and show nothing of what larger ones would get.
    let blocks = report
        .best(Stage::StorageToHost)
        .filter(|_| report.subject.array.as_ref().is_some_and(|array| array.shards.is_some()));
    (mean < SMALL_READ && blocks.is_none_or(|blocks| reads.bytes_per_second < FAR_BELOW * blocks.bytes_per_second)).then(|| {
        format!("its reads are of {} each, so use larger chunks or shards, or shuffle runs of samples (shuffle=\"chunks\")", bytes(mean))
    })
}

fn remedy_for_storage(report: &Report, pipeline: &Pipeline, reads: &Figure) -> String {
    match report.best(Stage::StorageToHost).map(|blocks| blocks.bytes_per_second) {
        Some(blocks) if reads.bytes_per_second < FAR_BELOW * blocks => {
            format!("it gives {} to a deep queue, so use larger batches or fewer and larger files", rate(blocks))
        }
        _ if pipeline.compression_ratio < COMPRESSED => {
            "compress the chunks (Blosc with LZ4 or Zstd), or move the store to faster storage".into()
        }
        _ => "compress harder (Zstd, or fewer mantissa bits), or move the store to faster storage".into(),
    }
}

fn remedy_for_decoding(report: &Report, limit: &Figure, ceiling: f64) -> String {
    let is_fast = report.subject.array.as_ref().is_some_and(|array| array.fast_codecs);
    match report.best(Stage::GpuDecode) {
        _ if !is_fast => "these codecs have no fast path, so store the array with Blosc or Zstd".into(),
        _ if limit.stage == Stage::GpuDecode => {
            "give the GPU more streams at once, by larger batches or a smaller chunk or Blosc block".into()
        }
        Some(gpu) if gpu.ceiling > ceiling => {
            format!("decode on the GPU (--decode gpu), which allows {}", rate(gpu.ceiling))
        }
        _ => more_cores(report, ceiling),
    }
}

/// Returns the advice for a run whose work on the CPU allows only `ceiling`.
fn more_cores(report: &Report, ceiling: f64) -> String {
    let threads = report.settings.threads;
    let devices = report.settings.devices.len();
    if threads < report.machine.cores {
        return format!("use more threads, since {threads} of {} cores decode", report.machine.cores);
    }
    let storage = report.best(Stage::StoreReads).filter(|_| report.settings.cache == Cache::Cold);
    let needed = storage.map(|storage| (storage.ceiling / ceiling * threads as f64 / devices as f64).ceil());
    let enough = needed.map(|cores| format!(" ({cores} would keep up with this storage)")).unwrap_or_default();
    format!(
        "give each GPU more cores{enough}{}",
        if report.best(Stage::GpuDecode).is_none() && report.best(Stage::CpuDecode).is_some() {
            ", or decode on a GPU"
        } else {
            ""
        }
    )
}

fn remedy_for_file(report: &Report, limit: &Figure) -> String {
    let settings = &report.settings;
    match settings.cache {
        _ if limit.stage == Stage::HostToDevice => "store compressed chunks and decode them on the GPU".into(),
        Cache::Warm => "measure with --cold on storage to see the drive".into(),
        _ if (settings.block_size as f64) < SMALL_READ => "read larger blocks, as larger chunks would".into(),
        _ if settings.queue_depth < 8 => "keep more reads under way, with a deeper queue".into(),
        _ => "store compressed chunks, or use faster storage".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::report::{Counted, tests::example};

    /// Returns the verdict on the example report, made cold and on two cores, with only these stages and ceilings in
    /// GB/s.
    fn report(ceilings: &[(Stage, f64)], change: impl FnOnce(&mut Report, &mut Pipeline)) -> Verdict {
        let figure = |&(stage, ceiling): &(Stage, f64)| {
            let ceiling = ceiling * 1e9;
            let method = String::new();
            let repeats = Vec::new();
            Figure {
                stage,
                method,
                counts: Counted::Delivered,
                bytes_per_second: ceiling,
                repeats,
                spread: 0.0,
                ceiling,
                cores: 0.0,
            }
        };
        let mut report = Report { stages: ceilings.iter().map(figure).collect(), ..example() };
        (report.settings.cache, report.settings.threads, report.machine.cores) = (Cache::Cold, 2, 2);
        let mut pipeline = report.pipeline.take().unwrap();
        change(&mut report, &mut pipeline);
        of(&Report { pipeline: Some(pipeline), ..report })
    }

    fn on_cpu(reads: f64, decode: f64, assembly: f64) -> Vec<(Stage, f64)> {
        let stages = [Stage::StorageToHost, Stage::StoreReads, Stage::CpuDecode, Stage::CpuAssembly, Stage::Pipeline];
        stages.into_iter().zip([8.0, reads, decode, assembly, 1.0]).collect()
    }

    #[track_caller]
    fn assert_says(verdict: Verdict, stage: Stage, words: &str) {
        assert_eq!(verdict.limiting_stage, Some(stage), "{}", verdict.sentence);
        assert!(verdict.sentence.contains(words), "{}", verdict.sentence);
    }

    #[test]
    fn stages_on_the_same_cores_add_up_and_storage_overlaps_with_them() {
        assert_says(report(&on_cpu(5.0, 20.0, 20.0), |_, _| {}), Stage::StoreReads, "faster storage");
        assert_says(report(&on_cpu(5.0, 6.0, 12.0), |_, _| {}), Stage::CpuDecode, "allows 4.00 GB/s");
        assert_says(report(&on_cpu(7.9, 3.0, 6.0), |_, _| {}), Stage::CpuDecode, "(8 would keep up");
        let costly_reads = |report: &mut Report, _: &mut Pipeline| report.stages[1].cores = 1.0;
        assert_says(report(&on_cpu(4.0, 5.0, 40.0), costly_reads), Stage::CpuDecode, "allows 2.86 GB/s");
        let warm = |report: &mut Report, _: &mut Pipeline| report.settings.cache = Cache::Warm;
        assert_says(report(&on_cpu(4.0, 8.0, 8.0), warm), Stage::StoreReads, "allows 2.00 GB/s");
    }

    #[test]
    fn a_limit_that_the_pipeline_beats_is_doubted() {
        assert_says(report(&on_cpu(8.0, 0.5, 50.0), |_, _| {}), Stage::CpuDecode, "likely decoding on the CPU, though");
    }

    #[test]
    fn what_else_went_into_the_figures_is_said() {
        type Change = fn(&mut Report, &mut Pipeline);
        let cases: [(Change, &str); 6] = [
            (|report, _| report.conditions.busy_cores = 0.9, "kept the cores busy for 45% of the time"),
            (|report, _| report.conditions.hole_share = 0.5, "50% of the bytes lie in holes"),
            (|report, _| report.conditions.reread_share = 0.8, "80% of the store's reads repeat"),
            (|report, _| report.conditions.on_file_server = true, "file server's own cache"),
            (|report, _| report.settings.cache = Cache::Warm, "came from memory"),
            (|_, pipeline| pipeline.absent_share = 0.25, "25% of the chunks are absent"),
        ];
        let stages = on_cpu(8.0, 1.0, 50.0);
        for (change, words) in cases {
            assert_says(report(&stages, change), Stage::CpuDecode, words);
            assert!(!report(&stages, |_, _| {}).sentence.contains(words));
        }
    }

    #[test]
    fn the_remedy_follows_the_cause() {
        let decoding = on_cpu(8.0, 1.0, 50.0);
        let storage = on_cpu(1.0, 50.0, 50.0);
        let wasteful = |blocks| {
            move |_: &mut Report, pipeline: &mut Pipeline| {
                (pipeline.decode_amplification, pipeline.by_blosc_blocks) = (9.0, blocks)
            }
        };
        assert_says(report(&decoding, wasteful(true)), Stage::CpuDecode, "smaller Blosc block");
        assert_says(report(&decoding, wasteful(false)), Stage::CpuDecode, "smaller chunks");
        assert_says(report(&decoding, |report, _| report.machine.cores = 8), Stage::CpuDecode, "more threads");
        let slow_codec =
            |report: &mut Report, _: &mut Pipeline| report.subject.array.as_mut().unwrap().fast_codecs = false;
        assert_says(report(&decoding, slow_codec), Stage::CpuDecode, "no fast path");
        let small_reads = |_: &mut Report, pipeline: &mut Pipeline| pipeline.reads = pipeline.stored_bytes / 4000;
        assert_says(report(&storage, small_reads), Stage::StoreReads, "reads are of 4.00 kB");
        let transposed =
            |report: &mut Report, _: &mut Pipeline| report.subject.array.as_mut().unwrap().transposed = true;
        assert_says(report(&on_cpu(8.0, 50.0, 1.0), transposed), Stage::CpuAssembly, "C order");
    }

    #[test]
    fn only_the_stages_that_the_pipeline_used_can_limit_it() {
        let mut stages = on_cpu(8.0, 1.0, 0.5);
        stages.extend([(Stage::HostToDevice, 4.0), (Stage::GpuDecode, 30.0), (Stage::GpuAssembly, 90.0)]);
        let share = |share| {
            move |report: &mut Report, pipeline: &mut Pipeline| {
                (report.machine.gpus, pipeline.gpu_share) = (vec!["GPU".into()], share)
            }
        };
        assert_says(report(&stages, share(1.0)), Stage::HostToDevice, "narrower type");
        assert_says(report(&stages, share(0.0)), Stage::CpuDecode, "--decode gpu");
    }
}
