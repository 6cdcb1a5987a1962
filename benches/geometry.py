"""Measures what flips, quarter turns and padded edges cost a loader, on the stores that stores.py writes.

    python geometry.py DIR [--rounds N]

Each figure is the median over rounds of one shuffled epoch to the CPU, in GB of delivered tensor a second. The variants
of a job take turns. `padded` is flipped too, and `turned` is both.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

from stores import VARIABLES, YEARS

import zarrdirect as zd

FLIPPED: dict[str, Any] = {"flip": [-2, -1]}
PADDED = FLIPPED | {"edges": "pad"}
TURNED = PADDED | {"rot90": (-2, -1)}


def jobs(root: Path) -> dict[str, dict[str, Any]]:
    mean, std = zip(*VARIABLES.values(), strict=True)
    years = [root / f"weather/{year}.zarr" for year in YEARS]
    weather = {"source": years, "fields": zd.Field(list(VARIABLES), mean=mean, std=std), "dim": "time"}

    def grid(side: int) -> dict[str, Any]:
        return {"crop": {-2: side, -1: side}, "stride": {-2: side, -1: side}}

    return {
        "weather": weather | {"batch_size": 2},
        "weather-boxes": weather | grid(128) | {"batch_size": 8},
        "volume-boxes": {"source": root / "volume.zarr", "batch_size": 32} | grid(256),
        "table": {"source": root / "table.zarr", "fields": "x", "batch_size": 128},
        "rows": {"source": root / "rows.zarr", "batch_size": 256},
    }


def rate(arguments: dict[str, Any]) -> float:
    start = time.perf_counter()
    loader: Any = zd.Loader(**arguments, shuffle=True, device="cpu", framework="numpy")
    delivered: int = sum(batch.nbytes for batch in loader)
    seconds = time.perf_counter() - start
    loader.close()
    return delivered / seconds / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    for name, job in jobs(options.root).items():
        variants = {"plain": {}, "flipped": FLIPPED} | ({"padded": PADDED, "turned": TURNED} if "crop" in job else {})
        rounds = [[rate(job | variant) for variant in variants.values()] for _ in range(options.rounds)]
        medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
        cells = (
            f"{variant} {own:.2f} ({own / medians[0]:.2f})" for variant, own in zip(variants, medians, strict=True)
        )
        print(f"{name:14}", *cells, sep="  ")


if __name__ == "__main__":
    main()
