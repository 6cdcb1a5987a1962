"""kvikIO's Python API on zarrdirect's reader.

Use `import zarrdirect.kvikio as kvikio`, or call `install()` so that every `import kvikio` gives this package.
"""

import importlib
from types import ModuleType

from zarrdirect.kvikio import cufile_driver, defaults
from zarrdirect.kvikio._install import install
from zarrdirect.kvikio.buffer import bounce_buffer_free, memory_deregister, memory_register
from zarrdirect.kvikio.cufile import (
    CuFile,
    clear_page_cache,
    drop_file_page_cache,
    drop_system_page_cache,
    get_page_cache_info,
)
from zarrdirect.kvikio.defaults import CompatMode, RemoteIOBackend, RemoteReactorDispatch
from zarrdirect.kvikio.mmap import Mmap
from zarrdirect.kvikio.nsys import nsys_plugin_search_dir
from zarrdirect.kvikio.remote_file import (
    RemoteEndpointType,
    RemoteFile,
    infer_remote_endpoint_type,
    is_remote_file_available,
)
from zarrdirect.kvikio.statistics import Summary, SummaryMonitor
from zarrdirect.kvikio.stream import stream_deregister, stream_register
from zarrdirect.kvikio.utils import kvikio_deprecation_notice

__version__ = "26.10.00"
"""The version of kvikIO whose API this is. The package's own is `zarrdirect.__version__`."""

__git_commit__ = ""

__all__ = [
    "CompatMode",
    "CuFile",
    "Mmap",
    "RemoteEndpointType",
    "RemoteFile",
    "RemoteIOBackend",
    "RemoteReactorDispatch",
    "Summary",
    "SummaryMonitor",
    "__git_commit__",
    "__version__",
    "bounce_buffer_free",
    "clear_page_cache",
    "cufile_driver",
    "defaults",
    "drop_file_page_cache",
    "drop_system_page_cache",
    "get_page_cache_info",
    "infer_remote_endpoint_type",
    "install",
    "is_remote_file_available",
    "kvikio_deprecation_notice",
    "memory_deregister",
    "memory_register",
    "nsys_plugin_search_dir",
    "stream_deregister",
    "stream_register",
]


def __getattr__(name: str) -> ModuleType:
    # These submodules are not in `__all__`, where they would hide the packages of the same names.
    if name in ("numcodecs", "numpy", "zarr"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
