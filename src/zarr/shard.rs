//! Parses the configuration and the index of a
//! [shard](https://zarr-specs.readthedocs.io/en/latest/v3/codecs/sharding-indexed/index.html).

mod packed;

use std::{num::NonZero, ops::Range, sync::Arc};

use packed::PackedIndex;
use serde_json::Value;
use zarrs::array::{ArrayToBytesCodecTraits, BytesRepresentation, CodecChain, CodecOptions, FillValue};

use super::{
    codec::{Checksum, is_foreign},
    document::{self, Object},
    element::zarrs_type,
    extension::Extension,
    grid::Cells,
};
use crate::{
    DataType,
    error::{Result, bail, error},
    limits,
};

/// An entry of the index: the offset and the length of one inner chunk.
type IndexEntry = [u64; 2];

const ENTRY_BYTES: u64 = size_of::<IndexEntry>() as u64;
const ABSENT: IndexEntry = [u64::MAX; 2];

/// One level of sharding.
#[derive(Debug, Clone)]
pub struct ShardLevel {
    /// The number of entries along each of the array's dimensions.
    pub counts: Vec<u64>,
    /// The stride in the index for each of the array's dimensions.
    pub strides: Vec<u64>,
    pub entries: u64,
    pub index_at_start: bool,
    pub index_bytes: u64,
    codec: IndexCodec,
}

#[derive(Debug, Clone)]
enum IndexCodec {
    Plain { foreign: bool, crc32c: bool },
    Zarrs { chain: Arc<CodecChain>, shape: Vec<NonZero<u64>> },
}

/// A decoded index, and the bytes of the stored object that its shard spans.
#[derive(Debug)]
pub struct ShardIndex {
    entries: IndexEntries,
    start: u64,
    /// The part of the shard that is not the index, counted from the shard's start.
    data: Range<u64>,
}

#[derive(Debug)]
enum IndexEntries {
    Plain(Vec<IndexEntry>),
    Packed(PackedIndex),
}

impl ShardLevel {
    /// Parses a sharding codec that receives the array's dimensions in `order`, and replaces `grid` by the grid of its
    /// inner chunks.
    pub fn new(configuration: &Object, order: &[usize], grid: &mut [Cells]) -> Result<Self> {
        let inner = document::whole_numbers(configuration, "chunk_shape")?;
        let outer: Vec<u64> = order.iter().map(|&axis| grid[axis].longest()).collect();
        if inner.len() != outer.len() || !outer.iter().zip(&inner).all(|(outer, &inner)| outer.is_multiple_of(inner)) {
            bail!(Metadata, "the inner chunk shape {inner:?} does not divide the shard shape {outer:?}");
        }
        let mut counts = vec![0; order.len()];
        let mut strides = vec![0; order.len()];
        let mut entries = 1u64;
        for (position, &axis) in order.iter().enumerate().rev() {
            (counts[axis], strides[axis]) = (outer[position] / inner[position], entries);
            entries = entries.saturating_mul(counts[axis]);
            grid[axis] = Cells::Regular(inner[position]);
        }
        if entries > limits::SHARD_CHUNKS {
            bail!(Limit, "a shard holds {entries} chunks, and the limit is {}", limits::SHARD_CHUNKS);
        }
        let index_at_start = match configuration.get("index_location") {
            Some(location) if location == "start" => true,
            Some(other) if other != "end" => {
                bail!(Metadata, "the index location {} is unknown", document::excerpt(other))
            }
            _ => false,
        };
        let shape = order.iter().map(|&axis| counts[axis]).chain([2]).filter_map(NonZero::new).collect();
        let (codec, index_bytes) = IndexCodec::new(document::field(configuration, "index_codecs")?, shape, entries)?;
        Ok(Self { counts, strides, entries, index_at_start, index_bytes, codec })
    }

    /// Returns the byte range of the index of a shard that spans `shard`.
    pub fn index_range(&self, shard: &Range<u64>) -> Result<Range<u64>> {
        match shard.end - shard.start {
            size if size < self.index_bytes => {
                bail!(Corrupt, "the shard has {size} bytes, too few for its index of {}", self.index_bytes)
            }
            _ if self.index_at_start => Ok(shard.start..shard.start + self.index_bytes),
            _ => Ok(shard.end - self.index_bytes..shard.end),
        }
    }

