"""Lays batches out on a JAX mesh, for the `sharding` option of `Loader`.

The batch axis of the global array is cut into *parts*, the finest that any field's sharding needs. Processes that hold
a common part of any field form a *group*, and each group is one rank of the loader. So every process reads all the rows
that its devices hold, and no data passes between processes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zarrdirect import _jax, _nesting
from zarrdirect._errors import InvalidError
from zarrdirect._native import Tensor

# `NamedSharding` and `PartitionSpec` have no type annotations in JAX.
_named_sharding: Any = NamedSharding
_partition_spec: Any = PartitionSpec


@dataclass(frozen=True)
class StoredSharding:
    """A `NamedSharding` with its devices given by id, since JAX's devices cannot be pickled."""

    device_ids: Any
    axis_names: tuple[Any, ...]
    axis_types: Any
    spec: tuple[Any, ...]
    memory_kind: str | None

    @classmethod
    def of(cls, sharding: Any) -> "StoredSharding":
        """Describes a `NamedSharding`."""
        mesh = sharding.mesh
        return cls(mesh.device_ids, mesh.axis_names, mesh.axis_types, tuple(sharding.spec), sharding.memory_kind)

    def restore(self) -> Any:
        """Makes the sharding again, on the devices that have the same ids in this program."""
        devices = {device.id: device for device in jax.devices()}
        if absent := set(self.device_ids.flat) - devices.keys():
            raise InvalidError(f"the loader's mesh has device {min(absent)}, but JAX has only {sorted(devices)} here")
        mesh = Mesh(np.vectorize(devices.get, [object])(self.device_ids), self.axis_names, axis_types=self.axis_types)
        return _named_sharding(mesh, _partition_spec(*self.spec), memory_kind=self.memory_kind)


