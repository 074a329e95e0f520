"""Content-addressed blobs, and downloads verified by SHA-256."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from typing import IO

from evalfleet.errors import CorruptDataError
from evalfleet.store import Store, layout
from evalfleet.store.locks import wait_for_sweeps


def hash_file(path: Path) -> str:
    return hash_stream(path.open("rb", buffering=0))


def hash_stream(file: IO[bytes]) -> str:
    """Hash and close `file`. `hashlib.file_digest` is slower for small files, as it zeroes a large buffer."""
    digest = hashlib.sha256()
    with file:
        while chunk := file.read(1 << 16):
            digest.update(chunk)
    return digest.hexdigest()


def put_blob(store: Store, path: Path, *, run: str | None = None) -> str:
    """Store `path` unless it is stored, and return its digest. Pass `run` unless a start lock is held."""
    digest = hash_file(path)
    if not (claim_blobs(store, run, [digest]) if run else store.exists(layout.get_blob_key(digest))):
        store.put(layout.get_blob_key(digest), path)
    return digest


def claim_blobs(store: Store, run: str, digests: Collection[str]) -> bool:
    """Protect `digests` from garbage collection for as long as `run` is stored. Return whether they all exist."""
    for digest in digests:
        store.put(layout.get_run_key(run, layout.CLAIMS + digest), b"")
    wait_for_sweeps(store)  # one that is in progress may have missed these claims
    return all(store.exists(layout.get_blob_key(digest)) for digest in digests)


def download_verified(store: Store, key: str, digest: str, target: Path) -> Path:
    store.download(key, target)
    if hash_file(target) != digest:
        target.unlink()
        raise CorruptDataError(f"{key} in {store.url} is corrupt: it does not match its recorded digest")
    return target
