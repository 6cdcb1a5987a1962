"""Writes the stores that the proofs read, with zarr-python. Beside each is a .npy file of its values.

kernels/             every codec, in chunks of a usual size
long/                single streams that many warps decode
small-*/             those two, small enough for compute-sanitizer
single/              one chunk each, to be damaged
nvcomp/              many short streams under a CRC32C, which nvCOMP gets its turn at
rows, large, table/  for the hand-over, for reads of many waves, and to train on
cells                a sparse matrix
"""

import functools
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numcodecs
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec

from trial.reading import prepared
from trial.step import Step


class Sizes(NamedTuple):
    shape: tuple[int, int, int]
    chunks: tuple[int, int, int]
    frames: int
    frame_elements: int
    """The size of a long stream. It is more than one block of Zstd, which holds 128 KiB."""
    row_elements: int
    large_row_elements: int
    table_rows: int


REAL = Sizes((5, 400, 700), (2, 256, 384), 2, 1 << 20, 1 << 15, 1 << 20, 4096)
SMALL = Sizes((3, 20, 35), (2, 16, 24), 1, 34_000, 256, 1 << 12, 256)
ROWS = 36


class Layout(NamedTuple):
    dtype: str
    options: dict[str, Any]
    is_sharded: bool = False


def _v2(dtype: str, compressor: Any, **options: Any) -> Layout:
    return Layout(dtype, {"zarr_format": 2, "compressors": compressor, **options})


def _v3(dtype: str, *compressors: Any, is_sharded: bool = False, **options: Any) -> Layout:
    return Layout(dtype, {"compressors": list(compressors), **options}, is_sharded)


BLOSC_LZ4 = _v2("f4", numcodecs.Blosc("lz4"))
BLOSC_ZSTD = BloscCodec(cname="zstd", shuffle="bitshuffle")
KERNELS = {
    "raw": _v3("f4"),
    "raw-big-endian-transposed": _v3(
        "i2", serializer=BytesCodec(endian="big"), filters=[TransposeCodec(order=(2, 0, 1))]
    ),
    "crc32c-sharded": _v3("u2", Crc32cCodec(), is_sharded=True),
    "lz4": _v2("u1", numcodecs.LZ4()),
    "lz4-shuffled": _v2("f4", numcodecs.LZ4(), filters=[numcodecs.Shuffle(4)]),
    "blosc-lz4": BLOSC_LZ4,
    "blosc-lz4hc-bitshuffle": _v2("f8", numcodecs.Blosc("lz4hc", 9, numcodecs.Blosc.BITSHUFFLE)),
    "blosc-lz4-crc32c-sharded": _v3("i4", BloscCodec(cname="lz4"), Crc32cCodec(), is_sharded=True),
    "blosclz": _v2("f4", numcodecs.Blosc("blosclz")),
    "blosclz-bitshuffle": _v3("u2", BloscCodec(cname="blosclz", shuffle="bitshuffle")),
    "zstd": _v3("f4", ZstdCodec()),
    "zstd-checksum": _v3("i2", ZstdCodec(checksum=True)),
    "blosc-zstd-crc32c-sharded": _v3("u2", BLOSC_ZSTD, Crc32cCodec(), is_sharded=True),
    "zlib-shuffled": _v2("f4", numcodecs.Zlib(), filters=[numcodecs.Shuffle(4)]),
    "zlib-fletcher32": _v2("f4", numcodecs.Zlib(), filters=[numcodecs.Fletcher32(), numcodecs.Shuffle(4)]),
    "blosc-zlib": _v2("i4", numcodecs.Blosc("zlib")),
    "gzip": _v3("i2", GzipCodec(level=1)),
}
LONG = {
    "zstd-level-1": _v3("f4", ZstdCodec(level=1)),
    "zstd-level-19": _v3("f4", ZstdCodec(level=19)),
    "zstd-runs-of-nan": _v3("f4", ZstdCodec()),
    "zlib": _v2("f4", numcodecs.Zlib()),
    "lz4": _v2("f4", numcodecs.LZ4()),
    "blosclz": KERNELS["blosclz"],
}
SINGLE = {name: KERNELS[name] for name in ("lz4", "blosc-lz4", "blosclz", "zstd", "zlib-shuffled", "gzip")}
NVCOMP = {
    codec.codec_id: _v2("f4", numcodecs.CRC32C(location="end"), filters=[codec])
    for codec in (
        numcodecs.Blosc("zstd", shuffle=0),
        numcodecs.Zstd(),
        numcodecs.Zlib(),
        numcodecs.GZip(),
        numcodecs.LZ4(),
    )
}
NVCOMP_STREAMS = 128
"""Together they hold more than 1 MiB, the least that a decoder is measured on."""


