"""Trains a segmenter on an OME-Zarr plate, from flipped and turned boxes around given points, at two resolutions."""

import tempfile

import numpy as np
import torch
import zarr

import zarrdirect as zd

WELLS = ["A/1", "A/2", "B/1"]
AXES = [{"name": "c", "type": "channel"}, {"name": "y", "type": "space"}, {"name": "x", "type": "space"}]


def write_image(group: zarr.Group, levels: list[np.ndarray], **metadata: object) -> None:
    datasets = []
    for number, level in enumerate(levels):
        group.create_array(str(number), data=level, chunks=(1, 32, 32), dimension_names=list("cyx"))
        transform = {"type": "scale", "scale": [1, 2**number, 2**number]}
        datasets.append({"path": str(number), "coordinateTransformations": [transform]})
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": AXES, "datasets": datasets}], **metadata}


def write(path: str, rng: np.random.Generator) -> None:
    """Writes a plate with one image in each well. Its cells are where the GFP channel is bright."""
    plate = zarr.create_group(
        path, attributes={"ome": {"version": "0.5", "plate": {"wells": [{"path": well} for well in WELLS]}}}
    )
    for name in WELLS:
        well = plate.create_group(name, attributes={"ome": {"version": "0.5", "well": {"images": [{"path": "0"}]}}})
        cells = (rng.random((1, 12, 16)) < 0.4).repeat(8, 1).repeat(8, 2).astype("u1")
        image = rng.poisson(np.concatenate([np.full(cells.shape, 100), 60 + 80 * cells])).astype("u2")
        omero = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
        write_image(well.create_group("0"), [image, image[:, ::2, ::2]], omero=omero)
        write_image(well.create_group("0/labels/cells"), [cells, cells[:, ::2, ::2]])


with tempfile.TemporaryDirectory() as plate:
    rng = np.random.default_rng(0)
    write(plate, rng)
    # Each row is an image of the plate and the corner of a box. Some boxes reach over the edge, and are padded.
    boxes = np.column_stack([rng.integers(0, len(WELLS), 64), 2 * rng.integers(-4, 36, (64, 2))])

    gfp = {"sel": {"c": ["GFP"]}, "mean": 100, "std": 40, "outside": -1}
    fields = {
        "fine": zd.Field("0", **gfp),
        "coarse": zd.Field("1", scale={"y": 2, "x": 2}, **gfp),
        "cells": zd.Field("labels/cells/0", dtype="float32"),
    }
    loader = zd.Loader(
        plate,
        fields,
        dim=None,
        crop={"y": 32, "x": 32},
        boxes=boxes,
        edges="pad",
        flip=["y", "x"],
        rot90=("y", "x"),
        batch_size=8,
        shuffle=True,
        device="cpu",
    )

    torch.manual_seed(0)
    model = torch.nn.Conv2d(2, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        for batch in loader:
            context = torch.nn.functional.interpolate(batch["coarse"], scale_factor=2)
            logits = model(torch.cat([batch["fine"], context], 1))
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["cells"]).backward()
            optimizer.step()

accuracy = ((logits > 0) == batch["cells"]).float().mean()
print(f"{len(loader.sources)} images, coarse boxes of shape {tuple(batch['coarse'].shape[1:])}; {accuracy:.0%} right")
