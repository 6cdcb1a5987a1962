"""Nested dicts of fields give batches of the same shape."""

import pickle

import numpy as np
import pytest
import zarr

import zarrdirect as zd

STEPS = np.arange(6)


@pytest.fixture
def store(tmp_path):
    group = zarr.open_group(tmp_path / "robot.zarr", mode="w")
    for number, name in enumerate(["obs/image", "obs/state", "action"]):
        group.create_array(name, data=STEPS + 10 * number, chunks=(2,))
    return tmp_path / "robot.zarr"


def plain(batch):
    if isinstance(batch, dict):
        return {key: plain(value) for key, value in batch.items()}
    return tuple(map(plain, batch)) if isinstance(batch, tuple) else batch.tolist()


def first(store, fields, **options):
    return plain(next(iter(zd.Loader(store, fields, batch_size=2, framework="numpy", device="cpu", **options))))


def test_a_batch_has_the_shape_of_its_fields(store):
    fields = {"in": {"camera": {0: "obs/image"}, "both": ["obs/state", "action"]}, "out": "action"}
    expected = {"in": {"camera": {0: [0, 1]}, "both": [[10, 20], [11, 21]]}, "out": [20, 21]}
    assert first(store, fields) == expected
    assert first(store, (fields["in"], "action")) == (expected["in"], [20, 21])
    assert first(store, fields, positions=True)["index"] == [0, 1]
    assert first(store, (fields["in"],), positions=True)[1]["index"] == [0, 1]


def test_a_field_without_a_name_reads_the_array_at_its_path(store):
    assert first(store, {"obs": {"image": zd.Field(), "state": zd.Field()}}) == {
        "obs": {"image": [0, 1], "state": [10, 11]}
    }


def test_nested_fields_in_a_pickle_and_in_torch_datasets(store):
    fields = {"obs": {"image": "obs/image"}, "action": "action"}
    samples = [{"obs": {"image": step}, "action": step + 20} for step in STEPS]
    assert list(map(plain, zd.torch.IterableDataset(store, fields, batch_size=4))) == samples
    assert plain(pickle.loads(pickle.dumps(zd.torch.Dataset(store, fields)))[3]) == samples[3]
    loader = pickle.loads(pickle.dumps(zd.Loader(store, fields, framework="numpy", device="cpu")))
    assert plain(next(iter(loader))) == {"obs": {"image": [0]}, "action": [20]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"obs": {"image": {}}}, "'obs/image' is empty"),
        ({"obs": {"image": "action"}, "obs/image": "action"}, "obs/image.* twice"),
        ({"obs": {"image": 3}}, "a field is a name"),
    ],
)
def test_bad_nested_fields_are_refused(store, fields, message):
    with pytest.raises(zd.Error, match=message):
        first(store, fields)
