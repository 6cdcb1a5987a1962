"""The loader with NumPy, PyTorch and JAX, and the dataset for a DataLoader."""

import pickle

import numpy as np
import pytest
import torch
from support import assert_same, run_python
from training import counting, loader, yearly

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
    batches = zd.Loader(
        counting(tmp_path, 4, 2), batch_size=4, dtype=torch.bfloat16, device=torch.device("cpu"), positions=True
    )
    batch, positions = next(iter(batches))
    assert torch.equal(batch, torch.arange(4, dtype=torch.bfloat16))
    assert [value.dtype for value in positions.values()] == [torch.int64, torch.int64, torch.bool]


def test_a_list_of_devices_splits_each_batch(tmp_path):
    batches = loader(counting(tmp_path, 7, 2), {"x": zd.Field()}, batch_size=6, device=["cpu"] * 3)
    assert [[part.numpy().tolist() for part in batch["x"]] for batch in batches] == [
        [[0, 1], [2, 3], [4, 5]],
        [[6], [], []],
    ]


def test_jax_gets_one_array_over_its_devices(tmp_path):
    code = """
        import sys, jax, zarrdirect as zd

        jax.config.update("jax_num_cpu_devices", 2)
        for batch in zd.Loader(sys.argv[1], batch_size=4, device=jax.devices()):
            print([shard.data.tolist() for shard in batch.addressable_shards], jax.jit(jax.numpy.sum)(batch))
    """
    assert run_python(code, counting(tmp_path, 7, 2)).splitlines() == [
        "[[0, 1], [2, 3]] 6",
        "[[4, 5, 6], [4, 5, 6]] 15",
    ]


def test_a_dataset_gives_samples_in_the_form_of_its_fields(tmp_path):
    source, data = yearly(tmp_path)
    dataset = zd.torch.Dataset(source, {"x": zd.Field(["t", "u"], offsets=[-1, 0]), "y": "t2m"}, dim="time", dtype="f8")
    both = np.stack([data["t"], data["u"]], 1).astype("f8")
    assert len(dataset) == len(list(dataset)) == 17
    assert_same(dataset[-1]["x"], both[16:18])
    batch = next(iter(torch.utils.data.DataLoader(dataset, batch_sampler=[[6, 0, 6]])))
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

    assert next(iter(torch.utils.data.DataLoader(Doubled(counting(tmp_path, 4, 2)), 4))).tolist() == [0, 2, 4, 6]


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
