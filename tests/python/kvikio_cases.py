"""Calls of kvikIO's API on host buffers, each with an outcome that any faithful package shares.

python kvikio_cases.py PACKAGE FUNCTION FOLDER [ARGUMENT ...]     writes a function's outcomes to FOLDER/result.json
"""

import array
import hashlib
import importlib
import inspect
import json
import mmap
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

BUILT_INS = (RuntimeError, KeyError, IndexError, OverflowError, ValueError, TypeError)

SETTINGS = [
    "compat_mode",
    "num_threads",
    "task_size",
    "gds_threshold",
    "bounce_buffer_size",
    "http_max_attempts",
    "http_timeout",
    "http_status_codes",
    "auto_direct_io_read",
    "auto_direct_io_write",
    "remote_io_backend",
]

DATA = np.random.default_rng(0).integers(0, 256, 9_000_001, "u1")


def digest(buffer):
    return hashlib.sha256(bytes(buffer)).hexdigest()


def outcome(function, *arguments, **options):
    """The result as text, or the first built-in that catches the exception."""
    try:
        return repr(function(*arguments, **options))
    except BUILT_INS as error:
        return next(kind.__name__ for kind in BUILT_INS if isinstance(error, kind))


def filled(read, size, *arguments, **options):
    """What `read` returns, and what a buffer of `size` bytes then holds."""
    buffer = np.zeros(size, "u1")
    count = read(buffer, *arguments, **options)
    return count if isinstance(count, int) else count.get(), digest(buffer)


def signatures(kvikio):
    """Each public name, with the names and defaults of its arguments."""

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(one.name, one.kind.name, repr(one.default)) for one in parameters if one.name != "self"]

    numpy, zarr = (importlib.import_module(f"{kvikio.__name__}.{name}") for name in ("numpy", "zarr"))
    found = {name: getattr(kvikio, name) for name in kvikio.__all__}
    found |= {"IOFuture": kvikio.cufile.IOFuture, "IOFutureStream": kvikio.cufile.IOFutureStream}
    found |= {name: getattr(numpy, name) for name in ("fromfile", "tofile", "LikeWrapper")}
    found |= {"GDSStore.get": zarr.GDSStore.get, "defaults.get": kvikio.defaults.get}
    found |= {"CuFile()": kvikio.CuFile.__init__, "Mmap()": kvikio.Mmap.__init__}
    for name, value in list(found.items()):
        if inspect.isclass(value):
            found |= {f"{name}.{member}": getattr(value, member) for member in dir(value) if member[0] != "_"}
    # kvikIO's decorator hides the arguments of the first, and the second is left out.
    del found["clear_page_cache"], found["nsys_plugin_search_dir"]
    return {
        name: arguments(value) if inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value) else "present"
        for name, value in found.items()
    }


def settings(kvikio):
    return {name: outcome(kvikio.defaults.get, name) for name in SETTINGS}


def changed_settings(kvikio):
    defaults = kvikio.defaults

    def within(*config):
        with defaults.set(*config):
            inside = settings(kvikio)
        return inside, settings(kvikio)

    counts = ("num_threads", "task_size", "gds_threshold", "bounce_buffer_size", "http_max_attempts", "http_timeout")
    configs = [(name, value) for name in (*counts, "auto_direct_io_read") for value in (0, -1, 3, 2.5, "3", True)]
    configs += [("http_status_codes", value) for value in ([404], [], 404)]
    configs += [("compat_mode", value) for value in (kvikio.CompatMode.OFF, 2, "on")]
    configs += [({"num_threads": 2, "task_size": 4096},), ("no_such", 1), (), ("task_size",), (1, 2), ("a", 1, 2)]
    return {repr(config): outcome(within, *config) for config in configs} | {"get": outcome(defaults.get, "no_such")}


def reads(kvikio):
    DATA.tofile("data")
    rng, found = np.random.default_rng(1), {}
    spans = [(0, 0), (0, DATA.size + 9), (DATA.size, 0), (1, DATA.size - 1), (2, DATA.size - 1), (1, DATA.size)]
    spans += [(int(size), int(rng.integers(DATA.size - size))) for size in 2 ** rng.uniform(0, 23, 12)]
    for direct in (False, True):
        with kvikio.defaults.set("auto_direct_io_read", direct), kvikio.CuFile(Path("data")) as file:
            for size, offset in spans:
                for method, task_size in (("read", None), ("pread", 1 << 16)):
                    read = getattr(file, method)
                    found[f"{direct} {method} {size} {offset}"] = outcome(
                        filled, read, size + 3, size, offset, task_size
                    )
    with kvikio.CuFile(b"data") as file:
        for arguments in [(), (None, 5), (11,), (-1,), (1, -1), (1e1,), (4, 0, 0), ("1",)]:
            found[repr(arguments)] = outcome(filled, file.read, 10, *arguments)
    return found


