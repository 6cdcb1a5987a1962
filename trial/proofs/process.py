"""Proves that a full device, a fork and an exit each end in right values or a clear error."""

import contextlib
import multiprocessing
import warnings
from pathlib import Path

import cuda_driver

import zarrdirect as zd
from trial.reading import ON_GPU, open_array, require_decoded_on_gpu, require_same, sample, written_values
from trial.step import Failure, Step, require

SMALLEST_BLOCK = 1 << 12
LARGEST_BLOCK = 1 << 38


def _take_all_memory(arena: cuda_driver.Arena) -> None:
    nbytes = LARGEST_BLOCK
    while nbytes >= SMALLEST_BLOCK:
        try:
            arena.device_memory(nbytes)
        except cuda_driver.CudaError as error:
            if error.code != cuda_driver.OUT_OF_MEMORY:
                raise
            nbytes //= 2


def fill_device(step: Step) -> None:
    path = sample(step, "large")
    values = written_values(path)
    # Closing gives the pooled memory back, and leaves the kernels loaded and checked.
    with open_array(path) as array:
        array[0]
    with cuda_driver.Arena() as filling:
        with cuda_driver.Arena() as spare:
            spare.device_memory(values.nbytes * 3 // 2)
            _take_all_memory(filling)
            with step.check("with no room, a read is a MemoryError"), contextlib.suppress(MemoryError):
                open_array(path).read()
                raise Failure("it found room")
        with step.check("with little room, a read is right or a MemoryError") as check:
            check.summary = "it was a MemoryError"
            with contextlib.suppress(MemoryError):
                require_same(open_array(path).read().numpy(), values, "what was written")
                check.summary = ""
    with step.check("with room again, a read is right"):
        array = open_array(path)
        require_same(array.read_batch(range(len(values))[::-1]).numpy(), values[::-1], "what was written")
        require_decoded_on_gpu(array.stats())


def _read_in_child(array: zd.Array, path: Path) -> None:
    try:
        array[1]
    except zd.Error as error:
        require("spawn" in str(error), f"the error does not say to use spawn: {error}")
    else:
        raise Failure("a forked child used its parent's GPU")
    tensor = open_array(path, device="auto", decode="auto")[1]
    require(tensor.device == "cpu", f'device="auto" is {tensor.device}')
    require_same(tensor.numpy(), written_values(path)[1], "what was written")


def fork(step: Step) -> None:
    warnings.filterwarnings("ignore", ".*multi-threaded, use of fork")
    path = sample(step, "rows")
    array = open_array(path)
    held = array[0]
    under_way = array.submit()
    with step.check("the child is told to spawn, and still reads to the CPU"):
        child = multiprocessing.get_context("fork").Process(target=_read_in_child, args=(array, path))
        child.start()
        child.join()
        require(child.exitcode == 0, f"it exited with {child.exitcode}")
    with step.check("the parent goes on"):
        values = written_values(path)
        require_same(under_way.result().numpy(), values, "what was written")
        require_same(held.numpy(), values[0], "what was written")
        require_same(array[2].numpy(), values[2], "what was written")
        require_decoded_on_gpu(array.stats())


def leave_reads_under_way(step: Step) -> None:
    """The proof is that the process then ends in time, and with status 0."""
    with step.check("reads, a loader and a capsule are left"):
        arrays = [open_array(sample(step, name)) for name in ("kernels/gzip", "kernels/zstd", "large")]
        step.left_at_exit += [array[0].__dlpack__() for array in arrays]
        batches = iter(zd.Loader(sample(step, "large"), batch_size=2, framework="dlpack", **ON_GPU))
        step.left_at_exit += [batches, next(batches)]
        reads = [array.submit() for array in arrays for _ in range(8 if step.is_real else 2)]
        step.left_at_exit += reads
        require(not all(read.done() for read in reads), "every read had ended already")
