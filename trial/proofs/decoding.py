"""Every decoder gives the CPU's bytes, and does the work itself."""

import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import zarrdirect as zd
from trial.outcomes import Check
from trial.reading import (
    ON_GPU,
    open_array,
    require_decoded_on_gpu,
    require_same,
    route_of,
    sample,
    samples_in,
    written_values,
)
from trial.step import GPU, Failure, Skip, Step, require

HALF_FLOATS = ("float16", "bfloat16") if importlib.util.find_spec("ml_dtypes") else ("float16",)
"""NumPy needs ml_dtypes to hold bfloat16."""
MUTATIONS = 40
MOST_NVCOMP_READS = 400
"""nvCOMP is tried once our decoder has taken some times its estimate, which needs some tens of reads at most."""


def upload(step: Step) -> None:
    """Loading the kernels, the upload and assembly, with no decoder on the GPU."""
    for path in samples_in(step, "kernels")[:: 1 if step.is_real else 3]:
        with step.check(path.name) as check:
            stats = compare_reads(path, check, decode="cpu")
            require(stats["chunks_gpu"] == 0 < stats["waves"], f"the GPU did not only assemble: {route_of(stats)}")
    rows = sample(step, "rows")
    for name, meant in {"cuda": GPU, "pinned": "pinned"}.items():
        with step.check(f'device="{name}"'):
            tensor = open_array(rows, device=name, decode="cpu").read()
            require(tensor.device == meant, f"the tensor is on {tensor.device}")
            require_same(tensor.numpy(), written_values(rows), "what was written")
    _check_nvcomp_is_hidden(step)


