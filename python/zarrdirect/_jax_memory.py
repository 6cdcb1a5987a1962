"""JAX's side of the hand-over, which never makes a call that concerns the whole device.

XLA captures CUDA graphs by itself, and such a call from a prefetch thread would break the capture. But JAX runs a
device's computations in order. So once one that was queued after JAX dropped a tensor has run, nothing reads the tensor
any more. That computation is a fence.
"""

import functools
import importlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from zarrdirect import _native
from zarrdirect._native import Tensor


def adopt(tensor: Tensor) -> Any:
    """A JAX array for a tensor on a GPU, in memory that JAX owns and may donate; a NumPy array for one on the host."""
    if not tensor.device.startswith("cuda"):
        return tensor.numpy()
    return owned_copy(importlib.import_module("jax.dlpack").from_dlpack(tensor))


def owned_copy(view: Any) -> Any:
    """A copy of a JAX array on its own device. Unlike a computation, this works whatever mesh the program has set."""
    (device,) = view.devices()
    return importlib.import_module("jax").device_put(view, device, may_alias=False)


def recycle(ordinal: int) -> None:
    """Lets the tensors that JAX has finished with on this GPU be reused. Each hand-over to JAX calls this."""
    _fences(ordinal).advance()


def fence_maker(device: Any) -> Callable[[], Any]:
    """What queues a tiny computation on a JAX device, and gives its result."""
    jax = importlib.import_module("jax")

    def compile_fence() -> Callable[[], Any]:
        operand = jax.device_put(np.zeros((), np.int32), device)
        return functools.partial(jax.jit(lambda count: count + 1).lower(operand).compile(), operand)

    # A new thread is outside the program's meshes, traces and transfer guards.
    with ThreadPoolExecutor(1) as thread:
        compiled = thread.submit(compile_fence).result()

    def queue_fence() -> Any:
        with jax.disable_jit(False):
            return compiled()

    return queue_fence


class _Fences:
    """The fences of one GPU that have yet to run, each with the count of the tensors that were dropped before it."""

    def __init__(self, ordinal: int) -> None:
        devices = importlib.import_module("jax").local_devices(backend="cuda")
        self._queue_fence = fence_maker(next(device for device in devices if device.local_hardware_id == ordinal))
        self._ordinal = ordinal
        self._waiting: deque[tuple[Any, int]] = deque()
        self._fenced = 0
        self._lock = threading.Lock()

    def advance(self) -> None:
        with self._lock:
            passed = 0
            while self._waiting and self._waiting[0][0].is_ready():
                passed = self._waiting.popleft()[1]
            dropped = _native.pass_fence(self._ordinal, passed)
            if dropped > self._fenced:
                self._waiting.append((self._queue_fence(), dropped))
                self._fenced = dropped


_fences = functools.cache(_Fences)
