"""The loader with NumPy, PyTorch and JAX, and the dataset for a DataLoader."""

import copy
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, run_python, write
from torch.utils.data import DataLoader
from training import counting, flat, loader, yearly
from wrapped import Wrapped

import zarrdirect as zd


def test_the_framework_is_the_first_that_the_program_has_imported(tmp_path):
    code = """
        import sys, zarrdirect as zd

        def show():
            print(type(next(iter(zd.Loader(sys.argv[1])))).__name__, "torch" in sys.modules)

        show()
        import numpy; show()
        import jax; show()
        zd.torch.Dataset; show()
    """
    lines = run_python(code, counting(tmp_path, 4, 2)).splitlines()
    assert lines == ["Tensor False", "ndarray False", "ArrayImpl False", "Tensor True"]


def test_pytorch_gets_its_own_types(tmp_path):
    field = zd.Field(dtype=torch.bfloat16)
    batches = zd.Loader(counting(tmp_path, 4, 2), field, batch_size=4, device=torch.device("cpu:0"), positions=True)
    batch, positions = next(iter(batches))
    assert torch.equal(batch, torch.arange(4, dtype=torch.bfloat16))
    assert [value.dtype for value in positions.values()] == [torch.int64, torch.int64, torch.bool]


def test_a_list_of_devices_splits_each_batch(tmp_path):
    batches = loader(counting(tmp_path, 7, 2), {"x": zd.Field()}, batch_size=6, device=["cpu"] * 3)
    assert [[part.numpy().tolist() for part in batch["x"]] for batch in batches] == [
        [[0, 1], [2, 3], [4, 5]],
        [[6], [], []],
    ]


def test_a_dataset_gives_samples_in_the_form_of_its_fields(tmp_path):
    source, data = yearly(tmp_path)
    dataset = zd.torch.Dataset(source, {"x": zd.Field(["t", "u"], offsets=[-1, 0]), "y": "t2m"}, dim="time", dtype="f8")
    both = np.stack([data["t"], data["u"]], 1).astype("f8")
    assert len(dataset) == len(list(dataset)) == 17
    assert_same(dataset[-1]["x"], both[16:18])
    batch = next(iter(DataLoader(dataset, batch_sampler=[[6, 0, 6]])))
    assert_same(batch["x"], both[[[6, 7], [0, 1], [6, 7]]])
    assert_same(batch["y"], data["t2m"][[7, 1, 7]].astype("f8"))
    with pytest.raises(IndexError, match="index 17 is out of bounds for 17 samples"):
        dataset[17]


def test_a_dataset_decodes_a_chunk_once_for_a_batch(tmp_path):
    handle = zd.open(counting(tmp_path, 20, 10))
    assert torch.stack(zd.torch.Dataset(handle).__getitems__([3, 11, 4, 0])).tolist() == [3, 11, 4, 0]
    assert handle.stats()["chunks_cpu"] == 2


def test_a_subclass_sees_each_sample(tmp_path):
    class Doubled(zd.torch.Dataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)

    assert next(iter(DataLoader(Doubled(counting(tmp_path, 4, 2)), 4))).tolist() == [0, 2, 4, 6]


def test_a_pickled_dataset_keeps_the_stores_that_its_glob_matched(tmp_path):
    counting(tmp_path / "2020.zarr", 4, 2)
    pickles = [pickle.dumps(make(tmp_path / "*.zarr")) for make in (zd.torch.Dataset, zd.Loader)]
    counting(tmp_path / "2019.zarr", 3, 2)
    assert [len(pickle.loads(pickled)) for pickled in pickles] == [4, 4]


