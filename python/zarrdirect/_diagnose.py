"""Finds out whether a training loop waits for its loader, and for which stage of it."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from zarrdirect import _evaluator, _native, _repack, _trace
from zarrdirect._errors import InvalidError
from zarrdirect._evaluator import Batch, LoaderEvaluator, check_count, copy_containers, replayed, wait_for_gpu
from zarrdirect._loader import Loader

# Above these speed-ups the loader is called the bottleneck, or a possible one.
BOTTLENECK, POSSIBLE = 1.5, 1.1

# From this many decoded bytes for each delivered one, wasted work matters more than a stage's speed.
WASTEFUL = 2.5

REMEDIES = {
    "storage": "use faster storage, stronger compression or larger chunks; `zarrdirect bench STORE` tells which",
    "decode": "give each GPU more cores, or decode on the GPU",
    "GPU decode": "use larger batches, or a smaller chunk or Blosc block, so that the GPU has more streams at once",
    "assembly": "give each GPU more cores, or store the chunks in the order and the type that a batch has",
    "overhead": "use larger batches, since handing each one over takes longer than making it",
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The findings of `diagnose`. Printing them gives the same in words."""

    steps: int
    """The steps of each of the two epochs."""
    real_seconds: float
    """The epoch's time with the real loader."""
    replay_seconds: float
    """The epoch's time with replayed batches."""
    first_batch_seconds: float
    """How much of `real_seconds` passed before the first batch came."""
    stage: str | None = None
    """For a `Loader` that holds training back: "storage", "decode", "GPU decode", "assembly" or "overhead"."""
    remedy: str | None = None
    """What to change about that stage."""
    repack: str | None = None
    """Where the store's layout is at fault, the command that rewrites it for the loader's samples."""

    @property
    def speedup(self) -> float:
        """How many times faster the epoch would be if loading took no time."""
        return self.real_seconds / max(self.replay_seconds, 1e-9)

    @property
    def stall_seconds(self) -> float:
        """The time that the epoch lost to its loader."""
        return max(self.real_seconds - self.replay_seconds, 0.0)

    @property
    def verdict(self) -> Literal["bottleneck", "possible", "none"]:
        """Whether the loader holds training back: "bottleneck" above a speed-up of 1.5, "possible" above 1.1."""
        return "bottleneck" if self.speedup > BOTTLENECK else "possible" if self.speedup > POSSIBLE else "none"

    def __str__(self) -> str:
        finding = {"bottleneck": "is the", "possible": "is a possible", "none": "is not the"}[self.verdict]
        lines = [
            f"The loader {finding} bottleneck: without it, the epoch would be {self.speedup:.2f} times as fast.",
            f"  with the loader   {self.real_seconds:9.3f} s for {self.steps} steps",
            f"  replayed batches  {self.replay_seconds:9.3f} s",
            f"  stall             {self.stall_seconds:9.3f} s, {1e3 * self.stall_seconds / self.steps:.2f} ms a step",
        ]
        if self.verdict != "none" and self.first_batch_seconds > self.stall_seconds / 2:
            lines.append(
                f"Starting the epoch took {self.first_batch_seconds:.3f} s, which matters less in a longer one."
            )
        if self.stage is not None:
            lines.append(f"The stage at fault is {self.stage}: {self.remedy}.")
        if self.repack is not None:
            lines.append(f"To rewrite the store for these samples, run:\n  {self.repack}")
        lines.append(f"train_step really ran {2 * self.steps + 1} times, so the model's weights have changed.")
        return "\n".join(lines)


