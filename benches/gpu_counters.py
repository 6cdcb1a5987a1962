"""Prints the simulated driver's counts of what the GPU path does. They are repeatable, and they are not speeds.

    PYTHONPATH=python:tests/cuda-sim tests/cuda-sim/run python benches/gpu_counters.py DIR

DIR holds the stores that stores.py writes.
"""

import argparse
import struct
from pathlib import Path

import cuda_sim
import numpy as np

import zarrdirect as zd

SECTOR = 32
LEGACY_STREAM = 1


def count(work):
    cuda_sim.reset()
    result = work()
    return result, cuda_sim.report()


def length(stream, at, start):
    """An LZ4 length that begins as `start`, and the place after it."""
    while start >= 15 and stream[at] == 255:
        start, at = start + 255, at + 1
    return (start + stream[at], at + 1) if start >= 15 else (start, at)


def sequences(stream):
    total = at = 0
    while at < len(stream):
        token = stream[at]
        literals, at = length(stream, at + 1, token >> 4)
        total, at = total + 1, at + literals
        if at < len(stream):
            _, at = length(stream, at + 2, token & 15)
    return total


def frame_sequences(frame):
    """The LZ4 sequences of a Blosc frame whose full blocks are split."""
    typesize, size, block = struct.unpack_from("<3xBII", frame)
    total = 0
    for number, at in enumerate(struct.unpack_from(f"<{-(-size // block)}I", frame, 16)):
        decoded = min(block, size - number * block)
        streams = typesize if decoded == block else 1
        for _ in range(streams):
            (stored,) = struct.unpack_from("<I", frame, at)
            total += 0 if stored == decoded // streams else sequences(frame[at + 4 : at + 4 + stored])
            at += 4 + stored
    return total


def fewest_sectors(array, selection, output):
    """The sectors that hold the selected bytes of each byte plane of one chunk, and the output."""
    elements = np.arange(np.prod(array.shape[1:])).reshape(array.shape[1:])[selection[1:]]
    return array.dtype.itemsize * len(np.unique(elements // SECTOR)) + -(-output.nbytes // SECTOR)


def show(what, figure, target=""):
    print(f"{what:68}{figure:>8}  {target}")


def kernels(store):
    array = zd.open(store, device="cuda:0", decode="gpu")
    array[0, 0, 0]
    _, counts = count(lambda: array[0])
    each = counts["warp_instructions.decode_lz4"] / frame_sequences((store / "0.0.0.0").read_bytes())
    show("LZ4 warp instructions a sequence, long copies included", f"{each:.1f}", "target 64")
    cases = {
        "a whole chunk": (np.s_[0, :], None),
        "a whole chunk, to bfloat16": (np.s_[0, :], "bfloat16"),
        "an unaligned 256 x 256 crop": (np.s_[0, :, 37:293, 101:357], None),
    }
    for name, (selection, dtype) in cases.items():
        output, counts = count(lambda: array.read(selection, dtype=dtype))  # noqa: B023
        ratio = counts["sectors.assemble"] / fewest_sectors(array, selection, output)
        show(f"assemble sectors over the fewest possible: {name}", f"{ratio:.2f}", "target 1.25")
        show(
            "  warp instructions for 128 elements",
            f"{128 * counts['warp_instructions.assemble'] / np.prod(output.shape):.0f}",
        )


def waves(store):
    array = zd.open(store, device="cuda:0", decode="gpu")
    for chunks, selection in {1: np.s_[:32, :64, :64], 64: np.s_[:32, :512, :512]}.items():
        before = array.stats()["waves"]
        _, counts = count(lambda: array[selection])  # noqa: B023
        calls = (counts["launches"] + counts["nvcomp_calls"]) / (array.stats()["waves"] - before)
        show(f"launches and nvCOMP calls a wave, for {chunks} Blosc Zstd chunks", f"{calls:.0f}")


def warm(store):
    array, rng = zd.open(store, device="cuda:0"), np.random.default_rng(0)

    def batches(number):
        return [array.read_batch(rng.integers(len(array), size=32).tolist()) for _ in range(number)]

    batches(4)
    _, counts = count(lambda: [batches(1)[0].record_stream(LEGACY_STREAM) for _ in range(200)])
    for name in ("device_allocations", "pinned_allocations", "context_synchronizations", "host_synchronizations"):
        show(f"{name.replace('_', ' ')} in 200 warm batches", counts[name], "target 0")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stores", type=Path)
    stores = parser.parse_args().stores
    if not cuda_sim.active():
        parser.error("run it under tests/cuda-sim/run")
    kernels(stores / "steps-lz4.zarr")
    waves(stores / "volume.zarr")
    warm(stores / "rows.zarr")
