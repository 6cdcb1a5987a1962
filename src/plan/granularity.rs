//! How small a part of a chunk its codecs allow to be read, and to be decoded.

use crate::zarr::codec::{ChunkCodec, Compressor, Covers, FastChain};

/// The smallest part of a chunk that can be handled without the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    /// Any range of bytes.
    Bytes,
    /// One block of a Blosc frame.
    BloscBlock,
    /// The whole chunk.
    Chunk,
}

/// The units in which a chunk is read and decoded. They differ for Blosc under a checksum, which covers the whole frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Granularity {
    pub read: Unit,
    pub decode: Unit,
}

/// The granularity of chunks with this encoding. Whatever depends on reading a chunk in part asks here.
#[inline]
pub fn granularity(codec: &ChunkCodec) -> Granularity {
    const WHOLE: Granularity = Granularity { read: Unit::Chunk, decode: Unit::Chunk };
    // The shuffle filter spreads each element over the whole chunk.
    let Some(FastChain { shuffle: None, compressor, fletcher32, crc32c }) = codec.fast() else { return WHOLE };
    if fletcher32 == Some(Covers::Decoded) {
        return WHOLE;
    }
    match (compressor, crc32c || fletcher32.is_some()) {
        (None, false) => Granularity { read: Unit::Bytes, decode: Unit::Bytes },
        (Some(Compressor::Blosc), false) => Granularity { read: Unit::BloscBlock, decode: Unit::BloscBlock },
        (Some(Compressor::Blosc), true) => Granularity { read: Unit::Chunk, decode: Unit::BloscBlock },
        (None | Some(Compressor::Zstd | Compressor::Lz4 | Compressor::Gzip | Compressor::Zlib), _) => WHOLE,
    }
}
