"""Finds out who is using a loader, and refuses the uses in which samples would be repeated or lost.

A program's own `IterableDataset` passes nothing on to the loader inside it, so only the call stack can tell.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from zarrdirect._errors import InvalidError

# The classes of Accelerate that take the samples of an `IterableDataset` for those of all ranks, and divide them.
DIVIDERS = ("IterableDatasetShard.", "DataLoaderDispatcher.")


def _frames(*modules: str) -> Iterator[FrameType]:
    """The calling thread's frames that run code of these modules, from the innermost on."""
    frame = inspect.currentframe() if any(module in sys.modules for module in modules) else None
    while frame is not None:
        if frame.f_globals.get("__name__") in modules:
            yield frame
        frame = frame.f_back


def is_data_loader() -> bool:
    """Whether PyTorch's `DataLoader` is asking, through a dataset."""
    return any(_frames("torch.utils.data._utils.fetch"))


def divides_among_ranks() -> bool:
    """Whether Accelerate is asking, and will divide what it gets among the ranks."""
    return any(frame.f_code.co_qualname.startswith(DIVIDERS) for frame in _frames("accelerate.data_loader"))


def lightning_loop() -> Any:
    """The training loop of Lightning, if it is calling."""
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
    """PyTorch's description of this process, if it is a worker that iterates over an `IterableDataset`."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return info if data and info and isinstance(info.dataset, data.IterableDataset) else None


def check_worker(is_made_here: bool, given_world_size: int | None, repeats_its_epoch: bool) -> None:
    """Refuses to give the samples that another worker gives too, or the order that the last epoch's worker gave."""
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