    /// Decodes the bytes of [`Self::index_range`].
    pub fn parse_index(&self, stored: &[u8], shard: &Range<u64>) -> Result<ShardIndex> {
        let entries = self.codec.decode(stored).map_err(|error| error.within("the shard index"))?;
        let size = shard.end - shard.start;
        let data = if self.index_at_start { self.index_bytes..size } else { 0..size - self.index_bytes };
        Ok(ShardIndex { entries: IndexEntries::Plain(entries), start: shard.start, data })
    }
}

impl IndexCodec {
    fn new(codecs: &Value, shape: Vec<NonZero<u64>>, entries: u64) -> Result<(Self, u64)> {
        let declared = codecs.as_array().into_iter().flatten().map(Extension::from_v3).collect::<Result<Vec<_>>>()?;
        if let [bytes @ Extension { name: "bytes", .. }, rest @ ..] = &declared[..]
            && let [] | [Extension { name: "crc32c", .. }] = rest
        {
            rest.iter().try_for_each(|checksum| checksum.check_options(&[]))?;
            let foreign = is_foreign(bytes)?.ok_or_else(|| error!(Metadata, "the shard index has no \"endian\""))?;
            let plain = Self::Plain { foreign, crc32c: !rest.is_empty() };
            return Ok((plain, entries * ENTRY_BYTES + 4 * rest.len() as u64));
        }
        let chain = CodecChain::from_metadata(&document::typed::<Vec<_>>(codecs)?).map_err(|cause| {
            error!(Unsupported, "the shard index's codecs cannot be read: {cause}").caused_by(cause)
        })?;
        match chain.encoded_representation(&shape, &zarrs_type(DataType::UInt64), &FillValue::from(u64::MAX)) {
            Ok(BytesRepresentation::FixedSize(size)) => Ok((Self::Zarrs { chain: Arc::new(chain), shape }, size)),
            _ => bail!(Metadata, "the shard index's codecs do not give it a fixed size"),
        }
    }

    fn decode(&self, stored: &[u8]) -> Result<Vec<IndexEntry>> {
        let entries = |bytes: &[u8], foreign: bool| {
            let number =
                |bytes| if foreign { u64::from_ne_bytes(bytes).swap_bytes() } else { u64::from_ne_bytes(bytes) };
            let stored = bytes.as_chunks::<8>().0.as_chunks::<2>().0;
            let mut entries = Vec::new();
            entries.try_reserve_exact(stored.len()).map_err(std::io::Error::from)?;
            entries.extend(stored.iter().map(|entry| entry.map(number)));
            Ok(entries)
        };
        match self {
            Self::Plain { foreign, crc32c: true } => entries(Checksum::Crc32c.strip(stored, false)?, *foreign),
            Self::Plain { foreign, crc32c: false } => entries(stored, *foreign),
            Self::Zarrs { chain, shape } => {
                let dtype = zarrs_type(DataType::UInt64);
                let fill = FillValue::from(u64::MAX);
                let decoded = chain.decode(stored.into(), shape, &dtype, &fill, &CodecOptions::default());
                let decoded = decoded.map_err(|cause| error!(Corrupt, "{cause}").caused_by(cause))?;
                entries(&decoded.into_fixed().map_err(|cause| error!(Corrupt, "{cause}").caused_by(cause))?, false)
            }
        }
    }
}

impl ShardIndex {
    /// Returns the byte range of an entry within the stored object, or `None` if its chunk is absent.
    #[inline]
    pub fn get(&self, entry: u64) -> Result<Option<Range<u64>>> {
        let found = match &self.entries {
            IndexEntries::Plain(entries) => entries[entry as usize],
            IndexEntries::Packed(packed) => packed.get(entry as usize),
        };
        match found {
            ABSENT => Ok(None),
            [offset, size] if offset >= self.data.start && offset.saturating_add(size) <= self.data.end => {
                Ok(Some(self.start + offset..self.start + offset + size))
            }
            [offset, size] => {
                bail!(
                    Corrupt,
                    "the shard index puts {size} bytes at {offset}, outside the shard's data at {:?}",
                    self.data
                )
            }
        }
    }

    /// Packs the entries if they allow it, so that a cache holds several times as many.
    pub fn packed(self) -> Self {
        match &self.entries {
            IndexEntries::Plain(plain) if let Some(packed) = PackedIndex::new(plain) => {
                Self { entries: IndexEntries::Packed(packed), ..self }
            }
            _ => self,
        }
    }

    /// The memory that the index takes, in bytes.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + match &self.entries {
                IndexEntries::Plain(entries) => size_of_val(&entries[..]),
                IndexEntries::Packed(packed) => packed.size(),
            }
    }
}
