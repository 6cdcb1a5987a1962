"""Feeds a trainer with batches."""

import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NoReturn, Self

from zarrdirect import _accelerate, _callers, _fields, _frameworks, _native, _source
from zarrdirect._errors import InvalidError, UnsupportedError
from zarrdirect._fields import Dim, Fields
from zarrdirect._passes import Pass, Passes


class Loader:
    """Gives batches of samples, which it reads and decodes in the background, on this rank's device.

    Args:
        source: What `open` takes, or an open handle. A dict of those lays several sources side by side, whose arrays
            are then named as in `"pl/t"`.
        fields: What a batch holds, in the form that it has: a dict of fields, a list of names for a dict by name, a
            tuple of fields, or one field. A field is a name, a list of names to stack, or a `Field`. Dicts may be
            nested. The default is the source if it is an array, and otherwise its data variables by name.
        dim: The dimension whose positions are the samples, and along which stores are joined. With `None`, each source
            is a sample, and so is each image of an OME-Zarr plate.
        sel: Labels for each of some dimensions, as in xarray's `sel`. No sample reads outside those of `dim`. The
            others apply to each field that has the dimension and no `sel` of its own for it.
        batch_size: The samples of each of this rank's batches.
        shuffle: `"uniform"` is a uniform permutation. `"chunks"` shuffles runs of neighbouring samples and mixes them
            in the shuffle buffer, so that a chunk is decoded about once an epoch. `True` is uniform where that wastes
            little decoding or the data fits the buffer.
        shuffle_buffer: The most memory for decoded samples that wait for their batch, on the batches' device.
        seed: What the order, the draws and the random crops, flips and turns derive from. Every rank needs the same.
        drop_last: Whether to leave out a last batch that is not full.
        pad: Whether a rank that is one sample short repeats one. Without it, the ranks' lengths may differ.
        dtype: The type of each field that names none itself, and holds no dates or durations.
        crop: A size for each of some dimensions. Samples are cut to a random box of it, the same in every field.
        stride: Takes every box of a regular grid instead: a stride for each cropped dimension, or one for all.
        boxes: Takes these boxes instead: a table of integers with a row for each sample, which holds its position or
            source and then its origin in the order of `crop`. A function of the epoch may give the table.
        edges: Where a grid misses the far edge, `"shift"` adds a last box that ends there, and `"drop"` leaves the rest
            out. `"pad"` lets a grid or `boxes` reach outside the data, and a source be smaller than the crop.
        flip: Dimensions that are each reversed in a random half of the samples, alike in every field.
        rot90: Two dimensions in whose plane each sample gets a random number of quarter turns, after its flips.
        episodes: The exclusive end of each episode along `dim`, rising and counted within each store: an array, or its
            name in the store. No sample reads across an end.
        episode_padding: How many steps a sample may reach before and after its episode, whose nearest step is repeated.
        gaps: `"skip"` leaves out samples whose offsets cross a gap or an overlap in a regular time coordinate.
            `"cross"` counts positions.
        indices: The positions to use.
        exclude: Positions that no sample may read, at any offset.
        weights: One for each of the `indices`, for each position, or for each row of `boxes`. Samples are then drawn
            with replacement.
        source_weights: Each source's share of the samples, whatever its size. A source is used up before it repeats.
        samples_per_epoch: The samples of an epoch, over all ranks. Without `source_weights` they are drawn with
            replacement.
        positions: Whether to add each sample's `"index"`, crop `"origin"` and `"padding"` flag, on the CPU. With
            `episodes` there is also its `"episode"`, and with `episode_padding` the masks `"inside"`, in the form of
            `fields`. A dict gets those keys, and any other batch gets a dict of them as a last item.
        rank: Which rank's samples to take. The default is from `torch.distributed`, JAX or the launcher.
        world_size: How many ranks divide the samples, with the same default. Give both or neither, or only a 1.
        framework: Whose tensors to give. `"auto"` is JAX for JAX's devices, and else the first that is imported.
        progress: Whether rank 0 shows the progress of each epoch on standard error.
        device: As for `open`; or a list or an array of devices to split each batch among.
        sharding: A JAX `NamedSharding`, or a dict of them by field. Each field is then one global array on its mesh,
            which also decides the devices and the ranks. A last batch is filled with repeats, flagged as `"padding"`.
        options: The other options of `open`.
    """

    def __init__(
        self,
        source: _source.LoaderSource,
        fields: Fields = None,
        *,
        dim: Dim | None = 0,
        sel: Mapping[Any, Any] | None = None,
        batch_size: int = 1,
        shuffle: bool | Literal["uniform", "chunks"] = False,
        shuffle_buffer: int | str = "1GiB",
        seed: int = 0,
        drop_last: bool = False,
        pad: bool = True,
        dtype: Any = None,
        crop: Mapping[Any, int] | None = None,
        stride: Mapping[Any, int] | int | None = None,
        boxes: Any | Callable[[int], Any] = None,
        edges: Literal["shift", "drop", "pad"] = "shift",
        flip: Dim | Iterable[Dim] | None = None,
        rot90: tuple[Dim, Dim] | None = None,
        episodes: str | Iterable[int] | None = None,
        episode_padding: tuple[int, int] | None = None,
        gaps: Literal["skip", "cross"] = "skip",
        indices: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        weights: Any = None,
        source_weights: Any = None,
        samples_per_epoch: int | None = None,
        positions: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        framework: Literal["auto", "torch", "jax", "cupy", "numpy", "dlpack"] = "auto",
        progress: bool = False,
        device: Any = "auto",
        sharding: Any = None,
        **options: Any,
    ) -> None:
        _source.check_open_options("Loader", options)
        source = _source.settled(source, options)
        mesh = None if sharding is None else _frameworks.mesh_layout(sharding, batch_size, framework, device)
        if mesh:
            rank, world_size = mesh.check_ranks(rank, world_size, pad)
        split = mesh.devices if mesh else _frameworks.device_list(device)
        devices = [device or "auto"] if split is None else split
        given_names = [_frameworks.device_name(device) for device in devices]
        placed = [_source.own_device(source)] if given_names == ["auto"] and framework != "numpy" else devices
        chosen = _frameworks.choose(framework, placed)
        names = [_frameworks.device_name(device) for device in placed]
        names = ["cpu" if name == "auto" and _frameworks.is_cpu_only(chosen) else name for name in names]
        own = _source.storable(
            {
                "dim": dim,
                "sel": sel,
                "batch_size": batch_size,
                "shuffle": shuffle,
                "shuffle_buffer": shuffle_buffer,
                "seed": seed,
                "drop_last": drop_last,
                "pad": pad,
                "dtype": dtype,
                "crop": crop,
                "stride": stride,
                "boxes": boxes,
                "edges": edges,
                "flip": flip,
                "rot90": rot90,
                "episodes": episodes,
                "episode_padding": episode_padding,
                "gaps": gaps,
                "indices": indices,
                "exclude": exclude,
                "weights": weights,
                "source_weights": source_weights,
                "samples_per_epoch": samples_per_epoch,
                "positions": positions,
                "rank": rank,
                "world_size": world_size,
                "progress": progress,
            }
        )
        self._given_ranks = rank, world_size
        found = _frameworks.ranks(rank, world_size) or self._given_ranks
        native = {**own, "rank": found[0], "world_size": found[1], "device": names}
        self._native = _native.Loader(source, _fields.named(fields), native, options)
        form = _fields.form(fields, self._native, positions)
        position_names = self._native.position_names
        sparse = {name for name, field in _fields.named(fields) if field.sparse}
        if mesh:
            _fields.refuse_sparse(fields, "a sparse matrix cannot be sharded")
            finish = mesh.finisher(self._native.names, position_names, form)
            options = {**options, "sharding": mesh.stored()}
        else:
            finish = _frameworks.finisher(
                chosen, self._native.names, position_names, devices, split is not None, form, sparse
            )
        self._passes = Passes(self._native, finish)
        self._streams: list[Any] = []
        self._arguments = _source.reopenable(source, self._native), fields, {**own, **options, "framework": chosen}
        self._device = "auto" if mesh else given_names[0] if split is None else given_names
        self._flags_padding = bool(positions)
        is_drawn = any(option is not None for option in (weights, source_weights, samples_per_epoch))
        self._epochs_differ = bool(shuffle or is_drawn or callable(boxes) or has_random_geometry(own))
        self._is_made_in_worker = _callers.worker() is not None
        self.batch_size: int = operator.index(batch_size)
        """The samples of each full batch."""

    def __iter__(self) -> Iterator[Any]:
        """Begins the next epoch; or goes on with this one, after `load_state_dict` or `set_epoch`."""
        return self._begin()[1]

    def __len__(self) -> int:
        """How many batches this rank has in a whole epoch."""
        self._follow_ranks()
        return self._passes.resumed_length or self._native.batches()

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once a pass has ended."""
        return self._native.epoch

    @property
    def sources(self) -> list[str] | dict[str, list[str]]:
        """The path of each source: of each sample's by its `"index"` if `dim` is `None`, and else of each joined store.

        Sources side by side give a dict of such lists by name.
        """
        return _source.locations(self._native)

    @property
    def episodes(self) -> list[range]:
        """The positions of each episode along `dim`, by its number. `indices` takes those of a split."""
        return [range(start, end) for start, end in self._native.episodes]

    @functools.cached_property
    def categories(self) -> dict[str, list[Any]]:
        """What the codes of each AnnData categorical stand for, by its field's key. Slashes join nested keys."""
        return _fields.categories(self._native)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. If it is the one under way, that pass keeps the position."""
        self._passes.choose_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the position after the batches that have been given, as plain JSON values.

        A state saved by one rank can resume any rank that has had the same number of batches.
        """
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
        self._passes.restore(text)

    def stats(self) -> dict[str, Any]:
        """The work so far: `batches`, `wait_seconds`, the bytes and seconds of each stage, and what is tuned."""
        stats: dict[str, Any] = json.loads(self._native.stats())
        return stats

    def record_stream(self, stream: Any) -> None:
        """Says that work on a further CUDA stream uses every later batch. No library that takes a batch needs it."""
        self._native.record_stream(stream)
        self._streams.append(stream)

    def close(self) -> None:
        """Stops the work in the background and frees the shuffle buffer, as dropping the loader does."""
        self._native.close()

    @property
    def sampler(self) -> Passes:
        """The object on which Lightning calls `set_epoch`."""
        return self._passes

    @property
    def batch_sampler(self) -> _accelerate.BatchSampler:
        """The object that Accelerate's `skip_first_batches` wraps, by which Hugging Face's Trainer resumes."""
        return _accelerate.BatchSampler(self._begin, len(self), self.batch_size, self._passes)

    @property
    def dataset(self) -> _accelerate.Samples:
        """An object whose length is the number of samples in an epoch over all ranks, for trainers that ask."""
        self._native.batches()  # This asks a function of boxes for the epoch's table.
        return _accelerate.Samples(self.state_dict()["samples"])

    prefetch_factor = None
    """`skip_first_batches` reads this attribute. A loader has no workers, so it is `None`."""

    @staticmethod
    def collate_fn(batch: Any) -> Any:
        """Returns the batch as it is. `skip_first_batches` expects this method of a `DataLoader`."""
        return batch

    def __getitem__(self, _index: object) -> NoReturn:
        raise UnsupportedError(
            "a Loader gives whole batches and has no samples by number: use it in the place of a DataLoader, as by "
            "returning it from a Trainer's get_train_dataloader, or take zarrdirect.torch.Dataset or IterableDataset"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        source, fields, options = self._arguments
        options = {**options, "device": self._device}
        return _rebuild, (type(self), source, fields, options, self.state_dict(), self._passes.is_counted_outside)

    def __repr__(self) -> str:
        return repr(self._native)

    def _begin(self) -> tuple[Pass, Iterator[Any]]:
        """Begins the next pass, and returns it with the iterator over it."""
        self._follow_ranks()
        _, world_size = self._native.ranks
        _callers.check_divided_once(world_size)
        repeats_its_epoch = self._epochs_differ and not self._passes.is_counted_outside
        _callers.check_worker(self._is_made_in_worker, self._given_ranks[1], repeats_its_epoch)
        holder = self._passes.begin()
        iterators: Iterable[_native.Batches] = holder
        # Inside a DataLoader, the loader's last batch is not the program's.
        if _accelerate.is_running() and not _callers.is_data_loader():
            iterators = _accelerate.announced(holder, world_size, self.batch_size, self._flags_padding)
        # No bytecode runs between the native iterator and its caller, where Ctrl-C would lose a batch.
        return holder, itertools.chain.from_iterable(iterators)

    def _follow_ranks(self) -> None:
        # Lightning and others join the processes after the loader has been made.
        if found := _frameworks.ranks(*self._given_ranks):
            self._native.set_ranks(*found)


def has_random_geometry(options: Mapping[str, Any]) -> bool:
    """Whether a loader with these options draws a box, a flip or a turn for each sample."""
    has_random_box = options["crop"] and options["stride"] is None and options.get("boxes") is None
    return bool(has_random_box) or options.get("flip") is not None or options.get("rot90") is not None


def _rebuild(
    cls: type[Loader],
    source: Any,
    fields: Fields,
    options: dict[str, Any],
    state: dict[str, Any],
    is_counted_outside: bool = False,
) -> Loader:
    """Unpickles a loader. Stored pickles name this function and its arguments, so those may only grow."""
    loader = cls.__new__(cls)
    Loader.__init__(loader, source, fields, **options)
    # A copy has its position as the original does, and not as a checkpoint that a trainer would keep.
    loader._native.load_state(json.dumps(state))
    loader._passes.is_counted_outside = is_counted_outside
    return loader
