//! The GPU's decoders, and the formats that each one takes.

use std::fmt;

use nvcomp_sys::Format;

use crate::{
    plan::{Unit, granularity},
    zarr::{
        blosc::StreamCodec,
        codec::{ChunkCodec, Compressor},
    },
};

/// A stream must be smaller than this, stored and decoded, so that the kernels' 32-bit sums and positions cannot
/// overflow.
pub const STREAM_BYTES: usize = 1 << 29;

/// A format of compressed streams that the GPU decodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Codec {
    Lz4,
    BloscLz,
    Zstd,
    Zlib,
    Gzip,
}

/// An implementation that decodes streams on the GPU. Every match on it is exhaustive, so a new one does not compile
/// until each is handled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum GpuDecoder {
    /// One warp parses a stream and writes its output. That is the least work if there are many streams.
    Lz4,
    BloscLz,
    /// A stream is parsed into sequences, which many warps then execute. See [`super::tiled`].
    Tiled(Codec),
    /// nvCOMP's behaviour on a damaged stream is undefined, so it takes only streams whose CRC32C has been verified.
    Nvcomp(Format),
}

impl Codec {
    pub fn of_blosc(codec: StreamCodec) -> Option<Self> {
        match codec {
            StreamCodec::BloscLz => Some(Self::BloscLz),
            StreamCodec::Lz4 => Some(Self::Lz4),
            StreamCodec::Zlib => Some(Self::Zlib),
            StreamCodec::Zstd => Some(Self::Zstd),
            StreamCodec::Snappy => None,
        }
    }

    /// The codec that the metadata names, or `None` if the chunks are not compressed. The error says why the GPU cannot
    /// decode them.
    pub fn of_chunks(codec: &ChunkCodec, chunk_bytes: usize) -> Result<Option<Self>, &'static str> {
        let chain = codec.fast().ok_or("its codecs have no GPU decoder")?;
        if granularity(codec).read == Unit::Chunk && chunk_bytes + chain.inner_checksum_bytes() >= STREAM_BYTES {
            return Err("its chunks are too large for a GPU decoder");
        }
        Ok(match chain.compressor {
            None => None,
            Some(Compressor::Blosc) if chain.shuffle.is_some() => return Err("it is shuffled outside Blosc too"),
            Some(Compressor::Blosc) if chain.inner_checksum_bytes() > 0 => return Err("its checksum is inside Blosc"),
            Some(Compressor::Blosc) => Some(Self::of_blosc(codec.blosc).ok_or("Snappy has no GPU decoder here")?),
            Some(Compressor::Lz4) => Some(Self::Lz4),
            Some(Compressor::Zstd) => Some(Self::Zstd),
            Some(Compressor::Zlib) => Some(Self::Zlib),
            Some(Compressor::Gzip) => Some(Self::Gzip),
        })
    }

    /// The default decoder, which takes any stream of this codec and needs only the driver.
    pub fn decoder(self) -> GpuDecoder {
        match self {
            Self::Lz4 => GpuDecoder::Lz4,
            Self::BloscLz => GpuDecoder::BloscLz,
            Self::Zstd | Self::Zlib | Self::Gzip => GpuDecoder::Tiled(self),
        }
    }

    /// The decoder that nvCOMP has for this codec, if any.
    pub fn nvcomp(self) -> Option<GpuDecoder> {
        match self {
            Self::Lz4 => Some(Format::Lz4),
            Self::BloscLz => None,
            Self::Zstd => Some(Format::Zstd),
            Self::Zlib => Some(Format::Deflate),
            Self::Gzip => Some(Format::Gzip),
        }
        .map(GpuDecoder::Nvcomp)
    }
}

impl GpuDecoder {
    pub const ALL: [Self; 11] = [
        Self::Lz4,
        Self::BloscLz,
        Self::Tiled(Codec::Lz4),
        Self::Tiled(Codec::BloscLz),
        Self::Tiled(Codec::Zstd),
        Self::Tiled(Codec::Zlib),
        Self::Tiled(Codec::Gzip),
        Self::Nvcomp(Format::Lz4),
        Self::Nvcomp(Format::Zstd),
        Self::Nvcomp(Format::Deflate),
        Self::Nvcomp(Format::Gzip),
    ];

    /// The position of the decoder in [`Self::ALL`].
    pub const fn index(self) -> usize {
        match self {
            Self::Lz4 => 0,
            Self::BloscLz => 1,
            Self::Tiled(Codec::Lz4) => 2,
            Self::Tiled(Codec::BloscLz) => 3,
            Self::Tiled(Codec::Zstd) => 4,
            Self::Tiled(Codec::Zlib) => 5,
            Self::Tiled(Codec::Gzip) => 6,
            Self::Nvcomp(Format::Lz4) => 7,
            Self::Nvcomp(Format::Zstd) => 8,
            Self::Nvcomp(Format::Deflate) => 9,
            Self::Nvcomp(Format::Gzip) => 10,
        }
    }

    /// Whether the decoder is nvCOMP's, and so takes only streams that a CRC32C has cleared.
    pub fn is_nvcomp(self) -> bool {
        match self {
            Self::Lz4 | Self::BloscLz | Self::Tiled(_) => false,
            Self::Nvcomp(_) => true,
        }
    }

    pub fn codec(self) -> Codec {
        match self {
            Self::Lz4 | Self::Nvcomp(Format::Lz4) => Codec::Lz4,
            Self::BloscLz => Codec::BloscLz,
            Self::Tiled(codec) => codec,
            Self::Nvcomp(Format::Zstd) => Codec::Zstd,
            Self::Nvcomp(Format::Deflate) => Codec::Zlib,
            Self::Nvcomp(Format::Gzip) => Codec::Gzip,
        }
    }
}

const _: () = {
    let mut index = 0;
    while index < GpuDecoder::ALL.len() {
        assert!(GpuDecoder::ALL[index].index() == index);
        index += 1;
    }
};

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lz4 => "LZ4",
            Self::BloscLz => "BloscLZ",
            Self::Zstd => "Zstd",
            Self::Zlib => "Deflate",
            Self::Gzip => "gzip",
        })
    }
}

impl fmt::Display for GpuDecoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lz4 | Self::BloscLz => write!(f, "the {} kernel", self.codec()),
            Self::Tiled(codec) => write!(f, "the tiled {codec} decoder"),
            Self::Nvcomp(_) => write!(f, "nvCOMP's {}", self.codec()),
        }
    }
}

/// The amount of work that one decoder is given.
#[derive(Debug, Clone, Copy, Default)]
pub struct DecodeLoad {
    pub streams: usize,
    /// The decoded bytes of the largest stream.
    pub largest: usize,
    /// The decoded bytes of all the streams.
    pub total: usize,
}

impl DecodeLoad {
    pub fn add(&mut self, streams: usize, each: usize) {
        self.streams += streams;
        self.largest = self.largest.max(each);
        self.total += streams * each;
    }
}
