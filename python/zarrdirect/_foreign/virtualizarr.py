"""Takes the references out of VirtualiZarr's `ManifestStore`, and out of its virtual datasets."""

import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np

from zarrdirect._foreign import obstore
from zarrdirect._foreign.descriptions import ChunkGrid, Endpoint, Manifests

_LOCAL_FILES = Endpoint("file:///", {})
_CHUNK_KEYS = {"name": "default", "configuration": {"separator": "."}}

# A virtual variable keeps these in its `encoding`, and a Zarr array in its attributes.
_ENCODING_ATTRIBUTES = ("scale_factor", "add_offset", "missing_value", "units", "calendar", "coordinates")


def describe_store(store: Any) -> Manifests | None:
    """The references of a `ManifestStore`, unless its registry has a store that only Python can read."""
    endpoints = []
    for (scheme, host), entry in store._registry.map.items():
        for prefix, registered in _registered(f"{scheme}://{host}/", entry):
            own = obstore.endpoint(registered)
            if own is None:
                return None
            # A store serves the URLs that lie both under the prefix that it is registered for and under its own.
            shorter, longer = sorted([prefix, own.url.removesuffix("/") + "/"], key=len)
            if not longer.startswith(shorter):
                return None
            endpoints.append(Endpoint(longer, own.options))
    manifests = Manifests("<ManifestStore>", endpoints or [_LOCAL_FILES])
    _add_group(manifests, "", store._group)
    return manifests


def describe_dataset(dataset: Any) -> Manifests:
    """The references of a virtual xarray dataset, with a copy of its loaded variables. It may name local files."""
    from xarray.backends.zarr import encode_zarr_attr_value
    from zarr.storage import MemoryStore

    virtual = {name: variable for name, variable in dataset.variables.items() if is_virtual(variable)}
    loaded: dict[str, Any] = {}
    dataset.drop_vars(virtual).to_zarr(MemoryStore(loaded), zarr_format=3, consolidated=False)
    inline = {key: content.to_bytes() for key, content in loaded.items()}
    manifests = Manifests("<virtual dataset>", [_LOCAL_FILES], inline)
    for name, variable in virtual.items():
        encoding = {key: variable.encoding[key] for key in _ENCODING_ATTRIBUTES if key in variable.encoding}
        attributes = {key: encode_zarr_attr_value(value) for key, value in (encoding | variable.attrs).items()}  # type: ignore[no-untyped-call]
        _add_array(manifests, f"{name}/", variable.data, dimension_names=variable.dims, attributes=attributes)
    return manifests


def is_virtual(variable: Any) -> bool:
    """Whether an xarray variable holds references."""
    return type(variable._data).__name__ == "ManifestArray"


def _registered(prefix: str, entry: Any) -> Iterator[tuple[str, Any]]:
    """Each store in a tree of a registry, with the prefix that it is registered for."""
    if entry.store is not None:
        yield prefix, entry.store
    for name, child in entry.children.items():
        yield from _registered(f"{prefix}{name}/", child)


def _document(node: Any) -> bytes:
    from zarr.core.buffer import default_buffer_prototype

    return bytes(node.metadata.to_buffer_dict(default_buffer_prototype())["zarr.json"].to_bytes())


def _add_group(manifests: Manifests, prefix: str, group: Any) -> None:
    manifests.inline[f"{prefix}zarr.json"] = _document(group)
    for name, array in group.arrays.items():
        _add_array(manifests, f"{prefix}{name}/", array)
    for name, inner in group.groups.items():
        _add_group(manifests, f"{prefix}{name}/", inner)


def _add_array(manifests: Manifests, prefix: str, array: Any, **fields: Any) -> None:
    """Adds an array, whose metadata gets these `fields`."""
    document = {**json.loads(_document(array)), **fields, "chunk_key_encoding": _CHUNK_KEYS}
    manifests.inline[f"{prefix}zarr.json"] = json.dumps(document).encode()
    manifest = array.manifest
    stem = f"{prefix}c"
    for position, content in getattr(manifest, "_inlined", {}).items():
        manifests.inline[".".join([stem, *map(str, position[: array.ndim])])] = bytes(content)
    paths = manifest._paths.ravel()
    if paths.size == 0:
        return
    # Neighbours mostly share a file, so only the first path of each run becomes a Python string.
    starts_run = np.concatenate([[True], paths[1:] != paths[:-1]])
    chunks = np.empty((paths.size, 3), np.uint64)
    numbers: dict[str, int] = {}
    of_runs = np.array([numbers.setdefault(path, len(numbers)) for path in paths[starts_run].tolist()])
    chunks[:, 0] = of_runs[np.cumsum(starts_run) - 1]
    chunks[:, 1] = manifest._offsets.ravel()
    chunks[:, 2] = manifest._lengths.ravel()
    shape = manifest._paths.shape if array.ndim else ()
    manifests.grids.append(ChunkGrid(stem, shape, [_url(path) for path in numbers], chunks))


def _url(path: str) -> str:
    """A manifest's path as a literal URL. VirtualiZarr percent-encodes the paths that it makes into URLs itself."""
    if path == "__inlined__":
        return ""
    is_encoded = path.startswith("file://") and "%" in path and not os.path.exists(path.removeprefix("file://"))
    return unquote(path) if is_encoded else path
