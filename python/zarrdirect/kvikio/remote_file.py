"""Reads files on HTTP servers and in S3."""

import contextlib
import enum
import os
import re
from collections.abc import Sequence
from typing import Any, Self
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

from numpy.typing import ArrayLike

from zarrdirect import _errors, _native
from zarrdirect._native import shown_url
from zarrdirect.kvikio import defaults
from zarrdirect.kvikio._enums import LookedUpByValue
from zarrdirect.kvikio._errors import PermissionDeniedError, call, left_out
from zarrdirect.kvikio._futures import IOFuture
from zarrdirect.kvikio._transfer import Handle, Request, many_spans, one_span

_AMAZON_HOST = re.compile(r"(?P<bucket>.+\.)?s3([.-][^.]+)?\.amazonaws\.com")

_S3_VARIABLES = {
    "aws_region_name": "AWS_DEFAULT_REGION",
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
}


class RemoteEndpointType(LookedUpByValue, enum.Enum):
    """The kinds of server and of access. `AUTO` stands for the first of the others that fits a URL."""

    AUTO = 0
    S3 = 1
    S3_PUBLIC = 2
    S3_PRESIGNED_URL = 3
    WEBHDFS = 4
    HTTP = 5


_EVERY_TYPE = tuple(RemoteEndpointType)[1:]


def _split(url: str) -> SplitResult:
    """Splits a URL into its parts. The standard library's own error would quote its password."""
    with contextlib.suppress(ValueError):
        return urlsplit(url)
    raise _errors.InvalidError(f"{shown_url(url)}: it is no valid URL")


def _fits(kind: RemoteEndpointType, url: str) -> bool:
    """Returns whether a URL has the form of this kind of endpoint."""
    parts = _split(url)
    if parts.scheme == "s3":
        return kind in (RemoteEndpointType.S3, RemoteEndpointType.S3_PUBLIC) and bool(parts.netloc and parts.path[1:])
    if parts.scheme not in ("http", "https") or not parts.path[1:]:
        return False
    if kind == RemoteEndpointType.HTTP:
        return True
    if kind == RemoteEndpointType.WEBHDFS:
        return bool(re.search(r":\d+$", parts.netloc) and re.match(r"/webhdfs/v1/.", parts.path))
    host = _AMAZON_HOST.fullmatch(parts.netloc.lower())
    if not host or not (host["bucket"] or re.match(r"/[^/]+/.", parts.path)):
        return False
    signed = {"X-Amz-Algorithm", "X-Amz-Signature"} <= parse_qs(parts.query).keys()
    return kind != RemoteEndpointType.AUTO and signed == (kind == RemoteEndpointType.S3_PRESIGNED_URL)


def _candidates(url: str, kinds: Sequence[RemoteEndpointType]) -> list[RemoteEndpointType]:
    """Returns those of `kinds` that fit a URL, in their order, or raises if none does."""
    if not _split(url).scheme:
        raise _errors.FailedError(f"{shown_url(url)}: Bad scheme: a URL starts with one such as s3:// or https://")
    can_sign = all(os.environ.get(variable) for variable in _S3_VARIABLES.values())
    found = [kind for kind in kinds if _fits(kind, url) and (can_sign or kind != RemoteEndpointType.S3)]
    if not found:
        raise _errors.FailedError(f"{shown_url(url)}: Unsupported endpoint URL for {[kind.name for kind in kinds]}")
    return found


def infer_remote_endpoint_type(url: str) -> RemoteEndpointType:
    """Returns the kind that `RemoteFile.open` tries first. That is `S3` only if the environment has credentials."""
    return _candidates(url, _EVERY_TYPE)[0]


def is_remote_file_available() -> bool:
    """Returns true, since every build of this package reads remote files."""
    return True


