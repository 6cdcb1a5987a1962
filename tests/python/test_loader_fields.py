"""What a batch holds."""

import ml_dtypes
import numpy as np
import pytest
import xarray as xr
import zarr
from support import assert_same, values, write
from training import counting, flat, loader, whole, yearly

import zarrdirect as zd
from zarrdirect import Field

# Straight from storage, through a buffer that holds everything, through windows, and with no buffer to speak of.
ROUTES = [
    {"batch_size": 400},
    {"batch_size": 3, "shuffle": True},
    {"batch_size": 2},
    {"batch_size": 2, "shuffle": "chunks", "shuffle_buffer": "40kB"},
    {"batch_size": 4, "shuffle": "uniform", "shuffle_buffer": 0},
]


@pytest.fixture(scope="module")
def era5(tmp_path_factory):
    return yearly(tmp_path_factory.mktemp("era5"))


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_every_kind_of_field_is_what_numpy_makes_of_it(era5, route, options):
    source, data = era5
    t, u, t2m, mask = (data[name] for name in ("t", "u", "t2m", "mask"))
    mean, std = np.float32([3, -2]), np.float32([7, 1.5])
    by_level, by_offset = values((2, 4), seed=1), values((2, 1, 1, 10), seed=2)
    fields = {
        "x": Field(["t", "u"], offsets=[-1, 0], mean=mean, std=std, dtype="bfloat16"),
        "y": Field(["t"], offsets=[2, -2, 2], select={"level": [3, 0, 3], "x": slice(None, None, -3)}),
        "joined": Field(["t2m", "u", "mask"], concat="level", select={"level": slice(1, 3)}, offsets=[0, 1]),
        "level": Field("u", select={1: -1}),
        "surface": Field("t2m", mean=5, std=2),
        "mask": "mask",
        "levels": Field(["t", "u"], mean=by_level, std=[1, 2, 3, 4], stats_dim="level"),
        "leads": Field("u", offsets=[0, 1], mean=by_offset, dtype="f2"),
    }

    def expected(i):
        both = np.stack([t, u], 1)
        masks = np.broadcast_to(mask, (2, 1, 6, 10))
        return {
            "x": ((both[i - 1 : i + 1] - mean[:, None, None, None]) / std[:, None, None, None]).astype(
                ml_dtypes.bfloat16
            ),
            "y": t[[i + 2, i - 2, i + 2]][:, None, [3, 0, 3], :, ::-3],
            "joined": np.concatenate([t2m[i : i + 2, None], u[i : i + 2, 1:3], masks], 1),
            "level": u[i, -1],
            "surface": (t2m[i].astype("f4") - 5) / 2,
            "mask": mask,
            "levels": (both[i] - by_level[..., None, None]) / np.float32([1, 2, 3, 4])[:, None, None],
            "leads": (u[i : i + 2] - by_offset).astype("f2"),
        }

    batches = list(loader(source, fields, dim="time", positions=True, **route, **options))
    index = whole(batches, "index")
    assert sorted(index) == list(range(2, 16))
    for name in fields:
        assert_same(whole(batches, name), np.stack([expected(i)[name] for i in index]))


@pytest.mark.parametrize("stride", [None, {"y": 2, "x": 3}])
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_crop_is_the_same_box_in_every_field(era5, route, stride, options):
    source, data = era5
    mean, columns = values((6, 10), seed=3), [9, 8, 0, 1, 2, 2, 3, 4, 7, 5]
    fields = {
        "u": Field(offsets=[0, 1], mean=mean, dtype="f2"),
        "t": Field(select={"x": columns}, mean=mean),
        "mask": "mask",
    }
    arguments = {"dim": "time", "crop": {"x": 4, "y": 3}, "stride": stride, "positions": True, "indices": [5, 6, 7, 8]}
    batches = list(loader(source, fields, **arguments, **route, **options))
    places = [(i, x, y) for i, (x, y) in zip(whole(batches, "index"), whole(batches, "origin"), strict=True)]
    if stride:
        assert sorted(places) == [(i, x, y) for i in (5, 6, 7, 8) for x in (0, 3, 6) for y in (0, 2, 3)]
    crops = {
        "u": lambda i: (data["u"][i : i + 2] - mean).astype("f2"),
        "t": lambda i: data["t"][i][..., columns] - mean,
        "mask": lambda i: data["mask"],
    }
    for name, sample in crops.items():
        assert_same(whole(batches, name), np.stack([sample(i)[..., y : y + 3, x : x + 4] for i, x, y in places]))