def _values(name: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
    """Runs, noise and repeats from far back, so that a decoder meets sequences of every kind. Each name has its own."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    size = int(np.prod(shape))
    lengths = rng.choice([1, 1, 1, 1, 1, 2, 3, 7, 40], size // 4 + 64)
    values = np.resize(np.repeat(rng.integers(1, 250, len(lengths), np.uint8), lengths), size).astype(dtype)
    for _ in range(size // 2000):
        length = rng.integers(1, 600)
        start = rng.integers(length, size - length)
        source = max(0, int(start - rng.integers(1, 20_000)))
        values[start : start + length] = values[source : source + length]
    if name.endswith("runs-of-nan"):
        # Each NaN is a copy of the one before, so a byte is up to a million hops from its literal.
        values[size // 50 : -size // 50] = np.nan
    # Thirds fill a float's mantissa, so that a cast must round.
    return (values / 3 if values.dtype.kind == "f" else values).reshape(shape)


def _write(path: Path, layout: Layout, chunks: tuple[int, ...], values: NDArray[Any]) -> None:
    shards = tuple(2 * length for length in chunks) if layout.is_sharded else None
    zarr.create_array(path, data=values, chunks=chunks, shards=shards, overwrite=True, **layout.options)
    np.save(path.with_suffix(".npy"), values)


def write(step: Step) -> None:
    with step.check("write"):
        prepared(step, "samples", functools.partial(_write_all, REAL if step.is_real else SMALL))


def _write_all(sizes: Sizes, root: Path) -> None:
    warnings.simplefilter("ignore")
    arrays: dict[str, tuple[Layout, tuple[int, ...], tuple[int, ...]]] = {
        "rows": (BLOSC_LZ4, (ROWS, sizes.row_elements), (1, sizes.row_elements)),
        "large": (BLOSC_LZ4, (ROWS, sizes.large_row_elements), (1, sizes.large_row_elements)),
    }
    for prefix, own in {"": sizes, "small-": SMALL}.items():
        frame = (1, own.frame_elements)
        arrays |= {f"{prefix}kernels/{name}": (layout, own.shape, own.chunks) for name, layout in KERNELS.items()}
        arrays |= {f"{prefix}long/{name}": (layout, (own.frames, frame[1]), frame) for name, layout in LONG.items()}
    arrays |= {f"single/{name}": (layout, (1000,), (1000,)) for name, layout in SINGLE.items()}
    if sizes == REAL:
        stream = (SMALL.frame_elements,)
        arrays |= {f"single/long-{name}": (LONG[name], stream, stream) for name in ("zstd-level-1", "zlib", "lz4")}

    def write_array(name: str) -> None:
        layout, shape, chunks = arrays[name]
        _write(root / name, layout, chunks, _values(name, shape, layout.dtype))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write_array, arrays))
    for name, layout in NVCOMP.items():
        # The simulator decodes long runs fastest.
        run = 1 if sizes == REAL else 700
        values = _values(name, (NVCOMP_STREAMS, 2100 // run), layout.dtype).repeat(run, axis=1)
        _write(root / "nvcomp" / name, layout, (1, values.shape[1]), values)
    _write_table(root / "table", sizes.table_rows)
    _write_cells(root / "cells", sizes.table_rows // 8)


def _write_cells(path: Path, rows: int) -> None:
    """A CSR matrix, laid out as AnnData does it."""
    dense = np.random.default_rng(0).poisson(0.2, (rows, 333)).astype("f4")
    attributes: dict[str, Any] = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": dense.shape}
    matrix = zarr.create_group(path, overwrite=True).create_group("X", attributes=attributes)
    matrix.create_array("data", data=dense[dense != 0])
    matrix.create_array("indices", data=dense.nonzero()[1].astype("i4"))
    matrix.create_array("indptr", data=np.r_[0, np.count_nonzero(dense, axis=1).cumsum()])
    np.save(path.with_suffix(".npy"), dense)


def _write_table(path: Path, rows: int) -> None:
    """Features, and a target that a small model can learn from them."""
    rng = np.random.default_rng(0)
    features = rng.standard_normal((rows, 32), np.float32).round(2)
    target = features @ rng.standard_normal(32, np.float32) / 4
    zarr.create_group(path, zarr_format=2, overwrite=True)
    _write(path / "x", BLOSC_LZ4, (rows // 8, 32), 100 + 10 * features)
    _write(path / "y", BLOSC_LZ4, (rows // 2,), target)
