"""What the GPU tests share. They run on a real GPU or under tests/cuda-sim; see scripts/test-gpu."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
import textwrap

import cuda_sim
import numpy as np
import pytest
from conftest import ROOT
from support import write

import zarrdirect as zd

NEEDS_SIMULATOR = "needs the simulator's counters or faults"
simulated = pytest.mark.skipif(not cuda_sim.active(), reason=NEEDS_SIMULATOR)

PRELUDE = "import sys, cuda_sim, numpy as np, zarrdirect as zd\n"


def open_gpu(path, **options):
    return zd.open(path, **{"device": "cuda:0", "decode": "gpu", **options})


def one_chunk(path, size, codec):
    """A v2 array of `size` bytes in one chunk, and the file that a test fills with that chunk."""
    write(path, np.ones(size, "u1"), chunks=(size,), zarr_format=2, compressors=codec)
    return path / "0"


def outcome(array, selection=None):
    """The bytes that an array reads as, or its error."""
    try:
        return array.read(selection).numpy().tobytes()
    except zd.Error as error:
        return error


@contextlib.contextmanager
def counting():
    """Gives a dict that holds the simulator's counts of what was done within, once it ends."""
    counts = {}
    cuda_sim.reset()
    yield counts
    counts.update(cuda_sim.report())


@contextlib.contextmanager
def setting(name):
    """Turns on one of the simulator's settings that are off by default."""
    cuda_sim.set(name, 1)
    try:
        yield
    finally:
        cuda_sim.set(name, 0)


@functools.cache
def real_gpus():
    """How many GPUs the tests have, which is none under the simulator."""
    count = ctypes.c_int()
    if not cuda_sim.active():
        with contextlib.suppress(OSError):
            driver = ctypes.CDLL("libcuda.so.1")
            if driver.cuInit(0) == 0:
                driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def in_new_process(code, *arguments, **environment):
    """Runs a program on the real GPU, or else under a simulator of its own, and returns what it printed."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    if not real_gpus():
        command.insert(0, ROOT / "tests/cuda-sim/run")
    elif "cuda_sim." in code or any(name.startswith("CUDA_SIM") for name in environment):
        pytest.skip(NEEDS_SIMULATOR)
    elif real_gpus() < 2 and re.search(r"cuda:1|set_device\(1\)", code):
        pytest.skip("needs two GPUs")
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "tests/python/gpu")])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
