"""Selections, casts, buffers and futures."""

import array as stdlib_array
import asyncio
import gc
import itertools
import os

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, run_python, values, write
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

import zarrdirect as zd

BACK_ENDS = ["auto", "uring", "tokio-uring", "pread"]
DATA = values((9, 6, 10))
REAL = [*"?bBhHiIlLefd", ml_dtypes.bfloat16]


@pytest.fixture
def array(tmp_path, options):
    layout = {"chunks": (2, 3, 4), "shards": (4, 6, 8), "dimension_names": ["t", "y", None], "attributes": {"a": [1]}}
    return zd.open(write(tmp_path, DATA, **layout), **options)


def test_an_array_describes_itself(array):
    assert (array.shape, array.dtype, array.ndim, len(array)) == ((9, 6, 10), np.float32, 3, 9)
    assert (array.chunks, array.shards, array.dims, array.attrs) == ((2, 3, 4), (4, 6, 8), ("t", "y", None), {"a": [1]})


@pytest.mark.parametrize(
    "index",
    [
        np.s_[-1],
        np.s_[..., 3],
        np.s_[1, ..., 2:],
        np.s_[2, 3, 4],
        np.s_[()],
        np.s_[::-1, :, 7:1:-3],
        np.s_[5:2],
        np.s_[True:, :True, ::True],
        np.s_[-(10**30) : 10**30 : 10**30],
        np.s_[np.int16(3), np.array(2)],
        np.s_[:, np.arange(6) % 2 == 0],
        np.s_[[]],
        np.s_[range(1, 5)],
    ],
    ids=str,
)
def test_a_selection_means_what_it_means_in_numpy(array, index):
    assert_same(array[index].numpy(), DATA[index])


@pytest.mark.parametrize("rows", [[0, 3, 2, 4, 1], [3, 3, 0], np.array([3, 0], "u1"), [-1, 8, 0]], ids=str)
def test_an_index_list_keeps_its_order_and_repeats(array, rows):
    assert_same(array[rows].numpy(), DATA[rows])
    assert_same(array.read_batch(rows).numpy(), DATA[rows])
    assert_same(array[rows, :, rows].numpy(), DATA[rows][:, :, rows])


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (9, "index 9 is out of bounds for dimension 0 of length 9"),
        ((0, [1, -7]), "index -7 is out of bounds for dimension 1"),
        (2**70, "out of bounds"),
        ((0, 0, 0, 0), "4 indices"),
        ((..., 0, ...), "one ellipsis"),
        ([True, False], "mask has 2 values"),
        *((index, "a selection holds") for index in (1.5, "t", None, True, [[1]], slice(0.5, None))),
    ],
)
def test_a_selection_that_does_not_fit_is_an_index_error(array, index, cause):
    with pytest.raises(zd.Error, match=cause) as raised:
        array[index]
    assert isinstance(raised.value, IndexError)


@pytest.mark.parametrize(("batch", "cause"), [([], "at least one"), ([0, slice(2)], r"number 1 has \[2, 6, 10\]")])
def test_a_batch_needs_selections_of_one_shape(array, batch, cause):
    with pytest.raises(ValueError, match=cause):
        array.read_batch(batch)


@pytest.mark.parametrize(("row", "cause"), [(9, "index 9 is out of"), (2**70, "out of bounds"), (True, "holds")])
def test_a_batch_of_rows_refuses_what_one_row_does(array, row, cause):
    with pytest.raises(IndexError, match=cause):
        array.read_batch([0, row])


