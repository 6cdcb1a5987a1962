"""Measures the loader: how long a trainer waits, what ranks cost, how good the defaults are, and what a shuffle takes.

    python loader.py DIR [waiting|ranks|defaults|shuffle ...] [--rounds N]

DIR holds the stores that stores.py writes. Settings take turns within each round, and a figure is the median over
rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zarrdirect as zd

SHUFFLE_BUFFER, SHUFFLE_MEMORY, TABLE_BYTES = 40_000_000, 16 << 20, 400_800_000
WEATHER = {"x": zd.Field(["t", "u", "z"], mean=[250, 5, 55000], std=[15, 12, 3000])}
JOBS: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "weather": ("weather/*.zarr", WEATHER, {"dim": "time", "batch_size": 2}),
    "patches": ("patches.zarr", {"x": ["fnf", "precipitation"]}, {"dim": "global_id", "batch_size": 32, "dtype": "f4"}),
    "table": ("table.zarr", ["x", "y"], {"batch_size": 128}),
}


def make(root: Path, job: str, **changes: Any) -> zd.Loader:
    store, fields, options = JOBS[job]
    return zd.Loader(
        root / store, fields, **{"shuffle": True, "device": "cpu", "framework": "numpy", **options, **changes}
    )


def deliver(loader: zd.Loader, epochs: int = 1) -> int:
    return sum(batch["x"].nbytes for _ in range(epochs) for batch in loader)


def medians(rounds: int, settings: dict[str, Callable[[], float]]) -> dict[str, float]:
    figures = [{name: measure() for name, measure in settings.items()} for _ in range(rounds)]
    return {name: statistics.median(figure[name] for figure in figures) for name in settings}


def waiting(root: Path, rounds: int) -> None:
    """The share of its time that a trainer waits, if its step takes 1.25 times as long as loading a batch."""
    for job, changes in ("weather", {}), ("table", {"batch_size": 4000, "shuffle_buffer": "100MB"}):
        loader, shares = make(root, job, **changes), []
        deliver(loader)
        for _ in range(rounds):
            start = time.perf_counter()
            deliver(loader, 2)
            step = 1.25 * (time.perf_counter() - start) / (2 * len(loader))
            # The first epoch fills the queue, which the loop without steps has emptied.
            for _ in loader:
                time.sleep(step)
            start, stepping = time.perf_counter(), 0.0
            for _ in range(3):
                for _ in loader:
                    began = time.perf_counter()
                    time.sleep(step)
                    stepping += time.perf_counter() - began
            shares.append(1 - stepping / (time.perf_counter() - start))
        print(f"waiting, {job}: {statistics.median(shares):.1%} of the time, with steps of {1e3 * step:.1f} ms")


def start_ranks(root: Path, task: str, count: int) -> list[dict[str, float]]:
    """Runs `task` on so many ranks at once, from the moment that all are ready, and gives what each reports."""
    ranks = []
    for rank in range(count):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        environment = os.environ | {name: str(value) for name, value in place.items()}
        command = [sys.executable, __file__, str(root), "--as-rank", task]
        ranks.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        )
    for process in ranks:
        assert process.stdout and process.stdout.readline()
    for process in ranks:
        assert process.stdin
        process.stdin.close()
    reports = [json.loads(process.stdout.read()) for process in ranks if process.stdout]
    assert not any([process.wait() for process in ranks])
    return reports


def resident_bytes(name: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) << 10


def as_rank(root: Path, task: str) -> None:
    # Its memory is not the loader's.
    import numpy  # noqa: F401

    if task == "ranks":
        loader, epochs = make(root, "weather"), 16
        # Each rank touches its buffers for the first time once in a whole job, which a short run would overstate.
        deliver(loader, 8)
    else:
        loader, epochs = make(root, "table", shuffle="chunks", shuffle_buffer=SHUFFLE_BUFFER, memory=SHUFFLE_MEMORY), 4
    print("ready", flush=True)
    sys.stdin.read()
    before, start = resident_bytes("VmRSS"), time.monotonic()
    size = deliver(loader, epochs)
    decoded = loader.stats()["bytes_decoded"] / epochs
    report = {"start": start, "end": time.monotonic(), "bytes": size, "decoded": decoded}
    print(json.dumps(report | {"peak": resident_bytes("VmHWM") - before}))


def ranks(root: Path, rounds: int) -> None:
    """What eight ranks deliver together on this machine's cores, against one."""

    def rate(count: int) -> float:
        reports = start_ranks(root, "ranks", count)
        seconds = max(report["end"] for report in reports) - min(report["start"] for report in reports)
        return sum(report["bytes"] for report in reports) / seconds / 1e6

    one, eight = medians(rounds, {"one": lambda: rate(1), "eight": lambda: rate(8)}).values()
    print(f"ranks, weather: one gives {one:.0f} MB/s and eight give {eight:.0f} MB/s, which is {eight / one:.0%}")


def defaults(root: Path, rounds: int) -> None:
    """The first epoch with the defaults, against the best of some settings that a user might try."""
    cores = len(os.sched_getaffinity(0))
    tries: list[dict[str, Any]] = [{"threads": count} for count in sorted({1, cores + 1, 2 * cores})]
    tries += [{"memory": "64MiB"}, {"memory": "16GiB"}, {"io": "pread"}, {"cache": "1GiB"}]

    def rate(job: str, changes: dict[str, Any]) -> Callable[[], float]:
        def measure() -> float:
            start = time.perf_counter()
            return deliver(make(root, job, **changes)) / (time.perf_counter() - start) / 1e6

        return measure

    for job in JOBS:
        # Whichever setting came first would otherwise fill the page cache and the pools for the rest.
        deliver(make(root, job))
        rates = medians(rounds, {json.dumps(changes): rate(job, changes) for changes in [{}, *tries]})
        own = rates.pop("{}")
        best = max(rates, key=rates.__getitem__)
        print(f"defaults, {job}: {own:.0f} MB/s, which is {own / rates[best]:.0%} of the best other, {best}")


def shuffle(root: Path, _rounds: int) -> None:
    """Decoding and memory of a shuffle by chunks, on data that is ten times the buffer."""
    # The loop holds one batch while it takes the next.
    allowed = SHUFFLE_BUFFER + SHUFFLE_MEMORY + 2 * 128 * 4008
    for count in 1, 4:
        reports = start_ranks(root, "shuffle", count)
        times, peak = (
            sum(report["decoded"] for report in reports) / TABLE_BYTES,
            max(report["peak"] for report in reports),
        )
        print(
            f"shuffle, {count} ranks: decoded {times:.3f} times an epoch, in {peak / allowed:.0%} of the memory allowed"
        )


MEASUREMENTS = {"waiting": waiting, "ranks": ranks, "defaults": defaults, "shuffle": shuffle}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("measurements", nargs="*", default=list(MEASUREMENTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    # The weather stores hold only the start of each year.
    warnings.filterwarnings("ignore", "the step of")
    if arguments.as_rank:
        as_rank(arguments.dir, arguments.as_rank)
    else:
        for name in arguments.measurements:
            MEASUREMENTS[name](arguments.dir, arguments.rounds)
