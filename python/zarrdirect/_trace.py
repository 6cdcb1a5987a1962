"""Traces of a run's stages."""

import contextlib
import os
from collections.abc import Iterator

from zarrdirect import _native


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records every read, decode and assembly of this process within the block, as JSON that Perfetto opens.

    The file is written when the block ends, after an exception too. A process takes one trace at a time. A
    path within a store is refused, and so is an existing file that is neither empty, a trace nor named `.json`.
    """
    recording = _native.Trace(path)
    process = os.getpid()
    try:
        yield
    finally:
        # A forked child that leaves the block must not touch its parent's file.
        if os.getpid() == process:
            recording.finish()
