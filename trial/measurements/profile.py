"""The launches that ncu profiles: one of each kernel at least, on the values that benches/gpu_counters.py counts."""

import tempfile
from pathlib import Path
from typing import Any

import cuda_driver
import numcodecs
import numpy as np
import zarr
from zarr.codecs import Crc32cCodec

from trial.reading import folder, open_array, require_decoded_on_gpu
from trial.step import Step


def _v2(compressor: Any) -> dict[str, Any]:
    return {"zarr_format": 2, "compressors": compressor}


SHORT = (1, 8, 720)
"""The streams of such a chunk are too short for a tiled decoder."""
OTHER_LAYOUTS: dict[str, dict[str, Any]] = {
    "LZ4 in short streams": {**_v2(numcodecs.Blosc("lz4")), "chunks": SHORT},
    "BloscLZ in short streams": {**_v2(numcodecs.Blosc("blosclz")), "chunks": SHORT},
    "BloscLZ": _v2(numcodecs.Blosc("blosclz")),
    "Zstd": _v2(numcodecs.Zstd()),
    "zlib": {**_v2(numcodecs.Zlib(1)), "chunks": (1, 361, 720)},
    "CRC32C": {"compressors": Crc32cCodec()},
}
"""One step in each of these, as one chunk unless they say otherwise, reaches the remaining kernels."""


def launch_each_kernel(step: Step) -> None:
    with step.check("reads") as check, tempfile.TemporaryDirectory(dir=step.work) as temporary:
        path = folder(step, "stores") / "steps-lz4.zarr"
        steps = open_array(path)
        reads: dict[str, tuple[Any, Any, str | None]] = {
            "a whole Blosc LZ4 chunk": (steps, 0, None),
            "the same, to bfloat16": (steps, 0, "bfloat16"),
            "an unaligned 256 x 256 crop of it": (steps, np.s_[0, :, 37:293, 101:357], None),
        }
        values = open_array(path, device="cpu", decode="auto")[0].numpy()
        for name, layout in OTHER_LAYOUTS.items():
            chunks = tuple(map(min, layout.get("chunks", values.shape), values.shape))
            options: dict[str, Any] = {**layout, "chunks": chunks}
            zarr.create_array(Path(temporary, name), data=values, **options)
            reads[name] = (open_array(Path(temporary, name)), ..., None)
        # These reads run each decoder's self-check, whose launches are not wanted.
        for array, selection, dtype in reads.values():
            array.read(selection, dtype=dtype)
        cuda_driver.enter_context()
        if step.is_real:
            cuda_driver.call("cuProfilerStart")
        for array, selection, dtype in reads.values():
            array.read(selection, dtype=dtype)
        if step.is_real:
            cuda_driver.call("cuProfilerStop")
        for array, _, _ in reads.values():
            require_decoded_on_gpu(array.stats())
        check.facts["in_order"] = list(reads)
