// Parses zlib and gzip streams into the sequences that tiles.cu executes: https://www.rfc-editor.org/rfc/rfc1951
// It is safe on any input, and accepts no stream that libdeflate refuses.
//
// Deflate has no index of its blocks, so one warp parses a whole stream. But Huffman codes self-synchronise: a decoder
// that starts in the middle of a code soon reaches a true boundary. So each lane takes a slice of the next 4 KiB and
// guesses where its first code starts. It guesses again until that is where the previous lane stopped.
#include "deflate_codes.cuh"
#include "deflate_wrapper.cuh"
#include "job.cuh"

// An odd number of words puts the lanes' slices in different banks of shared memory.
constexpr u32 SLICE_WORDS = 33;
constexpr u32 SLICE_BITS = 32 * SLICE_WORDS;

// The first slice may start late in its word, and the last code may run on for 48 bits.
constexpr u32 WINDOW_WORDS = LANES * SLICE_WORDS + 4;
constexpr u32 HEADER_WORDS = (DeflateCodes::MOST_DESCRIPTION_BITS + 3) / 32 + 4;

// A lane makes its first guess by decoding from this many bits before its slice.
constexpr u32 RUN_UP_BITS = 512;

// A block takes thousands of instructions however short it is, so a stream may have only one block for this many bytes
// of output.
constexpr u32 BYTES_A_BLOCK = 256;
constexpr u32 SPARE_BLOCKS = 64;

struct InflateScratch {
    u32 window[WINDOW_WORDS];
    DeflateCodes codes;
};

// Counts the output of a stream so far.
struct Output {
    u32 bytes, literals, matches;
};

enum Stop : u32 { SLICE_END, BLOCK_END, BAD_CODE };

// Decodes, on one lane, the codes that start between `position` and `end`, and adds their counts to `output`. If WRITES
// is set, it also writes them to `sequences` and `literals`.
template <bool WRITES>
DEVICE Stop decode_slice(const InflateScratch& scratch, u32& position, u32 end, Output& output,
                         Sequence* sequences = nullptr, u8* literals = nullptr) {
#pragma unroll 1
    while (position < end) {
        u32 bits = bits_at(scratch.window, position);
        u32 entry = scratch.codes.literals.decode(bits);
        u32 symbol = entry >> 4;
        position += entry & 15;
        if (symbol < 256) {
            if (WRITES) literals[output.literals] = symbol;
            output.literals++;
            output.bytes++;
            continue;
        }
        u32 code = symbol - 257;
        if (code > 28) return symbol == 256 ? BLOCK_END : BAD_CODE;
        u32 extra = code < 8 || code == 28 ? 0 : code / 4 - 1;
        u32 length = (code < 8 ? code : code == 28 ? 255 : (4 + code % 4) << extra) + 3 + bit_field(bits, entry & 15, extra);
        position += extra;

        bits = bits_at(scratch.window, position);
        entry = scratch.codes.distances.decode(bits);
        code = entry >> 4;
        if (code > 29) return BAD_CODE;
        extra = code < 4 ? 0 : code / 2 - 1;
        position += (entry & 15) + extra;
        if (WRITES) {
            u32 distance = (code < 4 ? code : (2 + code % 2) << extra) + 1 + bit_field(bits, entry & 15, extra);
            sequences[output.matches] = {output.bytes + length, output.bytes, output.literals - output.bytes, distance};
        }
        output.matches++;
        output.bytes += length;
    }
    return SLICE_END;
}

// The state of the parser of one stream. All lanes hold the same values.
struct Inflater {
    Bytes in;
    u32 size;
    // There is room for a match for every three bytes and one more, and for a literal for every byte.
    Sequence* sequences;
    u8* literals;
    InflateScratch& scratch;
    // The byte and the bit within it that come next.
    u32 at, bit;
    Output output;

    // Loads `count` words into the window, starting with the one that holds the next bit, and returns that bit's
    // position in the window.
    METHOD u32 load_window(u32 count) {
        Words words(in.data + at, min(in.size - at, 4 * count));
        __syncwarp();
#pragma unroll 2
        for (u32 i = lane(); i < count; i += LANES) scratch.window[i] = words[i];
        __syncwarp();
        return words.first_bit() + bit;
    }

    // Moves `bits` bits forward, and returns false if that passes the end of the input.
    METHOD bool advance(u32 bits) {
        at += (bit + bits) / 8;
        bit = (bit + bits) % 8;
        return at + (bit > 0) <= in.size;
    }

