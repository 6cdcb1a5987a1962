"""Icechunk repositories and sessions read as Icechunk reads them."""

import datetime
import os
import pickle
import time

import icechunk
import numpy as np
import obstore
import pytest
import virtual
import zarr
from servers import KEY, SECRET
from support import assert_same, run_command, values

import zarrdirect as zd

DATA = values((4, 300))
SPEC_VERSIONS = pytest.mark.parametrize("spec_version", [1, 2])


def commit(repo, data, branch="main", **layout):
    """Commits the array "a", with a native chunk for each row."""
    session = repo.writable_session(branch)
    layout = {"chunks": (1, data.shape[1]), "compressors": None} | layout
    zarr.create_array(session.store, name="a", data=data, overwrite=True, **layout)
    return session.commit("a")


def read(source, **options):
    return zd.open(source, **options)["a"].read().numpy()


def s3_storage(bucket, **credentials):
    where = {"bucket": bucket.name, "prefix": "repo", "endpoint_url": bucket.endpoint, "region": "us-east-1"}
    credentials = credentials or {"access_key_id": KEY, "secret_access_key": SECRET}
    return icechunk.s3_storage(**where, allow_http=True, force_path_style=True, **credentials)


def dummy_credentials():
    return icechunk.S3StaticCredentials(KEY, SECRET)


@SPEC_VERSIONS
def test_a_version_is_a_branch_a_tag_or_a_snapshot(spec_version, tmp_path):
    repo = virtual.repository(tmp_path, spec_version=spec_version)
    first = commit(repo, DATA)
    for name in ("v1", "deleted", "both"):
        repo.create_tag(name, first)
    repo.delete_tag("deleted")
    repo.create_branch("both", commit(repo, DATA + 1))
    repo.create_branch("other", first)
    commit(repo, DATA + 2, "other")
    for version, added in [(None, 1), ("main", 1), ("other", 2), ("v1", 0), (first, 0)]:
        assert_same(read(tmp_path, version=version), DATA + added)
    assert run_command("verify", tmp_path, "--version", "v1", "--device=cpu").returncode == 0
    for version, cause in [
        ("deleted", r'no branch, tag or snapshot "deleted".*"main", "other"\].*"v1"'),
        ("both", "both a branch"),
        ("0" * 20, "no snapshot 0000"),
    ]:
        with pytest.raises(zd.Error, match=cause):
            zd.open(tmp_path, version=version)


def test_a_version_of_anything_else_is_refused(tmp_path):
    commit(repo := virtual.repository(tmp_path / "repo"), DATA)
    zarr.create_array(tmp_path / "plain.zarr", data=DATA)
    for source in (tmp_path / "plain.zarr", tmp_path, repo.readonly_session("main").store):
        with pytest.raises(zd.InvalidError, match="version"):
            zd.open(source, version="main")
    with pytest.raises(zd.InvalidError, match="stays on the snapshot"):
        zd.Loader(zd.open(tmp_path / "repo"), "a", version="v1")
    with pytest.raises(zd.NotFoundError, match=r'it holds the folders .*"repo"'):
        zd.open(tmp_path)


@pytest.mark.parametrize("is_session", [False, True])
def test_a_handle_and_a_loader_stay_on_their_snapshot_also_once_pickled(is_session, tmp_path):
    commit(repo := virtual.repository(tmp_path), DATA)
    session = repo.writable_session("main")
    source = session.store if is_session else tmp_path
    array = zd.open(source)["a"]
    loader = zd.Loader(source, "a", batch_size=4, framework="numpy")
    zarr.open_array(session.store, path="a")[...] = 0
    session.commit("zeros")
    for each in (array, pickle.loads(pickle.dumps(array))):
        assert_same(each.read().numpy(), DATA)
    assert_same(next(iter(pickle.loads(pickle.dumps(loader)))), DATA)
    assert not read(source).any()


