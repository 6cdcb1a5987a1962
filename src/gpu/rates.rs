//! Predicts how long each decoder will take on an array, and chooses among them.
//!
//! Every prediction starts from an estimate for an H100 that no hardware has confirmed. The measured times of real
//! waves then scale it, separately for each array, since the time depends on how the values compress.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use nvcomp_sys::Format;

use super::{
    decoder::{Codec, DecodeLoad, GpuDecoder},
    tiled::ZSTD_BLOCK_BYTES,
};
use crate::{
    fetch::{Counters, Source},
    runtime::lock,
};

/// The bytes a second that reach the device from pinned memory, over PCIe 4 and while the host writes to that memory
/// too.
const UPLOAD_RATE: f64 = 20e9;

/// The best of this many recent measurements is used, since any one wave may have waited behind a trainer's long
/// kernel.
const SAMPLES: usize = 4;

/// Timing fewer bytes than this would measure overheads, and not a rate.
const LEAST_MEASURED_BYTES: usize = 1 << 20;

/// A slower candidate is tried again once the winner has run for this many times as long as that try should take. The
/// factor doubles with each try, so that a wrong rate is soon corrected and a right one costs under 1%.
const FIRST_RETRY_FACTOR: f64 = 8.0;
const LAST_RETRY_FACTOR: f64 = 256.0;

/// nvCOMP is not tried if it should take this many times as long as the winner, as it would on a few large frames.
const HOPELESS: f64 = 8.0;

/// A processor and a decoder that could take an array's streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Candidate {
    Cpu,
    Gpu(GpuDecoder),
}

impl Candidate {
    fn is_nvcomp(self) -> bool {
        matches!(self, Self::Gpu(decoder) if decoder.is_nvcomp())
    }
}

impl GpuDecoder {
    /// Estimates two times in seconds: that of the longest serial chain in `load`, and that of all its work on one
    /// multiprocessor.
    fn estimate(self, load: DecodeLoad) -> (f64, f64) {
        // These are the bytes that one warp must decode in order, that warp's rate, and the rate of a full
        // multiprocessor.
        let (serial_bytes, serial_rate, rate) = match self {
            Self::Lz4 | Self::BloscLz => (load.largest, 100e6, 700e6),
            Self::Tiled(Codec::Lz4 | Codec::BloscLz) => (load.largest, 430e6, 430e6),
            Self::Tiled(Codec::Zstd) => (load.largest.min(ZSTD_BLOCK_BYTES), 60e6, 260e6),
            Self::Tiled(Codec::Zlib | Codec::Gzip) => (load.largest, 100e6, 200e6),
            Self::Nvcomp(Format::Lz4) => (load.largest, 100e6, 700e6),
            Self::Nvcomp(Format::Zstd) => (load.largest, 50e6, 300e6),
            Self::Nvcomp(Format::Deflate | Format::Gzip) => (load.largest, 10e6, 200e6),
        };
        (serial_bytes as f64 / serial_rate, load.total as f64 / rate)
    }
}

impl Codec {
    /// The estimated bytes a second that one CPU thread decodes to.
    fn cpu_estimate(self) -> f64 {
        match self {
            Self::Lz4 | Self::BloscLz => 1500e6,
            Self::Zstd => 800e6,
            Self::Zlib | Self::Gzip => 500e6,
        }
    }
}

/// The measurements of one candidate on one array.
#[derive(Default)]
struct CandidateRecord {
    /// The latest ratios of measured to estimated time, newest last.
    scales: Vec<f64>,
    /// The seconds that winners have run since this candidate was last tried.
    passed_over: f64,
    /// How often the candidate has been tried since it last won.
    retries: i32,
}

impl CandidateRecord {
    fn add(&mut self, measured: Duration, estimated: f64) {
        self.scales.drain(..self.scales.len().saturating_sub(SAMPLES - 1));
        self.scales.push(measured.as_secs_f64() / estimated);
    }

    fn scale(&self) -> Option<f64> {
        self.scales.iter().copied().reduce(f64::min)
    }
}

#[derive(Default)]
struct Measurements {
    records: HashMap<Candidate, CandidateRecord>,
    /// The CPU's work since its last sample, which is not yet enough for another.
    cpu_bytes: usize,
    cpu_time: Duration,
    /// The decoded bytes of the largest stream seen so far. For Blosc, only the frames themselves tell that.
    largest_stream: Option<usize>,
}

/// The decoding speeds that one array has shown, on one device and on this machine's cores.
pub struct ArrayRates {
    multiprocessors: f64,
    measured: Mutex<Measurements>,
}

impl ArrayRates {
    /// Records the time that a decoder took on one wave.
    pub fn add_gpu(&self, decoder: GpuDecoder, load: DecodeLoad, time: Duration) {
        if load.total >= LEAST_MEASURED_BYTES {
            let (chain, work) = decoder.estimate(load);
            let estimated = chain.max(work / self.multiprocessors);
            lock(&self.measured).records.entry(Candidate::Gpu(decoder)).or_default().add(time, estimated);
        }
    }

    /// Records the time that one thread took to decode `bytes`.
    pub fn add_cpu(&self, codec: Codec, bytes: usize, time: Duration) {
        let measured = &mut *lock(&self.measured);
        measured.cpu_bytes += bytes;
        measured.cpu_time += time;
        if measured.cpu_bytes >= LEAST_MEASURED_BYTES {
            let estimated = std::mem::take(&mut measured.cpu_bytes) as f64 / codec.cpu_estimate();
            measured.records.entry(Candidate::Cpu).or_default().add(std::mem::take(&mut measured.cpu_time), estimated);
        }
    }

