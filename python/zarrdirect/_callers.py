"""Finds out which library is iterating over a loader, and refuses uses in which samples would be repeated or lost.

A program's own `IterableDataset` tells the loader inside it nothing, so this module inspects the call stack.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from zarrdirect._errors import InvalidError

# Accelerate's classes that assume an `IterableDataset` yields the samples of all ranks, and divide them.
DIVIDERS = ("IterableDatasetShard.", "DataLoaderDispatcher.")


def _frames(*modules: str) -> Iterator[FrameType]:
    """Yields the calling thread's stack frames that belong to these modules, the innermost first."""
    frame = inspect.currentframe() if any(module in sys.modules for module in modules) else None
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def is_data_loader() -> bool:
    """Whether the caller is a dataset from which PyTorch's `DataLoader` is fetching."""
    return any(_frames("torch.utils.data._utils.fetch"))


def divides_among_ranks() -> bool:
    """Whether Accelerate is among the callers, and will divide the samples among the ranks."""
    return any(frame.f_code.co_qualname.startswith(DIVIDERS) for frame in _frames("accelerate.data_loader"))


def lightning_loop() -> Any:
    """Returns Lightning's training loop if it is among the callers, and otherwise `None`."""
    frames = _frames("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
    return next((frame.f_locals.get("self") for frame in frames), None)


def check_divided_once(world_size: int) -> None:
    """Refuses to give one rank's samples to Accelerate, which would divide them again."""
    if world_size > 1 and divides_among_ranks():
        raise InvalidError(
            "Accelerate divides an IterableDataset among the ranks, but the Loader inside has only the samples of one "
            f"rank of {world_size}, so most would be lost; use the Loader as it is, or zarrdirect.torch.IterableDataset"
        )


def worker() -> Any:
    """Returns PyTorch's worker info if this process is a worker for an `IterableDataset`, and otherwise `None`."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return info if data and info and isinstance(info.dataset, data.IterableDataset) else None


def check_worker(is_made_here: bool, given_world_size: int | None, repeats_its_epoch: bool) -> None:
    """Refuses a loader in a worker if other workers would yield the same samples, or each epoch the same order."""
    info = worker()
    if info is None:
        return
    advice = "use it without a DataLoader or with num_workers=0, since it reads on its own threads"
    is_divided = is_made_here and given_world_size is not None and given_world_size % info.num_workers == 0
    if info.num_workers > 1 and not is_divided:
        raise InvalidError(
            f"each of {info.num_workers} DataLoader workers would give all of a Loader's samples; {advice}"
        )
    if repeats_its_epoch and not is_made_here:
        raise InvalidError(
            f"a DataLoader worker's copy of a Loader would repeat its order and crops in every epoch; {advice}, or "
            "call set_epoch before each epoch"
        )
