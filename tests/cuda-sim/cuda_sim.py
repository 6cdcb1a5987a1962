"""The simulated driver's control interface, for a process under ``run``. README.md lists the names."""

import ctypes
import functools
import json
import os


def active() -> bool:
    """Return whether this process runs under the simulator."""
    return "CUDA_SIM_DIR" in os.environ


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cudaSimGet.restype = ctypes.c_int64
    driver.cudaSimReport.restype = ctypes.c_size_t
    return driver


def set(setting: str, value: int) -> None:
    """Change a setting."""
    _driver().cudaSimSet(setting.encode(), ctypes.c_int64(value))


def get(counter: str) -> int:
    """Return a counter."""
    return int(_driver().cudaSimGet(counter.encode()))


def fail(what: str, code: int, skip: int = 0, times: int = 1) -> None:
    """After ``skip`` calls of ``what``, fail ``times`` of them with ``code``; -1 is for ever."""
    _driver().cudaSimFail(what.encode(), code, ctypes.c_int64(skip), ctypes.c_int64(times))


def stall(stream: int) -> None:
    """Queue work on a stream that does not end before `resume`."""
    _driver().cudaSimStall(ctypes.c_void_p(stream))


def resume() -> None:
    """Let stalled streams go on."""
    _driver().cudaSimResume()


def reset() -> None:
    """Clear faults, sticky errors and all counters but ``live_*``."""
    _driver().cudaSimReset()


def report() -> dict[str, int]:
    """Return all counters."""
    text = ctypes.create_string_buffer(1 << 16)
    _driver().cudaSimReport(text, ctypes.c_size_t(len(text)))
    return dict(json.loads(text.value))
