"""Tensors go to JAX without any call that would break a graph that XLA captures. A stand-in acts for JAX on a GPU."""

import pytest
from rig import in_new_process
from support import values, write

START = """
        import stand_in_jax, threading
        from zarrdirect._jax_memory import adopt
        dlpack = stand_in_jax.install()
        array = zd.open(sys.argv[1], device="cuda:0")
        expected = array.read().numpy()
        # The stand-in's own queries are no part of what is tested.
        stand_in_jax.consumer.call("cuThreadExchangeStreamCaptureMode", (stand_in_jax.consumer.c_int * 1)(2))
"""


@pytest.fixture
def run(tmp_path):
    write(tmp_path, values((8, 100)), chunks=(1, 100))
    return lambda code, **environment: in_new_process(START + code, tmp_path, **environment)


@pytest.mark.parametrize("take", ["dlpack.from_dlpack(tensor)", "tensor.__jax_array__()"])
def test_memory_is_reused_only_after_jaxs_work_and_during_a_capture(take, run):
    code = f"""
        cuda_sim.set("capture", 1)
        copies, addresses = [], set()
        for number in range(200):
            if number == 100:
                cuda_sim.stall(stand_in_jax.COMPUTE.cuda_stream)
                early = len(addresses)
            tensor = array[number % 8]
            addresses.add(zd._native.address(tensor))
            copies.append({take}.compute(400))
        cuda_sim.resume()
        stand_in_jax.COMPUTE.synchronize()
        assert all(copy.tobytes() == expected[number % 8].tobytes() for number, copy in enumerate(copies))
        array.close()
        print(early < 10, len(addresses) >= 100)
    """
    assert run(code) == "True True"


def test_pinned_batches_reach_jax_during_a_capture(run):
    code = """
        cuda_sim.set("capture", 1)
        rows = [adopt(array.read(number % 8, device="pinned")).copy() for number in range(80)]
        print(np.array_equal(rows, np.tile(expected, (10, 1))))
    """
    assert run(code) == "True"


def test_a_full_device_takes_back_what_no_fence_has_passed(tmp_path):
    code = """
        views = [dlpack.from_dlpack(array.read()) for _ in range(3)]
        del views
        cuda_sim.set("memory", cuda_sim.get("live_device_bytes"))
        held = [array.read() for _ in range(3)]
        print(all(np.array_equal(tensor.numpy(), expected) for tensor in held))
    """
    assert (
        in_new_process(START + code, write(tmp_path, values((8, 100_000)), chunks=(1, 100_000), compressors=None))
        == "True"
    )
