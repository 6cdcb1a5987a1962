"""Races small reads against tensorstore on the file systems of containers and clusters.

    python mounts.py DIR --write                # adds small.zarr, a file a sample, to the stores of stores.py
    python mounts.py DIR [--io pread] [--cold]  # DIR may be any view of that folder, such as these two:

    unshare -m sh -c 'mount -t overlay overlay -o lowerdir=DIR:EMPTY VIEW && python mounts.py VIEW --io pread'
    unshare -m python slowfs.py DIR VIEW --ms 10 --cache none -- python mounts.py VIEW --batches 2

The first view is a container's, whose seccomp profile forbids io_uring. The second stands in for NFS or Lustre.
zarrdirect keeps its defaults, and tensorstore runs at three settings. Values are checked first, and the contenders then
take turns. A figure is the median over rounds in samples a second, and `lead` is zarrdirect over the best setting.
"""

import argparse
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import tensorstore as ts
import zarr
from race_jobs import evict

import zarrdirect as zd

JOBS = {"rows in shards": "rows.zarr", "a file a sample": "small.zarr"}
BATCH_SIZE = 256


def tensorstore(path, threads):
    context = {"file_io_concurrency": {"limit": threads}} if threads else {}
    spec = {"driver": "zarr3", "kvstore": f"file://{path.resolve()}/", "context": context}
    array = ts.open(spec, read=True).result()
    return lambda batch: array[batch].read().result()


def race(path, args):
    """Returns each contender's median rate."""
    ours = zd.open(path, io=args.io, device="cpu")
    readers = {f"tensorstore/{threads or 'default'}": tensorstore(path, threads) for threads in (None, 32, 128)}
    readers = {"zarrdirect": lambda batch: ours.read_batch(batch).numpy(), **readers}
    draw = partial(np.random.default_rng(args.seed).choice, ours.shape[0], BATCH_SIZE, replace=False)
    first = draw().tolist()
    expected = readers["tensorstore/128"](first)
    if not all(np.array_equal(read(first), expected) for read in readers.values()):
        raise SystemExit(f"{path}: a contender returned wrong values")
    rates = {name: [] for name in readers}
    for _ in range(args.rounds):
        for name, read in readers.items():
            batches = [draw().tolist() for _ in range(args.batches)]
            if args.cold:
                evict(path)
            start = time.perf_counter()
            for batch in batches:
                read(batch)
            rates[name].append(BATCH_SIZE * args.batches / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--io", default="auto")
    parser.add_argument("--batches", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cold", action="store_true")
    args = parser.parse_args()
    if args.write:
        rows = zarr.open_array(args.dir / "rows.zarr", mode="r")[:4000]
        zarr.create_array(args.dir / "small.zarr", data=rows, chunks=(1, *rows.shape[1:]), overwrite=True)
        return
    for job, store in JOBS.items():
        rates = race(args.dir / store, args)
        lead = rates["zarrdirect"] / max(rate for name, rate in rates.items() if name != "zarrdirect")
        figures = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
        print(f"{job}: {figures}; lead {lead:.2f}x", flush=True)


if __name__ == "__main__":
    main()
