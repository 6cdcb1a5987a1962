"""Computes the statistics of whole variables, for normalising them."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from zarrdirect import _native, _source
from zarrdirect._errors import InvalidError
from zarrdirect._fields import Dim

if TYPE_CHECKING:
    from zarrdirect._labelled_arrays import ByName


def statistics(
    source: _source.LoaderSource,
    names: str | Iterable[str] | None = None,
    *,
    dim: Dim | None = None,
    sel: Mapping[Any, Any] | None = None,
    keep: Dim | Iterable[Dim] | None = None,
    **options: Any,
) -> "Statistics":
    """Computes the mean, standard deviation, minimum, maximum and count of each variable, in one pass.

    The values are summed in float64 on the CPU, in bounded memory, and NaN is skipped.

    Args:
        source: What a `Loader` takes.
        names: An array's name or path, or a list of them. The default is the source if that is an array, and otherwise
            its data variables.
        dim: The dimension along which stores are joined. With `None`, the values of all stores are pooled.
        sel: A label, a list or a slice of labels for each of some dimensions, as in xarray.
        keep: A dimension, or several, with a result for each position. A variable that lacks one is reduced without it.
        options: The other options of `open`.
    """
    _source.check_open_options("statistics", options)
    listed = [names] if isinstance(names, str) else None if names is None else list(names)
    if listed is not None and not all(isinstance(name, str) for name in listed):
        raise InvalidError(f"names must be a name or a list of names, not {names!r}")
    kept = [] if keep is None else list(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else [keep]
    source = _source.settled(source, options)
    return Statistics(_native.Statistics.compute(source, listed, dim, {} if sel is None else sel, kept, options))


class Statistics:
    """The results of `statistics`.

    Each of the five results maps a variable's name to a NumPy array over the kept dimensions, whose `dims` and `coords`
    hold the labels. As a whole, a result works as the array that stacks those, and as a `Field`'s `mean` or `std`.

    Attributes:
        mean: The mean.
        std: The standard deviation, with `ddof=0`.
        min: The least value.
        max: The greatest value.
        count: How many values are not NaN. Where that is 0, the other four are NaN.
    """

    mean: "ByName"
    std: "ByName"
    min: "ByName"
    max: "ByName"
    count: "ByName"

    def __init__(self, native: _native.Statistics) -> None:
        from zarrdirect._labelled_arrays import tables

        self._native = native
        self.count, self.mean, self.std, self.min, self.max = tables(native)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the statistics to a JSON file, as they were computed."""
        self._native.save(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a file that `save` wrote."""
        return cls(_native.Statistics.load(path))

    def __repr__(self) -> str:
        shapes = {name: dict(zip(mean.dims, mean.shape, strict=True)) for name, mean in self.mean.items()}
        return f"<zarrdirect.Statistics of {shapes}>"
