"""Reads and writes local files, and inspects the page cache."""

import contextlib
import fcntl
import io
import mmap
import os
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call
from zarrdirect.kvikio._futures import IOFuture, IOFutureStream
from zarrdirect.kvikio._transfer import Handle, Request, many_spans, one_span
from zarrdirect.kvikio.utils import kvikio_deprecation_notice

__all__ = [
    "CuFile",
    "IOFuture",
    "IOFutureStream",
    "clear_page_cache",
    "drop_file_page_cache",
    "drop_system_page_cache",
    "get_page_cache_info",
]

_Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_DROP_CACHES = "/proc/sys/vm/drop_caches"


def _open_flags(flags: str) -> int:
    """Converts a mode to the flags of `open(2)`. As in kvikIO, only its first two characters count."""
    letters = str(flags)
    update = letters[1:2] == "+"
    if letters[:1] == "r":
        return os.O_RDWR if update else os.O_RDONLY
    if letters[:1] == "w":
        return (os.O_RDWR if update else os.O_WRONLY) | os.O_CREAT | os.O_TRUNC
    problem = "Open flag 'a' isn't supported" if letters[:1] == "a" else "Unknown file open flag"
    raise _errors.InvalidError(f'{problem}: the flags must be "r", "r+", "w" or "w+", not {flags!r}')


def _is_memory_map(buf: Any) -> bool:
    """Returns whether a buffer is an `mmap`, or a view of one such as NumPy's `memmap`."""
    while isinstance(buf, np.ndarray | memoryview):
        buf = buf.base if isinstance(buf, np.ndarray) else buf.obj
    return isinstance(buf, mmap.mmap)


class CuFile(Handle):
    """A local file, read into and written from host or device memory.

    A buffer is anything contiguous with the buffer protocol, DLPack or the CUDA array interface. `size` is in bytes,
    and is the whole buffer by default. A transfer moves all of it or raises: a read past the end of the file is an
    error, as is a full disk. `task_size` is how much one thread moves at a time. Transfers that overlap in a file
    or in memory take effect in the order of their calls.

    Args:
        file: The path.
        flags: `"r"` to read, `"w"` to empty or create the file and write, and either with `"+"` to do both.
    """

    def __init__(self, file: _Path, flags: str = "r") -> None:
        name, access = os.fsdecode(file), _open_flags(flags)
        opened = call(_native.RawFile.open, name, access, defaults._io(), False, defaults._native_settings())
        super().__init__(opened, name)
        self._access = access & os.O_ACCMODE

    def close(self) -> None:
        """Waits for the file's reads and writes, and closes it.

        It raises the error of a write, or of a transfer on a stream, whose future no one has asked.
        """
        file = self._file
        super().close()
        if file is not None and self._access != os.O_RDONLY:
            call(file.flush, defaults._native_settings())

    @property
    def closed(self) -> bool:
        """Whether the file is closed."""
        return self._file is None

    def fileno(self) -> int:
        """Returns the file descriptor, or -1 once the file is closed."""
        return -1 if self.closed else self._open_file().fileno()

    def open_flags(self) -> int:
        """Returns the descriptor's flags, as `open(2)` names them."""
        return fcntl.fcntl(self._open_file().fileno(), fcntl.F_GETFL)

    def is_direct_io_supported(self) -> bool:
        """Returns whether the file system offers direct I/O, and a setting allows it for reads or for writes."""
        allowed = not self.closed and any(defaults.get(f"auto_direct_io_{way}") for way in ("read", "write"))
        return allowed and call(self._open_file().supports_direct, defaults._native_settings())

    def read(self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None) -> int:
        """Reads into `buf`, and returns the number of bytes."""
        return self._run(self._request(buf, False, size, file_offset, task_size))

    def write(self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None) -> int:
        """Writes from `buf`, and returns the number of bytes."""
        return self._run(self._request(buf, True, size, file_offset, task_size))

    def pread(self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None) -> IOFuture:
        """Starts a `read` in the background, and returns its future."""
        return self._start(self._request(buf, False, size, file_offset, task_size))

    def pwrite(self, buf: Any, size: int | None = None, file_offset: int = 0, task_size: int | None = None) -> IOFuture:
        """Starts a `write` in the background, and returns its future."""
        return self._start(self._request(buf, True, size, file_offset, task_size), write=True)

    def read_ranges(self, buf: Any, file_offsets: ArrayLike, sizes: ArrayLike) -> int:
        """Reads many ranges at once, and returns the number of bytes. kvikIO has no such method.

        Args:
            buf: Where the ranges land, end to end and in the order given. It must be in C order.
            file_offsets: Where each range starts in the file. Ranges may overlap and repeat.
            sizes: The bytes of each range, or one number for all.
        """
        return self._run(many_spans(buf, file_offsets, sizes, defaults._native_settings()))

    def pread_ranges(self, buf: Any, file_offsets: ArrayLike, sizes: ArrayLike) -> IOFuture:
        """Starts a `read_ranges` in the background, and returns its future."""
        return self._start(many_spans(buf, file_offsets, sizes, defaults._native_settings()))

    def raw_read(self, buf: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0) -> int:
        """Reads into `buf` from its byte `dev_offset` on, and returns the number of bytes."""
        return self._run(self._raw_request(buf, False, size, file_offset, dev_offset))

    def raw_write(self, buf: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0) -> int:
        """Writes from the byte `dev_offset` of `buf` on, and returns the number of bytes."""
        return self._run(self._raw_request(buf, True, size, file_offset, dev_offset))

    def raw_read_async(
        self, buf: Any, raw_stream: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0
    ) -> IOFutureStream:
        """Queues a `raw_read` in the order of a CUDA stream, and returns without waiting for it."""
        return self._queue(self._raw_request(buf, False, size, file_offset, dev_offset), False, raw_stream)

    def raw_write_async(
        self, buf: Any, raw_stream: Any, size: int | None = None, file_offset: int = 0, dev_offset: int = 0
    ) -> IOFutureStream:
        """Queues a `raw_write` in the order of a CUDA stream, and returns without waiting for it."""
        return self._queue(self._raw_request(buf, True, size, file_offset, dev_offset), True, raw_stream)

    def _queue(self, request: Request, write: bool, stream: Any) -> IOFutureStream:
        transfer = call(self._open_file().start_on_stream, *request, stream)
        return IOFutureStream(self._track(transfer, write, on_stream=True))

    def _request(self, buf: Any, write: bool, size: int | None, file_offset: int, task_size: int | None) -> Request:
        return one_span(self._borrow(buf, write), size, file_offset, defaults._native_settings(task_size))

    def _raw_request(self, buf: Any, write: bool, size: int | None, file_offset: int, dev_offset: int) -> Request:
        return one_span(self._borrow(buf, write), size, file_offset, defaults._native_settings(raw=True), dev_offset)

    def _borrow(self, buf: Any, write: bool) -> _native.RawMemory:
        memory = _native.RawMemory(buf, write)
        if write and self._access == os.O_RDWR and _is_memory_map(buf):
            call(self._open_file().unshare, memory, defaults._native_settings())
        return memory


