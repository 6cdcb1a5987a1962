"""`statistics` gives what NumPy and xarray give, in a form that a loader matches by label."""

import copy
import json
import pickle

import numpy as np
import pytest
import xarray as xr
import zarr

import zarrdirect as zd

REDUCTIONS = {"mean": np.nanmean, "std": np.nanstd, "min": np.nanmin, "max": np.nanmax}


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    """Two stores, of which the second has its levels in another order."""
    random = np.random.default_rng(0)
    coords = {
        "time": xr.date_range("2019-12-25", periods=14),
        "level": [1000, 850, 500],
        "lat": np.linspace(0.9, -0.9, 10).astype("f4"),
        "lon": np.arange(0.0, 360, 30),
    }
    t = (250 + np.arange(3)[:, None, None] * 20 + random.normal(size=(14, 3, 10, 12))).astype("f4")
    t[random.random(t.shape) < 0.1] = np.nan
    whole = xr.Dataset({"t": (tuple(coords), t)}, coords)
    whole["u"] = whole.t.dims, random.integers(-50, 50, t.shape).astype("i4")
    whole["sp"] = ("time", "lat", "lon"), 1e5 + random.normal(size=(14, 10, 12))
    folder = tmp_path_factory.mktemp("weather")
    encoding = {"t": {"chunks": (2, 2, 4, 12)}}
    whole.sel(time="2019").to_zarr(folder / "2019.zarr", encoding=encoding)
    whole.sel(time="2020", level=[500, 1000, 850]).to_zarr(folder / "2020.zarr", encoding=encoding)
    return str(folder / "*.zarr"), whole


@pytest.mark.parametrize("keep", [None, "level", "time", ["lon", "level"], ["time", "lat", "lon"]], ids=str)
@pytest.mark.parametrize("dim", ["time", None])
def test_statistics_are_xarrays(weather, keep, dim):
    source, whole = weather
    sel = {"time": slice("2019-12-27", "2020-01-05"), "level": [500, 850], "lon": [330, 0, 30]}
    kept = [keep] if isinstance(keep, str) else keep or []
    if dim is None and "time" in kept:
        with pytest.raises(ValueError, match=r'2020\.zarr.*keeps 5 positions of "time"'):
            zd.statistics(source, sel=sel, keep=keep)
        return
    stats = zd.statistics(source, dim=dim, sel=sel, keep=keep)
    assert list(stats.mean) == ["sp", "t", "u"]
    for name, data in whole.sel(sel).astype("f8").items():
        for statistic in [*REDUCTIONS, "count"]:
            expected = getattr(data, statistic)([own for own in data.dims if own not in kept])
            found = getattr(stats, statistic)[name]
            np.testing.assert_allclose(found, expected, rtol=1e-9)
            assert found.dims == expected.dims
            assert all(np.array_equal(found.coords[own], expected[own]) for own in expected.dims)


@pytest.mark.parametrize("keep", [None, 0, 1])
def test_a_large_mean_and_an_outlier_cost_no_precision(tmp_path, keep):
    data = 1e9 + np.random.default_rng(1).normal(size=(40, 7000)) * 1e-2
    data[0, 0] = np.nan
    data[1, 1] = -1e12
    zarr.create_array(tmp_path / "x", data=data, chunks=(16, 3000))
    stats = zd.statistics(tmp_path / "x", keep=keep)
    expected = np.nanstd(data.astype(np.longdouble), axis=None if keep is None else 1 - keep)
    np.testing.assert_allclose(stats.std["x"], expected.astype("f8"), rtol=1e-5)
    assert np.array_equal(stats.std, zd.statistics(tmp_path / "x", keep=keep, threads=1, memory="1MiB").std)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_constants_infinities_and_nothing_but_nan(tmp_path):
    data = np.array([[0.1] * 7, [np.nan] * 7, [np.inf, *range(6)], [np.inf, -np.inf, *range(5)]])
    zarr.create_array(tmp_path, data=data, chunks=(3, 2))
    stats = zd.statistics(tmp_path, keep=0)
    for name, reduce in REDUCTIONS.items():
        np.testing.assert_allclose(getattr(stats, name), reduce(data, axis=1), atol=1e-15)
    assert stats.std[0] == 0
    assert np.asarray(stats.count).tolist() == [7, 0, 7, 7]


