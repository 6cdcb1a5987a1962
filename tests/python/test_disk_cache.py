"""The disk cache serves what was read before without moving a body, stays within its size, and is never wrong."""

import json
import os
import pickle
import random
import signal
import stat
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import xarray as xr
from servers import KEY, SECRET
from support import assert_same, require, run_command, run_python, values, write

import zarrdirect as zd

DATA = values((96, 4000))
LAYOUTS = {
    "chunks": {"chunks": (8, 4000), "compressors": None},
    "shards": {"chunks": (1, 4000), "shards": (48, 4000), "compressors": None},
    "shards with the index first": {"chunks": (1, 4000), "shards": {"shape": (48, 4000), "index_location": "start"}},
}

READER = """
import sys, numpy as np, zarrdirect as zd
array = zd.open(sys.argv[1], disk_cache=sys.argv[2], disk_cache_size=sys.argv[3], device="cpu", timeout=6)
expected = np.load(sys.argv[4])
print(flush=True)
while sys.stdin.readline():
    assert np.array_equal(array[...].numpy(), expected)
    print("right", flush=True)
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def url(server):
    write(server.root / "a", DATA, **LAYOUTS["chunks"])
    return f"{server.url}/a"


def downloads(server, pattern="/c/"):
    """The requests for a body since the last call. An absent object has none."""
    found = [request for request in server.asked(pattern) if request.method == "GET"]
    found = [request for request in found if (server.root / request.path[1:]).is_file()]
    server.requests.clear()
    return found


def files(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def sizes(cache):
    """The cache's size by its files' lengths, and by their blocks."""
    statuses = [path.stat() for path in files(cache)]
    return sum(status.st_size for status in statuses), sum(status.st_blocks * 512 for status in statuses)


@pytest.fixture
def start_ranks(url, cache, tmp_path):
    """Starts processes that each read the whole array once for every line of their input."""
    np.save(tmp_path / "expected.npy", DATA)
    started = []

    def start(count, size="1GB"):
        command = [sys.executable, "-c", READER, url, cache, size, tmp_path / "expected.npy"]
        ranks = [
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(count)
        ]
        started.extend(ranks)
        for rank in ranks:
            rank.stdout.readline()
        return ranks

    yield start
    for rank in started:
        with rank:
            rank.kill()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_second_epoch_in_another_order_moves_no_body(server, cache, layout, options):
    write(server.root / "a", DATA, **LAYOUTS[layout])
    for seed in (1, 2):
        array = zd.open(f"{server.url}/a", disk_cache=cache, **options)
        for rows in np.random.default_rng(seed).permutation(len(DATA)).reshape(-1, 4 + 4 * seed):
            assert_same(array.read_batch(rows).numpy(), DATA[rows])
        assert bool(downloads(server, "")) == (seed == 1)


def test_the_loader_xarray_pickles_and_the_command_share_one_cache(server, cache):
    xr.Dataset({"t": (("time", "x"), DATA)}).to_zarr(
        server.root / "g", zarr_format=2, encoding={"t": {"chunks": (8, 4000)}}
    )
    url, shared = f"{server.url}/g", {"disk_cache": cache, "disk_cache_size": "1GB"}
    loader = zd.Loader(url, "t", dim="time", batch_size=8, shuffle=True, framework="numpy", device="cpu", **shared)
    assert sum(map(len, loader)) == len(DATA)
    assert len(downloads(server, r"/t/\d")) == 12
    assert sum(map(len, pickle.loads(pickle.dumps(loader)))) == len(DATA)
    assert_same(pickle.loads(pickle.dumps(zd.open(url, device="cpu", **shared)["t"]))[...].numpy(), DATA)
    assert_same(xr.open_dataset(url, engine="zarrdirect", **shared)["t"].values, DATA)
    assert run_command("verify", url, "--disk-cache", cache, "--disk-cache-size", "1GB").returncode == 0
    assert not downloads(server, r"/t/\d")


def test_the_objects_that_references_point_to_are_cached(server, cache):
    (server.root / "data.bin").write_bytes(b"header" + DATA.tobytes())
    metadata = {"zarr_format": 2, "shape": DATA.shape, "chunks": [1, 4000], "dtype": "<f4", "order": "C"}
    references = {f"t/{row}.0": [f"{server.url}/data.bin", 6 + 16000 * row, 16000] for row in range(len(DATA))}
    references[".zgroup"] = json.dumps({"zarr_format": 2})
    references["t/.zarray"] = json.dumps(metadata | {"fill_value": 0, "compressor": None, "filters": None})
    (server.root / "refs.json").write_text(json.dumps(references))
    for seed in (1, 2):
        array = zd.open(server.root / "refs.json", allow=[f"{server.url}/"], disk_cache=cache)["t"]
        for rows in np.random.default_rng(seed).permutation(len(DATA)).reshape(-1, 4 + 4 * seed):
            assert_same(array.read_batch(rows).numpy(), DATA[rows])
        assert bool(downloads(server, "data.bin")) == (seed == 1)


def test_a_zip_archive_is_cached(server, url, cache):
    with zipfile.ZipFile(server.root / "a.zip", "w") as archive:
        for path in files(server.root / "a"):
            archive.write(path, path.relative_to(server.root / "a"))
    for is_first in (True, False):
        assert_same(zd.open(f"{url}.zip", disk_cache=cache)[...].numpy(), DATA)
        assert bool(downloads(server, "")) == is_first


@pytest.mark.parametrize("layout", ["chunks", "shards"])
@pytest.mark.parametrize("validators", [True, False])
def test_an_object_that_changes_or_vanishes_is_never_served_stale(server, cache, layout, validators):
    server.validators = validators
    path = write(server.root / "a", DATA, fill_value=-1, **LAYOUTS[layout])
    array = zd.open(f"{server.url}/a", disk_cache=cache)
    assert_same(array[...].numpy(), DATA)
    write(path, DATA + 1, fill_value=-1, **LAYOUTS[layout])
    assert_same(array[...].numpy(), DATA + 1)
    downloads(server)
    assert_same(zd.open(f"{server.url}/a", disk_cache=cache)[...].numpy(), DATA + 1)
    assert bool(downloads(server)) != validators
    (path / "c/0/0").unlink()
    assert_same(array[0].numpy(), np.full_like(DATA[0], -1))


def test_a_hit_still_needs_permission(server, url, cache):
    array = zd.open(url, disk_cache=cache)
    array[0]
    server.fail("/c/", 403)
    with pytest.raises(PermissionError):
        array[0]


def test_a_server_that_refuses_head_is_asked_for_one_byte(server, url, cache):
    server.methods = {"GET"}
    zd.open(url, disk_cache=cache)[...]
    downloads(server)
    assert_same(zd.open(url, disk_cache=cache)[...].numpy(), DATA)
    assert {(request.method, request.headers["range"]) for request in server.asked("/c/")} == {("GET", "bytes=0-0")}


def test_a_renewed_signature_hits_and_another_query_does_not(server, url, cache):
    for query, hits in [("v=1&X-Amz-Signature=a", False), ("v=1&X-Amz-Signature=b", True), ("v=2", False)]:
        assert_same(zd.open(f"{url}?{query}", disk_cache=cache)[0].numpy(), DATA[0])
        assert bool(downloads(server)) != hits


def test_only_its_owner_can_read_it_and_it_holds_no_credential(server, cache):
    write(server.root / "bucket/a", DATA, **LAYOUTS["chunks"])
    storage = {"endpoint_url": server.url, "key": KEY, "secret": SECRET, "headers": {"X-Token": "hunter2"}}
    for is_first in (True, False):
        assert_same(zd.open("s3://bucket/a", storage_options=storage, disk_cache=cache)[...].numpy(), DATA)
        assert bool(downloads(server, "")) == is_first
    assert {stat.S_IMODE(path.stat().st_mode) for path in [cache, *cache.rglob("*")]} == {0o600, 0o700}
    kept = b"".join(bytes(path) + path.read_bytes() for path in files(cache))
    assert not [word for word in (KEY, SECRET, "hunter2", "bucket") if word.encode() in kept]


@pytest.mark.parametrize("damage", ["cut", "flipped", "zeroed", "swapped", "deleted"])
def test_damaged_entries_are_fetched_again_once(server, url, cache, damage):
    array = zd.open(url, disk_cache=cache)
    array[...]
    paths = [path for path in files(cache) if path.stat().st_size]
    contents = [path.read_bytes() for path in paths]
    for number, (path, content) in enumerate(zip(paths, contents, strict=True)):
        half = len(content) // 2
        flipped = content[:half] + bytes([content[half] ^ 1]) + content[half + 1 :]
        damaged = {
            "cut": content[:half],
            "flipped": flipped,
            "zeroed": bytes(len(content)),
            "swapped": contents[number - 1],
        }
        path.unlink() if damage == "deleted" else path.write_bytes(damaged[damage])
    for expected in (12, 0):
        downloads(server)
        assert_same(array[...].numpy(), DATA)
        assert len(downloads(server)) == expected


@pytest.mark.parametrize("layout", ["chunks", "shards"])
def test_it_stays_within_its_size_and_leaves_other_files_alone(server, cache, layout):
    write(server.root / "a", DATA, **LAYOUTS[layout])
    cache.mkdir()
    (cache / "mine").touch()
    array = zd.open(f"{server.url}/a", disk_cache=cache, disk_cache_size=500_000)
    for rows in np.random.default_rng(0).permutation(len(DATA)).reshape(-1, 4):
        assert_same(array.read_batch(rows).numpy(), DATA[rows])
        assert max(sizes(cache)) <= 500_000
    assert sizes(cache)[0] > 100_000 and (cache / "mine").exists()


def test_ranks_that_read_the_same_chunks_at_once_download_each_once(server, start_ranks):
    ranks = start_ranks(3)
    server.latency = 0.05
    for rank in ranks:
        rank.stdin.write(b"\n")
    assert [rank.stdout.readline() for rank in ranks] == [b"right\n"] * 3
    assert len(downloads(server)) == 12


def test_ranks_that_are_killed_while_they_write_leave_a_cache_that_is_right_and_bounded(
    server, url, cache, start_ranks
):
    # The cache is too small for the array, so the ranks never stop writing and evicting.
    pauses = random.Random(0)
    survivor, *victims = start_ranks(5, size="600kB")
    for victim in victims:
        victim.stdin.write(b"\n" * 1000)
        survivor.stdin.write(b"\n")
        time.sleep(pauses.uniform(0.01, 0.1))
        victim.kill()
        assert victim.wait() == -signal.SIGKILL
        assert survivor.stdout.readline() == b"right\n"
    assert sizes(cache)[0] <= 600_000
    for _ in range(2):
        downloads(server)
        assert_same(zd.open(url, disk_cache=cache)[...].numpy(), DATA)
    assert not downloads(server)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_rank_that_dies_or_stops_during_a_download_holds_no_one_up(server, url, cache, start_ranks, fate):
    (rank,) = start_ranks(1)
    server.fail("/c/0/", "stall-body", times=1)
    rank.stdin.write(b"\n")
    while not server.asked("/c/0/"):
        time.sleep(0.01)
    rank.send_signal(fate)
    assert_same(zd.open(url, disk_cache=cache, timeout=3)[0].numpy(), DATA[0])


def test_a_forked_child_reads_from_the_cache(server, url, cache):
    code = """
        import os, sys, zarrdirect as zd
        array = zd.open(sys.argv[1], disk_cache=sys.argv[2], device="cpu")
        expected = array[...].numpy().sum()
        if os.fork() == 0:
            os._exit(int(array[...].numpy().sum() != expected))
        assert os.wait()[1] == 0
    """
    run_python(code, url, cache)
    assert len(downloads(server)) == 12


def test_a_full_disk_is_a_warning_and_what_fitted_still_hits(server, url, cache):
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root on Linux, to mount a small file system")
    code = """
        import pathlib, sys, warnings, faulty
        cache = pathlib.Path(sys.argv[2])
        cache.mkdir()
        faulty.unshare_mounts()
        faulty.mount_other("tmpfs", cache, "size=600k")
        import zarrdirect as zd
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            array = zd.open(sys.argv[1], disk_cache=cache, disk_cache_size="1GB", device="cpu")
            print(*(array[...].numpy().sum(dtype="f8") for _ in range(2)))
        print(*(warning.message for warning in caught), sep="\\n")
    """
    sums, warning = run_python(code, url, cache).splitlines()
    assert list(map(float, sums.split())) == [DATA.sum(dtype="f8")] * 2
    assert "disk cache" in warning and "No space left" in warning
    assert 12 < len(downloads(server)) < 24


def test_a_network_mount_is_cached_and_a_local_disk_is_not(tmp_path, cache):
    require(sys.platform == "linux" and os.geteuid() == 0, "needs root on Linux, to mount a file system")
    path = write(tmp_path / "folder/a", DATA, **LAYOUTS["chunks"])
    zd.open(path, disk_cache=cache)[...]
    assert not cache.exists()
    code = """
        import pathlib, sys, faulty
        folder = pathlib.Path(sys.argv[1])
        mirror = faulty.mount(folder)
        import zarrdirect as zd
        array = zd.open(mirror / "a", disk_cache=sys.argv[2], device="cpu")
        array[0]
        faulty.inject(folder / "a/c/0", "read", "EIO")
        print(array[0].numpy().sum(dtype="f8"))
    """
    assert float(run_python(code, tmp_path / "folder", cache)) == DATA[0].sum(dtype="f8")


def test_options_that_cannot_work_are_refused(url, cache):
    cache.touch()
    with pytest.raises(OSError, match=r"cannot use disk_cache=.*cache"):
        zd.open(url, disk_cache=cache)
    for given in [
        {"disk_cache_size": "1GB"},
        {"disk_cache": cache, "disk_cache_size": 0},
        {"disk_cache": "s3://b"},
        {"disk_cache": True},
    ]:
        with pytest.raises(ValueError, match="disk_cache"):
            zd.open(url, **given)
