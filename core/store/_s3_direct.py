"""A client for small S3 requests that uses botocore only for signing, since its pipeline doubles their CPU time.

It handles only the responses of a healthy store. For any other it returns None, and the caller falls back to boto3.
"""

import http.client
import os
import re
import ssl
import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSPreparedRequest, AWSRequest
from botocore.exceptions import BotoCoreError, ClientError
from botocore.httpsession import get_cert_path
from botocore.utils import get_environ_proxies

MAX_DIRECT_BYTES = 16 << 20
CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS = 4, 30
_CREDENTIAL_SCOPE = re.compile(rb"AWS4-HMAC-SHA256 Credential=\S*/([^/]+)/s3/aws4_request")
# S3 closes a connection that has been idle for some seconds.
_MAX_IDLE_SECONDS = 4
_COOLDOWN_SECONDS = 60


class DirectRequest(NamedTuple):
    method: str
    key: str
    data: bytes | None = None
    headers: Mapping[str, str] = {}


class DirectResponse(NamedTuple):
    status: int
    data: bytes
    etag: str


class _ConnectionPool(threading.local):
    def __init__(self) -> None:
        self.connections: list[http.client.HTTPConnection] = []
        self.pid, self.last_used = 0, 0.0

    def close(self) -> None:
        while self.connections:
            self.connections.pop().close()


class DirectClient:
    def __init__(self, session: botocore.session.Session, listing: AWSPreparedRequest) -> None:
        """`listing` is a successful boto3 request, which provides the bucket's address and region."""
        self._session, self._url = session, urlsplit(listing.url)
        scope = _CREDENTIAL_SCOPE.match(os.fsencode(listing.headers.get("Authorization", "")))
        self._region = scope[1].decode() if scope else ""
        self._disabled_until = 0.0 if scope and not get_environ_proxies(listing.url) else float("inf")
        self._pool = _ConnectionPool()

    def send(self, request: DirectRequest) -> DirectResponse | None:
        return self.send_all([request])[0]

    def send_all(self, requests: Sequence[DirectRequest]) -> list[DirectResponse | None]:
        """Send all `requests` before reading any response."""
        if time.monotonic() >= self._disabled_until:
            try:
                connections = self._get_connections(len(requests))
                for connection, request in zip(connections, requests, strict=True):
                    self._send_request(connection, request)
                return [_read_response(*pair) for pair in zip(connections, requests, strict=True)]
            except OSError, http.client.HTTPException, BotoCoreError, ClientError:
                self._disabled_until = time.monotonic() + _COOLDOWN_SECONDS
                self._pool.close()
            except BaseException:  # an unread response must not be matched to the next request
                self._pool.close()
                raise
        return [None] * len(requests)

    def _get_connections(self, count: int) -> list[http.client.HTTPConnection]:
        pool = self._pool
        if pool.pid != os.getpid() or time.monotonic() - pool.last_used > _MAX_IDLE_SECONDS:
            pool.close()
        pool.pid, pool.last_used = os.getpid(), time.monotonic()
        while len(pool.connections) < count:
            if self._url.scheme == "https":
                pool.connections.append(http.client.HTTPSConnection(self._url.netloc, None, context=self._ssl_context))
            else:
                pool.connections.append(http.client.HTTPConnection(self._url.netloc))
        return pool.connections[:count]

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        bundle = self._session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        return ssl.create_default_context(cafile=bundle or get_cert_path(True))

    def _send_request(self, connection: http.client.HTTPConnection, request: DirectRequest) -> None:
        path = f"{self._url.path.rstrip('/')}/{quote(request.key, safe='/~')}"
        url = f"{self._url.scheme}://{self._url.netloc}{path}"
        signed = AWSRequest(request.method, url, request.headers, request.data)
        credentials = self._session.get_credentials()
        assert credentials  # the listing was signed
        S3SigV4Auth(credentials.get_frozen_credentials(), "s3", self._region).add_auth(signed)
        if not connection.sock:
            connection.timeout = CONNECT_TIMEOUT_SECONDS
            connection.connect()
        connection.sock.settimeout(READ_TIMEOUT_SECONDS)
        connection.request(request.method, path, request.data, dict(signed.headers.items()))


def _read_response(connection: http.client.HTTPConnection, request: DirectRequest) -> DirectResponse | None:
    response = connection.getresponse()
    if (response.length or 0) > MAX_DIRECT_BYTES:
        connection.close()
        return None
    data = response.read()
    if response.status == 412:  # MinIO closes the connection without a Connection header
        connection.close()
    is_missing = response.status == 404 and (request.method == "HEAD" or b"<Code>NoSuchKey<" in data)
    if response.status not in (200, 412) and not is_missing:
        raise http.client.HTTPException(response.status)
    return DirectResponse(response.status, data, response.getheader("ETag", ""))
