"""A store under a prefix of an S3 bucket."""

import base64
import hashlib
import io
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import boto3
import botocore.exceptions as botocore_errors
import botocore.handlers
import botocore.session
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config

from evalfleet.errors import CorruptDataError, StoreError, UsageError
from evalfleet.retry import RetryPolicy, call_with_retry
from evalfleet.store._s3_direct import (
    CONNECT_TIMEOUT_SECONDS,
    MAX_DIRECT_BYTES,
    READ_TIMEOUT_SECONDS,
    DirectClient,
    DirectRequest,
)
from evalfleet.store.listing import ObjectInfo

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

logger = logging.getLogger(__name__)

_NETWORK_ERRORS = (
    botocore_errors.ConnectionError,
    botocore_errors.HTTPClientError,
    botocore_errors.IncompleteReadError,
)
_TEMPORARY_CODES = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "SlowDown"}
# A dropped connection at start-up is retried, but a wrong endpoint must fail within seconds.
_STARTUP_RETRY = RetryPolicy(timeout=5, max_attempts=4, initial_delay=0.1)
_STARTUP_TIMEOUT_SECONDS = 3
_UPDATE_RETRY = RetryPolicy(timeout=60, initial_delay=0.01, max_delay=0.5, jitter=True)
# Each ETag format gets more than one attempt, since a value can change and change back between two reads.
_MAX_REFUSED_UPDATES = 6
_WARN_AT_ATTEMPT = 5
# Other keys are served as application/octet-stream, so that a browser never renders a workspace file.
_CONTENT_TYPES = {"report.html": "text/html; charset=utf-8", "RESULTS.md": "text/plain; charset=utf-8"}


class _MissingKeyError(CorruptDataError):
    """HTTP 404."""


class _ConflictError(StoreError):
    """HTTP 412."""


def _is_transient(error: Exception) -> bool:
    if not isinstance(error, botocore_errors.ClientError):
        return isinstance(error, _NETWORK_ERRORS)
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    code = error.response.get("Error", {}).get("Code")
    return status != 501 and (status >= 500 or status == 429 or code in _TEMPORARY_CODES)


def _compute_content_md5(body: BinaryIO) -> str:
    """Return the checksum that Object Lock requires on every write, in the form that every server accepts."""
    position, digest = body.tell(), hashlib.md5(usedforsecurity=False)
    while chunk := body.read(1 << 20):
        digest.update(chunk)
    body.seek(position)
    return base64.b64encode(digest.digest()).decode()


def _add_content_md5(**event: Any) -> None:
    params = event["params"]
    params["ContentMD5"] = _compute_content_md5(params["Body"])


