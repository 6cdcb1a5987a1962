"""The xarray engine, against `xr.open_zarr`."""

import asyncio
import os
import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, run_python, values

import zarrdirect as zd

pytestmark = pytest.mark.filterwarnings("ignore:Failed to open Zarr store with consolidated metadata")

DIMS = ("time", "y", "x")


def weather():
    t = values((6, 20, 30))
    t[1, :3] = np.nan
    variables = {
        "t": (DIMS, t, {"units": "K", "odd": float("nan"), "nested": {"a": [1, 2]}}),
        "packed": (DIMS, t / 4),
        "big": (DIMS, values(t.shape, ">i4")),
        "wave": (DIMS[1:], values((20, 30), "c8")),
        "land": (DIMS[1:], values((20, 30), "?")),
        "lead": ("time", np.arange(6).astype("m8[h]").astype("m8[ns]")),
        "scalar": ((), 3.5),
        "note": ((), "alone"),
        "empty": ("none", np.zeros(0)),
    }
    coordinates = {
        "time": np.datetime64("2020-01-01", "ns") + np.arange(6) * np.timedelta64(6, "h"),
        "y": [f"röw {n}" for n in range(20)],
        "x": np.array(["c" * n for n in range(30)], object),
        "code": ("x", np.array([b"%d" % n for n in range(30)])),
        "label": ("y", np.array([f"{n}" for n in range(20)], np.dtypes.StringDType())),
    }
    return xr.Dataset(variables, coordinates, {"title": "weather"})


def save(path, zarr_format=3, **options):
    encoding = {
        "t": {"chunks": (1, 10, 30), **({"shards": (3, 20, 30)} if zarr_format == 3 else {})},
        "packed": {"dtype": "i2", "scale_factor": 0.25, "add_offset": 3.0, "_FillValue": -999},
        "y": {"chunks": (5,), **({"shards": (10,)} if zarr_format == 3 else {})},
    }
    weather().to_zarr(path, zarr_format=zarr_format, encoding=encoding, **options)
    return path


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stores")
    kinds = [(zarr_format, consolidated) for zarr_format in (2, 3) for consolidated in (True, False)]
    return {kind: save(folder / f"{kind[0]}-{kind[1]}.zarr", kind[0], consolidated=kind[1]) for kind in kinds}


@pytest.fixture
def store(stores):
    return stores[3, True]


def opened(source, **options):
    return xr.open_dataset(source, engine="zarrdirect", **options)


def assert_identical(got, expected):
    for name, variable in expected.variables.items():
        assert (got[name].dtype, got[name].chunks) == (variable.dtype, variable.chunks), name
        assert repr(got[name].encoding) == repr(variable.encoding), name
    xr.testing.assert_identical(got, expected)


@pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_dataset_is_identical_to_that_of_open_zarr(stores, zarr_format, consolidated, chunks):
    path = stores[zarr_format, consolidated]
    assert_identical(opened(path, chunks=chunks), xr.open_zarr(path, chunks=chunks))


@pytest.mark.parametrize(
    "option",
    [{"decode_cf": False}, {"mask_and_scale": False}, {"decode_times": False}, {"drop_variables": "t"}],
    ids=str,
)
def test_decoding_options_mean_the_same(stores, option):
    assert_identical(opened(stores[2, True], **option), xr.open_zarr(stores[2, True], chunks=None, **option))


def test_every_kind_of_index_gives_the_same(store):
    points = {"y": xr.DataArray([3, 19, 3], dims="p"), "x": xr.DataArray([0, -1, 7], dims="p")}
    ours, theirs = opened(store)[["t", "big"]], xr.open_zarr(store, chunks=None)[["t", "big"]]
    for pick in [
        lambda data: data.isel(time=-1, y=2, x=3),
        lambda data: data.isel(time=slice(None, None, -2), y=[5, 0, 5], x=slice(3, 3)),
        lambda data: data.isel(time=[4, 1], x=np.arange(30) % 3 == 0),
        lambda data: data.isel(time=np.array([], int)),
        lambda data: data.isel(points),
        lambda data: data.transpose("x", "time", "y").isel(time=slice(1, 3)),
        lambda data: data.sel(y="röw 7", time="2020-01-02"),
    ]:
        xr.testing.assert_identical(pick(ours), pick(theirs))


def test_scattered_points_do_not_read_the_box_around_them(tmp_path):
    data = values((40, 50, 50))
    array = zarr.create_group(tmp_path).create_array(
        "a", shape=(10**6,) * 3, chunks=(40, 50, 50), dtype="f8", fill_value=7, dimension_names=DIMS
    )
    array[:40, :50, :50] = data
    rng, lazy = np.random.default_rng(0), opened(tmp_path).a
    # Every other point is in the one stored chunk. The box around them all would take hundreds of gigabytes.
    far = np.arange(8000) % 2 * rng.integers(50, 10**6, 8000)
    t, y, x = (rng.integers(0, 40, 8000) + far for _ in DIMS)
    expected = np.where(far, 7, data[t % 40, y % 40, x % 40])
    for shape, dims in [((8000,), "p"), ((80, 100), ("p", "q"))]:
        picked = lazy[tuple(xr.Variable(dims, index.reshape(shape)) for index in (t, y, x))]
        np.testing.assert_array_equal(picked.values, expected.reshape(shape))
    series = lazy.isel(time=[3, 0, 3], y=xr.Variable("p", y), x=xr.Variable("p", x)).transpose("p", "time")
    np.testing.assert_array_equal(series.values, np.where(far, 7, data[[3, 0, 3]][:, y % 40, x % 40]).T)