@contextlib.contextmanager
def _descriptor(file: _Path | int | io.IOBase) -> Iterator[int]:
    if isinstance(file, int):
        yield file
    elif isinstance(file, io.IOBase | CuFile):
        yield file.fileno()
    elif isinstance(file, str | bytes | os.PathLike):
        with CuFile(file) as opened:
            yield opened.fileno()
    else:
        raise _errors.InvalidError(f"a file is a path, a descriptor or a file object, not {type(file).__name__}")


def get_page_cache_info(file: _Path | int | io.IOBase, offset: int = 0, length: int = 0) -> tuple[int, int]:
    """Returns how many pages of a range of a file are in the page cache, and how many the range has.

    A `length` of 0 means the rest of the file.
    """
    with _descriptor(file) as descriptor:
        return call(_native.resident_pages, descriptor, offset, length, defaults._native_settings())


def drop_file_page_cache(
    file: _Path | int | io.IOBase, offset: int = 0, length: int = 0, sync_first: bool = True
) -> None:
    """Drops the pages within a range of a file from the page cache. Changed pages go only with `sync_first`.

    A `length` of 0 means the rest of the file.
    """
    with _descriptor(file) as descriptor:
        call(_native.evict_pages, descriptor, offset, length, bool(sync_first), defaults._native_settings())


def drop_system_page_cache(reclaim_dentries_and_inodes: bool = True, sync_first: bool = True) -> bool:
    """Empties the machine's page cache, and returns whether this process was allowed to. It never runs `sudo`."""
    level = 3 if reclaim_dentries_and_inodes else 1
    return call(_native.evict_all_pages, _DROP_CACHES, level, bool(sync_first), defaults._native_settings())


@kvikio_deprecation_notice("Call drop_system_page_cache, which does the same.", since="26.04")
def clear_page_cache(reclaim_dentries_and_inodes: bool = True, clear_dirty_pages: bool = True) -> bool:
    """Calls `drop_system_page_cache`. kvikIO still has this older name."""
    return drop_system_page_cache(reclaim_dentries_and_inodes, clear_dirty_pages)
