"""Races zarrdirect against the loaders that weather, microscopy and single-cell models are trained with.

    pip install -r benches/requirements.txt
    python race_loaders.py DIR [JOB ...] [--rounds N] [--seed N]

DIR holds the stores of stores.py, and gains 0.7 GB of others. Every contender's values are checked first, and they then
take turns within each round. A figure is the median MB of delivered tensor a second. zarrdirect opens its store in
every timed run, whereas beluga, annbatch and miao keep theirs open. The s3 jobs read anonymously from a server on
loopback, which delays each answer by 30 ms and shares the cores.
"""

import argparse
import contextlib
import functools
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import domain_stores
import numpy as np
import race_jobs
import zarr
from domain_stores import derived
from race_jobs import POOL, Run, fingerprints, open_tensorstore
from remote import serve
from stores import VARIABLES

import zarrdirect as zd

NAMES = list(VARIABLES)
S3_LATENCY = 0.03
PIPELINES = {"zarrs": "zarrs.ZarrsCodecPipeline", "fused": "zarr.core.codec_pipeline.FusedCodecPipeline"}
CROP = {"z": 64, "y": 128, "x": 128}


@dataclass
class Setting:
    root: Path
    seed: int
    resources: contextlib.ExitStack


@dataclass
class Race:
    contenders: dict[str, Run]
    is_right: Callable[[Iterator[Any]], bool]
    work: int | None = None
    """The bytes that a turn counts for, where those are not the bytes that it delivers."""


def by_loader(source: Any, fields: Any, take: Callable[[Any], Any] = lambda batch: batch, **options: Any) -> Run:
    def run() -> Iterator[Any]:
        with zd.Loader(source, fields, device="cpu", framework="numpy", **options) as loader:
            yield from map(take, loader)

    return run


def by_insitubatch(
    url: str, names: list[str], take: Callable[[list[Any]], Any], axis: int = 0, store: Any = None, **options: Any
) -> Run:
    import insitubatch

    def run() -> Iterator[Any]:
        opened = insitubatch.obstore_store(url, **(store or {}))
        geometries = insitubatch.open_geometries(opened, variables=names, sample_axis=axis)
        manifest = insitubatch.split_by_chunk(geometries[names[0]], fractions=(1.0, 0.0, 0.0))
        with contextlib.closing(insitubatch.InSituDataset(opened, manifest, geometries, **options)) as dataset:
            yield from (take([batch.arrays[name] for name in names]) for batch in dataset.train)

    return run


