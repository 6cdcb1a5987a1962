"""No window crosses a gap in time, or an overlap of stores."""

import warnings

import numpy as np
import pytest
import zarr
from support import edit_metadata
from training import flat, loader, yearly

import zarrdirect as zd
from zarrdirect import Field

HOURS = {"units": "hours since 2020-01-01"}
PAIRS = Field("t", offsets=[0, 1])


def series(folder, *stores, dim="time", name="time", data_attributes=(), group_attributes=None):
    """A store for each `(times, attributes)`. Their array `t` holds its position among all of them."""
    paths = [folder / f"{number}.zarr" for number in range(len(stores))]
    start = 0
    for path, (times, attributes) in zip(paths, stores, strict=True):
        group = zarr.create_group(path, attributes=group_attributes)
        data = start + np.arange(len(times))
        group.create_array("t", data=data, dimension_names=[dim], attributes=dict(data_attributes))
        group.create_array(name, data=np.asarray(times), dimension_names=[dim], attributes=attributes)
        start += len(times)
    return paths


def left_out(paths, field=PAIRS, dim="time", **options):
    """The first positions of the windows that only `gaps="cross"` gives."""
    batches = loader(paths, field, dim=dim, batch_size=1000, **options)
    crossing = flat(loader(paths, field, dim=dim, batch_size=1000, gaps="cross", **options))
    kept = flat(batches)
    assert len(loader(paths, field, dim=dim, **options)) == len(kept)
    assert kept == [position for position in crossing if position in kept]
    return [position for position in crossing if position not in kept]


def dates(start, stop, unit, without=()):
    return np.delete(np.arange(start, stop, dtype=f"M8[{unit}]"), without)


def days_since(year, calendar):
    return {"units": f"days since {year}-01-01 00:00:00", "calendar": calendar}


MONTHS = dates("2019-01", "2022-01", "M")
MID_MONTHS = MONTHS.astype("M8[h]") + ((MONTHS + 1).astype("M8[h]") - MONTHS.astype("M8[h]")) // 2
DEKADS = (MONTHS.astype("M8[D]")[:, None] + [0, 10, 20]).ravel()
JITTER = np.random.default_rng(0).normal(0, 0.001, 40)


