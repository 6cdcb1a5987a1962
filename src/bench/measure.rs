//! Repeats each stage in turn with the others, so that a machine's changing load falls on all of them alike.

use std::time::{Duration, Instant};

use super::{
    Options,
    contention::cpu_seconds,
    files::Files,
    histogram::Histogram,
    report::{Cache, Counted, Figure, Skipped, Stage, median, ratio},
};
use crate::{
    ErrorKind, Stats,
    error::Result,
    runtime::{
        interrupted,
        trace::{self, Track},
    },
};

/// A repeat ends after this many times its duration, however much of that went into preparing its passes.
const MOST_OVERRUN: u32 = 3;

/// A time that no pass reaches.
const NO_DEADLINE: Duration = Duration::from_secs(24 * 60 * 60);

/// A function that makes one pass through a stage's data. It starts nothing new after the deadline, unless it has done
/// nothing yet.
pub type PassRunner<'a> = Box<dyn FnMut(Instant) -> Result<PassResult> + 'a>;

/// One stage with one method, ready to be measured.
pub struct Trial<'a> {
    pub stage: Stage,
    pub method: String,
    pub counts: Counted,
    /// What the page cache must hold before a pass, if the stage reads files.
    pub cache: Option<Cache>,
    /// The function that runs a pass, or the reason why the stage cannot run.
    pub work: Result<PassRunner<'a>, String>,
}

/// What one pass did.
#[derive(Default)]
pub struct PassResult {
    pub bytes: u64,
    /// The stage's own time, where the pass also does other work.
    pub seconds: Option<f64>,
    /// The latency of each batch.
    pub latencies: Vec<f64>,
    /// The array's counts before and after.
    pub stats: Option<[Stats; 2]>,
    /// The latency of each read, in a stage that reads blocks.
    pub read_latencies: Histogram,
}

impl PassResult {
    pub fn of(bytes: u64) -> Self {
        Self { bytes, ..Self::default() }
    }
}

/// The results of all repeats of a trial.
pub struct Measured {
    pub stage: Stage,
    method: String,
    counts: Counted,
    rates: Vec<f64>,
    pub passes: Vec<PassResult>,
    pub wall_seconds: f64,
    cpu_seconds: f64,
    pub bytes: u64,
    pub read_latencies: Histogram,
    /// How many evictions there had been when the trial's data was last brought into the page cache.
    warmed_at: Option<u64>,
}

/// Measures the trials that can run, and lists the others. A trial that fails is listed too, but a failure of the whole
/// pipeline is an error.
pub fn run(
    trials: Vec<Trial>,
    files: &Files,
    options: &Options,
    progress: &dyn Fn(&str, f64),
) -> Result<(Vec<Measured>, Vec<Skipped>)> {
    let mut running = Vec::new();
    for Trial { stage, method, counts, cache, work } in trials {
        running.push((Measured::new(stage, method, counts), cache, work));
    }
    let steps = options.repeats * running.len();
    for step in 0..steps {
        let number = step % running.len();
        let (measured, cache, slot) = &mut running[number];
        let Ok(work) = slot else { continue };
        progress(&format!("{}, {}", measured.stage.label(), measured.method), step as f64 / steps as f64);
        match measured.repeat(work, *cache, files, options.duration) {
            Err(error) if error.kind() == ErrorKind::Interrupted || measured.stage == Stage::Pipeline => {
                return Err(error);
            }
            Err(error) => *slot = Err(error.to_string()),
            Ok(()) => {}
        }
    }
    let mut done = Vec::new();
    let mut skipped = Vec::new();
    for (measured, _, work) in running {
        match work {
            Ok(_) => done.push(measured),
            Err(reason) => skipped.push(Skipped { stage: measured.stage, method: measured.method, reason }),
        }
    }
    Ok((done, skipped))
}

impl Measured {
    fn new(stage: Stage, method: String, counts: Counted) -> Self {
        Self {
            stage,
            method,
            counts,
            rates: Vec::new(),
            passes: Vec::new(),
            wall_seconds: 0.0,
            cpu_seconds: 0.0,
            bytes: 0,
            read_latencies: Histogram::default(),
            warmed_at: None,
        }
    }

    fn repeat(&mut self, work: &mut PassRunner, cache: Option<Cache>, files: &Files, duration: Duration) -> Result<()> {
        // An untimed pass comes first. It brings back the threads and pooled buffers that lapsed while other stages
        // ran.
        let needs_all = match cache {
            Some(Cache::Warm) => self.warmed_at.replace(files.evictions()) != Some(files.evictions()),
            Some(Cache::Cold) => false,
            None => self.rates.is_empty(),
        };
        if needs_all && cache == Some(Cache::Warm) {
            // The first bulk read of a file bypasses the page cache, so warming it takes two passes.
            work(Instant::now() + NO_DEADLINE)?;
        }
        work(Instant::now() + if needs_all { NO_DEADLINE } else { duration / 8 })?;
        let began = Instant::now();
        let mut timed = Duration::ZERO;
        let mut bytes = 0;
        let mut seconds = 0.0;
        while timed.is_zero() || (timed < duration && began.elapsed() < duration * MOST_OVERRUN) {
            interrupted()?;
            if cache == Some(Cache::Cold) {
                files.evict()?;
            }
            let cpu = cpu_seconds();
            let start = Instant::now();
            let pass = work(start + (duration - timed))?;
            let wall = trace::record(self.stage.label(), Track::Thread, start, pass.bytes);
            self.cpu_seconds += cpu_seconds() - cpu;
            timed += wall;
            bytes += pass.bytes;
            seconds += pass.seconds.unwrap_or(wall.as_secs_f64());
            self.read_latencies.add(&pass.read_latencies);
            self.passes.extend(pass.stats.is_some().then_some(pass));
        }
        self.wall_seconds += timed.as_secs_f64();
        self.bytes += bytes;
        self.rates.push(ratio(bytes as f64, seconds));
        Ok(())
    }

    /// Returns the mean number of cores that were busy.
    pub fn cores(&self) -> f64 {
        ratio(self.cpu_seconds, self.wall_seconds)
    }

    /// Summarises the repeats. `delivered_per` returns how many bytes are delivered for each byte of a kind.
    pub fn figure(&self, delivered_per: impl Fn(Counted) -> f64) -> Figure {
        let mut sorted = self.rates.clone();
        let rate = median(&mut sorted);
        Figure {
            stage: self.stage,
            method: self.method.clone(),
            counts: self.counts,
            bytes_per_second: rate,
            repeats: self.rates.clone(),
            spread: ratio(sorted[sorted.len() - 1] - sorted[0], rate),
            ceiling: rate * delivered_per(self.counts),
            cores: self.cores(),
        }
    }
}

/// Turns the failure to set a stage up into its reason for not running. An interrupt stays an error.
pub fn or_reason<T>(result: Result<T>) -> Result<Result<T, String>> {
    match result {
        Err(error) if error.kind() == ErrorKind::Interrupted => Err(error),
        result => Ok(result.map_err(|error| error.to_string())),
    }
}
