// Decodes the sequences of a Zstd block: https://www.rfc-editor.org/rfc/rfc8878#section-3.1.1.3.2
//
// The three FSE states do not self-synchronise, so one lane must follow them from the start, and that sets the latency
// of a whole frame. This lane only notes the states and the bit position of 32 sequences at a time. Then every lane
// extracts one of those sequences.
#pragma once
#include "fse.cuh"
#include "zstd_walk.cuh"

// 32 sequences take at most 89 bits each, and the word of the first bit and the one above it are read too.
constexpr u32 WINDOW_WORDS = 3 * LANES;

// A larger offset would exceed every stream that the kernels take, and would be mistaken for a symbolic one (see
// Repeats).
constexpr u32 MOST_OFFSET_BITS = 29;

constexpr u32 TABLE_STATES = 512;

struct SequencesScratch {
    // The three entries of each sequence, and the position where its bits end.
    uint4 notes[LANES];
    // The tables of literal lengths, match lengths and offsets. The last is half as long as the others.
    u32 states[2 * TABLE_STATES + TABLE_STATES / 2];
    u32 window[WINDOW_WORDS];
    FseScratch fse;

    METHOD u32* table(u32 kind) { return states + (kind == OFFSETS ? 2 : kind / 2) * TABLE_STATES; }
};

// The baseline of each length code, starting at the first code that has extra bits. The last entry is where the last
// code's range ends.
static __device__ const u32 LITERAL_LENGTHS_FROM_16[] = {
    16, 18, 20, 22, 24, 28, 32, 40, 48, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072};
static __device__ const u32 MATCH_LENGTHS_FROM_32[] = {
    35, 37, 39, 41, 43, 47, 51, 59, 67, 83, 99, 131, 259, 515, 1027, 2051, 4099, 8195, 16387, 32771, 65539, 131075};

DEVICE u32 least_literals(u32 code) { return code < 16 ? code : LITERAL_LENGTHS_FROM_16[code - 16]; }

DEVICE u32 least_match(u32 code) { return code < 32 ? code + 3 : MATCH_LENGTHS_FROM_32[code - 32]; }

DEVICE u32 symbol_count(u32 kind) { return kind == LITERAL_LENGTHS ? 36 : kind == OFFSETS ? 32 : 53; }

DEVICE u32 extra_bits_of(u32 kind, u32 code) {
    if (kind == OFFSETS) return code;
    return highest_bit(kind == LITERAL_LENGTHS ? least_literals(code + 1) - least_literals(code)
                                               : least_match(code + 1) - least_match(code));
}

DEVICE i32 predefined_count(u32 kind, u32 code) {
    if (kind == OFFSETS) return code > 28 ? 0 : code >= 24 ? -1 : code >= 6 && code <= 8 ? 2 : 1;
    if (kind == MATCH_LENGTHS) return code > 52 ? 0 : code >= 46 ? -1 : code == 0 || code >= 9 ? 1 : max(2, 5 - (i32)code);
    if (code >= 32) return code > 35 ? 0 : -1;
    return code == 0 ? 4 : code == 1 || code == 25 ? 3 : code >= 27 || (code >= 13 && code <= 15) ? 1 : 2;
}

// Reads the description of one table at `at`, and moves `at` past it. A table of one symbol has a log of 0, and that
// symbol in `low`.
DEVICE bool read_table(Bytes in, u32& at, u32 kind, u32 mode, Distribution& counts) {
    if (mode == DESCRIBED) return read_distribution(in, at, kind == OFFSETS ? 8 : 9, symbol_count(kind), counts);
    if (mode == ONE_SYMBOL) {
        counts = {0, (i32)(padded32(in, at++) & 0xff), 0};
        return at <= in.size && counts.low < (i32)symbol_count(kind);
    }
    counts = {kind == OFFSETS ? 5u : 6u, predefined_count(kind, lane()), predefined_count(kind, lane() + LANES)};
    return true;
}

