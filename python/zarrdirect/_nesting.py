"""Converts between nested dicts of fields and the flat list of fields that the native loader takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from zarrdirect._errors import InvalidError


def flatten(tree: Mapping[Any, Any] | tuple[Any, ...], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a dict or tuple, which may hold further dicts, with its path, such as `"obs/image"`."""
    for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        if not isinstance(branch, Mapping):
            yield f"{prefix}{key}", branch
        elif branch:
            yield from flatten(branch, f"{prefix}{key}/")
        else:
            raise InvalidError(f"the dict at '{prefix}{key}' is empty")


def nest(tree: Iterable[Any], leaves: Iterator[Any]) -> Any:
    """Builds a dict or tuple in the shape of `tree`, and takes one of `leaves` for each leaf, in `flatten`'s order."""
    branches = tree.values() if isinstance(tree, Mapping) else tree
    values = [nest(branch, leaves) if isinstance(branch, Mapping) else next(leaves) for branch in branches]
    return dict(zip(tree, values, strict=True)) if isinstance(tree, Mapping) else tuple(values)


def builder(tree: Mapping[Any, Any] | tuple[Any, ...]) -> Callable[[list[Any]], Any]:
    """Returns a function that puts a list of leaves into the shape that `tree` has now."""
    shape = nest(tree, (None for _ in flatten(tree)))
    if any(shape.values() if isinstance(shape, dict) else shape):
        return lambda leaves: nest(shape, iter(leaves))
    # The function runs for every batch or sample, so flat shapes take a shorter way.
    return (lambda leaves: dict(zip(shape, leaves, strict=True))) if isinstance(shape, dict) else tuple
