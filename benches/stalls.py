"""Shows that `diagnose` finds a stall of known length to within 10%, and finds none where there is none.

    python benches/stalls.py

It needs PyTorch, and exits with 1 if a goal is missed.
"""

import sys
import time
from collections.abc import Iterable, Iterator

import torch.utils.data

import zarrdirect as zd

TOLERANCE = 0.1
STEPS = 150
STEP_SECONDS = 0.01


def work(seconds: float) -> None:
    """Takes this long. A sleep alone would overshoot, so its last part is spent on the clock."""
    end = time.perf_counter() + seconds
    time.sleep(max(seconds - 0.001, 0))
    while time.perf_counter() < end:
        pass


class Slow(torch.utils.data.Dataset[int]):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def __len__(self) -> int:
        return STEPS

    def __getitem__(self, index: int) -> int:
        work(self.seconds)
        return index


def generator(seconds: float, every: int = 1) -> Iterator[int]:
    for step in range(STEPS):
        if step % every == every - 1:
            work(seconds)
        yield step


def cases() -> Iterator[tuple[str, Iterable[object], float]]:
    """Each loader, with the seconds that an epoch must lose to it."""
    yield "a list", list(range(STEPS)), 0
    yield "a generator, 2 ms a batch", generator(0.002), STEPS * 0.002
    yield "a generator, 20 ms a batch", generator(0.02), STEPS * 0.02
    yield "a generator, 200 ms every 50th batch", generator(0.2, 50), STEPS // 50 * 0.2
    # Without batching, since collating tensors and passing them between processes is a stall of unknown length.
    yield "a DataLoader, 10 ms a batch", torch.utils.data.DataLoader(Slow(0.01), None), STEPS * 0.01
    # A worker loads while the step runs, so only what it takes beyond the step's time is a stall.
    for seconds in (0.005, 0.03):
        loader = torch.utils.data.DataLoader(Slow(seconds), None, num_workers=1, persistent_workers=True)
        next(iter(loader))
        yield f"a DataLoader's worker, {1000 * seconds:.0f} ms a batch", loader, STEPS * max(seconds - STEP_SECONDS, 0)


def main() -> int:
    print(
        f"{f'{STEPS} steps of {1000 * STEP_SECONDS:.0f} ms, fed by':<42}{'stall':>8}{'found':>8}{'speedup':>9}  verdict"
    )
    missed = 0
    for name, loader, stall in cases():
        report = zd.diagnose(loader, lambda _: work(STEP_SECONDS))
        met = abs(report.stall_seconds / stall - 1) <= TOLERANCE if stall else report.verdict == "none"
        missed += not met
        figures = f"{stall:>8.3f}{report.stall_seconds:>8.3f}{report.speedup:>9.2f}"
        print(f"{name:<42}{figures}  {report.verdict}{'' if met else '  MISSED'}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
