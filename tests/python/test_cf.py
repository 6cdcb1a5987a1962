"""What `decode_cf` makes of missing values and times."""

import numpy as np
import pytest
import zarr
from support import assert_same, write

import zarrdirect as zd


@pytest.fixture
def decoded(tmp_path, options):
    """Stores numbers and attributes just as they are, and decodes them."""

    def decoded(stored, layout=None, **attributes):
        write(tmp_path, stored, attributes=attributes, **layout or {})
        return zd.open(tmp_path, decode_cf=True, **options).read().numpy()

    return decoded


@pytest.mark.parametrize("name", ["missing_value", "_FillValue"])
@pytest.mark.parametrize(
    ("dtype", "declared", "missing", "kept", "more"),
    [
        ("f4", 1e20, [1e20], [np.nextafter(np.float32(1e20), 0)], {}),
        ("f4", [-999.9, 16_777_217, 0.1], [-999.9, 16_777_216, 0.1], [-999.8], {}),
        ("f2", -999.9, [-999.9], [-999], {}),
        ("f8", 0.1, [0.1], [np.float32(0.1)], {}),
        ("f4", "-9999.", [-9999], [0], {}),
        ("f4", 1e300, [], [np.inf], {}),
        ("f4", "-Infinity", [-np.inf], [np.inf], {}),
        # netCDF-C writes fill values in six digits.
        ("f4", -3.40282e38, [-3.40282e38, np.finfo("f4").min], [-3.4e38, np.finfo("f4").max], {}),
        ("f8", 1.79769e308, [np.finfo("f8").max], [1.7976e308], {}),
        ("f8", 9.96921e36, [9.96921e36, 9.969209968386869e36], [9.9692e36], {}),
        ("i2", -9999.0, [-9999], [0], {}),
        ("i2", [0.5, 1e20], [], [0, 1, 32767], {}),
        ("u1", -9999, [], [241], {}),
        ("i4", 16_777_217, [16_777_217], [16_777_216], {}),
        ("i8", 2 - 2**63, [2 - 2**63], [-(2**63), 3 - 2**63], {}),
        ("u8", 2**64 - 2, [2**64 - 2], [2**64 - 1, 2**63], {}),
        ("i1", [-1, 254], [-1, -2], [127], {"_Unsigned": "true"}),
        ("i2", -1, [-1], [-2], {"_Unsigned": True}),
        ("i8", -2, [-2], [-1], {"_Unsigned": "True"}),
        ("u1", [255, -2], [255, 254], [1], {"_Unsigned": "false"}),
    ],
    ids=str,
)
def test_missing_values_are_compared_in_the_stored_type(name, dtype, declared, missing, kept, more, decoded):
    for packing in {}, {"scale_factor": 0.5}:
        result = decoded(np.array(missing + kept, dtype), **{name: declared}, **more, **packing)
        assert np.isnan(result).tolist() == [True] * len(missing) + [False] * len(kept)


def test_a_v2_fill_value_and_a_fill_attribute_are_both_missing(decoded):
    layout = {"zarr_format": 2, "fill_value": 1e20}
    result = decoded(np.float32([1e20, -1, 2]), layout, _FillValue=-1, _ARRAY_DIMENSIONS=["x"])
    assert_same(result, np.float32([np.nan, np.nan, 2]))


def test_too_many_missing_values_are_refused(decoded):
    with pytest.raises(zd.Error, match="the limit is 1024"):
        decoded(np.int16([1]), missing_value=list(range(1025)))


def test_complex_numbers_are_not_left_packed(decoded):
    with pytest.raises(zd.Error, match="scale_factor"):
        decoded(np.complex64([1j]), scale_factor=2)


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("1992-10-8 15:15:42.5 -6:00", "1992-10-08T21:15:42.5"),
        ("2000-01-01 00:00:00 +100", "1999-12-31T23:00"),
        ("2000-01-01 00:00 -0030", "2000-01-01T00:30"),
        ("2000-01-01T12:00+0530", "2000-01-01T06:30"),
        ("2000-01-01 12 +1", "2000-01-01T11:00"),
        ("2000-01-01T0100", "2000-01-01T01:00"),
        ("20000102T010203.25Z", "2000-01-02T01:02:03.25"),
        ("20000102", "2000-01-02"),
        ("2000/1/2  1:2", "2000-01-02T01:02"),
        ("2000-01-01_06:00:00", "2000-01-01T06:00"),
        ("2000-02", "2000-02-01"),
        ("2000", "2000-01-01"),
        *((f"2000-02-29 00:00:00 {zone}", "2000-02-29") for zone in ("0:00", "GMT", "utc", "+0000 UTC")),
    ],
)
def test_an_origin_is_read_as_cf_defines_it(origin, expected, decoded):
    assert_same(decoded(np.int32([0]), units=f"hours since {origin}"), np.array([expected], "M8[ns]"))


