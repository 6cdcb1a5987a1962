// Lists the sequences of an LZ4 or BloscLZ stream for tiles.cu, with one warp.
//
// Where a sequence starts depends on the one before it, and a parser that starts at a wrong byte may never fall into
// step. So nothing is guessed. Each lane takes a slice of a window, and works backwards through it to find, for every
// byte, where a parser that started there would leave the slice. Following those *exits* from lane to lane gives each
// lane its true start, and then all lanes list their slices at once.
#pragma once
#include "lz_formats.cuh"

// An odd number of words puts the lanes' slices in different banks of shared memory.
constexpr u32 SLICE_WORDS = 25;
constexpr u32 SLICE_BYTES = 4 * SLICE_WORDS;

// A window is not worth loading for fewer bytes than this.
constexpr u32 LEAST_WINDOW_BYTES = 24;

// An exit with this flag is instead the position of a sequence that a lane cannot parse: it is very long, or damaged, or
// it does not end within the window.
constexpr u32 STUCK = 1 << 15;

struct ListScratch {
    u32 window[LANES * SLICE_WORDS];
    u16 exits[LANES * SLICE_BYTES];
};

// Parses a sequence on one lane, if it ends before the window does.
template <typename Format> DEVICE bool parse_long(Bytes window, u32 at, Parsed& s) {
    return at < window.size && Format::template parse<LaneLengths>(window, at, s) && s.next < window.size;
}

// Parses a sequence that is known not to be stuck.
template <typename Format> DEVICE Parsed parse_known(Bytes window, u32 at) {
    Parsed s = {};
    if (!Format::parse_short(window, at, s)) parse_long<Format>(window, at, s);
    return s;
}

// Finds the exit of each byte of this lane's slice, which ends at `end`.
template <typename Format> DEVICE void find_exits(Bytes window, u32 end, u16* exits) {
    // These bytes are parsed together, so that their loads overlap.
    constexpr u32 TOGETHER = 4;
#pragma unroll 1
    for (u32 last = min(end, window.size) - 1; (i32)(last + SLICE_BYTES - end) >= 0; last -= TOGETHER) {
        u32 next[TOGETHER];
        u32 stuck = 0;
#pragma unroll
        for (u32 i = 0; i < TOGETHER; i++) {
            Parsed s = {};
            next[i] = Format::parse_short(window, last - i, s) ? s.next : STUCK | (last - i);
            stuck |= next[i];
        }
        if (stuck & STUCK) {
#pragma unroll
            for (u32 i = 0; i < TOGETHER; i++) {
                Parsed s;
                if ((next[i] & STUCK) && parse_long<Format>(window, last - i, s)) next[i] = s.next;
            }
        }
#pragma unroll
        for (u32 i = 0; i < TOGETHER; i++) exits[last - i] = next[i] < min(end, window.size) ? exits[next[i]] : next[i];
    }
}

// The state of the parser of one stream. All lanes hold the same values.
template <typename Format> struct Lister {
    Bytes in;
    // The bytes that the stream must decode to.
    u32 size;
    Sequence* sequences;
    u32 room;
    ListScratch& scratch;
    u32 read, written, count;

    // Lists the next sequence, of any kind, and returns 0 or a Refusal.
    METHOD u32 list_one() {
        Parsed s;
        if (!Format::template parse<WarpLengths>(in, read, s)) return MALFORMED;
        written += s.literals + s.match;
        if (!fits<Format>(s, written, size)) return MALFORMED;
        if (count == room) return NO_ROOM;
        if (lane() == 0) sequences[count] = placed(s, written);
        count++;
        read = s.next;
        return 0;
    }

    // Loads whole words from the stream's byte `start` on, which must be aligned.
    METHOD Bytes load_window(u32 start) {
        const u32* words = reinterpret_cast<const u32*>(in.data + start);
        u32 word_count = min((in.size - start) / 4, LANES * SLICE_WORDS);
        u32 loaded[SLICE_WORDS];
#pragma unroll
        for (u32 i = 0; i < SLICE_WORDS; i++) loaded[i] = words[min(i * LANES + lane(), word_count - 1)];
        __syncwarp();
#pragma unroll
        for (u32 i = 0; i < SLICE_WORDS; i++) scratch.window[i * LANES + lane()] = loaded[i];
        __syncwarp();
        return {reinterpret_cast<const u8*>(scratch.window), 4 * word_count};
    }

    // Lists the sequences up to the first that is stuck, and returns 0 or a Refusal. At least four bytes must have been
    // read.
    METHOD u32 list_window() {
        // The window starts before the next sequence, since BloscLZ gives position 0 a meaning of its own.
        u32 first = 1 + ((u32)(u64)in.data + read - 1) % 4;
        u32 start = read - first;
        Bytes window = load_window(start);
        u32 slice = lane() * SLICE_BYTES;
        find_exits<Format>(window, slice + SLICE_BYTES, scratch.exits);
        __syncwarp();

        u32 own_first = STUCK;
        u32 stop = first;
#pragma unroll 1
        for (; stop < window.size; stop = scratch.exits[stop]) {
            if (stop - slice < SLICE_BYTES) own_first = stop;
        }
        stop &= ~STUCK;
        u32 own_stop = min(stop, slice + SLICE_BYTES);

        u32 own_count = 0, own_bytes = 0;
#pragma unroll 1
        for (u32 at = own_first; at < own_stop; own_count++) {
            Parsed s = parse_known<Format>(window, at);
            own_bytes += s.literals + s.match;
            at = s.next;
        }
        u32 index = count + running_sum(own_count);
        u32 end = written + running_sum(own_bytes);
        read = start + stop;
        count = from_lane(index, LANES - 1);
        written = from_lane(end, LANES - 1);
        if (written > size) return MALFORMED;
        if (count > room) return NO_ROOM;

        bool all_fit = true;
        index -= own_count;
        end -= own_bytes;
#pragma unroll 1
        for (u32 at = own_first; at < own_stop; index++) {
            Parsed s = parse_known<Format>(window, at);
            s.literals_at += start;
            end += s.literals + s.match;
            all_fit &= fits<Format>(s, end, size);
            sequences[index] = placed(s, end);
            at = s.next;
        }
        return lanes_where(!all_fit) ? MALFORMED : 0;
    }

    // Lists the whole stream, and returns 0 or a Refusal. Each iteration consumes input, so the loop ends.
    METHOD u32 run() {
        while (read < in.size) {
            if (u32 refusal = list_one()) return refusal;
            if (read < 4 || in.size - read < LEAST_WINDOW_BYTES) continue;
            if (u32 refusal = list_window()) return refusal;
        }
        return written == size ? 0 : MALFORMED;
    }
};
