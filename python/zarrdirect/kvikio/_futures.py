"""Transfers that run in the background, and the care that none is lost: not by being dropped, and not at exit."""

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Iterable

from zarrdirect import _errors, _native
from zarrdirect.kvikio._errors import call


class Operation:
    """A transfer and its outcome. It is kept until someone has taken that, since dropping a transfer cancels it."""

    __slots__ = ("__weakref__", "_state", "is_write", "must_be_told")

    def __init__(self, transfer: _native.RawTransfer, is_write: bool, on_stream: bool = False) -> None:
        self._state: _native.RawTransfer | _errors.Error | int = transfer
        self.is_write = is_write
        # Work on a stream uses the bytes of a read whether or not anyone asks for its outcome.
        self.must_be_told = is_write or on_stream
        _UNCLAIMED.add(self)
        if self.must_be_told:
            _hook_worker_exit()

    def claim(self) -> int:
        """Waits, and gives the number of bytes or raises the error."""
        state = self._outcome()
        _UNCLAIMED.discard(self)
        if isinstance(state, _errors.Error):
            raise state
        return state

    def is_done(self) -> bool:
        state = self._state
        return not isinstance(state, _native.RawTransfer) or state.done()

    def untold_error(self) -> _errors.Error | None:
        """Waits, and gives the error that someone must be told of and no one has been."""
        state = self._outcome()
        is_untold = self.must_be_told and self in _UNCLAIMED.operations
        return state if is_untold and isinstance(state, _errors.Error) else None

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
        # A file waits for its writes when it is dropped, which it need not while their futures are held.
        self._file = file

    def get(self) -> int:
        """Waits until every byte is moved, and gives their number. After Ctrl-C it can be called again."""
        count = self._operation.claim()
        self._file = None
        return count

    def done(self) -> bool:
        """Whether `get()` would return at once."""
        return self._operation.is_done()


class IOFutureStream:
    """A read or a write that is queued on a CUDA stream. It goes on even if this object is dropped."""

    __slots__ = ("_count",)

    def __init__(self, count: IOFuture) -> None:
        self._count = count

    def check_bytes_done(self) -> int:
        """Waits until the stream has passed the transfer, and gives the number of bytes or raises its error."""
        return self._count.get()


class _Unclaimed:
    """The operations whose outcome no one has taken."""

    def __init__(self) -> None:
        self.operations: set[Operation] = set()
        self._after_sweep = 0

    def add(self, operation: Operation) -> None:
        self.operations.add(operation)
        if len(self.operations) > 2 * self._after_sweep + 16:
            for other in self.operations.copy():
                if other.is_done() and not other.untold_error():
                    self.discard(other)
            self._after_sweep = len(self.operations)

    def discard(self, operation: Operation) -> None:
        self.operations.discard(operation)
        self._after_sweep = min(self._after_sweep, len(self.operations))


def finish(operations: list[Operation]) -> None:
    """Waits for all, and raises the first error that would otherwise go unnoticed."""
    try:
        for operation in [operation for operation in operations if operation.untold_error()]:
            operation.claim()
    finally:
        for operation in operations:
            operation.cancel()


def wait_for_writes(operations: Iterable[Operation]) -> list[_errors.Error]:
    """Waits for the writes among `operations`, and gives the errors so far that no one has been told of."""
    errors = [operation.untold_error() for operation in operations if operation.is_write or operation.is_done()]
    return [error for error in errors if error]


def _report_at_exit() -> bool:
    """Waits for all writes, prints the failures that no one has been told of, and says whether there are any."""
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
    """A forked worker of `multiprocessing` ends without running `atexit`, but it runs that package's finalizers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and multiprocessing.get_start_method(True) != "spawn":
        finalize = importlib.import_module("multiprocessing.util").Finalize
        finalize(None, _at_worker_exit, exitpriority=-sys.maxsize)


_UNCLAIMED = _Unclaimed()
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_UNCLAIMED.operations.clear)
os.register_at_fork(after_in_child=_hook_worker_exit.cache_clear)
