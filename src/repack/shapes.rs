//! Chooses the shapes of an array's chunks and shards. These are pure functions of shapes and sizes.
//!
//! The chunk suits the sample that will be read. The shard suits the source, because a shard is read from it in one
//! piece and so should cut few of the source's chunks.

use super::grid::{Grid, elements};

/// A larger chunk would give the cores, or a GPU, too few pieces to decode at once.
const LARGEST_CHUNK_BYTES: u64 = 1 << 20;

/// A smaller chunk would compress badly, and its entry would swell the shard's index.
const SMALLEST_CHUNK_BYTES: u64 = 2 << 10;

/// Finding and reading one chunk takes about as long as decoding this many bytes.
const CHUNK_COST: f64 = 6144.0;

/// Copying one row of a chunk to the output takes about as long as decoding this many bytes.
const ROW_COST: f64 = 32.0;

/// A shard is filled up to this size, or to more if the array would otherwise have over [`USUAL_SHARDS`] files.
const USUAL_SHARD_BYTES: u64 = 64 << 20;
const USUAL_SHARDS: u64 = 1024;

/// A shard is filled up to this many chunks, since a reader fetches its whole index for any of them.
const USUAL_ENTRIES: u64 = 1 << 13;

/// A shard may have this many chunks where that lets it cover the source's chunks.
const MOST_ENTRIES: u64 = 1 << 16;

/// The same limit for a shard of the intermediate array, which is read only once.
const MOST_INTERMEDIATE_ENTRIES: u64 = 1 << 20;

/// Writing, checking and reading an intermediate array costs about as much as decoding the source this many times.
const INTERMEDIATE_COST: f64 = 4.0;

/// The shapes of a sharded array.
#[derive(Debug, Clone, PartialEq)]
pub struct Sharding {
    pub shards: Grid,
    /// The shape of an inner chunk, which divides that of a shard.
    pub chunk: Vec<u64>,
}

/// What decides the shapes of one array.
pub struct Inputs<'a> {
    pub shape: &'a [u64],
    /// The shape of the box that a reader will take from a random place.
    pub sample: &'a [u64],
    pub source_chunk: &'a [u64],
    /// Whether a part of a source chunk can be decoded without the rest.
    pub source_decodes_in_part: bool,
    pub element_bytes: u64,
    /// The most decoded bytes of one shard.
    pub shard_bytes: u64,
}

/// Returns the sharding of the result, and that of an intermediate array if the copy should go through one.
///
/// An intermediate array is needed where the source's chunks lie across the result's, as time series lie across maps.
/// No shard that fits in memory then holds whole chunks of both, and the source would be decoded many times over.
pub fn choose(inputs: &Inputs) -> (Sharding, Option<Sharding>) {
    let shape: Vec<u64> = inputs.shape.iter().map(|&length| length.max(1)).collect();
    let in_elements = |bytes: u64| (bytes / inputs.element_bytes).max(1);
    let room = in_elements(inputs.shard_bytes);
    let largest_chunk = in_elements(LARGEST_CHUNK_BYTES).min(room);
    let usual = in_elements(USUAL_SHARD_BYTES).max(elements(&shape) / USUAL_SHARDS).min(room);
    let sharding = |cell, chunk| Sharding { shards: Grid { shape: inputs.shape.to_vec(), cell }, chunk };

    let chunk = chunk_for_sample(&shape, &clipped(inputs.sample, &shape), inputs.element_bytes, largest_chunk);
    let mut source = clipped(inputs.source_chunk, &shape);
    if inputs.source_decodes_in_part && elements(&source) > room {
        source = cut(source, largest_chunk);
    }
    let shard = shard_for_source(&shape, &chunk, &source, usual, room);
    if decodes_per_chunk(&shape, &shard, &source) <= INTERMEDIATE_COST || elements(&source) > 2 * room {
        return (sharding(shard, chunk), None);
    }

    // The first pass reads whole source chunks, and cuts them into pieces that fit within the shards of the second.
    let written = shard_for_source(&shape, &chunk, &chunk, room, room);
    let mut read = grown(source, &clipped(&written, &shape), room);
    let mut piece = cut(clipped(&read, &written), largest_chunk);
    for ((read, piece), &length) in read.iter_mut().zip(&mut piece).zip(&shape) {
        if *read < length {
            *piece = (1..=*piece).rev().find(|&divisor| read.is_multiple_of(divisor)).unwrap_or(1);
        }
        *read = length.min(*read).next_multiple_of(*piece);
    }
    if elements(&read) / elements(&piece) > MOST_INTERMEDIATE_ENTRIES {
        return (sharding(shard, chunk), None);
    }
    (sharding(shard_for_source(&shape, &chunk, &piece, usual, room), chunk), Some(sharding(read, piece)))
}

