"""Random 3-D crops of many OME-Zarr volumes of different shapes, each with the same box of its labels, into JAX."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import zarr

import zarrdirect as zd

AXES = [{"name": name, "type": "space"} for name in "zyx"]
LEVEL = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}


def write(group: zarr.Group, data: np.ndarray) -> None:
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": AXES, "datasets": [LEVEL]}]}
    group.create_array("0", data=data, chunks=(16, 32, 32), shards=(32, 64, 64), dimension_names=list("zyx"))


@jax.jit
def accuracy(image: jax.Array, cells: jax.Array) -> jax.Array:
    return ((image > 0) == (cells > 0)).mean()


with tempfile.TemporaryDirectory() as folder:
    rng = np.random.default_rng(0)
    for number in range(4):
        image = rng.poisson(100, rng.integers((20, 50, 50), (40, 90, 90))).astype("u2")
        root = zarr.create_group(Path(folder, f"embryo{number}.ome.zarr"))
        write(root, image)
        write(
            root.create_group("labels", attributes={"ome": {"version": "0.5", "labels": ["cells"]}}).create_group(
                "cells"
            ),
            (image > 100).astype("u1"),
        )

    loader = zd.Loader(
        f"{folder}/*.ome.zarr",
        {"image": zd.Field("0", mean=100, std=10, dtype="bfloat16"), "cells": "labels/cells/0"},
        dim=None,
        crop={"z": 16, "y": 32, "x": 32},
        samples_per_epoch=32,
        batch_size=8,
    )
    scores = [accuracy(**batch) for batch in loader]

print(f"{len(scores)} batches, whose labels match their images in {np.mean(scores):.0%} of the voxels")
