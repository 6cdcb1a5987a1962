"""Reads from a plain HTTP server, well behaved and not."""

import contextlib
import os
import pickle
import shutil
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme
import zarr
from loopback import Server
from support import assert_same, edit_metadata, repeated, run_command, run_python, values, write
from zarr.codecs import BloscCodec, BytesCodec, ShardingCodec

import zarrdirect as zd

DATA = values((8, 300, 500))
LAYOUTS = {
    "small": {"chunks": (4, 30, 100)},
    "v2": {"chunks": (2, 300, 250), "zarr_format": 2},
    "raw": {"chunks": (4, 300, 500), "compressors": None},
    "blosc": {"chunks": (8, 300, 500), "compressors": BloscCodec(cname="lz4", clevel=0, blocksize=65536)},
    "sharded": {"chunks": (1, 100, 100), "shards": (4, 300, 500)},
    "index-first": {
        "chunks": (4, 300, 500),
        "compressors": None,
        "serializer": ShardingCodec(chunk_shape=(1, 100, 500), codecs=[BytesCodec()], index_location="start"),
    },
}
MANNERS = {
    "usual": {},
    "ignores-ranges": {"ranges": "none"},
    "no-suffix-ranges": {"ranges": "no-suffix"},
    "ignores-suffix-ranges": {"ranges": "from-start"},
    "short-ranges": {"ranges": 100_000},
    "no-lengths": {"ranges": "none", "lengths": False},
    "no-validators": {"validators": False},
}
CHUNK = "c/1/0/0"


def aged(path, seconds=3600):
    """Dates a store back, since what is known of a newly written object is not kept."""
    for file in path.rglob("*"):
        os.utime(file, (time.time() - seconds,) * 2)
    return path


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    return {name: aged(write(folder / name, DATA, **layout)) for name, layout in LAYOUTS.items()}


@pytest.fixture
def served(stores, server):
    """Gives the URL of a copy of a store."""
    return lambda name: f"{server.url}/{shutil.copytree(stores[name], server.root / name).name}"


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_from_every_manner_of_server(served, server, layout, manner, options):
    vars(server).update(MANNERS[manner])
    array = zd.open(served(layout), **options)
    for selection in [np.s_[5, 100:130, 7::9], np.s_[...], np.s_[[7, 0], -1], np.s_[5, 100:130, 7::9]]:
        assert_same(array[selection].numpy(), DATA[selection])


def test_only_a_chunk_that_is_not_found_is_absent(served, server):
    url = served("raw")
    (server.root / "raw" / CHUNK).unlink()
    assert not zd.open(url)[4:].numpy().any()
    with pytest.raises(FileNotFoundError, match=CHUNK):
        zd.open(url, missing="error")[4]


@pytest.mark.parametrize("layout", ["small", "raw", "sharded"])
def test_an_empty_chunk_is_an_error(served, server, layout):
    url = served(layout)
    (server.root / layout / CHUNK).write_bytes(b"")
    with pytest.raises(ValueError, match=CHUNK):
        zd.open(url)[4]


@pytest.mark.parametrize("layout", ["small", "sharded"])
@pytest.mark.parametrize("fault", [500, 503, 429, 403, 401, 405, 410, 204, 304, "reset", "reset-body", "cut"])
def test_a_lasting_failure_is_an_error_that_names_the_key(served, server, layout, fault, options):
    array = zd.open(served(layout), storage_options={"max_attempts": 2}, **options)
    server.ranges = "none" if isinstance(fault, str) else "all"
    server.fail(CHUNK, fault)
    with pytest.raises(PermissionError if fault in (401, 403) else OSError, match=CHUNK) as caught:
        array[...]
    assert caught.value.key == CHUNK
    assert (str(fault) if isinstance(fault, int) else "connection") in str(caught.value)
    server.heal()
    assert_same(array[...].numpy(), DATA)


@pytest.mark.parametrize("layout", ["small", "v2", "raw", "sharded"])
@pytest.mark.parametrize("fault", [500, 503, 429, "reset", "reset-body", "cut"])
def test_a_passing_failure_is_tried_again(served, server, layout, fault):
    server.fail("zarr.json|zarray", fault, times=1)
    server.fail(f"{CHUNK}|2.0.0", fault, times=2)
    assert_same(zd.open(served(layout))[...].numpy(), DATA)


def test_attempts_and_statuses_can_be_chosen(served, server):
    url = served("small")
    for status, storage, attempts in [(403, {}, 1), (500, {}, 3), (418, {"retry_statuses": [418]}, 3)]:
        server.heal()
        server.requests.clear()
        server.fail(CHUNK, status)
        with pytest.raises(OSError, match=str(status)):
            zd.open(url, storage_options={"max_attempts": 3, **storage})[4, 0, 0]
        assert len(server.asked(CHUNK)) == attempts


