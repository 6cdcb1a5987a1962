"""Records the machine. Nothing that names it or its owner is asked for."""

import importlib.metadata
import os
import platform
import re
import subprocess
from ctypes import c_int
from pathlib import Path

import cuda_driver

from trial.step import Skip, Step

GPU_FIELDS = (
    "name",
    "driver_version",
    "compute_cap",
    "memory.total",
    "memory.used",
    "pcie.link.gen.current",
    "pcie.link.gen.max",
    "pcie.link.width.current",
    "pcie.link.width.max",
)
PATHS = ("/run/udev", "/proc/modules", "/proc/driver/nvidia-fs", "/dev/nvidia-fs0")
"""Whether these exist decides whether cuFile can be opened, and whether it takes a file."""
SETTINGS = {
    "huge_pages": "/sys/kernel/mm/transparent_hugepage/enabled",
    "io_uring_disabled": "/proc/sys/kernel/io_uring_disabled",
}
PACKAGES = re.compile(r"(torch|jax|cupy|numba|numpy|zarr|numcodecs|tensorstore|xarray|nvidia.(cufile|libnvcomp))\b.*")


def record(step: Step) -> None:
    with step.check("host") as check:
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        cores = len(os.sched_getaffinity(0))
        check.summary = f"Linux {platform.release()}, {cores} cores, Python {platform.python_version()}"
        check.facts = {
            "kernel": platform.release(),
            "processor": processor[1] if processor else platform.machine(),
            "cores": cores,
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "python": platform.python_version(),
            "exists": {path: os.path.exists(path) for path in PATHS},
            "settings": {
                name: Path(path).read_text().strip() for name, path in SETTINGS.items() if os.path.exists(path)
            },
            "packages": _versions(),
        }
    with step.check("driver") as check:
        cuda_driver.call("cuInit", 0)
        major, minor = divmod(cuda_driver.result_of(c_int, "cuDriverGetVersion").value // 10, 100)
        check.facts = {"cuda": f"{major}.{minor}", "gpus": cuda_driver.result_of(c_int, "cuDeviceGetCount").value}
        check.summary = "CUDA {cuda}, GPUs visible: {gpus}".format(**check.facts)
    if step.is_real:
        with step.check("GPUs") as check:
            check.facts["gpus"] = _query_gpus()
            line = "{name}, driver {driver_version}, PCIe {0} x{1}"
            first = check.facts["gpus"][0]
            check.summary = line.format(first["pcie.link.gen.max"], first["pcie.link.width.current"], **first)


def _versions() -> dict[str, str]:
    """Returns the versions of the packages that bear on the trial. The first on the path is the one imported."""
    found = [(package.name, package.version) for package in importlib.metadata.distributions()]
    return {name: version for name, version in reversed(found) if PACKAGES.fullmatch(name or "")}


def _query_gpus() -> list[dict[str, str]]:
    command = ["nvidia-smi", f"--query-gpu={','.join(GPU_FIELDS)}", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(command, text=True).splitlines()
    except (OSError, subprocess.CalledProcessError) as cause:
        raise Skip(f"nvidia-smi gave no answer: {cause}") from cause
    return [dict(zip(GPU_FIELDS, line.split(", "), strict=True)) for line in lines]
