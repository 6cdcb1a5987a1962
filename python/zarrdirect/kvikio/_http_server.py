"""The small web server that kvikIO offers for tests and examples."""

import functools
import io
import os
import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, BinaryIO, Self


class _RangeHandler(SimpleHTTPRequestHandler):
    """Serves files, and answers a request for one range of bytes with that range."""

    def send_head(self) -> io.BytesIO | BinaryIO | None:
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        path = self.translate_path(self.path)
        if not asked or not os.path.isfile(path):
            return super().send_head()
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            wanted = range(status.st_size)[int(asked[1]) : int(asked[2]) + 1 if asked[2] else None]
            file.seek(wanted.start)
            body = file.read(len(wanted))
        self.send_response(HTTPStatus.PARTIAL_CONTENT if body else HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
        sent = f"{wanted.start}-{wanted.start + len(body) - 1}" if body else "*"
        self.send_header("Content-Range", f"bytes {sent}/{status.st_size}")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
        self.end_headers()
        return io.BytesIO(body)


class LocalHttpServer:
    """Serves a folder on 127.0.0.1 from a thread, for the length of a `with` block. Its address is `url`.

    Args:
        root_path: The folder.
        range_support: Whether the server answers requests for a range of bytes.
        max_lifetime: Has no effect, since the server cannot outlive this process.
        handler: A class that answers the requests instead. It is given the folder as `directory`.
        handler_options: Further keyword arguments of that class.
    """

    def __init__(
        self,
        root_path: str | os.PathLike[str],
        range_support: bool = True,
        max_lifetime: int = 120,
        handler: type[BaseHTTPRequestHandler] | None = None,
        handler_options: dict[str, Any] | None = None,
    ) -> None:
        chosen: Any = handler or (_RangeHandler if range_support else SimpleHTTPRequestHandler)
        self._handler = functools.partial(chosen, **{**(handler_options or {}), "directory": root_path})

    def __enter__(self) -> Self:
        self.ip = "127.0.0.1"
        self._server = ThreadingHTTPServer((self.ip, 0), self._handler)
        self.port = self._server.server_port
        self.url = f"http://{self.ip}:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self._server.shutdown()
        self._server.server_close()
