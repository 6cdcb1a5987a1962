"""Corners of the Zarr format, and of what writers really do."""

import gzip
import itertools
import shutil
import zipfile

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore as ts
import zarr
from support import assert_same, edit_metadata, values, write
from zarr.codecs import BytesCodec, ShardingCodec, TransposeCodec, ZstdCodec
from zarr.codecs import numcodecs as wrapped

import zarrdirect as zd

DATA = values((6, 10), "i4")


@pytest.fixture
def read(options):
    return lambda path, **more: zd.open(path, **options, **more).read().numpy()


@pytest.mark.parametrize(("name", "separator"), list(itertools.product(["default", "v2"], [None, ".", "/"])))
def test_every_key_encoding_finds_its_chunks(name, separator, tmp_path, read):
    usual = "/" if name == "default" else "."
    write(tmp_path, DATA, chunks=(2, 4), chunk_key_encoding={"name": name, "separator": separator or usual})
    if separator is None:
        edit_metadata(tmp_path, lambda metadata: metadata.update(chunk_key_encoding={"name": name}))
    assert_same(read(tmp_path), DATA)


def test_v2_chunks_in_folders_are_found_with_no_separator_declared(tmp_path, read):
    write(tmp_path, DATA, chunks=(2, 4), zarr_format=2, chunk_key_encoding={"name": "v2", "separator": "/"})
    edit_metadata(tmp_path, lambda metadata: metadata.pop("dimension_separator"))
    assert_same(read(tmp_path), DATA)


@pytest.mark.parametrize(("location", "checksum"), list(itertools.product(["start", "end"], [False, True])))
def test_a_shard_index_may_be_at_either_end_and_have_empty_entries(location, checksum, tmp_path, read):
    index = [{"name": "bytes", "configuration": {"endian": "little"}}] + [{"name": "crc32c"}] * checksum
    data = DATA.copy()
    data[2:4, :5] = 7
    shard = ShardingCodec(chunk_shape=(2, 5), index_codecs=index, index_location=location)
    write(tmp_path, data, chunks=data.shape, serializer=shard, compressors=None, fill_value=7)
    assert_same(read(tmp_path), data)
    with pytest.raises(FileNotFoundError, match="c/0/0: inner chunk 2: the chunk is absent"):
        read(tmp_path, missing="error")


@pytest.mark.parametrize("shards", [None, (3, 3, 3)])
def test_a_transpose_is_inverted(shards, tmp_path, read):
    data = np.arange(27).reshape(3, 3, 3)
    assert_same(
        read(write(tmp_path, data, chunks=(3, 3, 3), shards=shards, filters=[TransposeCodec(order=[1, 2, 0])])), data
    )


def test_big_endian_data_and_its_fill_value_come_in_native_order(tmp_path, read):
    data = np.array([1, 256, 258], "u2")
    write(
        tmp_path,
        data,
        chunks=(1,),
        shards=(3,),
        serializer=BytesCodec(endian="big"),
        compressors=ZstdCodec(),
        fill_value=1,
    )
    assert_same(read(tmp_path), data)
    assert zd.open(tmp_path).read(dtype="f4").numpy().tolist() == [1, 256, 258]


def sizeless_zstd(data):
    """A frame of one raw block, with a window size where a content size would be."""
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


@pytest.mark.parametrize(
    ("codec", "encode"),
    [
        (numcodecs.Zstd(), sizeless_zstd),
        (numcodecs.Zstd(), lambda data: numcodecs.Zstd().encode(data[:99]) + numcodecs.Zstd().encode(data[99:])),
        (numcodecs.GZip(), lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:])),
    ],
    ids=["sizeless zstd", "two zstd frames", "two gzip members"],
)
def test_a_chunk_is_sized_by_the_metadata(codec, encode, tmp_path, read):
    write(tmp_path, DATA, chunks=DATA.shape, zarr_format=2, compressors=codec)
    (tmp_path / "0.0").write_bytes(encode(DATA.tobytes()))
    assert_same(read(tmp_path), DATA)


