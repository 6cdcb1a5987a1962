//! Which processor decodes an array, and why.

use std::{sync::Mutex, time::Duration};

use super::decoder::{Decoder, Load};
use crate::runtime::lock;

/// Streams that a multiprocessor decodes at once.
const STREAMS_PER_MULTIPROCESSOR: usize = 32;

/// Bytes a second that reach the device from pinned memory: PCIe 4, with the host's own writes in the way.
const UPLOAD_RATE: f64 = 20e9;

/// How much slower the GPU may be and still be chosen. A busy core is one that the training loop lacks.
const GPU_HANDICAP: f64 = 1.5;

/// The weight of a new measurement in a running rate.
const SMOOTHING: f64 = 0.25;

/// Less work than this measures overheads, and not a rate.
const LEAST_MEASURED_BYTES: usize = 1 << 20;

/// One choice in this many goes the other way if it is close, so that a rate that is wrong gets measured again.
const EXPLORE_EVERY: u64 = 64;
const CLOSE: f64 = 4.0;

/// nvCOMP's LZ4 is tried on waves of at least this many decoded bytes, and kept if it wins by this factor.
const RACE_BYTES: usize = 16 << 20;
const RACE_MARGIN: f64 = 1.1;
const RACE_SAMPLES: u32 = 3;

impl Decoder {
    /// Guesses of the decoded bytes a second of one GPU stream and of one CPU thread, until there is a measurement.
    fn first_guess(self) -> [f64; 2] {
        match self {
            Self::Lz4 | Self::BloscLz | Self::NvcompLz4 => [100e6, 1500e6],
            Self::Zstd => [50e6, 700e6],
            Self::Zlib | Self::Gzip => [10e6, 500e6],
        }
    }
}

#[derive(Debug, Clone, Copy)]
struct Rate {
    per_second: f64,
    samples: u32,
}

impl Rate {
    fn add(&mut self, bytes: usize, time: Duration) {
        let rate = bytes as f64 / time.as_secs_f64().max(1e-9);
        self.per_second += (rate - self.per_second) * if self.samples == 0 { 1.0 } else { SMOOTHING };
        self.samples = self.samples.saturating_add(1);
    }
}

struct Measured {
    /// Of one stream on the GPU, and of one thread on the CPU.
    rates: [[Rate; 2]; Decoder::ALL.len()],
    choices: u64,
    races: u64,
}

/// How fast one device and this machine's cores decode, as measured while running.
pub struct Rates {
    resident_streams: usize,
    measured: Mutex<Measured>,
}

impl Rates {
    pub fn new(multiprocessors: u32) -> Self {
        let rates = Decoder::ALL.map(|decoder| decoder.first_guess().map(|per_second| Rate { per_second, samples: 0 }));
        let resident_streams = multiprocessors.max(1) as usize * STREAMS_PER_MULTIPROCESSOR;
        Self { resident_streams, measured: Mutex::new(Measured { rates, choices: 0, races: 0 }) }
    }

    pub fn add_gpu(&self, decoder: Decoder, load: Load, time: Duration) {
        if load.total >= LEAST_MEASURED_BYTES {
            lock(&self.measured).rates[decoder as usize][0].add(self.critical_bytes(load), time);
        }
    }

    pub fn add_cpu(&self, decoder: Decoder, bytes: usize, time: Duration) {
        if bytes >= LEAST_MEASURED_BYTES / 16 {
            lock(&self.measured).rates[decoder as usize][1].add(bytes, time);
        }
    }

    /// The bytes that the busiest warp decodes.
    fn critical_bytes(&self, load: Load) -> usize {
        load.largest.max(load.total / self.resident_streams)
    }

    /// Whether the GPU should decode `load`, of which `threads` CPU threads could each take a piece.
    pub fn prefer_gpu(&self, decoder: Decoder, load: Load, threads: usize) -> bool {
        let measured = &mut *lock(&self.measured);
        let [gpu, cpu] = measured.rates[decoder as usize].map(|rate| rate.per_second);
        let gpu_seconds = self.critical_bytes(load) as f64 / gpu;
        let cpu_seconds = load.total as f64 * (1.0 / (cpu * threads as f64) + 1.0 / UPLOAD_RATE);
        let ratio = gpu_seconds / (cpu_seconds * GPU_HANDICAP);
        measured.choices += 1;
        let explore = measured.choices.is_multiple_of(EXPLORE_EVERY) && (1.0 / CLOSE..CLOSE).contains(&ratio);
        (ratio <= 1.0) != explore
    }

    /// Whether our LZ4 decoder has been measured enough for nvCOMP's to be raced against it.
    pub fn is_lz4_measured(&self) -> bool {
        lock(&self.measured).rates[Decoder::Lz4 as usize][0].samples >= RACE_SAMPLES
    }

    /// Which of the two LZ4 decoders should take `load`. Each is measured on a few large waves, and now and then again.
    pub fn faster_lz4(&self, load: Load) -> Decoder {
        let measured = &mut *lock(&self.measured);
        let [ours, theirs] = [Decoder::Lz4, Decoder::NvcompLz4].map(|decoder| measured.rates[decoder as usize][0]);
        let mut use_theirs = theirs.samples >= RACE_SAMPLES && theirs.per_second > ours.per_second * RACE_MARGIN;
        if load.total >= RACE_BYTES && ours.samples >= RACE_SAMPLES {
            measured.races += 1;
            use_theirs ^= theirs.samples < RACE_SAMPLES || measured.races.is_multiple_of(EXPLORE_EVERY);
        }
        if use_theirs { Decoder::NvcompLz4 } else { Decoder::Lz4 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: u32 = 132;

    fn load(streams: usize, each: usize) -> Load {
        Load { streams, largest: each, total: streams * each }
    }

    #[test]
    fn many_small_streams_go_to_the_gpu_and_a_few_large_ones_stay_on_the_cpu() {
        let rates = Rates::new(H100);
        assert!(rates.prefer_gpu(Decoder::Zstd, load(4000, 64 << 10), 16));
        assert!(!rates.prefer_gpu(Decoder::Zstd, load(8, 16 << 20), 8));
    }

    #[test]
    fn a_measurement_overrules_the_first_guess() {
        let (rates, load) = (Rates::new(H100), load(4000, 64 << 10));
        rates.add_gpu(Decoder::Zstd, load, Duration::from_secs(1));
        assert!(!rates.prefer_gpu(Decoder::Zstd, load, 16));
        rates.add_cpu(Decoder::Zstd, 1 << 20, Duration::from_secs(1));
        assert!(rates.prefer_gpu(Decoder::Zstd, load, 16));
    }

    #[test]
    fn the_lz4_decoder_that_measures_faster_takes_nearly_every_wave() {
        for (their_milliseconds, winner) in [(1, Decoder::NvcompLz4), (4, Decoder::Lz4)] {
            let (rates, load) = (Rates::new(H100), load(1000, 128 << 10));
            let run = |_| {
                let decoder = rates.faster_lz4(load);
                rates.add_gpu(
                    decoder,
                    load,
                    Duration::from_millis(if decoder == Decoder::Lz4 { 2 } else { their_milliseconds }),
                );
                decoder
            };
            let wins = (0..200).map(run).filter(|&decoder| decoder == winner).count();
            assert!((190..200).contains(&wins), "{winner} took {wins} of 200");
        }
    }
}
