"""Padded edges, scales, flips, turns, repeated steps and the NaN fill, which all happen in the one assembly pass."""

import itertools
import json
import random

import numpy as np
import pytest
import zarr
from support import assert_same, values
from training import counting, flat, loader

import zarrdirect as zd
from zarrdirect import Field

# A sample is read from the shuffle buffer if its chunks fit there, and otherwise straight from storage.
PATHS = {"buffered": {"shuffle": "chunks"}, "direct": {"shuffle": "uniform", "shuffle_buffer": 1}}
ORIENTATIONS = list(itertools.product([False, True], [False, True], range(4)))


def store(path, **arrays):
    """A group of arrays, each given as its dimensions, its values and its layout."""
    group = zarr.create_group(path)
    for name, (dims, data, layout) in arrays.items():
        group.create_array(name, data=data, dimension_names=list(dims), **layout)
    return path


def cut(data, dims, origin, size, outside):
    """The box at `origin` along y and x, with `outside` wherever it leaves the data."""
    for dim, first in zip("yx", origin, strict=True):
        axis = dims.index(dim)
        index = np.arange(first, first + size)
        length = data.shape[axis]
        data = data.take(index, axis, mode="clip")
        data[(slice(None),) * axis + ((index < 0) | (index >= length),)] = outside
    return data


def orient(data, dims, orientation):
    *flips, turns = orientation
    axes = [dims.index(dim) for dim in "yx"]
    return np.rot90(np.flip(data, [axis for axis, flip in zip(axes, flips, strict=True) if flip]), turns, axes)


def orientations_of(found, expected, allowed=ORIENTATIONS):
    """The orientations that turn every expected field, given with its dimensions, into the one that was found."""

    def fits(orientation):
        pairs = ((np.asarray(found[name]), orient(data, dims, orientation)) for name, (dims, data) in expected.items())
        return all(a.dtype == b.dtype and a.tobytes() == b.tobytes() for a, b in pairs)

    return [orientation for orientation in allowed if fits(orientation)]