@pytest.mark.parametrize(
    ("codec", "extra"),
    [(numcodecs.Zstd(), {"checksum": True}), (numcodecs.Blosc(), {"typesize": 4, "level": 6}), (numcodecs.LZ4(), {})],
    ids=str,
)
def test_extra_keys_in_a_codec_do_no_harm_and_blosc_lz4_is_not_lz4(codec, extra, tmp_path, read):
    write(tmp_path, np.tile(DATA, 9), zarr_format=2, compressors=codec)
    edit_metadata(tmp_path, lambda metadata: metadata["compressor"].update(extra))
    assert_same(read(tmp_path), np.tile(DATA, 9))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("dtype", "declared", "expected"),
    [
        ("f4", float("nan"), np.nan),
        ("f8", float("-inf"), -np.inf),
        ("f2", "Infinity", np.inf),
        ("f4", "0x3f800001", 1 + 2**-23),
        ("i2", -3.0, -3),
        ("u8", 2**64 - 1, 2**64 - 1),
        ("?", 1, True),
        ("c8", [1, "NaN"], complex(1, np.nan)),
        ("c16", 0, 0),
        ("M8[s]", "NaT", "NaT"),
    ],
)
def test_odd_fill_values_read(zarr_format, dtype, declared, expected, tmp_path, read):
    zarr.create_array(tmp_path, shape=(3,), dtype=dtype, zarr_format=zarr_format)
    edit_metadata(tmp_path, lambda m: m.update(fill_value=declared))
    assert_same(read(tmp_path), np.full(3, expected, dtype))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
@pytest.mark.parametrize("dtype", ["f8", "m8[us]", "M8[D]"])
def test_scalar_empty_and_time_arrays_read(zarr_format, shape, dtype, tmp_path, read):
    data = values(shape, dtype)
    assert_same(read(write(tmp_path, data, zarr_format=zarr_format)), data)


@pytest.mark.parametrize(
    ("dtype", "filters"),
    [
        ("i4", [numcodecs.Delta("<i4", astype="<i2")]),
        (">i4", [numcodecs.Delta(">i4"), numcodecs.Shuffle(4)]),
        ("f4", [numcodecs.Delta("<f4")]),
        ("f8", [numcodecs.FixedScaleOffset(3, 7, "<f8", astype="<i2"), numcodecs.Delta("<i2")]),
        ("f4", [numcodecs.FixedScaleOffset(0.1, 0.3, "<f4")]),
        ("f8", [numcodecs.Quantize(1, "<f8", astype="<f2")]),
        ("f8", [numcodecs.AsType(">f4", "<f8")]),
        ("f4", [numcodecs.BitRound(3)]),
        ("?", [numcodecs.PackBits()]),
        *(("i2", [codec]) for codec in (numcodecs.CRC32(), numcodecs.Adler32(), numcodecs.Fletcher32())),
        *(("i2", [codec]) for codec in (numcodecs.LZMA(), numcodecs.LZMA(format=2), numcodecs.Blosc())),
    ],
    ids=str,
)
def test_v2_filters_read_as_numcodecs_decodes_them(dtype, filters, tmp_path, read):
    write(tmp_path, values((9, 11), dtype), chunks=(5, 7), zarr_format=2, filters=filters)
    assert_same(read(tmp_path), zarr.open_array(tmp_path)[...])


@pytest.mark.parametrize(
    "layout",
    [
        {"filters": [wrapped.Delta(dtype="float32")]},
        {
            "filters": [wrapped.FixedScaleOffset(offset=3, scale=7, astype="int16")],
        },
        {"filters": [wrapped.Quantize(digits=1), TransposeCodec(order=[1, 0])]},
        {"serializer": ShardingCodec(chunk_shape=(5, 1)), "compressors": ZstdCodec()},
    ],
    ids=["delta", "scaled", "transposed late", "compressed shard"],
)
def test_v3_chains_without_a_fast_path_read(layout, tmp_path, read):
    write(tmp_path, values((9, 11)), chunks=(5, 7), **layout)
    assert_same(read(tmp_path), zarr.open_array(tmp_path)[...])


