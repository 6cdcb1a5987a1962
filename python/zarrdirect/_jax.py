"""Converts tensors to JAX arrays, without truncating integers or moving a step to a device that was not chosen."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from zarrdirect import _jax_memory
from zarrdirect._errors import InvalidError
from zarrdirect._native import Tensor


def converter(name: str, device: Any) -> Callable[[Tensor], Any]:
    """Returns a function that converts the tensors of the field `name`, onto `device` unless that is `None`.

    A jitted step runs where its committed arguments are. So without a `device`, host data stays uncommitted: it is a
    JAX array if JAX computes on the CPU, and otherwise a NumPy array.
    """
    # This is asked late because it starts JAX, after which `jax.distributed.initialize` would fail.
    computes_on_cpu = functools.cache(lambda: jax.default_backend() == "cpu")

    def convert(tensor: Tensor) -> Any:
        value = adopt(name, tensor)
        if isinstance(value, np.ndarray) and (device is not None or computes_on_cpu()):
            return jax.device_put(value, device)
        return value

    return convert


def adopt(name: str, tensor: Tensor) -> Any:
    """The values of the field `name` in a type that JAX holds: a JAX array on a GPU, or a NumPy array on the host."""
    if tensor.dtype.itemsize >= 8 and _program_mesh() is not None:
        # JAX narrows a GPU's tensor by a computation on that device alone, which it would refuse under a mesh.
        with jax.set_mesh(None):
            value = _jax_memory.adopt(tensor)
    else:
        value = _jax_memory.adopt(tensor)
    if not isinstance(value, np.ndarray):
        if _needs_x64(tensor.dtype):
            # JAX has already cut the values to 32 bits. A copy to the host shows whether any of them changed.
            _narrowed(name, tensor.numpy())
        return value
    if _needs_x64(value.dtype):
        return _narrowed(name, value)
    return value.view(np.int64) if value.dtype.kind in "mM" else value


def _program_mesh() -> Any:
    """Returns the mesh of `jax.set_mesh`, if one is set and this version of JAX can report it."""
    mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
    return None if mesh is None or mesh.empty else mesh


def _needs_x64(dtype: np.dtype[Any]) -> bool:
    """Whether JAX would now cut integers, dates or durations of this type to 32 bits."""
    return dtype.itemsize == 8 and dtype.kind in "iumM" and jax.dtypes.canonicalize_dtype(np.int64) != np.int64


def _narrowed(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Converts 64-bit integers to 32 bits, and raises an error if one does not fit."""
    wide = values.view(np.int64) if values.dtype.kind in "mM" else values
    narrow = wide.astype(f"{wide.dtype.kind}4")
    if (differs := narrow != wide).any():
        raise InvalidError(
            f"{name!r} holds {values[differs][0]}, which does not fit the 32 bits that JAX keeps without x64; "
            'call jax.config.update("jax_enable_x64", True)'
        )
    return narrow


def joiner(targets: Sequence[Any]) -> Callable[[list[Any]], Any]:
    """Returns a function that joins one part for each device into an array that is sharded along its first axis."""
    sharding: Any = jax.sharding
    own_mesh = sharding.Mesh(targets, ("batch",))

    @functools.cache
    def layout(mesh: Any) -> tuple[list[Any], Any, Any]:
        # Under `jax.set_mesh`, a computation takes only arrays on that mesh.
        if mesh is None or set(mesh.devices.flat) != set(targets):
            mesh = own_mesh
        split = sharding.NamedSharding(mesh, sharding.PartitionSpec(mesh.axis_names))
        return list(mesh.devices.flat), split, sharding.NamedSharding(mesh, sharding.PartitionSpec())

    def join(parts: list[Any]) -> Any:
        devices, split, whole = layout(_program_mesh())
        if len(parts[0]) != len(parts[-1]):
            # JAX splits an axis only evenly, so each device gets all of a last batch that does not divide.
            return jax.device_put(np.concatenate(parts), whole)
        shape = (len(parts) * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split, jax.device_put(parts, devices))

    return join
