"""What can be a source or an option, and what an array takes from the groups above it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, values, write

import zarrdirect as zd


@pytest.mark.parametrize("source", [3, object(), {"t"}.pop, np.zeros(2)], ids=lambda it: type(it).__name__)
def test_what_is_no_source_is_refused_by_its_type(source):
    for use in (zd.open, zd.Loader):
        with pytest.raises(ValueError, match=r"a source is .* not <class"):
            use(source)


def test_any_collection_of_paths_is_a_source(tmp_path):
    paths = [str(write(tmp_path / name, np.arange(2))) for name in "ab"]
    for source in (np.array(paths), xr.DataArray(paths).to_series(), dict(enumerate(paths)).values()):
        assert zd.open(source, dim=0).shape == (4,)
        assert len(zd.Loader(source, dim=0)) == 4


def test_a_storage_option_is_never_the_text_of_an_object(server):
    class Credentials:
        def __repr__(self):
            return "secret"

    write(server.root / "bucket/a", np.arange(2))
    for token in (Credentials(), [Credentials()]):
        with pytest.raises(ValueError, match="'token' is a Credentials object") as raised:
            zd.open("gs://bucket/a", storage_options={"endpoint_url": server.url, "token": token})
        assert "secret" not in str(raised.value)
    assert not server.requests
    options = {"max_attempts": np.int64(2), "retry_statuses": (418,), "headers": {"A": b"bytes", "B": Path("path")}}
    zd.open(f"{server.url}/bucket/a", storage_options=options)
    assert (server.requests[0].headers["a"], server.requests[0].headers["b"]) == ("bytes", "path")


def test_a_selection_may_be_a_data_array(tmp_path):
    array = zd.open(write(tmp_path, np.arange(3)))
    latitude = xr.DataArray([60, 0, -60])
    assert array[latitude >= 0].numpy().tolist() == [0, 1]
    assert array[latitude.argmin(...)["dim_0"]].numpy() == 2


def test_a_list_is_split_among_many_stores(tmp_path, options):
    data = np.arange(60)
    parts = np.split(data, [1, 1, 7, 8, 20, 41, 41, 59])
    array = zd.open([write(tmp_path / str(n), part, chunks=(4,)) for n, part in enumerate(parts)], dim=0, **options)
    for index in (np.random.default_rng(0).integers(0, 60, 300), [59, 0, 59], np.s_[58::-23], np.s_[::59]):
        assert_same(array[index].numpy(), data[index])


def test_asking_for_an_absent_name_reads_no_other_member(server):
    group = zarr.create_group(server.root / "bucket/g")
    for name in ("t", "u"):
        group.create_array(name, data=np.arange(2))
    dataset = zd.open("s3://bucket/g", storage_options={"endpoint_url": server.url, "anon": True})
    assert "w" not in dataset
    with pytest.raises(KeyError, match=r'there are \["t", "u"\]'):
        dataset["w"]
    assert not server.asked("/g/[tu]/")


@pytest.mark.parametrize(
    ("image", "dims"),
    [
        ({"axes": [{"name": name} for name in "yxc"]}, "yxc"),
        ({"axes": list("cyx")}, "cyx"),
        ({"version": "0.2"}, "tczyx"),
        ({"coordinateSystems": [{"name": "stage", "axes": [{"name": name} for name in "zyx"]}]}, "zyx"),
    ],
    ids=["0.4", "0.3", "0.2", "0.6"],
)
def test_an_ome_level_has_the_axes_of_the_image_that_lists_it(tmp_path, image, dims):
    other = {"axes": list("abcde"[: len(dims)]), "datasets": [{"path": "other"}]}
    multiscales = [other, image | {"datasets": [{"path": "s0"}, {"path": "deep/s1"}]}]
    group = zarr.create_group(tmp_path, zarr_format=2).create_group("image", attributes={"multiscales": multiscales})
    for name in ("s0", "deep/s1", "unlisted"):
        group.create_array(name, data=values([2] * len(dims)))
    root = zd.open(tmp_path)
    assert root["image/s0"].dims == root["image"]["deep/s1"].dims == zd.open(tmp_path / "image/s0").dims == tuple(dims)
    assert root["image/unlisted"].dims == (None,) * len(dims)


@pytest.mark.parametrize(("coordinate", "bounds"), [("time", "time_bnds"), ("time", "edges"), ("valid", "edges")])
def test_time_bounds_have_the_units_of_their_own_stores_coordinate(tmp_path, coordinate, bounds):
    hours = np.array([[0, 6], [6, 12]])
    for year in (2019, 2020):
        group = zarr.create_group(tmp_path / str(year))
        attributes = {"units": f"hours since {year}-01-01", "bounds": bounds}
        group.create_array(coordinate, data=hours[:, 0], dimension_names=["time"], attributes=attributes)
        group.create_array(bounds, data=hours, dimension_names=["time", "nv"])
    expected = np.concatenate([np.datetime64(f"{year}", "ns") + hours.astype("m8[h]") for year in (2019, 2020)])
    assert_same(zd.open(tmp_path / "*", dim="time", decode_cf=True)[bounds].read().numpy(), expected)
    assert_same(zd.open(tmp_path / "2019" / bounds, decode_cf=True).read().numpy(), expected[:2])
    with pytest.raises(ValueError, match="decode_cf=True"):
        zd.open(tmp_path / "*", dim="time")[bounds].read()


def test_a_group_on_the_way_to_an_array_must_be_understood(tmp_path):
    zarr.create_group(tmp_path).create_group("inner").create_array("a", data=np.arange(2))
    document = tmp_path / "inner/zarr.json"
    document.write_text(json.dumps(json.loads(document.read_text()) | {"remap": {"must_understand": True}}))
    with pytest.raises(zd.Error, match="remap"):
        zd.open(tmp_path)["inner/a"]


def test_a_chunk_in_the_decoded_cache_is_not_fetched_again(server):
    data = np.random.default_rng(0).random((4, 8192))
    write(server.root / "a", data, chunks=(1, 8192))
    for file in server.root.rglob("*"):
        os.utime(file, (0, 0))
    array = zd.open(f"{server.url}/a", cache="16MiB")
    array.read()
    server.requests.clear()
    assert_same(array.read().numpy(), data)
    assert len(server.requests) == 4 and all("if-none-match" in request.headers for request in server.requests)
