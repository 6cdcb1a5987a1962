"""What a batch holds, and the form that it comes in."""

import datetime
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from zarrdirect import _native, _nesting
from zarrdirect._errors import InvalidError

Dim: TypeAlias = str | int


@dataclass(frozen=True, eq=False)
class Field:
    """One tensor of each batch.

    Its axes are the sample, then the offset if there are offsets, then the variable if they are stacked, then the rest
    of the array's. An array without the loader's `dim`, such as a land mask, repeats for each sample.

    Args:
        names: An array's name or path, or a list of them to stack. The default is the source if that is an array, and
            otherwise the array that is named as the field is.
        offsets: Distances from the sample's position along `dim` to read at, such as `[-1, 0]`. They may be
            durations, as text such as `"-6h"`, `timedelta` or `timedelta64`. A sample that lacks such a step is left
            out.
        select: An integer, a slice or a list of positions for each of some dimensions.
        sel: A label, a slice or a list of labels for each of some dimensions, as in xarray's `sel`.
        scale: For each of some cropped dimensions, how many of the crop's pixels one of this field's spans.
        concat: A dimension to join the arrays along, instead of stacking them. An array that lacks it counts as one
            position.
        mean: Subtracted from the values: a number, a vector with a value for each variable or along `stats_dim`, or an
            array that broadcasts against one sample after `select` and before `crop`. One with labels (of xarray
            or pandas, or a dict by name) is matched with the variables and the store's coordinates instead.
        std: What the values are then divided by, in the same forms. Normalised integers become float32.
        stats_dim: The dimension that a vector `mean` or `std` runs along.
        nan: The value that takes the place of NaN, after normalising.
        outside: The value of what lies outside the data under `edges="pad"`. It is not normalised.
        sparse: Whether an AnnData CSR matrix comes as the framework's CSR type, and not as dense rows.
        dtype: The type to cast to, last of all.
    """

    names: str | Iterable[str] | None = None
    _: KW_ONLY
    offsets: Iterable[Any] | None = None
    select: Mapping[Any, Any] | None = None
    sel: Mapping[Any, Any] | None = None
    scale: Mapping[Any, int] | None = None
    concat: Dim | None = None
    mean: Any = None
    std: Any = None
    stats_dim: Dim | None = None
    nan: float | None = None
    outside: float = 0
    sparse: bool = False
    dtype: Any = None

    def __post_init__(self) -> None:
        # A field may serve several loaders and be pickled, which an iterator or a dict's view could not.
        for name in ("names", "offsets"):
            value = getattr(self, name)
            if isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) != 0:
                object.__setattr__(self, name, list(value))


FieldLike: TypeAlias = Field | str | list[str]
FieldTree: TypeAlias = Mapping[Any, "FieldLike | FieldTree"]
Fields: TypeAlias = FieldTree | tuple[FieldLike | FieldTree, ...] | FieldLike | None


def named(fields: Fields) -> list[tuple[str, Field]]:
    """Returns each field with its name. An empty list lets the loader choose the fields."""
    if fields is None:
        return []
    if isinstance(fields, Field | str):
        return [(fields if isinstance(fields, str) else "data", _field(fields))]
    if not isinstance(fields, Mapping | tuple | list) or not fields:
        raise InvalidError(
            f"fields must be a Field, a name, or a dict, tuple or list that is not empty, not {fields!r}"
        )
    if isinstance(fields, Mapping | tuple):
        return [(path, _field(field)) for path, field in _nesting.flatten(fields)]
    if not all(isinstance(name, str) for name in fields):
        raise InvalidError("a list of fields holds only names; put Field objects in a dict or a tuple")
    return [(name, Field(name)) for name in fields]


def categories(loader: _native.Loader) -> dict[str, list[Any]]:
    """Returns the categories of each field that has some."""
    lists = {name: loader.categories(name) for name in loader.names}
    return {name: labels for name, labels in lists.items() if labels is not None}


def refuse_sparse(fields: Fields, reason: str) -> None:
    """Refuses any field that has `sparse=True`, where a sparse matrix cannot be used for this reason."""
    for name, field in named(fields):
        if field.sparse:
            raise InvalidError(f"field {name!r} has sparse=True, but {reason}; take dense rows")


def _field(given: Any) -> Field:
    if not isinstance(given, Field | str | list | tuple):
        raise InvalidError(f"a field is a name, a list of names or a Field, not {given!r}")
    return given if isinstance(given, Field) else Field(given)


def plain_offsets(offsets: Any) -> list[int | str]:
    """Returns each offset as an integer, which counts positions, or as the text of a duration."""
    import numpy as np

    def plain(offset: Any) -> int | str:
        if isinstance(offset, str):
            return str(offset)
        if isinstance(offset, datetime.timedelta) or np.asarray(offset).dtype.kind == "m":
            duration = np.asarray(offset.to_numpy() if hasattr(offset, "to_numpy") else offset, "m8")
            unit, multiple = np.datetime_data(duration.dtype)
            count = int(duration.astype("int64")) * multiple
            if unit == "generic" and count != 0:
                raise TypeError("a duration needs a unit")
            return f"{count}{'s' if unit == 'generic' else unit}"
        if isinstance(offset, bool | np.bool_):
            raise TypeError("a truth value is no offset")
        # An integer beyond 64 bits is as far beyond any array as the last one within them.
        return max(-(2**63), min(operator.index(offset), 2**63 - 1))

    try:
        if isinstance(offsets, str):
            raise TypeError("a text is no list")
        return [plain(offset) for offset in (offsets if isinstance(offsets, Iterable) else np.asarray(offsets))]
    except (TypeError, ValueError) as cause:
        raise InvalidError(f"offsets must be a flat list of integers or durations, not {offsets!r}") from cause


def form(fields: Fields, loader: _native.Loader, positions: bool) -> Callable[[list[Any]], Any]:
    """Returns a function that puts a value for each field, and then for each position, into the form of `fields`."""
    tree: Any = fields
    if isinstance(fields, list) or (fields is None and not loader.reads_an_array):
        tree = dict.fromkeys(fields or loader.names)
    is_one_field = not isinstance(tree, Mapping | tuple)
    of_fields = operator.itemgetter(0) if is_one_field else _nesting.builder(tree)
    if not positions:
        return of_fields
    names = list(dict.fromkeys(loader.position_names))
    if isinstance(tree, Mapping) and (taken := set(tree) & set(names)):
        raise InvalidError(f"positions=True adds {names} to each batch, so no field can be named {taken.pop()!r}")
    count = len(loader.names)
    has_masks = "inside" in names

    def with_positions(values: list[Any]) -> Any:
        batch = of_fields(values[:count])
        added = dict(zip(names, values[count:], strict=False))
        if has_masks:
            added["inside"] = of_fields(values[-count:])
        return (batch, added) if is_one_field else batch | added if isinstance(batch, dict) else (*batch, added)

    return with_positions
