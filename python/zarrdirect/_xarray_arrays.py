"""The variables of the xarray engine.

xarray's own Zarr code interprets the metadata, so attributes and encodings are those of `xr.open_zarr` in any version
of it. Only the arrays behind the variables are exchanged.
"""

import asyncio
import math
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray, ZarrStore
from xarray.core import indexing

from zarrdirect import _native
from zarrdirect._errors import UnknownNameError, UnsupportedError

# Points are picked from the box of their rows and columns, unless that is both this many times larger and this large.
_BOX_EXCESS = 16
_BOX_BYTES = 64 << 20


class GroupStore(ZarrStore):
    """A group of a `zarrdirect._zarr_store.Store`."""

    def open_store_variable(self, name: str) -> xr.Variable:
        variable: xr.Variable = super().open_store_variable(name)  # type: ignore[no-untyped-call]
        array = self.members[name]
        if variable.dtype.kind not in "biufcmM":
            return variable
        return xr.Variable(variable.dims, indexing.LazilyIndexedArray(_Array(array)), variable.attrs, variable.encoding)


class _Array(BackendArray):
    """A zarr-python array of numbers, read by zarrdirect wherever it can be."""

    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support, direct = indexing.IndexingSupport, self._direct()
        if isinstance(key, indexing.VectorizedIndexer):
            if direct is None:
                points = self._array.vindex.__getitem__
                return indexing.explicit_indexing_adapter(key, self.shape, support.VECTORIZED, points)
            if _is_scattered(key.tuple, self.dtype.itemsize):
                return np.asarray(_read_scattered(direct, key.tuple), self.dtype)

        def read(selection: tuple[Any, ...]) -> NDArray[Any]:
            values = self._array.oindex[selection] if direct is None else direct.read(selection).numpy()
            return np.asarray(values, self.dtype)

        return indexing.explicit_indexing_adapter(key, self.shape, support.OUTER, read)

    async def async_getitem(self, key: indexing.ExplicitIndexer) -> Any:
        return await asyncio.to_thread(self.__getitem__, key)

    def _direct(self) -> _native.Array | None:
        """The same array as zarrdirect has it, unless it has a codec that only Python knows or other metadata.

        The metadata differs where a consolidated copy is stale, and only one of the two libraries goes by it.
        """
        try:
            direct = self._array.store.dataset[self._array.path]
        except (UnsupportedError, UnknownNameError):
            return None
        same = isinstance(direct, _native.Array) and direct.shape == self.shape
        return direct if same and direct.dtype == self.dtype.newbyteorder("=") else None


def _is_scattered(key: tuple[Any, ...], itemsize: int) -> bool:
    if any(isinstance(index, slice) for index in key):
        return False
    points = math.prod(np.broadcast_shapes(*(index.shape for index in key)))
    box = math.prod(len(np.unique(index)) for index in key)
    return box > _BOX_EXCESS * points > 0 and box * itemsize > _BOX_BYTES


def _read_scattered(array: _native.Array, key: tuple[NDArray[Any], ...]) -> NDArray[Any]:
    """`array[key]` as NumPy means it, for index arrays of one rank.

    Along a dimension of the result on which only one index varies, that index is an ordinary list. The other
    dimensions make the batch, so the series of many stations take one selection a station.
    """
    shape = np.broadcast_shapes(*(index.shape for index in key))
    dims = range(len(shape))
    varies = [[dim for dim in dims if np.diff(index, axis=dim).any()] for index in key]
    shared = [dim for dim in dims if sum(dim in own for own in varies) > 1]
    private = [[dim for dim in own if dim not in shared] for own in varies]
    count, lists = math.prod(shape[dim] for dim in shared), []
    for index, own in zip(key, private, strict=True):
        ordered = np.moveaxis(np.broadcast_to(index, shape), shared + own, range(len(shared + own)))
        lists.append(ordered.reshape(count, math.prod(shape[dim] for dim in own), -1)[..., 0])
    order = shared + [dim for own in private for dim in own]
    order += [dim for dim in dims if dim not in order]
    values = array.read_batch(list(zip(*lists, strict=True))).numpy()
    values = values.reshape([shape[dim] if any(dim in own for own in varies) else 1 for dim in order])
    return np.broadcast_to(values.transpose(np.argsort(order)), shape).copy()
