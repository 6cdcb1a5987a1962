"""Writes NetCDF and HDF5 files, and references to them with kerchunk, VirtualiZarr and Icechunk."""

import json
import warnings

import h5py
import icechunk
import kerchunk.df
import kerchunk.hdf
import kerchunk.netCDF3
import numpy as np
import virtualizarr.parsers
import xarray as xr
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from support import values

icechunk.set_logs_filter("error")

SHAPE = (6, 20, 30)


def weather(part=0):
    """Six steps of a float variable, and of one that is packed into integers. Each `part` follows the one before."""
    dims = ("time", "y", "x")
    variables = {"t": (dims, values(SHAPE, seed=part)), "p": (dims, values(SHAPE, "i2", seed=part + 9) * 0.5 + 100)}
    time = np.datetime64("2020-01-01", "ns") + (np.arange(6) + 6 * part) * np.timedelta64(6, "h")
    dataset = xr.Dataset(variables, {"time": time, "y": np.arange(20.0)})
    dataset.p.encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0, "_FillValue": -999}
    dataset.time.encoding = {"units": "hours since 2020-01-01", "dtype": "i4"}
    return dataset


def write_file(path, kind="netcdf4", part=0):
    """Writes `weather(part)` as "netcdf3", "netcdf4" with shuffle and zlib, or big-endian "hdf5" with only `t`."""
    dataset = weather(part)
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "netcdf3":
        dataset.to_netcdf(path, format="NETCDF3_64BIT", engine="netcdf4", unlimited_dims=["time"])
    elif kind == "netcdf4":
        for name in "tp":
            dataset[name].encoding |= {"zlib": True, "shuffle": True, "chunksizes": (1, 10, 30)}
        dataset.to_netcdf(path, engine="netcdf4")
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("t", data=dataset.t.values.astype(">f4"), chunks=(2, 7, 16), compression="gzip")
    return path


def kerchunk_refs(path, url=None):
    """kerchunk's references to a file, which name it by `url`."""
    if path.read_bytes().startswith(b"CDF"):
        refs = kerchunk.netCDF3.NetCDF3ToZarr(str(path)).translate()
    else:
        refs = kerchunk.hdf.SingleHdf5ToZarr(str(path), inline_threshold=100).translate()
    return pointing_to(refs, url) if url else refs


def pointing_to(refs, url):
    """The same references into a file at `url`."""
    return refs | {"refs": {key: [url, *it[1:]] if isinstance(it, list) else it for key, it in refs["refs"].items()}}


def write_json(path, refs):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(refs))
    return path


def write_parquet(path, refs, record_size=5):
    kerchunk.df.refs_to_dataframe(refs, str(path), record_size=record_size)
    return path


def manifest_store(path, url=None, registry=None):
    """VirtualiZarr's store of a file."""
    url = url or f"file://{path}"
    registry = ObjectStoreRegistry(registry or {"file://": LocalStore()})
    is_classic = path.read_bytes().startswith(b"CDF")
    return (virtualizarr.parsers.NetCDF3Parser() if is_classic else virtualizarr.parsers.HDFParser())(url, registry)


def repository(storage, folder=None, spec_version=2, config=None):
    """A new repository in a folder or a `Storage`, which may refer to the files in `folder` as the container "data"."""
    storage = storage if isinstance(storage, icechunk.Storage) else icechunk.local_filesystem_storage(str(storage))
    config = config or icechunk.RepositoryConfig.default()
    access = {}
    if folder:
        prefix = f"file://{folder}/"
        store = icechunk.local_filesystem_store(str(folder))
        config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, store, name="data"))
        access[prefix] = icechunk.credentials.LocalFileSystemAccess
    return icechunk.Repository.create(storage, config, authorize_virtual_chunk_access=access, spec_version=spec_version)


def commit_virtual(repo, path):
    """Commits references to the file at `path` to the branch main."""
    session = repo.writable_session("main")
    with warnings.catch_warnings(action="ignore"):
        manifest_store(path).to_virtual_dataset().vz.to_icechunk(session.store)
    session.commit("references")
    return repo