def test_a_batch_may_mix_the_ways_to_name_a_row(array):
    assert_same(array.read_batch([4, np.int8(-1), (2,), (0, ...)]).numpy(), DATA[[4, -1, 2, 0]])
    assert_same(array.read_batch([4]).numpy(), DATA[[4]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", [*REAL[:-1], "F", "D"])
def test_casts_follow_astype(source, tmp_path, options):
    source = np.dtype(source)
    bits = np.random.default_rng(0).integers(0, 256, 2000 * source.itemsize, dtype="u1")
    data = np.concatenate(
        [bits % 2 if source.kind == "b" else bits, np.abs(values(200, source)).astype(source).view("u1")]
    )
    data = data.view(source)
    array = zd.open(write(tmp_path, data, chunks=(1500,)), **options)
    for target in map(np.dtype, [*REAL, "F", "D"]):
        # A float that no integer holds has no defined cast, and ml_dtypes rounds wide types to bfloat16 twice.
        loose = (source.kind in "fc" and target.kind in "iu") or (
            target.name == "bfloat16" and source.char not in "?bBhHef"
        )
        part = slice(2000 if loose else 0, None)
        assert_same(array.read(part, dtype=target).numpy(), data[part].astype(target))


def test_a_type_may_be_named_as_any_framework_names_it(array):
    import jax.numpy as jnp
    import torch

    for name in ("bfloat16", torch.bfloat16, jnp.bfloat16, ml_dtypes.bfloat16):
        assert array.read(0, dtype=name).dtype == ml_dtypes.bfloat16
    assert [array.read(0, dtype=name).dtype for name in (float, "f2", np.int8)] == ["f8", "f2", "i1"]
    with pytest.raises(zd.Error, match="no tensor has the data type"):
        array.read(dtype="U3")


def test_a_read_goes_into_any_writable_buffer(array):
    import torch

    size = DATA[5].nbytes
    unaligned = memoryview(bytearray(size + 1))[1:]
    for out in (
        np.zeros((6, 10), "f4"),
        torch.zeros(6, 10),
        bytearray(size),
        stdlib_array.array("B", bytes(size)),
        unaligned,
    ):
        array.read(5, out=out, device="cpu")
        assert np.asarray(out).tobytes() == DATA[5].tobytes()
    for out in (np.zeros((2, 6, 10), ml_dtypes.bfloat16), np.zeros((2, 6, 10), "f2")):
        view = array.read_batch([4, 1], out=out, dtype=out.dtype)
        assert_same(out, DATA[[4, 1]].astype(out.dtype))
        assert np.shares_memory(view.numpy(), out)


def test_a_buffer_that_does_not_fit_is_refused_untouched(array):
    import torch

    for out, cause in [
        (np.ones((10, 6), "f4"), "shape"),
        (np.ones((6, 10), "f8"), "holds float64"),
        (np.ones((6, 10), ">f4"), "byte order"),
        (np.ones((10, 6), "f4").T, "contiguous"),
        (torch.ones(10, 6).T, "contiguous"),
        (bytearray(b"\1" * 7), "7 bytes"),
        (memoryview(b"\1" * 240), "read-only"),
        ([1], "no array"),
    ]:
        with pytest.raises(ValueError, match=cause):
            array.read(5, out=out)
        assert (np.asarray(out) == 1).all()


def test_a_submitted_read_can_be_waited_for_or_awaited(array):
    futures = [array.submit(row) for row in range(9)]
    assert_same(futures[3].result(timeout=60).numpy(), DATA[3])
    assert futures[3].done()

    async def gather():
        return await asyncio.gather(*futures, array.submit())

    assert_same(np.concatenate([tensor.numpy().ravel() for tensor in asyncio.run(gather())]), np.tile(DATA.ravel(), 2))


def test_a_held_tensor_outlives_its_handle_and_is_never_overwritten(array):
    held = [array[row].numpy() for row in range(9)]
    with array:
        for row in range(50):
            array[row % 9]
    with pytest.raises(ValueError, match="closed"):
        array[0]
    del array
    gc.collect()
    assert_same(np.stack(held), DATA)


def test_a_crop_reads_and_decodes_only_its_blosc_blocks(tmp_path):
    data = np.random.default_rng(0).integers(0, 4096, (64, 128, 128)).astype("u2")
    path = write(tmp_path, data, chunks=data.shape, compressors=BloscCodec(cname="zstd", blocksize=32768))
    array = zd.open(path, device="cpu")
    assert_same(array.read_batch([(5, slice(9)), (5, slice(60, 69))]).numpy(), [data[5, :9], data[5, 60:69]])
    stats = array.stats()
    assert (stats["bytes_decoded"], stats["bytes_delivered"], stats["chunks_cpu"]) == (32768, 2 * 9 * 256, 1)
    assert stats["bytes_read"] < 40_000


@pytest.mark.parametrize(("cache", "decodings"), [(None, 3), ("1MiB", 1)])
def test_decoded_data_is_kept_only_on_request(cache, decodings, tmp_path):

    write(tmp_path, DATA, chunks=DATA.shape)
    os.utime(tmp_path / "c/0/0/0", (0, 0))
    array = zd.open(tmp_path, cache=cache, device="cpu")
    for row in range(3):
        assert_same(array[row].numpy(), DATA[row])
    assert array.stats()["bytes_decoded"] == decodings * DATA.nbytes


@pytest.mark.parametrize(("io", "checksum"), list(itertools.product(BACK_ENDS, [False, True])))
def test_a_large_chunk_reads_by_every_back_end(io, checksum, tmp_path):
    data = np.random.default_rng(0).integers(0, 1000, (5, 1001, 1003)).astype("f4")
    write(tmp_path, data, chunks=data.shape, compressors=[BloscCodec(cname="lz4")] + [Crc32cCodec()] * checksum)
    array = zd.open(tmp_path, io=io, device="cpu", memory="1MiB")
    assert_same(array.read().numpy(), data)
    assert_same(array.read(np.s_[:, 1:, 3:], dtype="f8").numpy(), data[:, 1:, 3:].astype("f8"))


@pytest.mark.parametrize(
    "wrong",
    [
        {"device": "gpu"},
        {"decode": 1},
        {"io": "aio"},
        {"missing": ""},
        {"threads": 0},
        {"memory": "a lot"},
        {"timeout": -1},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(wrong, tmp_path):
    with pytest.raises(zd.Error, match=f"{next(iter(wrong))}|not a size") as raised:
        zd.open(write(tmp_path, DATA), **wrong)
    assert isinstance(raised.value, ValueError)


def test_a_gpu_that_is_not_there_is_an_error(array):
    with pytest.raises(zd.Error, match="cuda:99"):
        array.read(device="cuda:99")


def test_a_caller_with_a_small_stack_can_work_on_its_read(tmp_path):
    data = np.random.default_rng(0).poisson(40, (4, 256, 256)).astype("u2")
    path = write(tmp_path / "a", data, chunks=data.shape, compressors=BloscCodec(cname="zstd", blocksize=1 << 15))
    program = """
        import sys, threading, zarrdirect as zd
        array = zd.open(sys.argv[1], device="cpu", threads=1)
        threading.stack_size(256 << 10)
        threading.Thread(target=lambda: print(array.read().numpy().sum())).start()
    """
    assert int(run_python(program, path)) == data.sum()


@pytest.mark.parametrize("skipped", [0, 16])
def test_scattered_and_long_raw_rows_land_in_a_buffer_at_any_place_in_a_page(tmp_path, skipped):
    data, rng = values((300, 5000), "u4"), np.random.default_rng(0)
    array = zd.open(write(tmp_path, data, chunks=(1, 5000), shards=(150, 5000), compressors=None), device="cpu")
    memory = np.empty(data.nbytes + 8192, "u1")
    for rows, columns in (rng.permutation(300)[:130], 700), (rng.integers(0, 300, 40), 5000), ([0], 5000):
        out = np.ndarray((len(rows), columns), "u4", memory, -memory.ctypes.data % 4096 + skipped)
        array.read((rows, slice(columns)), out=out)
        assert_same(out, data[rows, :columns])


@pytest.mark.parametrize("checksum", [False, True])
def test_a_large_zstd_chunk_reads_whole_and_its_damage_is_named(tmp_path, checksum, options):
    data = np.random.default_rng(0).integers(0, 3000, (2, 700_000)).astype("f4")
    # Besides compressed blocks, these give raw and repeated ones.
    data[:, :100_000], data[:, 100_000:200_000] = (
        0,
        np.random.default_rng(1).integers(0, 1 << 32, 100_000, "u4").view("f4"),
    )
    write(tmp_path, data, chunks=(1, 700_000), compressors=ZstdCodec(checksum=checksum))
    array, file = zd.open(tmp_path, **options), tmp_path / "c/1/0"
    assert array[1].numpy().tobytes() == data[1].tobytes()
    stored = file.read_bytes()
    assert (array.stats()["bytes_decoded"], len(stored) > 1 << 20) == (data[1].nbytes, True)
    for damaged in stored[:-1], stored[: len(stored) // 2], stored + b"x":
        file.write_bytes(damaged)
        with pytest.raises(zd.Error, match="c/1/0"):
            array[1]
