"""Turns the labels of a `sel`, as any library spells them, into plain numbers and texts."""

import datetime
from typing import Any, TypeAlias

Label: TypeAlias = int | float | str


def plain_labels(given: Any) -> Label | list[Label] | slice:
    """Converts one label, a list of labels or a slice of them. Dates and durations become texts that are exact."""
    if isinstance(given, slice):
        start, stop = (None if end is None else _label(end) for end in (given.start, given.stop))
        return slice(start, stop, given.step)
    if isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0:
        return [_label(label) for label in (given.values if hasattr(given, "coords") else given)]
    return _label(given)


def _label(given: Any) -> Label:
    if isinstance(given, str):
        return str(given)
    if isinstance(given, bytes):
        return given.decode()
    if isinstance(given, int | float) and not isinstance(given, bool):
        return given
    if isinstance(given, datetime.timedelta) and not hasattr(given, "to_numpy"):
        return f"{given // datetime.timedelta(microseconds=1)}us"
    if hasattr(given, "start_time"):
        # A period of pandas spells itself as a partial date.
        return str(given)
    if hasattr(given, "year"):
        return _date(given)

    import numpy as np

    value = np.asarray(given.to_numpy() if hasattr(given, "to_numpy") else given)
    if value.ndim == 0 and value.dtype.kind == "M":
        return _to_nanoseconds(str(np.datetime_as_string(value, unit="ns" if "n" in value.dtype.str else "us")))
    if value.ndim == 0 and value.dtype.kind == "m":
        return f"{value.astype('m8[ns]').astype('int64')}ns"
    if value.ndim == 0 and value.dtype.kind != "b" and value.item() is not given:
        return _label(value.item())
    raise TypeError(f"a label is a number, a text, a date or a duration, not {given!r}")


def _date(given: Any) -> str:
    """Spells a date of `datetime`, pandas or cftime. A date that has a time zone is converted to UTC."""
    if getattr(given, "tzinfo", None) is not None:
        given = given.astimezone(datetime.UTC)
    hour, minute, second, micro, nano = (
        getattr(given, name, 0) for name in ("hour", "minute", "second", "microsecond", "nanosecond")
    )
    date = f"{'-' * (given.year < 0)}{abs(given.year):04}-{given.month:02}-{given.day:02}"
    return f"{date}T{hour:02}:{minute:02}:{second:02}.{micro:06}{nano:03}"


def _to_nanoseconds(date: str) -> str:
    """Pads the fraction of a date to nine digits, so that it is not taken for a partial one."""
    whole, point, fraction = date.partition(".")
    return f"{whole}.{fraction:0<9}" if point else date
