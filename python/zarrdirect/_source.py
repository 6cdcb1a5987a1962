"""A loader's source, and how to build its native part again in another process."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from zarrdirect import _native
from zarrdirect._open import Source

Handle: TypeAlias = _native.Array | _native.Dataset
LoaderSource: TypeAlias = Source | Handle | Iterable[Handle]

OPEN_OPTIONS = (
    "join",
    "decode",
    "io",
    "decode_cf",
    "missing",
    "threads",
    "memory",
    "cache",
    "disk_cache",
    "disk_cache_size",
    "timeout",
    "storage_options",
)


def check_open_options(caller: str, options: Mapping[str, Any]) -> None:
    """Refuses a keyword that neither the caller nor `open` has, as Python would."""
    for name in options:
        if name not in OPEN_OPTIONS:
            raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}")


def settled(source: Any, options: Mapping[str, Any]) -> Any:
    """The source in a form that pickles.

    A handle keeps the options that it was opened with, so it is opened anew where `options` name others.
    """
    if isinstance(source, _native.Array | _native.Dataset):
        recipe: Any = source.__reduce__()[1]
        sources, own, path = recipe
        same = all(own.get(name) == value for name, value in options.items())
        return source if same else _native.open(sources, {**own, **options}, path)
    # Another library's group or array is no list of sources, and stays whole so that opening can refuse it by name.
    if isinstance(source, str | bytes | os.PathLike) or hasattr(source, "keys") or hasattr(source, "chunks"):
        return source
    return [settled(item, options) for item in source] if isinstance(source, Iterable) else source


def storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with each iterator, which could be gone through only once, as a list."""
    return {name: list(value) if hasattr(value, "__next__") else value for name, value in options.items()}


def own_device(source: Any) -> Any:
    """The device that a handle was opened for, or `"auto"`."""
    first = source[0] if isinstance(source, list) and source else source
    is_handle = isinstance(first, _native.Array | _native.Dataset)
    return (first.__reduce__()[1][1].get("device") if is_handle else None) or "auto"
