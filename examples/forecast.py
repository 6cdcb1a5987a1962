"""Trains a small forecaster on yearly stores, on any number of ranks, and goes on from its checkpoint if it has one.

python forecast.py --write FOLDER                       writes three years of made-up weather
torchrun --nproc-per-node 2 forecast.py FOLDER          trains; stop it at any time and run it again
"""

import argparse
import json
import os
import sys
from pathlib import Path

import numpy as np
import torch

import zarrdirect as zd

MEAN, STD = [250.0, 5.0], [15.0, 12.0]


def write(folder: Path) -> None:
    """Writes two fields that drift east by a cell every six hours."""
    import xarray as xr

    noise = np.random.default_rng(0).standard_normal((2, 8, 96), dtype="f4")
    drift = np.stack([np.roll(noise, step, -1)[..., :16] for step in range(96)], 1)
    variables = {name: (("time", "y", "x"), drift[n] * STD[n] + MEAN[n]) for n, name in enumerate("tu")}
    time = np.datetime64("2019-01-01", "ns") + np.arange(96) * np.timedelta64(6, "h")
    for year in range(3):
        part = xr.Dataset(variables, {"time": time}).isel(time=slice(32 * year, 32 * year + 32))
        encoding = {name: {"chunks": (1, 8, 16)} for name in variables}
        part.to_zarr(folder / f"{2019 + year}.zarr", mode="w", zarr_format=2, encoding=encoding)


def train(folder: Path, epochs: int) -> None:
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    rank = torch.distributed.get_rank()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    fields = {
        "now": zd.Field(["t", "u"], offsets=[-1, 0], mean=MEAN, std=STD),
        "next": zd.Field(["t", "u"], offsets=[1], mean=MEAN, std=STD),
    }
    loader = zd.Loader(folder / "*.zarr", fields, dim="time", batch_size=4, shuffle=True, positions=True, device=device)

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Conv2d(4, 2, 3, padding=1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    parts, checkpoint = {"model": model, "optimizer": optimizer, "loader": loader}, folder / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, epochs):
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch["now"].flatten(1, 2)), batch["next"][:, 0])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step = {"rank": rank, "epoch": epoch, "samples": batch["index"].tolist(), "loss": loss.item()}
            sys.stdout.write(json.dumps(step) + "\n")
            sys.stdout.flush()
            # Any rank's state serves all.
            torch.distributed.barrier()
            if rank == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
                checkpoint.with_suffix(".new").replace(checkpoint)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.write:
        write(arguments.folder)
    else:
        train(arguments.folder, arguments.epochs)
