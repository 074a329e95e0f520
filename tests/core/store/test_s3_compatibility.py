"""S3 servers that differ from AWS, simulated by a proxy in front of MinIO."""

import http.client
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from evalfleet.errors import StoreError, UsageError
from evalfleet.producer.cli.checks import run_checks
from evalfleet.retry import RetryPolicy
from evalfleet.store import open_store, s3

DROP_CONNECTION = 0


@pytest.fixture
def proxy(minio, monkeypatch):
    """`proxy.intercept(method, headers)` may edit the headers, or return a status to answer with."""
    signer = S3SigV4Auth(Credentials(minio.env["AWS_ACCESS_KEY_ID"], minio.password), "s3", "us-east-1")

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name.lower(): value for name, value in self.headers.items() if name.startswith(("If", "Con"))}
            status, response_headers, data = server.intercept(self.command, headers), [], b""
            if status == DROP_CONNECTION:
                return
            if status is None:
                request = AWSRequest(self.command, minio.env["AWS_ENDPOINT_URL"] + self.path, headers, body)
                signer.add_auth(request)
                with closing(http.client.HTTPConnection(minio.host, minio.port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(request.headers.items()))
                    response = upstream.getresponse()
                    status, response_headers, data = response.status, response.getheaders(), response.read()
            self.send_response_only(status)
            for name, value in [*response_headers, ("Connection", "close")]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.intercept = lambda method, headers: None
        for name, value in (minio.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["direct", "boto3"])
def open_s3(request):
    def open_s3(url):
        store = open_store(url)
        if request.param == "boto3":
            store._direct_client.send_all = lambda requests: [None] * len(requests)
        return store

    return open_s3


def refuse_quoted_etag(method, headers):
    return 412 if '"' in headers.get("if-match", "") else None


def refuse_header(name, status=412):
    return lambda method, headers: status if name in headers else None


def ignore_header(name):
    def intercept(method, headers):
        headers.pop(name, None)

    return intercept


def test_no_update_is_lost_on_a_server_that_refuses_quoted_etags(minio, proxy, open_s3):
    proxy.intercept = refuse_quoted_etag
    store = open_s3(minio.create_store_url())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.update("count", lambda old: (old or b"") + b"x"), range(12)))
    methods = []
    proxy.intercept = lambda method, headers: methods.append(method) or refuse_quoted_etag(method, headers)
    store.update("count", lambda old: old + b"!")
    assert methods == ["GET", "PUT"]
    assert store.get("count") == b"x" * 12 + b"!"


@pytest.mark.parametrize(("header", "key"), [("if-match", "existing"), ("if-none-match", "new")])
def test_an_update_that_the_server_always_refuses_raises(minio, proxy, header, key):
    store = open_store(minio.create_store_url())
    store.put("existing", b"old")
    proxy.intercept = refuse_header(header)
    with pytest.raises(StoreError, match=f"(?i){header}"):
        store.update(key, lambda _: b"new")


def test_an_update_that_always_loses_the_race_raises(minio, proxy, monkeypatch):
    monkeypatch.setattr(s3, "_UPDATE_RETRY", RetryPolicy(timeout=0.2))
    store = open_store(minio.create_store_url())
    with pytest.raises(StoreError):
        store.update("key", lambda _: store.put("key", os.urandom(8)) or b"new")


@pytest.mark.parametrize(
    ("intercept", "expected_status", "expected_term"),
    [
        (refuse_quoted_etag, "ok", "compare-and-swap"),
        (refuse_header("if-match"), "broken", "refuses If-Match"),
        (refuse_header("if-none-match"), "broken", "refuses If-None-Match"),
        (refuse_header("if-match", 501), "broken", "501"),
        (ignore_header("if-match"), "broken", "ignores If-Match"),
        (ignore_header("if-none-match"), "broken", "ignores If-None-Match"),
    ],
)
@pytest.mark.long
def test_doctor_exercises_conditional_writes(minio, proxy, intercept, expected_status, expected_term):
    proxy.intercept, url = intercept, minio.create_store_url()
    (finding,) = (finding for finding in run_checks(url, None) if finding.check == "store")
    assert (finding.status, expected_term in finding.detail) == (expected_status, True), finding.detail
    assert list(open_store(url).keys("")) == []


@pytest.mark.parametrize("failure", [DROP_CONNECTION, 503])
def test_transient_startup_error_is_retried_and_a_persistent_one_is_a_usage_error(minio, proxy, failure):
    statuses = iter([failure])
    proxy.intercept = lambda method, headers: next(statuses, None)
    assert open_store(minio.create_store_url()).create("key", b"data")
    proxy.intercept = lambda method, headers: failure
    with pytest.raises(UsageError):
        open_store(minio.create_store_url())


def test_every_write_to_a_bucket_with_object_lock_has_a_checksum(minio, proxy, open_s3, tmp_path):
    bucket, retention = f"locked-{os.urandom(4).hex()}", {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}
    minio.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    configuration = {"ObjectLockEnabled": "Enabled", "Rule": retention}
    minio.client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=configuration)
    # AWS's rule, enforced here whatever MinIO's version requires.
    proxy.intercept = lambda method, headers: 400 if method == "PUT" and "content-md5" not in headers else None
    store, large_data = open_s3(f"s3://{bucket}"), os.urandom(17 << 20)
    (tmp_path / "large").write_bytes(large_data)
    (tmp_path / "empty").touch()
    assert store.create("key", b"a")
    store.update("key", lambda old: old + b"b")
    store.put_files("files/", [tmp_path / "large", tmp_path / "empty"])
    assert [store.get(key) for key in ("key", "files/empty", "files/large")] == [b"ab", b"", large_data]
    assert minio.client.head_object(Bucket=bucket, Key="files/large")["ObjectLockMode"] == "GOVERNANCE"
