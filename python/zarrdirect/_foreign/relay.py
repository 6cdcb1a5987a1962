"""Reads any zarr-python store on behalf of the native module.

The native module queues its calls and wakes zarr-python's own event loop, on which stores such as fsspec's have their
connections. Its threads never take the GIL, so a store that is stuck makes a read time out and nothing else.
"""

import asyncio
import atexit
import contextlib
import os
import pickle
import re
import threading
import weakref
from typing import Any

import zarr.abc.store
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import sync

from zarrdirect import _native

# How long the end of the program waits for calls that it has cancelled.
_EXIT_SECONDS = 1


class ZarrStore:
    """A zarr-python store whose calls this process serves for as long as the object lives."""

    def __init__(self, store: Any) -> None:
        # A store's own text may hold credentials.
        self.name = f"<{type(store).__name__}>"
        self._store = store
        self._process = os.getpid()
        _STORES.add(self)
        _server.start()

    def __reduce__(self) -> tuple[Any, ...]:
        return ZarrStore, (self._store,)

    async def answer(self, key: str, question: str, first: int, second: int) -> Any:
        """Answers one call, as `_native.answer_call` takes it."""
        store = self._store_of_this_process()
        if question == "folders":
            if not store.supports_listing:
                return None
            names = {name.strip("/") async for name in store.list_dir(key)}
            return [name for name in names if name and name not in _native.DOCUMENTS]
        if question == "len":
            # The default `getsize` downloads the object.
            if type(store).getsize is not zarr.abc.store.Store.getsize:
                with contextlib.suppress(FileNotFoundError):
                    # Icechunk gives an absent chunk the size 0.
                    return int(await store.getsize(key)) or None
            return None
        part = {"range": RangeByteRequest(first, second), "suffix": SuffixByteRequest(first)}.get(question)
        content = await store.get(key, buffer_prototype, part)
        return None if content is None else content.as_numpy_array().view("B")

    def _store_of_this_process(self) -> Any:
        """fsspec's file systems belong to the process that made them, so a forked child makes its own."""
        if self._process != os.getpid():
            inner = self._store
            while isinstance(inner, zarr.storage.WrapperStore):
                inner = inner._store
            if isinstance(inner, zarr.storage.FsspecStore):
                self._store = pickle.loads(pickle.dumps(self._store))
            self._process = os.getpid()
        return self._store


class _Server:
    """Serves the calls of one process."""

    def __init__(self) -> None:
        self._is_started = False
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def start(self) -> None:
        """Makes the event loop listen for calls. It does not wait for that, and so is safe right after a fork."""
        if not self._is_started:
            threading.Thread(target=lambda: sync(self._listen()), name="zarrdirect-relay", daemon=True).start()
            self._is_started = True

    def stop(self) -> None:
        """Fails the reads that are under way, before zarr-python closes its event loop."""
        _native.refuse_calls()
        if self._is_started:
            with contextlib.suppress(TimeoutError):
                sync(self._cancel_all(), timeout=_EXIT_SECONDS)

    async def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(_native.calls_descriptor(), self._take_calls)

    def _take_calls(self) -> None:
        calls, abandoned = _native.take_calls()
        for number, store, *call in calls:
            task = self._tasks[number] = asyncio.create_task(self._answer(number, store, call))
            task.add_done_callback(lambda _, number=number: self._tasks.pop(number))  # type: ignore[misc]
        for number in abandoned:
            if number in self._tasks:
                self._tasks[number].cancel()

    async def _answer(self, number: int, store: ZarrStore, call: list[Any]) -> None:
        try:
            _native.answer_call(number, await store.answer(*call))
        # Whatever a store raises must fail its read, and must not end the event loop.
        except BaseException as error:
            # The user and the query of a URL may be credentials.
            text = re.sub(r"://(?:[^/\s'\"]*@)?([^\s'\"?]*)(?:\?[^\s'\"]*)?", r"://\1", str(error))
            cause = f"its store raised {type(error).__name__}: {text}"
            _native.fail_call(number, cause, isinstance(error, PermissionError))

    async def _cancel_all(self) -> None:
        asyncio.get_running_loop().remove_reader(_native.calls_descriptor())
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)


def _serve_in_child() -> None:
    global _server
    # The parent's tasks would complain that they are pending if they were collected.
    _INHERITED.append(_server)
    _server = _Server()
    if _STORES:
        _server.start()


_server = _Server()
_INHERITED: list[_Server] = []
_STORES: weakref.WeakSet[ZarrStore] = weakref.WeakSet()

# zarr-python has registered its own two by now. So a child has a new event loop before this hook starts serving, and
# the loop still runs when this handler stops.
os.register_at_fork(after_in_child=_serve_in_child)
atexit.register(lambda: _server.stop())
