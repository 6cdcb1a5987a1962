"""nvCOMP with no reader around it: it decodes a job's streams, which are on the device already, and nothing else."""

import ctypes
import dataclasses
import functools
import struct
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_uint64
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda_driver import Arena, DeviceArray
from numpy.typing import NDArray
from race_jobs import Steps

BLOSC_HEADER_BYTES = 16
BLOSC_STORED_PLAIN = 0x2
BLOSC_NEVER_SPLIT = 0x10
STREAM_ALIGNMENT = 16
CUDA_BACKEND = 2


class Options(ctypes.Structure):
    """The options of LZ4 and of Zstd, in nvCOMP 5 and 6. All but the back end are zero."""

    _fields_ = (("backend", c_int), ("rest", c_int * 15))


@functools.cache
def library() -> ctypes.CDLL:
    """nvCOMP, from where zarrdirect would take it."""
    names = ["libnvcomp.so.6", "libnvcomp.so.5"]
    in_wheels = [str(Path(folder, "nvidia/libnvcomp/lib64", name)) for folder in sys.path if folder for name in names]
    for candidate in names + in_wheels:
        try:
            return ctypes.CDLL(candidate)
        except OSError:
            continue
    raise ModuleNotFoundError("No module named 'nvidia.libnvcomp'")


def call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise RuntimeError(f"{function} returned status {status}")


class StoredStream(NamedTuple):
    stored: bytes
    decoded_bytes: int


def blosc_streams(frame: bytes) -> Iterator[StoredStream]:
    """The streams of a Blosc frame, in order. One that is stored plain has as many bytes as it decodes to."""
    flags, typesize, size, block_bytes = struct.unpack_from("<2xBBII", frame)
    if flags & BLOSC_STORED_PLAIN:
        raise ValueError("the frame is not compressed")
    for number, at in enumerate(struct.unpack_from(f"<{-(-size // block_bytes)}I", frame, BLOSC_HEADER_BYTES)):
        decoded_bytes = min(block_bytes, size - number * block_bytes)
        count = 1 if flags & BLOSC_NEVER_SPLIT or decoded_bytes < block_bytes else typesize
        for _ in range(count):
            (length,) = struct.unpack_from("<I", frame, at)
            yield StoredStream(frame[at + 4 : at + 4 + length], decoded_bytes // count)
            at += 4 + length


@dataclasses.dataclass(frozen=True)
class Decoded:
    """A batch on the device. Blosc's blocks are still shuffled, which only the check undoes."""

    array: DeviceArray
    shuffled_block_bytes: int | None

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def numpy(self) -> NDArray[Any]:
        values = self.array.numpy()
        if self.shuffled_block_bytes:
            for chunk in values.reshape(len(values), -1).view(np.uint8):
                for start in range(0, len(chunk), self.shuffled_block_bytes):
                    block = chunk[start : start + self.shuffled_block_bytes]
                    block[:] = block.reshape(values.itemsize, -1).T.flatten()
        return values


class BareNvcomp:
    """Calling it decodes each batch of the job in one call of nvCOMP."""

    def __init__(self, job: Steps, arena: Arena) -> None:
        self._functions = f"nvcompBatched{'LZ4' if job.is_blosc else 'Zstd'}Decompress"
        self._arena = arena
        self._stream = arena.stream()
        frames = job.frames()
        self._batches = [self._prepare(job, [frames[step] for step in batch]) for batch in job.batches]

    def __call__(self) -> Iterator[Decoded]:
        for arguments, decoded in self._batches:
            call(f"{self._functions}Async", *arguments)
            self._stream.synchronize()
            yield decoded

    def _prepare(self, job: Steps, frames: list[bytes]) -> tuple[list[Any], Decoded]:
        """Uploads one batch's streams and tables, and gives the arguments that decode them, with their output."""
        chunk = job.values[0]
        if job.is_blosc:
            streams = [stream for frame in frames for stream in blosc_streams(frame)]
        else:
            streams = [StoredStream(frame, chunk.nbytes) for frame in frames]
        plain = np.zeros(len(frames) * chunk.nbytes, np.uint8)
        packed = bytearray()
        rows = []
        position = 0
        for stored, decoded_bytes in streams:
            if job.is_blosc and len(stored) == decoded_bytes:
                plain[position : position + decoded_bytes] = np.frombuffer(stored, np.uint8)
            else:
                rows.append((len(packed), len(stored), position, decoded_bytes))
                packed += stored + bytes(-len(stored) % STREAM_ALIGNMENT)
            position += decoded_bytes
        inputs, input_bytes, outputs, output_bytes = np.array(rows, np.uint64).T
        output = self._upload(plain)
        scratch_bytes = self._scratch_bytes(output_bytes)
        arguments = [
            self._upload(inputs + np.uint64(self._upload(np.frombuffer(packed, np.uint8)).value)),
            self._upload(input_bytes),
            self._upload(output_bytes),
            self._upload(np.zeros(len(rows), np.uint64)),  # Receives the decoded sizes.
            c_size_t(len(rows)),
            c_uint64(self._arena.device_memory(scratch_bytes)),
            c_size_t(scratch_bytes),
            self._upload(outputs + np.uint64(output.value)),
            Options(CUDA_BACKEND),
            self._upload(np.zeros(len(rows), np.uint32)),  # Receives the statuses.
            self._stream.handle,
        ]
        block_bytes = struct.unpack_from("<8xI", frames[0])[0] if job.is_blosc else None
        return arguments, Decoded(DeviceArray(output.value, (len(frames), *chunk.shape), chunk.dtype), block_bytes)

    def _upload(self, host: NDArray[Any]) -> c_uint64:
        host = np.ascontiguousarray(host)
        uploaded = self._stream.upload(self._arena.device_memory(host.nbytes), host)
        self._stream.synchronize()
        return c_uint64(uploaded.address)

    def _scratch_bytes(self, output_bytes: NDArray[np.uint64]) -> int:
        nbytes = c_size_t()
        count = c_size_t(len(output_bytes))
        largest = c_size_t(int(output_bytes.max()))
        arguments = (count, largest, Options(CUDA_BACKEND), byref(nbytes), c_size_t(int(output_bytes.sum())))
        # Version 6 renamed this function, and gave it the stream.
        if hasattr(library(), f"{self._functions}GetTempSizeAsync"):
            call(f"{self._functions}GetTempSizeAsync", *arguments)
        else:
            call(f"{self._functions}GetTempSize", *arguments, self._stream.handle)
        return nbytes.value
