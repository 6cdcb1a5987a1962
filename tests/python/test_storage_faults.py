"""Storage that fails or never answers. Each test runs a program on a file system of its own."""

import os
import shutil
import textwrap

import numpy as np
import pytest
from support import require, run_python, write

# `array` is on the faulty file system, and `stored / "c/3"` is the real file of its fourth chunk.
PRELUDE = """
import faulty, os, signal, sys, threading, time
from pathlib import Path
from faulty import inject, mend

stored = Path(sys.argv[1])
mirror = faulty.mount(stored)
import numpy as np, zarrdirect as zd

data, options = np.arange(8000), {"device": "cpu"}
array = zd.open(mirror, timeout=1, **options)

def reads(array, index=...):
    assert (array[index].numpy() == data[index]).all()

def raised(kind, call, *arguments):
    try:
        call(*arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind}")
"""


@pytest.fixture
def run(tmp_path):
    require(os.geteuid() == 0 and os.path.exists("/dev/fuse"), "needs root and /dev/fuse to mount a file system")
    stored = write(tmp_path / "stored", np.arange(8000), chunks=(1000,), compressors=None)
    return lambda code: run_python(PRELUDE + textwrap.dedent(code), stored)


def test_a_failed_call_names_the_chunk_and_an_interrupted_or_short_one_is_finished(run):
    run("""
        import errno, itertools
        for operation, fault in itertools.product(["open", "read"], ["EIO", "ESTALE", "EACCES", "ENOMEM"]):
            inject(stored / "c/3", operation, fault)
            error = raised(zd.Error, array.read)
            assert error.key == "c/3" and os.strerror(getattr(errno, fault)) in str(error), error
            assert fault == "ENOMEM" or error.errno == getattr(errno, fault)
            reads(array, np.s_[4000:])
            mend(stored / "c/3")
            reads(array)
        for operation, fault in ("open", "EINTR"), ("read", "EINTR"), ("read", "short"), ("close", "EIO"):
            inject(stored / "c", operation, fault)
            for io in "auto", "uring", "tokio-uring", "pread":
                reads(zd.open(mirror, io=io, **options))
            mend(stored / "c")
    """)


@pytest.mark.parametrize("operation", ["open", "read"])
def test_a_call_that_never_returns_times_out_by_name_and_the_process_exits(run, operation):
    run(f"""
        inject(stored / "c/3", "{operation}", "stall")
        error = raised(TimeoutError, array.read)
        assert (error.store, error.key) == (str(mirror), "c/3") and "c/3" in str(error)
        reads(array, np.s_[4000:])
        inject(stored / "zarr.json", "{operation}", "stall")
        assert raised(TimeoutError, lambda: zd.open(mirror, timeout=0.2, **options)).key == "zarr.json"
    """)


def test_a_stalled_shard_fails_no_batch_that_was_only_read_together_with_it(run, tmp_path):
    write(tmp_path / "stored/rows", np.arange(400), chunks=(1,), shards=(10,))
    run("""
        arguments = {"batch_size": 2, "shuffle": "uniform", "framework": "numpy", **options}
        expected = np.array(list(zd.Loader(stored / "rows", **arguments)))
        first_uses = [np.argmax((expected // 10 == shard).any(1)) for shard in range(40)]
        inject(stored / f"rows/c/{np.argmax(first_uses)}", "read", "stall")
        batches = iter(zd.Loader(mirror / "rows", timeout=1, **arguments))
        assert all((next(batches) == batch).all() for batch in expected[: max(first_uses)])
        assert raised(TimeoutError, next, batches).key == f"c/{np.argmax(first_uses)}"
    """)


def test_a_close_that_never_returns_holds_up_no_read(run):
    run("""
        inject(stored / "c/3", "close", "stall")
        for _ in range(4):
            reads(array)
        mend(stored / "c/3")
    """)


def test_a_late_answer_overwrites_nothing(run):
    run("""
        inject(stored / "c/3", "read", "stall")
        out = np.zeros(1000, "i8")
        raised(TimeoutError, lambda: array.read(np.s_[3000:4000], out=out))
        out[:], held = -1, [array[:1000].numpy() for _ in range(20)]
        mend(stored / "c/3")
        time.sleep(0.2)
        reads(array)
        assert (out == -1).all() and (np.array(held) == data[:1000]).all()
    """)


def test_a_stalled_read_that_no_one_waits_for_gives_its_memory_to_the_next(run):
    run("""
        tight = zd.open(mirror, timeout=1, memory=4096, **options)
        inject(stored / "c/3", "read", "stall")
        forgotten = tight.submit(np.s_[3000:4000])
        time.sleep(0.3)
        reads(tight, np.s_[:3000])
        assert raised(TimeoutError, forgotten.result).key == "c/3"
    """)


