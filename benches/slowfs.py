"""A read-only FUSE file system that mirrors a folder and delays each request, as NFS or Lustre would.

    unshare -m python slowfs.py SOURCE MOUNTPOINT [--ms 2] [--cache keep|open|none] -- COMMAND ...

It mounts, runs COMMAND, and unmounts. It speaks the kernel's protocol itself, so it needs root and /dev/fuse but no
library. Delays overlap without limit. Names and attributes are cached for a minute. `--cache keep` keeps pages across
openings, as NFS does for an unchanged file; `open` drops them at each opening, as most FUSE mounts of buckets do; and
`none` sends every read to the server. `json.loads(os.getxattr(MOUNTPOINT, "user.counts"))` counts the requests so far.
"""

import argparse
import collections
import contextlib
import ctypes
import errno
import json
import os
import select
import struct
import subprocess
import sys
import threading
import time

LOOKUP, GETATTR, OPEN, READ, STATFS, RELEASE, GETXATTR, FLUSH, INIT = 1, 3, 14, 15, 17, 18, 22, 25, 26
OPENDIR, READDIR, RELEASEDIR = 27, 28, 29
FORGET, INTERRUPT, BATCH_FORGET = 2, 36, 42
ASYNC_READ, ASYNC_DIO, PARALLEL_DIROPS, MAX_PAGES = 1, 1 << 15, 1 << 18, 1 << 22
FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE = 1, 2
MS_RDONLY, MS_NOSUID, MS_NODEV, MNT_DETACH = 1, 2, 4, 2

COUNTED = {LOOKUP: "lookup", GETATTR: "getattr", OPEN: "open", READ: "read", RELEASE: "release", FLUSH: "flush"}
DELAYED = {LOOKUP, GETATTR, OPEN, READ}
UNANSWERED = {FORGET, INTERRUPT, BATCH_FORGET}
OPEN_FLAGS = {"keep": FOPEN_KEEP_CACHE, "open": 0, "none": FOPEN_DIRECT_IO}
VALID_SECONDS = 60


class Server:
    """Answers the kernel's requests on `device`. A node's number is its index in `paths`."""

    def __init__(self, device, source, cache):
        self.device = device
        self.cache = cache
        self.paths = [None, os.fsencode(source)]
        self.nodes = {}
        self.counts = collections.Counter()

    def serve(self, delay, ended):
        """Answers requests until the descriptor `ended` is readable."""
        due = collections.deque()
        buffer = bytearray(1 << 16)
        while True:
            while due and due[0][0] <= time.monotonic():
                self.reply(*due.popleft()[1])
            try:
                size = os.readv(self.device, [buffer])
            except BlockingIOError:
                wait = max(due[0][0] - time.monotonic(), 0) if due else None
                if ended in select.select([self.device, ended], [], [], wait)[0]:
                    return
                continue
            _, operation, unique, node = struct.unpack_from("IIQQ", buffer)
            request = operation, unique, node, bytes(buffer[40:size])
            if operation in COUNTED:
                self.counts[COUNTED[operation]] += 1
            if operation in DELAYED:
                due.append((time.monotonic() + delay, request))
            elif operation not in UNANSWERED:
                self.reply(*request)

    def reply(self, operation, unique, node, body):
        try:
            code, data = 0, self.answer(operation, node, body)
        except OSError as error:
            code, data = -error.errno, b""
        # The kernel forgets a request whose caller has gone.
        with contextlib.suppress(FileNotFoundError):
            os.writev(self.device, [struct.pack("IiQ", 16 + len(data), code, unique), data])

    def answer(self, operation, node, body):
        if operation == READ:
            handle, offset, size = struct.unpack_from("QQI", body)
            data = os.pread(handle, size, offset)
            self.counts["bytes"] += len(data)
            return data
        if operation == OPEN:
            return struct.pack("QII", os.open(self.paths[node], os.O_RDONLY), OPEN_FLAGS[self.cache], 0)
        if operation == RELEASE:
            os.close(struct.unpack_from("Q", body)[0])
            return b""
        if operation == LOOKUP:
            child = self.node(os.path.join(self.paths[node], body.rstrip(b"\0")))
            return struct.pack("4Q2I", child, 0, VALID_SECONDS, VALID_SECONDS, 0, 0) + self.attributes(child)
        if operation == GETATTR:
            return struct.pack("QII", VALID_SECONDS, 0, 0) + self.attributes(node)
        if operation == INIT:
            read_ahead = struct.unpack_from("3I", body)[2]
            features = ASYNC_READ | ASYNC_DIO | PARALLEL_DIROPS | MAX_PAGES
            return struct.pack("4I2H2I2H32x", 7, 31, read_ahead, features, 1024, 1024, 4096, 1, 256, 0)
        if operation == READDIR:
            return self.listing(node, *struct.unpack_from("QQI", body)[1:])
        if operation == GETXATTR:
            if body[8:].rstrip(b"\0") != b"user.counts":
                raise OSError(errno.ENODATA, "no such attribute")
            text = json.dumps(self.counts).encode().ljust(120)
            return text if struct.unpack_from("I", body)[0] else struct.pack("II", len(text), 0)
        if operation in (OPENDIR, STATFS, RELEASEDIR):
            return bytes({OPENDIR: 16, STATFS: 80, RELEASEDIR: 0}[operation])
        raise OSError(errno.ENOSYS, "not offered")

    def node(self, path):
        if path not in self.nodes:
            self.nodes[path] = len(self.paths)
            self.paths.append(path)
        return self.nodes[path]

    def attributes(self, node):
        status = os.stat(self.paths[node])
        times = status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns
        seconds, nanoseconds = zip(*(divmod(moment, 10**9) for moment in times), strict=True)
        rest = status.st_mode, status.st_nlink, status.st_uid, status.st_gid, 0, 4096, 0
        return struct.pack("6Q10I", node, status.st_size, status.st_blocks, *seconds, *nanoseconds, *rest)

    def listing(self, node, offset, size):
        entries = b""
        for number, name in enumerate(sorted(os.listdir(self.paths[node]))[offset:], offset + 1):
            entry = struct.pack("QQII", number, number, len(name), 0) + name + bytes(-len(name) % 8)
            if len(entries) + len(entry) > size:
                break
            entries += entry
        return entries


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("mountpoint")
    parser.add_argument("--ms", type=float, default=2)
    parser.add_argument("--cache", choices=OPEN_FLAGS, default="keep")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    libc = ctypes.CDLL(None, use_errno=True)
    target = os.fsencode(os.path.abspath(args.mountpoint))
    device = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if libc.mount(b"slowfs", target, b"fuse", MS_RDONLY | MS_NOSUID | MS_NODEV, options.encode()):
        raise OSError(ctypes.get_errno(), "cannot mount")
    try:
        child = subprocess.Popen(args.command)
        ended, signal_end = os.pipe()
        threading.Thread(target=lambda: (child.wait(), os.close(signal_end)), daemon=True).start()
        Server(device, os.path.abspath(args.source), args.cache).serve(args.ms / 1000, ended)
    finally:
        libc.umount2(target, MNT_DETACH)
        os.close(device)
    sys.exit(child.wait())


if __name__ == "__main__":
    main()
