"""Hands tensors to the framework that the program uses, and asks it for devices and ranks."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from zarrdirect._errors import InvalidError
from zarrdirect._native import Tensor

FRAMEWORKS = ("torch", "jax", "cupy", "numpy", "dlpack")


def device_name(device: Any) -> str:
    """This library's name for a device of any framework."""
    if hasattr(device, "platform"):
        return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
    return f"cuda:{device.id}" if hasattr(device, "compute_capability") else str(device)


def choose(framework: str, devices: list[str]) -> str:
    """The framework asked for, or else the first that is imported and can hold tensors on these devices."""
    on_gpu = [device.startswith("cuda") for device in devices]
    misfits = {"numpy": any(on_gpu), "cupy": any(device in ("cpu", "pinned") for device in devices)}
    if framework == "auto":
        return next((name for name in FRAMEWORKS if sys.modules.get(name) and not misfits.get(name)), "dlpack")
    if framework not in FRAMEWORKS:
        raise InvalidError(f'framework must be "auto" or one of {FRAMEWORKS}, not {framework!r}')
    if misfits.get(framework):
        raise InvalidError(f"{framework} cannot hold tensors on {' and '.join(devices)}")
    return framework


def is_cpu_only(framework: str) -> bool:
    """Whether the framework, as it is installed, cannot take a tensor on a GPU."""
    if framework == "torch":
        return importlib.import_module("torch").version.cuda is None
    if framework == "jax":
        return bool(importlib.import_module("jax").default_backend() == "cpu")
    return framework == "numpy"


def converter(framework: str) -> Callable[[Tensor], Any]:
    """What makes the framework's view of a tensor."""
    if framework == "dlpack":
        return lambda tensor: tensor
    if framework == "numpy":
        return Tensor.numpy
    convert: Callable[[Tensor], Any] = importlib.import_module(
        "jax.dlpack" if framework == "jax" else framework
    ).from_dlpack
    if framework == "cupy":
        return lambda tensor: convert(tensor) if tensor.device.startswith("cuda") else tensor.numpy()
    return convert


def joiner(framework: str, devices: list[Any]) -> Callable[[list[Any]], Any]:
    """What makes one value of a field's part on each device: a sharded array for JAX, and otherwise their list."""
    if framework != "jax":
        return list
    jax = importlib.import_module("jax")
    targets = _jax_devices(jax, devices)
    if targets is None:
        return list
    mesh = jax.sharding.Mesh(targets, ("batch",))
    split, whole = (jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes)) for axes in (["batch"], []))

    def join(parts: list[Any]) -> Any:
        if len(parts[0]) != len(parts[-1]):
            # JAX splits an axis only evenly, so each device gets all of a last batch that does not divide.
            return jax.device_put(jax.numpy.concatenate(jax.device_put(parts, targets[0])), whole)
        shape = (len(parts) * len(parts[0]), *parts[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split, jax.device_put(parts, targets))

    return join


def _jax_devices(jax: Any, devices: list[Any]) -> list[Any] | None:
    """A distinct device of JAX for each of these, if it has that many."""
    free, targets = list(jax.local_devices()), []
    for device in devices:
        fitting = (
            [device] if hasattr(device, "platform") else [d for d in free if device_name(d) == device_name(device)]
        )
        if not fitting or fitting[0] in targets:
            return None
        targets.append(fitting[0])
        free = [other for other in free if other != fitting[0]]
    return targets


def ranks() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if PyTorch or JAX has joined it to others."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    # Asking JAX for its process starts its back end, after which it could no longer be joined to others.
    if jax and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None