    METHOD bool copy_stored_block() {
        at += bit > 0;
        bit = 0;
        u32 lengths = padded32(in, at);
        u32 length = lengths & 0xffff;
        if ((length ^ lengths >> 16) != 0xffff || at + 4 + length > in.size || length > size - output.bytes) return false;
        copy(literals + output.literals, in.data + at + 4, length);
        at += 4 + length;
        output.literals += length;
        output.bytes += length;
        return true;
    }

    // Decodes one window of a compressed block.
    METHOD Stop decode_window() {
        u32 first = load_window(WINDOW_WORDS);
        u32 slice = first + lane() * SLICE_BITS;
        u32 start = lane() == 0 ? slice : slice - RUN_UP_BITS;
        Output own = {};
        if (decode_slice<false>(scratch, start, slice, own) != SLICE_END) start = slice;

        // Each round corrects at least the first wrong lane, so there are at most 32 rounds.
        u32 end = 0;
        Stop stop = SLICE_END;
        u32 last;
        for (bool is_wrong = true;;) {
            if (is_wrong) {
                own = {};
                end = start;
                stop = decode_slice<false>(scratch, end, slice + SLICE_BITS, own);
            }
            u32 stopped = lanes_where(stop != SLICE_END);
            u32 earlier_end = __shfl_up_sync(ALL_LANES, end, 1);
            is_wrong = lane() > 0 && (stopped << 1 >> lane() & 1) == 0 && earlier_end != start;
            if (is_wrong) start = earlier_end;
            last = stopped ? __ffs(stopped) - 1 : LANES - 1;
            if (lanes_where(is_wrong && lane() <= last) == 0) break;
        }

        Output after = {output.bytes + running_sum(own.bytes), output.literals + running_sum(own.literals),
                        output.matches + running_sum(own.matches)};
        output = {from_lane(after.bytes, last), from_lane(after.literals, last), from_lane(after.matches, last)};
        if (output.bytes > size || !advance(from_lane(end, last) - first)) return BAD_CODE;
        Output before = {after.bytes - own.bytes, after.literals - own.literals, after.matches - own.matches};
        if (lane() <= last) decode_slice<true>(scratch, start, slice + SLICE_BITS, before, sequences, literals);
        return (Stop)from_lane(stop, last);
    }

    // Parses the whole stream, and returns 0 or a Refusal.
    METHOD u32 run() {
        enum Type : u32 { STORED, FIXED, DESCRIBED };
        bool is_last = false;
        for (u32 blocks = 0; !is_last; blocks++) {
            if (blocks > SPARE_BLOCKS + size / BYTES_A_BLOCK) return NO_ROOM;
            u32 first = load_window(HEADER_WORDS);
            u32 header = bits_at(scratch.window, first);
            u32 type = header >> 1 & 3;
            u32 position = first + 3;
            is_last = header & 1;
            bool is_valid = type == STORED || (type == FIXED && scratch.codes.build_fixed()) ||
                            (type == DESCRIBED && scratch.codes.build_described(scratch.window, position));
            if (!is_valid || !advance(position - first)) return MALFORMED;
            Stop stop = type != STORED ? SLICE_END : copy_stored_block() ? BLOCK_END : BAD_CODE;
            while (stop == SLICE_END) stop = decode_window();
            if (stop == BAD_CODE) return MALFORMED;
        }
        if (output.bytes != size || at + (bit > 0) != in.size) return MALFORMED;
        if (lane() == 0) sequences[output.matches] = {size, size, output.literals - size, 0};
        return 0;
    }
};

// Each warp parses one stream. Some writers confuse the names zlib and gzip, so the first byte decides, as it does on
// the CPU.
KERNEL inflate(Work work) {
    __shared__ InflateScratch all_scratch[WARPS];
    InflateScratch& scratch = all_scratch[threadIdx.x / LANES];
    parse_job(work, [&](Job& job, Bytes in) -> u32 {
        u32 size = job.stream.target_size;
        bool is_gzip = in.data[0] == 0x1f && job.stream.container == BARE;
        Bytes deflate;
        u32 checksum;
        if (!(is_gzip ? open_gzip(in, size, deflate, checksum) : open_zlib(in, deflate, checksum))) return MALFORMED;
        u64 sequence_bytes = (u64)(size / 3 + 1) * sizeof(Sequence);
        if (sequence_bytes + size > job.area_size) return NO_ROOM;
        Inflater inflater = {deflate, size, global<Sequence>(job.area), global<u8>(job.area + sequence_bytes), scratch};
        if (u32 refusal = inflater.run()) return refusal;
        set_only_block(job, inflater.literals, inflater.output.matches + 1);
        if (lane() == 0) {
            job.check = is_gzip ? CRC32 : ADLER32;
            job.expected_sum = checksum;
        }
        return 0;
    });
}
