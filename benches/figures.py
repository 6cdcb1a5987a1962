"""How a repeated measurement is reported."""

import statistics
from collections.abc import Sequence
from typing import TypedDict


class Spread(TypedDict):
    median: float
    least: float
    most: float
    count: int


def spread(values: Sequence[float]) -> Spread:
    return {"median": statistics.median(values), "least": min(values), "most": max(values), "count": len(values)}
