"""`zarrdirect.open`, which opens a source as an `Array` or a `Dataset`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

from zarrdirect import _foreign, _native

Path: TypeAlias = str | os.PathLike[str]
# The objects of zarr-python and xarray have no types here, since neither library need be installed.
Source: TypeAlias = Path | Iterable[Path] | Any


def open(
    source: Source,
    *,
    version: str | None = None,
    allow: Path | Iterable[Path] | None = None,
    dim: str | int | None = None,
    join: Literal["exact", "override"] = "exact",
    device: Any = "auto",
    decode: Literal["auto", "gpu", "cpu"] = "auto",
    io: Literal["auto", "uring", "cufile", "pread", "tokio-uring"] = "auto",
    decode_cf: bool = False,
    missing: Literal["fill", "error"] = "fill",
    threads: int | None = None,
    memory: int | str | None = None,
    cache: int | str | None = None,
    disk_cache: Path | None = None,
    disk_cache_size: int | str | None = None,
    timeout: float | None = 60,
    storage_options: Mapping[str, Any] | None = None,
) -> _native.Array | _native.Dataset | Any:
    """Opens a Zarr array as an `Array`, or a group as a `Dataset`.

    Args:
        source: A path or URL, of a Zarr folder, a zip archive, a kerchunk reference set or an Icechunk repository; a
            store, group or array of zarr-python, Icechunk or VirtualiZarr; a list of these, kept in order; a glob,
            sorted naturally; or an xarray object as it was opened from one of these.
        version: The branch, tag or snapshot id of an Icechunk repository. The default is `"main"`.
        allow: Prefixes that references may name, such as `"s3://other/"` or `"file:///data/"`. By default a remote
            set may name only its own bucket or origin, and a local set only local files.
        dim: The dimension to join several stores along, by name or axis number.
        join: `"exact"` refuses stores whose units, labels or coordinates differ. `"override"` takes the first store's.
        device: Where tensors go: `"cpu"`, `"pinned"`, `"cuda:N"`, or `"auto"` for this rank's GPU if there is one.
        decode: Where chunks are decoded when the tensor is on a GPU.
        io: How local files are read.
        decode_cf: Whether to apply `scale_factor`, `add_offset`, `_FillValue` and time `units` as xarray does.
        missing: Whether an absent chunk reads as the fill value or is an error.
        threads: The most threads that decode at once. The default is this rank's share of the cores.
        memory: The most working memory, on the host and on the device each, as bytes or text such as `"256MiB"`.
        cache: How much decoded data to keep from one read to the next. The default is none.
        disk_cache: A local folder that keeps what is read from a server or a network mount. Processes may share it.
        disk_cache_size: The most that `disk_cache` may hold, such as `"2TB"`. The default is half of the free space.
        timeout: Seconds that a read may make no progress before it fails.
        storage_options: The endpoint, credentials and other settings of an object store.
    """
    options = {
        "version": version,
        "allow": list(allow) if isinstance(allow, Iterator) else allow,
        "dim": dim,
        "join": join,
        "device": device,
        "decode": decode,
        "io": io,
        "decode_cf": decode_cf,
        "missing": missing,
        "threads": threads,
        "memory": memory,
        "cache": cache,
        "disk_cache": disk_cache,
        "disk_cache_size": disk_cache_size,
        "timeout": timeout,
        "storage_options": storage_options or None,
    }
    return open_with(source, options)


def open_with(source: Any, options: dict[str, Any]) -> Any:
    """Opens any source with those options of `open` that are given."""
    if not _foreign.is_xarray_object(source):
        return _native.open(source, options)
    from zarrdirect._foreign.xarray import open_object

    return open_object(source, options)
