"""Metadata that the specification makes an error is refused with its cause, unless it can mean only one thing."""

import json

import numpy as np
import pytest
import zarr
from support import assert_same, edit_metadata, values, write

import zarrdirect as zd

DATA = values((6, 10), "i4")
LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def named(name, **configuration):
    return {"name": name, "configuration": configuration}


def shard(**changes):
    return named("sharding_indexed", **{"chunk_shape": [3, 5], "codecs": [LITTLE], "index_codecs": [LITTLE], **changes})


def changed(path, zarr_format, fields):
    """An array whose metadata has these fields in place of its own. `...` leaves one out."""

    def change(metadata):
        metadata.update(fields)
        for name in [name for name, value in fields.items() if value is ...]:
            del metadata[name]

    edit_metadata(write(path, DATA, chunks=DATA.shape, zarr_format=zarr_format, compressors=None), change)
    return path


V3_ERRORS = [
    ({"zarr_format": 4}, "zarr_format"),
    ({"node_type": "table"}, "node type"),
    ({"shape": [6, -1]}, "whole numbers"),
    ({"shape": [6]}, "does not fit"),
    ({"attributes": '{"scale_factor": 2}'}, '"attributes" must be an object'),
    ({"dimension_names": ["y"]}, "list of 2 names"),
    ({"dimension_names": ["y", 1]}, "list of 2 names"),
    ({"encryption": {"name": "rot13"}}, '"encryption" is unknown'),
    ({"encryption": {"must_understand": "false"}}, '"encryption" is unknown'),
    ({"storage_transformers": [{"name": "concat"}]}, "concat"),
    ({"storage_transformers": {"name": "concat"}}, "must be a list"),
    ({"data_type": "r16"}, '"r16" is not a number'),
    ({"data_type": ">i4"}, '">i4" is not a number'),
    ({"data_type": named("int32", endian="big")}, 'unknown option "endian"'),
    ({"data_type": named("numpy.datetime64", unit="s", scale=10)}, 'unknown option "scale"'),
    ({"data_type": {"name": "posit32", "must_understand": False}}, "posit32"),
    ({"chunk_grid": named("regular", chunk_shape=[6, 0])}, "does not fit"),
    ({"chunk_grid": named("regular", chunk_shape=[6, 10], grid_origin=[1, 1])}, "grid_origin"),
    ({"chunk_key_encoding": {"name": "hashed"}}, "hashed"),
    ({"chunk_key_encoding": {"name": "default", "separator": "."}}, '"separator" outside'),
    ({"chunk_key_encoding": {"name": "default", "configuration": "."}}, "must be an object"),
    ({"chunk_key_encoding": named("default", separator="-")}, '"separator" is "-"'),
    ({"codecs": []}, "from array to bytes"),
    ({"codecs": ["zstd"]}, "from array to bytes"),
    ({"codecs": ["zstd", LITTLE]}, "cannot follow"),
    ({"codecs": [LITTLE, LITTLE]}, "cannot follow"),
    ({"codecs": [LITTLE, named("transpose", order=[1, 0])]}, "cannot follow"),
    ({"codecs": [LITTLE, "brotli"]}, 'codec "brotli"'),
    ({"codecs": ["bytes"]}, 'no "endian"'),
    ({"codecs": [{"name": "bytes", "endian": "big"}]}, '"endian" outside'),
    ({"codecs": [named("bytes", endian="BIG")]}, '"endian" is "BIG"'),
    ({"codecs": [named("bytes", endian="little", order="F")]}, 'unknown option "order"'),
    ({"codecs": [named("transpose", order=[0, 0]), LITTLE]}, "no permutation"),
    ({"codecs": [named("transpose", order=[1, 0], inverse=True), LITTLE]}, "inverse"),
    ({"codecs": [named("reshape", shape="flat") | {"must_understand": False}, LITTLE]}, "reshape"),
    ({"codecs": [LITTLE, named("numcodecs.crc32", location="middle")]}, "middle"),
    ({"codecs": [LITTLE, named("numcodecs.shuffle", element_size=2)]}, "element_size"),
    ({"codecs": [named("numcodecs.delta", dtype="<i2"), LITTLE]}, "decodes to int16"),
    ({"codecs": [named("scale_offset", scale=0.5), LITTLE]}, "0.5 is no int32"),
    ({"codecs": [named("scale_offset", add_offset=1), LITTLE]}, "add_offset"),
    ({"codecs": [shard(chunk_shape=[4, 5])]}, "does not divide"),
    ({"codecs": [shard(chunk_shape=[0, 5])]}, "does not divide"),
    ({"codecs": [shard(), "crc32c"], "fill_value": None}, '"fill_value" is null'),
    ({"codecs": [shard(codecs=[])]}, "from array to bytes"),
    ({"codecs": [shard(index_location="middle")]}, "middle"),
    ({"codecs": [shard(index_at="start")]}, "index_at"),
    ({"codecs": [shard(index_at="start"), "crc32c"]}, "index_at"),
    ({"codecs": [shard() | {"index_location": "start"}]}, '"index_location" outside'),
    ({"codecs": [shard(index_codecs=["bytes"])]}, 'no "endian"'),
    ({"codecs": [shard(index_codecs=[LITTLE, named("gzip", level=1)])]}, "fixed size"),
]

