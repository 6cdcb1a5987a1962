//! Describes how a chunk is encoded. [`super::chain`] builds these descriptions from metadata, and the executors decode
//! by them.

mod checksum;

use std::{fmt, sync::Arc};

pub use checksum::{Checksum, crc32, crc32c, fletcher32};
use zarrs::array::{ArrayToArrayCodecTraits, ArrayToBytesCodecTraits, BytesToBytesCodecTraits};

use super::{blosc::StreamCodec, document::Object, extension::Extension, filter::Filter, predictor::Predictor};
use crate::{DataType, error::Result};

/// The encoding of an innermost chunk.
#[derive(Debug, Clone)]
pub struct ChunkCodec {
    /// The array's dimensions as the decoded chunk holds them, slowest first.
    pub order: Vec<usize>,
    /// Whether the decoded chunk has the byte order opposite to this machine's.
    pub swap: bool,
    pub chain: Chain,
    /// The compressor that the metadata names inside Blosc. It is only a prediction, since each frame names its own.
    pub blosc: StreamCodec,
}

/// A chunk's codecs, by whether they have a fast path.
#[derive(Debug, Clone)]
pub enum Chain {
    Fast(FastChain),
    General(GeneralChain),
}

/// A chain of the form that nearly all data uses, and that the GPU can decode. In the order of encoding, it shuffles,
/// compresses, and appends a checksum. Each step is optional.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct FastChain {
    /// The element size of numcodecs' shuffle filter, which works on the whole chunk.
    pub shuffle: Option<usize>,
    pub compressor: Option<Compressor>,
    /// HDF5's checksum, which is the first step or follows the compressor.
    pub fletcher32: Option<Covers>,
    pub crc32c: bool,
}

/// The bytes that a checksum covers, and that it is appended to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Covers {
    /// The elements, with which the checksum is then shuffled and compressed. netCDF-C writes this.
    Decoded,
    /// The shuffled and compressed bytes. h5py writes this.
    Stored,
}

impl FastChain {
    /// The chain of a chunk that is stored as it is.
    pub const RAW: Self = Self { shuffle: None, compressor: None, fletcher32: None, crc32c: false };

    /// The bytes of checksum that a chunk still has once it is decompressed.
    pub fn inner_checksum_bytes(self) -> usize {
        if self.fletcher32 == Some(Covers::Decoded) { 4 } else { 0 }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Compressor {
    Blosc,
    Zstd,
    /// numcodecs' form of LZ4: the decoded size in four bytes, then an LZ4 block.
    Lz4,
    Gzip,
    Zlib,
}

/// Any other chain, in the order of encoding. Its chunks are decoded whole, on the CPU.
#[derive(Debug, Clone)]
pub struct GeneralChain {
    pub array: Vec<ArrayStep>,
    pub serializer: Serializer,
    pub bytes: Vec<ByteStep>,
    /// The codecs' names, for reports.
    pub names: Vec<String>,
}

/// A codec from an array to an array.
#[derive(Debug, Clone)]
pub enum ArrayStep {
    Filter(Filter),
    Zarrs(Arc<dyn ArrayToArrayCodecTraits>),
}

/// A codec from an array to bytes.
#[derive(Debug, Clone)]
pub enum Serializer {
    /// The elements, one after another. If their byte order is the opposite of this machine's, `swapped` is the size of
    /// each number.
    Bytes {
        swapped: Option<usize>,
    },
    /// The differences that one of TIFF's predictors leaves.
    Predicted(Predictor),
    Shard(Box<WholeShard>),
    /// pcodec, for numbers of this type.
    Pcodec(DataType),
    Zarrs(Arc<dyn ArrayToBytesCodecTraits>),
}

/// A sharding codec whose shards must be decoded whole, because of the codecs around it or an uneven grid.
#[derive(Debug, Clone)]
pub struct WholeShard {
    pub configuration: Object,
    /// The chain of the inner chunks.
    pub chain: GeneralChain,
}

/// A codec from bytes to bytes.
#[derive(Debug, Clone)]
pub enum ByteStep {
    Compressor(Compressor),
    Bzip2,
    Lzma,
    /// TIFF's form of LZW.
    Lzw,
    Shuffle(usize),
    Checksum {
        kind: Checksum,
        at_start: bool,
    },
    Filter(Filter),
    Zarrs(Arc<dyn BytesToBytesCodecTraits>),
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
                let fletcher32 = |covers| (fast.fletcher32 == Some(covers)).then_some("fletcher32");
                let names = [
                    fletcher32(Covers::Decoded),
                    fast.shuffle.map(|_| "shuffle"),
                    compressor.as_deref(),
                    fletcher32(Covers::Stored),
                    fast.crc32c.then_some("crc32c"),
                ];
                names.into_iter().flatten().map(String::from).collect()
            }
        };
        if names.is_empty() { f.write_str("uncompressed") } else { f.write_str(&names.join(" + ")) }
    }
}

/// Returns whether a `bytes` codec names the byte order opposite to this machine's, or `None` if it names no order.
pub(super) fn is_foreign(bytes: &Extension) -> Result<Option<bool>> {
    bytes.check_options(&["endian"])?;
    let is_big = bytes.choice("endian", &["little", "big"])?.map(|choice| choice == 1);
    Ok(is_big.map(|is_big| is_big != cfg!(target_endian = "big")))
}
