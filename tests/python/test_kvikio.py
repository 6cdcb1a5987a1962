"""What zarrdirect.kvikio does beyond kvikIO, with no CUDA driver. test_kvikio_peer.py has what the two share."""

import errno
import gc
import os
import resource

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from support import assert_same, require, run_python

import zarrdirect as zd
import zarrdirect.kvikio as kvikio

DATA = np.random.default_rng(0).integers(0, 256, 10 << 20, "u1")

PRELUDE = "import os, signal, sys, time, numpy as np, zarrdirect.kvikio as kvikio"


@pytest.fixture
def path(tmp_path):
    DATA.tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def size_limit():
    """Makes the disk look full once a file has 5 MiB."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128])
def test_tensors_of_pytorch_are_read_into_and_written_from(path, dtype):
    tensor = torch.zeros((5, 6, 7), dtype=dtype)[1:]
    with kvikio.CuFile(path, "r+") as file:
        assert file.read(tensor, file_offset=9) == tensor.nbytes
        assert file.write(tensor.permute(2, 1, 0)) == tensor.nbytes
        with pytest.raises(ValueError, match="contiguous"):
            file.read(tensor[:, ::2])
    expected = DATA[9 : 9 + tensor.nbytes]
    assert_same(tensor.view(torch.uint8).ravel(), expected)
    assert_same(np.fromfile(path, "u1", tensor.nbytes), expected)


@pytest.mark.parametrize("dtype", ["M8[s]", ml_dtypes.bfloat16, "U3"])
def test_arrays_without_the_buffer_protocol_are_plain_bytes(path, dtype):
    array = np.zeros(4, dtype)
    kvikio.CuFile(path).read(array)
    assert_same(array.view("u1"), DATA[: array.nbytes])


@pytest.mark.parametrize("buffer", [b"abcd", np.frombuffer(b"abcd", "u1"), jnp.frombuffer(b"abcd", "u1")], ids=type)
def test_a_read_only_buffer_can_be_written_from_but_not_read_into(path, buffer):
    with kvikio.CuFile(path, "w+") as file:
        file.write(buffer)
        with pytest.raises(ValueError, match="read-only"):
            file.read(buffer)
    assert path.read_bytes() == b"abcd"


def test_no_read_passes_its_buffer_or_overwrites_references(path):
    file, buffer = kvikio.CuFile(path), np.zeros(10, "u1")
    for read in (
        lambda: kvikio.Mmap(path).read(buffer),
        lambda: file.raw_read(buffer, 6, dev_offset=5),
        lambda: file.raw_read(buffer, dev_offset=11),
        lambda: file.read_ranges(buffer, [0, 1], np.array([1 << 63, 1 << 63], "u8")),
        lambda: file.read(buffer, file_offset=(1 << 64) - 1),
        lambda: file.read(np.zeros(3, object)),
    ):
        with pytest.raises(ValueError, match=r"size of the buffer|no file has|references"):
            read()
    assert file.raw_read(buffer, file_offset=2, dev_offset=6) == 4
    assert buffer.tolist() == [0] * 6 + DATA[2:6].tolist()


def test_a_buffer_is_let_go_when_its_read_returns(path):
    buffer = bytearray(len(DATA))
    for _ in range(20):
        kvikio.CuFile(path).read(buffer)
        buffer.append(buffer.pop() ^ 1)
        buffer += bytes(1 << 20)
        del buffer[len(DATA) :]


@pytest.mark.parametrize("way", ["warm", "cold", "direct"])
def test_many_ranges_land_end_to_end(path, way):
    rng = np.random.default_rng(1)
    sizes = np.concatenate([rng.integers(0, 9000, 1500), [5 << 20, 0, 100, 100, 100]])
    offsets = np.concatenate([rng.integers(0, len(DATA) - 9000, 1500), [77, 1 << 40, 0, 100, len(DATA) - 100]])
    expected = np.concatenate([DATA[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True)])
    if way != "warm":
        kvikio.drop_file_page_cache(path)
    buffer = np.zeros(len(expected) + 1, "u1")
    with kvikio.defaults.set("auto_direct_io_read", way == "direct"), kvikio.CuFile(path) as file:
        assert file.read_ranges(buffer, offsets, sizes) == len(expected)
        assert_same(buffer, np.append(expected, np.uint8(0)))
        assert file.pread_ranges(buffer, [8, 0], 2).get() == 4
        assert_same(buffer[:4], DATA[[8, 9, 0, 1]])
        assert file.read_ranges(buffer, [], 2) == 0
        with pytest.raises(RuntimeError, match="end of the file"):
            file.read_ranges(buffer, [0, len(DATA) - 1, 5], 2)


@pytest.mark.parametrize("transposed", [np.zeros((3, 2), "u1").T, torch.zeros(3, 2, dtype=torch.uint8).T], ids=type)
def test_ranges_are_not_read_into_a_buffer_whose_rows_are_scattered(path, transposed):
    with pytest.raises(ValueError, match="not C-contiguous"):
        kvikio.CuFile(path).read_ranges(transposed, [3, 0], 3)


def test_without_cuda_a_transfer_on_a_stream_runs_in_the_background(path):
    buffer = np.zeros(8, "u1")
    with kvikio.CuFile(path, "r+") as file:
        futures = [file.raw_write_async(b"abcd", 0, file_offset=2), file.raw_read_async(buffer, 0, 6, dev_offset=2)]
        assert [future.check_bytes_done() for future in futures] == [4, 6]
    assert buffer.tobytes() == bytes(2) + DATA[:2].tobytes() + b"abcd"


@pytest.mark.parametrize(("offsets", "sizes"), [([-1], 1), ([0], -1), ([0.5], 1), ([0, 1], [1]), (0, 1), ([[0]], 1)])
def test_ranges_that_make_no_sense_are_refused(path, offsets, sizes):
    with pytest.raises(ValueError, match="offsets"):
        kvikio.CuFile(path).read_ranges(bytearray(9), offsets, sizes)


def test_direct_transfers_leave_the_page_cache_alone(path):
    with kvikio.defaults.set("auto_direct_io_read", True), kvikio.CuFile(path, "w+") as file:
        file.write(DATA)
        buffer = np.empty(len(DATA) - 1, "u1")
        file.read(buffer, file_offset=1)
        # A file system in memory has nothing but the page cache.
        cached = kvikio.get_page_cache_info(file)[0]
        kvikio.drop_file_page_cache(file)
        assert cached == kvikio.get_page_cache_info(file)[0]
    assert_same(buffer, DATA[1:])


def test_an_error_is_kvikios_and_zarrdirects_and_the_systems(tmp_path):
    with pytest.raises(RuntimeError, match="missing") as caught:
        kvikio.CuFile(tmp_path / "missing")
    assert isinstance(caught.value, zd.Error) and isinstance(caught.value, FileNotFoundError)
    with pytest.raises(RuntimeError, match="/dev/full") as caught:
        kvikio.CuFile("/dev/full", "w").write(DATA)
    assert caught.value.errno == errno.ENOSPC
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RuntimeError, match="FIFO"):
        kvikio.CuFile(tmp_path / "pipe")


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("size", "offset"), [(6 << 20, 0), (100, (5 << 20) - 50)])
def test_a_write_that_fits_only_in_part_is_an_error(tmp_path, size_limit, direct, size, offset):
    file = kvikio.CuFile(tmp_path / "out", "w")
    with kvikio.defaults.set("auto_direct_io_write", direct), pytest.raises(RuntimeError) as caught:
        file.write(DATA, size, offset)
    assert caught.value.errno == errno.EFBIG


def test_closing_waits_for_forgotten_futures_and_tells_of_their_failure(tmp_path):
    with kvikio.CuFile(tmp_path / "out", "w") as file:
        for start in range(0, len(DATA), 1 << 16):
            file.pwrite(DATA[start : start + (1 << 16)].copy(), file_offset=start)
        gc.collect()
    assert_same(np.fromfile(tmp_path / "out", "u1"), DATA)
    with pytest.raises(RuntimeError, match="No space"), kvikio.CuFile("/dev/full", "w") as file:
        file.pwrite(b"lost")
    with kvikio.CuFile("/dev/full", "w") as file:
        future = file.pwrite(b"noticed")
        for _ in range(2):
            with pytest.raises(RuntimeError):
                future.get()
        assert future.done()


def test_a_forgotten_write_is_finished_at_exit(tmp_path):
    run_python(f"{PRELUDE}; kvikio.CuFile(sys.argv[1], 'w').pwrite(np.ones(40 << 20, 'u1'))", tmp_path / "out")
    assert np.fromfile(tmp_path / "out", "u1").sum() == 40 << 20


def test_descriptors_and_futures_do_not_pile_up(path):
    def round_trip():
        with kvikio.CuFile(path, "r+") as file:
            file.pwrite(DATA[: 2 << 20])
            file.pread(bytearray(9), file_offset=4 << 20)

    round_trip()
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        round_trip()
    assert len(os.listdir("/proc/self/fd")) <= before
    assert kvikio._futures.Operation not in map(type, gc.get_objects())


def test_files_and_monitors_work_in_a_forked_child(path):
    code = f"""
        {PRELUDE}
        expected, out = np.fromfile(sys.argv[1], "u1"), np.zeros(10 << 20, "u1")
        file, monitor = kvikio.CuFile(sys.argv[1], "r+"), kvikio.SummaryMonitor()
        file.write(expected)
        file.read_ranges(out, [5, 9000], 10)
        before = file.pread(out.copy())
        if (child := os.fork()) == 0:
            kvikio.drop_file_page_cache(file)
            file.read_ranges(out, np.arange(0, len(out), 4096)[::-1], 4096)
            assert (out.reshape(-1, 4096)[::-1].ravel() == expected).all()
            assert file.pwrite(expected).get() == len(expected) and monitor.get().num_ops == 2
            try:
                before.get()
            except RuntimeError as error:
                print(error)
            file.close()
            sys.exit()
        print(os.waitpid(child, 0)[1], before.get())
    """
    complaint, results = run_python(code, path).splitlines()
    assert "before the process forked" in complaint
    assert results == f"0 {len(DATA)}"


def test_an_open_that_never_ends_times_out_and_yields_to_ctrl_c(path):
    code = f"""
        {PRELUDE}
        import fcntl
        # Opening a file waits for the holder of a lease on it, who here never lets go.
        signal.signal(signal.SIGIO, signal.SIG_IGN)
        fcntl.fcntl(os.open(sys.argv[1], os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
        try:
            with kvikio.defaults.set("timeout", 0.2):
                kvikio.CuFile(sys.argv[1])
        except TimeoutError as error:
            print(error)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            kvikio.CuFile(sys.argv[1])
        except KeyboardInterrupt:
            print("interrupted")
    """
    timed_out, interrupted = run_python(code, path).splitlines()
    assert timed_out.startswith(f"{path}: timed out") and interrupted == "interrupted"


def test_dropping_the_systems_cache_writes_its_level_or_says_that_it_cannot(tmp_path, monkeypatch):
    monkeypatch.setattr(kvikio.cufile, "_DROP_CACHES", str(tmp_path / "control"))
    assert kvikio.drop_system_page_cache(sync_first=False) and (tmp_path / "control").read_text() == "3"
    with pytest.warns(FutureWarning, match="drop_system_page_cache"):
        assert kvikio.clear_page_cache(False, False) and (tmp_path / "control").read_text() == "1"
    monkeypatch.setattr(kvikio.cufile, "_DROP_CACHES", str(tmp_path))
    assert not kvikio.drop_system_page_cache(sync_first=False)


def test_a_summary_of_version_1_still_loads():
    idle = [[[0] * 5] * 2] * 4
    busy = [[[2, 1, 30, 10, 8], [1, 0, 5, 5, 4]], *idle[1:]]
    stored = f'{{"version": 1, "bounds": ["a", [100, 0, {idle}], [120, 10, {busy}]]}}'.encode()
    summary = kvikio.Summary.deserialize(stored)
    assert (summary.num_reads, summary.bytes_written, summary.num_errors, summary.busy_fraction) == (2, 5, 1, 0.5)
    assert summary.serialize() == stored
    assert "POSIX" in str(summary) and "GDS" not in str(summary) and '"bytes_read": 10' in summary.to_json()


def test_a_failed_write_leaves_what_was_there(tmp_path, size_limit):
    array = zarr.create_array(kvikio.zarr.GDSStore(tmp_path), shape=DATA.shape, chunks=DATA.shape, dtype="u1")
    array[:] = 1
    with pytest.raises(OSError, match="too large"):
        array[:] = DATA
    assert (array[:] == 1).all() and [path.name for path in (tmp_path / "c").iterdir()] == ["0"]
    kvikio.numpy.tofile(torch.arange(6, dtype=torch.uint8).reshape(2, 3).T, tmp_path / "file")
    with pytest.raises(ValueError, match="references"):
        kvikio.numpy.tofile(np.zeros(3, object), tmp_path / "file")
    assert list((tmp_path / "file").read_bytes()) == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda path: kvikio.CuFile(f"{path}-absent"), RuntimeError, "Unable to open file.*No such file"),
        (lambda path: kvikio.Mmap(f"{path}-absent"), RuntimeError, "Unable to open file"),
        (lambda path: kvikio.get_page_cache_info(f"{path}-absent"), RuntimeError, "Unable to open file"),
        (lambda path: kvikio.CuFile(path, "z"), ValueError, "Unknown file open flag"),
        (lambda path: kvikio.CuFile(path).write(b"a"), RuntimeError, "Operation not permitted"),
        (lambda path: kvikio.CuFile(path, "w").read(bytearray(1)), RuntimeError, "Operation not permitted"),
        (lambda path: kvikio.Mmap(path, "r", 0), ValueError, "Mapped region should not be zero byte"),
        (lambda path: kvikio.Mmap(path, "r", 1 << 30), IndexError, "Mapped region is past the end of file"),
        (lambda path: kvikio.Mmap(path, "r", None, 1 << 30), IndexError, "Offset must be less than the file size"),
        (lambda path: kvikio.Mmap(path).read(bytearray(1), 1, 1 << 30), IndexError, "Offset is past the end of file"),
        (lambda path: kvikio.Mmap(path, "r", 4).read(bytearray(5), 5), IndexError, "Read is out of bound"),
        (lambda path: kvikio.numpy.fromfile(path, count=-2), ValueError, "negative dimensions are not allowed"),
        (lambda path: kvikio.numpy.fromfile(path, sep=","), NotImplementedError, "Non-default value of the `sep`"),
    ],
)
def test_errors_have_the_words_by_which_kvikios_callers_tell_them_apart(path, call, kind, words):
    with pytest.raises(kind, match=words):
        call(path)


def test_a_read_that_timed_out_does_not_fill_its_buffer_later(tmp_path):
    require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "needs root and /dev/fuse to mount a file system")
    (tmp_path / "stored").mkdir()
    DATA.tofile(tmp_path / "stored/data")
    code = f"""
        import faulty, sys
        mirror = faulty.mount(sys.argv[1])
        {PRELUDE}
        file, buffer = kvikio.CuFile(mirror / "data"), np.zeros(1000, "u1")
        faulty.inject(sys.argv[1] + "/data", "read", "stall")
        try:
            with kvikio.defaults.set("timeout", 0.2):
                file.read(buffer)
        except TimeoutError:
            faulty.mend(sys.argv[1] + "/data")
            # The descriptor is closed only once the request that holds it has been answered.
            descriptor = file.fileno()
            file.close()
            del file
        signal.alarm(30)
        while os.path.exists(f"/proc/self/fd/{{descriptor}}"):
            time.sleep(0.01)
        print(buffer.any())
    """
    assert run_python(code, tmp_path / "stored") == "False"


@pytest.mark.parametrize(
    "call",
    [
        "RemoteFile.open_webhdfs('http://127.0.0.1:1/webhdfs/v1/a')",
        "RemoteFile.open('http://127.0.0.1:1/webhdfs/v1/a')",
        "SummaryMonitor().get().counters['http_retries']",
        "cufile_driver.set('poll_mode', True)",
        "defaults.get('remote_io_num_reactors')",
        "defaults.set('remote_io_max_concurrent_requests', 4)",
        "nsys_plugin_search_dir()",
        "numcodecs.CudaCodec()",
    ],
)
def test_what_is_left_out_says_so(call):
    with pytest.raises(NotImplementedError, match=r"zarrdirect\.kvikio has no"):
        eval(f"kvikio.{call}")


def test_a_large_cold_read_is_right_and_goes_through_the_page_cache(tmp_path):
    data, path = np.random.default_rng(0).integers(0, 256, (21 << 20) + 5, "u1"), tmp_path / "data"
    data.tofile(path)
    kvikio.drop_file_page_cache(path)
    out = np.zeros(len(data) - 3, "u1")
    with kvikio.CuFile(path) as file:
        assert file.read(out, file_offset=3) == len(out)
        assert np.array_equal(out, data[3:])
        cached, pages = kvikio.get_page_cache_info(path)
        assert cached == pages
        kvikio.drop_file_page_cache(path)
        with pytest.raises(RuntimeError, match="EOF"):
            file.read(out, file_offset=15 << 20)


def test_install_makes_every_import_of_kvikio_give_our_own_modules(tmp_path):
    (tmp_path / "kvikio").mkdir()
    (tmp_path / "kvikio/__init__.py").touch()
    (tmp_path / "kvikio/benchmarks.py").touch()
    code = """
        import importlib.util, pytest, zarrdirect.kvikio as ours
        import kvikio.benchmarks
        with pytest.warns(RuntimeWarning, match="imported already"):
            ours.install()
        ours.install()
        import kvikio, kvikio.defaults
        from kvikio.numpy import fromfile
        assert (kvikio, kvikio.defaults, fromfile) == (ours, ours.defaults, ours.numpy.fromfile)
        assert importlib.util.find_spec("kvikio") and kvikio.defaults.__spec__.name == "zarrdirect.kvikio.defaults"
        with pytest.raises(ModuleNotFoundError, match="kvikio.benchmarks"):
            import kvikio.benchmarks
    """
    run_python(code, cwd=tmp_path)


def test_the_local_server_answers_ranges(path):
    with kvikio.utils.LocalHttpServer(path.parent) as server:
        out = np.zeros(100, "u1")
        kvikio.RemoteFile.open_http(f"{server.url}/data").read(out, file_offset=len(DATA) - 100)
    assert_same(out, DATA[-100:])
