"""The xarray engine. xarray imports this module whenever it lists its engines, so it imports little itself."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint, StoreBackendEntrypoint

from zarrdirect._errors import InvalidError

_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "concat_characters",
    "decode_coords",
    "drop_variables",
    "use_cftime",
    "decode_timedelta",
)
_ZARR_OPTIONS = ("consolidated", "zarr_format", "use_zarr_fill_value_as_mask")
_OPEN_OPTIONS = (
    "version",
    "allow",
    "storage_options",
    "io",
    "missing",
    "threads",
    "memory",
    "chunk_cache",
    "disk_cache",
    "disk_cache_size",
    "timeout",
)


class ZarrdirectBackendEntrypoint(BackendEntrypoint):
    """`engine="zarrdirect"`: the datasets of `xr.open_zarr`, with their numbers read by zarrdirect."""

    description = "Open Zarr stores, local or remote, and read them with zarrdirect"
    open_dataset_parameters = ("filename_or_obj", *_DECODERS, "group", *_ZARR_OPTIONS, *_OPEN_OPTIONS)
    supports_groups = True

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        group: str | None = None,
        **options: Any,
    ) -> xr.Dataset:
        """Opens one group."""
        group_class, store = _open(filename_or_obj, options)
        opened = group_class.open_group(store, group=group, **_zarr_options(store, options))
        return _decode(opened, {"drop_variables": drop_variables, **options})

    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, xr.Dataset]:
        """Opens a group and all below it, by their paths: absolute ones, or relative to `group` if it is given."""
        group_class, store = _open(filename_or_obj, options)
        top = "/" + (group or "").strip("/")
        opened = group_class.open_store(store, group=top, **_zarr_options(store, options))
        return {os.path.relpath(path, top) if group else path: _decode(it, options) for path, it in opened.items()}

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        """Opens a group and all below it as a tree."""
        return xr.DataTree.from_dict(self.open_groups_as_dict(filename_or_obj, **options))


def _open(source: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """Opens a source, and returns this engine's subclass of xarray's `ZarrStore` with the store to pass to it."""
    for name in options.keys() - {*_DECODERS, *_ZARR_OPTIONS, *_OPEN_OPTIONS, "cache"}:
        raise InvalidError(f"the zarrdirect engine has no option {name!r}")
    try:
        import zarr.abc.store  # noqa: F401
    except ImportError as error:
        raise ImportError('the zarrdirect engine needs zarr 3: pip install "zarrdirect[xarray]"') from error
    from zarrdirect._xarray_arrays import GroupStore
    from zarrdirect._zarr_store import Store

    # xarray keeps the name `cache` for an option of its own.
    own = {name.removeprefix("chunk_"): options[name] for name in ("cache", *_OPEN_OPTIONS) if name in options}
    return GroupStore, Store.of(source, own)


def _zarr_options(store: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: options.get(name) for name in _ZARR_OPTIONS}
    # References gain nothing from consolidated metadata, and xarray would warn that they have none.
    if given["consolidated"] is None and store.dataset._has_references():
        given["consolidated"] = False
    return given


def _decode(store: Any, options: Mapping[str, Any]) -> xr.Dataset:
    return StoreBackendEntrypoint().open_dataset(
        store, **{name: options[name] for name in _DECODERS if name in options}
    )
