"""References are untrusted: what they may name, and which credentials go there."""

import ast
import re

import obstore
import pytest
import virtual
from servers import KEY, PUBLIC_HEADERS, SECRET
from support import assert_same, run_command

import zarrdirect as zd

EXPECTED = virtual.weather().t.values
HEADERS = {"headers": {"Authorization": "Bearer for-the-set"}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    file = virtual.write_file(tmp_path_factory.mktemp("original") / "weather.nc")
    return file.read_bytes(), virtual.kerchunk_refs(file)


@pytest.fixture
def refer_to(original, tmp_path):
    """A function that writes own/refs.json with references to a URL. The file is in own/, other/ and other2/."""
    content, refs = original
    for folder in ("own", "other", "other2"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weather.nc").write_bytes(content)
    return lambda url: virtual.write_json(tmp_path / "own/refs.json", virtual.pointing_to(refs, url))


def check(source, **options):
    assert_same(zd.open(source, **options)["t"].read().numpy(), EXPECTED)


def needed(source, **options):
    """The `allow` that the refusal of a source shows."""
    with pytest.raises(zd.PermissionDeniedError, match="may not name") as caught:
        check(source, **options)
    return ast.literal_eval(re.search(r"allow=(\[.*\])", str(caught.value))[1])


def test_a_local_set_names_only_local_files_until_it_is_allowed_more(refer_to, server):
    path = refer_to(f"{server.url}/other/weather.nc")
    assert needed(path) == [f"{server.url}/"] and not server.requests
    check(path, allow=[f"{server.url}/"], storage_options=HEADERS)
    assert all(set(request.headers) <= PUBLIC_HEADERS for request in server.requests)
    assert run_command("verify", path, "--device=cpu").returncode == 1
    assert run_command("verify", path, "--device=cpu", "--allow", server.url).returncode == 0


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_remote_set_names_no_local_file_until_it_is_allowed_to(scheme, refer_to, server, tmp_path):
    refer_to(f"{scheme}{tmp_path}/other/weather.nc")
    url = f"{server.url}/own/refs.json"
    assert needed(url) == [f"file://{tmp_path}/other/"]
    check(url, allow=f"file://{tmp_path}/other/")
    check(url, allow=[tmp_path])


@pytest.mark.parametrize("path", ["other2", "other/../other2", "other/%2e%2e/other2", "other/..%2Fother2"])
def test_a_reference_cannot_leave_an_allowed_prefix(path, refer_to, server, other_server, tmp_path):
    for origin in (other_server.url, f"file://{tmp_path}")[: 1 if "%" in path else 2]:
        refer_to(f"{origin}/{path}/weather.nc")
        assert needed(f"{server.url}/own/refs.json", allow=[f"{origin}/other"])
    assert not other_server.requests


def test_headers_and_the_credentials_in_a_url_go_only_to_the_sets_own_origin(refer_to, server, other_server):
    url = f"{server.url}/own/refs.json?sig=of-the-set"
    refer_to(f"{server.url}/other/weather.nc")
    check(url, storage_options=HEADERS)
    sent = {(request.headers["authorization"], request.query) for request in server.asked("weather.nc")}
    assert sent == {("Bearer for-the-set", "sig=of-the-set")}
    server.redirects["weather.nc"] = other_server.url
    check(url, storage_options=HEADERS)
    refer_to(f"{other_server.url}/other/weather.nc")
    assert needed(url) == [f"{other_server.url}/"]
    check(url, storage_options=HEADERS, allow=[other_server.url])
    assert all(set(request.headers) <= PUBLIC_HEADERS and not request.query for request in other_server.requests)


def test_a_clouds_credentials_go_only_to_its_allowed_buckets(refer_to, server, other_server, monkeypatch):
    options = {"storage_options": {"endpoint_url": server.url, "key": KEY, "secret": SECRET, "headers": {"x-own": "1"}}}
    refer_to("s3://own/weather.nc")
    check("s3://own/*.json", **options)
    assert all("x-own" in request.headers for request in server.requests)
    refer_to("s3://other/weather.nc")
    assert needed("s3://own/refs.json", **options) == ["s3://other/"] and not server.asked("/other/")
    for source in ("s3://own/refs.json", f"{other_server.url}/own/refs.json"):
        check(source, allow=["s3://other/"], **options)
    assert all(KEY in it.headers["authorization"] and "x-own" not in it.headers for it in server.asked("/other/"))
    assert not any("authorization" in request.headers for request in other_server.requests)

    other_server.requests.clear()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", other_server.url)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    for origin in (other_server.url, "gs:/"):
        refer_to(f"{origin}/other/weather.nc")
        check("s3://own/refs.json", allow=[f"{origin}/other/"], **options)
    assert all(set(request.headers) <= PUBLIC_HEADERS for request in other_server.requests)


def test_a_refusal_shows_no_credential_of_the_reference(refer_to, server):
    path = refer_to(server.url.replace("//", "//me:hidden@") + "/other/weather.nc?sig=hidden")
    with pytest.raises(zd.PermissionDeniedError) as caught:
        check(path)
    assert "hidden" not in str(caught.value)


def test_a_manifest_store_names_what_its_registry_has_and_with_its_credentials(refer_to, server, tmp_path):
    credentials = {"access_key_id": KEY, "secret_access_key": SECRET, "client_options": {"allow_http": True}}
    bucket = obstore.store.S3Store("own", endpoint=server.url, region="us-east-1", **credentials)
    store = virtual.manifest_store(tmp_path / "own/weather.nc", "s3://own/weather.nc", {"s3://own": bucket})
    server.requests.clear()
    check(store)
    assert {request.headers["authorization"].partition("/")[0][-len(KEY) :] for request in server.requests} == {KEY}
    array = store._group.arrays["t"]
    store._group._members["t"] = array.rename_paths(f"{tmp_path}/other/weather.nc")
    check(store, allow=needed(store))


@pytest.mark.parametrize("allow", [["other"], [3], 3, ["ftp://host/"]], ids=str)
def test_what_is_no_prefix_is_refused(allow, tmp_path):
    with pytest.raises(zd.Error, match="allow"):
        zd.open(tmp_path, allow=allow)


def test_options_go_to_the_cloud_that_they_are_for_in_any_order_of_allow(refer_to, server):
    path = refer_to("s3://other/weather.nc")
    allow = ["gs://public/", "s3://other/"]
    check(path, allow=allow, storage_options={"endpoint_url": server.url, "key": KEY, "secret": SECRET})
    with pytest.raises(ValueError, match="several clouds"):
        check(path, allow=allow, storage_options={"endpoint_url": server.url, "anon": True})


def test_the_user_of_a_narrower_prefix_counts_too(refer_to, server):
    private = server.url.replace("://", "://me:secret@") + "/other/"
    check(refer_to(f"{server.url}/other/weather.nc"), allow=[f"{server.url}/", private])
    assert server.requests and all("authorization" in request.headers for request in server.requests)
