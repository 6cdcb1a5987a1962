"""What local, mapped and remote files share: from a call's arguments to a transfer, and its future."""

import atexit
import os
import weakref
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call


class Request(NamedTuple):
    """The arguments of one transfer, in the extension module's order."""

    memory: _native.RawMemory
    start: int
    spans: Any
    settings: _native.RawSettings


def one_span(
    memory: _native.RawMemory, size: int | None, file_offset: int, settings: _native.RawSettings, start: int = 0
) -> Request:
    """`size` bytes, or else as many as the buffer has after its first `start`."""
    start = defaults._count(start)
    size = max(memory.nbytes - start, 0) if size is None else defaults._count(size)
    return Request(memory, start, (defaults._count(file_offset), size), settings)


def many_spans(buf: Any, file_offsets: ArrayLike, sizes: ArrayLike, settings: _native.RawSettings) -> Request:
    """Ranges of a file that land end to end in `buf`."""
    offsets, lengths = np.asarray(file_offsets), np.asarray(sizes)
    if offsets.ndim != 1 or lengths.shape not in ((), offsets.shape):
        raise _errors.InvalidError(
            f"there must be a list of offsets, and one size or as many; their shapes are {offsets.shape} and "
            f"{lengths.shape}"
        )
    if any(numbers.size and (numbers.dtype.kind not in "iu" or numbers.min() < 0) for numbers in (offsets, lengths)):
        raise _errors.InvalidError("offsets and sizes must be integers, and not negative")
    spans = np.empty((len(offsets), 2), np.uint64)
    spans[:, 0], spans[:, 1] = offsets, lengths
    return Request(_native.RawMemory(buf, False), 0, spans, settings)


class IOFuture:
    """A read or a write under way. It goes on even if this object is dropped."""

    __slots__ = ("__weakref__", "_state", "_write")

    def __init__(self, transfer: _native.RawTransfer, write: bool) -> None:
        self._state: _native.RawTransfer | _errors.Error | int = transfer
        self._write = write
        _UNCLAIMED.add(self)

    def get(self) -> int:
        """Waits until every byte is moved, and gives their number. After Ctrl-C it can be called again."""
        state = self._outcome()
        _UNCLAIMED.discard(self)
        if isinstance(state, _errors.Error):
            raise state
        return state

    def done(self) -> bool:
        """Whether `get()` would return at once."""
        state = self._state
        return not isinstance(state, _native.RawTransfer) or state.done()

    def _outcome(self) -> _errors.Error | int:
        state = self._state
        if isinstance(state, _native.RawTransfer):
            try:
                state = call(state.result)
            except _errors.Error as error:
                state = error.with_traceback(None)
            self._state = state
        return state

    def _is_lost_write(self) -> bool:
        """Waits, and says whether this is a failed write that no one has been told of."""
        return isinstance(self._outcome(), _errors.Error) and self._write and self in _UNCLAIMED.futures

    def _cancel(self) -> None:
        _UNCLAIMED.discard(self)
        state = self._state
        if isinstance(state, _native.RawTransfer):
            state.cancel()


class _Unclaimed:
    """Keeps the futures whose result no one has taken, since dropping a transfer would cancel it."""

    def __init__(self) -> None:
        self.futures: set[IOFuture] = set()
        self._after_sweep = 0

    def add(self, future: IOFuture) -> None:
        self.futures.add(future)
        if len(self.futures) > 2 * self._after_sweep + 16:
            for other in self.futures.copy():
                if other.done() and not other._is_lost_write():
                    self.discard(other)
            self._after_sweep = len(self.futures)

    def discard(self, future: IOFuture) -> None:
        self.futures.discard(future)
        self._after_sweep = min(self._after_sweep, len(self.futures))


def _finish(futures: list[IOFuture]) -> None:
    """Waits for all, and raises the error of a write that would otherwise go unnoticed."""
    try:
        for future in [future for future in futures if future._is_lost_write()]:
            future.get()
    finally:
        for future in futures:
            future._cancel()


_UNCLAIMED = _Unclaimed()
atexit.register(lambda: _finish([future for future in _UNCLAIMED.futures.copy() if future._write]))
os.register_at_fork(after_in_child=_UNCLAIMED.futures.clear)


class Handle:
    """An open file and its futures."""

    def __init__(self, file: _native.RawFile, name: str) -> None:
        self._file: _native.RawFile | None = file
        self._name = name
        self._futures: weakref.WeakSet[IOFuture] = weakref.WeakSet()

    def close(self) -> None:
        """Waits for the file's reads and writes, and closes it."""
        self._file = None
        _finish(list(self._futures))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, exc_val: object, exc_tb: object) -> None:
        if exc_type is KeyboardInterrupt:
            self._file = None
            for future in list(self._futures):
                future._cancel()
        self.close()

    def __repr__(self) -> str:
        return f'<{type(self).__name__} "{self._name}">'

    def _open_file(self) -> _native.RawFile:
        file = self._file
        if file is None:
            raise _errors.FailedError(f"{self._name}: the file is closed")
        return file

    def _run(self, request: Request) -> int:
        return call(self._open_file().run, *request)

    def _start(self, request: Request, write: bool = False) -> IOFuture:
        future = IOFuture(call(self._open_file().start, *request), write)
        self._futures.add(future)
        return future
