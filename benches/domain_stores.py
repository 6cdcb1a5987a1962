"""Derives the stores of race_loaders.py from those of stores.py, in the layouts that its peers expect."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from stores import VARIABLES, YEARS


def era5(root: Path, path: Path) -> None:
    """The yearly stores as one group like WeatherBench 2's, since the peers do not join stores."""
    first = root / f"weather/{YEARS[0]}.zarr"
    per_year, levels, rows, columns = zarr.open_array(first / "t", mode="r").shape
    steps = per_year * len(YEARS)
    coordinates = {
        "time": np.datetime64("2019-01-01", "ns") + np.arange(steps) * np.timedelta64(6, "h"),
        "level": np.arange(levels),
        "latitude": np.linspace(-90, 90, rows),
        "longitude": np.arange(columns) * 360 / columns,
    }
    xr.Dataset(coords=coordinates).to_zarr(path, mode="w", zarr_format=2, consolidated=False)
    for name in VARIABLES:
        (path / name).mkdir()
        shutil.copy(first / name / ".zattrs", path / name)
        metadata = json.loads((first / name / ".zarray").read_text()) | {"shape": [steps, levels, rows, columns]}
        (path / name / ".zarray").write_text(json.dumps(metadata))
        for step in range(steps):
            year, own = divmod(step, per_year)
            os.link(root / f"weather/{YEARS[year]}.zarr/{name}/{own}.0.0.0", path / name / f"{step}.0.0.0")
    zarr.consolidate_metadata(str(path))


def ome(root: Path, path: Path) -> None:
    """The volume as an OME-Zarr image, with a second level of half the resolution."""
    levels = [
        {"path": f"s{level}", "coordinateTransformations": [{"type": "scale", "scale": [2.0**level] * 3}]}
        for level in (0, 1)
    ]
    image = {"axes": [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"], "datasets": levels}
    zarr.create_group(path).create_group("raw", attributes={"ome": {"version": "0.5", "multiscales": [image]}})
    shutil.copytree(root / "volume.zarr", path / "raw/s0", copy_function=os.link)
    fine = zarr.open_array(root / "volume.zarr", mode="r")
    coarse = np.asarray(fine[::2, ::2, ::2])
    zarr.create_array(
        path / "raw/s1", data=coarse, chunks=fine.chunks, shards=fine.shards, compressors=fine.compressors
    )


def cells(root: Path, path: Path) -> None:
    """A dense and a sparse AnnData, in annbatch's default layout."""
    import annbatch
    import anndata
    import scipy.sparse

    group = zarr.create_group(path)
    dense = np.asarray(zarr.open_array(root / "table.zarr/x", mode="r")[:]).reshape(-1, 1000)
    annbatch.write_sharded(group, anndata.AnnData(dense), shard_size="64MB", key="dense")

    rng = np.random.default_rng(0)
    genes = 20_000
    counts = rng.integers(500, 1500, len(dense) * 2 // 5)
    indices = np.concatenate([np.sort(rng.choice(genes, count, replace=False)).astype("i4") for count in counts])
    data = rng.geometric(0.5, len(indices)).astype("f4")
    sparse = scipy.sparse.csr_matrix((data, indices, np.r_[0, counts.cumsum()]), (len(counts), genes))
    annbatch.write_sharded(group, anndata.AnnData(sparse), shard_size="64MB", key="csr")


def derived(root: Path, write: Callable[[Path, Path], None]) -> Path:
    """The path of the store that `write` makes. It is written on first use."""
    path = root / f"domains/{write.__name__}.zarr"
    if not path.exists():
        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        write(root, partial)
        partial.rename(path)
    return path
