"""Adapts a `Loader` to what Accelerate, and Hugging Face's Trainer through it, expect of a `DataLoader`."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from zarrdirect import _native
from zarrdirect._errors import InvalidError
from zarrdirect._passes import Pass, Passes


def is_running() -> bool:
    """Whether the program has made an `Accelerator`."""
    state = sys.modules.get("accelerate.state")
    return state is not None and bool(state.is_initialized())


def announced(holder: Pass, world_size: int, batch_size: int, flags_padding: bool) -> Iterator[_native.Batches]:
    """Yields the iterator of a pass, and registers it as Accelerate's current loader until it ends or is dropped."""
    accelerate = sys.modules["accelerate.state"]
    state = accelerate.GradientState()
    end = _EpochEnd(holder[0], world_size, batch_size, accelerate.PartialState().num_processes)
    state.dataloader_references += [end]
    try:
        yield holder[0]
    finally:
        if state.initialized:
            state.dataloader_references = [other for other in state.dataloader_references if other is not end]
    # `gather_for_metrics` would swallow an error, so it is raised here, before the program can use its sums.
    if end.has_gathered_padding and not flags_padding:
        raise InvalidError(
            "gather_for_metrics has counted samples twice, since it cannot find the padding in a Loader's last batch; "
            'pass positions=True and leave out what is flagged as "padding", or evaluate on zarrdirect.torch.Dataset'
        )


class _EpochEnd:
    """The attributes of the current loader that Accelerate's `accumulate` and `gather_for_metrics` read."""

    def __init__(self, batches: _native.Batches, world_size: int, batch_size: int, processes: int) -> None:
        self._batches = batches
        self._last_batch = batches.last_batch
        self._world_size = world_size
        self._batch_size = batch_size
        self._processes = processes
        self.has_gathered_padding = False

    @property
    def end_of_dataloader(self) -> bool:
        """Whether the last batch has been yielded."""
        return operator.length_hint(self._batches) == 0

    @property
    def remainder(self) -> int:
        """How many samples to keep once the ranks' last batches are gathered in order, or 0 to keep all."""
        size, padded_ranks = self._last_batch
        if self._processes == 1:
            # The Trainer repeats each batch's loss `batch_size` times, and relies on this to trim the last batch.
            return size % self._batch_size
        if padded_ranks == 0:
            return 0
        # The padded ranks are the last ones, and each pads its last sample. Accelerate trims only the very end.
        if self._processes == self._world_size and (size == 1 or padded_ranks == 1):
            return size * self._world_size - padded_ranks
        self.has_gathered_padding = True
        return 0


class BatchSampler:
    """A loader's `batch_sampler`, from which `skip_first_batches` makes a `DataLoader` that resumes without reading.

    In place of each batch's indices it yields a function that returns the batch, which `Samples` then calls.
    """

    def __init__(
        self, begin: Callable[[], tuple[Pass, Iterator[Any]]], length: int, batch_size: int, passes: Passes
    ) -> None:
        self._begin = begin
        self._length = length
        self.batch_size = batch_size
        # The Trainer calls `batch_sampler.batch_sampler.set_epoch`, on the loader or on that `DataLoader`.
        self.batch_sampler = passes
        self.set_epoch = passes.set_epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Callable[[], Any]]:
        (native,), batches = self._begin()

        def take(remaining: int) -> Any:
            native.skip(max(operator.length_hint(native) - 1 - remaining, 0))
            return next(batches, None)

        for remaining in reversed(range(max(self._length, operator.length_hint(native)))):
            if operator.length_hint(native) > 0:
                yield functools.partial(take, remaining)
        # This ends the epoch, also if every batch was skipped.
        take(-1)


class Samples:
    """A loader's `dataset`. Its length is the number of samples in an epoch, over all ranks."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, take: Callable[[], Any]) -> Any:
        if not callable(take):
            raise InvalidError("a Loader's dataset has no samples by number; use zarrdirect.torch.Dataset")
        return take()
