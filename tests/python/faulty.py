"""A FUSE file system that mirrors a folder, and fails or stalls on request.

`mount` makes it in a mount namespace of the calling process's own, so it is gone when that process is. A fault is a
file beside the mirrored one, or beside its folder, and lasts until `mend` removes it.
"""

import ctypes
import errno
import itertools
import os
import select
import struct
import subprocess
import sys
from pathlib import Path

LOOKUP, FORGET, GETATTR, OPEN, READ, STATFS, RELEASE, FLUSH, INIT, INTERRUPT, BATCH_FORGET = (
    1, 2, 3, 14, 15, 17, 18, 25, 26, 36, 42,
)  # fmt: skip
OPERATIONS = {OPEN: "open", READ: "read", FLUSH: "close"}
DIRECT_IO, CLONE_NEWNS, MS_BIND, MS_REC, MS_PRIVATE = 1, 0x20000, 0x1000, 0x4000, 0x40000


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}{arguments}: {os.strerror(ctypes.get_errno())}")


def unshare_mounts():
    """Gives the process a mount namespace of its own. Call it before the process has other threads."""
    _call("unshare", CLONE_NEWNS)
    _call("mount", None, b"/", None, MS_REC | MS_PRIVATE, None)


def mount_other(source, folder, options=""):
    """Mounts a kind of file system, or binds the path `source`, in the namespace of `mount` or `unshare_mounts`."""
    kind = os.fsencode(source)
    _call("mount", kind, bytes(folder), kind, MS_BIND if isinstance(source, Path) else 0, options.encode())


def unmount(folder):
    _call("umount", bytes(folder))


def mount(folder):
    """Returns the mirror of a folder. Call it before the process has other threads."""
    mirror = Path(f"{folder}-mirror")
    device = os.open("/dev/fuse", os.O_RDWR)
    mirror.mkdir()
    command = [sys.executable, "-S", __file__, str(device), folder]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[device])
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}".encode()
    unshare_mounts()
    _call("mount", b"faulty", bytes(mirror), b"fuse", 0, options)
    os.close(device)
    server.stdin.close()
    return mirror


def inject(path, operation, fault):
    """Makes "open", "read" or "close" of a file, or of those in a folder, do "stall", "short" or an errno's name."""
    Path(f"{path}.{operation}").write_text(fault)


def mend(path):
    for operation in OPERATIONS.values():
        Path(f"{path}.{operation}").unlink(missing_ok=True)


class Server:
    def __init__(self, device, folder):
        self.device, self.paths, self.stalled = device, [None, folder], {}
        self.interruptions = itertools.cycle([True, True, False])

    def run(self):
        while True:
            if select.select([self.device], [], [], 0.05)[0]:
                request = os.read(self.device, 1 << 20)
                _, code, unique, node = struct.unpack_from("IIQQ", request)
                self.handle(unique, code, node, request[40:])
            else:
                for unique in list(self.stalled):
                    self.handle(unique, *self.stalled.pop(unique))

    def handle(self, unique, code, node, body):
        if code == INTERRUPT:
            # As on a hard NFS mount, a signal can end the wait, so a process can be killed.
            if self.stalled.pop(unique := struct.unpack_from("Q", body)[0], None):
                self.reply(unique, errno.EINTR)
        elif (fault := self.fault(code, node)) == "stall":
            self.stalled[unique] = code, node, body
        elif fault.startswith("E") and (fault != "EINTR" or next(self.interruptions)):
            self.reply(unique, getattr(errno, fault))
        elif code not in (FORGET, BATCH_FORGET):
            try:
                answer = self.answer(code, self.paths[node], body, fault)
            except OSError as error:
                return self.reply(unique, error.errno)
            self.reply(unique, 0, answer)

    def fault(self, code, node):
        for path in (self.paths[node], os.path.dirname(self.paths[node])) if code in OPERATIONS else ():
            try:
                return Path(f"{path}.{OPERATIONS[code]}").read_text()
            except FileNotFoundError:
                continue
        return ""

    def answer(self, code, path, body, fault):
        if code == INIT:
            return struct.pack("IIIIHHI40x", 7, 31, 0, 0, 16, 12, 1 << 17)
        if code == LOOKUP:
            self.paths.append(os.path.join(path, os.fsdecode(body.rstrip(b"\0"))))
            node = self.paths.index(self.paths[-1])
            return struct.pack("QQQQII", node, 0, 600, 600, 0, 0) + attributes(self.paths[node])
        if code == GETATTR:
            return struct.pack("QII", 600, 0, 0) + attributes(path)
        if code == READ:
            _, offset, size = struct.unpack_from("QQI", body)
            with open(path, "rb") as file:
                return os.pread(file.fileno(), min(size, 1021) if fault == "short" else size, offset)
        answers = {OPEN: struct.pack("QII", 0, DIRECT_IO, 0), STATFS: bytes(80), FLUSH: b"", RELEASE: b""}
        if code not in answers:
            raise OSError(errno.ENOSYS, "not offered")
        return answers[code]

    def reply(self, unique, error, body=b""):
        os.write(self.device, struct.pack("IiQ", 16 + len(body), -error, unique) + body)


def attributes(path):
    status = os.stat(path)
    return struct.pack("6Q10I", status.st_ino, status.st_size, 0, 1, 1, 1, 0, 0, 1, status.st_mode, 1, 0, 0, 0, 4096, 0)


if __name__ == "__main__":
    # Standard input ends once the file system is mounted.
    sys.stdin.read()
    try:
        Server(int(sys.argv[1]), sys.argv[2]).run()
    except OSError as error:
        if error.errno not in (errno.ENODEV, errno.ECONNABORTED, errno.ENOENT):
            raise
