"""The few CUDA driver calls that the benchmarks and the trial need, on the first visible GPU.

They go through ctypes, because the simulated driver runs neither PyTorch nor CuPy nor cuda-python.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

OUT_OF_MEMORY = 2
NON_BLOCKING = 1


class CudaError(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        name = c_char_p()
        library().cuGetErrorName(code, byref(name))
        super().__init__(f"{function} failed with {(name.value or b'an unknown error').decode()} ({code})")
        self.code = code


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_simulated() -> bool:
    """Whether the driver is that of tests/cuda-sim. This does not start CUDA."""
    try:
        return hasattr(library(), "cudaSimGet")
    except OSError:
        return False


def call(function: str, *arguments: Any) -> None:
    if code := getattr(library(), function)(*arguments):
        raise CudaError(function, code)


def result_of(kind: Any, function: str, *arguments: Any) -> Any:
    """What a function writes through its first argument."""
    result = kind()
    call(function, byref(result), *arguments)
    return result


def enter_context() -> None:
    """Makes the primary context current on this thread."""
    call("cuInit", 0)
    device = result_of(c_int, "cuDeviceGet", 0)
    call("cuCtxSetCurrent", result_of(c_void_p, "cuDevicePrimaryCtxRetain", device))


def synchronize() -> None:
    call("cuCtxSynchronize")


@dataclasses.dataclass(frozen=True)
class DeviceArray:
    """A view of device memory in C order."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> NDArray[Any]:
        """A copy, made once all queued work is done."""
        host = np.empty(self.shape, self.dtype)
        synchronize()
        call("cuMemcpyDtoH_v2", c_void_p(host.ctypes.data), c_uint64(self.address), c_size_t(self.nbytes))
        return host


class Stream:
    def __init__(self, handle: c_void_p) -> None:
        self.handle = handle

    def upload(self, address: int, host: NDArray[Any]) -> DeviceArray:
        """Queues a copy of a contiguous array, and gives the view that it fills."""
        call("cuMemcpyHtoDAsync_v2", c_uint64(address), c_void_p(host.ctypes.data), c_size_t(host.nbytes), self.handle)
        return DeviceArray(address, host.shape, host.dtype)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.handle)


class Arena(contextlib.ExitStack):
    """Memory and streams that last until the end of a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        enter_context()

    def device_memory(self, nbytes: int) -> int:
        address = result_of(c_uint64, "cuMemAlloc_v2", c_size_t(max(nbytes, 1)))
        self._release_later("cuMemFree_v2", address)
        return int(address.value)

    def pinned(self, nbytes: int) -> NDArray[np.uint8]:
        start = result_of(c_void_p, "cuMemHostAlloc", c_size_t(nbytes), 0)
        self._release_later("cuMemFreeHost", start)
        return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(start.value)), np.uint8)

    def stream(self) -> Stream:
        handle = result_of(c_void_p, "cuStreamCreate", NON_BLOCKING)
        self._release_later("cuStreamDestroy_v2", handle)
        return Stream(handle)

    def _release_later(self, function: str, handle: Any) -> None:
        self.callback(call, function, handle)
        self.callback(synchronize)
