//! The decoders that work in parallel within one stream.
//!
//! A parser turns each stream into sequences of literals and matches. Then one warp executes the sequences of each 8
//! KiB *tile* of output. Where a match reaches into another tile, the warp writes a *word* that points to the source
//! byte, and the *chase* kernel later follows those pointers. `kernels/job.cuh` and `kernels/tiles.cu` explain the
//! stages, and hold the twins of these structs.

use bytemuck::{Pod, Zeroable};

use super::{
    decoder::{Codec, STREAM_BYTES},
    kernels::{Kernels, launch},
    stream::StreamDescriptor,
    tables::Tables,
};
use crate::{cuda::Stream, error::Result};

const TILE_BYTES: usize = 8 << 10;

/// The number of warps that chase the words of one tile.
const PARTS: usize = 8;

/// Each launch of the chase divides the number of tiles that a word may yet pass through by this.
const CHASE_FACTOR: usize = 17;

const _: () = assert!(STREAM_BYTES / TILE_BYTES <= CHASE_FACTOR.pow(4));

/// The bytes that one block takes in a job's two lists of blocks.
const BLOCK_BYTES: usize = 48 + 64;
const SEQUENCE_BYTES: usize = 16;

/// The most bytes that a Zstd block decodes to.
pub const ZSTD_BLOCK_BYTES: usize = 128 << 10;

/// A stream whose blocks are shorter than this on average goes to the CPU. libzstd never splits so finely by itself.
const LEAST_MEAN_ZSTD_BLOCK: usize = 1 << 10;

/// An LZ4 or BloscLZ stream that is shorter than this gains nothing from tiles.
pub const LEAST_TILED_LZ_BYTES: usize = 32 << 10;

/// One stream, with the addresses and sizes of its scratch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct StreamJob {
    stream: StreamDescriptor,
    blocks: u64,
    area: u64,
    words: u64,
    found: u64,
    area_size: u32,
    most_blocks: u32,
    tiles: u32,
    results: [u32; 5],
}

/// One tile of one stream's output.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TileEntry {
    job: u32,
    index: u32,
}

/// The argument that every stage's kernel takes.
#[derive(Clone, Copy)]
#[repr(C)]
struct StageArguments {
    jobs: u64,
    tiles: u64,
    statuses: u64,
    job_count: u32,
    tile_count: u32,
}

const _: () = assert!(size_of::<StreamJob>() == 104 && size_of::<StageArguments>() == 32);

/// The sizes of the scratch of one stream.
struct ScratchSizes {
    most_blocks: usize,
    /// The bytes for the stream's sequences and literals.
    area: usize,
    /// The number of tiles. With only one, a single warp writes the output directly and needs no words.
    tiles: usize,
    word_bytes: usize,
}

impl ScratchSizes {
    /// The sizes for a stream that decodes to `size` bytes.
    fn new(codec: Codec, size: usize) -> Self {
        let (most_blocks, area, least_tiled) = match codec {
            // A match has four bytes or more, and the literals stay where they are.
            Codec::Lz4 => (1, (size / 4 + 1) * SEQUENCE_BYTES, LEAST_TILED_LZ_BYTES),
            // A run of literals is a sequence of its own.
            Codec::BloscLz => (1, (size / 2 + 2) * SEQUENCE_BYTES, LEAST_TILED_LZ_BYTES),
            // A match has three bytes or more. Each block adds a last sequence, and pads its literals.
            Codec::Zstd => {
                let most_blocks = 8 + size / LEAST_MEAN_ZSTD_BLOCK;
                (most_blocks, (size / 3 + 2 * most_blocks) * SEQUENCE_BYTES, ZSTD_BLOCK_BYTES + 1)
            }
            Codec::Zlib | Codec::Gzip => (1, (size / 3 + 1) * SEQUENCE_BYTES + size, LEAST_TILED_LZ_BYTES),
        };
        let (tiles, word_bytes) = if size >= least_tiled { (size.div_ceil(TILE_BYTES), 4 * size) } else { (1, 0) };
        Self { most_blocks, area: area.min(u32::MAX as usize), tiles, word_bytes }
    }
}

/// The most bytes of tables and scratch for `count` equal streams that decode to `size` bytes together.
pub fn scratch_bytes(codec: Codec, count: usize, size: usize) -> usize {
    let ScratchSizes { most_blocks, area, tiles, word_bytes } = ScratchSizes::new(codec, size.div_ceil(count));
    let padding = 3 * SEQUENCE_BYTES;
    let tables = size_of::<StreamJob>() + tiles * (size_of::<TileEntry>() + PARTS);
    count * (most_blocks * BLOCK_BYTES + area + word_bytes + padding + tables)
}

