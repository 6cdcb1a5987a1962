"""Other ways to get a job's batches onto a GPU. Each raises `ModuleNotFoundError` where its library is absent."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
import zarr
from cuda_driver import Arena, DeviceArray, Stream
from numpy.typing import DTypeLike, NDArray
from race_jobs import CORES, TENSORSTORE, ZARR_PYTHON, Batch, Job, Run, stack_tensorstore, zarr_reader


@dataclasses.dataclass
class Slot:
    """A pinned buffer, the device memory that it is uploaded to, and the stream that does so."""

    stream: Stream
    pinned: NDArray[np.uint8]
    address: int = 0


class Uploader:
    """Uploads batches from two pinned buffers in turn, so that one is filled while the other is copied."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._slots = [Slot(arena.stream(), np.empty(0, np.uint8)) for _ in range(2)]

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """The next pinned buffer, once its last upload has ended."""
        self._slots.reverse()
        slot = self._slots[0]
        slot.stream.synchronize()
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        if nbytes > slot.pinned.nbytes:
            slot.pinned = self._arena.pinned(nbytes)
            slot.address = self._arena.device_memory(nbytes)
        return slot.pinned[:nbytes].view(dtype).reshape(shape)

    def upload(self, batch: NDArray[Any]) -> DeviceArray:
        """Queues the upload of a batch, which is first copied unless it is the latest from `empty`."""
        if not np.may_share_memory(batch, self._slots[0].pinned):
            staged = self.empty(batch.shape, batch.dtype)
            staged[...] = batch
            batch = staged
        return self._slots[0].stream.upload(self._slots[0].address, batch)


def tensorstore_with_upload(job: Job, arena: Arena) -> Run:
    """Reads straight into pinned memory."""
    uploader = Uploader(arena)

    def gather(array: Any, batch: Batch) -> NDArray[Any]:
        stacked = stack_tensorstore(array, batch)
        out = uploader.empty(stacked.shape, stacked.dtype.numpy_dtype)
        ts.array(out, copy=False, write=True).write(stacked).result()
        return out

    reader = dataclasses.replace(TENSORSTORE, gather=gather, empty=uploader.empty)
    return lambda: map(uploader.upload, job.by_peer(reader))


def through_zarr(
    job: Job, settings: Callable[[], AbstractContextManager[Any]], open_array: Callable[[Path], Any]
) -> Run:
    """A peer that makes zarr-python give CuPy arrays, by settings that hold for the whole process during its turn."""
    import cupy

    reader = zarr_reader(open_array, cupy)

    def run() -> Iterator[Any]:
        with settings():
            yield from job.by_peer(reader)

    return run


def zarr_python(job: Job, _arena: Arena) -> Run:
    """With GPU buffers. It decodes on the host."""
    return through_zarr(job, zarr.config.enable_gpu, ZARR_PYTHON.open)


def kvikio(job: Job, _arena: Arena) -> Run:
    """Its store reads stored bytes to the GPU, and zarr-python decodes them on the host."""
    import kvikio.defaults
    import kvikio.zarr

    kvikio.defaults.set({"num_threads": CORES})
    return through_zarr(
        job, zarr.config.enable_gpu, lambda path: zarr.open_array(kvikio.zarr.GDSStore(path, read_only=True), mode="r")
    )


def zarr_kvikio(job: Job, _arena: Arena) -> Run:
    """kvikIO and nvCOMP, for uncompressed and Zstd chunks of v3. The CPU decodes the rest."""
    import zarr_kvikio

    return through_zarr(job, lambda: zarr_kvikio.enable(num_threads=CORES), ZARR_PYTHON.open)


def czarr(job: Job, _arena: Arena) -> Run:
    """cuFile and nvCOMP."""
    import czarr

    return through_zarr(
        job, czarr.configure_gpu, lambda path: zarr.open_array(czarr.GPULocalStore(path, read_only=True), mode="r")
    )


PEERS: dict[str, Callable[[Job, Arena], Run]] = {
    "tensorstore": tensorstore_with_upload,
    "zarr-python": zarr_python,
    "kvikio": kvikio,
    "zarr-kvikio": zarr_kvikio,
    "czarr": czarr,
}