V2_ERRORS = [
    ({"zarr_format": 3}, "zarr_format"),
    ({"chunks": [6]}, "does not fit"),
    ({"dtype": "<i3"}, "<i3"),
    *(({"dtype": name}, "no byte order") for name in ("i4", "|i4", "=f4", "int32", "M8[s]")),
    ({"order": "K"}, '"K"'),
    ({"order": ...}, '"order" is missing'),
    ({"compressor": ...}, '"compressor" is missing'),
    ({"compressor": "zlib"}, "has no id"),
    ({"compressor": {"id": "szip", "mask": 32, "pixels-per-block": 8}}, 'codec "szip"'),
    ({"compressor": {"id": "brotli", "must_understand": False}}, 'codec "brotli"'),
    ({"dimension_separator": "_"}, '"separator" is "_"'),
    ({"filters": {"id": "delta", "dtype": "<i4"}}, "must be a list"),
    ({"filters": [{"id": "delta"}]}, '"dtype" is missing'),
    ({"filters": [{"id": "delta", "dtype": "<i4", "as_type": "<f4"}]}, "as_type"),
    ({"filters": [{"id": "shuffle", "elementsize": -4}]}, "elementsize"),
    ({"filters": [{"id": "astype", "encode_dtype": "<M8[s]", "decode_dtype": "<M8[ns]"}]}, r"from datetime64\[s\]"),
]


@pytest.mark.parametrize(
    ("zarr_format", "fields", "cause"), [(3, *row) for row in V3_ERRORS] + [(2, *row) for row in V2_ERRORS]
)
def test_metadata_that_cannot_be_followed_is_refused_with_its_cause(zarr_format, fields, cause, tmp_path):
    with pytest.raises(zd.Error, match=cause) as raised:
        zd.open(changed(tmp_path, zarr_format, fields))
    assert raised.value.store == str(tmp_path)


@pytest.mark.parametrize(
    ("zarr_format", "fields"),
    [
        (3, {"attributes": [], "dimension_names": None, "storage_transformers": None}),
        (3, {"notes": {"must_understand": False}, "storage_transformers": [{"name": "log", "must_understand": False}]}),
        (3, {"codecs": [LITTLE, {"name": "statistics", "must_understand": False}]}),
        (3, {"data_type": {"name": "int32"}, "chunk_key_encoding": {"name": "default", "configuration": []}}),
        (3, {"codecs": [named("numcodecs.astype", id="astype", encode_dtype="<i4"), LITTLE]}),
        (2, {"filters": ..., "dimension_separator": None, "node_type": "array", "shape": [6.0, 10.0]}),
    ],
)
def test_harmless_deviations_read(zarr_format, fields, tmp_path):
    assert_same(zd.open(changed(tmp_path, zarr_format, fields), device="cpu").read().numpy(), DATA)


