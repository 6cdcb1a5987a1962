"""A chunk that is there and cannot be read is an error that names it, never a crash or a fill value."""

import itertools

import numcodecs
import numpy as np
import pytest
from support import assert_same, values, write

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
