"""Reads of any size go in waves, within the memory budget and without disturbing the rest of the process."""

import json
from concurrent.futures import ThreadPoolExecutor

import cuda_sim
import numpy as np
import pytest
import tensorstore as ts
from consumer import Imported, Stream, set_device
from rig import counting, in_new_process, open_gpu, setting, simulated
from support import assert_same, skip_unless_read_without_waiting, values, write
from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

import zarrdirect as zd

COMPRESSORS = {"none": [], "blosc": [BloscCodec(cname="lz4")], "zstd": [ZstdCodec(), Crc32cCodec()]}


@pytest.mark.parametrize("io", ["auto", "cufile"])
@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_read_larger_than_the_budget_is_split_and_stays_within_it(codec, io, tmp_path):
    data = np.repeat(values((96, 1024), "f8"), 16, axis=1)
    np.save(tmp_path / "expected.npy", data)
    write(tmp_path / "a", data, chunks=(1, 16_384), shards=(32, 16_384), compressors=COMPRESSORS[codec])
    code = """
        import json
        with zd.open(sys.argv[1], device="cuda:0", decode="gpu") as start:
            start[0, 0]
        cuda_sim.reset()
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu", io=sys.argv[3], memory="4MiB")
        tensor = array.read()
        print(json.dumps({**cuda_sim.report(), **array.stats()}))
        assert np.array_equal(tensor.numpy(), np.load(sys.argv[2]))
    """
    counts = json.loads(in_new_process(code, tmp_path / "a", tmp_path / "expected.npy", io))
    assert counts["chunks_gpu"] == 96 and counts["waves"] > 10
    assert 2 << 20 < counts["peak_device_bytes"] - data.nbytes <= 4 << 20
    assert counts["peak_pinned_bytes"] <= 4 << 20


@pytest.mark.parametrize(("codec", "rows"), [("blosc", 50), ("zstd", 3)])
def test_a_chunk_that_needs_more_than_the_budget_reads(codec, rows, tmp_path):
    data = np.repeat(values((rows, 500), "f8"), 1000, axis=1)
    array = open_gpu(write(tmp_path, data, chunks=data.shape, compressors=COMPRESSORS[codec]), memory="64MiB")
    assert_same(array[:, ::999].numpy(), data[:, ::999])
    assert array.stats()["chunks_gpu"] == 1 and array.stats()["bytes_decoded"] == data.nbytes


def test_tens_of_thousands_of_small_chunks_read(tmp_path):
    data = values((20_000, 24))
    inner = [{"name": "bytes"}, {"name": "zstd"}, {"name": "crc32c"}]
    metadata = {
        "shape": data.shape,
        "data_type": "float32",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [10_000, 24]}},
        "codecs": [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1, 24], "codecs": inner}}],
    }
    stored = ts.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/", "metadata": metadata}, create=True).result()
    stored[...] = data
    array = open_gpu(tmp_path)
    assert_same(array[::-1].numpy(), data[::-1])
    assert array.stats()["chunks_gpu"] == 20_000 and array.stats()["waves"] <= 2


@pytest.mark.parametrize("decode", ["gpu", "cpu"])
@pytest.mark.parametrize("codec", ["none", "blosc"])
def test_scattered_rows_of_a_shard_are_read_in_batches(codec, decode, tmp_path):
    data = values((3000, 1024))
    write(tmp_path, data, chunks=(1, 1024), shards=(1500, 1024), compressors=COMPRESSORS[codec])
    rows = np.random.default_rng(0).permutation(3000)[:150].tolist()
    # A decoder's first use runs a self-check, whose reads would be traced too.
    open_gpu(tmp_path, decode=decode)[0]
    array = open_gpu(tmp_path, decode=decode)
    with zd.trace(tmp_path.with_suffix(".json")):
        assert_same(array.read_batch(rows).numpy(), data[rows])
    events = json.loads(tmp_path.with_suffix(".json").read_text())["traceEvents"]
    assert array.stats()["reads"] > 50
    skip_unless_read_without_waiting(tmp_path / "c/0/0")
    assert sum(event["name"] == "read" for event in events) < 15


def test_a_long_chunk_is_read_in_parts(tmp_path):
    data = values((1, 2_000_000))
    array = open_gpu(write(tmp_path, data, chunks=data.shape, compressors=[Crc32cCodec()]))
    assert_same(array[:, ::1001].numpy(), data[:, ::1001])
    assert array.stats()["reads"] == 4


