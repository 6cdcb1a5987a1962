"""Shows how reading scales with threads, and how time and memory scale with the size of the data.

    python scaling.py DIR [--rounds N]

DIR holds the stores that stores.py writes. The stores of two sizes are written to a temporary folder within it.
Settings take turns within each round, and a figure is the median over rounds.
"""

import argparse
import functools
import itertools
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

import zarrdirect as zd

ROW = 256
BATCH = 100

BATCHES = {"steps-lz4": range(8), "steps-zstd": range(8), "volume": [np.s_[:, :512]]}

# The rows of the smaller store, the files of both, and the jobs.
SIZES = [
    (5000, (5000, 50_000), ["read", "epoch"]),
    (50_000, (50, 50), ["epoch"]),
    (50_000, (50, 500), ["read", "epoch"]),
    (50_000, (500, 5000), ["epoch"]),
    (50_000, (5000, 50_000), ["epoch"]),
    (2_000_000, (200, 2000), ["stretch"]),
]

# A stretch is this part of an epoch. A store of more rows than these has one file under all its keys, to fit the disk.
STRETCH = 50
COPIED_ROWS = 500_000


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.1f} to {max(ratios):.1f})"


def start(job: str, path: Path) -> subprocess.Popen:
    """A process that runs `measure`. The shell's fork gives it a peak memory of its own, and not this one's."""
    command = ["sh", "-c", '"$@"; :', "-", sys.executable, __file__, "--measure", job, str(path)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def run(times: int, *processes: subprocess.Popen) -> list[list[float]]:
    """What each process measures, when all run their job so many times at once."""
    for process in processes:
        print(times, file=process.stdin)
    return [json.loads(process.stdout.readline()) for process in processes]


def threads(root: Path, rounds: int) -> None:
    """Two threads against one, and beside that what the machine gives two processes that share nothing."""
    for store, batch in BATCHES.items():
        path = root / f"{store}.zarr"
        arrays = [zd.open(path, device="cpu", threads=count) for count in (1, 2)]
        with start("batch", path) as first, start("batch", path) as second:
            turns = []
            # The second reading of a cold file is the one that leaves it in the page cache.
            for _ in range(2 + rounds):
                one, two = (seconds(functools.partial(array.read_batch, batch)) for array in arrays)
                turns.append((one / two, sum(one / elapsed for elapsed, *_ in run(1, first, second))))
        gains, ceilings = zip(*turns[2:], strict=True)
        print(f"{store}: two threads give {spread(gains)} times one, and two processes {spread(ceilings)}", flush=True)


def write_rows(path: Path, rows: int, objects: int) -> None:
    """An array with a chunk for each row. Every stored object is a copy of the first."""
    import zarr

    per_object = rows // objects
    shards = (per_object, ROW) if per_object > 1 else None
    array = zarr.create_array(path, shape=(rows, ROW), chunks=(1, ROW), shards=shards, dtype="f4")
    array[:per_object] = np.random.default_rng(0).integers(0, 100, (per_object, ROW))
    stored = (path / "c/0/0").read_bytes()
    for number in range(1, objects):
        (path / f"c/{number}").mkdir()
        if rows <= COPIED_ROWS:
            (path / f"c/{number}/0").write_bytes(stored)
        else:
            (path / f"c/{number}/0").hardlink_to(path / "c/0/0")


def measure(path: str, job: str) -> None:
    """For each number that it is sent, prints the mean time of so many jobs, the output, and the peak beyond that.

    A loader's output is the batches in its queue.
    """
    array, loader = zd.open(path, device="cpu", threads=1 if job == "batch" else None), None
    if job == "batch":
        output, work = lambda: 0, lambda: array.read_batch(BATCHES[Path(path).stem])
    elif job == "read":
        out = np.ones(array.shape, array.dtype)
        output, work = lambda: out.nbytes, lambda: array.read(out=out)
    else:
        loader = zd.Loader(array, batch_size=BATCH, shuffle="uniform", framework="numpy")
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        count = len(loader) // (STRETCH if job == "stretch" else 1)
        output, work = (
            lambda: loader.stats()["depth"] * BATCH * ROW * 4,
            lambda: sum(map(len, itertools.islice(batches, count))),
        )
    for line in sys.stdin:
        if loader is not None:
            # What the loader made while it was not timed is not counted.
            sum(map(len, itertools.islice(batches, loader.stats()["depth"])))
        elapsed = statistics.mean(seconds(work) for _ in range(int(line)))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([elapsed, output(), peak - output()]), flush=True)


def take_turns(paths: list[Path], job: str, rounds: int) -> np.ndarray:
    """Either store's time and memory in each round. The small one runs ten times, so that both meet as much noise."""
    with start(job, paths[0]) as small, start(job, paths[1]) as large:
        run(1, large, small)
        return np.array([run(10, small) + run(1, large) for _ in range(rounds)])


def sizes(root: Path, rounds: int) -> None:
    for rows, objects, jobs in SIZES:
        with tempfile.TemporaryDirectory(dir=root) as folder:
            paths = [Path(folder, name) for name in ("small", "large")]
            for path, count, files in zip(paths, (rows, 10 * rows), objects, strict=True):
                write_rows(path, count, files)
            for job in jobs:
                (small, large), (less, more), (low, high) = take_turns(paths, job, rounds).T
                chunks = rows // (STRETCH if job == "stretch" else 1)
                print(
                    f"{job}, {rows} and {10 * rows} chunks in {objects[0]} and {objects[1]} files: "
                    f"{spread(large / small)} times the time, "
                    f"{np.median(small) / chunks * 1e6:.1f} and {np.median(large) / chunks * 1e5:.1f} µs a chunk; "
                    f"{low[-1] / 1e6:.1f} and {high[-1] / 1e6:.1f} MB beyond "
                    f"outputs of {less[-1] / 1e6:.0f} and {more[-1] / 1e6:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(str(args.dir), args.measure)
    else:
        threads(args.dir, 10 * args.rounds)
        sizes(args.dir, args.rounds)
