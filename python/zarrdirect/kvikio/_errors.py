"""kvikIO raises `RuntimeError` for every failure of storage. These are that, and zarrdirect's own exception too."""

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


_TWINS: dict[type[_errors.Error], type[_errors.Error]] = {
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
        if type(error) not in _TWINS:
            raise
        # A local name for the twin would form a cycle with its traceback, which would keep the file open.
        raise _twin(error) from None


def _twin(error: _errors.Error) -> _errors.Error:
    twin = _TWINS[type(error)](str(error))
    twin.store, twin.key = error.store, error.key
    if isinstance(twin, OSError) and isinstance(error, OSError):
        twin.errno = error.errno
    return twin


def left_out(name: str, advice: str) -> NotImplementedError:
    """The error for a part of kvikIO that is not here."""
    return NotImplementedError(f"zarrdirect.kvikio has no {name}: {advice}")


def absent(name: str, advice: str) -> Callable[..., NoReturn]:
    """Stands in for a function of kvikIO that is not here."""

    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise left_out(name, advice)

    refuse.__doc__ = f"Raises `NotImplementedError`: {advice}."
    return refuse