def test_trying_ends_within_the_timeout_and_keeps_the_cause(served, server):
    array = zd.open(served("small"), timeout=5)
    server.fail(CHUNK, 503, headers={"Retry-After": 60})
    with pytest.raises(OSError, match="503"):
        array[4, 0, 0]
    assert len(server.asked(CHUNK)) == 1


def test_a_body_that_breaks_off_resumes_where_it_stopped(served, server):
    array = zd.open(served("v2"))
    server.fail("0.0.0", "cut", times=1)
    assert_same(array[0, :, :250].numpy(), DATA[0, :, :250])
    size = (server.root / "v2/0.0.0").stat().st_size
    assert [request.headers.get("range") for request in server.asked("0.0.0")] == [
        None,
        f"bytes={size // 2}-{size - 1}",
    ]


def test_each_silent_connection_is_replaced(server):
    """The stores are read at once, to wait only once."""

    def read(fault, manner, pattern):
        with contextlib.closing(Server(server.root)) as own:
            vars(own).update(MANNERS[manner])
            own.fail(pattern, fault, times=2)
            storage = {"anon": True, "endpoint_url": own.url}
            assert_same(zd.open("s3://data/*", timeout=4.5, storage_options=storage)[...].numpy(), DATA[0])
            assert len(own.asked(pattern)) >= 3

    write(server.root / "data/a", DATA[0], chunks=DATA[0].shape)
    chunk_faults = [
        ("stall", "usual"),
        *(("stall-body", manner) for manner in ("usual", "ignores-ranges", "no-lengths")),
    ]
    cases = [(*fault, "/c/") for fault in chunk_faults] + [("stall", "usual", "^/data/?$")]
    with ThreadPoolExecutor(len(cases)) as threads:
        list(threads.map(lambda case: read(*case), cases))


@pytest.mark.parametrize("fault", ["stall", "stall-body"])
def test_a_server_that_stays_silent_times_out(served, server, fault):
    array = zd.open(served("small"), timeout=1)
    server.ranges = "none"
    server.fail(CHUNK, fault)
    with pytest.raises(TimeoutError, match=CHUNK):
        array[4]


def test_a_slow_body_that_keeps_arriving_is_progress(served, server):
    array = zd.open(served("v2"), timeout=1.2)
    server.fail("0.0.0", "trickle")
    assert_same(array[0].numpy(), DATA[0])


def test_a_server_that_is_gone_is_an_error(served, server):
    server.fail("", "reset")
    with pytest.raises(OSError, match="connection failed"):
        zd.open(served("small"), storage_options={"max_attempts": 2})


def test_a_chunk_takes_one_request_and_many_are_in_flight(served, server):
    array = zd.open(served("small"))
    server.latency = 0.3
    array[...]
    assert len(server.asked("/c/")) == 100
    assert server.most_at_once >= 50


def test_many_shards_of_small_chunks_are_in_flight(server, options):
    data = values((1000, 2), "u1")
    repeated(server.root / "a", data, 30, compressors=None)
    array = zd.open(f"{server.url}/a", **options)
    server.latency = 1
    assert_same(array.read().numpy(), np.tile(data, (30, 1)))
    assert server.most_at_once >= 30


@pytest.mark.parametrize("compressors", [None, BloscCodec(cname="lz4", blocksize=65536)], ids=["raw", "blosc"])
def test_a_large_chunk_that_is_mostly_wanted_is_asked_for_at_once(server, compressors, options):
    data = np.random.default_rng(0).integers(0, 1 << 20, (2, 100, 10_000), "u4")
    write(server.root / "a", data, chunks=(1, 100, 10_000), compressors=compressors)
    array = zd.open(f"{server.url}/a", **options)
    assert_same(array[0, :95].numpy(), data[0, :95])
    assert len(server.asked("/c/0")) == 1
    assert_same(array[1, 50].numpy(), data[1, 50])
    assert array.stats()["bytes_read"] < 1.2 * data[0].nbytes
    assert len(server.asked("/c/1")) >= 2


def test_a_loader_begins_with_many_batches_in_flight(server):
    data = values((12, 1 << 20), "u4")
    write(server.root / "a", data, chunks=(1, 1 << 20))
    with zd.Loader(f"{server.url}/a", device="cpu", framework="numpy") as loader:
        server.latency = 0.5
        assert_same(next(iter(loader)), data[:1])
    assert server.most_at_once >= 12


