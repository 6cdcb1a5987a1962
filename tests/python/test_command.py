"""`zarrdirect info`, `read` and `verify`."""

import json
import shutil

import google_crc32c
import numcodecs
import numpy as np
import pytest
import zarr
from support import assert_same, run_command, values

DATA = values((8, 6, 10))


@pytest.fixture
def store(tmp_path):
    root = zarr.create_group(tmp_path / "store.zarr")
    root.create_array("t", data=DATA, chunks=(1, 6, 10), shards=(4, 6, 10), dimension_names=["time", "y", "x"])
    root.create_group("more").create_array("raw", data=DATA, chunks=(2, 6, 10), compressors=None)
    root.create_array("names", shape=(2,), dtype=str)
    return tmp_path / "store.zarr"


def report(*arguments, status=0):
    done = run_command(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def test_info_shows_every_array_and_why_one_cannot_be_read(store):
    raw, names, t = report("info", store)["arrays"]
    assert (raw["path"], raw["codecs"], raw["warnings"]) == ("more/raw", "uncompressed", [])
    assert "string" in names["error"]
    assert (t["shape"], t["chunks"], t["shards"], t["codecs"]) == ([8, 6, 10], [1, 6, 10], [4, 6, 10], "zstd")
    assert "/t  float32 (8, 6, 10), 1.92 kB, Zarr v3\n  dims     time, y, x" in run_command("info", store).stdout


@pytest.mark.parametrize(
    ("layout", "warning"),
    [
        ({"chunks": (4000, 4000)}, "one stream"),
        ({"chunks": (10, 10)}, "use shards"),
        ({"zarr_format": 2, "compressors": numcodecs.BZ2()}, "no fast path"),
        ({"zarr_format": 2, "order": "F"}, "transposed"),
    ],
)
def test_info_says_what_will_be_slow(layout, warning, tmp_path):
    zarr.create_array(tmp_path, shape=(4000, 4000), dtype="f4", **layout)
    assert warning in " ".join(report("info", tmp_path)["arrays"][0]["warnings"])


def test_read_gives_the_checksum_and_the_file_of_a_selection(store, tmp_path):
    outcome = report("read", store, "-3:, [4, 0], ::-2", "--array", "t", "--dtype", "f8", "-o", tmp_path / "out.npy")
    expected = DATA[-3:, [4, 0], ::-2].astype("f8")
    assert_same(np.load(tmp_path / "out.npy"), expected)
    assert (outcome["version"], int(outcome["crc32c"], 16)) == (1, google_crc32c.value(expected.tobytes()))


def test_read_takes_a_large_array_in_slabs(tmp_path):
    stored = zarr.create_array(tmp_path, shape=(1, 703, 1 << 20), chunks=(1, 50, 1 << 20), dtype="u1", fill_value=1)
    stored[0, 495:505] = values((10, 1 << 20), "u1")
    outcome = report("read", tmp_path, "0, 3::2", "--device", "cpu")
    assert int(outcome["crc32c"], 16) == google_crc32c.value(stored[0, 3::2].tobytes())
    assert outcome["stats"]["chunks_cpu"] == 2


def test_a_failed_read_names_the_cause_and_leaves_the_old_output(store, tmp_path):
    (store / "t/c/1/0/0").write_bytes(b"")
    (tmp_path / "out.npy").write_text("precious")
    for arguments, status, cause in [
        ((store / "t",), 1, "c/1/0/0"),
        ((store,), 1, 'it is a group, not an array; choose one of ["more", "names", "t"]'),
        ((store / "t", "8"), 1, "out of bounds"),
        ((store / "t", "1;2"), 2, "is not an index"),
    ]:
        done = run_command("read", *arguments, "-o", tmp_path / "out.npy")
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "store.zarr"]
    assert (tmp_path / "out.npy").read_text() == "precious"


def test_verify_lists_every_damaged_chunk(store):
    verdict = report("verify", store)
    assert (verdict["chunks"], verdict["damaged"], len(verdict["skipped"])) == (12, [], 1)
    shard = store / "t/c/0/0/0"
    shard.write_bytes(shard.read_bytes().replace(b"\x28\xb5\x2f\xfd", b"????", 2))
    (store / "t/c/1/0/0").write_bytes(b"cut")
    (store / "more/raw/c/2/0/0").write_bytes(b"cut")
    (store / "more/raw/c/3/0/0").unlink()
    verdict = report("verify", store, status=1)
    assert [finding["key"] for finding in verdict["damaged"]] == [
        "more/raw/c/2/0/0",
        "t/c/0/0/0",
        "t/c/0/0/0",
        "t/c/1/0/0",
    ]
    assert verdict["absent"] == 1


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_verify_lists_every_node_that_lost_its_metadata_and_no_stray_folder(tmp_path, zarr_format):
    root = zarr.create_group(tmp_path, zarr_format=zarr_format)
    for name in ("whole", "inner/bare", "orphans/a"):
        root.create_array(name, data=DATA)
    for stray in ("notes/2024", ".git/0"):
        (tmp_path / stray).mkdir(parents=True)
    for node in ("inner/bare", "orphans"):
        for document in ("zarr.json", ".zarray", ".zgroup", ".zattrs"):
            (tmp_path / node / document).unlink(missing_ok=True)
    assert sorted(finding["array"] for finding in report("verify", tmp_path, status=1)["damaged"]) == [
        "inner/bare",
        "orphans",
    ]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_verify_lists_an_array_that_only_the_consolidated_metadata_still_has(store):
    zarr.consolidate_metadata(store)
    shutil.rmtree(store / "t")
    assert [finding["array"] for finding in report("verify", store, status=1)["damaged"]] == ["t"]


def test_verify_takes_each_store_on_its_own_and_tells_a_mismatch_from_damage(tmp_path):
    for name, data in [("1.zarr", DATA), ("2.zarr", DATA[:, :3])]:
        root = zarr.create_group(tmp_path / name)
        root.create_array("t", data=data, dimension_names=["time", "y", "x"])
        root.create_array("mask", data=DATA[0, 0], dimension_names=["x"])
    assert report("verify", tmp_path / "*.zarr")["arrays"] == 4
    verdict = report("verify", tmp_path / "*.zarr", "--dim=time", status=1)
    assert verdict["damaged"] == [] and len(verdict["mismatched"]) == 1
    (tmp_path / "2.zarr/mask/c/0").write_bytes(b"cut")
    (finding,) = report("verify", tmp_path / "*.zarr", status=1)["damaged"]
    assert (finding["store"], finding["key"]) == (str(tmp_path / "2.zarr"), "mask/c/0")
