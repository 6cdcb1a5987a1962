"""Which sample comes when: shuffles, epochs, ranks and resuming."""

import itertools
import json
import pickle

import numpy as np
import pytest
import zarr
from conftest import ROOT
from support import run_python
from training import counting, firsts, flat, loader, whole

import zarrdirect as zd
from zarrdirect import Field

SHUFFLES = [
    {"shuffle": False},
    {"shuffle": "uniform"},
    {"shuffle": "chunks", "shuffle_buffer": "8kB"},
]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """203 samples of 16 bytes in chunks of 10."""
    return counting(tmp_path_factory.mktemp("rows"), 203, 10, width=4)


@pytest.mark.parametrize("shuffle", [True, "uniform", "chunks"])
def test_each_pass_has_a_new_order_and_a_seed_repeats_them(rows, shuffle, options):
    def passes(seed):
        batches = loader(rows, shuffle=shuffle, seed=seed, batch_size=64, **options)
        return [flat(batches) for _ in range(3)]

    orders = passes(1)
    assert all(sorted(order) == list(range(203)) for order in orders)
    assert len({tuple(order) for order in orders + passes(2)}) == 6
    assert passes(1) == orders


@pytest.mark.parametrize("order", SHUFFLES[1:], ids=str)
def test_the_order_does_not_depend_on_threads_memory_or_the_device(rows, order, options):
    expected = firsts(loader(rows, batch_size=16, device="cpu", **order))
    assert firsts(loader(rows, batch_size=16, threads=1, memory="4KiB", **order, **options)) == expected
    assert firsts(loader(rows, batch_size=16, threads=5, cache="1MB", **order, **options)) == expected


def test_true_is_uniform_unless_that_would_waste_decoding(tmp_path):
    def chosen(chunk, fields=None, **options):
        zarr.create_array(tmp_path, shape=(1000, 250), chunks=(chunk, 250), dtype="i4", overwrite=True)
        return loader(tmp_path, fields, shuffle=True, **options).stats()["shuffle"]

    assert chosen(20) == chosen(20, shuffle_buffer="1.1MB") == "uniform"
    assert chosen(20, shuffle_buffer="0.5MB") == "chunks"
    assert chosen(20, shuffle_buffer="0.5MB", indices=range(300)) == "uniform"
    window = Field(offsets=[-1, 0, 1])
    assert chosen(1, shuffle_buffer="0.1MB") == chosen(1, window) == "uniform"
    assert chosen(1, window, shuffle_buffer="0.1MB") == "chunks"
    assert chosen(1, window, shuffle_buffer="0.1MB", indices=range(1, 999, 3)) == "uniform", "no step is shared"
    assert chosen(1, window, shuffle_buffer="5kB") == "uniform", "no run would be longer than a sample"


