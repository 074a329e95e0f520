"""The direct S3 client and boto3 must be interchangeable."""

import os

import pytest

from evalfleet.errors import CorruptDataError, StoreError
from evalfleet.store import _s3_direct, open_store
from tests.support.certificates import create_certificates
from tests.support.servers import Minio

KEYS = ["plain", "a b+c%2F&d=?#é/~(x)*'", "runs/r/report.html"]


class TlsMinio(Minio):
    @property
    def env(self):
        return super().env | {"AWS_ENDPOINT_URL": f"https://{self.host}:{self.port}"}

    def build_command(self):
        argv, env = super().build_command()
        return [*argv, "--certs-dir", self.directory], env


@pytest.fixture
def open_s3(monkeypatch):
    def open_s3(server, url=None, retry_timeout=30):
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        return open_store(url or server.create_store_url(), retry_timeout)

    return open_s3


def disable_boto3(store):
    store._run_request = lambda key, request: pytest.fail(f"{key} went through boto3")
    return store


def disable_direct_client(store):
    store._direct_client.send_all = lambda requests: [None] * len(requests)
    return store


@pytest.mark.parametrize("clients", [(disable_boto3, disable_direct_client), (disable_direct_client, disable_boto3)])
@pytest.mark.parametrize("key", KEYS)
def test_each_client_reads_what_the_other_wrote(minio, open_s3, tmp_path, clients, key):
    writer = clients[0](open_s3(minio))
    reader = clients[1](open_s3(minio, writer.url))
    assert (reader.get(key), reader.exists(key)) == (None, False)
    assert (writer.create(key, b"one"), reader.create(key, b"two"), writer.create(key, b"two")) == (True, False, False)
    writer.update(key, lambda old: old + b"!")
    reader.download(key, tmp_path / "copy")
    (tmp_path / "empty").touch()
    writer.put_files("new/", [tmp_path / "copy", tmp_path / "empty"])
    assert (reader.exists(key), reader.get("new/copy"), reader.get("new/empty")) == (True, b"one!", b"")
    stored = minio.client.head_object(Bucket=minio.bucket, Key=f"{writer.url.split('/', 3)[3]}/{key}")
    assert stored["ContentType"].startswith("text/html" if key.endswith(".html") else "application/octet-stream")


def test_direct_client_uses_aws_ca_bundle_for_tls(open_s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", str(create_certificates(tmp_path)))
    with TlsMinio(tmp_path) as server:
        store = disable_boto3(open_s3(server))
        store.put("key", b"data")
        assert store.get("key") == b"data"


def test_dropped_connection_falls_back_without_a_retry(open_s3, tmp_path, monkeypatch):
    monkeypatch.setattr(_s3_direct, "_MAX_IDLE_SECONDS", 3600)
    with Minio(tmp_path) as server:
        store = open_s3(server, retry_timeout=0)
        store.put("key", b"data")
        server.kill()
        server.start()
        assert store.get("key") == b"data"


def test_missing_bucket_is_not_reported_as_a_missing_key(minio, open_s3, tmp_path):
    minio.client.create_bucket(Bucket=(bucket := f"gone-{os.urandom(4).hex()}"))
    store = open_s3(minio, f"s3://{bucket}")
    with pytest.raises(CorruptDataError, match="missing"):
        store.download("key", tmp_path / "copy")
    minio.client.delete_bucket(Bucket=bucket)
    with pytest.raises(StoreError, match="NoSuchBucket"):
        store.get("key")
