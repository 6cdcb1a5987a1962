"""Each decoder takes what it should, agrees with the CPU, and is safe on anything else."""

import numcodecs
import numpy as np
import pytest
from rig import counting, in_new_process, one_chunk, open_gpu, outcome, simulated
from streams import mutations, repetitive
from support import assert_same, run_command, values, write
from zarr.codecs import Crc32cCodec

import zarrdirect as zd

CODECS = {
    **{f"blosc-{name}": numcodecs.Blosc(name) for name in ("lz4", "lz4hc", "blosclz", "zstd", "zlib")},
    **{codec.codec_id: codec() for codec in (numcodecs.Zstd, numcodecs.LZ4, numcodecs.GZip, numcodecs.Zlib)},
}


@pytest.mark.parametrize("io", ["auto", "uring", "pread", "cufile"])
@pytest.mark.parametrize("codec", CODECS)
def test_the_gpu_decodes_and_only_compressed_bytes_cross(codec, io, tmp_path):
    data = np.repeat(values((3, 2500)), 16, axis=1)
    array = open_gpu(write(tmp_path, data, chunks=(1, 40_000), zarr_format=2, compressors=CODECS[codec]), io=io)
    assert_same(array.read().numpy(), data)
    stats = array.stats()
    assert (stats["chunks_gpu"], stats["chunks_cpu"], stats["bytes_decoded"]) == (3, 0, data.nbytes)
    crossed, other = ("bytes_cufile", "bytes_uploaded")[:: 1 if io == "cufile" else -1]
    assert 0 < stats[crossed] < data.nbytes / 2 and stats[other] == 0
    assert stats["gpu_route"].startswith("GPU: ")


@pytest.mark.parametrize("name", ["lz4", "lz4hc", "blosclz", "bare"])
def test_every_kind_of_sequence_decodes(name, tmp_path):
    codec = numcodecs.LZ4() if name == "bare" else numcodecs.Blosc(name, 9, shuffle=0)
    rng = np.random.default_rng(1)
    for size in [13, 33, 200, 4097, 30_000, 150_001]:
        data = np.stack([np.frombuffer(repetitive(rng, size), "u1") for _ in range(5)] + [np.ones(size, "u1")])
        array = open_gpu(write(tmp_path, data, chunks=(1, size), zarr_format=2, compressors=codec))
        assert_same(array.read().numpy(), data)
        assert array.stats()["chunks_gpu"] == 6


@pytest.mark.parametrize("size", [1, 2, 3, 5, 124, 127, 131, 4099, 65_532, 65_533, 200_001])
def test_a_crc32c_is_verified_at_any_size_and_alignment(size, tmp_path):
    rng = np.random.default_rng(size)
    data = rng.integers(1, 256, (4, size), "u1")
    write(tmp_path, data, chunks=(1, size), shards=data.shape, compressors=[Crc32cCodec()])
    array = open_gpu(tmp_path)
    assert (outcome(array), array.stats()["chunks_gpu"]) == (data.tobytes(), 4)
    shard = tmp_path / "c/0/0"
    stored = shard.read_bytes()
    for at in [0, size + 3, 4 * size + 15, *rng.integers(0, 4 * (size + 4), 3)]:
        shard.write_bytes(stored[:at] + bytes([stored[at] ^ 4]) + stored[at + 1 :])
        with pytest.raises(zd.Error, match=r"c/0/0: inner chunk \d: .*(?i:crc32c|checksum)"):
            array.read()


@pytest.mark.parametrize("io", ["auto", "cufile"])
@pytest.mark.parametrize("codec", ["lz4", "blosc-lz4", "blosc-blosclz", "blosc-zlib", "blosc-zstd"])
def test_a_mutated_frame_reads_as_on_the_cpu_or_is_an_error_that_names_it(codec, io, tmp_path):
    rng = np.random.default_rng([len(codec), len(io)])
    chunk = one_chunk(tmp_path, 3000, CODECS[codec])
    on_cpu, on_gpu, refused = zd.open(tmp_path, device="cpu"), open_gpu(tmp_path, io=io), 0
    for dtype in ("u1", "u4"):
        planes = np.frombuffer(repetitive(rng, 3000), "u1").reshape(np.dtype(dtype).itemsize, -1)
        for stored in mutations(rng, bytes(CODECS[codec].encode(planes.T.copy().view(dtype))), 150):
            chunk.write_bytes(stored)
            expected, found = outcome(on_cpu), outcome(on_gpu)
            if isinstance(expected, zd.Error):
                assert isinstance(found, zd.Error) and found.key == "0", stored
                refused += 1
            else:
                assert found == expected, stored
    assert refused > 100 and on_gpu.stats()["pieces_refused"] > 30


