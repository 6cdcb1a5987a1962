"""Stores that are read together must agree on units, labels and coordinates."""

import contextlib
import pickle
import shutil

import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, values

import zarrdirect as zd


@pytest.fixture(params=[2, 3])
def zarr_format(request):
    return request.param


def grid(**coordinates):
    return xr.Dataset({"t": (("time", "y", "x"), values((2, 3, 4)))}, coordinates)


def saved(folder, *datasets, **options):
    paths = [folder / f"{number}.zarr" for number in range(len(datasets))]
    for path, dataset in zip(paths, datasets, strict=True):
        dataset.to_zarr(path, **options)
    return paths


def assert_refused(paths, name, words, dim="time"):
    """The last store is refused, through its group or by the array's own path, and `join="override"` reads it."""
    for action in (lambda: zd.open(paths, dim=dim)[name], lambda: zd.open([path / name for path in paths], dim=dim)):
        with pytest.raises(ValueError, match=words) as raised:
            action().read()
        assert raised.value.store.startswith(str(paths[-1]))
        assert str(paths[0]) in str(raised.value) and 'join="override"' in str(raised.value)
    overridden = pickle.loads(pickle.dumps(zd.open(paths, dim=dim, join="override")[name]))
    assert overridden.read().numpy().size == sum(zarr.open_array(path / name).size for path in paths)


def with_units(units):
    return grid().assign(t=grid().t.assign_attrs(units=units) if units else grid().t)


def test_other_units_are_refused_and_other_spellings_are_not(tmp_path, zarr_format):
    paths = saved(tmp_path, *map(with_units, ["m s-1", None, "m/s", "knots"]), zarr_format=zarr_format)
    assert zd.open(paths[:3], dim="time")["t"].shape == (6, 3, 4)
    assert_refused(paths, "t", '"knots".*"m s-1"')


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"level": 500}, {"level": 850}, r'"level".*\[850\].*\[500\]'),
        ({"run": "control"}, {"run": "perturbed"}, '"perturbed".*"control"'),
        ({"level": 500}, {}, '"level".*absent.*present'),
        ({}, {"y": [1, 2, 3]}, '"y".*present.*absent'),
        ({"y": [1, 2, 3]}, {"y": [3, 2, 1]}, r"\[3, 2, 1\].*\[1, 2, 3\]"),
        ({"y": ("y", [1, 2, 3], {"units": "m"})}, {"y": ("y", [1, 2, 3], {"units": "km"})}, '"km".*"m"'),
        ({"name": ("y", ["a", "b", "c"])}, {"name": ("y", ["a", "c", "b"])}, '"a", "c", "b".*"a", "b", "c"'),
        (
            {"crs": ((), 0, {"crs_wkt": 'PROJCS["UTM zone 32N"]'})},
            {"crs": ((), 0, {"crs_wkt": 'PROJCRS["UTM zone 33N"]'})},
            "33N.*32N",
        ),
    ],
    ids=["scalar", "scalar text", "lacking", "extra", "order", "units", "auxiliary text", "projection"],
)
def test_coordinates_that_differ_are_refused_with_both_sides(tmp_path, zarr_format, first, second, words):
    paths = saved(tmp_path, grid(**first), grid(**first), grid(**second), zarr_format=zarr_format)
    assert zd.open(paths[:2], dim="time")["t"].shape == (4, 3, 4)
    assert_refused(paths, "t", words)


def test_scalar_coordinates_that_only_date_their_stores_may_differ(tmp_path, zarr_format):
    days = np.array(["2024-01-01", "2024-01-02"], "M8[ns]")
    stores = [grid(creation_time=day, date_created=str(day), year=year) for year, day in enumerate(days, 2019)]
    paths = saved(tmp_path, *stores, zarr_format=zarr_format)
    assert zd.open(paths, dim="time")["t"].shape == zd.open([path / "t" for path in paths], dim="time").shape
    with pytest.raises(ValueError, match="lacks the joined dimension"):
        zd.open(paths, dim="time")["year"].read()
    assert_refused(paths, "t", '"year"', dim="y")
    assert_refused(saved(tmp_path / "runs", *(grid(reference_time=day) for day in days)), "t", "reference_time")


def test_all_of_a_large_auxiliary_coordinate_is_compared(tmp_path):
    lat = np.zeros((1100, 1000), "f4")
    moved = lat.copy()
    moved[1099, 998] = 7
    scenes = [xr.Dataset({"t": (("time", "y"), np.ones((1, 1100)))}, {"lat": (("y", "x"), it)}) for it in (lat, moved)]
    with pytest.raises(ValueError, match=r'"lat" differs.*\[7, 0\] from position \[1099, 998\]'):
        zd.open(saved(tmp_path, *scenes), dim="time")