def test_numbers_are_read_by_zarrdirect_and_only_when_asked_for(store, server, monkeypatch):
    shutil.copytree(store, server.root / "a.zarr")
    for chunks in (None, {}):
        server.requests.clear()
        data = opened(f"{server.url}/a.zarr", chunks=chunks)
        step = data.t.isel(time=4).variable
        assert not server.asked("/t/")
        with monkeypatch.context() as patch:
            patch.setattr(zarr.AsyncArray, "_get_selection", None)
            patch.setattr(zarr.Array, "oindex", None)
            assert_same(step.values, weather().t[4].values)
        assert {request.path for request in server.asked("/t/")} == {"/a.zarr/t/c/1/0/0", "/a.zarr/t/zarr.json"}


def test_values_can_be_loaded_asynchronously_and_then_changed(store):
    data = asyncio.run(opened(store).big.load_async())
    data[0] = 0
    assert_same(data.values[1:], weather().big.values[1:])


def test_a_pickled_dataset_reads_in_another_process(store, tmp_path):
    lazy = [opened(store, chunks=chunks) for chunks in (None, {})]
    (tmp_path / "pickled").write_bytes(pickle.dumps(lazy))
    program = """
        import pickle, sys, xarray as xr
        for data in pickle.load(open(sys.argv[1], "rb")):
            xr.testing.assert_identical(data, xr.open_zarr(sys.argv[2]))
    """
    run_python(program, tmp_path / "pickled", store)


def test_unpickling_again_does_not_open_again(store, server):
    shutil.copytree(store, server.root / "a.zarr")
    pickled = pickle.dumps(opened(f"{server.url}/a.zarr").t)
    pickle.loads(pickled)
    server.requests.clear()
    assert_same(pickle.loads(pickled).values, weather().t.values)
    assert not server.asked("a.zarr/zarr.json")


def test_a_bucket_and_an_archive_need_no_fsspec(stores, bucket, tmp_path):
    path = stores[3, False]
    expected = xr.open_zarr(path, chunks=None).load()
    assert_identical(opened(bucket.upload(path), storage_options=bucket.options), expected)
    assert_identical(opened(shutil.make_archive(tmp_path / "a.zarr", "zip", path)), expected)


def test_a_server_that_refuses_what_it_lacks_can_be_opened(stores, server):
    shutil.copytree(stores[2, True], server.root / "a.zarr")
    server.absent = 403
    xr.testing.assert_identical(opened(f"{server.url}/a.zarr").t, xr.open_zarr(stores[2, True]).t)


@pytest.mark.parametrize("group", [None, "a", "/a/b"])
def test_groups_and_trees_are_the_same(tmp_path, group):
    small = weather()[["land"]]
    xr.DataTree.from_dict({"/": small, "a": small * 2, "a/b": small * 3}).to_zarr(tmp_path / "tree.zarr")
    for open_it in (xr.open_dataset, xr.open_datatree):
        ours, theirs = (open_it(tmp_path / "tree.zarr", engine=name, group=group) for name in ("zarrdirect", "zarr"))
        xr.testing.assert_identical(ours, theirs)
    ours, theirs = (xr.open_groups(tmp_path / "tree.zarr", engine=name, group=group) for name in ("zarrdirect", "zarr"))
    assert ours.keys() == theirs.keys()


@pytest.fixture
def reversed_codec():
    class Reversed(numcodecs.abc.Codec):
        codec_id = "test-reversed"

        def encode(self, buf):
            return bytes(numcodecs.compat.ensure_bytes(buf))[::-1]

        def decode(self, buf, out=None):
            return self.encode(buf)

    numcodecs.register_codec(Reversed)
    return Reversed()


def test_a_codec_that_only_python_knows_still_reads(tmp_path, reversed_codec):
    data = xr.Dataset({"a": (DIMS, values((2, 3, 4)))})
    data.to_zarr(tmp_path / "a.zarr", zarr_format=2, encoding={"a": {"compressors": [reversed_codec]}})
    xr.testing.assert_identical(opened(tmp_path / "a.zarr"), data)


def test_an_array_that_grew_since_it_was_consolidated_has_the_length_that_open_zarr_gives(tmp_path):
    xr.Dataset({"a": ("x", np.arange(5))}).to_zarr(tmp_path / "a.zarr")
    zarr.open_array(tmp_path / "a.zarr/a").append(np.arange(3))
    for consolidated, length in [(True, 5), (False, 8)]:
        data = opened(tmp_path / "a.zarr", consolidated=consolidated)
        assert len(data.a.values) == length
        assert_identical(data, xr.open_zarr(tmp_path / "a.zarr", chunks=None, consolidated=consolidated))


