"""kvikIO's hints about CUDA streams. They are for cuFile's stream API, which no transfer here uses."""

import operator


def stream_register(raw_stream: int, flags: int) -> None:
    """Has no effect: `raw_read_async` and `raw_write_async` take any stream as it is."""
    operator.index(raw_stream)
    operator.index(flags)


def stream_deregister(raw_stream: int) -> None:
    """Has no effect, as `stream_register` has none."""
    operator.index(raw_stream)
