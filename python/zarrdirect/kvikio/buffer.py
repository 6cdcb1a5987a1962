"""Registers device memory with cuFile, and frees the pinned buffers that are used without cuFile."""

from typing import Any

from zarrdirect import _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call

_REGISTERED: dict[int, _native.RawRegistration] = {}
"""The registrations, by the first address of their allocations."""


def memory_register(buf: Any) -> None:
    """Registers the whole device allocation that holds `buf`, so that cuFile reaches it without a copy.

    It is kept allocated until `memory_deregister`. Where cuFile is not used, nothing is registered.
    """
    memory = _native.RawMemory(buf, True)
    allocation = memory.allocation()
    if registration := call(memory.register, defaults._io(), defaults._native_settings()):
        _REGISTERED[allocation] = registration


def memory_deregister(buf: Any) -> None:
    """Undoes `memory_register` for the allocation that holds `buf`, once the transfers that use it are done."""
    _REGISTERED.pop(_native.RawMemory(buf, True).allocation(), None)


def bounce_buffer_free() -> int:
    """Frees the idle pinned buffers, and returns their bytes. It waits for all work on their devices."""
    return _native.release_pinned()
