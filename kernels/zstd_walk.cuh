// Lists the blocks of a Zstd stream from their headers alone: https://www.rfc-editor.org/rfc/rfc8878#section-3.1
#pragma once
#include "bits.cuh"
#include "job.cuh"

constexpr u32 ZSTD_MAGIC = 0xfd2fb528;
constexpr u32 SKIPPABLE_MAGIC = 0x184d2a50;
constexpr u32 MOST_BLOCK_BYTES = 128 << 10;
constexpr u32 NO_SIZE = ~0u;

// XXH64 cannot be split among warps, so a longer frame is faster on the CPU.
constexpr u32 MOST_CHECKED_BYTES = 1 << 20;

// The kind of decoding that a block's literals need.
enum Literals : u32 { READY, ONE_BYTE, ONE_STREAM, FOUR_STREAMS };

// The three tables of a block's sequences, in the order of their descriptions.
enum TableKind : u32 { LITERAL_LENGTHS, OFFSETS, MATCH_LENGTHS, TABLE_KINDS };
enum TableMode : u32 { PREDEFINED, ONE_SYMBOL, DESCRIBED, REPEATED };

DEVICE u32 table_mode(u32 modes, u32 kind) { return modes >> (6 - 2 * kind) & 3; }

// The offsets in the stream at which the current tables are described. Zero means that there is no such table yet.
struct TableSources {
    u32 huffman;
    // The offset of the compression modes byte in the latest block that did not repeat this table.
    u32 modes[TABLE_KINDS];
};

// What the later stages need to know about a Zstd block, in addition to its Block.
struct ZstdBlock {
    TableSources tables;
    Literals literals;
    u32 literal_count;
    // The literals section, after its header.
    u32 literals_at;
    u32 literals_end;
    // The offset of the compression modes byte, or zero if the block has no sequences.
    u32 modes_at;
    u32 end;
    u32 most_size;
    u32 starts_frame;
    // In a frame's last block, the size that the frame states.
    u32 frame_size;
    u32 unused[3];
};
static_assert(sizeof(ZstdBlock) == 64, "the host's layout");

DEVICE ZstdBlock* zstd_blocks(const Job& job) {
    return global<ZstdBlock>(job.blocks + (u64)job.most_blocks * sizeof(Block));
}

struct FrameHeader {
    u32 size;
    u32 most_block;
    bool has_checksum;
};

// Reads the header after a frame's magic number, and moves `at` past it. It returns 0 or a Refusal.
DEVICE u32 read_frame_header(Bytes in, u32& at, FrameHeader& frame) {
    u32 start = padded32(in, at);
    bool is_single_segment = start & 0x20;
    if (start & 0x08) return MALFORMED;
    if (start & 0x03) return DICTIONARY;
    at += is_single_segment ? 1 : 2;
    u32 size_flag = start >> 6 & 3;
    u32 size_bytes = size_flag ? 1 << size_flag : is_single_segment;
    u32 stated = padded32(in, at);
    if (size_bytes >= 4 && (stated == NO_SIZE || (size_bytes == 8 && padded32(in, at + 4) != 0))) return MALFORMED;
    frame.size = size_bytes == 0 ? NO_SIZE : size_bytes == 1 ? stated & 0xff : size_bytes == 2 ? (stated & 0xffff) + 256 : stated;
    at += size_bytes;

    u32 exponent = start >> 11 & 31;
    // libzstd takes windows of up to 2^31 bytes.
    if (!is_single_segment && exponent > 21) return MALFORMED;
    u32 window = is_single_segment ? frame.size : (8 + (start >> 8 & 7)) << (7 + min(exponent, 7));
    frame.most_block = min(window, MOST_BLOCK_BYTES);
    frame.has_checksum = start & 0x04;
    return 0;
}

// Reads the headers of both sections of a compressed block, which starts at `at` and ends where `in` does. It sets
// `count` to the number of sequences.
DEVICE bool read_sections(Bytes in, u32 at, ZstdBlock& block, u32& count) {
    u32 header = padded32(in, at);
    u32 type = header & 3;
    u32 format = header >> 2 & 3;
    u32 stored;
    if (type < 2) {
        block.literal_count = format == 1 ? header >> 4 & 0xfff : format == 3 ? header >> 4 & 0xfffff : header >> 3 & 31;
        block.literals_at = at + (format == 1 ? 2 : format == 3 ? 3 : 1);
        block.literals = type == 0 ? READY : ONE_BYTE;
        stored = type == 0 ? block.literal_count : 1;
    } else {
        u32 width = format < 2 ? 10 : 6 + 4 * format;
        block.literal_count = low_bits(header >> 4, width);
        block.literals_at = at + (2 * width + 4) / 8;
        block.literals = format == 0 ? ONE_STREAM : FOUR_STREAMS;
        stored = low_bits(__funnelshift_r(header, padded32(in, at + 4), 4 + width), width);
        if (type == 2) block.tables.huffman = block.literals_at;
        if (block.tables.huffman == 0 || block.literal_count < (format == 0 ? 1 : 6)) return false;
    }
    at = block.literals_end = block.literals_at + stored;
    if (block.literal_count > block.most_size || at >= in.size) return false;

    header = padded32(in, at);
    u32 first = header & 0xff;
    u32 count_bytes = first < 128 ? 1 : first < 255 ? 2 : 3;
    count = first < 128 ? first : first < 255 ? (first - 128) << 8 | (header >> 8 & 0xff) : (header >> 8 & 0xffff) + 0x7f00;
    at += count_bytes;
    if (count == 0) return at == in.size;
    u32 modes = header >> 8 * count_bytes & 0xff;
    block.modes_at = at;
#pragma unroll
    for (u32 kind = 0; kind < TABLE_KINDS; kind++) {
        if (table_mode(modes, kind) != REPEATED) block.tables.modes[kind] = at;
        if (block.tables.modes[kind] == 0) return false;
    }
    return at < in.size && (modes & 3) == 0 && 3 * count <= block.most_size;
}

