"""What a batch holds, and the form that it comes in."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from zarrdirect import _native, _nesting
from zarrdirect._errors import InvalidError

Dim: TypeAlias = str | int

POSITIONS = ("index", "origin", "padding")


@dataclass(frozen=True, eq=False)
class Field:
    """One tensor of each batch.

    Its axes are the sample, then the offset if there are offsets, then the variable if they are stacked, then the rest
    of the array's. An array without the loader's `dim`, such as a land mask, repeats for each sample.

    Args:
        names: An array's name or path, or a list of them to stack. The default is the source if that is an array, and
            otherwise the array that is named as the field is.
        offsets: Distances from the sample's position along `dim` to read at, such as `[-1, 0]`.
        select: An integer, a slice or a list of positions for each of some dimensions.
        concat: A dimension to join the arrays along, instead of stacking them. One without it has one position.
        mean: Subtracted from the values: a number, a vector with a value for each variable or along `stats_dim`, or an
            array that broadcasts against one sample after `select` and before `crop`. One with labels (of xarray
            or pandas, or a dict by name) is matched with the variables and the store's coordinates instead.
        std: What the values are then divided by, in the same forms. Normalised integers become float32.
        stats_dim: The dimension that a vector `mean` or `std` runs along.
        dtype: The type to cast to, last of all.
    """

    names: str | Iterable[str] | None = None
    _: KW_ONLY
    offsets: Iterable[int] | None = None
    select: Mapping[Any, Any] | None = None
    concat: Dim | None = None
    mean: Any = None
    std: Any = None
    stats_dim: Dim | None = None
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
    """Each field with its name. With none, the loader chooses them."""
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


def _field(given: Any) -> Field:
    if not isinstance(given, Field | str | list | tuple):
        raise InvalidError(f"a field is a name, a list of names or a Field, not {given!r}")
    return given if isinstance(given, Field) else Field(given)


def form(fields: Fields, loader: _native.Loader, positions: bool) -> Callable[[list[Any]], Any]:
    """What puts a value for each field, and for each of `POSITIONS` if they are wanted, in the form of `fields`."""
    tree: Any
    if isinstance(fields, Mapping | list) or (fields is None and not loader.reads_an_array):
        tree = fields if isinstance(fields, Mapping) else dict.fromkeys(fields or loader.names)
        if positions and (taken := set(tree) & set(POSITIONS)):
            raise InvalidError(
                f"positions=True adds {POSITIONS} to each batch, so no field can be named {taken.pop()!r}"
            )
        tree = {**tree, **dict.fromkeys(POSITIONS if positions else ())}
    elif isinstance(fields, tuple) or positions:
        tree = fields if isinstance(fields, tuple) else (fields,)
        tree = (*tree, dict.fromkeys(POSITIONS)) if positions else tree
    else:
        return lambda values: values[0]
    return _nesting.builder(tree)
