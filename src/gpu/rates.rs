//! How long each way of decoding an array should take, and which to use.
//!
//! Every prediction starts from an estimate for an H100 that no hardware has confirmed. Real waves then scale it, for
//! each array apart, since the time depends on how the values compress.

#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use nvcomp_sys::Format;

use super::{
    decoder::{Codec, Decoder, Load},
    tiled::ZSTD_BLOCK_BYTES,
};
use crate::{
    fetch::{Counters, Source},
    runtime::lock,
};

/// Bytes a second that reach the device from pinned memory: PCIe 4, with the host's own writes in the way.
const UPLOAD_RATE: f64 = 20e9;

/// The best of so many measurements stands, since one wave may have waited behind a trainer's long kernel.
const SAMPLES: usize = 4;

/// Less work than this measures overheads, and not a rate.
const LEAST_MEASURED_BYTES: usize = 1 << 20;

/// A loser is tried again once the winner has taken so many times as long as that try should. The factor doubles with
/// each try, so that a wrong rate is soon corrected and a right one costs under 1%.
const FIRST_RETRY_FACTOR: f64 = 8.0;
const LAST_RETRY_FACTOR: f64 = 256.0;

/// nvCOMP is not tried where it should take so many times as long as the winner, as on a few large frames.
const HOPELESS: f64 = 8.0;

/// Who decodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Route {
    Cpu,
    Gpu(Decoder),
}

impl Route {
    fn is_nvcomp(self) -> bool {
        matches!(self, Self::Gpu(decoder) if decoder.is_nvcomp())
    }
}