def test_connections_are_used_again(served, server):
    array = zd.open(served("v2"))
    for step in range(40):
        array[step % 8, 0, 0]
    assert server.connections < 20


def test_a_known_shard_costs_no_request_but_for_its_data(served, server):
    array = zd.open(served("sharded"))
    array[0, 0, 0]
    server.requests.clear()
    assert_same(array[1:3].numpy(), DATA[1:3])
    assert len(server.requests) == 1


@pytest.mark.parametrize("cache", [None, "64MiB"])
@pytest.mark.parametrize("layout", ["sharded", "index-first", "blosc", "raw"])
def test_a_rewritten_object_is_never_read_by_its_old_index(served, server, layout, cache, options):
    array = zd.open(served(layout), cache=cache, **options)
    holed = DATA.copy()
    holed[1] = 0
    for age, data in enumerate([DATA, holed, values(DATA.shape, seed=1), np.zeros_like(DATA), DATA]):
        aged(write(server.root / layout, data, **LAYOUTS[layout]), 100 + age)
        for _ in range(2):
            assert_same(array[1, :100].numpy(), data[1, :100])


def test_a_shard_rewritten_between_its_index_and_its_data_is_an_error(served, server):
    array = zd.open(served("sharded"))
    server.fail(CHUNK, lambda: None, times=1)
    server.fail(CHUNK, (server.root / "sharded" / CHUNK).touch, times=1)
    with pytest.raises(OSError, match=f"{CHUNK}: it was written to"):
        array[4]


@pytest.mark.parametrize("layout", ["sharded", "raw"])
def test_an_object_rewritten_during_a_read_is_an_error_without_validators_too(server, layout):
    """The new object has the old one's length. A shard is replaced after its index, and a chunk halfway through."""

    def replace():
        (server.root / "a/c/0/0").write_bytes((server.root / "b/c/0/0").read_bytes())

    rows = values((4, 10_000), "u4") + 1
    rows[0] = 0
    shapes = {"chunks": (1, 10_000), "shards": rows.shape} if layout == "sharded" else {"chunks": rows.shape}
    write(server.root / "a", rows, compressors=None, **shapes)
    write(server.root / "b", rows[::-1], compressors=None, **shapes)
    server.validators = False
    server.fail("c/0/0", "cut" if layout == "raw" else lambda: None, times=1)
    server.fail("c/0/0", replace, times=1)
    array = zd.open(f"{server.url}/a")
    with pytest.raises(OSError, match="c/0/0: it was written to"):
        array[...]
    assert_same(array[...].numpy(), rows[::-1])


@pytest.mark.parametrize("manner", ["ignores-suffix-ranges", "ignores-ranges"])
def test_what_an_ignored_range_moves_is_avoided_or_counted(server, manner):
    vars(server).update(MANNERS[manner])
    shard = values((16, 1 << 18), "u1")
    repeated(server.root / "a", shard, 2, compressors=None)
    array = zd.open(f"{server.url}/a")
    for row in (8, 24):
        assert_same(array[row].numpy(), shard[8])
    if manner == "ignores-ranges":
        assert array.stats()["bytes_read"] > 2 * shard.nbytes
    else:
        assert array.stats()["bytes_read"] < 3 * shard[8].nbytes
        assert sum(request.headers["range"].startswith("bytes=-") for request in server.asked("/c/")) == 1


def test_a_cached_chunk_costs_no_body_where_ranges_are_ignored(served, server):
    server.ranges = "none"
    array = zd.open(served("v2"), cache="64MiB")
    array[0]
    server.requests.clear()
    assert_same(array[0].numpy(), DATA[0])
    assert ["if-none-match" in request.headers for request in server.asked(r"/0\.0\.")] == [True, True]


@pytest.mark.parametrize("layout", ["small", "raw"])
def test_an_answer_without_a_length_is_given_up_at_the_chunks_limit(served, server, layout):
    array = zd.open(served(layout))
    vars(server).update(MANNERS["no-lengths"])
    os.truncate(server.root / layout / CHUNK, 24 << 20)
    with pytest.raises(ValueError, match=f"{CHUNK}: the server does not say how long it is, and it passes the limit"):
        array[4, 0, 0]


