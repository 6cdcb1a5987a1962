"""Writes the first inputs of each fuzz target below a folder: python fuzz/seed.py FOLDER."""

import itertools
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import numcodecs
import numpy as np


def samples() -> Iterator[bytes]:
    """Numbers with short matches, with runs and with none."""
    rng = np.random.default_rng(0)
    for count, spread in itertools.product((40, 300, 1000), (1, 6, 1000)):
        yield (np.arange(count) // 5 + rng.integers(0, spread, count)).astype("u4").tobytes()
    for count, spread in itertools.product((100, 480), (3, 10)):
        yield rng.integers(0, spread, count).astype("u8").tobytes()


def blosc() -> Iterator[bytes]:
    for number, data in enumerate(samples()):
        size = struct.pack("<H", len(data))
        yield bytes([1, 91 + number, 3, 64]) + data
        yield b"\2" + size + b"\x80" + numcodecs.LZ4().encode(data)[4:]
        for name in ("blosclz", "lz4", "zlib", "zstd"):
            frame = numcodecs.Blosc(name, shuffle=number % 3, blocksize=1024).encode(np.frombuffer(data, "u4"))
            yield b"\0\2\7\x40" + frame
        yield b"\3" + size + b"\0" + numcodecs.Blosc("blosclz", shuffle=0).encode(data)[24:]


def zstd() -> Iterator[bytes]:
    for data, level in itertools.product(samples(), (1, 7, 19)):
        yield bytes([0, level + 4, 0, 0]) + data
        frame = numcodecs.Zstd(level).encode(data)
        yield b"\1" + len(data).to_bytes(3, "little") + frame
        if len(data) >= 256:
            # With no size and no checksum, a changed frame stays valid more often. Its one block is there twice.
            block = frame[7:]
            yield b"\1\0\x40\0" + frame[:4] + b"\0\x38" + bytes([block[0] & 0xFE]) + block[1:] + block


def shard() -> Iterator[bytes]:
    for options in range(32, 64):
        numbers = struct.pack(">4Q" if options & 2 else "<4Q", 40, 8, 2**64 - 1, 2**64 - 1)
        index = numbers + bytes(options & 4)
        yield bytes([options]) + (index + bytes(64) if options & 1 else bytes(64) + index)


def selection() -> Iterator[bytes]:
    texts = (
        "3",
        "-1, ::-2",
        "..., [3, 0, 3]",
        "[5, 1, 1, 9], 2:9:3",
        "::4611686018427387904",
        "-9223372036854775808:5",
    )
    for rows, text in itertools.product((20, 201), texts):
        yield bytes([rows, 12, 3, 1]) + text.encode()


if __name__ == "__main__":
    for target in (blosc, zstd, shard, selection):
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed-{number}").write_bytes(seed)
