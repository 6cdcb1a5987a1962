// Parses Zstd streams (RFC 8878) into the blocks of sequences that tiles.cu executes. All the blocks of a frame are
// decoded at once. The kernels are safe on any input, and accept no stream that libzstd refuses.
#include "zstd_literals.cuh"
#include "zstd_sequences.cuh"

// Each warp lists the blocks of one stream, and notes for each repeated table which earlier block describes it.
KERNEL zstd_walk(Work work) {
    parse_job(work, [](Job& job, Bytes in) { return ZstdWalk{job, in, 0, 0, 0}.run(); });
}

// Decodes the blocks' entropy-coded data. There are two warps for each tile, one for sequences and one for literals,
// and the tiles of a stream divide its blocks among them.
KERNEL zstd_entropy(Work work) {
    union Scratch {
        SequencesScratch sequences;
        LiteralsScratch literals;
    };
    __shared__ Scratch all_scratch[WARPS];
    Scratch& scratch = all_scratch[threadIdx.x / LANES];
    if (warp() >= 2 * work.tile_count) return;
    // The sequences take longest, so their warps start first.
    bool takes_sequences = warp() < work.tile_count;
    Tile tile = work.tile(takes_sequences ? warp() : warp() - work.tile_count);
    const Job& job = work.job(tile.job);
    if (tile.index >= job.block_count || !work.is_live(job)) return;

    const u8* stream = global<const u8>(job.found);
    for (u32 i = tile.index; i < job.block_count; i += job.tiles) {
        Block& block = global<Block>(job.blocks)[i];
        const ZstdBlock& own = zstd_blocks(job)[i];
        bool decoded = takes_sequences
                           ? own.modes_at == 0 || decode_sequences(stream, own, block, scratch.sequences)
                           : own.literals == READY || decode_literals(stream, own, global<u8>(block.literals), scratch.literals);
        if (!decoded) return refuse(work.status(job), MALFORMED);
        __syncwarp();
    }
}

// Returns the greatest `value` of this lane and those below it.
DEVICE u32 running_max(u32 value) {
#pragma unroll
    for (u32 step = 1; step < LANES; step *= 2) value = max(value, __shfl_up_sync(ALL_LANES, value, step));
    return value;
}

// Each warp gives the blocks of one stream their output positions and their initial repeat offsets, and checks the
// sizes.
KERNEL zstd_scan(Work work) {
    if (warp() >= work.job_count) return;
    const Job& job = work.job(warp());
    if (!work.is_live(job)) return;
    const Repeats initial = {1, 4, 8};
    Repeats repeats = initial;
    u32 written = 0;
    u32 latest_frame = 0;
    for (u32 first = 0; first < job.block_count; first += LANES) {
        bool is_used = first + lane() < job.block_count;
        u32 index = is_used ? first + lane() : 0;
        Block& block = global<Block>(job.blocks)[index];
        const ZstdBlock& own = zstd_blocks(job)[index];
        bool starts_frame = is_used && own.starts_frame;
        u32 frame_size = is_used ? own.frame_size : NO_SIZE;
        u32 size = is_used ? block.size : 0;
        Repeats effect = Repeats::unchanged();
        if (is_used) effect = block.repeats;

        u32 end = written + running_sum(size);
        u32 frame_start = running_max(starts_frame ? end - size : latest_frame);
        Repeats after = running_effect(repeats, starts_frame ? initial.then(effect) : effect);
        Repeats before = from_lane(after, (lane() - 1) % LANES);
        if (lanes_where(end > job.stream.target_size || (frame_size != NO_SIZE && end - frame_start != frame_size))) {
            return refuse(work.status(job), MALFORMED);
        }
        if (is_used) {
            block.start = end - size;
            block.frame_start = frame_start;
            block.repeats = starts_frame ? initial : lane() == 0 ? repeats : before;
        }
        repeats = from_lane(after, LANES - 1);
        written = from_lane(end, LANES - 1);
        latest_frame = from_lane(frame_start, LANES - 1);
    }
    if (written != job.stream.target_size) refuse(work.status(job), MALFORMED);
}
