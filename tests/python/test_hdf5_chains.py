"""The codec chains of NetCDF and HDF5 files, as kerchunk and VirtualiZarr describe them, take the fast paths."""

import json

import h5py
import netCDF4
import numcodecs
import numpy as np
import pytest
from kerchunk.hdf import SingleHdf5ToZarr
from kerchunk.netCDF3 import NetCDF3ToZarr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from support import write
from virtualizarr.parsers import HDFParser

import zarrdirect as zd

pytestmark = pytest.mark.filterwarnings("ignore:.*not in the Zarr version 3 specification")

CHUNKS = (5, 21)


def values(dtype):
    return np.random.default_rng(0).normal(0, 30, (10, 40)).cumsum(1).astype("i8").astype(dtype)


def check(array, expected, options):
    assert np.array_equal(array[...].numpy(), expected)
    assert np.array_equal(array[1:9, 2::3].numpy(), expected[1:9, 2::3])
    if options["decode"] == "gpu":
        assert (array.stats()["chunks_cpu"], array.stats()["chunks_gpu"] > 0) == (0, True)


def by_kerchunk(translator, path):
    path.with_suffix(".json").write_text(json.dumps(translator(str(path), inline_threshold=0).translate()))
    return path.with_suffix(".json")


def by_virtualizarr(path):
    return HDFParser()(path.as_uri(), ObjectStoreRegistry({"file://": LocalStore()}))


def write_netcdf(path, data, format="NETCDF4", **options):
    with netCDF4.Dataset(path, "w", format=format) as file:
        for name, length in zip("yx", data.shape, strict=True):
            file.createDimension(name, length)
        file.createVariable("v", data.dtype, ("y", "x"), **options)[:] = data
    return path


def write_hdf5(path, data, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=data, chunks=CHUNKS, **options)
    return path


def test_netcdf3(tmp_path, options):
    path = write_netcdf(tmp_path / "a.nc", values("f4"), "NETCDF3_CLASSIC")
    check(zd.open(by_kerchunk(NetCDF3ToZarr, path), **options)["v"], values("f4"), options)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">f4", "<f8"])
@pytest.mark.parametrize("fletcher32", [False, True])
def test_netcdf4_and_hdf5(tmp_path, options, dtype, fletcher32):
    data = values(dtype)
    endian = {"<": "little", ">": "big"}.get(dtype[0], "native")
    # netCDF-C computes the checksum before it shuffles and compresses, and h5py afterwards.
    paths = [
        write_netcdf(tmp_path / "a.nc", data, chunksizes=CHUNKS, zlib=True, fletcher32=fletcher32, endian=endian),
        write_hdf5(tmp_path / "b.h5", data, compression="gzip", shuffle=True, fletcher32=fletcher32),
        write_hdf5(tmp_path / "c.h5", data, fletcher32=fletcher32),
    ]
    for path in paths:
        check(zd.open(by_virtualizarr(path), **options)["v"], data, options)
        # kerchunk refuses Fletcher-32.
        if not fletcher32:
            check(zd.open(by_kerchunk(SingleHdf5ToZarr, path), **options)["v"], data, options)


FLETCHER32, SHUFFLE = numcodecs.Fletcher32(), numcodecs.Shuffle(2)
CHAINS = {
    "alone": [FLETCHER32],
    "before a shuffle": [FLETCHER32, SHUFFLE],
    "before Zstd": [FLETCHER32, numcodecs.Zstd()],
    "after a shuffle": [SHUFFLE, FLETCHER32],
    "after Blosc": [numcodecs.Blosc("lz4"), FLETCHER32],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_fletcher32_is_verified_wherever_it_stands(tmp_path, options, chain):
    # The sums of the last two rows are zero and a multiple of 65535, which the checksum tells apart.
    data = np.random.default_rng(0).integers(0, 65536, (3, 16_411), "u2")
    data[1:] = [[0], [65535]]
    write(
        tmp_path, data, chunks=(1, data.shape[1]), zarr_format=2, filters=CHAINS[chain], compressors=None, fill_value=1
    )
    array = zd.open(tmp_path, **options)
    check(array, data, options)

    stored = data[0].tobytes()
    for codec in CHAINS[chain]:
        stored = bytearray(codec.encode(stored))
        if codec is FLETCHER32:
            stored[-7] ^= 1
    (tmp_path / "0.0").write_bytes(stored)
    with pytest.raises(zd.CorruptError, match=r"0\.0.* fletcher32 checksum"):
        zd.open(tmp_path, **options)[0, :5]
