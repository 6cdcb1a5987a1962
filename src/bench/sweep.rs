//! Measures storage to host at each pair of a block size and a queue depth.
//!
//! Each pair is read by one method, the first of [`storage::preferred_methods`] that works for it. The pairs run one
//! after another, since each holds its own buffers and descriptors.

use indicatif::BinaryBytes;

use super::{
    Options,
    files::Files,
    measure,
    report::{Cache, SweepPoint, ratio},
    storage,
};
use crate::{error::Result, reader::engine::Engine};

/// Runs the sweep. It is empty if there are no local files to read.
pub fn run(
    engine: &Engine,
    files: &Files,
    cache: Cache,
    options: &Options,
    progress: &dyn Fn(&str, f64),
) -> Result<Vec<SweepPoint>> {
    let mut sweep = Vec::new();
    for (number, &setting) in options.block_settings.iter().enumerate() {
        let label = format!("blocks of {} at a depth of {}", BinaryBytes(setting.block_size), setting.queue_depth);
        let progress = |_: &str, done| progress(&label, (number as f64 + done) / options.block_settings.len() as f64);
        for method in storage::preferred_methods(engine, cache) {
            let trial = storage::trial(engine, files, cache, method, setting, options)?;
            let (measured, _) = measure::run(vec![trial], files, options, &progress)?;
            let Some(measured) = measured.first() else { continue };
            let figure = measured.figure(|_| 1.0);
            let reads_per_byte = ratio(measured.read_latencies.count() as f64, measured.bytes as f64);
            sweep.push(SweepPoint {
                setting,
                method: figure.method,
                from_storage: cache == Cache::Cold,
                bytes_per_second: figure.bytes_per_second,
                spread: figure.spread,
                iops: figure.bytes_per_second * reads_per_byte,
                latency: measured.read_latencies.percentiles().unwrap_or_default(),
            });
            break;
        }
    }
    Ok(sweep)
}