def group(path, zarr_format):
    root = zarr.create_group(path, zarr_format=zarr_format, attributes={"title": "x"})
    for name in ("a b%", "inner/c"):
        root.create_array(name, data=DATA[0], attributes={"scale_factor": 2})
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_metadata_stands_in_for_a_listing(server, zarr_format):
    path = group(server.root / "g", zarr_format)
    dataset = zd.open(f"{server.url}/g")
    with pytest.raises(zd.Error, match="cannot be listed"):
        dataset.keys()
    assert_same(dataset["a b%"][...].numpy(), DATA[0])
    zarr.consolidate_metadata(path)
    dataset = zd.open(f"{server.url}/g/")
    server.requests.clear()
    assert (dataset.keys(), dataset.attrs) == (["a b%", "inner"], {"title": "x"})
    assert dataset["inner/c"].attrs == {"scale_factor": 2}
    assert not server.asked("g/.*/")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_server_that_refuses_what_it_lacks_can_be_opened(server, zarr_format):
    group(server.root / "g", zarr_format)
    server.absent = 403
    assert_same(zd.open(f"{server.url}/g")["inner/c"][...].numpy(), DATA[0])
    with pytest.raises(PermissionError):
        zd.open(f"{server.url}/nothing")


def test_consolidated_v2_metadata_is_confirmed_in_one_round_trip(server):
    group(server.root / "g", 2)
    zarr.consolidate_metadata(server.root / "g")
    array = zd.open(f"{server.url}/g", timeout=0.5)["inner/c"]
    server.fail("c/.zarray", "stall")
    with pytest.raises(TimeoutError):
        array[...]
    assert server.asked("c/.zattrs")


def test_a_rewrite_between_the_attributes_and_the_document_is_noticed(server):
    def repack():
        (folder / ".zattrs").write_text('{"scale_factor": 3}')
        for file in folder.iterdir():
            os.utime(file, (time.time() + 60,) * 2)

    group(server.root / "g", 2)
    zarr.consolidate_metadata(server.root / "g")
    folder, array = server.root / "g/inner/c", zd.open(f"{server.url}/g")["inner/c"]
    server.fail("c/.zarray", 503, times=1)
    server.fail("c/.zarray", repack, times=1)
    with pytest.raises(zd.Error, match="scale_factor"):
        [array[...] for _ in range(2)]


def test_refused_attributes_are_not_taken_for_absent_ones(server):
    group(server.root / "g", 2)
    server.fail("c/.zattrs", 403)
    with pytest.raises(PermissionError, match="zattrs"):
        zd.open(f"{server.url}/g/inner/c")


@pytest.mark.parametrize("manner", ["usual", "ignores-ranges"])
def test_a_zip_archive_is_read_in_place(stores, server, manner):
    vars(server).update(MANNERS[manner])
    with zarr.storage.ZipStore(server.root / "a.zarr.zip", mode="w") as store:
        zarr.create_group(store).create_array("x", data=DATA, **LAYOUTS["sharded"])
    shutil.copytree(stores["small"], aged(server.root) / "folder.zip")
    for array in [zd.open(f"{server.url}/a.zarr.zip")["x"], zd.open(f"{server.url}/a.zarr.zip/x")]:
        assert_same(array[3:5].numpy(), DATA[3:5])
    assert_same(zd.open(f"{server.url}/folder.zip")[0].numpy(), DATA[0])
    (server.root / "a.zarr.zip").touch()
    with pytest.raises(OSError, match="written to"):
        array[0]


def test_what_cannot_be_opened_says_why(server):
    for source, storage, error, words in [
        ("nothing", {}, FileNotFoundError, "not a Zarr store"),
        ("*.zarr", {}, ValueError, "cannot be listed"),
        ("a", {"colour": "red"}, ValueError, 'no storage option "colour"'),
        ("a", {"max_attempts": 0}, ValueError, "max_attempts"),
        ("a", {"headers": {"a": "b\n"}}, ValueError, "header"),
        ("a", "anon", ValueError, "mapping"),
    ]:
        with pytest.raises(error, match=words):
            zd.open(f"{server.url}/{source}", storage_options=storage)


@pytest.mark.parametrize("fault", [403, 500, "reset", "cut"])
def test_credentials_are_sent_and_never_shown(served, server, fault):
    url = served("small").replace("://", "://me:SECRET%2F1@") + "?token=SECRET2"
    storage = {"headers": {"X-Key": "SECRET3"}, "max_attempts": 2}
    array = pickle.loads(pickle.dumps(zd.open(url, storage_options=storage)))
    assert_same(array[0].numpy(), DATA[0])
    sent = {(request.query, request.headers["authorization"], request.headers["x-key"]) for request in server.requests}
    assert sent == {("token=SECRET2", "Basic bWU6U0VDUkVULzE=", "SECRET3")}
    server.ranges = "none"
    server.fail(CHUNK, fault)
    with pytest.raises(zd.Error) as caught:
        array[4]
    flags = ["--storage-option", "headers.X-Key=SECRET3", "--storage-option", "max_attempts=2"]
    done = run_command("verify", url, "--json", *flags)
    assert CHUNK in done.stdout + done.stderr
    assert "SECRET" not in repr([array, caught.value, vars(caught.value), done.stdout, done.stderr])


