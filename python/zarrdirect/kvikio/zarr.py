"""A store for zarr-python whose files go through `CuFile`."""

import asyncio
import contextlib
import errno
import os
import stat
import uuid
from pathlib import Path
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.storage import LocalStore

from zarrdirect.kvikio.cufile import CuFile

__all__ = ["GDSStore"]


def _wanted(request: ByteRequest | None, size: int) -> range:
    """Returns the part of a request that a file of this size has."""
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
    """Writes a temporary file and renames it, so that a failure leaves the old content. Permissions are kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    mode = None
    try:
        with contextlib.suppress(FileNotFoundError):
            mode = stat.S_IMODE(path.stat().st_mode)
            partial.touch(mode | stat.S_IWUSR)
        with CuFile(partial, "w") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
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
        """Reads the bytes under `key`, or returns `None` if there is no such file."""
        await self._ensure_open()
        return await asyncio.to_thread(_load, self.root / key, prototype or default_buffer_prototype(), byte_range)

    async def _set(self, key: str, value: Buffer, exclusive: bool = False) -> None:
        await self._ensure_open()
        self._check_writable()
        if not isinstance(value, Buffer):
            raise TypeError(f"`value` must be a Buffer instance, not {type(value).__name__}")
        await asyncio.to_thread(_save, self.root / key, value, exclusive)
