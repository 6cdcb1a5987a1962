"""Stores joined along a dimension, and `decode_cf`."""

import contextlib
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, values, write

import zarrdirect as zd


def year(number, steps=4):
    time = np.datetime64(f"{number}-01-01", "ns") + np.arange(steps) * np.timedelta64(6, "h")
    t = values((3, steps, 5), "f8", seed=number)
    t[0, 0, 0] = np.nan
    variables = {"t": (("y", "time", "x"), t), "mask": (("y", "x"), values((3, 5), "i1"))}
    return xr.Dataset(variables, {"time": time, "x": np.arange(5.0)})


@pytest.fixture(params=[2, 3])
def zarr_format(request):
    return request.param


def test_a_glob_joins_in_natural_order_and_a_list_in_its_own(tmp_path, zarr_format, options):
    years = {name: year(2000 + name, steps=name % 4 + 1) for name in (2, 9, 10)}
    for name, dataset in years.items():
        dataset.chunk(time=name % 3 + 1).to_zarr(tmp_path / f"{name}.zarr", zarr_format=zarr_format)
    expected = np.concatenate([dataset.t for dataset in years.values()], axis=1)
    joined = zd.open(tmp_path / "*.zarr", dim="time", **options)
    assert joined["t"].shape == (3, 8, 5)
    for index in (np.s_[:], np.s_[2:6], np.s_[::-3], [7, 0, 3, 3], 4, np.s_[3:3]):
        assert_same(joined["t"][:, index].numpy(), expected[:, index])
    assert_same(joined["mask"].read().numpy(), years[2].mask)
    backwards = zd.open([tmp_path / "10.zarr/t", tmp_path / "2.zarr/t"], dim=-2, **options)
    assert_same(backwards.read().numpy(), expected[:, [5, 6, 7, 0, 1, 2]])


def test_each_store_fills_with_its_own_value_and_an_empty_one_adds_nothing(tmp_path, options):
    for name, length in enumerate([2, 0, 1]):
        zarr.create_array(
            tmp_path / str(name), shape=(length,), chunks=(1,), dtype="i2", fill_value=name, zarr_format=2
        )
    assert zd.open(tmp_path / "*", dim=0, **options).read().numpy().tolist() == [0, 0, 2]


def test_each_store_is_decoded_by_its_own_time_origin_and_packing(tmp_path, zarr_format, options):
    packings = [{"scale_factor": 0.1, "add_offset": 3.0, "_FillValue": -9999, "dtype": "i2"}, {"dtype": "f4"}]
    packings.append(packings[0] | {"scale_factor": 0.37})
    paths = [tmp_path / f"{number}.zarr" for number in range(3)]
    for number, (path, packing) in enumerate(zip(paths, packings, strict=True)):
        year(2019 + number).to_zarr(path, zarr_format=zarr_format, encoding={"t": packing})
    joined = zd.open(paths, dim="time", decode_cf=True, **options)
    expected = [xr.open_zarr(path) for path in paths]
    assert_same(joined["time"].read().numpy(), np.concatenate([dataset.time for dataset in expected]))
    assert_same(joined["t"].read().numpy(), np.concatenate([dataset.t for dataset in expected], axis=1))

    as_stored = zd.open(paths[::2], dim="time", **options)
    assert as_stored["time"][:4].numpy().tolist() == [0, 6, 12, 18]
    for read in (as_stored["t"].read, lambda: as_stored["time"].read_batch([0, 4]), lambda: as_stored["t"][:, 4]):
        with pytest.raises(ValueError, match=r"2\.zarr.*encoding.*0\.zarr.*decode_cf=True"):
            read()


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i2", {"scale_factor": 0.01}),
        ("u1", {"add_offset": 0.5, "missing_value": 20}),
        ("f4", {"scale_factor": 1.1, "add_offset": -2.2}),
        ("i2", {"missing_value": [20, -20]}),
        ("i4", {"_FillValue": 20}),
        ("f4", {"_FillValue": 20.0}),
        ("i1", {"_Unsigned": "true"}),
        ("i1", {"_Unsigned": "true", "_FillValue": -20, "scale_factor": 2.0}),
        ("i1", {"dtype": "bool"}),
        ("i4", {"units": "days since 1900-01-01", "_FillValue": 20}),
        ("i8", {"units": "seconds since 2001-02-03T04:05:06Z", "calendar": "proleptic_gregorian"}),
        ("f8", {"units": "Hours since 1979-1-1 0:0:0", "scale_factor": 0.25}),
        ("i8", {"units": "minutes", "dtype": "timedelta64[ns]"}),
        ("i8", {"units": "hours"}),
    ],
    ids=str,
)
def test_decode_cf_gives_what_xarray_gives(dtype, attributes, tmp_path, zarr_format, options):
    xr.Dataset({"v": ("x", values(60, dtype), attributes)}).to_zarr(tmp_path, zarr_format=zarr_format)
    array, expected = zd.open(tmp_path, decode_cf=True, **options)["v"], xr.open_zarr(tmp_path).v.values
    assert_same(array.read().numpy(), expected)
    assert array.dtype == expected.dtype


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"units": "days since 2000-01-01", "calendar": "noleap"}, "noleap"),
        ({"units": "months since 2000-01-01"}, "months"),
        ({"units": "days since 2500-01-01"}, "1678 to 2262"),
        ({"scale_factor": "big"}, "scale_factor"),
    ],
)
def test_an_encoding_that_cannot_be_decoded_is_an_error_only_under_decode_cf(attributes, cause, tmp_path, options):
    write(tmp_path, np.arange(3), attributes=attributes)
    assert zd.open(tmp_path, **options).read().numpy().tolist() == [0, 1, 2]
    with pytest.raises(zd.Error, match=cause):
        zd.open(tmp_path, decode_cf=True, **options).read()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.isel(y=slice(2)), r"shape is \[2, 4, 5\]"),
        (lambda data: data.assign(t=data.t.astype("f4")), "data type is float32"),
        (lambda data: data.assign_coords(x=data.x[::-1].values), 'coordinate "x" differs'),
        (lambda data: data.rename(y="z"), "dimensions are"),
        (lambda data: data.drop_vars("t"), 'lacks "t"'),
    ],
)
def test_a_store_that_disagrees_is_named(change, cause, tmp_path):
    year(2019).to_zarr(tmp_path / "a.zarr")
    change(year(2020)).to_zarr(tmp_path / "b.zarr")
    with pytest.raises(zd.Error, match=cause) as raised:
        zd.open(tmp_path / "*.zarr", dim="time")["t"].read()
    assert raised.value.store == str(tmp_path / "b.zarr")


