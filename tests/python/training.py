"""Stores and helpers for the tests of the loader."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import xarray as xr
from support import values, write

import zarrdirect as zd

DIMS = ("time", "level", "y", "x")


def counting(path, length, chunk, width=None, **layout):
    """An array whose samples each hold their own position."""
    data = np.arange(length, dtype="i4")
    if width:
        data = np.repeat(data[:, None], width, 1)
    return write(path, data, chunks=(chunk, *data.shape[1:]), **layout)


def yearly(folder, lengths=(7, 5, 6), gap=0):
    """Yearly stores as xarray writes them, each with its own time origin. Returns their glob and their values."""
    steps = sum(lengths)
    data = {name: (DIMS, values((steps, 4, 6, 10), seed=seed)) for seed, name in enumerate("tu")}
    data["t2m"] = (("time", "y", "x"), values((steps, 6, 10), "i2", seed=5))
    data["mask"] = (("y", "x"), values((6, 10), "u1", seed=6))
    hours = 6 * np.arange(steps) + gap * np.repeat(np.arange(len(lengths)), lengths)
    whole = xr.Dataset(data, {"time": np.datetime64("2019-12-30", "ns") + hours * np.timedelta64(1, "h")})
    encoding = {"t": {"chunks": (1, 4, 6, 10)}, "u": {"chunks": (3, 2, 4, 4)}, "t2m": {"chunks": (4, 6, 5)}}
    for year, end in enumerate(np.cumsum(lengths)):
        part = whole.isel(time=slice(end - lengths[year], end))
        part.to_zarr(folder / f"{2019 + year}.zarr", zarr_format=2, encoding=encoding)
    return str(folder / "*.zarr"), {name: whole[name].values for name in whole.variables}


def loader(*arguments, **options):
    """A loader of this library's own tensors, which every device can give."""
    return zd.Loader(*arguments, **{"framework": "dlpack", **options})


def whole(batches, key=None):
    """One field of a whole pass, on the host."""
    return np.concatenate([np.asarray(batch if key is None else batch[key]) for batch in batches])


def firsts(batches):
    """For each batch of a `counting` array, its positions."""
    return [np.asarray(batch).reshape(len(batch), -1)[:, 0].tolist() for batch in batches]


def flat(batches):
    """The positions of all batches of a `counting` array."""
    return [position for batch in firsts(batches) for position in batch]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def torchrun(ranks, *program, **variables):
    """Starts a program on ranks that meet on loopback, and kills whatever is left of it afterwards."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={free_port()}", *program]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **variables}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """Ends a `torchrun` and its ranks."""
    if process.poll() is None:
        # Each rank has a session of its own.
        for rank in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
            os.kill(int(rank), signal.SIGKILL)
        process.kill()
        process.wait()
