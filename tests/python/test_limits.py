"""What a store claims is never trusted. Each refusal is tried in a process that has little memory to spare."""

import copy
import json
import lzma
import struct
import zipfile
import zlib

import numcodecs
import numpy as np
import pytest
from support import run_python

import zarrdirect as zd

BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
ZEROS = bytes(4096)


def regular(*chunks):
    return {"name": "regular", "configuration": {"chunk_shape": list(chunks)}}


def runs(*axes):
    return {"name": "rectilinear", "configuration": {"kind": "inline", "chunk_shapes": list(axes)}}


def shard(chunks, *codecs):
    configuration = {"chunk_shape": chunks, "codecs": list(codecs), "index_codecs": [BYTES]}
    return {"name": "sharding_indexed", "configuration": configuration}


def nested(wrap, inner, depth):
    return inner if depth == 0 else wrap(nested(wrap, inner, depth - 1))


def v3(chunk=None, **fields):
    """The files of an array of 1024 `int32` in one chunk, but for `fields`."""
    document = {"zarr_format": 3, "node_type": "array", "shape": [1024], "data_type": "int32", "fill_value": 0}
    document |= {"chunk_grid": regular(1024), "chunk_key_encoding": {"name": "v2"}, "codecs": [BYTES], **fields}
    return {"zarr.json": json.dumps(document).encode(), "0": chunk}


def v2(chunk, compressor=None, filters=None):
    document = {"zarr_format": 2, "shape": [1024], "chunks": [1024], "dtype": "<i4", "fill_value": 0, "order": "C"}
    return {".zarray": json.dumps({**document, "compressor": compressor, "filters": filters}).encode(), "0": chunk}


def store(folder, files):
    """Writes files. A number stands for a sparse file of that size."""
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        if content is not None:
            with open(folder / name, "wb") as file:
                file.truncate(content) if isinstance(content, int) else file.write(content)
    return folder


def refusals(paths):
    """The message of the error that reading each store gives."""
    code = """
        import sys, numpy, zarrdirect as zd
        from confine import cap_memory

        cap_memory(200 << 20)
        for path in sys.argv[1:]:
            try:
                print("read", zd.open(path, device="cpu", threads=1).read())
            except zd.Error as error:
                print(error)
    """
    return run_python(code, *paths).splitlines()


def assert_refused(tmp_path, cases):
    paths = [store(tmp_path / str(number), files) for number, (files, _) in enumerate(cases)]
    for path, (_, cause), message in zip(paths, cases, refusals(paths), strict=True):
        assert cause in message and str(path) in message


def test_metadata_past_a_limit_is_refused(tmp_path):
    assert_refused(
        tmp_path,
        [
            ({"zarr.json": 1 << 40}, "limit of 256 MiB"),
            ({"zarr.json": b'{"a":[' + b"0," * (1 << 24) + b"0]}"}, "limit of 16777216 values"),
            ({"zarr.json": b'{"a":' + b"[" * 1_000_000}, "limit of 127 levels"),
            (v3(shape=[1] * 33, chunk_grid=regular(*[1] * 33)), "the limit is 32"),
            (v3(codecs=[BYTES] + [{"name": "crc32c"}] * 32), "the limit is 32"),
            (v3(codecs=[nested(lambda inner: shard([1024], inner), BYTES, 9)]), "limit of 8 levels"),
            (v3(codecs=[nested(lambda inner: shard([1024], inner, "crc32c"), BYTES, 9)]), "limit of 8 levels"),
            (v3(chunk_grid=regular((1 << 30) + 1)), "limit of 4 GiB"),
            (v3(shape=[1, 1], chunk_grid=regular(1 << 62, 1 << 62)), "limit of 4 GiB"),
            (v3(chunk_grid=regular(1 << 25), codecs=[shard([1], BYTES)]), "the limit is 16777216"),
            (v3(shape=[1 << 40], chunk_grid=runs([[1, 1 << 40]])), "limit of 4194304 uneven chunks"),
            (v3(shape=[1 << 62] * 2, chunk_grid=regular(1, 1)), "more than 2^64 chunks"),
            (
                v3(codecs=[codec("cast_value", data_type="int8", scalar_map={"decode": [[0, 0]] * 1025})]),
                "1024 entries",
            ),
            (v3(shape=[1 << 63]), "no index can reach"),
        ],
    )


