// Reads compressed bytes as little-endian words and bits. Bytes outside the input read as zero, and are never loaded.
#pragma once
#include "stream.cuh"

DEVICE u32 low_bits(u32 value, u32 count) { return value & ((1u << count) - 1); }

// Returns the index of the highest bit that is set.
DEVICE u32 highest_bit(u32 value) { return 31 - __clz(value); }

// Extracts `count` bits, starting at bit `first`. Only the low bytes of `first` and `count` are used.
DEVICE u32 bit_field(u32 value, u32 first, u32 count) {
    u32 field;
    asm("bfe.u32 %0, %1, %2, %3;" : "=r"(field) : "r"(value), "r"(first), "r"(count));
    return field;
}

// Returns the four bytes that start at `at`, padded with zeros past the end of the input.
DEVICE u32 padded32(Bytes in, u32 at) {
    u32 word = 0;
#pragma unroll
    for (u32 i = 0; i < 4; i++) word |= (at + i < in.size ? in.data[at + i] : 0) << 8 * i;
    return word;
}

// Returns the 32 bits that start at bit `position` of an array of words. The next word is always loaded too.
DEVICE u32 bits_at(const u32* words, u32 position) {
    return __funnelshift_r(words[position / 32], words[position / 32 + 1], position);
}

// A view of bytes as the aligned words that contain them. Positions count from the first of those words, and may be
// negative.
struct Words {
    const u8* aligned;
    i32 first_byte;
    i32 end_byte;

    METHOD Words(const u8* data, u32 size) {
        first_byte = (u64)data & 3;
        aligned = data - first_byte;
        end_byte = first_byte + size;
    }

    METHOD u32 operator[](i32 index) const {
        i32 at = 4 * index;
        if (at >= first_byte && at + 4 <= end_byte) return *reinterpret_cast<const u32*>(aligned + at);
        u32 word = 0;
#pragma unroll 1
        for (i32 i = max(at, first_byte); i < min(at + 4, end_byte); i++) word |= aligned[i] << 8 * (i - at);
        return word;
    }

    METHOD i32 first_bit() const { return 8 * first_byte; }

    // Returns the position of the highest set bit of the last byte, below which a backward stream starts. It returns -1
    // if there is no such bit.
    METHOD i32 marker_bit() const {
        u32 last = end_byte > first_byte ? aligned[end_byte - 1] : 0;
        return last == 0 ? -1 : 8 * (end_byte - 1) + (i32)highest_bit(last);
    }
};

// A window of 128 bytes, of which each lane holds one word. All lanes parse it in step.
struct WarpBits {
    u32 word;

    METHOD WarpBits(Bytes in, u32 at) : word(padded32(in, at + 4 * lane())) {}

    // Returns the 32 bits that start at `position`. Bits outside the window are unspecified.
    METHOD u32 at(u32 position) const {
        return __funnelshift_r(from_lane(word, position / 32 % LANES), from_lane(word, (position / 32 + 1) % LANES), position);
    }
};