def windows(setting: Setting, frames: int, peer: str = "beluga", from_s3: bool = False) -> Race:
    """A shuffled epoch of windows of three variables on all levels, one window a batch."""
    path = derived(setting.root, domain_stores.era5)
    url = f"file://{path}" if peer == "insitubatch" else str(path)
    ours = theirs = None
    if from_s3:
        endpoint = setting.resources.enter_context(serve(setting.root, S3_LATENCY))
        url = "s3://domains/era5.zarr"
        ours = {"anon": True, "endpoint_url": endpoint, "region_name": "us-east-1"}
        theirs = {"aws_endpoint": endpoint, "aws_skip_signature": "true", "aws_region": "us-east-1"}
        theirs |= {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}

    field = zd.Field(NAMES, offsets=list(range(frames)), concat="level")
    options = {"dim": "time", "shuffle": "uniform", "seed": setting.seed, "memory": (1 << 30) // frames}
    contenders = {"zarrdirect": by_loader(url, field, batch_size=1, storage_options=ours, **options)}
    if peer == "beluga":
        import beluga.torch

        store_options = theirs and theirs | {"aws_allow_http": "true"}
        reader = beluga.open_zarr_group(*url.rsplit("/", 1), variables=NAMES, store_options=store_options)
        batches = beluga.torch.WindowLoader(reader, frames=frames, batch_size=1, seed=setting.seed, device="cpu")
        contenders[peer] = lambda: (batch.data.numpy() for batch in batches)
    else:
        store = theirs and {"config": theirs, "client_options": {"allow_http": True}}
        contenders[peer] = by_insitubatch(url, NAMES, list, store=store, batch_size=1, block_chunks=4, max_inflight=8)

    variables = [open_tensorstore(path / name) for name in NAMES]
    steps, *shape = variables[0].shape
    sums = [[crc32(variable[step].read().result()) for variable in variables] for step in range(steps)]
    expected = sorted(np.ravel(sums[step : step + frames]).tolist() for step in range(steps - frames + 1))

    def sums_of(batch: Any) -> list[int]:
        return [crc32(part) for array in arrays(batch) for part in np.ascontiguousarray(array).reshape(-1, *shape)]

    return Race(contenders, lambda batches: sorted(map(sums_of, batches)) == expected)


def epoch(setting: Setting, name: str) -> Race:
    """A training job of race.py against insitubatch, which is spared the stacking of the weather's variables."""
    import insitubatch

    job: Any = race_jobs.EPOCHS[name](setting.root, np.random.default_rng(setting.seed))
    if name == "train-weather":
        mean, std = (dict(zip(NAMES, values, strict=True)) for values in (race_jobs.MEAN, race_jobs.STD))
        options = {"block_chunks": 4, "max_inflight": 8, "chunk_transforms": [insitubatch.StandardScaler(mean, std)]}
        path = derived(setting.root, domain_stores.era5)
        peer = by_insitubatch(f"file://{path}", NAMES, list, batch_size=2, **options)
    elif name == "train-patches":
        stack = functools.partial(np.stack, axis=1, dtype="f4", casting="unsafe")
        peer = by_insitubatch(f"file://{job.path}", list(job.NAMES), stack, axis=2, batch_size=32)
    else:
        peer = by_insitubatch(f"file://{job.path}", ["x", "y"], lambda both: both[0], batch_size=128)
    return Race(
        {"zarrdirect": lambda: job.by_zarrdirect("cpu")[1], "insitubatch": peer},
        lambda batches: job.is_right(np.stack(batch, 1) if isinstance(batch, list) else batch for batch in batches),
    )


def cells(setting: Setting, kind: str) -> Race:
    """A shuffled epoch of dense or of CSR rows, against annbatch at the settings of its README."""
    import annbatch
    import anndata

    path = derived(setting.root, domain_stores.cells) / kind

    def matrix() -> Any:
        stored = zarr.open(path / "X", mode="r")
        return anndata.io.sparse_dataset(stored) if kind == "csr" else stored

    def by_annbatch(pipeline: str) -> Run:
        config = {"codec_pipeline.path": pipeline}
        with zarr.config.set(config):
            batches = annbatch.Loader(batch_size=4096, chunk_size=32, preload_nchunks=256, shuffle=True, to=None)
            batches.add_dataset(matrix())

        def run() -> Iterator[Any]:
            with zarr.config.set(config):
                yield from (batch["X"] for batch in batches)

        return run

    field = zd.Field("X", sparse=kind == "csr")
    contenders = {f"annbatch/{name}": by_annbatch(pipeline) for name, pipeline in PIPELINES.items()}
    contenders["zarrdirect"] = by_loader(path, field, batch_size=4096, shuffle=True, seed=setting.seed)
    weights = np.linspace(1, 2, matrix().shape[1])

    def row_sums(batches: Iterable[Any]) -> Any:
        return np.sort(np.concatenate([batch @ weights for batch in batches]))

    expected = row_sums([matrix()[:]])
    return Race(contenders, lambda batches: np.allclose(row_sums(batches), expected, rtol=1e-12))


def ome_crops(setting: Setting, levels: int) -> Race:
    """64 random float32 crops in batches of 8. With two levels they are flipped too.

    miao's coarse patch has as many voxels as its fine one. Ours covers the same ground, and so uses less of each chunk.
    """
    import torch
    from miao.config import MiaoConfig
    from miao.dataset import VolumeDataset

    path = derived(setting.root, domain_stores.ome)
    volume = {"name": "v", "path": str(path), "image_key": "raw", "zarr_version": "zarr3", "normalize": False}
    resolutions = [[2**level] * 3 for level in range(levels)]
    common = {"output_axes": "lzyx", "patch_size": list(CROP.values()), "samples_per_epoch": 64, "cache_bytes": 0}
    dataset = VolumeDataset(MiaoConfig(volumes=[volume], resolutions=resolutions, **common))
    rng = np.random.default_rng(setting.seed)

    def miao_sample(flips: Any) -> tuple[Any, Any]:
        sample = dataset[0]
        image = torch.flip(sample["img"], (np.flatnonzero(flips) + 1).tolist()) if flips.any() else sample["img"]
        return image, np.asarray(sample["bbox"])[:, 0].round().astype(int)

    def by_miao() -> Iterator[Any]:
        for flips in rng.random((8, 8, 3)) < (0.5 if levels > 1 else 0):
            images, origins = zip(*POOL.map(miao_sample, flips), strict=True)
            yield [*torch.stack(images).numpy().swapaxes(0, 1), np.stack(origins)]

    def take(batch: Any) -> list[Any]:
        return [*(batch[name] for name in fields), np.repeat(batch["origin"][:, None], levels, 1)]

    fields = {"fine": zd.Field("s0"), "coarse": zd.Field("s1", scale=dict.fromkeys(CROP, 2))}
    fields = dict(list(fields.items())[:levels])
    options = {"dim": None, "crop": CROP, "samples_per_epoch": 64, "positions": True, "seed": setting.seed}
    flip = {"flip": list(CROP)} if levels > 1 else {}
    ours = by_loader(path / "raw", fields, take, batch_size=8, dtype="float32", **options, **flip)
    stored = [open_tensorstore(path / f"raw/s{level}") for level in range(levels)]

    def is_a_flip_of_its_box(image: Any, origin: Any, level: int) -> bool:
        box = tuple(slice(start, start + size) for start, size in zip(origin >> level, image.shape, strict=True))
        expected = stored[level][box].read().result()
        return any(np.array_equal(np.flip(image, np.flatnonzero(flips)), expected) for flips in np.ndindex(2, 2, 2))

    def is_right(batches: Iterator[Any]) -> bool:
        found = [
            is_a_flip_of_its_box(image, origin, level)
            for *images, origins in batches
            for level in range(levels)
            for image, origin in zip(images[level], origins[:, level], strict=True)
        ]
        return len(found) == 64 * levels and all(found)

    return Race({"zarrdirect": ours, "miao": by_miao}, is_right)


def level_statistics(setting: Setting) -> Race:
    """Mean, deviation and range of each variable on each level. The rate is that of the values that are summed up."""
    import xarray as xr

    path = derived(setting.root, domain_stores.era5)
    kinds = ("mean", "std", "min", "max")

    def by_zarrdirect() -> Iterator[Any]:
        found = zd.statistics(path, NAMES, dim="time", keep="level")
        yield np.array([[getattr(found, kind)[name] for name in NAMES] for kind in kinds])

    def by_xarray() -> Iterator[Any]:
        data = xr.open_zarr(path)[NAMES]
        others = ["time", "latitude", "longitude"]
        reduced = [data.mean(others, dtype="f8"), data.std(others, dtype="f8"), data.min(others), data.max(others)]
        yield xr.concat([each.to_dataarray() for each in reduced], "kind").to_numpy()

    expected = next(by_xarray())
    contenders = {"zarrdirect": by_zarrdirect, "xarray+dask": by_xarray}
    return Race(contenders, lambda found: np.allclose(next(found), expected, rtol=1e-6), xr.open_zarr(path).nbytes)


def geometry(setting: Setting) -> Race:
    """A loader with labels, flips and padding, against the same loader without."""
    path = derived(setting.root, domain_stores.era5)
    options = {"dim": "time", "crop": {"latitude": 181, "longitude": 360}, "stride": {}, "batch_size": 4}
    options |= {"shuffle": "chunks", "seed": setting.seed}
    plain = by_loader(path, zd.Field(NAMES, select={"level": slice(0, 8)}), **options)
    options |= {"sel": {"level": slice(0, 7)}, "flip": ["latitude", "longitude"], "edges": "pad"}
    values = np.stack([open_tensorstore(path / name)[:, :8].read().result() for name in NAMES], 1)

    def sums(tiles: Iterable[Any]) -> Any:
        """A sum for each variable and level of each sample, which no flip and no padding with 0 changes."""
        return fingerprints(tile.sum((-2, -1), dtype="f8") for tile in tiles)

    def grid(rows: tuple[int, int]) -> Any:
        return sums(values[..., row : row + 181, column : column + 360] for row in rows for column in (0, 360))

    grids = [grid((0, 180)), grid((0, 181))]

    def is_right(batches: Iterator[Any]) -> bool:
        found = sums(batches)
        return any(np.allclose(found, expected, rtol=1e-12) for expected in grids)

    return Race({"zarrdirect": by_loader(path, zd.Field(NAMES), **options), "plain": plain}, is_right)


JOBS: dict[str, Callable[[Setting], Race]] = {
    "windows-1": functools.partial(windows, frames=1),
    "windows-2": functools.partial(windows, frames=2),
    "s3-beluga": functools.partial(windows, frames=1, from_s3=True),
    "s3-insitubatch": functools.partial(windows, frames=1, peer="insitubatch", from_s3=True),
    **{name: functools.partial(epoch, name=name) for name in race_jobs.EPOCHS},
    "cells-dense": functools.partial(cells, kind="dense"),
    "cells-csr": functools.partial(cells, kind="csr"),
    "ome-crops": functools.partial(ome_crops, levels=1),
    "ome-two-scales": functools.partial(ome_crops, levels=2),
    "statistics": level_statistics,
    "geometry": geometry,
}


def arrays(batch: Any) -> list[Any]:
    """The arrays that a batch consists of."""
    if hasattr(batch, "indptr"):
        return [batch.data, batch.indices]
    return batch if isinstance(batch, list) else [batch]


def measure(job: str, race: Race, rounds: int) -> None:
    for name, run in race.contenders.items():
        if not race.is_right(run()):
            raise SystemExit(f"{job}: {name} returned wrong values")
    rates: dict[str, list[float]] = {name: [] for name in race.contenders}
    for _ in range(rounds):
        for name, run in race.contenders.items():
            start = time.perf_counter()
            delivered = sum(array.nbytes for batch in run() for array in arrays(batch))
            rates[name].append((race.work or delivered) / (time.perf_counter() - start) / 1e6)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    lead = medians["zarrdirect"] / max(rate for name, rate in medians.items() if name != "zarrdirect")
    figures = ", ".join(f"{name} {rate:.0f}" for name, rate in medians.items())
    print(f"{job}: {figures}; lead {lead:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("jobs", nargs="*", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.jobs) - JOBS.keys():
        parser.error(f"no job is called {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for job in args.jobs or JOBS:
        with contextlib.ExitStack() as resources:
            measure(job, JOBS[job](Setting(args.dir.resolve(), args.seed, resources)), args.rounds)


if __name__ == "__main__":
    main()
