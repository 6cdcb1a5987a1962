"""kvikIO's helpers for tests and for deprecation."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from zarrdirect.kvikio._http_server import LocalHttpServer

__all__ = ["LocalHttpServer", "call_once", "kvikio_deprecate_module", "kvikio_deprecation_notice"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


def call_once(func: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorates a function so that only its first call runs. Later calls return that result, whatever they pass."""
    results: list[_T] = []

    @functools.wraps(func)
    def once(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if not results:
            results.append(func(*args, **kwargs))
        return results[0]

    return once


def kvikio_deprecation_notice(
    msg: str = "This function is deprecated.", *, since: str
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Returns a decorator that makes each call of a function give `msg` as a `FutureWarning`."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def warning(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            warnings.warn(msg, FutureWarning, stacklevel=2)
            return function(*args, **kwargs)

        warning.__doc__ = f"{function.__doc__ or ''}\n\n.. deprecated:: {since} {msg}"
        return warning

    return decorate


def kvikio_deprecate_module(msg: str = "", *, since: str) -> None:
    """Gives a `FutureWarning` that the calling module is deprecated."""
    warnings.warn(f"This module has been deprecated since {since}. {msg}", FutureWarning, stacklevel=2)