@pytest.mark.parametrize("dtype", ["U", "S", object, np.dtypes.StringDType()])
def test_coordinates_of_text_are_compared(tmp_path, zarr_format, dtype):
    def store(name, labels, dtype, chunk):
        dataset = year(2019).assign_coords(y=np.array(labels, dtype))
        dataset.to_zarr(tmp_path / name, zarr_format=zarr_format, encoding={"y": {"chunks": [chunk]}})

    store("a", ["t", "u10", ""], dtype, 2)
    store("b", ["t", "u10", ""], "U9", 3)
    store("c", ["u10", "t", ""], dtype, 2)
    with warnings.catch_warnings(action="error"):
        assert zd.open([tmp_path / "a", tmp_path / "b"], dim="time")["t"].shape == (3, 8, 5)
    with pytest.raises(ValueError, match='coordinate "y" differs') as raised:
        zd.open(tmp_path / "*", dim="time")["t"].read()
    assert raised.value.store == str(tmp_path / "c")
    next(file for file in (tmp_path / "c/y").rglob("0") if file.is_file()).write_bytes(b"damaged")
    with pytest.raises(ValueError, match='"y" cannot be compared'):
        zd.open(tmp_path / "*", dim="time")


@pytest.mark.parametrize(
    ("first", "second", "agree"),
    [
        (np.int32(1_700_000_000), np.int64(1_700_000_060), False),
        (np.int64(2**60), np.int64(2**60 + 1), False),
        (np.int32(0), np.float64(-0.0), True),
        (np.float32(0.1), np.float64(0.1), True),
    ],
)
def test_coordinates_are_compared_as_exactly_as_their_types_allow(tmp_path, first, second, agree):
    for name, value in ("a", first), ("b", second):
        year(2019).isel(x=[0]).assign_coords(x=[value]).to_zarr(tmp_path / name)
    with contextlib.nullcontext() if agree else pytest.raises(ValueError, match='coordinate "x" differs'):
        assert zd.open(tmp_path / "*", dim="time")["t"].shape == (3, 8, 1)


def test_several_stores_need_a_dimension_that_they_have(tmp_path):
    for number in (2019, 2020):
        year(number).to_zarr(tmp_path / f"{number}.zarr")
    with pytest.raises(ValueError, match="give `dim`"):
        zd.open(tmp_path / "*.zarr")
    with pytest.raises(KeyError, match=r'no dimension "Time"; there are \["time", "x", "y"\]'):
        zd.open(tmp_path / "*.zarr", dim="Time")