def test_coordinates_are_compared_in_inner_groups_and_where_nothing_can_be_listed(server):
    paths = saved(server.root, grid(level=500), grid(level=850), group="surface", consolidated=False)
    assert_refused(paths, "surface/t", "850")
    urls = [f"{server.url}/{path.name}" for path in paths]
    for action in (
        lambda: zd.open(urls, dim="time")["surface"]["t"],
        lambda: zd.open([f"{url}/surface/t?key=value" for url in urls], dim="time"),
    ):
        with pytest.raises(ValueError, match="850"):
            action()


def test_a_coordinate_that_cannot_be_decoded_must_be_stored_alike(tmp_path):
    names = [["a", "b", "c"], ["a", "b", "c"], ["c", "b", "a"]]
    encoding = {"y": {"compressors": [numcodecs.BZ2()]}}
    paths = saved(tmp_path, *(grid(y=each) for each in names), zarr_format=2, encoding=encoding)
    assert zd.open(paths[:2], dim="time")["t"].shape == (4, 3, 4)
    assert_refused(paths, "t", '"y" cannot be compared')


def test_times_along_another_dimension_are_compared_by_what_they_mean(tmp_path):
    def issued(days, origin, calendar):
        return grid(y=("y", days, {"units": f"days since {origin}", "calendar": calendar}))

    same = issued([1, 2, 3], "2000-01-01", "standard"), issued([0, 1, 2], "2000-01-02", "standard")
    assert zd.open(saved(tmp_path / "same", *same), dim="time")["t"].shape == (4, 3, 4)
    for calendar in ("standard", "360_day"):
        paths = saved(
            tmp_path / calendar, *(issued([1, 2, 3], day, calendar) for day in ["2000-01-01"] * 2 + ["2001-01-01"])
        )
        assert zd.open(paths[:2], dim="time")["t"].shape == (4, 3, 4)
        assert_refused(paths, "t", '"y" (differs|cannot be compared)')


def anemoi(path, attributes, latitude=0.0):
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    group.create_array("data", data=values((2, 2, 1, 5)))
    group.create_array("dates", data=np.arange(3))
    group.create_array("latitudes", data=np.full(5, latitude))
    return path


def test_anemoi_stores_must_have_the_same_variables_and_cells(tmp_path):
    first = anemoi(tmp_path / "first", {"variables": ["2t", "msl"]})
    early = anemoi(tmp_path / "early", {"name_to_index": {"msl": 1, "2t": 0}})
    swapped = anemoi(tmp_path / "swapped", {"name_to_index": {"2t": 1, "msl": 0}})
    assert zd.open([first, early], dim=0)["data"].shape == (4, 2, 1, 5)
    assert_refused([first, swapped], "data", r'\["msl", "2t"\].*\["2t", "msl"\]', dim=0)
    assert zd.open([first, swapped], dim=0)["dates"].shape == (6,)
    assert_refused([first, anemoi(tmp_path / "moved", {"variables": ["2t", "msl"]}, 45)], "data", "latitudes", dim=0)


def image(path, channels, zarr_format=2, axes="tcyx", pixel=0.5):
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1] * (len(axes) - 1) + [pixel]}]}
    ome = {
        "multiscales": [{"axes": [{"name": name} for name in axes], "datasets": [level]}],
        "omero": {"channels": [{"label": label, "window": {"max": len(str(path))}} for label in channels]},
    }
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=ome if zarr_format == 2 else {"ome": ome})
    group.create_array("0", data=values([len(channels) if name == "c" else 2 for name in axes]))
    return path


def test_images_must_have_the_same_channels_unless_they_are_joined_along_them(tmp_path, zarr_format):
    orders = ["DAPI", "GFP"], ["DAPI", "GFP"], ["GFP", "DAPI"]
    paths = [image(tmp_path / str(number), order, zarr_format) for number, order in enumerate(orders)]
    assert zd.open(paths[:2], dim="t")["0"].shape == (4, 2, 2, 2)
    assert zd.open(paths, dim="c")["0"].shape == (2, 6, 2, 2)
    assert_refused(paths, "0", '"GFP", "DAPI".*"DAPI", "GFP"', dim=0)
    assert_refused([image(tmp_path / name, [name], zarr_format, "tyx") for name in ("DAPI", "GFP")], "0", "GFP", dim=0)


def test_joined_images_must_have_pixels_of_one_size(tmp_path):
    paths = [image(tmp_path / str(pixel), ["DAPI"], pixel=pixel) for pixel in (0.325, 0.32500002, 0.65)]
    assert zd.open(paths[:2], dim="t")["0"].shape == (4, 1, 2, 2)
    assert_refused(paths, "0", r"pixel size along axis 3.*it is 0\.65.*0\.325", dim="t")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"flag_values": [0, 1], "flag_meanings": "sea land"}, {"flag_values": [0, 1], "flag_meanings": "land sea"}),
        ({"long_name": ["red", "green", "blue"]}, {"long_name": ["blue", "green", "red"]}),
        ({"channel_names": ["u", "v", "w"]}, {}),
    ],
    ids=["flags", "bands", "unlabelled"],
)
def test_labels_in_an_arrays_attributes_must_agree(tmp_path, first, second):
    paths = saved(tmp_path, *(grid().assign(t=grid().t.assign_attrs(attributes)) for attributes in (first, second)))
    assert_refused(paths, "t", "the list")


