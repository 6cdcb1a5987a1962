"""Describes a live Icechunk session, so that its repository is read by zarrdirect's own stores.

A session tells its location and credentials only in the state that it pickles. Whatever is not recognised there is left
to Icechunk's own store, which is slower and gives the same values.
"""

import asyncio
import json
import os
from typing import Any

import icechunk
from icechunk._icechunk_python import PyStore
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from zarrdirect import _native
from zarrdirect._foreign.descriptions import Endpoint, Manifests, Session
from zarrdirect._foreign.relay import ZarrStore


class _UnrecognisedError(Exception):
    """A part of the state has no translation."""


class _SessionCopy(ZarrStore):
    """A session as it was at one moment, read by Icechunk itself. Unlike a writable session's store, it pickles."""

    def __init__(self, state: bytes) -> None:
        super().__init__(icechunk.IcechunkStore(PyStore.from_bytes(state)))
        self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return _SessionCopy, (self._state,)


def describe(store: Any) -> Session | Manifests | ZarrStore:
    """The session of an `IcechunkStore` as it is now."""
    state = store.session._session.as_bytes()
    # The state has none of the contents of a repository in memory.
    if b"in_memory_object_store_provider" in state:
        # Icechunk alone knows the checksums of its virtual chunks.
        has_virtual_chunks = store.session.all_virtual_chunk_locations()
        return ZarrStore(store) if has_virtual_chunks else Manifests("<IcechunkStore>", sync(_copy(store)), [], [])
    try:
        return _translated(store, state)
    except (_UnrecognisedError, ValueError):
        return _SessionCopy(store._store.as_bytes())


def _translated(store: Any, state: bytes) -> Session:
    session = store.session
    has_changes = session.has_uncommitted_changes
    changed_chunks = sum(map(len, session.status().updated_chunks.values())) if has_changes else 0
    described = json.loads(_native.describe_session(state) or "{}")
    if (described.get("snapshot"), described.get("changed_chunks")) != (session.snapshot_id, changed_chunks):
        raise _UnrecognisedError
    containers, credentials, *_ = described["resolver"]
    return Session(
        state,
        repository=_repository(described["storage"].get("backend", described["storage"])),
        authorised=[_container(url, kind, credentials[url]) for _, url, kind in containers if url in credentials],
        containers={name: url for name, url, _ in containers if name},
        nodes=sync(_nodes(store, "")) if has_changes else None,
    )


async def _get(store: Any, key: str) -> bytes | None:
    content = await store.get(key, default_buffer_prototype())
    return None if content is None else bytes(content.to_bytes())


async def _copy(store: Any) -> dict[str, bytes]:
    keys = [key async for key in store.list()]
    contents = await asyncio.gather(*(_get(store, key) for key in keys))
    return {key: content for key, content in zip(keys, contents, strict=True) if content is not None}


async def _nodes(store: Any, prefix: str) -> list[tuple[str, str, bytes]]:
    """The path, id and `zarr.json` of the node with this prefix, and of all below it."""
    path = "/" + prefix.removesuffix("/")
    document = await _get(store, f"{prefix}zarr.json")
    nodes = [] if document is None else [(path, await store.session.get_node_id_async(path), document)]
    if document is None or json.loads(document).get("node_type") == "group":
        for name in [name async for name in store.list_dir(prefix) if name != "zarr.json"]:
            nodes += await _nodes(store, f"{prefix}{name}/")
    return nodes


def _repository(storage: dict[str, Any]) -> Endpoint:
    if storage.get("extra_read_headers") or storage.get("key_layout", "Standard") not in ("Standard", None):
        raise _UnrecognisedError
    kind = storage.get("object_store_provider_type", storage.get("type"))
    prefix = storage.get("prefix") or ""
    credentials = storage.get("credentials")
    match kind, storage:
        case "local_file_system_object_store_provider", {"path": str(path)}:
            return Endpoint(os.path.abspath(path), {})
        case "S3Storage" | "s3_object_store_provider", {"bucket": str(bucket), "config": config}:
            return Endpoint(f"s3://{bucket}/{prefix}", _s3_options(config, credentials))
        case "gcs_object_store_provider", {"bucket": str(bucket), "config": config}:
            return Endpoint(f"gs://{bucket}/{prefix}", _options(config, credentials))
        case "azure_object_store_provider", {"account": str(account), "container": str(name), "config": config}:
            return Endpoint(f"az://{name}/{prefix}", {"account_name": account, **_options(config, credentials)})
    raise _UnrecognisedError


def _container(url: str, kind: Any, credentials: list[Any] | None) -> Endpoint:
    """A virtual chunk container, whose credentials begin with the name of their cloud."""
    credentials = credentials[1:] or None if credentials else None
    match kind:
        case {"local_file_system": _}:
            return Endpoint(url, {})
        case {"s3": config} | {"s3_compatible": config}:
            return Endpoint(url, _s3_options(config, credentials))
        case {"gcs": config} | {"http": config} | {"azure": config}:
            options = _options(config, credentials)
            return Endpoint(url, {"account_name" if name == "account" else name: it for name, it in options.items()})
    raise _UnrecognisedError


def _s3_options(config: Any, credentials: list[Any] | None) -> dict[str, Any]:
    match config:
        case [str() | None as region, str() | None as endpoint, bool(anonymous), bool(), bool(), _, bool(pays), _]:
            given = {"region": region, "endpoint_url": endpoint, "requester_pays": pays or None}
            return _options(given, ["anonymous"] if anonymous else credentials)
    raise _UnrecognisedError


def _options(config: Any, credentials: list[Any] | None) -> dict[str, Any]:
    """Storage options from a configuration by `object_store`'s names, and from credentials that need no function."""
    if not isinstance(config := config or {}, dict) or any(isinstance(it, list | dict) for it in config.values()):
        raise _UnrecognisedError
    match credentials:
        case None | ["from_env"]:
            return config
        case ["anonymous"]:
            return {**config, "anon": True}
        case ["static", str(key), str(secret), str() | None as token, _]:
            return {**config, "key": key, "secret": secret, "token": token}
        case ["static", "bearer_token", [str(token), _] | str(token)]:
            return {**config, "bearer_token": token}
        case ["static", "service_account" | "service_account_key" | "application_credentials" as name, str(value)]:
            return {**config, name: value}
        case ["static", "access_key" | "sas_token" as name, str(value)]:
            return {**config, name: value}
    raise _UnrecognisedError
