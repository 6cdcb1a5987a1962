"""Checks an installed package. Run it with the Python of a fresh environment that holds nothing else but NumPy."""

import importlib.metadata
import importlib.util
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

import zarrdirect


def check_contents():
    package = Path(zarrdirect.__file__).parent
    assert package.is_relative_to(sys.prefix), f"{package} is not an installed copy"
    for name in ("py.typed", "_native.pyi"):
        assert (package / name).exists(), f"{name} is missing"
    assert zarrdirect.__version__ == importlib.metadata.version("zarrdirect")
    (engine,) = importlib.metadata.entry_points(group="xarray.backends", name="zarrdirect")
    assert importlib.util.find_spec(engine.module), engine
    installed = {distribution.name for distribution in importlib.metadata.distributions()} - {"pip", "setuptools"}
    assert installed == {"numpy", "zarrdirect"}, installed


def check_reading(store):
    expected = np.arange(24, dtype="<f4").reshape(4, 6)
    layout = {"zarr_format": 2, "shape": [4, 6], "chunks": [1, 6], "dtype": "<f4", "order": "C", "fill_value": 0}
    (store / ".zarray").write_text(json.dumps(layout | {"compressor": {"id": "zlib", "level": 1}, "filters": None}))
    for index, row in enumerate(expected):
        (store / f"{index}.0").write_bytes(zlib.compress(row.tobytes()))

    array = zarrdirect.open(store, device="cpu")
    np.testing.assert_array_equal(np.from_dlpack(array[1:, ::2]), expected[1:, ::2])
    batches = [np.from_dlpack(batch) for batch in zarrdirect.Loader(array, batch_size=2, shuffle=False)]
    np.testing.assert_array_equal(np.concatenate(batches), expected)


if __name__ == "__main__":
    check_contents()
    with tempfile.TemporaryDirectory() as folder:
        check_reading(Path(folder))
    print(f"zarrdirect {zarrdirect.__version__} reads with NumPy {np.__version__} alone")
