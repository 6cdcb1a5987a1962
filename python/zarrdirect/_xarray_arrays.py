"""The variables of the xarray engine.

xarray's own Zarr code interprets the metadata, so attributes and encodings are those of `xr.open_zarr` in any version
of it. Only the arrays behind the variables are replaced, by ones that zarrdirect reads.
"""

import asyncio
import functools
import json
import math
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray
from xarray.backends import ZarrStore
from xarray.backends.zarr import ZarrArrayWrapper
from xarray.core import indexing
from zarr.core.buffer import default_buffer_prototype

from zarrdirect import _native
from zarrdirect._errors import UnsupportedError

# xarray decodes values by these attributes, so an array in which they changed is no longer the one that was opened.
# Adding one of `_DESCRIPTIONS` is harmless, since it only describes the same values better.
_PACKING = ("scale_factor", "add_offset", "_Unsigned")
_DESCRIPTIONS = ("_FillValue", "missing_value", "units", "calendar")

# Scattered points are normally read as the box of all their rows and columns. They are read as a batch instead if that
# box has `_BOX_EXCESS` times as many elements and more than `_BOX_BYTES`.
_BOX_EXCESS = 16
_BOX_BYTES = 64 << 20


class GroupStore(ZarrStore):
    """xarray's view of one group in a `zarrdirect._zarr_store.Store`."""

    def open_store_variable(self, name: str) -> xr.Variable:
        variable: xr.Variable = super().open_store_variable(name)  # type: ignore[no-untyped-call]
        array = indexing.LazilyIndexedArray(_Array(self.members[name]))  # type: ignore[no-untyped-call]
        return xr.Variable(variable.dims, array, variable.attrs, variable.encoding)


class _Array(ZarrArrayWrapper):
    """A zarr-python array, read by zarrdirect wherever it can be.

    Both libraries go by the metadata that xarray was given, and a read fails if that no longer describes the store.
    """

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        direct = self._direct()
        if direct is None:
            return self._read_by_zarr(key)
        if isinstance(key, indexing.VectorizedIndexer) and _is_scattered(key.tuple, self.dtype.itemsize):
            return np.asarray(_read_scattered(direct, key.tuple), self.dtype)

        def read(selection: tuple[Any, ...]) -> NDArray[Any]:
            return np.asarray(direct.read(selection).numpy(), self.dtype)

        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, read)

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        return await asyncio.to_thread(self.__getitem__, key)

    @functools.cached_property
    def _description(self) -> tuple[bytes, bytes]:
        document, attributes = _documents(self._array)
        return json.dumps(document).encode(), json.dumps(attributes).encode()

    def _direct(self) -> _native.Array | None:
        """Returns zarrdirect's handle of this array, or `None` if only Python knows its type or one of its codecs."""
        array = self._array
        if self.dtype.kind not in "biufcmM":
            return None
        try:
            direct: _native.Array = array.store.dataset._described(
                array.path, array.metadata.zarr_format, *self._description
            )
        except UnsupportedError:
            return None
        return direct if direct.dtype == self.dtype.newbyteorder("=") else None

    def _read_by_zarr(self, key: indexing.ExplicitIndexer) -> Any:
        """Reads through zarr-python, and then checks that the array has neither vanished nor been rewritten."""
        array = self._array
        store = array.store
        absent_before = store.absent_chunks
        values = super().__getitem__(key)  # type: ignore[no-untyped-call]
        try:
            current = zarr.open_array(store, path=array.path, mode="r", zarr_format=array.metadata.zarr_format)
        except (FileNotFoundError, PermissionError):
            # Consolidated metadata may be all that describes an array whose chunks are there.
            if store.absent_chunks == absent_before:
                return values
            raise store.error("NotFound", array.path, "the array has vanished since it was opened") from None
        if _was_rewritten(array, current):
            cause = "the array was rewritten since it was opened, or since its group's metadata was consolidated"
            raise store.error("Metadata", array.path, cause)
        return values


def _documents(array: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """An array's `zarr.json` or `.zarray`, and its attributes."""
    stored = array.metadata.to_buffer_dict(default_buffer_prototype())
    documents = {name: json.loads(content.to_bytes()) for name, content in stored.items()}
    if "zarr.json" in documents:
        return documents["zarr.json"], documents["zarr.json"].get("attributes", {})
    # zarr-python fills in the default, but a store that names no separator may still nest its chunks.
    if documents[".zarray"].get("dimension_separator") == ".":
        del documents[".zarray"]["dimension_separator"]
    return documents[".zarray"], documents.get(".zattrs", {})


def _was_rewritten(old: Any, new: Any) -> bool:
    """Whether the chunks of `new` would be misread as those of `old`. Growth and other attributes do no harm."""

    def meaning(array: Any) -> str:
        document, attributes = _documents(array)
        encoding = [attributes.get(name) for name in (*_PACKING, *filter(old.attrs.__contains__, _DESCRIPTIONS))]
        return json.dumps([{**document, "shape": None, "attributes": None}, encoding], sort_keys=True)

    return meaning(old) != meaning(new) or any(now < then for then, now in zip(old.shape, new.shape, strict=True))


def _is_scattered(key: tuple[Any, ...], itemsize: int) -> bool:
    """Whether the points of a vectorised key are too few in their box for that box to be read."""
    if any(isinstance(index, slice) for index in key):
        return False
    points = math.prod(np.broadcast_shapes(*(index.shape for index in key)))
    box = math.prod(len(np.unique(index)) for index in key)
    return box > _BOX_EXCESS * points > 0 and box * itemsize > _BOX_BYTES


def _read_scattered(array: _native.Array, key: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    """Reads `array[key]` as NumPy means it, for index arrays that all have the same number of dimensions.

    Along a dimension of the result on which only one index varies, that index is an ordinary list. The other
    dimensions make the batch, so the series of many stations take one selection a station.
    """
    shape = np.broadcast_shapes(*(index.shape for index in key))
    dims = range(len(shape))
    varies = [[dim for dim in dims if np.diff(index, axis=dim).any()] for index in key]
    shared = [dim for dim in dims if sum(dim in own for own in varies) > 1]
    private = [[dim for dim in own if dim not in shared] for own in varies]
    count = math.prod(shape[dim] for dim in shared)
    lists = []
    for index, own in zip(key, private, strict=True):
        ordered = np.moveaxis(np.broadcast_to(index, shape), shared + own, range(len(shared + own)))
        lists.append(ordered.reshape(count, math.prod(shape[dim] for dim in own), -1)[..., 0])
    order = shared + [dim for own in private for dim in own]
    order += [dim for dim in dims if dim not in order]
    values = array.read_batch(list(zip(*lists, strict=True))).numpy()
    values = values.reshape([shape[dim] if any(dim in own for own in varies) else 1 for dim in order])
    return np.broadcast_to(values.transpose(np.argsort(order)), shape).copy()
