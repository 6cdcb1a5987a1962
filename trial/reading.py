"""What the steps share: where their stores are, how they open one, and what they demand of a read."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import zarrdirect as zd
from trial.step import GPU, Failure, Step, require

ON_GPU: Mapping[str, Any] = {"device": GPU, "decode": "gpu", "io": "pread"}
"""Only the last steps read in another way, since `io="auto"` may open cuFile."""


def folder(step: Step, kind: str) -> Path:
    """Returns the folder of the "samples" or the "stores". A rehearsal's are smaller, and so are kept apart."""
    return step.work / (kind if step.is_real else f"small-{kind}")


def prepared(step: Step, kind: str, write: Callable[[Path], None]) -> None:
    """Writes the samples or the stores, unless an earlier run in the same work folder has."""
    marker = folder(step, kind) / "complete"
    if not marker.exists():
        write(marker.parent)
        marker.touch()


def sample(step: Step, name: str) -> Path:
    return folder(step, "samples") / name


def samples_in(step: Step, group: str) -> list[Path]:
    paths = sorted(values.with_suffix("") for values in sample(step, group).glob("*.npy"))
    require(paths, f"there are no samples in {group}")
    return paths


def written_values(path: Path) -> NDArray[Any]:
    values: NDArray[Any] = np.load(path.with_suffix(".npy"))
    return values


def open_array(path: Path, **options: Any) -> zd.Array:
    array = zd.open(path, **{**ON_GPU, **options})
    if not isinstance(array, zd.Array):
        raise Failure(f"{path} is no array")
    return array


def require_same(found: NDArray[Any], expected: NDArray[Any], whose: str) -> None:
    """Fails unless every byte is the same. `whose` says where the expected values come from."""
    forms = [f"{values.dtype}{list(values.shape)}" for values in (found, expected)]
    require(forms[0] == forms[1], f"it gave {forms[0]}, and {whose} is {forms[1]}")
    wrong = np.flatnonzero(np.frombuffer(found.tobytes(), np.uint8) != np.frombuffer(expected.tobytes(), np.uint8))
    if len(wrong):
        raise Failure(f"{len(wrong)} of {found.nbytes} bytes differ from {whose}, the first at {wrong[0]}")


def require_decoded_on_gpu(stats: Mapping[str, Any]) -> None:
    is_on_gpu = stats["chunks_gpu"] > 0 and stats["chunks_cpu"] == stats["pieces_refused"] == 0
    require(is_on_gpu, f"the CPU did the GPU's work: {route_of(stats)}")


def route_of(stats: Mapping[str, Any]) -> dict[str, Any]:
    return {name: stats[name] for name in ("chunks_gpu", "chunks_cpu", "pieces_refused", "waves", "gpu_route")}
