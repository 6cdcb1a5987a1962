//! The layout of a stored array, which is everything that a read needs to know about its metadata.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use serde_json::{Value, json};
use zarrs::array::ChunkKeyEncoding;

use super::{
    chain,
    codec::ChunkCodec,
    document::{self, Object},
    element::Element,
    extension::{Extension, is_optional},
    grid::{self, Cells},
    metadata::{ArrayMetadata, Format, check_understood},
    shard::ShardLevel,
};
use crate::{
    error::{Result, bail, error},
    limits,
    runtime::{bug, without_fork},
};

const V3_FIELDS: [&str; 10] = [
    "zarr_format",
    "node_type",
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "storage_transformers",
    "dimension_names",
];

/// The shape, type, chunk grid, shards and codecs of an array.
///
/// An array is stored as *objects*, each under its own key. An object is one chunk, or a shard of chunks.
#[derive(Debug)]
pub struct Layout {
    pub shape: Vec<u64>,
    pub element: Element,
    /// The innermost chunks along each dimension.
    pub grid: Vec<Cells>,
    /// The levels of sharding, outermost first.
    pub shards: Vec<ShardLevel>,
    pub codec: ChunkCodec,
    /// The number of objects along each dimension.
    pub objects: Vec<u64>,
    /// The decoded size of the largest chunk.
    pub chunk_bytes: usize,
    keys: ChunkKeyEncoding,
    /// Whether chunks may lie in nested folders, as old v2 writers stored them without saying so in the metadata.
    maybe_nested: bool,
}

/// Identifies a chunk of an array by the number of its object in C order, and its number within that object.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address {
    pub object: u64,
    /// The entry at each shard level, as the digits of one number.
    pub inner: u64,
}

impl Layout {
    pub fn new(metadata: &ArrayMetadata) -> Result<Self> {
        // zarrs and the checksums set up global tables on first use, which a fork must not interrupt. zarrs' plugins
        // may also panic on bad metadata.
        without_fork(|| {
            super::codec::crc32c(&[0]);
            catch_unwind(AssertUnwindSafe(|| Self::parse(metadata))).unwrap_or_else(|panic| Err(bug(&*panic)))
        })
    }

    fn parse(metadata: &ArrayMetadata) -> Result<Self> {
        let shape = &metadata.shape;
        let document = &metadata.document;
        let element = Element::new(metadata)?;
        let separator = document.get("dimension_separator").filter(|separator| !separator.is_null());
        let (mut grid, keys) = match metadata.format {
            Format::V2 => (
                grid::regular(shape, &document::whole_numbers(document, "chunks")?)?,
                &json!({"name": "v2", "configuration": {"separator": separator.unwrap_or(&json!("."))}}),
            ),
            Format::V3 => {
                check_understood(document, &V3_FIELDS)?;
                check_transformers(document)?;
                (
                    grid::from_v3(shape, document::field(document, "chunk_grid")?)?,
                    document::field(document, "chunk_key_encoding")?,
                )
            }
        };
        let keys = key_encoding(keys)?;
        let objects: Vec<u64> = grid.iter().zip(shape).map(|(cells, &length)| cells.count(length)).collect();
        let (shards, codec) = match metadata.format {
            Format::V2 => (Vec::new(), chain::from_v2(metadata, &element)?),
            Format::V3 => chain::from_v3(document::field(document, "codecs")?, &mut grid, &element)?,
        };
        if product(objects.iter().copied()).and(product(shards.iter().map(|level| level.entries))).is_none() {
            bail!(Limit, "the array has more than 2^64 chunks");
        }
        let lengths: Vec<u64> = grid.iter().map(Cells::longest).collect();
        let chunk_bytes = product(lengths.iter().copied().chain([element.dtype.size() as u64]));
        let Some(chunk_bytes) = chunk_bytes.filter(|&bytes| bytes <= limits::CHUNK_BYTES) else {
            bail!(
                Limit,
                "a {} chunk of shape {lengths:?} passes the limit of {} GiB",
                element.dtype,
                limits::CHUNK_BYTES >> 30
            );
        };
        let maybe_nested = metadata.format == Format::V2 && separator.is_none() && shape.len() > 1;
        let shape = shape.clone();
        let chunk_bytes = chunk_bytes as usize;
        Ok(Self { shape, element, grid, shards, codec, objects, chunk_bytes, keys, maybe_nested })
    }

    /// Returns what the `cell`th chunk along `axis` contributes to an address. A chunk's address is the sum over all
    /// axes.
    #[inline]
    pub fn address(&self, axis: usize, mut cell: u64) -> Address {
        if cell == 0 {
            return Address::default();
        }
        let mut inner = 0;
        let mut digit = 1;
        for level in self.shards.iter().rev() {
            inner += cell % level.counts[axis] * level.strides[axis] * digit;
            cell /= level.counts[axis];
            digit *= level.entries;
        }
        Address { object: cell * self.objects[axis + 1..].iter().product::<u64>(), inner }
    }

