"""Containers and schedulers take things away, and reading still works."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support import edit_metadata, require, run_python, write

ROWS, WIDTH = 64, 40_000

PROGRAM = """
import errno, glob, json, os, sys, warnings, numpy as np, numpy.random, zarrdirect as zd
from confine import *

def threads():
    return [open(file).read().strip() for file in glob.glob("/proc/self/task/*/comm")]

for file in glob.glob(sys.argv[1] + "/c/*/*"):
    with open(file) as chunk:
        os.posix_fadvise(chunk.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
{confine}
array, rows = zd.open(sys.argv[1], device="cpu"), np.random.default_rng(0).permutation({rows})
assert (array.read_batch(rows).numpy() == rows[:, None]).all()
loader = zd.Loader(array, batch_size=8, indices=rows, shuffle="uniform", framework="numpy")
assert sorted(np.concatenate(list(loader))[:, -1]) == sorted(rows)
{check}
"""


@pytest.fixture(scope="module")
def store():
    """An array that any user may read. It claims to be far larger than memory, so it is read with O_DIRECT."""
    with tempfile.TemporaryDirectory() as folder:
        data = np.repeat(np.arange(ROWS), WIDTH).reshape(ROWS, WIDTH)
        write(Path(folder, "array"), data, chunks=(1, WIDTH), compressors=None)
        edit_metadata(Path(folder, "array"), lambda metadata: metadata.update(shape=[10**9, WIDTH]))
        for path in [Path(folder), *Path(folder).rglob("*")]:
            path.chmod(0o755)
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        yield Path(folder, "array")


def run(store, confine, check=""):
    return run_python(PROGRAM.format(confine=confine, check=check, rows=ROWS), store)


@pytest.mark.parametrize("call", ["io_uring_setup", "io_uring_enter"])
def test_a_denied_io_uring_falls_back_unless_it_was_asked_for(store, call):
    check = "try: zd.open(sys.argv[1], io='uring')\nexcept zd.Error as error: print(error)"
    assert "io_uring is not available: Operation not permitted" in run(store, f"deny('{call}', errno.EPERM)", check)


@pytest.mark.parametrize(
    "confine",
    [
        "for call in 'openat2', 'preadv2', 'cachestat': deny(call, errno.ENOSYS)",
        "deny('fcntl', errno.EINVAL, os.O_DIRECT)",
        "limit('MEMLOCK', 64 << 10); drop_privileges()",
        "limit('MEMLOCK', 0); drop_privileges()",
        "limit('NOFILE', 48)",
    ],
)
def test_reading_works_without(store, confine):
    run(store, confine)


@pytest.mark.parametrize("overlay", [False, True], ids=["plain", "overlayfs"])
def test_warm_files_are_read_from_the_page_cache_whoever_owns_them(store, overlay, tmp_path):
    """`cachestat` sees nothing of another user's files, nor on overlayfs. Cold files still go past the cache."""
    require(os.geteuid() == 0, "needs root to mount a file system and to become another user")
    code = """
        import os, resource, sys, faulty
        from pathlib import Path
        from confine import NOBODY

        stored = seen = Path(sys.argv[1])
        if sys.argv[2] == "True":
            faulty.unshare_mounts()
            seen = stored.parent / "overlay"
            seen.mkdir()
            faulty.mount_other("overlay", seen, f"lowerdir={stored}:{sys.argv[3]}")
        import numpy, zarrdirect as zd

        array = zd.open(seen, device="cpu")

        def stored_reads():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            assert array[:64].numpy()[:, -1].tolist() == list(range(64))
            return round((resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512 / (64 * 320_000))

        for user in 0, NOBODY:
            os.seteuid(user)
            for file in stored.glob("c/*/*"):
                file.read_bytes()
            warm = stored_reads()
            for file in stored.glob("c/*/*"):
                with file.open() as chunk:
                    os.posix_fadvise(chunk.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            print(warm, stored_reads(), stored_reads())
    """
    assert run_python(code, store, overlay, tmp_path).splitlines() == ["0 1 1", "0 1 1"]


def test_one_core_means_one_thread(store):
    confine = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run(store, confine, "print(threads().count('zarrdirect'))") == "1"


@pytest.fixture
def quota():
    """The file by which a process joins a new cgroup that may use half a core."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller = next((name for name in groups if "cpu" in name.split(",")), "")
    group = Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"), f"zarrdirect-test-{os.getpid()}")
    require(os.access(group.parent, os.W_OK), "needs the right to make a cgroup")
    group.mkdir()
    try:
        setting = group / ("cpu.cfs_quota_us" if controller else "cpu.max")
        require(setting.exists(), "needs the cgroup cpu controller")
        setting.write_text("50000")
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def test_a_cgroup_quota_sizes_the_pool(store, quota):
    confine = f"open('{quota}', 'wb', 0).write(b'0')"
    assert run(store, confine, "print(threads().count('zarrdirect'))") == "1"


def test_no_thread_to_be_had_is_an_error_that_says_so(store):
    code = """
        import sys, zarrdirect as zd
        from confine import *

        drop_privileges()
        limit("NPROC", 0)
        try:
            zd.open(sys.argv[1], device="cpu")
        except zd.Error as error:
            print(error)
    """
    assert "cannot start a thread" in run_python(code, store)


@pytest.mark.parametrize("closed", ["c/3/0", "c/3"])
def test_a_chunk_that_may_not_be_read_is_no_fill_value(store, closed):
    code = """
        import sys, numpy, zarrdirect as zd
        from confine import *

        drop_privileges()
        array = zd.open(sys.argv[1], device="cpu")
        try:
            array[:8]
        except PermissionError as error:
            print(error.key, array[4:6, 0].numpy().tolist())
    """
    (store / closed).chmod(0)
    try:
        assert run_python(code, store) == "c/3/0 [4, 5]"
    finally:
        (store / closed).chmod(0o755)
