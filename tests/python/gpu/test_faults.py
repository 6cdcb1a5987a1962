"""Whatever is missing, old, broken or stuck, a read takes the next best path or gives a clear error."""

import json
from textwrap import dedent

import numcodecs
import numpy as np
import pytest
import zarr
from rig import in_new_process
from support import require, values, write

DATA = np.repeat(values((6, 600)), 50, axis=1)

PROGRAM = """
    import os, time, warnings
    expected = np.load(sys.argv[1] + "/expected.npy")

    def open_array(name, **options):
        return zd.open(f"{sys.argv[1]}/{name}", **{"device": "cuda:0", "decode": "gpu", **options})

    def attempt(array, rows=slice(None)):
        '''"right", or the error.'''
        try:
            assert np.array_equal(array[rows].numpy(), expected[rows])
            return "right"
        except zd.Error as error:
            return f"{type(error).__mro__[2].__name__}: {error}"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs code that has `open_array` and `attempt`, under a simulator of its own."""
    folder = tmp_path_factory.mktemp("faults")
    np.save(folder / "expected.npy", DATA)
    # Its streams are too short to be tiled.
    write(folder / "blosc", DATA, chunks=(1, 6000), zarr_format=2, compressors=numcodecs.Blosc())
    write(folder / "zstd", DATA, chunks=(1, 30_000), zarr_format=2, compressors=numcodecs.Zstd())
    return lambda code, **environment: in_new_process(dedent(PROGRAM) + dedent(code), folder, **environment)


def test_neither_importing_nor_opening_starts_cuda_so_a_forked_child_can(run):
    code = """
        array = open_array("zstd")
        array.shape, array.stats(), repr(array), array.read(0, device="cpu")
        assert "libcuda" not in open("/proc/self/maps").read()
        if os.fork() == 0:
            print(attempt(array), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(code) == "right"


@pytest.mark.parametrize("starter", ["held = array[0]", "import consumer; consumer.set_device(0); held = None"])
def test_a_child_forked_after_cuda_started_is_told_to_spawn_and_still_reads_to_the_cpu(starter, run):
    code = f"""
        array = open_array("zstd")
        {starter}
        if os.fork() == 0:
            del held
            print(attempt(array), open_array("zstd", device="auto")[0].device, flush=True)
            array.close()
            sys.exit()
        assert os.wait()[1] == 0
        print(attempt(array))
    """
    child, parent = run(code, LOCAL_RANK="0").splitlines()
    assert '"spawn"' in child and child.endswith(" cpu") and parent == "right"


@pytest.mark.parametrize("device", ["cuda:0", "pinned"])
def test_a_forked_child_cannot_look_into_its_parents_tensor(device, run):
    code = f"""
        held = open_array("zstd", device="{device}")[0]
        if os.fork() == 0:
            try:
                held.numpy()
            except zd.Error as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert '"spawn"' in run(code)


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CUDA_SIM_MISSING": "cuStreamQuery"}, "undefined symbol: cuStreamQuery"),
        ({"CUDA_SIM": "driver_version=11080"}, "supports CUDA 11.8"),
        ({"CUDA_SIM_FAIL": "cuInit:803"}, "cuInit failed"),
        ({"CUDA_SIM": "devices=0"}, "sees 0 GPUs"),
    ],
)
def test_without_a_usable_driver_auto_is_the_cpu_and_a_named_gpu_is_an_error(environment, cause, run):
    code = 'print(open_array("zstd", device="auto")[0].device, attempt(open_array("zstd")))'
    printed = run(code, LOCAL_RANK="0", **environment)
    assert printed.startswith("cpu RuntimeError: cuda:0 is not available: ") and cause in printed


def test_the_oldest_driver_takes_the_kernels(run):
    assert run('print(attempt(open_array("blosc")))', CUDA_SIM="driver_version=12000,compute_capability=70") == "right"


def test_with_only_the_driver_the_gpu_decodes_every_codec(run):
    code = """
        warnings.simplefilter("error")
        for array in map(open_array, ["blosc", "zstd"]):
            print(attempt(array), array.stats()["chunks_gpu"])
    """
    assert run(code, CUDA_SIM_MISSING="libnvcomp.so.5,libnvcomp.so.6,libcufile.so.0") == "right 30\nright 6"