@pytest.mark.parametrize(
    ("dtype", "declared", "expected"),
    [
        ("float32", "+Infinity", np.float32("inf")),
        ("float64", "-inf", np.float64("-inf")),
        ("complex64", ["nan", "1.5"], np.complex64(complex("nan+1.5j"))),
        ("uint64", "18446744073709551615", np.uint64(2**64 - 1)),
        ("int4", -8, np.int8(-8)),
        ("float8_e5m2", 0.3, np.float32(0.3125)),
        ("float8_e5m2", 1.125, np.float32(1)),
        ("float8_e4m3fn", "NaN", np.float32("nan")),
        ("complex_float16", [0.1, 0], np.complex64(np.float16(0.1))),
        *(("int32", wrong, None) for wrong in (2**40, 0.5, "NaN", "", [0], "0x00000001")),
        *(("uint64", wrong, None) for wrong in (-1, 2**64, 1e30)),
        *(("int64", wrong, None) for wrong in (2**63, -(2**63) - 1, -1e30)),
        *(("float32", wrong, None) for wrong in ("0x3f80", "none", [1, 2])),
        ("bool", 2, None),
        ("complex64", [1], None),
        ("int4", 8, None),
        ("float4_e2m1fn", "NaN", None),
        ("float8_e4m3fn", 1000, None),
    ],
    ids=str,
)
def test_a_fill_value_is_one_of_its_type_or_is_refused(dtype, declared, expected, tmp_path):
    (changed(tmp_path, 3, {"data_type": dtype, "fill_value": declared}) / "c/0/0").unlink()
    if expected is None:
        with pytest.raises(zd.Error, match=f"fill value .* is no {dtype}"):
            zd.open(tmp_path)
    else:
        assert_same(zd.open(tmp_path, device="cpu")[0, 0].numpy(), expected)


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (4,)}], ids=["v2", "v3", "sharded"])
@pytest.mark.parametrize("is_null", [True, False], ids=["null", "missing"])
def test_without_a_fill_value_an_absent_chunk_is_zero_only_in_v2(layout, is_null, tmp_path, options):
    zarr.create_array(tmp_path, shape=(4,), chunks=(2,), dtype="f4", fill_value=np.nan, **layout)[:2] = [1, 2]
    edit_metadata(tmp_path, lambda m: m.update(fill_value=None) if is_null else m.pop("fill_value"))
    array = zd.open(tmp_path, **options)
    assert array[:2].numpy().tolist() == [1, 2]
    if "zarr_format" in layout:
        assert array[:].numpy().tolist() == [1, 2, 0, 0]
    else:
        with pytest.raises(ValueError, match=r'absent.*"fill_value" is null or missing'):
            array[:]


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("group", ["", "inner"])
def test_a_group_with_an_unknown_field_is_read_only_if_that_is_optional(group, consolidated, tmp_path):
    zarr.create_group(tmp_path).create_group("inner").create_array("v", data=DATA)
    if consolidated:
        zarr.consolidate_metadata(tmp_path)
    edit_metadata(tmp_path / group, lambda metadata: metadata.update(remap={"must_understand": False}))
    assert zd.open(tmp_path)["inner"]["v"].shape == DATA.shape
    edit_metadata(tmp_path / group, lambda metadata: metadata.update(remap={"to": "elsewhere"}))
    with pytest.raises(zd.Error, match='"remap" is unknown'):
        zd.open(tmp_path)["inner"]["v"]


@pytest.mark.parametrize(("zarr_format", "key", "other"), [(2, "order", "F"), (3, "endian", "big")])
def test_a_field_that_is_given_twice_must_agree_unless_it_is_an_attribute(zarr_format, key, other, tmp_path):
    def repeat(key, value):
        for file in tmp_path.glob("*za*"):
            file.write_text(file.read_text().replace(f'"{key}"', f'"{key}": {json.dumps(value)}, "{key}"'))

    write(tmp_path, DATA, zarr_format=zarr_format, attributes={"title": "last"})
    repeat("title", "first")
    repeat("shape", DATA.shape)
    assert zd.open(tmp_path).attrs == {"title": "last"}
    repeat(key, other)
    with pytest.raises(zd.Error, match=f'"{key}" is given twice'):
        zd.open(tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_half_a_surrogate_pair_in_an_attribute_is_replaced(zarr_format, tmp_path):
    write(tmp_path, DATA, zarr_format=zarr_format, attributes={"source": "caf\udce9 \U0001f600", "x": np.inf})
    assert zd.open(tmp_path).attrs == {"source": "caf\ufffd \U0001f600", "x": np.inf}
