"""Totals of this process's reads and writes through `zarrdirect.kvikio`."""

import dataclasses
import json
import os
import time
import uuid
import weakref
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from zarrdirect import _errors, _native
from zarrdirect.kvikio._errors import left_out

_FORMAT_VERSION = 1

_BACKENDS = ("POSIX", "GDS", "MMAP", "REMOTE_HTTP", "REMOTE_HDFS")
"""The extension module's routes in its order, and then HDFS, which kvikIO has and this package does not."""

_COUNT, _FAILED, _REQUESTED, _MOVED, _DURATION = range(5)
_READ, _WRITE = range(2)


class _Reading(NamedTuple):
    """The process's running totals at one moment."""

    unix_ns: int
    busy_ns: int
    counts: list[list[list[int]]]
    """The counts, indexed by route, by direction and by what is counted."""


class _Counters(dict[str, int]):
    def __missing__(self, name: str) -> int:
        raise left_out(f"counter {name!r}", "connections and retries are not counted")


@dataclasses.dataclass(frozen=True)
class Summary:
    """What was read and written in a span of time. One call is one operation, and counts when it ends.

    `busy_ns` is the time in which any operation was under way, and `total_duration_ns` adds up that of each.
    """

    class BackendTotals(TypedDict):
        """The part of the totals that one back end moved."""

        num_ops: int
        bytes_transferred: int
        total_duration_ns: int
        num_errors: int

    start_unix_ns: int
    end_unix_ns: int
    num_ops: int
    num_reads: int
    num_writes: int
    bytes_requested: int
    bytes_transferred: int
    bytes_read: int
    bytes_written: int
    num_errors: int
    busy_ns: int
    total_duration_ns: int
    by_backend: dict[str, BackendTotals] = dataclasses.field(hash=False)
    counters: dict[str, int] = dataclasses.field(hash=False)
    wall_ns: int
    busy_bytes_per_sec: float
    busy_fraction: float
    mean_duration_ns: int

    def _bounds(self) -> tuple[str, _Reading, _Reading]:
        """Returns the monitor's id and the two readings. They are no fields, which `dataclasses.asdict` would show."""
        return vars(self)["_made_from"]  # type: ignore[no-any-return]

    def since(self, previous: "Summary") -> "Summary":
        """Returns the totals since `previous`, which is an earlier reading of the same monitor."""
        (span, start, end), (its_span, its_start, its_end) = self._bounds(), previous._bounds()
        if (span, start) != (its_span, its_start) or its_end.unix_ns > end.unix_ns:
            raise _errors.InvalidError(
                "`previous` must be an earlier reading of the same monitor, since its last reset"
            )
        return _between(uuid.uuid4().hex, its_end, end)

    def to_json(self) -> str:
        """Returns the fields as a JSON object."""
        return json.dumps(dataclasses.asdict(self))

    def serialize(self) -> bytes:
        """Returns bytes from which `deserialize` makes the same summary. kvikIO cannot read them."""
        return json.dumps({"version": _FORMAT_VERSION, "bounds": self._bounds()}).encode()

    @staticmethod
    def deserialize(data: bytes) -> "Summary":
        """Restores a summary from the result of `serialize`."""
        try:
            stored = json.loads(data)
            if stored["version"] != _FORMAT_VERSION:
                raise ValueError(f"its version is {stored['version']}")
            span, start, end = stored["bounds"]
            return _between(span, _Reading(*start), _Reading(*end))
        except (LookupError, TypeError, ValueError) as cause:
            raise _errors.InvalidError(f"these bytes are no summary that this version can read: {cause}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary.deserialize, (self.serialize(),)

    def report(self, all_rows: bool = False) -> str:
        """Returns the summary as lines of text. `all_rows` adds the back ends that were not used."""
        rows = {
            "wall time": f"{self.wall_ns / 1e9:.3f} s",
            "busy time": f"{self.busy_ns / 1e9:.3f} s ({self.busy_fraction:.1%})",
            "rate while busy": f"{self.busy_bytes_per_sec / 1e6:,.1f} MB/s",
            "reads": f"{self.num_reads:,}, of {self.bytes_read:,} bytes",
            "writes": f"{self.num_writes:,}, of {self.bytes_written:,} bytes",
            "errors": f"{self.num_errors:,}",
            "mean duration": f"{self.mean_duration_ns / 1e6:.3f} ms",
        }
        for name, totals in self.by_backend.items():
            if all_rows or totals["num_ops"]:
                rows[name] = f"{totals['num_ops']:,} operations, of {totals['bytes_transferred']:,} bytes"
        return "KvikIO I/O summary\n" + "".join(f"{name:<17}{text}\n" for name, text in rows.items())

    def __str__(self) -> str:
        return self.report()


def _between(span: str, start: _Reading, end: _Reading) -> Summary:
    counts: NDArray[np.int64] = np.zeros((len(_BACKENDS), 2, 5), np.int64)
    counts[:-1] = np.subtract(end.counts, start.counts)
    total, by_direction, by_route = (counts.sum(axes).tolist() for axes in ((0, 1), 0, 1))
    wall = end.unix_ns - start.unix_ns
    busy = min(end.busy_ns - start.busy_ns, wall)
    summary = Summary(
        start_unix_ns=start.unix_ns,
        end_unix_ns=end.unix_ns,
        num_ops=total[_COUNT],
        num_reads=by_direction[_READ][_COUNT],
        num_writes=by_direction[_WRITE][_COUNT],
        bytes_requested=total[_REQUESTED],
        bytes_transferred=total[_MOVED],
        bytes_read=by_direction[_READ][_MOVED],
        bytes_written=by_direction[_WRITE][_MOVED],
        num_errors=total[_FAILED],
        busy_ns=busy,
        total_duration_ns=total[_DURATION],
        by_backend={
            name: Summary.BackendTotals(
                num_ops=route[_COUNT],
                bytes_transferred=route[_MOVED],
                total_duration_ns=route[_DURATION],
                num_errors=route[_FAILED],
            )
            for name, route in zip(_BACKENDS, by_route, strict=True)
        },
        counters=_Counters(),
        wall_ns=wall,
        busy_bytes_per_sec=total[_MOVED] * 1e9 / busy if busy else 0.0,
        busy_fraction=busy / wall if wall else 0.0,
        mean_duration_ns=total[_DURATION] // max(total[_COUNT], 1),
    )
    vars(summary)["_made_from"] = (span, start, end)
    return summary


class SummaryMonitor:
    """Counts every thread's operations in this process, from when it is made or reset until it is stopped."""

    def __init__(self) -> None:
        # Times are taken from a monotonic clock, so that setting the system's clock changes no duration.
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._end: _Reading | None = None
        self.reset()
        _RUNNING.add(self)

    def _now(self) -> _Reading:
        return self._end or _Reading(self._epoch + time.monotonic_ns(), *_native.transfer_totals())

    def get(self) -> Summary:
        """Returns the totals so far."""
        return _between(self._span, self._start, self._now())

    def reset(self) -> None:
        """Starts again from zero."""
        self._span, self._start = uuid.uuid4().hex, self._now()

    def since(self, previous: Summary) -> Summary:
        """Returns the totals since `previous`, an earlier result of `get`."""
        return self.get().since(previous)

    def stop(self) -> None:
        """Stops counting, for good."""
        self._end = self._now()
        _RUNNING.discard(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        self.stop()


def _start_anew() -> None:
    """Resets the monitors in a forked child, whose totals start from zero."""
    for monitor in _RUNNING:
        monitor.reset()


_RUNNING: weakref.WeakSet[SummaryMonitor] = weakref.WeakSet()
os.register_at_fork(after_in_child=_start_anew)
