"""`sharding` makes each field one global JAX array. Each test runs new processes, since JAX fixes its devices once."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from support import run_python

PRELUDE = """
    import json, pickle, sys, jax, numpy as np, pytest, zarrdirect as zd
    from jax.sharding import NamedSharding, PartitionSpec as P

    X = np.arange(21 * 6).reshape(21, 6)

    def loader(sharding, fields={"in": {"x": "x"}, "y": "y"}, **options):
        options = {"batch_size": 4, "shuffle": True, "positions": True} | options
        return zd.Loader(sys.argv[1], fields, sharding=sharding, **options)
"""


@pytest.fixture
def store(tmp_path):
    group = zarr.open_group(tmp_path, mode="w")
    group.create_array("x", data=np.arange(21 * 6).reshape(21, 6), chunks=(2, 6))
    group.create_array("y", data=-np.arange(21, dtype="f4"), chunks=(5,))
    return tmp_path


def test_the_devices_of_one_process(store):
    code = """
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("data", "model"))
    on = lambda *spec: NamedSharding(mesh, P(*spec))
    order = np.concatenate([batch["index"] for batch in loader(None, framework="numpy", device="cpu")])

    def check(batches, x, y, expected=order):
        batches = list(batches)
        for batch in batches:
            assert (batch["in"]["x"].sharding, batch["y"].sharding, len(batch["y"])) == (x, y, 4)
            assert batch["index"].sharding.mesh == batch["padding"].sharding.mesh == mesh
            index = np.asarray(batch["index"])
            for array, values in (batch["in"]["x"], X[index]), (batch["y"], -index):
                for shard in array.addressable_shards:
                    assert np.array_equal(shard.data, values[shard.index])
        index, padding = (np.concatenate([batch[key] for batch in batches]) for key in ("index", "padding"))
        assert index[~padding].tolist() == list(expected) and padding.sum() == -len(expected) % 4

    def check_all():
        for sharding in on("data"), on("model"), on(("model", "data")), on():
            check(loader(sharding), sharding, sharding)
        check(loader(on("data", "model")), on("data", "model"), on("data"))
        x, y = on(None, "data"), on(("data", "model"))
        check(loader({"in": x, "y": y}), x, y)

    check_all()
    with jax.set_mesh(mesh):
        batch = next(iter(loader(on("data", "model"))))
        assert jax.jit(lambda batch: batch["in"]["x"][:, :].sum() + 36 * batch["y"].sum())(batch) == 4 * 15

    first = loader({"in": {"x": on("data")}, "y": on()})
    next(iter(first))
    check(pickle.loads(pickle.dumps(first)), on("data"), on(), order[4:])
    check(loader(on("data"), drop_last=True), on("data"), on("data"), order[:20])
    assert next(iter(loader((on(), on("data")), ("x", "y"), positions=False)))[1].sharding == on("data")

    fields = {"in": {"y": zd.Field("y", offsets=[-1, 0])}}
    *_, last = loader(on("data"), fields, episodes=[20, 21], episode_padding=(1, 0), shuffle=False)
    assert (last["episode"].tolist(), last["inside"]["in"]["y"].tolist()) == ([1] * 4, [[False, True]] * 4)

    for message, sharding, options in [
        ("multiple of that, not 3", on("data"), {"batch_size": 3}),
        ("no entry for the field 'y'", {"in": on()}, {}),
        ("names 'z', which is no field", {"in": on(), "y": on(), "z": on()}, {}),
        ("must be a NamedSharding", P("data"), {}),
        ("leave out framework and device", on(), {"device": "cpu"}),
        (r"'in/x' has the shape .4, 6., whose axis 1 .* 4 equal parts", on(None, ("data", "model")), {}),
    ]:
        with pytest.raises(zd.InvalidError, match=message):
            next(iter(loader(sharding, **options)))

    # A GPU's tensors arrive as JAX arrays, as they do here.
    zd._jax_memory.adopt = jax.dlpack.from_dlpack
    with jax.set_mesh(mesh):
        check_all()
    """
    run_python(PRELUDE + code, store)


def test_processes_that_hold_the_same_part_read_the_same_samples(store):
    code = """
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[3]), cluster_detection_method="deactivate",
                               coordinator_bind_address=sys.argv[2])
    # Each process holds one row of the mesh. No collective runs, so each reports only its own shards.
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("across", "within"))
    on = lambda *spec: NamedSharding(mesh, P(*spec))

    def held(array):
        return [
            (row, value)
            for shard in array.addressable_shards
            for row, value in zip(range(len(array))[shard.index[0]], shard.data.tolist(), strict=True)
        ]

    def report(batches):
        return [jax.tree.map(held, batch) | {"size": len(batch["y"])} for batch in batches]

    cases = {
        "data": on(("across", "within")),
        "interleaved": on(("within", "across")),
        "tensor": on("within"),
        "mixed": {"in": on("across"), "y": on()},
    }
    reports = {name: report(loader(sharding)) for name, sharding in cases.items()}
    first, resumed = loader(cases["data"]), loader(cases["data"])
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert report(resumed) == reports["data"][1:]
    for message, options in {"pad must be True": {"pad": False}, "leave out rank": {"world_size": 1}}.items():
        with pytest.raises(zd.InvalidError, match=message):
            loader(cases["data"], **options)
    print(json.dumps(reports))
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as threads:
        printed = list(threads.map(lambda rank: run_python(PRELUDE + code, store, address, rank), range(2)))
    reports = [json.loads(text.splitlines()[-1]) for text in printed]

    for case, size in {"data": 8, "interleaved": 8, "tensor": 4, "mixed": 4}.items():
        seen = []
        for both in zip(reports[0][case], reports[1][case], strict=True):
            assert [batch["size"] for batch in both] == [size, size]
            index, padding = (dict(both[0][key] + both[1][key]) for key in ("index", "padding"))
            for batch in both:
                assert all(value == index[row] for row, value in batch["index"])
                assert all(value == -index[row] for row, value in batch["y"])
                assert all(value == list(range(6 * index[row], 6 * index[row] + 6)) for row, value in batch["in"]["x"])
            seen += [index[row] for row in range(size) if not padding[row]]
        assert sorted(seen) == list(range(21)), case
