"""Every kind of source reads as its own library reads it, everywhere that a source is taken."""

import json
import pickle

import fsspec
import icechunk
import numpy as np
import obstore
import pytest
import virtual
import xarray as xr
import zarr
from support import assert_same, run_command, run_python
from zarr.storage import FsspecStore, MemoryStore, ObjectStore

import zarrdirect as zd

pytestmark = pytest.mark.filterwarnings("ignore:.*(onsolidated|Numcodecs|asynchronous)")

PATHS = ["json", "parquet", "icechunk-1", "icechunk-2", "icechunk-virtual"]
OBJECTS = [
    "session",
    "uncommitted",
    "in-memory",
    "in-memory-virtual",
    "manifest-store",
    "memory",
    "fsspec",
    "obstore",
    "group",
    "xarray",
]
EXPECTED = virtual.weather()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    file = virtual.write_file(folder / "data/weather.nc")
    refs = virtual.kerchunk_refs(file)

    def written(store):
        EXPECTED.to_zarr(store, consolidated=False, encoding={"t": {"chunks": (1, 10, 30), "shards": (3, 20, 30)}})
        return store

    def committed(storage, **options):
        repo = virtual.repository(storage, **options)
        written((session := repo.writable_session("main")).store)
        session.commit("weather")
        return repo.readonly_session("main").store

    committed(folder / "icechunk-1", spec_version=1)
    committed(folder / "icechunk-2")
    repo = virtual.commit_virtual(virtual.repository(folder / "icechunk-virtual", file.parent), file)
    in_memory = virtual.commit_virtual(virtual.repository(icechunk.in_memory_storage(), file.parent), file)
    return {
        "json": virtual.write_json(folder / "refs.json", refs),
        "parquet": virtual.write_parquet(folder / "refs.parq", refs),
        **{name: folder / name for name in PATHS[2:]},
        "session": repo.readonly_session("main").store,
        "uncommitted": written(virtual.repository(folder / "uncommitted").writable_session("main").store),
        "in-memory": committed(icechunk.in_memory_storage()),
        "in-memory-virtual": in_memory.readonly_session("main").store,
        "manifest-store": virtual.manifest_store(file),
        "memory": written(MemoryStore()),
        "fsspec": FsspecStore.from_url(f"file://{written(folder / 'plain.zarr')}", read_only=True),
        "obstore": ObjectStore(obstore.store.LocalStore(folder / "plain.zarr"), read_only=True),
        "group": zarr.open_group(written(MemoryStore()), mode="r"),
        "xarray": xr.open_zarr(written(MemoryStore()), consolidated=False),
    }


@pytest.mark.parametrize("kind", PATHS + OBJECTS)
def test_a_source_reads_and_loads_also_once_pickled(kind, sources, options):
    dataset = zd.open(sources[kind], decode_cf=True, **options)
    assert sorted(dataset.keys()) == ["p", "t", "time", "y"]
    for handle in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert_same(handle["t"].read((slice(1, 5), [19, 3])).numpy(), EXPECTED.t.values[1:5, [19, 3]])
        np.testing.assert_array_equal(handle["p"].read().numpy(), EXPECTED.p)
        np.testing.assert_array_equal(handle["time"].read().numpy(), EXPECTED.time)
    loader = zd.Loader(sources[kind], "t", dim="time", batch_size=4, framework="dlpack", **options)
    for each in (pickle.loads(pickle.dumps(loader)), loader):
        assert_same(np.concatenate([batch.numpy() for batch in each]), EXPECTED.t.values)


@pytest.mark.filterwarnings("error:.*onsolidated")
def test_the_xarray_engine_takes_a_version_and_does_not_ask_references_to_be_consolidated(sources):
    assert (
        xr.open_dataset(sources["icechunk-2"], engine="zarrdirect", version="main", allow=[]).t.shape == virtual.SHAPE
    )


@pytest.mark.parametrize("kind", PATHS + OBJECTS[:-1])
def test_the_xarray_engine_opens_a_source(kind, sources):
    dataset = xr.open_dataset(sources[kind], engine="zarrdirect")
    xr.testing.assert_equal(pickle.loads(pickle.dumps(dataset)), EXPECTED)


def test_every_source_reads_in_a_forked_child(sources, tmp_path):
    handles = {kind: zd.open(source, device="cpu", timeout=20) for kind, source in sources.items()}
    (tmp_path / "handles").write_bytes(pickle.dumps((handles, EXPECTED.t.values)))
    program = """
        import os, pickle, sys
        handles, expected = pickle.loads(open(sys.argv[1], "rb").read())
        arrays = {kind: handle["t"] for kind, handle in handles.items()}
        assert all((array.read(0).numpy() == expected[0]).all() for array in arrays.values())
        if os.fork() == 0:
            print(*(kind for kind, array in arrays.items() if (array.read().numpy() == expected).all()))
        else:
            assert os.wait()[1] == 0
    """
    assert run_python(program, tmp_path / "handles").split() == list(sources)


@pytest.mark.parametrize("kind", PATHS)
def test_info_and_verify_take_a_source(kind, sources):
    described = run_command("info", sources[kind], "--device=cpu")
    assert described.returncode == 0 and "float32" in described.stdout, described.stderr
    verified = run_command("verify", sources[kind], "--json", "--device=cpu")
    verdict = json.loads(verified.stdout)
    assert (verified.returncode, verdict["arrays"], verdict["absent"], verdict["damaged"]) == (0, 4, 0, [])