def test_workers_read_every_sample_after_the_parent_has_read(tmp_path, options):
    counting(tmp_path / "counting.zarr", 100, 10, shards=(20,))
    code = """
        import os, sys, torch, zarrdirect as zd

        zd.open("counting.zarr", device=sys.argv[1])[0]
        dataset = zd.torch.Dataset("counting.zarr")
        dataset[0]
        os.chdir("/")
        for context, workers in ("fork", 2), ("spawn", 1):
            keep = context == "spawn"
            batches = torch.utils.data.DataLoader(
                dataset, 8, num_workers=workers, multiprocessing_context=context, persistent_workers=keep
            )
            print(*(torch.cat(list(batches)).tolist() == list(range(100)) for epoch in range(2)))
    """
    assert run_python(code, options["device"], cwd=tmp_path).split() == ["True"] * 4


@pytest.fixture
def crops(tmp_path):
    """A dataset whose samples are the origins of their crops."""
    return zd.torch.Dataset(write(tmp_path, np.tile(np.arange(5000), (6, 1))), crop={1: 1})


def origins(batches):
    return torch.cat(list(batches)).ravel().tolist()


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_datasets_crops_follow_pytorchs_seed(crops, workers):
    def epochs(seed):
        torch.manual_seed(seed)
        batches = DataLoader(crops, batch_sampler=[[0, 1, 0], [0, 1, 0]], **workers)
        return origins(batches) + origins(batches)

    drawn = epochs(1)
    assert len(set(drawn)) == 12, "in each epoch, batch and repeat"
    assert epochs(1) == drawn != epochs(2)


def test_a_dataset_without_random_crops_draws_nothing(tmp_path):
    before = torch.get_rng_state()
    for options in {}, {"crop": {1: 2}, "stride": 2}:
        zd.torch.Dataset(counting(tmp_path, 4, 2, width=4), **options)[1]
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_persistent_workers_follow_a_datasets_epoch(crops, tmp_path, context):
    batches = DataLoader(crops, 3, num_workers=1, persistent_workers=True, multiprocessing_context=context)
    origins(batches)
    same = zd.Loader(tmp_path, crop={1: 1}, framework="torch", device="cpu")
    for epoch in range(3):
        crops.set_epoch(epoch)
        assert origins(batches) == origins(DataLoader(crops)) == origins(same)


def test_copies_and_ranks_have_their_own_epoch(crops):
    crops.set_epoch(1)
    expected = origins(DataLoader(crops))
    for other in copy.deepcopy(crops), pickle.loads(pickle.dumps(crops)):
        assert origins(DataLoader(other)) == expected
        other.set_epoch(2)
    rank = multiprocessing.get_context("fork").Process(target=crops.set_epoch, args=(3,))
    rank.start()
    rank.join()
    assert (rank.exitcode, origins(DataLoader(crops))) == (0, expected)


def test_an_iterable_dataset_gives_a_loaders_samples_in_their_form(tmp_path):
    path = counting(tmp_path, 7, 2)
    dataset = zd.torch.IterableDataset(
        path, (zd.Field(), zd.Field(offsets=[0])), shuffle=True, positions=True, batch_size=3
    )
    same = loader(path, shuffle=True)
    for _ in range(2):
        samples = [(x.item(), y.tolist(), positions["index"].item()) for x, y, positions in dataset]
        assert samples == [(number, [number], number) for number in flat(same)]
    assert len(dataset) == 7


def test_a_loader_in_workers_is_right_or_refused(tmp_path):
    path = counting(tmp_path, 10, 2)

    def make(**options):
        return zd.Loader(path, shuffle=True, framework="torch", device="cpu", **options)

    def epoch(source, workers):
        return origins(DataLoader(Wrapped(source), batch_size=None, num_workers=workers))

    for source in make, make(), lambda: make(rank=0, world_size=1), make(rank=0, world_size=2):
        with pytest.raises(zd.Error, match=r"each of 2 DataLoader workers .* num_workers=0"):
            epoch(source, 2)
    divided = epoch(lambda: make(rank=torch.utils.data.get_worker_info().id, world_size=2), 2)
    assert sorted(divided) == list(range(10))

    copied, same = make(), make()
    with pytest.raises(zd.Error, match=r"would repeat its order .* set_epoch"):
        epoch(copied, 1)
    for number in range(2):
        copied.set_epoch(number)
        assert epoch(copied, 1) == origins(same)
