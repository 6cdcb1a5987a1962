"""Reads from buckets: S3 on moto's server, and all three providers on the loopback server."""

import base64
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import zarr
from servers import KEY, PUBLIC_HEADERS, SECRET
from support import assert_same, run_command, values, write

import zarrdirect as zd

DATA = values((8, 40, 50))
ACCOUNT_KEY = base64.b64encode(SECRET.encode()).decode()


def year(path, data=DATA):
    root = zarr.create_group(path)
    root.create_array("t", data=data, chunks=(1, 20, 50), shards=(4, 40, 50), dimension_names=("time", "y", "x"))
    root.create_array("a b+c", data=data[0], chunks=(20, 50))
    return path


def test_s3_is_listed_and_read(bucket, tmp_path, options):
    url = bucket.upload(year(tmp_path / "a.zarr"))
    dataset = zd.open(url, storage_options=bucket.options, **options)
    assert dataset.keys() == ["a b+c", "t"]
    assert_same(dataset["a b+c"][...].numpy(), DATA[0])
    for array in (dataset["t"], dataset["t"], pickle.loads(pickle.dumps(dataset["t"]))):
        assert_same(array[[6, 1], 10:30].numpy(), DATA[[6, 1], 10:30])
    bucket.client.delete_object(Bucket=bucket.name, Key="a.zarr/t/c/1/0/0")
    assert not dataset["t"][6].numpy().any()


def test_a_bucket_that_is_gone_is_not_read_as_fill(bucket, tmp_path):
    array = zd.open(bucket.upload(write(tmp_path / "a", np.zeros(3))), storage_options=bucket.options)
    bucket.client.delete_object(Bucket=bucket.name, Key="a/zarr.json")
    bucket.client.delete_bucket(Bucket=bucket.name)
    with pytest.raises(FileNotFoundError, match="NoSuchBucket"):
        array[...]


def test_anonymous_access_reads_only_what_is_public(bucket, tmp_path):
    path, storage = write(tmp_path / "a", DATA), {"anon": True, "client_kwargs": {"endpoint_url": bucket.endpoint}}
    with pytest.raises(PermissionError):
        zd.open(bucket.upload(path), storage_options=storage)
    assert_same(zd.open(bucket.upload(path, ACL="public-read"), storage_options=storage)[...].numpy(), DATA)


def test_a_glob_joins_folders_and_archives_in_natural_order(bucket, tmp_path):
    for number in (10, 2, 1):
        year(tmp_path / f"all[1]/part-{number}.zarr", DATA + number)
    shutil.make_archive(tmp_path / "all[1]/part-3.zarr", "zip", year(tmp_path / "three", DATA + 3))
    url = bucket.upload(tmp_path / "all[1]")
    for pattern, numbers in [("part-*/t", (1, 2, 3, 10)), ("part-?.zarr/t", (1, 2)), ("part-10.zarr/t", (10,))]:
        array = zd.open(f"{url}/{pattern}", dim="time", storage_options=bucket.options)
        assert_same(pickle.loads(pickle.dumps(array))[...].numpy(), np.concatenate([DATA + n for n in numbers]))
    with pytest.raises(FileNotFoundError, match="matches this pattern"):
        zd.open(f"{url}/other-*", storage_options=bucket.options)


def test_the_command_takes_options_or_the_environment(bucket, tmp_path):
    url = bucket.upload(year(tmp_path / "a.zarr"))
    flags = [f"--storage-option={name}={value}" for name, value in bucket.options.items()]
    for number, (arguments, environment) in enumerate([(flags, {}), ([], bucket.environment)]):
        out = tmp_path / f"{number}.npy"
        done = run_command("read", f"{url}/t", "-o", out, *arguments, env=os.environ | environment)
        assert done.returncode == 0, done.stderr
        assert_same(np.load(out), DATA)


