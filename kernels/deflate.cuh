// Walks a Deflate stream without writing its output: https://www.rfc-editor.org/rfc/rfc1951
//
// Deflate states no sizes, so nothing less tells a whole stream from one that is cut. All lanes follow the same
// path, and lane n tests whether the next code is n bits long.
#pragma once
#include "stream.cuh"

constexpr u32 LITERAL_CODES = 288;
constexpr u32 DISTANCE_CODES = 32;

// One warp's shared memory.
struct DeflateScratch {
    u16 symbols[LITERAL_CODES + DISTANCE_CODES];
    u8 lengths[LITERAL_CODES + DISTANCE_CODES];
};

// Reads zeros past the end; `consumed` then exceeds the size.
struct BitReader {
    Bytes in;
    u32 at;
    u64 bits;
    u32 held;

    // Makes at least 32 bits available.
    __device__ __forceinline__ void refill() {
        if (held >= 32) return;
        u32 word = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) word |= (at + i < in.size ? in.data[at + i] : 0) << 8 * i;
        bits |= (u64)word << held;
        held += 32;
        at += 4;
    }

    __device__ __forceinline__ u32 take(u32 count) {
        u32 value = (u32)bits & ((1u << count) - 1);
        bits >>= count;
        held -= count;
        return value;
    }

    __device__ __forceinline__ u32 consumed() const { return at - held / 8; }
};

// A canonical Huffman code. Lane n describes the codes of n bits, as 15-bit numbers aligned to the left.
struct Huffman {
    static constexpr u32 INVALID = 0xffff;
    static constexpr u32 FULL = 1 << 15;

    u16* symbols;
    u32 first_code;
    u32 end_code;
    u32 first_symbol;

    // Returns how much of the code space the lengths take: FULL if the code is complete.
    __device__ __forceinline__ u32 build(const u8* lengths, u32 count) {
        u32 own_length = lane() >= 1 && lane() <= 15 ? lane() : INVALID;
        u32 own = 0;
        __syncwarp();
#pragma unroll 1
        for (u32 symbol = 0; symbol < count; symbol++) own += lengths[symbol] == own_length;
        u32 space = own << ((15 - lane()) & 15);
        end_code = running_sum(space);
        first_code = end_code - space;
        first_symbol = running_sum(own) - own;
#pragma unroll 1
        for (u32 symbol = 0, slot = first_symbol; symbol < count; symbol++) {
            if (lengths[symbol] == own_length) symbols[slot++] = symbol;
        }
        __syncwarp();
        return from_lane(end_code, 15);
    }

    __device__ __forceinline__ u32 decode(BitReader& reader) const {
        u32 code = __brev((u32)reader.bits) >> 17;
        u32 long_enough = lanes_where(code < end_code);
        if (long_enough == 0) return INVALID;
        u32 length = __ffs(long_enough) - 1;
        reader.take(length);
        return symbols[from_lane(first_symbol + ((code - first_code) >> (15 - length)), length)];
    }
};

DEVICE void write_fixed_lengths(u8* lengths) {
    for (u32 i = lane(); i < LITERAL_CODES + DISTANCE_CODES; i += LANES) {
        lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < LITERAL_CODES ? 8 : 5;
    }
}

DEVICE bool read_dynamic_lengths(BitReader& reader, DeflateScratch& scratch, u32& literals, u32& distances) {
    literals = reader.take(5) + 257;
    distances = reader.take(5) + 1;
    u32 given = reader.take(4) + 4;
    if (literals > 286 || distances > 30) return false;
#pragma unroll 1
    for (u32 i = 0; i < 19; i++) {
        // The order is 16, 17, 18, 0, 8, 7, 9, 6, 10, ... 1, 15.
        u32 symbol = i < 3 ? 16 + i : i == 3 ? 0 : i % 2 ? 9 - i / 2 : 6 + i / 2;
        reader.refill();
        u32 length = i < given ? reader.take(3) : 0;
        if (lane() == 0) scratch.lengths[symbol] = length;
    }
    Huffman code = {scratch.symbols};
    if (code.build(scratch.lengths, 19) != Huffman::FULL) return false;

    u32 length = 0;
#pragma unroll 1
    for (u32 done = 0; done < literals + distances;) {
        reader.refill();
        u32 symbol = code.decode(reader);
        u32 repeat = 1;
        if (symbol < 16) {
            length = symbol;
        } else if (symbol == 16) {
            if (done == 0) return false;
            repeat = 3 + reader.take(2);
        } else {
            length = 0;
            repeat = symbol == 17 ? 3 + reader.take(3) : 11 + reader.take(7);
        }
        if (done + repeat > literals + distances) return false;
#pragma unroll 1
        for (u32 i = lane(); i < repeat; i += LANES) scratch.lengths[done + i] = length;
        done += repeat;
    }
    return true;
}

// Walks one compressed block, and adds its output to `written`.
DEVICE bool walk_block(BitReader& reader, DeflateScratch& scratch, bool fixed, u32& written, u32 size) {
    u32 literal_count = LITERAL_CODES, distance_count = DISTANCE_CODES;
    if (fixed) {
        write_fixed_lengths(scratch.lengths);
    } else if (!read_dynamic_lengths(reader, scratch, literal_count, distance_count)) {
        return false;
    }
    Huffman literals = {scratch.symbols}, distances = {scratch.symbols + LITERAL_CODES};
    if (literals.build(scratch.lengths, literal_count) != Huffman::FULL) return false;
    // A block may have no distance code, or a single one of one bit.
    u32 space = distances.build(scratch.lengths + literal_count, distance_count);
    bool single = space == Huffman::FULL / 2 && from_lane(distances.end_code, 1) == space;
    if (space != Huffman::FULL && space != 0 && !single) return false;

    while (written <= size) {
        reader.refill();
        u32 symbol = literals.decode(reader);
        if (symbol < 256) {
            written++;
            continue;
        }
        if (symbol == 256) return true;
        if (symbol > 285) return false;
        u32 code = symbol - 257;
        u32 extra = code < 8 || code == 28 ? 0 : code / 4 - 1;
        u32 length = (code < 8 ? code : code == 28 ? 255 : (4 + code % 4) << extra) + 3 + reader.take(extra);
        reader.refill();
        code = distances.decode(reader);
        if (code > 29) return false;
        extra = code < 4 ? 0 : code / 2 - 1;
        u32 distance = (code < 4 ? code : (2 + code % 2) << extra) + 1 + reader.take(extra);
        if (distance > written) return false;
        written += length;
    }
    return false;
}

// Whether `in` is one valid stream, with nothing after it, of exactly `size` bytes of output.
DEVICE bool is_whole_deflate(Bytes in, u32 size, DeflateScratch& scratch) {
    BitReader reader = {in, 0, 0, 0};
    u32 written = 0;
    for (;;) {
        reader.refill();
        bool last = reader.take(1);
        u32 type = reader.take(2);
        if (type == 0) {
            u32 at = reader.consumed();
            if (at + 4 > in.size) return false;
            u32 length = little_endian16(in.data + at);
            if ((length ^ little_endian16(in.data + at + 2)) != 0xffff) return false;
            written += length;
            reader = {in, at + 4 + length, 0, 0};
        } else if (type == 3 || !walk_block(reader, scratch, type == 1, written, size)) {
            return false;
        }
        if (written > size || reader.consumed() > in.size) return false;
        if (last) return written == size && reader.consumed() == in.size;
    }
}