def diagnose(
    loader: Iterable[Batch],
    train_step: Callable[[Batch], object],
    *,
    num_cached_batches: int = 20,
    max_steps: int | None = None,
    trace: str | os.PathLike[str] | None = None,
    synchronize: Callable[[], object] = wait_for_gpu,
) -> Diagnosis:
    """Times one epoch with the real loader, and one with replayed batches.

    It really calls `train_step`, so **it changes a model's weights**, and it uses up an epoch of the loader. One more
    step comes first and is not timed, since a first step may compile.

    Args:
        loader: A `Loader`, a PyTorch DataLoader, or any other iterable.
        train_step: Is given each batch.
        num_cached_batches: How many batches are kept for the replay.
        max_steps: Ends each epoch after this many steps.
        trace: A file to write a trace of both epochs to, which Perfetto opens.
        synchronize: Waits for the GPU before the clock is read. The default serves PyTorch, JAX and CuPy.
    """
    check_count("num_cached_batches", num_cached_batches)
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if not callable(train_step):
        raise InvalidError(f"train_step must be a function of a batch, not {train_step!r}")

    def now() -> float:
        synchronize()
        return _evaluator.clock()

    inner = loader._loader if isinstance(loader, LoaderEvaluator) else loader
    own = inner if isinstance(inner, Loader) else None
    with contextlib.nullcontext() if trace is None else _trace.trace(trace):
        before, start = own.stats() if own is not None else {}, now()
        _native.trace_lap("")
        batches = itertools.islice(loader, max_steps)
        first = list(itertools.islice(batches, 1))
        if not first:
            raise InvalidError("the loader gave no batch, so there is nothing to time")
        first_seconds = now() - start
        _native.trace_lap("next batch")
        train_step(copy_containers(first[0]))

        cached: list[Batch] = []
        start = now()
        steps = _train(itertools.chain(first, batches), train_step, cached, num_cached_batches)
        real_seconds = first_seconds + now() - start
        after = own.stats() if own is not None else {}
        # Ending the iterator stops its workers, which would otherwise slow the replay.
        del batches

        start = now()
        _train(replayed(cached, steps), train_step, [], 0)
        report = Diagnosis(steps, real_seconds, now() - start, first_seconds)
    if own is None or report.verdict == "none":
        return report
    work = {name: after[name] - count for name, count in before.items() if isinstance(count, int | float)}
    stage, remedy = _fault(work, after["threads"], real_seconds)
    repack = _repack.advice(own._arguments[0], own._arguments[2]) if _is_wasteful(work, stage) else None
    return dataclasses.replace(report, stage=stage, remedy=remedy, repack=repack)


def _train(batches: Iterable[Batch], train_step: Callable[[Batch], object], kept: list[Batch], keep: int) -> int:
    """Runs an epoch, keeps its first batches, and counts its steps.

    It never waits for the GPU, since loading that overlaps with queued work is no stall.
    """
    steps = 0
    _native.trace_lap("")
    for batch in batches:
        _native.trace_lap("next batch")
        if steps < keep:
            kept.append(copy_containers(batch))
        train_step(batch)
        _native.trace_lap("train step")
        steps += 1
    return steps


def _fault(work: Mapping[str, Any], threads: int, seconds: float) -> tuple[str, str]:
    """Returns the stage that took most of an epoch's `seconds`, and a remedy. `work` holds the loader's counts."""
    times = {"decode": work["decode_seconds"] / threads, "assembly": work["assemble_seconds"] / threads}
    computing = sum(times.values())
    times["GPU decode"] = min(work["gpu_decode_seconds"], seconds)
    # Reads overlap with each other and with decoding, so they count only for the time when nothing else was busy.
    times["storage"] = min(work["read_seconds"], seconds - max(computing, times["GPU decode"]))
    stage = max(times, key=times.__getitem__) if sum(times.values()) > seconds / 3 else "overhead"
    if _is_wasteful(work, stage):
        waste = work["bytes_decoded"] / max(work["bytes_delivered"], 1)
        remedy = 'store smaller chunks or Blosc blocks, or use shuffle="chunks"'
        return stage, f"it decodes {waste:.1f} bytes for each that it delivers, so {remedy}"
    return stage, REMEDIES[stage]


def _is_wasteful(work: Mapping[str, Any], stage: str) -> bool:
    """Returns whether the slowest stage spends most of its time on values that no sample needs."""
    is_amplified: bool = work["bytes_decoded"] >= WASTEFUL * max(work["bytes_delivered"], 1)
    return is_amplified and stage in ("storage", "decode", "GPU decode")
