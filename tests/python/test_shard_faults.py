"""Shards that are damaged or replaced, flipped bits, and other things in a chunk's place."""

import os
import struct
import time

import numcodecs
import numpy as np
import pytest
import zarr
from support import assert_same, values, write
from zarr.codecs import BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec

import zarrdirect as zd

DATA = values((3, 400))


def assert_named(array, key, cause=None):
    """The second row is an error that names its object, and the others still read."""
    with pytest.raises(zd.Error, match=cause) as raised:
        array.read()
    assert raised.value.key == key and key in str(raised.value)
    assert_same(array[::2].numpy(), DATA[::2])


def sharded(path, data, location="end", checksum=False, **layout):
    index = [BytesCodec(), Crc32cCodec()][: 1 + checksum]
    codec = ShardingCodec(chunk_shape=(1, 100), index_codecs=index, index_location=location)
    return write(path, data, chunks=(1, 400), serializer=codec, **{"compressors": None, **layout})


@pytest.mark.parametrize("location", ["start", "end"])
@pytest.mark.parametrize(
    "entry", [(1700, 400), (1300, 400), (2**64 - 200, 400), (64, 2**64 - 1), (2**64 - 1, 400), (64, 0), (64, 399)]
)
def test_an_index_entry_that_points_to_no_chunk_is_named(tmp_path, location, entry, options):
    shard = sharded(tmp_path, DATA, location) / "c/1/0"
    whole, array = shard.read_bytes(), zd.open(tmp_path, **options)
    at = 32 if location == "start" else len(whole) - 32
    shard.write_bytes(whole[:at] + struct.pack("<2Q", *entry) + whole[at + 16 :])
    assert_named(array, "c/1/0", "inner chunk 2")
    assert_same(array[1, :200].numpy(), DATA[1, :200])
    shard.write_bytes(whole)
    assert_same(array.read().numpy(), DATA)


@pytest.mark.parametrize("location", ["start", "end"])
def test_a_cut_shard_and_every_changed_byte_of_its_index_are_named(tmp_path, location, options):
    shard = sharded(tmp_path, DATA, location, checksum=True) / "c/1/0"
    whole, array = shard.read_bytes(), zd.open(tmp_path, **options)
    for at in range(68) if location == "start" else range(len(whole) - 68, len(whole)):
        shard.write_bytes(flipped(whole, at))
        assert_named(array, "c/1/0", "the shard index.*checksum")
    for length in (0, 67, 68, 800, len(whole) - 1):
        shard.write_bytes(whole[:length])
        assert_named(array, "c/1/0")


@pytest.mark.parametrize("how", ["renamed", "in place", "in place with its old time"])
def test_a_shard_that_is_replaced_while_its_index_is_cached_is_read_anew(tmp_path, how, options):
    shard = sharded(tmp_path, DATA) / "c/1/0"
    whole, array = shard.read_bytes(), zd.open(tmp_path, cache="1MiB", **options)
    os.utime(shard, (1, 1))
    for _ in range(2):
        before = array.stats()["bytes_read"]
        assert_same(array[1].numpy(), DATA[1])
    assert array.stats()["bytes_read"] - before <= DATA[1].nbytes, "the index is cached"
    # The same size and the same chunks, which only the index puts in another order.
    reordered = whole[:-64] + whole[-32:] + whole[-64:-32]
    time.sleep(0.02)
    if how == "renamed":
        (tmp_path / "new").write_bytes(reordered)
        os.utime(tmp_path / "new", (1, 1))
        (tmp_path / "new").replace(shard)
    else:
        shard.write_bytes(reordered)
    if how.endswith("old time"):
        os.utime(shard, (1, 1))
    assert_same(array[1].numpy(), np.roll(DATA[1], 200))


