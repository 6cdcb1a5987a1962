"""Which samples there are: boxes, episodes, mixed sources, plates and sources side by side.

test_loader_model.py mixes these options at random. Here are their errors, their states and their other callers.
"""

import gc
import itertools
import pickle
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
import xarray as xr
import zarr
from support import values, write

import zarrdirect as zd

Loader = partial(zd.Loader, framework="numpy", positions=True)
SIX_HOURS = np.timedelta64(6, "h")


def indices(loader):
    return [index for batch in loader for index in (batch if isinstance(batch, dict) else batch[-1])["index"].tolist()]


def weather(path, steps, names=("t",), lat=(10.0, 0.0)):
    """A store of the six-hourly `steps` from 2020 on, each of whose values is its step."""
    data = np.broadcast_to(np.array(steps, "f4")[:, None], (len(steps), len(lat)))
    coords = {"time": np.datetime64("2020-01-01", "ns") + np.array(steps) * SIX_HOURS, "lat": list(lat)}
    xr.Dataset(dict.fromkeys(names, (("time", "lat"), data)), coords).to_zarr(path, zarr_format=2)
    return str(path)


@pytest.fixture
def images(tmp_path):
    return write(tmp_path / "images", values((6, 8, 8)), chunks=(2, 4, 4), dimension_names=["n", "y", "x"])


# Durations


def test_a_duration_finds_its_step_across_a_gap_and_a_window_without_one_is_left_out(tmp_path):
    store = weather(tmp_path / "a", [0, 1, 2, 4, 5, 6, 7])
    batches = Loader(store, zd.Field("t", offsets=["0h", "12h"]), dim="time")
    assert [x[0, :, 0].tolist() for x, _ in batches] == [[0, 2], [2, 4], [4, 6], [5, 7]]


def test_durations_allow_for_the_rounding_of_a_float32_clock(tmp_path):
    clock = xr.Variable("time", (np.arange(90) / 30).astype("f4"), {"units": "seconds"})
    xr.Dataset({"a": ("time", np.arange(90))}, {"time": clock}).to_zarr(tmp_path / "a", zarr_format=2)
    batches = Loader(tmp_path / "a", zd.Field("a", offsets=["-100ms", "1s"]), dim="time", batch_size=90)
    assert next(iter(batches))[0].tolist() == [[at - 3, at + 30] for at in range(3, 60)]


@pytest.mark.parametrize(
    ("offsets", "cause"),
    [
        (["5h"], "holds 5h, but no two times lie so far apart; their usual step is 6h"),
        (["soon"], '"soon", which is no duration'),
        ([np.timedelta64(1, "M")], "months and years differ in length"),
        ([0.5], "integers or durations"),
    ],
)
def test_offsets_that_name_no_step_are_refused(tmp_path, offsets, cause):
    with pytest.raises(zd.Error, match=cause):
        Loader(weather(tmp_path / "a", range(8)), zd.Field("t", offsets=offsets), dim="time")


def test_durations_need_a_time_coordinate(images):
    with pytest.raises(zd.Error, match='"n" has no coordinate of dates'):
        Loader(images, zd.Field(offsets=["6h"]))


# anemoi


def anemoi(path, first, missing):
    """Eight dates of three variables. The values of a date are its step plus a hundred for each variable."""
    dates = np.datetime64("2020-01-01", "s") + (first + np.arange(8)) * SIX_HOURS
    attributes = {"variables": ["2t", "msl", "10u"], "frequency": "6h", "missing_dates": [str(dates[missing])]}
    group = zarr.create_group(path, zarr_format=2, attributes=attributes)
    data = np.tile((first + np.arange(8.0)[:, None] + [0, 100, 200])[..., None, None], 5).astype("f4")
    data[missing] = np.nan
    names = {"_ARRAY_DIMENSIONS": ["time", "variable", "ensemble", "cell"]}
    group.create_array("data", data=data, chunks=(1, 3, 1, 5), attributes=names)
    group.create_array("dates", data=dates, attributes={"_ARRAY_DIMENSIONS": ["time"]})
    return str(path)