@pytest.mark.parametrize(
    "origin",
    [
        *("2000-02-30", "1900-02-29", "2000-13-01", "2000-00-01", "1582-10-10", "0000-01-01", "01-02-2000"),
        *("+100", "-4713-01-01", "200001", "2000010112", "2000-032", "2000-01-01-06:00", "", "launch"),
        *(f"2000-01-01 {time}" for time in ("24:00", "00:61", "23:59:60", "1:2:3:4", "1::3", "12.5", "100", "+100")),
        *(f"2000-01-01 01:00 {zone}" for zone in ("+24", "+160", "6:00", "EST", "PM", "UTC+1", "+1 UTC", "+", "+-1")),
    ],
)
def test_an_origin_that_does_not_exist_or_is_ambiguous_is_refused(origin, decoded):
    with pytest.raises(zd.Error, match="origin"):
        decoded(np.int32([0]), units=f"hours since {origin}")


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        *(({"units": f"{unit} since 2000-01-01"}, "known unit") for unit in ("years", "ds", "Ms", "m", "3 hours", "")),
        *(({"calendar": name}, "calendar") for name in ("julian", "360_day", "tai", ["noleap"])),
        ({"month_lengths": [30] * 12}, "month_lengths"),
    ],
    ids=str,
)
def test_units_and_calendars_that_datetime64_lacks_are_refused(attributes, cause, decoded):
    with pytest.raises(zd.Error, match=cause):
        decoded(np.int32([0]), **{"units": "days since 2000-01-01", **attributes})


@pytest.mark.parametrize("dtype", ["i8", "u8", "f8"])
@pytest.mark.parametrize(("calendar", "days"), [("standard", 719_164), ("proleptic_gregorian", 719_162)])
def test_whole_seconds_since_a_distant_origin_are_exact(dtype, calendar, days, decoded):
    seconds = np.arange(1_600_000_001, 1_600_000_009)
    result = decoded((seconds + days * 86_400).astype(dtype), units="Seconds Since 1-1-1", calendar=calendar)
    assert_same(result, seconds.astype("M8[s]").astype("M8[ns]"))


def test_unsigned_nanoseconds_keep_every_digit_and_never_wrap(decoded):
    stored = np.uint64([1_600_000_000_000_000_001, 2**64 - 2])
    result = decoded(stored, units="nanoseconds since 1970-01-01", _FillValue=2**64 - 2)
    assert_same(result, np.array([int(stored[0]), "NaT"], "M8[ns]"))
    with pytest.raises(zd.Error, match="1678 to 2262"):
        decoded(stored, units="nanoseconds since 1970-01-01")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "dtype", ["M8[Y]", "M8[M]", "M8[3M]", "M8[W]", "M8[D]", "M8[10s]", "M8[ns]", "m8[m]", "m8[us]"]
)
def test_stored_times_of_any_unit_arrive_in_nanoseconds(dtype, zarr_format, decoded):
    stored = np.array([-(2**63), *range(-290, 290)]).view(dtype)
    assert_same(decoded(stored, {"zarr_format": zarr_format}), stored.astype(f"{dtype[:2]}[ns]"))


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [("M8[s]", 2**40, "2262"), ("M8[Y]", 2**62, "2262"), ("M8[ps]", 1, "nanoseconds"), ("m8[M]", 1, "nanoseconds")],
)
def test_stored_times_that_nanoseconds_cannot_hold_are_refused(dtype, value, cause, decoded):
    with pytest.raises(zd.Error, match=cause):
        decoded(np.array([value]).view(dtype))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_time_bounds_count_from_the_origin_of_their_own_store(zarr_format, tmp_path, options):
    days = np.array([[1, 2], [2, 3]])
    for year in 2019, 2020:
        group = zarr.create_group(tmp_path / f"{year}.zarr", zarr_format=zarr_format)
        time = {"units": f"days since {year}-01-01", "bounds": "edges"}
        for name, data, attributes in ("time", days[:, 0], time), ("edges", days, {}):
            group.create_array(
                name, data=data, attributes={"_ARRAY_DIMENSIONS": ["time", "nv"][: data.ndim], **attributes}
            )
    expected = np.concatenate([np.datetime64(f"{year}-01-01") + days for year in (2019, 2020)]).astype("M8[ns]")
    assert_same(zd.open(tmp_path / "*.zarr", dim="time", decode_cf=True, **options)["edges"].read().numpy(), expected)
    with pytest.raises(zd.Error, match="decode_cf=True"):
        zd.open(tmp_path / "*.zarr", dim="time", **options)["edges"].read()
