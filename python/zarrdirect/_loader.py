"""Feeds a trainer with batches."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

from zarrdirect import _fields, _frameworks, _native, _source
from zarrdirect._errors import InvalidError
from zarrdirect._fields import Dim, Fields


class Loader:
    """Gives batches of samples, which it reads and decodes in the background, on this rank's device.

    Args:
        source: What `open` takes, or an open handle.
        fields: What a batch holds, in the form that it has: a dict of fields, a list of names for a dict by name, a
            tuple of fields, or one field. A field is a name, a list of names to stack, or a `Field`. The default is
            the source if it is an array, and otherwise its data variables by name.
        dim: The dimension whose positions are the samples, and along which stores are joined. With `None`, each source
            is a sample.
        batch_size: The samples of each of this rank's batches.
        shuffle: `"uniform"` is a uniform permutation. `"chunks"` shuffles runs of neighbouring samples and mixes them
            in the shuffle buffer, so that a chunk is decoded about once an epoch. `True` is uniform where that wastes
            little decoding or the data fits the buffer.
        shuffle_buffer: The most memory for decoded samples that wait for their batch, on the batches' device.
        seed: What the order, the draws and the random crops derive from. Every rank must have the same.
        drop_last: Whether to leave out a last batch that is not full.
        pad: Whether a rank that is one sample short repeats one. Without it, the ranks' lengths may differ.
        dtype: The type of each field that names none itself, and holds no dates or durations.
        crop: A size for each of some dimensions. Samples are cut to a random box of it, the same in every field.
        stride: Takes every box of a regular grid instead: a stride for each cropped dimension, or one for all.
        edges: Where a grid misses the far edge, `"shift"` adds a last box that ends there, and `"drop"` leaves the rest
            out.
        gaps: `"skip"` leaves out samples whose offsets cross a gap or an overlap in a regular time coordinate.
            `"cross"` counts positions.
        indices: The positions to use.
        exclude: Positions that no sample may read, at any offset.
        weights: One for each of the `indices`, or for each position. Samples are then drawn with replacement.
        samples_per_epoch: How many samples to draw with replacement, over all ranks.
        positions: Whether to add each sample's `"index"`, crop `"origin"` and `"padding"` flag, on the CPU. A dict
            gets those keys, and any other batch gets a dict of them as a last item.
        rank: Which rank's samples to take. The default is from `torch.distributed`, JAX or the launcher.
        world_size: How many ranks divide the samples, with the same default.
        framework: Whose tensors to give. `"auto"` is the first that the program has imported.
        progress: Whether rank 0 shows the progress of each epoch on standard error.
        device: As for `open`; or a list of devices to split each batch among.
        options: The other options of `open`.
    """

    def __init__(
        self,
        source: _source.LoaderSource,
        fields: Fields = None,
        *,
        dim: Dim | None = 0,
        batch_size: int = 1,
        shuffle: bool | Literal["uniform", "chunks"] = False,
        shuffle_buffer: int | str = "1GiB",
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        dtype: Any = None,
        crop: Mapping[Any, int] | None = None,
        stride: Mapping[Any, int] | int | None = None,
        edges: Literal["shift", "drop"] = "shift",
        gaps: Literal["skip", "cross"] = "skip",
        indices: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        weights: Any = None,
        samples_per_epoch: int | None = None,
        positions: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        framework: Literal["auto", "torch", "jax", "cupy", "numpy", "dlpack"] = "auto",
        progress: bool = False,
        device: Any = "auto",
        **options: Any,
    ) -> None:
        _source.check_open_options("Loader", options)
        source = _source.settled(source, options)
        is_split = isinstance(device, list | tuple)
        devices = list(device) if is_split else [device or "auto"]
        names = [_frameworks.device_name(device) for device in devices]
        is_own = names == ["auto"] and framework != "numpy"
        names = [_frameworks.device_name(_source.own_device(source))] if is_own else names
        chosen = _frameworks.choose(framework, names)
        names = ["cpu" if name == "auto" and _frameworks.is_cpu_only(chosen) else name for name in names]
        own = _source.storable(
            {
                "dim": dim,
                "batch_size": batch_size,
                "shuffle": shuffle,
                "shuffle_buffer": shuffle_buffer,
                "seed": seed,
                "drop_last": drop_last,
                "pad": pad,
                "dtype": dtype,
                "crop": crop,
                "stride": stride,
                "indices": indices,
                "exclude": exclude,
                "weights": weights,
                "samples_per_epoch": samples_per_epoch,
                "positions": positions,
                "rank": rank,
                "world_size": world_size,
                "progress": progress,
            }
        )
        own |= ({} if edges == "shift" else {"edges": edges}) | ({} if gaps == "skip" else {"gaps": gaps})
        self._given_ranks = rank, world_size
        found = self._found_ranks() or self._given_ranks
        native = {**own, "rank": found[0], "world_size": found[1], "device": names}
        self._native = _native.Loader(source, _fields.named(fields), native, options)
        self._finish = _finisher(
            _frameworks.converter(chosen),
            _frameworks.joiner(chosen, devices) if is_split else None,
            (len(self._native.names), len(devices)),
            _fields.form(fields, self._native, positions),
        )
        self._streams: list[Any] = []
        self._arguments = self._native.paths or source, fields, {**own, **options, "framework": chosen}
        self._device = (
            [_frameworks.device_name(d) for d in devices] if is_split else _frameworks.device_name(devices[0])
        )
        self.batch_size: int = operator.index(batch_size)
        """The samples of each full batch."""

    def __iter__(self) -> Iterator[Any]:
        """Begins the next epoch; or goes on with this one, after `load_state_dict` or `set_epoch`."""
        self._follow_ranks()
        return map(self._finish, self._native.iter())

    def __len__(self) -> int:
        """How many batches this rank has in a whole epoch."""
        self._follow_ranks()
        return self._native.batches()

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once a pass has ended."""
        return self._native.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. If it is the one under way, that pass keeps the position."""
        self._native.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batches that have been given, as plain JSON values. Any rank's serves all."""
        state: dict[str, Any] = json.loads(self._native.state())
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position.

        With the same `world_size` and `batch_size` the batches are those that would have come. Otherwise each sample
        that was not yet seen still comes once. The state of a loader with other samples or another seed is refused.
        """
        try:
            text = json.dumps(
                state, default=lambda value: dict(value) if isinstance(value, Mapping) else value.tolist()
            )
        except (AttributeError, TypeError, ValueError) as cause:
            raise InvalidError(f"this is not a loader's state: {state!r}") from cause
        self._follow_ranks()
        self._native.load_state(text)

    def stats(self) -> dict[str, Any]:
        """The work so far: `batches`, `wait_seconds`, the bytes and seconds of each stage, and what is tuned."""
        stats: dict[str, Any] = json.loads(self._native.stats())
        return stats

    def record_stream(self, stream: Any) -> None:
        """Says that work on a further CUDA stream uses every later batch, as `Tensor.record_stream` does for one."""
        self._native.record_stream(stream)
        self._streams.append(stream)

    def close(self) -> None:
        """Stops the work in the background and frees the shuffle buffer, as dropping the loader does."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        source, fields, options = self._arguments
        return _rebuild, (type(self), source, fields, {**options, "device": self._device}, self.state_dict())

    def __repr__(self) -> str:
        return repr(self._native)

    def _found_ranks(self) -> tuple[int, int] | None:
        """What the framework says of the ranks, but for what was given."""
        rank, world_size = self._given_ranks
        found = _frameworks.ranks() if None in self._given_ranks and world_size != 1 else None
        return found and (found[0] if rank is None else rank, found[1] if world_size is None else world_size)

    def _follow_ranks(self) -> None:
        # Lightning and others join the processes after the loader has been made.
        if found := self._found_ranks():
            self._native.set_ranks(*found)


def _rebuild(cls: type[Loader], source: Any, fields: Fields, options: dict[str, Any], state: dict[str, Any]) -> Loader:
    loader = cls.__new__(cls)
    Loader.__init__(loader, source, fields, **options)
    loader.load_state_dict(state)
    return loader


def _finisher(
    convert: Callable[[_native.Tensor], Any],
    join: Callable[[list[Any]], Any] | None,
    counts: tuple[int, int],
    form: Callable[[list[Any]], Any],
) -> Callable[[list[_native.Tensor]], Any]:
    """What makes a batch of the tensors of so many fields on so many devices, and of the positions after them."""
    if join is None:
        return lambda tensors: form([convert(tensor) for tensor in tensors])
    fields, devices = counts

    def finish(tensors: list[_native.Tensor]) -> Any:
        values = [convert(tensor) for tensor in tensors]
        joined = [join(values[start : start + devices]) for start in range(0, fields * devices, devices)]
        return form(joined + values[fields * devices :])

    return finish
