"""Filters and checksums, against numcodecs, zarr-python and their specifications."""

import itertools
import json
import zlib

import numcodecs
import numpy as np
import pytest
import zarr
from support import assert_same, edit_metadata, values, write
from zarr.codecs import BytesCodec, ShardingCodec
from zarr.codecs import numcodecs as wrapped

import zarrdirect as zd

REALS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


@pytest.fixture
def read(options):
    return lambda path, **more: zd.open(path, **options, **more).read().numpy()


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def one_chunk(path, stored, length, dtype, **fields):
    """Writes an array by hand: v3 if there are `codecs`, and otherwise v2 with the fields that netCDF-C writes."""
    if "codecs" in fields:
        grid = codec("regular", chunk_shape=[length])
        document = {"zarr_format": 3, "node_type": "array", "data_type": np.dtype(dtype).name, "chunk_grid": grid}
        document["chunk_key_encoding"] = {"name": "v2"}
    else:
        document = {"zarr_format": 2, "dtype": np.dtype(dtype).str, "chunks": [length], "order": "C"}
        document |= {"compressor": None, "filters": None}
    path.mkdir(exist_ok=True)
    name = "zarr.json" if "codecs" in fields else ".zarray"
    (path / name).write_text(json.dumps({**document, "shape": [length], "fill_value": 0, **fields}))
    (path / "0").write_bytes(bytes(stored))
    return path


def number_filters(rng):
    """Each filter with every pair of types, in random byte orders. Each comes with its encoded and decoded type."""
    for pair in itertools.product(REALS, REALS):
        encoded, decoded = (np.dtype(rng.choice(["<", ">"]) + name) for name in pair)
        scaling = [(3, 7), (0.1, 0.3), (1.5, 1000.0)][rng.integers(3)]
        yield numcodecs.AsType(encoded, decoded), encoded, decoded
        yield numcodecs.Delta(decoded, encoded), encoded, decoded
        yield numcodecs.FixedScaleOffset(*scaling, decoded, encoded), encoded, decoded
        if encoded.kind == decoded.kind == "f":
            yield numcodecs.Quantize(2, decoded, encoded), encoded, decoded
    for pair in [("c8", "c16"), ("c16", "c8"), ("f8", "c8"), ("i1", "?"), ("?", "i2"), ("?", "?")]:
        encoded, decoded = map(np.dtype, pair)
        yield numcodecs.AsType(encoded, decoded), encoded, decoded
        yield numcodecs.Delta(decoded, encoded), encoded, decoded


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_filters_between_any_types_decode_as_numcodecs_does(zarr_format, tmp_path, read):
    rng = np.random.default_rng(zarr_format)
    for numcodec, encoded, decoded in number_filters(rng):
        length = int(rng.choice([1, 7, 33] if decoded.kind in "iu" else [1, 7, 1025]))
        # A float that an integer cannot hold has no defined cast, so numbers are large only where none can arise.
        stays_integer = np.result_type(encoded, decoded).kind in "iu" and numcodec.codec_id != "fixedscaleoffset"
        is_large = encoded.kind in "iu" and (stays_integer or decoded.name in ("float32", "float64"))
        stored = (rng.random(length) * (np.iinfo(encoded).max if is_large else 3.5)).astype(encoded)
        # NumPy casts the uninitialised output of `Delta` too, and warns if that happens to hold a NaN.
        with np.errstate(invalid="ignore"):
            expected = numcodec.decode(stored)
        configuration = numcodec.get_config()
        if zarr_format == 2:
            fields = {"filters": [configuration]}
        else:
            # The byte order of the filter's own types is not the stored one.
            endian = str(rng.choice(["little", "big"]))
            stored = stored.astype(encoded.newbyteorder(endian))
            filter_ = codec(f"numcodecs.{configuration.pop('id')}", **configuration)
            fields = {"codecs": [filter_, codec("bytes", endian=endian)]}
        got = read(one_chunk(tmp_path, stored.tobytes(), length, decoded, **fields))
        assert got.tobytes() == expected.astype(got.dtype).tobytes(), numcodec


@pytest.mark.parametrize("endian", ["little", "big"])
@pytest.mark.parametrize(("dtype", "astype"), [("<i4", ">i2"), ("|u1", ">i2"), ("|u1", "<i2")])
def test_zarr_pythons_v3_filters_read_in_any_byte_order(dtype, astype, endian, tmp_path, read):
    data = np.arange(1, 8, dtype=dtype)
    filters = [wrapped.Delta(dtype=dtype, astype=astype)]
    assert_same(read(write(tmp_path, data, filters=filters, serializer=BytesCodec(endian=endian))), data)


@pytest.mark.parametrize("shape", [(1,), (8,), (3, 7)])
def test_packed_bits_read_in_v3(shape, tmp_path, read):
    data = values(shape, "?")
    assert_same(read(write(tmp_path, data, filters=[wrapped.PackBits()])), data)