def kernels(step: Step) -> None:
    # Short streams take other LZ4 and BloscLZ decoders than long ones. A rehearsal's usual samples are small already.
    small = samples_in(step, "small-kernels") if step.is_real else []
    _decode_on_gpu(step, [*samples_in(step, "kernels"), *small], samples_in(step, "long"))
    with step.check("many waves") as check:
        path = sample(step, "large")
        stats = _read_shuffled(path, 2, memory=path.with_suffix(".npy").stat().st_size // 2)
        check.facts = route_of(stats)
        require(stats["waves"] > 2, "each read was one wave")
    _damage(step, samples_in(step, "single"), MUTATIONS if step.is_real else MUTATIONS // 4)
    _assemble_samples(step)
    _check_nvcomp_is_hidden(step)


def small_reads(step: Step) -> None:
    """What compute-sanitizer watches. A rehearsal has read it all in `kernels`, and takes one sample of each kind."""
    groups = ("small-kernels", "small-long", "single")
    usual, long, single = (samples_in(step, group)[: None if step.is_real else 1] for group in groups)
    _decode_on_gpu(step, usual, long)
    _damage(step, single, MUTATIONS // 4)
    _assemble_samples(step)


def nvcomp(step: Step) -> None:
    """Reads one handle until nvCOMP has had its turn. Every stream is valid, since a corrupt one may hang the GPU."""
    rng = np.random.default_rng(0)
    columns = slice(None, None, 1 if step.is_real else 499)
    for path in samples_in(step, "nvcomp"):
        with step.check(path.name) as check:
            array = open_array(path)
            values = written_values(path)
            for _ in range(MOST_NVCOMP_READS if step.is_real else 4):
                rows = rng.permutation(len(values))
                require_same(array[rows, columns].numpy(), values[rows, columns], "what was written")
                require_decoded_on_gpu(array.stats())
                check.facts = route_of(array.stats())
                if "nvCOMP" in check.facts["gpu_route"]:
                    break
            else:
                raise Failure(f"nvCOMP was never tried: {check.facts}")


def compare_reads(path: Path, check: Check, **options: Any) -> dict[str, Any]:
    """Reads a sample whole, in crops and with casts, demands the CPU's bytes, and gives the GPU handle's stats."""
    on_cpu = open_array(path, device="cpu", decode="auto")
    on_gpu = open_array(path, **options)
    require_same(on_cpu.read().numpy(), written_values(path), "what was written, already on the CPU")
    for selection, dtype in _reads(on_cpu.shape):
        tensor = on_gpu.read(selection, dtype=dtype)
        require(tensor.device == GPU, f"the tensor is on {tensor.device}")
        expected = on_cpu.read(selection, dtype=dtype).numpy()
        require_same(tensor.numpy(), expected, f"the CPU's read of {selection} as {expected.dtype}")
    check.facts = route_of(on_gpu.stats())
    return on_gpu.stats()


def _reads(shape: tuple[int, ...]) -> Iterator[tuple[Any, str | None]]:
    depth, height, width = shape
    crop = np.s_[1:, height // 5 : height - 1, 3 : width // 2 + 9]
    yield ..., None
    yield crop, None
    yield np.s_[[depth - 1, 0], ::3, 1::7], "float64"
    for dtype in HALF_FLOATS:
        yield crop, dtype


def _decode_on_gpu(step: Step, usual: list[Path], long: list[Path]) -> None:
    for path in usual:
        with step.check(f"{path.parent.name}/{path.name}") as check:
            require_decoded_on_gpu(compare_reads(path, check))
    for path in long:
        with step.check(f"{path.parent.name}/{path.name}") as check:
            check.facts = route_of(_read_shuffled(path, 1))


def _assemble_samples(step: Step) -> None:
    """The kernels that only a loader launches: sparse rows, and boxes that are padded, flipped and turned."""
    with step.check("sparse rows"):
        cells = sample(step, "cells")
        require_same(_epoch(cells, "X", **ON_GPU), written_values(cells), "what was written")
    with step.check("padding, flips and turns"):
        path = sample(step, "small-kernels/zstd")
        boxes = {"crop": {1: 16, 2: 16}, "stride": 16, "edges": "pad", "flip": [1, 2], "rot90": (1, 2)}
        field = zd.Field(outside=-1, nan=0)
        expected = _epoch(path, field, device="cpu", **boxes)
        require_same(_epoch(path, field, **ON_GPU, **boxes), expected, "the CPU's samples")


def _epoch(path: Path, field: str | zd.Field, **options: Any) -> NDArray[Any]:
    with zd.Loader(path, field, batch_size=8, framework="dlpack", **options) as loader:
        batches = list(loader)
    require(batches[0].device == options["device"], f"the batch is on {batches[0].device}")
    return np.concatenate([batch.numpy() for batch in batches])


def _read_shuffled(path: Path, times: int, **options: Any) -> dict[str, Any]:
    """Each read has another order of rows, so what the one before left in a reused buffer cannot pass."""
    array = open_array(path, **options)
    values = written_values(path)
    rng = np.random.default_rng(0)
    for _ in range(times):
        order = rng.permutation(len(values))
        require_same(array.read_batch(order.tolist()).numpy(), values[order], "what was written")
    require_decoded_on_gpu(array.stats())
    return array.stats()


def _damage(step: Step, originals: list[Path], count: int) -> None:
    """A chunk with changed bytes reads as it does on the CPU, or is an error on both."""
    rng = np.random.default_rng(0)
    for original in originals:
        with step.check(f"damaged {original.name}") as check, tempfile.TemporaryDirectory(dir=step.work) as temporary:
            path = Path(shutil.copytree(original, Path(temporary, "damaged")))
            (chunk,) = path.rglob("0")
            stored = np.fromfile(chunk, np.uint8)
            on_cpu = open_array(path, device="cpu", decode="auto")
            on_gpu = open_array(path)
            for number in range(count):
                damaged = stored.copy()
                start = rng.integers(len(stored))
                damaged[start : start + rng.integers(1, 20)] = rng.choice([0, 0x0F, 0xF0, 0xFF])
                damaged.tofile(chunk)
                require(_outcome(on_gpu) == _outcome(on_cpu), f"mutation {number} reads otherwise than on the CPU")
            stats = on_gpu.stats()
            check.facts = route_of(stats)
            require(stats["pieces_refused"] > 0, f"no kernel found any damage: {check.facts}")


def _outcome(array: zd.Array) -> bytes | type[zd.Error]:
    try:
        return array.read().numpy().tobytes()
    except zd.Error as error:
        return type(error)


def _check_nvcomp_is_hidden(step: Step) -> None:
    with step.check("without nvCOMP"):
        if "libnvcomp" in Path("/proc/self/maps").read_text():
            raise Skip("a copy that this machine has could not be hidden")