// Builds the three tables. It packs their accuracy logs into `logs`, one in each byte, and sets `at` to the end of the
// block's own descriptions.
DEVICE bool build_tables(Bytes in, const ZstdBlock& block, u32& at, u32& logs, SequencesScratch& scratch) {
    at = block.modes_at + 1;
    logs = 0;
#pragma unroll 1
    for (u32 kind = 0; kind < TABLE_KINDS; kind++) {
        // If an earlier block describes this table, that block's preceding descriptions must be skipped first.
        u32 modes_at = block.tables.modes[kind];
        bool is_own = modes_at == block.modes_at;
        u32 cursor = is_own ? at : modes_at + 1;
        Distribution counts;
#pragma unroll 1
        for (u32 read = is_own ? kind : 0; read <= kind; read++) {
            if (!read_table(in, cursor, read, table_mode(in.data[modes_at], read), counts)) return false;
        }
        if (is_own) at = cursor;
        logs |= counts.log << 8 * kind;
        auto extra = [&](u32 code) { return extra_bits_of(kind, code); };
        if (counts.log > 0) {
            build_fse(counts, scratch.table(kind), scratch.fse, extra);
        } else if (lane() == 0) {
            *scratch.table(kind) = fse::entry(counts.low, extra(counts.low), 0, 0);
        }
    }
    return true;
}

// The entries of the current states.
struct States {
    u32 literals, offset, match;
};

// Returns the 32-bit address of shared memory. Generic pointers would add 64-bit arithmetic to the loop of
// `follow_states`.
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <u32 OFFSET = 0> DEVICE u32 load_shared(u32 address) {
    u32 word;
    asm volatile("ld.shared.u32 %0, [%1+%2];" : "=r"(word) : "r"(address), "n"(OFFSET) : "memory");
    return word;
}

// Notes, on one lane, the states of `count` sequences whose bits end at `position` in the window. It returns the
// position after them.
DEVICE u32 follow_states(States& states, u32 position, u32 count, SequencesScratch& scratch) {
    auto [literals, offset, match] = states;
    u32 window = shared_address(scratch.window);
    u32 literals_table = shared_address(scratch.table(LITERAL_LENGTHS));
    u32 offset_table = shared_address(scratch.table(OFFSETS));
    u32 match_table = shared_address(scratch.table(MATCH_LENGTHS));
#pragma unroll 4
    for (u32 i = 0; i < count; i++) {
        u32 below_literals = offset + match;
        u32 end = position;
        position -= fse::all_bits(below_literals + literals);
        u32 word = window + position / 32 * 4;
        u32 low = load_shared(word);
        u32 high = load_shared<4>(word);
        // What does not depend on those two words is done while they load.
        scratch.notes[i] = make_uint4(literals, offset, match, end);
        u32 offset_base = offset_table + fse::base_offset(offset);
        u32 match_base = match_table + fse::base_offset(match);
        u32 literals_base = literals_table + fse::base_offset(literals);
        u32 bits = __funnelshift_r(low, high, position);
        u32 offset_bits = bit_field(bits, 0, offset);
        u32 match_bits = bit_field(bits, offset, match);
        u32 literals_bits = bit_field(bits, below_literals, literals);
        offset = load_shared(offset_base + 4 * offset_bits);
        match = load_shared(match_base + 4 * match_bits);
        literals = load_shared(literals_base + 4 * literals_bits);
    }
    states = {literals, offset, match};
    return position;
}

// Returns the effect of a sequence on the repeat offsets. The first of them is then the sequence's own distance.
DEVICE Repeats effect_of(u32 offset_value, bool has_literals) {
    Repeats old = Repeats::unchanged();
    u32 choice = offset_value - has_literals;
    if (offset_value > 3) return {offset_value - 3, old.first, old.second};
    if (choice < 2) return choice == 0 ? old : Repeats{old.second, old.first, old.third};
    return {choice == 2 ? old.third : old.first - 1, old.first, old.second};
}

// Composes `before` with the effects of the lanes up to and including this one.
DEVICE Repeats running_effect(Repeats before, Repeats own) {
#pragma unroll
    for (u32 step = 1; step < LANES; step *= 2) {
        Repeats below = {__shfl_up_sync(ALL_LANES, own.first, step), __shfl_up_sync(ALL_LANES, own.second, step),
                         __shfl_up_sync(ALL_LANES, own.third, step)};
        Repeats both = below.then(own);
        if (lane() >= step) own = both;
    }
    return before.then(own);
}

