"""A loader's source, and how to build its native part again in another process."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from zarrdirect import _foreign, _native
from zarrdirect._errors import InvalidError
from zarrdirect._open import Source, open_with

Handle: TypeAlias = _native.Array | _native.Dataset
LoaderSource: TypeAlias = Source | Handle | Iterable[Handle] | Mapping[str, Source | Handle | Iterable[Handle]]

OPEN_OPTIONS = (
    "version",
    "allow",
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
    if isinstance(source, dict):
        return {side: settled(stores, options) for side, stores in source.items()}
    if isinstance(source, _native.Array | _native.Dataset):
        recipe: Any = source.__reduce__()[1]
        sources, own, path = recipe
        if options.get("version") not in (None, own.get("version")):
            raise InvalidError("a handle stays on the snapshot that it opened; give `version` with a repository's path")
        same = all(own.get(name) == value for name, value in options.items())
        return source if same else _native.open(sources, {**own, **options}, path)
    if _foreign.is_xarray_object(source):
        return open_with(source, dict(options))
    return [settled(item, options) for item in source] if _foreign.is_list(source) else _foreign.describe(source)


def resolved(source: Any, paths: list[str]) -> Any:
    """What opens the same stores as a `settled` source did, whose resolved `paths` are empty for each object."""
    objects = (item for item in (source if isinstance(source, list) else [source]) if not isinstance(item, str))
    return [path or next(objects) for path in paths] or source


def reopenable(source: Any, loader: _native.Loader) -> Any:
    """The source in a form that opens the same stores again, from any working directory and whatever a glob matches."""
    if isinstance(source, dict):
        sides = zip(source.items(), loader.paths, strict=True)
        return {side: resolved(stores, paths) for (side, stores), (_, paths) in sides}
    return resolved(source, loader.paths[0][1])


def locations(loader: _native.Loader) -> list[str] | dict[str, list[str]]:
    """The path of each of a loader's sources, or for sources side by side a dict of such lists by name."""
    sides = loader.sources
    return {side: paths for side, paths in sides if side is not None} or sides[0][1]


def storable(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with each iterator, which could be gone through only once, as a list."""
    return {name: list(value) if hasattr(value, "__next__") else value for name, value in options.items()}


def own_device(source: Any) -> Any:
    """The device that a handle was opened for, or `"auto"`."""
    source = next(iter(source.values()), None) if isinstance(source, dict) else source
    first = source[0] if isinstance(source, list) and source else source
    is_handle = isinstance(first, _native.Array | _native.Dataset)
    return (first.__reduce__()[1][1].get("device") if is_handle else None) or "auto"
