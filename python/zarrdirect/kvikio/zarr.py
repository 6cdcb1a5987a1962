"""A store for zarr-python whose files go through `CuFile`, and kvikIO's old way to open an array on the GPU."""

import asyncio
import errno
import importlib
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

import zarrdirect
from zarrdirect import _errors
from zarrdirect.kvikio._errors import left_out
from zarrdirect.kvikio.cufile import CuFile

__all__ = ["GDSStore", "open_cupy_array"]


def _wanted(request: ByteRequest | None, size: int) -> range:
    """The bytes that a file of this size has of a request."""
    match request:
        case None:
            return range(size)
        case RangeByteRequest(start, end):
            return range(size)[start:end]
        case OffsetByteRequest(offset):
            return range(size)[offset:]
        case SuffixByteRequest(suffix):
            return range(max(size - suffix, 0), size)
    raise TypeError(f"Unexpected byte_range, got {request!r}")


def _load(path: Path, prototype: BufferPrototype, request: ByteRequest | None) -> Buffer | None:
    try:
        file = CuFile(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR):
            return None
        raise
    with file:
        wanted = _wanted(request, os.fstat(file.fileno()).st_size)
        array: Any = prototype.nd_buffer.create(shape=(len(wanted),), dtype="B").as_ndarray_like()
        file.read(array, file_offset=wanted.start)
    return prototype.buffer.from_array_like(array)


def _save(path: Path, value: Buffer, exclusive: bool) -> None:
    """Writes beside `path` first, so that a failure leaves what was there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with CuFile(partial, "w") as file:
            file.write(value.as_array_like())
        (os.link if exclusive else os.replace)(partial, path)
    finally:
        partial.unlink(missing_ok=True)


class GDSStore(LocalStore):
    """A `LocalStore` that reads into and writes from zarr-python's buffers where they are, on the host or a GPU."""

    def __repr__(self) -> str:
        return f"GDSStore('{self}')"

    async def get(
        self, key: str, prototype: BufferPrototype | None = None, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        """The bytes under `key`, or `None` if there is no such file."""
        await self._ensure_open()
        return await asyncio.to_thread(_load, self.root / key, prototype or default_buffer_prototype(), byte_range)

    async def _set(self, key: str, value: Buffer, exclusive: bool = False) -> None:
        await self._ensure_open()
        self._check_writable()
        if not isinstance(value, Buffer):
            raise TypeError(f"`value` must be a Buffer instance, not {type(value).__name__}")
        await asyncio.to_thread(_save, self.root / key, value, exclusive)


class _ReadOnlyArray:
    """A zarrdirect array whose selections are CuPy or NumPy arrays."""

    read_only = True

    def __init__(self, array: zarrdirect.Array, convert: Any) -> None:
        self._array, self._convert = array, convert

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._array, name)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, selection: Any) -> Any:
        return self._convert(self._array[selection])

    def __setitem__(self, selection: Any, value: Any) -> None:
        raise left_out("writing through open_cupy_array", "write with zarr-python and a GDSStore")


def open_cupy_array(
    store: str | os.PathLike[str], mode: str = "a", compressor: Any = None, meta_array: Any = None, **kwargs: Any
) -> Any:
    """Opens an existing array for reading, as kvikIO 24.10 did. It is read and decoded by `zarrdirect.open`.

    Args:
        store: The array's path.
        mode: `"r"`, `"r+"` or `"a"`, which all give an array that can only be read.
        compressor: No effect, as the array's metadata names its own.
        meta_array: An array of the kind that selections give. By default that is CuPy's, on the current device.
        kwargs: `path`, for an array within a group.
    """
    path = os.path.join(store, (kwargs.pop("path", None) or "").strip("/"))
    if mode not in ("r", "r+", "a") or kwargs:
        raise left_out("creating of arrays through open_cupy_array", "write with zarr-python and a GDSStore")
    if isinstance(meta_array, np.ndarray):
        device, convert = "cpu", zarrdirect.Tensor.numpy
    else:
        cupy = importlib.import_module("cupy")
        device, convert = f"cuda:{getattr(meta_array, 'device', cupy.cuda.Device()).id}", cupy.from_dlpack
    array = zarrdirect.open(path, device=device)
    if not isinstance(array, zarrdirect.Array):
        raise _errors.InvalidError(f"{path}: it is a group; name one of its arrays with `path`")
    return _ReadOnlyArray(array, convert)
