"""Awaiting a read in asyncio."""

import asyncio
import os
import threading

import pytest
from support import assert_same, values, write

import zarrdirect as zd

DATA = values((40, 10))


@pytest.fixture
def url(tmp_path, server):
    write(tmp_path, DATA, chunks=(1, 10))
    return server.url


def sockets():
    return sum(os.path.realpath(entry).count("socket:") for entry in os.scandir("/proc/self/fd"))


def test_reads_that_are_awaited_together_each_give_their_own_row_and_take_no_thread(url, server):
    array = zd.open(url, device="cpu")
    server.latency = 0.05

    async def gather():
        before = set(threading.enumerate())
        twice = array.submit(0)
        tensors = await asyncio.gather(twice, *[array.submit(row) for row in range(1, 40)], wait(twice))
        assert set(threading.enumerate()) <= before
        return tensors

    async def wait(future):
        return await future

    for row, tensor in enumerate(asyncio.run(gather())):
        assert_same(tensor.numpy(), DATA[row % 40])


def test_an_awaited_read_that_stalls_times_out_by_name(url, server):
    array = zd.open(url, device="cpu", timeout=1)
    server.fail("c/3/0$", "stall")

    async def read():
        with pytest.raises(TimeoutError, match="c/3/0"):
            await array.submit(3)
        return await array.submit(4)

    assert_same(asyncio.run(read()).numpy(), DATA[4])


def test_a_cancelled_wait_holds_nothing_and_the_read_can_be_awaited_again(url, server):
    array = zd.open(url, device="cpu")
    arrived = threading.Event()
    release = threading.Event()
    server.fail("c/3/0$", lambda: (arrived.set(), release.wait(60)), times=1)
    future = array.submit(3)
    assert arrived.wait(60)

    async def read():
        before = sockets()
        for _ in range(20):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.001)
        assert sockets() <= before + 2
        release.set()
        return await future

    assert_same(asyncio.run(read()).numpy(), DATA[3])