def _s3_options(region: str | None, key: str | None, secret: str | None, token: str | None) -> dict[str, Any]:
    values = []
    for (argument, variable), given in zip(_S3_VARIABLES.items(), (region, key, secret), strict=True):
        values.append(given or os.environ.get(variable))
        if not values[-1]:
            raise _errors.InvalidError(f"S3 needs the argument `{argument}` or the variable {variable}")
    options = dict(zip(("region", "access_key_id", "secret_access_key"), values, strict=True))
    # The environment's session token goes only with temporary keys or the environment's own, so that it is not sent to
    # another server.
    if not token and (not key or key.startswith("ASIA") or key == os.environ.get("AWS_ACCESS_KEY_ID")):
        token = os.environ.get("AWS_SESSION_TOKEN")
    return options | {"session_token": token or None}


class RemoteFile(Handle):
    """A file on a server. Use one of the `open` methods to make one.

    Each of those takes `nbytes`, the file's size. With it, no request is made before the first read. The settings
    `http_max_attempts` and `http_status_codes` are those at the time of opening. No read gives a mix of two contents.
    A file that changes between two reads is an error too, if its length, ETag or Last-Modified shows that.
    """

    def __init__(self, url: str, kind: RemoteEndpointType, nbytes: int | None, options: dict[str, Any]) -> None:
        if _split(url).scheme not in (("http", "https") if not options else ("s3",)):
            raise _errors.FailedError(f"{shown_url(url)}: it is no URL of the kind {kind.name}")
        retries = {
            "max_attempts": defaults.get("http_max_attempts"),
            "retry_statuses": defaults.get("http_status_codes"),
        }
        settings = defaults._native_settings(remote=True)
        super().__init__(_native.RawFile.remote(url, options | retries, settings), shown_url(url))
        self._kind = kind
        self._size = call(self._open_file().size, settings) if nbytes is None else defaults._count(nbytes)

    @classmethod
    def open(
        cls,
        url: str,
        remote_endpoint_type: RemoteEndpointType = RemoteEndpointType.AUTO,
        allow_list: Sequence[RemoteEndpointType] | None = None,
        nbytes: int | None = None,
    ) -> Self:
        """Opens a URL as the given kind, or as the first in `allow_list` that fits it. By default all are allowed."""
        allowed = _EVERY_TYPE if allow_list is None else allow_list
        if remote_endpoint_type == RemoteEndpointType.AUTO:
            kind, *others = _candidates(url, allowed)
        elif remote_endpoint_type not in allowed:
            raise _errors.FailedError(f"{shown_url(url)}: {remote_endpoint_type.name} is not in the allowlist")
        elif not _fits(remote_endpoint_type, url):
            raise _errors.FailedError(f"{shown_url(url)}: Invalid URL for the kind {remote_endpoint_type.name}")
        else:
            kind, others = remote_endpoint_type, []
        if kind == RemoteEndpointType.S3:
            try:
                return cls.open_s3_url(url, nbytes)
            except PermissionDeniedError:
                # A public object is refused to a request that is signed with keys which its server does not know.
                if RemoteEndpointType.S3_PUBLIC not in others:
                    raise
                return cls.open_s3_public(url, nbytes)
        if kind == RemoteEndpointType.S3_PUBLIC:
            return cls.open_s3_public(url, nbytes)
        return cls.open_webhdfs(url, nbytes) if kind == RemoteEndpointType.WEBHDFS else cls(url, kind, nbytes, {})

    @classmethod
    def open_http(cls, url: str, nbytes: int | None = None) -> Self:
        """Opens a file on an HTTP or HTTPS server."""
        return cls(url, RemoteEndpointType.HTTP, nbytes, {})

    @classmethod
    def open_s3(
        cls,
        bucket_name: str,
        object_name: str,
        nbytes: int | None = None,
        aws_region_name: str | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_endpoint_url: str | None = None,
        aws_session_token: str | None = None,
    ) -> Self:
        """Opens an object in S3 with credentials.

        What is not given comes from `AWS_DEFAULT_REGION`, `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`,
        `AWS_ENDPOINT_URL` and `AWS_SESSION_TOKEN`. The first three are needed.
        """
        options = _s3_options(aws_region_name, aws_access_key_id, aws_secret_access_key, aws_session_token)
        options["endpoint_url"] = aws_endpoint_url
        return cls(f"s3://{bucket_name}/{object_name}", RemoteEndpointType.S3, nbytes, options)

    @classmethod
    def open_s3_url(
        cls,
        url: str,
        nbytes: int | None = None,
        aws_region_name: str | None = None,
        aws_access_key_id: str | None = None,
        aws_secret_access_key: str | None = None,
        aws_endpoint_url: str | None = None,
        aws_session_token: str | None = None,
    ) -> Self:
        """Opens `s3://bucket/key` as `open_s3` does, or an object's HTTP URL, which needs no endpoint."""
        parts = re.fullmatch(r"(s3|https?)://([^/@?#]+)/(.+)", url, re.IGNORECASE | re.DOTALL)
        if not parts:
            raise _errors.InvalidError(f"Unsupported protocol, or no object named: {shown_url(url)}")
        scheme, host, path = parts[1].lower(), parts[2], parts[3]
        options = _s3_options(aws_region_name, aws_access_key_id, aws_secret_access_key, aws_session_token)
        if scheme == "s3":
            options["endpoint_url"] = aws_endpoint_url
        else:
            # With the server standing in for the bucket, the request goes to this very URL, whatever its style.
            options |= {"endpoint_url": f"{scheme}://{host}", "virtual_hosted_style_request": True}
            host, path = re.sub(r"[^\w.-]", "_", host), unquote(_split(url).path[1:])
        file = cls(f"s3://{host}/{path}", RemoteEndpointType.S3, nbytes, options)
        file._name = shown_url(url)
        return file

    @classmethod
    def open_s3_public(cls, url: str, nbytes: int | None = None) -> Self:
        """Opens an object in S3 without credentials."""
        options = {"anon": True} if _split(url).scheme == "s3" else {}
        return cls(url, RemoteEndpointType.S3_PUBLIC, nbytes, options)

    @classmethod
    def open_s3_presigned_url(cls, presigned_url: str, nbytes: int | None = None) -> Self:
        """Opens an object in S3 by a URL that carries its own signature."""
        return cls(presigned_url, RemoteEndpointType.S3_PRESIGNED_URL, nbytes, {})

    @classmethod
    def open_webhdfs(cls, url: str, nbytes: int | None = None) -> Self:
        """Raises `NotImplementedError`."""
        raise left_out("WebHDFS", "read HDFS through a mount or an S3 gateway")

    def close(self) -> None:
        """Has no effect, as in kvikIO: connections are shared, and the file can still be read."""

    def remote_endpoint_type(self) -> RemoteEndpointType:
        """Returns the kind of endpoint that the file was opened as."""
        return self._kind

    def nbytes(self) -> int:
        """Returns the file's size, without making a request."""
        return self._size

    def read(self, buf: Any, size: int | None = None, file_offset: int = 0) -> int:
        """Reads `size` bytes, or else as many as `buf` holds, and returns their number."""
        return self._run(self._request(buf, size, file_offset))

    def pread(self, buf: Any, size: int | None = None, file_offset: int = 0) -> IOFuture:
        """Starts a `read` in the background, and returns its future."""
        return self._start(self._request(buf, size, file_offset))

    def read_ranges(self, buf: Any, file_offsets: ArrayLike, sizes: ArrayLike) -> int:
        """Reads many ranges at once, as `CuFile.read_ranges` does."""
        return self._run(many_spans(buf, file_offsets, sizes, defaults._native_settings(remote=True)))

    def pread_ranges(self, buf: Any, file_offsets: ArrayLike, sizes: ArrayLike) -> IOFuture:
        """Starts a `read_ranges` in the background, and returns its future."""
        return self._start(many_spans(buf, file_offsets, sizes, defaults._native_settings(remote=True)))

    def _request(self, buf: Any, size: int | None, file_offset: int) -> Request:
        request = one_span(_native.RawMemory(buf, False), size, file_offset, defaults._native_settings(remote=True))
        offset, length = request.spans
        if length > 0 and offset + length > self._size:
            raise _errors.InvalidError(
                f"{self._name}: cannot read {offset}+{length} bytes into a {self._size} bytes file"
            )
        return request