def test_anemoi_stores_are_selected_by_date_and_variable_without_their_missing_dates(tmp_path):
    stores = [anemoi(tmp_path / "a", 0, 3), anemoi(tmp_path / "b", 8, 2)]
    field = zd.Field("data", offsets=["-6h", "0h"], sel={"variable": ["10u", "2t"]})
    [(x, where)] = Loader(stores, field, dim="time", sel={"time": slice(None, "2020-01-04T06")}, batch_size=16)
    assert where["index"].tolist() == [1, 2, 5, 6, 7, 8, 9, 12, 13]
    assert x[-1, :, :, 0, 0].tolist() == [[212, 12], [213, 13]]
    assert indices(Loader(f"{stores[0]}/data", gaps="cross")) == [0, 1, 2, 4, 5, 6, 7]


# Boxes


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"boxes": [[0, 0, 0], [6, 0, 0]]}, "row 1 of boxes names position 6, but there are 6"),
        ({"boxes": [[0, 5, 0]]}, r'row 0 of boxes is out of range.*\[4, 4\] at \[5, 0\].*\[8, 8\]; edges="pad"'),
        ({"boxes": [[0, 0, -1]]}, "row 0 of boxes is out of range"),
        ({"boxes": [[0, 0, 2**62]], "edges": "pad"}, "row 0 of boxes is out of range"),
        ({"boxes": [[0, 0]]}, "2 columns, but needs 3"),
        ({"boxes": [[0, 0.5, 0]]}, "table of integers.*float64"),
        ({"boxes": [[0, 0, 0], [1]]}, "table of integers"),
        ({"boxes": [[0, 0, 0]], "weights": [1, 2]}, "each of the 1 rows of boxes, or of the 6 positions"),
        ({"boxes": [[0, 0, 0]], "stride": 4}, "give only one"),
        ({"boxes": lambda epoch: [[9, 0, 0]]}, "epoch 0.*row 0 of boxes names position 9"),
        ({"flip": True}, "flip names dimensions"),
        ({"rot90": ["y"]}, "pair of dimensions"),
        ({"episodes": [4, 2, 6]}, "episode 1 begins at 4 and ends at 2"),
        ({"episodes": [4, 7]}, "episode 1 at 7, but there are only 6"),
        ({"episodes": "ends"}, 'episodes.*no array "ends"'),
        ({"episodes": [6], "episode_padding": (1, -1)}, "two counts"),
        ({"episode_padding": (1, 1)}, "needs `episodes`"),
        ({"episodes": [6], "dim": None}, "needs a `dim`"),
        ({"source_weights": [1, 1]}, "2 source_weights; give one for each of the 1 sources"),
        ({"source_weights": [-1]}, "not negative"),
        ({"source_weights": [0]}, "no source has a weight"),
        ({"source_weights": [1], "indices": []}, "source 0 has no sample"),
    ],
)
def test_options_that_describe_no_samples_are_refused_when_the_loader_is_made(images, arguments, cause):
    with pytest.raises(zd.Error, match=cause):
        Loader(images, crop={"y": 4, "x": 4}, **arguments)


def test_weights_go_with_the_rows_of_boxes(images):
    table = [[5, 1], [0, 2], [5, 3]]
    [(_, where)] = Loader(images, crop={"x": 2}, boxes=table, weights=[3, 0, 1], samples_per_epoch=800, batch_size=800)
    counts = Counter(where["origin"][:, 0].tolist())
    assert counts.keys() == {1, 3} and 550 < counts[1] < 650