def xz_with_dictionary(code):
    """The codes 32, 33 and 39 stand for 256 MiB, 384 MiB and 3 GiB."""
    stream = bytearray(lzma.compress(ZEROS, preset=0))
    stream[16] = code
    stream[20:24] = struct.pack("<I", zlib.crc32(stream[12:20]))
    return bytes(stream)


def test_no_size_in_a_chunk_reaches_an_allocation(tmp_path):
    huge_zstd = b"\x28\xb5\x2f\xfd\xc0\x00" + struct.pack("<Q", 1 << 40) + b"\x03\x80\x00\x00"
    huge_blosc = struct.pack("<4B3I", 2, 1, 0x21, 4, 2_000_000_000, 1_000_000_000, 64) + bytes(48)
    endless_zstd = b"\x28\xb5\x2f\xfd\x00\x38" + b"\x02\x00\x10\x00" * 20_000 + b"\x03\x00\x10\x00"
    endless_gzip = numcodecs.GZip().encode(bytes(1 << 20)) * 200
    widen = {"id": "astype", "encode_dtype": "|u1", "decode_dtype": "<c16"}

    def in_whole_shard(chunk, codec):
        stored = numcodecs.GZip().encode(chunk + struct.pack("<2Q", 0, len(chunk)))
        return v3(stored, codecs=[shard([1024], BYTES, codec), "gzip"])

    assert_refused(
        tmp_path,
        [
            (v2(1 << 40, {"id": "zstd"}), "far more than any encoding"),
            (v2(huge_zstd, {"id": "zstd"}), "Zstd cannot decode"),
            (v2(endless_zstd, {"id": "zstd"}), "Zstd cannot decode"),
            (v2(huge_blosc, {"id": "blosc"}), "decodes to 2000000000 bytes"),
            (v2(b"\xff\xff\xff\x7f\0", {"id": "lz4"}), "says 2147483647 bytes"),
            (v2(endless_gzip, {"id": "gzip"}), "holds more than"),
            (v2(numcodecs.BZ2().encode(bytes(1 << 20)) * 5000, {"id": "bz2"}), "holds more than"),
            (v2(xz_with_dictionary(39), {"id": "lzma"}), "dictionary passes the limit of 256 MiB"),
            (
                v2(b"\x5d" + struct.pack("<Iq", 1 << 31, -1) + bytes(20), {"id": "lzma"}),
                "dictionary passes the limit of 256 MiB",
            ),
            (v2(ZEROS, filters=[widen] * 20), "its filters widen it"),
            (in_whole_shard(huge_zstd, "zstd"), "inner chunk 0: Zstd cannot decode"),
            (in_whole_shard(huge_blosc, "blosc"), "inner chunk 0: it decodes to 2000000000 bytes"),
            (in_whole_shard(endless_gzip, "gzip"), "inner chunk 0: its gzip stream holds more than"),
            (v3(struct.pack("<2Q", 0, 1 << 50), codecs=[shard([1024], BYTES)]), "outside the shard's data"),
        ],
    )


@pytest.mark.parametrize("container", ["xz", "alone"])
def test_an_lzma_dictionary_may_reach_its_limit_but_not_pass_it(container, tmp_path):
    def read(larger):
        if container == "xz":
            stream = xz_with_dictionary(32 + larger)
        else:
            stream = (
                b"\x5d"
                + struct.pack("<I", (256 << 20) + larger)
                + lzma.compress(ZEROS, lzma.FORMAT_ALONE, preset=0)[5:]
            )
        return zd.open(store(tmp_path, v2(stream, {"id": "lzma"})), device="cpu").read().numpy()

    assert read(larger=False).tobytes() == ZEROS
    with pytest.raises(zd.Error, match="limit of 256 MiB"):
        read(larger=True)


