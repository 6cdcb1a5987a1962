"""Shuffled batches of small samples in many shards, which the loader reads several at a time."""

import itertools
import json

import numpy as np
import pytest
import zarr
from support import assert_same, values
from training import counting, firsts, flat, loader

import zarrdirect as zd
from zarrdirect import Field

# 20 shards, and so bundles of 80 samples.
LENGTH, SHARD, BATCH = 600, 30, 8


def sharded(path):
    return counting(path, LENGTH, 1, width=16, shards=(SHARD, 16))


def requests(file):
    return sum(event["name"] == "request" for event in json.loads(file.read_text())["traceEvents"])


@pytest.mark.parametrize(("shuffle", "fewest", "most"), [("uniform", 10, 14), (False, 75, 80)])
def test_batches_share_a_request_where_that_shares_the_opening_of_shards(tmp_path, shuffle, fewest, most):
    batches = loader(sharded(tmp_path / "store"), batch_size=BATCH, shuffle=shuffle, device="cpu")
    with zd.trace(tmp_path / "trace.json"):
        assert sorted(flat(batches)) == list(range(LENGTH))
    assert fewest <= requests(tmp_path / "trace.json") <= most


@pytest.mark.parametrize(
    "sampling", [{}, {"drop_last": True}, {"rank": 2, "world_size": 3}, {"samples_per_epoch": 590}], ids=str
)
def test_each_field_of_each_batch_holds_its_own_samples(tmp_path, sampling, options):
    group, x, z = zarr.create_group(tmp_path), values((LENGTH, 3, 4), "i2"), values((LENGTH, 5), "u1", seed=1)
    group.create_array("x", data=x, chunks=(1, 2, 4), shards=(SHARD, 4, 4))
    group.create_array("z", data=z, chunks=(1, 5), shards=(100, 5), compressors=None)
    group.create_array("label", data=np.arange(LENGTH), chunks=(250,))
    mean = np.arange(3, dtype="f4")[:, None]
    fields = {
        "x": Field("x", mean=mean, std=2.0),
        "label": "label",
        "around": Field("z", offsets=[1, -1], select={1: [4, 0]}),
    }
    batches = loader(tmp_path, fields, batch_size=7, shuffle=True, positions=True, **sampling, **options)
    kept = [*batches, *batches]
    assert len(kept) == 2 * len(batches)
    for batch in kept:
        index = batch["index"].numpy()
        assert_same(batch["label"].numpy(), index)
        assert_same(batch["x"].numpy(), (x[index] - mean) / 2)
        assert_same(batch["around"].numpy(), np.stack([z[index + 1], z[index - 1]], 1)[..., [4, 0]])


def test_the_order_and_a_saved_state_do_not_depend_on_bundles(tmp_path, options):
    arguments = {"batch_size": BATCH, "shuffle": "uniform", **options}
    expected = firsts(loader(counting(tmp_path / "files", LENGTH, 1, width=16), **arguments))
    path = sharded(tmp_path / "shards")
    batches, resumed = loader(path, **arguments), loader(path, **arguments)
    begun = firsts(itertools.islice(batches, 29))
    resumed.load_state_dict(batches.state_dict())
    assert begun + firsts(resumed) == expected


def test_a_damaged_sample_fails_its_own_batch_and_no_other(tmp_path, options):
    path = counting(tmp_path, LENGTH, 1, width=16, shards=(SHARD, 16), compressors=zarr.codecs.Crc32cCodec())
    arguments = {"batch_size": BATCH, "shuffle": "uniform", **options}
    expected, concerned = firsts(loader(path, **arguments)), [19, 20, 48, 74]
    for number in concerned:
        position = expected[number][3]
        shard, stored = tmp_path / f"c/{position // SHARD}/0", np.full(16, position, "i4").tobytes()
        shard.write_bytes(shard.read_bytes().replace(stored, b"\xff" * len(stored)))
    batches = loader(path, **arguments)
    iterator = iter(batches)
    for number, positions in enumerate(expected):
        if number in concerned:
            with pytest.raises(zd.Error, match=rf"c/{positions[3] // SHARD}/0.*inner chunk {positions[3] % SHARD}\b"):
                next(iterator)
        else:
            assert firsts([next(iterator)]) == [positions]
    assert next(iterator, None) is None
