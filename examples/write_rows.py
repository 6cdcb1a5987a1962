"""Writes the made-up table that the with_*.py examples train on.

python write_rows.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import zarr


def write(folder: Path) -> None:
    """Writes 149 rows, in which `y` is a weighted sum of `x` and some noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((149, 4), dtype="f4")
    y = x @ np.float32([[1], [-2], [3], [0.5]]) + rng.standard_normal((149, 1), dtype="f4")
    group = zarr.create_group(folder / "rows.zarr", overwrite=True)
    for name, data in {"x": x, "y": y}.items():
        group.create_array(name, data=data, chunks=(10, data.shape[1]))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