@pytest.fixture(params=["numbers", "python codec", "text"])
def save_variable(request, tmp_path, reversed_codec):
    """Writes a store whose variable `a` zarrdirect decodes, or else zarr-python, and gives the values."""

    def save(chunk=2, **options):
        data = np.array(list("abcd"), object) if request.param == "text" else np.arange(1.0, 5)
        encoding = {"chunks": (chunk,)} | ({"compressors": [reversed_codec]} if "codec" in request.param else {})
        options = options or {"mode": "w", "encoding": {"a": encoding}}
        xr.Dataset({"a": ("x", data)}).to_zarr(tmp_path / "s", zarr_format=2, **options)
        return data

    return save


def test_an_array_that_grew_still_reads_and_obeys_missing(tmp_path, save_variable):
    data = save_variable()
    lazy = opened(tmp_path / "s", missing="error", cache=False)
    save_variable(append_dim="x")
    assert lazy.a.values.tolist() == data.tolist()
    (tmp_path / "s/a/0").unlink()
    with pytest.raises(FileNotFoundError, match="absent"):
        lazy.a.load()


def test_an_array_that_was_rewritten_or_has_vanished_is_an_error(tmp_path, save_variable):
    save_variable()
    lazy = opened(tmp_path / "s", cache=False)
    save_variable(chunk=4)
    with pytest.raises(zd.Error, match="rewritten"):
        lazy.a[2:].load()
    shutil.rmtree(tmp_path / "s/a")
    for action in (lazy.a.load, lambda: opened(tmp_path / "s").a.load()):
        with pytest.raises(zd.Error, match="vanished"):
            action()


def test_consolidated_metadata_with_a_stale_packing_is_refused(tmp_path):
    xr.Dataset({"a": ("x", np.arange(4), {"scale_factor": 2.0})}).to_zarr(tmp_path)
    zarr.open_array(tmp_path / "a").attrs["scale_factor"] = 3.0
    with pytest.raises(zd.Error, match="consolidated: its scale_factor"):
        opened(tmp_path).load()
    assert opened(tmp_path, consolidated=False).a.values.tolist() == [0, 3, 6, 9]


@pytest.mark.filterwarnings("ignore:Both zarr.json")
def test_a_folder_with_both_formats_gives_the_one_that_is_asked_for(tmp_path):
    for zarr_format in (2, 3):
        xr.Dataset({"a": ("x", [float(zarr_format)] * 2)}).to_zarr(tmp_path, zarr_format=zarr_format, mode="a")
    for zarr_format in (2, 3):
        assert opened(tmp_path, zarr_format=zarr_format).a.values.tolist() == [zarr_format] * 2


def test_a_members_metadata_past_the_limit_is_refused(tmp_path):
    zarr.create_group(tmp_path).create_group("a")
    os.truncate(tmp_path / "a/zarr.json", (256 << 20) + 1)
    with pytest.raises(zd.Error, match="limit of 256 MiB"):
        opened(tmp_path, consolidated=False)


def test_failures_are_zarrdirects_own(store, tmp_path):
    path = shutil.copytree(store, tmp_path / "a.zarr")
    (path / "t/c/0/0/0").write_bytes(b"cut")
    (path / "t/c/1/0/0").unlink()
    for action, words in [
        (lambda: opened(path).t[0].values, "t/c/0/0/0"),
        (lambda: opened(path, missing="error").t[5].values, "absent"),
        (lambda: opened(path, colour="red"), "no option 'colour'"),
        (lambda: opened(path / "t"), "is an array"),
        (lambda: opened(tmp_path / "nothing"), "nothing"),
    ]:
        with pytest.raises(zd.Error, match=words):
            action()


def test_without_zarr_the_engine_is_listed_and_says_what_it_needs(store):
    program = """
        import sys
        sys.modules["zarr"] = None
        import xarray as xr
        try:
            xr.open_dataset(sys.argv[1], engine="zarrdirect")
        except ImportError as error:
            print(error)
    """
    assert "zarrdirect[xarray]" in run_python(program, store)


def test_chunk_cache_keeps_decoded_chunks(tmp_path, monkeypatch):
    xr.Dataset({"t": (DIMS, values((6, 20, 30)))}).to_zarr(tmp_path)
    handles, original = [], zd._native.open
    monkeypatch.setattr(zd._native, "open", lambda *arguments: handles.append(original(*arguments)) or handles[-1])
    for file in tmp_path.rglob("*"):
        os.utime(file, (0, 0))
    t = xr.open_dataset(tmp_path, engine="zarrdirect", chunk_cache="1MiB").t
    assert_same(np.stack([t[step].values for step in range(6)]), values((6, 20, 30)))
    assert handles[0]["t"].stats()["cache_hits"] == 5
    handles[0].close()
    with pytest.raises(ValueError, match="closed"):
        handles[0]._object("zarr.json", 0, None)