@pytest.mark.parametrize(
    ("arguments", "rows", "columns"),
    [
        ({"stride": 3}, [0, 3, 6], [0, 3, 6, 7]),
        ({"stride": 3, "edges": "drop"}, [0, 3, 6], [0, 3, 6]),
        ({"stride": {"y": 20}}, [0, 6], [0, 4, 7]),
        ({"stride": {}}, [0, 4, 6], [0, 4, 7]),
    ],
    ids=str,
)
def test_a_grid_ends_at_the_far_edges_unless_they_are_dropped(tmp_path, arguments, rows, columns, options):
    scene = values((10, 11))
    arguments = {"dim": None, "crop": {"y": 4, "x": 4}, **arguments}
    path = write(tmp_path, scene, chunks=(4, 4), dimension_names=["y", "x"])
    tiles = [scene[y : y + 4, x : x + 4] for y in rows for x in columns]
    assert_same(whole(loader(path, **arguments, **options)), tiles)
    assert len(zd.torch.Dataset(path, **arguments)) == len(tiles)


def test_each_image_of_a_group_is_cropped_along_its_own_axes(tmp_path):
    images = {"stack": "zyx", "colour": "yxc"}
    multiscales = [{"axes": list(axes), "datasets": [{"path": path}]} for path, axes in images.items()]
    group = zarr.create_group(tmp_path, zarr_format=2, attributes={"multiscales": multiscales})
    group.create_array("stack", data=np.ones((5, 8, 8), "u1"))
    group.create_array("colour", data=np.ones((8, 8, 3), "u1"))
    batch = next(iter(loader(tmp_path, ("stack", "colour"), dim=None, crop={"y": 2, "x": 4})))
    assert [tensor.shape for tensor in batch] == [(1, 5, 2, 4), (1, 2, 4, 3)]


def test_select_takes_a_mask_of_xarray(era5):
    source, data = era5
    mask = xr.DataArray([5, -1, 0, -3], dims="level") >= 0
    assert_same(whole(loader(source, Field("t", select={"level": mask}), dim="time")), data["t"][:, [0, 2]])


def test_random_crops_reach_every_origin_and_change_with_the_epoch(tmp_path):
    batches = loader(write(tmp_path, values((200, 5, 4))), crop={1: 3, -1: 3}, batch_size=200, positions=True)
    first, second = (np.asarray(next(iter(batches))[1]["origin"]) for _ in range(2))
    assert {tuple(origin) for origin in first} == {(y, x) for y in range(3) for x in range(2)}
    assert (first != second).any()


def test_a_batch_has_the_form_of_the_fields(era5):
    source, data = era5

    def first(fields, **options):
        return next(iter(zd.Loader(source, fields, dim="time", batch_size=2, framework="numpy", **options)))

    assert {name: value.shape for name, value in first(["t2m", "mask"]).items()} == {
        "t2m": (2, 6, 10),
        "mask": (2, 6, 10),
    }
    assert [value.shape for value in first((["t", "u"], "t2m"))] == [(2, 2, 4, 6, 10), (2, 6, 10)]
    assert type(first(("t",))) is tuple
    assert list(first(None)) == ["t", "t2m", "u"]
    assert_same(first(Field("t2m")), data["t2m"][:2])
    assert_same(first("t2m"), data["t2m"][:2])
    value, positions = first("t2m", positions=True)
    assert {name: entry.tolist() for name, entry in positions.items()} == {
        "index": [0, 1],
        "origin": [[], []],
        "padding": [False, False],
    }
    assert_same(value, data["t2m"][:2])


