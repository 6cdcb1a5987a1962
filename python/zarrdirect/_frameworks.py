"""Converts tensors for the framework that the program uses, and asks that framework for devices and ranks."""

import importlib
import operator
import sys
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from zarrdirect import _sparse
from zarrdirect._errors import InvalidError
from zarrdirect._native import Tensor

if TYPE_CHECKING:
    from zarrdirect._jax_sharding import MeshLayout

FRAMEWORKS = ("torch", "jax", "cupy", "numpy", "dlpack")


def is_jax_device(device: Any) -> bool:
    """Whether this is one of `jax.devices()`."""
    return hasattr(device, "platform")


def device_name(device: Any) -> str:
    """Returns zarrdirect's name for a device of any framework, such as `"cuda:0"`."""
    if is_jax_device(device):
        # Batches for other accelerators, such as TPUs, are read to the host, and JAX uploads them.
        return f"cuda:{device.local_hardware_id}" if device.platform in ("gpu", "cuda") else "cpu"
    # PyTorch numbers the CPU too, as in Accelerate's `cpu:0`.
    if getattr(device, "type", None) == "cpu":
        return "cpu"
    return f"cuda:{device.id}" if hasattr(device, "compute_capability") else str(device)


def device_list(device: Any) -> list[Any] | None:
    """Returns the devices in a list, a tuple or an array such as `mesh.devices`, or `None` for a single device."""
    if isinstance(device, list | tuple):
        return list(device)
    return list(device.flat) if hasattr(device, "flat") else None


def mesh_layout(sharding: Any, batch_size: int, framework: str, device: Any) -> "MeshLayout":
    """The layout that a loader's `sharding` asks for. Refuses a `framework` or a `device` that contradicts it."""
    if framework not in ("auto", "jax") or not (device is None or (isinstance(device, str) and device == "auto")):
        raise InvalidError("sharding gives JAX arrays on the devices of its mesh, so leave out framework and device")
    from zarrdirect._jax_sharding import MeshLayout

    return MeshLayout(sharding, operator.index(batch_size))


def choose(framework: str, devices: Sequence[Any]) -> str:
    """Resolves `"auto"` to JAX for JAX's devices, and otherwise to the first imported framework that can use them."""
    names = [device_name(device) for device in devices]
    cannot_hold = {
        "numpy": any(name.startswith("cuda") for name in names),
        "cupy": any(name in ("cpu", "pinned") for name in names),
    }
    if framework == "auto":
        if any(map(is_jax_device, devices)):
            return "jax"
        return next((name for name in FRAMEWORKS if sys.modules.get(name) and not cannot_hold.get(name)), "dlpack")
    if framework not in FRAMEWORKS:
        raise InvalidError(f'framework must be "auto" or one of {FRAMEWORKS}, not {framework!r}')
    if cannot_hold.get(framework):
        raise InvalidError(f"{framework} cannot hold tensors on {' and '.join(names)}")
    return framework


def is_cpu_only(framework: str) -> bool:
    """Whether the framework, as it is installed, cannot take a tensor on a GPU."""
    if framework == "torch":
        return importlib.import_module("torch").version.cuda is None
    if framework == "jax":
        return bool(importlib.import_module("jax").default_backend() == "cpu")
    return framework == "numpy"


def finisher(
    framework: str,
    names: Sequence[str],
    positions: Sequence[str],
    devices: Sequence[Any],
    is_split: bool,
    form: Callable[[list[Any]], Any],
    sparse: Collection[str],
) -> Callable[[list[Tensor]], Any]:
    """Returns a function that makes a batch from each field's tensor on each device, followed by the positions."""
    join: Callable[[list[Any]], Any] = list
    if framework == "jax":
        from zarrdirect import _jax

        if is_split and (targets := _jax_devices(devices)):
            devices = targets
            join = _jax.joiner(targets)
        converters = [
            _jax.converter(name, device if is_jax_device(device) else None) for name in names for device in devices
        ]
        converters += [_jax.converter(name, None) for name in positions]
    else:
        converters = [_converter(framework)] * (len(names) * len(devices) + len(positions))
    for place, name in enumerate(name for name in names for _ in devices):
        if name in sparse:
            converters[place] = _sparse.converter(framework, converters[place])
    if not is_split:
        return lambda tensors: form(list(map(operator.call, converters, tensors)))
    parts = len(devices)
    end = len(names) * parts

    def finish(tensors: list[Tensor]) -> Any:
        values = list(map(operator.call, converters, tensors))
        fields = zip(names, (values[start : start + parts] for start in range(0, end, parts)), strict=True)
        return form([shards if name in sparse else join(shards) for name, shards in fields] + values[end:])

    return finish


def _converter(framework: str) -> Callable[[Tensor], Any]:
    """Returns the function that converts a tensor to this framework's type, without a copy."""
    if framework == "dlpack":
        return lambda tensor: tensor
    if framework == "numpy":
        return Tensor.numpy
    convert: Callable[[Tensor], Any] = importlib.import_module(framework).from_dlpack
    if framework == "cupy":
        return lambda tensor: convert(tensor) if tensor.device.startswith("cuda") else tensor.numpy()
    return convert


def _jax_devices(devices: Sequence[Any]) -> list[Any] | None:
    """Returns a distinct JAX device for each of these, or `None` if JAX has too few."""
    free = list(importlib.import_module("jax").local_devices())
    targets: list[Any] = []
    for device in devices:
        fitting = [device] if is_jax_device(device) else [d for d in free if device_name(d) == device_name(device)]
        if not fitting or fitting[0] in targets:
            return None
        targets.append(fitting[0])
        free = [other for other in free if other != fitting[0]]
    return targets


def ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Returns this process's rank and the world size, if PyTorch or JAX has set up a distributed run.

    It returns `None` if the given `rank` and `world_size` decide both. Either one alone must agree with the framework.
    """
    if world_size == 1 or (rank is not None and world_size is not None):
        return None
    found = _joined_ranks()
    if found and (rank not in (None, found[0]) or world_size not in (None, found[1])):
        raise InvalidError(
            f"give both rank and world_size or neither, since the framework says that this is rank {found[0]} of "
            f"{found[1]}"
        )
    return found


def _joined_ranks() -> tuple[int, int] | None:
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    # Asking JAX for its process index starts its back end, after which `jax.distributed.initialize` would fail.
    if jax and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None
