"""Opens the store behind an xarray object.

A handle reads the store and not the object, so the object must still be what xarray opened. One that was sliced,
renamed, computed with or edited is refused, and is never taken for its store.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import xarray as xr
import zarr
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.core.indexing import LazilyIndexedArray

from zarrdirect import _native
from zarrdirect._errors import InvalidError
from zarrdirect._foreign import virtualizarr
from zarrdirect._foreign.descriptions import Described
from zarrdirect._zarr_store import Store

# The wrappers of a variable's data that change no value.
_NEUTRAL = ("MemoryCachedArray", "CopyOnWriteArray", "ImplicitToExplicitIndexingAdapter")

_CF_ENCODING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned", "units", "calendar")


class _Backing(NamedTuple):
    """The Zarr array that a lazy variable reads."""

    array: Any
    steps: list[str]
    """The names of the wrappers that decode or select its values."""


def open_object(source: Any, options: Mapping[str, Any]) -> Any:
    """Opens a `Dataset` or `DataArray` with these options of `zarrdirect.open`, and decodes CF if the object does."""
    is_array = isinstance(source, xr.DataArray)
    if not is_array and not isinstance(source, xr.Dataset):
        raise _refusal(source, "give a Dataset or a DataArray")
    name = str(source.name) if is_array else ""
    variables = {name: source.variable, **source.coords.variables} if is_array else dict(source.variables)
    if any(map(virtualizarr.is_virtual, variables.values())):
        manifests = virtualizarr.describe_dataset(source.to_dataset(name=name) if is_array else source)
        return _native.open(Described(manifests, name), dict(options))
    store, group = _find_group(source, variables)
    differences = []
    for decode_cf in (False, True):
        with warnings.catch_warnings(action="ignore"):
            stored = xr.open_zarr(store, group=group or None, chunks=None, decode_cf=decode_cf).variables
        differences = [
            f"its {key!r} is not the store's" for key in variables if not _is_same(variables[key], stored.get(key))
        ]
        differences += [f"it lacks the store's {key!r}" for key in stored if key not in variables and not is_array]
        if not differences:
            given = {**options, "decode_cf": True} if decode_cf else dict(options)
            return _open_node(store, f"{group}/{name}".strip("/"), given)
    raise _refusal(source, f"{differences[0]}; open the store itself, and choose from it by `fields` and `sel`")


def _open_node(store: Any, path: str, options: dict[str, Any]) -> Any:
    if not isinstance(store, Store):
        return _native.open(zarr.storage.StorePath(store, path), options)
    recipe: Any = store.dataset.__reduce__()[1]
    sources, own, _ = recipe
    given = {name: value for name, value in options.items() if value is not None}
    return _native.open(sources, {**own, "device": None, **given}, path)


def _refusal(source: Any, cause: str) -> InvalidError:
    return InvalidError(f"this xarray.{type(source).__name__} cannot be a source: {cause}")


def _find_group(source: Any, variables: Mapping[Any, xr.Variable]) -> tuple[Any, str]:
    """The store, and the path of the group in it, that the variables were opened from."""
    for variable in variables.values():
        if backing := _backing(variable):
            return backing.array.store, backing.array.path.rpartition("/")[0]
    # A dataset whose variables have all been loaded still has the method that closes its store.
    group = getattr(getattr(source._close, "__self__", None), "zarr_group", None)
    if group is None:
        cause = "no Zarr store is behind it, as it is in memory, computed or of another format"
        raise _refusal(source, f"{cause}; write it to Zarr, or make references to its files with VirtualiZarr")
    return group.store, group.path


def _backing(variable: xr.Variable) -> _Backing | None:
    data: Any = variable._data
    if hasattr(data, "dask"):
        # Only the dask array that xarray made has its source under this key.
        data = data.dask.get(f"original-{data.name}")
    steps = []
    while not isinstance(data, ZarrArrayWrapper):
        if not hasattr(data, "array"):
            return None
        is_whole = isinstance(data, LazilyIndexedArray) and _selects_all(data.key.tuple, data.array.shape)
        if not is_whole and type(data).__name__ not in _NEUTRAL:
            steps.append(type(data).__name__)
        data = data.array
    return _Backing(data.get_array(), steps)  # type: ignore[no-untyped-call]


def _selects_all(key: tuple[Any, ...], shape: tuple[int, ...]) -> bool:
    return all(isinstance(it, slice) and range(n)[it] == range(n) for it, n in zip(key, shape, strict=True))


def _is_same(variable: xr.Variable, stored: xr.Variable | None) -> bool:
    """Whether a variable has the values of a freshly opened one. Only those that are in memory are read."""
    if stored is None or (variable.sizes, variable.dims, variable.dtype) != (stored.sizes, stored.dims, stored.dtype):
        return False
    if variable._in_memory:
        return bool(variable.equals(stored))  # type: ignore[no-untyped-call]
    if any(repr(variable.encoding.get(name)) != repr(stored.encoding.get(name)) for name in _CF_ENCODING):
        return False
    ours = _backing(variable)
    theirs = _backing(stored)
    if ours is None or theirs is None:
        return False
    same_store = ours.array.store is theirs.array.store or ours.array.store == theirs.array.store
    return bool(same_store and (ours.array.path, ours.steps) == (theirs.array.path, theirs.steps))
