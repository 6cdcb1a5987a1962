//! How a chunk is encoded. [`super::chain`] makes these from metadata, and the executors decode by them.

use std::{fmt, sync::Arc};

use serde_json::json;
use zarrs::array::{ArrayToArrayCodecTraits, ArrayToBytesCodecTraits, BytesToBytesCodecTraits};

use super::{
    blosc::StreamCodec,
    document::{self, Object},
};
use crate::{
    DataType,
    error::{Result, bail},
};

/// The encoding of an innermost chunk.
#[derive(Debug, Clone)]
pub struct ChunkCodec {
    /// The array's dimensions as the decoded chunk holds them, slowest first.
    pub order: Vec<usize>,
    /// Whether the decoded chunk is in the other byte order than this machine's.
    pub swap: bool,
    pub chain: Chain,
    /// The codec that the metadata names inside Blosc. It is only a forecast: each frame names its own.
    pub blosc: StreamCodec,
}

#[derive(Debug, Clone)]
pub enum Chain {
    Fast(FastChain),
    General(GeneralChain),
}

/// The chains that nearly all data uses. In order of encoding: shuffle, compress, append a checksum.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct FastChain {
    /// The element size of numcodecs' shuffle filter, which works on the whole chunk.
    pub shuffle: Option<usize>,
    pub compressor: Option<Compressor>,
    pub crc32c: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Compressor {
    Blosc,
    Zstd,
    /// numcodecs' form: the decoded size in four bytes, then an LZ4 block.
    Lz4,
    Gzip,
    Zlib,
}

/// Any other chain, in order of encoding. Its chunks are decoded whole, on the CPU.
#[derive(Debug, Clone)]
pub struct GeneralChain {
    pub array: Vec<ArrayStep>,
    pub serializer: Serializer,
    pub bytes: Vec<ByteStep>,
    /// The codecs' names, for reports.
    pub names: Vec<String>,
}

#[derive(Debug, Clone)]
pub enum ArrayStep {
    Filter(Filter),
    Zarrs(Arc<dyn ArrayToArrayCodecTraits>),
}

#[derive(Debug, Clone)]
pub enum Serializer {
    /// The elements one after another, with the bytes of each number reversed if `foreign`.
    Bytes {
        foreign: bool,
    },
    Shard(Box<WholeShard>),
    /// Of numbers of this type.
    Pcodec(DataType),
    Zarrs(Arc<dyn ArrayToBytesCodecTraits>),
}

/// A sharding codec that stands among other codecs, or on an uneven grid.
#[derive(Debug, Clone)]
pub struct WholeShard {
    pub configuration: Object,
    /// That of its inner chunks.
    pub chain: GeneralChain,
}

#[derive(Debug, Clone)]
pub enum ByteStep {
    Compressor(Compressor),
    Bzip2,
    Lzma,
    Shuffle(usize),
    Checksum { kind: Checksum, at_start: bool },
    Filter(Filter),
    Zarrs(Arc<dyn BytesToBytesCodecTraits>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Crc32,
    Crc32c,
}

/// A numcodecs filter. Each type comes with whether its byte order is foreign.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Filter {
    pub kind: FilterKind,
    pub decoded: (DataType, bool),
    pub encoded: (DataType, bool),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum FilterKind {
    Cast,
    Delta,
    FixedScaleOffset { scale: f64, offset: f64 },
    PackBits,
}

impl ChunkCodec {
    pub fn fast(&self) -> Option<FastChain> {
        match self.chain {
            Chain::Fast(fast) => Some(fast),
            Chain::General(_) => None,
        }
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = match self {
            Self::General(general) => general.names.clone(),
            Self::Fast(fast) => {
                let compressor = fast.compressor.map(|compressor| format!("{compressor:?}").to_lowercase());
                let names = [fast.shuffle.map(|_| "shuffle".into()), compressor, fast.crc32c.then(|| "crc32c".into())];
                names.into_iter().flatten().collect()
            }
        };
        if names.is_empty() { f.write_str("uncompressed") } else { f.write_str(&names.join(" + ")) }
    }
}

/// The CRC32C of `bytes`, by the CPU's own instructions.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC32 of zip and gzip.
pub fn crc32(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iso_hdlc(bytes)
}

impl Checksum {
    /// Verifies the four-byte checksum at one end of `stored`, and gives the rest.
    pub fn strip(self, stored: &[u8], at_start: bool) -> Result<&[u8]> {
        let split = if at_start {
            stored.split_first_chunk()
        } else {
            stored.split_last_chunk().map(|(body, sum)| (sum, body))
        };
        let (name, sum): (_, fn(&[u8]) -> u32) =
            if self == Self::Crc32 { ("crc32", crc32) } else { ("crc32c", crc32c) };
        match split {
            Some((expected, body)) if u32::from_le_bytes(*expected) == sum(body) => Ok(body),
            _ => bail!(Corrupt, "its {} bytes do not match their {name} checksum", stored.len()),
        }
    }
}

/// Whether a `bytes` codec names the other byte order than this machine's.
pub(super) fn is_foreign(configuration: &Object) -> Result<bool> {
    match configuration.get("endian").filter(|endian| !endian.is_null()).unwrap_or(&json!("little")) {
        endian if endian == "little" => Ok(cfg!(target_endian = "big")),
        endian if endian == "big" => Ok(cfg!(target_endian = "little")),
        other => bail!(Metadata, "the byte order is {}, not \"little\" or \"big\"", document::excerpt(other)),
    }
}
