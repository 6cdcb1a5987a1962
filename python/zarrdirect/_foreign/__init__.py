"""Takes the objects of zarr-python, Icechunk, VirtualiZarr and obstore as sources.

Each becomes a path or a description that pickles. None of those libraries is imported unless the caller has done so.
"""

import os
import sys
from collections.abc import Iterable
from typing import Any

from zarrdirect._errors import InvalidError
from zarrdirect._foreign.descriptions import Described, Endpoint, Manifests, Relayed, Session


def items(source: Any) -> list[str | Described]:
    """The paths and descriptions that a source, or a list of sources, stands for."""
    return [describe(item) for item in (source if is_list(source) else [source])]


def is_list(source: Any) -> bool:
    """Whether a source holds several. A group or an array can be iterated over too, and is one."""
    is_group = hasattr(source, "keys") and not hasattr(source, "tolist")
    return isinstance(source, Iterable) and not (_is_path(source) or is_group or hasattr(source, "chunks"))


def describe(source: Any) -> str | Described:
    """The path or the description of one source. An object that is no source is refused by the name of its type."""
    if isinstance(source, Described):
        return source
    if is_of(source, "zarr", "Array", "Group", "AsyncArray", "AsyncGroup"):
        source = source.store_path
    if is_of(source, "zarr.storage", "StorePath"):
        return _within(source.store, source.path)
    if is_of(source, "icechunk", "Session", "ForkSession"):
        source = source.store
    if is_of(source, "zarr.abc.store", "Store"):
        return _within(source, "")
    if _is_path(source):
        return os.fsdecode(source)
    raise InvalidError(
        f"a source is a path, a URL, a store, group or array of zarr-python, or a list of them, not {type(source)}"
    )


def is_of(value: Any, module: str, *names: str) -> bool:
    """Whether `value` is of one of these classes of a module. It cannot be if that module was never imported."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


def is_xarray_object(value: Any) -> bool:
    """Whether `value` is one of xarray's containers."""
    return is_of(value, "xarray", "Dataset", "DataArray", "DataTree", "Variable")


def _is_path(source: Any) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def _within(store: Any, path: str) -> str | Described:
    """The node at `path` in a zarr-python store. A subclass may change what its objects are, so it is relayed."""
    from zarrdirect._foreign import obstore, relay, virtualizarr

    description: Endpoint | Manifests | Session | Relayed | None = None
    match type(store).__module__.partition(".")[0], type(store).__name__:
        case "zarr", "LocalStore":
            return os.path.abspath(os.path.join(store.root, path))
        case "zarr", "ZipStore" if store.read_only and isinstance(store.path, os.PathLike):
            return os.path.abspath(os.path.join(store.path, path))
        case "zarr", "ObjectStore":
            description = obstore.endpoint(store.store)
        case "icechunk", "IcechunkStore":
            from zarrdirect._foreign import icechunk

            description = icechunk.describe(store)
        case "virtualizarr", "ManifestStore":
            description = virtualizarr.describe_store(store)
    return Described(description or relay.ZarrStore(store), path)
