"""Lets asyncio wait for a read, with no thread and no polling.

A read that ends writes to a socket, which the event loop watches. All the reads that one loop awaits share that socket.
"""

import asyncio
import itertools
import weakref

from zarrdirect._native import Future, Tensor, Wakeups


class _Waiters:
    """The reads that the tasks of one event loop are waiting for."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._wakeups = Wakeups()
        self._tokens = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}

    async def wait(self, read: Future) -> None:
        """Returns once the read is done. Cancelling this leaves the read running."""
        if not self._waiting:
            self._loop.add_reader(self._wakeups.fileno(), self._wake)
        token = next(self._tokens)
        ended = self._waiting[token] = self._loop.create_future()
        try:
            self._wakeups.watch(read, token)
            await ended
        finally:
            del self._waiting[token]
            if not self._waiting:
                self._loop.remove_reader(self._wakeups.fileno())

    def _wake(self) -> None:
        for token in self._wakeups.take():
            ended = self._waiting.get(token)
            if ended is not None and not ended.done():
                ended.set_result(None)


# An entry, and so its socket, lasts only while a task of that loop is waiting.
_WAITERS: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Waiters] = weakref.WeakValueDictionary()


async def result(read: Future) -> Tensor:
    """Waits for the read without holding up the event loop."""
    if not read.done():
        loop = asyncio.get_running_loop()
        if (waiters := _WAITERS.get(loop)) is None:
            waiters = _WAITERS[loop] = _Waiters(loop)
        await waiters.wait(read)
    return read.result()
