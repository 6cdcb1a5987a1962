"""Arrays that vanish, are rewritten or grow under a handle, and consolidated metadata that is stale."""

import functools
import http.server
import json
import os
import shutil
import threading
import time

import numpy as np
import pytest
import zarr
from support import assert_same, values

import zarrdirect as zd

DATA = values((4, 4))


@pytest.fixture(params=[2, 3])
def zarr_format(request):
    return request.param


def put(group, zarr_format=3, data=DATA, **changes):
    """Writes the array `a` of a group anew, and dates its files back so that they count as settled."""
    layout = {"chunks": (2, 4), "compressors": None, "attributes": {"units": "K", "scale_factor": 2.0}} | changes
    zarr.open_group(group, zarr_format=zarr_format, use_consolidated=False).create_array(
        "a", data=data, overwrite=True, **layout
    )
    for file in group.rglob("*"):
        os.utime(file, (file.stat().st_mtime - 100,) * 2)
    return group


REWRITES = {
    "chunks": {"chunks": (4, 2)},
    "data type": {"data": DATA.astype("i4")},
    "shape": {"data": DATA[:2]},
    "fill value": {"fill_value": 5},
    "codecs": {"compressors": "auto"},
    "scale_factor": {"attributes": {"units": "K", "scale_factor": 3.0}},
    "units": {"attributes": {"units": "degC", "scale_factor": 2.0}},
}


@pytest.mark.parametrize("change", REWRITES)
def test_a_rewritten_array_is_an_error_that_says_what_changed(tmp_path, zarr_format, change, options):
    array = zd.open(put(tmp_path, zarr_format), **options)["a"]
    assert_same(array.read().numpy(), DATA)
    put(tmp_path, zarr_format, **REWRITES[change])
    with pytest.raises(ValueError, match=f"rewritten since it was opened: it.* {change}"):
        array[1]
    put(tmp_path, zarr_format, data=DATA + 1)
    assert_same(array.read().numpy(), DATA + 1)


def test_an_array_that_grew_or_was_annotated_keeps_reading(tmp_path, zarr_format, options):
    put(tmp_path, zarr_format)
    # Another writer's spelling, which zarr-python changes when it updates the array.
    document = tmp_path / ("a/.zarray" if zarr_format == 2 else "a/zarr.json")
    spelling = {"filters": [], "fill_value": 0} if zarr_format == 2 else {"chunk_key_encoding": {"name": "default"}}
    document.write_text(json.dumps(json.loads(document.read_text()) | spelling))
    array = zd.open(tmp_path, **options)["a"]
    stored = zarr.open_array(tmp_path / "a")
    for update in (lambda: stored.attrs.update(note="checked", _FillValue=1), lambda: stored.append(DATA, axis=1)):
        update()
        assert_same(array.read().numpy(), DATA)


@pytest.mark.parametrize("consolidated", [False, True])
@pytest.mark.parametrize("remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("removed", ["g", "g/a"])
def test_an_array_that_vanished_is_not_all_fill(server, zarr_format, removed, remote, consolidated, options):
    group = put(server.root / "g", zarr_format)
    if consolidated:
        zarr.consolidate_metadata(group)
    array = zd.open(f"{server.url}/g" if remote else group, **options)["a"]
    shutil.rmtree(server.root / removed)
    (server.root / removed).mkdir()
    with pytest.raises(FileNotFoundError, match="vanished"):
        array.read()


@pytest.mark.parametrize("shuffle", [False, "chunks"])
def test_a_loader_notices_a_change_in_one_of_its_stores(tmp_path, shuffle, options):
    groups = [put(tmp_path / name) for name in "ab"]
    handle = zd.open(groups, dim=0, **options)["a"]
    put(groups[1], data=DATA.astype("i4"))
    assert_same(handle[:4].numpy(), DATA)
    with pytest.raises(ValueError, match="rewritten") as raised:
        list(zd.Loader(handle, shuffle=shuffle, framework="dlpack"))
    assert raised.value.store == str(groups[1])


def test_an_archive_that_was_replaced_is_noticed_where_chunks_are_absent(tmp_path):
    archive = shutil.make_archive(tmp_path / "g", "zip", put(tmp_path / "g", data=np.zeros_like(DATA)))
    array = zd.open(archive)["a"]
    assert not array.read().numpy().any()
    shutil.make_archive(tmp_path / "g", "zip", put(tmp_path / "g"))
    with pytest.raises(zd.Error, match="changed"):
        array.read()


def test_a_remote_array_is_looked_at_once_for_a_read_with_absent_chunks_and_else_never(server):
    put(server.root / "g", data=np.concatenate([DATA, np.zeros((8, 4), "f4")]))
    array = zd.open(f"{server.url}/g/a")
    server.requests.clear()
    array[:4]
    assert not server.asked("zarr.json")
    assert not array[4:].numpy().any()
    assert len(server.asked("zarr.json")) == 1


def test_a_look_at_a_v2_array_is_one_request_on_a_server_that_gives_only_times(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    put(tmp_path / "g", 2, np.zeros((4, 4), "f4"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            array = zd.open(f"http://127.0.0.1:{server.server_port}/g/a")
            asked.clear()
            assert not array[:].numpy().any()
            assert [path for path in asked if "/.z" in path] == ["/g/a/.zarray"]
            put(tmp_path / "g", 2, np.zeros((4, 4), "f4"), attributes={"scale_factor": 3.0})
            os.utime(tmp_path / "g/a/.zarray", (time.time() + 1000,) * 2)
            with pytest.raises(ValueError, match="scale_factor"):
                array[:]
        finally:
            server.shutdown()


def test_a_remote_chunk_that_is_newer_than_the_handle_causes_one_look(server):
    def write_later(seconds, **changes):
        for file in put(server.root / "g", **changes).rglob("*"):
            os.utime(file, (time.time() + seconds,) * 2)

    array = zd.open(f"{server.url}/{put(server.root / 'g').name}/a")
    write_later(1000, data=DATA + 1)
    server.requests.clear()
    for _ in range(3):
        assert_same(array.read().numpy(), DATA + 1)
    assert len(server.asked("zarr.json")) == 1
    write_later(2000, data=DATA.astype("i4"))
    with pytest.raises(ValueError, match="rewritten"):
        array.read()


@pytest.mark.parametrize("change", ["data type", "scale_factor"])
def test_stale_consolidated_metadata_is_refused_on_a_server(server, zarr_format, change):
    zarr.consolidate_metadata(put(server.root / "g", zarr_format))
    array = zd.open(f"{server.url}/g")["a"]
    server.requests.clear()
    for future in [array.submit(row) for row in range(4)]:
        future.result()
    array.read()
    assert len(server.asked(r"/a/(zarr\.json|\.zarray)")) == 1
    put(server.root / "g", zarr_format, **REWRITES[change])
    with pytest.raises(ValueError, match=f"consolidated: its {change}"):
        zd.open(f"{server.url}/g")["a"].read()


def test_an_array_that_only_consolidated_metadata_lists_must_still_have_its_folder(tmp_path, zarr_format):
    sparse = np.concatenate([DATA, np.zeros_like(DATA)])
    zarr.consolidate_metadata(put(tmp_path, zarr_format, data=sparse))
    (tmp_path / ("a/.zarray" if zarr_format == 2 else "a/zarr.json")).unlink()
    assert_same(zd.open(tmp_path)["a"].read().numpy(), sparse)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="vanished"):
        zd.open(tmp_path)["a"].read()
