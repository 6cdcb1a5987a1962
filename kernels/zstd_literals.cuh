// Decodes the Huffman-coded literals of a Zstd block: https://www.rfc-editor.org/rfc/rfc8878#section-4.2
//
// Huffman codes self-synchronise: a decoder that starts in the middle of a code soon reaches a true boundary. So eight
// lanes share each of the four streams. Each lane guesses where its first code starts, and guesses again until that is
// where the previous lane stopped.
#pragma once
#include "fse.cuh"
#include "zstd_walk.cuh"

constexpr u32 MOST_CODE_BITS = 11;
constexpr u32 MOST_WEIGHT_LOG = 6;
constexpr u32 LANES_A_STREAM = 8;

// A lane makes its first guess by decoding from this many bits before its share.
constexpr i32 RUN_UP_BITS = 384;

struct LiteralsScratch {
    // This table is indexed by the next bits of the stream. An entry has the symbol in its high byte, and the code's
    // length in its low byte.
    u16 table[1 << MOST_CODE_BITS];
    u32 weight_states[1 << MOST_WEIGHT_LOG];
    u8 weights[256];
    u8 alike[256];
    FseScratch fse;
};

// Decodes the Huffman weights in `in`, which two interleaved FSE states encode. It returns their number, or 0 if they
// are invalid.
DEVICE u32 decode_weights(Bytes in, LiteralsScratch& scratch) {
    u32 at = 0;
    Distribution counts;
    if (!read_distribution(in, at, MOST_WEIGHT_LOG, MOST_CODE_BITS + 1, counts) || at == in.size) return 0;
    build_fse(counts, scratch.weight_states, scratch.fse, [](u32) { return 0; });
    WarpBits bits(in, at);
    u32 last_byte = in.data[in.size - 1];
    i32 position = 8 * (in.size - 1 - at) + highest_bit(last_byte) - 2 * counts.log;
    if (last_byte == 0 || position < 0) return 0;
    u32 other = low_bits(bits.at(position), counts.log);
    u32 state = low_bits(bits.at(position + counts.log), counts.log);
#pragma unroll 1
    for (u32 count = 0; count < 255; count++) {
        u32 entry = scratch.weight_states[state];
        if (lane() == 0) scratch.weights[count] = fse::symbol(entry);
        // Once the bits have run out, the other state gives the last weight.
        if (position < 0) return count + 1;
        position -= fse::state_bits(entry);
        state = other;
        other = fse::base(entry) + low_bits(bits.at(position), fse::state_bits(entry));
    }
    return 0;
}

// Reads the description of a Huffman tree at `at`, and moves `at` past it. It returns the number of weights, or 0 if
// they are invalid.
DEVICE u32 read_weights(Bytes in, u32& at, LiteralsScratch& scratch) {
    u32 header = padded32(in, at) & 0xff;
    u32 listed = header - 127;
    Bytes description = {in.data + at + 1, header < 128 ? header : (listed + 1) / 2};
    at += 1 + description.size;
    if (at > in.size) return 0;
    if (header < 128) return decode_weights(description, scratch);
#pragma unroll 1
    for (u32 i = lane(); i < listed; i += LANES) scratch.weights[i] = description.data[i / 2] >> (i % 2 ? 0 : 4) & 15;
    return listed;
}

// Fills the table from `count` weights and the last weight, which they imply. It returns the bits of a table index, or
// 0 if the weights are invalid.
DEVICE u32 build_huffman(u32 count, LiteralsScratch& scratch) {
    // This holds a four-bit weight for each of the symbols `lane`, `lane + 32` and so on.
    u32 weights = 0;
    u32 states = 0;
    __syncwarp();
#pragma unroll 1
    for (u32 symbol = lane(); symbol < count; symbol += LANES) {
        weights |= scratch.weights[symbol] << symbol / LANES * 4;
        states += 1 << scratch.weights[symbol] >> 1;
    }
    states = from_lane(running_sum(states), LANES - 1);
    u32 log = highest_bit(states) + 1;
    if (states == 0 || log > MOST_CODE_BITS) return 0;
    u32 rest = (1 << log) - states;
    if (__popc(rest) != 1) return 0;
    if (lane() == count % LANES) weights |= (highest_bit(rest) + 1) << count / LANES * 4;

#pragma unroll 1
    for (u32 weight = 1, filled = 0; weight <= log; weight++) {
        u32 symbols = 0;
#pragma unroll
        for (u32 row = 0; row < 8; row++) {
            bool has_weight = (weights >> 4 * row & 15) == weight;
            u32 found = lanes_where(has_weight);
            if (has_weight) scratch.alike[symbols + lanes_below(found)] = row * LANES + lane();
            symbols += __popc(found);
        }
        if (weight == 1 && symbols == 0) return 0;
        __syncwarp();
        u32 entries = symbols << (weight - 1);
#pragma unroll 1
        for (u32 i = lane(); i < entries; i += LANES) {
            scratch.table[filled + i] = scratch.alike[i >> (weight - 1)] << 8 | (log + 1 - weight);
        }
        filled += entries;
        __syncwarp();
    }
    return log;
}

// One lane's reader of a Huffman stream, which is read backwards from its end.
struct HuffmanReader {
    const Words& words;
    const u16* table;
    u32 index_shift;
    // The next code ends just below this bit.
    i32 position;
    // `high` is the word of `position`. The word after next is loaded early, so that nothing waits for it.
    u32 high, low, next;

