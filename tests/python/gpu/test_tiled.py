"""The decoders that are parallel inside one stream, against the CPU's, on sound streams and damaged ones.

`TILED_SEEDS=100:2000` runs other seeds, and so a longer search.
"""

import gzip
import os
import zlib

import cuda_sim
import numcodecs
import numpy as np
import pytest
import zstandard
from rig import counting, in_new_process, one_chunk, open_gpu, outcome, simulated
from streams import KINDS, mutations, repetitive
from support import assert_same, values, write

import zarrdirect as zd

SEEDS = range(*map(int, os.environ.get("TILED_SEEDS", "0:2").split(":")))


def zstd(data, level=3, flush_every=None, **parameters):
    """A frame of libzstd's. Flushing makes short blocks, which reuse each other's tables."""
    parameters = zstandard.ZstdCompressionParameters.from_level(level, source_size=len(data), **parameters)
    encoder = zstandard.ZstdCompressor(compression_params=parameters).compressobj(len(data))
    step = flush_every or max(len(data), 1)
    parts = (data[start : start + step] for start in range(0, len(data), step))
    flush = (lambda: encoder.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)) if flush_every else bytes
    return b"".join(encoder.compress(part) + flush() for part in parts) + encoder.flush()


def deflate(data, level=6, strategy=zlib.Z_DEFAULT_STRATEGY, wrapper=15, flush_every=None, memory=8):
    encoder, step = zlib.compressobj(level, zlib.DEFLATED, wrapper, memory, strategy), flush_every or len(data)
    parts = (data[start : start + step] for start in range(0, len(data), step))
    return b"".join(encoder.compress(part) + encoder.flush(zlib.Z_SYNC_FLUSH) for part in parts) + encoder.flush()


