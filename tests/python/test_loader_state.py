"""Which loaders a state resumes, what it survives, and the states of version 1."""

import itertools
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr
from conftest import ROOT
from training import counting, firsts, loader

import zarrdirect as zd
from zarrdirect import Field

pytestmark = pytest.mark.filterwarnings("ignore:.*overlaps")

# Each has the arguments of a loader, the state that commit 9833769 saved, and the samples that it then gave.
RELEASED = json.loads((ROOT / "tests/data/loader-states-1-samples.json").read_text())


def write_series(path, hours, y=7):
    group = zarr.create_group(path, zarr_format=2)
    names = {"_ARRAY_DIMENSIONS": ["time", "y", "x"]}
    group.create_array("t", shape=(len(hours), y, 7), chunks=(1, y, 7), dtype="f4", fill_value=1, attributes=names)
    units = {"_ARRAY_DIMENSIONS": ["time"], "units": "hours since 2020-01-01"}
    group.create_array("time", data=np.array(hours), attributes=units, fill_value=None)


def write_stores(root):
    """Three stores with a gap in the first and an overlap between the others, a long one, and three texts."""
    for number, hours in enumerate([[*range(9), *range(12, 23)], range(23, 43), range(40, 60)]):
        write_series(root / f"series/{number}.zarr", hours)
    write_series(root / "long/0.zarr", range(120), y=64)
    for number, length in enumerate([20, 90, 43]):
        zarr.create_array(root / f"texts/{number}.zarr", shape=(length,), chunks=(10,), dtype="i4")
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_stores(tmp_path_factory.mktemp("stores"))


def make(root, source="series", offsets=None, **arguments):
    if source == "texts":
        arguments = {"dim": None, "crop": {0: 10}, **arguments}
    else:
        arguments = {"dim": "time", "fields": Field("t", offsets=offsets), **arguments}
    paths = source if isinstance(source, list) else root / source / "*.zarr"
    return loader(paths, **{"batch_size": 4, "positions": True, "device": "cpu", **arguments})


def places(batches):
    """For each batch, each sample's position and then its origin."""
    return [np.column_stack([at["index"].numpy(), at["origin"].numpy()]).tolist() for _, at in batches]


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: str(case["arguments"]))
def test_a_version_1_state_finishes_its_epoch_as_saved_and_later_epochs_are_as_by_default(root, case):
    resumed, fresh = (make(root, **case["arguments"]) for _ in range(2))
    fresh.set_epoch(case["state"]["epoch"])
    assert places(fresh)[-len(case["rest"]) :] != case["rest"], "the defaults have changed for this loader"
    following = places(fresh)

    resumed.load_state_dict(case["state"])
    assert len(resumed) == case["len"]
    rest = iter(resumed)
    assert places(itertools.islice(rest, 1)) == case["rest"][:1]
    saved_again = make(root, **case["arguments"])
    saved_again.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
    pickled = pickle.loads(pickle.dumps(saved_again))
    assert places(rest) == places(saved_again) == places(pickled) == case["rest"][1:]
    assert resumed.state_dict() == saved_again.state_dict()
    assert len(resumed) == len(fresh)
    assert places(resumed) == places(saved_again) == following


def test_a_version_1_epoch_gives_each_old_sample_once_on_other_ranks(root):
    case = RELEASED[0]
    seen = []
    for rank in range(3):
        resumed = make(root, **case["arguments"], rank=rank, world_size=3, pad=False)
        resumed.load_state_dict(case["state"])
        seen += itertools.chain(*places(resumed))
    assert sorted(seen) == sorted(itertools.chain(*case["rest"]))


@pytest.mark.parametrize(("change", "message"), [({"seed": 9}, "its seed is"), ({"exclude": [5]}, "samples")])
def test_a_version_1_state_of_another_loader_is_refused(root, change, message):
    with pytest.raises(zd.InvalidError, match=message):
        make(root, **RELEASED[0]["arguments"] | change).load_state_dict(RELEASED[0]["state"])


