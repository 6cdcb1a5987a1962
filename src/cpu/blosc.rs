//! Decodes Blosc blocks, and no more of each than is needed.

use std::ops::Range;

use super::{
    blosclz,
    compress::{self, Decompressors},
    scratch::Decoder,
    unshuffle,
    view::View,
};
use crate::{
    error::{Result, error},
    zarr::blosc::{self, Block, Frame, Header, Shuffle, StreamCodec},
};

/// Decodes a stream that holds exactly `output`, though only its first `needed` bytes are sure to be written.
fn stream(state: &mut Decompressors, codec: StreamCodec, input: &[u8], output: &mut [u8], needed: usize) -> Result<()> {
    let size = match codec {
        StreamCodec::Lz4 => return compress::lz4(input, output, needed),
        StreamCodec::Zstd => state.zstd(input, output)?,
        StreamCodec::Zlib => state.inflate(input, output)?,
        StreamCodec::Snappy => compress::snappy(input, output)?,
        StreamCodec::BloscLz => {
            blosclz::decode(input, output).ok_or_else(|| error!(Corrupt, "its BloscLZ stream is cut or corrupt"))?
        }
    };
    compress::expect_size(size, output.len())
}

/// Decodes the streams one after another into `output`, which is the whole block, as far as byte `needed`.
fn concatenate(
    state: &mut Decompressors,
    block: &Block,
    stored: &[u8],
    output: &mut [u8],
    needed: usize,
) -> Result<()> {
    let size = block.stream_bytes();
    for ((payload, output), start) in
        block.split(stored)?.into_iter().zip(output.chunks_mut(size)).zip((0..needed).step_by(size))
    {
        if payload.len() == size {
            output.copy_from_slice(payload);
        } else {
            stream(state, block.codec, payload, output, needed - start)?;
        }
    }
    Ok(())
}

/// A view of a block of whole elements of `size` bytes, in which the `needed` bytes of the chunk are valid. The last
/// step of unshuffling is left to the view's reader, and a stream that is stored raw is not even copied.
pub fn view<'a>(
    decoder: &'a mut Decoder,
    block: &Block,
    stored: &'a [u8],
    size: usize,
    needed: &Range<usize>,
) -> Result<View<'a>> {
    let (len, first) = (block.decoded.len(), block.decoded.start / size);
    let (elements, needed) = (len / size, needed.start / size - first..needed.end / size - first);
    if block.shuffle != Shuffle::None && block.typesize != size {
        let mut whole = std::mem::take(&mut decoder.chunk);
        self::block(decoder, block, stored, whole.first(len)?)?;
        decoder.chunk = whole;
        return Ok(View::plain(&decoder.chunk[..len], size, first));
    }
    let Decoder { isa, state, streams, planes, .. } = decoder;
    let streams = streams.first(len)?;
    match block.shuffle {
        Shuffle::None => {
            concatenate(state, block, stored, streams, needed.end * size)?;
            Ok(View::plain(streams, size, first))
        }
        Shuffle::Byte if block.streams == size => {
            let mut planes = block.split(stored)?;
            for (plane, output) in planes.iter_mut().zip(streams.chunks_mut(elements)) {
                if plane.len() != elements {
                    stream(state, block.codec, plane, output, needed.end)?;
                    *plane = output;
                }
            }
            Ok(View::planes(planes, size, first))
        }
        Shuffle::Byte => {
            concatenate(state, block, stored, streams, len - elements + needed.end)?;
            Ok(View::shuffled(streams, size, first))
        }
        Shuffle::Bit => {
            concatenate(state, block, stored, streams, len)?;
            let planes = planes.first(len)?;
            for (rows, plane) in streams.chunks(elements).zip(planes.chunks_mut(elements)) {
                unshuffle::bits(*isa, rows, needed.start / 8..needed.end.div_ceil(8), plane);
            }
            Ok(View::shuffled(planes, size, first))
        }
    }
}

/// Decodes all of a block into `output`.
pub fn block(decoder: &mut Decoder, block: &Block, stored: &[u8], output: &mut [u8]) -> Result<()> {
    let (Decoder { isa, state, streams, planes, .. }, len) = (decoder, output.len());
    if block.shuffle == Shuffle::None {
        return concatenate(state, block, stored, output, len);
    }
    let mut shuffled = streams.first(len)?;
    concatenate(state, block, stored, shuffled, len)?;
    if block.shuffle == Shuffle::Bit {
        let (planes, elements) = (planes.first(len)?, len / block.typesize);
        for (rows, plane) in shuffled.chunks(elements).zip(planes.chunks_mut(elements)).take(block.typesize) {
            unshuffle::bits(*isa, rows, 0..elements / 8, plane);
        }
        planes[elements * block.typesize..].copy_from_slice(&shuffled[elements * block.typesize..]);
        shuffled = planes;
    }
    unshuffle::bytes(*isa, shuffled, block.typesize, output);
    Ok(())
}

/// Decodes a whole frame into the start of `output`, and gives its size.
pub fn frame(decoder: &mut Decoder, stored: &[u8], output: &mut [u8]) -> Result<usize> {
    let (header, room) = (Header::parse(stored, stored.len() as u64)?, output.len());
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
