"""`raw_read_async` and `raw_write_async`, which are queued on a caller's stream."""

import contextlib
import os

import consumer
import cuda_sim
import numpy as np
import pytest
from consumer import InterfaceBuffer, Stream
from rig import counting, in_new_process, simulated
from support import assert_same, require

import zarrdirect.kvikio as kvikio

PART = 1 << 16
SIZE = 5 * PART + 100
DATA = np.random.default_rng(0).integers(1, 256, 2 * SIZE, "u1")


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    with kvikio.defaults.set("bounce_buffer_size", PART):
        yield tmp_path / "data"


@pytest.fixture
def stream():
    consumer.set_device(0)
    return Stream()


def on_device(stream):
    buffer = InterfaceBuffer((SIZE // 4,), stream)
    stream.fill(buffer.address, SIZE, 7)
    return buffer


def content(buffer):
    return buffer.numpy().view("u1")


@contextlib.contextmanager
def stalled(stream):
    cuda_sim.stall(stream.cuda_stream)
    try:
        yield
    finally:
        cuda_sim.resume()


@simulated
@pytest.mark.parametrize("handle", [None, 1, 2], ids=["own", "legacy", "per thread"])
def test_the_calls_return_while_their_stream_is_busy_and_then_keep_its_order(path, stream, handle):
    stream = Stream(handle)
    first = on_device(stream)
    second = on_device(stream)
    with kvikio.CuFile(path, "r+") as file:
        with counting() as counts, stalled(stream):
            futures = [
                file.raw_read_async(first, stream, file_offset=SIZE),
                file.raw_write_async(first, stream, None, 3),
            ]
            stream.fill(first.address, SIZE, 9)
            futures.append(file.raw_read_async(second, stream))
            seen = stream.download(second.address, SIZE)
            assert_same(np.fromfile(path, "u1"), DATA)
        stream.synchronize()
        assert [future.check_bytes_done() for future in futures] == [SIZE] * 3
    assert_same(seen, np.append(DATA[:3], DATA[SIZE:-3]))
    assert (content(first) == 9).all()
    assert counts.get("host_synchronizations", 0) == counts.get("context_synchronizations", 0) == 0


@simulated
def test_a_long_queue_pins_no_more_than_one_transfer(path, stream):
    buffer = on_device(stream)
    stream.synchronize()
    kvikio.bounce_buffer_free()
    with kvikio.CuFile(path) as file, counting() as counts, stalled(stream):
        for offset in range(20):
            file.raw_read_async(buffer, stream, PART, offset)
    assert counts["pinned_allocations"] == 1
    assert_same(content(buffer)[:PART], DATA[19 : PART + 19])


def test_a_pinned_host_buffer_is_used_in_the_streams_order(path, stream):
    buffer = on_device(stream)
    host = stream.download(buffer.address, SIZE)
    with kvikio.CuFile(path, "r+") as file:
        file.raw_write_async(host, stream)
        file.raw_read_async(host, stream, file_offset=SIZE)
        stream.upload(buffer.address, host)
    assert_same(np.fromfile(path, "u1", SIZE), np.full(SIZE, 7, "u1"))
    assert_same(content(buffer), DATA[SIZE:])


def test_transfers_on_a_stream_and_beside_it_keep_the_order_of_their_calls(path, stream):
    buffer = on_device(stream)
    seen = np.zeros(2, "u1")
    with kvikio.CuFile(path, "r+") as file:
        file.raw_write_async(buffer, stream)
        file.read(seen, file_offset=SIZE - 1)
        file.pwrite(np.full(16 << 20, 5, "u1"))
        file.raw_read_async(buffer, stream, file_offset=(16 << 20) - SIZE)
    assert seen.tolist() == [7, DATA[SIZE]] and (content(buffer) == 5).all()


def test_errors_reach_the_future_or_else_close_and_the_stream_goes_on(path, stream):
    buffer = on_device(stream)
    with kvikio.CuFile(path) as file:
        short = file.raw_read_async(buffer, stream, file_offset=len(DATA) - PART - 200)
        with pytest.raises(RuntimeError, match="end of the file"):
            short.check_bytes_done()
        assert_same(content(buffer), np.append(DATA[-PART - 200 : -200], np.zeros(SIZE - PART, "u1")))
        with pytest.raises(RuntimeError, match="Operation not permitted"):
            file.raw_write_async(buffer, stream)
        assert file.raw_read_async(buffer, stream).check_bytes_done() == SIZE
    with pytest.raises(RuntimeError, match="No space"), kvikio.CuFile("/dev/full", "w") as file:
        file.raw_write_async(buffer, stream)
    with pytest.raises(RuntimeError, match="end of the file"), kvikio.CuFile(path) as file:
        file.raw_read_async(buffer, stream, file_offset=len(DATA))


@simulated
def test_a_write_whose_stream_never_comes_to_it_times_out_and_is_not_made_later(path, stream):
    buffer = on_device(stream)
    with kvikio.CuFile(path, "r+") as file, kvikio.defaults.set("timeout", 0.2), stalled(stream):
        future = file.raw_write_async(buffer, stream)
        with pytest.raises(TimeoutError, match="earlier transfer on a CUDA stream"):
            file.read(bytearray(1))
        with pytest.raises(TimeoutError, match="earlier work of its stream"):
            future.check_bytes_done()
    stream.synchronize()
    assert_same(np.fromfile(path, "u1"), DATA)


@simulated
@pytest.mark.parametrize(
    ("call", "skip"), [("cuLaunchHostFunc", 2), ("cuLaunchHostFunc", 6), ("cuMemcpyHtoDAsync_v2", 2)]
)
def test_a_call_that_the_driver_refuses_halfway_raises_and_the_next_works(path, stream, call, skip):
    buffer = on_device(stream)
    with kvikio.CuFile(path) as file:
        cuda_sim.fail(call, 1, skip=skip, times=1)
        with pytest.raises(RuntimeError, match=call.removesuffix("_v2")):
            file.raw_read_async(buffer, stream)
        file.raw_read_async(buffer, stream, file_offset=SIZE)
    assert_same(content(buffer), DATA[SIZE:])


STUCK = """
    import faulty
    mirror = faulty.mount(sys.argv[1])
    import consumer, zarrdirect.kvikio as kvikio
    consumer.set_device(0)
    stream = consumer.Stream()
    buffer = consumer.InterfaceBuffer((256,), stream)
    stuck, sound = kvikio.CuFile(mirror / "data"), kvikio.CuFile(sys.argv[1] + "/data")
    faulty.inject(sys.argv[1] + "/data", "read", "stall")
    cuda_sim.stall(stream.cuda_stream)
    with kvikio.defaults.set("timeout", 0.3):
        futures = [file.raw_read_async(buffer, stream) for file in (stuck, sound)]
    cuda_sim.resume()
    stream.synchronize()
    for future in futures:
        try:
            future.check_bytes_done()
        except TimeoutError as error:
            print(error)
    sound.raw_read_async(buffer, stream, file_offset=4)
    faulty.mend(sys.argv[1] + "/data")
    assert buffer.numpy().tobytes() == np.fromfile(sys.argv[1] + "/data", "u1", 1024, offset=4).tobytes()
"""


def test_a_stuck_file_gives_the_stream_back(tmp_path):
    require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "needs root and /dev/fuse to mount a file system")
    (tmp_path / "stored").mkdir()
    DATA.tofile(tmp_path / "stored/data")
    own, behind = in_new_process(STUCK, tmp_path / "stored").splitlines()
    assert own.endswith("waiting for a read") and "an earlier transfer on the same stream" in behind
