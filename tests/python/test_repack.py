"""`repack` keeps every value, refuses what would lose data, and goes on after an interruption."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, edit_metadata, run_command, run_python, values, write

import zarrdirect as zd
from zarrdirect import _diagnose

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

STEPS = values((12, 64, 128))
DIMS = ["time", "y", "x"]

# With this much memory a shard holds two of the steps.
SMALL = {"sample": {"time": 1}, "memory": "256KiB"}


@pytest.fixture
def steps(tmp_path):
    return write(tmp_path / "steps.zarr", STEPS, chunks=(2, 64, 128), dimension_names=DIMS)


def files(folder):
    """The time and the bytes of each file below a folder."""
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def weather(year, offset=0):
    """A dataset with packed, masked and text variables, and times that count from its own year."""
    time = np.datetime64(f"{year}-01-01", "ns") + np.arange(3) * np.timedelta64(6, "h")
    t = np.where(values((3, 5, 7), seed=year) > 60, np.nan, values((3, 5, 7), seed=year) + offset)
    variables = {
        "t": (DIMS, t, {"units": "K"}),
        "masked": (DIMS, t),
        "note": (("time", "y"), np.array([f"é{year}{n}" * (n % 3) for n in range(15)], object).reshape(3, 5)),
        "height": ((), 2.5),
    }
    coordinates = {"time": time, "y": list("abcdé"), "x": np.arange(7.0), "code": ("x", np.array([b"ab", b""] * 4)[:7])}
    dataset = xr.Dataset(variables, coordinates, {"title": "ünï", "missing": float("nan")})
    dataset.t.encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": float(offset), "_FillValue": -99}
    dataset.masked.encoding = {"_FillValue": -999.0}
    return dataset


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_sees_the_same_dataset_and_the_source_is_unchanged(tmp_path, zarr_format):
    weather(2019).to_zarr(tmp_path / "in.zarr", zarr_format=zarr_format)
    before = files(tmp_path / "in.zarr")
    zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", {"time": 1})
    result = xr.open_zarr(tmp_path / "out.zarr", consolidated=True)
    xr.testing.assert_identical(result, xr.open_zarr(tmp_path / "in.zarr"))
    assert zarr.open_array(tmp_path / "out.zarr/t").dtype == "i2"
    for name in ("t", "masked"):
        assert_same(*(zd.open(tmp_path / store, decode_cf=True)[name][...] for store in ("out.zarr", "in.zarr")))
    assert files(tmp_path / "in.zarr") == before and sorted(os.listdir(tmp_path)) == ["in.zarr", "out.zarr"]


def test_joined_stores_that_pack_and_count_time_differently_keep_their_meaning(tmp_path):
    for year in (2019, 2020):
        weather(year, offset=year - 2019).to_zarr(tmp_path / f"in/{year}.zarr", zarr_format=year - 2017)
    with pytest.warns(RuntimeWarning, match='"t" differently'):
        zd.repack(tmp_path / "in/*.zarr", tmp_path / "out.zarr", {"time": 1}, dim="time")
    stores = [xr.open_zarr(tmp_path / f"in/{year}.zarr", chunks=None) for year in (2019, 2020)]
    expected = xr.concat(stores, "time", data_vars="minimal", coords="minimal", compat="override")
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "out.zarr"), expected)

    zarr.open_group(tmp_path / "in/2020.zarr").create_array("new", shape=(1,), dtype="i1", dimension_names=["n"])
    with pytest.raises(zd.InvalidError, match='lacks "new"'):
        zd.repack(tmp_path / "in/*.zarr", tmp_path / "again.zarr", {"time": 1}, dim="time", exclude="t")


@pytest.mark.parametrize("kept", ["masked", "note"])
def test_joined_stores_that_order_their_labels_differently_are_not_mixed(tmp_path, kept):
    weather(2019)[[kept]].to_zarr(tmp_path / "in/2019.zarr")
    weather(2020)[[kept]].isel(y=slice(None, None, -1)).to_zarr(tmp_path / "in/2020.zarr")
    with pytest.raises(zd.InvalidError, match=r'"a".*"é"|"é".*"a"'):
        zd.repack(tmp_path / "in/*.zarr", tmp_path / "out.zarr", {"time": 1}, dim="time")
    assert os.listdir(tmp_path) == ["in"]


def test_anndata_is_kept_alone_and_refused_joined(tmp_path):
    import anndata
    import scipy.sparse

    cells = anndata.AnnData(scipy.sparse.csr_matrix(values((6, 4))), obs={"kind": list("aabbab")}, uns={"by": "us"})
    for name in ("a", "b"):
        cells.write_zarr(tmp_path / f"in/{name}.zarr")
    zd.repack(tmp_path / "in/a.zarr", tmp_path / "out.zarr", {0: 1})
    result = anndata.read_zarr(tmp_path / "out.zarr")
    assert (result.X != cells.X).nnz == 0 and result.obs.equals(cells.obs) and result.uns == {"by": "us"}
    with pytest.raises(zd.UnsupportedError, match="each store on its own"):
        zd.repack(tmp_path / "in/*.zarr", tmp_path / "joined.zarr", {0: 1}, dim=0)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_type_and_layout_keeps_its_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, [200, 90, 40, 3], endpoint=True)[: 1 + seed % 4]
    dtype = ["bool", "u1", ">i2", "f2", "f4", "i8", "c16", "M8[s]", "m8[ms]", "u8", "f8", "i4"][seed]
    data = values(shape, dtype)
    data[len(data) // 2 :][..., : shape[-1] // 2] = np.zeros((), dtype)
    layout = {"chunks": tuple(rng.integers(shape // 4 + 1, shape + 2).tolist()), "order": "CF"[seed % 2]}
    write(tmp_path / "in.zarr", data, zarr_format=2, **layout)
    sample = {axis: int(rng.integers(1, 70)) for axis in range(len(shape)) if axis == 0 or rng.random() < 0.5}
    options = {"memory": ["256KiB", "1GiB"][seed // 6], "compression": ["lz4", "zstd", "none"][seed % 3]}
    zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", sample, **options)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], data)


def test_another_implementation_opens_the_result_and_a_crop_decodes_little(tmp_path, options):
    import tensorstore

    data = values((2, 300, 500))
    write(tmp_path / "in.zarr", data, chunks=(1, 300, 500), dimension_names=DIMS, fill_value=float("nan"))
    zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", {"time": 1, "y": 64, "x": 64})
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "out.zarr")}}
    assert_same(tensorstore.open(spec).result().read().result(), data)
    result = zd.open(tmp_path / "out.zarr", **options)
    assert_same(result[1, 101:165, 203:267], data[1, 101:165, 203:267])
    assert result.shards and result.stats()["bytes_decoded"] <= 4 * 64 * 64 * 4


@pytest.mark.parametrize(
    ("kind", "side", "shuffle"),
    [("readings", 64, "bitshuffle"), ("labels", 64, "shuffle"), ("readings", 63, "shuffle")],
    ids=["noisy low bits", "repeated values", "no whole groups of eight"],
)
def test_the_bit_shuffle_is_chosen_only_where_it_pays(tmp_path, options, kind, side, shuffle):
    import tensorstore

    rng = np.random.default_rng(0)
    shape = (16, side, side)
    if kind == "readings":
        data = 280 + rng.integers(0, 256, shape).astype("f4") / 256
    else:
        data = np.repeat(rng.integers(0, 2**32, np.prod(shape) // 7 + 1, "u4"), 7)[: np.prod(shape)].reshape(shape)
    write(tmp_path / "in.zarr", data, chunks=(1, side, side), dimension_names=DIMS)
    zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", {"time": 1})
    assert zarr.open_array(tmp_path / "out.zarr").compressors[0].shuffle == shuffle
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(tmp_path / "out.zarr")}}
    assert_same(tensorstore.open(spec).result().read().result(), data)
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], data)
    assert_same(zd.open(tmp_path / "out.zarr", **options)[3:5, 5:40, 9:], data[3:5, 5:40, 9:])


def test_time_series_become_maps_without_being_fetched_again_and_again(tmp_path, server):
    data = values((96, 32, 64))
    write(tmp_path / "series.zarr", data, chunks=(96, 8, 8), dimension_names=DIMS)
    zd.repack(f"{server.url}/series.zarr", tmp_path / "out.zarr", **SMALL)
    result = zarr.open_array(tmp_path / "out.zarr")
    assert_same(result[...], data)
    assert result.chunks == (1, 32, 64)
    assert sum(request.method == "GET" for request in server.asked("/c/")) == 32


def test_nested_groups_empty_arrays_and_absent_chunks_are_kept(tmp_path):
    root = zarr.create_group(tmp_path / "in.zarr", attributes={"a": 1})
    for path in ("a/b/x", "a/y", "c/z"):
        root.create_array(path, shape=(50, 1000), chunks=(10, 1000), dtype="i2", fill_value=7)[3] = 1
    root.create_array("a/empty", shape=(0, 4), dtype="f4")
    root.create_array("names", shape=(7,), chunks=(2,), shards=(4,), dtype=str, fill_value="?")[1:3] = ["x", ""]
    report = zd.repack(zd.open(tmp_path / "in.zarr"), tmp_path / "new/out.zarr", {0: 1}, exclude=["c"])
    result = zarr.open_group(tmp_path / "new/out.zarr", use_consolidated=True)
    assert sorted(dict(result.members(None))) == ["a", "a/b", "a/b/x", "a/empty", "a/y", "names"]
    for array in report["arrays"]:
        np.testing.assert_array_equal(result[array["path"]][...], root[array["path"]][...])
    assert report["stored_bytes"] < 3000 and result.attrs == root.attrs


def test_a_virtual_source_becomes_a_plain_store(tmp_path):
    from kerchunk.hdf import SingleHdf5ToZarr

    dataset = weather(2019).drop_vars(["code", "note"])
    dataset.masked.encoding |= {"zlib": True, "chunksizes": (2, 5, 3)}
    dataset.to_netcdf(tmp_path / "in.nc")
    (tmp_path / "refs.json").write_text(json.dumps(SingleHdf5ToZarr(str(tmp_path / "in.nc")).translate()))
    zd.repack(tmp_path / "refs.json", tmp_path / "out.zarr", {"time": 1})
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), xr.load_dataset(tmp_path / "in.nc"))


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("steps.zarr", {}, "exists"),
        ("dangling", {}, "exists"),
        ("steps.zarr/new/out.zarr", {}, "inside the source"),
        ("link/out.zarr", {}, "inside the source"),
        ("absent/../steps.zarr/out.zarr", {}, "goes up"),
        ("group.zarr/out.zarr", {}, "inside the store"),
        ("s3://bucket/out.zarr", {}, "local path"),
        ("mine", {}, "holds other files"),
        ("out.zarr", {"sample": {"tme": 1}}, r'no dimension "tme"; there are \["time"'),
        ("out.zarr", {"sample": {"time": 0}}, "at least 1"),
        ("out.zarr", {"sample": {"time": 1.5}}, "whole number"),
        ("out.zarr", {"sample": (1, 64)}, "a length for some dimensions"),
        ("out.zarr", {"exclude": "t"}, "to exclude"),
        ("out.zarr", {"compression": "gzip"}, "lz4"),
    ],
)
def test_a_bad_target_or_option_is_refused_and_nothing_is_written(tmp_path, steps, monkeypatch, target, options, words):
    monkeypatch.chdir(tmp_path)
    zarr.create_group("group.zarr")
    os.symlink("steps.zarr", "link")
    os.symlink("nowhere", "dangling")
    os.makedirs("mine.partial/notes")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(zd.Error, match=words):
        zd.repack(steps, target, **{"sample": {"time": 1}, **options})
    assert sorted(tmp_path.rglob("*")) == before


def test_an_array_that_cannot_be_decoded_is_refused_by_name(tmp_path):
    root = zarr.create_group(tmp_path / "in.zarr", zarr_format=2)
    root.create_array("t", shape=(4,), dtype="f4", compressors=numcodecs.Zlib())
    root.create_array("records", shape=(4,), dtype=[("a", "i4"), ("b", "f4")])
    with pytest.raises(zd.UnsupportedError, match=r"records.*exclude"):
        zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", {0: 1})
    assert os.listdir(tmp_path) == ["in.zarr"]


@pytest.fixture
def interrupted(tmp_path, steps):
    """The target of a run that stopped at a damaged last chunk, which has been mended since."""
    chunk = steps / "c/5/0/0"
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:100])
    with pytest.raises(zd.CorruptError):
        zd.repack(steps, tmp_path / "out.zarr", **SMALL)
    chunk.write_bytes(whole)
    return tmp_path / "out.zarr"


def test_a_run_goes_on_and_writes_again_only_what_a_crash_damaged(tmp_path, steps, interrupted):
    work = tmp_path / "out.zarr.partial"
    assert not interrupted.exists() and not list(work.rglob("zarr.json"))
    recorded = [json.loads(line)["shard"]["number"] for line in (work / "journal.jsonl").read_text().splitlines()[2:]]
    os.truncate(work / f"store/c/{recorded[0]}/0/0", 50)
    kept = (work / f"store/c/{recorded[1]}/0/0").stat()
    with (work / "journal.jsonl").open("a") as journal:
        journal.write('{"shard":{"fol')
    report = zd.repack(steps, interrupted, **SMALL)
    assert_same(zarr.open_array(interrupted)[...], STEPS)
    assert report["resumed_bytes"] == (len(recorded) - 1) * STEPS[:2].nbytes
    assert (interrupted / f"c/{recorded[1]}/0/0").stat().st_mtime_ns == kept.st_mtime_ns and not work.exists()


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda path: zarr.open_array(path).__setitem__(..., STEPS + 1), {}, "values have changed"),
        (lambda path: edit_metadata(path, lambda it: it["attributes"].update(a=1)), {}, "source has changed"),
        (lambda path: None, {"sample": {"time": 1, "y": 8}}, "had sample time=1, .* has sample time=1,y=8"),
        (
            lambda path: (path.parent / "out.zarr.partial/journal.jsonl").write_text('{"version":2}\n'),
            {},
            "version 2",
        ),
    ],
)
def test_a_run_does_not_go_on_from_other_work(steps, interrupted, change, options, words):
    change(steps)
    with pytest.raises(zd.InvalidError, match=f"{words}.*delete the folder"):
        zd.repack(steps, interrupted, **SMALL | options)
    assert not interrupted.exists()


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_is_resumed_without_fetching_its_chunks_again(tmp_path, steps, server, stop):
    arguments = ["repack", f"{server.url}/steps.zarr", tmp_path / "out.zarr", "--sample=time=1", "--memory=256KiB"]
    reached = threading.Event()
    # The first request for a chunk asks only for its version.
    server.fail("/c/5/", lambda: None, times=1)
    server.fail("/c/5/", reached.set, times=1)
    server.fail("/c/4/", lambda: None, times=1)
    server.fail("/c/4/", "stall")
    with subprocess.Popen([sys.executable, "-m", "zarrdirect", *arguments]) as process:
        try:
            assert reached.wait(120)
            with pytest.raises(zd.StorageError, match="another run"):
                zd.repack(steps, tmp_path / "out.zarr", **SMALL)
        finally:
            process.send_signal(stop)
    assert process.returncode in (-signal.SIGKILL, 130) and not (tmp_path / "out.zarr").exists()
    server.heal()
    server.requests.clear()
    assert "An earlier run had written" in run_command(*arguments).stdout
    assert {request.method for request in server.asked("/c/[0-3]/")} == {"HEAD"}
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], STEPS)


def test_a_full_disk_is_an_error_and_the_next_run_goes_on(tmp_path):
    data = np.concatenate([np.ones_like(STEPS[:10]), np.random.default_rng(0).random(STEPS[:2].shape, "f4")])
    write(tmp_path / "in.zarr", data, chunks=(2, 64, 128), dimension_names=DIMS)
    code = f"""
        import errno, resource, zarrdirect as zd
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        try:
            zd.repack("in.zarr", "out.zarr", **{SMALL})
        except zd.StorageError as error:
            print(error.errno == errno.EFBIG, error.key)
    """
    assert run_python(code, cwd=tmp_path) == "True store/c/5/0/0"
    assert zd.repack(tmp_path / "in.zarr", tmp_path / "out.zarr", **SMALL)["resumed_bytes"] > 0
    assert_same(zarr.open_array(tmp_path / "out.zarr")[...], data)


def test_the_command_that_info_prints_runs_in_a_shell_and_shows_progress(tmp_path):
    name = "it's $(exit 1) a\nstore"
    write(tmp_path / name, STEPS, chunks=(2, 64, 128), zarr_format=2, order="F")
    command = run_command("info", name, cwd=tmp_path).stdout.splitlines()[-1]
    reader, terminal = pty.openpty()
    script = f'zarrdirect() {{ {shlex.quote(sys.executable)} -m zarrdirect "$@"; }}; {command}'
    subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True
    )
    assert b"/393.22 kB" in os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    assert_same(zarr.open_array(tmp_path / "repacked.zarr")[...], STEPS)
    assert json.loads(run_command("info", "repacked.zarr", "--json", cwd=tmp_path).stdout)["repack"] is None


def test_diagnose_prints_the_command_for_the_loaders_sample_where_the_layout_wastes_decoding(steps, monkeypatch):
    monkeypatch.setattr(zd.Diagnosis, "verdict", "bottleneck")
    monkeypatch.setattr(_diagnose, "_fault", lambda *_: ("decode", ""))
    common = {"dim": "time", "device": "cpu", "framework": "numpy"}
    report = zd.diagnose(zd.Loader(steps, crop={"y": 8, "x": 8}, **common), len)
    assert f"zarrdirect repack {steps} repacked.zarr --sample time=1,y=8,x=8" in str(report)
    assert zd.diagnose(zd.Loader(steps, batch_size=2, **common), len).repack is None


def test_an_absent_chunk_of_text_is_an_error_where_chunks_are_required(tmp_path):
    names = zarr.create_group(tmp_path / "source").create_array("names", shape=(4,), chunks=(2,), dtype=str)
    names[:2] = ["a", "b"]
    with pytest.raises(FileNotFoundError, match="absent"):
        zd.repack(tmp_path / "source", tmp_path / "target", {}, missing="error", progress=False)
