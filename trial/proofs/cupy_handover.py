"""The hand-over to CuPy, and reads into Numba's arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from trial.proofs import handover
from trial.proofs.handover import Consumer, OnStream, RawPointer, Take
from trial.step import Step

SPIN = """
extern "C" __global__ void spin(long long cycles) {
    const long long start = clock64();
    while (clock64() - start < cycles) {}
}
"""


class Cupy(Consumer):
    stream_names: tuple[str, ...] = ("default", "side")
    dtypes = ("float32", "float16", "int32", "uint8")

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._spin = cupy.RawKernel(SPIN, "spin")

    def ways(self) -> Mapping[str, Take]:
        return {"DLPack": cupy.from_dlpack, "the array interface": cupy.asarray}

    def view_raw(self, pointer: RawPointer) -> Any:
        return cupy.asarray(pointer)

    def new_stream(self, name: str) -> OnStream:
        if name == "default":
            return super().new_stream(name)
        stream = cupy.cuda.Stream(non_blocking=True)
        return lambda: stream

    def delay(self) -> Callable[[], bool]:
        self._spin((1,), (1,), (np.int64(handover.DELAY_CYCLES),))
        ended = cupy.cuda.get_current_stream().record()
        return lambda: not ended.done

    def numpy(self, array: Any) -> NDArray[np.float32]:
        cupy.cuda.Device().synchronize()
        values: NDArray[Any] = array.get()
        return values.astype(np.float32)


def _take_on_a_stream_that_is_then_destroyed(tensor: Any) -> Any:
    with cupy.cuda.Stream(non_blocking=True):
        return cupy.from_dlpack(tensor)


def _numba_array(length: int) -> tuple[Any, Any]:
    """Numba names no stream in its array interface, and means the default one."""
    from numba import cuda

    array = cuda.device_array(length, np.float32)
    return array, cupy.asarray(array)


def prove(step: Step) -> None:
    consumer = Cupy(step)
    handover.prove(step, consumer)
    with step.check("DLPack: taken on a stream that is then destroyed"):
        handover.require_safe_reuse(step, consumer, _take_on_a_stream_that_is_then_destroyed, "default", "default")
    handover.check_out(step, consumer, "a CuPy array", lambda length: 2 * (cupy.empty(length, np.float32),))
    consumer.stream_names = ("default",)
    handover.check_out(step, consumer, "a Numba array", _numba_array)