def spellings(endpoint):
    """For each way to reach a bucket: the scheme, the options, and what a request then carries."""
    connection = f"AccountName=me;AccountKey={ACCOUNT_KEY};BlobEndpoint={endpoint}"
    azure = {"account_name": "me", "endpoint_url": endpoint}
    nested = {"endpoint_url": endpoint, "region_name": "eu-west-3"}
    virtual = {"s3": {"addressing_style": "virtual"}}
    return {
        "s3fs": ("s3", {"key": KEY, "secret": SECRET, "client_kwargs": nested, "default_block_size": 1}, "/eu-west-3/"),
        "s3": ("s3a", {"aws_endpoint": endpoint, "access_key_id": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, KEY),
        "s3-anon": ("s3", {"anon": True, "endpoint_url": endpoint}, None),
        "gs-token": ("gs", {"token": SECRET, "endpoint_url": endpoint}, f"Bearer {SECRET}"),
        "s3-virtual": ("s3", {"anon": True, "endpoint_url": endpoint, "config_kwargs": virtual}, None),
        "gs-token-of-a-file": ("gs", {"token": f"{SECRET}\n", "endpoint_url": endpoint}, f"Bearer {SECRET}"),
        "gs-anon": ("gcs", {"token": "anon", "endpoint_url": endpoint}, None),
        "az-key": ("az", {"connection_string": connection}, "SharedKey me:"),
        "az-sas": ("abfs", {"sas_token": f"sv=1&sig={SECRET}", **azure}, f"sig={SECRET}"),
        "az-credential": ("az", {"credential": f"?sv=1&sig={SECRET}", **azure}, f"sig={SECRET}"),
        "az-credential-key": ("az", {"credential": ACCOUNT_KEY, **azure}, "SharedKey me:"),
        "az-anon": ("az", {"anon": True, **azure}, None),
    }


@pytest.mark.parametrize("spelling", spellings(""))
def test_each_provider_signs_lists_and_reads_and_shows_no_credential(server, spelling):
    scheme, storage, mark = spellings(server.url)[spelling]
    for number in range(3):
        year(server.root / f"data/{number}.zarr", DATA + number)
    server.page = 2
    server.fail("^/data/?$", 503, times=1)
    storage |= {"headers": {"X-Tenant": "blue"}}
    dataset = zd.open(f"{scheme}://data/*.zarr", dim="time", storage_options=storage)
    assert_same(dataset["t"][::8].numpy(), np.stack([DATA[0] + number for number in range(3)]))
    for request in server.requests:
        signature = request.headers.get("authorization", "")
        assert mark in signature + request.query if mark else not signature
        assert request.headers["x-tenant"] == "blue"
    server.fail("", 403)
    for refused in (lambda: dataset["t"][1], dataset.keys):
        with pytest.raises(PermissionError, match="403") as caught:
            refused()
        assert not any(secret in repr([caught.value, dataset]) for secret in (KEY, SECRET, ACCOUNT_KEY))


@pytest.mark.parametrize("spelling", ["s3", "gs-token", "az-key", "az-sas"])
def test_a_redirect_takes_no_credential_of_a_cloud_to_another_origin(server, other_server, spelling):
    scheme, storage, _ = spellings(server.url)[spelling]
    if scheme == "s3a":
        encryption = {
            "server_side_encryption": "sse-c",
            "sse_customer_key_base64": base64.b64encode(bytes(32)).decode(),
        }
        storage |= {"token": "session", **encryption}
    write(server.root / "data/a", DATA)
    server.redirects = {"/a/": other_server.url}
    assert_same(zd.open(f"{scheme}://data/*", storage_options=storage)[...].numpy(), DATA)
    assert {name for request in other_server.requests for name in request.headers} <= PUBLIC_HEADERS
    assert {request.query for request in other_server.requests} == {""}


def test_a_request_for_a_token_is_not_redirected(server, other_server):
    identity = {"tenant_id": "tenant", "client_id": "me", "client_secret": SECRET, "authority_host": server.url}
    server.redirects = {"tenant": other_server.url}
    with pytest.raises(PermissionError, match="cannot get credentials"):
        zd.open("az://data/a", storage_options={"account_name": "me", "endpoint_url": server.url, **identity})
    assert server.asked("tenant") and not other_server.requests


def test_google_is_told_which_project_pays(server, monkeypatch):
    def payers(**storage):
        server.requests.clear()
        zd.open("gs://data/*", storage_options={"token": SECRET, **storage})[0]
        return {request.headers.get("x-goog-user-project") for request in server.requests}

    write(server.root / "data/a", DATA)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url.removeprefix("http://"))
    assert payers(project="mine") == payers(requester_pays=False, project="mine") == {None}
    assert payers(requester_pays="named", project="mine") == {"named"}
    assert payers(requester_pays=True, project="mine") == {"mine"}
    with pytest.raises(ValueError, match="project"):
        payers(requester_pays=True)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "ambient")
    assert payers(requester_pays=True) == {"ambient"}