def test_a_function_of_boxes_is_asked_once_for_each_epoch_and_not_ahead(images):
    asked = []

    def boxes(epoch):
        asked.append(epoch)
        if epoch == 2:
            raise KeyError("no table")
        return [[epoch, 0]] * (40 + epoch)

    loader = Loader(images, crop={"x": 2}, boxes=boxes)
    assert indices(loader) == [0] * 40 and loader.state_dict()["epoch"] == 1 and asked == [0]
    assert len(loader) == 41 and indices(loader) == [1] * 41 and asked == [0, 1]
    with pytest.raises(KeyError, match="no table"):
        iter(loader)
    loader.set_epoch(3)
    assert indices(loader) == [3] * 43


def test_a_loader_whose_function_of_boxes_refers_to_it_is_collected(images):
    class Module:
        def boxes(self, _epoch):
            return [[0]]

    module = Module()
    module.loader = Loader(images, boxes=module.boxes)
    alive = weakref.ref(module)
    del module
    gc.collect()
    assert alive() is None


def test_flips_and_turns_take_every_orientation_and_change_with_the_epoch(tmp_path):
    store = write(tmp_path / "a", np.tile(np.arange(4, dtype="u1").reshape(2, 2), (400, 1, 1)), chunks=(400, 2, 2))
    loader = Loader(store, flip=[1], rot90=(1, 2), batch_size=400)
    [(first, _)], [(second, _)] = loader, loader
    counts = Counter(image.tobytes() for image in first)
    assert len(counts) == 8 and min(counts.values()) > 25 and not np.array_equal(first, second)


# Episodes


def robot(path, ends):
    group = zarr.create_group(path)
    group.create_array("data/action", data=np.arange(ends[-1]))
    group.create_array("meta/episode_ends", data=np.array(ends, "u2"))
    return str(path)


@pytest.mark.parametrize("episodes", ["meta/episode_ends", [3, 5, 4, 6], [3, 5, 9, 11]])
def test_the_episodes_of_joined_stores_are_numbered_through_and_make_splits(tmp_path, episodes):
    stores = [robot(tmp_path / "a", [3, 5]), robot(tmp_path / "b", [4, 6])]
    make = partial(Loader, stores, {"obs": {"action": zd.Field("data/action", offsets=[0, 1])}}, episodes=episodes)
    assert make().episodes == [range(3), range(3, 5), range(5, 9), range(9, 11)]
    [batch] = make(indices=itertools.chain(*make().episodes[1::2]), episode_padding=(0, 1), batch_size=9)
    assert batch["obs"]["action"].tolist() == [[3, 4], [4, 4], [4, 5], [5, 5]]
    assert batch["episode"].tolist() == [1, 1, 3, 3]
    assert batch["inside"]["obs"]["action"].tolist() == [[True, True], [True, False]] * 2


def test_the_ends_of_episodes_are_no_default_field_and_steps_after_the_last_are_reported(tmp_path):
    store = robot(tmp_path / "a", [3, 5])
    assert next(iter(Loader(store, episodes="meta/episode_ends", positions=False))).keys() == {"data/action"}
    with pytest.warns(RuntimeWarning, match="2 of 5 positions lie after the last episode"):
        assert indices(Loader(store, "data/action", episodes=[3])) == [0, 1, 2]


# Mixed sources


@pytest.fixture
def corpora(tmp_path):
    return [
        write(tmp_path / str(n), np.full(length, n, "u2"), chunks=(64,)) for n, length in enumerate([4096, 40, 640])
    ]


@pytest.mark.parametrize("shuffle", [False, "uniform", "chunks"])
def test_every_few_batches_of_every_rank_have_the_sources_shares(corpora, shuffle):
    for rank in range(2):
        options = {"shuffle": shuffle, "batch_size": 10, "samples_per_epoch": 400, "rank": rank, "world_size": 2}
        loader = Loader(corpora, zd.Field(offsets=range(8)), source_weights=[5, 3, 2], **options)
        tokens = np.concatenate([x for x, _ in loader])
        assert tokens.shape == (200, 8) and (tokens == tokens[:, :1]).all()
        for start in range(0, 180, 7):
            assert np.abs(np.bincount(tokens[start : start + 20, 0]) - [10, 6, 4]).max() <= 1


