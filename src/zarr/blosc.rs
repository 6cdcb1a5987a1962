//! Parses the structure of a [Blosc 1 frame](https://github.com/Blosc/c-blosc/blob/main/README_CHUNK_FORMAT.rst).
//!
//! A frame consists of a header, a table of block offsets, and the blocks. Each block can be decoded on its own. To
//! encode a block, Blosc shuffles it and keeps it as one stream, or splits it into a stream for each byte of an
//! element. Each stream is compressed, and stored after its four-byte size.

use std::ops::Range;

use crate::error::{Result, bail};

pub const HEADER_BYTES: usize = 16;

/// The largest number of streams in a block.
const MAX_STREAMS: usize = 16;

/// A block with fewer elements than this is never split.
const MIN_SPLIT_ELEMENTS: usize = 128;

/// c-blosc makes no smaller block, unless the whole frame is less than one element. The table for smaller blocks would
/// take far more memory than the data.
const MIN_BLOCK_BYTES: u32 = 64;

const BYTE_SHUFFLE: u8 = 0x01;
const MEMCPY: u8 = 0x02;
const BIT_SHUFFLE: u8 = 0x04;
const RESERVED: u8 = 0x08;
const DO_NOT_SPLIT: u8 = 0x10;

/// The compressor of the streams inside a frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum StreamCodec {
    BloscLz,
    /// LZ4 and LZ4HC.
    Lz4,
    Snappy,
    Zlib,
    Zstd,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shuffle {
    None,
    Byte,
    Bit,
}

/// The header of a frame, which has been checked against the frame's size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header {
    pub codec: StreamCodec,
    flags: u8,
    typesize: u8,
    decoded: u32,
    block: u32,
    stored: u32,
}

/// How to decode one block.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Block {
    pub codec: StreamCodec,
    /// The shuffle that was applied to this block, which may differ from the frame's flags.
    pub shuffle: Shuffle,
    /// The element size that the shuffle used. A tail of less than one element is not shuffled.
    pub typesize: usize,
    /// The number of streams. They decode to equal parts of the shuffled block.
    pub streams: usize,
    /// The bytes of the decoded chunk that the block holds.
    pub decoded: Range<usize>,
}

impl Header {
    /// Parses the start of a frame of `stored` bytes.
    pub fn parse(head: &[u8], stored: u64) -> Result<Self> {
        let Some(&[version, _, flags, typesize, ref sizes @ ..]) = head.first_chunk::<HEADER_BYTES>() else {
            bail!(Corrupt, "it has {stored} bytes, too few for a Blosc header");
        };
        let [decoded, block, declared] = [0, 1, 2].map(|field| u32::from_le_bytes(sizes.as_chunks().0[field]));
        if !(1..=2).contains(&version) || flags & RESERVED != 0 {
            bail!(Corrupt, "it is no Blosc 1 frame (version {version}, flags {flags:#04x})");
        }
        if u64::from(declared) > stored || (declared as usize) < HEADER_BYTES {
            bail!(Corrupt, "it has {stored} bytes, but its Blosc header says {declared}");
        }
        let codec = match flags >> 5 {
            0 => StreamCodec::BloscLz,
            1 => StreamCodec::Lz4,
            2 => StreamCodec::Snappy,
            3 => StreamCodec::Zlib,
            4 => StreamCodec::Zstd,
            other => bail!(Corrupt, "its Blosc header names the unknown codec {other}"),
        };
        let header = Self { codec, flags, typesize, decoded, block, stored: declared };
        let consistent = match header.is_memcpy() {
            true => header.stored() == HEADER_BYTES + header.decoded(),
            // Every block takes an offset and a stream size at least.
            false => {
                typesize > 0
                    && block > 0
                    && (block >= MIN_BLOCK_BYTES || decoded <= u16::MAX.into())
                    && HEADER_BYTES + 8 * header.blocks() <= header.stored()
            }
        };
        if !consistent {
            bail!(
                Corrupt,
                "its Blosc header is inconsistent: {decoded} bytes in blocks of {block}, stored in {declared}"
            );
        }
        Ok(header)
    }

    /// Parses the start of a frame of `stored` bytes that must decode to `decoded` bytes.
    pub fn of_chunk(head: &[u8], stored: u64, decoded: usize) -> Result<Self> {
        let header = Self::parse(head, stored)?;
        if header.decoded() != decoded {
            bail!(Corrupt, "it decodes to {} bytes, but the metadata says {decoded}", header.decoded);
        }
        Ok(header)
    }

