"""Lightning, Accelerate and Hugging Face's Trainer on three ranks, which share one launch: see three_ranks.py."""

import json
import os
import runpy

import numpy as np
import pytest
import zarr
from conftest import ROOT
from training import counting, torchrun

SAMPLES = 31


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    runpy.run_path(ROOT / "examples/write_rows.py")["write"](folder)
    counting(folder / "counting.zarr", SAMPLES, 4)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    """What each trial gave on each rank."""
    variables = {"PYTHONPATH": f"{ROOT / 'examples'}:{os.environ['PYTHONPATH']}", "HF_HUB_OFFLINE": "1"}
    with torchrun(3, ROOT / "tests/python/three_ranks.py", folder, **variables) as process:
        process.communicate()
        assert process.returncode == 0
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(3)]


@pytest.mark.parametrize("trainer", ["lightning", "accelerate", "transformers"])
def test_an_example_gets_the_metric_of_one_process_and_resumes(ranks, folder, trainer):
    x, y = (zarr.open_array(folder / "rows.zarr" / name)[100:] for name in "xy")
    for rank in ranks:
        unbroken, resumed = rank[trainer]
        errors = (x @ np.transpose(unbroken["weight"]) + unbroken["bias"] - y) ** 2
        assert unbroken["error"] == pytest.approx(errors.mean(), rel=1e-5)
        assert errors.mean() < y.var() / 2
        for name in unbroken:
            np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-5)


def test_gather_for_metrics_counts_a_loaders_samples_once_or_is_refused(ranks):
    for rank in ranks:
        gathered = rank["loader metrics"]
        for count in (13, 17, 18):
            assert sorted(gathered[str(count)]) == list(range(count))
        assert "positions=True" in gathered["16"], "the padding of two ranks lies between other samples"


@pytest.mark.parametrize("mode", ["dispatched", "sharded"])
def test_accelerate_divides_the_iterable_dataset_once_and_steps_on_its_last_batch(ranks, mode):
    for rank in ranks:
        first, second = rank[mode]
        assert first["samples"] != second["samples"]
        for epoch in first, second:
            # Without dispatching, Accelerate fills the last batches of any iterable dataset, and does not cut them.
            samples = epoch["samples"] if mode == "dispatched" else epoch["samples"][:SAMPLES]
            assert sorted(samples) == list(range(SAMPLES))
            assert (epoch["length"], epoch["steps"]) == (3, [False, True, True])


def test_the_trainer_takes_the_iterable_dataset(ranks, folder):
    for epoch in range(3):
        steps = [step for rank in ranks for step in rank["trainer"]["runs"][0][2 * epoch : 2 * epoch + 2]]
        assert sorted(np.ravel(steps)) == list(range(48))
    for rank in ranks:
        unbroken, resumed = rank["trainer"]["runs"]
        assert unbroken[:2] != unbroken[2:4]
        assert resumed == unbroken[3:]
        assert rank["trainer"]["labels"] == zarr.open_array(folder / "rows.zarr/y")[100:].tolist()


def test_samples_that_would_be_divided_twice_or_not_at_all_are_refused(ranks):
    for rank in ranks:
        assert "zarrdirect.torch.IterableDataset" in rank["refusals"]["dispatch=None"]
        assert "zarrdirect.torch.IterableDataset" in rank["refusals"]["dispatch=False"]
        assert "Accelerate has not prepared" in rank["refusals"]["unprepared"]
