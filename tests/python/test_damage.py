"""A chunk that is there and cannot be read is an error that names it, never a crash or a fill value."""

import itertools
import os
import zipfile

import numcodecs
import numpy as np
import pytest
from support import assert_same, run_command, values, write
from zarr.codecs import BloscCodec

import zarrdirect as zd

DATA = values((3, 40_000))

COMPRESSORS = {
    "none": None,
    **{f"blosc-{name}": numcodecs.Blosc(name, blocksize=8192) for name in ("lz4", "blosclz", "zstd", "zlib")},
    **{
        codec.codec_id: codec()
        for codec in (numcodecs.Zstd, numcodecs.LZ4, numcodecs.GZip, numcodecs.Zlib, numcodecs.BZ2)
    },
}

DAMAGE = {
    "empty": lambda stored, encode: b"",
    "three bytes": lambda stored, encode: stored[:3],
    "cut to half": lambda stored, encode: stored[: len(stored) // 2],
    "a byte short": lambda stored, encode: stored[:-1],
    "too few values": lambda stored, encode: encode(DATA[0, 1:]),
    "too many values": lambda stored, encode: encode(DATA[:2]),
    "text": lambda stored, encode: b"<html>503 Service Unavailable</html>",
}


@pytest.mark.parametrize(("compressor", "damage"), list(itertools.product(COMPRESSORS, DAMAGE)))
def test_a_damaged_chunk_is_named_and_the_others_still_read(compressor, damage, tmp_path, options):
    codec = COMPRESSORS[compressor]
    write(tmp_path, DATA, chunks=(1, 40_000), zarr_format=2, compressors=codec)
    chunk = tmp_path / "1.0"
    chunk.write_bytes(DAMAGE[damage](chunk.read_bytes(), codec.encode if codec else np.ndarray.tobytes))
    array = zd.open(tmp_path, **options)
    for selection in (..., (1, 0)):
        with pytest.raises(zd.Error, match=r": 1\.0: ") as raised:
            array[selection]
        assert (raised.value.store, raised.value.key) == (str(tmp_path), "1.0")
    assert_same(array[::2].numpy(), DATA[::2])


def test_an_absent_chunk_is_the_fill_value_or_on_request_an_error(tmp_path, options):
    write(tmp_path, DATA, chunks=(1, 40_000), fill_value=5)
    (tmp_path / "c/1/0").unlink()
    array = zd.open(tmp_path, **options)
    assert_same(array.read().numpy(), np.where([[False], [True], [False]], np.float32(5), DATA))
    assert array.stats()["chunks_absent"] == 1
    with pytest.raises(FileNotFoundError, match="c/1/0"):
        zd.open(tmp_path, missing="error", **options).read()


def zipped_with_a_flipped_bit(folder, member):
    """An archive of `folder` that stores its members. One bit in the middle of `member` is changed afterwards."""
    path = folder.with_suffix(".zip")
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    content = bytearray(path.read_bytes())
    stored = (folder / member).read_bytes()
    content[content.index(stored) + len(stored) // 2] ^= 1
    path.write_bytes(content)
    # A file that has only just been written is not cached.
    os.utime(path, (0, 0))
    return path


@pytest.mark.parametrize("length", [1000, 3 << 20], ids=["one read", "several reads"])
@pytest.mark.parametrize(
    "layout",
    [{"compressors": None}, {}, {"compressors": BloscCodec(blocksize=8192)}, {"shards": True}],
    ids=["raw", "zstd", "blosc", "sharded"],
)
def test_a_stored_zip_member_that_is_read_whole_must_match_its_crc(layout, length, tmp_path, options):
    data = np.random.default_rng(0).integers(0, 256, (2, length), "u1")
    # Zeros at the start keep Blosc from storing the chunk as it is.
    data[:, : length // 4] = 0
    grid = {"chunks": (1, length // 8), "shards": (1, length)} if "shards" in layout else {"chunks": (1, length)}
    path = zipped_with_a_flipped_bit(write(tmp_path / "a", data, **layout | grid), "c/1/0")
    for cache in None, "16MiB":
        array = zd.open(path, cache=cache, **options)
        for _ in range(2):
            assert_same(array[0].numpy(), data[0])
            with pytest.raises(zd.Error, match=r"c/1/0: .*CRC-32"):
                array[1]


def test_verify_checks_the_crc_of_zip_members(tmp_path):
    path = zipped_with_a_flipped_bit(write(tmp_path / "a", values(1 << 20), chunks=(1 << 20,), compressors=None), "c/0")
    done = run_command("verify", path)
    assert done.returncode == 1 and "CRC-32" in done.stdout + done.stderr


def test_metadata_in_a_zip_archive_must_match_its_crc(tmp_path):
    with pytest.raises(zd.Error, match=r"zarr\.json: .*CRC-32"):
        zd.open(zipped_with_a_flipped_bit(write(tmp_path / "a", DATA), "zarr.json"))