@pytest.mark.parametrize(
    "filter_",
    [
        wrapped.AsType(encode_dtype="f4", decode_dtype="f8"),
        wrapped.Quantize(digits=2, dtype="f8"),
        wrapped.FixedScaleOffset(offset=0, scale=1, dtype="f8", astype="i2"),
        wrapped.FixedScaleOffset(offset=-5, scale=0.5, dtype="f8", astype="i2"),
        wrapped.Delta(dtype="f8"),
    ],
    ids=["astype", "quantize", "unscaled", "scaled", "delta"],
)
def test_inner_chunks_that_zarr_python_leaves_out_behind_a_filter_read(filter_, tmp_path, read):
    # Each filter encodes one of the pairs as the fill value.
    data = np.array([1.0, 3, 7, 7, 9, 9, 16, 23] if isinstance(filter_, wrapped.Delta) else [1.0, 3, 7, 7, 9, 9])
    layout = {"filters": [filter_], "serializer": ShardingCodec(chunk_shape=(2,)), "compressors": None}
    write(tmp_path, data, chunks=data.shape, fill_value=7, **layout)
    assert b"\xff" * 16 in (tmp_path / "c/0").read_bytes()
    assert_same(read(tmp_path), data)


def test_pcodec_may_hold_rounded_floats_as_integers(tmp_path, read):
    # What numcodecs' `PCodec` makes of the output of its `BitRound(3)`.
    stored = bytes.fromhex("70636f210300c10401030200000032000800000808000000f017000000041800060000")
    one_chunk(tmp_path, stored, 3, "f4", filters=[{"id": "bitround", "keepbits": 3}], compressor={"id": "pcodec"})
    assert_same(read(tmp_path), np.float32([1, 2.5, -3]))


CHECKSUMS = [
    numcodecs.Fletcher32(),
    *(kind(end) for kind in (numcodecs.CRC32, numcodecs.CRC32C, numcodecs.Adler32) for end in ("start", "end")),
]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("checksum", CHECKSUMS, ids=lambda checksum: "-".join(checksum.get_config().values()))
def test_a_checksum_covers_every_byte_of_any_length(checksum, zarr_format, tmp_path, read):
    configuration = checksum.get_config()
    fields = {"compressor": checksum.get_config()}
    if zarr_format == 3:
        fields = {"codecs": ["bytes", codec(f"numcodecs.{configuration.pop('id')}", **configuration)]}
    noise = np.random.default_rng(0).bytes
    # Sums of zeros and of ones are the corners of ones' complement.
    for data in bytes(3), b"\xff" * 2, b"\xff" * 1441, noise(1), noise(720), noise(721), noise((1 << 20) + 3):
        stored = bytes(checksum.encode(data))
        assert read(one_chunk(tmp_path, stored, len(data), "u1", **fields)).tobytes() == data
        for place in 0, -5, -1:
            damaged = bytearray(stored)
            damaged[place] ^= 0x10
            with pytest.raises(zd.Error, match="checksum"):
                read(one_chunk(tmp_path, damaged, len(data), "u1", **fields))


def hdf5_shuffle(data, size):
    whole = len(data) - len(data) % size
    return b"".join(data[byte:whole:size] for byte in range(size)) + data[whole:]


@pytest.mark.parametrize("spell", [int, str])
@pytest.mark.parametrize("dtype", ["<u1", ">i2", "<f4", "<f8"])
def test_netcdfs_filters_read_in_any_order(dtype, spell, tmp_path, read):
    data = values(41, dtype)
    shuffle = lambda stored: hdf5_shuffle(stored, data.itemsize)  # noqa: E731
    shuffles = [({"id": "shuffle", "elementsize": spell(size)}, shuffle) for size in (0, data.itemsize)]
    fletcher = ({"id": "fletcher32"}, lambda stored: bytes(numcodecs.Fletcher32().encode(stored)))
    blosc = {"id": "blosc", "clevel": spell(4), "blocksize": spell(0), "cname": "lz4", "shuffle": spell(1)}
    compressors = [
        ({"id": "zlib", "level": spell(4)}, zlib.compress),
        ({"id": "bz2", "level": spell(4)}, numcodecs.BZ2().encode),
        ({"id": "zstd", "level": spell(4)}, numcodecs.Zstd().encode),
        (blosc, numcodecs.Blosc().encode),
    ]
    chains = [
        *itertools.product(shuffles, compressors),
        *itertools.permutations([shuffles[0], fletcher, compressors[0]]),
    ]
    for chain in chains:
        stored = data.tobytes()
        for _, encode in chain:
            stored = encode(stored)
        *filters, compressor = (configuration for configuration, _ in chain)
        assert_same(read(one_chunk(tmp_path, stored, 41, dtype, filters=filters, compressor=compressor)), data)


