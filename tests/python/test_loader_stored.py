"""What programs stored with a release of version 1 states: distributed checkpoints and pickles."""

import pickle

import pytest
import torch.distributed.checkpoint as dcp
from test_loader_state import RELEASED, make, places, write_stores

import zarrdirect as zd
import zarrdirect.dcp

pytestmark = pytest.mark.filterwarnings("ignore:.*overlaps", "ignore:torch.distributed is")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_stores(tmp_path_factory.mktemp("stores"))


class Run:
    """A program's own state, with a loader's inside."""

    def __init__(self, loader):
        self.loader = loader

    def state_dict(self):
        return {"step": 0, "data": [self.loader.state_dict()]}

    def load_state_dict(self, state):
        self.loader.load_state_dict(state["data"][0])


@pytest.mark.parametrize("earlier", [[], [{"world_size": 2, "taken": 4}, {"world_size": 4, "taken": 1}]], ids=len)
@pytest.mark.parametrize("runs", [None, {"cells": [[0, 2]]}, {"samples": 4}], ids=str)
def test_the_planner_loads_a_version_1_state_whole(root, tmp_path, runs, earlier):
    case = RELEASED[3]
    order = {"chunks": {"runs": runs, "window": 4}} if runs else "uniform"
    state = case["state"] | {"order": order, "stages": earlier + case["state"]["stages"]}
    direct, loaded, nested, newer = (make(root, **case["arguments"]) for _ in range(4))
    direct.load_state_dict(state)
    dcp.save({"loader": state, "run": {"step": 0, "data": [state]}, "newer": direct}, checkpoint_id=tmp_path)
    wanted = {"loader": loaded, "run": Run(nested), "newer": newer}
    dcp.load(wanted, checkpoint_id=tmp_path, planner=zarrdirect.dcp.LoadPlanner())
    assert loaded.state_dict() == nested.state_dict() == newer.state_dict() == direct.state_dict()
    assert places(loaded) == places(direct)


def test_an_epoch_that_is_chosen_again_after_a_version_1_state_is_as_by_default(root):
    case = RELEASED[0]
    resumed, fresh = (make(root, **case["arguments"]) for _ in range(2))
    resumed.load_state_dict(case["state"])
    assert places(resumed) == case["rest"]
    resumed.set_epoch(0)
    assert places(resumed) == places(fresh)


def test_a_loaders_pickle_with_a_version_1_state_opens(root):
    case = RELEASED[0]
    rebuild, (cls, source, fields, options, *_) = make(root, **case["arguments"]).__reduce__()
    del options["edges"], options["gaps"]

    class Released:
        def __reduce__(self):
            return rebuild, (cls, source, fields, options, case["state"])

    assert (rebuild.__module__, rebuild.__name__) == ("zarrdirect._loader", "_rebuild")
    assert places(pickle.loads(pickle.dumps(Released()))) == case["rest"]


@pytest.mark.parametrize("crop", [None, {"y": 2, "x": 2}], ids=str)
def test_a_datasets_pickle_with_the_number_of_its_epoch_opens(root, crop):
    dataset = zd.torch.Dataset(root / "series/*.zarr", "t", dim="time", crop=crop, positions=True)
    opened = object.__new__(zd.torch.Dataset)
    opened.__setstate__(dataset.__getstate__() | {"_epoch": 3})
    dataset.set_epoch(3)
    origins, expected = ([each[number][1]["origin"].tolist() for number in range(9)] for each in (opened, dataset))
    assert origins == expected
