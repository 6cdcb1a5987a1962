"""A server that throttles or is away for a while slows its readers down, and fails none."""

import contextlib
import threading
import time
from email.utils import formatdate

import numpy as np
import pytest
from loopback import Server
from support import assert_same, edit_metadata, write

import zarrdirect as zd

CHUNKS = 400
DATA = np.arange(CHUNKS, dtype="i4")


@pytest.fixture
def url(server):
    path = write(server.root / "a", DATA[:1], chunks=(1,), compressors=None, fill_value=-1)
    edit_metadata(path, lambda metadata: metadata.update(shape=[CHUNKS]))
    for number in DATA:
        number.tofile(path / f"c/{number}")
    return f"{server.url}/a"


def test_a_loader_gets_its_epoch_from_a_server_that_refuses_every_other_request(url, server):
    server.fail("/c/", lambda: 503 if len(server.requests) % 2 else None)
    with zd.Loader(url, batch_size=20, shuffle=True, framework="numpy", device="cpu") as loader:
        assert_same(np.sort(np.concatenate(list(loader))), DATA)


def test_a_request_outlasts_many_refusals_while_others_are_served(url, server):
    array = zd.open(url)
    server.fail("/c/0$", 429, times=15)
    unlucky = array.submit(0)
    while not unlucky.done():
        assert array[1].numpy() == 1
    assert unlucky.result().numpy() == 0


def test_a_server_that_stays_down_is_asked_less_and_less_and_named_in_the_error(url, server):
    array = zd.open(url, timeout=3)
    server.fail("/c/", 503)
    with pytest.raises(OSError, match="503"):
        array[...]
    # Each refusal takes one of 1,024 places away, and the last one rests. On a busy machine a slow answer is asked for
    # again too. Each chunk alone would try eight times.
    assert len(server.asked("/c/")) < 5 * CHUNKS
    server.heal()
    assert_same(array[...].numpy(), DATA)


def test_a_key_that_is_always_refused_fails_while_others_are_served(url, server):
    array = zd.open(url, timeout=2)
    server.fail("/c/0$", 500)
    doomed = array.submit(0)
    while not doomed.done():
        assert array[1].numpy() == 1
    with pytest.raises(OSError, match=r"c/0: .*500"):
        doomed.result()


def test_a_server_that_restarts_is_waited_for(url, server):
    with contextlib.ExitStack() as stack:
        with contextlib.closing(Server(server.root)) as first:
            array = zd.open(f"{first.url}/a")
        port = int(first.url.rpartition(":")[2])
        restart = threading.Timer(0.5, lambda: stack.callback(Server(server.root, port=port).close))
        restart.start()
        assert_same(array[:20].numpy(), DATA[:20])
        restart.join()


def test_retry_after_may_be_a_date_on_the_servers_own_clock(url, server):
    array = zd.open(url, timeout=30)
    then = time.time() - 86400
    server.fail(
        "/c/", 503, headers={"Date": formatdate(then, usegmt=True), "Retry-After": formatdate(then + 60, usegmt=True)}
    )
    with pytest.raises(OSError, match="503"):
        array[0]
    assert len(server.asked("/c/")) == 1
