// Zstd's finite state entropy tables, which a warp builds together: https://www.rfc-editor.org/rfc/rfc8878#section-4.1
#pragma once
#include "bits.cuh"

constexpr u32 FSE_SYMBOLS = 2 * LANES;

// These functions pack and unpack a state's table entry. The fields are placed so that adding three entries adds their
// bit counts.
namespace fse {
// `extra` bits of the symbol's value come before the `bits` that are added to `base` to give the next state.
DEVICE u32 entry(u32 symbol, u32 extra, u32 base, u32 bits) { return bits | (bits + extra) << 8 | symbol << 15 | base << 23; }
DEVICE u32 state_bits(u32 entry) { return entry & 0xff; }
DEVICE u32 all_bits(u32 entry) { return bit_field(entry, 8, 7); }
DEVICE u32 extra_bits(u32 entry) { return all_bits(entry) - state_bits(entry); }
DEVICE u32 symbol(u32 entry) { return bit_field(entry, 15, 6); }
DEVICE u32 base(u32 entry) { return entry >> 23; }
// Returns the base as a byte offset into a table.
DEVICE u32 base_offset(u32 entry) { return entry >> 21; }
} // namespace fse

// How many of the 2^log states each symbol has. A count of -1 stands for a "less than one" probability, which gets one
// state. `low` is for the symbol of the lane's number, and `high` for the symbol 32 above it.
struct Distribution {
    u32 log;
    i32 low, high;
};

// Reads a table's description at `at`, and moves `at` past it.
DEVICE bool read_distribution(Bytes in, u32& at, u32 most_log, u32 symbols, Distribution& found) {
    WarpBits bits(in, at);
    found = {low_bits(bits.at(0), 4) + 5, 0, 0};
    if (found.log > most_log) return false;
    u32 position = 4;
    u32 left = 1 << found.log;
    u32 symbol = 0;
#pragma unroll 1
    while (left > 0 && symbol < symbols) {
        // The value is at most `left + 1`. The smallest values take one bit less.
        u32 width = highest_bit(left + 1);
        u32 short_values = (2 << width) - 2 - left;
        u32 next = bits.at(position);
        u32 value = low_bits(next, width);
        bool is_long = value >= short_values;
        if (is_long && (next >> width & 1)) value += (1 << width) - short_values;
        position += width + is_long;
        i32 count = (i32)value - 1;
        if (lane() == symbol) found.low = count;
        if (lane() + LANES == symbol) found.high = count;
        left -= abs(count);
        symbol++;
#pragma unroll 1
        for (u32 zeros = count == 0 ? 3 : 0; zeros == 3 && symbol < symbols; position += 2) {
            zeros = low_bits(bits.at(position), 2);
            symbol += zeros;
        }
    }
    at += (position + 7) / 8;
    return left == 0 && at <= in.size;
}

// Shared memory for building one table.
struct FseScratch {
    // The running total of the symbols' states, not counting the symbols whose count is -1.
    u16 ends[FSE_SYMBOLS];
    u16 next[FSE_SYMBOLS];
};

// Fills `table` with an entry for each state. `extra(symbol)` returns how many extra bits a symbol's value has.
template <typename Extra> DEVICE void build_fse(const Distribution& counts, u32* table, FseScratch& scratch, Extra extra) {
    u32 size = 1 << counts.log;
    __syncwarp();
    u32 low_end = running_sum(max(counts.low, 0));
    scratch.ends[lane()] = low_end;
    scratch.ends[lane() + LANES] = from_lane(low_end, LANES - 1) + running_sum(max(counts.high, 0));
    scratch.next[lane()] = abs(counts.low);
    scratch.next[lane() + LANES] = abs(counts.high);

    // The rare symbols take the last states, and the others are spread over the rest.
    u32 rare_low = lanes_where(counts.low < 0);
    u32 rare_high = lanes_where(counts.high < 0);
    if (counts.low < 0) table[size - 1 - lanes_below(rare_low)] = lane();
    if (counts.high < 0) table[size - 1 - __popc(rare_low) - lanes_below(rare_high)] = lane() + LANES;
    u32 ordinary = size - __popc(rare_low) - __popc(rare_high);
    __syncwarp();
#pragma unroll 1
    for (u32 turn = lane(), spread = 0; turn < size; turn += LANES) {
        u32 state = turn * (size / 2 + size / 8 + 3) & (size - 1);
        u32 taken = lanes_where(state < ordinary);
        u32 rank = spread + lanes_below(taken);
        u32 symbol = 0;
#pragma unroll
        for (u32 step = FSE_SYMBOLS / 2; step > 0; step /= 2) {
            if (scratch.ends[symbol + step - 1] <= rank) symbol += step;
        }
        if (state < ordinary) table[state] = symbol;
        spread += __popc(taken);
    }
    __syncwarp();

    // A symbol's states are numbered in order, from its count up.
#pragma unroll 1
    for (u32 state = lane(); state < size; state += LANES) {
        u32 symbol = table[state];
        u32 alike = __match_any_sync(ALL_LANES, symbol);
        u32 number = scratch.next[symbol] + lanes_below(alike);
        __syncwarp();
        if (lane() == highest_bit(alike)) scratch.next[symbol] = number + 1;
        u32 bits = counts.log - highest_bit(number);
        table[state] = fse::entry(symbol, extra(symbol), (number << bits) - size, bits);
        __syncwarp();
    }
}