/// The streams of one codec in a wave, with their tables laid out.
pub struct TiledCall {
    codec: Codec,
    work: StageArguments,
    /// The number of parts of the tiles that have words.
    parts: u32,
    /// The address of a flag for each of those parts.
    finished: u64,
    chase_rounds: u32,
}

impl TiledCall {
    /// Writes the tables for `streams`, which must be sorted from the longest to the shortest.
    pub fn lay_out(codec: Codec, streams: &[StreamDescriptor], tables: &mut Tables) -> Self {
        let job = |&stream: &StreamDescriptor| {
            let ScratchSizes { most_blocks, area, tiles, word_bytes } =
                ScratchSizes::new(codec, stream.target_size as usize);
            StreamJob {
                stream,
                blocks: tables.scratch(most_blocks * BLOCK_BYTES, SEQUENCE_BYTES),
                area: tables.scratch(area, SEQUENCE_BYTES),
                words: if word_bytes > 0 { tables.scratch(word_bytes, 2 * SEQUENCE_BYTES) } else { 0 },
                area_size: area as u32,
                most_blocks: most_blocks as u32,
                tiles: tiles as u32,
                ..StreamJob::zeroed()
            }
        };
        let jobs: Vec<StreamJob> = streams.iter().map(job).collect();
        let with_words = jobs.partition_point(|job| job.tiles > 1);
        let mut tiles = Vec::new();
        for index in 0..jobs[0].tiles {
            let reaching = jobs[..with_words].partition_point(|job| job.tiles > index);
            tiles.extend((0..reaching as u32).map(|job| TileEntry { job, index }));
        }
        let parts = tiles.len() * PARTS;
        tiles.extend((with_words..jobs.len()).map(|job| TileEntry { job: job as u32, index: 0 }));
        let work = StageArguments {
            jobs: tables.push(&jobs),
            tiles: tables.push(&tiles),
            statuses: 0,
            job_count: jobs.len() as u32,
            tile_count: tiles.len() as u32,
        };
        // A word of the last tile may pass through every other.
        let chase_rounds = (jobs[0].tiles - 1).checked_ilog(CHASE_FACTOR as u32).map_or(0, |log| log + 1);
        Self { codec, work, parts: parts as u32, finished: tables.scratch(parts, 1), chase_rounds }
    }

    /// Queues every stage. `statuses` is the address of the pieces' statuses.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes must reach the device first, and all memory that the tables name must outlive
    /// the work.
    pub unsafe fn launch(&self, kernels: &Kernels, statuses: u64, stream: &Stream) -> Result<()> {
        let work = StageArguments { statuses, ..self.work };
        let StageArguments { job_count, tile_count, .. } = work;
        // SAFETY: each of these kernels takes only the work, and the caller vouches for the memory.
        let stage = |kernel, warps| unsafe { launch(stream, kernel, warps, &[&work]) };
        match self.codec {
            Codec::Lz4 => stage(&kernels.parse_lz4, job_count)?,
            Codec::BloscLz => stage(&kernels.parse_blosclz, job_count)?,
            Codec::Zlib | Codec::Gzip => stage(&kernels.inflate, job_count)?,
            Codec::Zstd => {
                stage(&kernels.zstd_walk, job_count)?;
                stage(&kernels.zstd_entropy, 2 * tile_count)?;
                stage(&kernels.zstd_scan, job_count)?;
            }
        }
        stage(&kernels.fill_tiles, tile_count)?;
        for round in 0..self.chase_rounds {
            // SAFETY: the arguments are the kernel's, and the caller vouches for the memory.
            unsafe { launch(stream, &kernels.chase_words, self.parts, &[&work, &self.parts, &self.finished, &round]) }?;
        }
        match self.codec {
            Codec::Lz4 | Codec::BloscLz => Ok(()),
            Codec::Zstd => stage(&kernels.check_sums, job_count),
            Codec::Zlib | Codec::Gzip => {
                // SAFETY: as above.
                unsafe { launch(stream, &kernels.sum_tiles, tile_count, &[&work, &kernels.crc32_tables]) }?;
                stage(&kernels.check_sums, job_count)
            }
        }
    }
}
