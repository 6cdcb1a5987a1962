"""Selections by label give what xarray's `sel` gives."""

import datetime

import anndata
import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from support import assert_same, values

import zarrdirect as zd

LEVELS = [1000, 850, 700, 500]


def weather(time, level=LEVELS, lon=range(0, 360, 45)):
    coords = {
        "time": time,
        "level": level,
        "lat": np.linspace(0.6, -0.6, 7).astype("f4"),
        "lon": np.array(lon, "f8"),
    }
    return xr.Dataset({"t": (tuple(coords), values([len(labels) for labels in coords.values()]))}, coords)


def saved(folder, *datasets):
    paths = [folder / f"{number}.zarr" for number in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.to_zarr(path, encoding={"t": {"chunks": [3] * dataset.t.ndim}})
    return paths


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    """Two stores that follow one another in time, each with its own time origin."""
    whole = weather(pd.date_range("2019-12-29", "2020-01-03", freq="6h"))
    paths = saved(tmp_path_factory.mktemp("joined"), whole.sel(time="2019"), whole.sel(time="2020"))
    return paths, whole


@pytest.mark.parametrize(
    "sel",
    [
        {"level": 850},
        {"level": [500, 1000, 500]},
        {"level": np.array([700.0, 850.0])},
        {"level": slice(900, 500)},
        {"level": slice(500, 900)},
        {"level": slice(None, 700, 2)},
        {"level": slice(500, 850, -1)},
        {"lat": 0.2},
        {"lat": [-0.4, 0.6]},
        {"lat": slice(0.4, -0.2)},
        {"lon": slice(180, 360)},
        {"time": "2019"},
        {"time": "2020-01"},
        {"time": "2020-01-02"},
        {"time": "2020-01-02T06"},
        {"time": "2020-01-02 06:00"},
        {"time": slice("2019-12-31", "2020-01-01")},
        {"time": slice("2019-12-31T07", None)},
        {"time": slice(None, "2019")},
        {"time": slice("2021", "2022")},
        {"time": ["2020-01-02", "2019-12-30T18"]},
        {"time": np.datetime64("2020-01-02")},
        {"time": slice(datetime.datetime(2019, 12, 31, 6), pd.Timestamp("2020-01-01"))},
        {"time": pd.date_range("2019-12-31", periods=3)},
        {"time": "2019-12-31", "level": xr.DataArray([850, 500], dims="level"), "lat": slice(0.3, 0)},
    ],
    ids=str,
)
def test_labels_select_what_xarray_selects(joined, sel, options):
    paths, whole = joined
    assert_same(zd.open(paths, dim="time", **options)["t"].read(sel=sel).numpy(), whole.t.sel(sel).values)


def test_random_slices_of_rising_and_falling_labels_are_xarrays(tmp_path):
    random = np.random.default_rng(0)
    for number, dtype in enumerate(["f4", "f8", "i2", "U4"] * 2):
        labels = np.unique((random.normal(size=12) * 20).round(1).astype(dtype))[:: 1 if number < 4 else -1]
        data = xr.Dataset({"t": ("k", np.arange(len(labels)))}, {"k": labels})
        array = zd.open(saved(tmp_path / str(number), data)[0] / "t")
        ends = [None, *labels.tolist(), *(random.normal(size=6) * 20).round(1).astype(dtype).tolist()]
        for start, stop in random.integers(len(ends), size=(15, 2)):
            sel = {"k": slice(ends[start], ends[stop])}
            assert_same(array.read(sel=sel).numpy(), data.t.sel(sel).values)


@pytest.mark.parametrize("calendar", ["noleap", "360_day", "all_leap", "julian", "standard"])
@pytest.mark.parametrize("year", [850, 2000])
def test_dates_of_any_calendar(tmp_path, calendar, year):
    time = xr.date_range(f"{year:04}-02-26", periods=30, freq="5h", calendar=calendar, use_cftime=True)
    data = xr.Dataset({"t": ("time", np.arange(30))}, {"time": time})
    data.time.encoding |= {"units": "days since 0001-01-01", "dtype": "f8"}
    data.to_zarr(tmp_path)
    array = zd.open(tmp_path)["t"]
    for labels in (
        f"{year:04}-03",
        slice(f"{year:04}-02-27", f"{year:04}-03-01T04"),
        cftime.datetime(year, 2, 26, 5, calendar=calendar),
        list(time[::-1]),
    ):
        assert_same(array.read(sel={"time": labels}).numpy(), data.t.sel(time=labels).values)


def test_months_durations_and_large_integers_are_exact(tmp_path):
    group = zarr.create_group(tmp_path)
    coords = {
        "month": np.arange("2000-01", "2000-05", dtype="M8[M]"),
        "step": np.array([0, 6, 24], "m8[h]"),
        "station": np.array([2**60 + 1, 2**60]),
    }
    for name, labels in coords.items():
        group.create_array(name, data=labels, dimension_names=[name])
    data = group.create_array("t", data=values((4, 3, 2)), dimension_names=list(coords))[:]
    array = zd.open(tmp_path)["t"]
    for step in ("1D", datetime.timedelta(days=1), np.timedelta64(24, "h"), pd.Timedelta("24h")):
        sel = {"month": "2000-03-01", "step": step, "station": 2**60}
        assert array.read(sel=sel).numpy() == data[2, 2, 1]


@pytest.mark.parametrize("lon", [range(0, 360, 45), range(-180, 180, 45)], ids=["from 0", "from -180"])
@pytest.mark.parametrize(("start", "stop"), [(300, 45), (-60, 45), (130, -130)])
def test_a_slice_of_longitudes_crosses_the_seam(tmp_path, lon, start, stop):
    data = weather([0], lon=lon)
    east = (data.lon.values - start) % 360
    taken = np.argsort(east)[: (east <= (stop - start) % 360).sum()]
    read = zd.open(saved(tmp_path, data)[0])["t"].read(sel={"lon": slice(start, stop)})
    assert_same(read.numpy(), data.t.isel(lon=taken).values)


def test_labels_go_with_positions_along_other_dimensions(joined):
    paths, whole = joined
    array = zd.open(paths, dim="time")["t"]
    expected = whole.t.sel(level=[700, 1000]).values
    sel = {"level": [700, 1000]}
    assert_same(array.read((3, ..., slice(2)), sel=sel).numpy(), expected[3, ..., :2])
    assert_same(array.read_batch([15, 2], sel=sel).numpy(), expected[[15, 2]])
    assert_same(array.submit(sel=sel).result().numpy(), expected)
    with pytest.raises(ValueError, match='both sel and the selection by position name "level"'):
        array.read((0, 1), sel=sel)


@pytest.mark.parametrize(
    ("sel", "words"),
    [
        ({"level": 851}, r"no label 851 .*\[1000, 850, 700, 500\]"),
        ({"level": [850, "700"]}, 'no label "700"'),
        ({"lat": 0.25}, r"\[0.6, 0.4, 0.2"),
        ({"time": "2021"}, "2019-12-29, 2019-12-29T06:00"),
        ({"time": slice("2019-02-29", None)}, "no date of the store's calendar"),
        ({"time": 2019}, "no date"),
        ({"height": 2}, 'no dimension "height"'),
        ({"level": [True, False, True, True]}, "a label is"),
        ({"level": None}, "a label is"),
        ([850], "must be a dict"),
    ],
    ids=str,
)
def test_a_bad_label_is_an_error_that_shows_those_there_are(joined, sel, words):
    with pytest.raises(zd.Error, match=words):
        zd.open(joined[0], dim="time")["t"].read(sel=sel)


def test_a_dimension_without_labels_is_not_taken_by_position(tmp_path):
    zarr.create_array(tmp_path, data=np.arange(5), dimension_names=["x"])
    with pytest.raises(ValueError, match='"x", which has no labels'):
        zd.open(tmp_path).read(sel={"x": 2})


def test_joined_stores_that_order_their_labels_differently_are_read_by_label_alone(tmp_path, options):
    whole = weather(np.arange(6))
    turned = whole.assign_coords(lon=(whole.lon + 180) % 360 - 180).sortby(["lon", "lat"])
    paths = saved(tmp_path, whole.isel(time=[0, 1, 2]), turned.isel(time=[3, 4, 5], level=[3, 1, 2]))
    array = zd.open(paths, dim="time", **options)["t"]
    sel = {"level": [500, 850], "lat": slice(0.4, -0.4), "lon": [315, 0, 45, 180]}
    assert_same(array.read(sel=sel).numpy(), whole.t.sel(sel).values)
    with pytest.raises(ValueError, match=r'1\.zarr.*"level" can be read only by `sel`.*\[500, 850, 700\]'):
        array.read(sel={"lat": 0, "lon": 0})
    with pytest.raises(KeyError, match=r"1\.zarr.*no label 1000.*\[500, 850, 700\]"):
        array.read(sel=sel | {"level": 1000})


def test_the_channels_of_an_image_the_variables_of_anemoi_and_the_genes_of_anndata(tmp_path):
    names = ["a", "b", "c"]
    data = values((3, 3, 3, 3))
    ome = {
        "multiscales": [{"axes": [{"name": name} for name in "tcyx"], "datasets": [{"path": "0"}]}],
        "omero": {"channels": [{"label": name} for name in names]},
    }
    zarr.create_group(tmp_path / "image", attributes={"ome": ome}).create_array("0", data=data)
    assert_same(zd.open(tmp_path / "image/0").read(sel={"c": ["c", "a"]}).numpy(), data[:, [2, 0]])

    anemoi = zarr.create_group(tmp_path / "anemoi", zarr_format=2, attributes={"variables": names})
    anemoi.create_array("data", data=data)
    anemoi.create_array("dates", data=np.array(["2019-12-31", "2020-01-01", "2020-01-02"], "M8[s]"))
    read = zd.open(tmp_path / "anemoi")["data"].read(sel={"time": "2020", "variable": "b"})
    assert_same(read.numpy(), data[1:, 1])

    cells = anndata.AnnData(data[0, 0], pd.DataFrame(index=["x", "y", "z"]), pd.DataFrame(index=names))
    cells.write_zarr(tmp_path / "cells")
    read = zd.open(tmp_path / "cells")["X"].read(sel={"var": ["c", "b"], "obs": slice("y", "z")})
    assert_same(read.numpy(), np.asarray(cells[1:, ["c", "b"]].X))


def epoch(source, fields, **arguments):
    loader = zd.Loader(source, fields, **{"batch_size": 4, "positions": True, "framework": "dlpack", **arguments})
    batches = list(loader)
    return {name: np.concatenate([batch[name].numpy() for batch in batches]) for name in [*fields, "index"]}


@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle": "uniform", "shuffle_buffer": 1}], ids=str)
def test_a_loader_aligns_the_stores_along_what_sel_names(tmp_path, order, options):
    whole = weather(np.arange(8), lon=range(0, 360, 10))
    whole["weight"] = whole.level * 2.0
    paths = saved(tmp_path, whole.isel(time=slice(5)), whole.isel(time=slice(5, None), level=[3, 1, 2, 0]))
    sel = {"level": [500, 850], "lat": slice(0.4, -0.2), "lon": slice(200, 100)}
    fields = {"x": zd.Field("t", offsets=[-1, 0]), "y": zd.Field("t", sel={"level": 700}), "weight": "weight"}
    found = epoch(paths, fields, dim="time", sel=sel, **order, **options)
    region = whole.t.sel(lat=sel["lat"], lon=[*range(200, 360, 10), *range(0, 101, 10)])
    assert_same(found["x"], region.sel(level=[500, 850]).values[found["index"][:, None] + [-1, 0]])
    assert_same(found["y"], region.sel(level=700).values[found["index"]])
    assert found["weight"].tolist() == [[1000, 1700]] * 7


def test_separate_sources_are_each_searched_for_their_own_labels(tmp_path, options):
    whole = weather([0])
    paths = saved(tmp_path, whole, whole.isel(level=[2, 0, 1]))
    found = epoch(paths, {"x": zd.Field("t", sel={"level": [700, 850]})}, dim=None, **options)
    assert_same(found["x"], np.stack([whole.t.sel(level=[700, 850])] * 2))
    paths = saved(tmp_path / "shifted", whole, whole.assign_coords(level=[1000, 800, 700, 500]))
    with pytest.raises(ValueError, match=r"1\.zarr.*\[800, 700\].*\[850, 700\]"):
        zd.Loader(paths, "t", dim=None, sel={"level": slice(900, 600)})


@pytest.mark.parametrize(
    ("field", "sel", "words"),
    [
        (zd.Field("t", sel={"level": 850}, select={"level": 0}), None, 'both sel and select name "level"'),
        (zd.Field("t", select={1: 0}), {"level": 850}, "both sel and select"),
        (zd.Field("t", sel={"time": "2020"}), None, "the sample dimension"),
        (zd.Field("t", sel={"height": 2}), None, 'sel: there is no dimension "height"'),
        ("t", {"height": 2}, 'sel: there is no dimension "height"'),
        ("t", {"level": [851]}, r"no label 851 .*\[1000, 850, 700, 500\]"),
        ("t", {"lat": slice(-1, 1)}, r'takes no position along "lat", which has \[0.6, 0.4'),
    ],
)
def test_a_loader_refuses_a_bad_sel_when_it_is_made(joined, field, sel, words):
    with pytest.raises(zd.Error, match=words):
        zd.Loader(joined[0], field, dim="time", sel=sel)
