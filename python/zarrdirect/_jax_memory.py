"""Gives a tensor's values to JAX in memory that JAX may keep, donate and capture graphs beside."""

import importlib
from typing import Any

from zarrdirect._native import Tensor


def adopt(tensor: Tensor) -> Any:
    """A JAX array that JAX owns for a tensor on a GPU, and a NumPy array for one on the host."""
    if not tensor.device.startswith("cuda"):
        return tensor.numpy()
    jax = importlib.import_module("jax")
    return jax.numpy.array(jax.dlpack.from_dlpack(tensor), copy=True)
