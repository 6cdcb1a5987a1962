"""Lets asyncio wait for a read."""

import asyncio
import contextlib

from zarrdirect._native import Future, Tensor

# A thread waits no longer than this at a time, so that a cancelled task lets go of it and of its read.
_TURN_SECONDS = 0.1


def _wait(future: Future) -> None:
    with contextlib.suppress(Exception):
        future.result(_TURN_SECONDS)


async def result(future: Future) -> Tensor:
    """Waits for the read without holding up the event loop."""
    while not future.done():
        await asyncio.to_thread(_wait, future)
    return future.result()