def samples(batches):
    for batch in batches:
        arrays = {name: np.asarray(tensor) for name, tensor in batch.items() if name != "inside"}
        for number in range(len(arrays["index"])):
            yield {name: array[number] for name, array in arrays.items()}


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_geometry_gives_the_bits_of_numpy(tmp_path, seed, options):
    rng = random.Random(seed)
    steps, height, width, size = 6, rng.randint(9, 30), rng.randint(9, 30), rng.choice([4, 12, 20])
    dims = rng.choice(["cyx", "yxc", "xcy"])
    lengths = {"t": steps, "c": 3, "y": height, "x": width}
    image = values([lengths[dim] for dim in "t" + dims], rng.choice(["f4", "f8"]), seed)
    image[image == image.flat[5]] = np.nan
    coarse = values((steps, height // 2, (width + 1) // 2), rng.choice(["u1", "i2"]), seed)
    mask = values((height, width), "i8", seed)

    def layout(data):
        compressors = rng.choice([None, zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")])
        return {"chunks": [rng.randint(min(n, 3), n) for n in data.shape], "compressors": compressors}

    arrays = {"image": ("t" + dims, image), "coarse": ("tyx", coarse), "mask": ("yx", mask)}
    path = store(tmp_path, **{name: (dims, data, layout(data)) for name, (dims, data) in arrays.items()})
    mean = values([lengths[dim] if dim in rng.choice(["c", "y", "yx"]) else 1 for dim in dims], image.dtype)
    dtype = rng.choice(["f2", "f4"])
    fields = {
        "image": Field(offsets=[-1, 0, 2], mean=mean, std=4.0, nan=0.5, outside=-7, dtype=dtype),
        "raw": Field("image", outside=np.nan),
        "coarse": Field(scale={"y": 2, "x": 2}, outside=99),
        "mask": Field(outside=-100),
    }
    boxes = [[rng.randint(1, 3), *(2 * rng.randint(-size // 2 - 1, n // 2) for n in (height, width))] for _ in range(9)]
    placing = rng.choice([{"boxes": boxes}, {"boxes": boxes}, {"stride": {"y": 12, "x": 16}}, {}])
    flip, rot90 = rng.choice([["y", "x"], ["x"], []]), rng.choice([("y", "x"), ("y", "x"), None])
    allowed = [(y, x, k) for y, x, k in ORIENTATIONS if y <= ("y" in flip) and x <= ("x" in flip) and (rot90 or not k)]
    normalised = np.nan_to_num((image - mean) / 4, nan=0.5).astype(dtype)
    geometry = {"crop": {"y": size, "x": size}, "edges": "pad", "flip": flip, "rot90": rot90, **placing}
    for way in PATHS.values():
        batches = loader(path, fields, dim="t", batch_size=4, positions=True, **geometry, **way, **options)
        assert len(batches) > 0
        for sample in samples(batches):
            index, origin = sample["index"], sample["origin"]
            expected = {
                "image": ("t" + dims, cut(normalised[index + np.array([-1, 0, 2])], "t" + dims, origin, size, -7)),
                "raw": (dims, cut(image[index], dims, origin, size, np.nan)),
                "coarse": ("yx", cut(coarse[index], "yx", origin // 2, size // 2, 99)),
                "mask": ("yx", cut(mask, "yx", origin, size, -100)),
            }
            assert not (origin % 2).any()
            assert orientations_of(sample, expected, allowed), (way, index, origin)


@pytest.mark.parametrize("way", PATHS)
@pytest.mark.parametrize("chunk", [1, 16])
def test_whole_samples_take_every_orientation_and_their_labels_none(tmp_path, way, chunk, options):
    image, label = np.arange(64 * 25, dtype="u2").reshape(64, 5, 5), values((64, 3))
    path = store(tmp_path, image=("nyx", image, {"chunks": (chunk, 5, 5)}), label=("nk", label, {}))
    batches = loader(path, batch_size=16, flip=["y", "x"], rot90=("y", "x"), positions=True, **PATHS[way], **options)
    seen = set()
    for sample in samples(batches):
        assert_same(sample["label"], label[sample["index"]])
        seen.add(orientations_of(sample, {"image": ("yx", image[sample["index"]])})[0])
    assert len(seen) == 8


@pytest.mark.parametrize("way", PATHS)
def test_a_repeated_step_is_normalised_as_its_offset_is(tmp_path, way, options):
    state = values((11, 3))
    path = store(tmp_path, state=("tk", state, {"chunks": (4, 3)}))
    offsets, mean = np.arange(-2, 4), np.arange(6, dtype="f4")[:, None]
    fields = {"window": Field("state", offsets=offsets, mean=mean), "next": Field("state", offsets=[1])}
    episodes = {"episodes": [1, 7, 11], "episode_padding": (2, 3)}
    found = list(samples(loader(path, fields, batch_size=4, positions=True, **episodes, **PATHS[way], **options)))
    assert sorted(sample["index"] for sample in found) == list(range(11))
    for sample in found:
        first, last = [(0, 0), (1, 6), (7, 10)][sample["episode"]]
        assert_same(sample["window"], state[np.clip(sample["index"] + offsets, first, last)] - mean)
        assert_same(sample["next"], state[[min(sample["index"] + 1, last)]])


def test_a_dataset_pads_flips_and_fills_as_a_loader_does(tmp_path):
    image = np.arange(8 * 6 * 7, dtype="f4").reshape(8, 6, 7)
    image[:, 2, 3] = np.nan
    path = store(tmp_path, image=("nyx", image, {}))
    geometry = {"crop": {"y": 8, "x": 8}, "edges": "pad", "flip": ["x"], "rot90": ("y", "x")}
    dataset = zd.torch.Dataset(path, {"image": Field(nan=-1, outside=-2)}, **geometry)
    dataset.set_epoch(0)
    seen = set()
    for index in range(8):
        expected = cut(np.nan_to_num(image[index], nan=-1), "yx", (0, 0), 8, -2)
        seen.add(orientations_of(dataset[index], {"image": ("yx", expected)})[0])
    assert len(seen) > 2


def test_fields_that_differ_only_in_nan_do_not_share_their_tiles(tmp_path, options):
    data = np.where(values((24, 4)) > 0, np.nan, 3.0)
    path = store(tmp_path, data=("nk", data, {"chunks": (8, 4)}))
    fields = {"kept": Field("data", dtype="f4"), "filled": Field("data", dtype="f4", nan=1)}
    fields["codes"] = Field("data", dtype="i1", nan=-1)
    for batch in loader(path, fields, batch_size=5, shuffle="chunks", positions=True, **options):
        rows = data[np.asarray(batch["index"])]
        assert_same(batch["kept"], rows.astype("f4"))
        assert_same(batch["filled"], np.nan_to_num(rows, nan=1).astype("f4"))
        assert_same(batch["codes"], np.nan_to_num(rows, nan=-1).astype("i1"))


def test_the_tiles_that_a_batch_misses_are_loaded_by_one_request(tmp_path):
    batches = loader(counting(tmp_path / "store", 400, 10), batch_size=400, shuffle="uniform", device="cpu")
    with zd.trace(tmp_path / "trace.json"):
        assert sorted(flat(batches)) == list(range(400))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    # The 40 tiles, the batch, and perhaps the first batch of the next epoch.
    assert sum(event["name"] == "request" for event in events) in (2, 3)


@pytest.fixture(scope="module")
def levels(tmp_path_factory):
    arrays = {
        "fine": ("tcyx", values((2, 2, 12, 16), "u1")),
        "coarse": ("tcyx", values((2, 2, 6, 8))),
        "latitude": ("y", values((12,))),
    }
    return store(tmp_path_factory.mktemp("levels"), **{name: (*array, {}) for name, array in arrays.items()})


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        (Field("fine", outside=-1), {}, "outside is -1, which uint8 cannot hold"),
        (Field("fine", outside=np.nan), {}, "outside is NaN, which uint8 cannot hold"),
        (Field("coarse", nan=1e9, dtype="f2"), {}, "nan is 1000000000, which float16 cannot hold"),
        (Field("coarse", nan=0, dtype="c8"), {}, "nan cannot be given for complex"),
        (Field("coarse", scale={"y": 2}), {"crop": {"y": 5}}, 'crop of 5 along "y" is no multiple of its scale, 2'),
        (Field("coarse", scale={"y": 0}), {"crop": {"y": 4}}, "scale must be at least 1"),
        (Field("coarse", scale={"z": 2}), {}, 'scale.*"z"'),
        (Field("coarse", scale={"t": 2}), {}, 'scale names "t", the sample dimension'),
        (Field("coarse", scale={"y": 2}), {"crop": {"y": 14}}, "6 positions along .* less than the crop of 14"),
        (("fine", "coarse"), {"crop": {"y": 4}}, "6 positions .* another array has 12.*`scale`"),
        (("fine", Field("coarse", scale={"y": 4})), {"crop": {"y": 4}}, "at scale 4, but another array has 12"),
        ("fine", {"flip": ["t"]}, 'flip names "t", the sample dimension'),
        ("fine", {"flip": ["z"]}, 'flip.*"z"'),
        ("fine", {"flip": ["x", 3]}, "flip names .* twice"),
        (Field(["fine", "fine"], concat="c"), {"flip": ["c"]}, 'flip names "c", as `concat` does'),
        ("fine", {"rot90": ("y", "y")}, 'rot90 names "y" twice'),
        ("fine", {"rot90": ("y", "x")}, '12 positions along "y" and 16 along "x"; crop them to a square'),
        (("fine", "latitude"), {"rot90": ("y", "x"), "crop": {"y": 4, "x": 4}}, "latitude.*only one of"),
    ],
)
def test_geometry_that_cannot_be_done_is_refused_when_the_loader_is_made(levels, fields, arguments, message):
    with pytest.raises(zd.Error, match=message):
        zd.Loader(levels, fields, dim="t", **arguments)