impl Decoder {
    /// The estimated seconds of the longest chain of steps in `load`, and of all its work on one multiprocessor.
    fn estimate(self, load: Load) -> (f64, f64) {
        // The bytes that one warp must take in order, the rate of that, and the rate of a full multiprocessor.
        let (serial_bytes, serial_rate, rate) = match self {
            Self::Lz4 | Self::BloscLz => (load.largest, 100e6, 700e6),
            Self::Tiled(Codec::Lz4 | Codec::BloscLz) => (load.largest, 250e6, 300e6),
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

/// What is known of one route for one array.
#[derive(Default)]
struct Record {
    /// The latest measured times over their estimates, newest last.
    scales: Vec<f64>,
    /// The seconds that winners have taken since this route was last tried, and how often it was tried as a loser.
    passed_over: f64,
    retries: i32,
}

impl Record {
    fn add(&mut self, measured: Duration, estimated: f64) {
        self.scales.drain(..self.scales.len().saturating_sub(SAMPLES - 1));
        self.scales.push(measured.as_secs_f64() / estimated);
    }

    fn scale(&self) -> Option<f64> {
        self.scales.iter().copied().reduce(f64::min)
    }
}

#[derive(Default)]
struct Measured {
    records: HashMap<Route, Record>,
    /// The CPU's work that is not yet enough for a sample.
    cpu_bytes: usize,
    cpu_time: Duration,
    /// The decoded bytes of the largest stream seen. Only a Blosc frame itself tells that.
    largest_stream: Option<usize>,
}

/// What one array's reads have shown of one device and of this machine's cores.
pub struct ArrayRates {
    multiprocessors: f64,
    measured: Mutex<Measured>,
}

impl ArrayRates {
    pub fn add_gpu(&self, decoder: Decoder, load: Load, time: Duration) {
        if load.total >= LEAST_MEASURED_BYTES {
            let (chain, work) = decoder.estimate(load);
            let estimated = chain.max(work / self.multiprocessors);
            lock(&self.measured).records.entry(Route::Gpu(decoder)).or_default().add(time, estimated);
        }
    }

    /// Notes the work of one thread.
    pub fn add_cpu(&self, codec: Codec, bytes: usize, time: Duration) {
        let measured = &mut *lock(&self.measured);
        measured.cpu_bytes += bytes;
        measured.cpu_time += time;
        if measured.cpu_bytes >= LEAST_MEASURED_BYTES {
            let estimated = std::mem::take(&mut measured.cpu_bytes) as f64 / codec.cpu_estimate();
            measured.records.entry(Route::Cpu).or_default().add(std::mem::take(&mut measured.cpu_time), estimated);
        }
    }

    pub fn add_stream_size(&self, bytes: usize) {
        let largest = &mut lock(&self.measured).largest_stream;
        *largest = (*largest).max(Some(bytes));
    }

    pub fn largest_stream(&self) -> Option<usize> {
        lock(&self.measured).largest_stream
    }

    fn scale(&self, route: Route) -> Option<f64> {
        lock(&self.measured).records.get(&route).and_then(Record::scale)
    }
}

/// The rates of the arrays that are read to one device.
pub struct Rates {
    multiprocessors: u32,
    /// By the address of an array's counters, which its joined stores share.
    arrays: Mutex<HashMap<usize, Entry>>,
}

/// The `Weak` keeps the address from being reused.
type Entry = (Weak<Counters>, Arc<ArrayRates>);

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

/// The streams of one codec in a request, and what they would run with.
pub struct Demand {
    pub codec: Codec,
    /// Not empty.
    pub arrays: Vec<(Arc<ArrayRates>, Load)>,
    pub threads: usize,
    /// The requests to this device that are under way, with this one. They hide each other's latency.
    pub requests: usize,
    /// Whether another library computes on the device, and so loses the time for which we fill it.
    pub is_shared: bool,
}

impl Demand {
    pub fn load(&self) -> Load {
        self.arrays.iter().fold(Load::default(), |sum, (_, load)| Load {
            streams: sum.streams + load.streams,
            largest: sum.largest.max(load.largest),
            total: sum.total + load.total,
        })
    }

    /// Whether this is enough work to be measured, and so to try a loser on.
    pub fn is_measured(&self) -> bool {
        self.load().total >= LEAST_MEASURED_BYTES
    }

    /// The seconds that a route adds to the reading. `rounds` is how many of its waves must run one after another.
    fn predict(&self, route: Route, rounds: usize) -> f64 {
        let mut chain: f64 = 0.0;
        let mut work = 0.0;
        for (rates, load) in &self.arrays {
            let scale = rates.scale(route).unwrap_or(1.0);
            let (own_chain, own_work) = match route {
                Route::Gpu(decoder) => {
                    let (chain, work) = decoder.estimate(*load);
                    (chain * rounds as f64, work / rates.multiprocessors)
                }
                Route::Cpu => {
                    let rate = self.codec.cpu_estimate();
                    (load.largest as f64 / rate, load.total as f64 / (rate * self.threads as f64))
                }
            };
            chain = chain.max(scale * own_chain);
            work += scale * own_work;
        }
        let time = work.max(chain / self.requests as f64);
        match route {
            Route::Cpu => time.max(self.load().total as f64 / UPLOAD_RATE),
            Route::Gpu(_) => time + if self.is_shared { work } else { 0.0 },
        }
    }

    /// The fastest of `routes`, or now and then a slower one, to measure it. Each comes with its rounds of waves.
    pub fn choose(&self, routes: &[(Route, usize)]) -> Route {
        let first = &self.arrays[0].0;
        let times: Vec<(Route, f64)> =
            routes.iter().map(|&(route, rounds)| (route, self.predict(route, rounds))).collect();
        // nvCOMP is used only where it has measured faster.
        let may_win = |route: Route| !route.is_nvcomp() || first.scale(route).is_some();
        let best = times.iter().filter(|(route, _)| may_win(*route)).min_by(|a, b| a.1.total_cmp(&b.1));
        let &(winner, winning_time) = best.expect("the CPU or a decoder of ours is among the routes");
        if !self.is_measured() {
            return winner;
        }
        let records = &mut lock(&first.measured).records;
        // Until the winner has been measured, its time is no yardstick.
        let own = records.entry(winner).or_default();
        own.retries = 0;
        if own.scales.is_empty() {
            return winner;
        }
        let mut chosen = winner;
        for &(route, time) in times.iter().filter(|(route, _)| *route != winner) {
            if route.is_nvcomp() && time > HOPELESS * winning_time {
                continue;
            }
            let record = records.entry(route).or_default();
            record.passed_over += winning_time;
            let factor = (FIRST_RETRY_FACTOR * 2f64.powi(record.retries)).min(LAST_RETRY_FACTOR);
            // A route whose only samples were slow may have been held up, so its estimate counts while they are few.
            let doubted = if record.scales.len() < SAMPLES / 2 { record.scale().unwrap_or(1.0).max(1.0) } else { 1.0 };
            if chosen == winner && record.passed_over >= factor * time / doubted {
                record.passed_over = 0.0;
                record.retries = record.retries.saturating_add(1);
                chosen = route;
            }
        }
        chosen
    }
}