def test_a_google_key_is_never_sent_as_a_token(server, monkeypatch):
    write(server.root / "data/a", DATA)
    fields = {"private_key": SECRET, "private_key_id": "id", "client_email": "me"}
    (server.root / "key").write_text(json.dumps({"type": "service_account", **fields}))
    (server.root / "quoted").write_text(json.dumps(SECRET))
    monkeypatch.chdir(server.root)
    for token in ["key", "quoted", server.root / "absent", "absent.json", f" {json.dumps(fields)}", f"BEGIN {SECRET}"]:
        with pytest.raises(ValueError) as caught:
            zd.open("gs://data/a", storage_options={"token": token, "endpoint_url": server.url})
        assert SECRET not in str(caught.value)
    assert not server.requests


def test_a_profile_gives_its_settings_wherever_the_keys_are_from(server, monkeypatch):
    def region(**storage):
        zd.open("s3://data/a", storage_options={"endpoint_url": server.url, **storage})
        return server.requests[-1].headers["authorization"].split("/")[2]

    write(server.root / "data/a", DATA)
    (server.root / "config").write_text("[default]\nregion = usual-1\n[profile lab]\nregion = lab-1\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(server.root / "config"))
    keys = {"key": KEY, "secret": SECRET}
    assert region(**keys) == "usual-1"
    assert region(**keys, profile="lab") == "lab-1"
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert region(**keys) == "lab-1"
    monkeypatch.setenv("AWS_DEFAULT_REGION", "ambient-1")
    assert region(**keys) == "ambient-1"
    public = zd.open("s3://data/a", storage_options={"profile": "lab", "anon": True, "endpoint_url": server.url})
    assert_same(public[...].numpy(), DATA)


def test_an_azure_url_may_carry_its_signature(server):
    write(server.root / "data/a", DATA)
    storage = {"account_name": "me", "endpoint_url": server.url, "sas_token": "sig=dummy"}
    array = zd.open(f"az://data/a?sv=1&sig={SECRET}", storage_options=storage)
    assert SECRET in server.requests[0].query and SECRET not in repr(array)


def test_a_token_that_is_refused_is_asked_for_once_and_its_secret_not_shown(server):
    identity = {"tenant_id": "tenant", "client_id": "me", "client_secret": SECRET, "authority_host": server.url}
    identity["headers"] = {"X-Key": "for the store"}
    server.fail("tenant", 401)
    with pytest.raises(PermissionError, match=r"cannot get credentials.*401") as caught:
        zd.open("az://data/a", storage_options={"account_name": "me", "endpoint_url": server.url, **identity})
    assert [SECRET.encode() in request.body for request in server.requests] == [True]
    assert "x-key" not in server.requests[0].headers
    assert SECRET not in str(caught.value)


def test_a_bucket_in_another_region_is_signed_for_anew(server):
    write(server.root / "data/a", DATA)
    server.fail("zarr.json", 301, times=1, headers={"x-amz-bucket-region": "ap-south-1"})
    array = zd.open("s3://data/a", storage_options={"endpoint_url": server.url, "key": KEY, "secret": SECRET})
    assert_same(array[...].numpy(), DATA)
    assert "/ap-south-1/" in server.asked("/c/")[0].headers["authorization"]


def test_options_outrank_the_environment_which_outranks_the_default_profile(server, monkeypatch):
    def signature(**storage):
        array = zd.open("s3://data/a", storage_options={"endpoint_url": server.url, **storage})
        array[0]
        headers = server.asked("/c/")[-1].headers
        return headers["authorization"].split("=")[1].split("/")[0], headers.get("x-amz-security-token")

    write(server.root / "data/a", DATA)
    environment = {"AWS_ACCESS_KEY_ID": "ENV", "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": "session"}
    profiles = [
        f"[{name}]\naws_access_key_id = {name}\naws_secret_access_key={SECRET}\n" for name in ("default", "lab")
    ]
    (server.root / "profiles").write_text("".join(profiles))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(server.root / "profiles"))
    # Were a profile's keys overlooked, even the search for others would stay on loopback.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
    assert signature() == ("default", None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert signature() == ("ENV", "session")
    assert signature(profile="lab") == ("lab", None)
    assert signature(key=KEY, secret=SECRET) == (KEY, None)
    with pytest.raises(ValueError, match='profile "other"'):
        signature(profile="other")


@pytest.mark.parametrize("url", ["s3://me:SEC/RET@data/a", "s3://data/a?sig=SECRET", "ftp://me:SECRET@127.0.0.1/a"])
def test_a_url_that_is_refused_is_not_repeated(server, url):
    with pytest.raises(ValueError) as caught:
        zd.open(url, storage_options={"anon": True, "endpoint_url": server.url})
    assert "SEC" not in repr([caught.value, vars(caught.value)])