def cells(path, genes, types, zarr_format=3):
    """An AnnData store. In Zarr v3 its texts are sharded."""
    group = zarr.create_group(path, zarr_format=zarr_format, attributes={"encoding-type": "anndata"})

    def texts(parent, name, items):
        shards = {"shards": (4,)} if zarr_format == 3 else {}
        parent.create_array(name, shape=(len(items),), dtype=str, chunks=(2,), **shards)[:] = items

    group.create_array("X", data=values((3, len(genes))))
    group.create_group("layers").create_array("counts", data=values((3, len(genes))))
    texts(group.create_group("var", attributes={"_index": "symbol"}), "symbol", genes)
    column = group.create_group("obs").create_group("type", attributes={"encoding-type": "categorical"})
    column.create_array("codes", data=np.array([0, 1, -1], "i1"))
    texts(column, "categories", types)
    return path


def test_anndata_stores_must_have_the_same_genes_and_categories(tmp_path, zarr_format):
    genes = [f"G{number}" for number in range(21)]
    first = cells(tmp_path / "first", genes, ["B", "T"], zarr_format)
    other_types = cells(tmp_path / "types", genes, ["B", "NK"], 5 - zarr_format)
    other_genes = cells(tmp_path / "genes", [*genes[:19], "G20", "G19"], ["B", "T"], zarr_format)
    assert zd.open([first, other_types], dim=0)["X"].shape == (6, 21)
    assert zd.open([first, other_genes], dim=0)["obs/type/codes"].shape == (6,)
    assert_refused([first, other_types], "obs/type/codes", '"B", "NK".*"B", "T"', dim=0)
    for matrix in ("X", "layers/counts"):
        assert_refused([first, other_genes], matrix, r'genes.*\["G20", "G19"\] from position 19', dim=0)


def test_an_array_without_the_dimension_is_read_only_if_every_store_has_the_same(tmp_path, options):
    masks = [grid().assign(mask=("x", mask)) for mask in ([1, 0, 0, 1], [1, 0, 0, 1], [1, 1, 0, 1])]
    paths = saved(tmp_path, masks[0], grid(), *masks[1:])
    assert zd.open(paths[:3], dim="time", **options)["mask"].read().numpy().tolist() == [1, 0, 0, 1]
    joined = zd.open(paths, dim="time", **options)
    assert (joined["mask"].shape, joined["t"].read().shape) == ((4,), (8, 3, 4))
    with pytest.raises(ValueError, match=r"3\.zarr.*lacks the joined dimension.*\[1, 1, 0, 1\].*\[1, 0, 0, 1\]"):
        joined["mask"][0]
    assert zd.open(paths, dim="time", join="override", **options)["mask"][1].numpy() == 0


@pytest.mark.parametrize("join", ["exact", "override"])
def test_times_of_different_origins_are_decoded_or_refused(tmp_path, join):
    years = [grid(time=np.array([f"{year}-01-01", f"{year}-01-02"], "M8[ns]")) for year in (2019, 2020)]
    paths = saved(tmp_path, *years)
    decoded = zd.open(paths, dim="time", join=join, decode_cf=True)["time"].read().numpy()
    assert_same(decoded, np.concatenate([year.time for year in years]))
    as_stored = zd.open(paths, dim="time", join=join)["time"]
    refusal = pytest.raises(ValueError, match=r"days since 2020.*days since 2019.*decode_cf=True")
    with refusal:
        as_stored[1:3]
    with refusal if join == "exact" else contextlib.nullcontext():
        assert as_stored[2:].numpy().tolist() == [0, 1]


def test_a_loader_takes_the_option_too(tmp_path):
    paths = saved(tmp_path, with_units("K"), with_units("degC"))
    with pytest.raises(ValueError, match="degC"):
        zd.Loader(paths, "t", dim="time")
    assert len(zd.Loader(paths, "t", dim="time", join="override")) == 4
    with pytest.raises(ValueError, match=r'join must be one of \["exact", "override"\]'):
        zd.open(paths, dim="time", join="outer")


def test_a_coordinate_is_read_once_for_all_the_arrays(server):
    saved(server.root, *[grid(y=[1, 2, 3]).assign(u=grid().t)] * 2)
    shutil.copytree(server.root / "1.zarr", server.root / "2.zarr")
    joined = zd.open([f"{server.url}/{number}.zarr" for number in range(3)], dim="time")
    assert joined["t"].shape == joined["u"].shape
    assert len(server.asked("/y/c/0")) == 3
