"""NumPy arrays that keep their labels through arithmetic, which is how statistics are given."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from zarrdirect import _native
from zarrdirect._errors import InvalidError, UnknownNameError


class LabelledArray(np.ndarray[Any, Any]):
    """An array whose axes have names and labels.

    Copies, casts and elementwise arithmetic keep them. After indexing or reshaping, the array has neither attribute.

    Attributes:
        dims: The name of each axis.
        coords: The labels along each axis that has some.
    """

    dims: tuple[str, ...]
    coords: dict[str, NDArray[Any]]

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(given, ByName) for given in inputs):
            return NotImplemented
        if "out" in options:
            options["out"] = tuple(map(_plain, options["out"]))
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        is_elementwise = method == "__call__" and ufunc.signature is None
        return _like(result, inputs) if is_elementwise else result

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.where, np.nan_to_num, np.copy):
            return _like(function(*map(_plain, arguments), **options), arguments)
        return super().__array_function__(function, types, arguments, options)

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return _like(_plain(self).astype(*arguments, **options), [self])

    def copy(self, order: Any = "C") -> Any:
        return _like(_plain(self).copy(order), [self])

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return (
            (labelled, (_plain(self), self.dims, self.coords)) if hasattr(self, "dims") else _plain(self).__reduce__()
        )

    def __repr__(self) -> str:
        return repr(_plain(self))


def labelled(values: Any, dims: tuple[str, ...], coords: dict[str, NDArray[Any]]) -> LabelledArray:
    """Returns the values with these names and labels. Stored pickles name this function."""
    array = np.asarray(values).view(LabelledArray)
    array.dims = dims
    array.coords = coords
    return array


def _plain(given: Any) -> Any:
    return given.view(np.ndarray) if isinstance(given, LabelledArray) else given


def _like(result: Any, inputs: Any) -> Any:
    """Gives an elementwise result the labels of its inputs, if those have its shape and agree."""
    models = [given for given in inputs if isinstance(given, LabelledArray) and hasattr(given, "dims") and given.dims]
    if not models or not isinstance(result, np.ndarray) or not all(_agree(model, models[0]) for model in models):
        return result
    return labelled(result, models[0].dims, models[0].coords) if result.shape == models[0].shape else result


def _agree(a: LabelledArray, b: LabelledArray) -> bool:
    return a.dims == b.dims and all(np.array_equal(a.coords.get(dim, ()), b.coords.get(dim, ())) for dim in a.dims)


class ByName(NDArrayOperatorsMixin, Mapping[str, Any]):
    """One statistic of several variables: a mapping from their names, and also the array that stacks its values.

    Arithmetic with a number or with another such mapping gives a mapping again, so `np.maximum(std, 1e-6)` can still be
    matched by name.

    Attributes:
        is_of_an_array: Whether the source was an array and no group. The one value then serves a field of any name, and
            is not stacked.
    """

    def __init__(self, entries: dict[str, Any], is_of_an_array: bool) -> None:
        self._entries = entries
        self.is_of_an_array = is_of_an_array

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return np.asarray(self)[key]
        if key not in self._entries:
            raise UnknownNameError(f"there are no statistics of {key!r}; there are of {list(self)}")
        return self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stacked array."""
        return np.asarray(self).shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        shapes = {name: np.shape(value) for name, value in self.items()}
        if len(set(shapes.values())) > 1:
            raise InvalidError(f"statistics of the shapes {shapes} make no one array; take them by name")
        stacked = np.array([_plain(value) for value in self.values()], dtype)
        return stacked[0, ...] if self.is_of_an_array else stacked

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        def is_by_name(given: Any) -> bool:
            return set(given) == set(self) if isinstance(given, ByName) else np.ndim(given) == 0

        # An operation in place, such as `std += 1`, makes a new mapping.
        if any(isinstance(out, ByName) for out in options.get("out", ())):
            del options["out"]
        if method == "__call__" and ufunc.nout == 1 and "out" not in options and all(map(is_by_name, inputs)):
            entries = {
                name: ufunc(*(given[name] if isinstance(given, ByName) else given for given in inputs), **options)
                for name in self
            }
            if all(value.dtype != bool for value in entries.values()):
                return ByName(entries, self.is_of_an_array)
        plain = [np.asarray(given) if isinstance(given, ByName) else given for given in inputs]
        return getattr(ufunc, method)(*plain, **options)

    def __repr__(self) -> str:
        return repr(self._entries)


def tables(native: _native.Statistics) -> list[ByName]:
    """Returns the count, the mean, the deviation, the minimum and the maximum of each variable."""
    entries: list[dict[str, Any]] = [{} for _ in range(5)]
    for name, dimensions, buffers in native.variables():
        dims = tuple(dim for dim, *_ in dimensions)
        shape = [length for _, length, *_ in dimensions]
        coords = {dim: np.array(labels, dtype) for dim, _, labels, dtype in dimensions if labels is not None}
        for own, buffer, dtype in zip(entries, buffers, ["i8", *["f8"] * 4], strict=True):
            own[name] = labelled(np.frombuffer(buffer, dtype).reshape(shape).copy(), dims, coords)
    return [ByName(own, native.is_of_an_array) for own in entries]
