// Decodes LZ4 and BloscLZ with one warp for each stream. The decoders are safe on any input, and accept no stream that
// liblz4 or c-blosc refuses.
//
// Numeric data has short sequences: three bytes in and six out is common. A warp that took them one at a time would
// leave most lanes idle, and wait for memory once for each sequence. So each lane parses the sequence that would start
// at its own byte of a 32-byte window, and pointer jumping finds the true ones. Their output is written 32 bytes at a
// time, one byte by each lane. If streams are few and long, the warp only lists the sequences, and tiles.cu executes
// them.
//
// The host keeps both sizes of a stream under 2^30, so no sum here overflows.
#include "job.cuh"

// A sequence as it is stored: literals, then a match. Either may be empty.
struct Parsed {
    u32 literals_at;
    u32 literals;
    u32 match;
    u32 distance;
    // Where the next sequence starts.
    u32 next;
};

// Adds the length bytes at `at` to `length`: any number of 255s, and the byte after them.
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

// https://github.com/lz4/lz4/blob/dev/doc/lz4_Block_format.md
struct Lz4 {
    // A stream ends with a token and five literals, and its last match starts twelve bytes before its end.
    static constexpr u32 LAST_LITERALS = 5;
    static constexpr u32 LAST_MATCH = 12;

    // Parses a sequence on one lane. It returns false for the last sequence, and for one whose lengths need more than
    // one extra byte each.
    DEVICE bool parse_short(Bytes in, u32 at, Parsed& s) {
        if (at + 3 + LAST_LITERALS >= in.size) return false;
        u32 token = in.data[at++];
        u32 more_literals = token >= 0xf0 ? in.data[at++] : 0;
        s.literals_at = at;
        s.literals = (token >> 4) + more_literals;
        at += s.literals;
        if (at + 3 + LAST_LITERALS >= in.size) return false;
        s.distance = little_endian16(in.data + at);
        at += 2;
        u32 more_match = (token & 15) == 15 ? in.data[at++] : 0;
        s.match = (token & 15) + 4 + more_match;
        s.next = at;
        return more_literals != 255 && more_match != 255;
    }