def test_images_of_different_sizes_are_pooled_by_channel(tmp_path):
    images = [np.random.default_rng(size).integers(0, 60_000, (size, 9, 3), "u2") for size in (5, 200)]
    paths = [tmp_path / f"{number}.zarr" for number in range(2)]
    for path, image in zip(paths, images, strict=True):
        zarr.create_array(path, data=image)
    stats = zd.statistics(paths, keep=2)
    pooled = np.concatenate(images)
    np.testing.assert_allclose(stats.mean, pooled.mean((0, 1)))
    field = zd.Field(mean=stats.mean, std=stats.std)
    batch = next(iter(zd.Loader(paths, field, dim=None, crop={0: 5}, framework="numpy")))
    np.testing.assert_allclose(batch[0], (images[0] - pooled.mean((0, 1))) / pooled.std((0, 1)), atol=1e-5)


def test_a_loader_matches_them_by_name_and_label_after_arithmetic_and_copies(weather, tmp_path):
    source, whole = weather
    zd.statistics(source, dim="time", sel={"level": [850, 500, 1000]}, keep="level").save(tmp_path / "stats.json")
    stats = pickle.loads(pickle.dumps(zd.Statistics.load(tmp_path / "stats.json")))
    first = source.replace("*", "2019")
    field = zd.Field(["u", "t", "sp"], concat="level", mean=stats.mean, std=np.maximum(stats.std * 2, 1e-6))
    one = zd.Field("t", mean=copy.deepcopy(stats.mean["t"]), std=2 * stats.std["t"].astype("f4"))
    fields = pickle.loads(pickle.dumps((field, one)))
    joined, t = next(iter(zd.Loader(first, fields, dim="time", batch_size=7, framework="numpy")))
    others = ["time", "lat", "lon"]
    precise = whole.astype("f8")
    expected = ((precise - precise.mean(others)) / (2 * precise.std(others))).sel(time="2019")
    np.testing.assert_allclose(joined, np.hstack([expected.u, expected.t, expected.sp.values[:, None]]), atol=1e-4)
    np.testing.assert_allclose(t, expected.t, atol=1e-4)


def test_a_result_works_as_the_array_that_stacks_its_variables(weather):
    source, whole = weather
    stats = zd.statistics(source, ["u", "t"], dim="time", sel={"level": [1000, 850]}, keep="level")
    expected = whole[["u", "t"]].sel(level=[1000, 850]).max(["time", "lat", "lon"]).to_array().values
    assert stats.max.shape == (2, 2) and (stats.max == expected).all()
    assert (expected - stats.max).tolist() == [[0, 0], [0, 0]]
    assert not hasattr(stats.max["t"][::-1], "dims")


def test_saved_statistics_keep_every_bit_and_name_their_version(weather, tmp_path):
    path = tmp_path / "stats.json"
    stats = zd.statistics(weather[0], "t", dim="time", sel={"level": 850}, keep=["time", "lat", "lon", "level"])
    stats.save(path)
    loaded = zd.Statistics.load(path)
    for name in [*REDUCTIONS, "count"]:
        assert np.array_equal(getattr(loaded, name), getattr(stats, name), equal_nan=True)
    assert np.array_equal(loaded.mean["t"].coords["time"], weather[1].time)
    saved = json.loads(path.read_text())
    for change, words in [
        ({"zarrdirect_statistics": 2}, "version 2"),
        ({"variables": [saved["variables"][0] | {"mean": [1]}]}, "do not fit its shape"),
        ({"variables": 3}, "no saved statistics"),
    ]:
        path.write_text(json.dumps(saved | change))
        with pytest.raises(ValueError, match=f"stats.json.*{words}"):
            zd.Statistics.load(path)


def test_packed_and_missing_values_are_not_counted_in_silence(tmp_path):
    data = xr.Dataset({"packed": ("x", [1.0, 2.5, np.nan]), "masked": ("x", [1.0, 3.0, np.nan])})
    packing = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9}
    data.to_zarr(tmp_path, encoding={"packed": packing, "masked": {"_FillValue": -999.0}})
    assert np.asarray(zd.statistics(tmp_path, decode_cf=True).mean).tolist() == [2, 1.75]
    with pytest.raises(ValueError, match=r"packed.*decode_cf=True"):
        zd.statistics(tmp_path)
    with pytest.warns(RuntimeWarning, match='"masked" count its missing value, -999'):
        zd.statistics(tmp_path, "masked")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"names": "t"}, '"level" can be read only by `sel`'),
        ({"names": "sp", "keep": "height"}, 'keep: there is no dimension "height"'),
        ({"names": "sp", "sel": {"lat": slice(-1, 1)}}, r'takes no position along "lat", which has \[0.9, 0.7'),
        ({"names": "time", "decode_cf": True}, "real numbers"),
        ({"names": []}, "empty"),
    ],
)
def test_bad_arguments_are_refused(weather, arguments, words):
    with pytest.raises(zd.Error, match=words):
        zd.statistics(weather[0], dim="time", **arguments)