@simulated
@pytest.mark.parametrize(("codec", "launches"), [("none", 1), ("blosc", 2), ("zstd", 7)])
def test_the_launches_and_copies_of_a_wave_do_not_grow_with_its_chunks(codec, launches, tmp_path):
    array = open_gpu(write(tmp_path, values((200, 500)), chunks=(1, 500), compressors=COMPRESSORS[codec]))
    array[0]
    for chunks in (2, 200):
        with counting() as counts:
            array[:chunks]
        assert (counts["launches"], counts["calls.cuMemcpyHtoDAsync_v2"]) == (launches, 2)


@simulated
@pytest.mark.parametrize("io", ["auto", "cufile"])
def test_once_warm_nothing_is_allocated_and_the_context_is_never_synchronised(io, tmp_path):
    array = open_gpu(write(tmp_path, values((64, 200)), chunks=(1, 200)), io=io)
    set_device(0)
    stream, rng = Stream(), np.random.default_rng(0)

    def step():
        batch = Imported(array.read_batch(rng.permutation(64)[:8].tolist()), stream=stream.cuda_stream)
        stream.fill(batch.address, 64, 0)
        batch.release()

    # A few batches are in use at once: one being read, and those whose consumer is not done.
    held = [array[:8] for _ in range(24)]
    del held
    step()
    with counting() as counts, setting("foreign_stream"):
        for _ in range(100):
            step()
    waits = ["context_synchronizations", "host_synchronizations", "pageable_copies"]
    assert {name: counts[name] for name in ["device_allocations", "pinned_allocations", *waits] if counts[name]} == {}


@simulated
def test_a_read_leaves_another_threads_graph_capture_alone(tmp_path):
    data = np.repeat(values((40, 100)), 30, axis=1)
    array = open_gpu(write(tmp_path, data, chunks=(1, 3000)), io="cufile", memory="3MiB")
    with open_gpu(tmp_path) as other:
        other[0]
    with counting() as counts, setting("capture"):
        assert_same(array.read().numpy(), data)
    assert counts["device_allocations"] > 0


@simulated
def test_reads_to_the_cpu_and_to_a_gpu_share_one_budget(tmp_path):
    data = values((12, 100_000))
    array = open_gpu(write(tmp_path, data, chunks=(1, 100_000), compressors=[Crc32cCodec()]), memory="3MiB")
    array[0]
    with setting("hang"):
        # Its waves hold the whole budget until the GPU moves. The CPU's read must not wait for that.
        stuck = array.submit()
        assert_same(array.read(device="cpu").numpy(), data)
    reads = [stuck, *(array.submit(device=device) for device in ["cpu", "cuda:0"] * 2)]
    for read in reads:
        assert_same(read.result().numpy(), data)


def test_a_full_device_shrinks_the_waves_before_it_is_an_error(tmp_path):
    np.save(tmp_path / "expected.npy", data := values((40, 25_000)))
    write(tmp_path / "a", data, chunks=(1, 25_000), compressors=COMPRESSORS["blosc"])
    code = """
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu")
        array[0], array[:8]
        held = [array.read()]
        assert np.array_equal(held[0].numpy(), np.load(sys.argv[2])) and array.stats()["waves"] > 4
        try:
            held.append(array.read())
        except MemoryError as error:
            print(isinstance(error, zd.Error), "cuda:0" in str(error))
        held.clear()
        assert np.array_equal(array.read().numpy(), np.load(sys.argv[2]))
    """
    assert in_new_process(code, tmp_path / "a", tmp_path / "expected.npy", CUDA_SIM="memory=7000000") == "True True"


def test_reads_take_turns_on_a_full_device_and_the_cpu_decodes_what_has_no_room(tmp_path):
    np.save(tmp_path / "expected.npy", data := np.repeat(values((8, 50)), 1000, axis=1))
    write(tmp_path / "rows", data, chunks=(1, 50_000))
    write(tmp_path / "whole", data, chunks=data.shape)
    code = """
        expected = np.load(sys.argv[1] + "/expected.npy")
        rows, whole = (zd.open(f"{sys.argv[1]}/{name}", device="cuda:0", decode="gpu") for name in ("rows", "whole"))
        with zd.open(sys.argv[1] + "/rows", device="cuda:0", decode="gpu") as first:
            first[0]
        # One row's scratch takes 2 MB, and that of the whole 16.
        cuda_sim.set("memory", cuda_sim.get("live_device_bytes") + 5_000_000)
        reads = [rows.submit((row, slice(None, None, 100))) for row in range(8)]
        assert np.array_equal([read.result().numpy() for read in reads], expected[:, ::100])
        rows.close()
        assert np.array_equal(whole[:, ::100].numpy(), expected[:, ::100])
        print(whole.stats()["gpu_route"])
    """
    assert in_new_process(code, tmp_path).startswith("CPU: the device has no room")


