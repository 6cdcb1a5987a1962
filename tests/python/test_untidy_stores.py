"""Stores as people have them. Each gives the clean result, or a message that names the cause."""

import json
import os
import re
import shutil
import unicodedata

import numpy as np
import pytest
import xarray as xr
from support import assert_same, run_command, values, write

import zarrdirect as zd

DATA = values((4, 3))
DOCUMENTS = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


def weather(path, zarr_format=3):
    variables = {"t": (("time", "x"), DATA, {"units": "°C"}), "u": (("time", "x"), -DATA)}
    xr.Dataset(variables).to_zarr(path, zarr_format=zarr_format, encoding={"t": {"chunks": (1, 3)}})
    return path


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_metadata_that_was_saved_on_windows_reads(tmp_path, zarr_format, encoding):
    for file in weather(tmp_path, zarr_format).rglob("*"):
        if file.name in DOCUMENTS:
            text = json.dumps(json.loads(file.read_text()), indent="\t", ensure_ascii=False)
            file.write_text(text + "\n\n", encoding, newline="\r\n")
    array = zd.open(tmp_path)["t"]
    assert_same(array.read().numpy(), DATA)
    assert (array.dims, array.attrs["units"]) == (("time", "x"), "\ufffdC" if encoding == "cp1252" else "°C")


def test_consolidated_keys_may_have_backslashes(tmp_path):
    consolidated = weather(tmp_path, 2) / ".zmetadata"
    consolidated.write_text(consolidated.read_text().replace("t/.z", "t\\\\.z"))
    (tmp_path / "t/.zarray").unlink()
    assert_same(zd.open(tmp_path)["t"].read().numpy(), DATA)


@pytest.mark.parametrize("name", ["my data (2)", "données météo", "run[1]", "a*b?", "50% #1", "%41"])
def test_any_folder_name_reads_by_path_url_and_glob(tmp_path, name):
    (tmp_path / name).mkdir()
    path = shutil.move(weather(tmp_path / "plain"), tmp_path / name / "2019.zarr")
    shutil.copytree(path, other := tmp_path / name / name)
    for source in path, str(path), os.fsencode(path), path.as_uri(), f"file://{path}", other, path.parent / "*.zarr":
        assert_same(zd.open(source)["t"].read().numpy(), DATA)


def test_every_spelling_of_a_path_finds_the_store(tmp_path, monkeypatch):
    path = weather(tmp_path / "era5.zarr")
    (tmp_path / "link").symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(path)
    spellings = [f"{path}/", f"{path}//", "~/era5.zarr", "~/*.zarr/", ".", "t/..", "../link/", f"{path}/zarr.json"]
    for source in [*spellings, f"file://{path}/", f"file://localhost{path}", f"file:{path}", [path]]:
        assert_same(zd.open(source)["/t/"].read().numpy(), DATA)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_stray_files_and_folders_are_no_part_of_a_store(tmp_path, zarr_format):
    for year in (2019, 2020):
        weather(tmp_path / f"{year}.zarr", zarr_format)
    for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        (folder / ".ipynb_checkpoints").mkdir()
        for name in (".DS_Store", "._2019.zarr", "._zarr.json", "Thumbs.db", "README.md"):
            (folder / name).write_bytes(b"\0\5\x16\7")
    for pattern in ("*.zarr", "*"):
        joined = zd.open(tmp_path / pattern, dim="time")
        assert joined.keys() == ["t", "u"]
        assert_same(joined["t"].read().numpy(), np.tile(DATA, (2, 1)))
    assert not any(name in joined for name in (".DS_Store", ".ipynb_checkpoints", "README.md/x", "x" * 300, "\0"))
    assert run_command("verify", tmp_path / "2019.zarr").returncode == 0


def test_a_glob_never_passes_over_a_store_that_is_broken(tmp_path):
    weather(tmp_path / "2019.zarr")
    for make in os.mkdir, lambda path: path.write_text("half a download"), lambda path: path.symlink_to("gone"):
        broken = tmp_path / "2020.zarr"
        make(broken)
        with pytest.raises(zd.Error, match=r"2020\.zarr"):
            zd.open(tmp_path / "*.zarr", dim="time")
        broken.rmdir() if broken.is_dir() else broken.unlink()


def test_a_misspelt_name_lists_the_real_ones(tmp_path):
    weather(tmp_path)
    for use in (
        lambda: zd.open(tmp_path)["T"],
        lambda: zd.open(tmp_path)["T/inner"],
        lambda: zd.Loader(tmp_path, ["u", "T"], dim="time"),
    ):
        with pytest.raises(KeyError, match=r'"T".*\["t", "u"\]'):
            use()
    for use in (
        lambda: zd.open(tmp_path / "t", dim="tiem"),
        lambda: zd.Loader(tmp_path, "t", dim="tiem"),
        lambda: zd.Loader(tmp_path, "t", crop={"tiem": 2}),
        lambda: zd.Loader(tmp_path, zd.Field("t", select={"tiem": 0})),
    ):
        with pytest.raises(KeyError, match=r'"tiem".*\["time", "x"\]'):
            use()
    with pytest.raises(FileNotFoundError, match=r'T: .*\["t", "u"\]'):
        zd.open(tmp_path / "T")


def test_a_group_that_is_used_as_an_array_lists_its_arrays(tmp_path):
    group, cause = zd.open(weather(tmp_path)), r'a group, not an array; choose one of \["t", "u"\]'
    for use in lambda: group[0], lambda: group[:, 1], lambda: group.read(), lambda: group.shape:
        with pytest.raises((zd.Error, AttributeError), match=cause):
            use()
    assert re.search(cause, run_command("read", tmp_path).stderr)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("*.zar", "no store has this name or matches this pattern"),
        ("absent/deeper", "No such file"),
        (".", r'not a Zarr store.*\["era5.zarr"\]'),
        ("era5.zarr/t/c/0/0", "not a Zarr store"),
        ("fifo", "FIFO"),
    ],
)
def test_a_source_that_is_no_store_says_what_it_is(tmp_path, source, cause):
    weather(tmp_path / "era5.zarr")
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(zd.Error, match=cause) as raised:
        zd.open(tmp_path / source)
    assert os.path.join(raised.value.store, raised.value.key or "").rstrip("/") == str(tmp_path / source)


def test_text_from_a_store_stays_text_on_the_terminal_and_in_the_page(tmp_path):
    text = "<script>\x1b[2J\x9b31m\u202e\a"
    path = write(weather(tmp_path / text, 2) / text, DATA, zarr_format=2, attributes={"_ARRAY_DIMENSIONS": [text, "x"]})
    (tmp_path / text / "t/0.0").write_bytes(b"")
    bench = ["bench", path, "--warm", "--repeats", 1, "--seconds", 0.001, "--html", tmp_path / "page.html"]
    commands = [
        ["info", path.parent],
        ["info", path.parent, "--json"],
        ["verify", path.parent],
        ["read", path.parent],
        bench,
    ]
    for shown in (done.stdout + done.stderr for done in (run_command(*command) for command in commands)):
        assert "<script>" in shown
        assert {character for character in shown if unicodedata.category(character) in ("Cc", "Cf")} == {"\n"}
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script" in page
