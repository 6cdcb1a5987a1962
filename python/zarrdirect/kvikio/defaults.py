"""Settings of the whole process. Each starts from its `KVIKIO_` environment variable, which is read at first use."""

import enum
import functools
import operator
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from zarrdirect import _errors, _native
from zarrdirect.kvikio._enums import LookedUpByValue
from zarrdirect.kvikio._errors import left_out


class CompatMode(LookedUpByValue, enum.IntEnum):
    """Chooses whether transfers of device memory do without cuFile."""

    OFF = 0
    """Transfers use cuFile, and fail without it."""
    ON = 1
    """Transfers go through pinned memory."""
    AUTO = 2
    """Transfers use cuFile where GPUDirect Storage is proven to work."""


class RemoteIOBackend(LookedUpByValue, enum.IntEnum):
    """kvikIO's ways to drive requests. They have no effect here, where many requests are always in flight."""

    EASY_THREADPOOL = 0
    MULTI_POLL = 1


class RemoteReactorDispatch(LookedUpByValue, enum.IntEnum):
    """kvikIO's ways to spread requests over its reactor threads. They have no effect here."""

    PER_CHUNK = 0
    PER_PREAD = 1


_TRUTHS = {"true": True, "on": True, "yes": True, "1": True, "false": False, "off": False, "no": False, "0": False}


def _count(value: Any) -> int:
    """Checks a size or an offset. Like kvikIO, this accepts a float such as `1e6`."""
    number = int(value) if isinstance(value, float) else operator.index(value)
    if not 0 <= number < 1 << 64:
        raise OverflowError(f"{number} is a negative value, or too large for a size or an offset")
    return number


def _positive(value: Any) -> int:
    if _count(value) == 0:
        raise ValueError("it must be a positive integer")
    return _count(value)


def _statuses(value: Any) -> list[int]:
    if not isinstance(value, list):
        raise TypeError(f"HTTP statuses are a list, not {type(value).__name__}")
    return [_count(status) for status in value]


def _parse_statuses(text: str) -> list[int]:
    if not re.fullmatch(r"\d{3}(\s*,\s*\d{3})*", text):
        raise ValueError("it must be HTTP statuses with commas between them")
    return [int(status) for status in text.split(",")]


def _parse_truth(text: str) -> bool:
    return _TRUTHS[text.lower()] if not text.isdigit() else int(text) != 0


def _parse_mode(text: str) -> CompatMode:
    return CompatMode.AUTO if text.lower() == "auto" else CompatMode(_parse_truth(text))


def _seconds(value: Any) -> float | None:
    if value is not None and not value > 0:
        raise ValueError("it must be a positive number of seconds, or None")
    return None if value is None else float(value)


class _Setting(NamedTuple):
    default: Any
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = int
    variables: tuple[str, ...] = ()
    """The setting's environment variables, if they are not just `KVIKIO_` and its name."""


_SETTINGS = {
    "compat_mode": _Setting(CompatMode.AUTO, lambda value: CompatMode(_count(value)), _parse_mode),
    "num_threads": _Setting(1, _positive, int, ("KVIKIO_NTHREADS", "KVIKIO_NUM_THREADS")),
    "task_size": _Setting(4 << 20, _positive),
    "gds_threshold": _Setting(16 << 10, _count),
    "bounce_buffer_size": _Setting(16 << 20, _positive),
    "http_max_attempts": _Setting(3, _positive),
    "http_timeout": _Setting(60, lambda value: _positive(max(value, 0))),
    "http_status_codes": _Setting([429, 500, 502, 503, 504], _statuses, _parse_statuses),
    "auto_direct_io_read": _Setting(False, bool, _parse_truth),
    "auto_direct_io_write": _Setting(True, bool, _parse_truth),
    "remote_io_backend": _Setting(
        RemoteIOBackend.EASY_THREADPOOL, RemoteIOBackend, lambda text: RemoteIOBackend[text.upper()]
    ),
    "timeout": _Setting(60.0, _seconds, float),
}

_REACTOR_SETTINGS = ("remote_io_num_reactors", "remote_io_reactor_dispatch", "remote_io_max_concurrent_requests")


def _from_environment(name: str) -> Any:
    setting = _SETTINGS[name]
    for variable in setting.variables or (f"KVIKIO_{name.upper()}",):
        if text := os.environ.get(variable, "").strip():
            try:
                return setting.check(setting.parse(text))
            except (KeyError, OverflowError, ValueError) as cause:
                raise _errors.InvalidError(f"{variable}={text} is no valid value for {name}") from cause
    return setting.default


@functools.cache
def _values() -> dict[str, Any]:
    return {name: _from_environment(name) for name in _SETTINGS}


def _canonical(name: str) -> str:
    if name in _REACTOR_SETTINGS:
        raise left_out(f"setting {name!r}", "remote files share the connections of zarrdirect's own client")
    name = "num_threads" if name == "thread_pool_nthreads" else name
    if name not in _SETTINGS:
        raise KeyError(name)
    return name


def _update(values: dict[str, Any]) -> None:
    _values().update(values)
    _native_settings.cache_clear()


@functools.lru_cache(maxsize=16)
def _native_settings(task_size: int | None = None, remote: bool = False, raw: bool = False) -> _native.RawSettings:
    """Returns the settings of a transfer. A `raw` transfer may use cuFile however small it is."""
    values = _values()
    return _native.RawSettings(
        _count(task_size or values["task_size"]),
        values["num_threads"],
        values["bounce_buffer_size"],
        0 if raw else values["gds_threshold"],
        values["auto_direct_io_read"],
        values["auto_direct_io_write"],
        values["http_timeout" if remote else "timeout"],
    )


def _io() -> str:
    """Returns the compatibility mode as a value of zarrdirect's option `io`."""
    return {CompatMode.OFF: "cufile", CompatMode.ON: "pread", CompatMode.AUTO: "auto"}[get("compat_mode")]


class ConfigContextManager:
    """Changes settings at once, and changes them back at the end of a `with` block. A bad value changes none."""

    def __init__(self, config: dict[str, Any]) -> None:
        checked = {}
        for key, value in config.items():
            name = _canonical(key)
            try:
                checked[name] = _SETTINGS[name].check(value)
            except ValueError as cause:
                raise _errors.InvalidError(f"{key} cannot be {value!r}: {cause}") from None
        self._before = {name: _values()[name] for name in checked}
        _update(checked)

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_exception: object) -> None:
        _update(self._before)


def set(*config: Any) -> ConfigContextManager:
    """Changes settings, given as `set(name, value)` or as one dict. In a `with` statement, only for its block."""
    match config:
        case (dict() as values,):
            return ConfigContextManager(values)
        case (str() as name, value):
            return ConfigContextManager({name: value})
    raise _errors.InvalidError("`set` takes a name and a value, or one dict of them")


def get(config_name: str) -> Any:
    """Returns the value of a setting."""
    value = _values()[_canonical(config_name)]
    return value.copy() if isinstance(value, list) else value


def is_compat_mode_preferred() -> bool:
    """Returns whether a file that is opened now would move device memory without cuFile."""
    return not _native.prefers_cufile(_io(), _native_settings())
