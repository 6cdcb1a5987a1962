"""Futures of transfers that run in the background.

A transfer goes on when its future is dropped, and a failed write is reported even if no one asks for its result.
"""

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Iterable

from zarrdirect import _errors, _native
from zarrdirect.kvikio._errors import call


class Operation:
    """A transfer and its outcome.

    An operation is kept until its outcome has been claimed, since dropping a native transfer cancels it.
    """

    __slots__ = ("__weakref__", "_state", "is_write", "must_report_failure")

    def __init__(self, transfer: _native.RawTransfer, is_write: bool, on_stream: bool = False) -> None:
        self._state: _native.RawTransfer | _errors.Error | int = transfer
        self.is_write = is_write
        # Work on a stream uses the bytes of a read whether or not anyone asks for its outcome.
        self.must_report_failure = is_write or on_stream
        _UNCLAIMED.add(self)
        if self.must_report_failure:
            _hook_worker_exit()

    def claim(self) -> int:
        """Waits for the transfer, and returns the number of bytes or raises its error."""
        state = self._outcome()
        _UNCLAIMED.discard(self)
        if isinstance(state, _errors.Error):
            raise state
        return state

    def is_done(self) -> bool:
        state = self._state
        return not isinstance(state, _native.RawTransfer) or state.done()

    def unreported_error(self) -> _errors.Error | None:
        """Waits for the transfer, and returns its error if that must be reported and has not been claimed."""
        state = self._outcome()
        is_unreported = self.must_report_failure and self in _UNCLAIMED.operations
        return state if is_unreported and isinstance(state, _errors.Error) else None

    def cancel(self) -> None:
        _UNCLAIMED.discard(self)
        state = self._state
        if isinstance(state, _native.RawTransfer):
            state.cancel()

    def _outcome(self) -> _errors.Error | int:
        state = self._state
        if isinstance(state, _native.RawTransfer):
            try:
                state = call(state.result)
            except _errors.Error as error:
                state = error.with_traceback(None)
            self._state = state
        return state


class IOFuture:
    """A read or a write under way. It goes on even if this object is dropped."""

    __slots__ = ("__weakref__", "_file", "_operation")

    def __init__(
        self, transfer: _native.RawTransfer, write: bool, *, on_stream: bool = False, file: object = None
    ) -> None:
        self._operation = Operation(transfer, write, on_stream)
        # A file that is dropped waits for its writes. Holding it here postpones that until the future is done with.
        self._file = file

    def get(self) -> int:
        """Waits until every byte is moved, and returns their number. It can be called again, also after Ctrl-C."""
        count = self._operation.claim()
        self._file = None
        return count

    def done(self) -> bool:
        """Returns whether `get()` would return at once."""
        return self._operation.is_done()


class IOFutureStream:
    """A read or a write that is queued on a CUDA stream. It goes on even if this object is dropped."""

    __slots__ = ("_count",)

    def __init__(self, count: IOFuture) -> None:
        self._count = count

    def check_bytes_done(self) -> int:
        """Waits until the stream has run the transfer, and returns the number of bytes or raises its error."""
        return self._count.get()


class _Unclaimed:
    """Holds the operations whose outcome no one has claimed, and now and then drops those that ended well."""

    def __init__(self) -> None:
        self.operations: set[Operation] = set()
        self._size_after_sweep = 0

    def add(self, operation: Operation) -> None:
        self.operations.add(operation)
        if len(self.operations) > 2 * self._size_after_sweep + 16:
            for other in self.operations.copy():
                if other.is_done() and not other.unreported_error():
                    self.discard(other)
            self._size_after_sweep = len(self.operations)

    def discard(self, operation: Operation) -> None:
        self.operations.discard(operation)
        self._size_after_sweep = min(self._size_after_sweep, len(self.operations))


def finish(operations: list[Operation]) -> None:
    """Waits for all `operations`, and raises the first error that would otherwise go unnoticed."""
    try:
        for operation in [operation for operation in operations if operation.unreported_error()]:
            operation.claim()
    finally:
        for operation in operations:
            operation.cancel()


def wait_for_writes(operations: Iterable[Operation]) -> list[_errors.Error]:
    """Waits for the writes among `operations`, and returns the errors so far that have not been reported."""
    errors = [operation.unreported_error() for operation in operations if operation.is_write or operation.is_done()]
    return [error for error in errors if error]


def _report_at_exit() -> bool:
    """Waits for all writes, prints the failures that have not been reported, and returns whether there are any."""
    errors = wait_for_writes(_UNCLAIMED.operations.copy())
    for message in dict.fromkeys(map(str, errors)):
        print(f"zarrdirect.kvikio: a transfer failed, and no one asked for its result: {message}", file=sys.stderr)
    return bool(errors)


def _at_exit() -> None:
    if _report_at_exit():
        _native.fail_at_exit()


def _at_worker_exit() -> None:
    if _report_at_exit():
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(1)


@functools.cache
def _hook_worker_exit() -> None:
    """Hooks the exit of a forked `multiprocessing` worker, which runs that package's finalizers but not `atexit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        finalize = importlib.import_module("multiprocessing.util").Finalize
        finalize(None, _at_worker_exit, exitpriority=-sys.maxsize)


_UNCLAIMED = _Unclaimed()
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_UNCLAIMED.operations.clear)
os.register_at_fork(after_in_child=_hook_worker_exit.cache_clear)
