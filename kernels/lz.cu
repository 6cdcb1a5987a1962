// Decodes LZ4 and BloscLZ with one warp for each stream. The decoders are safe on any input, and accept no stream that
// liblz4 or c-blosc refuses.
//
// Numeric data has short sequences: three bytes in and six out is common. A warp that took them one at a time would
// leave most lanes idle, and wait for memory once for each sequence. So each lane parses the sequence that would start
// at its own byte of a 32-byte window, and pointer jumping finds the true ones. Their output is written 32 bytes at a
// time, one byte by each lane. If streams are few and long, the warp only lists the sequences, and tiles.cu executes
// them.
#include "job.cuh"
#include "lz_list.cuh"

// A stream that decodes to this many times its size is a few long runs, as a constant byte plane is. One warp writes
// those with less work than tiles take, if they are no longer than this.
constexpr u32 RUNS_RATIO = 200;
constexpr u32 MOST_RUNS_BYTES = 512 << 10;

// Returns the mask of the lanes that are reached from lane 0, where each lane points to the lane `next`, or to itself
// at the end. A sequence takes at least two bytes, so four rounds of pointer jumping reach them all.
DEVICE u32 chain(u32 next) {
    u32 reached = 1u << lane();
#pragma unroll
    for (u32 round = 0; round < 4; round++) {
        reached |= from_lane(reached, next);
        next = from_lane(next, next);
    }
    return from_lane(reached, 0);
}

// Writes one sequence of any length at `out`.
DEVICE void expand_long(const u8* in, u8* out, const Parsed& s) {
    copy(out, in + s.literals_at, s.literals);
    __syncwarp();
    // A match may overlap its own output. Each copy doubles the pattern that the next one may take.
    u8* match = out + s.literals;
#pragma unroll 1
    for (u32 done = 0, size; done < s.match; done += size) {
        size = min(s.match - done, s.distance + done);
        copy(match + done, match - s.distance, size);
        __syncwarp();
    }
}

// Decodes `in`, and returns whether it makes exactly the `size` bytes of `out`. Each iteration consumes input, so the
// loop ends.
template <typename Format> DEVICE bool decode(Bytes in, u8* out, u32 size) {
    u32 read = 0, written = 0;
    while (read < in.size) {
        Parsed s = {};
        bool is_short = Format::parse_short(in, read + lane(), s);
        u32 next = s.next - read;
        u32 taken = chain(is_short && next < LANES ? next : lane()) & lanes_where(is_short);
        if (taken) {
            bool mine = taken >> lane() & 1;
            u32 end = written + running_sum(mine ? s.literals + s.match : 0);
            read = from_lane(s.next, 31 - __clz(taken));
            u32 stop = from_lane(end, LANES - 1);
            if (lanes_where(mine && !fits<Format>(s, end, size))) return false;
            expand(in.data, out, 0, written, stop, placed(s, end));
            written = stop;
        } else {
            if (!Format::template parse<WarpLengths>(in, read, s)) return false;
            u32 end = written + s.literals + s.match;
            if (!fits<Format>(s, end, size)) return false;
            expand_long(in.data, out + written, s);
            read = s.next;
            written = end;
        }
    }
    return written == size;
}

template <typename Format> DEVICE void decode_streams(const Stream* streams, u32 count, PieceStatus* pieces) {
    if (warp() >= count) return;
    Stream stream = streams[warp()];
    PieceStatus* status = pieces + stream.piece;
    Bytes in;
    Found found = open_stream(stream, status, in);
    if (found == STORED) return;
    if (found == DAMAGED || !decode<Format>(in, global<u8>(stream.target), stream.target_size)) refuse(status, MALFORMED);
}

template <typename Format> DEVICE void list_streams(const Work& work, ListScratch& scratch) {
    parse_job(work, [&](Job& job, Bytes in) -> u32 {
        u32 size = job.stream.target_size;
        if (size <= MOST_RUNS_BYTES && in.size <= size / RUNS_RATIO) {
            return decode<Format>(in, global<u8>(job.stream.target), size) ? 0 : MALFORMED;
        }
        Lister<Format> lister = {in, size, global<Sequence>(job.area), job.area_size / (u32)sizeof(Sequence), scratch};
        if (u32 refusal = lister.run()) return refusal;
        set_only_block(job, in.data, lister.count);
        return 0;
    });
}

KERNEL decode_lz4(const Stream* streams, u32 count, PieceStatus* pieces) {
    decode_streams<Lz4>(streams, count, pieces);
}

KERNEL decode_blosclz(const Stream* streams, u32 count, PieceStatus* pieces) {
    decode_streams<BloscLz>(streams, count, pieces);
}

KERNEL parse_lz4(Work work) {
    __shared__ ListScratch scratch[WARPS];
    list_streams<Lz4>(work, scratch[threadIdx.x / LANES]);
}

KERNEL parse_blosclz(Work work) {
    __shared__ ListScratch scratch[WARPS];
    list_streams<BloscLz>(work, scratch[threadIdx.x / LANES]);
}
