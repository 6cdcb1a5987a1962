"""Batches of image patches whose samples lie along the last axis, as remote-sensing tools often store them."""

import tempfile

import numpy as np
import xarray as xr

import zarrdirect as zd

with tempfile.TemporaryDirectory() as store:
    rng, dims = np.random.default_rng(0), ("lat_pixel", "lon_pixel", "global_id")
    forest, rain = rng.integers(0, 4, (16, 16, 2000)), rng.poisson(3, (16, 16, 2000))
    xr.Dataset({"forest": (dims, forest), "rain": (dims, rain)}).to_zarr(store, zarr_format=2)

    patches = zd.Field(["forest", "rain"], mean=[1.5, 3.0], std=[1.118, 1.732])
    loader = zd.Loader(store, patches, dim="global_id", batch_size=32, shuffle=True, framework="numpy")
    epoch = np.concatenate(list(loader))

print(
    f"{len(loader)} batches make {epoch.shape} {epoch.dtype} of mean {abs(epoch.mean()):.1f} and std {epoch.std():.1f}"
)
