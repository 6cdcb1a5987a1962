"""An HTTP server on loopback that serves a folder, and misbehaves on request.

It also lists as S3, Google Cloud Storage and Azure do, with each folder at its top for a bucket.

    python loopback.py FOLDER [--latency SECONDS]     prints its URL, and serves until its input closes
"""

import argparse
import asyncio
import contextlib
import os
import re
import socket
import struct
import sys
import threading
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote
from xml.sax.saxutils import escape


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: dict
    body: bytes


@dataclass
class Fault:
    pattern: str
    what: object
    times: float
    headers: dict


class Server:
    """Serves `root` at `url` from a thread, and keeps each request in `requests`. `tls` is an `ssl.SSLContext`."""

    def __init__(self, root, latency=0.0, tls=None, port=0):
        self.root = Path(root)
        self.latency = latency
        self.ranges = "all"
        """Or "none" to ignore them; "no-suffix" to refuse, or "from-start" to ignore, those from the end; or the most
        bytes to send of one."""
        self.lengths = True
        """Whether a whole object comes with its Content-Length."""
        self.validators = True
        """Whether answers have an ETag and a Last-Modified."""
        self.redirects = {}
        """For regular expressions in paths, the URL of a server that has the same paths."""
        self.methods = None
        """The only methods that are allowed, if not all are."""
        self.absent = 404
        self.page = 1000
        self.requests = []
        self.connections = self.most_at_once = self._at_once = 0
        self._faults = []
        self._socket = socket.create_server(("127.0.0.1", port), backlog=4096)
        self._tls = tls
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def fail(self, pattern, what, times=float("inf"), headers=None):
        """Spoils the next `times` answers for paths in which the regular expression `pattern` is found.

        `what` is a status; "reset" or "stall" before the answer; "cut", "reset-body" or "stall-body" halfway through
        its body; "trickle" for a body that takes two seconds; or a function to call first.
        """
        self._faults.append(Fault(pattern, what, times, headers or {}))

    def heal(self):
        self._faults.clear()

    def asked(self, pattern):
        """The requests for paths in which `pattern` is found."""
        return [request for request in self.requests if re.search(pattern, request.path)]

    def close(self):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self):
        async def serve():
            server = await asyncio.start_server(self._converse, sock=self._socket, backlog=4096, ssl=self._tls)
            await self._stop.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _converse(self, reader, writer):
        self.connections += 1
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ended = (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.suppress(*ended), contextlib.closing(writer):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                method, target, _ = first.split(" ")
                path, _, query = target.partition("?")
                headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                self.requests.append(request := Request(method, unquote(path), query, headers, body))
                self._at_once += 1
                self.most_at_once = max(self.most_at_once, self._at_once)
                await asyncio.sleep(self.latency)
                self._at_once -= 1
                await self._answer(request, reader, writer)

    async def _answer(self, request, reader, writer):
        fault = next((fault for fault in self._faults if fault.times and re.search(fault.pattern, request.path)), None)
        what = fault and fault.what
        if fault:
            fault.times -= 1
        if callable(what):
            what = what()
        if what in ("reset", "stall"):
            await _break_off(what, reader, writer)
        if isinstance(what, int):
            # As S3 does, the error repeats what the request was signed with.
            echo = escape(f"{request.query} {request.headers} {request.body}")
            return _send(writer, request, what, f"<Error><Code>Injected</Code>{echo}</Error>", fault.headers)
        if self.methods and request.method not in self.methods:
            return _send(writer, request, 403)
        for pattern, url in self.redirects.items():
            if re.search(pattern, request.path):
                return _send(writer, request, 307, headers={"Location": url + quote(request.path)})
        path, query = self.root / request.path.lstrip("/"), dict(parse_qsl(request.query))
        if "list-type" in query or query.get("comp") == "list":
            return _send(writer, request, 200, self._listing(path, query))
        if ".." in path.parts or not path.is_file():
            return _send(writer, request, self.absent)
        with path.open("rb") as file:
            await self._send_file(request, file, what, reader, writer)

    async def _send_file(self, request, file, what, reader, writer):
        status = os.fstat(file.fileno())
        size, headers = status.st_size, {"Date": formatdate(usegmt=True)}
        if self.validators:
            headers["ETag"] = f'"{status.st_mtime_ns:x}-{size:x}"'
            headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
        start, end, code = 0, size, 200
        if self.validators and request.headers.get("if-none-match") == headers["ETag"]:
            return _send(writer, request, 304)
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("range", ""))
        if asked and self.ranges != "none" and (asked[1] or self.ranges != "from-start"):
            first, last = asked.groups()
            if not first and self.ranges == "no-suffix":
                return _send(writer, request, 400)
            start, end = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
            if start >= end:
                return _send(writer, request, 416)
            end = min(end, start + self.ranges) if isinstance(self.ranges, int) else end
            code, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        chunked = code == 200 and not self.lengths
        headers |= {"Transfer-Encoding": "chunked"} if chunked else {"Content-Length": end - start}
        head = _head(code, headers)
        if request.method == "HEAD":
            return writer.write(head)
        if end - start > 65536 and not (what or chunked):
            writer.write(head)
            if writer.is_closing():
                raise ConnectionError
            return await self._loop.sendfile(writer.transport, file, start, end - start)
        body = os.pread(file.fileno(), end - start, start)
        if chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        if what == "trickle":
            writer.write(head)
            for step in range(20):
                await asyncio.sleep(0.1)
                writer.write(body[len(body) * step // 20 : len(body) * (step + 1) // 20])
        elif what:
            writer.write(head + body[: len(body) // 2])
            await writer.drain()
            await _break_off(what, reader, writer)
        else:
            writer.write(head + body)

    def _listing(self, bucket, query):
        prefix = query.get("prefix", "")
        entries = sorted((bucket / prefix).iterdir()) if (bucket / prefix).is_dir() else []
        start = int(query.get("continuation-token") or query.get("marker") or 0)
        token = start + self.page if start + self.page < len(entries) else ""
        if "list-type" in query:
            folder = "<CommonPrefixes><Prefix>{}/</Prefix></CommonPrefixes>"
            file = "<Contents><Key>{}</Key><Size>1</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            page = "<ListBucketResult>{}<NextContinuationToken>{}</NextContinuationToken></ListBucketResult>"
        else:
            folder = "<BlobPrefix><Name>{}/</Name></BlobPrefix>"
            file = (
                "<Blob><Name>{}</Name><Properties><Last-Modified>Wed, 01 Jan 2020 00:00:00 GMT</Last-Modified>"
                "<Content-Length>1</Content-Length><Content-Type>x</Content-Type></Properties></Blob>"
            )
            page = "<EnumerationResults><Blobs>{}</Blobs><NextMarker>{}</NextMarker></EnumerationResults>"
        shown = sorted(entries[start : start + self.page], key=Path.is_dir)
        rows = ((folder if entry.is_dir() else file).format(escape(prefix + entry.name)) for entry in shown)
        return page.format("".join(rows), token)


def _head(status, headers):
    lines = [f"HTTP/1.1 {status} -", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode()


def _send(writer, request, status, text="", headers=None):
    body = text.encode()
    head = _head(status, {"Content-Length": len(body), **(headers or {})})
    writer.write(head if request.method == "HEAD" else head + body)


async def _break_off(how, reader, writer):
    if how.startswith("stall"):
        await reader.read()
    elif how.startswith("reset"):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        writer.transport.abort()
    raise ConnectionError


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--latency", type=float, default=0.0)
    arguments = parser.parse_args()
    print(Server(arguments.folder, arguments.latency).url, flush=True)
    sys.stdin.read()