def test_a_large_source_with_a_small_share_is_used_up_over_the_epochs(corpora):
    loader = Loader(corpora, source_weights=[0, 1, 1], samples_per_epoch=320, shuffle=True, batch_size=64)
    counts = Counter(index for _ in range(4) for index in indices(loader))
    assert counts == dict.fromkeys(range(4096, 4136), 16) | dict.fromkeys(range(4136, 4776), 1)
    assert loader.sources == list(map(str, corpora))


@pytest.mark.parametrize("epoch_length", [None, 1024])
def test_a_mix_by_chunks_decodes_each_chunk_about_once(tmp_path, epoch_length):
    stores = [write(tmp_path / str(n), values((1 << 19,), "i4"), chunks=(1 << 13,)) for n in range(2)]
    options = {"indices": range(0, 1 << 20, 256), "shuffle": True, "shuffle_buffer": "1MiB", "batch_size": 16}
    loader = Loader(
        stores, zd.Field(offsets=range(256)), source_weights=[3, 1], samples_per_epoch=epoch_length, **options
    )
    delivered = sum(x.nbytes for x, _ in loader)
    assert loader.stats()["bytes_decoded"] < 2 * delivered


# Plates


def test_the_images_of_a_plate_are_the_sources_in_its_order(tmp_path):
    wells = {"B/2": ["1", "0"], "A/10": ["0"]}
    plate = zarr.create_group(tmp_path / "p", attributes={"ome": {"plate": {"wells": [{"path": it} for it in wells]}}})
    paths = [f"{well}/{image}" for well, listed in wells.items() for image in listed]
    for well, listed in wells.items():
        plate.create_group(well, attributes={"ome": {"well": {"images": [{"path": it} for it in listed]}}})
    for number, path in enumerate(paths):
        plate.create_array(f"{path}/0", data=np.full((4, 4 + number), number, "u1"), dimension_names=["y", "x"])
    loader = Loader(tmp_path / "p", "0", dim=None, crop={"x": 4}, batch_size=3)
    assert loader.sources == [str(tmp_path / "p" / path) for path in paths]
    assert next(iter(pickle.loads(pickle.dumps(loader))))[0][:, 0, 0].tolist() == [0, 1, 2]
    assert Loader(tmp_path / "p", "A/10/0/0", dim=None).sources == [str(tmp_path / "p")]


# Sources side by side


def test_sources_side_by_side_give_default_fields_and_pickle_with_their_stores(tmp_path):
    upper = [weather(tmp_path / "pl/0.zarr", range(3)), weather(tmp_path / "pl/1.zarr", range(3, 8))]
    surface = weather(tmp_path / "sfc", range(8), ["2t"])
    loader = Loader({"pl": tmp_path / "pl/*.zarr", "sfc": zd.open(surface)}, dim="time", batch_size=8, positions=False)
    assert loader.sources == {"pl": upper, "sfc": [surface]}
    weather(tmp_path / "pl/2.zarr", range(8, 9))
    [batch] = pickle.loads(pickle.dumps(loader))
    assert batch.keys() == {"pl/t", "sfc/2t"} and batch["pl/t"][:, 0].tolist() == list(range(8))


def test_a_mask_that_alone_is_read_from_its_source_comes_from_the_store_of_each_step(tmp_path):
    surface = [weather(tmp_path / "a", range(1)), weather(tmp_path / "b", range(1, 3))]
    for number, store in enumerate(surface):
        xr.Dataset({"mask": ("lat", [number, number])}).to_zarr(store, mode="a")
    [batch] = Loader(
        {"pl": weather(tmp_path / "pl", range(3)), "sfc": surface}, ["pl/t", "sfc/mask"], dim="time", batch_size=3
    )
    assert batch["sfc/mask"][:, 0].tolist() == [0, 1, 1]


