"""kerchunk's reference sets as they are written, damaged or too large."""

import base64
import gzip
import json
import os

import kerchunk.combine
import numpy as np
import pytest
import ujson
import virtual
import zstandard
from support import assert_same, run_command, values

import zarrdirect as zd

DATA = values((4, 6), "u1")
ZARRAY = {"zarr_format": 2, "shape": [4, 6], "chunks": [1, 6], "dtype": "|u1", "compressor": None, "fill_value": 7}
GROUP = {".zgroup": '{"zarr_format": 2}', "a/.zarray": json.dumps(ZARRAY | {"order": "C", "filters": None})}


@pytest.fixture
def rows(tmp_path):
    """A set of version 0, whose array has a chunk for each row of a file."""
    (tmp_path / "rows.bin").write_bytes(b"head" + DATA.tobytes())
    return GROUP | {f"a/{row}.0": [str(tmp_path / "rows.bin"), 4 + 6 * row, 6] for row in range(4)}


def read(path, refs=None, **options):
    return zd.open(virtual.write_json(path, refs) if refs else path, device="cpu", **options)["a"].read().numpy()


def test_every_kind_of_value_reads_in_json_and_in_parquet(rows, tmp_path):
    (tmp_path / "one row").write_bytes(DATA[1].tobytes())
    rows |= {"a/1.0": [f"file://{tmp_path}/one row"], "a/2.0": "base64:" + base64.b64encode(DATA[2]).decode()}
    del rows["a/3.0"]
    expected = np.where([[1], [1], [1], [0]], DATA, 7).astype("u1")
    assert_same(read(virtual.write_parquet(tmp_path / "refs.parq", rows, record_size=1)), expected)
    rows["a/.zattrs"] = {"valid_min": float("nan"), "note": 'a "}", a ] and a \\'}
    assert_same(read(tmp_path / "refs.json", rows), expected)
    array = zd.open(tmp_path / "refs.json/a", missing="error")
    assert np.isnan(array.attrs["valid_min"]) and array.attrs["note"] == rows["a/.zattrs"]["note"]
    with pytest.raises(zd.NotFoundError, match=r"refs\.json: a/3\.0: the chunk is absent"):
        array.read()


@pytest.mark.parametrize(
    "encode",
    [
        lambda refs: ujson.dumps({"version": 1, "refs": refs}).encode(),
        lambda refs: json.dumps(dict(reversed(refs.items())), indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda refs: gzip.compress(json.dumps(refs).encode()),
        lambda refs: zstandard.compress(json.dumps({"refs": refs, "about": [1], "version": 1}).encode()),
    ],
    ids=["escaped slashes", "windows", "gzip", "zstd"],
)
def test_a_set_reads_however_its_text_is_written(encode, rows, tmp_path, server):
    (tmp_path / "refs").write_bytes(encode(rows))
    assert_same(read(tmp_path / "refs"), DATA)
    assert_same(read(f"{server.url}/refs", allow=tmp_path), DATA)


def test_templates_and_generators_are_expanded(rows, tmp_path):
    rule = {"key": "a/{{ 2 * i + j }}.0", "url": "{{ file(name='rows') }}", "length": "6"}
    rule |= {"offset": "{{ 4 + 12 * i + 6 * j }}", "dimensions": {"i": {"start": 1, "stop": -1, "step": -1}, "j": [1]}}
    refs = GROUP | {"a/0.0": ["{{u}}/rows.bin", 4, 6], "a/2.0": ["{{ file(name='rows') }}", 16, 6]}
    templates = {"u": str(tmp_path), "file": f"{tmp_path}/{{{{name}}}}.bin"}
    whole = {"version": 1, "refs": refs, "gen": [rule], "templates": templates}
    assert_same(read(tmp_path / "refs.json", whole), DATA)
    for change, cause in [
        ({"url": "{{ unknown }}"}, "cannot be rendered"),
        ({"url": "{% for i in range(9999) %}{{i}}{% endfor %}"}, "cannot be rendered"),
        ({"url": "{% set a = 'x' * 99999 %}" + "{% set a = a ~ a %}" * 3 + "{{ a }}"}, "no simple expression"),
        ({"url": "{% include 'refs.json' %}"}, "cannot be rendered"),
        ({"offset": "{{ i - 9 }}"}, "-8 as a count"),
        ({"length": None}, "only one of"),
        ({"dimensions": {"i": {"stop": 10**6}, "j": {"stop": 10**6}}}, "past the limit"),
    ]:
        with pytest.raises(zd.Error, match=cause):
            read(tmp_path / "refs.json", whole | {"gen": [rule | change]})


def test_files_that_kerchunk_has_combined_read_as_one(tmp_path):
    parts = [virtual.kerchunk_refs(virtual.write_file(tmp_path / f"{part}.nc", part=part)) for part in range(3)]
    refs = kerchunk.combine.MultiZarrToZarr(parts, concat_dims=["time"], identical_dims=["y"]).translate()
    expected = np.concatenate([virtual.weather(part).t for part in range(3)])
    for path in virtual.write_json(tmp_path / "all.json", refs), virtual.write_parquet(tmp_path / "all.parq", refs):
        assert_same(zd.open(path)["t"].read().numpy(), expected)


def test_a_relative_path_starts_at_the_working_directory_or_else_at_the_set(rows, tmp_path, server, monkeypatch):
    refs = virtual.pointing_to({"version": 1, "refs": rows}, "rows.bin")
    assert_same(read(tmp_path / "refs.json", refs), DATA)
    assert_same(read(f"{server.url}/refs.json"), DATA)
    monkeypatch.chdir(tmp_path)
    assert_same(read(tmp_path / "elsewhere/refs.json", refs), DATA)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"name": "package", "files": [1, 2]}', 'no kerchunk reference set: the key "files"'),
        ('{"name": "package"}', "no kerchunk reference set"),
        ('{"version": 2, "refs": {}}', "version 2"),
        ('{"version": 1, "refs": {"a/0": ["f", 0', "cut short"),
        ('{".zgroup": "{}"} {}', "expected the end at byte 18"),
        ('{"a/0": ["f", -1, 5]}', 'the key "a/0": its value is no'),
        ('{"a/0": ["f", 18446744073709551615, 5]}', "no file has"),
        ('{"a/0": [null, 0, 5]}', "its URL is null"),
        ('{"a/0": "base64:*"}', "base64 is invalid"),
    ],
)
def test_a_malformed_set_is_an_error_that_names_the_cause(text, cause, tmp_path):
    (tmp_path / "refs.json").write_text(text)
    with pytest.raises(zd.Error, match=rf"refs\.json: .*{cause}"):
        zd.open(tmp_path / "refs.json")


