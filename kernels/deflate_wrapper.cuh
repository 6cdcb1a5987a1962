// Finds the Deflate stream, and the checksum of its output, inside zlib's or gzip's wrapper.
#pragma once
#include "stream.cuh"

// https://www.rfc-editor.org/rfc/rfc1950#section-2.2
DEVICE bool open_zlib(Bytes in, Bytes& deflate, u32& checksum) {
    if (in.size < 7) return false;
    u32 method = in.data[0], flags = in.data[1];
    deflate = {in.data + 2, in.size - 6};
    checksum = __byte_perm(little_endian32(in.data + in.size - 4), 0, 0x0123);
    return (method & 0x8f) == 8 && (method << 8 | flags) % 31 == 0 && (flags & 0x20) == 0;
}

// Moves `at` past the next zero byte, or past the end.
DEVICE void skip_text(Bytes in, u32& at) {
    u32 zeros;
    while ((zeros = lanes_where(at + lane() >= in.size || in.data[at + lane()] == 0)) == 0) at += LANES;
    at += __ffs(zeros);
}

// Opens a single gzip member that decodes to `size` bytes. A header with its own checksum is refused.
// https://www.rfc-editor.org/rfc/rfc1952#section-2.3
DEVICE bool open_gzip(Bytes in, u32 size, Bytes& deflate, u32& checksum) {
    enum Flag : u32 { TEXT = 1, EXTRA = 4, NAME = 8, COMMENT = 16 };
    if (in.size < 19) return false;
    u32 start = little_endian32(in.data);
    u32 flags = start >> 24;
    if ((start & 0xffffff) != 0x088b1f || (flags & ~(TEXT | EXTRA | NAME | COMMENT))) return false;
    u32 at = flags & EXTRA ? 12 + little_endian16(in.data + 10) : 10;
    if (flags & NAME) skip_text(in, at);
    if (flags & COMMENT) skip_text(in, at);
    deflate = {in.data + at, in.size - 8 - at};
    checksum = little_endian32(in.data + in.size - 8);
    return at + 8 < in.size && little_endian32(in.data + in.size - 4) == size;
}