def test_a_zip_member_is_judged_by_its_size_before_it_is_inflated(tmp_path):
    paths = [tmp_path / "chunk.zip", tmp_path / "metadata.zip"]
    for path, huge in zip(paths, ["0", "zarr.json"], strict=True):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in {**v3(ZEROS), huge: np.random.default_rng(0).bytes(1 << 20)}.items():
                archive.writestr(name, content)
            archive.getinfo(huge).file_size = 1 << 30
    chunk, metadata = refusals(paths)
    assert "0: it has 1073741824 bytes" in chunk
    assert "limit of 256 MiB" in metadata


def test_a_read_or_a_selection_larger_than_any_memory_is_a_memory_error(tmp_path):
    array = zd.open(store(tmp_path, v3(shape=[1 << 60])), device="cpu")
    for read in array.read, lambda: array[range(1 << 59)], lambda: array.read_batch(range(1 << 70)):
        with pytest.raises(MemoryError):
            read()


def changes(document):
    """The document with each value in turn replaced by odd ones, or left out."""
    for key, value in document.items() if isinstance(document, dict) else enumerate(document):
        odd = [
            None,
            True,
            -1,
            0,
            3,
            0.5,
            2**31,
            2**63 - 1,
            2**64 - 1,
            1e300,
            "",
            "é",
            "<c16",
            [],
            [0],
            [2**63 - 1] * 2,
            {},
        ]
        for other in [*odd, *(changes(value) if isinstance(value, dict | list) else [])]:
            changed = copy.copy(document)
            changed[key] = other
            yield changed
        changed = copy.copy(document)
        del changed[key]
        yield changed


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


TIMES = {"name": "numpy.datetime64", "configuration": {"unit": "s", "scale_factor": 1}}
PACKED = {"scale_factor": 2, "add_offset": 1, "_FillValue": 3, "missing_value": [4], "units": "days since 2000-01-01"}
INDEX = struct.pack("<4Q", 0, 2048, 2048, 2048)
SCALING = {"id": "fixedscaleoffset", "scale": 2, "offset": 1, "dtype": "<i4", "astype": "<u4"}


@pytest.mark.parametrize(
    "files",
    [
        v2(ZEROS, filters=[SCALING, {"id": "delta", "dtype": "<u4"}, {"id": "shuffle", "elementsize": 4}]),
        v2(numcodecs.Fletcher32().encode(ZEROS), {"id": "fletcher32"}),
        v3(ZEROS, attributes=PACKED, dimension_names=["x"]),
        v3(ZEROS * 2, data_type=TIMES, chunk_grid=runs([1024, [8, 2]])),
        v3(ZEROS, chunk_grid=codec("rectangular", chunk_shape=[[1024]])),
        v3(ZEROS + INDEX, codecs=[codec("transpose", order=[0]), shard([512], BYTES)]),
        v3(
            ZEROS + INDEX,
            codecs=[codec("reshape", shape=[2, -1]), shard([1, 512], codec("transpose", order=[1, 0]), BYTES)],
        ),
        v3(
            ZEROS,
            codecs=[{"name": "zarrs.squeeze"}, codec("packbits", padding_encoding="none", first_bit=0, last_bit=31)],
        ),
        v3(
            ZEROS + INDEX,
            codecs=[
                codec("scale_offset", scale=2, offset=1),
                codec("cast_value", data_type="float32", out_of_range="wrap", scalar_map={"encode": [[1, "NaN"]]}),
                shard([512], BYTES),
            ],
        ),
    ],
    ids=["filters", "fletcher32", "cf", "rectilinear", "rectangular", "sharded", "reshaped", "packbits", "cast"],
)
def test_odd_metadata_never_panics(files, tmp_path, capfd):
    name = next(iter(files))
    zd.open(store(tmp_path, files), device="cpu").read()
    for document in changes(json.loads(files[name])):
        (tmp_path / name).write_text(json.dumps(document))
        try:
            array = zd.open(tmp_path, device="cpu", decode_cf="attributes" in document)
            array[(slice(1024),) * array.ndim if array.ndim == 1 else (-1,) * array.ndim]
        except zd.Error as error:
            assert "internal error" not in str(error), document
    assert capfd.readouterr().err == ""
