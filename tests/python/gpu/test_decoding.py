"""Each decoder takes what it should, agrees with the CPU, and is safe on anything else."""

import gzip
import zlib

import cuda_sim
import numcodecs
import numpy as np
import pytest
from rig import counting, in_new_process, one_chunk, open_gpu, outcome, simulated
from support import assert_same, run_command, values, write
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec

import zarrdirect as zd

CODECS = {
    **{f"blosc-{name}": numcodecs.Blosc(name) for name in ("lz4", "lz4hc", "blosclz", "zstd", "zlib")},
    **{codec.codec_id: codec() for codec in (numcodecs.Zstd, numcodecs.LZ4, numcodecs.GZip, numcodecs.Zlib)},
}


def checksummed(stored):
    return bytes(numcodecs.CRC32C(location="end").encode(bytes(stored)))


def write_for_gpu(path, data, chunks, codec):
    """A v2 array of one of CODECS. Zstd gets the CRC32C without which it stays on the CPU."""
    if "zstd" in codec:
        layout = {"filters": [CODECS[codec]], "compressors": numcodecs.CRC32C(location="end")}
    else:
        layout = {"compressors": CODECS[codec]}
    return write(path, data, chunks=chunks, zarr_format=2, **layout)


def repetitive(rng, size):
    """Bytes with literals and matches of every length, at distances from one to beyond a window."""
    data = bytearray(rng.bytes(4))
    while len(data) < size:
        length = int(rng.integers(1, rng.choice([8, 8, 8, 40, 300, 2000])))
        if rng.integers(3) == 0:
            data += rng.bytes(length)
        else:
            pattern = data[-int(rng.integers(1, rng.choice([2, 8, 40, 9000, 70_000]))) :]
            data += (pattern * (length // len(pattern) + 1))[:length]
    return bytes(data[:size])


@pytest.mark.parametrize("io", ["auto", "uring", "pread", "cufile"])
@pytest.mark.parametrize("codec", CODECS)
def test_the_gpu_decodes_and_only_compressed_bytes_cross(codec, io, tmp_path):
    data = np.repeat(values((3, 2500)), 16, axis=1)
    array = open_gpu(write_for_gpu(tmp_path, data, (1, 40_000), codec), io=io)
    assert_same(array.read().numpy(), data)
    stats = array.stats()
    assert (stats["chunks_gpu"], stats["chunks_cpu"], stats["bytes_decoded"]) == (3, 0, data.nbytes)
    # The host must see a Blosc frame under a checksum, to find its blocks.
    crossed, other = ("bytes_cufile", "bytes_uploaded")[:: 1 if io == "cufile" and codec != "blosc-zstd" else -1]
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


@pytest.mark.parametrize("level", [0, 1, 9])
@pytest.mark.parametrize("strategy", [zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE])
def test_every_kind_of_deflate_block_is_walked_and_decoded(level, strategy, tmp_path):
    data = repetitive(np.random.default_rng(level), 40_000) + bytes(range(3)) * 100
    encoder = zlib.compressobj(level, strategy=strategy)
    stored = encoder.compress(data[:1000]) + encoder.flush(zlib.Z_SYNC_FLUSH) + encoder.compress(data[1000:])
    one_chunk(tmp_path, len(data), numcodecs.Zlib()).write_bytes(stored + encoder.flush())
    array = open_gpu(tmp_path)
    assert (outcome(array), array.stats()["chunks_gpu"]) == (data, 1)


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


def mutations(rng, stored, count):
    for _ in range(count):
        changed = bytearray(stored)
        # Headers, tables and the last sequences hold most of what can go wrong.
        at = int(rng.choice([rng.integers(40), -1 - rng.integers(16), *rng.integers(len(stored), size=2)]))
        match rng.integers(5):
            case 0:
                changed[at] ^= 1 << int(rng.integers(8))
            case 1:
                changed[at] = rng.choice([0, 0x0F, 0xF0, 0xFF])
            case 2:
                run = len(changed[at:][: rng.integers(2, 80)])
                changed[at % len(stored) : at % len(stored) + run] = bytes([rng.choice([0, 0xFF])]) * run
            case 3:
                del changed[at]
                changed.append(0)
            case 4:
                del changed[at:]
        yield bytes(changed)


@pytest.mark.parametrize("io", ["auto", "cufile"])
@pytest.mark.parametrize("codec", ["lz4", "blosc-lz4", "blosc-blosclz", "blosc-zlib", "zlib", "gzip"])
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


@pytest.mark.parametrize("io", ["auto", "cufile"])
def test_a_cut_zstd_stream_never_reaches_nvcomp(io, tmp_path):
    # The simulator's nvCOMP aborts on one. The stream has several blocks, and was cut before its checksum was taken.
    data = np.repeat(values(300, "u1"), 1000)
    chunk = write_for_gpu(tmp_path / "bare", data, data.shape, "zstd") / "0"
    stored, array = bytes(CODECS["zstd"].encode(data)), open_gpu(tmp_path / "bare", io=io)
    for length in range(1, len(stored), 3):
        chunk.write_bytes(checksummed(stored[:length]))
        assert outcome(array).key == "0"

    chunk = write_for_gpu(tmp_path / "blosc", data[:9000], (9000,), "blosc-zstd") / "0"
    stored, array = bytes(CODECS["blosc-zstd"].encode(data[:9000])), open_gpu(tmp_path / "blosc", io=io)
    for length in range(int.from_bytes(stored[20:24], "little")):
        chunk.write_bytes(checksummed(stored[:20] + length.to_bytes(4, "little") + stored[24:]))
        assert outcome(array).key == "0"


@pytest.mark.parametrize("decode", ["auto", "gpu"])
@pytest.mark.parametrize(("declared", "codec"), [("zstd", "zstd"), ("blosc-zstd",) * 2, ("blosc-lz4", "blosc-zstd")])
def test_zstd_that_no_checksum_covers_never_reaches_nvcomp(declared, codec, decode, tmp_path):
    rng = np.random.default_rng(5)
    data = np.frombuffer(repetitive(rng, 3000) * 200, "u1")
    # Zstd has passed its self-check, so that only the missing checksum keeps it from nvCOMP.
    open_gpu(write_for_gpu(tmp_path / "covered", data[:3000], (3000,), "zstd")).read()
    path = write(tmp_path / "a", data, chunks=(3000,), zarr_format=2, compressors=CODECS[declared])
    good = bytes(CODECS[codec].encode(data[:3000]))
    for number in range(200):
        (path / str(number)).write_bytes(good)
    on_cpu, array = zd.open(path, device="cpu"), open_gpu(path, decode=decode)
    assert (outcome(array), array.stats()["chunks_gpu"]) == (data.tobytes(), 0)
    assert declared != codec or "no CRC32C" in array.stats()["gpu_route"]
    for stored in mutations(rng, good, 5):
        (path / "7").write_bytes(stored)
        assert str(outcome(array)) == str(outcome(on_cpu))


@pytest.mark.parametrize("inner", [ZstdCodec(), GzipCodec(), BloscCodec(cname="zstd")], ids=["zstd", "gzip", "blosc"])
def test_a_checksum_keeps_every_corrupt_stream_from_nvcomp(inner, tmp_path):
    write(tmp_path, values(2000), chunks=(2000,), compressors=[inner, Crc32cCodec()])
    chunk, array = tmp_path / "c/0", open_gpu(tmp_path)
    good = chunk.read_bytes()
    for stored in mutations(np.random.default_rng(3), good, 100):
        chunk.write_bytes(stored)
        assert stored == good or outcome(array).key == "c/0"


DATA = values(5000, "u1").tobytes()
ZSTD = bytes(numcodecs.Zstd().encode(DATA))
ODD = {
    "two zstd frames": ("zstd", b"".join(numcodecs.Zstd().encode(part) for part in (DATA[:99], DATA[99:]))),
    "a zstd checksum": ("zstd", numcodecs.Zstd(checksum=True).encode(DATA)),
    "no zstd size": ("zstd", ZSTD[:4] + b"\x00\x50" + ZSTD[7:]),
    "a skippable frame": ("zstd", b"\x50\x2a\x4d\x18\x01\0\0\0x" + ZSTD),
    "two gzip members": ("gzip", gzip.compress(DATA[:99]) + gzip.compress(DATA[99:])),
    "an empty gzip member first": ("gzip", gzip.compress(b"") + gzip.compress(DATA)),
    "a gzip name": ("gzip", b"\x1f\x8b\x08\x08\0\0\0\0\0\xffname\0" + gzip.compress(DATA)[10:]),
}


@pytest.mark.parametrize("io", ["auto", "cufile"])
@pytest.mark.parametrize("odd", ODD)
def test_a_stream_that_nvcomp_does_not_document_is_decoded_on_the_cpu(odd, io, tmp_path):
    codec, stored = ODD[odd]
    data = np.frombuffer(DATA * 3, "u1")
    write_for_gpu(tmp_path, data, (len(DATA),), codec)
    (tmp_path / "1").write_bytes(checksummed(stored) if codec == "zstd" else stored)
    array = open_gpu(tmp_path, io=io)
    assert outcome(array) == DATA * 3
    assert [array.stats()[count] for count in ("chunks_gpu", "chunks_cpu", "pieces_refused")] == [2, 1, 1]


@simulated
@pytest.mark.parametrize(("codec", "status"), [("zstd", 12), ("zlib", 12), ("zlib", 0), ("gzip", 0)])
def test_what_nvcomp_gets_wrong_is_caught_by_its_status_or_the_streams_checksum(codec, status, tmp_path):
    data = values((4, 3000))
    array = open_gpu(write_for_gpu(tmp_path, data, (1, 3000), codec))
    array.read()
    cuda_sim.fail("nvcomp_stream", status, skip=2)
    assert (outcome(array), array.stats()["pieces_refused"]) == (data.tobytes(), 1)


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
    compressors = [ZstdCodec(), Crc32cCodec()]
    write(tmp_path / "many", data, chunks=(1, 1000), shards=data.shape, compressors=compressors)
    write(tmp_path / "few", data, chunks=(128, 1000), compressors=compressors)
    code = """
        for path in sys.argv[1:]:
            array = zd.open(path, device="cuda:0", threads=2)
            array.read()
            print(array.stats()["chunks_gpu"], array.stats()["gpu_route"])
    """
    many, few = in_new_process(code, tmp_path / "many", tmp_path / "few").splitlines()
    assert many == "256 GPU: nvCOMP's Zstd takes its streams; read into pinned memory"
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


def test_the_gpu_decodes_nearly_all_of_the_corpus_that_it_is_meant_to(corpus):
    decoded = {}
    for line in (corpus / "expected.tsv").read_text().splitlines()[1:]:
        try:
            array = open_gpu(corpus / line.split("\t")[0])
        except zd.Error:
            continue
        if isinstance(array, zd.Array) and np.prod(array.shape) < 200_000 and not isinstance(outcome(array), zd.Error):
            stats = array.stats()
            if "no CRC32C" not in (route := stats["gpu_route"] or ""):
                decoded.setdefault(route[:3], []).append(stats["chunks_cpu"] == 0)
    assert sum(decoded["GPU"]) > max(0.97 * len(decoded["GPU"]), 5 * len(decoded["CPU"]))
