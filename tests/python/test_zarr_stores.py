"""Any store, group or array of zarr-python is a source, and a bad one cannot hang the program."""

import asyncio
import threading

import pytest
import zarr
from support import assert_same, run_python, values
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

import zarrdirect as zd

DATA = values((8, 500))


class Watched(WrapperStore):
    """Records each `get`, and lets `before` act on those of chunks."""

    def __init__(self, store, before=None):
        super().__init__(store)
        self.before = before
        self.gets = []

    async def get(self, key, prototype, byte_range=None):
        if "c/" in key:
            self.gets.append((threading.current_thread().name, byte_range))
            if self.before:
                await self.before()
        return await self._store.get(key, prototype, byte_range)


def filled(store, **layout):
    zarr.create_array(store, name="group/a", data=DATA, **{"chunks": (1, 500)} | layout)
    return store


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {"compressors": None}, {"shards": (4, 500)}], ids=str)
@pytest.mark.parametrize("kind", ["memory", "local", "zip", "wrapped"])
def test_a_store_a_group_and_an_array_are_sources(kind, layout, tmp_path, options):
    if kind == "zip":
        filled(ZipStore(tmp_path / "a.zip", mode="w"), **layout).close()
        store = ZipStore(tmp_path / "a.zip")
    else:
        store = filled(LocalStore(tmp_path) if kind == "local" else MemoryStore(), **layout)
    root = zarr.open_group(WrapperStore(store) if kind == "wrapped" else store, mode="r")
    assert_same(zd.open(root.store, **options)["group/a"].read().numpy(), DATA)
    assert_same(zd.open(root["group"], **options)["a"].read(slice(3, 6)).numpy(), DATA[3:6])
    assert_same(zd.open(root["group/a"], **options).read(([7, 0], 9)).numpy(), DATA[[7, 0], 9])


@pytest.mark.parametrize("index_location", ["start", "end"])
def test_a_shard_is_read_in_ranges_on_the_event_loop_without_its_length(index_location):
    store = Watched(filled(MemoryStore(), shards={"shape": (8, 500), "index_location": index_location}))
    assert_same(zd.open(store)["group/a"].read(5).numpy(), DATA[5])
    assert store.gets and all(thread == "zarr_io" and part is not None for thread, part in store.gets)


def test_a_shard_that_is_replaced_between_its_index_and_its_chunks_is_an_error():
    inner = filled(MemoryStore(), shards=(8, 500), compressors=None)
    other = MemoryStore()
    zarr.create_array(other, shape=DATA.shape, chunks=(1, 500), shards=(8, 500), dtype="f4", compressors=None)[1:] = 1

    async def replace():
        if len(store.gets) == 2:
            inner._store_dict["group/a/c/0/0"] = other._store_dict["c/0/0"]

    store = Watched(inner, replace)
    with pytest.raises(zd.Error, match="written to while"):
        zd.open(store)["group/a"].read(0)


def test_an_array_that_is_rewritten_in_its_store_is_an_error():
    array = zd.open(store := filled(MemoryStore()))["group/a"]
    filled(store, chunks=(2, 250), overwrite=True)
    with pytest.raises(zd.Error, match="rewritten"):
        array.read()


@pytest.mark.parametrize("raised", [ValueError, PermissionError, SystemExit, asyncio.CancelledError])
def test_whatever_a_store_raises_fails_only_that_read(raised):
    async def fail():
        raise raised("broken")

    store = Watched(filled(MemoryStore()), fail)
    array = zd.open(store)["group/a"]
    with pytest.raises(zd.Error, match=f"<Watched>: group/a/c/2/0: its store raised {raised.__name__}: broken"):
        array.read(2)
    store.before = None
    assert_same(array.read().numpy(), DATA)


def test_a_store_that_never_answers_times_out_and_its_call_is_cancelled():
    cancelled = threading.Event()

    async def stall():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    store = Watched(filled(MemoryStore()), stall)
    with pytest.raises(zd.StalledError, match="group/a/c/0/0"):
        zd.open(store, timeout=1)["group/a"].read(0)
    assert cancelled.wait(30)


def test_a_program_forks_and_exits_cleanly_with_calls_under_way(tmp_path, server):
    filled(LocalStore(tmp_path))
    server.fail("c/7/0", "stall")
    program = """
        import os, sys, zarr, zarrdirect as zd
        array = zd.open(zarr.storage.FsspecStore.from_url(sys.argv[1], read_only=True), device="cpu")["group/a"]
        stuck = array.submit(7)
        first = array.read(0).numpy()
        if os.fork() == 0:
            print((array.read(0).numpy() == first).all(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(program, server.url) == "True"
    assert_same(zd.open(FsspecStore.from_url(server.url, read_only=True))["group/a"].read(1).numpy(), DATA[1])


def test_the_credentials_in_what_a_store_raises_are_not_shown():
    class Refusing(zarr.storage.WrapperStore):
        async def get(self, key, *arguments, **named):
            raise OSError("403 for 'https://me:hidden@host/data?sig=hidden'")

    with pytest.raises(zd.Error, match="https://host/data'") as caught:
        zd.open(Refusing(zarr.storage.MemoryStore()))
    assert "hidden" not in str(caught.value)
