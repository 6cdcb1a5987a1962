// Checks streams before and after nvCOMP, whose behaviour on a bad stream is undefined. nvCOMP gets only streams whose
// CRC32C has been verified. One kernel checks each stream's framing and fills nvCOMP's tables. The other checks the
// statuses that nvCOMP reports, and the checksums of the decoded bytes.
#include "checksum.cuh"
#include "deflate_wrapper.cuh"

enum Format : u32 { ZSTD = 0, ZLIB = 1, GZIP = 2, LZ4 = 3 };

// The bytes that are set aside for the output of a stand-in stream.
constexpr u32 SPARE_BYTES = 16;
// The largest alignment that nvCOMP may ask of an input.
constexpr u32 MOST_ALIGNMENT = 16;

// The arguments of one call of nvCOMP. Every address except `stand_in` points to an array with an entry for each
// stream.
struct Batch {
    u64 streams;
    // Room for aligned copies of each container's streams, which is used for those that lack the alignment that nvCOMP
    // needs.
    u64 aligned_copies;
    u64 sources;
    u64 source_sizes;
    u64 targets;
    u64 target_sizes;
    u64 decoded_sizes;
    u64 statuses;
    // The checksum that each stream's trailer promises.
    u64 checksums;
    // The size of a batch is fixed before any stream is inspected. So in place of a stream that it must not see, nvCOMP
    // decodes a small valid stand-in into that stream's spare bytes.
    u64 spares;
    u64 stand_in;
    u32 stand_in_size;
    u32 count;
    Format format;
    u32 alignment;
};
static_assert(sizeof(Batch) == 104, "the host's layout");

// Whether the input is exactly one frame that states its size and has neither a dictionary nor a checksum. nvCOMP
// documents no other kind. https://www.rfc-editor.org/rfc/rfc8878#section-3.1.1
DEVICE bool is_plain_zstd_frame(Bytes in, u32 size) {
    constexpr u32 MAX_BLOCK = 128 << 10;
    if (in.size < 9 || little_endian32(in.data) != 0xfd2fb528) return false;
    u32 descriptor = in.data[4];
    bool single_segment = descriptor & 0x20;
    u32 size_bytes = descriptor >> 6 ? 1 << (descriptor >> 6) : single_segment;
    u32 at = single_segment ? 5 : 6;
    if ((descriptor & 0x0f) != 0 || size_bytes == 0 || at + size_bytes > in.size) return false;
    // libzstd takes windows of up to 2^31 bytes.
    if (!single_segment && in.data[5] >> 3 > 20) return false;
    u64 stated = size_bytes == 2 ? 256 : 0;
#pragma unroll 1
    for (u32 i = 0; i < size_bytes; i++) stated += (u64)in.data[at++] << 8 * i;
    if (stated != size) return false;

    u64 least = 0, most = 0;
    for (;;) {
        if (at + 3 > in.size) return false;
        u32 header = little_endian16(in.data + at) | in.data[at + 2] << 16;
        u32 type = header >> 1 & 3, block = header >> 3;
        bool repeated = type == 1, compressed = type == 2;
        if (type == 3 || block > MAX_BLOCK || (compressed && block < 2)) return false;
        at += 3 + (repeated ? 1 : block);
        least += compressed ? 0 : block;
        most += compressed ? MAX_BLOCK : block;
        if (header & 1) return at == in.size && least <= size && size <= most;
    }
}

// Returns whether the stream is safe to give to nvCOMP, and narrows `in` to the part that nvCOMP takes.
DEVICE bool is_well_framed(Format format, const Stream& stream, Bytes& in, u32& checksum) {
    // nvCOMP's own LZ4 kernel is safe on any input.
    if (format == LZ4) return true;
    if (format == ZSTD) return is_plain_zstd_frame(in, stream.target_size);
    if (format == ZLIB) return open_zlib(in, in, checksum);
    // nvCOMP does not document a gzip header's optional fields.
    Bytes deflate;
    return open_gzip(in, stream.target_size, deflate, checksum) && in.data[3] == 0;
}

// Each warp checks one stream, and enters either it or the stand-in in nvCOMP's tables.
KERNEL frame_streams(Batch batch, PieceStatus* pieces) {
    u32 index = warp();
    if (index >= batch.count) return;
    Stream stream = global<const Stream>(batch.streams)[index];
    PieceStatus* status = pieces + stream.piece;
    Bytes in;
    u32 checksum = 0;
    Found found = open_stream(stream, status, in);
    if (found == COMPRESSED && !is_well_framed(batch.format, stream, in, checksum)) found = DAMAGED;
    if (found == DAMAGED) refuse(status, MALFORMED);

    bool taken = found == COMPRESSED;
    u64 source = taken ? (u64)in.data : batch.stand_in;
    if (source & (batch.alignment - 1)) {
        u64 offset = source - stream.source + stream.position * MOST_ALIGNMENT;
        source = global<const u64>(batch.aligned_copies)[index] + offset / MOST_ALIGNMENT * MOST_ALIGNMENT;
        copy(global<u8>(source), in.data, in.size);
    }
    if (lane() != 0) return;
    global<u64>(batch.sources)[index] = source;
    global<u64>(batch.source_sizes)[index] = taken ? in.size : batch.stand_in_size;
    global<u64>(batch.targets)[index] = taken ? stream.target : batch.spares + (u64)index * SPARE_BYTES;
    // A stand-in decodes to one byte, so it is within every size that nvCOMP's scratch was asked for.
    global<u64>(batch.target_sizes)[index] = taken ? stream.target_size : 1;
    global<u32>(batch.checksums)[index] = checksum;
}

// Each warp checks what nvCOMP has made of one stream.
KERNEL verify_streams(Batch batch, PieceStatus* pieces, const CrcTables* crc32) {
    u32 index = warp();
    if (index >= batch.count || global<const u64>(batch.sources)[index] == batch.stand_in) return;
    Stream stream = global<const Stream>(batch.streams)[index];
    const u8* decoded = global<const u8>(stream.target);
    u32 size = stream.target_size, checksum = global<const u32>(batch.checksums)[index];
    bool good = global<const u32>(batch.statuses)[index] == 0 && global<const u64>(batch.decoded_sizes)[index] == size;
    if (good && batch.format == ZLIB) good = adler32(adler_sums(decoded, size, 0), size) == checksum;
    if (good && batch.format == GZIP) good = ~crc(~0u, decoded, size, crc32) == checksum;
    if (!good) refuse(pieces + stream.piece, MALFORMED);
}
