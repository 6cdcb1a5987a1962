//! The self-check: small arrays are read through each GPU route, and compared with what the CPU reads.

mod sample;

use std::{sync::Arc, time::Duration};

use sample::{Sample, Selection};

use super::{
    decoder::Decoder,
    device::Gpu,
    health::{Feature, Health, Outcome},
    options::Options,
    setup,
};
use crate::{
    Decode, ErrorKind, Io, Tensor, cpu,
    cuda::Nvcomp,
    error::{Result, bail},
    fetch::Context,
    memory::Side,
    runtime::Pending,
};

/// Rows of a chunk, of 256 bytes each.
const SHORT_ROWS: u64 = 16;
const LONG_ROWS: u64 = 512;

/// Working memory of the check.
const MEMORY: u64 = 16 << 20;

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
pub fn long_check(gpu: &'static Gpu, timeout: Duration) -> Result<Vec<(Feature, Outcome)>> {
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
    Pending::start(&context.lane, timeout, setup::run(gpu, context.clone(), on_gpu, options, decoder)).wait()?;
    if counters.stats().chunks_cpu > 0 {
        bail!(Corrupt, "it refused a valid chunk of {}", sample.name());
    }
    if found.download(timeout)?.as_bytes()? != expected.as_bytes()? {
        bail!(Corrupt, "it read other values from {} than the CPU", sample.name());
    }
    Ok(())
}
