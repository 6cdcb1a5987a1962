"""zarrdirect.kvikio's `RemoteFile` against servers that misbehave."""

import itertools
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from servers import KEY, SECRET
from support import assert_same, run_python

import zarrdirect.kvikio as kvikio
from zarrdirect.kvikio.numpy import fromfile

DATA = np.random.default_rng(0).integers(0, 256, 20 << 20, "u1")


@pytest.fixture
def url(server, tmp_path):
    DATA.tofile(tmp_path / "data")
    return f"{server.url}/data"


@pytest.mark.parametrize("ranges", ["all", "none"])
def test_spans_and_ranges_are_right_whether_or_not_the_server_knows_ranges(server, url, ranges):
    server.ranges = ranges
    file, out = kvikio.RemoteFile.open(url), np.zeros(len(DATA) - 3, "u1")
    file.read(out, file_offset=3)
    assert_same(out, DATA[3:])
    offsets = np.random.default_rng(1).integers(0, 1 << 18, 70)
    assert file.pread_ranges(out, offsets, 50).get() == 3500
    assert_same(out[:3500], DATA[offsets[:, None] + np.arange(50)].ravel())
    with pytest.raises(ValueError, match="cannot read"):
        file.read_ranges(out, [len(DATA) - 1], 2)


def test_a_given_size_saves_the_request_and_is_not_trusted(server, url):
    file = kvikio.RemoteFile.open_http(url, len(DATA) + 5)
    assert (file.nbytes(), server.requests) == (len(DATA) + 5, [])
    with pytest.raises(ValueError, match="cannot read"):
        file.read(bytearray(10), file_offset=len(DATA) - 5)


def test_the_settings_say_which_statuses_are_tried_again_and_how_often(server, url):
    server.fail("data", 503, times=2)
    assert kvikio.RemoteFile.open_http(url).nbytes() == len(DATA)
    for status, settings, requests in [
        (503, {"http_max_attempts": 2}, 2),
        (503, {"http_status_codes": []}, 1),
        (418, {"http_status_codes": [418]}, 3),
    ]:
        server.heal()
        server.requests.clear()
        server.fail("data", status)
        with kvikio.defaults.set(settings), pytest.raises(RuntimeError, match=str(status)):
            kvikio.RemoteFile.open_http(url)
        assert len(server.requests) == requests


def test_a_stalled_read_times_out(server, url):
    with kvikio.defaults.set("http_timeout", 1):
        file = kvikio.RemoteFile.open_http(url)
        server.fail("data", "stall")
        with pytest.raises(RuntimeError, match=r"timed out|silent|no answer"):
            file.pread(bytearray(99), file_offset=5).get()


def test_ctrl_c_ends_a_read_but_only_the_wait_for_a_future(server, url):
    file, out = kvikio.RemoteFile.open_http(url), np.zeros(1000, "u1")
    server.fail("data", "trickle")
    future, abandoned = file.pread(out, file_offset=5), out.copy()
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for wait in (future.get, lambda: file.read(abandoned, file_offset=5)):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGUSR1]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
    finally:
        signal.signal(signal.SIGUSR1, before)
    abandoned[:] = 0
    assert future.get() == 1000
    assert_same(out, DATA[5:1005])
    assert not abandoned.any()


def test_a_file_that_changes_is_an_error(url, tmp_path):
    file = kvikio.RemoteFile.open_http(url)
    DATA[1:].tofile(tmp_path / "data")
    with pytest.raises(RuntimeError, match="written to"):
        file.read(bytearray(9), file_offset=5)


@pytest.mark.parametrize("how", ["resumed", "ranges"])
def test_no_read_mixes_two_contents_where_the_server_does_not_show_a_change(server, url, tmp_path, how):
    def replace():
        DATA[::-1].tofile(tmp_path / "new")
        (tmp_path / "new").replace(tmp_path / "data")

    server.validators = False
    file, out = kvikio.RemoteFile.open_http(url), np.zeros(1000, "u1")
    server.fail("data", "cut" if how == "resumed" else lambda: None, times=1)
    server.fail("data", replace, times=1)
    with pytest.raises(RuntimeError, match="written to"):
        file.read_ranges(out, *(([0], 1000) if how == "resumed" else ([500, 1 << 22], 500)))
    server.requests.clear()
    file.read(out)
    assert_same(out, DATA[::-1][:1000])
    assert len(server.requests) == 1