def test_a_forked_child_reads_after_its_parent_has(served):
    program = """
        import os, sys, zarrdirect as zd
        array = zd.open(sys.argv[1], device="cpu", timeout=20)
        expected = array[...].numpy()
        for _ in range(3):
            pending = array.submit(...)
            if (child := os.fork()) == 0:
                same = all((a[...].numpy() == expected).all() for a in (array, zd.open(sys.argv[1], device="cpu")))
                del array, pending
                sys.exit(0 if same else 1)
            assert (pending.result().numpy() == expected).all()
            assert os.waitpid(child, 0)[1] == 0
    """
    run_python(program, served("sharded"))


def test_the_network_starts_with_the_first_remote_source(served, stores):
    program = """
        import pathlib, sys, zarrdirect as zd
        for source in sys.argv[1:]:
            zd.open(source)[0]
            print(any("zarrdirect-net" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))
    """
    assert run_python(program, stores["small"], served("small")).split() == ["False", "True"]


@pytest.mark.parametrize("descriptors", [64, 1024])
def test_descriptors_and_memory_stay_within_their_limits(server, descriptors):
    data = values((1, 1_000_000), "u1")
    path = write(server.root / "a", data, chunks=data.shape, compressors=None)
    edit_metadata(path, lambda metadata: metadata.update(shape=[300, 1_000_000]))
    for row in range(1, 300):
        (path / f"c/{row}").symlink_to("0")
    program = """
        import resource, sys, zarrdirect as zd
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[2]),) * 2)
        peak = lambda: int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
        array = zd.open(sys.argv[1], memory="2MiB", device="cpu")
        array[:4, ::999].numpy()
        before = peak()
        print(sum(array[:, ::999].numpy().sum() for _ in range(2)), (peak() - before) >> 10)
    """
    total, megabytes = map(int, run_python(program, f"{server.url}/a", descriptors).split())
    assert total == 600 * data[:, ::999].sum()
    assert megabytes < 20


def test_a_large_chunk_is_fetched_in_parts_at_once(server):
    data = np.random.default_rng(0).integers(0, 256, 20 << 20, "u1")
    write(server.root / "a", data, chunks=data.shape)
    assert_same(zd.open(f"{server.url}/a")[...].numpy(), data)
    assert len(server.asked("/c/")) == 3


def test_a_loader_gives_its_epoch_and_stops_at_a_failure(served, server, options):
    url = served("sharded") + "?token=SECRET"
    storage = {"max_attempts": 2}
    settings = {"batch_size": 2, "shuffle": True, "framework": "dlpack", "storage_options": storage, **options}
    server.fail(CHUNK, 503, times=1)
    loader = zd.Loader(url, **settings)
    for batch, expected in zip(loader, zd.Loader(server.root / "sharded", **settings), strict=True):
        assert_same(batch.numpy(), expected.numpy())
    assert "SECRET" not in repr([loader, loader.state_dict()])
    loader.close()
    server.fail(CHUNK, 500)
    with pytest.raises(OSError, match=CHUNK):
        list(zd.Loader(url, **settings))


def test_https_needs_a_certificate_that_is_trusted(stores, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    with contextlib.closing(Server(stores["sharded"].parent, tls=tls)) as server:
        url = f"{server.url}/sharded"
        with pytest.raises(OSError, match="certificate") as caught:
            zd.open(url)
        assert "attempts" not in str(caught.value)
        assert_same(zd.open(url, storage_options={"verify": False})[2].numpy(), DATA[2])
        assert_same(zd.open(url, storage_options={"verify": tmp_path / "authority.pem"})[2].numpy(), DATA[2])
        for unusable in (tmp_path / "absent.pem", stores["sharded"] / "zarr.json"):
            with pytest.raises(ValueError, match=f"certificates .*{unusable.name}"):
                zd.open(url, storage_options={"verify": unusable})
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        in_bucket = zd.open("s3://sharded", storage_options={"anon": True, "endpoint_url": server.url})
        assert_same(in_bucket[2].numpy(), DATA[2])
        program = "import sys, zarrdirect as zd; print(zd.open(sys.argv[1])[2, 3, 4].numpy())"
        trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "authority.pem")}
        assert float(run_python(program, url, env=trusting)) == DATA[2, 3, 4]
