"""The loader on two devices, and beside a consumer's streams."""

import pytest
from consumer import Imported, Stream, set_device
from rig import in_new_process
from training import counting, firsts, flat, loader

ROUTES = [{"shuffle": "uniform", "shuffle_buffer": 0}, {"shuffle": "chunks", "shuffle_buffer": "8kB"}]


def test_each_rank_gets_its_own_gpu_whatever_rank_it_samples_as(tmp_path):
    code = """
        for options in {}, {"rank": 0, "world_size": 1}, {"framework": "numpy"}:
            batch = next(iter(zd.Loader(sys.argv[1], batch_size=2, **{"framework": "dlpack", **options})))
            print(batch.device, np.asarray(batch).tolist())
    """
    printed = in_new_process(
        code, counting(tmp_path, 8, 4), LOCAL_RANK="1", RANK="1", WORLD_SIZE="2", CUDA_SIM_DEVICES="2"
    )
    assert printed.splitlines() == ["cuda:1 [4, 5]", "cuda:1 [0, 1]", "cpu [4, 5]"]


def test_a_list_of_gpus_splits_each_batch_in_the_order_of_one(tmp_path):
    code = f"""
        for route in {ROUTES}:
            def batches(device):
                return zd.Loader(sys.argv[1], batch_size=8, device=device, decode="gpu", framework="dlpack", **route)
            for parts, whole in zip(batches(["cuda:1", "cuda:0"]), batches("cpu"), strict=True):
                assert [part.device for part in parts] == ["cuda:1", "cuda:0"]
                assert np.array_equal(np.concatenate([part.numpy() for part in parts]), whole.numpy())
            print([len(part) for part in parts])
    """
    assert in_new_process(code, counting(tmp_path, 65, 5, width=8), CUDA_SIM_DEVICES="2").split("\n") == ["[1, 0]"] * 2


def test_a_list_of_gpus_splits_each_batch_of_a_bundle(tmp_path):
    code = """
        def batches(device):
            return zd.Loader(sys.argv[1], batch_size=6, shuffle=True, device=device, decode="gpu", framework="dlpack")
        for parts, whole in zip(batches(["cuda:1", "cuda:0"]), batches("cpu"), strict=True):
            assert np.array_equal(np.concatenate([part.numpy() for part in parts]), whole.numpy())
        print([len(part) for part in parts])
    """
    assert in_new_process(code, counting(tmp_path, 103, 1, width=8, shards=(10, 8)), CUDA_SIM_DEVICES="2") == "[1, 0]"


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_no_batch_is_reused_under_a_recorded_streams_work(tmp_path, route):
    set_device(0)
    path, side, own = counting(tmp_path, 300, 5), Stream(), Stream()
    batches, copies, addresses = loader(path, batch_size=2, device="cuda:0", **route), [], set()
    batches.record_stream(side)
    for batch in batches:
        imported = Imported(batch, stream=own.cuda_stream)
        copies.append(side.download(imported.address, batch.nbytes))
        addresses.add(imported.address)
        imported.release()
        if len(copies) % 20 == 0:
            side.synchronize()
    side.synchronize()
    assert [copy.view("i4").tolist() for copy in copies] == firsts(loader(path, batch_size=2, device="cpu", **route))
    assert len(addresses) < len(copies), "memory is reused"


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_batches_may_be_pinned(tmp_path, route):
    batches = list(loader(counting(tmp_path, 60, 5), batch_size=8, device="pinned", **route))
    assert {batch.device for batch in batches} == {"pinned"}
    assert sorted(flat(batches)) == list(range(60))


def test_device_memory_levels_off_and_the_background_never_synchronises(tmp_path):
    code = """
        def held(loader, epochs):
            for _ in range(epochs):
                assert sum(len(batch) for batch in loader) == 40
            return cuda_sim.get("live_device_bytes")

        loader = zd.Loader(sys.argv[1], batch_size=10, shuffle="chunks", shuffle_buffer="100kB", device="cuda:0")
        before = held(loader, 10)
        cuda_sim.set("foreign_stream", 1)
        print(held(loader, 50) - before < 25 * 160_000)
        cuda_sim.set("foreign_stream", 0)
    """
    assert in_new_process(code, counting(tmp_path, 40, 4, width=1000)) == "True"


def test_device_memory_is_bounded_when_the_host_runs_ahead_of_the_gpu(tmp_path):
    code = """
        import consumer, threading
        consumer.set_device(0)
        stream, peaks = consumer.Stream(), []
        # Little memory keeps the depth of prefetching, which also takes some, from growing.
        loader = zd.Loader(sys.argv[1], batch_size=1, device="cuda:0", decode="cpu", memory="1MiB")
        for _ in range(3):
            for batch in loader:
                # The stream moves only while the host stands still.
                timer = threading.Timer(0.3, cuda_sim.resume)
                timer.start()
                imported = consumer.Imported(batch, stream=stream.cuda_stream)
                timer.cancel()
                cuda_sim.stall(stream.cuda_stream)
                imported.release()
            peaks.append(cuda_sim.get("peak_device_bytes"))
        cuda_sim.resume()
        stream.synchronize()
        print((peaks[-1] - peaks[0]) / batch.nbytes)
    """
    assert float(in_new_process(code, counting(tmp_path, 100, 1, width=16384))) < 100, "of 200 further batches"


def test_a_hand_over_does_not_wait_for_ever_on_a_stream_that_never_ends(tmp_path):
    code = """
        import consumer
        consumer.set_device(0)
        stream, array = consumer.Stream(), zd.open(sys.argv[1], device="cuda:0")
        views = [consumer.Imported(array[0], stream=stream.cuda_stream) for _ in range(70)]
        cuda_sim.stall(stream.cuda_stream)
        for view in views:
            view.release()
        array[1].record_stream(1)
        cuda_sim.resume()
        print("went on")
    """
    assert in_new_process(code, counting(tmp_path, 2, 1)) == "went on"


def test_the_tiles_that_a_batch_misses_are_decoded_in_shared_launches(tmp_path):
    code = """
        def launches():
            before = cuda_sim.get("launches")
            loader = zd.Loader(sys.argv[1], batch_size=200, shuffle="uniform", device="cuda:0", decode="gpu")
            assert len(next(iter(loader))) == 200
            loader.close()
            return cuda_sim.get("launches") - before

        launches()  # The first read also checks the kernels.
        print(launches())
    """
    assert 0 < int(in_new_process(code, counting(tmp_path, 200, 5, width=8))) < 20, "for 40 chunks"
