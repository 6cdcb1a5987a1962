"""Compares the storage figures of `zarrdirect bench` with fio's, at the same settings and in alternating runs.

    python benches/storage.py [--folder FOLDER] [--store steps-lz4.zarr] [--rounds 7]

It needs fio (Debian's package `fio`) and a release build of the package. With `--store`, it also compares the stored
bytes a second of the whole cold pipeline with what fio reads from the same files. It exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

TOLERANCE = 0.15
PIPELINE_SHARE = 0.85
FILE_BYTES = 1 << 30


class Setting(NamedTuple):
    io: str
    block_kib: int
    depth: int
    pattern: str
    huge_pages: bool = False

    def pages(self) -> str:
        return ", huge pages" if self.huge_pages else ""


BULK = Setting("uring", 1024, 32, "sequential")
# The ends of fio's buffer lie in ordinary pages, which matter less in a deep queue.
BULK_TO_HUGE_PAGES = BULK._replace(huge_pages=True, depth=128)
SETTINGS = [
    BULK,
    BULK_TO_HUGE_PAGES,
    Setting("uring", 128, 32, "shuffled"),
    Setting("uring", 4, 32, "shuffled"),
    Setting("uring", 1024, 1, "sequential"),
    Setting("pread", 1024, 8, "shuffled"),
    Setting("pread", 4, 8, "shuffled"),
]


def run(*command: object, **variables: str) -> Any:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True, env=os.environ | variables)
    return json.loads(done.stdout)


def bench(path: Path, seconds: float, *options: object) -> Any:
    return run(sys.executable, "-m", "zarrdirect", "bench", path, "--json", "--cold", "--device=cpu", "--repeats=1",
               f"--seconds={seconds}", *options)  # fmt: skip


def fio(files: list[Path], seconds: float, setting: Setting) -> float:
    """Bytes a second of direct reads. For pread, the queue is that many threads."""
    io, block, depth, pattern, huge_pages = setting
    names = ":".join(str(file).replace(":", r"\:") for file in files)
    queue = (
        ["--ioengine=io_uring", f"--iodepth={depth}"] if io == "uring" else ["--ioengine=psync", f"--numjobs={depth}"]
    )
    order = "read" if pattern == "sequential" else "randread"
    # fio's own way to huge pages needs some to be reserved. glibc's, from 2.35 on, takes transparent ones.
    tunables = f"glibc.malloc.hugetlb={int(huge_pages)}"
    result = run("fio", "--name=storage", "--readonly", "--direct=1", "--thread", "--group_reporting", "--time_based",
                 "--ramp_time=100ms", "--gtod_reduce=1",
                 "--file_service_type=sequential", "--output-format=json", f"--filename={names}", f"--rw={order}",
                 f"--bs={block}k", f"--runtime={round(1000 * seconds)}ms", *queue, GLIBC_TUNABLES=tunables)  # fmt: skip
    return float(result["jobs"][0]["read"]["bw_bytes"])


def alternate(name: str, rounds: int, ours: Callable[[], float], theirs: Callable[[], float]) -> float:
    """Prints both medians, and gives the median of each round's ratio."""
    pairs = [(ours(), theirs()) if number % 2 else (theirs(), ours())[::-1] for number in range(rounds)]
    ratios = [a / b for a, b in pairs]
    own, other = (statistics.median(rates) / 1e6 for rates in zip(*pairs, strict=True))
    ratio = statistics.median(ratios)
    print(f"{name:<52}{own:>10.0f}{other:>10.0f}{ratio:>8.2f}  {min(ratios):.2f} to {max(ratios):.2f}", flush=True)
    return ratio


def blocks_agree(file: Path, rounds: int, seconds: float, setting: Setting) -> bool:
    io, block, depth, pattern, _ = setting
    method = f", direct{setting.pages()}"

    def ours() -> float:
        options = [f"--io={io}", f"--block-size={block}KiB", f"--queue-depth={depth}", f"--pattern={pattern}"]
        stages = bench(file, seconds, *options)["stages"]
        return float(next(stage["bytes_per_second"] for stage in stages if stage["method"].endswith(method)))

    name = f"{io}, {block} KiB, depth {depth}, {pattern}{setting.pages()}"
    return abs(alternate(name, rounds, ours, lambda: fio([file], seconds, setting)) - 1) <= TOLERANCE


def pipeline_keeps_up(store: Path, rounds: int, seconds: float, setting: Setting) -> bool:
    files = sorted(file for file in store.rglob("*") if file.is_file() and file.stat().st_size >= 1 << 20)
    limits = []

    def ours() -> float:
        report = bench(store, seconds, "--io=auto")
        limits.append(report["verdict"]["limiting_stage"])
        return float(report["pipeline"]["stored_bytes"] / report["pipeline"]["seconds"])

    name = f"the cold pipeline, against fio{setting.pages()}"
    ratio = alternate(name, rounds, ours, lambda: fio(files, seconds, setting))
    print(f"  limited by: {', '.join(f'{stage} in {limits.count(stage)}' for stage in sorted(set(limits)))}")
    return ratio >= PIPELINE_SHARE or statistics.mode(limits) == "cpu_decode"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="where to write the test file")
    parser.add_argument("--store", type=Path, help="a store of large chunks, such as steps-lz4.zarr from stores.py")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="of each run")
    parser.add_argument("--only", type=int, nargs="*", help="the numbers of the settings to compare, from 0")
    arguments = parser.parse_args()
    if shutil.which("fio") is None:
        parser.error("fio is not installed")
    settings = SETTINGS if arguments.only is None else [SETTINGS[number] for number in arguments.only]

    print(f"{'MB/s':<52}{'bench':>10}{'fio':>10}{'ratio':>8}  range")
    with tempfile.NamedTemporaryFile(dir=arguments.folder) as file:
        noise = os.urandom(16 << 20)
        file.writelines([noise] * (FILE_BYTES // len(noise) if settings else 0))
        file.flush()
        os.fsync(file.fileno())
        met = [blocks_agree(Path(file.name), arguments.rounds, arguments.seconds, setting) for setting in settings]
    if arguments.store:
        for setting in BULK, BULK_TO_HUGE_PAGES:
            met.append(pipeline_keeps_up(arguments.store, arguments.rounds, arguments.seconds, setting))
    print(f"{sum(met)} of {len(met)} goals met")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
