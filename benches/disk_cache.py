"""Sets a loader that reads from a full disk cache against the same loader on a local copy.

    python disk_cache.py DIR [JOB ...] [--latency SECONDS] [--rounds N] [--seconds S]

DIR holds the stores of stores.py. A loopback server that delays every answer serves them, and one epoch fills a
temporary cache beside them. Each loader then runs through later epochs, in other orders, and is timed for S seconds
after settling for half as long. A figure is the median over rounds in MB of delivered tensor a second. The server
answers a HEAD request for each opening, on the reader's cores.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from race_jobs import MEAN, STD
from remote import check, rate, serve
from stores import VARIABLES, YEARS

import zarrdirect as zd

JOBS = {
    "weather": (
        [f"weather/{year}.zarr" for year in YEARS],
        {"fields": zd.Field(list(VARIABLES), mean=MEAN, std=STD), "dim": "time", "batch_size": 2},
    ),
    "steps": (["steps-zstd.zarr"], {"batch_size": 2}),
    "table": (["table.zarr/x"], {"batch_size": 128}),
    "rows": (["rows.zarr"], {"batch_size": 128}),
}


def epochs(loader):
    while True:
        yield from loader


def race(job, url, args):
    """Returns the median rates of the local copy and of the cache."""
    stores, options = JOBS[job]

    def opened(base, **cache):
        sources = [f"{base}/{store}" for store in stores]
        return zd.Loader(sources, shuffle=True, device="cpu", framework="numpy", **options, **cache)

    def timed(base, **cache):
        with opened(base, **cache) as loader:
            batches = epochs(loader)
            check(next(batches), expected)
            rate(batches, args.seconds / 2)
            return rate(batches, args.seconds)

    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        with opened(args.dir) as local, opened(url, disk_cache=folder) as filling:
            expected = next(epochs(local))
            for _ in filling:
                pass
        rounds = [(timed(args.dir), timed(url, disk_cache=folder)) for _ in range(args.rounds)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--latency", type=float, default=0.03)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0)
    args = parser.parse_args()
    with serve(args.dir, args.latency) as url:
        for job in args.jobs:
            local, cached = race(job, url, args)
            print(f"{job}: local copy {local:.0f}, disk cache {cached:.0f}; {cached / local:.2f}x", flush=True)


if __name__ == "__main__":
    main()
