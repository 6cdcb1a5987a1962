"""Fits a linear model to many small samples, shuffled through a buffer that is a tenth of their size."""

import tempfile

import numpy as np
import zarr

import zarrdirect as zd

with tempfile.TemporaryDirectory() as store:
    x = np.random.default_rng(0).standard_normal((20_000, 100), dtype="f4")
    group = zarr.create_group(store)
    group.create_array("x", data=x, chunks=(100, 100))
    group.create_array("y", data=x @ np.linspace(-1, 1, 100, dtype="f4"), chunks=(5000,))

    arguments = {"batch_size": 128, "framework": "numpy"}
    training = zd.Loader(store, ("x", "y"), indices=range(18_000), shuffle=True, shuffle_buffer="800kB", **arguments)
    validation = zd.Loader(store, ("x", "y"), indices=range(18_000, 20_000), **arguments)

    weights = np.zeros(100, "f4")
    for x, y in training:
        weights -= 0.1 * (x @ weights - y) @ x / len(x)
    error = np.mean([np.mean((x @ weights - y) ** 2) for x, y in validation])

print(f"shuffled by {training.stats()['shuffle']}; the validation error is {error:.3f}")
