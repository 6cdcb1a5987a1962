"""Tensors go to, and buffers come from, a consumer that works on its own streams."""

import pickle
import threading

import cuda_sim
import numpy as np
import pytest
from consumer import DlpackBuffer, Imported, InterfaceBuffer, Stream, current_context, set_device
from rig import counting, in_new_process, open_gpu, simulated
from support import assert_same, values, write

import zarrdirect as zd

DATA = values((8, 1000))


@pytest.fixture
def array(tmp_path):
    set_device(0)
    with open_gpu(write(tmp_path, DATA, chunks=(1, 1000))) as array:
        yield array


@pytest.mark.parametrize(("options", "name"), [({}, b"dltensor"), ({"max_version": (1, 2)}, b"dltensor_versioned")])
def test_both_kinds_of_capsule_describe_the_device_memory(options, name, array):
    tensor, stream = array[2:5], Stream()
    imported = Imported(tensor, stream=stream.cuda_stream, **options)
    described = imported.tensor
    assert (tensor.device, tensor.__dlpack_device__(), imported.name) == ("cuda:0", (2, 0), name)
    assert (described.device[:], described.shape[:2], described.strides[:2]) == ([2, 0], [3, 1000], [1000, 1])
    assert (described.dtype[:], described.byte_offset, described.data % 256) == ([2, 32, 1, 0], 0, 0)
    host = stream.download(imported.address, tensor.nbytes)
    stream.synchronize()
    assert host.tobytes() == DATA[2:5].tobytes()
    imported.release()


def by_dlpack(tensor, named):
    imported = Imported(tensor, stream=named)
    return imported.address, imported.release


def by_record_stream(tensor, stream):
    tensor.record_stream(stream)
    return by_dlpack(tensor, Stream().cuda_stream)


HAND_OVERS = {
    "a named stream": (None, lambda tensor, stream: by_dlpack(tensor, stream.cuda_stream)),
    "the legacy stream": (1, lambda tensor, stream: by_dlpack(tensor, 1)),
    "no stream": (1, lambda tensor, stream: by_dlpack(tensor, None)),
    "the per-thread stream": (2, lambda tensor, stream: by_dlpack(tensor, 2)),
    "a side stream that was never named": (None, lambda tensor, stream: by_dlpack(tensor, 1)),
    "no synchronisation": (None, lambda tensor, stream: by_dlpack(tensor, -1)),
    "record_stream": (None, by_record_stream),
    "the array interface": (None, lambda tensor, stream: (tensor.__cuda_array_interface__["data"][0], lambda: None)),
}


@pytest.mark.parametrize("way", HAND_OVERS)
def test_memory_is_not_reused_under_a_consumers_queued_work(way, array):
    handle, hand_over = HAND_OVERS[way]
    stream, copies, addresses = Stream(handle), [], set()
    for number in range(200):
        address, release = hand_over(array[number % 8], stream)
        copies.append(stream.download(address, DATA[0].nbytes))
        addresses.add(address)
        releasing = threading.Thread(target=release)
        releasing.start()
        releasing.join()
    stream.synchronize()
    assert all(copy.tobytes() == DATA[number % 8].tobytes() for number, copy in enumerate(copies))
    assert len(addresses) < 100, "it is reused in the end"


@pytest.mark.parametrize("missing", ["", "cuCtxRecordEvent"], ids=["a new driver", "a driver before 555"])
def test_only_an_old_driver_is_synchronised_and_either_is_safe_on_a_side_stream(missing, tmp_path):
    code = """
        import consumer
        consumer.set_device(0)
        array, side, copies, addresses = zd.open(sys.argv[1], device="cuda:0"), consumer.Stream(), [], set()
        expected = array.read().numpy()
        cuda_sim.reset()
        for number in range(150):
            # CuPy destroys a stream with its object.
            named = consumer.Stream()
            imported = consumer.Imported(array[number % 8], stream=named.cuda_stream)
            consumer.call("cuStreamDestroy_v2", consumer.c_void_p(named.cuda_stream))
            copies.append(side.download(imported.address, 4000))
            addresses.add(imported.address)
            imported.release()
        side.synchronize()
        assert all(copy.tobytes() == expected[number % 8].tobytes() for number, copy in enumerate(copies))
        print(len(addresses) < 100, cuda_sim.get("context_synchronizations"))
    """
    printed = in_new_process(code, write(tmp_path, DATA, chunks=(1, 1000)), CUDA_SIM_MISSING=missing)
    assert printed == f"True {2 if missing else 0}"


