"""Writes stores with other libraries, and compares what is read."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import zarr


def values(shape, dtype="f4", seed=0):
    """Values that compress somewhat, and differ enough that a misplaced one shows."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    size = int(np.prod(shape))
    numbers = (np.arange(size) // 7 % 50 + rng.integers(0, 4, size) * 20).reshape(shape)
    if dtype.kind == "b":
        return np.asarray(numbers % 3 == 0)
    if dtype.kind == "c":
        return np.asarray(numbers - 0.25j * numbers).astype(dtype)
    return np.asarray(numbers if dtype.kind in "umM" else numbers - 40).astype(dtype)


def write(path, data, **layout):
    """Writes an array with zarr-python, and returns its path."""
    zarr.create_array(path, shape=data.shape, dtype=data.dtype, overwrite=True, **layout)[...] = data
    return path


def edit_metadata(path, change):
    """Lets `change` alter an array's parsed metadata."""
    file = path / "zarr.json" if (path / "zarr.json").exists() else path / ".zarray"
    metadata = json.loads(file.read_text())
    change(metadata)
    file.write_text(json.dumps(metadata))


def repeated(path, shard, count, **layout):
    """An array of `count` copies of one shard, with a chunk for each of its rows."""
    write(path, shard, chunks=(1, *shard.shape[1:]), shards=shard.shape, **layout)
    edit_metadata(path, lambda metadata: metadata.update(shape=[count * len(shard), *shard.shape[1:]]))
    # A file that has only just been written is not cached.
    os.utime(path / "c/0/0", (0, 0))
    for number in range(1, count):
        (path / f"c/{number}").mkdir()
        os.link(path / "c/0/0", path / f"c/{number}/0")
    return path


def assert_same(got, expected):
    """The same shape, type and bits, but for byte order and the payloads of NaNs."""
    got, expected = np.asarray(got), np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("=")) if not expected.dtype.isnative else expected
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if got.tobytes() != expected.tobytes():
        missing = expected != expected
        np.testing.assert_array_equal(got != got, missing)
        np.testing.assert_array_equal(got[~missing], expected[~missing])
        assert got[~missing].tobytes() == expected[~missing].tobytes()


def run_python(code, *arguments, **options):
    """Runs a program in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_command(*arguments, **options):
    """Runs the `zarrdirect` command."""
    command = [sys.executable, "-m", "zarrdirect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def bench(*arguments, device="cpu", **options):
    """The report of a `zarrdirect bench` that is as short as can be."""
    defaults = {"--seconds": 0.001, "--repeats": 1, "--device": device}
    given = {str(argument).partition("=")[0] for argument in arguments}
    brief = [f"{name}={value}" for name, value in defaults.items() if value and name not in given]
    done = run_command("bench", "--json", *arguments, *brief, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def require(condition, reason):
    """Skips a test that this machine cannot run. CI must run it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def skip_unless_read_without_waiting(path):
    """Brings a file into the page cache, and skips the test unless the reader can tell that it is there."""
    with path.open("rb") as file:
        try:
            os.preadv(file.fileno(), [bytearray(len(file.read()))], 0, os.RWF_NOWAIT)
        except (AttributeError, OSError):
            pytest.skip("this file system cannot say that a read would wait")
