"""A store that reads through to another and never changes it."""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.store import Store
from evalfleet.store.directory import DirectoryStore
from evalfleet.store.listing import ObjectInfo


class OverlayStore:
    """Writes go to a temporary directory that is removed with this object. Deleting undoes only those."""

    def __init__(self, lower: Store) -> None:
        directory = tempfile.mkdtemp(dir=get_scratch_root(None))
        weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
        self._lower, self._upper = lower, DirectoryStore(Path(directory))
        self.url, self.parallelism = lower.url, lower.parallelism

    def _select_layer(self, key: str) -> Store:
        return self._upper if self._upper.exists(key) else self._lower

    def get(self, key: str) -> bytes | None:
        return self._select_layer(key).get(key)

    def download(self, key: str, target: Path) -> None:
        self._select_layer(key).download(key, target)

    def exists(self, key: str) -> bool:
        return self._select_layer(key).exists(key)

    def put(self, key: str, data: bytes | Path) -> None:
        self._upper.put(key, data)

    def put_files(self, prefix: str, files: Collection[Path]) -> None:
        self._upper.put_files(prefix, files)

    def create(self, key: str, data: bytes) -> bool:
        return not self._lower.exists(key) and self._upper.create(key, data)

    def update(self, key: str, transform: Callable[[bytes | None], bytes | None]) -> None:
        self._upper.update(key, lambda stored: transform(self._lower.get(key) if stored is None else stored))

    def delete(self, key: str) -> None:
        self._upper.delete(key)

    def delete_prefix(self, prefix: str) -> None:
        self._upper.delete_prefix(prefix)

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        yield from self._upper.list_objects(prefix)
        yield from (info for info in self._lower.list_objects(prefix) if not self._upper.exists(info.key))

    def keys(self, prefix: str) -> Iterator[str]:
        yield from self._upper.keys(prefix)
        yield from (key for key in self._lower.keys(prefix) if not self._upper.exists(key))

    def list_directories(self, prefix: str) -> Iterator[str]:
        yield from dict.fromkeys([*self._upper.list_directories(prefix), *self._lower.list_directories(prefix)])
