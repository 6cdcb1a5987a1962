"""Times one step of one variable of a weather store from stores.py, through each xarray engine.

    python xarray_step.py DIR [--rounds N]

Engines take turns, without dask and with it. A figure is the median milliseconds of `data.t.isel(time=i).values`,
over every step in each round, with the store in the page cache.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import xarray as xr
from stores import YEARS

from zarrdirect._xarray import ZarrdirectBackendEntrypoint

# The class stands for its name, which only an installed package declares.
ENGINES = {"zarr": "zarr", "zarrdirect": ZarrdirectBackendEntrypoint}


def race(path, chunks, rounds):
    """Returns each engine's median seconds."""
    opened = {name: xr.open_dataset(path, engine=engine, chunks=chunks).t for name, engine in ENGINES.items()}
    if not np.array_equal(*(data.isel(time=1).values for data in opened.values())):
        raise SystemExit("the engines returned different values")
    times = {name: [] for name in opened}
    for _ in range(rounds):
        for name, data in opened.items():
            for step in range(data.sizes["time"]):
                start = time.perf_counter()
                data.isel(time=step).to_numpy()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for mode, chunks in [("without dask", None), ("with dask", {})]:
        times = race(args.dir / f"weather/{YEARS[0]}.zarr", chunks, args.rounds)
        figures = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in times.items())
        print(f"{mode}: {figures}; {times['zarr'] / times['zarrdirect']:.2f}x", flush=True)
