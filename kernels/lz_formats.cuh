// Parses single sequences of LZ4 and BloscLZ. The parsers are safe on any input, and accept nothing that liblz4 or
// c-blosc refuses.
//
// The host keeps both sizes of a stream under 2^30, so no sum of two positions overflows.
#pragma once
#include "expand.cuh"
#include "stream.cuh"

// A sequence as it is stored: literals, then a match. Either may be empty.
struct Parsed {
    u32 literals_at;
    u32 literals;
    u32 match;
    u32 distance;
    // Where the next sequence starts.
    u32 next;
};

// These two add the length bytes at `at` to `length`: any number of 255s, and the byte after them. They return false if
// they cannot. The first uses the whole warp.
struct WarpLengths {
    DEVICE bool extend(Bytes in, u32& at, u32& length) {
        for (;;) {
            bool inside = at + lane() < in.size;
            u32 byte = inside ? in.data[at + lane()] : 0;
            u32 stops = lanes_where(byte != 255);
            u32 run = stops ? __ffs(stops) - 1 : LANES;
            at += run;
            length += 255 * run;
            if (length >= 1 << 30) return false;
            if (stops) {
                length += from_lane(byte, run);
                return at++ < in.size;
            }
        }
    }
};

// The second works on one lane, and gives up at lengths of 4 KiB.
struct LaneLengths {
    DEVICE bool extend(Bytes in, u32& at, u32& length) {
#pragma unroll 1
        for (u32 end = min(at + 16, in.size); at < end;) {
            u32 byte = in.data[at++];
            length += byte;
            if (byte != 255) return true;
        }
        return false;
    }
};

// Returns the byte at `at`, or the last byte if that is past the end. Without a branch, several loads can overlap.
DEVICE u32 byte_or_last(Bytes in, u32 at) { return in.data[min(at, in.size - 1)]; }

// https://github.com/lz4/lz4/blob/dev/doc/lz4_Block_format.md
struct Lz4 {
    // A stream ends with a token and five literals, and its last match starts twelve bytes before its end.
    static constexpr u32 LAST_LITERALS = 5;
    static constexpr u32 LAST_MATCH = 12;

    // Parses a sequence on one lane. It returns false for the last sequence, and for one whose lengths need more than
    // one extra byte each.
    DEVICE bool parse_short(Bytes in, u32 at, Parsed& s) {
        u32 token = byte_or_last(in, at);
        u32 second = byte_or_last(in, at + 1);
        bool has_more_literals = token >= 0xf0;
        s.literals_at = at + 1 + has_more_literals;
        s.literals = (token >> 4) + (has_more_literals ? second : 0);
        at = s.literals_at + s.literals;
        s.distance = byte_or_last(in, at) | byte_or_last(in, at + 1) << 8;
        u32 third = byte_or_last(in, at + 2);
        bool has_more_match = (token & 15) == 15;
        s.match = (token & 15) + 4 + (has_more_match ? third : 0);
        s.next = at + 2 + has_more_match;
        return (at + 3 + LAST_LITERALS < in.size) & (s.literals != 15 + 255) & (s.match != 19 + 255);
    }

    // Parses any sequence that starts within `in`.
    template <typename Lengths> DEVICE bool parse(Bytes in, u32 at, Parsed& s) {
        u32 token = in.data[at++];
        s = {0, token >> 4, 0, 0, in.size};
        if (s.literals == 15 && !Lengths::extend(in, at, s.literals)) return false;
        s.literals_at = at;
        at += s.literals;
        if (at + 2 > in.size) return at == in.size;
        s.distance = little_endian16(in.data + at);
        at += 2;
        s.match = (token & 15) + 4;
        if ((token & 15) == 15 && !Lengths::extend(in, at, s.match)) return false;
        s.next = at;
        return at + LAST_LITERALS < in.size;
    }

    DEVICE bool allows_match(u32 start, u32 end, u32 size) {
        return start + LAST_MATCH <= size && end + LAST_LITERALS <= size;
    }
};

// c-blosc's own format. A control byte under 32 starts that many literals and one more; any other starts a match,
// with its length in the top three bits and the high part of its distance in the rest. A stream ends with literals.
struct BloscLz {
    static constexpr u32 FAR = 8191;

    // The first control byte always starts literals, and its top bits mean nothing.
    DEVICE u32 control(Bytes in, u32 at) { return in.data[at] & (at == 0 ? 31 : 255); }

    DEVICE bool parse_literals(Bytes in, u32 at, u32 code, Parsed& s) {
        s = {at + 1, code + 1, 0, 0, at + code + 2};
        return s.next <= in.size;
    }

    DEVICE bool parse_distance(Bytes in, u32 at, u32 code, Parsed& s) {
        if (at + 1 >= in.size) return false;
        u32 distance = (code & 31) << 8 | in.data[at++];
        if (distance == FAR) {
            if (at + 2 >= in.size) return false;
            distance += in.data[at] << 8 | in.data[at + 1];
            at += 2;
        }
        s.distance = distance + 1;
        s.next = at;
        return true;
    }

    DEVICE bool parse_short(Bytes in, u32 at, Parsed& s) {
        if (at + 1 >= in.size) return false;
        u32 code = control(in, at);
        if (code < 32) return parse_literals(in, at, code, s);
        at++;
        u32 more = code >> 5 == 7 ? in.data[at++] : 0;
        s.match = (code >> 5) + 2 + more;
        return more != 255 && parse_distance(in, at, code, s);
    }

    template <typename Lengths> DEVICE bool parse(Bytes in, u32 at, Parsed& s) {
        u32 code = control(in, at);
        if (code < 32) return parse_literals(in, at, code, s);
        at++;
        s = {0, 0, (code >> 5) + 2, 0, 0};
        if (code >> 5 == 7 && !Lengths::extend(in, at, s.match)) return false;
        return parse_distance(in, at, code, s);
    }

    DEVICE bool allows_match(u32, u32, u32) { return true; }
};

// Whether a sequence whose output ends at `end` stays inside an output of `size` bytes.
template <typename Format> DEVICE bool fits(const Parsed& s, u32 end, u32 size) {
    u32 start = end - s.match;
    // A distance of zero wraps round, and fails too.
    return end <= size && (s.match == 0 || (s.distance - 1 < start && Format::allows_match(start, end, size)));
}

// Converts a parsed sequence to output positions, given that its output ends at `end`.
DEVICE Sequence placed(const Parsed& s, u32 end) {
    return {end, end - s.match, s.literals_at + s.literals - (end - s.match), s.distance};
}