    /// Returns the entry at shard level `depth` that holds the chunk numbered `inner`.
    #[inline]
    pub fn entry(&self, inner: u64, depth: usize) -> u64 {
        match &self.shards[..] {
            [_] => inner,
            levels => {
                inner / levels[depth + 1..].iter().map(|level| level.entries).product::<u64>() % levels[depth].entries
            }
        }
    }

    /// Returns an object's position in the grid of objects.
    pub fn object_cell(&self, mut object: u64) -> Vec<u64> {
        let mut cell = vec![0; self.objects.len()];
        for (index, &count) in cell.iter_mut().zip(&self.objects).rev() {
            (*index, object) = (object % count, object / count);
        }
        cell
    }

    /// An object's key within the array.
    pub fn key(&self, object: u64) -> String {
        self.keys.encode(&self.object_cell(object)).as_str().to_owned()
    }

    /// Returns a second key to try, if there is one, before an object counts as absent.
    pub fn second_key(&self, object: u64) -> Option<String> {
        self.maybe_nested.then(|| self.key(object).replace('.', "/"))
    }

    /// Returns the shape of an object's chunks, with the axes in their stored order.
    pub fn stored_shape(&self, object: u64) -> Vec<u64> {
        let cell = self.object_cell(object);
        self.codec.order.iter().map(|&axis| self.grid[axis].length(cell[axis])).collect()
    }

    /// The stored shape of an object that is an image's last strip, if its writer left out the rows below the image.
    ///
    /// Zarr stores every chunk whole, but TIFF cuts that strip short, and references to a TIFF point at it as it is.
    /// A strip is a chunk that spans the whole array along every stored axis after its rows.
    pub fn short_strip_shape(&self, object: u64) -> Option<Vec<u64>> {
        let mut shape = self.stored_shape(object);
        let rows = shape.iter().position(|&length| length > 1).filter(|&rows| rows + 1 < shape.len())?;
        let is_strip = (rows + 1..shape.len()).all(|stored| shape[stored] == self.shape[self.codec.order[stored]]);
        let extent = self.object_extent(object).nth(self.codec.order[rows])?;
        let is_short = extent.end - extent.start < shape[rows];
        shape[rows] = extent.end - extent.start;
        let is_shuffled = self.codec.fast().is_some_and(|chain| chain.shuffle.is_some());
        (self.shards.is_empty() && !is_shuffled && is_strip && is_short).then_some(shape)
    }

    /// The decoded bytes of a chunk of this shape.
    pub fn bytes_of(&self, shape: &[u64]) -> u64 {
        shape.iter().fold(self.element.dtype.size() as u64, |bytes, &length| bytes.saturating_mul(length))
    }

    /// The indices of the array that an object holds, along each dimension.
    pub fn object_extent(&self, object: u64) -> impl Iterator<Item = Range<u64>> {
        let lengths = self.object_shape();
        self.object_cell(object).into_iter().enumerate().map(move |(axis, cell)| {
            let (start, end) = match &self.grid[axis] {
                Cells::Regular(_) => (cell * lengths[axis], (cell + 1) * lengths[axis]),
                Cells::Edges(edges) => (edges[cell as usize], edges[cell as usize + 1]),
            };
            start..end.min(self.shape[axis])
        })
    }

    /// The shape of the largest innermost chunk.
    pub fn chunk_shape(&self) -> Vec<u64> {
        self.grid.iter().map(Cells::longest).collect()
    }

    /// The shape of the largest object.
    pub fn object_shape(&self) -> Vec<u64> {
        let chunks_along = |axis| self.shards.iter().map(|level: &ShardLevel| level.counts[axis]).product::<u64>();
        self.grid.iter().enumerate().map(|(axis, cells)| cells.longest() * chunks_along(axis)).collect()
    }

    /// The decoded size of the whole array, or `u64::MAX` if that overflows.
    pub fn bytes(&self) -> u64 {
        self.bytes_of(&self.shape)
    }
}

fn product(mut factors: impl Iterator<Item = u64>) -> Option<u64> {
    factors.try_fold(1, u64::checked_mul)
}

fn key_encoding(declared: &Value) -> Result<ChunkKeyEncoding> {
    let extension = Extension::from_v3(declared)?;
    extension.check_options(&["separator"])?;
    extension.choice("separator", &[".", "/"])?;
    let Extension { name, configuration, .. } = extension;
    ChunkKeyEncoding::from_metadata(&document::typed(&json!({"name": name, "configuration": configuration}))?).map_err(
        |cause| error!(Unsupported, "the chunk key encoding {} cannot be read: {cause}", document::excerpt(declared)),
    )
}

/// Refuses a storage transformer that is not marked optional, since it may change where chunks are.
fn check_transformers(document: &Object) -> Result<()> {
    let unknown = match document.get("storage_transformers") {
        None | Some(Value::Null) => None,
        Some(Value::Array(transformers)) => transformers.iter().find(|transformer| !is_optional(transformer)),
        Some(Value::Object(empty)) if empty.is_empty() => None,
        Some(other) => bail!(Metadata, "\"storage_transformers\" must be a list, not {}", document::excerpt(other)),
    };
    match unknown {
        Some(transformer) => {
            bail!(Unsupported, "the storage transformer {} is unknown", document::excerpt(transformer))
        }
        None => Ok(()),
    }
}
