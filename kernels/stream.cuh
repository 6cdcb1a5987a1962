// Describes a compressed stream as the host lists it, and the status of the piece that it belongs to. src/gpu/stream.rs
// holds the host's copies of these declarations.
#pragma once
#include "warp.cuh"

// The framing around a stream.
enum Container : u32 {
    BARE = 0,
    // numcodecs' LZ4: the decoded size in four bytes, then the stream.
    SIZED = 1,
    // A Blosc block: streams one after the other, each behind its size in four bytes.
    BLOSC_BLOCK = 2,
};

struct Stream {
    // The address of the container. If cuFile has read it, the host never sees its bytes, so the kernels parse it.
    u64 source;
    u64 target;
    u32 source_size;
    u32 target_size;
    // The index of its piece's PieceStatus.
    u32 piece;
    Container container;
    // How many streams of the container come before this one.
    u32 position;
    u32 unused;
};
static_assert(sizeof(Stream) == 40, "the host's layout");

// The outcome of decoding one piece. The piece is good if the first two fields are zero. The CPU decodes any other
// piece again, and finds either its values or its error.
struct PieceStatus {
    // The CRC32C of the stored bytes, XORed with the expected one.
    u32 checksum;
    // The Refusal bits that the piece's streams have set.
    u32 refused;
    // Nonzero if the piece holds a time that 64 bits of nanoseconds cannot express.
    u32 out_of_range;
};

// The reasons for which a kernel leaves a piece to the CPU.
enum Refusal : u32 {
    // The stream is damaged, or has a form that the kernels do not decode.
    MALFORMED = 1,
    WRONG_CHECKSUM = 2,
    DICTIONARY = 4,
    // The stream has a Zstd checksum of a long frame, or of one frame among several.
    LONG_CHECKSUM = 8,
    // The stream has more blocks or sequences than its scratch memory holds.
    NO_ROOM = 16,
};

DEVICE void refuse(PieceStatus* status, u32 refusal) {
    if (lane() == 0) atomicOr(&status->refused, refusal);
}

struct Bytes {
    const u8* data;
    u32 size;
};

enum Found { DAMAGED, STORED, COMPRESSED };

// Finds a stream's bytes in its container. A stream that Blosc has stored uncompressed is copied to its target here.
DEVICE Found open_stream(const Stream& stream, const PieceStatus* status, Bytes& bytes) {
    bytes = {global<const u8>(stream.source), stream.source_size};
    if (status->checksum != 0) return DAMAGED;
    if (stream.container == SIZED) {
        if (bytes.size < 4 || little_endian32(bytes.data) != stream.target_size) return DAMAGED;
        bytes = {bytes.data + 4, bytes.size - 4};
    } else if (stream.container == BLOSC_BLOCK) {
        u32 at = 0, size = 0;
#pragma unroll 1
        for (u32 position = 0; position <= stream.position; position++) {
            at += size + 4;
            if (at > bytes.size) return DAMAGED;
            size = little_endian32(bytes.data + at - 4);
            if (size > bytes.size - at) return DAMAGED;
        }
        bytes = {bytes.data + at, size};
        if (bytes.size == stream.target_size) {
            copy(global<u8>(stream.target), bytes.data, bytes.size);
            return STORED;
        }
    }
    return bytes.size == 0 ? DAMAGED : COMPRESSED;
}