def buffers(kvikio):
    DATA.tofile("data")
    kinds = {
        "bytearray": bytearray(9),
        "memoryview": memoryview(bytearray(20))[3:12],
        "array": array.array("d", [0, 0]),
        "mmap": mmap.mmap(-1, 100),
        "big-endian": np.zeros((3, 4), ">i4"),
        "Fortran": np.zeros((3, 4), "f2", "F"),
        "no dimensions": np.zeros((), "c16"),
        "empty": np.zeros((0, 4)),
        "structured": np.zeros(3, "u1,f4"),
        "strided": np.zeros(10)[::2],
        "reversed": np.zeros(10)[::-1],
        "list": [1, 2],
        "None": None,
    }
    with kvikio.CuFile("data") as file:
        return {name: outcome(lambda b: (file.read(b), digest(b)), buffer) for name, buffer in kinds.items()}


def writes(kvikio):
    def written(flags, direct, size, offset, skipped):
        DATA[:10_000].tofile("out")
        with kvikio.defaults.set("auto_direct_io_write", direct), kvikio.CuFile("out", flags) as file:
            counts = file.write(DATA[skipped:], size, offset), file.pwrite(b"tail", file_offset=3).get()
        return counts, digest(Path("out").read_bytes())

    spans = [(0, 50_000, 0), (100, 7, 1), (None, 0, 0), (8 << 20, 4096, 4080), (6_000_000, 2_000_001, 5)]
    cases = [(flags, direct, *span) for flags in ("w", "r+") for direct in (False, True) for span in spans]
    return {repr(case): outcome(written, *case) for case in cases}


def handles(kvikio):
    def opened(flags):
        Path("file").write_bytes(b"0123456789")
        with kvikio.CuFile("file", flags) as file:
            state = file.closed, file.open_flags(), os.fstat(file.fileno()).st_size, file.is_direct_io_supported()
            used = outcome(file.write, b"abc"), outcome(filled, file.read, 3)
        after = outcome(file.open_flags), outcome(filled, file.read, 3), file.is_direct_io_supported()
        return state, used, after, file.closed, file.fileno(), file.close()

    every = ("r", "rb", "r+", "r+b", "rb+", "w", "wb", "w+", "a", "x", "+", "", None)
    found = {f"flags {flags}": outcome(opened, flags) for flags in every}
    for path in ("missing", "missing/file", "file/file", ".", 3):
        found[f"path {path}"] = outcome(lambda path: filled(kvikio.CuFile(path).read, 1), path)
    kvikio.CuFile("new", "w").close()
    found["permissions"] = oct(os.stat("new").st_mode)
    found["full disk"] = outcome(kvikio.CuFile("/dev/full", "w").write, b"abc")
    return found


def mapped(kvikio):
    DATA[:100].tofile("data")
    Path("empty").touch()

    def opened(*arguments):
        file = kvikio.Mmap(*arguments)
        sizes = [file.initial_map_size(), file.initial_map_offset(), file.file_size(), file.closed()]
        spans = [(), (0,), (5,), (None, 10), (None, 100), (None, 101), (50, 10), (51, 10), (5, 9), (201,)]
        results = [outcome(filled, read, 200, *span) for read in (file.read, file.pread) for span in spans]
        if sizes[2] == 0:
            # kvikIO cannot close an empty file.
            return sizes, results
        file.close()
        sizes += [file.initial_map_size(), file.initial_map_offset(), file.file_size(), file.closed()]
        return sizes, results, outcome(filled, file.read, 200)

    windows = [(), (50, 10), (None, 10), (0,), (101,), (None, 100), (None, 101), (1, 99), (2, 99)]
    cases = [("data", "r", *window) for window in windows] + [("empty",), ("missing",), ("data", "r+")]
    return {repr(case): outcome(opened, *case) for case in cases} | {"w": outcome(kvikio.Mmap, "other", "w")}


def page_cache(kvikio):
    DATA.tofile("data")
    spans = [(), (1,), (4095, 2), (DATA.size - 1, 1 << 20), (DATA.size,), (DATA.size + 1, 5)]
    found = {repr(span): outcome(kvikio.get_page_cache_info, "data", *span) for span in spans}
    with open("data", "rb") as opened:
        for kind, file in {"path": Path("data"), "descriptor": opened.fileno(), "object": opened}.items():
            Path("data").read_bytes()
            found[kind] = repr((kvikio.drop_file_page_cache(file), kvikio.get_page_cache_info(file)))
    for file in ("missing", 1.5, 999, -1):
        found[repr(file)] = [outcome(call, file) for call in (kvikio.get_page_cache_info, kvikio.drop_file_page_cache)]
    return found


def numpy_files(kvikio):
    numpy = importlib.import_module(f"{kvikio.__name__}.numpy")
    numpy.tofile(np.arange(24, dtype="i2").reshape(4, 6).T[::2], "data")
    cases = [(), ("i2",), ("i4", 2), ("i4", 99), ("i4", -1, "", 3), ("i2", 0), ("i2", -1, "", 24), ("i2", -1, ",")]
    found = {repr(case): outcome(numpy.fromfile, "data", *case) for case in cases}
    with open("data", "rb") as file:
        found["open file"] = outcome(numpy.fromfile, file, "u1")
    return found | {"like": outcome(np.fromfile, "data", dtype="i2", like=numpy.LikeWrapper(np.empty(0)))}