    // Parses any sequence with the whole warp.
    DEVICE bool parse(Bytes in, u32 at, Parsed& s) {
        u32 token = in.data[at++];
        s = {0, token >> 4, 0, 0, in.size};
        if (s.literals == 15 && !extend(in, at, s.literals)) return false;
        s.literals_at = at;
        at += s.literals;
        if (at + 2 > in.size) return at == in.size;
        s.distance = little_endian16(in.data + at);
        at += 2;
        s.match = (token & 15) + 4;
        if ((token & 15) == 15 && !extend(in, at, s.match)) return false;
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

    DEVICE bool parse(Bytes in, u32 at, Parsed& s) {
        u32 code = control(in, at);
        if (code < 32) return parse_literals(in, at, code, s);
        at++;
        s = {0, 0, (code >> 5) + 2, 0, 0};
        if (code >> 5 == 7 && !extend(in, at, s.match)) return false;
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

// Returns the mask of the lanes that are reached from lane 0, where each lane points to the lane `next`, or to itself
// at the end. A sequence takes at least two bytes, so four rounds of pointer jumping reach them all.
DEVICE u32 chain(u32 next) {
    u32 reached = 1u << lane();
#pragma unroll
    for (u32 round = 0; round < 4; round++) {
        reached |= from_lane(reached, next);
        next = from_lane(next, next);
    }
    return from_lane(reached, 0);
}

// Converts a parsed sequence to output positions, given that its output ends at `end`.
DEVICE Sequence placed(const Parsed& s, u32 end) {
    return {end, end - s.match, s.literals_at + s.literals - (end - s.match), s.distance};
}

// Writes one sequence of any length at `out`.
DEVICE void expand_long(const u8* in, u8* out, const Parsed& s) {
    copy(out, in + s.literals_at, s.literals);
    __syncwarp();
    // A match may overlap its own output. Each copy doubles the pattern that the next one may take.
    u8* match = out + s.literals;
#pragma unroll 1
    for (u32 done = 0, size; done < s.match; done += size) {
        size = min(s.match - done, s.distance + done);
        copy(match + done, match - s.distance, size);
        __syncwarp();
    }
}

// A sink for sequences that writes their output at once.
struct Expander {
    const u8* in;
    u8* out;

    // Takes one sequence from each lane of a mask. Together they produce out[start..stop).
    METHOD bool add_short(const Sequence& s, u32, u32 start, u32 stop) {
        expand(in, out, 0, start, stop, s);
        return true;
    }

    METHOD bool add_long(const Parsed& s, u32 start) {
        expand_long(in, out + start, s);
        return true;
    }
};

// A sink that lists the sequences for tiles.cu, and fails once its room is full.
struct Lister {
    Sequence* sequences;
    u32 room;
    u32 count;

    METHOD bool add_short(const Sequence& s, u32 taken, u32, u32) {
        u32 index = count + lanes_below(taken);
        if (taken >> lane() & 1 && index < room) sequences[index] = s;
        count += __popc(taken);
        return count <= room;
    }

    METHOD bool add_long(const Parsed& s, u32 start) { return add_short(placed(s, start + s.literals + s.match), 1, 0, 0); }
};

// Passes the sequences of `in` to `sink`, and returns whether it took them all and they make exactly `size` bytes. Each
// iteration consumes input, so the loop ends.
template <typename Format, typename Sink> DEVICE bool decode(Bytes in, Sink& sink, u32 size) {
    u32 read = 0, written = 0;
    while (read < in.size) {
        Parsed s = {};
        bool is_short = Format::parse_short(in, read + lane(), s);
        u32 next = s.next - read;
        u32 taken = chain(is_short && next < LANES ? next : lane()) & lanes_where(is_short);
        if (taken) {
            bool mine = taken >> lane() & 1;
            u32 end = written + running_sum(mine ? s.literals + s.match : 0);
            read = from_lane(s.next, 31 - __clz(taken));
            u32 stop = from_lane(end, LANES - 1);
            if (lanes_where(mine && !fits<Format>(s, end, size))) return false;
            if (!sink.add_short(placed(s, end), taken, written, stop)) return false;
            written = stop;
        } else {
            if (!Format::parse(in, read, s)) return false;
            u32 end = written + s.literals + s.match;
            if (!fits<Format>(s, end, size) || !sink.add_long(s, written)) return false;
            read = s.next;
            written = end;
        }
    }
    return written == size;
}

template <typename Format> DEVICE void decode_streams(const Stream* streams, u32 count, PieceStatus* pieces) {
    if (warp() >= count) return;
    Stream stream = streams[warp()];
    PieceStatus* status = pieces + stream.piece;
    Bytes in;
    Found found = open_stream(stream, status, in);
    if (found == STORED) return;
    Expander expander = {in.data, global<u8>(stream.target)};
    if (found == DAMAGED || !decode<Format>(in, expander, stream.target_size)) refuse(status, MALFORMED);
}

template <typename Format> DEVICE void list_streams(const Work& work) {
    parse_job(work, [](Job& job, Bytes in) -> u32 {
        Lister lister = {global<Sequence>(job.area), job.area_size / (u32)sizeof(Sequence), 0};
        if (!decode<Format>(in, lister, job.stream.target_size)) return lister.count > lister.room ? NO_ROOM : MALFORMED;
        set_only_block(job, in.data, lister.count);
        return 0;
    });
}

KERNEL decode_lz4(const Stream* streams, u32 count, PieceStatus* pieces) {
    decode_streams<Lz4>(streams, count, pieces);
}

KERNEL decode_blosclz(const Stream* streams, u32 count, PieceStatus* pieces) {
    decode_streams<BloscLz>(streams, count, pieces);
}

KERNEL parse_lz4(Work work) { list_streams<Lz4>(work); }

KERNEL parse_blosclz(Work work) { list_streams<BloscLz>(work); }
