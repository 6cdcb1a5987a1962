"""Describes a live Icechunk session, so that its repository is read by zarrdirect's own stores.

A session tells its location and credentials only in the state that it pickles. Whatever is not recognised there is left
to Icechunk's own store, which is slower and gives the same values.
"""

import asyncio
import json
import os
import time
from typing import Any
from urllib.parse import unquote

import icechunk
from icechunk._icechunk_python import PyStore
from zarr.abc.store import RangeByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync

from zarrdirect import _native
from zarrdirect._errors import InvalidError, make
from zarrdirect._foreign.descriptions import Endpoint, Manifests, Session
from zarrdirect._foreign.relay import ZarrStore

# The kind of a virtual chunk in `array_chunk_iterator`.
_VIRTUAL = 2

_ANSWER_SECONDS = 60
_FIRST_PROCESS = os.getpid()


class _UnrecognisedError(Exception):
    """A part of the state has no translation."""


class _ReadByIcechunk(ZarrStore):
    """A session that Icechunk itself reads. `state` is its pickled form, which a repository in memory lacks."""

    def __init__(self, state: bytes | None, store: Any = None) -> None:
        super().__init__(icechunk.IcechunkStore(PyStore.from_bytes(state)) if state else store)
        self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        if self._state is None:
            raise InvalidError("this Icechunk repository is in memory, and cannot be pickled; keep it in a folder")
        return _ReadByIcechunk, (self._state,)

    def _store_of_this_process(self) -> Any:
        # Icechunk's threads are gone in a forked child, where a call would never return.
        if os.getpid() != _FIRST_PROCESS:
            raise RuntimeError(
                "Icechunk cannot read in a forked process; open the repository by its URL, or start workers by spawn"
            )
        return self._store


def describe(store: Any) -> Session | Manifests | ZarrStore:
    """The session of an `IcechunkStore` as it is now."""
    state = store.session._session.as_bytes()
    is_in_memory = b"in_memory_object_store_provider" in state
    if is_in_memory or store.session.has_uncommitted_changes:
        _check_that_it_answers(store)
    try:
        described = json.loads(_native.describe_session(state) or "{}")
        if is_in_memory:
            return sync(_copied(store, _authorised(described)))
        return _translated(store, state, described)
    except (_UnrecognisedError, ValueError, KeyError):
        return _ReadByIcechunk(None, store) if is_in_memory else _ReadByIcechunk(store._store.as_bytes())


def _check_that_it_answers(store: Any) -> None:
    """Fails where further calls to Icechunk would never return, as in a forked child, which lacks its threads."""
    try:
        sync(asyncio.wait_for(_get(store, "zarr.json"), _ANSWER_SECONDS))
    except TimeoutError:
        cause = "the Icechunk session does not answer; if this process was forked, open the session before the fork"
        raise make("Timeout", cause, None, None, None) from None


def _authorised(described: dict[str, Any]) -> list[Endpoint]:
    containers, credentials, *_ = described["resolver"]
    return [_container(url, kind, credentials[url]) for _, url, kind in containers if url in credentials]


def _translated(store: Any, state: bytes, described: dict[str, Any]) -> Session:
    session = store.session
    has_changes = session.has_uncommitted_changes
    changed_chunks = sum(map(len, session.status().updated_chunks.values())) if has_changes else 0
    if (described.get("snapshot"), described.get("changed_chunks")) != (session.snapshot_id, changed_chunks):
        raise _UnrecognisedError
    return Session(
        state,
        repository=_repository(described["storage"].get("backend", described["storage"])),
        authorised=_authorised(described),
        containers={name: url for name, url, _ in described["resolver"][0] if name},
        nodes=sync(_nodes(store, "")) if has_changes else None,
    )


async def _get(store: Any, key: str) -> bytes | None:
    content = await store.get(key, default_buffer_prototype())
    return None if content is None else bytes(content.to_bytes())


async def _copied(store: Any, authorised: list[Endpoint]) -> Manifests:
    """A copy of the contents of a repository in memory, with references in place of its virtual chunks."""
    manifests = Manifests("<IcechunkStore>", [Endpoint(_literal(it.url), it.options) for it in authorised])
    keys_by_file: dict[str, list[str]] = {}
    for path, _, document in await _nodes(store, ""):
        prefix = f"{path}/".lstrip("/")
        manifests.inline[f"{prefix}zarr.json"] = document
        if json.loads(document).get("node_type") == "group":
            continue
        async for positions, kinds, urls, offsets, lengths, _ in store.array_chunk_iterator(path):
            rows = zip(positions.tolist(), kinds.tolist(), urls, offsets.tolist(), lengths.tolist(), strict=True)
            for position, kind, url, offset, length in rows:
                key = "/".join([f"{prefix}c", *map(str, position)])
                if kind == _VIRTUAL:
                    manifests.ranges.append((key, _literal(url), offset, length))
                    keys_by_file.setdefault(_literal(url), []).append(key)
                else:
                    manifests.inline[key] = await _get(store, key) or b""
    now = time.time_ns()
    unchanged = await asyncio.gather(*(_is_unchanged(store, keys) for keys in keys_by_file.values()))
    manifests.unmodified_since.update(zip(keys_by_file, (now if it else 0 for it in unchanged), strict=True))
    return manifests


async def _is_unchanged(store: Any, keys: list[str]) -> bool:
    """Whether a file still has the checksum of each of its virtual chunks, which Icechunk keeps to itself."""
    try:
        for key in keys:
            await store.get(key, default_buffer_prototype(), RangeByteRequest(0, 1))
    except icechunk.IcechunkError as error:
        if "has changed" not in str(error):
            raise _UnrecognisedError from error
        return False
    return True


def _literal(url: str) -> str:
    return url if url.startswith("http") else unquote(url)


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