    pub fn add_stream_size(&self, bytes: usize) {
        let largest = &mut lock(&self.measured).largest_stream;
        *largest = (*largest).max(Some(bytes));
    }

    pub fn largest_stream(&self) -> Option<usize> {
        lock(&self.measured).largest_stream
    }

    fn scale(&self, candidate: Candidate) -> Option<f64> {
        lock(&self.measured).records.get(&candidate).and_then(CandidateRecord::scale)
    }
}

/// The rates of the arrays that are read to one device.
pub struct Rates {
    multiprocessors: u32,
    /// The rates, by the address of an array's counters, which its joined stores share.
    arrays: Mutex<HashMap<usize, RatesEntry>>,
}

/// The `Weak` keeps the address from being reused.
type RatesEntry = (Weak<Counters>, Arc<ArrayRates>);

impl Rates {
    pub fn new(multiprocessors: u32) -> Self {
        Self { multiprocessors: multiprocessors.max(1), arrays: Mutex::default() }
    }

    pub fn of(&self, source: &Source) -> Arc<ArrayRates> {
        self.of_counters(&source.counters)
    }

    fn of_counters(&self, counters: &Arc<Counters>) -> Arc<ArrayRates> {
        let mut arrays = lock(&self.arrays);
        if arrays.len() == arrays.capacity() {
            arrays.retain(|_, (counters, _)| counters.strong_count() > 0);
        }
        let new = || {
            let rates = ArrayRates { multiprocessors: self.multiprocessors.into(), measured: Mutex::default() };
            (Arc::downgrade(counters), Arc::new(rates))
        };
        arrays.entry(Arc::as_ptr(counters).addr()).or_insert_with(new).1.clone()
    }
}

/// The streams of one codec in a request, and the conditions under which they would be decoded.
pub struct Demand {
    pub codec: Codec,
    /// The rates and the load of each array. There is at least one.
    pub arrays: Vec<(Arc<ArrayRates>, DecodeLoad)>,
    pub threads: usize,
    /// The number of requests under way on this device, including this one. They hide each other's latency.
    pub requests: usize,
    /// Whether another library computes on the device, and so loses whatever time the decoders take.
    pub is_shared: bool,
}

impl Demand {
    pub fn load(&self) -> DecodeLoad {
        self.arrays.iter().fold(DecodeLoad::default(), |sum, (_, load)| DecodeLoad {
            streams: sum.streams + load.streams,
            largest: sum.largest.max(load.largest),
            total: sum.total + load.total,
        })
    }

    /// Whether this is enough work to measure, and so to try a slower candidate on.
    pub fn is_measured(&self) -> bool {
        self.load().total >= LEAST_MEASURED_BYTES
    }

    /// Predicts the seconds that a candidate adds to the read. `rounds` is how many of its waves must run one after
    /// another.
    fn predict(&self, candidate: Candidate, rounds: usize) -> f64 {
        let mut chain: f64 = 0.0;
        let mut work = 0.0;
        for (rates, load) in &self.arrays {
            let scale = rates.scale(candidate).unwrap_or(1.0);
            let (own_chain, own_work) = match candidate {
                Candidate::Gpu(decoder) => {
                    let (chain, work) = decoder.estimate(*load);
                    (chain * rounds as f64, work / rates.multiprocessors)
                }
                Candidate::Cpu => {
                    let rate = self.codec.cpu_estimate();
                    (load.largest as f64 / rate, load.total as f64 / (rate * self.threads as f64))
                }
            };
            chain = chain.max(scale * own_chain);
            work += scale * own_work;
        }
        let time = work.max(chain / self.requests as f64);
        match candidate {
            Candidate::Cpu => time.max(self.load().total as f64 / UPLOAD_RATE),
            Candidate::Gpu(_) => time + if self.is_shared { work } else { 0.0 },
        }
    }

    /// Chooses the fastest of `candidates`, or now and then a slower one in order to measure it. Each comes with its
    /// rounds of waves.
    pub fn choose(&self, candidates: &[(Candidate, usize)]) -> Candidate {
        let first = &self.arrays[0].0;
        let times: Vec<(Candidate, f64)> =
            candidates.iter().map(|&(candidate, rounds)| (candidate, self.predict(candidate, rounds))).collect();
        // nvCOMP is used only where it has measured faster.
        let may_win = |candidate: Candidate| !candidate.is_nvcomp() || first.scale(candidate).is_some();
        let best = times.iter().filter(|(candidate, _)| may_win(*candidate)).min_by(|a, b| a.1.total_cmp(&b.1));
        let &(winner, winning_time) = best.expect("the CPU or a decoder of ours is among the routes");
        if !self.is_measured() {
            return winner;
        }
        let records = &mut lock(&first.measured).records;
        // No other candidate is tried until the winner's own time has been measured.
        let own = records.entry(winner).or_default();
        own.retries = 0;
        if own.scales.is_empty() {
            return winner;
        }
        let mut chosen = winner;
        for &(candidate, time) in times.iter().filter(|(candidate, _)| *candidate != winner) {
            if candidate.is_nvcomp() && time > HOPELESS * winning_time {
                continue;
            }
            let record = records.entry(candidate).or_default();
            record.passed_over += winning_time;
            let factor = (FIRST_RETRY_FACTOR * 2f64.powi(record.retries)).min(LAST_RETRY_FACTOR);
            // A candidate with few samples may have been held up in them, so it is retried as soon as its estimate
            // would justify.
            let doubted = if record.scales.len() < SAMPLES / 2 { record.scale().unwrap_or(1.0).max(1.0) } else { 1.0 };
            if chosen == winner && record.passed_over >= factor * time / doubted {
                record.passed_over = 0.0;
                record.retries = record.retries.saturating_add(1);
                chosen = candidate;
            }
        }
        chosen
    }
}
