// Executes the sequences of a stream with many warps, in two steps of bounded length.
//
// Following each match back to its literal could take a million hops in a run of one value. So first one warp fills
// each tile with words, in order, which leaves in every word either a byte or a position in an earlier tile. Then each
// launch of `chase_words` follows every word for HOPS hops and stores where it arrived. That is pointer jumping, and it
// divides the remaining hops by HOPS + 1.
#include "job.cuh"

// src/gpu/tiled.rs sizes its launches by these two constants.
constexpr u32 HOPS = 16;
constexpr u32 PART_BYTES = 1 << 10;

// The words that a lane follows at once, so that their loads overlap.
constexpr u32 CHASES = 4;

// Finds the partition point of 0..count by a 32-way search. `is_before` must be true for all numbers below that point,
// and for no others.
template <typename Test> DEVICE u32 count_leading(u32 count, Test is_before) {
    u32 found = 0;
    while (count > 0) {
        u32 step = (count + LANES - 1) / LANES;
        u32 probe = (lane() + 1) * step - 1;
        u32 passed = step * __popc(lanes_where(probe < count && is_before(found + probe)));
        found += passed;
        count = min(step - 1, count - passed);
    }
    return found;
}

// Writes the part of a block that lies in `tile`. It returns false if a match reaches before its frame or has a
// distance of zero.
template <typename Cell> DEVICE bool fill_from_block(const Block& block, Cell* out, Span tile) {
    const Sequence* sequences = global<const Sequence>(block.sequences);
    u32 at = max(tile.start, block.start);
    u32 end = min(tile.end, block.start + block.size);
    u32 next = 0;
    if (at > block.start) {
        next = count_leading(block.count, [&](u32 i) { return block.start + sequences[i].end <= at; });
    }
    for (; at < end; next += LANES) {
        Sequence s = {block.size, block.size, 0, 0};
        if (next + lane() < block.count) s = sequences[next + lane()];
        s = {s.end + block.start, s.match_start + block.start, s.to_literal - block.start, block.repeats.resolve(s.distance)};
        // A distance of zero wraps round, and fails too.
        if (lanes_where(s.match_start < s.end && s.distance - 1 >= s.match_start - block.frame_start)) return false;
        u32 stop = min(end, from_lane(s.end, LANES - 1));
        expand(global<const u8>(block.literals), out, tile.start, at, stop, s);
        at = stop;
    }
    return true;
}

template <typename Cell> DEVICE bool fill(const Job& job, Cell* out, Span tile) {
    const Block* blocks = global<const Block>(job.blocks);
    u32 count = job.block_count;
    u32 first = count_leading(count, [&](u32 i) { return blocks[i].start + blocks[i].size <= tile.start; });
    for (u32 i = first; i < count && blocks[i].start < tile.end; i++) {
        Block block = blocks[i];
        if (!fill_from_block(block, out, tile)) return false;
    }
    return true;
}

// Each warp fills one tile. A stream that is a single tile gets its final bytes at once.
KERNEL fill_tiles(Work work) {
    if (warp() >= work.tile_count) return;
    Tile tile = work.tile(warp());
    const Job& job = work.job(tile.job);
    if (!work.is_live(job)) return;
    Span span = span_of(job, tile.index);
    bool filled = job.words ? fill(job, global<u32>(job.words), span) : fill(job, global<u8>(job.stream.target), span);
    if (!filled) refuse(work.status(job), MALFORMED);
}

// Each warp resolves the words of one part of a tile. `finished` has a flag for each of the `parts`, which round 0
// initialises.
//
// Other warps change the words that this one follows, but each value that a word ever has leads to the same byte.
KERNEL chase_words(Work work, u32 parts, u8* finished, u32 round) {
    constexpr u32 PARTS = TILE_BYTES / PART_BYTES;
    if (warp() >= parts || (round > 0 && finished[warp()])) return;
    Tile tile = work.tile(warp() / PARTS);
    const Job& job = work.job(tile.job);
    u32 start = tile.index * TILE_BYTES + warp() % PARTS * PART_BYTES;
    u32 end = work.is_live(job) ? min(start + PART_BYTES, job.stream.target_size) : 0;
    volatile u32* words = global<u32>(job.words);
    u8* out = global<u8>(job.stream.target);

    u32 all_found = HAS_BYTE;
#pragma unroll 1
    for (u32 row = start; row < end; row += CHASES * LANES) {
        u32 before[CHASES], word[CHASES];
#pragma unroll
        for (u32 i = 0; i < CHASES; i++) {
            u32 at = row + i * LANES + lane();
            word[i] = before[i] = at < end ? words[at] : HAS_BYTE;
        }
#pragma unroll 1
        for (u32 hop = 0; hop < HOPS && lanes_where((word[0] & word[1] & word[2] & word[3]) < HAS_BYTE); hop++) {
#pragma unroll
            for (u32 i = 0; i < CHASES; i++) {
                if (word[i] < HAS_BYTE) word[i] = words[word[i]];
            }
        }
#pragma unroll
        for (u32 i = 0; i < CHASES; i++) {
            u32 at = row + i * LANES + lane();
            if (before[i] < HAS_BYTE) words[at] = word[i];
            if (at < end && word[i] >= HAS_BYTE) out[at] = word[i];
            all_found &= word[i];
        }
    }
    bool is_finished = lanes_where(all_found == 0) == 0;
    __syncwarp();
    if (lane() == 0) finished[warp()] = is_finished;
}
