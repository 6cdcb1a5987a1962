"""Records the stages of reads as a trace for Perfetto."""

import contextlib
import os
from collections.abc import Iterator

from zarrdirect import _native


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Records every read, decode and assembly of this process within the block, as JSON that Perfetto opens.

    The file is written when the block ends, even by an exception. A process records one trace at a time.

    Args:
        path: The file to write. A path inside a store is refused. An existing file is replaced only if it is empty,
            is a trace, or has a name that ends in `.json`.
    """
    recording = _native.Trace(path)
    process = os.getpid()
    try:
        yield
    finally:
        # A forked child that leaves the block must not touch its parent's file.
        if os.getpid() == process:
            recording.finish()
