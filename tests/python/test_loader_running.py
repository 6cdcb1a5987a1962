"""The loader at work: what it decodes, how it fails, and what it leaves behind."""

import contextlib
import itertools
import json
import os
import pty
import sys
import time
import warnings

import numpy as np
import pytest
import zarr
from loopback import Server
from support import assert_same, run_python, values, write
from training import counting, firsts, flat, loader, whole

import zarrdirect as zd
from zarrdirect import Field

ROUTES = [
    {"shuffle": False},
    {"shuffle": "uniform", "shuffle_buffer": 0},
    {"shuffle": "uniform"},
    {"shuffle": "chunks", "shuffle_buffer": "6kB"},
]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def server(tmp_path):
    with contextlib.closing(Server(tmp_path)) as server:
        yield server


@pytest.mark.parametrize("world_size", [1, 3])
def test_a_shuffle_by_chunks_decodes_each_about_once_and_mixes_them(tmp_path, world_size):
    group = zarr.create_group(tmp_path)
    group.create_array("x", data=np.repeat(np.arange(6000, dtype="i4")[:, None], 256, 1), chunks=(20, 256))
    group.create_array("y", data=np.arange(6000), chunks=(700,))
    handle, seen = zd.open(tmp_path, device="cpu"), []
    for rank in range(world_size):
        batches = loader(
            handle, ("x", "y"), batch_size=50, shuffle=True, shuffle_buffer="614kB", rank=rank, world_size=world_size
        )
        for x, y in batches:
            assert_same(x.numpy()[:, -1], y.numpy().astype("i4"))
            seen.append(y.numpy())
        assert batches.stats()["buffer_bytes"] <= 614_000
    assert sorted(np.concatenate(seen)) == list(range(6000))
    assert 300 <= handle["x"].stats()["chunks_cpu"] <= 330
    assert np.mean([len(set(batch // 20)) for batch in seen]) > 8


def test_the_first_batch_does_not_wait_for_the_whole_buffer(tmp_path, server):
    counting(tmp_path, 2000, 10, width=100)
    arguments = {"batch_size": 64, "shuffle": "chunks", "shuffle_buffer": "400kB"}
    needed = "|".join(str(position // 10) for position in flat(itertools.islice(loader(tmp_path, **arguments), 1)))
    server.fail(rf"c/(?!({needed})/)", "stall")
    assert len(next(iter(loader(server.url, **arguments)))) == 64
    assert len(set(needed.split("|"))) * 4000 < 400_000 / 4


@pytest.mark.parametrize("chunk", [1, 7])
def test_neighbouring_windows_and_fields_share_their_decoding(tmp_path, chunk, options):
    path = counting(tmp_path, 140, chunk, width=600)
    fields = Field(offsets=[-1, 0], dtype="f2"), Field(offsets=[1], select={1: [0, 5]})
    batches = loader(path, fields, memory="1MiB", **options)
    assert [y.numpy()[0, 0, 1] for _, y in batches] == list(range(2, 140))
    stats = batches.stats()
    assert stats["buffer_bytes"] < 140 * 2400
    # Besides, the start of the next epoch has been read.
    assert stats["chunks_cpu"] + stats["chunks_gpu"] <= 1.25 * 140 / chunk


def test_data_that_fits_the_buffer_is_decoded_once_for_all_epochs(tmp_path):
    batches = loader(counting(tmp_path, 200, 10), batch_size=8, shuffle=True)
    next(iter(batches))
    assert [len(flat(batches)) for _ in range(3)] == [200] * 3
    assert batches.stats()["chunks_cpu"] == 20


def times_decoded(batches, size):
    return batches.stats()["bytes_decoded"] / size


def test_a_shuffle_does_not_decode_a_step_for_each_offset(tmp_path):
    batches = loader(
        counting(tmp_path, 300, 1, width=256), Field(offsets=range(5)), shuffle=True, shuffle_buffer="400kB"
    )
    list(batches)
    assert times_decoded(batches, 300 * 1024) < 2


@pytest.mark.parametrize("order", [{"shuffle": "uniform"}, {"indices": range(99, -1, -1)}], ids=str)
def test_an_array_that_fits_the_buffer_is_decoded_once_beside_one_that_does_not(tmp_path, order):
    group = zarr.create_group(tmp_path)
    group.create_array("label", data=np.arange(10_000), chunks=(10_000,))
    group.create_array("image", shape=(10_000, 4096), chunks=(1, 4096), dtype="u1")
    batches = loader(tmp_path, **{"indices": range(100), "shuffle_buffer": "200kB", **order})
    list(batches)
    assert times_decoded(batches, 80_000) == 1


def test_passes_side_by_side_decode_what_they_would_in_turn(tmp_path):
    batches = loader(counting(tmp_path, 1000, 10, width=256), batch_size=20, shuffle="chunks", shuffle_buffer="250kB")
    assert len(list(zip(batches, batches, batches, strict=True))) == 50
    assert times_decoded(batches, 1000 * 1024) < 4


@pytest.mark.parametrize(("chunks", "offsets"), [((16_384, 1024), None), ((32_768, 16), [0, 1])])
def test_chunks_that_the_buffer_makes_it_decode_again_are_pointed_out(tmp_path, chunks, offsets):
    zarr.create_array(tmp_path, shape=(32_768, 1024), chunks=chunks, dtype="i4")
    with pytest.warns(RuntimeWarning, match=r"chunks of \[\d+, \d+\] do not fit the shuffle buffer"):
        loader(tmp_path, Field(offsets=offsets), shuffle="chunks", shuffle_buffer="32MiB")
    with warnings.catch_warnings(action="error"):
        loader(tmp_path, Field(offsets=offsets), shuffle="chunks")


def test_a_random_crop_decodes_only_the_chunks_that_it_touches(tmp_path):
    path = write(tmp_path, values((64, 64), "u1"), chunks=(4, 4))
    batches = loader(path, dim=None, crop={0: 4, 1: 4}, shuffle=True)
    list(batches)
    assert batches.stats()["chunks_cpu"] <= 2 * 4


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_every_batch_keeps_its_values_while_the_loader_runs_on(tmp_path, route, options):
    batches = loader(counting(tmp_path, 120, 6, width=16), batch_size=8, positions=True, **route, **options)
    kept = [*batches, *batches]
    assert_same(
        whole(kept, 0), np.repeat(whole([positions for _, positions in kept], "index")[:, None], 16, 1).astype("i4")
    )


@pytest.mark.parametrize("left", [0.5, 0])
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_damaged_chunk_fails_the_first_batch_that_needs_it(tmp_path, route, left, options):
    path, arguments = counting(tmp_path, 90, 3, width=16), {"batch_size": 4, **route, **options}
    expected = firsts(loader(path, **arguments))
    damaged = expected[12][0] // 3
    concerned = next(
        number for number, batch in enumerate(expected) if damaged in [position // 3 for position in batch]
    )
    file = path / f"c/{damaged}/0"
    good = file.read_bytes()
    file.write_bytes(good[: int(len(good) * left)])

    batches = loader(path, **arguments)
    rest = iter(batches)
    assert firsts(itertools.islice(rest, concerned)) == expected[:concerned]
    with pytest.raises(zd.Error, match=f"c/{damaged}/0"):
        next(rest)

    file.write_bytes(good)
    resumed = loader(path, **arguments)
    resumed.load_state_dict(batches.state_dict())
    assert firsts(resumed) == expected[concerned:], "the state has lost nothing"
    assert firsts(rest) == expected[concerned + 1 :], "asking again skips the batch"


@pytest.mark.parametrize("batch_size", [2, 400])
def test_a_stall_times_out_at_its_batch_with_the_chunks_name(tmp_path, server, batch_size):
    counting(tmp_path, 800, 20)
    server.fail("c/25$", "stall")
    rest = iter(loader(server.url, batch_size=batch_size, timeout=2))
    assert len(list(itertools.islice(rest, 500 // batch_size))) == 500 // batch_size
    with pytest.raises(TimeoutError, match="c/25"):
        next(rest)


def test_an_interrupt_ends_the_wait_and_loses_no_batch(tmp_path, server):
    counting(tmp_path, 4, 1)
    server.fail("c/2$", "trickle", times=1)
    code = """
        import signal, sys, zarrdirect as zd

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rest = iter(zd.Loader(sys.argv[1], framework="numpy"))
        next(rest), next(rest)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            next(rest)
        except KeyboardInterrupt:
            print([int(batch[0]) for batch in rest])
    """
    assert run_python(code, server.url) == "[2, 3]"


@pytest.mark.parametrize("framework", ["numpy", "dlpack"])
def test_an_interrupt_in_any_python_code_of_a_pass_loses_no_batch(tmp_path, framework):
    """A signal's handler runs when Python code does, which a profile function can stand in for."""
    batches = loader(counting(tmp_path, 40, 4), {"x": Field()}, framework=framework, device="cpu")
    rest = iter(batches)
    got = []
    for calls_allowed in range(12):
        calls = itertools.count()

        def interrupt(_frame, event, _argument, calls=calls, calls_allowed=calls_allowed):
            if event == "call" and next(calls) == calls_allowed:
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            got.extend(rest)
        except KeyboardInterrupt:
            assert batches.state_dict()["stages"][0]["taken"] == len(got)
        finally:
            sys.setprofile(None)
    assert 0 < len(got) < 40
    assert whole([*got, *rest], "x").tolist() == list(range(40))


def test_reading_runs_on_across_the_end_of_an_epoch(tmp_path):
    batches = loader(counting(tmp_path, 65, 1), batch_size=2, indices=range(1, 65))
    list(batches)
    until(lambda: batches.stats()["chunks_cpu"] == 64 + 4)
    assert flat(batches) == list(range(1, 65))
    until(lambda: batches.stats()["chunks_cpu"] == 2 * 64 + 4)


def test_slow_storage_deepens_the_queue_within_the_memory(tmp_path, server):
    # Batches of so many samples begin two deep even from an object store.
    zarr.create_array(tmp_path, shape=(40 * 512, 4096), chunks=(512, 4096), dtype="u1")
    server.latency = 0.2
    batches = loader(server.url, batch_size=512, memory="32MiB")
    depths = [batches.stats()["depth"] for _ in batches]
    assert (depths[0], max(depths)) == (2, 8)


@pytest.mark.parametrize("how", ["drop", "close"])
def test_a_loader_that_is_dropped_or_closed_stops_its_work(tmp_path, server, how):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    zarr.create_array(tmp_path, shape=(2000,), chunks=(1,), dtype="i4")
    server.fail(r"c/(?!0$)", "stall")
    batches = loader(server.url)
    rest = iter(batches)
    next(rest)
    until(lambda: len(server.asked("c/")) > 100)
    connected = descriptors()
    if how == "drop":
        del batches, rest
    else:
        batches.close()
        with pytest.raises(zd.Error, match="closed"):
            next(rest)
    until(lambda: descriptors() <= connected - 100)
    assert len(server.asked("c/")) < 300


def test_stats_count_each_stage(tmp_path):
    batches = loader(counting(tmp_path, 100, 10, width=50), batch_size=30, shuffle=True, threads=1)
    list(batches)
    stats = batches.stats()
    counts = {"batches": 4, "samples": 100, "bytes_delivered": 20_000, "bytes_decoded": 20_000, "threads": 1}
    assert {name: stats[name] for name in counts} == counts
    assert stats["bytes_read"] == sum(file.stat().st_size for file in tmp_path.glob("c/*/0"))
    assert min(stats[f"{stage}_seconds"] for stage in ("read", "decode", "assemble")) > 0
    assert 0 < stats["wait_seconds"] <= stats["elapsed_seconds"]


def test_only_rank_0_shows_progress_and_only_if_asked(tmp_path, capfd):
    path = counting(tmp_path, 12, 4)
    for options in {"rank": 1, "progress": True}, {"rank": 0}, {"rank": 0, "progress": True}:
        list(loader(path, batch_size=2, world_size=2, **options))
    assert [line[:22] for line in capfd.readouterr().err.splitlines()] == ["epoch 0: 3/3 batches, "]


def test_progress_is_a_bar_on_a_terminal(tmp_path):
    screen, terminal = pty.openpty()
    code = """
        import os, sys, zarrdirect as zd

        os.dup2(int(sys.argv[2]), 2)
        list(zd.Loader(sys.argv[1], batch_size=2, progress=True))
    """
    run_python(code, counting(tmp_path, 12, 4), terminal, pass_fds=[terminal], env=os.environ | {"TERM": "xterm"})
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert "█ 6/6 batches" in shown.decode()


def test_memory_threads_and_descriptors_level_off_over_epochs_and_loaders(tmp_path):
    counting(tmp_path, 200, 10, width=2500)
    code = """
        import os, sys, zarrdirect as zd

        def make():
            return zd.Loader(sys.argv[1], batch_size=20, shuffle="chunks", shuffle_buffer="1MB", device="cpu")

        def usage(rounds, loader=make()):
            for _ in range(rounds):
                assert sum(len(batch) for batch in loader) == 200
                next(iter(make()))
            pages = int(open("/proc/self/statm").read().split()[1])
            return pages * os.sysconf("SC_PAGE_SIZE"), *(len(os.listdir(f"/proc/self/{x}")) for x in ("task", "fd"))

        print(*(after - before for before, after in zip(usage(10), usage(50))))
    """
    memory, threads, descriptors = map(int, run_python(code, tmp_path).split())
    assert memory < 24 << 20, "a buffer or an epoch left behind each time would be 50 MB"
    assert threads < 10
    assert descriptors < 25


def test_a_shuffled_epoch_of_2000_shards_needs_few_descriptors(tmp_path, options):
    path = tmp_path
    array = zarr.create_array(path, shape=(4000,), dtype="i4", chunks=(1,), shards=(2,))
    array[:2] = [1, 2]
    for shard in range(1, 2000):
        (path / f"c/{shard}").write_bytes((path / "c/0").read_bytes())
    code = """
        import json, resource, sys, zarrdirect as zd

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        batches = zd.Loader(sys.argv[1], batch_size=500, shuffle=True, **json.loads(sys.argv[2]))
        print(sum(x.numpy().sum() for x in batches))
    """
    assert run_python(code, path, json.dumps(options)) == "6000"


def test_a_pass_goes_on_in_a_forked_child_and_in_its_parent(tmp_path):
    code = """
        import os, sys, zarrdirect as zd

        rest = iter(zd.Loader(sys.argv[1], batch_size=3, framework="numpy"))
        next(rest)
        child = os.fork()
        if child:
            os.waitpid(child, 0)
        print(sum(batch.sum() for batch in rest), flush=True)
    """
    assert run_python(code, counting(tmp_path, 300, 10)).split() == [str(sum(range(3, 300)))] * 2
