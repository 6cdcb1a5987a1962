// The data that the stages of the tiled decoders pass on. A format's parser turns a stream into blocks of LZ77
// sequences. tiles.cu turns those into bytes, with many warps for each stream, and sums.cu verifies the stream's own
// checksum.
//
// Each stage is a separate launch, so no thread block waits for another. A stage that finds anything unexpected refuses
// the stream's piece, and later stages skip it. src/gpu/tiled.rs holds the host's copies of these declarations.
#pragma once
#include "expand.cuh"
#include "stream.cuh"

constexpr u32 TILE_BYTES = 8 << 10;

// Zstd's three repeat offsets, which are the latest match distances. Until the earlier blocks are decoded, a distance
// may be known only symbolically, as one of these slots minus a small number. Its top two bits then name the slot,
// counting from 1, and the other bits hold the difference plus BIAS.
struct Repeats {
    static constexpr u32 BIAS = 1 << 29;
    static constexpr u32 SLOT = 1 << 30;

    u32 first, second, third;

    // Returns the symbolic offsets of a block that changes nothing.
    DEVICE Repeats unchanged() { return {SLOT + BIAS, 2 * SLOT + BIAS, 3 * SLOT + BIAS}; }

    // Replaces a symbolic `distance` by its value, given that these are the slots.
    METHOD u32 resolve(u32 distance) const {
        u32 slot = distance < 2 * SLOT ? first : distance < 3 * SLOT ? second : third;
        return distance < SLOT ? distance : slot + distance % SLOT - BIAS;
    }

    // Composes two effects on the repeat offsets: this one, and then `next`.
    METHOD Repeats then(const Repeats& next) const {
        return {resolve(next.first), resolve(next.second), resolve(next.third)};
    }
};

// A run of sequences, whose positions count from the block's start. The last sequence ends at the block's size.
struct Block {
    u64 literals;
    u64 sequences;
    u32 count;
    u32 start;
    u32 size;
    // The earliest position that a match may repeat.
    u32 frame_start;
    Repeats repeats;
    u32 unused;
};
static_assert(sizeof(Block) == 48, "the host's layout");

enum Check : u32 { UNCHECKED, ADLER32, CRC32, XXH64 };

// The state of one stream as it passes through the stages.
struct Job {
    Stream stream;
    // The address of room for `most_blocks` Blocks, followed by as many of the parser's own block descriptions.
    u64 blocks;
    // The address of room for sequences and literals.
    u64 area;
    // The address of room for one word for each byte of output. It is zero for a stream of one tile, and that tile may
    // be longer than TILE_BYTES.
    u64 words;
    // Where the parser found the stream within its container.
    u64 found;
    u32 area_size;
    u32 most_blocks;
    u32 tiles;
    // The remaining fields start as zero. A stream whose parser has written its output never gets any blocks.
    u32 block_count;
    Check check;
    u32 expected_sum;
    u32 sums[2];
};
static_assert(sizeof(Job) == 104, "the host's layout");

struct Tile {
    u32 job;
    u32 index;
};

// The argument of every stage.
struct Work {
    u64 jobs;
    // The tiles of streams with words come first, in order of position, so that most lookups of tiles.cu find a
    // resolved word.
    u64 tiles;
    u64 pieces;
    u32 job_count;
    u32 tile_count;

    METHOD Job& job(u32 index) const { return global<Job>(jobs)[index]; }

    METHOD Tile tile(u32 index) const { return global<const Tile>(tiles)[index]; }

    METHOD PieceStatus* status(const Job& job) const { return global<PieceStatus>(pieces) + job.stream.piece; }

    // Whether the job has blocks and has not been refused. Another warp may refuse the piece at any time, so one lane's
    // view decides for the warp.
    METHOD bool is_live(const Job& job) const {
        u32 refused = *static_cast<volatile u32*>(&status(job)->refused);
        return from_lane(refused, 0) == 0 && job.block_count > 0;
    }
};

struct Span {
    u32 start, end;
};

// Returns the range of the output that one tile covers.
DEVICE Span span_of(const Job& job, u32 index) {
    u32 size = job.stream.target_size;
    return {index * TILE_BYTES, index + 1 == job.tiles ? size : (index + 1) * TILE_BYTES};
}

// Runs `parse(job, bytes)` on this warp's stream. `parse` returns 0 or a Refusal.
template <typename Parse> DEVICE void parse_job(const Work& work, Parse parse) {
    if (warp() >= work.job_count) return;
    Job& job = work.job(warp());
    PieceStatus* status = work.status(job);
    Bytes in;
    Found found = open_stream(job.stream, status, in);
    u32 refusal = found == COMPRESSED ? parse(job, in) : found == DAMAGED ? MALFORMED : 0;
    if (refusal != 0) refuse(status, refusal);
}

// Records that the whole stream is one block, whose `count` sequences lie at the start of the job's area.
DEVICE void set_only_block(Job& job, const u8* literals, u32 count) {
    if (lane() != 0) return;
    *global<Block>(job.blocks) = {(u64)literals, job.area, count, 0, job.stream.target_size};
    job.block_count = 1;
}