def test_a_blosc_frame_of_another_codec_than_its_metadata_says_is_read(tmp_path):
    data = values(3000, "u1")
    chunk = one_chunk(tmp_path, data.size, CODECS["blosc-lz4"])
    for codec in ("blosc-zstd", "blosc-blosclz", "blosc-zlib"):
        chunk.write_bytes(CODECS[codec].encode(data))
        assert outcome(open_gpu(tmp_path)) == data.tobytes()


@simulated
def test_decode_cpu_launches_no_decoder_and_says_so(tmp_path):
    data = values((4, 3000))
    array = open_gpu(write(tmp_path, data, chunks=(1, 3000)), decode="cpu")
    array[0]
    with counting() as counts:
        assert outcome(array) == data.tobytes()
    assert counts["launches"] == counts["launches.assemble"] == 1
    assert (array.stats()["chunks_gpu"], array.stats()["chunks_cpu"]) == (0, 5)
    assert array.stats()["gpu_route"].startswith('CPU: decode="cpu"')


def test_auto_takes_the_gpu_for_many_streams_and_the_cpu_for_a_few(tmp_path):
    data = values((256, 1000))
    write(tmp_path / "many", data, chunks=(1, 1000), shards=data.shape)
    write(tmp_path / "few", data, chunks=(128, 1000))
    code = """
        for path in sys.argv[1:]:
            array = zd.open(path, device="cuda:0", threads=2)
            array.read()
            print(array.stats()["chunks_gpu"], array.stats()["gpu_route"])
    """
    many, few = in_new_process(code, tmp_path / "many", tmp_path / "few", CUDA_SIM="multiprocessors=132").splitlines()
    assert many == "256 GPU: the tiled Zstd decoder takes its streams; read into pinned memory"
    assert few.startswith("0 CPU: ") and "on 2 streams of up to 512000 bytes" in few


def test_a_cache_serves_reads_to_the_gpu(tmp_path):
    data = values((4, 3000))
    array = open_gpu(write(tmp_path, data, chunks=(2, 3000)), decode="auto", cache="1MiB")
    # A file that has only just been written is not cached.
    while array.stats()["cache_hits"] == 0:
        assert_same(array[1].numpy(), data[1])
    before = array.stats()["bytes_read"]
    assert_same(array[0, 5:].numpy(), data[0, 5:])
    assert array.stats()["bytes_read"] == before


def test_a_time_out_of_range_is_the_error_that_it_is_on_the_cpu(tmp_path):
    write(tmp_path, np.array([1, 2, 10**9]), chunks=(2,), attributes={"units": "days since 2000-01-01"})
    array = open_gpu(tmp_path, decode_cf=True)
    assert str(array[1].numpy()).startswith("2000-01-03")
    assert str(outcome(array)) == str(outcome(zd.open(tmp_path, device="cpu", decode_cf=True)))
    assert outcome(array).key == "c/1"


@pytest.mark.parametrize(
    ("codec", "route"), [(numcodecs.Blosc(), "GPU: the LZ4"), (numcodecs.BZ2(), "CPU: its codecs")]
)
def test_info_says_which_way_an_array_would_take(codec, route, tmp_path):
    write(tmp_path, values(100), zarr_format=2, compressors=codec)
    assert route in run_command("info", tmp_path).stdout


@simulated
def test_the_gpu_decodes_nearly_all_of_the_corpus_that_it_is_meant_to(corpus):
    decoded = {}
    with counting() as counts:
        for line in (corpus / "expected.tsv").read_text().splitlines()[1:]:
            try:
                array = open_gpu(corpus / line.split("\t")[0])
            except zd.Error:
                continue
            is_small = isinstance(array, zd.Array) and np.prod(array.shape) < 200_000
            if is_small and not isinstance(outcome(array), zd.Error) and (route := array.stats()["gpu_route"]):
                decoded.setdefault(route, []).append(array.stats()["chunks_cpu"] == 0)

    def by(words):
        return [all_on_gpu for route, arrays in decoded.items() if words in route for all_on_gpu in arrays]

    assert sum(by("GPU: ")) > max(0.97 * len(by("GPU: ")), 5 * len(by("CPU: ")))
    assert all(by(codec) and all(by(codec)) for codec in ("tiled Zstd", "tiled Deflate", "tiled gzip"))
    assert counts["nvcomp_calls"] == 0
