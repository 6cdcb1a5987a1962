"""Shares a dataset's epoch number with `DataLoader` workers that are already running."""

import ctypes
import multiprocessing.context
import multiprocessing.sharedctypes
import os
import weakref
from typing import Any


class SharedEpoch:
    """An epoch or `None`, in memory that is shared with forked and spawned children.

    A child that sets the epoch, or starts children itself, first moves it to memory of its own. So ranks that were
    started by one process do not change each other's epochs. A copy or an ordinary pickle shares nothing.
    """

    def __init__(self, epoch: int | None = None) -> None:
        self._allocate(epoch)
        _LIVE.add(self)

    def get(self) -> int | None:
        """Returns the epoch that was set last."""
        return int(self._cell[1]) if self._cell[0] else None

    def set(self, epoch: int) -> None:
        """Changes the epoch, for this process and its children."""
        self._own()
        self._cell[1] = epoch
        self._cell[0] = True

    def _allocate(self, epoch: int | None) -> None:
        self._cell = multiprocessing.sharedctypes.RawArray(ctypes.c_uint64, [epoch is not None, epoch or 0])
        self._owner = os.getpid()

    def _own(self) -> None:
        if self._owner != os.getpid():
            self._allocate(self.get())

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is None:
            return SharedEpoch, (self.get(),)
        self._own()
        return SharedEpoch, (), vars(self)


def _own_all() -> None:
    for epoch in list(_LIVE):
        epoch._own()


_LIVE: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()
os.register_at_fork(before=_own_all)