@pytest.mark.parametrize(
    ("stores", "expected"),
    [
        pytest.param([([0, 6, 12, 30, 36, 42], HOURS)], [2], id="gap in a store"),
        pytest.param([([0, 6, 24], HOURS)], [1], id="two steps"),
        pytest.param([([0, 6, 12], HOURS), ([], HOURS), ([24, 30], HOURS)], [2], id="gap at a border"),
        pytest.param([([0, 6, 12, 18], HOURS), ([12, 18, 24], HOURS)], [3], id="overlap"),
        pytest.param([([0, 6, 12, 18], HOURS), ([19, 25, 31], HOURS)], [3], id="shifted store"),
        pytest.param([([0, 6, 6, 12, 18], HOURS)], [1], id="repeated step"),
        pytest.param([([42, 36, 30, 12, 6], HOURS)], [2], id="backwards"),
        pytest.param([([0, 6, np.nan, 18, 24, 30, 36], HOURS)], [1, 2], id="missing time"),
        pytest.param([([hour], HOURS) for hour in (0, 1, 2, 4, 5)], [2], id="a store for each step"),
        pytest.param([([0, 12], HOURS), ([0, 0.5], {"units": "days since 2020-01-02"})], [], id="own origins"),
        pytest.param([(dates("2020-01-01", "2020-01-09", "D", 3), {})], [2], id="datetime64"),
        pytest.param([(np.array([0, 1, 2, 5, 6], "m8[s]"), {})], [2], id="timedelta64"),
        pytest.param([(np.delete(MONTHS, 14).astype("M8[D]"), {})], [13], id="months"),
        pytest.param([(np.delete(MONTHS, 14), {})], [13], id="counted months"),
        pytest.param([(np.delete(MID_MONTHS, 1), {})], [0], id="middles of months"),
        pytest.param([(np.delete(DEKADS, 9), {})], [8], id="dekads"),
        pytest.param([(dates("1990", "2010", "Y", 5).astype("M8[D]"), {})], [4], id="years"),
        pytest.param([([0, 1, 2, 4], {"units": "months since 1960-01-01"})], [2], id="months since"),
        pytest.param(
            [(range(357, 360), days_since(2000, "360_day")), ([0, 1, 3, 4], days_since(2001, "360_day"))],
            [4],
            id="360_day",
        ),
        pytest.param(
            [(range(362, 365), days_since(2000, "noleap")), ([0, 1, 3, 4], days_since(2001, "noleap"))],
            [4],
            id="noleap",
        ),
        pytest.param([(range(362, 365), days_since(2000, "julian")), ([0, 1], days_since(2001, "julian"))], [2]),
        pytest.param([([0, 1, 2, 4], days_since(2500, "standard"))], [2], id="beyond datetime64"),
        pytest.param([(np.delete(60_000 + np.arange(40, dtype="f4") / 24, 9), days_since(1850, "noleap"))], [8]),
        pytest.param([(np.delete(np.arange(40) / 30 + JITTER, 9), {"units": "s"})], [8], id="jitter"),
        pytest.param([([0, 1, 2, 4, 5], {})], [2], id="no units"),
        pytest.param([([20200129, 20200130, 20200131, 20200201], {})], [], id="digits of dates"),
        pytest.param([([20200227, 20200228], {}), ([20200301, 20200302], {})], [1], id="digits without a leap day"),
        pytest.param([([2019123112, 2019123118, 2020010100, 2020010112], {})], [2], id="digits of hours"),
        pytest.param([([2019364, 2019365, 2020001, 2020003], {})], [2], id="digits of days of the year"),
        pytest.param([([20200131, 20200131.5, 20200201, 20200202], {"units": "day as %Y%m%d.%f"})], [2], id="CDO"),
        pytest.param([(np.delete(1701010000 + 60 * np.arange(9), 4), {})], [3], id="seconds that begin like a date"),
        pytest.param([(["2019-11", "2019-12"], {}), (["2020-01", "2020-03"], {})], [2], id="text"),
        pytest.param([([f"2020-01-31 23:59:0{s}" for s in (0.5, 1.0, 1.5, 2.5)], {})], [2], id="text with fractions"),
        pytest.param([([f"2020-03-29T0{h}:00:00+0{1 + h // 2}:00" for h in (0, 1, 3)], {})], [], id="summer time"),
        pytest.param([(["dawn", "noon", "dusk"], {})], [], id="text that is no date"),
        pytest.param([([0, 3, 4, 11, 16, 18, 27], HOURS)], [], id="irregular"),
        pytest.param([([0, 3, 4, 11], HOURS), ([9, 14, 16, 25], HOURS)], [3], id="irregular with an overlap"),
        pytest.param([([5, 5, 5, 6, 6, 6], HOURS)], [], id="rows of a table"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*overlaps", "ignore::zarr.errors.UnstableSpecificationWarning")
def test_only_windows_across_a_break_in_time_are_left_out(tmp_path, stores, expected):
    assert left_out(series(tmp_path, *stores)) == expected


def test_a_window_spans_the_offsets_of_all_fields(tmp_path, options):
    paths = series(tmp_path, (np.delete(np.arange(13), 6), HOURS))
    assert left_out(paths, Field("t", offsets=[0, 3])) == [3, 4, 5]
    assert left_out(paths, Field("t", offsets=[3])) == left_out(paths, Field("t")) == []
    with pytest.warns(RuntimeWarning, match="no samples"):
        assert left_out(paths, indices=[5]) == [5], "a short split has the step of the whole"
    batches = loader(paths, (Field("t", offsets=[-1]), Field("t", offsets=[1])), dim="time", **options)
    assert flat(x for x, _ in batches) == [0, 1, 2, 3, 6, 7, 8, 9]


@pytest.mark.parametrize("order", [{"shuffle": "chunks"}, {"weights": [1] * 18, "samples_per_epoch": 500}], ids=str)
def test_no_order_draws_a_window_across_a_gap(tmp_path, order):
    source, _ = yearly(tmp_path, gap=6)
    batches = loader(source, Field("time", offsets=[0, 1]), dim="time", decode_cf=True, batch_size=500, **order)
    assert (np.diff(next(iter(batches)).numpy()) == np.timedelta64(6, "h")).all()


def test_the_coordinate_is_found_for_every_form_of_source(tmp_path):
    paths = series(tmp_path, ([0, 6, 12], HOURS), ([24, 30], HOURS))
    window = Field(offsets=[0, 1])
    assert left_out(paths, dim=0) == left_out(zd.open(paths, dim="time")) == [2]
    assert left_out(zd.open(paths, dim="time")["t"], window) == left_out(tmp_path / "*.zarr/t", window) == [2]
    assert len(zd.torch.Dataset(paths, PAIRS, dim="time")) == 3


def test_times_may_be_an_auxiliary_coordinate_or_anemois_dates_but_no_other_numbers(tmp_path):
    store = dates("2020-01-01", "2020-01-07", "D", 3), {}
    auxiliary = series(tmp_path / "a", store, dim="step", name="valid", data_attributes={"coordinates": "lat valid"})
    assert left_out(auxiliary, dim="step") == [2]
    assert left_out(series(tmp_path / "b", store, name="dates", group_attributes={"variables": ["2t"]})) == [2]
    assert left_out(series(tmp_path / "c", ([0, 1, 2, 4, 5], {}), dim="station", name="station"), dim="station") == []


@pytest.mark.parametrize("dim", ["year", "timestamp", "Date"])
def test_other_names_of_time_need_no_units(tmp_path, dim):
    assert left_out(series(tmp_path, ([1990, 1991, 1992, 1994], {}), dim=dim, name=dim), dim=dim) == [2]


def test_a_break_is_found_anywhere_in_a_long_coordinate(tmp_path):
    length = 2**22 + 9
    times = np.arange(length, dtype="i4")
    for position in 2**21 - 1, 2**21, length - 1:
        times[position:] += 1
    group = zarr.create_group(tmp_path)
    group.create_array("t", shape=(length,), dtype="u1", dimension_names=["time"])
    group.create_array(
        "time", data=times, chunks=(2**20,), compressors=None, dimension_names=["time"], attributes=HOURS
    )
    assert len(loader(tmp_path, PAIRS)) == length - 1 - 3


def test_stores_of_different_steps_are_refused_where_both_are_used(tmp_path):
    paths = series(tmp_path, (range(12), HOURS), (range(12, 48, 6), HOURS))
    with pytest.raises(zd.InvalidError, match=r"1.zarr.* 21600 s, but the other stores' is 3600 s"):
        loader(paths, PAIRS, dim="time")
    assert len(loader(paths, PAIRS, dim="time", indices=range(11))) == 11
    assert len(loader(paths, PAIRS, dim="time", indices=range(12, 17))) == 5


@pytest.mark.parametrize("fault", ["codec", "chunk"])
def test_times_that_cannot_be_read_are_refused_only_for_windows(tmp_path, fault):
    (path,) = series(tmp_path, (range(1, 5), HOURS))
    if fault == "codec":
        edit_metadata(path / "time", lambda metadata: metadata["codecs"].append({"name": "unheard-of"}))
    else:
        (path / "time/c/0").write_bytes(b"damaged")
    with pytest.raises(zd.Error, match=r'time.*gaps="cross"'):
        loader(path, PAIRS)
    assert (len(loader(path, PAIRS, gaps="cross")), len(loader(path, "t"))) == (3, 4)


def test_dates_that_two_stores_hold_are_pointed_out(tmp_path):
    paths = series(tmp_path, ([0, 6, 12], HOURS), ([12, 18], HOURS), ([30, 36], HOURS))
    with pytest.warns(RuntimeWarning, match=r"1.zarr/time overlaps .*0.zarr/time"):
        loader(paths, "t", dim="time")
    with warnings.catch_warnings(action="error"):
        loader(paths[1:], "t", dim="time")
