//! The self-check: small arrays are read through each GPU route, and compared with what the CPU reads.

mod sample;

use std::{fmt, sync::Arc, time::Duration};

use sample::{Sample, Selection};

use super::{
    device::Gpu,
    executor::{self, Options},
    route::Decoder,
};
use crate::{
    Decode, ErrorKind, Io, Tensor, cpu,
    cuda::Nvcomp,
    error::{Error, Result, bail},
    fetch::Context,
    memory::Side,
    runtime::{self, Pending},
};

/// Rows of a chunk, of 256 bytes each.
const SHORT_ROWS: u64 = 16;
const LONG_ROWS: u64 = 512;

/// Working memory of the check.
const MEMORY: u64 = 16 << 20;

/// Something that the GPU does, which is checked and switched off on its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feature {
    Assembly,
    Crc32c,
    Decoder(Decoder),
}

impl Feature {
    /// Assembly comes first, since every other is seen through it.
    fn all() -> impl Iterator<Item = Self> {
        [Self::Assembly, Self::Crc32c].into_iter().chain(Decoder::ALL.map(Self::Decoder))
    }

    /// The encodings that show it at work. The short check takes the first.
    fn encodings(self) -> &'static [&'static str] {
        match self {
            Self::Assembly => &["big-endian", "shuffle"],
            Self::Crc32c => &["crc32c"],
            Self::Decoder(Decoder::Lz4 | Decoder::NvcompLz4) => &["blosc lz4 shuffle", "blosc lz4 bitshuffle", "lz4"],
            Self::Decoder(Decoder::BloscLz) => &["blosc blosclz bitshuffle", "blosc blosclz shuffle"],
            Self::Decoder(Decoder::Zstd) => &["blosc zstd shuffle", "zstd"],
            Self::Decoder(Decoder::Zlib) => &["blosc zlib shuffle", "zlib"],
            Self::Decoder(Decoder::Gzip) => &["gzip"],
        }
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Assembly => f.write_str("the assemble kernel"),
            Self::Crc32c => f.write_str("the CRC32C kernel"),
            Self::Decoder(decoder) => decoder.fmt(f),
        }
    }
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Passed,
    /// Something that it needs is not there.
    Missing(Error),
    /// It gave an error, or other values than the CPU.
    Failed(Error),
}

/// The features that have not passed.
#[derive(Default)]
pub struct Health(Vec<(Feature, Outcome)>);

impl Health {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn outcome(&self, feature: Feature) -> &Outcome {
        self.0.iter().find(|entry| entry.0 == feature).map_or(&Outcome::Passed, |entry| &entry.1)
    }

    pub fn set(&mut self, feature: Feature, outcome: Outcome) {
        self.0.push((feature, outcome));
    }

    pub fn warn(&self, ordinal: u32) {
        for (feature, outcome) in &self.0 {
            if let Outcome::Failed(cause) = outcome {
                runtime::warn(format!(
                    "{feature} failed its self-check on cuda:{ordinal}, and the CPU does its work instead: {cause}; \
                     please report this with the output of `zarrdirect doctor`"
                ));
            }
        }
    }
}

/// The check at a device's first use. An error is one that may pass, such as a full device, and condemns nothing.
pub fn short_check(gpu: &'static Gpu, timeout: Duration) -> Result<Health> {
    let mut health = Health::new();
    for feature in Feature::all() {
        let outcome = match health.outcome(Feature::Assembly) {
            Outcome::Passed => check(gpu, feature, &feature.encodings()[..1], SHORT_ROWS, timeout)?,
            Outcome::Missing(cause) | Outcome::Failed(cause) => Outcome::Missing(cause.clone()),
        };
        health.set(feature, outcome);
    }
    Ok(health)
}

/// The outcome of every feature, with every encoding and on larger arrays.
pub fn long_check(ordinal: u32, timeout: Duration) -> Result<Vec<(Feature, Outcome)>> {
    let gpu = Gpu::start(ordinal, timeout)?;
    let outcome = |feature: Feature| match gpu.health().outcome(feature) {
        Outcome::Passed => check(gpu, feature, feature.encodings(), LONG_ROWS, timeout),
        known => Ok(known.clone()),
    };
    Feature::all().map(|feature| Ok((feature, outcome(feature)?))).collect()
}

fn check(gpu: &'static Gpu, feature: Feature, encodings: &[&str], rows: u64, timeout: Duration) -> Result<Outcome> {
    if let Err(cause) = gpu.kernels() {
        return Ok(Outcome::Failed(cause));
    }
    let decoder = if let Feature::Decoder(decoder) = feature { Some(decoder) } else { None };
    if let Some(Err(cause)) = decoder.and_then(Decoder::nvcomp_format).map(|_| Nvcomp::get()) {
        return Ok(Outcome::Missing(cause));
    }
    let selections = [Selection::Whole, Selection::Scattered];
    for encoding in encodings {
        let sample = Sample::new(encoding, rows)?;
        for &selection in &selections[..if feature == Feature::Assembly || rows > SHORT_ROWS { 2 } else { 1 }] {
            let compare = || compare(gpu, &sample, selection, decoder, timeout);
            // A call that fails once is no reason to do without a route for good.
            match compare().or_else(|error| if error.kind() == ErrorKind::Device { compare() } else { Err(error) }) {
                Ok(()) => {}
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Corrupt) => {
                    return Ok(Outcome::Failed(error));
                }
                Err(error) => return Err(error),
            }
        }
    }
    Ok(Outcome::Passed)
}

/// A `Corrupt` error is a wrong result.
fn compare(
    gpu: &'static Gpu,
    sample: &Sample,
    selection: Selection,
    decoder: Option<Decoder>,
    timeout: Duration,
) -> Result<()> {
    let context = Arc::new(Context::new(None, MEMORY, 0));
    let on_cpu = sample.request(selection, Tensor::on_host)?;
    let on_gpu = sample.request(selection, |shape, dtype| Tensor::on_cuda(gpu.context, Side::Device, shape, dtype))?;
    let (expected, found, counters) =
        (on_cpu.outputs[0].clone(), on_gpu.outputs[0].clone(), on_gpu.sources[0].counters.clone());
    // What an earlier check left in a reused buffer must not pass for this one's result.
    found.upload(&vec![0xa5; found.nbytes()], timeout)?;
    let options = Options { decode: Decode::Gpu, io: Io::Pread, timeout };
    Pending::start(&context.lane, timeout, cpu::execute(context.clone(), on_cpu)).wait()?;
    Pending::start(&context.lane, timeout, executor::run(gpu, context.clone(), on_gpu, options, decoder)).wait()?;
    if counters.stats().chunks_cpu > 0 {
        bail!(Corrupt, "it refused a valid chunk of {}", sample.name());
    }
    if found.download(timeout)?.as_bytes()? != expected.as_bytes()? {
        bail!(Corrupt, "it read other values from {} than the CPU", sample.name());
    }
    Ok(())
}
