//! Measures each stage between storage and a device alone, and then the whole pipeline, and names the slowest.
//!
//! The [`subject`] is the store or file to measure, and the [`workload`] is the batches to read from it. A [`survey`]
//! finds the stored bytes that those batches need. A [`sweep`] finds the best block size and queue depth. Then each
//! stage becomes a trial, and [`measure`] repeats the trials in turn. Their figures make a [`report`], which ends in a
//! [`verdict`] and is shown as [`text`], as JSON or as [`html`].

mod blocks;
mod compute;
mod contention;
mod device;
mod files;
mod histogram;
mod holes;
mod html;
mod measure;
mod options;
mod pipeline;
mod report;
mod sample;
mod storage;
mod subject;
mod survey;
mod sweep;
mod text;
mod verdict;
mod workload;

use std::sync::Arc;

pub use options::Options;
pub use report::{BlockSetting, Cache, Pattern, Report};

use self::{
    contention::CpuTimes,
    files::Files,
    measure::{Measured, Trial},
    report::{Conditions, Counted, Settings, Skipped},
    subject::Subject,
    survey::Survey,
    workload::Workload,
};
use crate::{error::Result, reader::engine::Engine};

/// Runs the benchmark. It calls `progress` with what it is doing, and with the share of that which is done.
pub fn run(options: &Options, progress: &dyn Fn(&str, f64)) -> Result<Report> {
    options.check()?;
    let engine = Engine::new(options.open.settings.clone())?;
    let devices = device::choose(&engine, options.devices.as_deref())?;
    let subject = Subject::find(options, &engine, progress)?;
    let workload = subject.array.as_ref().map(|array| Workload::new(array, options).map(Arc::new)).transpose()?;
    progress("finding the chunks", 0.0);
    let survey = workload.as_ref().map(Survey::new).transpose()?;
    let mut files = match &survey {
        Some(survey) => Files::new(&engine, survey.files.clone(), survey.is_remote),
        None => Files::plain(&engine, &subject.path)?,
    };
    let (cache, cache_note) = files.choose_cache_state(options.cache)?;
    files.find_data(options.size)?;

    let before = CpuTimes::now();
    let sweep = sweep::run(&engine, &files, cache, options, progress)?;
    let setting = report::fastest(&sweep).map_or(options.block_settings[0], |point| point.setting);
    let mut trials: Vec<Trial> = storage::trials(&engine, &files, cache, setting, options)?;
    trials.push(survey::trial(survey.as_ref(), cache)?);
    trials.extend(device::trials(&engine, &devices, &files, survey.as_ref(), cache, setting, options)?);
    trials.extend(compute::trials(survey.as_ref())?);
    trials.extend(pipeline::trials(survey.as_ref(), &devices, cache)?);
    trials.sort_by_key(|trial| trial.stage);
    let (measured, skipped): (Vec<Measured>, Vec<Skipped>) = measure::run(trials, &files, options, progress)?;
    let conditions = Conditions {
        busy_cores: before.zip(CpuTimes::now()).map_or(0.0, |(before, after)| after.cores_taken_since(&before)),
        hole_share: files.hole_share(),
        reread_share: survey.as_ref().map_or(0.0, Survey::reread_share),
        on_file_server: files.is_on_server(),
    };

    let pipeline = survey.as_ref().and_then(|survey| pipeline::summarise(&measured, survey));
    let delivered_per = |counted| match (counted, &pipeline) {
        (Counted::Uploaded, Some(whole)) if whole.uploaded_bytes > 0 => {
            whole.delivered_bytes as f64 / whole.uploaded_bytes as f64
        }
        // A small Blosc frame is read whole and decoded in part, which only the pipeline's own count shows.
        (Counted::Decoded, Some(whole)) if whole.decoded_bytes > 0 => {
            whole.delivered_bytes as f64 / whole.decoded_bytes as f64
        }
        _ => survey.as_ref().map_or(1.0, |survey| survey.delivered_per(counted)),
    };
    let stages = measured.iter().map(|stage| stage.figure(delivered_per)).collect();
    let mut report = Report {
        zarrdirect: env!("CARGO_PKG_VERSION").into(),
        machine: device::machine(&devices),
        subject: subject.describe(),
        settings: Settings {
            pattern: options.pattern,
            sample_shape: workload.as_ref().map(|workload| workload.sample_shape.clone()),
            batch_size: workload.as_ref().map(|workload| workload.batch_size),
            block_size: setting.block_size,
            queue_depth: setting.queue_depth,
            threads: engine.context().quota.threads(),
            devices: devices.iter().map(ToString::to_string).collect(),
            cache,
            resident_share: (cache == Cache::Cold).then(|| files.most_resident()),
            cache_note,
            repeats: options.repeats,
            seconds: options.duration.as_secs_f64(),
        },
        conditions,
        sweep,
        stages,
        skipped,
        pipeline,
        verdict: Default::default(),
        expectation: None,
    };
    report.verdict = verdict::of(&report);
    report.expectation = options.expected_rate.map(|rate| verdict::of_expectation(&report, rate));
    Ok(report)
}
