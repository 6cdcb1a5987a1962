"""Races zarrdirect.kvikio against the real kvikIO, into host memory.

    python race_kvikio.py DIR [--mib N] [--rounds N] [--seed N]

It writes one file in DIR, and removes it. The jobs are one read of all of it, warm and cold, and 10,000 cold ranges
of 4 kB. zarrdirect runs with its defaults, and kvikIO with each of several thread counts. Contenders take turns within
each round, a figure is the median over rounds, and `lead` is zarrdirect's over kvikIO's best. Every result is checked.
"Cold" drops this one file from the page cache.

scripts/kvikio-peer installs kvikIO. That needs a CUDA driver even for host memory, so on a machine without one run this
under tests/cuda-sim/run: kvikIO then asks the stand-in once a call whether the buffer is on a GPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import zarrdirect.kvikio as ours

THREADS = (1, 2, 4, 8, 16, 32, 64)
RANGES, RANGE_BYTES = 10_000, 4096


def import_peer():
    """The real package, installed if need be."""
    install = Path(__file__).resolve().parents[1] / "scripts/kvikio-peer"
    folder = subprocess.run(install, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    sys.path.insert(0, folder)
    # Host memory never goes through cuFile, and some versions of that never finish opening without a GPU.
    os.environ["KVIKIO_COMPAT_MODE"] = "ON"
    import kvikio.defaults

    assert Path(kvikio.__file__).is_relative_to(folder), kvikio.__file__
    return kvikio


def read_whole(file, out, _offsets):
    file.read(out)


def read_each_range(file, out, offsets):
    rows = out.reshape(-1, RANGE_BYTES)
    futures = [file.pread(row, file_offset=offset) for row, offset in zip(rows, offsets.tolist(), strict=True)]
    for future in futures:
        future.get()


def read_all_ranges(file, out, offsets):
    file.read_ranges(out, offsets, RANGE_BYTES)


def race(path, contenders, expected, offsets, cold, rounds):
    """The median seconds of each contender, which is a package, its settings and a way to read."""
    out, seconds = np.empty_like(expected), {name: [] for name in contenders}
    order = np.random.default_rng(0)
    for _ in range(rounds):
        for name in order.permutation(list(contenders)):
            package, settings, read = contenders[name]
            with package.defaults.set(settings), package.CuFile(path) as file:
                out.fill(0)
                if cold:
                    ours.drop_file_page_cache(path)
                else:
                    np.fromfile(path, "u1")
                cached, pages = ours.get_page_cache_info(path)
                # Some machines trim their page cache all the time.
                if cached > 0 if cold else cached < 0.99 * pages:
                    sys.exit(
                        f"{cached} of the file's {pages} pages are cached, so it is not {'cold' if cold else 'warm'}"
                    )
                start = time.perf_counter()
                read(file, out, offsets)
                seconds[name].append(time.perf_counter() - start)
            assert np.array_equal(out.view("u8"), expected.view("u8")), f"{name} read other bytes"
    return {name: statistics.median(times) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a folder on the drive to measure")
    parser.add_argument("--mib", type=int, default=1024, help="the file's size")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    peer, rng = import_peer(), np.random.default_rng(arguments.seed)

    data = rng.integers(0, 1 << 63, arguments.mib << 17).view("u1")
    pages = data.reshape(-1, RANGE_BYTES)
    chosen = rng.choice(len(pages), RANGES, replace=False)
    jobs = [
        ("whole, warm", data, False, read_whole, read_whole, data.size / 1e6, "MB/s"),
        ("whole, cold", data, True, read_whole, read_whole, data.size / 1e6, "MB/s"),
        ("ranges, cold", pages[chosen].ravel(), True, read_all_ranges, read_each_range, RANGES, "ranges/s"),
    ]
    with tempfile.NamedTemporaryFile(dir=arguments.folder) as file:
        data.tofile(file.name)
        os.fsync(file.fileno())
        for title, expected, cold, our_way, its_way, amount, unit in jobs:
            peers = {f"kvikIO, {count} threads": (peer, {"num_threads": count}, its_way) for count in THREADS}
            contenders = {"zarrdirect": (ours, {}, our_way), **peers}
            seconds = race(file.name, contenders, expected, chosen * RANGE_BYTES, cold, arguments.rounds)
            print(f"{title}: lead {min(seconds[name] for name in peers) / seconds['zarrdirect']:.2f}")
            for name, taken in seconds.items():
                print(f"    {name:<20}{amount / taken:>10,.0f} {unit}", flush=True)


if __name__ == "__main__":
    main()
