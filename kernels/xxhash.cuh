// XXH64 with seed 0, which a Zstd frame may carry: https://github.com/Cyan4973/xxHash/blob/dev/doc/xxhash_spec.md
#pragma once
#include "warp.cuh"

constexpr u64 PRIME_1 = 0x9e3779b185ebca87;
constexpr u64 PRIME_2 = 0xc2b2ae3d27d4eb4f;
constexpr u64 PRIME_3 = 0x165667b19e3779f9;
constexpr u64 PRIME_4 = 0x85ebca77c2b2ae63;
constexpr u64 PRIME_5 = 0x27d4eb2f165667c5;

DEVICE u64 rotate_left(u64 value, u32 count) { return value << count | value >> (64 - count); }

DEVICE u64 little_endian64(const u8* bytes) { return little_endian32(bytes) | (u64)little_endian32(bytes + 4) << 32; }

DEVICE u64 xxh_round(u64 accumulator, u64 input) { return rotate_left(accumulator + input * PRIME_2, 31) * PRIME_1; }

// Returns the hash state after all whole stripes of 32 bytes. The warp loads eight stripes at a time, and lane n keeps
// accumulator n % 4.
DEVICE u64 xxh_stripes(const u8* data, u32 stripes) {
    u32 own = lane() % 4;
    u64 accumulator = own == 0 ? PRIME_1 + PRIME_2 : own == 1 ? PRIME_2 : own == 2 ? 0 : 0 - PRIME_1;
#pragma unroll 1
    for (u32 first = 0; first < stripes; first += 8) {
        u64 input = first + lane() / 4 < stripes ? little_endian64(data + 32 * first + 8 * lane()) : 0;
#pragma unroll 1
        for (u32 i = 0; i < min(8, stripes - first); i++) {
            accumulator = xxh_round(accumulator, __shfl_sync(ALL_LANES, input, 4 * i + own));
        }
    }
    u64 all[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) all[i] = __shfl_sync(ALL_LANES, accumulator, i);
    u64 hash = rotate_left(all[0], 1) + rotate_left(all[1], 7) + rotate_left(all[2], 12) + rotate_left(all[3], 18);
#pragma unroll
    for (u32 i = 0; i < 4; i++) hash = (hash ^ xxh_round(0, all[i])) * PRIME_1 + PRIME_4;
    return hash;
}

DEVICE u64 xxh64(const u8* data, u32 size) {
    u64 hash = (size < 32 ? PRIME_5 : xxh_stripes(data, size / 32)) + size;
    u32 at = size / 32 * 32;
#pragma unroll 1
    for (; at + 8 <= size; at += 8) hash = rotate_left(hash ^ xxh_round(0, little_endian64(data + at)), 27) * PRIME_1 + PRIME_4;
    if (at + 4 <= size) {
        hash = rotate_left(hash ^ little_endian32(data + at) * PRIME_1, 23) * PRIME_2 + PRIME_3;
        at += 4;
    }
#pragma unroll 1
    for (; at < size; at++) hash = rotate_left(hash ^ data[at] * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}
