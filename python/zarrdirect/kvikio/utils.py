"""kvikIO's helpers."""

import functools
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from zarrdirect.kvikio._errors import absent

_P = ParamSpec("_P")
_T = TypeVar("_T")

LocalHttpServer = absent("LocalHttpServer", "use the standard library's http.server")
call_once = absent("call_once", "use functools.cache")
kvikio_deprecate_module = absent("kvikio_deprecate_module", "use warnings.warn")


def kvikio_deprecation_notice(
    msg: str = "This function is deprecated.", *, since: str
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """A decorator by which each call of a function gives `msg` as a `FutureWarning`."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def warning(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            warnings.warn(msg, FutureWarning, stacklevel=2)
            return function(*args, **kwargs)

        warning.__doc__ = f"{function.__doc__ or ''}\n\nDeprecated since {since}. {msg}"
        return warning

    return decorate
