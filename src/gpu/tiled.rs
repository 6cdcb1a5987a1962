//! Our decoders that are parallel inside one stream. A parser turns each stream into sequences; then a warp for each
//! tile of 8 KiB executes them. `kernels/job.cuh` and `kernels/tiles.cu` explain the stages, and hold these structs.

use bytemuck::{Pod, Zeroable};

use super::{
    decoder::{Codec, STREAM_BYTES},
    kernels::{Kernels, launch},
    stream::StreamDescriptor,
    tables::Tables,
};
use crate::{cuda::Stream, error::Result};

const TILE_BYTES: usize = 8 << 10;

/// The warps that chase the words of one tile.
const PARTS: usize = 8;

/// Each launch of the chase divides the number of tiles that a word may yet pass through by this.
const CHASE_FACTOR: usize = 17;

const _: () = assert!(STREAM_BYTES / TILE_BYTES <= CHASE_FACTOR.pow(4));

/// What a block takes in the two lists of them.
const BLOCK_BYTES: usize = 48 + 64;
const SEQUENCE_BYTES: usize = 16;

/// The most bytes of a Zstd block.
pub const ZSTD_BLOCK_BYTES: usize = 128 << 10;

/// A stream of shorter blocks goes to the CPU. libzstd splits none so far by itself.
const LEAST_MEAN_ZSTD_BLOCK: usize = 1 << 10;

/// An LZ4 or BloscLZ stream that is shorter than this gains nothing from tiles.
pub const LEAST_TILED_LZ_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Job {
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

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    job: u32,
    index: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Work {
    jobs: u64,
    tiles: u64,
    statuses: u64,
    job_count: u32,
    tile_count: u32,
}

const _: () = assert!(size_of::<Job>() == 104 && size_of::<Work>() == 32);

/// The scratch of one stream.
struct Scratch {
    most_blocks: usize,
    /// Bytes for its sequences and literals.
    area: usize,
    /// With one tile, a single warp writes the output at once and needs no words.
    tiles: usize,
    word_bytes: usize,
}

impl Scratch {
    /// For a stream that decodes to `size` bytes.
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

/// The tables and scratch that streams of `size` bytes together take at most, where they are `count` of one size.
pub fn scratch_bytes(codec: Codec, count: usize, size: usize) -> usize {
    let Scratch { most_blocks, area, tiles, word_bytes } = Scratch::new(codec, size.div_ceil(count));
    let padding = 3 * SEQUENCE_BYTES;
    let tables = size_of::<Job>() + tiles * (size_of::<Tile>() + PARTS);
    count * (most_blocks * BLOCK_BYTES + area + word_bytes + padding + tables)
}

/// The streams of one codec in a wave, with their tables laid out.
pub struct TiledCall {
    codec: Codec,
    work: Work,
    /// The parts of tiles that have words, and the address of a flag for each.
    parts: u32,
    finished: u64,
    chase_rounds: u32,
}

impl TiledCall {
    /// The longest of `streams` come first.
    pub fn lay_out(codec: Codec, streams: &[StreamDescriptor], tables: &mut Tables) -> Self {
        let job = |&stream: &StreamDescriptor| {
            let Scratch { most_blocks, area, tiles, word_bytes } = Scratch::new(codec, stream.target_size as usize);
            Job {
                stream,
                blocks: tables.scratch(most_blocks * BLOCK_BYTES, SEQUENCE_BYTES),
                area: tables.scratch(area, SEQUENCE_BYTES),
                words: if word_bytes > 0 { tables.scratch(word_bytes, 2 * SEQUENCE_BYTES) } else { 0 },
                area_size: area as u32,
                most_blocks: most_blocks as u32,
                tiles: tiles as u32,
                ..Job::zeroed()
            }
        };
        let jobs: Vec<Job> = streams.iter().map(job).collect();
        let with_words = jobs.partition_point(|job| job.tiles > 1);
        let mut tiles = Vec::new();
        for index in 0..jobs[0].tiles {
            let reaching = jobs[..with_words].partition_point(|job| job.tiles > index);
            tiles.extend((0..reaching as u32).map(|job| Tile { job, index }));
        }
        let parts = tiles.len() * PARTS;
        tiles.extend((with_words..jobs.len()).map(|job| Tile { job: job as u32, index: 0 }));
        let work = Work {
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

    /// Queues every stage. `statuses` is the address of each piece's status.
    ///
    /// # Safety
    ///
    /// The tables and the stored bytes are on the device by then, and all that the tables name outlives the work.
    pub unsafe fn launch(&self, kernels: &Kernels, statuses: u64, stream: &Stream) -> Result<()> {
        let work = Work { statuses, ..self.work };
        let Work { job_count, tile_count, .. } = work;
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
