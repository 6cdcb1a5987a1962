"""Measures `repack` against xarray's rechunk and write, crops from its result against the source, and its peak memory.

    python benches/stores.py DIR
    python benches/repack.py DIR [--rounds N]

The source is one year of the weather stores, read from the page cache. `repack`'s time includes flushing every shard
and reading it back, and xarray's includes neither. It exits with 1 if an aim is missed.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from zarr.codecs import BloscCodec

import zarrdirect as zd

# These are the crops of the race.
SAMPLE = {"time": 1, "level": 2, "latitude": 128, "longitude": 128}
CROPS_A_BATCH = 16
BATCHES = 40

WRITING_AIM = 2
CROPS_AIM = 5

PEAK_MEMORY = """
import ast, sys, zarrdirect as zd
def peak():
    return 1024 * next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
before = peak()
zd.repack(sys.argv[1], sys.argv[2], ast.literal_eval(sys.argv[3]), memory=int(sys.argv[4]))
print(peak() - before)
"""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def write_with_xarray(source: Path, target: Path, chunks: tuple[int, ...], shards: tuple[int, ...] | None) -> None:
    """Rechunks and writes with the codec that `repack` uses."""
    dataset = xr.open_zarr(source).drop_encoding().chunk(dict(zip(SAMPLE, shards or chunks, strict=True)))
    layout = {"chunks": chunks, "shards": shards, "compressors": [BloscCodec(cname="lz4", shuffle="shuffle")]}
    dataset.to_zarr(target, zarr_format=3, encoding=dict.fromkeys(dataset.data_vars, layout))


def time_writers(source: Path, folder: Path, result: Any, rounds: int) -> dict[str, float]:
    """Returns the median seconds of each writer. The writers take turns."""
    writers: dict[str, Callable[[Path], object]] = {
        "repack": lambda target: zd.repack(source, target, SAMPLE, progress=False),
        "xarray, the same layout": lambda target: write_with_xarray(source, target, result.chunks, result.shards),
        "xarray, a file for each sample": lambda target: write_with_xarray(source, target, (*SAMPLE.values(),), None),
    }
    times: dict[str, list[float]] = {name: [] for name in writers}
    for _ in range(rounds):
        for name, write in writers.items():
            os.sync()
            times[name].append(seconds(lambda: write(folder / "timed.zarr")))  # noqa: B023
            shutil.rmtree(folder / "timed.zarr")
    return {name: statistics.median(each) for name, each in times.items()}


def time_crops(arrays: list[Any], rounds: int) -> list[float]:
    """Returns the median seconds that each array takes for the same random crops, after checking that they agree."""
    lengths = np.array(list(SAMPLE.values()))
    origins = np.random.default_rng(0).integers(
        0, arrays[0].shape - lengths + 1, (BATCHES, CROPS_A_BATCH, len(lengths))
    )
    batches = [[tuple(map(slice, origin.tolist(), (origin + lengths).tolist())) for origin in each] for each in origins]
    np.testing.assert_array_equal(*(np.asarray(array.read_batch(batches[0])) for array in arrays))

    def read_all(array: Any) -> None:
        for batch in batches:
            array.read_batch(batch)

    # The first two passes bring the files into the page cache.
    times = [[seconds(lambda: read_all(array)) for array in arrays] for _ in range(2 + 3 * rounds)]  # noqa: B023
    return [statistics.median(each) for each in zip(*times[2:], strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path, help="the folder of benches/stores.py's stores")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    source = arguments.dir / "weather/2019.zarr"
    stored = sum(len(path.read_bytes()) for path in source.rglob("*") if path.is_file())

    with tempfile.TemporaryDirectory(dir=arguments.dir) as name:
        folder = Path(name)
        report = zd.repack(source, folder / "crops.zarr", SAMPLE, progress=False)
        before, after = (zd.open(store / "t", device="cpu") for store in (source, folder / "crops.zarr"))
        print(f"{report['bytes'] / 1e6:.0f} MB of values, in chunks of {after.chunks} and shards of {after.shards}")
        print(f"stored: {report['stored_bytes'] / 1e6:.0f} MB, where the source has {stored / 1e6:.0f} MB", flush=True)

        from_source, from_result = time_crops([before, after], arguments.rounds)
        crops_lead = from_source / from_result
        print(f"crops from the result: {crops_lead:.1f} times as fast as from the source (aim {CROPS_AIM})")

        memory = report["bytes"] // 10
        command = [sys.executable, "-c", PEAK_MEMORY, source, folder / "small.zarr", repr(SAMPLE), str(memory)]
        peak = int(subprocess.check_output(command))
        print(f"with memory={memory / 1e6:.0f}MB, the process grew by {peak / 1e6:.0f} MB at its peak", flush=True)

        times = time_writers(source, folder, after, arguments.rounds)
    for writer, taken in times.items():
        print(f"{writer:32}{taken:7.2f} s {report['bytes'] / taken / 1e6:7.0f} MB/s")
    writing_lead = min(taken for writer, taken in times.items() if writer != "repack") / times["repack"]
    print(f"repack: {writing_lead:.1f} times as fast as xarray at its best (aim {WRITING_AIM})")
    return int(writing_lead < WRITING_AIM or crops_lead < CROPS_AIM or peak > memory)


if __name__ == "__main__":
    sys.exit(main())
