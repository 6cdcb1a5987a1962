//! Decodes Blosc blocks, as far as a read needs each of them.

use std::ops::{Range, RangeInclusive};

use super::{
    blosclz,
    compress::{self, Decompressors},
    copy::OVERRUN,
    scratch::Decoder,
    unshuffle,
    view::{View, split_planes},
};
use crate::{
    error::{Result, error},
    memory::Buffer,
    zarr::blosc::{self, Block, Frame, Header, Shuffle, StreamCodec},
};

/// The sizes of the blocks that are decoded in pairs. In a smaller block, building the tables is most of the work, and
/// a larger one spans more than one Zstd block.
const PAIRED_BYTES: RangeInclusive<usize> = 16 << 10..=128 << 10;

/// Decodes streams, each given as its input, its output and the number of bytes needed. A stream must decode to exactly
/// the size of its output, but only the needed bytes are sure to be written.
fn decode<'a>(
    state: &mut Decompressors,
    codec: StreamCodec,
    mut streams: impl Iterator<Item = (&'a [u8], &'a mut [u8], usize)>,
) -> Result<()> {
    let one: fn(&mut Decompressors, &[u8], &mut [u8]) -> Result<usize> = match codec {
        StreamCodec::Lz4 => return compress::lz4(state.isa, &mut streams),
        StreamCodec::Zstd => Decompressors::zstd,
        StreamCodec::Zlib => Decompressors::inflate,
        StreamCodec::Snappy => |_, input, output| compress::snappy(input, output),
        StreamCodec::BloscLz => |_, input, output| {
            blosclz::decode(input, output).ok_or_else(|| error!(Corrupt, "its BloscLZ stream is cut or corrupt"))
        },
    };
    streams.try_for_each(|(input, output, _)| compress::expect_size(one(state, input, output)?, output.len()))
}

/// Decodes a block's streams one after another into `output`, which has the size of the whole block, up to byte
/// `needed`.
fn concatenate(
    state: &mut Decompressors,
    block: &Block,
    payloads: &[&[u8]],
    output: &mut [u8],
    needed: usize,
) -> Result<()> {
    let size = block.stream_bytes();
    let streams = payloads.iter().copied().zip(output.chunks_mut(size)).zip((0..needed).step_by(size));
    let compressed = streams.filter_map(|((payload, output), start)| {
        if payload.len() != size {
            return Some((payload, output, needed - start));
        }
        output.copy_from_slice(payload);
        None
    });
    decode(state, block.codec, compressed)
}

/// Decodes like [`concatenate`] into `room`, except that a block of one uncompressed stream is returned without a copy.
fn joined<'a>(
    state: &mut Decompressors,
    block: &Block,
    stored: &'a [u8],
    room: &'a mut [u8],
    needed: usize,
) -> Result<&'a [u8]> {
    match block.split(stored)? {
        [payload, ..] if block.streams == 1 && payload.len() == room.len() => Ok(payload),
        payloads => concatenate(state, block, &payloads, room, needed).map(|()| &*room),
    }
}

/// Returns the planes of a shuffled block, one for each byte of an element, with the first `needed` bytes of each valid.
/// They are decoded into `room`, which has the size of the block. A plane that is an uncompressed stream is not copied.
fn shuffled_planes<'a>(
    state: &mut Decompressors,
    block: &Block,
    stored: &'a [u8],
    room: &'a mut [u8],
    needed: usize,
) -> Result<[&'a [u8]; 16]> {
    let len = room.len();
    let elements = len / block.typesize;
    if block.streams != block.typesize {
        return Ok(split_planes(joined(state, block, stored, room, len - elements + needed)?, block.typesize));
    }
    let mut planes = block.split(stored)?;
    let compressed = planes.into_iter().zip(room.chunks_mut(elements)).filter(|(payload, _)| payload.len() != elements);
    decode(state, block.codec, compressed.map(|(payload, output)| (payload, output, needed)))?;
    for (plane, decoded) in planes.iter_mut().zip(room.chunks(elements)).filter(|(plane, _)| plane.len() != elements) {
        *plane = decoded;
    }
    Ok(planes)
}

/// Returns a block's Zstd frame, if [`expand_pair`] would decode it faster.
pub fn pairable<'a>(block: &Block, stored: &'a [u8]) -> Option<&'a [u8]> {
    let len = block.decoded.len();
    let suits = block.codec == StreamCodec::Zstd && block.streams == 1 && PAIRED_BYTES.contains(&len);
    suits.then(|| block.split(stored).ok()).flatten().map(|payloads| payloads[0]).filter(|frame| frame.len() != len)
}

