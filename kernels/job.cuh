// What the stages of the tiled decoders pass on. A format's parser turns a stream into blocks of sequences; tiles.cu
// turns those into bytes, with many warps to a stream; and sums.cu verifies the stream's own checksum.
//
// Each stage is a launch of its own, so no thread block waits for another. A stage that finds anything odd refuses the
// stream's piece, and later stages pass it over. src/gpu/tiled.rs holds the host's declarations.
#pragma once
#include "expand.cuh"
#include "stream.cuh"

constexpr u32 TILE_BYTES = 8 << 10;

// Zstd's three latest distances. Before a block's predecessors are decoded, a distance may be known only as one of
// these less a little. Its top two bits then name that slot, from 1, and the rest is the difference plus BIAS.
struct Repeats {
    static constexpr u32 BIAS = 1 << 29;
    static constexpr u32 SLOT = 1 << 30;

    u32 first, second, third;

    // Each slot stands for itself.
    DEVICE Repeats unchanged() { return {SLOT + BIAS, 2 * SLOT + BIAS, 3 * SLOT + BIAS}; }

    // What `distance` means where these are the slots.
    METHOD u32 resolve(u32 distance) const {
        u32 slot = distance < 2 * SLOT ? first : distance < 3 * SLOT ? second : third;
        return distance < SLOT ? distance : slot + distance % SLOT - BIAS;
    }

    METHOD Repeats then(const Repeats& next) const {
        return {resolve(next.first), resolve(next.second), resolve(next.third)};
    }
};

// A run of sequences, whose positions count from the block's start. The last ends at the block's size.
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

// One stream.
struct Job {
    Stream stream;
    // Room for `most_blocks` Blocks, and after them for as many of the parser's own descriptions.
    u64 blocks;
    // Room for sequences and literals.
    u64 area;
    // Room for a word for each byte of output. A stream of one tile has none, and may be longer than TILE_BYTES.
    u64 words;
    // Where the parser found the stream within its container.
    u64 found;
    u32 area_size;
    u32 most_blocks;
    u32 tiles;
    // The rest starts as zero. A stream that is stored as it is keeps no blocks.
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
    // Those with words come first, in the order of their positions, so that most chases find a finished word.
    u64 tiles;
    u64 pieces;
    u32 job_count;
    u32 tile_count;

    METHOD Job& job(u32 index) const { return global<Job>(jobs)[index]; }

    METHOD Tile tile(u32 index) const { return global<const Tile>(tiles)[index]; }

    METHOD PieceStatus* status(const Job& job) const { return global<PieceStatus>(pieces) + job.stream.piece; }

    // Whether an earlier stage has left blocks to go on with. Another warp may refuse the piece at any time.
    METHOD bool is_live(const Job& job) const {
        u32 refused = *static_cast<volatile u32*>(&status(job)->refused);
        return from_lane(refused, 0) == 0 && job.block_count > 0;
    }
};

struct Span {
    u32 start, end;
};

// The output of one tile.
DEVICE Span span_of(const Job& job, u32 index) {
    u32 size = job.stream.target_size;
    return {index * TILE_BYTES, index + 1 == job.tiles ? size : (index + 1) * TILE_BYTES};
}

// Runs `parse(job, bytes)` on this warp's stream, which gives 0 or a Refusal.
template <typename Parse> DEVICE void parse_job(const Work& work, Parse parse) {
    if (warp() >= work.job_count) return;
    Job& job = work.job(warp());
    PieceStatus* status = work.status(job);
    Bytes in;
    Found found = open_stream(job.stream, status, in);
    u32 refusal = found == COMPRESSED ? parse(job, in) : found == DAMAGED ? MALFORMED : 0;
    if (refusal != 0) refuse(status, refusal);
}

// Ends a parse that has made the whole stream one block, with `count` sequences at the start of the area.
DEVICE void set_only_block(Job& job, const u8* literals, u32 count) {
    if (lane() != 0) return;
    *global<Block>(job.blocks) = {(u64)literals, job.area, count, 0, job.stream.target_size};
    job.block_count = 1;
}
