//! `zarrdirect info` shows what a store holds, and how it would be read.

use std::fmt;

use indicatif::DecimalBytes;
use serde::Serialize;

use super::{
    report::{Report, shape},
    store::{Store, arrays},
};
use crate::{
    Array, Dim,
    error::{Printable, Result},
    gpu,
    plan::{Unit, granularity},
    zarr::{Layout, codec::Compressor, metadata::Format},
};

/// Opening a file that is smaller than this costs more than reading it.
const SMALL_FILE: usize = 64 << 10;

/// A larger stream keeps one core busy for long enough to leave the others idle.
const LARGE_STREAM: usize = 8 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub store: Store,
}

#[derive(Serialize)]
pub struct Info {
    arrays: Vec<InfoEntry>,
    /// The command that would mend the layout, if any array has a warning.
    repack: Option<String>,
}

#[derive(Serialize)]
struct InfoEntry {
    path: String,
    #[serde(flatten)]
    described: Option<ArrayInfo>,
    /// Why the array cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct ArrayInfo {
    zarr_format: u8,
    shape: Vec<u64>,
    dtype: String,
    dims: Vec<Option<String>>,
    bytes: u64,
    stores: usize,
    chunks: Vec<u64>,
    shards: Option<Vec<u64>>,
    chunk_bytes: usize,
    codecs: String,
    /// How the chunks would be decoded, and why.
    decode: String,
    /// Which processor would decode them on their way to a GPU, and why.
    gpu_route: String,
    /// What in the layout will be slow.
    warnings: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<Info> {
    let entry = |(path, array): (String, Result<Array>)| {
        let described = array.and_then(|array| describe(&array));
        InfoEntry { path, error: described.as_ref().err().map(ToString::to_string), described: described.ok() }
    };
    let arrays: Vec<InfoEntry> = arrays(&arguments.store.open()?)?.into_iter().map(entry).collect();
    let slow = arrays.iter().filter_map(|entry| entry.described.as_ref()).filter(|array| !array.warnings.is_empty());
    let first_dim = slow.filter(|array| !array.dims.is_empty()).max_by_key(|array| array.bytes).map(|array| {
        // A name that `--sample` would misread is given by its number.
        let is_plain = |name: &String| !name.contains(',') && name.trim() == name && name.parse::<i64>().is_err();
        array.dims[0].clone().filter(is_plain).map_or(Dim::Axis(0), Dim::Name)
    });
    Ok(Info { repack: first_dim.map(|dim| arguments.store.repack_command(&[(dim, 1)])), arrays })
}

fn describe(array: &Array) -> Result<ArrayInfo> {
    let layout = array.layout();
    Ok(ArrayInfo {
        zarr_format: if array.joined.metadata.format == Format::V2 { 2 } else { 3 },
        shape: array.shape().to_vec(),
        dtype: array.dtype().to_string(),
        dims: array.dims().to_vec(),
        bytes: array.bytes(),
        stores: array.joined.parts.len(),
        chunks: array.chunks(),
        shards: array.shards(),
        chunk_bytes: layout.chunk_bytes,
        codecs: layout.codec.chain.to_string(),
        decode: route(array)?,
        gpu_route: gpu::describe(layout, array.engine.settings.decode),
        warnings: warnings(layout),
    })
}

fn route(array: &Array) -> Result<String> {
    let codec = &array.layout().codec;
    let unit = match granularity(codec).decode {
        Unit::Bytes => "only the needed bytes are read",
        Unit::BloscBlock => "only the needed Blosc blocks are decoded",
        Unit::Chunk if codec.fast().is_some() => "each needed chunk is decoded whole",
        Unit::Chunk => "each needed chunk is decoded whole, one codec after another",
    };
    Ok(format!("on {}: {unit}", array.engine.device(None)?))
}

fn warnings(layout: &Layout) -> Vec<String> {
    let fast = layout.codec.fast();
    let size = DecimalBytes(layout.chunk_bytes as u64);
    let one_stream = fast.is_none_or(|fast| fast.compressor.is_some_and(|compressor| compressor != Compressor::Blosc));
    let many_files = layout.objects.iter().product::<u64>() > 1000;
    let mut warnings = Vec::new();
    if fast.is_none() {
        warnings.push(format!("{} has no fast path and no GPU decoder; Blosc and Zstd have both", layout.codec.chain));
    }
    if one_stream && layout.chunk_bytes > LARGE_STREAM {
        warnings.push(format!("a chunk is one stream of {size}, which one core decodes even for a small crop; use Blosc, or shards of smaller chunks"));
    }
    if layout.shards.is_empty() && many_files && layout.chunk_bytes < SMALL_FILE {
        warnings.push(format!("each chunk of {size} is a file of its own, so opening files will dominate; use shards"));
    }
    if !layout.codec.order.is_sorted() {
        warnings.push("chunks are stored transposed, so assembly is slower than a copy".into());
    }
    warnings
}

impl Report for Info {}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.arrays.is_empty() {
            return f.write_str("The group holds no arrays.");
        }
        for InfoEntry { path, described, error } in &self.arrays {
            write!(f, "/{}", Printable(path))?;
            let Some(array) = described else {
                writeln!(f, "\n  cannot be read: {}", error.as_deref().unwrap_or_default())?;
                continue;
            };
            writeln!(
                f,
                "  {} {}, {}, Zarr v{}",
                array.dtype,
                shape(&array.shape),
                DecimalBytes(array.bytes),
                array.zarr_format
            )?;
            if array.dims.iter().any(Option::is_some) {
                let names: Vec<&str> = array.dims.iter().map(|name| name.as_deref().unwrap_or("_")).collect();
                writeln!(f, "  dims     {}", Printable(&names.join(", ")))?;
            }
            if array.stores > 1 {
                writeln!(f, "  stores   {}", array.stores)?;
            }
            writeln!(f, "  chunks   {}, {} each", shape(&array.chunks), DecimalBytes(array.chunk_bytes as u64))?;
            if let Some(shards) = &array.shards {
                writeln!(f, "  shards   {}", shape(shards))?;
            }
            writeln!(f, "  codecs   {}\n  decode   {}", Printable(&array.codecs), array.decode)?;
            writeln!(f, "  to a GPU decoded on the {}", Printable(&array.gpu_route))?;
            array.warnings.iter().try_for_each(|warning| writeln!(f, "  slow     {}", Printable(warning)))?;
        }
        let advice = "To mend what is slow, give --sample the lengths of one of your samples and run";
        self.repack.iter().try_for_each(|command| writeln!(f, "\n{advice}:\n  {command}"))
    }
}
