"""The loader's batches in JAX: which values they hold, and which device they draw a step to."""

import jax
import numpy as np
import pytest
import xarray as xr
import zarr
from support import run_python, write
from training import counting

import zarrdirect as zd
from zarrdirect import _jax_memory


@pytest.fixture(params=["cpu", "host data beside a gpu", "gpu"])
def backend(request, monkeypatch):
    """Where JAX seems to compute. A stand-in for a GPU's tensor is imported by DLPack, as a real one is."""
    if request.param != "cpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if request.param == "gpu":
        monkeypatch.setattr(_jax_memory, "adopt", jax.dlpack.from_dlpack)


def first(path, fields=None, **options):
    return next(iter(zd.Loader(path, fields, batch_size=2, framework="jax", device="cpu", **options)))


@pytest.mark.parametrize(
    ("dtype", "fitting", "beyond"),
    [
        ("i8", 2**31 - 1, 2**31),
        ("i8", -(2**31), -(2**31) - 1),
        ("u8", 2**32 - 1, 2**32),
        ("M8[s]", 1_700_000_000, 2**40),
        ("m8[ns]", 10**9, -(2**63)),
    ],
)
def test_integers_and_dates_arrive_whole_or_x64_is_named(tmp_path, backend, dtype, fitting, beyond):
    path = write(tmp_path, np.array([0, fitting, 1, beyond]).astype(dtype))
    batches = iter(zd.Loader(path, {"stamp": zd.Field()}, batch_size=2, framework="jax", device="cpu"))
    assert jax.jit(lambda batch: batch["stamp"])(next(batches)).tolist() == [0, fitting]
    with pytest.raises(zd.Error, match=r"'stamp' holds .* x64"):
        next(batches)
    with jax.enable_x64(True):
        assert jax.jit(lambda batch: batch)(first(path, indices=[2, 3])).tolist() == [1, beyond]


def test_decoded_dates_and_large_positions_name_x64(tmp_path, backend):
    xr.Dataset(coords={"time": np.array(["2020-01-01", "2020-01-02"], "M8[ns]")}).to_zarr(tmp_path / "dates.zarr")
    with pytest.raises(zd.Error, match=r"'time' holds 2020-01-01.* x64"):
        first(tmp_path / "dates.zarr", "time", decode_cf=True)
    zarr.create_array(tmp_path / "tokens.zarr", shape=(2**32,), chunks=(1024,), dtype="u1")
    with pytest.raises(zd.Error, match=r"'index' holds 2147483648.* x64"):
        first(tmp_path / "tokens.zarr", indices=[2**31], positions=True)


def test_host_data_is_numpys_where_jax_computes_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    batch = first(counting(tmp_path, 4, 2), {"x": zd.Field(dtype="bfloat16")}, positions=True)
    assert {type(value) for value in batch.values()} == {np.ndarray}
    assert (batch["x"].dtype, batch["x"].tolist(), batch["index"].tolist()) == (jax.numpy.bfloat16, [0, 1], [0, 1])


def test_a_batch_on_the_cpu_is_not_copied(tmp_path, monkeypatch):
    views = []
    monkeypatch.setattr(_jax_memory, "adopt", lambda tensor: views.append(tensor.numpy()) or views[-1])
    batch = first(counting(tmp_path, 4, 2, width=100))
    assert batch.unsafe_buffer_pointer() == views[0].ctypes.data


def test_batches_among_several_devices(tmp_path):
    code = """
        import sys, jax, numpy as np, torch, zarrdirect as zd

        jax.config.update("jax_num_cpu_devices", 4)
        devices = jax.devices()
        step = jax.jit(lambda weight, batch: weight * batch["x"] * ~batch["padding"])

        def batches(**options):
            return list(zd.Loader(sys.argv[1], {"x": zd.Field()}, batch_size=4, positions=True, **options))

        def results(weight, **options):
            steps = [step(weight, batch) for batch in batches(**options)]
            assert np.concatenate(steps).tolist() == list(range(10))
            return steps

        for device in "auto", "cpu":
            weight = jax.device_put(1, devices[3])
            assert results(weight, framework="jax", device=device)[0].devices() == {devices[3]}, "the step stays"
        assert results(1, device=devices[2])[0].devices() == {devices[2]}, "a named device, and JAX beside PyTorch"

        pairs = [[0, 1], [2, 3]]
        shards = batches(device=devices[:2])[0]["x"].addressable_shards
        assert [(shard.device, shard.data.tolist()) for shard in shards] == list(zip(devices, pairs))
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        for device in devices, devices[::-1], mesh.devices:
            assert [len(result.devices()) for result in results(1, device=device)] == [4] * 3
            with jax.set_mesh(mesh):
                assert [result.sharding.mesh for result in results(1, device=device)] == [mesh] * 3
        with jax.set_mesh(mesh):
            results(1, framework="jax")
            # A GPU's tensors are imported so.
            zd._jax_memory.adopt = jax.dlpack.from_dlpack
            assert np.concatenate([batch["x"] for batch in batches(device=devices)]).tolist() == list(range(10))
    """
    run_python(code, write(tmp_path, np.arange(10)))
