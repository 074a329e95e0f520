"""The store interface, implemented by a local directory and by an S3 prefix."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Protocol

from evalfleet.errors import UsageError
from evalfleet.store.listing import ObjectInfo
lazy from evalfleet.store.directory import DirectoryStore
lazy from evalfleet.store.s3 import S3Store


class Store(Protocol):
    """Every write is atomic and durable. Keys are relative paths; prefixes end in a slash."""

    url: str
    parallelism: int
    """The number of concurrent calls that still improves throughput."""

    def get(self, key: str) -> bytes | None: ...

    def download(self, key: str, target: Path) -> None: ...

    def exists(self, key: str) -> bool: ...

    def put(self, key: str, data: bytes | Path) -> None: ...

    def put_files(self, prefix: str, files: Collection[Path]) -> None:
        """Store files under a new prefix, which nothing may refer to until this returns."""

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. False may also mean that an earlier attempt of this write succeeded."""

    def update(self, key: str, transform: Callable[[bytes | None], bytes | None]) -> None:
        """Atomically replace the value with `transform(value)`, unless that returns None."""

    def delete(self, key: str) -> None: ...

    def delete_prefix(self, prefix: str) -> None:
        """Delete every key under `prefix`. This is not atomic."""

    def keys(self, prefix: str) -> Iterator[str]:
        """Yield all keys under `prefix`, in no particular order."""

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield all objects under `prefix`, in no particular order. Raise `StoreError` rather than omit one."""

    def list_directories(self, prefix: str) -> Iterator[str]:
        """Yield the names of the directories directly under `prefix`."""


def open_store(url: str, retry_timeout: float = 30) -> Store:
    """Open a store and check that it is reachable. Later requests are retried for `retry_timeout` seconds."""
    if url.lower().startswith("s3://"):
        return S3Store(url, retry_timeout)
    if "://" in url:
        raise UsageError(f"--store {url}: give a directory or s3://bucket/prefix")
    return DirectoryStore(Path(url).expanduser())