@pytest.mark.parametrize("order", SHUFFLES, ids=str)
@pytest.mark.parametrize(("samples", "batch_size", "world_size"), [(10, 2, 3), (3, 1, 7), (3, 2, 7), (203, 50, 4)])
def test_ranks_stay_in_step_with_the_least_padding(rows, samples, batch_size, world_size, order, options):
    def ranks(**more):
        arguments = {"indices": range(samples), "batch_size": batch_size, "world_size": world_size, "positions": True}
        loaders = [
            loader(rows, {"x": Field()}, rank=rank, **arguments, **order, **more, **options)
            for rank in range(world_size)
        ]
        passes = [list(each) for each in loaders]
        assert [len(each) for each in loaders] == [len(batches) for batches in passes]
        return [len(batches) for batches in passes], [batch for batches in passes for batch in batches]

    lengths, batches = ranks()
    padding, positions = whole(batches, "padding"), whole(batches, "x")[:, 0]
    assert len(set(lengths)) == 1
    assert sorted(positions[~padding]) == list(range(samples))
    assert padding.sum() == -samples % world_size
    assert positions.tolist() == whole(batches, "index").tolist()

    assert sorted(whole(ranks(pad=False)[1], "index")) == list(range(samples))

    lengths, batches = ranks(drop_last=True)
    assert set(lengths) == {samples // world_size // batch_size}
    assert len({position for batch in batches for position in batch["index"].numpy()}) == sum(lengths) * batch_size


@pytest.mark.parametrize("order", [*SHUFFLES, {"samples_per_epoch": 100}], ids=str)
def test_any_ranks_state_resumes_every_rank_on_the_same_batches(rows, order, options):
    def make(rank):
        return loader(rows, batch_size=16, rank=rank, world_size=2, crop={1: 2}, **order, **options)

    first, second = make(0), make(1)
    for each in first, second:
        each.set_epoch(3)
    passes = iter(first), iter(second)
    for _ in range(3):
        next(passes[0]), next(passes[1])
    state = json.loads(json.dumps(first.state_dict()))
    assert state == second.state_dict()

    resumed = make(1)
    resumed.load_state_dict(state)
    resumed.set_epoch(3)
    assert firsts(resumed) == firsts(passes[1])
    assert firsts(resumed) == firsts(second)
    assert resumed.epoch == 5


@pytest.mark.parametrize("order", SHUFFLES, ids=str)
def test_each_unseen_sample_comes_once_however_often_the_ranks_change(rows, order):
    seen, state = [], None
    for world_size, batch_size, steps in [(4, 3, 5), (3, 7, 2), (3, 2, 4), (5, 4, None)]:
        for rank in range(world_size):
            batches = loader(rows, batch_size=batch_size, rank=rank, world_size=world_size, pad=False, **order)
            if state:
                batches.load_state_dict(state)
            seen += flat(itertools.islice(batches, steps))
        state = batches.state_dict()
    assert sorted(seen) == list(range(203))


def test_epochs_follow_the_passes(rows):
    def make():
        return loader(rows, batch_size=100, shuffle=True)

    fresh, batches = make(), make()
    epochs = [firsts(fresh) for _ in range(4)]
    next(iter(batches))
    assert firsts(batches) == epochs[1], "a pass that was left ends its epoch"
    batches.set_epoch(1)
    assert firsts(batches) == epochs[1], "an epoch that has ended can be had again"
    next(iter(batches))
    batches.set_epoch(2)
    assert firsts(batches) == epochs[2][1:], "the current epoch keeps its position"

    after_the_loop, at_the_last_batch = make(), make()
    after_the_loop.load_state_dict(batches.state_dict())
    assert firsts(after_the_loop) == epochs[3]
    list(itertools.islice(batches, 3))
    at_the_last_batch.load_state_dict(batches.state_dict())
    assert (firsts(at_the_last_batch), at_the_last_batch.epoch) == ([], 4)


def test_two_passes_at_once_are_each_whole(rows):
    batches, fresh = (loader(rows, batch_size=20, **SHUFFLES[2]) for _ in range(2))
    first, second = zip(*zip(batches, batches, strict=True), strict=True)
    assert [firsts(first), firsts(second)] == [firsts(fresh), firsts(fresh)]


def test_resuming_does_not_replay_the_epoch(tmp_path):
    handle = zd.open(counting(tmp_path, 400, 1), device="cpu")
    batches = loader(tmp_path, batch_size=10, shuffle="uniform", shuffle_buffer=0)
    list(itertools.islice(batches, 38))
    resumed = loader(handle, batch_size=10, shuffle="uniform", shuffle_buffer=0)
    resumed.load_state_dict(batches.state_dict())
    assert len(flat(resumed)) == 20
    assert handle.stats()["chunks_cpu"] <= 20 + 20, "the rest, and two batches of the next epoch"


@pytest.mark.parametrize("order", [*SHUFFLES, {"shuffle": True}], ids=str)
@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize("step", [1, 2])
def test_a_trillion_samples_cost_nothing_to_start_or_resume(tmp_path, step, chunk, order):
    zarr.create_array(tmp_path, shape=(10**12,), chunks=(chunk,), dtype="u1", fill_value=7)
    arguments = {"batch_size": 4, "positions": True, "exclude": [5, 10**9], "indices": range(1, 10**12, step), **order}
    batches = loader(tmp_path, rank=1, world_size=8, **arguments)
    next(iter(batches))
    state = batches.state_dict()
    state["stages"][0]["taken"] = 10**10
    resumed = loader(tmp_path, rank=2, world_size=3, **arguments)
    resumed.load_state_dict(state)
    assert next(iter(resumed))[0].numpy().tolist() == [7] * 4
    assert len(json.dumps(resumed.state_dict())) < 400


def test_a_stored_state_of_version_1_resumes_on_the_same_order(rows):
    for case in json.loads((ROOT / "tests/data/loader-states-1.json").read_text()):
        batches = loader(rows, batch_size=5, rank=1, world_size=3, positions=True, crop={1: 2}, **case["arguments"])
        batches.load_state_dict(case["state"])
        _, positions = next(iter(batches))
        assert {name: positions[name].numpy().tolist() for name in ("index", "origin")} == case["next"]


def test_a_state_keeps_its_order_under_another_buffer(rows):
    small, large = (loader(rows, batch_size=8, shuffle=True, shuffle_buffer=size) for size in ("8kB", "1GB"))
    rest = iter(small)
    next(rest)
    large.load_state_dict(small.state_dict())
    assert firsts(large) == firsts(rest)


@pytest.mark.parametrize(
    ("arguments", "change", "message"),
    [
        ({"seed": 1}, {}, "its seed is 0, and this one's is 1"),
        ({"indices": range(50)}, {}, "it has 100 samples, and this one has 50"),
        ({"indices": range(1, 101)}, {}, "positions that `sel`, `indices` and `exclude` leave"),
        ({"shuffle": False}, {}, "only one of the two has `shuffle` on"),
        ({}, {"version": 3, "stages": None}, "version 3"),
        ({}, {"epoch": -1}, "not a loader's state"),
        ({}, {"epoch": object()}, "not a loader's state"),
        ({}, {"stages": []}, "damaged"),
        ({}, {"stages": [{"world_size": 0, "taken": 1}]}, "damaged"),
        ({}, {"order": {"chunks": {"runs": {"cells": [[0, 0]]}, "window": 2}}}, "damaged"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused_and_changes_nothing(rows, arguments, change, message):
    same = {"shuffle": True, "indices": range(100)}
    batches = loader(rows, **same | arguments)
    before = batches.state_dict()
    with pytest.raises(zd.Error, match=message):
        batches.load_state_dict(loader(rows, **same).state_dict() | change)
    assert batches.state_dict() == before


@pytest.mark.parametrize("order", [{}, {"shuffle": "chunks", "shuffle_buffer": "4kB"}], ids=str)
def test_draws_follow_their_weights(tmp_path, order):
    weights = np.tile([0, 1, 3], 8) * np.repeat([1, 2], 12)
    batches = loader(counting(tmp_path, 24, 2), weights=weights, samples_per_epoch=12_000, batch_size=500, **order)
    counts = np.bincount(flat(batches), minlength=24)
    assert counts.sum() == 12_000
    assert not counts[weights == 0].any()
    np.testing.assert_allclose(counts, 12_000 * weights / weights.sum(), rtol=0.3)


@pytest.mark.parametrize("order", [{}, {"shuffle": "chunks", "shuffle_buffer": "40kB"}], ids=str)
@pytest.mark.parametrize("stride", [None, 10])
def test_a_weight_is_a_sources_share_however_many_boxes_it_has(tmp_path, stride, order):
    paths = [counting(tmp_path / str(length), length, 20) for length in (20, 400, 95)]
    arguments = {"dim": None, "crop": {0: 10}, "stride": stride, "samples_per_epoch": 8000, "batch_size": 8000}
    _, positions = next(iter(loader(paths, weights=[2, 1, 1], positions=True, **arguments, **order)))
    np.testing.assert_allclose(np.bincount(positions["index"].numpy()) / 8000, [0.5, 0.25, 0.25], atol=0.06)


def test_weights_go_with_the_indices_or_the_positions(tmp_path):
    path, pairs = counting(tmp_path, 6, 2), Field(offsets=[0, 1])
    assert flat(loader(path, indices=[4, 0, 2], weights=[1, 0, 0])) == [4] * 3
    assert flat(loader(path, indices=[4, 0, 2], weights=[0, 9, 1, 9, 0, 9])) == [2] * 3
    assert flat(loader(path, pairs, weights=[0, 0, 0, 1, 0, 9])) == [3] * 5


def test_a_loader_pickles_with_its_position(rows, options):
    batches = loader(rows, Field(offsets=iter([0, 1])), batch_size=50, shuffle=True, exclude=iter([3]), **options)
    rest = iter(batches)
    next(rest)
    assert firsts(pickle.loads(pickle.dumps(batches))) == firsts(rest)


@pytest.mark.parametrize(
    "names",
    [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")],
)
def test_ranks_come_from_the_launcher_unless_they_are_given(rows, names, monkeypatch):
    expected = flat(loader(rows, batch_size=99, rank=2, world_size=3))
    monkeypatch.setenv(names[0], "2")
    monkeypatch.setenv(names[1], "3")
    assert flat(loader(rows, batch_size=99)) == expected
    assert len(loader(rows, rank=0, world_size=1)) == len(loader(rows, world_size=1)) == 203


def test_ranks_follow_a_process_group_that_is_made_after_the_loader(rows):
    code = """
        import sys, torch, zarrdirect as zd
        from torch.testing._internal.distributed.fake_pg import FakeStore

        loader, alone = zd.Loader(sys.argv[1], batch_size=99), zd.Loader(sys.argv[1], rank=0, world_size=1)
        torch.distributed.init_process_group("fake", rank=1, world_size=3, store=FakeStore())
        print(len(loader), len(alone), next(iter(loader))[0, 0])
    """
    assert run_python(code, rows) == "1 203 tensor(68, dtype=torch.int32)"
