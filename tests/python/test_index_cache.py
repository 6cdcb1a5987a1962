"""Which shard indexes a handle keeps, as its count of reads shows."""

import numpy as np
from support import assert_same, repeated

import zarrdirect as zd


def indexes_read_again(array, shard):
    """Reads one row of each shard twice, and gives how many indexes the second time takes."""
    firsts = np.s_[1 :: len(shard)]
    array.read(firsts)
    before = array.stats()["reads"]
    rows = array.read(firsts).numpy()
    assert_same(rows, np.tile(shard[1], (len(rows), 1)))
    return array.stats()["reads"] - before - len(rows)


def shard_of_uneven_chunks():
    random = np.random.default_rng(0)
    return random.integers(1, random.integers(2, 256, (1024, 1)), (1024, 64), "u1")


def test_the_cache_holds_indexes_of_four_times_its_size(tmp_path):
    shard = shard_of_uneven_chunks()
    # An eighth of the memory is 1 MiB, and the stored indexes take 4.
    array = zd.open(repeated(tmp_path, shard, 256), device="cpu", memory="8MiB")
    assert indexes_read_again(array, shard) == 0


def test_indexes_that_do_not_fit_are_read_again(tmp_path):
    shard = shard_of_uneven_chunks()
    # Even at two bytes a chunk, these indexes take twice the cache.
    array = zd.open(repeated(tmp_path, shard, 1024), device="cpu", memory="8MiB")
    assert indexes_read_again(array, shard) >= 400