// Walks through the frames and blocks of one stream. All lanes parse the same bytes, and the first lane stores the
// results.
struct ZstdWalk {
    Job& job;
    Bytes in;
    u32 at;
    u32 blocks;
    u32 area_used;

    // Reads a block into `own`, which holds what the block inherits from earlier ones, and stores it in the job. It
    // returns 0 or a Refusal.
    METHOD u32 read_block(ZstdBlock& own, u32 header) {
        enum Type : u32 { RAW, RUN, COMPRESSED };
        u32 type = header >> 1 & 3;
        u32 size = header >> 3;
        own.end = at + (type == RUN ? 1 : size);
        if (type > COMPRESSED || size > own.most_size || own.end > in.size) return MALFORMED;
        u32 literals_at = at;
        u32 count = 0;
        own.literals = READY;
        own.modes_at = 0;
        if (type == COMPRESSED) {
            if (!read_sections({in.data, own.end}, at, own, count)) return MALFORMED;
            literals_at = own.literals_at;
            size = own.literal_count;
        }
        at = own.end;

        // The literals after the last match are a sequence too.
        u32 sequence_bytes = (count + 1) * sizeof(Sequence);
        u32 literal_bytes = own.literals == READY ? 0 : (own.literal_count + 15) / 16 * 16;
        if (blocks == job.most_blocks || sequence_bytes + literal_bytes > job.area_size - area_used) return NO_ROOM;
        u64 sequences = job.area + area_used;
        u64 literals = own.literals == READY ? (u64)(in.data + literals_at) : sequences + sequence_bytes;
        if (lane() == 0) {
            global<Block>(job.blocks)[blocks] = {literals, sequences, count + 1, 0, size, 0, Repeats::unchanged()};
            zstd_blocks(job)[blocks] = own;
            if (count == 0) *global<Sequence>(sequences) = {size, type == RUN ? min(size, 1) : size, 0, 1};
        }
        area_used += sequence_bytes + literal_bytes;
        blocks++;
        return 0;
    }

    // Reads a frame after its magic number, and returns 0 or a Refusal.
    METHOD u32 read_frame() {
        FrameHeader frame;
        if (u32 refusal = read_frame_header(in, at, frame)) return refusal;
        if (frame.has_checksum && (blocks > 0 || job.stream.target_size > MOST_CHECKED_BYTES)) return LONG_CHECKSUM;
        ZstdBlock block = {};
        block.most_size = frame.most_block;
        block.starts_frame = true;
        for (bool is_last = false; !is_last; block.starts_frame = false) {
            u32 header = padded32(in, at) & 0xffffff;
            at += 3;
            is_last = header & 1;
            block.frame_size = is_last ? frame.size : NO_SIZE;
            if (u32 refusal = read_block(block, header)) return refusal;
        }
        if (!frame.has_checksum) return 0;
        if (lane() == 0) {
            job.check = XXH64;
            job.expected_sum = padded32(in, at);
        }
        at += 4;
        return at < in.size ? LONG_CHECKSUM : 0;
    }

    // Reads the whole stream, and returns 0 or a Refusal.
    METHOD u32 run() {
        for (u32 frames = 0; at < in.size; frames++) {
            if (frames == job.most_blocks) return NO_ROOM;
            u32 magic = padded32(in, at);
            at += 4;
            if (magic == ZSTD_MAGIC) {
                if (u32 refusal = read_frame()) return refusal;
            } else {
                u32 skipped = padded32(in, at);
                if ((magic & ~15u) != SKIPPABLE_MAGIC || skipped > in.size) return MALFORMED;
                at += 4 + skipped;
            }
        }
        if (at != in.size || blocks == 0) return MALFORMED;
        if (lane() == 0) {
            job.block_count = blocks;
            job.found = (u64)in.data;
        }
        return 0;
    }
};
