//! The GPU's self-check, which reads small arrays through one feature and compares them with what the CPU reads.

mod sample;
mod sparse;

use std::{sync::Arc, time::Duration};

use sample::{CheckArray, CheckSelection};

use super::drive::{run_on_cpu, run_on_gpu};
use crate::{
    Decode, ErrorKind, Io, Tensor,
    cuda::{GuardedStream, Nvcomp},
    error::{Result, bail, error},
    fetch::ReadContext,
    gpu::{CheckOutcome, Codec, Feature, Gpu, GpuDecoder, GpuOptions, PreparedRequest},
    memory::Side,
    runtime::JobHandle,
};

/// The rows of a chunk in the short and in the long check. A row has 256 bytes.
const SHORT_ROWS: u64 = 16;
const LONG_ROWS: u64 = 512;
/// These rows make a stream of two Zstd blocks, or one of enough tiles for two launches of the chase kernel.
const TILED_ROWS: u64 = 576;
/// These rows make a Zstd frame of 2 MiB, whose sixteen blocks share tables and refer to each other's output.
const FRAME_ROWS: u64 = 8192;

/// The memory budget of the check.
const MEMORY: u64 = 64 << 20;

/// How much of a feature is checked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CheckDepth {
    /// One encoding of a small array is checked, before the feature's first use.
    Short,
    /// Every encoding is checked, as `doctor` does.
    Long,
}

/// The encodings that exercise a feature, each with the rows of its chunks.
fn encodings(feature: Feature, depth: CheckDepth) -> Vec<(String, u64)> {
    // A short check takes only the first encoding.
    let encodings: &[(&str, u64)] = match feature {
        Feature::Assembly => &[("big-endian", LONG_ROWS), ("shuffle", LONG_ROWS)],
        Feature::Crc32c => &[("bytes + crc32c", LONG_ROWS)],
        Feature::Fletcher32 => &[("fletcher32", LONG_ROWS), ("fletcher32 shuffle", LONG_ROWS)],
        Feature::SparseRows => return Vec::new(),
        Feature::Decoder(decoder) => match decoder.codec() {
            Codec::Lz4 => &[("lz4", TILED_ROWS), ("blosc lz4 shuffle", LONG_ROWS), ("blosc lz4 bitshuffle", LONG_ROWS)],
            Codec::BloscLz => &[("blosc blosclz bitshuffle", FRAME_ROWS / 4), ("blosc blosclz shuffle", LONG_ROWS)],
            Codec::Zstd => &[("zstd 1", FRAME_ROWS), ("zstd 19", FRAME_ROWS), ("blosc zstd shuffle", LONG_ROWS)],
            Codec::Zlib => &[("zlib", TILED_ROWS), ("blosc zlib shuffle", LONG_ROWS)],
            Codec::Gzip => &[("gzip", TILED_ROWS)],
        },
    };
    let short_rows = match feature.decoder() {
        Some(GpuDecoder::Tiled(_)) => TILED_ROWS,
        None | Some(GpuDecoder::Lz4 | GpuDecoder::BloscLz | GpuDecoder::Nvcomp(_)) => SHORT_ROWS,
    };
    let short = [(encodings[0].0, short_rows)];
    let checksum = if is_nvcomp(feature) { " + crc32c" } else { "" };
    let chosen = if depth == CheckDepth::Short { &short } else { encodings };
    chosen.iter().map(|&(encoding, rows)| (format!("{encoding}{checksum}"), rows)).collect()
}

fn is_nvcomp(feature: Feature) -> bool {
    feature.decoder().is_some_and(GpuDecoder::is_nvcomp)
}

/// The other features that the check of a feature uses.
fn prerequisites(feature: Feature) -> &'static [Feature] {
    match feature {
        Feature::Assembly => &[],
        Feature::Decoder(decoder) if decoder.is_nvcomp() => &[Feature::Assembly, Feature::Crc32c],
        Feature::Crc32c | Feature::Fletcher32 | Feature::SparseRows | Feature::Decoder(_) => &[Feature::Assembly],
    }
}