class S3Store:
    parallelism = 8

    def __init__(self, url: str, retry_timeout: float) -> None:
        self._bucket, _, prefix = url[len("s3://") :].strip("/").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self.url = f"s3://{self._bucket}/{prefix}".rstrip("/")
        self._retry_timeout = retry_timeout
        self._quote_etags = True
        self._clients: dict[int, S3Client] = {}
        session = botocore.session.get_session()
        # Parsing dates is most of the cost of a listing, and only `list_objects` uses them.
        session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        # Waiting for `100 Continue` costs each small write a second round trip.
        session.unregister("before-call.s3", botocore.handlers.add_expect_header)  # type: ignore[arg-type]
        session.register("before-parameter-build.s3.UploadPart", _add_content_md5)
        sent_requests: list[AWSPreparedRequest] = []
        try:
            self._session = boto3.Session(botocore_session=session)
            client = self._create_client(_STARTUP_TIMEOUT_SECONDS)
            client.meta.events.register("before-send.s3", lambda request, **_: sent_requests.append(request))
            list_one_key = partial(client.list_objects_v2, Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
            call_with_retry(list_one_key, _STARTUP_RETRY, retry_on=_is_transient)
        except (botocore_errors.BotoCoreError, botocore_errors.ClientError, ValueError) as error:
            raise UsageError(
                f"cannot use {self.url}: {error}\n"
                "Check that the bucket exists, and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        self._direct_client = DirectClient(session, sent_requests[-1])

    def __reduce__(self) -> tuple[type[Self], tuple[str, float]]:
        return type(self), (self.url, self._retry_timeout)

    def _create_client(self, timeout: float) -> S3Client:
        config = Config(
            connect_timeout=min(CONNECT_TIMEOUT_SECONDS, timeout),
            read_timeout=timeout,
            retries={"total_max_attempts": 1},
            max_pool_connections=32,
            parameter_validation=False,
            # Writes carry Content-MD5, since not every server accepts botocore's default, CRC32.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            tcp_keepalive=True,
        )
        return self._session.client("s3", config=config)

    def _run_request[Result](self, key: str, request: Callable[[S3Client], Result]) -> Result:
        """Run `request`, retrying transient errors, and translate botocore's exceptions."""
        # A forked process must not share its parent's connections.
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._create_client(READ_TIMEOUT_SECONDS)

        def warn_once(error: Exception, attempt_number: int) -> None:
            if attempt_number == _WARN_AT_ATTEMPT:
                logger.warning("waiting for %s: %s", self.url, error)

        call, policy = partial(request, self._clients[os.getpid()]), RetryPolicy(timeout=self._retry_timeout)
        try:
            return call_with_retry(call, policy, retry_on=_is_transient, on_retry=warn_once)
        except (botocore_errors.BotoCoreError, botocore_errors.ClientError) as error:
            if _is_transient(error):
                raise StoreError(f"{self.url} was unavailable for {self._retry_timeout:.0f}s: {error}") from error
            if isinstance(error, botocore_errors.ClientError):
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status == 404 and error.response.get("Error", {}).get("Code") != "NoSuchBucket":
                    raise _MissingKeyError(f"{key} is missing from {self.url}") from None
                if status == 412:
                    raise _ConflictError(key) from None
            raise StoreError(f"{self.url}/{key}: {error}") from error

    def _locate_object(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _get_with_etag(self, key: str) -> tuple[bytes | None, str | None]:
        def request(client: S3Client) -> tuple[bytes, str]:
            response = client.get_object(**self._locate_object(key))
            return response["Body"].read(), response["ETag"]

        if response := self._direct_client.send(DirectRequest("GET", self._prefix + key)):
            return (response.data, response.etag) if response.status == 200 else (None, None)
        try:
            return self._run_request(key, request)
        except _MissingKeyError:
            return None, None

    def get(self, key: str) -> bytes | None:
        return self._get_with_etag(key)[0]

    def download(self, key: str, target: Path) -> None:
        def request(client: S3Client) -> None:
            body = client.get_object(**self._locate_object(key))["Body"]
            with target.open("wb") as file:
                shutil.copyfileobj(body, file, 1 << 20)

        if (response := self._direct_client.send(DirectRequest("GET", self._prefix + key))) and response.status == 200:
            target.write_bytes(response.data)
        else:
            self._run_request(key, request)

    def exists(self, key: str) -> bool:
        if response := self._direct_client.send(DirectRequest("HEAD", self._prefix + key)):
            return response.status == 200
        try:
            self._run_request(key, lambda client: client.head_object(**self._locate_object(key)))
        except _MissingKeyError:
            return False
        return True

    def put(self, key: str, data: bytes | Path) -> None:
        if isinstance(data, bytes):
            self._put_bytes(key, data)
        elif data.stat().st_size <= MAX_DIRECT_BYTES:
            self._put_bytes(key, data.read_bytes())
        else:
            self._run_request(key, lambda client: self._upload_in_parts(client, key, data))

    def put_files(self, prefix: str, files: Collection[Path]) -> None:
        small_files = [path for path in files if path.stat().st_size <= MAX_DIRECT_BYTES // 16]
        requests = [self._build_put_request(prefix + path.name, path.read_bytes()) for path in small_files]
        responses = dict(zip(small_files, self._direct_client.send_all(requests), strict=True))
        for path in files:
            if not (response := responses.get(path)) or response.status != 200:
                self.put(prefix + path.name, path)

    def _upload_in_parts(self, client: S3Client, key: str, path: Path) -> None:
        # The CRT client, which boto3 prefers on some machines, bypasses botocore's event handlers.
        config = TransferConfig(max_concurrency=4, preferred_transfer_client="classic")
        with create_transfer_manager(client, config) as manager:
            manager.upload(str(path), self._bucket, self._prefix + key).result()

    def _build_put_request(self, key: str, data: bytes, conditions: dict[str, str] | None = None) -> DirectRequest:
        content_type = _CONTENT_TYPES.get(key.rpartition("/")[2], "application/octet-stream")
        headers = {"Content-Type": content_type, "Content-MD5": _compute_content_md5(io.BytesIO(data))}
        return DirectRequest("PUT", self._prefix + key, data, headers | (conditions or {}))

    def _put_bytes(self, key: str, data: bytes, conditions: dict[str, str] | None = None) -> bool:
        direct_request = self._build_put_request(key, data, conditions)
        if (response := self._direct_client.send(direct_request)) and response.status != 404:
            return response.status == 200
        request: dict[str, Any] = {**self._locate_object(key), "Body": data}
        request |= {header.replace("-", ""): value for header, value in direct_request.headers.items()}
        try:
            self._run_request(key, lambda client: client.put_object(**request))
        except _ConflictError:
            return False
        return True

    def create(self, key: str, data: bytes) -> bool:
        return self._put_bytes(key, data, {"If-None-Match": "*"})

    def update(self, key: str, transform: Callable[[bytes | None], bytes | None]) -> None:
        """Compare and swap. A 412 with an unchanged ETag means that the server rejects that ETag format."""
        rejections: Counter[str | None] = Counter()

        def compare_and_swap() -> None:
            current, etag = self._get_with_etag(key)
            if (data := transform(current)) is None:
                return
            if rejections[etag] == _MAX_REFUSED_UPDATES:
                condition = "If-Match with the current ETag, quoted or not" if etag else "If-None-Match for a new key"
                raise StoreError(f"{self.url}/{key}: the server refuses {condition}; conditional writes are required")
            quoted = self._quote_etags ^ (rejections[etag] % 2 == 1)
            with suppress(_MissingKeyError):
                if etag is None and self.create(key, data):
                    return
                if etag is not None and self._put_bytes(key, data, {"If-Match": etag if quoted else etag.strip('"')}):
                    self._quote_etags = quoted
                    return
            rejections[etag] += 1
            raise _ConflictError(f"{self.url}/{key}: other writers prevented an update for {_UPDATE_RETRY.timeout}s")

        call_with_retry(compare_and_swap, _UPDATE_RETRY, retry_on=_ConflictError)

    def delete(self, key: str) -> None:
        self._run_request(key, lambda client: client.delete_object(**self._locate_object(key)))

    def delete_prefix(self, prefix: str) -> None:
        # Not DeleteObjects, which needs a checksum that not every server accepts.
        with ThreadPoolExecutor(self.parallelism) as pool:
            for _ in pool.map(self.delete, self.keys(prefix), buffersize=4 * self.parallelism):
                pass

    def _iter_pages(self, prefix: str, **options: str) -> Iterator[Any]:
        request: dict[str, Any] = {"Bucket": self._bucket, "Prefix": self._prefix + prefix, **options}
        while True:
            page = self._run_request(prefix, lambda client: client.list_objects_v2(**request))
            yield page
            if not page["IsTruncated"]:
                return
            if page.get("NextContinuationToken") in (None, request.get("ContinuationToken")):
                raise StoreError(f"{self.url}/{prefix}: a truncated listing has no new continuation token")
            request["ContinuationToken"] = page["NextContinuationToken"]

    def keys(self, prefix: str) -> Iterator[str]:
        for page in self._iter_pages(prefix):
            yield from (item["Key"].removeprefix(self._prefix) for item in page.get("Contents", []))

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        for page in self._iter_pages(prefix):
            for item in page.get("Contents", []):
                modified = datetime.fromisoformat(item["LastModified"]).timestamp()
                yield ObjectInfo(item["Key"].removeprefix(self._prefix), item["Size"], modified)

    def list_directories(self, prefix: str) -> Iterator[str]:
        for page in self._iter_pages(prefix, Delimiter="/"):
            yield from (item["Prefix"].split("/")[-2] for item in page.get("CommonPrefixes", []))
