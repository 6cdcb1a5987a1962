"""The two rates that bound a warm read to a GPU, in GB a second."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cuda_driver import Arena
from figures import Spread, spread

MOST_THREADS = 16
READ_BYTES = 2 << 20


def measure(root: Path, rounds: int) -> dict[str, Spread]:
    """Copies the uncompressed steps under `root` from the page cache into pinned memory, and then to the device."""
    files = sorted((root / "steps-raw.zarr").glob("[0-9]*"))
    file_bytes = files[0].stat().st_size
    threads = min(MOST_THREADS, len(os.sched_getaffinity(0)))
    with Arena() as arena, ThreadPoolExecutor(threads) as pool:
        pinned = arena.pinned(len(files) * file_bytes).reshape(len(files), file_bytes)
        address = arena.device_memory(pinned.nbytes)
        stream = arena.stream()
        descriptors = [arena.enter_context(file.open("rb")).fileno() for file in files]
        reads = [
            (descriptor, row[start : start + READ_BYTES].data, start)
            for descriptor, row in zip(descriptors, pinned, strict=True)
            for start in range(0, file_bytes, READ_BYTES)
        ]

        def read_share(thread: int) -> None:
            for descriptor, buffer, offset in reads[thread::threads]:
                os.preadv(descriptor, [buffer], offset)

        copy_rates = []
        upload_rates = []
        # The first round fills the page cache and starts the threads.
        for _ in range(1 + rounds):
            start = time.perf_counter()
            list(pool.map(read_share, range(threads)))
            copied = time.perf_counter()
            uploaded = stream.upload(address, pinned)
            stream.synchronize()
            upload_rates.append(pinned.nbytes / (time.perf_counter() - copied) / 1e9)
            copy_rates.append(pinned.nbytes / (copied - start) / 1e9)
        for file, row in zip(files, uploaded.numpy(), strict=True):
            if not np.array_equal(row, np.fromfile(file, np.uint8)):
                raise RuntimeError(f"{file.name} reached the device with other bytes")
    return {
        f"page cache to pinned memory, {threads} threads": spread(copy_rates[1:]),
        "pinned memory to the device": spread(upload_rates[1:]),
    }


def describe(ceilings: dict[str, Spread]) -> str:
    return "; ".join(f"{name} {rate['median']:.1f} GB/s" for name, rate in ceilings.items())


def lower(ceilings: dict[str, Spread]) -> float:
    return min(rate["median"] for rate in ceilings.values())