def test_an_nvcomp_older_than_5_3_is_not_used(tmp_path):
    checks = doctor(tmp_path, CUDA_SIM="nvcomp5_version=5200,compute_capability=60", CUDA_SIM_MISSING="libnvcomp.so.6")[
        0
    ]
    assert "nvCOMP 5.2.0 is not supported" in checks["nvCOMP"]["detail"]


def test_a_decoder_runs_only_once_a_read_needs_it(run):
    code = """
        for name, decode in ("blosc", "cpu"), ("zstd", "cpu"), ("blosc", "gpu"):
            assert attempt(open_array(name, decode=decode), 0) == "right"
        ran = [name for name, count in cuda_sim.report().items() if name.startswith("launches.") and count]
        print(*(name.removeprefix("launches.") for name in ran), cuda_sim.get("nvcomp_calls") > 0)
    """
    faults = "kernel.decode_blosclz:700,kernel.check_crc32c:700,kernel.zstd_walk:700"
    assert run(code, CUDA_SIM_FAIL=faults) == "assemble decode_lz4 False"


def test_a_self_check_that_kills_the_context_says_so_and_promises_no_fall_back(run):
    code = 'warnings.simplefilter("error"); print(attempt(open_array("blosc")))'
    printed = run(code, CUDA_SIM_FAIL="kernel.decode_lz4:700")
    assert "during the self-check of the LZ4 kernel" in printed and "sticky" in printed


@pytest.mark.parametrize(
    ("environment", "switched_off", "still_on"),
    [
        # Assembly's check makes two launches, and the decoder's is tried twice.
        ({"CUDA_SIM_FAIL": "cuLaunchKernel:701:2:2"}, "the tiled Zstd decoder", 30),
        ({"CUDA_SIM": "compute_capability=60"}, "the assemble kernel", 0),
        ({"CUDA_SIM_FAIL": "cuModuleLoadDataEx:222"}, "the assemble kernel", 0),
    ],
)
def test_a_route_that_fails_its_self_check_is_switched_off_with_a_warning(environment, switched_off, still_on, run):
    code = """
        with warnings.catch_warnings(record=True) as caught:
            forced = attempt(open_array("zstd"))
            print(attempt(open_array("zstd", decode="auto")), [str(warning.message) for warning in caught])
        print(forced)
        blosc = open_array("blosc")
        attempt(blosc)
        print(blosc.stats()["chunks_gpu"])
    """
    auto, forced, other = run(code, **environment).splitlines()
    assert auto.startswith("right") and f"{switched_off} failed its self-check on cuda:0" in auto
    assert forced.startswith("RuntimeError") and "doctor" in forced
    assert int(other) == still_on


def test_without_kernels_out_is_still_written_after_its_owners_work(run):
    code = """
        import consumer
        warnings.simplefilter("ignore")
        attempt(open_array("zstd", decode="auto"))
        consumer.set_device(0)
        out = consumer.DlpackBuffer(expected.shape, consumer.Stream())
        cuda_sim.stall(out.stream.cuda_stream)
        out.stream.fill(out.address, out.size, 7)
        read = open_array("zstd", decode="auto").submit(out=out)
        time.sleep(0.3)
        cuda_sim.resume()
        read.result()
        print(np.array_equal(out.numpy(), expected))
    """
    assert run(code, CUDA_SIM="compute_capability=60") == "True"


def test_without_kernels_a_tensor_larger_than_the_pinned_buffer_arrives_whole(tmp_path):
    write(tmp_path, np.arange(5_000_000, dtype="i4"), chunks=(1_000_000,), compressors=None)
    code = "print(np.array_equal(zd.open(sys.argv[1], device='cuda:0').read().numpy(), np.arange(5_000_000)))"
    assert in_new_process(code, tmp_path, CUDA_SIM="compute_capability=60") == "True"


LEAKS = """
        def live():
            # Abandoned work frees its memory when it ends, and closing a handle returns that to the driver.
            names = ["device_bytes", "pinned_bytes", "events", "cufile_handles", "cufile_buffers"]
            open_array("zstd").close()
            return [cuda_sim.get(f"live_{name}") for name in names]

        def assert_no_leak(before):
            deadline = time.monotonic() + 20
            while live() != before:
                assert time.monotonic() < deadline, (live(), before)
                time.sleep(0.002)
"""


