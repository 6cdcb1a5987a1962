"""Stands in for any loader, to time it or to take it out of a training loop."""

import copy
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from zarrdirect import _native
from zarrdirect._errors import InvalidError

Batch = TypeVar("Batch")

clock = time.perf_counter


def wait_for_gpu() -> None:
    """Waits for the work that PyTorch, JAX and CuPy have queued. It imports and starts none of them."""
    torch, jax, cupy = (sys.modules.get(name) for name in ("torch", "jax", "cupy"))
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    # Asking JAX for its arrays would start it, and take most of the GPU's memory.
    jax_has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "backends_are_initialized", lambda: True)
    if jax is not None and jax_has_started():
        jax.block_until_ready(jax.live_arrays())
    if cupy is not None and cupy.cuda.is_available():
        cupy.cuda.Device().synchronize()


def copy_containers(batch: Batch) -> Batch:
    """Returns the same tensors in new containers, for a step that pops or replaces a part of its batch."""
    copied: Any = batch
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch)
        for key, part in batch.items():
            copied[key] = copy_containers(part)
    elif type(batch) in (list, tuple) and isinstance(batch, Sequence):
        copied = type(copied)(map(copy_containers, batch))
    return copied  # type: ignore[no-any-return]


def replayed(batches: Sequence[Batch], count: int) -> Iterator[Batch]:
    """Yields `count` batches, cycling through `batches`."""
    return map(copy_containers, itertools.islice(itertools.cycle(batches), count))


def check_count(name: str, count: int) -> None:
    """Refuses a count that is not a whole number of at least 1."""
    if not hasattr(count, "__index__") or count < 1:
        raise InvalidError(f"{name} must be a whole number of at least 1, not {count!r}")


class LoaderEvaluator(Generic[Batch]):
    """Stands in for any iterable of batches, and keeps its length and attributes.

    Args:
        loader: A `Loader`, a PyTorch DataLoader, or any other iterable.
        mode: `"replay"` takes some batches now and hands them out again and again, so that an epoch has its usual
            length and takes no loading. A loader without a length is run to its end, to count its batches. `"log"`
            hands out the loader's own batches, and times each.
        num_cached_batches: How many batches `"replay"` keeps.
        synchronize: Waits for the GPU before the clock is read. The default serves PyTorch, JAX and CuPy.
    """

    def __init__(
        self,
        loader: Iterable[Batch],
        mode: Literal["replay", "log"] = "replay",
        num_cached_batches: int = 20,
        *,
        synchronize: Callable[[], object] = wait_for_gpu,
    ) -> None:
        if mode not in ("replay", "log"):
            raise InvalidError(f'mode must be "replay" or "log", not {mode!r}')
        check_count("num_cached_batches", num_cached_batches)
        self._loader, self._mode, self._synchronize = loader, mode, synchronize
        self._waits: list[float] = []
        self._seconds = 0.0
        self._cached: list[Batch] = []
        self._count = 0
        if mode == "replay":
            batches = iter(loader)
            self._cached = [copy_containers(batch) for batch in itertools.islice(batches, num_cached_batches)]
            self._count = len(self._cached)
            if self._count == num_cached_batches:
                try:
                    self._count = len(loader)  # type: ignore[arg-type]
                except TypeError:
                    self._count += sum(1 for _ in batches)

    def __len__(self) -> int:
        return self._count if self._mode == "replay" else len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask an empty instance for special methods.
        if name.startswith("__") or "_loader" not in vars(self):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Batch]:
        self._waits, self._seconds = [], 0.0
        began = asked = self._now()
        _native.trace_lap("")
        for batch in replayed(self._cached, self._count) if self._mode == "replay" else self._loader:
            # Replay must leave the GPU's queue as full as training without a loader would.
            arrived = self._now() if self._mode == "log" else clock()
            self._waits.append(arrived - asked)
            self._seconds = arrived - began
            _native.trace_lap("next batch")
            yield batch
            asked = self._now() if self._mode == "log" else clock()
            _native.trace_lap("train step")
        self._seconds = self._now() - began

    def _now(self) -> float:
        self._synchronize()
        return clock()

    def metrics(self) -> dict[str, float]:
        """Returns the latest epoch's `batches` and `seconds` so far, and the time spent waiting for batches."""
        waits = sorted(self._waits) or [0.0]
        return {
            "batches": len(self._waits),
            "seconds": self._seconds,
            "wait_seconds": sum(waits),
            "median_wait_seconds": statistics.median(waits),
            "p99_wait_seconds": waits[-(len(waits) // 100) - 1],
            "max_wait_seconds": waits[-1],
        }
