"""A small stand-in for PyTorch, which cannot run on the simulator: it queues copies on streams of its own."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint64, c_void_p

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
python = ctypes.PyDLL(None)
python.PyCapsule_GetName.restype = c_char_p
python.PyCapsule_GetPointer.restype = c_void_p
python.PyCapsule_New.restype = ctypes.py_object

USED = {b"dltensor": b"used_dltensor", b"dltensor_versioned": b"used_dltensor_versioned"}
LEGACY_NAME = c_char_p(b"dltensor")
Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Described(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("dtype", c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Legacy(ctypes.Structure):
    _fields_ = (("tensor", Described), ("context", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("tensor", Described),
    )


def call(name, *arguments):
    code = getattr(driver, name)(*arguments)
    assert code == 0, f"{name} returned {code}"


def made(name, *arguments, kind=c_void_p):
    result = kind()
    call(name, byref(result), *arguments)
    return result


def current_context():
    return made("cuCtxGetCurrent").value


def set_device(ordinal):
    call("cuInit", 0)
    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", made("cuDeviceGet", ordinal, kind=c_int)))


def pinned(size):
    """Pinned bytes, which are never freed: that would wait for every stream."""
    return np.ctypeslib.as_array((c_uint8 * size).from_address(made("cuMemHostAlloc", c_size_t(size), 0).value))


class Stream:
    """A stream of the current device, or with `handle` 1 or 2 a default stream."""

    def __init__(self, handle=None):
        self.cuda_stream = handle or made("cuStreamCreate", 1).value

    def download(self, address, size):
        """Queues a copy, and returns the array that it will fill."""
        host = pinned(size)
        stream = c_void_p(self.cuda_stream)
        call("cuMemcpyDtoHAsync_v2", c_void_p(host.ctypes.data), c_uint64(address), c_size_t(size), stream)
        return host

    def upload(self, address, host):
        source, stream = c_void_p(host.ctypes.data), c_void_p(self.cuda_stream)
        call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, c_size_t(host.nbytes), stream)

    def fill(self, address, size, byte):
        call("cuMemsetD8Async", c_uint64(address), c_uint8(byte), c_size_t(size), c_void_p(self.cuda_stream))

    def make_wait(self, handle):
        """Makes the stream of `handle` wait for what this one holds."""
        event = made("cuEventCreate", 2)
        call("cuEventRecord", event, c_void_p(self.cuda_stream))
        call("cuStreamWaitEvent", c_void_p(handle), event, 0)
        call("cuEventDestroy_v2", event)

    def synchronize(self):
        call("cuStreamSynchronize", c_void_p(self.cuda_stream))


class Imported:
    """A tensor taken by DLPack."""

    def __init__(self, producer, **options):
        capsule = ctypes.py_object(producer.__dlpack__(**options))
        self.name = python.PyCapsule_GetName(capsule)
        layout = Legacy if self.name == b"dltensor" else Versioned
        self.managed = layout.from_address(python.PyCapsule_GetPointer(capsule, self.name))
        python.PyCapsule_SetName(capsule, USED[self.name])
        self.tensor = self.managed.tensor
        self.address = self.tensor.data + self.tensor.byte_offset

    def release(self):
        """Calls the deleter, which ctypes does without the GIL."""
        self.managed.deleter(ctypes.addressof(self.managed))


class Buffer:
    """Device memory of float32, whose owner works on `stream`."""

    def __init__(self, shape, stream):
        self.shape, self.stream, self.size = shape, stream, 4 * int(np.prod(shape))
        self.ordinal = made("cuCtxGetDevice", kind=c_int).value
        self.address = made("cuMemAlloc_v2", c_size_t(self.size), kind=c_uint64).value

    def numpy(self):
        host = self.stream.download(self.address, self.size)
        self.stream.synchronize()
        return host.view("f4").reshape(self.shape)


class DlpackBuffer(Buffer):
    def __dlpack_device__(self):
        return (2, self.ordinal)

    def __dlpack__(self, stream=None):
        # PyTorch refuses to export from any device but the current one.
        assert made("cuCtxGetDevice", kind=c_int).value == self.ordinal
        self.stream.make_wait(stream or 1)
        shape = (c_int64 * len(self.shape))(*self.shape)
        self.managed = Legacy(Described(self.address, (2, self.ordinal), len(self.shape), (2, 32, 1, 0), shape))
        return python.PyCapsule_New(byref(self.managed), LEGACY_NAME, None)


class InterfaceBuffer(Buffer):
    def __init__(self, shape, stream, /, **changes):
        super().__init__(shape, stream)
        described = {"shape": shape, "typestr": "<f4", "data": (self.address, False), "stream": stream.cuda_stream}
        self.__cuda_array_interface__ = {"version": 3, **described, **changes}
