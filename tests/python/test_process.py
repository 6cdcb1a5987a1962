"""Fork, spawn, pickling, threads and limits."""

import numcodecs
import numpy as np
import pytest
import zarr
from support import run_python, write


@pytest.fixture
def counting(tmp_path):
    return write(tmp_path / "counting.zarr", np.arange(100), chunks=(10,), shards=(20,))


@pytest.mark.parametrize("io", ["auto", "uring", "tokio-uring", "pread"])
def test_forked_dataloader_workers_read_after_the_parent_has(io, tmp_path):
    write(tmp_path, np.arange(100), chunks=(10,), zarr_format=2, filters=[numcodecs.Adler32()])
    code = """
        import sys, torch, zarrdirect as zd

        class Samples(torch.utils.data.Dataset):
            array = zd.open(sys.argv[1], io=sys.argv[2], device="cpu")
            def __len__(self): return len(self.array)
            def __getitem__(self, index): return torch.from_dlpack(self.array[index])

        Samples()[0]
        loader = torch.utils.data.DataLoader(Samples(), 8, num_workers=2, multiprocessing_context="fork")
        print([torch.cat(list(loader)).tolist() == list(range(100)) for epoch in range(2)])
    """
    assert run_python(code, tmp_path, io) == "[True, True]"


def test_a_handle_pickles_to_a_spawned_child_in_another_folder(counting):
    zarr.create_group(counting.parent)
    code = """
        import multiprocessing, operator, os, zarrdirect as zd

        group = zd.open(".", device="cpu")
        os.chdir("/")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            array = pool.apply(operator.getitem, (group, "counting.zarr"))
            print(pool.apply(operator.getitem, (array, ...)).numpy().tolist() == list(range(100)))
            try:
                pool.apply(operator.getitem, (array, 100))
            except zd.Error as error:
                print(isinstance(error, IndexError), error.key)
    """
    assert run_python(code, cwd=counting.parent).split() == ["True", "True", "counting.zarr"]


def test_memory_threads_and_descriptors_level_off(tmp_path):
    write(tmp_path, np.arange(500_000), chunks=(10_000,))
    code = """
        import os, sys, zarrdirect as zd

        def usage(arrays):
            for _ in range(arrays):
                zd.open(sys.argv[1], device="cpu").read()
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), *(len(os.listdir(f"/proc/self/{x}")) for x in ("task", "fd"))

        print(*(after - before for before, after in zip(usage(50), usage(200))))
    """
    memory, threads, descriptors = map(int, run_python(code, tmp_path).split())
    # The 200 reads give 800 MB. The ring, with its two descriptors, and blocking threads start when they are needed.
    assert (memory < 20e6, threads <= 32, descriptors <= 2) == (True, True, True)


def test_more_shards_than_descriptors_read_in_one_batch(tmp_path):
    write(tmp_path, np.arange(4), chunks=(1,), shards=(2,), fill_value=-1).joinpath("c/1").unlink()
    zarr.open_array(tmp_path).resize((4000,))
    for shard in range(1, 2000):
        (tmp_path / f"c/{shard}").write_bytes((tmp_path / "c/0").read_bytes())
    code = """
        import resource, sys, numpy as np, zarrdirect as zd

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        rows = np.random.default_rng(0).permutation(4000)
        for io in ("auto", "uring", "tokio-uring", "pread"):
            print((zd.open(sys.argv[1], io=io).read_batch(rows).numpy() == rows % 2).all())
    """
    assert run_python(code, tmp_path).split() == ["True"] * 4
