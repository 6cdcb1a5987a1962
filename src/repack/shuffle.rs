//! Chooses between Blosc's byte shuffle and its bit shuffle for one array, by compressing a little of it both ways.
//!
//! Neither suits all data. Measurements of limited precision have noisy low bits and constant high ones, which only the
//! bit shuffle separates. Labels and masked fields repeat whole values, and the byte shuffle keeps those repeats.

use super::{
    documents,
    encode::ChunkCompressor,
    grid::{Bounds, Grid, elements, lengths, selection},
    options::Compression,
    shapes::{clipped, cut},
};
use crate::{Array, error::Result, zarr::blosc::Shuffle};

/// The bit shuffle is chosen if it saves one stored byte for so many decoded ones. Undoing it costs a fixed time for
/// each byte, and from about this saving on, the shorter streams repay that.
const DECODED_PER_SAVED_BYTE: usize = 12;

/// The trial compresses this many boxes, each of up to [`BOX_BYTES`].
const BOXES: u64 = 16;
const BOX_BYTES: u64 = 64 << 10;

/// A smaller box says little about how a chunk compresses.
const SMALLEST_BOX_BYTES: u64 = 1 << 10;

/// The trial reads at most one in this many of the source's chunks, since the copy will read them again.
const CHUNKS_PER_TRIED_CHUNK: u64 = 8;

/// Blosc leaves a block unshuffled unless its elements come in whole groups of this many.
const BIT_GROUP: u64 = 8;

/// Returns the shuffle for `source` in chunks of this shape. The same values always give the same answer.
pub fn choose(source: &Array, chunk: &[u64], compression: Compression) -> Result<Shuffle> {
    let size = source.dtype().size();
    if compression == Compression::None || !elements(chunk).is_multiple_of(BIT_GROUP) {
        return Ok(Shuffle::Byte);
    }
    let boxes = trial_boxes(&Grid { shape: source.shape().to_vec(), cell: source.chunks() }, chunk, size as u64);
    let Some(first) = boxes.first() else { return Ok(Shuffle::Byte) };
    let box_bytes = elements(&lengths(first)) as usize * size;
    let mut values = vec![0u8; boxes.len() * box_bytes];
    source.select_batch(boxes.iter().map(selection)).read_into(&mut values)?;

    let tried_bytes = box_bytes - box_bytes % (BIT_GROUP as usize * size);
    let stored_bytes = |shuffle| -> Result<usize> {
        let compressor = ChunkCompressor::new(documents::compressor(compression, shuffle, size).as_ref())?;
        values.chunks(box_bytes).map(|values| Ok(compressor.compress(&values[..tried_bytes])?.len())).sum()
    };
    let saved = stored_bytes(Shuffle::Byte)?.saturating_sub(stored_bytes(Shuffle::Bit)?);
    Ok(if saved * DECODED_PER_SAVED_BYTE >= boxes.len() * tried_bytes { Shuffle::Bit } else { Shuffle::Byte })
}

/// Returns boxes of one shape that are spread over an array with the `source` chunks, or none if a trial would cost too
/// much or tell too little. A box is as much of a `chunk` of the result as fits in one of the source's.
fn trial_boxes(source: &Grid, chunk: &[u64], element_bytes: u64) -> Vec<Bounds> {
    let tried_chunks = BOXES.min(source.count() / CHUNKS_PER_TRIED_CHUNK);
    if tried_chunks == 0 {
        return Vec::new();
    }
    let shape = cut(clipped(chunk, &clipped(&source.cell, &source.shape)), BOX_BYTES / element_bytes);
    if elements(&shape) * element_bytes < SMALLEST_BOX_BYTES {
        return Vec::new();
    }
    // A chunk at the array's edge may be too short for a box, and is not tried.
    let counts =
        source.shape.iter().zip(&source.cell).zip(&shape).map(|((all, cell), length)| (all - length) / cell + 1);
    let counts: Vec<u64> = counts.collect();
    let place = |number: u64| {
        let along = |axis: usize| {
            let chunk_start = spread(number % tried_chunks, axis, counts[axis]) * source.cell[axis];
            let room = source.cell[axis].min(source.shape[axis] - chunk_start);
            let start = chunk_start + spread(number, shape.len() + axis, room - shape[axis] + 1);
            start..start + shape[axis]
        };
        (0..shape.len()).map(along).collect()
    };
    (0..BOXES).map(place).collect()
}

/// Returns a number below `count` that looks random, and depends only on the arguments.
fn spread(number: u64, axis: usize, count: u64) -> u64 {
    xxhash_rust::xxh64::xxh64(&number.to_le_bytes(), axis as u64) % count
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn each_box_lies_in_one_source_chunk_and_few_chunks_are_read(
            axes in vec((0..2000u64, 1..300u64, 1..300u64), 0..4),
        ) {
            let (shape, cell, chunk): (Vec<_>, Vec<_>, Vec<_>) = axes.into_iter().collect();
            let source = Grid { shape, cell };
            let boxes = trial_boxes(&source, &chunk, 4);
            let mut read = BTreeSet::new();
            for bounds in &boxes {
                prop_assert_eq!(lengths(bounds), lengths(&boxes[0]));
                prop_assert!(4 * elements(&lengths(bounds)) <= BOX_BYTES);
                for ((range, length), cell) in bounds.iter().zip(&source.shape).zip(&source.cell) {
                    prop_assert!(range.end <= *length && range.start / cell == (range.end - 1) / cell);
                }
                read.insert(Vec::from_iter(bounds.iter().zip(&source.cell).map(|(range, cell)| range.start / cell)));
            }
            prop_assert!(read.len() as u64 * CHUNKS_PER_TRIED_CHUNK <= source.count());
        }
    }
}
