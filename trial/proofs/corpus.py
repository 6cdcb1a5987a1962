"""Stores of other writers read on the GPU to the values that their writers meant."""

import hashlib
import itertools
import json
import math
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trial import corpus_sample, pack
from trial.reading import open_array, require_decoded_on_gpu
from trial.step import Failure, Skip, Step, require

COMPRESSORS = {"blosc", "lz4", "lz4hc", "blosclz", "zstd", "zlib", "gzip"}
GPU_CODECS = {"bytes", "transpose", "sharding_indexed", "crc32c", *COMPRESSORS}
"""An array that has no other codec must be decoded on the GPU."""
LEAST_GPU_SHARE = 0.97
"""The share of those arrays that the GPU must decode. The CPU may take odd ones, as where a block cuts an element."""
SIMULATED_ELEMENTS = 4000
"""The simulator reads only arrays up to this size."""


def read(step: Step) -> None:
    if not (step.pack / pack.CORPUS).exists():
        raise Skip("the pack was made without the corpus")
    with tempfile.TemporaryDirectory(dir=step.work) as temporary:
        corpus = Path(temporary)
        with tarfile.open(step.pack / pack.CORPUS) as archive:
            archive.extractall(corpus, filter="data")
        meant_for_gpu: dict[str, dict[str, Any]] = {}
        rows = sorted(corpus_sample.read_table(corpus), key=lambda row: row["array"])
        for writer, own_rows in itertools.groupby(rows, lambda row: row["array"].partition("/")[0]):
            with step.check(writer) as check:
                stats = dict(_read_all(step, corpus, list(own_rows)))
                check.facts["routes"] = Counter(str(counts["gpu_route"]) for counts in stats.values())
                meant_for_gpu |= {name: stats[name] for name in stats if _codecs(corpus / name) <= GPU_CODECS}
    with step.check("the GPU's share") as check:
        stored = {name: stats for name, stats in meant_for_gpu.items() if stats["chunks_gpu"] + stats["chunks_cpu"]}
        check.facts["on_cpu"] = on_cpu = dict(_left_to_cpu(stored))
        check.summary = f"it decoded {len(stored) - len(on_cpu)} of the {len(stored)} arrays that it has decoders for"
        require(len(on_cpu) < (1 - LEAST_GPU_SHARE) * len(stored), f"the CPU did the GPU's work: {check.summary}")


def _read_all(step: Step, corpus: Path, rows: list[dict[str, str]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Compares each array with its hash, and gives its name and stats."""
    for row in rows:
        array = open_array(corpus / row["array"])
        if step.is_real or math.prod(array.shape) <= SIMULATED_ELEMENTS:
            digest = hashlib.sha256(array.read().numpy().tobytes()).hexdigest()
            require(digest == row["sha256"], f"{row['array']} has other bytes than its writer meant")
            yield row["array"], array.stats()


def _left_to_cpu(stats: dict[str, dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for name, counts in stats.items():
        try:
            require_decoded_on_gpu(counts)
        except Failure as failure:
            yield name, str(failure)


def _codecs(array: Path) -> set[str]:
    """The names of an array's codecs, and of those within them."""
    is_v3 = (array / "zarr.json").exists()
    metadata = json.loads((array / ("zarr.json" if is_v3 else ".zarray")).read_text())
    return set(_names([metadata.get(key) for key in ("codecs", "compressor", "filters")]))


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (str(value[key]) for key in ("name", "id", "cname") if key in value)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _names(item)
