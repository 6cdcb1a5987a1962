//! The arrays of the self-check, which are encoded in memory by the reference libraries.

use std::{ffi::CString, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use serde_json::{Value, json};

use crate::{
    DataType, Tensor,
    error::{Result, bail},
    fetch::{Request, Source, Target},
    io::{MemoryObject, Object, OpenHint, Store, location::Location},
    plan::{AxisSelection, Conversion, Indices, Normalisation, Read},
    zarr::{Layout, codec::fletcher32, metadata::Node},
};

/// The number of elements in a row. Each is an `int32`.
const COLUMNS: u64 = 64;
const SIZE: usize = 4;

/// The number of chunks that are stored. The array has one more, which is absent.
const CHUNKS: u64 = 2;

#[derive(Clone, Copy)]
pub enum CheckSelection {
    Whole,
    /// This takes listed rows and a crop of each, normalises them by column, and casts them to bfloat16.
    Scattered,
}

pub struct CheckArray {
    store: Arc<ChunkStore>,
    layout: Arc<Layout>,
}

impl CheckArray {
    /// Encodes an array in chunks of `rows`. `encoding` is a codec's name, or "zstd" with a level, or "blosc" with the
    /// names of a compressor and a shuffle. " + crc32c" may follow.
    pub fn new(encoding: &str, rows: u64) -> Result<Self> {
        let unchecked = encoding.strip_suffix(" + crc32c");
        let words: Vec<&str> = unchecked.unwrap_or(encoding).split(' ').collect();
        let endian = if words == ["big-endian"] { "big" } else { "little" };
        let mut codecs = vec![json!({"name": "bytes", "configuration": {"endian": endian}})];
        match words[..] {
            ["big-endian" | "bytes"] => {}
            ["blosc", name, _] => codecs.push(json!({"name": "blosc", "configuration": {"cname": name}})),
            ["fletcher32", ..] => codecs.extend(words.iter().map(|name| json!({"name": name}))),
            _ => codecs.push(json!({"name": words[0], "configuration": {}})),
        }
        codecs.extend(unchecked.map(|_| json!({"name": "crc32c"})));
        let document = json!({
            "node_type": "array",
            "shape": [(CHUNKS + 1) * rows, COLUMNS],
            "data_type": "int32",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [rows, COLUMNS]}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": 7,
            "codecs": codecs,
        });
        let Value::Object(document) = document else { unreachable!("it is written as an object") };
        let Node::Array(metadata) = Node::from_v3(document)? else { unreachable!("it is written as an array") };
        let layout = Arc::new(Layout::new(&metadata)?);
        let chunk = |number| {
            let mut stored = encode(&words, values(number, rows * COLUMNS))?;
            if unchecked.is_some() {
                stored.extend(crc_fast::crc32_iscsi(&stored).to_le_bytes());
            }
            Ok((layout.key(number), stored.into()))
        };
        let chunks = (0..CHUNKS).map(chunk).collect::<Result<_>>()?;
        Ok(Self { store: Arc::new(ChunkStore { name: format!("the {encoding} sample"), chunks }), layout })
    }

    pub fn name(&self) -> &str {
        &self.store.name
    }

    /// A request that reads the selection into a tensor from `allocate`.
    pub fn request(
        &self,
        selection: CheckSelection,
        allocate: impl FnOnce(Vec<u64>, DataType) -> Result<Tensor>,
    ) -> Result<Request> {
        let rows = self.layout.shape[0];
        let mut conversion =
            Conversion { swap: self.layout.codec.swap, ..Conversion::cast(DataType::Int32, DataType::Int32) };
        let indices = match selection {
            CheckSelection::Whole => [Indices::range(0, rows, 1), Indices::range(0, COLUMNS, 1)],
            CheckSelection::Scattered => {
                let (mean, std) = (0..COLUMNS).map(|column| (column as f64 * 1.3, 0.7 + column as f64)).unzip();
                (conversion.normalise, conversion.to) =
                    (Some(Arc::new(Normalisation { mean, std })), DataType::BFloat16);
                [Indices::list(&[rows / 2, 9, 2, rows - 1, 3, 9]), Indices::range(3, COLUMNS - 9, 1)]
            }
        };
        let output = allocate(indices.iter().map(Indices::len).collect(), conversion.to)?;
        let mut read = Read::dense(indices.into_iter().map(AxisSelection::new).collect(), 0);
        read.axes[1].stats_step = conversion.normalise.is_some().into();
        let source = Source::new(Location { store: self.store.clone(), prefix: String::new() }, self.layout.clone());
        let targets = vec![Target { output: 0, conversion }];
        Ok(Request {
            sources: vec![Arc::new(source)],
            outputs: vec![output],
            targets,
            reads: vec![read],
            gathers: Vec::new(),
        })
    }
}

