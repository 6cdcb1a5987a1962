"""All that may open cuFile: reads, `doctor` and `bench`. Descriptor 0 must survive each."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import zarrdirect as zd
from trial.outcomes import Check
from trial.proofs.decoding import compare_reads
from trial.reading import require_decoded_on_gpu, sample
from trial.step import GPU, Skip, Step, require
from zarrdirect import _native

SAMPLES = ("kernels/raw", "kernels/blosc-lz4", "kernels/zstd")
SHARED_MEMORY = "/dev/shm"
"""Without a udev database, cuFile takes files only from here, if at all."""


@contextlib.contextmanager
def _guarded_check(step: Step, name: str) -> Iterator[Check]:
    """A check during which descriptor 0 is a file of its own, so that no later `open` can pass for it."""
    with step.check(name) as check, tempfile.TemporaryFile() as marker:
        os.dup2(marker.fileno(), 0)
        try:
            yield check
        finally:
            is_open = os.path.exists("/proc/self/fd/0")
            require(is_open and os.path.sameopenfile(0, marker.fileno()), "descriptor 0 was closed")


def _read_by_cufile(path: Path, check: Check) -> None:
    try:
        stats = compare_reads(path, check, io="cufile")
    except zd.Error as error:
        if "cuFile" not in str(error):
            raise
        raise Skip(f"cuFile does not work here: {error}") from error
    require_decoded_on_gpu(stats)
    require(stats["bytes_cufile"] > 0, "no byte went through cuFile")


def read_by_default(step: Step) -> None:
    for name in SAMPLES:
        with _guarded_check(step, name) as check:
            require_decoded_on_gpu(compare_reads(sample(step, name), check, io="auto"))


def read(step: Step) -> None:
    with _guarded_check(step, "from the work folder") as check:
        for name in SAMPLES:
            _read_by_cufile(sample(step, name), check)
    if os.access(SHARED_MEMORY, os.W_OK):
        with (
            _guarded_check(step, f"from {SHARED_MEMORY}") as check,
            tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as temporary,
        ):
            original = sample(step, SAMPLES[1])
            shutil.copy(original.with_suffix(".npy"), temporary)
            _read_by_cufile(Path(shutil.copytree(original, Path(temporary, original.name))), check)


def _run_command(*arguments: str | Path) -> tuple[int, Any]:
    """Runs `zarrdirect` in this process, whose descriptor 0 is watched, and gives its status and its JSON."""
    sys.stdout.flush()
    standard_output = os.dup(1)
    with tempfile.TemporaryFile() as output:
        os.dup2(output.fileno(), 1)
        try:
            status = _native.main(["zarrdirect", *map(str, arguments), "--json"])
        finally:
            os.dup2(standard_output, 1)
            os.close(standard_output)
        output.seek(0)
        printed = output.read()
    require(printed, f"it exited with {status}, and printed no report")
    return status, json.loads(printed)


def doctor(step: Step) -> None:
    with _guarded_check(step, "doctor --io cufile") as check:
        status, check.facts = _run_command("doctor", sample(step, "large"), "--io=cufile")
        unwell = {found["name"]: found["status"] for found in check.facts["checks"] if found["status"] != "ok"}
        on_gpu = [name for name in unwell if name.startswith((GPU, "driver", "nvCOMP"))]
        require(status == 0 and not on_gpu, f"it exited with {status}, and found {unwell}")
        check.summary = f"missing: {', '.join(unwell)}" if unwell else ""


def bench(step: Step) -> None:
    brief = ["--repeats=3", "--seconds=0.1"] if step.is_real else ["--repeats=1", "--seconds=0.001", "--size=1MiB"]
    arguments = ["bench", str(sample(step, "large")), f"--device={GPU}", "--decode=gpu", "--warm", *brief]
    for io in ("auto", "cufile"):
        with _guarded_check(step, f"bench --io {io}") as check:
            if io == "cufile":
                _read_by_cufile(sample(step, SAMPLES[0]), check)
            status, check.facts = _run_command(*arguments, f"--io={io}")
            require(status == 0, f"it exited with {status}")
            share = check.facts["pipeline"]["gpu_share"]
            require(share == 1, f"the CPU did the GPU's work: the GPU decoded a share of {share}")
            check.summary = check.facts["verdict"]["sentence"]
