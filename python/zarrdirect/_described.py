"""Extracts the names and labels of a mean or a deviation that comes from `statistics`, xarray, pandas or a dict."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Labels: TypeAlias = list[float] | list[str]

Described: TypeAlias = tuple[Any, list[tuple[str | None, Labels | None]]]
"""Values that NumPy can take, with the name and the labels of each axis if it has any."""


def described(statistic: Any) -> Described | dict[str, Described]:
    """Describes a statistic, or one for each of several variables."""
    if getattr(statistic, "is_of_an_array", None) is True:
        (statistic,) = statistic.values()
    if not isinstance(statistic, Mapping):
        return _described_array(statistic)
    entries = {key: _described_array(value) for key, value in statistic.items()}
    if entries and all(
        getattr(values, "ndim", 0) == 0 and not isinstance(values, list | tuple) for values, _ in entries.values()
    ):
        # The keys of plain numbers may be variables, or the labels of a dimension such as channels or levels.
        return [values for values, _ in entries.values()], [(None, _labels(list(entries)))]
    return {str(key): entry for key, entry in entries.items()}


def _described_array(statistic: Any) -> Described:
    if hasattr(statistic, "dims") and hasattr(statistic, "coords"):
        coords = statistic.coords
        return statistic, [
            (str(dim), _labels(getattr(coords[dim], "values", coords[dim])) if dim in coords else None)
            for dim in statistic.dims
        ]
    if hasattr(statistic, "dims"):
        return statistic, [(str(dim), None) for dim in statistic.dims]
    if hasattr(statistic, "axes") and hasattr(statistic, "index"):
        return statistic, [_pandas_axis(index) for index in statistic.axes]
    return statistic, []


def _pandas_axis(index: Any) -> tuple[str | None, Labels | None]:
    # An index that was never set only counts positions.
    is_default = index.name is None and type(index).__name__ == "RangeIndex"
    return None if index.name is None else str(index.name), None if is_default else _labels(index)


def _labels(given: Any) -> Labels:
    """Converts labels to numbers, with dates and durations in nanoseconds, or else to texts."""
    import numpy as np

    labels = np.asarray(given)
    if labels.ndim == 1 and labels.dtype.kind in "mM":
        labels = labels.astype(f"{labels.dtype.kind}8[ns]").astype("int64")
    if labels.ndim == 1 and labels.dtype.kind in "biuf":
        return [float(label) for label in labels]
    return [label.decode() if isinstance(label, bytes) else str(label) for label in given]