@pytest.mark.parametrize(("code", "io"), [(2, "auto"), (701, "auto"), (701, "cufile")])
def test_any_one_failed_call_is_survived_or_reported_and_leaks_nothing(code, io, run):
    program = f"""
        array = open_array("zstd", io="{io}", memory="3MiB")
        attempt(array, 0)
        time.sleep(0.1)
        before, errors = live(), 0
        for skip in range(1000):
            cuda_sim.reset()
            cuda_sim.fail("*", {code}, skip)
            outcome = attempt(array, slice(2))
            assert outcome == "right" or "({code})" in outcome, outcome
            errors += outcome != "right"
            assert_no_leak(before)
            if cuda_sim.get("faults") == 0:
                break
            assert attempt(array, 5) == "right"
            assert_no_leak(before)
        print(errors, skip)
    """
    errors, calls = map(int, run(LEAKS + program).split())
    assert 10 < errors <= calls < 999


def test_a_failed_launch_frees_nothing_under_the_uploads_before_it(run):
    code = """
        array = open_array("blosc")
        attempt(array, 0)
        cuda_sim.set("hang", 1)
        cuda_sim.fail("cuLaunchKernel", 701)
        failed, next_read = attempt(array, 1), array.submit(2)
        time.sleep(0.2)
        cuda_sim.set("hang", 0)
        print("(701)" in failed, np.array_equal(next_read.result().numpy(), expected[2]))
    """
    assert run(code) == "True True"


@pytest.mark.parametrize("skip", [0, 3, 8, 15, 25, 40, 55])
def test_a_call_that_fails_while_the_device_starts_condemns_nothing(skip, run):
    code = """
        warnings.simplefilter("error")
        array = open_array("zstd")
        attempt(array, 0)
        print(attempt(array), cuda_sim.get("faults"), array.stats()["chunks_cpu"])
    """
    assert run(code, CUDA_SIM_FAIL=f"*:{2 if skip % 2 else 701}:{skip}:1") == "right 1 0"


def test_after_a_fault_that_kills_the_context_every_read_says_so_and_other_devices_work(run):
    code = """
        array = open_array("blosc")
        attempt(array, 0)
        cuda_sim.fail("kernel.decode_lz4", 700)
        print(attempt(array), attempt(array), attempt(open_array("blosc", device="cuda:1")), sep="\\n")
    """
    first, second, other = run(code).splitlines()
    assert "ILLEGAL_ADDRESS" in first and "/blosc" in first and "sticky" in second and other == "right"


def test_a_stuck_gpu_times_out_or_is_interrupted_and_its_memory_is_kept_until_it_moves(run):
    code = """
        import signal
        attempt(open_array("zstd"), 0)
        time.sleep(0.1)
        before = live()
        cuda_sim.set("hang", 1)
        print(attempt(open_array("zstd", timeout=0.3)))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            attempt(open_array("zstd"))
        except KeyboardInterrupt:
            print("interrupted")
        cuda_sim.set("hang", 0)
        print(attempt(open_array("zstd")))
        assert_no_leak(before)
    """
    timed_out, *rest = run(LEAKS + code).splitlines()
    assert timed_out.startswith("TimeoutError") and "waiting for the GPU" in timed_out
    assert rest == ["interrupted", "right"]


def test_the_process_exits_with_reads_and_tensors_outstanding(run):
    code = """
        array = open_array("zstd", io="cufile")
        held, capsule = array[0], array[1].__dlpack__(stream=1)
        reads = [array.submit() for _ in range(8)]
        print("done")
    """
    assert run(code) == "done"


@pytest.mark.parametrize(
    ("environment", "printed"),
    [
        ({"CUDA_SIM_FAIL": "cuFileRead:0:0:2"}, "right"),
        ({"CUDA_SIM_FAIL": "cuFileBufRegister:5036"}, "right"),
        ({"CUDA_SIM": "gds=0"}, "right"),
        ({"CUDA_SIM_FAIL": "cuFileRead:5"}, ".0: cuFileRead: Input/output error"),
        ({"CUDA_SIM_FAIL": "cuFileRead:5011"}, ".0: cuFileRead failed with code 5011"),
        ({"CUDA_SIM_FAIL": "cuFileHandleRegister:5008"}, "this file system has no GPUDirect Storage"),
        ({"CUDA_SIM": "udev=0"}, "without a udev database"),
        ({"CUDA_SIM_FAIL": "cuFileHandleRegister:5030"}, "without a udev database"),
        ({"CUDA_SIM_MISSING": "libcufile.so.0"}, 'use io="auto"'),
    ],
)
def test_cufile_by_name_reads_or_says_why_not(environment, printed, run):
    assert printed in run('print(attempt(open_array("zstd", io="cufile")))', **environment)