def test_a_remote_file_is_read_in_a_forked_child(url):
    code = """
        import os, sys, zarrdirect.kvikio as kvikio
        file, out = kvikio.RemoteFile.open(sys.argv[1]), bytearray(4)
        file.read(out, file_offset=9)
        if os.fork() == 0:
            file.read(out, file_offset=20)
            print(list(out))
            sys.exit()
        os.wait()
    """
    assert run_python(code, url) == str(DATA[20:24].tolist())


def test_credentials_are_sent_and_never_shown(server, url):
    s3 = {
        "aws_region_name": "r",
        "aws_access_key_id": KEY,
        "aws_secret_access_key": SECRET,
        "aws_session_token": "TOKEN",
    }
    opens = [
        lambda: kvikio.RemoteFile.open_s3_presigned_url(f"{url}?X-Amz-Signature={SECRET}"),
        lambda: kvikio.RemoteFile.open_http(f"{url}?id=me@example.com&signature={SECRET}"),
        lambda: kvikio.RemoteFile.open_http(url.replace("://", f"://me:{SECRET}@")),
        lambda: kvikio.RemoteFile.open_s3_url(url, **s3),
    ]
    shown = [repr(open_file()) for open_file in opens]
    headers = server.requests[-1].headers
    assert f"Credential={KEY}/" in headers["authorization"] and headers["x-amz-security-token"] == "TOKEN"
    server.fail("data", 403)
    for open_file in opens:
        with pytest.raises(PermissionError) as caught:
            open_file()
        shown.append(str(caught.value))
    assert not any(secret in text for text in shown for secret in (SECRET, KEY, "TOKEN"))
    with pytest.raises(ValueError, match="AWS_SECRET_ACCESS_KEY"):
        kvikio.RemoteFile.open_s3_url(url, **s3 | {"aws_secret_access_key": None})


def test_a_url_that_is_given_as_a_local_file_shows_no_credential():
    url = f"http://me:{SECRET}@127.0.0.1:1/data?signature={SECRET}"
    for path, open_file in itertools.product([url, Path(url)], [kvikio.CuFile, kvikio.Mmap, fromfile]):
        with pytest.raises(FileNotFoundError) as caught:
            open_file(path)
        assert SECRET not in f"{caught.value!r} {vars(caught.value)}"


def test_the_environments_token_goes_only_with_temporary_keys(server, tmp_path, monkeypatch):
    (tmp_path / "a b").write_bytes(b"abc")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "TOKEN")
    for key, token in (KEY, None), ("ASIADUMMY", "TOKEN"):
        assert kvikio.RemoteFile.open_s3_url(f"{server.url}/a%20b", None, "r", key, SECRET).nbytes() == 3
        assert server.requests[-1].headers.get("x-amz-security-token") == token


def test_a_public_object_is_read_unsigned_when_the_keys_are_refused(server, tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/key").write_bytes(b"abc")
    for name in ("AWS_DEFAULT_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    server.fail("key", 403, times=1)
    assert kvikio.RemoteFile.open("s3://bucket/key").remote_endpoint_type() == kvikio.RemoteEndpointType.S3_PUBLIC
    assert ["authorization" in request.headers for request in server.requests] == [True, False]


@pytest.mark.parametrize("opener", ["open", "open_http", "open_s3_public"])
def test_a_url_that_cannot_be_parsed_is_not_quoted(opener):
    with pytest.raises(ValueError, match="no valid URL") as caught:
        getattr(kvikio.RemoteFile, opener)(f"http://me:[{SECRET}]@127.0.0.1:1/data")
    assert SECRET not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (404, "The requested URL returned error: 404"),
        (403, "The requested URL returned error: 403"),
        (503, r"KvikIO: HTTP request reached maximum number of attempts \(2\).*Got HTTP code 503"),
        ("stall", "Operation timed out"),
    ],
)
def test_a_failed_request_has_the_words_that_kvikios_callers_match(server, fault, words):
    server.fail("data", fault)
    settings = {"http_max_attempts": 2, "http_timeout": 1 if fault == "stall" else 60}
    with kvikio.defaults.set(settings), pytest.raises(RuntimeError, match=words):
        kvikio.RemoteFile.open_http(f"{server.url}/data")
