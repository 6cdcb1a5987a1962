"""Bytes that exercise a decoder, and damage to their streams."""

import numpy as np


def repetitive(rng, size):
    """Bytes with literals and matches of every length, at distances from one to beyond a window."""
    data = bytearray(rng.bytes(4))
    while len(data) < size:
        length = int(rng.integers(1, rng.choice([8, 8, 8, 40, 300, 2000])))
        if rng.integers(3) == 0:
            data += rng.bytes(length)
        else:
            pattern = data[-int(rng.integers(1, rng.choice([2, 8, 40, 9000, 70_000]))) :]
            data += (pattern * (length // len(pattern) + 1))[:length]
    return bytes(data[:size])


def smooth(rng, size):
    steps = np.arange(size // 4 + 1)
    return np.round(280 + 10 * np.sin(steps / 300) + rng.normal(0, 0.05, steps.size), 2).astype("f4").tobytes()[:size]


def nan_runs(rng, size):
    field = np.frombuffer(smooth(rng, size + 4 - size % 4), "f4").copy()
    for start in rng.integers(0, field.size, 3):
        field[start : start + field.size // 3] = np.nan
    return field.tobytes()[:size]


def repeated_rows(rng, size):
    row = smooth(rng, int(rng.integers(1, 12_000)))
    return (row * (size // len(row) + 1))[:size]


def counting(rng, size):
    """Rising integers, whose matches repeat one distance through whole blocks."""
    return (np.arange(size // 8 + 1) * int(rng.integers(1, 4))).tobytes()[:size]


KINDS = {
    "smooth": smooth,
    "noise": lambda rng, size: rng.bytes(size),
    # Its Huffman codes all have one length, so a decoder that starts inside one never falls into step.
    "eight values": lambda rng, size: rng.integers(0, 8, size, "u1").tobytes(),
    "skewed": lambda rng, size: np.minimum(rng.geometric(0.08, size), 255).astype("u1").tobytes(),
    "NaN runs": nan_runs,
    "repeated rows": repeated_rows,
    "counting": counting,
    "constant": lambda rng, size: rng.bytes(1) * size,
    "repetitive": repetitive,
}


def lz4_of_boundary_lengths(rng, size):
    """A stream of numcodecs' LZ4, whose lengths lie on both sides of each size at which a parser changes its method."""

    def split(length):
        extra = b"\xff" * ((length - 15) // 255) + bytes([(length - 15) % 255]) if length >= 15 else b""
        return min(length, 15), extra

    def draw():
        return int(rng.choice([0, 14, 99, 269, 524, 3198, 4094], p=[0.94, 0.03, 0.01, 0.01, 0.004, 0.003, 0.003]))

    stored, written = bytearray(size.to_bytes(4, "little")), 0
    while True:
        literals, match = max(draw() + int(rng.integers(3)), not written), draw() + int(rng.integers(3))
        is_last = written + literals + match + 4 > size - 12
        literals = size - written if is_last else literals
        (high, more_literals), (low, more_match) = split(literals), split(0 if is_last else match)
        stored += bytes([high << 4 | low]) + more_literals + rng.bytes(literals)
        if is_last:
            return bytes(stored)
        stored += int(rng.integers(1, min(written + literals, 65_535) + 1)).to_bytes(2, "little") + more_match
        written += literals + match + 4


def mutations(rng, stored, count):
    for _ in range(count):
        changed = bytearray(stored)
        # Headers, tables and the last sequences hold most of what can go wrong.
        at = int(rng.choice([rng.integers(40), -1 - rng.integers(16), *rng.integers(len(stored), size=2)]))
        at %= len(stored)
        match rng.integers(5):
            case 0:
                changed[at] ^= 1 << int(rng.integers(8))
            case 1:
                changed[at] = rng.choice([0, 0x0F, 0xF0, 0xFF])
            case 2:
                run = len(changed[at:][: rng.integers(2, 80)])
                changed[at : at + run] = bytes([rng.choice([0, 0xFF])]) * run
            case 3:
                del changed[at]
                changed.append(0)
            case 4:
                del changed[at:]
        yield bytes(changed)