OLD_CUFILE = {"CUDA_SIM_MISSING": "cuFileSetParameterBool,cuFileGetParameterBool"}


@pytest.mark.parametrize(
    ("environment", "cached", "direct"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"CUFILE_USE_PCIP2PDMA": "false"}, False, False),
        ({"CUDA_SIM": "gds=0"}, False, False),
        ({"CUDA_SIM_MISSING": "cuFileSetParameterBool"}, False, False),
        (OLD_CUFILE, False, False),
        ({**OLD_CUFILE, "CUFILE_ALLOW_COMPAT_MODE": "false"}, False, True),
        ({**OLD_CUFILE, "CUFILE_ALLOW_COMPAT_MODE": "false", "CUFILE_FORCE_COMPAT_MODE": "true"}, False, False),
        ({"CUDA_SIM_MISSING": "libcufile.so.0"}, False, False),
        ({"CUDA_SIM_FAIL": "cuFileHandleRegister:5008"}, False, False),
        ({"CUDA_SIM_FAIL": "cuFileRead:5"}, False, False),
    ],
)
def test_auto_uses_cufile_only_for_cold_data_on_a_proven_direct_path(environment, cached, direct, tmp_path):
    np.save(tmp_path / "expected.npy", data := values((1, 300_000), "f8"))
    write(tmp_path / "a", data, chunks=data.shape, compressors=None)
    code = f"""
        import json, os
        if not {cached}:
            file = os.open(sys.argv[1] + "/a/c/0/0", os.O_RDONLY)
            os.fsync(file)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        array = zd.open(sys.argv[1] + "/a", device="cuda:0")
        assert np.array_equal(array.read().numpy(), np.load(sys.argv[1] + "/expected.npy"))
        print(json.dumps({{**cuda_sim.report(), **array.stats()}}))
    """
    counts = json.loads(in_new_process(code, tmp_path, **{"CUFILE_USE_PCIP2PDMA": "true", **environment}))
    assert counts["cufile_direct_bytes"] == counts["bytes_cufile"] == (data.nbytes if direct else 0)
    assert counts["cufile_compat_bytes"] == counts["cufile_bounced_bytes"] == 0


def test_a_file_system_that_cufile_refuses_is_not_offered_again(tmp_path):
    write(tmp_path, np.ones((4, 1 << 20), "u1"), chunks=(1, 1 << 20), compressors=None)
    code = """
        import glob, os
        array = zd.open(sys.argv[1], device="cuda:0")
        for row in range(4):
            file = os.open(f"{sys.argv[1]}/c/{row}/0", os.O_RDONLY)
            os.fsync(file)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
            assert array[row].numpy().all()
        print(cuda_sim.get("calls.cuFileHandleRegister"))
    """
    assert in_new_process(code, tmp_path, CUDA_SIM="udev=0", CUFILE_USE_PCIP2PDMA="true") == "1"


# Gives the process a /proc and a /dev of its own, which show what `sys.argv[2:]` names and only what else it needs.
PRETEND = """
    import ctypes, os
    libc, MS_BIND, MS_REC, MS_PRIVATE, CLONE_NEWNS = ctypes.CDLL(None), 1 << 12, 1 << 14, 1 << 18, 1 << 17
    if libc.unshare(CLONE_NEWNS) or libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None):
        print("cannot mount")
        sys.exit()
    real = os.path.join(sys.argv[1], "real")
    os.mkdir(real)
    assert libc.mount(b"/proc", real.encode(), None, MS_BIND | MS_REC, None) == 0
    for folder in (b"/proc", b"/dev"):
        assert libc.mount(b"none", folder, b"tmpfs", 0, None) == 0
    for name in ("self", "meminfo"):
        os.symlink(f"{real}/{name}", f"/proc/{name}")
    for path in sys.argv[2:]:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        open(path, "w").close()
"""
MODULES, LOADED, NODE = "/proc/modules", "/proc/driver/nvidia-fs/version", "/dev/nvidia-fs0"


