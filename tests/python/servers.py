"""Fixtures for servers on loopback.

A cloud client without credentials asks a metadata address for some. So a test of a bucket always names a loopback
endpoint, and either these dummy credentials or anonymous access.
"""

import contextlib
import itertools
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from loopback import Server

KEY, SECRET = "DUMMYACCESSKEYID", "dummy-secret-access-key"

PUBLIC_HEADERS = {"host", "user-agent", "accept", "accept-encoding", "range", "if-none-match"}
"""All that a redirect may take to another origin."""

MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session", autouse=True)
def _no_cloud_settings():
    """Keeps the settings and proxies of whoever runs the tests out of them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_")):
                patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield


@pytest.fixture
def server(tmp_path):
    """A `loopback.Server` of the test's `tmp_path`."""
    with contextlib.closing(Server(tmp_path)) as server:
        yield server


@pytest.fixture
def other_server(tmp_path):
    """A second origin that serves the same folder as `server`."""
    with contextlib.closing(Server(tmp_path)) as server:
        yield server


@dataclass
class Bucket:
    name: str
    endpoint: str
    client: object
    """boto3's."""

    @property
    def url(self):
        return f"s3://{self.name}"

    @property
    def options(self):
        """The `storage_options` that reach it."""
        return {"endpoint_url": self.endpoint, "key": KEY, "secret": SECRET}

    @property
    def environment(self):
        """The variables that reach it."""
        return {"AWS_ENDPOINT_URL": self.endpoint, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}

    def put(self, key, content, **options):
        self.client.put_object(Bucket=self.name, Key=key, Body=content, **options)

    def upload(self, path, **options):
        """Copies a file or a folder to the top of the bucket, and returns its URL."""
        path = Path(path)
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.put(str(file.relative_to(path.parent)), file.read_bytes(), **options)
        return f"{self.url}/{path.name}"


@pytest.fixture(scope="session")
def _buckets(_no_cloud_settings):
    import boto3

    with subprocess.Popen([sys.executable, "-c", MOTO], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as moto:
        endpoint = f"http://127.0.0.1:{int(moto.stdout.readline())}"
        credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **credentials)
        yield (Bucket(f"bucket-{number}", endpoint, client) for number in itertools.count())
        moto.kill()


@pytest.fixture
def bucket(_buckets):
    """A new, empty `Bucket` on moto's S3 server."""
    bucket = next(_buckets)
    bucket.client.create_bucket(Bucket=bucket.name)
    return bucket
