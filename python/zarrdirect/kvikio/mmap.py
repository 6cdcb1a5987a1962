"""kvikIO's reader of mapped files."""

import os
from typing import Any

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call
from zarrdirect.kvikio._futures import IOFuture
from zarrdirect.kvikio._transfer import Handle, Request, one_span
from zarrdirect.kvikio.cufile import _open_flags, _Path


class Mmap(Handle):
    """Reads within one window of a file.

    Nothing is really mapped, so a file that shrinks gives an error and not SIGBUS, and a wait for it can end.

    Args:
        file_path: The path.
        flags: `"r"`. As in kvikIO, there is no writing.
        initial_map_size: The bytes of the window. By default it reaches the end of the file.
        initial_map_offset: Where the window starts.
        mode: No effect, as no file is created.
        map_flags: No effect.
    """

    _CLOSED = "Cannot read from a closed MmapHandle"

    def __init__(
        self,
        file_path: _Path,
        flags: str = "r",
        initial_map_size: int | None = None,
        initial_map_offset: int = 0,
        mode: int = 0o644,
        map_flags: int | None = None,
    ) -> None:
        name, settings = os.fsdecode(file_path), defaults._native_settings()
        if _open_flags(flags) & os.O_CREAT:
            raise _errors.UnsupportedError(f"{name}: Mmap cannot write; use CuFile")
        super().__init__(call(_native.RawFile.open, name, os.O_RDONLY, "pread", True, settings), name)
        self._size = call(self._open_file().size, settings)
        start = defaults._count(initial_map_offset)
        end = self._size if initial_map_size is None else start + defaults._count(initial_map_size)
        if self._size > 0 and start == end < self._size:
            raise _errors.InvalidError(f"{name}: Mapped region should not be zero byte")
        if self._size > 0 and not start < end <= self._size:
            problem = (
                "Offset must be less than the file size"
                if start >= self._size
                else "Mapped region is past the end of file"
            )
            raise _errors.SelectionError(f"{name}: {problem}: bytes {start} to {end} are not within its {self._size}")
        self._window = range(start, end) if self._size > 0 else range(0)

    def initial_map_size(self) -> int:
        """Returns the size of the window, or 0 once the file is closed."""
        return 0 if self.closed() else len(self._window)

    def initial_map_offset(self) -> int:
        """Returns where the window starts, or 0 once the file is closed."""
        return 0 if self.closed() else self._window.start

    def file_size(self) -> int:
        """Returns the size of the file, or 0 once it is closed."""
        return 0 if self.closed() else call(self._open_file().size, defaults._native_settings())

    def closed(self) -> bool:
        """Returns whether the file is closed."""
        return self._file is None

    def read(self, buf: Any, size: int | None = None, offset: int = 0) -> int:
        """Reads `size` bytes, or else the rest of the file, from the file's byte `offset`, and returns their number.

        Raises:
            IndexError: The bytes are not all within the window.
        """
        return self._run(self._request(buf, size, offset, None))

    def pread(self, buf: Any, size: int | None = None, offset: int = 0, task_size: int | None = None) -> IOFuture:
        """Starts a `read` in the background, and returns its future."""
        return self._start(self._request(buf, size, offset, task_size))

    def _request(self, buf: Any, size: int | None, offset: int, task_size: int | None) -> Request:
        self._open_file()
        memory, start, window = _native.RawMemory(buf, False), defaults._count(offset), self._window
        end = self._size if size is None else start + defaults._count(size)
        # If the buffer is too small, the transfer raises that error instead.
        if (size is None or size <= memory.nbytes) and not window.start <= start <= end <= window.stop:
            problem = "Offset is past the end of file" if start > self._size else "Read is out of bound"
            raise _errors.SelectionError(
                f"{self._name}: {problem}: bytes {start} to {end} are not within the window of {window.start} to "
                f"{window.stop}"
            )
        return one_span(memory, end - start, start, defaults._native_settings(task_size))
