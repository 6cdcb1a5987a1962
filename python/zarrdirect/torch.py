"""Datasets of samples, for those who keep their own `DataLoader`."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import torch
from torch.utils.dlpack import from_dlpack

from zarrdirect import _callers, _fields, _frameworks, _native, _source
from zarrdirect._errors import InvalidError
from zarrdirect._fields import Dim, Fields
from zarrdirect._loader import Loader, has_random_geometry
from zarrdirect._shared_epoch import SharedEpoch

__all__ = ["Dataset", "IterableDataset"]

_NO_SPARSE_SAMPLES = "a DataLoader cannot stack sparse samples as zarrdirect.Loader does"


class Dataset(torch.utils.data.Dataset[Any]):
    """The samples of a `Loader` by number, as CPU tensors in the form of `fields`.

    It is safe in forked and spawned workers, also after the parent has read. A `DataLoader` fetches each batch in one
    call, in which a chunk is decoded once. The arguments are those of `Loader`.

    Random crops, flips and turns are drawn from PyTorch's generator at each read, until `set_epoch` is called. Until
    then, a function of `boxes` gives the table of epoch 0.
    """

    def __init__(
        self,
        source: _source.LoaderSource,
        fields: Fields = None,
        *,
        dim: Dim | None = 0,
        sel: Mapping[Any, Any] | None = None,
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
        seed: int = 0,
        indices: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        positions: bool = False,
        **options: Any,
    ) -> None:
        _take_cpu_device(options)
        _source.check_open_options("Dataset", options)
        source = _source.settled(source, options)
        own = {"dim": dim, "dtype": dtype, "crop": crop, "stride": stride, "seed": seed, "positions": positions}
        own |= {"sel": sel, "boxes": boxes, "edges": edges, "flip": flip, "rot90": rot90, "gaps": gaps}
        own |= {"episodes": episodes, "episode_padding": episode_padding, "indices": indices, "exclude": exclude}
        own = _source.storable(own)
        self._open(source, fields, own, options)
        self._arguments = _source.reopenable(source, self._native), fields, own, options
        self._epoch = _shared_epoch(own, None)

    def _open(self, source: Any, fields: Fields, own: dict[str, Any], options: dict[str, Any]) -> None:
        _fields.refuse_sparse(fields, _NO_SPARSE_SAMPLES)
        alone = {"rank": 0, "world_size": 1, "device": ["cpu"]}
        self._native = _native.Loader(source, _fields.named(fields), own | alone, options)
        self._form = _fields.form(fields, self._native, own["positions"])

    def __len__(self) -> int:
        self._follow_epoch()
        return self._native.samples

    @functools.cached_property
    def categories(self) -> dict[str, list[Any]]:
        """What the codes of each AnnData categorical stand for, as for a `Loader`."""
        return _fields.categories(self._native)

    @property
    def sources(self) -> list[str] | dict[str, list[str]]:
        """The path of each source, as `Loader.sources` gives it."""
        return _source.locations(self._native)

    @property
    def episodes(self) -> list[range]:
        """The positions of each episode, as `Loader.episodes` gives them."""
        return [range(start, end) for start, end in self._native.episodes]

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        """Reads the samples of these numbers in one request."""
        # A subclass that transforms its samples must see each of them.
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of random crops, flips and turns and of a function of `boxes`, in running workers too."""
        self._native.set_epoch(epoch)
        if self._epoch is not None:
            self._epoch.set(self._native.epoch)

    def _follow_epoch(self) -> bool:
        """Takes up the epoch that this process or its parent has set, and says whether there is one."""
        if self._epoch is None or (epoch := self._epoch.get()) is None:
            return False
        self._native.set_epoch(epoch)
        return True

    def _read(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        if self._follow_epoch() or not has_random_geometry(self._arguments[2]):
            return self._read_together(indices)
        # One draw gives a sample one box, so each of its repeats in a batch is left to a further draw.
        samples: list[Any] = [None] * len(indices)
        waiting = dict(enumerate(map(operator.index, indices)))
        while waiting:
            places = {index: place for place, index in waiting.items()}
            draw = int(torch.randint(1 << 62, (), device="cpu"))
            for place, sample in zip(places.values(), self._read_together(list(places), draw), strict=True):
                samples[place] = sample
                del waiting[place]
        return samples

    def _read_together(self, indices: Sequence[SupportsIndex], draw: int | None = None) -> list[Any]:
        fields = [from_dlpack(tensor).unbind() for tensor in self._native.read(indices, draw)]
        return [self._form(list(values)) for values in zip(*fields, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_native", "_form")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*self._arguments)
        # Pickles from before workers shared the epoch hold its number, which is 0 unless it was set.
        if isinstance(epoch := state["_epoch"], int):
            self._epoch = _shared_epoch(self._arguments[2], epoch or None)


class IterableDataset(torch.utils.data.IterableDataset[Any]):
    """All samples of each epoch of a `Loader`, one at a time, for Accelerate or Hugging Face's Trainer to divide.

    It has the loader's shuffles and reads ahead on its threads, so it needs no workers. The arguments are those of
    `Loader`, but for the ranks and the framework. `batch_size` says only how many samples are read together.
    """

    def __init__(self, source: _source.LoaderSource, fields: Fields = None, **options: Any) -> None:
        _take_cpu_device(options)
        for name in options.keys() & {"rank", "world_size", "framework", "sharding", "drop_last", "pad"}:
            raise TypeError(f"IterableDataset() got an unexpected keyword argument {name!r}")
        _fields.refuse_sparse(fields, _NO_SPARSE_SAMPLES)
        self._loader = Loader(source, fields, world_size=1, framework="torch", device="cpu", **options)

    def __len__(self) -> int:
        return len(self._loader.dataset)

    def __iter__(self) -> Iterator[Any]:
        _, world_size = _frameworks.ranks(None, None) or (0, 1)
        if world_size > 1 and not _callers.divides_among_ranks():
            raise InvalidError(
                f"each of {world_size} ranks would get all samples of this IterableDataset, since Accelerate has not "
                "prepared its DataLoader; zarrdirect.Loader divides the samples itself"
            )
        return itertools.chain.from_iterable(map(_unbatched, self._loader))

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, as Accelerate does before each."""
        self._loader.sampler.set_epoch(epoch)


def _shared_epoch(own: Mapping[str, Any], epoch: int | None) -> SharedEpoch | None:
    """The epoch of a dataset with these arguments, if its samples depend on the epoch."""
    return SharedEpoch(epoch) if has_random_geometry(own) or callable(own.get("boxes")) else None


def _take_cpu_device(options: dict[str, Any]) -> None:
    """Removes `device` from the options, and refuses any but the CPU."""
    # Workers cannot use a GPU after a fork, and a DataLoader pins and moves its batches itself.
    if _frameworks.device_name(device := options.pop("device", "cpu")) not in ("cpu", "auto"):
        raise InvalidError(f"a Dataset gives CPU tensors; use zarrdirect.Loader for batches on {device}")


def _unbatched(batch: Any) -> Iterable[Any]:
    """The samples of a batch, each in the batch's form."""
    if isinstance(batch, dict):
        return (dict(zip(batch, sample, strict=True)) for sample in _unbatched(tuple(batch.values())))
    return zip(*map(_unbatched, batch), strict=True) if isinstance(batch, tuple) else batch.unbind()
