"""Compares two builds of zarrdirect on the jobs of the race, to show what a change gains on this processor.

    git worktree add ../old COMMIT && ../old/scripts/develop --release
    python benches/builds.py DIR ../old/python python [JOB ...]

Each build runs in a process of its own, and the two take turns. Two processes of one build can differ by a tenth for
as long as they live, so each job gets several new pairs. It exits with 1 if the new build is slower in every pair of a
job, by more than the noise.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from race_jobs import Job

RACE = ("steps-lz4", "steps-zstd", "crops", "volume", "rows", "train-weather", "train-patches", "train-table")
TURN_SECONDS = 0.06
NOISE = 0.02


@functools.cache
def checked_job(build: Path, root: Path, name: str, seed: int) -> "Job":
    """Imports zarrdirect from `build`, and returns a job whose values it has given rightly."""
    warnings.simplefilter("ignore")
    sys.path.insert(0, str(build))
    from race_jobs import JOBS

    job = JOBS[name](root, np.random.default_rng(seed))
    if not job.is_right(job.by_zarrdirect("cpu")[1]):
        raise ValueError(f"{name}: {build} returned wrong values")
    return job


def take_turn(build: Path, root: Path, name: str, seed: int) -> float:
    """Repeats a job for a moment, and returns its rate in MB/s."""
    job = checked_job(build, root, name, seed)
    start = time.perf_counter()
    nbytes = 0
    while time.perf_counter() - start < TURN_SECONDS:
        nbytes += sum(batch.nbytes for batch in job.by_zarrdirect("cpu")[1])
    return nbytes / (time.perf_counter() - start) / 1e6


def compare_pair(builds: list[Path], root: Path, name: str, seed: int, rounds: int) -> float:
    """Returns the median ratio of the new build's rate to the old one's, in one new process for each."""
    start_process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with start_process() as old, start_process() as new:
        turns = [(old, builds[0]), (new, builds[1])]
        ratios = []
        for _ in range(1 + rounds):
            rates = {process: process.submit(take_turn, build, root, name, seed).result() for process, build in turns}
            ratios.append(rates[new] / rates[old])
            turns.reverse()
    # The first round has the imports and the check between its turns.
    return statistics.median(ratios[1:])


def build_folder(text: str) -> Path:
    if not any(Path(text).glob("zarrdirect/_native*.so")):
        raise argparse.ArgumentTypeError(f"{text} holds no built zarrdirect package")
    return Path(text).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path, help="the folder of benches/stores.py's stores")
    parser.add_argument("builds", nargs=2, type=build_folder, metavar="BUILD", help="the old folder, then the new one")
    parser.add_argument("jobs", nargs="*", default=RACE, metavar="JOB", help=", ".join(RACE))
    parser.add_argument("--pairs", type=int, default=5, help="of processes, each with its own seed")
    parser.add_argument("--rounds", type=int, default=11, help="for each pair")
    arguments = parser.parse_args()
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    print(
        *(" ".join(line.split()) for line in lines if line.startswith(("vendor_id", "cpu family", "model"))), sep=", "
    )
    print(f"{'job':15}{'new / old':>10}{'range of pairs':>17}")
    any_slower = False
    for name in arguments.jobs:
        seeds = range(arguments.pairs)
        ratios = [compare_pair(arguments.builds, arguments.dir, name, seed, arguments.rounds) for seed in seeds]
        is_slower = max(ratios) < 1 - NOISE
        any_slower |= is_slower
        span = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:15}{statistics.median(ratios):10.2f}{span:>17}{'  SLOWER' * is_slower}", flush=True)
    return int(any_slower)


if __name__ == "__main__":
    sys.exit(main())
