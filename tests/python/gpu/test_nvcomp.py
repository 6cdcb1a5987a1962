"""nvCOMP takes only streams that a CRC32C has cleared, and only where it has measured faster than our kernels.

The simulator interprets our kernels and runs its nvCOMP natively, so there nvCOMP wins every race.
"""

import gzip

import cuda_sim
import numcodecs
import numpy as np
import pytest
from rig import counting, open_gpu, outcome, simulated
from streams import mutations
from support import values, write

pytestmark = simulated

CODECS = {
    "zstd": numcodecs.Zstd(),
    "blosc-zstd": numcodecs.Blosc("zstd"),
    "zlib": numcodecs.Zlib(),
    "blosc-zlib": numcodecs.Blosc("zlib"),
    "gzip": numcodecs.GZip(),
    "lz4": numcodecs.LZ4(),
}
CRC32C = numcodecs.CRC32C(location="end")

# Four of these rows are enough to be measured, and each is a Zstd frame of several blocks.
ROW = np.repeat(values(300, "u1"), 1000)


def raced(path, codec, checksum=True, **options):
    """An array of four rows that has been read often enough for every decoder to have been tried."""
    layout = {"filters": [CODECS[codec]], "compressors": CRC32C} if checksum else {"compressors": CODECS[codec]}
    array = open_gpu(write(path, np.tile(ROW, (4, 1)), chunks=(1, ROW.size), zarr_format=2, **layout), **options)
    routes = []
    while len(routes) < 4 and "nvCOMP" not in "".join(routes):
        assert array[:, 0].numpy().tolist() == [ROW[0]] * 4
        routes.append(array.stats()["gpu_route"])
    assert "nvCOMP" not in routes[0] and ("nvCOMP" in routes[-1]) == checksum
    return array


def first_row(array, path, stored):
    """What the first row reads as, once its chunk is this stream under a right checksum."""
    (path / "0.0").write_bytes(CRC32C.encode(bytes(stored)))
    return outcome(array, (0, slice(None, None, 997)))


@pytest.mark.parametrize("codec", CODECS)
def test_nvcomp_takes_over_once_it_has_measured_faster(codec, tmp_path):
    array = raced(tmp_path, codec)
    with counting() as counts:
        assert outcome(array, 0) == ROW.tobytes()
    assert counts["nvcomp_calls"] == 1 and array.stats()["chunks_cpu"] == 0


@pytest.mark.parametrize("codec", ["zstd", "blosc-zlib", "lz4"])
def test_it_never_gets_a_stream_without_a_checksum(codec, tmp_path):
    with counting() as counts:
        raced(tmp_path, codec, checksum=False)
    assert counts["nvcomp_calls"] == 0


@pytest.mark.parametrize("codec", ["zstd", "gzip", "blosc-zstd"])
def test_the_checksum_keeps_every_damaged_stream_from_it(codec, tmp_path):
    # The simulator's nvCOMP aborts on one.
    array, chunk = raced(tmp_path, codec), tmp_path / "0.0"
    good = chunk.read_bytes()
    for stored in mutations(np.random.default_rng(3), good, 60):
        chunk.write_bytes(stored)
        assert stored == good or outcome(array, 0).key == "0.0"


@pytest.mark.parametrize("io", ["auto", "cufile"])
def test_a_zstd_stream_that_was_cut_before_its_checksum_was_taken_never_reaches_it(io, tmp_path):
    array, stored = raced(tmp_path, "zstd", io=io), CODECS["zstd"].encode(ROW)
    for length in range(1, len(stored), 7):
        assert first_row(array, tmp_path, stored[:length]).key == "0.0"


DATA = ROW.tobytes()
ZSTD = bytes(numcodecs.Zstd().encode(DATA))
UNDOCUMENTED = {
    "zstd": [
        b"".join(numcodecs.Zstd().encode(part) for part in (DATA[:99], DATA[99:])),
        numcodecs.Zstd(checksum=True).encode(DATA),
        # Without a size.
        ZSTD[:4] + b"\x00\x50" + ZSTD[9:],
        b"\x50\x2a\x4d\x18\x01\0\0\0x" + ZSTD,
    ],
    "gzip": [
        gzip.compress(DATA[:99]) + gzip.compress(DATA[99:]),
        b"\x1f\x8b\x08\x08\0\0\0\0\0\xffname\0" + gzip.compress(DATA)[10:],
    ],
}


@pytest.mark.parametrize("codec", UNDOCUMENTED)
def test_a_stream_that_it_does_not_document_is_decoded_on_the_cpu(codec, tmp_path):
    array = raced(tmp_path, codec)
    for number, stored in enumerate(UNDOCUMENTED[codec]):
        assert first_row(array, tmp_path, stored) == DATA[::997]
        assert array.stats()["pieces_refused"] == number + 1


@pytest.mark.parametrize(("codec", "status"), [("zstd", 12), ("zlib", 12), ("zlib", 0), ("gzip", 0)])
def test_what_it_gets_wrong_is_caught_by_its_status_or_the_streams_checksum(codec, status, tmp_path):
    array = raced(tmp_path, codec)
    cuda_sim.fail("nvcomp_stream", status, skip=1)
    assert (outcome(array, slice(2)), array.stats()["pieces_refused"]) == (DATA * 2, 1)