@pytest.mark.parametrize("operation", ["open", "read"])
def test_a_dead_mount_takes_bounded_resources_and_stops_no_other(run, operation, tmp_path):
    many = write(tmp_path / "stored/many", np.arange(2), chunks=(1,), fill_value=-1)
    many.joinpath("zarr.json").write_text(many.joinpath("zarr.json").read_text().replace("2\n", "300\n", 1))
    for chunk in range(2, 300):
        shutil.copy(many / "c/0", many / f"c/{chunk}")
    run(f"""
        dead = zd.open(mirror / "many", timeout=0.2, **options)
        patient = zd.open(mirror / "many", timeout=None, **options)
        assert dead.shape == (300,)
        inject(stored / "many/c", "{operation}", "stall")
        under_way = patient.submit()
        time.sleep(0.3)
        reads(zd.open(stored, timeout=20, **options))
        del under_way
        for _ in range(4):
            raised(TimeoutError, dead.read)
        assert len(os.listdir("/proc/self/fd")) < 280 and len(os.listdir("/proc/self/task")) < 280
        mend(stored / "many/c")
        assert patient[-1].numpy() == 0
    """)


@pytest.mark.parametrize("host", ["this file system", "a mount of its own"])
def test_a_dead_mount_inside_a_store_holds_no_compute_thread_and_stops_no_other_file(run, host):
    """The paths into the mount are cached, so that opening them goes straight to its server."""
    run(f"""
        import confine, shutil
        store = stored.parent / "host/store"
        store.parent.mkdir()
        if {host != "this file system"}:
            faulty.mount_other("tmpfs", store.parent)
        shutil.copytree(stored, store / "inner")
        shutil.copytree(stored, store / "outer")
        confine.limit("NOFILE", 64)
        options["threads"] = 1
        inner, outer = (zd.open(store / name, timeout=1, **options) for name in ("inner", "outer"))
        # One mount comes to lie inside a store that is open, and one over a whole store.
        faulty.mount_other(mirror / "c", store / "inner/c")
        reads(inner)
        inject(stored / "c", "open", "stall")
        for _ in range(3):
            assert raised(TimeoutError, inner.read).key.startswith("c/")
        reads(outer)
        faulty.mount_other(mirror, store / "outer")
        raised(TimeoutError, outer.read)
        mend(stored / "c")
    """)


def test_an_idle_handle_keeps_no_drive_from_being_unmounted(run):
    run("""
        import shutil
        drive = stored.parent / "drive"
        drive.mkdir()
        faulty.mount_other("tmpfs", drive)
        idle = zd.open(shutil.copytree(stored, drive / "store"), **options)
        reads(idle)
        faulty.unmount(drive)
        raised(FileNotFoundError, idle.read)
    """)


def test_ctrl_c_ends_any_wait_and_the_handle_still_works(run):
    run("""
        # A shell starts a background job with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        patient, loader = zd.open(mirror, timeout=None, **options), zd.Loader(mirror, batch_size=8000, **options)
        inject(stored / "c/3", "read", "stall")
        inject(stored / "zarr.json", "read", "stall")
        into = lambda: patient.read(out=np.empty_like(data))
        submitted = lambda: patient.submit().result()
        for wait in patient.read, into, submitted, lambda: list(loader), lambda: zd.open(mirror):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            raised(KeyboardInterrupt, wait)
        mend(stored / "c/3")
        reads(patient)
    """)


def test_a_loader_times_out_by_name_and_goes_on_in_the_next_epoch(run):
    run("""
        for shuffle in False, "chunks":
            loader = zd.Loader(mirror, batch_size=500, shuffle=shuffle, framework="numpy", timeout=1, **options)
            inject(stored / "c/3", "read", "stall")
            assert raised(TimeoutError, list, loader).key == "c/3"
            mend(stored / "c/3")
            loader.set_epoch(5)
            assert sorted(np.concatenate(list(loader))) == list(data)
    """)


def test_a_child_forked_in_the_middle_of_a_read_reads_and_so_does_its_parent(run):
    run("""
        patient = zd.open(mirror, timeout=None, memory=4096, **options)
        inject(stored / "c/3", "read", "stall")
        under_way = patient.submit()
        time.sleep(0.2)
        if (child := os.fork()) == 0:
            assert "forked" in str(raised(zd.Error, under_way.result))
            reads(patient, np.s_[4000:])
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        mend(stored / "c/3")
        assert (under_way.result().numpy() == data).all()
    """)


def test_time_spent_suspended_is_no_stall(run):
    run("""
        import subprocess
        inject(stored / "c/3", "read", "stall")
        own = os.getpid()
        subprocess.Popen(f"sleep 0.2; kill -STOP {own}; sleep 2; kill -CONT {own}; rm {stored}/c/3.read", shell=True)
        reads(zd.open(mirror, timeout=1.5, **options))
    """)