def random_zstd(rng, data):
    flags = {name: bool(rng.integers(2)) for name in ("write_checksum", "write_content_size")}
    level = int(rng.choice([-5, -1, 1, 2, 3, 5, 7, 9, 13, 16, 19, 22]))
    return zstd(data, level, rng.choice([None, None, len(data) // 6 + 1]), **flags)


def random_deflate(rng, data):
    strategy = rng.choice([zlib.Z_DEFAULT_STRATEGY] * 3 + [zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE])
    flush_every = rng.choice([None, len(data) // 4 + 1])
    return deflate(
        data, rng.choice([0, 1, 1, 6, 6, 9]), strategy, rng.choice([15, 31]), flush_every, rng.integers(4, 10)
    )


ENCODERS = {"zstd": (numcodecs.Zstd(), random_zstd), "deflate": (numcodecs.Zlib(), random_deflate)}


def stats_of_reading(path, codec, streams, expected):
    """Reads an array with a chunk for each stream, all in one wave."""
    size = len(expected) // len(streams)
    write(path, np.ones(len(expected), "u1"), chunks=(size,), zarr_format=2, compressors=codec)
    for number, stored in enumerate(streams):
        (path / str(number)).write_bytes(stored)
    array = open_gpu(path)
    assert outcome(array) == expected
    return array.stats()


def assert_the_gpu_decodes(path, codec, streams, expected):
    stats = stats_of_reading(path, codec, streams, expected)
    assert (stats["chunks_gpu"], stats["gpu_refusal"]) == (len(streams), None)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ENCODERS)
def test_any_stream_of_any_kind_of_values_decodes(name, seed, tmp_path):
    rng, (codec, encode) = np.random.default_rng(seed), ENCODERS[name]
    for most in (40, 1500, 40_000, 300_000):
        size = int(rng.integers(most // 2, most))
        chunks = [make(rng, size) for make in KINDS.values()]
        assert_the_gpu_decodes(tmp_path, codec, [encode(rng, chunk) for chunk in chunks], b"".join(chunks))


@pytest.mark.parametrize("level", [-5, 1, 19, 22])
def test_a_long_window_reaches_back_over_many_blocks(level, tmp_path):
    rng = np.random.default_rng(0)
    start = repetitive(rng, 30_000)
    data = start + bytes(2_400_000) + start
    stored = zstd(data, level, window_log=27, enable_ldm=True)
    assert len(stored) < 1.2 * len(zstd(start, level))
    assert_the_gpu_decodes(tmp_path, numcodecs.Zstd(), [stored], data)


def test_a_frame_of_nothing_but_the_shortest_matches_decodes(tmp_path):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (600, 3), "u1")[rng.integers(0, 600, 20_000)].tobytes()
    assert_the_gpu_decodes(tmp_path, numcodecs.Zstd(), [zstd(data, 19, min_match=3)], data)


def block(kind, size, content, last=False):
    return (size << 3 | kind << 1 | last).to_bytes(3, "little") + content


FRAME = b"\x28\xb5\x2f\xfd\x00\x58"
SKIPPABLE = b"\x53\x2a\x4d\x18\x03\0\0\0abc"


def test_frames_of_every_form_follow_each_other(tmp_path):
    rng = np.random.default_rng(0)
    first, second = repetitive(rng, 140_000), KINDS["counting"](rng, 9000)
    by_hand = [
        block(0, 0, b""),
        block(0, 3, b"xyz"),
        block(1, 1000, b"r"),
        block(1, 0, b"r"),
        # Literals that are one byte repeated, and no sequences.
        block(2, 3, bytes([20 << 3 | 1]) + b"q\0"),
        # A table of one symbol for each of the three: two literals, the latest distance, and a match of five.
        block(2, 9, bytes([2 << 3]) + b"ab" + bytes([1, 0b01010100, 2, 0, 2, 1])),
        # The same again, by repeating all three tables.
        block(2, 6, bytes([2 << 3]) + b"cd" + bytes([1, 0b11111100, 1]), last=True),
    ]
    frames = [SKIPPABLE, zstd(first), zstd(b""), FRAME + b"".join(by_hand), SKIPPABLE, zstd(second, 19), SKIPPABLE]
    expected = first + b"xyz" + b"r" * 1000 + b"q" * 20 + b"abbbbbb" + b"cdddddd" + second
    assert_the_gpu_decodes(tmp_path, numcodecs.Zstd(), [b"".join(frames)], expected)


def test_a_match_may_not_reach_into_the_frame_before(tmp_path):
    # No literals, and so the second of the latest distances, which starts as 4.
    reaching = FRAME + block(2, 7, bytes([0, 1, 0b01010100, 0, 0, 2, 1]), last=True)
    one_chunk(tmp_path, 105, numcodecs.Zstd()).write_bytes(zstd(bytes(range(100))) + reaching)
    assert str(outcome(open_gpu(tmp_path))) == str(outcome(zd.open(tmp_path, device="cpu")))
    assert outcome(open_gpu(tmp_path)).key == "0"


def test_gzips_optional_fields_are_passed_over(tmp_path):
    data = repetitive(np.random.default_rng(0), 5000)
    header = b"\x1f\x8b\x08\x1c\0\0\0\0\0\xff" + b"\x03\0abc" + b"n" * 70 + b"\0comment\0"
    assert_the_gpu_decodes(
        tmp_path, numcodecs.GZip(), [header + gzip.compress(data)[10:], zlib.compress(data)], data * 2
    )


DATA = repetitive(np.random.default_rng(1), 5000) * 220
DECLINED = {
    "checksum": ("zstd", lambda: zstd(DATA, write_checksum=True)),
    "more blocks": ("zstd", lambda: zstd(DATA, flush_every=500)),
    "several gzip members": ("deflate", lambda: gzip.compress(DATA[:99]) + gzip.compress(DATA[99:])),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_the_gpu_declines_the_cpu_decodes_and_the_statistics_say_how_much_and_why(reason, tmp_path):
    name, encode = DECLINED[reason]
    usual = zstd(DATA) if name == "zstd" else zlib.compress(DATA)
    stats = stats_of_reading(tmp_path, ENCODERS[name][0], [usual, encode()], DATA * 2)
    assert [stats[count] for count in ("chunks_gpu", "chunks_cpu", "bytes_refused")] == [1, 1, len(DATA)]
    assert reason in stats["gpu_refusal"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ENCODERS)
def test_a_damaged_stream_gives_the_cpus_values_or_the_cpus_error(name, seed, tmp_path):
    rng, (codec, encode) = np.random.default_rng([seed, 1]), ENCODERS[name]
    refused = 0
    for size, count in (300, 40), (3000, 25), (140_000, 1):
        chunk = one_chunk(tmp_path, size, codec)
        on_cpu, on_gpu = zd.open(tmp_path, device="cpu"), open_gpu(tmp_path)
        for make in KINDS.values():
            for stored in mutations(rng, encode(rng, make(rng, size)), count):
                chunk.write_bytes(stored)
                expected, found = outcome(on_cpu), outcome(on_gpu)
                assert (found == expected) if isinstance(expected, bytes) else (str(found) == str(expected)), stored
                refused += isinstance(expected, zd.Error) and found.key == "0"
    assert refused > 200


@pytest.mark.parametrize("name", ["lz4", "blosclz"])
def test_few_long_lz_streams_are_tiled_and_many_are_not(name, tmp_path):
    rng = np.random.default_rng(2)
    data = np.stack([np.frombuffer(make(rng, 100_000), "u1") for make in KINDS.values()])
    write(tmp_path, data, chunks=(1, 100_000), zarr_format=2, compressors=numcodecs.Blosc(name, 9, shuffle=0))
    np.save(tmp_path / "expected.npy", data)
    code = """
        import os, streams

        def outcome(device):
            try:
                return array.read(4, device=device).numpy().tobytes()
            except zd.Error as error:
                return error.key

        array = zd.open(sys.argv[1], device="cuda:0", decode="gpu")
        assert np.array_equal(array.read().numpy(), np.load(sys.argv[1] + "/expected.npy"))
        print(array.stats()["chunks_gpu"], array.stats()["gpu_route"])
        with open(sys.argv[1] + "/4.0", "r+b") as chunk:
            for stored in streams.mutations(np.random.default_rng(0), chunk.read(), int(sys.argv[2])):
                os.truncate(chunk.name, 0)
                os.pwrite(chunk.fileno(), stored, 0)
                assert outcome("cuda:0") == outcome("cpu")
    """
    assert in_new_process(code, tmp_path, 30, CUDA_SIM="multiprocessors=132").startswith("9 GPU: the tiled")
    write(tmp_path, data, chunks=(1, 100_000), zarr_format=2, compressors=numcodecs.Blosc(name, 9, shuffle=0))
    np.save(tmp_path / "expected.npy", data)
    assert "kernel takes" in in_new_process(code, tmp_path, 0, CUDA_SIM="multiprocessors=1")


@pytest.mark.parametrize("seed", SEEDS)
def test_tiled_lz4_takes_sequences_of_every_length_and_agrees_with_the_cpu_on_damage(seed, tmp_path):
    one_chunk(tmp_path, 90_000, numcodecs.LZ4())
    code = """
        import pathlib, numcodecs, streams
        from rig import open_gpu, outcome

        rng, chunk = np.random.default_rng(int(sys.argv[2])), pathlib.Path(sys.argv[1], "0")
        on_gpu, on_cpu = open_gpu(sys.argv[1]), zd.open(sys.argv[1], device="cpu")
        sound = [streams.lz4_of_boundary_lengths(rng, 90_000) for _ in range(12)]
        for stored in sound:
            chunk.write_bytes(stored)
            assert outcome(on_gpu) == numcodecs.LZ4().decode(stored)
        print(on_gpu.stats()["chunks_gpu"], on_gpu.stats()["gpu_route"])
        for stored in streams.mutations(rng, sound[0], 40):
            chunk.write_bytes(stored)
            assert str(outcome(on_gpu)) == str(outcome(on_cpu))
    """
    assert in_new_process(code, tmp_path, seed, CUDA_SIM="multiprocessors=132").startswith("12 GPU: the tiled")


@pytest.mark.parametrize("compressor", [numcodecs.Zlib(4), numcodecs.GZip(), numcodecs.Zstd()], ids=str)
def test_hdf5s_shuffle_filter_is_undone_after_any_of_them(compressor, tmp_path):
    data = values((3, 50, 300))
    layout = {"chunks": (1, 50, 300), "filters": [numcodecs.Shuffle(4)], "compressors": compressor}
    array = open_gpu(write(tmp_path, data, zarr_format=2, **layout))
    assert_same(array[:, 3:, ::2].numpy(), data[:, 3:, ::2])
    assert array.stats()["chunks_gpu"] == 3


@simulated
def test_one_frame_is_decoded_by_many_warps_in_few_launches_and_only_its_stored_bytes_are_pinned(tmp_path):
    data = KINDS["NaN runs"](np.random.default_rng(0), 3_000_000)
    one_chunk(tmp_path, len(data), numcodecs.Zstd()).write_bytes(stored := zstd(data))
    with open_gpu(write(tmp_path / "first", values(9))) as first:
        first.read()
    before = cuda_sim.report()
    with counting() as counts:
        tensor = open_gpu(tmp_path).read()
    assert tensor.numpy().tobytes() == data
    assert (counts["launches.chase_words"], counts["launches"], counts["nvcomp_calls"]) == (3, 9, 0)
    pinned, on_device = (counts[f"peak_{side}_bytes"] - before[f"live_{side}_bytes"] for side in ("pinned", "device"))
    assert pinned < len(stored) + (5 << 20) < on_device / 3
