"""Random layouts, codec chains and selections, against zarr-python and tensorstore."""

import re

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import tensorstore as ts
import zarr
from support import assert_same, values
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec, ZstdCodec
from zarr.codecs import numcodecs as wrapped

import zarrdirect as zd

DTYPES = ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
BLOSC = ["lz4", "lz4hc", "blosclz", "zstd", "zlib"]
SHUFFLES = ["noshuffle", "shuffle", "bitshuffle"]


def choose(rng, items):
    return items[rng.integers(len(items))]


def shapes(rng):
    """A shape and a chunk shape. Some chunks are large enough for several split Blosc blocks."""
    rank = int(rng.integers(1, 5))
    longest = round(choose(rng, [200, 5000, 300_000]) ** (1 / rank)) + 1
    shape = rng.integers(longest // 2, longest + 1, rank)
    return shape.tolist(), [int(rng.integers(max(1, n // 3), n + 3)) for n in shape]


def selection(rng, shape):
    def index(length):
        bound = lambda: choose(rng, [None, int(rng.integers(-length - 2, length + 3))])  # noqa: E731
        match rng.integers(6):
            case 0:
                return int(rng.integers(-length, length))
            case 1:
                return rng.integers(-length, length, rng.integers(1, 9)).tolist()
            case 2:
                return slice(bound(), bound(), choose(rng, [1, 2, 3, 7, -1, -2]))
            case 3:
                return slice(int(rng.integers(length)), None)
        return slice(None)

    return tuple(index(length) for length in shape[: rng.integers(1, len(shape) + 1)])


def take(data, indices):
    """NumPy's indexing, one axis at a time."""
    for axis, index in reversed(list(enumerate(indices))):
        data = data[(slice(None),) * axis + (index,)]
    return data


def check(rng, path, expected, options):
    extra = choose(rng, [{}, {}, {"threads": 1}, {"threads": 5}, {"cache": "1MiB"}, {"memory": "64KiB"}])
    array = zd.open(path, **options, **extra)
    assert_same(array.read().numpy(), expected)
    for _ in range(6):
        indices = selection(rng, expected.shape)
        assert_same(array[indices].numpy(), take(expected, indices))
    size = [int(rng.integers(1, n + 1)) for n in expected.shape]
    starts = rng.integers(0, np.subtract(expected.shape, size) + 1, (4, len(size)))
    boxes = [tuple(slice(a, a + n) for a, n in zip(start, size, strict=True)) for start in starts]
    wide = "c16" if expected.dtype.kind == "c" else choose(rng, ["f4", "f8"])
    assert_same(array.read_batch(boxes, dtype=wide).numpy(), np.stack([expected[box] for box in boxes]).astype(wide))
    stats = array.stats()
    if options["decode"] == "gpu" and (stats["gpu_route"] or "").startswith("GPU"):
        # The CPU takes only Zstd frames with checksums, and Blosc blocks that cut through elements.
        odd = re.search(
            r'"checksum": true|"typesize": [138],|"blocksize": 4000', next(path.glob("*zarr[a.]*")).read_text()
        )
        assert odd or (stats["chunks_gpu"] > 0 and stats["chunks_cpu"] == 0), stats


def written_part(rng, shape):
    """What is written of an array. The rest stays absent."""
    return tuple(slice(choose(rng, [0, 0, n // 2]), None) for n in shape)


@pytest.mark.parametrize("seed", range(60))
def test_v2_arrays_read_as_zarr_python_reads_them(seed, tmp_path, options):
    rng = np.random.default_rng(seed)
    (shape, chunks), dtype = shapes(rng), np.dtype(choose(rng, "<>") + choose(rng, DTYPES))
    blosc = numcodecs.Blosc(choose(rng, BLOSC), int(rng.integers(10)), seed % 3, choose(rng, [0, 512, 4000, 16_384]))
    others = [None, numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.GZip(), numcodecs.Zlib(), numcodecs.BZ2()]
    filters = [None] * 5 + [[numcodecs.Shuffle(dtype.itemsize)], [numcodecs.CRC32C()]]
    if dtype.kind in "iu":
        filters.append([numcodecs.Delta(dtype.str)])
    stored = zarr.create_array(
        tmp_path,
        shape=shape,
        chunks=chunks,
        dtype=dtype,
        zarr_format=2,
        order=choose(rng, "CCF"),
        fill_value=1,
        filters=choose(rng, filters),
        compressors=choose(rng, others + [blosc] * 8),
        chunk_key_encoding={"name": "v2", "separator": choose(rng, "./")},
    )
    part = written_part(rng, shape)
    stored[part] = values(shape, dtype, seed)[part]
    check(rng, tmp_path, stored[...], options)


@pytest.mark.parametrize("seed", range(60))
def test_v3_arrays_read_as_zarr_python_reads_them(seed, tmp_path, options):
    rng = np.random.default_rng(1000 + seed)
    (shape, chunks), dtype = shapes(rng), np.dtype(choose(rng, DTYPES))
    blosc = BloscCodec(
        cname=choose(rng, BLOSC),
        shuffle=choose(rng, SHUFFLES),
        typesize=choose(rng, [dtype.itemsize] * 4 + [1, 3, 8]),
        blocksize=choose(rng, [0, 512, 4096]),
    )
    others = [[], [ZstdCodec(checksum=seed % 2 == 0)], [GzipCodec()], [wrapped.LZ4()], [wrapped.Zlib()]]
    others += [[wrapped.Shuffle(elementsize=dtype.itemsize), ZstdCodec()], [ZstdCodec(), GzipCodec()]]
    shards = {"shape": [n * int(rng.integers(1, 4)) for n in chunks], "index_location": choose(rng, ["start", "end"])}
    stored = zarr.create_array(
        tmp_path,
        shape=shape,
        chunks=chunks,
        shards=choose(rng, [None, shards]),
        dtype=dtype,
        fill_value=1,
        filters=choose(rng, [[], [], [TransposeCodec(order=rng.permutation(len(shape)).tolist())]]),
        serializer=BytesCodec(endian=choose(rng, ["little", "big"])),
        compressors=choose(rng, others + [[blosc]] * 6) + choose(rng, [[], [], [Crc32cCodec()]]),
        chunk_key_encoding={"name": choose(rng, ["default", "v2"]), "separator": choose(rng, "./")},
    )
    part = written_part(rng, shape)
    stored[part] = values(shape, dtype, seed)[part]
    check(rng, tmp_path, stored[...], options)


def nested_codecs(rng, chunks, depth):
    """Codecs for chunks of this shape, with `depth` levels of shards and a transpose before any level."""
    named = lambda name, **configuration: {"name": name, "configuration": configuration}  # noqa: E731
    serializer = lambda: named("bytes", endian=choose(rng, ["little", "big"]))  # noqa: E731
    order = rng.permutation(len(chunks)).tolist() if rng.integers(2) else list(range(len(chunks)))
    codecs = [named("transpose", order=order)]
    if depth == 0:
        blosc = named("blosc", cname=choose(rng, BLOSC), clevel=3, shuffle=choose(rng, SHUFFLES))
        return [*codecs, serializer(), *choose(rng, [[], [blosc], [named("zstd", level=1)], [named("gzip", level=1)]])]
    inner = [chunks[axis] // choose(rng, [n for n in (1, 2, 3) if chunks[axis] % n == 0]) for axis in order]
    index = choose(rng, [[], [], [named("transpose", order=list(range(len(chunks), -1, -1)))]])
    index += [serializer(), *choose(rng, [[], [{"name": "crc32c"}]])]
    location = choose(rng, ["start", "end"])
    codecs_within = nested_codecs(rng, inner, depth - 1)
    shard = named(
        "sharding_indexed", chunk_shape=inner, codecs=codecs_within, index_codecs=index, index_location=location
    )
    return [*codecs, shard]


@pytest.mark.parametrize("seed", range(40))
def test_nested_and_transposed_shards_read_as_tensorstore_reads_them(seed, tmp_path, options):
    rng = np.random.default_rng(2000 + seed)
    rank, dtype = int(rng.integers(1, 4)), np.dtype(choose(rng, [*DTYPES, ml_dtypes.bfloat16]))
    shape, chunks = rng.integers(5, 30, rank).tolist(), [choose(rng, [4, 6, 12, 18]) for _ in range(rank)]
    metadata = {
        "shape": shape,
        "data_type": dtype.name,
        "fill_value": {"b": True, "c": [1, 2]}.get(dtype.kind, 3),
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "codecs": nested_codecs(rng, chunks, seed % 4),
    }
    stored = ts.open({"driver": "zarr3", "kvstore": f"file://{tmp_path}/", "metadata": metadata}, create=True).result()
    part = written_part(rng, shape)
    stored[part] = values(shape, dtype, seed)[part]
    check(rng, tmp_path, stored.read().result(), options)