/// Checks one feature, whose prerequisites must have been checked already. This blocks.
///
/// An error says nothing about the feature. It is either transient, such as a full device, or has made the whole device
/// unusable.
pub fn run(gpu: &'static Gpu, feature: Feature, depth: CheckDepth, timeout: Duration) -> Result<CheckOutcome> {
    for &needed in prerequisites(feature) {
        if let Some(CheckOutcome::Missing(cause) | CheckOutcome::Failed(cause)) = gpu.health.outcome(needed) {
            return Ok(CheckOutcome::Missing(cause.clone()));
        }
    }
    if let Some(Err(cause)) = is_nvcomp(feature).then(Nvcomp::get) {
        return Ok(CheckOutcome::Missing(cause));
    }
    let check = |()| match feature {
        Feature::SparseRows => sparse::check(gpu, &ReadContext::new(None, MEMORY, 0), timeout),
        _ => compare_encodings(gpu, feature, depth, timeout),
    };
    match gpu.check_kernels().and_then(check) {
        Ok(()) => Ok(CheckOutcome::Passed),
        Err(cause) if matches!(cause.kind(), ErrorKind::Device | ErrorKind::Corrupt) => {
            // After a sticky error every call fails, and no other route can take the feature's place.
            match GuardedStream::new(gpu.context, ()).and_then(|queue| queue.stream().is_idle()) {
                Ok(_) => Ok(CheckOutcome::Failed(cause)),
                Err(_) => Err(error!(Device, "the GPU failed during the self-check of {feature}: {cause}")),
            }
        }
        Err(cause) => Err(cause),
    }
}

fn compare_encodings(gpu: &'static Gpu, feature: Feature, depth: CheckDepth, timeout: Duration) -> Result<()> {
    for (encoding, rows) in encodings(feature, depth) {
        let sample = CheckArray::new(&encoding, rows)?;
        let is_scattered_too = feature == Feature::Assembly || (depth == CheckDepth::Long && rows < FRAME_ROWS);
        for selection in
            [CheckSelection::Whole].into_iter().chain(is_scattered_too.then_some(CheckSelection::Scattered))
        {
            let compare = || compare(gpu, &sample, selection, feature.decoder(), timeout);
            // One failed call is no reason to switch a feature off for good, so it is tried again.
            compare().or_else(|error| if error.kind() == ErrorKind::Device { compare() } else { Err(error) })?;
        }
    }
    Ok(())
}

/// Reads the array on the CPU and on the GPU. A `Corrupt` error means that the results differ.
fn compare(
    gpu: &'static Gpu,
    sample: &CheckArray,
    selection: CheckSelection,
    decoder: Option<GpuDecoder>,
    timeout: Duration,
) -> Result<()> {
    let context = Arc::new(ReadContext::new(None, MEMORY, 0));
    let on_cpu = sample.request(selection, Tensor::on_host)?;
    let on_gpu = sample.request(selection, |shape, dtype| Tensor::on_cuda(gpu.context, Side::Device, shape, dtype))?;
    let expected = on_cpu.outputs[0].clone();
    let found = on_gpu.outputs[0].clone();
    let counters = on_gpu.sources[0].counters.clone();
    // What an earlier check left in a reused buffer must not pass for this one's result.
    found.upload(&vec![0xa5; found.nbytes()], timeout)?;
    let options = GpuOptions { decode: Decode::Auto, io: Io::Pread, timeout };
    // SAFETY: the request is one dense read into a new tensor.
    JobHandle::start(&context.quota, timeout, unsafe { run_on_cpu(context.clone(), on_cpu) }).wait()?;
    let mut prepared = PreparedRequest::new(gpu, context.clone(), on_gpu, options)?;
    prepared.force(decoder);
    // SAFETY: this request is the same, with a new tensor of its own.
    JobHandle::start(&context.quota, timeout, unsafe { run_on_gpu(prepared) }).wait()?;
    if counters.stats().chunks_cpu > 0 {
        bail!(Corrupt, "it refused a valid chunk of {}", sample.name());
    }
    if found.download(timeout)?.as_bytes()? != expected.as_bytes()? {
        bail!(Corrupt, "it read other values from {} than the CPU", sample.name());
    }
    Ok(())
}
