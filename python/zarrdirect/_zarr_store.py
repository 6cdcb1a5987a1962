"""A read-only zarr-python store on zarrdirect's storage.

The xarray engine reads metadata through it, and so needs neither fsspec nor a second set of options.
"""

import asyncio
import pickle
import uuid
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, Self

import zarr.abc.store
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from zarrdirect import _native
from zarrdirect._errors import InvalidError, UnsupportedError, make

# dask unpickles a store for each task. The stores that were unpickled last stay open, so that a task need not open one.
_RESTORED: OrderedDict[str, _native.Dataset] = OrderedDict()
_MOST_RESTORED = 64


class Store(zarr.abc.store.Store):
    """Serves the stored objects of `dataset`. Its copies in all processes have the same `token`, and so are equal.

    `missing` is the option of `zarrdirect.open`, which the chunks that zarr-python decodes obey too.
    """

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, dataset: _native.Dataset, token: str, missing: str | None) -> None:
        super().__init__(read_only=True)
        self.dataset = dataset
        self.absent_chunks = 0
        self._token = token
        self._missing = missing

    @classmethod
    def of(cls, source: Any, options: Mapping[str, Any]) -> Self:
        """Opens the group at `source` with these options of `zarrdirect.open`, to be read into host memory."""
        dataset = _native.open(source, {**options, "device": "cpu"})
        if not isinstance(dataset, _native.Dataset):
            raise InvalidError(f"xarray opens groups, and {dataset!r} is an array")
        return cls(dataset, uuid.uuid4().hex, options.get("missing"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._token, pickle.dumps(self.dataset), self._missing)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other._token == self._token

    def __repr__(self) -> str:
        return repr(self.dataset)

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        start, end = 0, None
        match byte_range:
            case RangeByteRequest():
                start, end = byte_range.start, byte_range.end
            case OffsetByteRequest():
                start = byte_range.offset
            case SuffixByteRequest():
                start, end = -byte_range.suffix, None if byte_range.suffix else 0
        content = await self._read(key, start, end)
        if content is not None:
            return prototype.buffer.from_bytes(content)
        if key.rpartition("/")[2] not in _native.DOCUMENTS:
            self.absent_chunks += 1
            if self._missing == "error":
                raise self.error("NotFound", key, 'the chunk is absent, and missing="error"')
        return None

    def error(self, kind: str, key: str, cause: str) -> Exception:
        """Makes an error of this kind about the object under `key`."""
        return make(kind, f"{self!r}: {key}: {cause}", None, key, None)

    async def _read(self, key: str, start: int, end: int | None) -> bytes | None:
        try:
            return await asyncio.to_thread(self.dataset._object, key, start, end)
        except PermissionError:
            # Some buckets refuse a key that they lack. If a root document that exists were refused, `open` would have
            # failed already.
            if key in _native.DOCUMENTS:
                return None
            raise

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return await self._read(key, 1, 1) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        """Lists only folders, which is enough to find a group's members."""
        for name in await asyncio.to_thread(self.dataset._folders, prefix.strip("/")):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        raise UnsupportedError("this store lists only folders")

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()


def _restore(token: str, pickled: bytes, missing: str | None) -> Store:
    dataset = _RESTORED.pop(token, None)
    _RESTORED[token] = dataset = pickle.loads(pickled) if dataset is None else dataset
    if len(_RESTORED) > _MOST_RESTORED:
        _RESTORED.popitem(last=False)
    return Store(dataset, token, missing)
