//! How a chunk is encoded. [`super::chain`] makes these from metadata, and the executors decode by them.

mod checksum;

use std::{fmt, sync::Arc};

pub use checksum::{Checksum, crc32, crc32c};
use zarrs::array::{ArrayToArrayCodecTraits, ArrayToBytesCodecTraits, BytesToBytesCodecTraits};

use super::{blosc::StreamCodec, document::Object, extension::Extension, filter::Filter, predictor::Predictor};
use crate::{DataType, error::Result};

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
    /// The elements one after another. Where their byte order is foreign, `swapped` is the size of each number.
    Bytes {
        swapped: Option<usize>,
    },
    /// The differences that one of TIFF's predictors leaves.
    Predicted(Predictor),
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
                let names = [fast.shuffle.map(|_| "shuffle".into()), compressor, fast.crc32c.then(|| "crc32c".into())];
                names.into_iter().flatten().collect()
            }
        };
        if names.is_empty() { f.write_str("uncompressed") } else { f.write_str(&names.join(" + ")) }
    }
}

/// Whether a `bytes` codec names the other byte order than this machine's, if it names one.
pub(super) fn is_foreign(bytes: &Extension) -> Result<Option<bool>> {
    bytes.check_options(&["endian"])?;
    let is_big = bytes.choice("endian", &["little", "big"])?.map(|choice| choice == 1);
    Ok(is_big.map(|is_big| is_big != cfg!(target_endian = "big")))
}