def test_a_file_that_is_cut_or_gone_is_an_error_and_never_the_fill_value(rows, tmp_path):
    array = zd.open(virtual.write_json(tmp_path / "refs.json", rows))["a"]
    (tmp_path / "rows.bin").write_bytes(bytes(25))
    with pytest.raises(zd.CorruptError, match=r"a/3\.0: it refers to bytes 22\.\.28 of .*rows\.bin, which has only 25"):
        array.read(3)
    verified = run_command("verify", tmp_path / "refs.json", "--device=cpu")
    assert verified.returncode == 1 and "a/3.0" in verified.stdout and "damaged: 1" in verified.stdout
    (tmp_path / "rows.bin").unlink()
    with pytest.raises(zd.NotFoundError, match=r"rows\.bin, which does not exist"):
        array.read()


def test_a_parquet_set_that_is_damaged_or_gone_is_an_error(rows, tmp_path):
    path = virtual.write_parquet(tmp_path / "refs.parq", rows, record_size=2)
    array = zd.open(path)["a"]
    record = path / "a/refs.1.parq"
    record.write_bytes(record.read_bytes()[:-9])
    with pytest.raises(zd.CorruptError, match=r"a/refs\.1\.parq: it is not a readable Parquet file"):
        array.read(3)
    for file in path.rglob("*.*"):
        file.unlink()
    with pytest.raises(zd.Error, match="changed or vanished"):
        array.read(0)


def test_a_parquet_set_is_read_only_where_it_is_wanted(rows, tmp_path, server):
    refs = virtual.pointing_to({"version": 1, "refs": rows}, f"{server.url}/rows.bin")
    virtual.write_parquet(tmp_path / "refs.parq", refs, record_size=2)
    array = zd.open(f"{server.url}/refs.parq")["a"]
    for row in (2, 3):
        assert_same(array.read(row).numpy(), DATA[row])
    assert [request.path for request in server.asked(r"\d\.parq")] == ["/refs.parq/a/refs.1.parq"]
    assert [request.headers["range"] for request in server.asked("rows.bin")] == ["bytes=16-21", "bytes=22-27"]


def test_a_set_that_is_longer_than_the_parsers_window_reads(rows, tmp_path):
    count = 4000
    rows["a/.zarray"] = json.dumps(json.loads(rows["a/.zarray"]) | {"shape": [count, 6]})
    rows["a/.zattrs"] = json.dumps({"history": '\\"' * 200_000})
    rows |= {f"a/{row}.0": [rows["a/0.0"][0], 4 + row % 4 * 6, 6] for row in range(count)}
    assert_same(read(tmp_path / "refs.json", dict(sorted(rows.items()))), np.tile(DATA, (count // 4, 1)))


def test_the_disk_cache_serves_the_files_that_a_set_refers_to(tmp_path, server):
    file = virtual.write_file(tmp_path / "weather.nc")
    os.utime(file, (1e9, 1e9))
    path = virtual.write_json(tmp_path / "refs.json", virtual.kerchunk_refs(file, f"{server.url}/weather.nc"))
    for is_cached in (False, True):
        server.requests.clear()
        array = zd.open(path, allow=server.url, disk_cache=tmp_path / "cache")["t"]
        assert_same(array.read().numpy(), virtual.weather().t.values)
        # The twelve chunks are neighbours, so one request brings them all.
        assert [request.method for request in server.requests].count("GET") == (0 if is_cached else 1)