@SPEC_VERSIONS
def test_inline_native_virtual_and_absent_chunks_mix_in_split_manifests(spec_version, tmp_path, options):
    (tmp_path / "da ta").write_bytes(DATA.tobytes())
    sizes = {icechunk.ManifestSplitCondition.AnyArray(): {icechunk.ManifestSplitDimCondition.Any(): 2}}
    manifest = icechunk.ManifestConfig(splitting=icechunk.ManifestSplittingConfig.from_dict(sizes))
    repo = virtual.repository(tmp_path / "repo", tmp_path, spec_version, icechunk.RepositoryConfig(manifest=manifest))
    session = repo.writable_session("main")
    array = zarr.create_array(session.store, name="a", shape=(5, 300), chunks=(1, 300), dtype="f4", compressors=None)
    array[0] = DATA[0]
    for row, url in [(1, f"file://{tmp_path}/da%20ta"), (4, "vcc://data/da%20ta")]:
        session.store.set_virtual_ref(f"a/c/{row}/0", url, offset=1200 * (row - 1), length=1200)
    zarr.create_array(session.store, name="group/small", data=DATA[0, :9], chunks=(2,))
    zarr.create_array(session.store, name="scalar", data=np.array(2.5))
    expected = array[...]
    assert_same(read(session.store, **options), expected)
    session.commit("all kinds")
    dataset = zd.open(tmp_path / "repo", **options)
    assert_same(dataset["a"].read().numpy(), expected)
    assert_same(dataset["group/small"].read().numpy(), DATA[0, :9])
    assert dataset["scalar"].read().numpy() == 2.5


def test_uncommitted_changes_are_read_on_the_fast_path(tmp_path):
    commit(repo := virtual.repository(tmp_path), DATA)
    session = repo.writable_session("main")
    zarr.create_array(session.store, name="gone", data=DATA)
    session.commit("another array")
    session = repo.writable_session("main")
    group = zarr.open_group(session.store)
    del group["gone"]
    group["a"].append(DATA)
    group["a"][1] = 0
    group["a"][2] = 5
    group.create_array("new/b", data=DATA + 1)
    dataset = zd.open(session.store)
    assert str(tmp_path) in repr(dataset) and dataset.keys() == ["a", "new"]
    assert_same(dataset["a"].read().numpy(), group["a"][...])
    assert_same(zd.open(group["new/b"]).read().numpy(), DATA + 1)
    moving = repo.rearrange_session("main")
    moving.move("/a", "/moved")
    assert_same(zd.open(moving.store)["moved"].read().numpy(), DATA)


@pytest.mark.parametrize("state", ["committed", "uncommitted", "in memory"])
def test_a_changed_virtual_source_is_an_error_as_in_icechunk(state, tmp_path):
    file = tmp_path / "data"
    file.write_bytes(DATA.tobytes())
    os.utime(file, (1e9, 1e9))
    repo = virtual.repository(icechunk.in_memory_storage() if state == "in memory" else tmp_path / "repo", tmp_path)
    session = repo.writable_session("main")
    theirs = zarr.create_array(
        session.store, name="a", shape=DATA.shape, chunks=DATA.shape, dtype="f4", compressors=None
    )
    checksum = datetime.datetime.fromtimestamp(1e9, datetime.UTC)
    session.store.set_virtual_ref("a/c/0/0", f"file://{file}", offset=0, length=DATA.nbytes, checksum=checksum)
    if state == "committed":
        session.commit("references")
    source = tmp_path / "repo" if state == "committed" else session.store
    ours = zd.open(source)["a"]
    assert_same(ours.read().numpy(), theirs[...])
    # Only in memory is the checksum out of reach, so that the time of the opening stands in for it.
    os.utime(file, (later := time.time() + 1 if state == "in memory" else 1e9 + 0.5, later))
    with pytest.raises(icechunk.IcechunkError, match="changed"):
        theirs[...]
    for array in (ours, zd.open(source)["a"]):
        with pytest.raises(zd.Error, match="has changed since it was referenced"):
            array.read()


def test_a_local_file_has_the_etag_that_obstore_gives_it(tmp_path):
    file = tmp_path / "data"
    file.write_bytes(DATA[0].tobytes())
    commit(repo := virtual.repository(tmp_path / "repo", tmp_path), DATA)
    session = repo.writable_session("main")
    etag = obstore.store.LocalStore(tmp_path).head("data")["e_tag"]
    session.store.set_virtual_ref("a/c/3/0", f"file://{file}", offset=0, length=1200, checksum=etag)
    assert_same(read(session.store), DATA[[0, 1, 2, 0]])
    os.utime(file, (1e9, 1e9))
    with pytest.raises(zd.Error, match="has changed since"):
        read(session.store)