DEVICE Repeats from_lane(Repeats repeats, u32 source) {
    return {from_lane(repeats.first, source), from_lane(repeats.second, source), from_lane(repeats.third, source)};
}

// Writes a block's sequences, and stores in `block` its size and its effect on the repeat offsets.
DEVICE bool decode_sequences(const u8* stream, const ZstdBlock& own, Block& block, SequencesScratch& scratch) {
    u32 at, logs;
    if (!build_tables({stream, own.end}, own, at, logs, scratch)) return false;
    __syncwarp();
    Words words(stream + at, own.end - at);
    i32 position = words.marker_bit() - (logs * 0x010101 >> 16 & 0xff);
    if (position < words.first_bit()) return false;
    u32 bits = __funnelshift_r(words[position >> 5], words[(position >> 5) + 1], position);
    u32 match_log = logs >> 16;
    u32 offset_log = logs >> 8;
    States states = {scratch.table(LITERAL_LENGTHS)[bit_field(bits, match_log + offset_log, logs)],
                     scratch.table(OFFSETS)[bit_field(bits, match_log, offset_log)],
                     scratch.table(MATCH_LENGTHS)[bit_field(bits, 0, match_log)]};

    Sequence* sequences = global<Sequence>(block.sequences);
    u32 total = block.count - 1;
    u32 literal_count = own.literal_count;
    u32 most_size = own.most_size;
    Repeats repeats = Repeats::unchanged();
    u32 written = 0;
    u32 literals_used = 0;
    u32 last_state_bits = 0;
#pragma unroll 1
    for (u32 done = 0; done < total; done += LANES) {
        i32 first_word = (position >> 5) + 2 - WINDOW_WORDS;
        u32 loaded[WINDOW_WORDS / LANES];
#pragma unroll
        for (u32 i = 0; i < WINDOW_WORDS / LANES; i++) loaded[i] = words[first_word + i * LANES + lane()];
#pragma unroll
        for (u32 i = 0; i < WINDOW_WORDS / LANES; i++) scratch.window[i * LANES + lane()] = loaded[i];
        __syncwarp();
        u32 count = min(LANES, total - done);
        u32 in_window = position - 32 * first_word;
        if (lane() == 0) in_window = follow_states(states, in_window, count, scratch);
        __syncwarp();
        position = from_lane(in_window, 0) + 32 * first_word;

        bool is_used = lane() < count;
        uint4 note = scratch.notes[is_used ? lane() : 0];
        u32 literals_bits = fse::extra_bits(note.x);
        u32 offset_bits = fse::extra_bits(note.y);
        u32 match_bits = fse::extra_bits(note.z);
        u32 offset_at = note.w - offset_bits;
        u32 offset_value = (1 << offset_bits) + bit_field(bits_at(scratch.window, offset_at), 0, offset_bits);
        u32 length_bits = bits_at(scratch.window, offset_at - match_bits - literals_bits);
        u32 literals = is_used ? least_literals(fse::symbol(note.x)) + bit_field(length_bits, 0, literals_bits) : 0;
        u32 match = is_used ? least_match(fse::symbol(note.z)) + bit_field(length_bits, literals_bits, match_bits) : 0;
        last_state_bits = from_lane(fse::state_bits(note.x + note.y + note.z), count - 1);
        __syncwarp();

        Repeats after = running_effect(repeats, is_used ? effect_of(offset_value, literals > 0) : Repeats::unchanged());
        u32 end = written + running_sum(literals + match);
        u32 literals_end = literals_used + running_sum(literals);
        if (lanes_where(offset_bits > MOST_OFFSET_BITS || end > most_size || literals_end > literal_count)) return false;
        if (is_used) sequences[done + lane()] = {end, end - match, literals_end - (end - match), after.first};
        repeats = from_lane(after, LANES - 1);
        written = from_lane(end, LANES - 1);
        literals_used = from_lane(literals_end, LANES - 1);
    }

    // The last sequence has no state update, so the bits that were taken for one must lie just outside the stream.
    u32 size = written + literal_count - literals_used;
    if (position + (i32)last_state_bits != words.first_bit() || size > most_size) return false;
    if (lane() == 0) {
        sequences[total] = {size, size, literals_used - written, 0};
        block.size = size;
        block.repeats = repeats;
    }
    return true;
}