DRAWN = {"samples_per_epoch": 40}


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ({"source": "texts", "weights": [9, 1, 1]}, {"weights": [1, 9, 1]}, "`weights`"),
        ({"source": "texts", **DRAWN}, {"weights": [1, 9, 1]}, "`weights`"),
        ({"shuffle": True}, {"samples_per_epoch": 60}, r"`samples_per_epoch` \(none there, 60 here\)"),
        ({"offsets": [0, 1], "indices": range(10, 15)}, {"offsets": [0, 2]}, "offsets"),
        ({"crop": {"y": 3}}, {"crop": {"x": 3}}, r"`crop` \(y:3 there, x:3 here\)"),
        ({"crop": {"y": 3, "x": 3}}, {"crop": {"x": 3, "y": 3}}, "`crop`"),
        ({"crop": {"y": 2}, "stride": 3}, {"stride": 4}, r"`stride` \(3 there, 4 here\)"),
        ({"crop": {"y": 2}, "stride": 2, **DRAWN}, {"edges": "drop"}, r"`edges` \(shift there, drop here\)"),
        ({"offsets": [0, 1], **DRAWN}, {"gaps": "cross"}, "`gaps`"),
        ({"crop": {"y": 3}}, {"fields": Field("t", select={"y": slice(5)})}, r"cropped dimensions \(7 there, 5 here"),
        ({"indices": range(7)}, {"dim": "y", "source": "one"}, "`dim`"),
    ],
    ids=str,
)
def test_a_state_is_refused_by_a_loader_with_other_samples_and_the_error_says_why(root, saved, other, message):
    if other.get("source") == "one":
        saved, other = (each | {"source": [root / "series/0.zarr"]} for each in (saved, other))
    with pytest.raises(zd.InvalidError, match=message):
        make(root, **saved | other).load_state_dict(make(root, **saved).state_dict())


def test_a_state_is_refused_for_other_stores_or_another_order_of_them(root, tmp_path):
    first, second, third = (root / f"series/{number}.zarr" for number in range(3))
    with pytest.raises(zd.InvalidError, match="times at which the stores begin"):
        make(root, [second]).load_state_dict(make(root, [first]).state_dict())
    each = {"dim": None, "fields": "t"}
    with pytest.raises(zd.InvalidError, match="different orders"):
        make(root, [first, third, second], **each).load_state_dict(make(root, "series", **each).state_dict())
    short, long = (counting(tmp_path / str(length), length, 2) for length in (3, 5))
    with pytest.raises(zd.InvalidError, match=r"borders between the stores \(3 there, 5 here\)"):
        loader([long, short]).load_state_dict(loader([short, long]).state_dict())


def test_a_state_survives_what_does_not_change_the_samples(root, tmp_path):
    arguments = {"offsets": [0, 1], "crop": {"y": 3}, "stride": 2, "indices": range(2, 30, 3), "weights": [1, 3] * 5}
    saved = make(root, **arguments)
    rest = iter(saved)
    next(rest)
    state = saved.state_dict()
    for number, name in enumerate("abc"):
        shutil.copytree(root / f"series/{number}.zarr", tmp_path / f"moved/{name}.zarr")
    write_series(tmp_path / "moved/d.zarr", range(60, 70))
    same = {"indices": list(arguments["indices"]), "weights": [0.1, 0.3] * 5, "edges": "drop", "dtype": "f8"}
    resumed = make(tmp_path, "moved", **arguments | same)
    resumed.load_state_dict(state)
    assert places(resumed) == places(rest)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_any_state_whole(root, tmp_path):
    import torch.distributed.checkpoint as dcp

    path = counting(tmp_path / "rows", 200, 10, width=4)
    state = None
    for world_size in 3, 2, 1:
        saved = loader(path, batch_size=8, shuffle="chunks", shuffle_buffer="8kB", rank=0, world_size=world_size)
        if state:
            saved.load_state_dict(state)
        rest = iter(saved)
        next(rest)
        state = saved.state_dict()
    dcp.save({"loader": saved, "old": RELEASED[0]["state"]}, checkpoint_id=tmp_path / "checkpoint")

    resumed = loader(path, batch_size=8, shuffle=True)
    assert (saved.stats()["shuffle"], resumed.stats()["shuffle"]) == ("chunks", "uniform")
    old = make(root, **RELEASED[0]["arguments"])
    dcp.load({"loader": resumed, "old": old}, checkpoint_id=tmp_path / "checkpoint")
    assert firsts(resumed) == firsts(rest)
    assert places(old) == RELEASED[0]["rest"]


def test_the_released_interface_orders_and_states_are_kept(shared):
    command = [sys.executable, shared / "released/released.py", "check", shared / "released/9833769.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