def test_without_a_dimension_sources_side_by_side_pair_their_stores(tmp_path):
    stores = [write(tmp_path / str(number), np.full(2, number)) for number in range(4)]
    [batch] = Loader({"x": stores[:2], "y": stores[2:]}, dim=None, batch_size=2)
    assert (batch["x"][:, 0].tolist(), batch["y"][:, 0].tolist()) == ([0, 1], [2, 3])
    with pytest.raises(zd.Error, match='"y" has 3 stores, but "x" has 1'):
        Loader({"x": stores[:1], "y": stores[1:]}, dim=None)


@pytest.mark.parametrize(
    ("surface", "name", "cause"),
    [
        ({"steps": range(1, 5)}, "sfc/t", 'position 0 it has 2020-01-01T06:00:00, and "pl" has 2020-01-01T00:00:00'),
        ({"steps": range(5)}, "sfc/t", '5 positions from 2020-01-01T00:00:00 to 2020-01-02.*"pl" has 4 positions'),
        ({"steps": range(4), "lat": (0.0, 10.0)}, "sfc/t", 'along "lat": at position 0 it has 0, and "pl" has 10'),
        ({"steps": range(4)}, "t", r'must begin with the name of a source.*\["pl", "sfc"\]'),
    ],
)
def test_sources_side_by_side_that_disagree_are_refused_with_both_sides(tmp_path, surface, name, cause):
    sources = {"pl": weather(tmp_path / "pl", range(4)), "sfc": weather(tmp_path / "sfc", **surface)}
    with pytest.raises(zd.Error, match=cause):
        Loader(sources, zd.Field(["pl/t", name]), dim="time")


# States


@pytest.mark.parametrize(
    ("saved", "loaded", "cause"),
    [
        ({"boxes": [[0, 0, 0], [1, 0, 0]]}, {"boxes": [[0, 0, 0], [1, 0, 1]]}, "`boxes`"),
        ({"boxes": lambda _: [[0, 0, 0]] * 2}, {"boxes": lambda _: [[0, 0, 1]] * 2}, "`boxes` of epoch 0"),
        ({"stride": 3, "edges": "pad"}, {"stride": 3}, r"`edges` \(pad there, shift here\)"),
        ({"flip": ["y"]}, {"flip": ["x"]}, r"`flip` \(y there, x here\)"),
        ({"rot90": ("y", "x")}, {}, "`rot90`"),
        ({"episodes": [2, 12]}, {"episodes": [3, 12]}, "`episodes`"),
        ({"episodes": [12], "episode_padding": (1, 0)}, {"episodes": [12]}, "`episode_padding`"),
        ({"source_weights": [1, 2]}, {"source_weights": [2, 1]}, "`source_weights`"),
    ],
)
def test_a_state_of_other_samples_is_refused_by_what_differs(images, saved, loaded, cause):
    make = partial(Loader, [images, images], crop={"y": 4, "x": 4})
    loader = make(**saved)
    next(iter(loader))
    make(**saved).load_state_dict(loader.state_dict())
    with pytest.raises(zd.Error, match=cause):
        make(**loaded).load_state_dict(loader.state_dict())


def test_the_order_in_which_flips_are_named_changes_no_sample(images):
    [(first, _)], [(second, _)] = (Loader(images, flip=flip, batch_size=6) for flip in (["y", "x"], ["x", "y"]))
    assert np.array_equal(first, second)


def test_a_state_of_other_dates_is_refused(tmp_path):
    make = partial(Loader, weather(tmp_path / "a", range(8)), "t", dim="time")
    with pytest.raises(zd.Error, match="`sel`"):
        make(sel={"time": "2020-01-01"}).load_state_dict(make(sel={"time": "2020-01-02"}).state_dict())


