"""NumPy's `fromfile` and `tofile`, for arrays on the host and on a GPU."""

import fcntl
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call, left_out
from zarrdirect.kvikio._transfer import one_span
from zarrdirect.kvikio.cufile import CuFile, _Path


@runtime_checkable
class FileLike(Protocol):
    """An open file. As in NumPy, it is read or written at its position, which then moves on."""

    def fileno(self) -> int: ...

    @property
    def name(self) -> str: ...


class LikeWrapper:
    """Makes `numpy.fromfile(path, like=LikeWrapper(array))` call this module's `fromfile` with `like=array`."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return fromfile(*args, **kwargs, like=self._like) if func is np.fromfile else func(*args, **kwargs)


def _is_open_file(file: Any) -> bool:
    return hasattr(file, "tell") and not isinstance(file, os.PathLike)


def _has_own_descriptor(file: Any) -> bool:
    """Returns whether an open file holds the same bytes as its descriptor. A compressed one does not."""
    # This unwraps a named temporary file, a text file and a buffered file.
    for layer in ("file", "buffer", "raw"):
        file = getattr(file, layer, file)
    return isinstance(file, io.FileIO)


def _is_plain(file: Any) -> bool:
    return _has_own_descriptor(file) and bool(file.seekable())


def _path(file: Any) -> _Path:
    """Returns a path to the file. For an open file it leads to the descriptor, since the name may have changed."""
    if _is_open_file(file):
        return f"/dev/fd/{file.fileno()}"
    path: _Path = file if isinstance(file, str | bytes | os.PathLike) else file.name
    return path


def fromfile(
    file: _Path | FileLike,
    dtype: DTypeLike = float,
    count: int = -1,
    sep: str = "",
    offset: int = 0,
    *,
    like: Any = None,
) -> Any:
    """Reads up to `count` elements, or all, from the byte `offset` on, into a new array of the same kind as `like`."""
    if sep:
        raise left_out("reading of text", "Non-default value of the `sep` argument; use numpy.fromfile")
    if count < -1:
        raise _errors.InvalidError(f"negative dimensions are not allowed: `count` is {count}, and -1 means all")
    stream: Any = file if _is_open_file(file) else None
    if stream is not None:
        if not _is_plain(stream):
            raise _errors.InvalidError(f"a {type(stream).__name__} is no plain file; use numpy.frombuffer on its bytes")
        stream.flush()
        offset += stream.tell()
    itemsize = np.dtype(dtype).itemsize
    with CuFile(_path(file)) as opened:
        size = call(opened._open_file().size, defaults._native_settings())
        if not 0 <= offset <= size:
            raise _errors.InvalidError(f"{opened._name}: the offset {offset} is not within its {size} bytes")
        available = (size - offset) // itemsize
        array = np.empty_like(like, dtype, shape=available if count == -1 else min(count, available))
        end = offset + opened.read(array, file_offset=offset)
    if stream is not None:
        stream.seek(end)
    return array


def tofile(ary: Any, file: _Path | FileLike) -> None:
    """Writes an array's elements in C order: in place of a path's content, or at an open file's position."""
    # The array is checked before the file is touched, so that the file loses nothing if the array is refused.
    array = np.ascontiguousarray(ary, like=ary) if hasattr(ary, "__array_function__") else _in_c_order(ary)
    memory = _native.RawMemory(array, True)
    if not _is_open_file(file):
        _write(memory, _path(file), None)
        return
    stream: Any = file
    if not stream.writable():
        raise _errors.PermissionDeniedError(f"{getattr(stream, 'name', stream)}: the file is not open for writing")
    stream.flush()
    if _is_plain(stream) and not fcntl.fcntl(stream.fileno(), fcntl.F_GETFL) & os.O_APPEND:
        position = stream.tell()
        end = position + _write(memory, _path(stream), position)
        # A buffered file would keep the bytes that it has read ahead if the new position lay among them.
        stream.seek(0, os.SEEK_END)
        stream.seek(end)
        return
    if not _has_own_descriptor(stream):
        _write_in_order(array, memory, stream)
        return
    # One `write` appends safely beside other writers, and a buffered file repeats a short one.
    with open(stream.fileno(), "wb", closefd=False) as buffered:
        _write_in_order(array, memory, buffered)
    if stream.seekable():
        stream.seek(0, os.SEEK_END)


def _write_in_order(array: Any, memory: _native.RawMemory, stream: BinaryIO) -> None:
    """Writes to a file that cannot seek. The bytes of a tensor or of a device pass through a temporary file."""
    if isinstance(array, np.ndarray):
        stream.write(array.reshape(-1).view(np.uint8).data)
        return
    with tempfile.TemporaryFile() as staged:
        _write(memory, _path(staged), 0)
        shutil.copyfileobj(staged, stream)


def _write(memory: _native.RawMemory, path: _Path, position: int | None) -> int:
    """Writes at `position`, or with `None` in place of the file's content. The memory may be a mapping of that file."""
    settings = defaults._native_settings()
    file = call(_native.RawFile.open, os.fsdecode(path), os.O_WRONLY | os.O_CREAT, defaults._io(), False, settings)
    call(file.unshare, memory, settings)
    if position is None:
        call(file.truncate, memory.nbytes, settings)
    count = call(file.run, *one_span(memory, None, position or 0, settings))
    call(file.flush, settings)
    return count


def _in_c_order(array: Any) -> Any:
    """Makes an array contiguous that does not take part in NumPy's dispatch, such as a PyTorch tensor or a list."""
    if hasattr(array, "contiguous"):
        return array.contiguous()
    return array if isinstance(array, _native.Tensor) else np.ascontiguousarray(array)
