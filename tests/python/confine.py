"""Ways for a test's child process to confine itself, as a container or a scheduler would."""

import ctypes
import os
import platform
import resource
import struct

# The last four have one number on every architecture.
CALLS = {"x86_64": {"fcntl": 72, "preadv2": 327}, "aarch64": {"fcntl": 25, "preadv2": 286}}[platform.machine()]
CALLS |= {"io_uring_setup": 425, "io_uring_enter": 426, "openat2": 437, "cachestat": 451}

LOAD, JUMP_IF_EQUAL, JUMP_IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
ERRNO, ALLOW = 0x0005_0000, 0x7FFF_0000
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
NOBODY = 65534


def deny(call, error, flags=0):
    """Makes a system call fail from now on; with `flags`, only if its third argument has one of them."""
    argument = [(LOAD, 0, 0, 32), (JUMP_IF_SET, 0, 1, flags)] if flags else []
    steps = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, len(argument) + 1, CALLS[call]), *argument]
    steps += [(RETURN, 0, 0, ERRNO | error), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def limit(name, value):
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (value, value))


def cap_memory(more):
    """Allows the process `more` bytes of private memory beyond what it has."""
    with open("/proc/self/statm") as status:
        limit("DATA", int(status.read().split()[5]) * resource.getpagesize() + more)


def drop_privileges():
    """Root passes permissions and most limits. Whatever is to be imported must have been."""
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
