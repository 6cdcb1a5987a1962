"""TIFF files that tifffile writes, read through the references of tifffile, kerchunk and virtual-tiff."""

import enum
import json

import numpy as np
import pytest
import tifffile
from kerchunk.tiff import tiff_to_zarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from virtual_tiff import VirtualTIFF

import zarrdirect as zd

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the Zarr version 3 specification")

LAYOUTS = {
    "one band": ((40, 50), {}),
    "interleaved": ((40, 50, 3), {"planarconfig": "contig"}),
    "planar": ((3, 40, 50), {"planarconfig": "separate"}),
}


@pytest.fixture(autouse=True)
def _endian(monkeypatch):
    """virtual-tiff 0.5 needs zarr's `Endian` enum for interleaved bands, and zarr 3.5 has only its name left."""
    monkeypatch.setattr("virtual_tiff.codecs.Endian", enum.Enum("Endian", {"little": "little", "big": "big"}))


def image(shape, dtype):
    values = np.random.default_rng(0).normal(0, 40, shape).cumsum(1)
    return values.astype(dtype) if np.dtype(dtype).kind == "f" else values.astype("i8").astype(dtype)


def write(path, data, **options):
    tifffile.imwrite(path, data, photometric="minisblack", metadata=None, **options)
    return path


def by_tifffile(path, zarr_format):
    with tifffile.imread(path, aszarr=True) as store:
        store.write_fsspec(path.with_suffix(".json"), path.parent.as_uri(), zarr_format=zarr_format)
    return path.with_suffix(".json")


def by_virtual_tiff(path):
    return VirtualTIFF(ifd=0)(path.as_uri(), ObjectStoreRegistry({"file://": LocalStore()}))


def check(array, expected):
    assert np.array_equal(array[...].numpy(), expected)
    assert np.array_equal(array[1:, 2::3].numpy(), expected[1:, 2::3])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "compression", "predictor"),
    [
        ("u2", None, None),
        ("u1", "lzw", None),
        ("i2", "zstd", None),
        ("f4", "zlib", None),
        ("u1", "zlib", 2),
        ("i2", "lzw", 2),
        ("u4", "lzma", 2),
        ("f2", "zlib", 3),
        ("f4", "lzw", 3),
        ("f8", "zstd", 3),
    ],
)
def test_a_tiff_reads_as_it_was_written(tmp_path, options, layout, dtype, compression, predictor):
    shape, planes = LAYOUTS[layout]
    data = image(shape, dtype)
    for name, byteorder, cut in ("tiles", "<", {"tile": (32, 32)}), ("strips", ">", {"rowsperstrip": 20}):
        codecs = {"compression": compression, "predictor": predictor, "byteorder": byteorder}
        path = write(tmp_path / f"{name}.tif", data, **codecs, **planes, **cut)
        for zarr_format in 2, 3:
            check(zd.open(by_tifffile(path, zarr_format), **options), data)
        bands_first = np.moveaxis(data, -1, 0) if layout == "interleaved" else data
        check(zd.open(by_virtual_tiff(path), **options)["0"], bands_first)


def test_kerchunks_references_to_a_tiff(tmp_path):
    data = image((70, 90), "i2")
    path = write(tmp_path / "a.tif", data, compression="lzw", predictor=2, tile=(32, 48))
    (tmp_path / "a.json").write_text(json.dumps(tiff_to_zarr(str(path))))
    check(zd.open(tmp_path / "a.json"), data)


def test_lzw_streams_that_fill_the_table_many_times(tmp_path):
    data = np.random.default_rng(0).integers(0, 4, (300, 400), "u1")
    check(zd.open(by_tifffile(write(tmp_path / "a.tif", data, compression="lzw", rowsperstrip=300), 2)), data)


def strips(folder, data, rows, **options):
    """References to strips, of which tifffile refuses a short one. So they are made from a taller image's."""
    taller = np.resize(data, (-(-len(data) // rows) * rows, *data.shape[1:]))
    path = by_tifffile(write(folder / "a.tif", taller, rowsperstrip=rows, **options), 2)
    references = json.loads(path.read_text())
    references[".zarray"] = json.dumps(json.loads(references[".zarray"]) | {"shape": data.shape})
    with tifffile.TiffFile(write(folder / "a.tif", data, rowsperstrip=rows, **options)) as file:
        ranges = zip(file.pages[0].dataoffsets, file.pages[0].databytecounts, strict=True)
    for number, extent in enumerate(ranges):
        references[f"{number}" + ".0" * (data.ndim - 1)][1:] = extent
    path.write_text(json.dumps(references))
    return path, references


@pytest.mark.parametrize(("compression", "predictor"), [(None, None), ("zlib", None), ("zstd", None), ("lzw", 3)])
def test_a_short_last_strip_is_read_and_any_other_short_chunk_is_corrupt(tmp_path, options, compression, predictor):
    data = image((25, 30, 3), "f4")
    path, references = strips(tmp_path, data, 10, compression=compression, predictor=predictor, planarconfig="contig")
    check(zd.open(path, **options), data)
    path.write_text(json.dumps(references | {"1.0.0": references["2.0.0"]}))
    with pytest.raises(zd.CorruptError, match=r"1\.0\.0"):
        zd.open(path, **options)[...]
    path.write_text(json.dumps(references | {".zarray": references[".zarray"].replace("[25,", "[26,")}))
    with pytest.raises(zd.CorruptError, match=r"2\.0\.0"):
        zd.open(path, **options)[...]


def test_damaged_lzw_is_an_error(tmp_path):
    path, references = strips(tmp_path, image((20, 30), "u2"), 10, compression="lzw")
    url, offset, size = references["0.0"]
    narrower = json.dumps(json.loads(references[".zarray"]) | {"dtype": "|u1"})
    for change, message in [
        ({"0.0": [url, offset, size // 2]}, "600 were expected"),
        ({"0.0": [url, offset + 1, size]}, "LZW stream is corrupt"),
        ({".zarray": narrower}, "holds more than the 300 bytes"),
    ]:
        path.write_text(json.dumps(references | change))
        with pytest.raises(zd.CorruptError, match=message):
            zd.open(path)[:10]


@pytest.mark.parametrize("compression", ["packbits", "lerc", "png", "jpeg2000"])
def test_another_codec_is_refused_by_name(tmp_path, compression):
    path = write(tmp_path / "a.tif", image((32, 32), "u1"), compression=compression, tile=(16, 16))
    name = "imagecodecs_" + compression.replace("2000", "2k")
    for zarr_format in 2, 3:
        with pytest.raises(zd.UnsupportedError, match=name):
            zd.open(by_tifffile(path, zarr_format))[...]
    with pytest.raises(zd.UnsupportedError, match=name):
        zd.open(by_virtual_tiff(path))["0"][...]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [5, 60]}, "but the chunks have"),
        ({"dtype": "<u1"}, "cannot be read for uint16"),
        ({"axis": -3}, 'invalid "axis"'),
        ({"dist": 0}, 'invalid "dist"'),
        ({"id": "imagecodecs_floatpred"}, "cannot be read for uint16"),
    ],
)
def test_a_predictor_that_does_not_fit_its_array_is_refused(tmp_path, change, message):
    path, references = strips(tmp_path, image((20, 30), "u2"), 10, compression="zlib", predictor=2)
    document = json.loads(references[".zarray"])
    document["filters"][0] |= change
    path.write_text(json.dumps(references | {".zarray": json.dumps(document)}))
    with pytest.raises(zd.Error, match=message):
        zd.open(path)[...]
