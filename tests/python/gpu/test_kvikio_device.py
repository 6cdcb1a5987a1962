"""zarrdirect.kvikio with device buffers, by cuFile and by pinned memory."""

import errno
import signal
import threading

import consumer
import cuda_sim
import numpy as np
import pytest
from consumer import DlpackBuffer, InterfaceBuffer, Stream
from rig import counting, in_new_process, open_gpu, simulated
from support import assert_same, values, write

import zarrdirect.kvikio as kvikio

DATA = np.random.default_rng(0).integers(0, 256, 3 << 20, "u1")
SIZE = 1 << 20


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture(params=["cufile", "pinned"])
def way(request):
    mode = kvikio.CompatMode.OFF if request.param == "cufile" else kvikio.CompatMode.ON
    with kvikio.defaults.set({"compat_mode": mode, "task_size": 1 << 16}):
        yield request.param


def on_device(kind=InterfaceBuffer, ordinal=0, size=SIZE):
    """A buffer with a fill still queued on its stream, which a transfer must wait for."""
    consumer.set_device(ordinal)
    buffer = kind((size // 4,), Stream())
    buffer.stream.fill(buffer.address, size, 7)
    return buffer


def content(buffer):
    return buffer.numpy().view("u1")


def by_cufile(counts):
    return sum(counts.get(f"cufile_{path}_bytes", 0) for path in ("direct", "bounced", "compat"))


@pytest.mark.parametrize("kind", [DlpackBuffer, InterfaceBuffer])
@pytest.mark.parametrize(("size", "offset"), [(SIZE, 0), (SIZE - 5, 4099), (3, 1), (70_000, len(DATA) - 70_000)])
def test_a_span_is_read_and_written_after_the_buffers_own_work(path, tmp_path, way, kind, size, offset):
    buffer = on_device(kind)
    with kvikio.CuFile(tmp_path / "out", "w") as out, kvikio.CuFile(path) as file:
        assert out.write(buffer, 100) == 100
        buffer.stream.fill(buffer.address, SIZE, 9)
        assert file.pread(buffer, size, offset).get() == size
        assert out.pwrite(buffer, size, 100).get() == size
    expected = DATA[offset : offset + size]
    assert_same(content(buffer), np.append(expected, np.full(SIZE - size, 9, "u1")))
    assert_same(np.fromfile(tmp_path / "out", "u1"), np.append(np.full(100, 7, "u1"), expected))


def test_ranges_and_direct_transfers_reach_the_device(path, way):
    buffer, rng = on_device(size=4 << 20), np.random.default_rng(1)
    offsets, sizes = rng.integers(0, 2 << 20, 202), np.append(rng.integers(0, 3000, 200), [90_000, 300_000])
    expected = np.concatenate([DATA[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)])
    with kvikio.defaults.set({"auto_direct_io_read": True, "task_size": 4 << 20}), kvikio.CuFile(path, "r+") as file:
        file.read_ranges(buffer, offsets, sizes)
        assert_same(content(buffer)[: len(expected)], expected)
        file.write(buffer)
    assert_same(np.fromfile(path, "u1"), content(buffer))


def test_raw_transfers_keep_to_the_order_of_their_stream(path, way):
    buffer, stream = on_device(), Stream()
    buffer.stream.synchronize()
    with kvikio.CuFile(path, "r+") as file:
        stream.fill(buffer.address, SIZE, 5)
        future = file.raw_read_async(buffer, stream.cuda_stream, 50_000, 3, dev_offset=10)
        seen = stream.download(buffer.address, 50_020)
        stream.fill(buffer.address, SIZE, 6)
        assert file.raw_write_async(buffer, stream.cuda_stream, 8, 2, dev_offset=10).check_bytes_done() == 8
        assert file.raw_read(buffer, dev_offset=SIZE - 12) == 12
    assert future.check_bytes_done() == 50_000
    assert seen.tolist() == [5] * 10 + DATA[3:50_003].tolist() + [5] * 10
    assert content(buffer)[-12:].tolist() == [*DATA[:2], *[6] * 8, *DATA[10:12]]


def test_a_buffer_that_names_no_stream_is_used_after_the_default_stream(path, way):
    consumer.set_device(0)
    buffer = InterfaceBuffer((SIZE // 4,), Stream(1), stream=None)
    with kvikio.CuFile(path, "r+") as file:
        buffer.stream.fill(buffer.address, SIZE, 7)
        file.write(buffer, 100)
        buffer.stream.fill(buffer.address, SIZE, 8)
        file.read(buffer, 200)
    assert content(buffer)[:201].tolist() == [7] * 100 + DATA[100:200].tolist() + [8]


def test_the_end_of_the_file_and_a_full_disk_are_errors(path, way):
    buffer = on_device()
    with pytest.raises(RuntimeError, match="end of the file"):
        kvikio.CuFile(path).read(buffer, file_offset=len(DATA) - SIZE + 1)
    with pytest.raises(RuntimeError, match="not a regular file" if way == "cufile" else "No space"):
        kvikio.CuFile("/dev/full", "w").write(buffer)


def test_tensors_mapped_and_remote_files_and_other_layouts_work_too(path, tmp_path, server):
    data = values((30, 40))
    kvikio.numpy.tofile(open_gpu(write(tmp_path / "a", data))[...], tmp_path / "out")
    assert_same(np.fromfile(tmp_path / "out", "f4").reshape(30, 40), data)
    for file in (kvikio.Mmap(path), kvikio.RemoteFile.open(f"{server.url}/data")):
        file.read(buffer := on_device(), SIZE, 11)
        assert_same(content(buffer), DATA[11 : SIZE + 11])
    file = kvikio.CuFile(path)
    assert file.read(InterfaceBuffer((3, 4), Stream(), strides=(4, 12), typestr=">f4")) == 48
    with pytest.raises(ValueError, match="contiguous"):
        file.read(InterfaceBuffer((3, 4), Stream(), strides=(32, 8)))


@simulated
def test_each_way_is_the_one_that_is_taken_on_any_device(path, way):
    buffers = [on_device(ordinal=ordinal) for ordinal in (1, 0)]
    with counting() as counts, kvikio.SummaryMonitor() as monitor, kvikio.CuFile(path) as file:
        for buffer in buffers:
            file.read(buffer)
        file.read(buffer, 100)
    expected = 2 * SIZE if way == "cufile" else 0
    assert (by_cufile(counts), counts["bytes_to_device"]) == (expected, 2 * SIZE + 100 - expected)
    assert monitor.get().by_backend["GDS"]["bytes_transferred"] == expected
    assert counts.get("context_synchronizations", 0) == counts.get("pageable_copies", 0) == 0
    assert cuda_sim.get("live_cufile_handles") == 0
    assert kvikio.bounce_buffer_free() > 0 and kvikio.bounce_buffer_free() == 0


@simulated
@pytest.mark.parametrize("way", ["cufile"], indirect=True)
def test_registered_memory_is_reached_without_a_copy(path, way):
    buffer, file, before = on_device(), kvikio.CuFile(path), cuda_sim.get("live_cufile_buffers")
    half = InterfaceBuffer((SIZE // 8,), buffer.stream, data=(buffer.address + SIZE // 2, False))
    for _ in range(2):
        kvikio.memory_register(half)
    with counting() as counts:
        file.read(half)
        kvikio.memory_deregister(buffer)
        file.read(buffer, SIZE // 2)
    assert counts["cufile_direct_bytes"] == counts["cufile_bounced_bytes"] == SIZE // 2
    assert cuda_sim.get("live_cufile_buffers") == before
    assert_same(content(buffer), np.tile(DATA[: SIZE // 2], 2))
    assert kvikio.cufile_driver.get("is_gds_available") and kvikio.cufile_driver.libcufile_version() == (999, 0)


@simulated
@pytest.mark.parametrize("way", ["cufile"], indirect=True)
def test_a_short_cufile_transfer_goes_on_and_a_full_disk_is_an_error(path, way):
    buffer = on_device()
    with kvikio.CuFile(path, "r+") as file:
        for call in ("cuFileRead", "cuFileWrite"):
            cuda_sim.fail(call, 0, times=5)
        file.read(buffer, file_offset=SIZE)
        file.write(buffer)
        assert_same(np.fromfile(path, "u1", SIZE), DATA[SIZE : 2 * SIZE])
        cuda_sim.fail("cuFileWrite", errno.ENOSPC, skip=3)
        with pytest.raises(RuntimeError) as caught:
            file.write(buffer)
    assert caught.value.errno == errno.ENOSPC


@simulated
def test_a_stream_that_never_ends_times_out_and_yields_to_ctrl_c(path, way):
    buffer, file = on_device(), kvikio.CuFile(path)
    cuda_sim.stall(buffer.stream.cuda_stream)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with kvikio.defaults.set("timeout", 0.2), pytest.raises(TimeoutError, match="buffer's stream"):
            file.read(buffer)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt), file:
            file.pread(buffer).get()
    finally:
        signal.signal(signal.SIGUSR1, before)
        cuda_sim.resume()
    assert (content(buffer) == 7).all()


AUTO = """
    import consumer, zarrdirect.kvikio as kvikio
    consumer.set_device(0)
    buffer, file = consumer.InterfaceBuffer((1 << 18,), consumer.Stream()), kvikio.CuFile(sys.argv[1], "w+")
    file.write(data := np.arange(1 << 18, dtype="f4"))
    try:
        file.read(buffer)
        file.write(buffer, file_offset=4)
    except RuntimeError as error:
        sys.exit(print(error))
    assert (np.fromfile(sys.argv[1], "f4")[1:] == data).all()
    print(kvikio.defaults.is_compat_mode_preferred(), cuda_sim.get("cufile_bounced_bytes"))
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, f"False {SIZE}"),
        ({"CUDA_SIM": "gds=0"}, "True 0"),
        ({"CUDA_SIM_FAIL": "cuFileWrite:5008"}, "False 0"),
        ({"CUDA_SIM_FAIL": "cuFileWrite:22"}, "False 0"),
        ({"KVIKIO_COMPAT_MODE": "ON"}, "True 0"),
        ({"CUDA_SIM_FAIL": "cuFileDriverOpen:5001", "KVIKIO_COMPAT_MODE": "OFF"}, "see `zarrdirect doctor`"),
    ],
)
def test_cufile_is_used_by_itself_only_where_it_is_direct_and_the_cache_is_no_help(tmp_path, environment, expected):
    assert in_new_process(AUTO, tmp_path / "data", CUFILE_USE_PCIP2PDMA="true", **environment).endswith(expected)
