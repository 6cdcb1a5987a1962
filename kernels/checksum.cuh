// Computes checksums with a whole warp: any reflected 32-bit CRC, and Adler-32.
#pragma once
#include "warp.cuh"

// Constants of one CRC polynomial, from src/gpu/crc.rs. Bit 31 of a word is the coefficient of x^0.
struct CrcTables {
    // row[d][v] is (v << 5d) * x^1024: what five bits of the state become 128 bytes later. A lane holds one entry of
    // each table, so a look-up is a shuffle.
    u32 row[7][LANES];
    // x^(32 * (32 - lane)): the factor that moves a lane's word to the end of its row.
    u32 to_row_end[LANES];
    // x^(8 * 2^lane): what 2^lane bytes more do to the state.
    u32 skips[LANES];
    u32 polynomial;
};

DEVICE u32 times_x(u32 value, u32 polynomial) { return value >> 1 ^ (value & 1 ? polynomial : 0); }

// Multiplies two polynomials modulo `polynomial`. Each lane passes its own operands.
DEVICE u32 crc_multiply(u32 a, u32 b, u32 polynomial) {
    u32 product = 0;
#pragma unroll 1
    for (; a != 0; a <<= 1) {
        if (a >> 31) product ^= b;
        b = times_x(b, polynomial);
    }
    return product;
}

DEVICE u32 crc_bytes(u32 state, const u8* data, u32 size, u32 polynomial) {
#pragma unroll 1
    for (u32 i = 0; i < size; i++) {
        state ^= data[i];
#pragma unroll
        for (u32 bit = 0; bit < 8; bit++) state = times_x(state, polynomial);
    }
    return state;
}

// Returns the CRC register after `data`, without the initial and final inversions.
DEVICE u32 crc(u32 state, const u8* data, u32 size, const CrcTables* tables) {
    u32 polynomial = tables->polynomial;
    u32 head = min(size, -(u32)(u64)data & 3);
    i32 count = (size - head) / 4;
    state = crc_bytes(state, data, head, polynomial);
    if (count > 0) {
        u32 row[7];
#pragma unroll
        for (u32 digit = 0; digit < 7; digit++) row[digit] = tables->row[digit][lane()];
        // Leading zeros do not change the sum, so the first row is the one that may be short.
        const u32* words = reinterpret_cast<const u32*>(data + head);
        i32 i = (i32)lane() - (-count & 31);
        u32 sum = i < 0 ? 0 : words[i] ^ (i == 0 ? state : 0);
#pragma unroll 2
        for (i32 rows = (count - 1) / 32; rows > 0; rows--) {
            i += LANES;
            u32 next = words[i];
#pragma unroll
            for (u32 digit = 0; digit < 7; digit++) next ^= from_lane(row[digit], sum >> 5 * digit & 31);
            sum = next;
        }
        state = crc_multiply(tables->to_row_end[lane()], sum, polynomial);
#pragma unroll
        for (u32 step = 1; step < LANES; step *= 2) state ^= __shfl_xor_sync(ALL_LANES, state, step);
    }
    u32 done = head + 4 * count;
    return crc_bytes(state, data + done, size - done, polynomial);
}

// Returns the CRC register that `state` becomes after `bytes` zero bytes.
DEVICE u32 crc_skip(u32 state, u32 bytes, const CrcTables* tables) {
    constexpr u32 ONE = 1u << 31;
    u32 factor = bytes >> lane() & 1 ? tables->skips[lane()] : ONE;
#pragma unroll 1
    for (u32 step = 1; step < LANES; step *= 2) {
        factor = crc_multiply(factor, __shfl_xor_sync(ALL_LANES, factor, step), tables->polynomial);
    }
    return crc_multiply(factor, state, tables->polynomial);
}

// https://www.rfc-editor.org/rfc/rfc1950#section-8.2
constexpr u32 ADLER_MODULUS = 65521;

// Adler-32's two sums: of the bytes, and of each byte times its distance from the end of the stream.
struct AdlerSums {
    u32 plain, weighted;
};

// Returns both sums of `data`, which has `following` bytes after it in the stream. A lane's sums fit 64 bits for
// streams under 2^29 bytes.
DEVICE AdlerSums adler_sums(const u8* data, u32 size, u32 following) {
    u64 plain = 0, weighted = 0;
#pragma unroll 4
    for (u32 i = lane(); i < size; i += LANES) {
        u32 byte = data[i];
        plain += byte;
        weighted += (u64)(following + size - i) * byte;
    }
    return {from_lane(running_sum(plain % ADLER_MODULUS), LANES - 1) % ADLER_MODULUS,
            from_lane(running_sum(weighted % ADLER_MODULUS), LANES - 1) % ADLER_MODULUS};
}

// The checksum of a stream of `size` bytes, from the totals of its parts' sums.
DEVICE u32 adler32(AdlerSums sums, u32 size) {
    return (sums.weighted % ADLER_MODULUS + size) % ADLER_MODULUS << 16 | (sums.plain + 1) % ADLER_MODULUS;
}
