"""Trains a small forecaster on pressure-level and surface stores, with dates, levels and a region chosen by label."""

import tempfile
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import zarrdirect as zd


def write(folder: Path) -> None:
    """Writes yearly stores of made-up weather that drifts east. One date is missing, and the land has no sea."""
    time = xr.date_range("2019-12-01", "2020-01-10", freq="6h")
    noise = np.random.default_rng(0).standard_normal((4, 9, 1000), dtype="f4")
    drift = np.stack([np.roll(noise, step, -1)[..., :36] for step in range(len(time))])
    coords = {"time": time, "level": [500, 700, 850], "lat": range(80, -1, -10), "lon": range(-180, 180, 10)}
    whole = xr.Dataset({"t": (list(coords), 250 + 15 * drift[:, :3])}, coords).drop_sel(time="2019-12-24T12")
    whole["sst"] = (whole.t.sel(level=850, drop=True) / 3 + 200).where(whole.lat < 60)
    for year, part in whole.groupby("time.year"):
        for kind, name in {"pl": "t", "sfc": "sst"}.items():
            part[[name]].chunk(time=1).to_zarr(folder / kind / f"{year}.zarr", zarr_format=2)


with tempfile.TemporaryDirectory() as folder:
    write(Path(folder))
    source = {"pl": f"{folder}/pl/*.zarr", "sfc": f"{folder}/sfc/*.zarr"}
    pacific = {"level": [850, 500], "lat": slice(70, 20), "lon": slice(120, -120)}
    years = {"train": {"time": slice("2019", "2019"), **pacific}, "test": {"time": slice("2020", None), **pacific}}

    names = ["pl/t", "sfc/sst"]
    stats = zd.statistics(source, names, dim="time", sel=years["train"], keep="level")
    common = {"concat": "level", "mean": stats.mean, "std": stats.std, "nan": 0.0}
    fields = zd.Field(names, offsets=["-6h", "0h"], **common), zd.Field(names, offsets=["6h"], **common)
    train = zd.Loader(source, fields, dim="time", sel=years["train"], batch_size=8, shuffle=True, device="cpu")
    test = zd.Loader(source, fields, dim="time", sel=years["test"], batch_size=64, device="cpu")

    torch.manual_seed(0)
    model = torch.nn.Conv2d(2 * 3, 3, 3, padding=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(5):
        for past, future in train:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(past.flatten(1, 2)), future[:, 0]).backward()
            optimizer.step()

    past, future = next(iter(test))
    error = torch.nn.functional.mse_loss(model(past.flatten(1, 2)), future[:, 0]).item()

print(f"{len(train.dataset)} windows of shape {tuple(past.shape[1:])}; the test error is {error:.2f}")
