// The Huffman codes of a Deflate block, which a warp builds together: https://www.rfc-editor.org/rfc/rfc1951#section-3.2
#pragma once
#include "bits.cuh"

constexpr u32 LITERAL_CODES = 288;
constexpr u32 DISTANCE_CODES = 32;
constexpr u32 LONGEST_CODE = 15;

// The symbol that invalid bits decode to. It lies beyond every alphabet.
constexpr u32 NO_SYMBOL = 0xfff;

// A canonical Huffman code in shared memory. Codes of up to FAST_BITS bits are looked up in a table, and longer ones
// are found by binary search. Either way the result is an entry: the symbol, shifted above four bits that hold the
// code's length.
template <u32 SYMBOLS, u32 FAST_BITS> struct Code {
    static constexpr u32 FULL = 1 << LONGEST_CODE;

    u16 fast[1 << FAST_BITS];
    // The symbols, in the order of their codes.
    u16 symbols[SYMBOLS];
    // Both arrays are indexed by code length. `ends` says where the codes of that length end, as left-aligned 15-bit
    // numbers. Adding `to_symbol` to a right-aligned code gives its index in `symbols`.
    u16 ends[LONGEST_CODE + 1];
    u16 to_symbol[LONGEST_CODE + 1];

    // Builds the code, and returns how much of the code space the lengths take, which is FULL for a complete code. If
    // they take more, nothing is built.
    METHOD u32 build(const u8* lengths, u32 count) {
        // Lane n counts the codes of n bits.
        u32 own = 0;
        __syncwarp();
#pragma unroll 1
        for (u32 first = 0; first < count; first += LANES) {
            u32 length = first + lane() < count ? lengths[first + lane()] : 0;
            own += __popc(lanes_with_length(length));
        }
        u32 shift = (LONGEST_CODE - lane()) & 15;
        u32 end = running_sum(own << shift);
        u32 space = from_lane(end, LONGEST_CODE);
        if (space > FULL) return space;
        u32 next_slot = running_sum(own) - own;
        if (lane() <= LONGEST_CODE) {
            ends[lane()] = end;
            to_symbol[lane()] = next_slot - ((end >> shift) - own);
        }
#pragma unroll 1
        for (u32 first = 0; first < count; first += LANES) {
            u32 length = first + lane() < count ? lengths[first + lane()] : 0;
            u32 alike = lanes_with_length(length);
            u32 slot = from_lane(next_slot, length) + lanes_below(from_lane(alike, length));
            if (length > 0) symbols[slot] = first + lane();
            next_slot += __popc(alike);
        }
        __syncwarp();
#pragma unroll 1
        for (u32 bits = lane(); bits < 1 << FAST_BITS; bits += LANES) {
            u32 entry = search(bits);
            fast[bits] = (entry & 15) <= FAST_BITS ? entry : 0;
        }
        __syncwarp();
        return space;
    }

    METHOD u32 decode(u32 bits) const {
        u32 entry = fast[low_bits(bits, FAST_BITS)];
        return entry != 0 ? entry : search(bits);
    }

  private:
    // Returns to lane n, for n from 1 to 15, the mask of the lanes whose `length` is n.
    DEVICE u32 lanes_with_length(u32 length) {
        u32 lanes = lane() >= 1 && lane() <= LONGEST_CODE ? ALL_LANES : 0;
#pragma unroll
        for (u32 bit = 0; bit < 4; bit++) lanes &= lanes_where(length >> bit & 1) ^ (lane() >> bit & 1 ? 0 : ALL_LANES);
        return lanes;
    }

    METHOD u32 search(u32 bits) const {
        u32 code = __brev(bits) >> (32 - LONGEST_CODE);
        if (code >= ends[LONGEST_CODE]) return NO_SYMBOL << 4 | LONGEST_CODE;
        u32 length = 0;
#pragma unroll
        for (u32 step = 8; step > 0; step /= 2) {
            if (ends[length + step - 1] <= code) length += step;
        }
        return symbols[(u16)(to_symbol[length] + (code >> (LONGEST_CODE - length)))] << 4 | length;
    }
};

// One warp's codes, in shared memory.
struct DeflateCodes {
    Code<LITERAL_CODES, 10> literals;
    // While a block's header is read, this holds the code in which the code lengths are written.
    Code<DISTANCE_CODES, 8> distances;
    u8 lengths[LITERAL_CODES + DISTANCE_CODES];

    METHOD bool build_fixed() {
        __syncwarp();
#pragma unroll 1
        for (u32 i = lane(); i < LITERAL_CODES + DISTANCE_CODES; i += LANES) {
            lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < LITERAL_CODES ? 8 : 5;
        }
        return build(LITERAL_CODES, DISTANCE_CODES);
    }

    // Reads a dynamic block's codes at `position`, and moves `position` past them. They take at most
    // MOST_DESCRIPTION_BITS.
    static constexpr u32 MOST_DESCRIPTION_BITS = 14 + 19 * 3 + (286 + 30) * (7 + 7);
    METHOD bool build_described(const u32* window, u32& position) {
        u32 header = bits_at(window, position);
        u32 literal_count = low_bits(header, 5) + 257;
        u32 distance_count = low_bits(header >> 5, 5) + 1;
        u32 given = low_bits(header >> 10, 4) + 4;
        if (literal_count > 286 || distance_count > 30) return false;
        // The code lengths' own lengths come in the order 16, 17, 18, 0, 8, 7, 9, 6, 10, ... 1, 15.
        u32 i = lane();
        u32 symbol = i < 3 ? 16 + i : i == 3 ? 0 : i % 2 ? 9 - i / 2 : 6 + i / 2;
        __syncwarp();
        if (i < 19) lengths[symbol] = i < given ? low_bits(bits_at(window, position + 14 + 3 * i), 3) : 0;
        position += 14 + 3 * given;
        if (distances.build(lengths, 19) != distances.FULL) return false;

        u32 length = 0;
#pragma unroll 1
        for (u32 done = 0; done < literal_count + distance_count;) {
            u32 bits = bits_at(window, position);
            u32 entry = distances.decode(bits);
            symbol = entry >> 4;
            u32 extra = symbol < 16 ? 0 : symbol < 18 ? symbol - 14 : 7;
            u32 repeat = (symbol < 16 ? 1 : symbol < 18 ? 3 : 11) + bit_field(bits, entry & 15, extra);
            if ((symbol == 16 && done == 0) || done + repeat > literal_count + distance_count) return false;
            length = symbol < 16 ? symbol : symbol == 16 ? length : 0;
#pragma unroll 1
            for (i = lane(); i < repeat; i += LANES) lengths[done + i] = length;
            position += (entry & 15) + extra;
            done += repeat;
        }
        return build(literal_count, distance_count);
    }

  private:
    METHOD bool build(u32 literal_count, u32 distance_count) {
        if (literals.build(lengths, literal_count) != literals.FULL) return false;
        // A block may have no distance code, or a single one of one bit.
        u32 space = distances.build(lengths + literal_count, distance_count);
        return space == distances.FULL || space == 0 || (space == distances.FULL / 2 && distances.ends[1] == space);
    }
};