def read_rows_with_room_for_one(folder, name, value, seconds, timeout):
    """Reads six rows at once, with a setting of the simulator that lasts `seconds`, and returns how the reads ended."""
    np.save(folder / "expected.npy", data := values((6, 50_000)))
    write(folder / "rows", data, chunks=(1, 50_000), compressors=None)
    code = f"""
        import threading
        from concurrent.futures import ThreadPoolExecutor
        with zd.open(sys.argv[1] + "/rows", device="cuda:0") as first:
            first[0]
        rows = zd.open(sys.argv[1] + "/rows", device="cuda:0", timeout={timeout})
        cuda_sim.set("memory", cuda_sim.get("live_device_bytes") + 400_000)
        cuda_sim.set("{name}", {value})
        timer = threading.Timer({seconds}, cuda_sim.set, ("{name}", 0))
        timer.daemon = True
        timer.start()
        with ThreadPoolExecutor(6) as threads:
            reads = [threads.submit(rows.read, (row, slice(None, None, 1000))) for row in range(6)]
        cuda_sim.set("{name}", 0)
        for read, expected in zip(reads, np.load(sys.argv[1] + "/expected.npy")[:, ::1000]):
            error = read.exception()
            print(type(error).__name__ if error else np.array_equal(read.result().numpy(), expected))
    """
    return in_new_process(code, folder).split()


@pytest.mark.parametrize(("name", "value"), [("allocation_delay", 100), ("hang", 1)], ids=["allocating", "computing"])
def test_on_a_full_device_a_read_waits_while_another_is_slow(tmp_path, name, value):
    assert read_rows_with_room_for_one(tmp_path, name, value, seconds=1.5, timeout=60) == ["True"] * 6


def test_on_a_full_device_a_read_stops_waiting_for_one_that_is_stuck(tmp_path):
    outcomes = read_rows_with_room_for_one(tmp_path, "hang", 1, seconds=50, timeout=1)
    assert set(outcomes) == {"OutOfMemoryError", "StalledError"}


def test_hundreds_of_first_reads_wait_for_one_self_check(tmp_path):
    code = """
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu")
        reads = [array.submit() for _ in range(600)]
        print(sum(read.result().numpy().sum() for read in reads))
    """
    assert in_new_process(code, write(tmp_path, np.ones(2, "i4"))) == "1200"


def test_many_reads_at_once_share_a_small_budget_and_few_descriptors(tmp_path):
    np.save(tmp_path / "expected.npy", data := values((150, 3000)))
    write(tmp_path / "a", data, chunks=(1, 3000), compressors=None)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu", memory="2MiB", timeout=20)
        reads = [array.submit(device=f"cuda:{number % 2}") for number in range(6)]
        print(all(np.array_equal(read.result().numpy(), np.load(sys.argv[2])) for read in reads))
    """
    assert in_new_process(code, tmp_path / "a", tmp_path / "expected.npy") == "True"


def test_a_tensor_that_is_held_keeps_its_values_while_threads_read_and_cancel(tmp_path):
    data = values((32, 4000))
    array = open_gpu(write(tmp_path, data, chunks=(1, 4000), compressors=COMPRESSORS["blosc"]))

    def read(row):
        array.submit(slice(None))
        return array[row]

    with ThreadPoolExecutor(4) as threads:
        held = list(threads.map(read, range(32)))
    assert_same(np.stack([tensor.numpy() for tensor in held]), data)


@simulated
def test_closing_a_handle_gives_idle_memory_back(tmp_path):
    with open_gpu(write(tmp_path, values((12, 100_000)), chunks=(1, 100_000), compressors=None)) as array:
        array.read()
        before = cuda_sim.get("live_device_bytes")
    assert before - cuda_sim.get("live_device_bytes") > 8 << 20
