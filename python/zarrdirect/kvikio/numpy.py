"""NumPy's `fromfile` and `tofile`, for arrays on the host and on a GPU."""

import os
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from zarrdirect import _errors, _native
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._errors import call, left_out
from zarrdirect.kvikio.cufile import CuFile, _Path


@runtime_checkable
class FileLike(Protocol):
    """An open file that has a path. As in kvikIO, that is opened anew, and the file's position plays no part."""

    def fileno(self) -> int: ...

    @property
    def name(self) -> str: ...


class LikeWrapper:
    """Makes `numpy.fromfile(path, like=LikeWrapper(array))` call this module's `fromfile` with `like=array`."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return fromfile(*args, **kwargs, like=self._like) if func is np.fromfile else func(*args, **kwargs)


def _path(file: _Path | FileLike) -> _Path:
    return file if isinstance(file, str | bytes | os.PathLike) else file.name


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
        raise left_out("reading of text", "use numpy.fromfile for a `sep` that is not empty")
    with CuFile(_path(file)) as opened:
        size = call(opened._open_file().size, defaults._native_settings())
        if not 0 <= offset <= size:
            raise _errors.InvalidError(f"{opened._name}: the offset {offset} is not within its {size} bytes")
        available = (size - offset) // np.dtype(dtype).itemsize
        array = np.empty_like(like, dtype, shape=available if count < 0 else min(count, available))
        opened.read(array, file_offset=offset)
    return array


def tofile(ary: Any, file: _Path | FileLike) -> None:
    """Replaces a file's content with an array's elements, in C order."""
    # Before the file is emptied, so that an array that cannot be written loses nothing.
    array = np.ascontiguousarray(ary, like=ary) if hasattr(ary, "__array_function__") else _dense(ary)
    _native.RawMemory(array, True)
    with CuFile(_path(file), "w") as opened:
        opened.write(array)


def _dense(array: Any) -> Any:
    """In C order, for what does not take part in NumPy's dispatch: a tensor of PyTorch, say, or a list."""
    if hasattr(array, "contiguous"):
        return array.contiguous()
    return array if isinstance(array, _native.Tensor) else np.ascontiguousarray(array)
