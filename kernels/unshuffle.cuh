// Loads numbers from a decoded piece, undoing Blosc's byte or bit shuffle on the way.
#pragma once
#include "warp.cuh"

// A lane loads this many neighbouring numbers at once.
constexpr u32 GROUP = 4;
#define EACH(k) _Pragma("unroll") for (u32 k = 0; k < GROUP; k++)

enum Shuffle : u32 { UNSHUFFLED = 0, BYTE_SHUFFLE = 1, BIT_SHUFFLE = 2 };

// A shuffle cuts the piece into `items` of `typesize` bytes, and stores byte b of every item together, as plane b.
// The bit shuffle goes on to store each bit of a plane together. A tail of less than an item is left as it is.
struct Piece {
    u64 address;
    Shuffle shuffle;
    u32 typesize;
    u32 items;
    // The index of its PieceStatus.
    u32 status;
};

// Returns byte `at` of the unshuffled piece. This function defines the result, and the rest of the file reaches the
// same bytes faster.
DEVICE u32 byte_at(const Piece& piece, u64 at) {
    const u8* data = global<const u8>(piece.address);
    if (piece.shuffle == UNSHUFFLED || at >= piece.items * piece.typesize) return data[at];
    u32 item = (u32)at / piece.typesize;
    const u8* plane = data + (u32)at % piece.typesize * piece.items;
    if (piece.shuffle == BYTE_SHUFFLE) return plane[item];
    u32 byte = 0;
#pragma unroll 1
    for (u32 bit = 0; bit < 8; bit++) byte |= (plane[bit * (piece.items / 8) + item / 8] >> item % 8 & 1) << bit;
    return byte;
}

// Loads the number of `size` bytes that starts at byte `at` of the unshuffled piece.
DEVICE u64 load_one(const Piece& piece, u64 at, u32 size) {
    u64 address = piece.address + at;
    if (piece.shuffle == UNSHUFFLED && (address & (size - 1)) == 0) {
        if (size == 4) return *global<const u32>(address);
        if (size == 8) return *global<const u64>(address);
        return size == 2 ? *global<const u16>(address) : *global<const u8>(address);
    }
    u64 number = 0;
#pragma unroll 1
    for (u32 byte = 0; byte < size; byte++) number |= (u64)byte_at(piece, at + byte) << 8 * byte;
    return number;
}

// Loads four neighbouring numbers that are not shuffled. The address must be a multiple of their total size.
DEVICE void load_vector(u64 address, u32 size, u64 (&numbers)[GROUP]) {
    if (size == 4) {
        uint4 v = *global<const uint4>(address);
        numbers[0] = v.x, numbers[1] = v.y, numbers[2] = v.z, numbers[3] = v.w;
    } else if (size == 8) {
        ulonglong2 a = global<const ulonglong2>(address)[0], b = global<const ulonglong2>(address)[1];
        numbers[0] = a.x, numbers[1] = a.y, numbers[2] = b.x, numbers[3] = b.y;
    } else if (size == 2) {
        ushort4 v = *global<const ushort4>(address);
        numbers[0] = v.x, numbers[1] = v.y, numbers[2] = v.z, numbers[3] = v.w;
    } else {
        uchar4 v = *global<const uchar4>(address);
        numbers[0] = v.x, numbers[1] = v.y, numbers[2] = v.z, numbers[3] = v.w;
    }
}

// Returns bytes 4 * word to 4 * word + 3 of a plane.
template <Shuffle SHUFFLE> DEVICE u32 plane_word(const Piece& piece, u32 plane, u32 word) {
    u64 start = piece.address + plane * piece.items;
    if (SHUFFLE == BYTE_SHUFFLE) return global<const u32>(start)[word];
    u32 bytes = 0;
#pragma unroll
    for (u32 bit = 0; bit < 8; bit++) {
        u32 four_bits = global<const u8>(start)[bit * (piece.items / 8) + word / 2] >> word % 2 * 4 & 15;
        // The multiplication moves each of the four bits to the bottom of its own byte.
        bytes |= (four_bits * 0x00204081 & 0x01010101) << bit;
    }
    return bytes;
}

// Loads four items for each `active` lane, starting at the lane's own `first`. Items outside the piece are unspecified.
// All lanes must call this function. The piece's address and its number of items must be multiples of four.
template <Shuffle SHUFFLE> DEVICE void load_planes(const Piece& piece, i32 first, bool active, u64 (&numbers)[GROUP]) {
    u32 word = first >> 2, words = piece.items / 4, shift = (first & 3) * 8;
    bool has_high = active && shift != 0 && word + 1 < words;
    // If a lane's items straddle two words, the second word is usually the next lane's first. That lane loads it even
    // if it is not active.
    bool for_previous = __shfl_up_sync(ALL_LANES, has_high ? word + 1 : ~0u, 1) == word;
    bool has_low = (active || for_previous) && word < words;
    bool straddling = lanes_where(has_high);
    bool from_next = __shfl_down_sync(ALL_LANES, has_low ? word : ~0u, 1) == word + 1;
#pragma unroll 1
    for (u32 base = 0; base < piece.typesize; base += 4) {
        u32 planes[4];
        EACH(p) planes[p] = has_low && base + p < piece.typesize ? plane_word<SHUFFLE>(piece, base + p, word) : 0;
        EACH(p) {
            u32 high = 0;
            if (straddling && base + p < piece.typesize) {
                high = __shfl_down_sync(ALL_LANES, planes[p], 1);
                if (has_high && !from_next) high = plane_word<SHUFFLE>(piece, base + p, word + 1);
            }
            planes[p] = __funnelshift_r(planes[p], high, shift);
        }
        // A transpose of four by four bytes.
        u32 a = __byte_perm(planes[0], planes[1], 0x5140), b = __byte_perm(planes[0], planes[1], 0x7362);
        u32 c = __byte_perm(planes[2], planes[3], 0x5140), d = __byte_perm(planes[2], planes[3], 0x7362);
        u32 items[GROUP] = {__byte_perm(a, c, 0x5410), __byte_perm(a, c, 0x7632), __byte_perm(b, d, 0x5410),
                            __byte_perm(b, d, 0x7632)};
        EACH(k) numbers[k] |= (u64)items[k] << 8 * base;
    }
}
