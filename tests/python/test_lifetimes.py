"""Exit, fork and threads while reads are under way, and a short soak."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import ROOT
from support import assert_same, run_python, values, write

import zarrdirect as zd

DATA = values((64, 20_000))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("store"), DATA, chunks=(2, 5000), shards=(8, 20_000))


@pytest.mark.parametrize("ending", ["", "sys.exit()", "ctypes.CDLL(None).exit(0)"])
def test_a_process_exits_quietly_while_threads_futures_and_loaders_read(store, ending):
    code = f"""if True:
        import ctypes, sys, threading, time, numpy as np, zarrdirect as zd

        array = zd.open(sys.argv[1], device="cpu", io="pread")
        def for_ever(work):
            while True:
                try:
                    work()
                except zd.Error as error:
                    assert "exiting" in str(error)
        for work in array.read, lambda: array.read(out=np.empty(array.shape, "f4")), lambda: list(zd.Loader(array)):
            threading.Thread(target=for_ever, args=[work], daemon=True).start()
        futures = [array.submit(out=np.empty(array.shape, "f4")) for _ in range(10)]
        batches = iter(zd.Loader(array, batch_size=4, shuffle="chunks"))
        next(batches)
        time.sleep(0.1)
        {ending}
    """
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", code, store], capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")


def test_tensors_outlive_their_loader_and_the_interpreter(store):
    code = """
        import atexit, ctypes, gc, os, sys, numpy as np, zarrdirect as zd

        loader = zd.Loader(sys.argv[1], batch_size=8, framework="dlpack", device="cpu")
        tensors = list(loader)
        views, last = [np.from_dlpack(tensor) for tensor in tensors], tensors[-1]
        loader.close()
        del loader, tensors
        gc.collect()
        expected = zd.open(sys.argv[1], device="cpu").read().numpy()

        class Last:
            def __del__(self, views=views, expected=expected, write=os.write):
                write(1, b"intact" if b"".join(view.tobytes() for view in views) == expected.tobytes() else b"changed")
        sys.last = Last()

        # A consumer written in C takes a tensor, and frees it once the interpreter is gone.
        api, capsule, used = ctypes.pythonapi, ctypes.py_object(last.__dlpack__(max_version=(1, 0))), b"used_dltensor"
        api.PyCapsule_GetPointer.restype = ctypes.c_void_p
        managed = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
        api.PyCapsule_SetName(capsule, used)
        deleter = ctypes.c_void_p.from_address(managed + 16)
        assert getattr(ctypes.CDLL(None), "__cxa_atexit")(deleter, ctypes.c_void_p(managed), None) == 0
    """
    assert run_python(code, store) == "intact"


def test_children_that_are_forked_while_other_threads_read_can_read(store):
    code = """
        import os, signal, sys, threading, numpy as np, zarrdirect as zd

        array = zd.open(sys.argv[1], device="cpu", cache="1MiB")
        loader, expected = zd.Loader(array, batch_size=8, framework="numpy"), array[:8].numpy()
        def for_ever(work):
            while True:
                work()
        into = lambda: array.submit(0, out=np.empty_like(expected[0])).result()
        for work in into, lambda: zd.open(sys.argv[1], device="cpu")[0], lambda: next(iter(loader)):
            threading.Thread(target=for_ever, args=[work], daemon=True).start()
        for _ in range(40):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                anew = zd.open(sys.argv[1], device="cpu").read(np.s_[:8], out=expected * 0)
                got = array[:8], anew, next(iter(loader))
                os._exit(not all((np.asarray(batch) == expected).all() for batch in got))
            assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code, store)


@pytest.mark.parametrize("settings", [{}, {"memory": 4096, "io": "pread"}, {"cache": "200kB", "threads": 3}], ids=str)
def test_many_threads_share_one_handle(store, settings):
    array = zd.open(store, device="cpu", **settings)

    def read(seed):
        rng = np.random.default_rng(seed)
        rows, start = rng.integers(0, 64, 3), rng.integers(0, 20_000)
        array.submit(rows)
        assert_same(array[rows, start:].numpy(), DATA[rows, start:])

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(read, range(300)))


def test_memory_threads_and_descriptors_stay_flat_under_random_faults():
    command = [sys.executable, ROOT / "benches/soak.py", "--seconds", "9"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"right values", "errors that name the chunk"} <= json.loads(done.stdout)["outcomes"].keys()
