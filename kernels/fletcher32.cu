// Verifies HDF5's Fletcher-32 checksum, which follows the bytes that it covers. src/gpu/fletcher32.rs launches it.
//
// The checksum is two sums of big-endian 16-bit words, modulo 65535: a plain one, and one that weighs each word by its
// distance from the end. Both are linear, so a warp sums each segment of a chunk, and a second launch compares.
#include "stream.cuh"
#include "unshuffle.cuh"

constexpr u32 SEGMENT_BYTES = 32 << 10;

// The bytes that one checksum covers. The piece holds them and then the checksum, and both may be shuffled.
struct Covered {
    Piece piece;
    u32 size;
    // The totals of the segments' sums, which start as zero.
    u32 plain, weighted;
    u32 unused;
};
static_assert(sizeof(Covered) == 40, "the host's layout");

struct Segment {
    // The index of the segment's Covered.
    u32 covered;
    u32 start;
};

// Reduces a sum as ones' complement addition does: only zero gives zero, and other multiples of 65535 give 65535.
DEVICE u32 reduce(u64 sum) { return sum == 0 ? 0 : (sum - 1) % 65535 + 1; }

// Each warp adds the sums of one segment to its totals. A lane's sums fit 64 bits for chunks under 2^29 bytes.
KERNEL sum_fletcher32(const Segment* segments, u32 count, Covered* all, const PieceStatus* pieces) {
    if (warp() >= count) return;
    Segment segment = segments[warp()];
    Covered& covered = all[segment.covered];
    Piece piece = covered.piece;
    u32 size = covered.size;
    // A decoder that has refused the piece has left its bytes undefined.
    if (pieces[piece.status].refused != 0) return;
    u64 plain = 0, weighted = 0;
#pragma unroll 4
    for (u32 at = segment.start + lane(); at < min(size, segment.start + SEGMENT_BYTES); at += LANES) {
        u32 value = byte_at(piece, at) << (at % 2 ? 0 : 8);
        plain += value;
        weighted += (u64)((size + 1) / 2 - at / 2) * value;
    }
    u32 warp_plain = reduce(running_sum(reduce(plain)));
    u32 warp_weighted = reduce(running_sum(reduce(weighted)));
    if (lane() != LANES - 1) return;
    atomicAdd(&covered.plain, warp_plain);
    atomicAdd(&covered.weighted, warp_weighted);
}

// The first lane of each warp compares one pair of totals with the stored checksum.
KERNEL check_fletcher32(const Covered* all, u32 count, PieceStatus* pieces) {
    if (warp() >= count || lane() != 0) return;
    Covered covered = all[warp()];
    PieceStatus* status = pieces + covered.piece.status;
    if (status->refused != 0) return;
    u32 sum = reduce(covered.weighted) << 16 | reduce(covered.plain);
    if (sum != load_one(covered.piece, covered.size, 4)) refuse(status, WRONG_CHECKSUM);
}
