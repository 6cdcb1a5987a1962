"""Reads the stores of stores.py from a loopback HTTP server that delays every answer.

    python remote.py DIR [JOB ...] [--latency SECONDS] [--rounds N] [--seed N]

`volume` races random crops of the sharded volume against tensorstore, as it comes and with its shard indexes cached
and more connections. Each run opens the store. The loader jobs set whole shuffled epochs of an open loader against
the same at no latency. Contenders take turns, each one's output is checked first, and a figure is the median over
rounds in MB of delivered tensor a second. The server runs on this machine, and shares its cores with the reader.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import tensorstore as ts
import zarr
from race import MEAN, STD, boxes, gather_tensorstore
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


def volume(root, slow, _fast, seed):
    reference, rng = zarr.open_array(root / "volume.zarr", mode="r"), np.random.default_rng(seed)
    batches = [boxes(8, (64, 128, 128))(rng, reference.shape) for _ in range(8)]

    def tensorstore(**tuning):
        spec = {"driver": "zarr3", "kvstore": f"{slow}/volume.zarr/", **tuning}
        array = ts.open(spec, read=True).result()
        return (gather_tensorstore(array, batch) for batch in batches)

    def zarrdirect():
        array = zd.open(f"{slow}/volume.zarr", device="cpu")
        return (array.read_batch(batch).numpy() for batch in batches)

    contenders = {
        "zarrdirect": zarrdirect,
        "tensorstore": tensorstore,
        "tensorstore/tuned": lambda: tensorstore(**TUNED),
    }
    return contenders, np.stack([reference[box] for box in batches[0]])


def loader_job(stores, fields, **options):
    def build(root, slow, fast, seed):
        def loader(base):
            sources = [f"{base}/{store}" for store in stores]
            return zd.Loader(sources, fields, shuffle=True, seed=seed, device="cpu", framework="numpy", **options)

        return {"zarrdirect": loader(slow).__iter__, "no latency": loader(fast).__iter__}, next(iter(loader(root)))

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
    "loader-table": loader_job(["table.zarr"], zd.Field("x"), batch_size=128),
}


def race(job, contenders, first, rounds):
    """Returns each contender's median MB/s."""
    for name, run in contenders.items():
        if not np.array_equal(next(run()), first):
            raise SystemExit(f"{job}: {name} returned wrong values")
    rates = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            size = sum(batch.nbytes for batch in run())
            rates[name].append(size / (time.perf_counter() - start) / 1e6)
            # What a loader reads ahead into its next epoch must not run in another's turn.
            time.sleep(0.3)
    return {name: statistics.median(values) for name, values in rates.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--latency", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with serve(args.dir, args.latency) as slow, serve(args.dir, 0) as fast:
        for job in args.jobs:
            rates = race(job, *JOBS[job](args.dir, slow, fast, args.seed), args.rounds)
            ratio = rates["zarrdirect"] / max(rate for name, rate in rates.items() if name != "zarrdirect")
            print(f"{job}: {', '.join(f'{name} {rate:.0f}' for name, rate in rates.items())}; {ratio:.2f}x", flush=True)
