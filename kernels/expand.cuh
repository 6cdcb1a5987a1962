// Turns LZ77 sequences into output in rows of 32 positions, with one lane for each position.
#pragma once
#include "warp.cuh"

// A run of literals followed by a match, either of which may be empty. A sequence starts where the previous one ends.
struct __align__(16) Sequence {
    u32 end;
    u32 match_start;
    // Adding this to a literal's position in the output, modulo 2^32, gives its place among the literals.
    u32 to_literal;
    u32 distance;
};

// When the output is words, each holds either its position's byte with this flag, or an earlier position that has the
// same byte.
constexpr u32 HAS_BYTE = 1u << 31;

// From this many literals in a row on, a plain copy is faster than finding each position's sequence.
constexpr u32 LONG_LITERALS = 128;

DEVICE void copy_literals(u8* to, const u8* from, u32 size) { copy(to, from, size); }

DEVICE void copy_literals(u32* to, const u8* from, u32 size) {
#pragma unroll 4
    for (u32 i = lane(); i < size; i += LANES) to[i] = from[i] | HAS_BYTE;
}

// Writes out[start..stop), as bytes or as words. Each lane passes one sequence. Their ends never decrease, and the last
// is at least `stop`. This warp has already written out[own_start..start). If a match's source lies before that, the
// word receives the source's position.
template <typename Cell>
DEVICE void expand(const u8* literals, Cell* out, u32 own_start, u32 start, u32 stop, const Sequence& s) {
    constexpr bool IS_WORDS = sizeof(Cell) == 4;
#pragma unroll 1
    for (u32 row = start; row < stop;) {
        u32 at = row + lane();
        u32 owner = 0;
#pragma unroll
        for (u32 step = LANES / 2; step > 0; step /= 2) {
            if (from_lane(s.end, owner + step - 1) <= at) owner += step;
        }
        u32 match_start = from_lane(s.match_start, owner);
        u32 literal_at = at + from_lane(s.to_literal, owner);
        u32 distance = from_lane(s.distance, owner);
        u32 literals_end = min(from_lane(match_start, 0), stop);
        if (literals_end >= row + LONG_LITERALS) {
            copy_literals(out + row, literals + from_lane(literal_at, 0), literals_end - row);
            row = literals_end;
            __syncwarp();
            continue;
        }

        // A position whose source lies in this same row takes its value from the lane that holds the source.
        bool active = at < stop;
        bool literal = at < match_start;
        bool in_row = active && !literal && distance <= lane();
        u32 source = at - distance;
        u32 cell = source;
        if (active && literal) cell = literals[literal_at] | (IS_WORDS ? HAS_BYTE : 0);
        if (active && !literal && !in_row && (!IS_WORDS || source >= own_start)) cell = out[source];
        if (lanes_where(in_row)) {
            u32 holder = in_row ? lane() - distance : lane();
#pragma unroll
            for (u32 round = 0; round < 5; round++) holder = from_lane(holder, holder);
            cell = from_lane(cell, holder);
        }
        if (active) out[at] = cell;
        row += LANES;
        __syncwarp();
    }
}
