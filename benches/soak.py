"""Reads in one process while faults come and go, and checks that memory, threads and descriptors stay flat.

    python benches/soak.py [--seconds 600] [--share 1.0] [--seed 0]

Each round damages one stored object, reads in one of several ways, and mends it. A read must give the right values, or
an error that names that object. It prints a JSON report, and fails if anything grew.
"""

import argparse
import collections
import contextlib
import fcntl
import json
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import zarrdirect as zd

DATA = (np.arange(32 * 16_384) // 3 + np.random.default_rng(0).integers(0, 9, 32 * 16_384)).astype("i4").reshape(32, -1)

# Each stores four rows in an object, and has a checksum, so that no damage can pass for data.
LAYOUTS: dict[str, dict[str, Any]] = {
    "blosc": {"chunks": (4, 16_384), "compressors": [BloscCodec(cname="lz4"), Crc32cCodec()]},
    "zstd": {"chunks": (4, 16_384), "compressors": ZstdCodec(checksum=True)},
    "gzip": {"chunks": (4, 16_384), "compressors": GzipCodec(level=1)},
    "sharded": {"chunks": (1, 4096), "shards": (4, 16_384), "compressors": Crc32cCodec()},
}
FAULTS = ["none", "cut", "empty", "flipped", "absent", "folder", "fifo", "dangling", "replaced", "cold", "stalled"]
WAYS = ["batch", "reopened", "futures", "threads", "loader", "interrupted", "forked"]
TIMEOUT = 0.5

# How much the last third of the run may exceed the middle third. Threads for blocking calls come and go.
SLACK = {"memory": 24e6, "threads": 16, "descriptors": 4}


@contextlib.contextmanager
def fault(name: str, file: Path, rng: random.Random) -> Iterator[None]:
    """Damages a file for a while. Reads of earlier rounds may still be under way."""
    whole, spare, lease = file.read_bytes(), file.with_name("spare"), None
    changed = bytearray(whole)
    changed[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
    spare.write_bytes({"cut": whole[: rng.randrange(len(whole))], "empty": b"", "flipped": changed}.get(name, whole))
    if name in ("absent", "folder", "fifo", "dangling"):
        file.unlink()
        {"folder": os.mkdir, "fifo": os.mkfifo, "dangling": lambda link: os.symlink("gone", link)}.get(name, id)(file)
    elif name != "none":
        held = os.open(spare, os.O_RDONLY)
        if name == "cold":
            os.fsync(held)
            os.posix_fadvise(held, 0, 0, os.POSIX_FADV_DONTNEED)
        if name == "stalled":
            # Opening a leased file waits until the lease is given up.
            fcntl.fcntl(lease := os.dup(held), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        os.close(held)
        spare.replace(file)
    try:
        yield
    finally:
        if lease is not None:
            os.close(lease)
        if file.is_dir():
            file.rmdir()
        spare.write_bytes(whole)
        spare.replace(file)


def check(array: zd.Array, rows: list[int]) -> None:
    assert (array.read_batch(rows).numpy() == DATA[rows]).all()


def read(way: str, array: zd.Array, path: Path, options: dict[str, Any], rng: random.Random) -> None:
    rows = rng.choices(range(len(DATA)), k=8)
    if way == "futures":
        futures = [array.submit(row) for row in rows]
        assert all((future.result().numpy() == DATA[row]).all() for row, future in zip(rows[:4], futures, strict=False))
    elif way == "threads":
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(check, [array] * 3, [rows, rows[::2], rows[::-1]]))
    elif way == "loader":
        shuffle: Any = rng.choice(["uniform", "chunks"])
        loader = zd.Loader(
            path, batch_size=4, shuffle=shuffle, seed=rows[0], positions=True, framework="numpy", **options
        )
        for _, (batch, positions) in zip(range(rng.randrange(12)), loader, strict=False):
            assert (batch == DATA[positions["index"]]).all()
    elif way == "interrupted":
        with contextlib.suppress(KeyboardInterrupt):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 5e-3))
                check(array, rows)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    elif way == "forked":
        under_way = array.submit()
        if (child := os.fork()) == 0:
            try:
                with contextlib.suppress(zd.Error):
                    check(array, rows)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert (under_way.result().numpy() == DATA).all()
    else:
        check(zd.open(path, **options) if way == "reopened" else array, rows)


def usage() -> dict[str, int]:
    memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "memory": memory,
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


def soak(folder: Path, seconds: float, share: float, rng: random.Random) -> dict[str, Any]:
    handles = []
    for name, layout in LAYOUTS.items():
        zarr.create_array(folder / name, data=DATA, **layout)
        for more in ({}, {"io": "pread", "memory": "1MiB"}, {"cache": "1MiB"}):
            options: dict[str, Any] = {"device": "cpu", "missing": "error", "timeout": TIMEOUT, **more}
            handles.append((zd.open(folder / name, **options), folder / name, options))
    outcomes: collections.Counter[str] = collections.Counter()
    thirds: list[list[dict[str, int]]] = [[], [], []]
    start, cpu = time.monotonic(), time.process_time()
    while (elapsed := time.monotonic() - start) < seconds:
        (array, path, options), key = rng.choice(handles), f"c/{rng.randrange(8)}/0"
        # A stall takes as long as many other rounds.
        name, way = rng.choices(FAULTS, [10] * (len(FAULTS) - 1) + [2])[0], rng.choice(WAYS)
        with fault(name, path / key, rng):
            try:
                read(way, array, path, options, rng)
                outcomes["right values"] += 1
            except TimeoutError as error:
                # So short a timeout also ends a healthy read on a busy machine.
                outcomes["timeouts of stalls" if (name, error.key) == ("stalled", key) else "other timeouts"] += 1
            except zd.Error as error:
                assert error.key == key and name not in ("none", "replaced", "cold", "stalled"), (name, way, error)
                outcomes["errors that name the chunk"] += 1
        thirds[int(3 * elapsed / seconds)].append(usage())
        time.sleep(max(0, (time.process_time() - cpu) / share - (time.monotonic() - start)))
    peaks = {name: [max(sample[name] for sample in third) for third in thirds] for name in SLACK}
    flat = all(peaks[name][2] <= peaks[name][1] + slack for name, slack in SLACK.items())
    return {"rounds": outcomes.total(), "outcomes": outcomes, "peak of each third": peaks, "flat": flat}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--share", type=float, default=1.0, help="the most cores to use, on average")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    with tempfile.TemporaryDirectory() as folder:
        report = soak(Path(folder), arguments.seconds, arguments.share, random.Random(arguments.seed))
    print(json.dumps(report))
    return 0 if report["flat"] else 1


if __name__ == "__main__":
    sys.exit(main())
