"""Reads the stores of stores.py from a loopback HTTP server that delays every answer.

    python remote.py DIR [JOB ...] [--latency SECONDS] [--rounds N] [--seconds S] [--seed N]

`volume` races random crops of the sharded volume against tensorstore, as it comes and with a cache that holds the
shard indexes and more connections. Each run opens the store. A loader job sets a loader against itself at no latency:
each runs for S seconds to settle, and is timed over the next S. None has a shuffle buffer, so that every sample is
fetched. Contenders take turns, each one's first batch is checked, and a figure is the median over rounds in MB of
delivered tensor a second. The server runs on this machine, and shares its cores with the reader.
"""

import argparse
import contextlib
import itertools
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import tensorstore as ts
import zarr
from race_jobs import MEAN, STD, boxes, gather_tensorstore
from stores import VARIABLES, YEARS

import zarrdirect as zd

SERVER = Path(__file__).resolve().parents[1] / "tests/python/loopback.py"

TUNED = {
    "context": {"cache_pool": {"total_bytes_limit": 1 << 20}, "http_request_concurrency": {"limit": 256}},
    "recheck_cached_data": "open",
}


@contextlib.contextmanager
def serve(root, latency):
    command = [sys.executable, SERVER, root, "--latency", str(latency)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def check(first, expected):
    if not np.array_equal(first, expected):
        raise SystemExit("a contender returned wrong values")


def rate(batches, seconds=float("inf")):
    """The MB/s of `batches`, until they or the time run out."""
    start, size = time.perf_counter(), 0
    for batch in batches:
        size += batch.nbytes
        if time.perf_counter() - start > seconds:
            break
    return size / (time.perf_counter() - start) / 1e6


def volume(args, slow, _fast):
    reference, rng = zarr.open_array(args.dir / "volume.zarr", mode="r"), np.random.default_rng(args.seed)
    batches = [boxes(8, (64, 128, 128))(rng, reference.shape) for _ in range(8)]

    def tensorstore(**tuning):
        array = ts.open({"driver": "zarr3", "kvstore": f"{slow}/volume.zarr/", **tuning}, read=True).result()
        yield from (gather_tensorstore(array, batch) for batch in batches)

    def zarrdirect():
        array = zd.open(f"{slow}/volume.zarr", device="cpu")
        yield from (array.read_batch(batch).numpy() for batch in batches)

    readers = {"zarrdirect": zarrdirect, "tensorstore": tensorstore, "tensorstore/tuned": partial(tensorstore, **TUNED)}
    for reader in readers.values():
        check(next(reader()), np.stack([reference[box] for box in batches[0]]))
    return {name: lambda reader=reader: rate(reader()) for name, reader in readers.items()}


def loader_job(stores, fields, **options):
    options |= {"shuffle": "uniform", "shuffle_buffer": 0, "device": "cpu", "framework": "numpy"}

    def build(args, slow, fast):
        def opened(base):
            return zd.Loader([f"{base}/{store}" for store in stores], fields, seed=args.seed, **options)

        with opened(args.dir) as local:
            expected = next(iter(local))

        def run(base):
            with opened(base) as loader:
                batches = itertools.chain.from_iterable(itertools.repeat(loader))
                check(next(batches), expected)
                rate(batches, args.seconds)
                return rate(batches, args.seconds)

        return {"zarrdirect": partial(run, slow), "no latency": partial(run, fast)}

    return build


JOBS = {
    "volume": volume,
    "loader-weather": loader_job(
        [f"weather/{year}.zarr" for year in YEARS],
        zd.Field(list(VARIABLES), mean=MEAN, std=STD),
        dim="time",
        batch_size=2,
    ),
    "loader-volume": loader_job(
        ["volume.zarr"], None, dim=None, crop={0: 64, 1: 128, 2: 128}, samples_per_epoch=512, batch_size=8
    ),
    "loader-rows": loader_job(["rows.zarr"], None, batch_size=128),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with serve(args.dir, args.latency) as slow, serve(args.dir, 0) as fast:
        for job in args.jobs:
            contenders = JOBS[job](args, slow, fast)
            rounds = [{name: run() for name, run in contenders.items()} for _ in range(args.rounds)]
            rates = {name: statistics.median(each[name] for each in rounds) for name in contenders}
            ratio = rates["zarrdirect"] / max(value for name, value in rates.items() if name != "zarrdirect")
            figures = ", ".join(f"{name} {value:.0f}" for name, value in rates.items())
            print(f"{job}: {figures}; {ratio:.2f}x", flush=True)