/// Decompresses the Zstd frames of two blocks together, and returns the blocks as they would be stored without
/// compression. After `None`, decoding each block alone gives its values or its error.
pub fn expand_pair<'a>(
    state: &mut Decompressors,
    frames: [&[u8]; 2],
    sizes: [usize; 2],
    room: &'a mut Buffer,
) -> Option<[&'a [u8]; 2]> {
    // Each stream starts on a cache line, with its four-byte size just before it.
    const GAP: usize = 64;
    let [first, second] = sizes.map(|size| (GAP + size + OVERRUN).next_multiple_of(GAP));
    let (first, second) = room.first(first + second).ok()?.split_at_mut(first);
    let mut blocks = [(first, sizes[0]), (second, sizes[1])];
    state.own_zstd_pair(frames, blocks.each_mut().map(|(block, size)| &mut block[GAP..][..*size + OVERRUN]))?;
    Some(blocks.map(|(block, size)| {
        let prefix = (size as u32).to_le_bytes();
        block[GAP - prefix.len()..GAP].copy_from_slice(&prefix);
        &block[GAP - prefix.len()..GAP + size]
    }))
}

/// Decodes a block of whole elements of `size` bytes, far enough that the `needed` bytes of the chunk are valid in the
/// view. The view's reader does the last step of unshuffling, and an uncompressed stream is not copied at all.
pub fn view<'a>(
    decoder: &'a mut Decoder,
    block: &Block,
    stored: &'a [u8],
    size: usize,
    needed: &Range<usize>,
) -> Result<View<'a>> {
    let len = block.decoded.len();
    let first = block.decoded.start / size;
    let elements = len / size;
    let needed = needed.start / size - first..needed.end / size - first;
    if block.shuffle != Shuffle::None && block.typesize != size {
        let mut whole = std::mem::take(&mut decoder.chunk);
        self::block(decoder, block, stored, whole.first(len)?)?;
        decoder.chunk = whole;
        return Ok(View::plain(&decoder.chunk[..len], size, first));
    }
    let isa = decoder.state.isa;
    let Decoder { state, streams, planes, .. } = decoder;
    let streams = streams.first(len)?;
    match block.shuffle {
        Shuffle::None => Ok(View::plain(joined(state, block, stored, streams, needed.end * size)?, size, first)),
        Shuffle::Byte => Ok(View::planes(shuffled_planes(state, block, stored, streams, needed.end)?, size, first)),
        Shuffle::Bit => {
            let shuffled = shuffled_planes(state, block, stored, streams, elements)?;
            let planes = planes.first(len)?;
            for (rows, plane) in shuffled.into_iter().zip(planes.chunks_mut(elements)) {
                unshuffle::bits(isa, rows, needed.start / 8..needed.end.div_ceil(8), plane);
            }
            Ok(View::shuffled(planes, size, first))
        }
    }
}

/// Decodes all of a block into `output`.
pub fn block(decoder: &mut Decoder, block: &Block, stored: &[u8], output: &mut [u8]) -> Result<()> {
    let isa = decoder.state.isa;
    let Decoder { state, streams, planes, .. } = decoder;
    let len = output.len();
    let payloads = block.split(stored)?;
    if block.shuffle == Shuffle::None {
        return concatenate(state, block, &payloads, output, len);
    }
    let mut shuffled = streams.first(len)?;
    concatenate(state, block, &payloads, shuffled, len)?;
    if block.shuffle == Shuffle::Bit {
        let planes = planes.first(len)?;
        let elements = len / block.typesize;
        for (rows, plane) in shuffled.chunks(elements).zip(planes.chunks_mut(elements)).take(block.typesize) {
            unshuffle::bits(isa, rows, 0..elements / 8, plane);
        }
        planes[elements * block.typesize..].copy_from_slice(&shuffled[elements * block.typesize..]);
        shuffled = planes;
    }
    unshuffle::bytes(isa, shuffled, block.typesize, output);
    Ok(())
}

/// Decodes a whole frame into the start of `output`, and returns the decoded size.
pub fn frame(decoder: &mut Decoder, stored: &[u8], output: &mut [u8]) -> Result<usize> {
    let header = Header::parse(stored, stored.len() as u64)?;
    let room = output.len();
    let too_large = || error!(Corrupt, "it decodes to {} bytes, more than the {room} expected", header.decoded());
    let output = output.get_mut(..header.decoded()).ok_or_else(too_large)?;
    if header.is_memcpy() {
        output.copy_from_slice(&stored[blosc::HEADER_BYTES..header.stored()]);
    }
    let frame = Frame::parse(header, stored)?;
    for index in 0..header.blocks() {
        let block = header.block(index);
        self::block(decoder, &block, &stored[frame.extent(index)], &mut output[block.decoded.clone()])?;
    }
    Ok(output.len())
}

#[cfg(test)]
mod tests;