/// The values of a chunk, which are a quarter each of noise, a noisy slope, a short pattern and a constant. They give
/// streams that are stored raw, short sequences, matches that overlap themselves, and long runs.
fn values(seed: u64, count: u64) -> Vec<u8> {
    let value = |index: u64| {
        let noise = (index + seed * count + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let noise = ((noise ^ noise >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32;
        [noise, ((index as u32 / 5) << 8) + noise % 256, index as u32 % 3 * 1000, 42][(4 * index / count) as usize]
    };
    (0..count).flat_map(|index| value(index).to_le_bytes()).collect()
}

fn encode(encoding: &[&str], plain: Vec<u8>) -> Result<Vec<u8>> {
    let mut stored = vec![0u8; 2 * plain.len() + 1024];
    let from = plain.as_ptr();
    let len = plain.len();
    let to = stored.as_mut_ptr();
    let room = stored.len();
    let size = match *encoding {
        ["big-endian" | "bytes"] => return Ok(plain),
        ["shuffle"] => return Ok((0..SIZE).flat_map(|byte| plain.iter().copied().skip(byte).step_by(SIZE)).collect()),
        ["fletcher32", ref rest @ ..] => {
            let checked = [&plain[..], &fletcher32(&plain).to_le_bytes()].concat();
            return if rest.is_empty() { Ok(checked) } else { encode(rest, checked) };
        }
        ["zstd", level] => {
            level.parse().ok().and_then(|level| zstd_safe::compress(&mut stored[..], &plain, level).ok()).unwrap_or(0)
        }
        ["lz4"] => {
            // SAFETY: both buffers have the stated sizes.
            let size =
                unsafe { lz4_sys::LZ4_compress_default(from.cast(), to.add(4).cast(), len as i32, room as i32 - 4) };
            stored[..4].copy_from_slice(&(len as u32).to_le_bytes());
            4 + size as usize
        }
        // SAFETY: both buffers have the stated sizes, and the compressor is used only if it was made.
        [format @ ("zlib" | "gzip")] => unsafe {
            use libdeflate_sys::*;
            let compress = if format == "zlib" { libdeflate_zlib_compress } else { libdeflate_gzip_compress };
            let compressor = libdeflate_alloc_compressor(1);
            let size = if compressor.is_null() { 0 } else { compress(compressor, from.cast(), len, to.cast(), room) };
            libdeflate_free_compressor(compressor);
            size
        },
        ["blosc", name, shuffle] => {
            let name = CString::new(name).unwrap_or_default();
            let shuffle = if shuffle == "shuffle" { 1 } else { 2 };
            // SAFETY: both buffers have the stated sizes.
            let size = unsafe {
                blosc_src::blosc_compress_ctx(
                    5,
                    shuffle,
                    SIZE,
                    len,
                    from.cast(),
                    to.cast(),
                    room,
                    name.as_ptr(),
                    len / 4,
                    1,
                )
            };
            size.max(0) as usize
        }
        _ => 0,
    };
    if size == 0 {
        bail!(Internal, "the self-check cannot encode its {encoding:?} sample");
    }
    stored.truncate(size);
    Ok(stored)
}

struct ChunkStore {
    name: String,
    chunks: Vec<(String, Arc<[u8]>)>,
}

impl Store for ChunkStore {
    fn name(&self) -> &str {
        &self.name
    }

    fn open<'a>(&'a self, key: &'a str, _: OpenHint) -> BoxFuture<'a, Result<Option<Box<dyn Object>>>> {
        let chunk =
            self.chunks.iter().find(|(own, _)| own == key).map(|(_, bytes)| {
                Box::new(MemoryObject::new(bytes::Bytes::from_owner(bytes.clone()))) as Box<dyn Object>
            });
        async { Ok(chunk) }.boxed()
    }
}