    /// Whether the data follows the header unchanged, with no table, shuffle or compression.
    pub fn is_memcpy(&self) -> bool {
        self.flags & MEMCPY != 0
    }

    /// The decoded size of the frame.
    pub fn decoded(&self) -> usize {
        self.decoded as usize
    }

    /// The stored size of the frame, including its header.
    pub fn stored(&self) -> usize {
        self.stored as usize
    }

    pub fn block_bytes(&self) -> usize {
        self.block as usize
    }

    pub fn blocks(&self) -> usize {
        if self.is_memcpy() { 0 } else { self.decoded().div_ceil(self.block_bytes()) }
    }

    /// The size of the header and the table together.
    pub fn table_end(&self) -> usize {
        HEADER_BYTES + 4 * self.blocks()
    }

    pub fn block(&self, index: usize) -> Block {
        let full = self.block_bytes();
        let typesize = usize::from(self.typesize);
        let decoded = index * full..self.decoded().min((index + 1) * full);
        let elements = decoded.len() / typesize;
        let split = self.flags & DO_NOT_SPLIT == 0 && typesize <= MAX_STREAMS && elements >= MIN_SPLIT_ELEMENTS;
        let shuffle = if self.flags & BYTE_SHUFFLE != 0 && typesize > 1 {
            Shuffle::Byte
        } else if self.flags & BIT_SHUFFLE != 0 && elements > 0 && elements.is_multiple_of(8) {
            Shuffle::Bit
        } else {
            Shuffle::None
        };
        let streams = if split && decoded.len() == full { typesize } else { 1 };
        Block { codec: self.codec, shuffle, typesize, streams, decoded }
    }
}

/// A frame's header, and the position of each of its blocks.
#[derive(Debug)]
pub struct Frame {
    pub header: Header,
    extents: Vec<Range<u32>>,
}

impl Frame {
    /// Parses the table from the first [`Header::table_end`] bytes of the frame, or more.
    pub fn parse(header: Header, head: &[u8]) -> Result<Self> {
        let table = head[HEADER_BYTES..header.table_end()].as_chunks().0;
        let starts: Vec<u32> = table.iter().map(|&start| u32::from_le_bytes(start)).collect();
        if let Some(start) =
            starts.iter().find(|&&start| !(header.table_end()..header.stored()).contains(&(start as usize)))
        {
            bail!(Corrupt, "its Blosc table puts a block at {start}, outside the frame of {} bytes", header.stored);
        }
        // Threads write blocks in the order that they finish, so a block ends where the next in the file begins.
        let mut sorted = starts.clone();
        sorted.sort_unstable();
        if sorted.windows(2).any(|pair| pair[0] == pair[1]) {
            bail!(Corrupt, "its Blosc table puts two blocks in one place");
        }
        let end = |start| sorted.get(sorted.partition_point(|&other| other <= start)).copied().unwrap_or(header.stored);
        Ok(Self { header, extents: starts.iter().map(|&start| start..end(start)).collect() })
    }

    /// The bytes of the frame that hold a block.
    pub fn extent(&self, index: usize) -> Range<usize> {
        self.extents[index].start as usize..self.extents[index].end as usize
    }

    /// The memory that the table takes, in bytes.
    pub fn size(&self) -> usize {
        size_of_val(&self.extents[..])
    }
}

impl Block {
    /// The decoded size of each stream. A stream whose stored size is the same is not compressed.
    pub fn stream_bytes(&self) -> usize {
        self.decoded.len() / self.streams
    }

    /// Splits the block's stored bytes into the payloads of its streams.
    pub fn split<'a>(&self, mut stored: &'a [u8]) -> Result<[&'a [u8]; MAX_STREAMS]> {
        if !self.decoded.len().is_multiple_of(self.streams) {
            bail!(Corrupt, "a Blosc block of {} bytes cannot be {} streams", self.decoded.len(), self.streams);
        }
        let mut payloads = [&[][..]; MAX_STREAMS];
        for payload in &mut payloads[..self.streams] {
            let sized = stored
                .split_first_chunk()
                .and_then(|(size, rest)| rest.split_at_checked(u32::from_le_bytes(*size) as usize));
            let Some(sized) = sized else { bail!(Corrupt, "a Blosc stream runs past the end of its block") };
            (*payload, stored) = sized;
        }
        Ok(payloads)
    }
}
