//! `zarrdirect read` reads a selection of any size, one slab at a time.

use std::{
    fmt,
    path::PathBuf,
    time::{Duration, Instant},
};

use crc_fast::{CrcAlgorithm, Digest};
use indicatif::DecimalBytes;
use serde::Serialize;

use super::{
    npy::NpyFile,
    output::Output,
    report::{self, Report},
    store::Store,
};
use crate::{
    Array, DataType, Selection, Stats, Tensor,
    error::Result,
    fetch::Request,
    plan::{AxisSelection, Indices, Read},
    runtime::interrupted,
};

/// A slab is about this large, or one layer of chunks where that is more, so that no chunk is decoded twice.
const SLAB_BYTES: u64 = 256 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub store: Store,
    /// What to read, as between NumPy's brackets: "10:14, :, [3, 0]" [default: everything]
    #[arg(allow_hyphen_values = true)]
    selection: Option<Selection>,
    /// Cast to this type
    #[arg(long)]
    dtype: Option<DataType>,
    /// Write the values to this .npy file
    #[arg(long, short)]
    pub output: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct ReadReport {
    shape: Vec<u64>,
    dtype: String,
    device: String,
    bytes: u64,
    /// The time spent reading, without that of the checksum and the output file.
    seconds: f64,
    bytes_per_second: f64,
    /// The checksum of the values in C order.
    crc32c: String,
    stats: Stats,
}

pub fn run(arguments: &Arguments, output: Option<&Output>) -> Result<ReadReport> {
    let array = arguments.store.open()?.into_array()?;
    let dtype = arguments.dtype.unwrap_or(array.dtype());
    let device = array.engine.device(None)?;
    let selection = arguments.selection.clone().unwrap_or_default();
    let (axes, shape) = selection.resolve(array.shape()).map_err(|error| array.with_location(error))?;
    let bytes = Tensor::bytes_of(&shape, dtype)? as u64;

    let mut file = output.map(|output| NpyFile::create(output, &shape, dtype)).transpose()?;
    let bar = report::progress(bytes);
    let mut checksum = Digest::new(CrcAlgorithm::Crc32Iscsi);
    let mut reading = Duration::ZERO;
    for slab in slabs(&array, axes.to_vec(), bytes) {
        interrupted()?;
        let start = Instant::now();
        let mut request = Request::default();
        request.outputs.push(array.engine.allocate(
            device,
            slab.iter().map(|axis_selection| axis_selection.indices.len()).collect(),
            dtype,
        )?);
        array.bind(0, dtype, None)?.add(&mut request, Read::dense(slab.into(), 0))?;
        // SAFETY: the request is one dense read into a new tensor.
        let tensor = unsafe { array.engine.start(request, true) }.wait()?.swap_remove(0);
        reading += start.elapsed();
        let tensor = tensor.to_host()?;
        let values = tensor.as_bytes()?;
        checksum.update(values);
        file.iter_mut().try_for_each(|file| file.write(values))?;
        bar.inc(values.len() as u64);
    }
    file.map(NpyFile::finish).transpose()?;
    let seconds = reading.as_secs_f64();
    let crc32c = format!("{:08x}", checksum.finalize());
    let dtype = dtype.to_string();
    let device = device.to_string();
    let bytes_per_second = bytes as f64 / seconds;
    Ok(ReadReport {
        shape: shape.to_vec(),
        dtype,
        device,
        bytes,
        seconds,
        bytes_per_second,
        crc32c,
        stats: array.stats(),
    })
}

/// Cuts a selection of `bytes` into slabs, at the chunk borders of its first dimension that has several indices. A
/// selection that does not rise along that dimension stays whole.
fn slabs(array: &Array, axes: Vec<AxisSelection>, bytes: u64) -> Box<dyn Iterator<Item = Vec<AxisSelection>>> {
    let axis = axes.iter().position(|axis_selection| axis_selection.indices.len() > 1).filter(|_| bytes > SLAB_BYTES);
    let Some((axis, &Indices::Range { start, step, len, direction: 1, .. })) =
        axis.map(|axis| (axis, &axes[axis].indices))
    else {
        return Box::new(std::iter::once(axes));
    };
    let thickness = (SLAB_BYTES / (bytes / len)).max(1).saturating_mul(step).next_multiple_of(array.chunks()[axis]);
    Box::new((start / thickness..=(start + (len - 1) * step) / thickness).map(move |number| {
        let before = |edge: u64| edge.saturating_sub(start).div_ceil(step).min(len);
        let first = before(number * thickness);
        let mut slab = axes.clone();
        slab[axis].indices =
            Indices::range(start + first * step, before((number + 1) * thickness) - first, step as i64);
        slab
    }))
}

impl Report for ReadReport {}

impl fmt::Display for ReadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, device, seconds, crc32c, stats, .. } = self;
        let bytes = DecimalBytes(self.bytes);
        let rate = DecimalBytes(self.bytes_per_second as u64);
        writeln!(f, "{dtype} {} on {device}: {bytes} in {seconds:.3} s, {rate}/s", report::shape(&self.shape))?;
        writeln!(
            f,
            "read {}, decoded {}, crc32c {crc32c}",
            DecimalBytes(stats.bytes_read),
            DecimalBytes(stats.bytes_decoded)
        )
    }
}