def zarr_store(kvikio):
    import zarr

    store = importlib.import_module(f"{kvikio.__name__}.zarr").GDSStore("store")
    layout = {"shape": (40, 50), "dtype": "u1", "chunks": (10, 10), "shards": (20, 50), "fill_value": 7}
    zarr.create_array(store, **layout)[:20] = DATA[:1000].reshape(20, 50)
    files = {str(path): digest(path.read_bytes()) for path in Path("store").rglob("*") if path.is_file()}
    return files | {"repr": repr(store).split("(")[0], "part": digest(zarr.open_array(store)[15:25, 3:30])}


def summaries(kvikio):
    def counts(summary):
        names = "num_ops num_reads num_writes bytes_requested bytes_transferred bytes_read bytes_written num_errors"
        ways = {way: (sums["num_ops"], sums["bytes_transferred"]) for way, sums in summary.by_backend.items()}
        in_order = 0 <= summary.busy_ns <= summary.wall_ns == summary.end_unix_ns - summary.start_unix_ns
        return repr(([getattr(summary, name) for name in names.split()], ways, in_order))

    with kvikio.SummaryMonitor() as monitor, kvikio.CuFile("data", "w+") as file:
        file.write(DATA)
        first = monitor.get()
        filled(file.pread, 100)
        filled(kvikio.Mmap("data").read, 10, 10)
        outcome(filled, file.read, 10, 10, DATA.size)
        interval = monitor.since(first)
    filled(kvikio.CuFile("data").read, 5)
    last = monitor.get()
    return {
        "counts": [counts(summary) for summary in (first, interval, last, last.since(first))],
        "pickled": [pickle.loads(pickle.dumps(last)) == last, counts(last.since(pickle.loads(pickle.dumps(first))))],
        "refused": [outcome(*call) for call in ((first.since, last), (last.since, interval), (last.deserialize, b"x"))],
        "other monitor": outcome(kvikio.SummaryMonitor().since, first),
        "fields": last.__match_args__,
    }


def endpoint_types(kvikio):
    """No request is made: this only looks at the text of each URL."""
    signed = "?X-Amz-Algorithm=a&X-Amz-Credential=b&X-Amz-Signature=c"
    hosts = ("b.s3.amazonaws.com", "b.s3.r.amazonaws.com", "b.s3-r.amazonaws.com", "s3.r.amazonaws.com", "h", "h:1")
    urls = [f"https://{host}{path}" for host in hosts for path in ("/", "/k", "/b/k", "/b/k" + signed, "/webhdfs/v1/k")]
    urls += ["s3://b/k", "s3://b", "HTTP://h/k", "ftp://h/k", "k", ""]
    return {url: outcome(kvikio.infer_remote_endpoint_type, url) for url in urls}


def remote(kvikio, served, endpoint, bucket, presigned):
    """Each names `DATA` on a server on loopback, as does the environment's endpoint."""
    file, kinds = kvikio.RemoteFile, kvikio.RemoteEndpointType

    def used(open_file, *arguments):
        with open_file(*arguments) as opened:
            spans = [(DATA.size,), (10, 5, 7), (10, 0), (10, 11), (10, 10, DATA.size - 9)]
            results = [outcome(filled, read, *span) for read in (opened.read, opened.pread) for span in spans]
            return opened.nbytes(), opened.remote_endpoint_type(), results

    cases = {
        "http": (file.open_http, f"{served}/data"),
        "http with size": (file.open_http, f"{served}/data", DATA.size),
        "http missing": (file.open_http, f"{served}/missing"),
        "auto http": (file.open, f"{served}/data"),
        "auto s3": (file.open, f"s3://{bucket}/a/data"),
        "not allowed": (file.open, f"{served}/data", kinds.HTTP, [kinds.S3]),
        "none fits": (file.open, f"{served}/data", kinds.AUTO, [kinds.S3]),
        "wrong kind": (file.open, f"s3://{bucket}/a/data", kinds.HTTP),
        "s3": (file.open_s3, bucket, "a/data"),
        "s3 missing": (file.open_s3, bucket, "missing"),
        "s3 url": (file.open_s3_url, f"s3://{bucket}/a/data"),
        "s3 by http": (file.open_s3_url, f"{endpoint}/{bucket}/public"),
        "s3 by ftp": (file.open_s3_url, "ftp://127.0.0.1/data"),
        "public": (file.open_s3_public, f"{endpoint}/{bucket}/public"),
        "presigned": (file.open_s3_presigned_url, presigned),
    }
    return {name: outcome(used, *case) for name, case in cases.items()}


if __name__ == "__main__":
    package, function, folder, *rest = sys.argv[1:]
    warnings.simplefilter("ignore")
    os.makedirs(folder)
    os.chdir(folder)
    module = importlib.import_module(package)
    importlib.import_module(f"{package}.defaults")
    outcomes = globals()[function](module, *rest)
    Path("result.json").write_text(json.dumps({"file": module.__file__, "outcomes": outcomes}))