@pytest.mark.parametrize("library", ["json", "parquet", "virtualizarr", "icechunk"])
@pytest.mark.parametrize("kind", ["netcdf3", "netcdf4", "hdf5"])
def test_each_kind_of_file_reads_through_each_library(kind, library, tmp_path, options):
    file = virtual.write_file(tmp_path / "data/weather.nc", kind)
    source = tmp_path / "references"
    if library == "virtualizarr":
        source = virtual.manifest_store(file)
    elif library == "icechunk":
        virtual.commit_virtual(virtual.repository(source, file.parent), file)
    else:
        (virtual.write_json if library == "json" else virtual.write_parquet)(source, virtual.kerchunk_refs(file))
    array = zd.open(source, **options)["t"]
    assert_same(array.read().numpy(), EXPECTED.t.values)
    assert_same(array.read((4, slice(5, 15), 7)).numpy(), EXPECTED.t.values[4, 5:15, 7])


@pytest.mark.parametrize("kind", ["json", "parquet", "icechunk-virtual", "session", "manifest-store"])
def test_the_shuffle_and_zlib_of_netcdf4_are_decoded_where_they_are_asked_for(kind, sources, options):
    on_gpu = options["device"].startswith("cuda")
    array = zd.open(sources[kind], **options | {"decode": "gpu" if on_gpu else "cpu"})["t"]
    assert_same(array.read().numpy(), EXPECTED.t.values)
    assert (array.stats()["chunks_gpu"], array.stats()["chunks_cpu"]) == ((12, 0) if on_gpu else (0, 12))


def test_sources_of_different_kinds_are_joined(tmp_path):
    files = [virtual.write_file(tmp_path / f"{part}.nc", part=part) for part in range(3)]
    sets = [virtual.write_json(file.with_suffix(".json"), virtual.kerchunk_refs(file)) for file in files]
    expected = np.concatenate([virtual.weather(part).t for part in range(3)])
    assert_same(zd.open(tmp_path / "*.json", dim="time")["t"].read().numpy(), expected)
    reference_files = fsspec.filesystem("reference", fo=str(sets[2]), asynchronous=True)
    mixed = [sets[0], virtual.manifest_store(files[1]), FsspecStore(reference_files, read_only=True)]
    loader = zd.Loader(mixed[:2], "t", dim="time", batch_size=12, framework="numpy")
    assert_same(next(iter(pickle.loads(pickle.dumps(loader)))), expected[:12])
    assert_same(zd.open(mixed, dim="time")["t"].read().numpy(), expected)


def test_a_virtual_dataset_is_read_as_it_was_put_together(tmp_path):
    stores = [virtual.manifest_store(virtual.write_file(tmp_path / f"{part}.nc", part=part)) for part in range(2)]
    combined = xr.concat([store.to_virtual_dataset() for store in stores], "time").rename(t="temperature")
    expected = xr.concat(map(virtual.weather, range(2)), "time")
    dataset = zd.open(combined, decode_cf=True)
    np.testing.assert_array_equal(dataset["p"].read().numpy(), expected.p)
    np.testing.assert_array_equal(dataset["time"].read().numpy(), expected.time)
    assert_same(zd.open(combined.temperature).read().numpy(), expected.t.values)


@pytest.mark.parametrize("opening", [{}, {"chunks": None}, {"decode_cf": False}, {"engine": "zarrdirect"}], ids=str)
def test_an_xarray_object_is_a_source_only_as_it_was_opened(opening, tmp_path):
    EXPECTED.to_zarr(tmp_path / "weather.zarr", group="inner")
    dataset = xr.open_dataset(tmp_path / "weather.zarr", group="inner", **{"engine": "zarr", "chunks": {}} | opening)
    np.testing.assert_array_equal(zd.open(dataset.p).read().numpy(), dataset.p)
    np.testing.assert_array_equal(zd.open(dataset)["p"].read().numpy(), dataset.p)
    for changed in [
        dataset.isel(time=slice(1, None)),
        dataset.t[:, :, ::-1],
        dataset.transpose("x", ...),
        dataset.rename(t="p", p="t"),
        dataset.assign(t=dataset.t + 1),
        dataset.assign_coords(y=dataset.y * 2),
        dataset[["t"]],
        EXPECTED,
    ]:
        with pytest.raises(zd.InvalidError, match=f"xarray.{type(changed).__name__} cannot be a source"):
            zd.open(changed)


def test_an_xarray_object_of_another_format_is_refused_by_name(tmp_path):
    with (
        xr.open_dataset(virtual.write_file(tmp_path / "weather.nc")) as dataset,
        pytest.raises(zd.InvalidError, match=r"xarray\.Dataset .* no Zarr store .* VirtualiZarr"),
    ):
        zd.Loader(dataset, "t", dim="time")


def test_an_xarray_object_whose_packing_was_corrected_is_refused(tmp_path):
    packing = {"t": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    xr.Dataset({"t": ("x", [1.0, 2.0])}).to_zarr(tmp_path, zarr_format=2, encoding=packing)
    raw = xr.open_zarr(tmp_path, decode_cf=False, chunks=None)
    assert zd.open(xr.decode_cf(raw))["t"].read().numpy().tolist() == [1, 2]
    raw.t.attrs["scale_factor"] = 2.0
    with pytest.raises(zd.Error, match="xarray"):
        zd.open(xr.decode_cf(raw))
