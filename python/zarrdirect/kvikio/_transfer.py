"""The base class of local, mapped and remote files, which turns a call's arguments into a transfer."""

import warnings
import weakref
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call
from zarrdirect.kvikio._futures import IOFuture, Operation, finish, wait_for_writes


class Request(NamedTuple):
    """The arguments of one transfer, in the extension module's order."""

    memory: _native.RawMemory
    start: int
    spans: Any
    settings: _native.RawSettings


def one_span(
    memory: _native.RawMemory, size: int | None, file_offset: int, settings: _native.RawSettings, start: int = 0
) -> Request:
    """Makes a request for `size` bytes, or else for as many as the buffer has after its first `start`."""
    start = defaults._count(start)
    size = max(memory.nbytes - start, 0) if size is None else defaults._count(size)
    return Request(memory, start, (defaults._count(file_offset), size), settings)


def many_spans(buf: Any, file_offsets: ArrayLike, sizes: ArrayLike, settings: _native.RawSettings) -> Request:
    """Makes a request for ranges of a file that land end to end in `buf`."""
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
    return Request(_native.RawMemory(buf, False, rows=True), 0, spans, settings)


class Handle:
    """An open file and its transfers."""

    _CLOSED = "the file is closed"

    def __init__(self, file: _native.RawFile, name: str) -> None:
        self._file: _native.RawFile | None = file
        self._name = name
        self._operations: weakref.WeakSet[Operation] = weakref.WeakSet()

    def __del__(self) -> None:
        # Python's own files are also flushed when they are dropped, since a process may end without exit handlers.
        if getattr(self, "_operations", None):
            for error in wait_for_writes(list(self._operations))[:1]:
                warnings.warn(f"a transfer of a file that was never closed failed: {error}", RuntimeWarning, 2)

    def close(self) -> None:
        """Waits for the file's reads and writes, and closes it."""
        self._file = None
        finish(list(self._operations))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, exc_val: object, exc_tb: object) -> None:
        if exc_type is KeyboardInterrupt:
            self._file = None
            for operation in list(self._operations):
                operation.cancel()
        self.close()

    def __repr__(self) -> str:
        return f'<{type(self).__name__} "{self._name}">'

    def _open_file(self) -> _native.RawFile:
        file = self._file
        if file is None:
            raise _errors.FailedError(f"{self._name}: {self._CLOSED}")
        return file

    def _run(self, request: Request) -> int:
        return call(self._open_file().run, *request)

    def _start(self, request: Request, write: bool = False) -> IOFuture:
        return self._track(call(self._open_file().start, *request), write)

    def _track(self, transfer: _native.RawTransfer, write: bool, on_stream: bool = False) -> IOFuture:
        future = IOFuture(transfer, write, on_stream=on_stream, file=self)
        self._operations.add(future._operation)
        return future