@pytest.mark.filterwarnings("ignore:Combining a `sharding_indexed` codec")
def test_a_shard_within_other_codecs_reads_and_names_its_faults(tmp_path, options):
    inner = ShardingCodec(
        chunk_shape=(1, 2, 5), codecs=[TransposeCodec(order=(2, 0, 1)), BytesCodec(endian="big"), ZstdCodec()]
    )
    data = values((3, 8, 20), "c8")
    data[1, :4] = 7
    codec = ShardingCodec(chunk_shape=(1, 4, 10), codecs=[inner])
    write(tmp_path, data, chunks=(2, 8, 20), serializer=codec, compressors=GzipCodec(), fill_value=7)
    array = zd.open(tmp_path, **options)
    assert_same(array.read().numpy(), zarr.open_array(tmp_path)[...])
    shard = tmp_path / "c/1/0/0"
    shard.write_bytes(numcodecs.GZip().encode(flipped(numcodecs.GZip().decode(shard.read_bytes()), 0)))
    with pytest.raises(zd.Error, match="c/1/0/0: inner chunk"):
        array.read()


def flipped(stored, at):
    stored = bytearray(stored)
    stored[at] ^= 1 << at % 8
    return bytes(stored)


CHECKED = {
    "zstd with a checksum": [numcodecs.Zstd(checksum=True)],
    **{codec.codec_id: [codec()] for codec in (numcodecs.GZip, numcodecs.Zlib, numcodecs.BZ2)},
    "lzma": [numcodecs.LZMA(preset=0)],
    **{
        f"blosc and {codec.codec_id}": [numcodecs.Blosc(), codec()]
        for codec in (numcodecs.CRC32C, numcodecs.CRC32, numcodecs.Adler32, numcodecs.Fletcher32)
    },
}
UNCHECKED = {
    "zstd": [numcodecs.Zstd()],
    "lz4": [numcodecs.LZ4()],
    **{f"blosc-{name}": [numcodecs.Blosc(name)] for name in ("lz4", "blosclz", "zstd", "zlib")},
}


@pytest.mark.parametrize("name", CHECKED | UNCHECKED)
def test_a_flipped_bit_never_passes_a_checksum_and_harms_no_other_chunk(name, tmp_path):
    *filters, compressor = (CHECKED | UNCHECKED)[name]
    chunk = write(tmp_path, DATA, chunks=(1, 400), zarr_format=2, filters=filters, compressors=compressor) / "1.0"
    whole, array, unnoticed = chunk.read_bytes(), zd.open(tmp_path, device="cpu"), 0
    # One bit of every byte, and each bit of the byte in which Blosc keeps its flags.
    flags = [whole[:2] + bytes([whole[2] ^ 1 << bit]) + whole[3:] for bit in range(8)]
    for changed in [flipped(whole, at) for at in range(len(whole))] + flags:
        chunk.write_bytes(changed)
        try:
            got = array.read().numpy()
        except zd.Error as error:
            assert error.key == "1.0" and "internal error" not in str(error)
        else:
            assert_same(got[::2], DATA[::2])
            unnoticed += got.tobytes() != DATA.tobytes()
    assert (unnoticed == 0) == (name in CHECKED)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (os.mkdir, "a folder"),
        (os.mkfifo, "a FIFO"),
        (lambda path: path.symlink_to("gone"), "symbolic link to something that does not exist"),
        (lambda path: path.symlink_to(path.name), "Too many levels"),
        (lambda path: path.symlink_to("/dev/zero"), "a device"),
    ],
)
def test_something_else_in_a_chunks_place_is_named(tmp_path, make, cause, options):
    array = zd.open(write(tmp_path, DATA, chunks=(1, 400)), **options)
    (tmp_path / "c/1/0").unlink()
    make(tmp_path / "c/1/0")
    assert_named(array, "c/1/0", cause)


def test_a_store_that_has_gone_is_no_fill_value(tmp_path, options):
    array = zd.open(write(tmp_path / "here", DATA), **options)
    (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(FileNotFoundError, match="here does not exist"):
        array.read()
