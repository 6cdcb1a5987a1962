//! Decodes a whole chunk of any codec chain.

use super::{
    compress, general,
    scratch::{self, Decoder},
    unshuffle,
};
use crate::{
    error::Result,
    memory::Buffer,
    zarr::{
        Layout,
        codec::{Chain, Checksum, Covers, FastChain},
    },
};

/// Decodes a chunk of the object numbered `object` into `output`, which has the chunk's size. Its elements are left
/// in the order and byte order of the layout's codec.
pub fn decode(decoder: &mut Decoder, layout: &Layout, object: u64, stored: &[u8], output: &mut [u8]) -> Result<()> {
    decode_as(decoder, layout, || layout.stored_shape(object), stored, output).or_else(|error| {
        let Some(shape) = layout.short_strip_shape(object) else { return Err(error) };
        let (rows, below) = output.split_at_mut(layout.bytes_of(&shape) as usize);
        below.fill(0);
        decode_as(decoder, layout, || shape, stored, rows).or(Err(error))
    })
}

/// Decodes a chunk that was encoded with this stored `shape`.
fn decode_as(
    decoder: &mut Decoder,
    layout: &Layout,
    shape: impl FnOnce() -> Vec<u64>,
    stored: &[u8],
    output: &mut [u8],
) -> Result<()> {
    match &layout.codec.chain {
        Chain::General(chain) => general::decode(decoder, chain, &layout.element, &shape(), stored, output),
        Chain::Fast(fast @ FastChain { fletcher32: Some(Covers::Decoded), .. }) => {
            let mut expanded = Buffer::new(output.len() + fast.inner_checksum_bytes())?;
            expand(decoder, *fast, stored, &mut expanded)?;
            let checksum =
                unshuffle::bytes_and_trailer(decoder.state.isa, &expanded, fast.shuffle.unwrap_or(1), output);
            Checksum::Fletcher32.verify(output, checksum)
        }
        Chain::Fast(fast @ FastChain { shuffle: None, .. }) => expand(decoder, *fast, stored, output),
        Chain::Fast(fast @ FastChain { shuffle: Some(size), .. }) => {
            let mut shuffled = Buffer::new(output.len())?;
            expand(decoder, *fast, stored, &mut shuffled)?;
            unshuffle::bytes(decoder.state.isa, &shuffled, *size, output);
            Ok(())
        }
    }
}

/// Decodes a chunk whose chain has no shuffle filter, and of whose size only the upper bound `most` is known.
pub fn decode_unsized(fast: FastChain, stored: &[u8], most: usize) -> Result<Buffer> {
    let stored = verified(fast, stored)?;
    let Some(compressor) = fast.compressor else { return Buffer::from_slice(stored) };
    let mut buffer = Buffer::new(most)?;
    let len = scratch::with(|scratch| general::decompress(&mut scratch.decoder, compressor, stored, &mut buffer))?;
    buffer.truncate(len);
    Ok(buffer)
}

/// The stored bytes without their checksum, once it is verified.
pub(super) fn verified(fast: FastChain, stored: &[u8]) -> Result<&[u8]> {
    let stored = if fast.crc32c { Checksum::Crc32c.strip(stored, false)? } else { stored };
    if fast.fletcher32 == Some(Covers::Stored) { Checksum::Fletcher32.strip(stored, false) } else { Ok(stored) }
}

/// Undoes all of a fast chain but its shuffle filter.
pub(super) fn expand(decoder: &mut Decoder, fast: FastChain, stored: &[u8], output: &mut [u8]) -> Result<()> {
    let stored = verified(fast, stored)?;
    match fast.compressor {
        Some(compressor) => {
            compress::expect_size(general::decompress(decoder, compressor, stored, output)?, output.len())
        }
        None => compress::expect_size(stored.len(), output.len()).map(|()| output.copy_from_slice(stored)),
    }
}