def test_an_axis_number_stands_for_its_dimension_in_every_array(era5):
    source, data = era5
    batches = list(loader(source, {"x": ["t2m", "mask"], "t": "t"}, batch_size=5, crop={2: 6, 3: 10}))
    assert_same(whole(batches, "x"), np.stack(np.broadcast_arrays(data["t2m"], data["mask"]), 1))
    assert_same(whole(batches, "t"), data["t"])


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_samples_may_lie_along_the_last_axis(tmp_path, route, options):
    data = {name: (("y", "x", "id"), values((8, 5, 70), "i8", seed)) for seed, name in enumerate("ab")}
    xr.Dataset(data).to_zarr(tmp_path, encoding={"a": {"chunks": (4, 4, 40)}, "b": {"chunks": (8, 2, 25)}})
    batches = list(loader(tmp_path, {"x": ["a", "b"]}, dim="id", dtype="f4", positions=True, **route, **options))
    expected = np.moveaxis(np.stack([data["a"][1], data["b"][1]]), -1, 0).astype("f4")
    assert_same(whole(batches, "x"), expected[whole(batches, "index")])


@pytest.mark.parametrize(
    "arguments", [{}, {"stride": 3}, {"samples_per_epoch": 40}, {"stride": 2, "shuffle": "chunks"}]
)
def test_volumes_of_different_shapes_are_samples(tmp_path, arguments, options):
    volumes = [
        values(shape, dtype, len(shape)) for shape, dtype in [((2, 6, 9), "u2"), ((2, 4, 4), "u1"), ((2, 8, 5), "u2")]
    ]
    for number, volume in enumerate(volumes):
        group = zarr.create_group(tmp_path / f"{number}.zarr", zarr_format=2)
        group.attrs["multiscales"] = [{"version": "0.4", "axes": [{"name": name} for name in "cyx"]}]
        group.create_array("0", data=volume, chunks=(1, 3, 4))
    crops = loader(
        tmp_path / "*.zarr",
        {"image": "0"},
        dim=None,
        crop={"y": 4, "x": 4},
        positions=True,
        batch_size=4,
        **arguments,
        **options,
    )
    batches = list(crops)
    places = list(zip(whole(batches, "index"), whole(batches, "origin"), strict=True))
    counts = {3: 6 + 1 + 6, 2: 8 + 1 + 6, None: arguments.get("samples_per_epoch", 3)}
    assert len(places) == counts[arguments.get("stride")]
    assert_same(whole(batches, "image"), np.stack([volumes[i][:, y : y + 4, x : x + 4] for i, (y, x) in places]))


def test_time_is_a_field_with_the_real_dates(era5, options):
    source, data = era5
    batches = loader(
        source, {"time": Field(offsets=[0, 1])}, dim="time", decode_cf=True, dtype="f4", batch_size=4, **options
    )
    assert_same(whole(batches, "time"), np.stack([data["time"][:-1], data["time"][1:]], 1))
    with pytest.raises(zd.Error, match="decode_cf"):
        loader(source, ["time"], dim="time")


def test_the_length_counts_only_whole_windows_and_those_across_chunks(tmp_path, options):
    windows = loader(counting(tmp_path, 100, 50), Field(offsets=range(10)), **options)
    assert len(windows) == 91
    assert_same(whole(windows), (np.arange(91)[:, None] + np.arange(10)).astype("i4"))


def test_no_offset_touches_an_excluded_position(tmp_path, options):
    path = counting(tmp_path, 10, 4)
    assert flat(loader(path, Field(offsets=[0, 1]), exclude=[4], **options)) == [0, 1, 2, 5, 6, 7, 8]
    assert flat(loader(path, Field(offsets=[0, 3]), exclude={4, -1}, **options)) == [0, 2, 3, 5]


