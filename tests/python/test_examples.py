"""Runs each program in examples/."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT
from training import counting, kill, torchrun

import zarrdirect as zd

EXAMPLES = ROOT / "examples"


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=280, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("weather", r"119 windows of shape \(2, 3, 6, 13\); the test error is 0\.[012]\d"),
        ("microscopy", r"3 images, coarse boxes of shape \(1, 16, 16\); (99|100)% right"),
        ("single_cells", "2000 cells; the markers start at {'B': 0, 'NK': 10, 'T': 20, 'monocyte': 30}"),
        ("robot_episodes", r"tested on episodes \[24, 25, 26, 27, 28, 29\]; the error is 0\.00"),
    ],
)
def test_a_pytorch_example_learns_what_its_data_implies(name, expected, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert re.fullmatch(expected, capsys.readouterr().out.strip())


def test_the_language_model_learns_from_corpora_in_the_given_mix():
    printed = run(sys.executable, EXAMPLES / "language_model.py")
    assert printed == "40% of the windows came from the books; the loss is 0.0"


def test_the_rust_example_sees_each_sample_once_across_a_resume(tmp_path):
    # `cargo test` has built it, with these packages and features.
    run("cargo", "build", "--workspace", "--features", "zarrdirect/tokio-uring", "--tests", "--example", "loader")
    program = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/examples/loader")
    assert run(program, counting(tmp_path, 100, 10)) == "3 and then 4 batches, whose values sum to 4950"


def test_the_forecaster_learns_and_is_killed_and_resumed_on_the_same_batches(tmp_path):
    run(sys.executable, EXAMPLES / "forecast.py", "--write", tmp_path)
    with torchrun(2, EXAMPLES / "forecast.py", tmp_path, "--epochs=1000") as process:
        before = [json.loads(process.stdout.readline()) for _ in range(2 * 15)]
        kill(process)
        before += map(json.loads, process.stdout)
    epochs = before[-1]["epoch"] + 2
    with torchrun(2, EXAMPLES / "forecast.py", tmp_path, f"--epochs={epochs}") as process:
        after = list(map(json.loads, process.stdout))
        assert process.wait() == 0

    for rank in range(2):
        fields = {"t": zd.Field(offsets=[-1, 0, 1])}
        arguments = {"batch_size": 4, "shuffle": True, "positions": True, "framework": "numpy"}
        unbroken = zd.Loader(tmp_path / "*.zarr", fields, dim="time", rank=rank, world_size=2, **arguments)
        expected = [batch["index"].tolist() for _ in range(epochs) for batch in unbroken]
        first, second = ([step["samples"] for step in steps if step["rank"] == rank] for steps in (before, after))
        assert first == expected[: len(first)]
        assert second == expected[-len(second) :]
        assert len(first) + len(second) - len(expected) in (0, 1), "only a step that was not yet saved is repeated"
    losses = [step["loss"] for step in before + after]
    assert np.mean(losses[-10:]) < losses[0] / 5
