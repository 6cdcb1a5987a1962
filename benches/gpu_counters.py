"""Prints the simulated driver's counts of what the GPU path does, each beside its limit, and fails if one is passed.

    PYTHONPATH=python:tests/cuda-sim tests/cuda-sim/run python benches/gpu_counters.py [--kernels] [SECTION...]

The counts are repeatable, and they are not speeds. The chunks are like those of stores.py, and are made here.
A decoder's count is that of all kernels but `assemble`.
"""

import argparse
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cuda_sim
import numcodecs
import numpy as np
import stores
import zarr
from stream_counts import blosc_lz4_sequences, zstd_sequences

import zarrdirect as zd

ROOT = Path(__file__).resolve().parent.parent
SECTOR = 32
LEGACY_STREAM = 1
# On a device of an H100's size, one chunk's LZ4 streams are few. On the small one they are a full wave.
LARGE_DEVICE = "cuda:0"
SMALL_DEVICE = "cuda:1"
MULTIPROCESSORS = {LARGE_DEVICE: 132, SMALL_DEVICE: 1}
# The simulator can spend minutes on one wave.
ON_THE_GPU = {"decode": "gpu", "timeout": 3600}
BLOSC_LZ4 = {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)}
ZLIB = {"zarr_format": 2, "filters": numcodecs.Shuffle(4), "compressors": numcodecs.Zlib(1)}

Counts = dict[str, int]


class WrongReadError(Exception):
    """A read gave wrong values or took another route, so its counts mean nothing."""


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Give a dict that holds the simulator's counts of what was done within, once it ends."""
    counts: Counts = {}
    cuda_sim.reset()
    yield counts
    counts.update(cuda_sim.report())


def decoding(counts: Counts, counter: str) -> int:
    return counts[counter] - counts[f"{counter}.assemble"]


def steps(levels: int = stores.FULL.step[0]) -> np.ndarray:
    """Return the first levels of one time step of a weather field."""
    shape = (levels, *stores.FULL.step[1:])
    return stores.steps(np.random.default_rng(0), shape, *stores.VARIABLES["t"])


class Bench:
    """Writes chunks to a folder, counts their reads, and prints the table."""

    def __init__(self, folder: Path, shows_kernels: bool) -> None:
        self.folder = folder
        self.shows_kernels = shows_kernels
        self.failures = 0

    def show(self, what: str, value: float, limit: float | None = None) -> None:
        is_over = limit is not None and value > limit
        self.failures += is_over
        figure = f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
        bound = "" if limit is None else f"{limit:,}"
        print(f"{what:72}{figure:>12}{bound:>12}{'  OVER' * is_over}".rstrip(), flush=True)

    def show_kernels(self, counts: Counts, size: int) -> None:
        print(
            f"    {'kernel':16}{'launches':>9}{'instructions/B':>16}{'sectors/B':>11}{'chain cycles':>14}"
            f"{'block cycles':>15}{'lanes':>7}{'bank conflicts':>16}"
        )
        for name, launches in counts.items():
            counter, _, kernel = name.partition(".")
            if counter == "launches" and kernel and launches:
                instructions = counts[f"warp_instructions.{kernel}"]
                print(
                    f"    {kernel:16}{launches:9}{instructions / size:16.2f}{counts[f'sectors.{kernel}'] / size:11.2f}"
                    f"{counts[f'chain_cycles.{kernel}']:14,}{counts[f'block_cycles.{kernel}']:15,}"
                    f"{counts[f'active_lanes.{kernel}'] / instructions:7.1f}{counts[f'bank_conflicts.{kernel}']:16,}"
                )

    def write_chunk(self, values: np.ndarray, **codecs: Any) -> tuple[Path, bytes]:
        """Write an array of one chunk, by default in Zstd, and return its path and the stored chunk."""
        store = Path(tempfile.mkdtemp(dir=self.folder))
        keys = {"name": "v2", "separator": "."}
        zarr.create_array(store, data=values, chunks=values.shape, chunk_key_encoding=keys, **codecs)
        return store, (store / ".".join("0" * values.ndim)).read_bytes()

    @functools.cached_property
    def volume(self) -> Path:
        """A store of 64 chunks like those of `volume`."""
        stores.volume(self.folder, np.random.default_rng(0), stores.FULL._replace(volume=(32, 512, 512)))
        return self.folder / "volume.zarr"

    def count_read(self, store: Path, kernel: str, selection: Any = ..., device: str = LARGE_DEVICE) -> Counts:
        """Return the counts of a read, which must be right, and decoded on the GPU by way of `kernel`."""
        array = zd.open(store, device=device, **ON_THE_GPU)
        with counting() as counts:
            values = array[selection].numpy()
        stats = array.stats()
        if values.tobytes() != zarr.open_array(store)[selection].tobytes():
            raise WrongReadError("the values are wrong")
        if stats["chunks_cpu"] or stats["pieces_refused"] or not stats["chunks_gpu"]:
            raise WrongReadError("the GPU did not decode every chunk")
        if counts["nvcomp_calls"] or not counts.get(f"launches.{kernel}"):
            raise WrongReadError(f"{kernel} did not decode the chunks")
        if self.shows_kernels:
            self.show_kernels(counts, values.nbytes)
        return counts | {"bytes": values.nbytes, "waves": stats["waves"]}

    def show_per_byte(self, name: str, counts: Counts, counter: str, limit: float | None = None) -> None:
        what = f"{counter.replace('_', ' ').capitalize()} a byte, {name}"
        self.show(what, decoding(counts, counter) / counts["bytes"], limit)

    def run_first_use_checks(self) -> None:
        """Use each decoder on each device, since the first use runs a self-check that is not to be counted."""
        values = steps(1)[:, :8]
        chunks = [self.write_chunk(values, **codecs)[0] for codecs in ({}, BLOSC_LZ4, ZLIB)]
        # Its streams are long enough to be tiled.
        chunks.append(self.write_chunk(steps(1)[:, :64], **BLOSC_LZ4)[0])
        for device, multiprocessors in MULTIPROCESSORS.items():
            cuda_sim.set("multiprocessors", multiprocessors)
            for store in chunks:
                zd.open(store, device=device, **ON_THE_GPU).read().numpy()