# zd.torch.Dataset


def test_a_dataset_has_episodes_and_follows_its_function_of_boxes_and_its_flips(images):
    import torch

    from zarrdirect.torch import Dataset

    dataset = Dataset(images, zd.Field(offsets=[-1, 0]), episodes=[2, 6], episode_padding=(1, 0), positions=True)
    _, where = dataset[2]
    assert (where["episode"], where["inside"].tolist(), dataset.episodes) == (1, [False, True], [range(2), range(2, 6)])

    dataset = Dataset(images, boxes=lambda epoch: [[epoch]] * (1 + epoch), flip="x", positions=True)
    torch.manual_seed(0)
    drawn = [dataset[0] for _ in range(20)]
    assert len({x.numpy().tobytes() for x, _ in drawn}) == 2 and {int(where["index"]) for _, where in drawn} == {0}
    dataset.set_epoch(3)
    assert len(dataset) == 4 and dataset[3][1]["index"] == 3
    assert len({dataset[0][0].numpy().tobytes() for _ in range(20)}) == 1


def globe(path, lon):
    """A store each of whose values is its longitude, counted from 0."""
    values = np.tile(np.mod(lon, 360.0), (2, 1))
    xr.Dataset({"t": (("time", "lon"), values)}, {"time": [0, 1], "lon": lon}).to_zarr(path, zarr_format=2)
    return str(path)


def test_sides_are_compared_on_what_a_slice_takes_of_them(tmp_path):
    first = globe(tmp_path / "a", np.arange(0, 360, 30))
    rolled = globe(tmp_path / "b", (np.arange(0, 360, 30) + 180) % 360 - 180)
    arguments = {"fields": zd.Field(["a/t", "b/t"]), "dim": "time", "framework": "numpy"}
    for region in (slice(300, 45), slice(-60, 45)):
        batch = next(iter(zd.Loader({"a": first, "b": rolled}, sel={"lon": region}, **arguments)))
        assert batch.tolist() == [[[300, 330, 0, 30]] * 2]
    shifted = globe(tmp_path / "c", np.arange(15, 340, 30))
    with pytest.raises(ValueError, match="differs from"):
        zd.Loader({"a": first, "b": shifted}, sel={"lon": slice(20, 80)}, **arguments)


def test_statistics_are_matched_to_each_side_that_is_an_array(tmp_path):
    sources = {"a": globe(tmp_path / "a", [10, 20]) + "/t", "b": globe(tmp_path / "b", [20, 10]) + "/t"}
    field = zd.Field(["a", "b"], mean=xr.DataArray([10.0, 20.0], {"lon": [10, 20]}))
    assert not next(iter(zd.Loader(sources, field, dim="time", sel={"lon": [10, 20]}, framework="numpy"))).any()


def test_a_state_of_crops_from_another_region_is_refused(tmp_path):
    crops = partial(Loader, globe(tmp_path, np.arange(0, 360, 30)), "t", dim="time", crop={"lon": 2})
    state = crops(sel={"lon": slice(0, 90)}).state_dict()
    crops(sel={"lon": slice(0.0, 90.0)}).load_state_dict(state)
    with pytest.raises(ValueError, match="`sel` of the cropped"):
        crops(sel={"lon": slice(30, 120)}).load_state_dict(state)


def test_a_slice_of_dates_that_takes_nothing_shows_the_dates(tmp_path):
    with pytest.raises(zd.Error, match=r"takes no position.*2020-01-01"):
        Loader(weather(tmp_path, range(4)), dim="time", sel={"time": slice("2050", "2060")})


def test_the_count_for_trainers_follows_a_function_of_boxes(images):
    loader = Loader(images, crop={"y": 2, "x": 2}, boxes=lambda epoch: [[0, 0, 0]] * (3 + epoch))
    loader.set_epoch(1)
    assert len(loader.dataset) == 4
