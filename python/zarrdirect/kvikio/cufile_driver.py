"""The properties of cuFile. Asking for one starts CUDA and opens cuFile, and raises `RuntimeError` without them."""

from typing import Any, NoReturn

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import absent, call

_NAMES = (
    "allow_compat_mode",
    "is_gds_available",
    "major_version",
    "max_device_cache_size",
    "max_pinned_memory_size",
    "minor_version",
    "per_buffer_cache_size",
    "poll_mode",
    "poll_thresh_size",
)

_SETTABLE = ("max_device_cache_size", "max_pinned_memory_size", "poll_mode", "poll_thresh_size")


def set(*config: Any) -> NoReturn:
    """Raises `NotImplementedError`, or as in kvikIO `KeyError` for a property that is unknown or read-only."""
    for name in config[0] if config and isinstance(config[0], dict) else config[:1]:
        if name not in _SETTABLE:
            raise KeyError(f"{name} is read-only" if name in _NAMES else name)
    absent("cufile_driver.set", "put cuFile's settings in the file that CUFILE_ENV_PATH_JSON names")()


def _query_properties() -> dict[str, Any]:
    return call(_native.cufile_properties, defaults._native_settings())


def get(config_name: str) -> Any:
    """Returns a property of cuFile. Without cuFile, `"is_gds_available"` is false and any other raises."""
    if config_name not in _NAMES:
        raise KeyError(config_name)
    try:
        return _query_properties()[config_name]
    except _errors.FailedError:
        if config_name == "is_gds_available":
            return False
        raise


class DriverProperties:
    """Offers the properties of `get` as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(name)
        return get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        set(name, value)


properties = DriverProperties()


def libcufile_version() -> tuple[int, int]:
    """Returns cuFile's major and minor version, or `(0, 0)` if cuFile is absent or does not tell."""
    try:
        major, minor = _query_properties()["library_version"]
    except _errors.FailedError:
        return 0, 0
    return major, minor


def driver_open() -> None:
    """Opens cuFile now, and not at the first transfer that needs it."""
    _query_properties()


def driver_close() -> None:
    """Has no effect: cuFile stays open until the process ends, since closing it can crash."""


def initialize() -> None:
    """Opens cuFile, as `driver_open` does."""
    driver_open()