/// Finds the chunk shape that makes a sample at a random place cheapest to read.
fn chunk_for_sample(shape: &[u64], sample: &[u64], element_bytes: u64, largest: u64) -> Vec<u64> {
    let cost = |chunk: &[u64]| {
        let touched_along = |axis: usize| {
            let expected = (sample[axis] - 1) as f64 / chunk[axis] as f64 + 1.0;
            expected.min(shape[axis].div_ceil(chunk[axis]) as f64)
        };
        let count = elements(chunk) as f64;
        let rows = count / chunk.last().map_or(1.0, |&length| length as f64);
        (0..shape.len()).map(touched_along).product::<f64>()
            * (CHUNK_COST + ROW_COST * rows + count * element_bytes as f64)
    };
    let cheapest_change = |chunk: &[u64], change: fn(u64) -> u64| {
        let changed = (0..shape.len()).map(|axis| with_length(chunk, axis, change(chunk[axis]).min(shape[axis])));
        changed.filter(|changed| changed != chunk).min_by(|a, b| cost(a).total_cmp(&cost(b)))
    };
    let mut chunk = sample.to_vec();
    while let Some(halved) = cheapest_change(&chunk, |length| length.div_ceil(2)).filter(|it| cost(it) < cost(&chunk)) {
        chunk = halved;
    }
    while elements(&chunk) < SMALLEST_CHUNK_BYTES / element_bytes
        && let Some(doubled) = cheapest_change(&chunk, |length| 2 * length)
    {
        chunk = doubled;
    }
    cut(chunk, largest)
}

/// Finds a shard of at most `room` elements that cuts few of the source's chunks, and fills it up to `usual` elements.
fn shard_for_source(shape: &[u64], chunk: &[u64], source: &[u64], usual: u64, room: u64) -> Vec<u64> {
    let room = room.min(elements(chunk).saturating_mul(MOST_ENTRIES));
    let decodes = |shard: &[u64]| decodes_per_chunk(shape, shard, source);
    let mut shard = chunk.to_vec();
    loop {
        let longer_along = |axis: usize| {
            let whole = shape[axis].next_multiple_of(chunk[axis]);
            let covering = source[axis].next_multiple_of(chunk[axis]);
            let aligned = least_common_multiple(chunk[axis], source[axis]);
            [shard[axis].saturating_mul(2), covering, aligned].map(|it| with_length(&shard, axis, it.min(whole)))
        };
        // A step is judged by the decoding that it saves for the memory that it takes.
        let growth = |larger: &[u64]| elements(larger) as f64 / elements(&shard) as f64;
        let saving = |larger: &[u64]| decodes(&shard) / decodes(larger);
        let merit = |larger: &[u64]| saving(larger).ln() / growth(larger).ln();
        let steps = (0..shape.len()).flat_map(longer_along);
        let useful = steps.filter(|larger| elements(larger) <= room && growth(larger) > 1.0 && saving(larger) > 1.05);
        match useful.max_by(|a, b| merit(a).total_cmp(&merit(b))) {
            Some(larger) => shard = larger,
            None => return grown(shard, shape, usual.min(elements(chunk).saturating_mul(USUAL_ENTRIES))),
        }
    }
}

/// Returns how often a chunk of the source is decoded, on average, if the array is read shard by shard.
fn decodes_per_chunk(shape: &[u64], shard: &[u64], source: &[u64]) -> f64 {
    let along = |axis: usize| {
        let cells = |length: u64| shape[axis].div_ceil(length) as f64;
        let shared_borders = cells(least_common_multiple(shard[axis], source[axis]));
        (cells(shard[axis]) + cells(source[axis]) - shared_borders) / cells(source[axis])
    };
    (0..shape.len()).map(along).product()
}

