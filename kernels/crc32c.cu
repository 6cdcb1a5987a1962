// Verifies the checksums of the crc32c codec. A CRC is linear, so a large chunk is cut into segments. One warp takes
// each segment, and XORs its result into the piece's status.
#include "checksum.cuh"
#include "stream.cuh"

struct Segment {
    u64 source;
    u32 size;
    u32 piece;
    // The register before the segment: all ones in a chunk's first, else zero.
    u32 initial;
    // x^(8 * the chunk's bytes after the segment).
    u32 to_chunk_end;
    // The CRC's residue (the register after any message and its own checksum) in one segment of each chunk, and zero in
    // the others.
    u32 residue;
    u32 unused;
};
static_assert(sizeof(Segment) == 32, "the host's layout");

KERNEL check_crc32c(const Segment* segments, u32 count, PieceStatus* pieces, const CrcTables* tables) {
    if (warp() >= count) return;
    Segment segment = segments[warp()];
    u32 state = crc(segment.initial, global<const u8>(segment.source), segment.size, tables);
    u32 part = crc_multiply(segment.to_chunk_end, state, tables->polynomial) ^ segment.residue;
    if (lane() == 0) atomicXor(&pieces[segment.piece].checksum, part);
}