    METHOD HuffmanReader(const Words& words, const u16* table, u32 log, i32 position)
        : words(words), table(table), index_shift(32 - log), position(position) {
        high = words[position >> 5];
        low = words[(position >> 5) - 1];
        next = words[(position >> 5) - 2];
    }

    // Decodes one or two symbols, and returns them as consecutive bytes.
    template <u32 COUNT> METHOD u32 decode() {
        u32 bits = __funnelshift_r(low, high, position);
        u32 first = table[bits >> index_shift];
        u32 second = COUNT == 2 ? table[__funnelshift_l(0, bits, first) >> index_shift] : 0;
        i32 before = position;
        position -= (first + second) & 0xff;
        if ((position ^ before) >> 5) {
            high = low;
            low = next;
            next = words[(position >> 5) - 2];
        }
        return __byte_perm(first, second, 0x2251);
    }

    // Skips the codes that end above `bound`, and returns their number.
    METHOD u32 skip_to(i32 bound) {
        u32 count = 0;
#pragma unroll 1
        for (; position > bound + (i32)MOST_CODE_BITS; count += 2) decode<2>();
#pragma unroll 1
        for (; position > bound; count++) decode<1>();
        return count;
    }

    METHOD void write(u8* out, u32 count) {
        u8* end = out + count;
#pragma unroll 1
        for (; out < end && ((u64)out & 3); out++) *out = decode<1>();
#pragma unroll 1
        for (; out + 4 <= end; out += 4) {
            u32 pair = decode<2>();
            *reinterpret_cast<u32*>(out) = pair | decode<2>() << 16;
        }
#pragma unroll 1
        for (; out < end; out++) *out = decode<1>();
    }
};

// Each group of eight lanes decodes its own `stream` to exactly `count` bytes. A group that `is_idle` has no stream and
// no output.
DEVICE bool decode_streams(Bytes stream, u8* out, u32 count, bool is_idle, const u16* table, u32 log) {
    Words words(stream.data, stream.size);
    i32 bottom = words.first_bit();
    i32 top = is_idle ? bottom : words.marker_bit();
    if (lanes_where(top < bottom)) return false;
    u32 share = lane() % LANES_A_STREAM;
    i32 upper = top - (top - bottom) * share / LANES_A_STREAM;
    i32 lower = top - (top - bottom) * (share + 1) / LANES_A_STREAM;

    HuffmanReader run_up(words, table, log, min(top, upper + RUN_UP_BITS));
    run_up.skip_to(upper);
    i32 start = run_up.position;
    i32 stop = 0;
    u32 own_count = 0;
    // Each round corrects at least the first wrong lane, so there are at most eight rounds.
    for (bool is_wrong = true; lanes_where(is_wrong);) {
        if (is_wrong) {
            HuffmanReader reader(words, table, log, start);
            own_count = reader.skip_to(lower);
            stop = reader.position;
        }
        i32 earlier_stop = __shfl_up_sync(ALL_LANES, stop, 1);
        is_wrong = share > 0 && earlier_stop != start;
        if (is_wrong) start = earlier_stop;
    }

    u32 before = running_sum(own_count) - own_count;
    before -= from_lane(before, lane() - share);
    if (lanes_where(share == LANES_A_STREAM - 1 && (stop != bottom || before + own_count != count))) return false;
    HuffmanReader(words, table, log, start).write(out + before, own_count);
    return true;
}

// Writes a block's literals to `out`, which is aligned to 16 bytes and padded to them.
DEVICE bool decode_literals(const u8* stream, const ZstdBlock& block, u8* out, LiteralsScratch& scratch) {
    u32 count = block.literal_count;
    if (block.literals == ONE_BYTE) {
        u32 word = stream[block.literals_at] * 0x01010101u;
#pragma unroll 1
        for (u32 i = lane(); 4 * i < count; i += LANES) reinterpret_cast<u32*>(out)[i] = word;
        return true;
    }
    Bytes in = {stream, block.literals_end};
    u32 tree_end = block.tables.huffman;
    u32 weights = read_weights(in, tree_end, scratch);
    u32 log = weights ? build_huffman(weights, scratch) : 0;
    if (log == 0) return false;

    u32 start = block.tables.huffman == block.literals_at ? tree_end : block.literals_at;
    u32 end = in.size;
    u32 group = lane() / LANES_A_STREAM;
    bool is_idle = block.literals == ONE_STREAM && group > 0;
    if (block.literals == FOUR_STREAMS) {
        // A table of the first three sizes comes first.
        u32 first_two = padded32(in, start);
        u32 second = start + 6 + (first_two & 0xffff);
        u32 third = second + (first_two >> 16);
        u32 fourth = third + (padded32(in, start + 4) & 0xffff);
        u32 each = (count + 3) / 4;
        if (fourth > end || 3 * each > count) return false;
        start = group == 0 ? start + 6 : group == 1 ? second : group == 2 ? third : fourth;
        end = group == 0 ? second : group == 1 ? third : group == 2 ? fourth : end;
        out += group * each;
        count = group < 3 ? each : count - 3 * each;
    }
    return decode_streams({stream + start, is_idle ? 0 : end - start}, out, is_idle ? 0 : count, is_idle, scratch.table, log);
}