def test_chunks_of_uneven_sizes_read(tmp_path, options):
    write(tmp_path, DATA, compressors=None)
    grid = {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": [[1, 5], [[3, 2], 4]]}}
    edit_metadata(tmp_path, lambda metadata: metadata.update(chunk_grid=grid))
    for (i, rows), (j, columns) in itertools.product(enumerate(np.s_[:1, 1:]), enumerate(np.s_[:3, 3:6, 6:])):
        (tmp_path / f"c/{i}").mkdir(exist_ok=True)
        (tmp_path / f"c/{i}/{j}").write_bytes(DATA[rows, columns].tobytes())
    assert_same(zd.open(tmp_path, **options)[::-1, 2:9].numpy(), DATA[::-1, 2:9])


@pytest.mark.parametrize(
    "name",
    ["int2", "int4", "uint2", "uint4", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"]
    + [f"float8_e{bits}" for bits in ("3m4", "4m3", "4m3fn", "4m3fnuz", "4m3b11fnuz", "5m2", "5m2fnuz", "8m0fnu")],
)
def test_narrow_types_read_as_the_wider_type_that_holds_them(name, tmp_path, read):
    stored = np.arange(2 ** int(name.lstrip("floatuin")[0]), dtype="u1")
    write(tmp_path, stored, compressors=None)
    edit_metadata(tmp_path, lambda metadata: metadata.update(data_type=name))
    wide = {"f": "f4", "i": "i1", "u": "u1"}[name[0]]
    assert_same(read(tmp_path), stored.view(getattr(ml_dtypes, name)).astype(wide))


def test_tensorstores_v2_bfloat16_reads(tmp_path, read):
    data = values((5, 6), ml_dtypes.bfloat16)
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/"}
    ts.open(spec, create=True, shape=data.shape, dtype=ts.bfloat16).result()[...] = data
    assert_same(read(tmp_path), data)


@pytest.fixture(params=[2, 3])
def group(request, tmp_path):
    root = zarr.create_group(tmp_path / "group.zarr", zarr_format=request.param, attributes={"x": float("inf")})
    root.create_array("a10", data=DATA, chunks=(4, 4))
    root.create_array("a9", shape=(2,), dtype=str)
    root.create_group("inner").create_array("b", data=DATA.T)
    return tmp_path / "group.zarr"


def check_group(dataset):
    assert (list(dataset), len(dataset), dataset.attrs) == (["a9", "a10", "inner"], 3, {"x": float("inf")})
    assert ("a9" in dataset, "inner/b" in dataset, "c" in dataset) == (True, True, False)
    assert_same(dataset["a10"].read().numpy(), DATA)
    assert_same(dataset["inner"]["b"].read().numpy(), DATA.T)
    with pytest.raises(zd.Error, match=r'data type "(\|O|string)" is not a number'):
        dataset["a9"]


def test_a_group_opens_though_it_holds_strings(group, options):
    check_group(zd.open(group, **options))


def test_consolidated_metadata_stands_in_for_missing_documents_but_not_for_newer_ones(group):
    zarr.consolidate_metadata(group)
    for name in (".zarray", ".zgroup", "zarr.json"):
        for document in group.glob(f"inner/**/{name}"):
            document.unlink()
    check_group(zd.open(group))
    zarr.open_array(group / "a10").resize((3, 10))
    assert zd.open(group)["a10"].shape == (3, 10)


@pytest.mark.parametrize(
    ("method", "wrapped"), list(itertools.product([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED], [False, True]))
)
def test_a_zip_archive_reads_as_its_folder_does(group, method, wrapped, options):
    path = group.with_name("group.zarr.zip")
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in group.rglob("*"):
            archive.write(file, file.relative_to(group.parent if wrapped else group))
    shutil.rmtree(group)
    check_group(zd.open(path, **options))
    assert_same(zd.open(path / "inner/b").read().numpy(), DATA.T)
