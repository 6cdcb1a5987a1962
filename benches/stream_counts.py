"""Counts the sequences in compressed chunks, for gpu_counters.py. The chunks are trusted."""

import struct


def _lz4_length(stream: bytes, at: int, start: int) -> tuple[int, int]:
    """Return an LZ4 length that begins as `start`, and the place after it."""
    while start >= 15 and stream[at] == 255:
        start += 255
        at += 1
    return (start + stream[at], at + 1) if start >= 15 else (start, at)


def _lz4_sequences(stream: bytes) -> int:
    total = 0
    at = 0
    while at < len(stream):
        token = stream[at]
        literals, at = _lz4_length(stream, at + 1, token >> 4)
        total += 1
        at += literals
        if at < len(stream):
            _, at = _lz4_length(stream, at + 2, token & 15)
    return total


def blosc_lz4_sequences(frame: bytes) -> int:
    """Return the number of LZ4 sequences in a Blosc frame whose full blocks are split."""
    typesize, size, block = struct.unpack_from("<3xBII", frame)
    total = 0
    for number, at in enumerate(struct.unpack_from(f"<{-(-size // block)}I", frame, 16)):
        decoded = min(block, size - number * block)
        streams = typesize if decoded == block else 1
        for _ in range(streams):
            (stored,) = struct.unpack_from("<I", frame, at)
            total += 0 if stored == decoded // streams else _lz4_sequences(frame[at + 4 : at + 4 + stored])
            at += 4 + stored
    return total


def _literals_section_size(block: bytes) -> int:
    """Return the bytes of a Zstd block's literals section, with its header (RFC 8878, 3.1.1.3.1)."""
    header = int.from_bytes(block[:5], "little")
    kind = header & 3
    size_format = header >> 2 & 3
    if kind >= 2:  # Huffman codes, whose header has the decoded size and then the stored size.
        header_size, bits = ((3, 10), (3, 10), (4, 14), (5, 18))[size_format]
        return header_size + (header >> (4 + bits)) % 2**bits
    header_size, shift = ((1, 3), (2, 4), (1, 3), (3, 4))[size_format]
    is_run = kind == 1
    return header_size + (1 if is_run else header % 256**header_size >> shift)


def _block_sequences(block: bytes) -> int:
    count = block[_literals_section_size(block) :]
    if count[0] < 128:
        return count[0]
    if count[0] < 255:
        return (count[0] - 128) * 256 + count[1]
    return 0x7F00 + int.from_bytes(count[1:3], "little")


def zstd_sequences(frame: bytes) -> list[int]:
    """Return the number of sequences in each compressed block of a Zstd frame."""
    descriptor = frame[4]
    is_single_segment = descriptor >> 5 & 1
    window_bytes = 1 - is_single_segment
    dictionary_bytes = (0, 1, 2, 4)[descriptor & 3]
    size_bytes = (is_single_segment, 2, 4, 8)[descriptor >> 6]
    at = 5 + window_bytes + dictionary_bytes + size_bytes
    counts = []
    while True:
        header = int.from_bytes(frame[at : at + 3], "little")
        kind = ("raw", "run", "compressed")[header >> 1 & 3]
        stored = 1 if kind == "run" else header >> 3
        if kind == "compressed":
            counts.append(_block_sequences(frame[at + 3 : at + 3 + stored]))
        at += 3 + stored
        if header & 1:
            return counts
