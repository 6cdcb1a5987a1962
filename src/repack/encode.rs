//! Turns the values of one shard into its file: the compressed chunks in C order, and then their index.
//!
//! The codecs are zarrs'. Its sharding codec is not used, because it holds two encoded copies of a shard beside the
//! decoded one. Here a few chunks are encoded at a time and go straight to the file.

use std::{
    borrow::Cow,
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::Path,
    sync::Arc,
};

use rayon::{ThreadPool, prelude::*};
use serde_json::Value;
use zarrs::{
    array::{BytesToBytesCodecTraits, Codec, CodecOptions},
    metadata::v3::MetadataV3,
};

use super::{
    grid::{elements, position},
    shapes::Sharding,
};
use crate::{
    error::{Result, bail, error},
    runtime::{interrupted, without_fork},
    zarr::{codec::crc32c, document},
};

/// The most decoded bytes that are encoded before any of them is written. A small shard is still encoded in
/// [`LEAST_BATCHES`] batches, since a small shard means little memory.
const BATCH_BYTES: u64 = 8 << 20;
const LEAST_BATCHES: u64 = 8;

/// The offset and the length in a shard's index of a chunk that is not stored.
const ABSENT: [u64; 2] = [u64::MAX; 2];

/// A compression codec of zarrs, or none.
pub struct ChunkCompressor(Option<Arc<dyn BytesToBytesCodecTraits>>);

impl ChunkCompressor {
    /// Makes the codec that this metadata describes.
    pub fn new(metadata: Option<&Value>) -> Result<Self> {
        let Some(metadata) = metadata else { return Ok(Self(None)) };
        let typed: MetadataV3 = document::typed(metadata)?;
        match without_fork(|| Codec::from_metadata(&typed)) {
            Ok(Codec::BytesToBytes(codec)) => Ok(Self(Some(codec))),
            _ => bail!(Internal, "zarrs has no compressor {metadata}"),
        }
    }

    pub fn compress(&self, chunk: &[u8]) -> Result<Vec<u8>> {
        let Some(codec) = &self.0 else { return Ok(chunk.to_vec()) };
        let encoded = codec.encode(Cow::Borrowed(chunk), &CodecOptions::default());
        encoded.map(Cow::into_owned).map_err(|cause| error!(Internal, "a chunk cannot be compressed: {cause}"))
    }
}

/// Writes the shards of one array.
pub struct ShardEncoder<'a> {
    pub sharding: &'a Sharding,
    pub compressor: ChunkCompressor,
    /// The fill value, as the bytes of one element.
    pub fill: Vec<u8>,
    /// Whether a chunk that holds only the fill value is stored all the same.
    pub stores_empty_chunks: bool,
    pub threads: &'a ThreadPool,
}

impl ShardEncoder<'_> {
    /// Writes a shard to `path`, flushes it to storage, and returns its size. A shard without chunks has no file.
    ///
    /// `values` is the part of the shard that lies within the array, in C order, and has this `shape`.
    pub fn write(&self, path: &Path, values: &[u8], shape: &[u64]) -> Result<u64> {
        let Sharding { shards, chunk } = self.sharding;
        let counts: Vec<u64> = shards.cell.iter().zip(chunk).map(|(shard, chunk)| shard / chunk).collect();
        let chunk_bytes = elements(chunk) * self.fill.len() as u64;
        let batch = (BATCH_BYTES.min(values.len() as u64 / LEAST_BATCHES) / chunk_bytes).max(1);
        let mut file = None;
        let mut index = Vec::new();
        let mut size = 0;
        for first in (0..elements(&counts)).step_by(batch as usize) {
            interrupted()?;
            let numbers = (first..elements(&counts).min(first + batch)).into_par_iter();
            let encode =
                |scratch: &mut Vec<u8>, number| self.encode(values, shape, &position(number, &counts), scratch);
            let encoded: Result<Vec<_>> = self.threads.install(|| numbers.map_init(Vec::new, encode).collect());
            for stored in encoded? {
                let entry = stored.as_ref().map_or(ABSENT, |stored| [size, stored.len() as u64]);
                index.extend(entry.map(u64::to_le_bytes).as_flattened());
                let Some(stored) = stored else { continue };
                let file = match &mut file {
                    Some(file) => file,
                    None => file.insert(BufWriter::with_capacity(256 << 10, create_file(path)?)),
                };
                file.write_all(&stored)?;
                size += stored.len() as u64;
            }
        }
        let Some(mut file) = file else {
            return Ok(ignore_absence(fs::remove_file(path)).map(|()| 0)?);
        };
        if !chunk.is_empty() {
            index.extend(crc32c(&index).to_le_bytes());
            file.write_all(&index)?;
            size += index.len() as u64;
        }
        file.flush()?;
        file.get_ref().sync_data()?;
        Ok(size)
    }

    /// Copies the chunk at `cell` of the shard's grid into `scratch` and compresses it, unless it need not be stored.
    fn encode(&self, values: &[u8], shape: &[u64], cell: &[u64], scratch: &mut Vec<u8>) -> Result<Option<Vec<u8>>> {
        let chunk = &self.sharding.chunk;
        let size = self.fill.len();
        let mut axes = Vec::new();
        let mut row_bytes = size;
        let mut start = 0;
        let mut from_stride = size;
        let mut to_stride = size;
        let mut is_padded = false;
        for axis in (0..chunk.len()).rev() {
            let origin = cell[axis] * chunk[axis];
            if origin >= shape[axis] {
                return Ok(None);
            }
            let length = chunk[axis].min(shape[axis] - origin);
            if axes.is_empty() && from_stride == row_bytes && to_stride == row_bytes {
                row_bytes *= length as usize;
            } else {
                axes.push(CopiedAxis { length: length as usize, from_stride, to_stride });
            }
            is_padded |= length < chunk[axis];
            start += origin as usize * from_stride;
            from_stride *= shape[axis] as usize;
            to_stride *= chunk[axis] as usize;
        }
        if is_padded || scratch.is_empty() {
            *scratch = self.fill.repeat(elements(chunk) as usize);
        }
        copy_box(&values[start..], scratch, &axes, row_bytes);
        let is_empty = scratch[..size] == self.fill && scratch[size..] == scratch[..scratch.len() - size];
        (self.stores_empty_chunks || !is_empty).then(|| self.compressor.compress(scratch)).transpose()
    }
}

/// One axis of a box that is copied. The strides are in bytes.
struct CopiedAxis {
    length: usize,
    from_stride: usize,
    to_stride: usize,
}

/// Copies a box of contiguous rows. `axes` lists the other axes, innermost first.
fn copy_box(from: &[u8], to: &mut [u8], axes: &[CopiedAxis], row_bytes: usize) {
    let Some((axis, inner)) = axes.split_last() else { return to[..row_bytes].copy_from_slice(&from[..row_bytes]) };
    for index in 0..axis.length {
        copy_box(&from[index * axis.from_stride..], &mut to[index * axis.to_stride..], inner, row_bytes);
    }
}

/// Creates or empties a file, and the folders above it.
pub fn create_file(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    File::create(path)
}

/// Takes the removal of something that is not there as a success.
pub fn ignore_absence(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
