"""The exceptions of storage. Each is zarrdirect's own, and also the `RuntimeError` that kvikIO raises."""

import re
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

from zarrdirect import _errors

P = ParamSpec("P")
T = TypeVar("T")


class NotFoundError(_errors.NotFoundError, RuntimeError):
    """A file is not there."""


class PermissionDeniedError(_errors.PermissionDeniedError, RuntimeError):
    """The system or the server refused access."""


class StorageError(_errors.StorageError, RuntimeError):
    """Storage or the network failed, the disk is full, or a file is too short."""


class StalledError(_errors.StalledError, RuntimeError):
    """Nothing made progress for as long as the timeout allows."""


class OutOfMemoryError(_errors.OutOfMemoryError, RuntimeError):
    """Host or pinned memory ran out."""


_AS_RUNTIME_ERROR: dict[type[_errors.Error], type[_errors.Error]] = {
    _errors.NotFoundError: NotFoundError,
    _errors.PermissionDeniedError: PermissionDeniedError,
    _errors.StorageError: StorageError,
    _errors.CorruptError: StorageError,
    _errors.StalledError: StalledError,
    _errors.OutOfMemoryError: OutOfMemoryError,
}


def call(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls into the extension module, and raises its errors as kvikIO's."""
    try:
        return function(*args, **kwargs)
    except _errors.Error as error:
        if type(error) not in _AS_RUNTIME_ERROR:
            raise
        # A local name for the new exception would form a cycle with its traceback, and so keep the file open.
        raise _as_runtime_error(error) from None


def _as_runtime_error(error: _errors.Error) -> _errors.Error:
    converted = _AS_RUNTIME_ERROR[type(error)](f"{error}{_in_kvikios_words(error)}")
    converted.store, converted.key = error.store, error.key
    if isinstance(converted, OSError) and isinstance(error, OSError):
        converted.errno = error.errno
    return converted


def _in_kvikios_words(error: _errors.Error) -> str:
    """Returns what kvikIO would say of a failed request, to append to the message. Its callers match on that text."""
    if "://" not in (error.store or "") or getattr(error, "errno", None):
        return ""
    gave_up = "KvikIO: HTTP request reached maximum number of attempts"
    answer = re.search(r"the server answered (\d{3})(?:.*, after (\d+) attempts)?", str(error))
    if isinstance(error, _errors.StalledError):
        return f" [{gave_up}. Operation timed out.]"
    if answer and answer[2]:
        return f" [{gave_up} ({answer[2]}). Got HTTP code {answer[1]}.]"
    if answer or isinstance(error, _errors.NotFoundError):
        return f" [The requested URL returned error: {answer[1] if answer else 404}]"
    return ""


def left_out(name: str, advice: str) -> NotImplementedError:
    """Returns the error for a part of kvikIO that this package lacks."""
    return NotImplementedError(f"zarrdirect.kvikio has no {name}: {advice}")


def absent(name: str, advice: str) -> Callable[..., NoReturn]:
    """Returns a stand-in for a function of kvikIO that this package lacks, which raises when it is called."""

    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise left_out(name, advice)

    refuse.__doc__ = f"Raises `NotImplementedError`: {advice}."
    return refuse
