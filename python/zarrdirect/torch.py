"""A map-style dataset, for those who keep their own `DataLoader` and sampler."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, SupportsIndex

import torch
from torch.utils.dlpack import from_dlpack

from zarrdirect import _fields, _native, _source
from zarrdirect._errors import InvalidError
from zarrdirect._fields import Dim, Fields

__all__ = ["Dataset"]


class Dataset(torch.utils.data.Dataset[Any]):
    """The samples of a `Loader` by number, as CPU tensors in the form of `fields`.

    It is safe in forked and spawned workers, also after the parent has read. A `DataLoader` fetches each batch in one
    call, in which a chunk is decoded once. The arguments are those of `Loader`.
    """

    def __init__(
        self,
        source: _source.LoaderSource,
        fields: Fields = None,
        *,
        dim: Dim | None = 0,
        dtype: Any = None,
        crop: Mapping[Any, int] | None = None,
        stride: Mapping[Any, int] | int | None = None,
        edges: Literal["shift", "drop"] = "shift",
        gaps: Literal["skip", "cross"] = "skip",
        seed: int = 0,
        indices: Iterable[int] | None = None,
        exclude: Iterable[int] | None = None,
        positions: bool = False,
        **options: Any,
    ) -> None:
        # Workers cannot use a GPU after a fork, and a DataLoader pins and moves its batches itself.
        if str(device := options.pop("device", "cpu")) not in ("cpu", "auto"):
            raise InvalidError(f"a Dataset gives CPU tensors; use zarrdirect.Loader for batches on {device}")
        _source.check_open_options("Dataset", options)
        source = _source.settled(source, options)
        own = {"dim": dim, "dtype": dtype, "crop": crop, "stride": stride, "seed": seed, "positions": positions}
        own |= _source.storable({"indices": indices, "exclude": exclude})
        own |= ({} if edges == "shift" else {"edges": edges}) | ({} if gaps == "skip" else {"gaps": gaps})
        self._open(source, fields, own, options)
        self._arguments = self._native.paths or source, fields, own, options

    def _open(self, source: Any, fields: Fields, own: dict[str, Any], options: dict[str, Any]) -> None:
        alone = {"rank": 0, "world_size": 1, "device": ["cpu"]}
        self._native = _native.Loader(source, _fields.named(fields), own | alone, options)
        self._form = _fields.form(fields, self._native, own["positions"])

    def __len__(self) -> int:
        return self._native.samples

    def __getitem__(self, index: SupportsIndex) -> Any:
        return self._read([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        """The samples of these numbers, read together."""
        # A subclass that transforms its samples must see each of them.
        if type(self).__getitem__ is not Dataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that random crops derive from, for the workers that start after this."""
        self._native.set_epoch(epoch)

    def _read(self, indices: Sequence[SupportsIndex]) -> list[Any]:
        fields = [from_dlpack(tensor).unbind() for tensor in self._native.read(indices)]
        return [self._form(list(values)) for values in zip(*fields, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_native", "_form")}
        return state | {"_epoch": self._native.epoch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*self._arguments)
        self.set_epoch(state["_epoch"])