def test_indices_keep_their_order_and_repeats(tmp_path):
    path = counting(tmp_path, 10, 4)
    assert flat(loader(path, indices=np.uint8([3, 0, 3, 9]))) == [3, 0, 3, 9]
    assert flat(loader(path, indices=range(-2, 2))) == [8, 9, 0, 1]
    assert flat(loader(path, Field(offsets=[0, 1]), indices=iter([9, 8, -3]))) == [8, 7]
    assert sorted(flat(loader(path, indices=[5, 2, 3, 2, 4, 3], shuffle="chunks"))) == [2, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("indices", [range(1, 60, 7), range(58, -30, -4), range(-9, 9, 5), range(0, 2**70, 2**70)])
@pytest.mark.parametrize("order", [{}, {"shuffle": "chunks", "shuffle_buffer": "3kB"}], ids=str)
def test_a_range_gives_what_its_list_does(tmp_path, indices, order):
    path = counting(tmp_path, 60, 4)
    arguments = {"fields": Field(offsets=[0, 1]), "batch_size": 3, **order}
    by_range = flat(loader(path, indices=indices, exclude=range(9, 40, 13), **arguments))
    assert by_range == flat(loader(path, indices=list(indices), exclude=[9, 22, 35], **arguments))
    usable = [i % 60 for i in indices if not {i % 60, i % 60 + 1} & {9, 22, 35, 60}]
    assert sorted(by_range) == sorted(usable) if order else by_range == usable


@pytest.mark.parametrize("option", ["indices", "exclude", "weights", "offsets", "mean"])
def test_an_interrupt_while_an_argument_is_read_is_no_bad_argument(era5, option):
    class Interrupting:
        def __array__(self, *_, **__):
            raise KeyboardInterrupt

    given = {option: Interrupting()}
    arguments = {"fields": Field("t", **given)} if option in ("offsets", "mean") else {"fields": "t", **given}
    with pytest.raises(KeyboardInterrupt):
        loader(era5[0], dim="time", **arguments)


def test_a_loader_without_samples_warns_and_is_empty(tmp_path):
    with pytest.warns(RuntimeWarning, match="no samples"):
        empty = loader(counting(tmp_path, 10, 4), Field(offsets=[0, 10]), shuffle="chunks")
    assert (len(empty), list(empty)) == (0, [])


def test_the_source_may_be_an_open_handle(era5):
    source, data = era5
    handle = zd.open(source, dim="time", device="cpu")
    assert_same(whole(loader(handle["t"], batch_size=4)), data["t"])
    assert handle["t"].stats()["bytes_decoded"] >= data["t"].nbytes
    assert_same(whole(loader(handle, "time", dim="time", decode_cf=True)), data["time"])
    assert_same(whole(loader([handle["t"], handle["u"]], dim=None)), np.stack([data["t"], data["u"]]))


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ("q", {}, r'no array or group "q"; there are .*"t2m"'),
        ("t", {"dim": "step"}, r'no dimension "step"'),
        ("mask", {}, r'dim: there is no dimension "time"'),
        ({}, {}, "not empty"),
        ([Field("t")], {}, "only names"),
        (["t", "t"], {}, "given twice"),
        ({"x": 3}, {}, "a field is a name"),
        ({"x": []}, {}, "empty list of names"),
        ({"index": "t"}, {"positions": True}, "no field can be named 'index'"),
        ({"x": ["t", "t2m"]}, {}, r"t2m.*cannot be stacked with .*\[6, 10\] and \[4, 6, 10\]; use `concat`"),
        (Field(["t", "u"], concat="time"), {}, "sample dimension"),
        (Field(["t", "u"], concat="levle"), {}, 'concat: there is no dimension "levle"'),
        (Field("t", offsets=[]), {}, "empty list of offsets"),
        (Field("t", offsets=[0.5]), {}, "offsets must be a flat list of integers"),
        (Field("t", offsets=[2**63 - 1]), {}, "beyond any array"),
        (Field("t", offsets=[1]), {"dim": None}, "no `dim`"),
        (Field("t", select={"lev": 0}), {}, 'select: there is no dimension "lev"'),
        (Field("t", select={"level": 4}), {}, "index 4 is out of bounds"),
        (Field("t", select={"time": 0}), {}, "sample dimension"),
        (Field("t", select={"y": slice(75, 20)}), {}, 'takes none of the 6 positions along "y"'),
        (Field("t", select={"x": []}), {}, 'takes none of the 10 positions along "x"'),
        (Field("t", select=[0]), {}, "select must be a dict"),
        (Field(["t", "u"], mean=[1, 2, 3]), {}, r"mean has the shape \[3\].*stats_dim"),
        (Field("t", std=[1, 2], stats_dim="level"), {}, "std has 2 values, but a sample has 4"),
        (Field("t", std=0), {}, "std holds 0"),
        (Field("t", mean="warm"), {}, "mean must be a number"),
        (Field("t", dtype="text"), {}, "text"),
        (Field("time", mean=1), {"decode_cf": True}, "cannot be normalised"),
        ("t", {"batch_size": 0}, "batch_size must be from 1"),
        ("t", {"batch_size": -1}, "batch_size must be a whole number"),
        ("t", {"shuffle": "yes"}, "shuffle must be True, False"),
        ("t", {"shuffle_buffer": "lots"}, "not a size"),
        ("t", {"crop": {"y": 7}}, '6 positions along "y", which is less than the crop of 7'),
        ("t", {"crop": {"y": 0}}, "crop must be at least 1"),
        ("t", {"crop": {"time": 2}}, "cannot be cropped"),
        ("t", {"crop": {"z": 2}}, 'crop: there is no dimension "z"'),
        (("t", Field("u", select={"y": slice(4)})), {"crop": {"y": 2}}, "another array has 6"),
        ("t", {"stride": 2}, "stride needs crop"),
        ("t", {"crop": {"y": 2}, "stride": {"x": 2}}, 'stride names "x", but crop does not'),
        ("t", {"edges": "wrap"}, 'edges must be one of .*"shift", "drop"'),
        ("t", {"gaps": "fill"}, 'gaps must be one of .*"skip", "cross"'),
        ("t", {"indices": range(0, 2**70, 5)}, "out of bounds for 18"),
        ("t", {"indices": [18]}, "indices holds 18, which is out of bounds for 18"),
        ("t", {"indices": np.ones(18, bool)}, "not a mask"),
        ("t", {"exclude": [-19]}, "exclude holds -19"),
        ("t", {"weights": [1, 2]}, "2 weights; give one for each of the 18 positions"),
        ("t", {"weights": [-1] * 18}, "not negative"),
        ("t", {"weights": [0] * 18}, "no usable sample has a weight"),
        ("t", {"samples_per_epoch": 0}, "samples_per_epoch must be from 1"),
        ("t", {"rank": 2, "world_size": 2}, "rank must be less than world_size"),
        ("t", {"rank": 0, "world_size": 0}, "world_size must be from 1"),
        ("t", {"world_size": 2}, "give both rank and world_size"),
        ("t", {"framework": "tf"}, "framework must be"),
        ("t", {"framework": "numpy", "device": "cuda:0"}, "numpy cannot hold tensors on cuda:0"),
        ("t", {"device": ["cpu", "cpu"], "batch_size": 3}, "cannot be split evenly"),
    ],
)
def test_a_bad_argument_is_refused_at_once_by_its_name(era5, fields, arguments, message):
    with pytest.raises(zd.Error, match=message):
        loader(era5[0], fields, **{"dim": "time", **arguments})


def test_arrays_that_do_not_match_are_refused(tmp_path):
    group = zarr.create_group(tmp_path / "table.zarr")
    group.create_array("x", data=values((10, 3)))
    group.create_array("y", data=values((9,)))
    with pytest.raises(zd.Error, match='9 positions along the sample dimension, but "x" has 10'):
        loader(tmp_path / "table.zarr", ["x", "y"])
    with pytest.raises(zd.Error, match=r"shape \[9\], but the first source's have \[10, 3\]"):
        loader([tmp_path / "table.zarr/x", tmp_path / "table.zarr/y"], dim=None)
    with pytest.raises(TypeError, match="num_workers"):
        loader(tmp_path / "table.zarr", num_workers=4)


def test_an_array_without_the_sample_dimension_is_not_joined_by_a_handles_axis_number(tmp_path):
    source, data = yearly(tmp_path)
    batch = next(iter(loader(zd.open(source, dim=0), ["t", "mask"], indices=[17])))
    assert_same(batch["t"].numpy()[0], data["t"][17])
    assert_same(batch["mask"].numpy()[0], data["mask"])
