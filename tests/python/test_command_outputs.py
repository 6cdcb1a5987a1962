"""What the command and `zd.trace` may write, and what the command's errors may show."""

import io
import json
import os
import resource
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
from support import run_command, run_python, write

import zarrdirect as zd

SECRET = "dummy-s3cret"
# No request is made: each use of this URL fails before that.
URL = f"http://me:{SECRET}@127.0.0.1:1/a.zarr?sig={SECRET}"


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "a", np.arange(4000), chunks=(2000,))
    return tmp_path


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def write_trace(path):
    with zd.trace(path):
        pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a -o a/c/0", "within the store"),
        ("a -o a/new.npy", "within the store"),
        ("a -o into-store.npy", "within the store"),
        ("a -o a/linked/new.npy", "within the store"),
        ("a -o notes.txt", "not a .npy file"),
        ("a -o locked.npy", "read-only"),
        ("a -o elsewhere", "a folder"),
        ("a.npy -o a.npy", "being read"),
        ("a -o out --trace ./out", "also the file of --trace"),
        ("a -o out --trace to-out", "also the file of --trace"),
        ("a --trace zarr.json", "name of a store's metadata"),
    ],
)
def test_an_output_that_would_do_harm_is_refused_before_the_work(folder, arguments, words):
    os.rename(shutil.make_archive(folder / "archive", "zip", folder / "a"), folder / "a.npy")
    (folder / "elsewhere").mkdir()
    (folder / "a/linked").symlink_to("../elsewhere")
    (folder / "into-store.npy").symlink_to("a/c/9")
    (folder / "to-out").symlink_to("out")
    (folder / "notes.txt").write_text("mine")
    (folder / "locked.npy").touch(0o444)
    before = contents(folder)
    done = run_command("read", *arguments.split(), cwd=folder)
    assert (done.returncode, done.stdout) == (1, "") and words in done.stderr, done.stderr
    assert contents(folder) == before


def test_outputs_go_through_links_and_keep_their_permissions(folder):
    np.save(folder / "real.npy", [9])
    (folder / "real.npy").chmod(0o640)
    (folder / "link.npy").symlink_to("real.npy")
    (folder / "dangling").symlink_to("new.json")
    done = run_command("read", ".", "-o", "../link.npy", "--trace", "../dangling", cwd=folder / "a", umask=0o002)
    assert done.returncode == 0, done.stderr
    assert (folder / "link.npy").is_symlink() and (folder / "dangling").is_symlink()
    assert np.load(folder / "real.npy").tolist() == list(range(4000))
    assert [(folder / name).stat().st_mode & 0o777 for name in ("real.npy", "new.json")] == [0o640, 0o664]


def test_values_on_standard_output_are_not_followed_by_the_report(folder):
    command = [sys.executable, "-m", "zarrdirect", "read", "a", "-o", "/dev/stdout", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, timeout=120, check=True)
    printed = io.BytesIO(done.stdout)
    assert np.load(printed).tolist() == list(range(4000)) and printed.read() == b""
    assert json.loads(done.stderr)["shape"] == [4000]


def test_an_output_that_does_not_fit_leaves_the_older_one(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    for name in ("out.npy", "out.json", "out.html"):
        (folder / name).write_text("older")
    before = contents(folder)
    brief = ["--seconds=0.001", "--repeats=1", "--device=cpu"]
    for arguments in (["read", "-o=out.npy"], ["info", "--trace=out.json"], ["bench", "--html=out.html", *brief]):
        done = run_command(*arguments, "a", cwd=folder, preexec_fn=limit)
        assert done.returncode == 1 and "File too large" in done.stderr, done.stderr
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["a/zarr.json", "a/c/new.json", "notes.txt"])
def test_a_python_trace_follows_the_same_rules(folder, name):
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(zd.Error, match="cannot write a trace"):
        write_trace(folder / name)
    assert contents(folder) == before


def test_a_trace_replaces_an_older_one_only_at_its_end_and_where_it_was_named(folder, monkeypatch):
    monkeypatch.chdir(folder)
    write_trace("trace")
    older = (folder / "trace").read_bytes()
    with zd.trace("trace"):
        monkeypatch.chdir("a")
        zd.open(".", device="cpu").read()
        assert (folder / "trace").read_bytes() == older
    assert b"decode" in (folder / "trace").read_bytes()
    assert sorted(path.name for path in folder.iterdir()) == ["a", "trace"]


def test_whoever_holds_an_empty_file_open_sees_the_trace(tmp_path):
    with (tmp_path / "held").open("w+") as held:
        write_trace(held.name)
        assert "traceEvents" in json.load(held)


def test_a_replaced_file_keeps_its_access_list(tmp_path):
    # The owner may write and one other user may read. The group may not, though the mode's middle digit says so.
    anyone = 0xFFFFFFFF
    entries = [(0x01, 6, anyone), (0x02, 4, 12345), (0x04, 0, anyone), (0x10, 4, anyone), (0x20, 0, anyone)]
    rights = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    path = tmp_path / "trace.json"
    path.write_text("older")
    try:
        os.setxattr(path, "system.posix_acl_access", rights)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    write_trace(path)
    assert "traceEvents" in json.loads(path.read_text()) and os.getxattr(path, "system.posix_acl_access") == rights


def test_a_forked_child_leaves_its_parents_trace_alone(tmp_path):
    code = """
        import os, sys, zarrdirect as zd
        with zd.trace(sys.argv[1]):
            if (child := os.fork()) == 0:
                sys.exit()
            print(os.waitpid(child, 0)[1], os.path.exists(sys.argv[1]))
    """
    assert run_python(code, tmp_path / "trace.json") == "0 False"
    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (URL, "127.0.0.1:1/a.zarr"),
        (f"info a {URL}", "unexpected argument"),
        (f"read a {URL}", "[SELECTION]"),
        (f"read a --dtype={URL}", "--dtype"),
        (f"read a --dim {URL}", "no dimension"),
        (f"read a -o {URL}", "cannot write"),
        (f"bench --crop {URL},4", "--crop"),
        (f"doctor {URL}", "No such file"),
        (f"info {URL.replace('//', '/')}", "one slash"),
        (f"info {URL.removeprefix('http://')}", "no store"),
        (f"info a --storage-option key=dummy secret={SECRET}", "--storage-option NAME=VALUE"),
        (f"info a --storage-option secret {SECRET}", "--storage-option NAME=VALUE"),
        (f"info a --storage-option {SECRET}", "NAME=VALUE"),
        (f"read a --storage-option key=dummy other={SECRET}", "other=***"),
        (f"bench --storage-option key=dummy secret={SECRET}", "secret=***"),
        (f"bench --storage-option headers.Authorization=Bearer {SECRET}", "No such file"),
        (f"read a --secret {SECRET}", "unexpected argument"),
        (f"read a --secret={SECRET}", "--secret"),
    ],
    ids=lambda text: text.replace(URL, "URL"),
)
def test_a_mistyped_command_is_told_what_is_wrong_without_its_secret(folder, arguments, words):
    done = run_command(*arguments.split(), cwd=folder)
    assert done.returncode in (1, 2) and words in done.stderr, done.stderr
    assert SECRET not in done.stdout + done.stderr
