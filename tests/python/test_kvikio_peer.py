"""Makes the same calls of zarrdirect.kvikio and of the real kvikIO, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import kvikio_cases
import pytest
from conftest import ROOT


def printed(*command, **environment):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env={**os.environ, **environment})
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def peer():
    """The real package's folder, and that of a libcuda, which it needs even for host buffers."""
    return printed(ROOT / "scripts/kvikio-peer"), printed(ROOT / "tests/cuda-sim/run", "--libraries")


@pytest.fixture
def both(peer, tmp_path):
    """Gives the outcomes of a function of `kvikio_cases`: ours, and the real package's."""
    folder, libraries = peer

    def run(package, home, function, arguments, environment):
        command = [sys.executable, kvikio_cases.__file__, package, function, tmp_path / package, *arguments]
        printed(*command, **environment)
        result = json.loads((tmp_path / package / "result.json").read_text())
        assert Path(result["file"]).is_relative_to(home)
        return result["outcomes"]

    def outcomes(function, *arguments, **environment):
        real = {**environment, "PYTHONPATH": folder, "LD_LIBRARY_PATH": libraries}
        ours = run("zarrdirect.kvikio", ROOT / "python", function, arguments, environment)
        return ours, run("kvikio", folder, function, arguments, real)

    return outcomes


# Without this, the real package opens cuFile, which needs a GPU.
ON_HOST = {"KVIKIO_COMPAT_MODE": "ON"}

LOCAL = "changed_settings reads buffers writes handles mapped page_cache numpy_files zarr_store summaries"


@pytest.mark.parametrize("function", LOCAL.split())
def test_the_same_calls_have_the_same_outcomes(both, function):
    ours, real = both(function, **ON_HOST)
    assert ours == real


def test_every_public_name_is_there_with_the_same_arguments(both):
    ours, real = both("signatures", **ON_HOST)
    assert len(real) > 60
    assert {name: ours.get(name) for name in real} == real


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "COMPAT_MODE=yes NTHREADS=3 TASK_SIZE=8192 GDS_THRESHOLD=0 BOUNCE_BUFFER_SIZE=4096 HTTP_MAX_ATTEMPTS=7 "
        "HTTP_TIMEOUT=9 HTTP_STATUS_CODES=404,503 AUTO_DIRECT_IO_READ=on AUTO_DIRECT_IO_WRITE=0",
        "COMPAT_MODE=False NUM_THREADS=5 AUTO_DIRECT_IO_READ=2 AUTO_DIRECT_IO_WRITE=NO REMOTE_IO_BACKEND=multi_poll",
        "COMPAT_MODE=maybe",
        "TASK_SIZE=0",
    ],
)
def test_the_environment_gives_the_same_settings(both, variables):
    ours, real = both("settings", **dict(f"KVIKIO_{pair}".split("=") for pair in variables.split()))
    assert ours == real


@pytest.mark.parametrize("names", ["", "AWS_DEFAULT_REGION AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY"])
def test_urls_are_taken_for_the_same_kinds(both, names):
    ours, real = both("endpoint_types", **ON_HOST, **dict.fromkeys(names.split(), "dummy"))
    assert ours == real


def test_remote_files_read_the_same(both, server, bucket, tmp_path):
    kvikio_cases.DATA.tofile(tmp_path / "data")
    bucket.put("a/data", kvikio_cases.DATA.tobytes())
    bucket.put("public", kvikio_cases.DATA.tobytes(), ACL="public-read")
    presigned = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "a/data"})
    environment = {**ON_HOST, **bucket.environment, "AWS_DEFAULT_REGION": "us-east-1"}
    ours, real = both("remote", server.url, bucket.endpoint, bucket.name, presigned, **environment)
    assert ours == real
    assert sum(kvikio_cases.digest(kvikio_cases.DATA) in text for text in ours.values()) == 9