def steps_zstd(bench: Bench) -> None:
    store, frame = bench.write_chunk(steps())
    counts = bench.count_read(store, "zstd_entropy")
    bench.show_per_byte("steps-zstd", counts, "warp_instructions", 14)
    bench.show_per_byte("steps-zstd", counts, "sectors", 2.2)
    # All blocks are decoded at once, so the chain is that of the block with the most sequences.
    per_sequence = counts["chain_cycles.zstd_entropy"] / max(zstd_sequences(frame))
    bench.show("Chain cycles a Zstd sequence", per_sequence, 220)
    bench.show("Chain cycles, one steps-zstd chunk", decoding(counts, "chain_cycles"), 4_500_000)
    bench.show("Block cycles, one steps-zstd chunk", decoding(counts, "block_cycles"))
    bench.show("Zstd launches a wave", decoding(counts, "launches") / counts["waves"], 10)


def long_matches(bench: Bench) -> None:
    """Count Zstd chunks whose bytes are many matches away from their literals."""
    rng = np.random.default_rng(0)
    patch_chunk = zarr.create_array({}, shape=(16, 16, stores.FULL.patches), dtype="i8").chunks
    levels = steps(4)
    masked = np.where(levels > levels.mean(), levels, np.nan)
    masked[1] = np.nan
    chunks = {
        "patches, uniform classes": rng.integers(0, 4, patch_chunk),
        "patches, Poisson counts": rng.poisson(3, patch_chunk),
        "runs of NaN": masked,
        "repeated rows": np.repeat(levels[:, :1], levels.shape[1], axis=1),
    }
    for name, values in chunks.items():
        store, _ = bench.write_chunk(values)
        bench.show_per_byte(name, bench.count_read(store, "zstd_entropy"), "warp_instructions", 18)


def volume(bench: Bench) -> None:
    one = bench.count_read(bench.volume, "zstd_entropy", np.s_[:32, :64, :64])
    bench.show_per_byte("volume", one, "warp_instructions", 6)
    many = bench.count_read(bench.volume, "zstd_entropy")
    bench.show("Zstd launches a wave, 1 chunk of volume", decoding(one, "launches") / one["waves"], 10)
    bench.show("Zstd launches a wave, 64 chunks of volume", decoding(many, "launches") / many["waves"], 10)


def images(bench: Bench) -> None:
    store, _ = bench.write_chunk(zarr.open_array(bench.volume)[:8])
    bench.show_per_byte("unshuffled 16-bit images", bench.count_read(store, "zstd_entropy"), "sectors", 7)


def lz4(bench: Bench) -> None:
    store, frame = bench.write_chunk(steps(), **BLOSC_LZ4)
    full_wave = bench.count_read(store, "decode_lz4", device=SMALL_DEVICE)
    per_sequence = decoding(full_wave, "warp_instructions") / blosc_lz4_sequences(frame)
    bench.show("Warp instructions an LZ4 sequence in a full wave, long copies included", per_sequence, 64)
    bench.show("Chain cycles, one steps-lz4 chunk in a full wave", decoding(full_wave, "chain_cycles"))
    alone = bench.count_read(store, "parse_lz4")
    ratio = decoding(alone, "chain_cycles") / decoding(full_wave, "chain_cycles")
    bench.show("Chain cycles, one steps-lz4 chunk alone, over those", ratio, 0.35)


