"""Races zarrdirect against xarray on Icechunk and on virtual NetCDF, and times opening a large reference set.

    python virtual.py DIR [JOB ...] [--rounds N] [--references N]

The jobs are `icechunk`, `icechunk-virtual`, `kerchunk` and `open`. Each writes what it needs into DIR, once.

The first three read shuffled batches of whole time steps of four variables, from a warm page cache. The contenders take
turns within each round, every one's output is checked first, and a figure is the median in MB of tensor a second.
`lead` is zarrdirect over the faster of xarray's two ways. `open` gives the seconds and the memory that a new process
takes to open a set and read its last chunk.

Needs xarray, dask, netCDF4, icechunk, kerchunk and virtualizarr.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import icechunk
import numpy as np
import pandas as pd
import xarray as xr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from virtualizarr import open_virtual_dataset
from virtualizarr.parsers import HDFParser

import zarrdirect as zd

VARIABLES = ["t", "u", "v", "z"]
FILES = 4
STEPS_PER_FILE = 8
STEP = (3, 361, 720)
BATCH = 4
RECORD_SIZE = 100_000

OPEN = """
import sys, time
import zarrdirect as zd
def megabytes(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name)) / 1000
before, start = megabytes("VmRSS"), time.perf_counter()
array = zd.open(sys.argv[1], device="cpu")["a"]
last = array.read((-1, -1)).numpy()
seconds = time.perf_counter() - start
assert last.tolist() == list(range(252, 256)), last
print(f"{seconds:6.2f} s, {megabytes('VmRSS') - before:5.0f} MB kept, {megabytes('VmHWM') - before:5.0f} MB at most")
"""


def weather(part: int) -> xr.Dataset:
    """Smooth fields with noise in their last bits, which compress about as reanalyses do."""
    rng = np.random.default_rng(part)
    shape = (STEPS_PER_FILE, *STEP)
    wave = np.sin(np.linspace(0, 9, STEP[1]))[:, None] * np.cos(np.linspace(0, 14, STEP[2]))

    def field() -> Any:
        values = 270 + 20 * wave * rng.uniform(0.5, 1, (*shape[:2], 1, 1)) + rng.normal(0, 0.05, shape)
        return ("time", "level", "y", "x"), (np.round(values * 128) / 128).astype("f4")

    steps = np.arange(STEPS_PER_FILE) + part * STEPS_PER_FILE
    return xr.Dataset({name: field() for name in VARIABLES}, {"time": steps})


def write_stores(folder: Path) -> None:
    """Writes NetCDF4 files with shuffle and zlib, references to them, and the same values as native Icechunk chunks."""
    files = [folder / f"netcdf/{part}.nc" for part in range(FILES)]
    files[0].parent.mkdir(parents=True, exist_ok=True)
    parts = [weather(part) for part in range(FILES)]
    chunks = (1, 1, *STEP[1:])
    for file, part in zip(files, parts, strict=True):
        encoding = {"zlib": True, "complevel": 1, "chunksizes": chunks}
        part.to_netcdf(file, encoding=dict.fromkeys(VARIABLES, encoding))
    registry = ObjectStoreRegistry({"file://": LocalStore()})
    virtual = xr.concat([open_virtual_dataset(f"file://{file}", registry, HDFParser()) for file in files], "time")
    config = icechunk.RepositoryConfig.default()
    config.set_virtual_chunk_container(
        icechunk.VirtualChunkContainer(f"file://{folder}/", icechunk.local_filesystem_store(str(folder)))
    )
    for name in ("icechunk", "icechunk-virtual"):
        repo = icechunk.Repository.create(icechunk.local_filesystem_storage(str(folder / name)), config)
        session = repo.writable_session("main")
        if name == "icechunk":
            layout = {name: {"chunks": chunks} for name in VARIABLES}
            xr.concat(parts, "time").to_zarr(session.store, consolidated=False, encoding=layout)
        else:
            virtual.vz.to_icechunk(session.store)
        session.commit("weather")
    virtual.vz.to_kerchunk(str(folder / "kerchunk"), format="json")


def open_with_xarray(source: Path, chunks: Any) -> xr.Dataset:
    if source.name == "kerchunk":
        options = {"storage_options": {"fo": str(source)}, "consolidated": False}
        return xr.open_dataset("reference://", engine="zarr", chunks=chunks, cache=False, backend_kwargs=options)
    access = {f"file://{source.parent}/": icechunk.credentials.LocalFileSystemAccess}
    repo = icechunk.Repository.open(
        icechunk.local_filesystem_storage(str(source)), authorize_virtual_chunk_access=access
    )
    store = repo.readonly_session("main").store
    return xr.open_dataset(store, engine="zarr", chunks=chunks, cache=False, consolidated=False)


def race(source: Path, rounds: int) -> str:
    order = np.random.default_rng(0).permutation(FILES * STEPS_PER_FILE)
    loader = zd.Loader(source, VARIABLES, dim="time", batch_size=BATCH, indices=order, device="cpu", framework="numpy")

    def by_xarray(chunks: Any) -> Callable[[], Iterator[Any]]:
        dataset = open_with_xarray(source, chunks)
        return lambda: (dataset.isel(time=steps).compute() for steps in order.reshape(-1, BATCH))

    contenders = {"zarrdirect": loader.__iter__, "xarray": by_xarray(None), "xarray+dask": by_xarray({})}
    expected = xr.concat([xr.load_dataset(source.parent / f"netcdf/{part}.nc") for part in range(FILES)], "time")
    for contender, epoch in contenders.items():
        for steps, batch in zip(order.reshape(-1, BATCH), epoch(), strict=True):
            assert all(np.array_equal(batch[name], expected[name].values[steps]) for name in VARIABLES), contender
    megabytes = sum(expected[name].nbytes for name in VARIABLES) / 1e6
    rates: dict[str, list[float]] = {contender: [] for contender in contenders}
    for _ in range(rounds):
        for contender, epoch in contenders.items():
            start = time.perf_counter()
            for _ in epoch():
                pass
            rates[contender].append(megabytes / (time.perf_counter() - start))
    ours, *theirs = medians = [statistics.median(each) for each in rates.values()]
    figures = "  ".join(f"{name} {rate:5.0f}" for name, rate in zip(rates, medians, strict=True))
    return f"{figures}  lead {ours / max(theirs):.1f}"


def write_large_sets(folder: Path, count: int) -> None:
    """Writes `count` references to chunks of four bytes, a thousand to a file, as JSON and as Parquet."""
    steps = count // 1000
    (folder / "large.parq/a").mkdir(parents=True, exist_ok=True)
    urls = [f"{folder}/archive/reanalysis-{step:06}.nc" for step in range(steps)]
    Path(urls[-1]).parent.mkdir(exist_ok=True)
    Path(urls[-1]).write_bytes(bytes(4 * 999) + bytes(range(252, 256)))
    zarray = {"zarr_format": 2, "shape": [steps, 1000, 4], "chunks": [1, 1, 4], "dtype": "|u1", "fill_value": 0}
    metadata = {
        ".zgroup": {"zarr_format": 2},
        "a/.zarray": zarray | {"compressor": None, "filters": None, "order": "C"},
    }
    (folder / "large.parq/.zmetadata").write_text(json.dumps({"metadata": metadata, "record_size": RECORD_SIZE}))
    for record, start in enumerate(range(0, steps * 1000, RECORD_SIZE)):
        numbers = np.arange(start, min(start + RECORD_SIZE, steps * 1000))
        paths = pd.Categorical.from_codes(numbers // 1000, urls).remove_unused_categories()
        table = pd.DataFrame({"path": paths, "offset": numbers % 1000 * 4, "size": 4})
        table.to_parquet(folder / f"large.parq/a/refs.{record}.parq", compression="zstd", index=False)
    with (folder / "large.json").open("w") as file:
        file.write('{"version":1,"refs":' + json.dumps(metadata)[:-1])
        for step, url in enumerate(urls):
            # kerchunk writes with ujson, which escapes each slash.
            line = f',"a/{step}.%d.0":["{url}",%d,4]'.replace("/", "\\/")
            file.write("".join(line % (number, 4 * number) for number in range(1000)))
        file.write("}}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("jobs", nargs="*", default=["icechunk", "icechunk-virtual", "kerchunk", "open"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--references", type=int, default=10_000_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    icechunk.set_logs_filter("error")
    for job in arguments.jobs:
        if job != "open":
            if not (arguments.folder / "kerchunk").exists():
                write_stores(arguments.folder)
            print(f"{job:18}{race(arguments.folder / job, arguments.rounds)}", flush=True)
            continue
        folder = arguments.folder / str(arguments.references)
        if not (folder / "large.json").exists():
            write_large_sets(folder, arguments.references)
        for name in ("large.json", "large.parq"):
            report = subprocess.check_output([sys.executable, "-c", OPEN, folder / name], text=True)
            print(f"open {name:13}{report.rstrip()}", flush=True)


if __name__ == "__main__":
    main()