/// Multiplies a cell's lengths, last axis first, until it covers `shape` or would pass `most` elements.
pub fn grown(mut cell: Vec<u64>, shape: &[u64], most: u64) -> Vec<u64> {
    for axis in (0..cell.len()).rev() {
        cell[axis] *= even_part(shape[axis].div_ceil(cell[axis]).max(1), most / elements(&cell));
    }
    cell
}

/// Divides a cell's lengths, first axis first, until it has at most `most` elements.
pub fn cut(mut cell: Vec<u64>, most: u64) -> Vec<u64> {
    for axis in 0..cell.len() {
        cell[axis] = even_part(cell[axis], most / elements(&cell[axis + 1..]));
    }
    cell
}

/// Divides `length` into the fewest equal parts of at most `most`, and returns the length of one.
fn even_part(length: u64, most: u64) -> u64 {
    length.div_ceil(length.div_ceil(most.max(1)))
}

/// Limits a cell's lengths to those of `shape`, which are at least 1.
pub fn clipped(cell: &[u64], shape: &[u64]) -> Vec<u64> {
    cell.iter().zip(shape).map(|(&length, &most)| length.clamp(1, most)).collect()
}

fn with_length(cell: &[u64], axis: usize, length: u64) -> Vec<u64> {
    let mut cell = cell.to_vec();
    cell[axis] = length;
    cell
}

fn least_common_multiple(a: u64, b: u64) -> u64 {
    let mut divisor = a;
    let mut rest = b;
    while rest > 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    const ERA5: [u64; 3] = [8760, 721, 1440];

    fn of_floats(
        shape: &[u64],
        sample: &[u64],
        source_chunk: &[u64],
        shard_bytes: u64,
    ) -> (Sharding, Option<Sharding>) {
        choose(&Inputs { shape, sample, source_chunk, source_decodes_in_part: false, element_bytes: 4, shard_bytes })
    }

    #[test]
    fn a_chunk_follows_the_sample() {
        let chunk = |shape: &[u64], sample: &[u64]| of_floats(shape, sample, sample, 1 << 29).0.chunk;
        assert_eq!(chunk(&ERA5, &[1, 256, 256]), [1, 64, 64]);
        assert_eq!(chunk(&ERA5, &[3, 721, 1440]), [1, 181, 1440]);
        assert_eq!(chunk(&[100_000, 10, 100], &[1, 10, 100]), [1, 10, 100]);
        assert_eq!(chunk(&[100_000], &[1]), [512]);
    }

    #[test]
    fn only_chunks_that_lie_across_the_result_go_through_an_intermediate_array() {
        let (direct, intermediate) = of_floats(&ERA5, &[1, 256, 256], &[24, 721, 1440], 1 << 29);
        assert_eq!(intermediate, None);
        assert!(decodes_per_chunk(&ERA5, &direct.shards.cell, &[24, 721, 1440]) < 1.1);

        let (result, intermediate) = of_floats(&ERA5, &[1, 721, 1440], &[8760, 10, 10], 1 << 29);
        let intermediate = intermediate.unwrap();
        assert_eq!(decodes_per_chunk(&ERA5, &intermediate.shards.cell, &[8760, 10, 10]), 1.0);
        assert!(decodes_per_chunk(&ERA5, &result.shards.cell, &intermediate.chunk) < 1.5);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn chunks_divide_shards_and_shards_fit_in_memory(
            axes in vec((0..3000u64, 1..4000u64, 1..4000u64), 0..5),
            power in 10..30u32,
        ) {
            let (shape, sample, source): (Vec<_>, Vec<_>, Vec<_>) = axes.into_iter().collect();
            let (result, intermediate) = of_floats(&shape, &sample, &source, 1 << power);
            prop_assert!(4 * elements(&result.shards.cell) <= 1 << power);
            for Sharding { shards, chunk } in intermediate.into_iter().chain([result]) {
                prop_assert!(shards.cell.iter().zip(&chunk).all(|(shard, &chunk)| shard.is_multiple_of(chunk)));
                let held: Vec<u64> = shards.cell.iter().zip(&shape).map(|(shard, length)| *shard.min(length)).collect();
                prop_assert!(4 * elements(&held) <= 2 << power);
            }
        }
    }
}