class MeshLayout:
    """Which rows of a global batch this process reads, and which of its devices hold them.

    Attributes:
        ranks: The rank and world size of this process's group, or `None` if the mesh lies within this process.
        devices: The device that each of the group's parts is read to.
    """

    def __init__(self, sharding: Any, batch_size: int) -> None:
        given = _nesting.flatten(sharding) if isinstance(sharding, Mapping | tuple) else [("", sharding)]
        self._shardings = {path: _checked(leaf) for path, leaf in given}
        if not self._shardings:
            raise InvalidError(f"sharding must be a NamedSharding or a dict of them by field, not {sharding!r}")
        self._batch_size = batch_size
        part_count = math.lcm(*(_split_count(sharding, 0) for sharding in self._shardings.values()))
        held = [
            (device, range(part_count)[rows])
            for sharding in self._shardings.values()
            for device, (rows,) in _with_axes(sharding, 1).devices_indices_map((part_count,)).items()
        ]
        groups = _groups([(device.process_index, parts) for device, parts in held])
        local = [(device, parts) for device, parts in held if device.process_index == jax.process_index()]
        if not local:
            raise InvalidError(f"the mesh of sharding has no device of this process, which is {jax.process_index()}")
        if len({len(group) for group in groups}) > 1:
            raise InvalidError(f"sharding gives the processes unequal shares of a batch: they hold the parts {groups}")
        rank = next(number for number, group in enumerate(groups) if local[0][1][0] in group)
        self._parts = groups[rank]
        self._global_size = batch_size * len(groups)
        if batch_size % len(self._parts):
            raise InvalidError(
                f"sharding splits each process's batch into {len(self._parts)} equal parts, so batch_size must be a "
                f"multiple of that, not {batch_size}"
            )
        self.ranks = (rank, len(groups)) if len(local) < len(held) else None
        # A part goes first to the device with the fewest other parts, which is likeliest to need it as it is.
        self.devices = [min(local, key=lambda entry: (part not in entry[1], len(entry[1])))[0] for part in self._parts]

    def stored(self) -> Any:
        """The `sharding` option in a form that can be pickled."""
        return {path: StoredSharding.of(sharding) for path, sharding in self._shardings.items()}

    def check_ranks(self, rank: int | None, world_size: int | None, pad: bool) -> tuple[int | None, int | None]:
        """The rank and world size to read with. Refuses options under which the processes would disagree."""
        if self.ranks is None:
            return rank, world_size
        if rank not in (None, self.ranks[0]) or world_size not in (None, self.ranks[1]):
            raise InvalidError(
                f"sharding makes this process rank {self.ranks[0]} of {self.ranks[1]}; leave out rank and world_size"
            )
        if not pad and self.ranks[1] > 1:
            raise InvalidError("with sharding, all processes need the same number of batches, so pad must be True")
        return self.ranks

    def finisher(
        self, names: Sequence[str], positions: Sequence[str], form: Callable[[list[Any]], Any]
    ) -> Callable[[list[Tensor]], Any]:
        """Returns a function that makes a batch of global arrays from the native loader's tensors.

        Those are each field's tensor on each of `devices`, and then one tensor for each of `positions`, if any.
        """
        for path in self._shardings:
            if not any(_is_within(name, path) for name in names):
                raise InvalidError(f"sharding names {path!r}, which is no field; the fields are {list(names)}")
        shardings = [self._sharding_of(name) for name in names]
        by_rows = _with_axes(max(shardings, key=lambda sharding: _split_count(sharding, 0)), 1)
        count = len(self.devices)

        def finish(tensors: list[Tensor]) -> Any:
            arrays = []
            # JAX refuses to slice an array on one device while the program has set a mesh.
            with jax.set_mesh(None):
                for number, (name, sharding) in enumerate(zip(names, shardings, strict=True)):
                    parts = [_jax.adopt(name, tensor) for tensor in tensors[number * count :][:count]]
                    arrays.append(self._global_array(name, parts, sharding))
                for name, tensor in zip(positions, tensors[len(names) * count :], strict=False):
                    arrays.append(self._global_array(name, [_jax.adopt(name, tensor)], by_rows, name == "padding"))
            return form(arrays)

        return finish

    def _sharding_of(self, name: str) -> Any:
        """The sharding that is given for this field, or for the innermost dict that holds it."""
        paths = [path for path in self._shardings if _is_within(name, path)]
        if not paths:
            raise InvalidError(f"sharding has no entry for the field {name!r}, only for {list(self._shardings)}")
        return self._shardings[max(paths, key=len)]

    def _global_array(self, name: str, parts: list[Any], sharding: Any, is_padding_flag: bool = False) -> Any:
        """Places this process's rows of one field on its devices."""
        part_size = self._batch_size // len(self._parts)
        if [len(part) for part in parts] != [part_size] * len(self._parts):
            # Only positions and the last batch of an epoch take this way through the host.
            rows = np.concatenate(parts)
            padded = rows[np.arange(self._batch_size) % len(rows)]
            if is_padding_flag:
                padded[len(rows) :] = True
            parts = np.split(padded, len(self._parts))
        shape = (self._global_size, *parts[0].shape[1:])
        sharding = _with_axes(sharding, len(shape))
        for axis, length in enumerate(shape):
            if length % _split_count(sharding, axis):
                raise InvalidError(
                    f"{name!r} has the shape {shape}, whose axis {axis} cannot be split into the "
                    f"{_split_count(sharding, axis)} equal parts that {sharding.spec} asks for"
                )
        by_number = dict(zip(self._parts, parts, strict=True))

        def shard(index: Any) -> Any:
            start, stop, _ = index[0].indices(self._global_size)
            pieces = [by_number[number] for number in range(start // part_size, stop // part_size)]
            if any(cut != slice(None) for cut in index[1:]):
                pieces = [piece[:, *index[1:]] for piece in pieces]
            return _joined(pieces)

        return jax.make_array_from_callback(shape, sharding, shard)


def _checked(sharding: Any) -> Any:
    if isinstance(sharding, StoredSharding):
        return sharding.restore()
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, Mesh):
        raise InvalidError(f"sharding must be a NamedSharding on a Mesh, or a dict of them by field, not {sharding!r}")
    return sharding


def _is_within(name: str, path: str) -> bool:
    """Whether `path` is that of the field `name`, or of a dict that holds it. The empty path holds all fields."""
    return path in ("", name) or name.startswith(f"{path}/")


def _split_count(sharding: Any, axis: int) -> int:
    """The number of parts that a sharding cuts an axis into."""
    mesh_axes = sharding.spec[axis] if axis < len(sharding.spec) else None
    mesh_axes = () if mesh_axes is None else mesh_axes if isinstance(mesh_axes, tuple) else (mesh_axes,)
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes)


def _with_axes(sharding: Any, count: int) -> Any:
    """The sharding of the first `count` axes, so that one sharding can serve fields with fewer axes than it names."""
    if len(sharding.spec) <= count:
        return sharding
    return _named_sharding(sharding.mesh, _partition_spec(*sharding.spec[:count]), memory_kind=sharding.memory_kind)


def _groups(held: list[tuple[int, range]]) -> list[list[int]]:
    """The parts of each group of processes, given the process and the parts of each device."""
    by_process: dict[int, set[int]] = {}
    for process, parts in held:
        by_process.setdefault(process, set()).update(parts)
    groups: list[set[int]] = []
    for own in by_process.values():
        sharing = [group for group in groups if not own.isdisjoint(group)]
        groups = [group for group in groups if own.isdisjoint(group)] + [own.union(*sharing)]
    return sorted(map(sorted, groups))


def _joined(pieces: list[Any]) -> Any:
    """Concatenates NumPy arrays on the host, or JAX arrays on the first one's device."""
    if len(pieces) == 1:
        return pieces[0]
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    return jax.numpy.concatenate(jax.device_put(pieces, pieces[0].sharding))