@SPEC_VERSIONS
def test_a_repository_in_a_bucket_reads_from_its_url_and_from_a_session(spec_version, bucket, tmp_path):
    config = icechunk.RepositoryConfig.default()
    where = icechunk.s3_store("us-east-1", bucket.endpoint, allow_http=True, force_path_style=True)
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(f"{bucket.url}/data/", where))
    access = {f"{bucket.url}/data/": icechunk.s3_credentials(access_key_id=KEY, secret_access_key=SECRET)}
    access = icechunk.containers_credentials(access)
    repo = icechunk.Repository.create(s3_storage(bucket), config, access, spec_version=spec_version)
    commit(repo, DATA)
    bucket.put("data/row", DATA[0].tobytes())
    etag = bucket.client.head_object(Bucket=bucket.name, Key="data/row")["ETag"]
    session = repo.writable_session("main")
    session.store.set_virtual_ref("a/c/3/0", f"{bucket.url}/data/row", offset=0, length=1200, checksum=etag)
    session.commit("a virtual row")
    cached = {"storage_options": bucket.options, "disk_cache": tmp_path / "cache"}
    arrays = [zd.open(f"{bucket.url}/repo", **cached)["a"], zd.open(session.store)["a"]]
    for array in arrays:
        assert bucket.url in repr(array)
        assert_same(array.read().numpy(), DATA[[0, 1, 2, 0]])
    bucket.put("data/row", DATA[1].tobytes())
    for array in arrays:
        with pytest.raises(zd.Error, match="data/row, which has changed since it was referenced"):
            array.read()


def test_a_session_whose_credentials_come_from_a_function_reads_through_icechunk(bucket):
    commit(repo := virtual.repository(s3_storage(bucket, get_credentials=dummy_credentials)), DATA)
    session = repo.writable_session("main")
    array = zd.open(session.store)["a"]
    zarr.open_array(session.store, path="a")[...] = 0
    assert "IcechunkStore" in repr(array)
    assert_same(pickle.loads(pickle.dumps(array)).read().numpy(), DATA)
    assert_same(array.read().numpy(), DATA)
    if (child := os.fork()) == 0:
        try:
            array.read()
        except zd.Error as error:
            os._exit("cannot read in a forked process" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_session_reads_only_the_containers_that_it_is_authorised_for(tmp_path):
    file = virtual.write_file(tmp_path / "data/weather.nc")
    virtual.commit_virtual(virtual.repository(tmp_path / "repo", file.parent), file)
    store = icechunk.Repository.open(icechunk.local_filesystem_storage(str(tmp_path / "repo"))).readonly_session("main")
    with pytest.raises(zd.PermissionDeniedError, match=f'allow=\\["file://{file.parent}/"\\]'):
        zd.open(store.store)["t"].read()
    assert_same(zd.open(store.store, allow=[file.parent])["t"].read().numpy(), virtual.weather().t.values)


@pytest.mark.parametrize("absent", [404, 403])
@SPEC_VERSIONS
def test_a_remote_shard_costs_one_request_a_read_once_its_index_is_known(spec_version, absent, tmp_path, server):
    commit(virtual.repository(tmp_path / "repo", spec_version=spec_version), DATA, shards=DATA.shape)
    server.absent = absent
    array = zd.open(f"{server.url}/repo")["a"]
    assert not server.asked("manifests")
    array.read(0)
    server.requests.clear()
    assert_same(array.read(2).numpy(), DATA[2])
    assert len(server.requests) == 1


@pytest.mark.parametrize("folder", ["snapshots", "manifests", "chunks"])
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_a_damaged_repository_is_an_error_and_never_the_fill_value(folder, damage, tmp_path):
    commit(virtual.repository(tmp_path), DATA)
    for file in (tmp_path / folder).iterdir():
        file.write_bytes(file.read_bytes()[:60]) if damage == "cut" else file.unlink()
    with pytest.raises(zd.CorruptError if damage == "cut" else zd.NotFoundError, match=folder[:-1]):
        read(tmp_path)
