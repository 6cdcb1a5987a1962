//! Decodes a whole shard at once. That is needed where further codecs or an uneven grid prevent reading its inner
//! chunks separately.

use std::num::NonZero;

use super::{Representation, bytes_of, decode_array};
use crate::{
    cpu::scratch::Decoder,
    error::Result,
    memory::Buffer,
    zarr::{codec::WholeShard, grid::Cells, shard::ShardLevel},
};

/// Decodes the shard in `stored` into the bytes of `array`.
pub(super) fn decode(
    decoder: &mut Decoder,
    shard: &WholeShard,
    array: &Representation,
    stored: &[u8],
) -> Result<Buffer> {
    let (shape, dtype, fill) = array;
    let mut grid: Vec<Cells> = shape.iter().map(|length| Cells::Regular(length.get())).collect();
    let level = ShardLevel::new(&shard.configuration, &(0..shape.len()).collect::<Vec<_>>(), &mut grid)?;
    let span = 0..stored.len() as u64;
    let part = |range: std::ops::Range<u64>| &stored[range.start as usize..range.end as usize];
    let index = level.parse_index(part(level.index_range(&span)?), &span)?;

    let lengths: Vec<u64> = grid.iter().map(Cells::longest).collect();
    let inner = (lengths.iter().copied().filter_map(NonZero::new).collect(), dtype.clone(), fill.clone());
    let size = fill.size();
    let row = lengths.last().map_or(1, |&length| length as usize) * fill.size();
    let mut output = Buffer::new(bytes_of(array))?;
    for entry in 0..level.entries {
        let chunk = index.get(entry).and_then(|range| {
            range.map(|range| decode_array(decoder, &shard.chain, inner.clone(), part(range))).transpose()
        });
        let chunk = chunk.map_err(|error| error.within(format_args!("inner chunk {entry}")))?;
        for start in (0..bytes_of(&inner)).step_by(row) {
            let mut element = (start / size) as u64;
            let mut offset = 0;
            let mut stride = 1;
            for axis in (0..shape.len()).rev() {
                let cell = entry / level.strides[axis] % level.counts[axis];
                offset += (cell * lengths[axis] + element % lengths[axis]) * stride;
                (element, stride) = (element / lengths[axis], stride * shape[axis].get());
            }
            let output = &mut output[offset as usize * size..][..row];
            match &chunk {
                Some(chunk) => output.copy_from_slice(&chunk[start..][..row]),
                None => output.chunks_mut(size).for_each(|element| element.copy_from_slice(fill.as_ne_bytes())),
            }
        }
    }
    Ok(output)
}
