"""Translates obstore's stores into URLs with storage options, so that zarrdirect's own client reads them."""

from datetime import timedelta
from typing import Any

from zarrdirect._foreign.descriptions import Endpoint

# The scheme of each cloud's store, and the name that its configuration has for the bucket.
_CLOUDS = {"S3Store": ("s3", "bucket"), "GCSStore": ("gs", "bucket"), "AzureStore": ("az", "container_name")}


def endpoint(store: Any) -> Endpoint | None:
    """The endpoint of a store, unless only Python can read it, as when a function gives its credentials."""
    kind = type(store).__name__
    if not type(store).__module__.startswith("obstore") or getattr(store, "credential_provider", None):
        return None
    if kind == "LocalStore":
        return Endpoint(f"file://{store.prefix or '/'}", {})
    if kind == "HTTPStore":
        return Endpoint(store.url, _client_options(store))
    if kind not in _CLOUDS:
        return None
    scheme, bucket = _CLOUDS[kind]
    options = {**store.config, **_client_options(store)}
    return Endpoint(f"{scheme}://{options.pop(bucket)}/{store.prefix or ''}", options) if bucket in options else None


def _client_options(store: Any) -> dict[str, Any]:
    return {
        "headers" if name == "default_headers" else name: (
            f"{value // timedelta(milliseconds=1)}ms" if isinstance(value, timedelta) else value
        )
        for name, value in (store.client_options or {}).items()
    }
