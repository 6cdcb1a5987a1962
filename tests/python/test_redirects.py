"""Redirects are followed, and take no credential to another origin."""

import pathlib

import numpy as np
import pytest
from servers import KEY, PUBLIC_HEADERS, SECRET
from support import assert_same, values, write

import zarrdirect as zd
from zarrdirect import kvikio

DATA = values((4, 300, 500))
HEADERS = {"X-Api-Key": SECRET, "Cookie": f"session={SECRET}"}


@pytest.fixture
def url(server):
    """The URL, with a password and a token, of a sharded array."""
    write(server.root / "a", DATA, chunks=(1, 100, 500), shards=(2, 300, 500))
    return f"{server.url.replace('://', f'://me:{SECRET}@')}/a?token={SECRET}"


def assert_saw_nothing_private(server):
    assert {request.query for request in server.requests} == {""}
    assert {name for request in server.requests for name in request.headers} <= PUBLIC_HEADERS


@pytest.mark.parametrize("redirected", ["", "/c/"], ids=["everything", "chunks"])
def test_another_origin_is_sent_the_range_and_nothing_private(url, server, other_server, redirected):
    server.redirects = {redirected: other_server.url}
    (server.root / "a/c/1/0/0").unlink()
    got = zd.open(url, storage_options={"headers": HEADERS})[:, 150].numpy()
    assert_same(got, np.concatenate([DATA[:2, 150], np.zeros_like(DATA[2:, 150])]))
    assert_saw_nothing_private(other_server)
    assert all("range" in request.headers for request in other_server.asked("/c/"))


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_the_same_origin_keeps_its_headers(url, server, status):
    (server.root / "a/c/1/0/0").rename(server.root / "moved")
    server.fail("c/1/0/0", status, headers={"Location": "/moved"})
    assert_same(zd.open(url, storage_options={"headers": HEADERS})[3].numpy(), DATA[3])
    assert {request.headers["x-api-key"] for request in server.asked("moved")} == {SECRET}


def test_another_origin_cannot_send_the_headers_back_to_a_path_of_its_choice(url, server, other_server):
    server.redirects = {"/c/": other_server.url}
    other_server.fail("", 302, headers={"Location": f"{server.url}/private"})
    server.fail("private", 403)
    with pytest.raises(PermissionError):
        zd.open(url, storage_options={"headers": HEADERS})[0]
    assert {name for request in server.asked("private") for name in request.headers} <= PUBLIC_HEADERS


@pytest.mark.parametrize("status", [403, 404])
def test_an_origin_that_needs_the_credentials_is_named_and_gives_no_fill(url, server, other_server, status):
    server.redirects = {"/c/": f"{other_server.url}/hidden"}
    other_server.absent = status
    with pytest.raises(OSError, match=f"{status}.* redirect to {other_server.url}, another origin") as caught:
        zd.open(url, storage_options={"headers": HEADERS, "max_attempts": 2})[0]
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(("location", "words"), [("0", "too many"), ("file:///a", "no HTTP URL")])
def test_a_redirect_that_leads_nowhere_is_an_error_at_once(url, server, location, words):
    server.fail("/c/", 302, headers={"Location": f"{location}?sig={SECRET}"})
    with pytest.raises(OSError, match=words) as caught:
        zd.open(url)[0]
    assert "attempts" not in str(caught.value) and SECRET not in str(caught.value)


def test_a_remote_file_takes_no_credential_along(url, server, other_server):
    server.redirects = {"": other_server.url}
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_session_token": "session"}
    for file in (
        kvikio.RemoteFile.open_http(url.replace("/a?", "/a/zarr.json?")),
        kvikio.RemoteFile.open_s3("a", "zarr.json", aws_region_name="here", aws_endpoint_url=server.url, **keys),
    ):
        file.read(content := bytearray(file.nbytes()))
        assert content == (server.root / "a/zarr.json").read_bytes()
    assert_saw_nothing_private(other_server)


def test_a_mistake_in_a_url_or_an_option_shows_no_credential(url):
    for source, storage, words in [
        (pathlib.Path(url), {}, "one slash"),
        (url, {"proxy_url": f"http://me:{SECRET} @["}, "proxy_url"),
        (url, {SECRET * 2: ""}, "no storage option"),
        ("s3://a", {"anon": True, "endpoint_url": f"http://me:{SECRET}#@127.0.0.1"}, "endpoint is malformed"),
    ]:
        with pytest.raises(ValueError, match=words) as caught:
            zd.open(source, storage_options=storage)
        assert SECRET not in repr([caught.value, vars(caught.value)])