@pytest.mark.parametrize(
    ("version", "paths", "printed"),
    [
        (1140, [MODULES, LOADED], "there is no /dev/nvidia-fs0"),
        (1140, [LOADED, NODE], "there is no /proc/modules"),
        (1200, [LOADED, NODE], "there is no /proc/modules"),
        (1140, [MODULES, LOADED, NODE], "read"),
    ],
)
def test_cufile_is_not_opened_where_it_would_close_standard_input_or_spin(version, paths, printed, tmp_path):
    write(tmp_path / "a", np.ones(8, "u1"), compressors=None)
    code = """
        assert zd.open(sys.argv[1] + "/a", device="cuda:0").read().numpy().all()
        try:
            zd.open(sys.argv[1] + "/a", device="cuda:0", io="cufile").read()
            print("read")
        except zd.Error as error:
            print(error)
    """
    found = in_new_process(dedent(PRETEND) + dedent(code), tmp_path, *paths, CUDA_SIM=f"cufile_version={version}")
    require(found != "cannot mount", "needs the right to make a mount namespace")
    assert printed in found


def doctor(tmp_path, *options, **environment):
    """The checks by name, the exit status, and whether cuFile was opened."""
    (tmp_path / "file").write_bytes(bytes(8192))
    code = """
        status = zd._native.main(["zarrdirect", "doctor", "--json", *sys.argv[1:]])
        print(status, cuda_sim.report().get("calls.cuFileDriverOpen", 0))
    """
    report, last = in_new_process(code, tmp_path, *options, CUDA_VISIBLE_DEVICES="0", **environment).rsplit("\n", 1)
    status, opened = map(int, last.split())
    return {check["name"]: check for check in json.loads(report)["checks"]}, status, opened > 0


def test_doctor_checks_every_route_and_finds_an_nvcomp_that_misreads_only_zstd_frames_of_many_blocks(tmp_path):
    checks, status, _ = doctor(tmp_path, "--io=cufile", CUDA_SIM="nvcomp_largest=1000000")
    assert status == 1 and checks.pop("cuda:0 nvCOMP's Zstd")["status"] == "failed"
    on_gpu = [name for name in checks if name.startswith("cuda:0 ")]
    assert len(on_gpu) == 14 and {"io_uring", "O_DIRECT", "locked memory"} < checks.keys()
    assert all(checks[name]["status"] == "ok" for name in [*on_gpu, "driver", "nvCOMP", "GPUDirect Storage"])


def test_doctor_gives_a_remedy_for_what_is_missing(tmp_path):
    missing = "nvcompGetProperties,cuCtxRecordEvent"
    checks, status, opened = doctor(tmp_path, CUDA_SIM="gds=0,driver_version=13000", CUDA_SIM_MISSING=missing)
    assert status == 0 and "zarrdirect[cu13]" in checks["nvCOMP"]["remedy"] and "555" in checks["hand-over"]["remedy"]
    assert not opened and "--io cufile" in checks["GPUDirect Storage"]["detail"]
    assert checks["GPUDirect Storage"]["status"] == checks["cuda:0 nvCOMP's Zstd"]["status"] == "missing"


def test_sparse_rows_are_refused_if_their_kernel_fails_its_self_check(tmp_path):
    attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": [2, 3]}
    matrix = zarr.create_group(tmp_path).create_group("X", attributes=attributes)
    for name, stored in {"data": [5, 6], "indices": [2, 0], "indptr": [0, 1, 2]}.items():
        matrix.create_array(name, data=np.array(stored))
    code = """
        try:
            print(next(iter(zd.Loader(sys.argv[1], "X", device="cuda:0", framework="dlpack"))).numpy().tolist())
        except zd.Error as error:
            print(error)
    """
    assert "[[0, 0, 5]]" in in_new_process(code, tmp_path)
    # Assembly's check makes the first two launches.
    printed = in_new_process(code, tmp_path, CUDA_SIM_FAIL="cuLaunchKernel:701:2")
    assert "the kernel for sparse rows does not work" in printed
