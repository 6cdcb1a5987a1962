//! The GPU's decoders, and which streams each takes.

use std::fmt;

use nvcomp_sys::Format;

use crate::zarr::{
    blosc::StreamCodec,
    codec::{ChunkCodec, Compressor},
};

/// The kernels' 32-bit sums cannot overflow on a stream that is smaller than this, stored or decoded.
pub const STREAM_BYTES: usize = 1 << 30;

/// A way to decode streams on the GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Decoder {
    Lz4,
    BloscLz,
    NvcompLz4,
    Zstd,
    Zlib,
    Gzip,
}

impl Decoder {
    pub const ALL: [Self; 6] = [Self::Lz4, Self::BloscLz, Self::NvcompLz4, Self::Zstd, Self::Zlib, Self::Gzip];

    pub fn of_blosc(codec: StreamCodec) -> Option<Self> {
        match codec {
            StreamCodec::BloscLz => Some(Self::BloscLz),
            StreamCodec::Lz4 => Some(Self::Lz4),
            StreamCodec::Zlib => Some(Self::Zlib),
            StreamCodec::Zstd => Some(Self::Zstd),
            StreamCodec::Snappy => None,
        }
    }

    /// The decoder that a chunk's metadata leads one to expect: `None` if it is not compressed, or why there is none.
    pub fn of_chunks(codec: &ChunkCodec, chunk_bytes: usize) -> Result<Option<Self>, &'static str> {
        let chain = codec.fast().ok_or("its codecs have no GPU decoder")?;
        let whole =
            chain.crc32c || chain.shuffle.is_some() || chain.compressor.is_some_and(|kind| kind != Compressor::Blosc);
        if whole && chunk_bytes >= STREAM_BYTES / 2 {
            return Err("its chunks are too large for a GPU decoder");
        }
        Ok(match chain.compressor {
            None => None,
            Some(Compressor::Blosc) if chain.shuffle.is_some() => return Err("it is shuffled outside Blosc too"),
            Some(Compressor::Blosc) => Some(Self::of_blosc(codec.blosc).ok_or("Snappy has no GPU decoder here")?),
            Some(Compressor::Lz4) => Some(Self::Lz4),
            Some(Compressor::Zstd) => Some(Self::Zstd),
            Some(Compressor::Zlib) => Some(Self::Zlib),
            Some(Compressor::Gzip) => Some(Self::Gzip),
        })
    }

    /// Whether it may take only streams that a CRC32C has cleared. Damage inside a Zstd block can make nvCOMP give
    /// wrong values or end the process's use of the GPU, and no kernel of ours finds it first.
    pub fn needs_checksum(self) -> bool {
        self == Self::Zstd
    }

    pub fn nvcomp_format(self) -> Option<Format> {
        match self {
            Self::Lz4 | Self::BloscLz => None,
            Self::NvcompLz4 => Some(Format::Lz4),
            Self::Zstd => Some(Format::Zstd),
            Self::Zlib => Some(Format::Deflate),
            Self::Gzip => Some(Format::Gzip),
        }
    }

    /// How many times its output nvCOMP wants as scratch.
    pub fn scratch_factor(self) -> usize {
        if self == Self::Zstd { 3 } else { 0 }
    }

    /// About how many bytes of tables and scratch it takes to decode one piece. The real figure is asked for later.
    pub fn scratch_bytes(self, stored: usize, decoded: usize) -> usize {
        // A split Blosc block has up to 16 streams, and nvCOMP's Zstd takes 7 KB for each stream and each 128 KiB.
        let own = match self {
            Self::Zstd => (7 << 10) + decoded / 16,
            Self::Zlib => stored,
            _ => 0,
        };
        1024 + decoded / 256 + self.scratch_factor() * decoded + own
    }
}

impl fmt::Display for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lz4 => "the LZ4 kernel",
            Self::BloscLz => "the BloscLZ kernel",
            Self::NvcompLz4 => "nvCOMP's LZ4",
            Self::Zstd => "nvCOMP's Zstd",
            Self::Zlib => "nvCOMP's Deflate",
            Self::Gzip => "nvCOMP's gzip",
        })
    }
}

/// How much one decoder has to do.
#[derive(Debug, Clone, Copy)]
pub struct Load {
    pub streams: usize,
    /// Decoded bytes of the largest stream, and of all.
    pub largest: usize,
    pub total: usize,
}
