"""Imports GPU tensors into JAX, and finds out when their memory may be reused, without any device-wide CUDA call.

XLA captures CUDA graphs at any time, and a device-wide call from a prefetch thread would break the capture. But JAX
runs a device's computations in order. So once a computation that was queued after JAX dropped a tensor has run, nothing
reads that tensor any more. This module queues tiny computations for that purpose, and calls them fences.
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
    """Copies a GPU tensor into a JAX array, which JAX owns and may donate. A host tensor becomes a NumPy view."""
    if not tensor.device.startswith("cuda"):
        return tensor.numpy()
    return owned_copy(importlib.import_module("jax.dlpack").from_dlpack(tensor))


def owned_copy(view: Any) -> Any:
    """Copies a JAX array on its own device. Unlike a computation, this works whatever mesh the program has set."""
    (device,) = view.devices()
    return importlib.import_module("jax").device_put(view, device, may_alias=False)


def recycle(ordinal: int) -> None:
    """Allows the reuse of the tensors on this GPU that JAX has finished with. Each export to JAX calls this."""
    _fences(ordinal).advance()


def fence_maker(device: Any) -> Callable[[], Any]:
    """Returns a function that queues a fence on a JAX device, and returns the fence's result."""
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
    """The pending fences of one GPU, each with the number of tensors that were dropped before it was queued."""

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
