"""Shows how near each job of the race comes to the rate that its unavoidable work allows.

    python limits.py DIR [JOB ...] [--seconds S] [--seed N]

Every reader must copy the stored bytes out of the page cache, decode them, and write the values to their places. The
limit is the rate at which the job would run if every core did only that, at the speed that `stats()` measures for those
stages in the same turn. The rest of the cores' time goes to opening, planning, handing over and idling.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from race_jobs import CORES, EPOCHS, READS, Job

STAGES = ("read", "decode", "assemble")
JOBS = READS | EPOCHS


def take_turn(job: Job) -> dict[str, float]:
    """Returns the rate in MB/s, and the share of the cores' time that each stage took."""
    start = time.perf_counter()
    handle, batches = job.by_zarrdirect("cpu")
    nbytes = sum(batch.nbytes for batch in batches)
    seconds = time.perf_counter() - start
    stats = handle.stats()
    return {"rate": nbytes / seconds / 1e6} | {stage: stats[f"{stage}_seconds"] / (CORES * seconds) for stage in STAGES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--seconds", type=float, default=3, help="for each job")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"{'job':15}{'MB/s':>7}{'limit':>7}{'reached':>9}", *(f"{stage:>9}" for stage in STAGES), sep="")
    for name in arguments.jobs or JOBS:
        job = JOBS[name](arguments.dir, np.random.default_rng(arguments.seed))
        if not job.is_right(job.by_zarrdirect("cpu")[1]):
            raise SystemExit(f"{name}: zarrdirect returned wrong values")
        end = time.perf_counter() + arguments.seconds
        turns = [take_turn(job)]
        while time.perf_counter() < end:
            turns.append(take_turn(job))
        rate, *shares = (statistics.median(turn[figure] for turn in turns) for figure in ("rate", *STAGES))
        reached = sum(shares)
        print(f"{name:15}{rate:7.0f}{rate / reached:7.0f}{reached:9.0%}", *(f"{it:9.0%}" for it in shares), sep="")


if __name__ == "__main__":
    main()