def test_pinned_memory_is_not_reused_under_a_copy_to_a_gpu_that_we_never_used(tmp_path):
    code = """
        import consumer
        array = zd.open(sys.argv[1], device="pinned")
        array[0]
        consumer.set_device(1)
        stream = consumer.Stream()
        buffers = [consumer.InterfaceBuffer((1000,), stream) for _ in range(100)]
        addresses = set()
        for number, buffer in enumerate(buffers):
            host = np.from_dlpack(array[number % 8])
            stream.upload(buffer.address, host)
            addresses.add(host.ctypes.data)
        expected = array.read(device="cpu").numpy()
        print(len(addresses) < 64, all((b.numpy() == expected[n % 8]).all() for n, b in enumerate(buffers)))
    """
    assert in_new_process(code, write(tmp_path, DATA, chunks=(1, 1000))) == "True True"


@simulated
def test_a_stalled_consumer_does_not_stall_reading(array):
    stream = Stream()
    imported = Imported(array[0], stream=stream.cuda_stream)
    cuda_sim.stall(stream.cuda_stream)
    copy = stream.download(imported.address, DATA[0].nbytes)
    imported.release()
    for row in range(8):
        assert_same(array[row].numpy(), DATA[row])
    cuda_sim.resume()
    stream.synchronize()
    assert copy.tobytes() == DATA[0].tobytes()


def test_pinned_memory_is_the_cpus_and_is_not_reused_under_an_upload(array):
    tensor = array.read(1, device="pinned")
    assert (tensor.device, tensor.__dlpack_device__()) == ("pinned", (1, 0))
    assert not hasattr(tensor, "__cuda_array_interface__")
    stream = Stream()
    buffers = [InterfaceBuffer((1000,), stream) for _ in range(8)]
    for row, buffer in enumerate(buffers):
        stream.upload(buffer.address, (np.from_dlpack if row % 2 else np.asarray)(array.read(row, device="pinned")))
    assert_same(np.stack([buffer.numpy() for buffer in buffers]), DATA)


def test_the_array_interface_describes_the_tensor(array):
    interface = array[:2].__cuda_array_interface__
    assert interface.pop("data")[1] is False
    assert interface == {"version": 3, "shape": (2, 1000), "typestr": "<f4", "strides": None, "stream": None}
    assert array[:0].__cuda_array_interface__["data"][0] == 0


