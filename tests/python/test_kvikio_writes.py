"""No write of zarrdirect.kvikio is lost or reordered, and none destroys what it was not asked to."""

import errno
import gzip
import io
import os
import resource
import subprocess
import sys
import tempfile
import textwrap

import numpy as np
import pytest
import torch
import zarr
from support import assert_same, run_python

import zarrdirect as zd
import zarrdirect.kvikio as kvikio
from zarrdirect.kvikio.numpy import fromfile, tofile

# Large enough to be under way, in many batches, when the next call comes.
BODY = np.random.default_rng(0).integers(1, 256, 24 << 20, "u1")
ARRAY = np.array([65, 66, 67], "u1")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def test_overlapping_writes_take_effect_in_the_order_of_their_calls_through_any_handle(path, tmp_path):
    with kvikio.CuFile(path, "w") as file:
        os.link(path, tmp_path / "link")
        with kvikio.CuFile(tmp_path / "link", "r+") as other:
            file.pwrite(BODY)
            file.pwrite(b"12345678", file_offset=BODY.size - 8)
            other.write(b"TAIL", file_offset=BODY.size - 4)
    assert path.read_bytes() == BODY[:-8].tobytes() + b"1234TAIL"


def test_a_read_follows_an_earlier_write_and_comes_before_a_later_one(path):
    hole = np.ones(4, "u1")
    seen = np.zeros_like(BODY)
    with kvikio.CuFile(path, "w+") as file:
        file.pwrite(BODY, file_offset=4)
        futures = [file.pread(hole), file.pread(seen, file_offset=4), file.pwrite(bytes(4), file_offset=BODY.size)]
        assert [future.get() for future in futures] == [4, BODY.size, 4]
    assert hole.tolist() == [0] * 4
    assert_same(seen, BODY)


def test_transfers_of_one_buffer_keep_their_order(path, tmp_path):
    BODY.tofile(path)
    buffer = np.zeros_like(BODY)
    with kvikio.CuFile(path) as source, kvikio.CuFile(tmp_path / "copy", "w") as copy:
        source.pread(buffer)
        copy.pwrite(buffer[-4:])
        source.read(buffer[-4:])
    assert (tmp_path / "copy").read_bytes() == BODY[-4:].tobytes()
    assert_same(buffer[-4:], BODY[:4])


def test_a_file_is_measured_and_emptied_after_the_writes_under_way(path):
    with kvikio.CuFile(path, "w") as first:
        first.pwrite(BODY)
        assert_same(fromfile(path, "u1"), BODY)
        first.pwrite(BODY)
        with kvikio.CuFile(path, "w") as second:
            second.write(b"new")
    assert path.read_bytes() == b"new"


def test_a_dropped_file_has_finished_its_writes(path):
    code = """
        import os, sys, numpy as np, zarrdirect.kvikio as kvikio
        kvikio.CuFile(sys.argv[1], "w").pwrite(np.ones(24 << 20, "u1"))
        os._exit(0)
    """
    run_python(code, path)
    assert np.count_nonzero(np.fromfile(path, "u1")) == 24 << 20


def test_a_worker_ends_with_status_0_only_if_it_has_written_its_bytes(path):
    code = """
        import multiprocessing, sys, numpy as np, zarrdirect.kvikio as kvikio
        def save(path):
            global kept
            kept = kvikio.CuFile(path, "w").pwrite(np.ones(24 << 20, "u1"))
        for path in (sys.argv[1], "/dev/full"):
            worker = multiprocessing.get_context("fork").Process(target=save, args=[path])
            worker.start()
            worker.join()
            print(worker.exitcode)
    """
    assert run_python(code, path).split() == ["0", "1"]
    assert np.count_nonzero(np.fromfile(path, "u1")) == 24 << 20


def test_a_program_whose_write_failed_unnoticed_ends_with_status_1_and_in_good_order(path):
    code = """
        import sys, zarrdirect.kvikio as kvikio
        log = open(sys.argv[1], "w")
        log.write("flushed at exit")
        kvikio.CuFile("/dev/full", "w").pwrite(b"dropped")
        kept = kvikio.CuFile("/dev/full", "w").pwrite(b"lost")
    """
    command = [sys.executable, "-c", textwrap.dedent(code), path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "its result: /dev/full: No space" in done.stderr
    assert "RuntimeWarning: a transfer of a file that was never closed failed" in done.stderr
    assert path.read_text() == "flushed at exit"


@pytest.mark.parametrize("array", [ARRAY, torch.from_numpy(ARRAY)], ids=type)
@pytest.mark.parametrize("buffering", [-1, 0])
@pytest.mark.parametrize(
    ("mode", "expected"), [("ab", b"0123456789<ABCABC>"), ("wb", b"<ABCABC>"), ("r+b", b"<ABCABC>89")]
)
def test_tofile_writes_an_open_file_at_its_position(path, array, buffering, mode, expected):
    path.write_bytes(b"0123456789")
    with path.open(mode, buffering) as file:
        file.write(b"<")
        tofile(array, file)
        tofile(array, file)
        assert file.tell() == expected.index(b">")
        file.write(b">")
    assert path.read_bytes() == expected


def test_tofile_takes_files_that_have_no_path_of_their_own(path):
    with gzip.open(path, "wb") as compressed:
        tofile(ARRAY, compressed)
    tofile(ARRAY, in_memory := io.BytesIO())
    assert gzip.decompress(path.read_bytes()) == in_memory.getvalue() == b"ABC"
    with tempfile.TemporaryFile() as unnamed, tempfile.NamedTemporaryFile() as named:
        tofile(ARRAY, unnamed)
        tofile(ARRAY, named.name)
        assert os.pread(unnamed.fileno(), 9, 0) == named.read() == b"ABC"


def test_tofile_leaves_a_file_that_is_open_to_read_or_has_no_room(path):
    path.write_bytes(b"older")
    with path.open("rb") as file, pytest.raises(zd.Error, match="not open for writing"):
        tofile(ARRAY, file)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, before[1]))
    try:
        with pytest.raises(RuntimeError) as caught:
            tofile(BODY, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (caught.value.errno, path.read_bytes()) == (errno.EFBIG, b"older")


def test_a_mapping_of_a_file_can_be_written_to_that_file(path, tmp_path):
    BODY.tofile(path)
    (tmp_path / "link").symlink_to(path)
    tofile(np.memmap(path, "u1", "r")[1:], tmp_path / "link")
    tofile(torch.from_numpy(np.memmap(path, "u1", "r+"))[1:], path)
    with kvikio.CuFile(path, "r+") as file:
        file.write(np.memmap(path, "u1", "r"), file_offset=2)
    assert_same(np.fromfile(path, "u1"), np.append(BODY[2:4], BODY[2:]))


def test_fromfile_reads_an_open_file_from_its_position(path):
    path.write_bytes(b"head0123tail")
    with path.open("rb") as file:
        assert file.read(4) == b"head"
        assert [fromfile(file, "u1", 1, offset=1).tobytes() for _ in range(2)] == [b"1", b"3"]
        assert file.read() == b"tail"
    with gzip.open(path) as compressed, pytest.raises(ValueError, match="GzipFile is no plain file"):
        fromfile(compressed, "u1")


def test_the_zarr_store_keeps_a_private_chunk_private(tmp_path):
    array = zarr.create_array(kvikio.zarr.GDSStore(tmp_path), data=ARRAY)
    (tmp_path / "c/0").chmod(0o600)
    array[:] = 1
    assert (tmp_path / "c/0").stat().st_mode & 0o777 == 0o600 and array[:].tolist() == [1] * 3
