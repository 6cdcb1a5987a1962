"""The race to a GPU: zarrdirect at each `decode`, against the peers of race_device_peers.py."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ceilings
import cuda_driver
import numpy as np
from bare_nvcomp import BareNvcomp
from figures import spread
from race_device_peers import PEERS
from race_jobs import JOBS, Job, Run, Steps, evict

DECODES = ("gpu", "cpu", "auto")
BARE_NVCOMP = "bare-nvcomp"
OTHERS: dict[str, Callable[[Any, cuda_driver.Arena], Run]] = {**PEERS, BARE_NVCOMP: BareNvcomp}
"""Bare nvCOMP is no peer, and takes only jobs of whole chunks."""
STATS = ("gpu_route", "gpu_decode_seconds", "chunks_gpu", "chunks_cpu", "pieces_refused", "bytes_delivered", "waves")
"""A loader's are those of its last turn, and an array's those of all its turns."""


@dataclasses.dataclass(frozen=True)
class Rules:
    rounds: int = 5
    seed: int = 0
    cold: bool = False
    io: str = "auto"
    decodes: Sequence[str] = DECODES
    others: Sequence[str] = tuple(OTHERS)
    seconds_each: float = float("inf")
    """A contender whose timed turns have taken this long sits out the remaining rounds."""


class Contender:
    """One way to do a job, and what its turns have measured."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.seconds = 0.0
        self._rates: list[float] = []
        self._batch_milliseconds: list[float] = []
        self._cpu_seconds: list[float] = []

    def check(self, job: Job) -> None:
        """Takes a turn that is not timed, and so also warms up."""
        # A batch must be on the device: neither method is NumPy's.
        if not job.is_right(batch.numpy() if hasattr(batch, "numpy") else batch.get() for batch in self.run()):
            raise ValueError("it returned wrong values")

    def take_turn(self) -> None:
        cuda_driver.synchronize()
        nbytes = 0
        cpu_start = time.process_time()
        moments = [time.perf_counter()]
        for batch in self.run():
            nbytes += batch.nbytes
            moments.append(time.perf_counter())
        cuda_driver.synchronize()
        seconds = time.perf_counter() - moments[0]
        self._cpu_seconds.append(time.process_time() - cpu_start)
        self._rates.append(nbytes / seconds / 1e9)
        self._batch_milliseconds += (1e3 * np.diff(moments)).tolist()
        self.seconds += seconds

    def figures(self) -> dict[str, Any]:
        return {
            "gb_per_second": spread(self._rates),
            "batch_milliseconds": spread(self._batch_milliseconds),
            "cpu_seconds": spread(self._cpu_seconds),
        }


class Zarrdirect(Contender):
    """Each turn fails if another processor did the work than `decode` asks for."""

    def __init__(self, job: Job, decode: str, io: str) -> None:
        super().__init__(functools.partial(self._batches, job, decode, io))
        self._stats: dict[str, Any] = {}

    def _batches(self, job: Job, decode: str, io: str) -> Iterator[Any]:
        handle, batches = job.by_zarrdirect("cuda:0", decode=decode, io=io)
        yield from batches
        stats = handle.stats()
        self._stats = {name: stats[name] for name in STATS}
        forbidden = {"gpu": stats["chunks_cpu"], "cpu": stats["chunks_gpu"], "auto": 0}[decode]
        if forbidden or stats["pieces_refused"]:
            raise RuntimeError(f'the wrong processor decoded at decode="{decode}": {self._stats}')

    def figures(self) -> dict[str, Any]:
        return super().figures() | self._stats


def race(job_name: str, root: Path, rules: Rules, ceiling: float | None = None) -> dict[str, Any]:
    """The figures of each contender, the problem of each peer that could not take part, and the ratios between them."""
    job = JOBS[job_name](root, np.random.default_rng(rules.seed))
    contenders: dict[str, Contender] = {}
    problems: dict[str, str] = {}

    def attempt(name: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if name not in rules.others:
                error.add_note(f"in {name}")
                raise
            contenders.pop(name, None)
            kind = "absent" if isinstance(error, ModuleNotFoundError) else f"failed with {type(error).__name__}"
            problems[name] = f"{kind}: {str(error)[:300]}"

    def enter(name: str) -> None:
        contenders[name] = Contender(OTHERS[name](job, arena))

    with cuda_driver.Arena() as arena:
        contenders |= {f"zarrdirect/{decode}": Zarrdirect(job, decode, rules.io) for decode in rules.decodes}
        for name in rules.others:
            if name in PEERS or isinstance(job, Steps):
                attempt(name, functools.partial(enter, name))
        for name, contender in list(contenders.items()):
            attempt(name, functools.partial(contender.check, job))
        for _ in range(rules.rounds):
            for name, contender in list(contenders.items()):
                if contender.seconds < rules.seconds_each:
                    if rules.cold:
                        evict(root)
                    attempt(name, contender.take_turn)
    figures = {name: contender.figures() for name, contender in contenders.items()}
    rates = {name: figure["gb_per_second"]["median"] for name, figure in figures.items()}
    return {"contenders": figures, "problems": problems, "ratios": ratios(rates, ceiling)}


def ratios(rates: dict[str, float], ceiling: float | None) -> dict[str, float]:
    """Those that can be formed. The better way is `decode="gpu"` or `decode="cpu"`."""
    bars = {
        "the best peer": [rate for name, rate in rates.items() if name in PEERS],
        "the better way": [rates[name] for name in ("zarrdirect/gpu", "zarrdirect/cpu") if name in rates],
        "the lower ceiling": [ceiling] if ceiling else [],
    }
    found = {f"auto over {name}": rates["zarrdirect/auto"] / max(bar) for name, bar in bars.items() if bar}
    if {"zarrdirect/gpu", BARE_NVCOMP} <= rates.keys():
        found["gpu over bare nvCOMP"] = rates["zarrdirect/gpu"] / rates[BARE_NVCOMP]
    return found


def describe(result: dict[str, Any]) -> str:
    rates = [f"{name} {figures['gb_per_second']['median']:.2f}" for name, figures in result["contenders"].items()]
    shares = [f"{name} {ratio:.2f}" for name, ratio in result["ratios"].items()]
    return "; ".join([f"{', '.join(rates)} GB/s", *shares])


def print_races(root: Path, jobs: Sequence[str], rules: Rules) -> None:
    if cuda_driver.is_simulated():
        print("The driver is simulated: these figures are not a GPU's.")
    measured = ceilings.measure(root, rules.rounds)
    print(f"ceilings: {ceilings.describe(measured)}", flush=True)
    for job in jobs:
        result = race(job, root, rules, ceilings.lower(measured))
        print(f"{job}: {describe(result)}")
        print(*(f"    {name}: {problem}\n" for name, problem in result["problems"].items()), sep="", end="", flush=True)