def test_copies_are_made_only_where_they_are_allowed(array):
    tensor = array[3]
    own, copy = Imported(tensor), Imported(tensor, copy=True)
    host = Stream(1).download(copy.address, tensor.nbytes)
    Stream(1).synchronize()
    assert own.address != copy.address and host.tobytes() == DATA[3].tobytes()
    assert_same(np.from_dlpack(tensor, device="cpu"), DATA[3])
    assert_same(np.asarray(tensor), DATA[3])
    assert_same(pickle.loads(pickle.dumps(tensor)).numpy(), DATA[3])
    for refused in ({"stream": 0}, {"stream": -2}, {"dl_device": (2, 1)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError):
            tensor.__dlpack__(**refused)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(tensor, copy=False)
    with pytest.raises(zd.Error, match="no CUDA stream"):
        tensor.record_stream("default")
    own.release()
    copy.release()


@pytest.mark.parametrize("decode", ["gpu", "cpu"])
@pytest.mark.parametrize("kind", [DlpackBuffer, InterfaceBuffer])
def test_out_is_written_after_the_work_that_its_owner_has_queued(kind, decode, array, tmp_path):
    out = kind((3, 1000), Stream())
    if cuda_sim.active():
        # Otherwise the owner's work is mostly done before the read gets that far.
        array[0]
        cuda_sim.stall(out.stream.cuda_stream)
        threading.Timer(0.3, cuda_sim.resume).start()
    out.stream.fill(out.address, out.size, 7)
    assert open_gpu(tmp_path, decode=decode).read([5, 0, 5], out=out).device == "cuda:0"
    assert_same(out.numpy(), DATA[[5, 0, 5]])


@pytest.mark.parametrize("version", [2, 3])
def test_an_array_interface_without_a_stream_implies_the_default_one_as_numbas_does(version, array):
    out = InterfaceBuffer((1000,), Stream(1), version=version, stream=None)
    if cuda_sim.active():
        array[0]
        cuda_sim.stall(1)
        threading.Timer(0.3, cuda_sim.resume).start()
    out.stream.fill(out.address, out.size, 7)
    array.read(4, out=out)
    assert_same(out.numpy(), DATA[4])


def test_a_copy_is_flagged_and_an_empty_tensor_has_no_address(array):
    def flags(**options):
        imported = Imported(array[0], max_version=(1, 0), **options)
        found = imported.managed.flags
        imported.release()
        return found

    assert [flags(), flags(copy=False), flags(copy=True), flags(dl_device=(1, 0))] == [0, 0, 2, 2]
    for device in ("cuda:0", "pinned", "cpu"):
        empty = Imported(array.read(slice(0), device=device))
        assert empty.tensor.data == 0
        empty.release()


def test_an_unfit_out_is_refused(array):
    host, address = np.zeros(2000, "f4"), InterfaceBuffer((2, 1001), Stream()).address
    unfit = {
        "shape": {"shape": (2, 999)},
        "contiguous": {"strides": (4, 8)},
        "holds int32": {"typestr": "<i4"},
        "read-only": {"data": (address, True)},
        "aligned": {"data": (address + 2, False)},
        "no device memory": {"data": (host.ctypes.data, False)},
    }
    for cause, change in unfit.items():
        with pytest.raises(zd.Error, match=cause):
            array.read(slice(2), out=InterfaceBuffer((2, 1000), Stream(), **change))
    with pytest.raises(zd.Error, match="is on cuda:0"):
        array.read(0, out=DlpackBuffer((1000,), Stream()), device="cpu")


@simulated
def test_after_a_failed_read_nothing_more_is_written_to_out(tmp_path):
    write(tmp_path, values((40, 20_000)), chunks=(1, 20_000))
    array = open_gpu(tmp_path, memory="3MiB")
    set_device(0)
    out = DlpackBuffer((40, 20_000), Stream())
    for damaged in (30, 17, 5):
        (tmp_path / f"c/{damaged}/0").write_bytes(b"not a chunk at all")
        with pytest.raises(zd.Error, match="c/"):
            array.read(out=out)
        with counting() as counts:
            out.stream.fill(out.address, out.size, 0)
            assert not out.numpy().any()
        assert counts.get("launches.assemble", 0) == 0


def test_several_devices_leave_the_callers_context_as_it_was(tmp_path):
    write(tmp_path, DATA, chunks=(1, 1000))
    code = """
        import consumer
        array = zd.open(sys.argv[1], decode="gpu")
        expected = array.read(device="cpu").numpy()
        consumer.call("cuInit", 0)
        for current in (None, 0, 1):
            if current is not None:
                consumer.set_device(current)
            before = consumer.current_context()
            for device in ("cuda:1", "cuda:0", "pinned"):
                tensor = array.read(device=device)
                assert tensor.device == device and np.array_equal(tensor.numpy(), expected)
                del tensor
                assert consumer.current_context() == before
        out = consumer.DlpackBuffer(expected.shape, consumer.Stream())
        consumer.set_device(0)
        before = consumer.current_context()
        assert array.read(out=out).device == "cuda:1" and consumer.current_context() == before
        consumer.set_device(1)
        print(np.array_equal(out.numpy(), expected))
    """
    assert in_new_process(code, tmp_path) == "True"


@pytest.mark.parametrize(
    ("environment", "device"),
    [
        ({"CUDA_SIM": "devices=1", "LOCAL_RANK": "3"}, "cuda:0"),
        ({"LOCAL_RANK": "1"}, "cuda:1"),
        ({"SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "cuda:1"),
        ({"SLURM_LOCALID": "0", "SLURM_NTASKS": "2"}, "cpu"),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}, "cpu"),
        ({"OMPI_COMM_WORLD_LOCAL_RANK": "2"}, "cuda:0"),
        ({}, "cpu"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
    ],
)
def test_auto_is_the_only_gpu_or_this_ranks_and_touches_no_other(environment, device, tmp_path):
    code = "print(zd.open(sys.argv[1])[0].device, cuda_sim.get('live_contexts'))"
    assert in_new_process(code, write(tmp_path, DATA), **environment) == f"{device} {int(device != 'cpu')}"


def test_cuda_without_a_number_is_the_current_device(tmp_path):
    code = """
        import consumer
        from types import SimpleNamespace
        array = zd.open(sys.argv[1], device="cuda")

        def devices():
            loader = zd.Loader(sys.argv[1], device="cuda", framework="dlpack")
            print(array[0].device, array.read(0, device="cuda").device, next(iter(loader)).device)

        devices()
        consumer.set_device(1)
        devices()
        # PyTorch keeps its own note of the device, until that has a context.
        sys.modules["torch.cuda"] = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 0)
        print(array.read(0, device="cuda").device)
    """
    assert in_new_process(code, write(tmp_path, DATA)).split() == ["cuda:0"] * 3 + ["cuda:1"] * 3 + ["cuda:0"]


def test_reading_keeps_the_context_that_is_current(array):
    before = current_context()
    array.read().numpy()
    assert current_context() == before
