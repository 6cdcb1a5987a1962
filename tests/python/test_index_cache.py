"""Which shard indexes a handle keeps, as its count of reads shows."""

import numpy as np
import pytest
from support import assert_same, repeated, skip_unless_read_without_waiting

import zarrdirect as zd


def indexes_read_again(array, shard):
    """Reads one row of each shard twice, and gives how many indexes the second time takes."""
    firsts = np.s_[1 :: len(shard)]
    array.read(firsts)
    before = array.stats()["reads"]
    rows = array.read(firsts).numpy()
    assert_same(rows, np.tile(shard[1], (len(rows), 1)))
    return array.stats()["reads"] - before - len(rows)


@pytest.mark.parametrize(("taken", "reads"), [(np.s_[:], 2), (np.s_[::2], 1), (np.s_[:100], 1)], ids=str)
def test_a_scan_leaves_indexes_out_of_the_cache_and_a_lesser_read_does_not(tmp_path, taken, reads):
    array = zd.open(repeated(tmp_path, np.ones((100, 1), "u1"), 400, compressors=None), device="cpu")
    array.read(taken)
    before = array.stats()["reads"]
    assert array[3].numpy() == 1
    assert array.stats()["reads"] - before == reads


def test_the_cache_holds_indexes_that_fit(tmp_path):
    random = np.random.default_rng(0)
    shard = random.integers(1, random.integers(2, 256, (1024, 1)), (1024, 64), "u1")
    # An eighth of the memory is 1 MiB, and the indexes take half of that.
    array = zd.open(repeated(tmp_path, shard, 32), device="cpu", memory="8MiB")
    assert indexes_read_again(array, shard) == 0


@pytest.mark.parametrize(("io", "most_are_kept"), [("auto", False), ("pread", True)])
def test_many_tiny_indexes_are_kept_only_if_they_had_to_be_waited_for(tmp_path, io, most_are_kept):
    shard = np.arange(1, 41, dtype="u1").reshape(10, 4)
    array = zd.open(repeated(tmp_path, shard, 1000), device="cpu", memory="8MiB", io=io)
    if io == "auto":
        skip_unless_read_without_waiting(tmp_path / "c/0/0")
    assert indexes_read_again(array, shard) in ([0] if most_are_kept else range(900, 1000))
