"""Numbers keep their meaning in a batch: their own statistics, their own store's mask, and a type that holds them."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from support import assert_same, edit_metadata, values
from training import loader, whole

import zarrdirect as zd
from zarrdirect import Field

LEVELS = [500, 700, 850]


@pytest.fixture(scope="module")
def weather(tmp_path_factory):
    """A store with as many variables, levels and latitudes, so that no shape can tell them apart."""
    data = {name: (("time", "level", "lat"), values((4, 3, 3), "f8", seed)) for seed, name in enumerate("tuv")}
    data["t2m"] = (("time", "lat"), values((4, 3), "f8", 7))
    dataset = xr.Dataset(data, {"level": LEVELS, "lat": np.float32([0.1, 0.2, 0.3])})
    path = tmp_path_factory.mktemp("weather")
    dataset.to_zarr(path, zarr_format=2)
    return path, dataset


def batch_of(source, field, **options):
    return whole(loader(source, field, batch_size=4, **options))


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda mean: mean, id="Dataset"),
        pytest.param(lambda mean: dict(mean.items()), id="dict"),
        pytest.param(lambda mean: mean.to_dataarray(), id="DataArray"),
        pytest.param(lambda mean: mean.to_dataarray().T[::-1, ::-1], id="transposed and reversed"),
        pytest.param(lambda mean: mean.to_dataarray("name").rename(level="plev"), id="other names"),
        pytest.param(lambda mean: mean.expand_dims("time"), id="kept time"),
        pytest.param(lambda mean: mean.to_pandas(), id="DataFrame"),
    ],
)
@pytest.mark.parametrize("levels", [slice(None), [2, 0], [1, 2, 0], slice(None, None, -1), 1], ids=str)
def test_labelled_statistics_meet_their_own_variable_and_level(weather, form, levels, options):
    path, data = weather
    mean = data[["t", "u", "v"]].mean(["time", "lat"])
    field = Field(["v", "t", "u"], select={"level": levels}, mean=form(mean), std=form(abs(mean) + 1))
    expected = ((data - mean) / (abs(mean) + 1))[["v", "t", "u"]].isel(level=levels).to_dataarray()
    assert_same(batch_of(path, field, **options), expected.transpose("time", "variable", ...))


@pytest.mark.parametrize("form", [dict, pd.Series, lambda means: xr.Dataset(means).to_dataarray()])
def test_a_number_for_each_name_may_come_in_any_order(weather, form):
    path, data = weather
    means = {"u": 1.0, "q": 9.0, "t": 2.0}
    assert_same(batch_of(path, Field(["t", "u"], mean=form(means))), np.stack([data["t"] - 2, data["u"] - 1], 1))
    assert_same(batch_of(path, Field("t", mean=form(means))), data["t"] - 2)
    assert_same(batch_of(zd.open(path)["t"], Field(mean=form(means))), data["t"] - 2)


def test_joined_variables_each_take_what_they_have_of_a_dataset(weather):
    path, data = weather
    mean = data.mean("time").assign_coords(lat=[0.1, 0.2, 0.3]).isel(lat=[2, 0, 1])
    field = Field(["t2m", "u"], concat="level", select={"level": [2, 1]}, offsets=[0], mean=mean)
    anomaly = data - data.mean("time")
    expected = np.concatenate([anomaly["t2m"].values[:, None], anomaly["u"].values[:, [2, 1]]], 1)
    assert_same(batch_of(path, field), expected[:, None])


def test_a_labelled_map_follows_the_crop(weather):
    path, data = weather
    field = Field("t", mean=data["t"].mean("time").T)
    ((batch, at),) = loader(path, field, crop={"lat": 1}, batch_size=4, positions=True)
    anomaly = (data["t"] - data["t"].mean("time")).values
    assert_same(batch, np.stack([anomaly[i, :, y : y + 1] for i, (y,) in enumerate(at["origin"].numpy())]))


def image(path, channels, shape=(4, 4)):
    """An OME-Zarr image whose channels each hold the length of their name."""
    axes = [{"name": name} for name in "cyx"]
    ome = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    ome["omero"] = {"channels": [{"label": label} for label in channels]}
    data = np.stack([np.full(shape, len(label), "u2") for label in channels])
    zarr.create_group(path, zarr_format=2, attributes=ome).create_array("0", data=data)
    return path


def test_channels_are_matched_by_their_names(tmp_path):
    field = Field("0", mean={"GFP": 3, "Hoechst": 7, "DAPI": 4})
    assert not batch_of([image(tmp_path, ["DAPI", "GFP"])], field, dim=None).any()


def test_statistics_without_anything_to_match_apply_by_position(weather, tmp_path):
    path, data = weather
    unnamed = xr.DataArray([1.0, 2.0, 3.0])
    assert_same(batch_of(path, Field("t", mean=unnamed, stats_dim="level")), data["t"] - [[1], [2], [3]])
    zarr.create_array(tmp_path, data=np.zeros((4, 2)))
    assert_same(batch_of(tmp_path, Field(mean=pd.Series({"a": 1, "b": 2}))), np.tile([-1.0, -2.0], (4, 1)))


def along(dim, labels):
    return xr.DataArray(np.ones(len(labels)), {dim: labels}, [dim])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": along("level", [500, 700, 925])}, r'mean: .* entry for 850 along "level"; it has \[500, 700, 925\]'),
        ({"std": along("level", [500, 700, 850, 850])}, "std: it has no single entry for 850"),
        ({"mean": along("level", [500])}, "no single entry for 700"),
        ({"mean": along("plev", [50_000, 70_000, 85_000])}, 'axis "plev", whose labels are'),
        ({"mean": along("variable", ["t", "v"])}, r'labels are \["t", "v"\], names neither the variable "u"'),
        ({"mean": {"t": along("level", LEVELS)}}, r'no entry for "u"; it has \["t"\]'),
        ({"mean": along("time", range(4))}, "the sample dimension"),
        ({"mean": xr.DataArray(np.ones(3), dims="level"), "select": {"level": [2, 1, 0]}}, "`select` reorders"),
        ({"mean": xr.DataArray(np.ones(2), dims="level")}, '2 values along "level", where a sample has 3'),
        ({"mean": {"t": "warm", "u": 0}}, "mean must be a number"),
    ],
)
def test_statistics_whose_labels_do_not_fit_are_refused(weather, arguments, message):
    with pytest.raises(zd.InvalidError, match=message):
        loader(weather[0], Field(["t", "u"], **arguments))


@pytest.mark.parametrize("statistic", [{"mean": 280}, {"std": 2}], ids=str)
@pytest.mark.parametrize(
    ("dtype", "packing"),
    [
        ("i2", {"scale_factor": 0.5}),
        ("u1", {"add_offset": 200}),
        ("f4", {"scale_factor": 2}),
        ("i1", {"_Unsigned": "true"}),
    ],
)
def test_packed_numbers_are_normalised_only_once_decoded_or_on_request(tmp_path, dtype, packing, statistic):
    zarr.create_array(tmp_path, data=np.full(4, 80, dtype), attributes=packing)
    field = Field(**statistic, dtype="f8")
    for source in tmp_path, zd.open(tmp_path, decode_cf=False):
        with pytest.raises(zd.InvalidError, match=r"packed.*decode_cf"):
            loader(source, field)
    decoded = 80 * packing.get("scale_factor", 1) + packing.get("add_offset", 0)
    for source, options, value in [
        (tmp_path, {"decode_cf": True}, decoded),
        (zd.open(tmp_path, decode_cf=True), {}, decoded),
        (tmp_path, {"decode_cf": False}, 80),
        (zd.open(tmp_path), {"decode_cf": False}, 80),
    ]:
        assert batch_of(source, field, **options)[0] == (value - statistic.get("mean", 0)) / statistic.get("std", 1)


def test_a_packing_that_changes_nothing_is_none(tmp_path):
    zarr.create_array(tmp_path, data=np.full(4, 80, "u2"), attributes={"scale_factor": 1.0, "add_offset": 0.0})
    assert not batch_of(tmp_path, Field(mean=80)).any()


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("wide", ["i4", "u4", "i8", "u8"])
def test_the_loaders_16_bit_float_rounds_no_labels(tmp_path, half, wide):
    group = zarr.create_group(tmp_path)
    group.create_array("image", data=np.ones((4, 3), "u2"))
    group.create_array("label", data=np.array([50257, 301, 999, 7], wide))
    with pytest.raises(zd.InvalidError, match=f'field "label".*{half}, would round'):
        loader(tmp_path, dtype=half)
    fields = "image", Field("label", dtype=wide), Field("label", std=1000), Field("label", dtype=half)
    batch = next(iter(loader(tmp_path, fields, dtype=half, batch_size=4)))
    assert [str(tensor.dtype) for tensor in batch] == [half, np.dtype(wide).name, half, half]
    assert batch[1].numpy().tolist() == [50257, 301, 999, 7]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("fault", ["codec", "type"])
@pytest.mark.parametrize("dim", ["time", 0])
def test_default_fields_lose_no_array_of_numbers(tmp_path, zarr_format, fault, dim):
    names = {"action": ("time", "joint"), "camera": ("time", "joint"), "limits": ("joint",), "time": ("time",)}
    data = xr.Dataset({name: (dims, np.ones((2,) * len(dims))) for name, dims in names.items()})
    data.assign(task=("time", ["pick", "place"])).to_zarr(tmp_path, zarr_format=zarr_format, consolidated=False)
    change = {
        ("codec", 2): {"compressor": {"id": "imagecodecs_jpeg2k"}},
        ("codec", 3): {"codecs": [{"name": "imagecodecs_jpeg2k"}]},
        ("type", 2): {"dtype": "<f16"},
        ("type", 3): {"data_type": "float128"},
    }[fault, zarr_format]
    for name in "limits", "time":
        edit_metadata(tmp_path / name, lambda metadata: metadata.update(change))
    assert list(next(iter(loader(tmp_path, dim=dim)))) == ["action", "camera"]
    edit_metadata(tmp_path / "camera", lambda metadata: metadata.update(change))
    with pytest.raises(zd.Error, match='"camera" would be a field'):
        loader(tmp_path, dim=dim)


def test_default_fields_need_no_agreement_on_arrays_that_they_leave_out(tmp_path):
    first = xr.Dataset({"t": ("time", [1, 2])}, {"time": [0, 1], "expver": ("time", ["0001", "0005"])})
    first.to_zarr(tmp_path / "0.zarr")
    xr.Dataset({"t": ("time", [3, 4])}, {"time": [2.0, 3.0]}).to_zarr(tmp_path / "1.zarr")
    assert whole(list(loader(tmp_path / "*.zarr", dim="time")), "t").tolist() == [1, 2, 3, 4]
    first.assign(t=first.t / 2).to_zarr(tmp_path / "2.zarr")
    with pytest.raises(zd.Error, match=r'"t" would be a field.*float64'):
        loader(tmp_path / "*.zarr", dim="time")


@pytest.mark.parametrize("dim", ["time", 0])
@pytest.mark.parametrize(
    "route",
    [
        {},
        {"batch_size": 50},
        {"shuffle": "uniform", "shuffle_buffer": 0},
        {"shuffle": "chunks", "shuffle_buffer": "6kB"},
    ],
    ids=str,
)
def test_each_step_gets_its_own_stores_mask(tmp_path, dim, route, options):
    lengths = [5, 0, 1, 9, 4]
    masks = values((len(lengths), 4, 6), "i2")
    for number, length in enumerate(lengths):
        data = {"t": (("time", "y", "x"), np.full((length, 4, 6), number, "i2")), "mask": (("y", "x"), masks[number])}
        xr.Dataset(data).to_zarr(tmp_path / f"{number}.zarr", zarr_format=2, encoding={"mask": {"chunks": (4, 3)}})
    fields = {"mask": "mask", "both": Field(["t", "mask"], offsets=[-1, 1])}
    arguments = {"dim": dim, "crop": {"x": 4}, "positions": True, "batch_size": 2, **route, **options}
    batches = list(loader(tmp_path / "*.zarr", fields, **arguments))
    store = np.repeat(np.arange(len(lengths)), lengths)
    places = list(zip(whole(batches, "index"), whole(batches, "origin")[:, 0], strict=True))
    assert len(places) == sum(lengths) - 2
    assert_same(whole(batches, "mask"), [masks[store[i], :, x : x + 4] for i, x in places])
    assert_same(whole(batches, "both")[:, :, 1], [masks[store[[i - 1, i + 1]], :, x : x + 4] for i, x in places])


def test_sources_whose_channels_differ_are_refused_unless_left_out_or_overridden(tmp_path):
    stores = [image(tmp_path / "a", ["DAPI", "GFP"]), image(tmp_path / "b", ["GFP", "DAPI"])]
    first_channel = Field("0", select={"c": 0})
    for source in stores, [zd.open(store) for store in stores]:
        with pytest.raises(zd.Error, match="GFP"):
            loader(source, first_channel, dim=None)
    assert batch_of(stores, first_channel, dim=None, join="override")[:, 0, 0].tolist() == [4, 3]
    assert not batch_of(stores, Field("0", mean={"GFP": 3, "DAPI": 4}), dim=None, indices=[1]).any()


@pytest.mark.parametrize("choice", [{"indices": [1]}, {"exclude": [0, 2]}, {"weights": [0, 1, 0]}], ids=str)
@pytest.mark.parametrize("stride", [None, {}])
def test_a_source_that_gives_no_sample_need_not_suit_the_others(tmp_path, choice, stride):
    stores = [image(tmp_path / "thin", ["GFP"], (1, 4)), image(tmp_path / "a", ["GFP"]), image(tmp_path / "b", "xy")]
    arguments = {"dim": None, "crop": {"y": 2}, "stride": stride, "samples_per_epoch": 4}
    assert_same(batch_of(stores, "0", **arguments, **choice), np.full((4, 1, 2, 4), 3, "u2"))
    with pytest.raises(zd.Error, match="less than the crop"):
        loader(stores, "0", **arguments)