def test_a_shuffle_of_size_zero_is_refused_where_it_may_be_numcodecs_own(tmp_path, read):
    data = values(9, "i4")
    assert_same(read(write(tmp_path / "v3", data, compressors=wrapped.Shuffle(elementsize=0))), data)
    path = write(tmp_path / "v2", data, zarr_format=2, filters=[numcodecs.Shuffle(0)], compressors=None)
    with pytest.raises(zd.Error, match='"elementsize" is 0, which is ambiguous'):
        read(path)
    # As when zarr-python has rewritten the metadata of an NCZarr store.
    (path / "0").write_bytes(hdf5_shuffle(data.tobytes(), 4))
    zarr.open_array(path).attrs["_nczarr_array"] = {"storage": "chunked"}
    assert_same(read(path), data)


def test_a_v3_shuffle_without_a_size_has_that_of_the_type(tmp_path, read):
    data = values(9, "i2")
    write(tmp_path, data, compressors=wrapped.Shuffle())
    edit_metadata(tmp_path, lambda metadata: metadata["codecs"][-1].update(configuration={}))
    assert_same(read(tmp_path), data)


def cast_value(data_type, decode=(), **options):
    scalars = {"decode": list(decode), "encode": [pair[::-1] for pair in decode]}
    return codec("cast_value", data_type=data_type, scalar_map=scalars, **options)


PACKING = [codec("scale_offset", offset=10, scale=4), cast_value("uint8", [[255, "NaN"]])]


@pytest.mark.parametrize(
    ("dtype", "codecs", "stored", "expected"),
    [
        ("f4", [codec("scale_offset", offset=0.1, scale=0.3)], np.float32([1, 7]), np.float32([1, 7]) / 0.3 + 0.1),
        ("f2", [codec("scale_offset", scale="0x4200")], np.float16([1, 7]), np.float16([1, 7]) / 3),
        ("f8", ["scale_offset"], np.float64([1, np.nan]), [1, np.nan]),
        ("i2", [codec("scale_offset", offset=5, scale=-3)], np.int16([-9, 6]), [8, 3]),
        ("u8", [codec("scale_offset", offset=2**64 - 2)], np.uint64([0, 1]), [2**64 - 2, 2**64 - 1]),
        ("i2", [codec("scale_offset", scale=2)], np.int16([3]), "cannot make a int16 of 3"),
        ("u1", [codec("scale_offset", offset=200)], np.uint8([56]), "cannot make a uint8 of 56"),
        ("f4", [codec("scale_offset", scale=0)], np.float32([1]), "scale is 0"),
        ("f4", PACKING, np.uint8([0, 6, 255]), [10, 11.5, np.nan]),
        ("i2", [cast_value("float32", [["NaN", -1]])], np.float32([2.5, 3.5, np.nan]), [2, 4, -1]),
        ("i2", [cast_value("float32", rounding="nearest-away")], np.float32([2.5, -2.5]), [3, -3]),
        ("i2", [cast_value("float32", rounding="towards-zero")], np.float32([2.7, -2.7]), [2, -2]),
        ("i2", [cast_value("float32", rounding="towards-positive")], np.float32([2.2, -2.7]), [3, -2]),
        ("i2", [cast_value("float32", rounding="towards-negative")], np.float32([2.7, -2.2]), [2, -3]),
        ("i2", [cast_value("float16", out_of_range="clamp")], np.float16([32768, -np.inf]), [32767, -32768]),
        ("i1", [cast_value("uint8", out_of_range="wrap")], np.uint8([255, 3]), [-1, 3]),
        ("i8", [cast_value("uint64", [[2**64 - 1, -1]])], np.uint64([2**64 - 1, 2**62 + 1]), [-1, 2**62 + 1]),
        ("f4", [cast_value("int32")], np.int32([2**31 - 1]), [2.0**31]),
        ("f4", [cast_value("int32", rounding="towards-zero")], np.int32([2**31 - 1]), "cannot make a float32"),
        ("i1", [cast_value("uint8")], np.uint8([255]), "cannot make a int8 of 255"),
        ("i1", [cast_value("float32", out_of_range="clamp")], np.float32([np.nan]), "cannot make a int8 of NaN"),
        ("f4", [cast_value("uint8", [[256, 0]])], np.uint8([1]), "256 is no uint8"),
        ("f4", [cast_value("uint8", rounding="up")], np.uint8([1]), '"rounding" is "up"'),
    ],
)
def test_scale_offset_and_cast_value_give_exact_values_or_fail(dtype, codecs, stored, expected, tmp_path, read):
    one_chunk(tmp_path, stored.tobytes(), len(stored), dtype, codecs=[*codecs, LITTLE])
    if isinstance(expected, str):
        with pytest.raises(zd.Error, match=expected):
            read(tmp_path)
    else:
        assert_same(read(tmp_path), np.array(expected, dtype))


@pytest.mark.parametrize("fill", [12.5, "NaN"])
def test_an_absent_inner_chunk_behind_a_packing_is_the_fill_value(fill, tmp_path, read):
    shard = codec("sharding_indexed", chunk_shape=[1], codecs=["bytes"], index_codecs=[LITTLE])
    stored = b"\4" + np.array([0, 1, -1, -1], "<i8").tobytes()
    one_chunk(tmp_path, stored, 2, "f4", codecs=[*PACKING, shard], fill_value=fill)
    assert_same(read(tmp_path), np.float32([11, fill]))
