//! Chooses the batches that a run reads.

use super::{Options, report::Pattern};
use crate::{
    Array, DataType, Dim, Index, Selection,
    error::{Result, error},
    fetch::Request,
    loader::random::{Key, Permutation},
    reader::ReadBuilder,
};

/// The number of batches under way for each device: one that is about to be used, and the next.
pub const IN_FLIGHT: usize = 2;

/// A batch is about this large, unless its size is given or it would hold more than [`BATCH_SAMPLES`].
const BATCH_BYTES: u64 = 32 << 20;
const BATCH_SAMPLES: u64 = 256;

/// The batches of a small pass are smaller, so that it still has this many.
const LEAST_BATCHES: u64 = 8;

/// A larger sample is cut down, so that a few batches fit in memory.
const SAMPLE_BYTES: u64 = 256 << 20;

/// The most samples of one pass, whose selections are held in memory.
const SAMPLES: u64 = 1 << 17;

/// The edge of a crop along the last two dimensions, unless it is given.
const CROP_EDGE: u64 = 128;

pub struct Workload {
    pub array: Array,
    /// The type that is delivered.
    pub dtype: DataType,
    pub sample_shape: Vec<u64>,
    pub batch_size: u64,
    pub batches: Vec<Vec<Selection>>,
}

impl Workload {
    pub fn new(array: &Array, options: &Options) -> Result<Self> {
        let shape = array.shape();
        let chunks = array.chunks();
        let dtype = options.dtype.unwrap_or(array.dtype());
        if shape.is_empty() || shape.contains(&0) {
            return Err(
                array.with_location(error!(InvalidArgument, "an array of shape {shape:?} has no samples to read"))
            );
        }
        let dim = options.open.dim.clone().unwrap_or(Dim::Axis(0));
        let axis = dim.find(array.dims()).ok_or_else(|| array.with_location(dim.unknown(array.dims())))?;
        let sample_shape = match options.pattern {
            Pattern::Crops => {
                crop(shape, &chunks, options.crop.as_deref()).map_err(|error| array.with_location(error))?
            }
            _ => position(shape, axis, dtype),
        };
        let sample_bytes = bytes_of(&sample_shape, dtype);
        let usual = match (BATCH_BYTES.min(options.size.min(bytes_of(shape, dtype)) / LEAST_BATCHES) / sample_bytes)
            .clamp(1, BATCH_SAMPLES)
        {
            // A batch takes whole chunks, so that none is decoded twice.
            size if options.pattern == Pattern::Sequential
                && chunks[axis].saturating_mul(sample_bytes) <= SAMPLE_BYTES =>
            {
                (size / chunks[axis]).max(1) * chunks[axis]
            }
            size => size,
        };
        let available = match options.pattern {
            Pattern::Crops => (bytes_of(shape, dtype) / sample_bytes).max(options.batch_size.unwrap_or(1)),
            _ => shape[axis],
        };
        let batch_size = options.batch_size.unwrap_or(usual).min(available).min(SAMPLES);
        let count = (options.size / sample_bytes).min(available).clamp(batch_size, SAMPLES) / batch_size * batch_size;

        let key = Key::new(options.seed);
        let order = Permutation::new(Key::new(options.seed), shape[axis]);
        let at = |place| boxed(&sample_shape, |own| if own == axis { place } else { 0 });
        let samples: Vec<Selection> = match options.pattern {
            Pattern::Sequential => (0..count).map(at).collect(),
            Pattern::Shuffled => (0..count).map(|place| at(order.at(place))).collect(),
            Pattern::Crops => (0..count)
                .map(|number| {
                    boxed(&sample_shape, |axis| {
                        key.with(number).with(axis as u64).below(shape[axis] - sample_shape[axis] + 1)
                    })
                })
                .collect(),
        };
        let batches = samples.chunks(batch_size as usize).map(<[_]>::to_vec).collect();
        Ok(Self { array: array.clone(), dtype, sample_shape, batch_size, batches })
    }

    /// Returns the delivered bytes of each batch.
    pub fn batch_bytes(&self) -> u64 {
        bytes_of(&self.sample_shape, self.dtype).saturating_mul(self.batch_size)
    }

    /// Describes the read of a batch through `array`, which is the workload's array or a handle of it with other
    /// settings.
    pub fn select<'a>(&self, array: &'a Array, batch: usize) -> ReadBuilder<'a> {
        array.select_batch(self.batches[batch].iter().cloned()).dtype(self.dtype)
    }

    /// Builds the request of a batch without its output, and returns the shape that the output must have.
    pub fn request(&self, batch: usize) -> Result<(Request, Vec<u64>)> {
        let mut request = Request::default();
        let shape = self.select(&self.array, batch).add_reads(&mut request, self.dtype)?;
        Ok((request, shape))
    }
}

fn bytes_of(shape: &[u64], dtype: DataType) -> u64 {
    shape.iter().fold(dtype.size() as u64, |bytes, &length| bytes.saturating_mul(length))
}

fn boxed(shape: &[u64], origin: impl Fn(usize) -> u64) -> Selection {
    let along = |(axis, &length): (usize, &u64)| {
        let start = origin(axis) as i64;
        Index::from(start..start + length as i64)
    };
    shape.iter().enumerate().map(along).collect()
}

/// Returns the shape of one position along `axis`, with its leading dimensions halved until it is small enough.
fn position(shape: &[u64], axis: usize, dtype: DataType) -> Vec<u64> {
    let mut sample = shape.to_vec();
    sample[axis] = 1;
    for axis in 0..sample.len() {
        while sample[axis] > 1 && bytes_of(&sample, dtype) > SAMPLE_BYTES {
            sample[axis] /= 2;
        }
    }
    sample
}

/// Returns the shape of a crop that has the lengths `last` along the last dimensions, and a chunk's along the others.
fn crop(shape: &[u64], chunks: &[u64], last: Option<&[u64]>) -> Result<Vec<u64>> {
    let mut crop: Vec<u64> = chunks.iter().zip(shape).map(|(chunk, length)| *chunk.min(length)).collect();
    match last {
        None => crop.iter_mut().rev().take(2).for_each(|length| *length = CROP_EDGE.min(*length)),
        Some(last) if last.len() <= shape.len() && last.iter().rev().zip(shape.iter().rev()).all(|(a, b)| a <= b) => {
            crop[shape.len() - last.len()..].copy_from_slice(last);
        }
        Some(last) => return Err(error!(InvalidArgument, "a crop of {last:?} does not fit the shape {shape:?}")),
    }
    Ok(crop)
}
