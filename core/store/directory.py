"""A store in a local directory."""

import os
import secrets
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from evalfleet.errors import CorruptDataError, StoreError, UsageError
from evalfleet.filesystem.scratch import hold_file_lock
from evalfleet.store.listing import ObjectInfo

_PARTIAL_PREFIX = ".partial-"


class DirectoryStore:
    parallelism = 1

    def __init__(self, root: Path) -> None:
        self.url = str(root.resolve())
        if root.exists() and not root.is_dir():
            raise UsageError(f"--store {root} is a file; give a directory or s3://bucket/prefix")

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (Path(self.url),)

    def _get_path(self, key: str) -> str:
        if ".." in key.split("/"):
            raise StoreError(f"'{key}' is outside the store")
        return f"{self.url}/{key}"

    def get(self, key: str) -> bytes | None:
        try:
            with open(self._get_path(key), "rb", buffering=0) as file:
                return file.read()
        except FileNotFoundError, NotADirectoryError:
            return None

    def download(self, key: str, target: Path) -> None:
        if not self.exists(key):
            raise CorruptDataError(f"{key} is missing from {self.url}")
        shutil.copyfile(self._get_path(key), target)

    def exists(self, key: str) -> bool:
        return os.path.isfile(self._get_path(key))

    def put(self, key: str, data: bytes | Path) -> None:
        self._write_atomically(key, data, os.replace)

    def create(self, key: str, data: bytes) -> bool:
        try:
            self._write_atomically(key, data, os.link)
        except FileExistsError:
            return False
        return True

    def put_files(self, prefix: str, files: Collection[Path]) -> None:
        with self._write_in_directory(self._get_path(prefix), prefix) as directory:
            for path in files:
                _write_new_file(directory + path.name, path)

    def _write_atomically(self, key: str, data: bytes | Path, publish: Callable[[str, str], None]) -> None:
        path = self._get_path(key)
        with self._write_in_directory(os.path.dirname(path), key) as directory:
            partial = f"{directory}/{_PARTIAL_PREFIX}{secrets.token_hex(8)}"
            try:
                _write_new_file(partial, data)
                publish(partial, path)
            finally:
                with suppress(OSError):
                    os.unlink(partial)

    @contextmanager
    def _write_in_directory(self, directory: str, key: str) -> Iterator[str]:
        """Create `directory`, and fsync it on exit."""
        try:
            if not os.path.isdir(directory):
                os.makedirs(directory, exist_ok=True)
            yield directory
            descriptor = os.open(directory, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if isinstance(error, FileExistsError) and self.exists(key):
                raise
            raise StoreError(f"cannot write {key} in {self.url}: {error.strerror}") from error

    def update(self, key: str, transform: Callable[[bytes | None], bytes | None]) -> None:
        directory = os.path.dirname(self._get_path(key))
        os.makedirs(directory, exist_ok=True)
        with hold_file_lock(directory):
            if (data := transform(self.get(key))) is not None:
                self.put(key, data)

    def delete(self, key: str) -> None:
        Path(self._get_path(key)).unlink(missing_ok=True)

    def delete_prefix(self, prefix: str) -> None:
        def ignore_missing(_function: object, path: str, error: BaseException) -> None:
            if not isinstance(error, FileNotFoundError):
                raise StoreError(f"cannot delete {path}: {error}") from error

        if os.path.islink(directory := self._get_path(prefix).rstrip("/")):
            os.unlink(directory)
        else:
            shutil.rmtree(directory, onexc=ignore_missing)

    def keys(self, prefix: str) -> Iterator[str]:
        for directory, _, names in os.walk(self._get_path(prefix).rstrip("/")):
            for name in names:
                if not name.startswith(_PARTIAL_PREFIX):
                    yield f"{directory}/{name}"[len(self.url) + 1 :]

    def list_objects(self, prefix: str) -> Iterator[ObjectInfo]:
        try:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self._get_path(prefix)) as entries:
                for entry in entries:
                    if entry.is_dir():
                        yield from self.list_objects(f"{prefix}{entry.name}/")
                    elif not entry.name.startswith(_PARTIAL_PREFIX):
                        with suppress(FileNotFoundError):  # deleted during the listing
                            status = entry.stat()
                            yield ObjectInfo(prefix + entry.name, status.st_size, status.st_mtime)
        except OSError as error:
            raise StoreError(f"cannot list {prefix} in {self.url}: {error.strerror}") from error

    def list_directories(self, prefix: str) -> Iterator[str]:
        with suppress(FileNotFoundError), os.scandir(self._get_path(prefix)) as entries:
            yield from (entry.name for entry in entries if entry.is_dir())


def _write_new_file(path: str, data: bytes | Path) -> None:
    with open(path, "xb") as file:
        if isinstance(data, bytes):
            file.write(data)
        elif os.path.getsize(data):
            with open(data, "rb", buffering=0) as source:
                shutil.copyfileobj(source, file)
        if file.tell():
            file.flush()
            os.fsync(file.fileno())