def bit_shuffle(bench: Bench) -> None:
    """Count a chunk like those that `repack` writes for crops, with each of the two shuffles that it chooses from."""
    totals = []
    for shuffle in (numcodecs.Blosc.SHUFFLE, numcodecs.Blosc.BITSHUFFLE):
        codecs = BLOSC_LZ4 | {"compressors": numcodecs.Blosc("lz4", 5, shuffle)}
        store, _ = bench.write_chunk(steps(1)[:, :64, :64], **codecs)
        totals.append(bench.count_read(store, "decode_lz4", device=SMALL_DEVICE)["warp_instructions"])
    bench.show("Warp instructions with assembly, bit shuffle over byte shuffle", totals[1] / totals[0], 1)


def deflate(bench: Bench) -> None:
    store, _ = bench.write_chunk(steps(1), **ZLIB)
    counts = bench.count_read(store, "inflate")
    for counter in ("warp_instructions", "sectors", "chain_cycles"):
        bench.show_per_byte("1 MB of steps in zlib with shuffle", counts, counter)


def assembly(bench: Bench) -> None:
    values = steps(4)
    store, _ = bench.write_chunk(values, **BLOSC_LZ4)
    array = zd.open(store, device=SMALL_DEVICE, **ON_THE_GPU)
    cases = {
        "a whole chunk": (np.s_[:], None),
        "a whole chunk, to bfloat16": (np.s_[:], "bfloat16"),
        "an unaligned 256 x 256 crop": (np.s_[:, 37:293, 101:357], None),
    }
    for name, (selection, dtype) in cases.items():
        with counting() as counts:
            output = array.read(selection, dtype=dtype)
        # No kernel can do with less than the selected bytes of each byte plane, and the output.
        elements = np.arange(values.size).reshape(values.shape)[selection]
        fewest = values.itemsize * len(np.unique(elements // SECTOR)) + -(-output.nbytes // SECTOR)
        bench.show(f"Assembly's sectors over the fewest possible: {name}", counts["sectors.assemble"] / fewest, 1.25)
        bench.show("  Warp instructions for 128 elements", 128 * counts["warp_instructions.assemble"] / elements.size)


def warm(bench: Bench) -> None:
    rng = np.random.default_rng(0)
    stores.table(bench.folder, rng, stores.FULL._replace(table_rows=4000))
    array = zd.open(bench.folder / "rows.zarr", device=LARGE_DEVICE)

    def batches(number: int) -> list[zd.Tensor]:
        return [array.read_batch(rng.integers(len(array), size=32).tolist()) for _ in range(number)]

    batches(4)
    with counting() as counts:
        for _ in range(200):
            batches(1)[0].record_stream(LEGACY_STREAM)
    for name in ("device_allocations", "pinned_allocations", "context_synchronizations", "host_synchronizations"):
        bench.show(f"{name.replace('_', ' ').capitalize()} in 200 warm batches", counts[name], 0)


def registers(bench: Bench) -> None:
    tools = subprocess.check_output([ROOT / "scripts/nvidia-tools"], text=True).strip()
    ptxas = [f"{tools}/cuda/nvidia/cuda_nvcc/bin/ptxas", "-v", "-arch=sm_90", "-o", os.devnull]
    for module in sorted((ROOT / "kernels").glob("*.ptx")):
        report = subprocess.check_output([*ptxas, module], stderr=subprocess.STDOUT, text=True)
        for kernel, count in sorted(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", report, re.DOTALL)):
            bench.show(f"Registers a thread by ptxas for sm_90, {kernel}", int(count))


SECTIONS = {
    section.__name__.replace("_", "-"): section
    for section in (steps_zstd, long_matches, volume, images, lz4, bit_shuffle, deflate, assembly, warm, registers)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; by default all")
    parser.add_argument("--kernels", action="store_true", help="also print the counts of each kernel in each read")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    if not cuda_sim.active():
        parser.error("run it under tests/cuda-sim/run")
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.kernels)
        bench.run_first_use_checks()
        cuda_sim.set("count_cycles", 1)
        print(f"{'Simulated count':72}{'Value':>12}{'Limit':>12}")
        for name in arguments.sections or SECTIONS:
            try:
                SECTIONS[name](bench)
            except WrongReadError as error:
                print(f"{name}: FAILED: {error}", flush=True)
                bench.failures += 1
    if bench.failures:
        sys.exit(f"{bench.failures} of the counts passed their limits or could not be taken")


if __name__ == "__main__":
    main()
