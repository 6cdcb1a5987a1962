"""Rewrites a source in the layout that suits its samples."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from zarrdirect import _native, _open, _source
from zarrdirect._errors import InvalidError

# A command that names more stores than this would be too long to read.
_MOST_NAMED_PATHS = 12


def repack(
    source: Any,
    target: str | os.PathLike[str],
    sample: Mapping[Any, int],
    *,
    memory: int | str = "2GiB",
    compression: Literal["lz4", "zstd", "none"] = "lz4",
    exclude: str | Iterable[str] = (),
    progress: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Writes a source as sharded Zarr v3 that is laid out for one shape of sample, and reads it back to check it.

    The values, attributes and coordinates are kept, and the source is only read. The work is done in the folder
    `TARGET.partial`. After any failure there is no target, and the same call goes on where this one stopped.

    Args:
        source: What `open` takes, or an open handle.
        target: The local path of the new store. It must not exist, and must not lie inside a store.
        sample: The length of one sample along some dimensions, by name or axis number, such as
            `{"time": 1, "y": 256, "x": 256}`. A sample spans the whole of any other dimension.
        memory: The most working memory, as bytes or text.
        compression: `"lz4"` decodes fastest, and `"zstd"` gives smaller files.
        exclude: The paths of arrays or groups to leave out.
        progress: Whether to show progress on standard error: a bar on a terminal, and else a line every 30 seconds.
        options: The other options of `open`, such as `dim` to join several stores, or `storage_options`.

    Returns:
        The `target`; its decoded `bytes`, its `stored_bytes`, and the `resumed_bytes` that an interrupted run had
        written; and its `arrays`, each with a `path`, `shape`, `chunks` and `shards`.
    """
    if not isinstance(sample, Mapping):
        raise InvalidError(f'sample must give a length for some dimensions, such as {{"time": 1}}, not {sample!r}')
    if isinstance(source, _native.Array | _native.Dataset):
        handle = _source.settled(source, options)
    else:
        handle = _open.open(source, memory=memory, **options)
    own = {
        "sample": dict(sample),
        "memory": memory,
        "compression": compression,
        "exclude": [exclude] if isinstance(exclude, str) else list(exclude),
        "progress": progress,
    }
    return _native.repack(handle, os.path.expanduser(os.fsdecode(target)), own)


def advice(source: Any, options: Mapping[str, Any]) -> str | None:
    """Returns the command that repacks a loader's `source` for the samples that its `options` describe.

    A source that no short command can name gets the Python call instead. Storage options are left out, since they may
    be secret.
    """
    dim = options["dim"]
    sample = {**({} if dim is None else {dim: 1}), **(options["crop"] or {})}
    if not sample:
        return None
    path = ""
    if isinstance(source, _native.Array | _native.Dataset):
        recipe: Any = source.__reduce__()[1]
        source, options, path = recipe
    paths = source if isinstance(source, list) else [source]
    # `--sample` would split a name at a comma, and take a name of digits for an axis.
    is_misread = any(isinstance(name, str) and ("," in name or name.isdigit()) for name in sample)
    if is_misread or len(paths) > _MOST_NAMED_PATHS or not all(isinstance(path, str) for path in paths):
        return f'zarrdirect.repack(source, "repacked.zarr", sample={sample!r})'
    # Without a dimension to join them along, each store is repacked on its own.
    paths = paths[:1] if dim is None else paths
    named = {"--array": path.strip("/") or None, "--dim": dim if len(paths) > 1 else None}
    named |= {"--version": options.get("version"), "--join": "override" if options.get("join") == "override" else None}
    flags = [(flag, str(value)) for flag, value in named.items() if value is not None]
    allow = options.get("allow") or []
    flags += [("--allow", str(prefix)) for prefix in ([allow] if isinstance(allow, str | os.PathLike) else allow)]
    return _native.repack_command(paths, flags, sample)
