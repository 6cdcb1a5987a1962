"""The hand-over of host tensors to NumPy, PyTorch and JAX."""

import ctypes
import gc
import os
import pickle

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from support import assert_same, run_python, values, write

import zarrdirect as zd

DATA = np.abs(values((5, 7), "i2"))


@pytest.fixture
def array(tmp_path):
    return zd.open(write(tmp_path, DATA, chunks=(2, 4)), device="cpu")


def address(tensor):
    return tensor.numpy().ctypes.data


@pytest.mark.parametrize("dtype", [np.dtype(code) for code in [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]], ids=str)
def test_each_framework_takes_the_same_memory(array, dtype):
    tensor, expected = array.read(dtype=dtype), DATA.astype(dtype)
    assert address(tensor) % 256 == 0
    in_torch = torch.from_dlpack(tensor)
    assert (in_torch.data_ptr(), str(in_torch.dtype), in_torch.shape) == (address(tensor), f"torch.{dtype}", (5, 7))
    assert in_torch.view(torch.uint8).numpy().tobytes() == expected.tobytes()
    with jax.enable_x64():
        in_jax = jax.dlpack.from_dlpack(tensor)
        assert in_jax.unsafe_buffer_pointer() == address(tensor)
        assert_same(in_jax, expected)
    if dtype != ml_dtypes.bfloat16:
        in_numpy = np.from_dlpack(tensor)
        assert in_numpy.ctypes.data == address(tensor)
        assert_same(in_numpy, expected)


@pytest.mark.parametrize("index", [np.s_[2, 3], np.s_[:0], np.s_[:, 3:3]], ids=str)
def test_scalars_and_empty_tensors_are_handed_over(array, index):
    for take in (np.from_dlpack, torch.from_dlpack, jax.dlpack.from_dlpack, np.asarray):
        assert_same(take(array[index]), DATA[index])


@pytest.mark.parametrize(
    ("version", "name"), [(None, b"dltensor"), ((0, 8), b"dltensor"), ((1, 3), b"dltensor_versioned")]
)
def test_the_capsule_is_of_the_version_asked_for(array, version, name):
    capsule = array.read().__dlpack__(max_version=version)
    assert ctypes.pythonapi.PyCapsule_IsValid(ctypes.py_object(capsule), name) == 1
    assert_same(torch.from_dlpack(capsule), DATA)


def test_memory_is_reused_only_when_its_last_consumer_is_done(array):
    taken, untaken = torch.from_dlpack(array.read()), array.read()
    addresses, capsule = {taken.data_ptr(), address(untaken)}, untaken.__dlpack__()
    del untaken
    gc.collect()
    others = [array[::-1] for _ in range(8)]
    assert addresses.isdisjoint(map(address, others))
    assert_same(taken, DATA)
    del taken, capsule
    later = [array.read() for _ in range(64)]
    assert addresses <= set(map(address, later))


def test_a_copy_is_made_only_on_request_and_another_device_is_refused(array):
    tensor = array.read()
    copy = np.from_dlpack(tensor, copy=True)
    assert_same(copy, DATA)
    assert not np.shares_memory(copy, tensor.numpy())
    with pytest.raises(BufferError, match="on cpu"):
        tensor.__dlpack__(dl_device=(2, 0))


def test_times_are_int64_over_dlpack_and_times_in_numpy(tmp_path):
    data = values(6, "M8[10ms]")
    tensor = zd.open(write(tmp_path, data), device="cpu").read()
    assert_same(np.from_dlpack(tensor), data.view("i8"))
    assert_same(pickle.loads(pickle.dumps(tensor)).numpy(), data)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_immutable_array_is_not_read_into(dtype, tmp_path):
    out = jax.numpy.zeros(8, dtype)
    with pytest.raises(zd.Error, match="read-only"):
        zd.open(write(tmp_path, np.ones(8, "f4"))).read(out=out, dtype=dtype)
    assert not out.any()


def test_jaxs_copy_and_fence_work_under_a_mesh_in_a_trace_and_behind_a_transfer_guard():
    code = """
        import jax, numpy as np
        from zarrdirect._jax_memory import fence_maker, owned_copy
        device = jax.devices()[1]
        view = jax.device_put(np.arange(64.0), device)

        def check(value):
            assert fence_maker(device)().block_until_ready().devices() == {device}
            return value

        with jax.set_mesh(jax.make_mesh((2,), ("data",))):
            copy = owned_copy(view)
            jax.jit(check)(1.0)
            with jax.transfer_guard("disallow"), jax.disable_jit():
                check(None)
        assert copy.devices() == {device} and copy.unsafe_buffer_pointer() != view.unsafe_buffer_pointer()
        print(np.array_equal(copy, view))
    """
    assert run_python(code, env=os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}) == "True"
