"""Unpacking a layer into a lower directory for an overlay.

It runs in a chroot as the image's root, an unprivileged host user, so no path or link in a layer leads outside.
"""

import errno
import gzip
import hashlib
import os
import stat
import sys
import tarfile
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import suppress
from functools import partial
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import IO, cast

from evalfleet.errors import HarnessError, LimitError
from evalfleet.filesystem.trees import measure_disk_usage, remove_path
from evalfleet.images.user_namespace import ID_COUNT, become_root, run_in_namespace

_WHITEOUT_PREFIX, _OPAQUE_NAME = ".wh.", ".wh..wh..opq"
_OVERLAY_ATTRIBUTES = "user.overlay."
_PAX_ATTRIBUTE = "SCHILY.xattr."
_NOBODY = 65534
_CHUNK_BYTES = 1 << 20
# Charged for each entry, so that the size limit also bounds the number of inodes.
_ENTRY_BYTES = 1024
_MAX_MTIME = 1 << 33
_FORMAT_ERRORS = tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError, ValueError, RecursionError


def unpack_layer(archive: Path, target: Path, diff_id: str, max_bytes: int, check_stop: Callable[[], None]) -> int:
    """Create the directory `target` from `archive`, and return its size on disk.

    Raise `LimitError` past `max_bytes`, and `HarnessError` if the archive is invalid or does not match `diff_id`.
    """
    return run_in_namespace(partial(_unpack_in_chroot, archive, target, diff_id, max_bytes), check_stop)


def _unpack_in_chroot(archive: Path, target: Path, diff_id: str, max_bytes: int) -> int:
    with archive.open("rb") as file:
        reader = _HashingReader(_open_decompressor(file), max_bytes)
        os.umask(0o022)
        target.mkdir()
        os.chown(target, 0, 0)
        os.chroot(target)
        os.chdir("/")
        sys.meta_path.clear()  # from here on, an import would load the layer's code
        become_root()
        try:
            _extract_members(reader)
            while chunk := reader.read(_CHUNK_BYTES):
                if chunk.strip(b"\0"):  # tarfile takes a damaged header for the end of the archive
                    raise tarfile.ReadError("invalid header")
        except _FORMAT_ERRORS as error:
            raise HarnessError(f"it is not a valid tar archive, plain or in gzip or zstd ({error})") from None
    if f"sha256:{reader.digest.hexdigest()}" != diff_id:
        raise HarnessError("its content does not match the digest in the image's config")
    return measure_disk_usage("/")


def _open_decompressor(file: BufferedReader) -> BufferedIOBase:
    """Detect the compression from the content, since media types are often wrong."""
    magic = file.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b\x08"):
        return gzip.GzipFile(fileobj=file)
    is_skippable_frame = magic[1:] == b"\x2a\x4d\x18" and magic[0] >> 4 == 5
    return zstd.ZstdFile(file) if magic == b"\x28\xb5\x2f\xfd" or is_skippable_frame else file


class _HashingReader:
    """A stream that can seek only forward. tarfile's own stream mode copies its buffer for every header."""

    def __init__(self, source: BufferedIOBase, max_bytes: int) -> None:
        self._source, self._remaining_bytes, self._offset = source, max_bytes, 0
        self.digest = hashlib.sha256()

    def charge_bytes(self, count: int) -> None:
        self._remaining_bytes -= count
        if self._remaining_bytes < 0:
            raise LimitError

    def read(self, size: int) -> bytes:
        data = self._source.read(min(size, _CHUNK_BYTES))
        self.charge_bytes(len(data))
        self.digest.update(data)
        self._offset += len(data)
        return data

    def tell(self) -> int:
        return self._offset

    def seek(self, offset: int) -> None:
        while offset > self._offset and self.read(offset - self._offset):
            pass


def _extract_members(reader: _HashingReader) -> None:
    directory_times: dict[str, float] = {}
    with tarfile.TarFile(fileobj=cast(IO[bytes], reader), encoding="utf-8", stream=True) as archive:
        while member := archive.next():
            reader.charge_bytes(_ENTRY_BYTES)
            path = os.path.normpath("/" + member.name.lstrip("/"))
            try:
                _extract_member(archive, member, path)
            except gzip.BadGzipFile:
                raise
            except OSError as error:
                raise HarnessError(
                    f"cannot create {path[:200]!r}: {error.strerror}", temporary=error.errno == errno.ENOSPC
                ) from None
            if member.isdir():
                directory_times[path] = _get_mtime(member)
    for path, mtime in directory_times.items():
        with suppress(OSError):  # a later member replaced its parent
            os.utime(path, (mtime, mtime), follow_symlinks=False)


def _extract_member(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    parent, name = os.path.split(path)
    if not name and not member.isdir():
        raise NotADirectoryError(errno.ENOTDIR, "the root must be a directory")
    _create_directories(parent)
    if name.startswith(_WHITEOUT_PREFIX):
        _apply_whiteout(parent, name)
        return
    if member.ischr() or member.isblk():  # a user namespace cannot create devices, and a sandbox has its own /dev
        return
    existing_type = _get_file_type(path)
    if existing_type and not (member.isdir() and existing_type == stat.S_IFDIR):
        remove_path(path)
    if member.islnk():
        os.link(os.path.normpath("/" + member.linkname.lstrip("/")), path, follow_symlinks=False)
        return
    if member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path)
    elif not member.isdir():
        archive.makefile(member, path)
    elif existing_type != stat.S_IFDIR:
        os.mkdir(path)
        if existing_type == stat.S_IFCHR:
            _mark_opaque(path)
    _set_metadata(member, path)


def _create_directories(path: str) -> None:
    """Create the directories that a layer omits. One that replaces a whiteout hides the lower layers' content."""
    if os.path.isdir(path):
        return
    _create_directories(os.path.dirname(path))
    if is_whiteout := _get_file_type(path) == stat.S_IFCHR:
        os.unlink(path)
    os.mkdir(path)
    if is_whiteout:
        _mark_opaque(path)


def _apply_whiteout(parent: str, name: str) -> None:
    """A whiteout hides files of lower layers only."""
    hidden_name = name.removeprefix(_WHITEOUT_PREFIX)
    path = os.path.join(parent, hidden_name)
    if name == _OPAQUE_NAME:
        _mark_opaque(parent)
    elif hidden_name.startswith(_WHITEOUT_PREFIX) or hidden_name in ("", ".", ".."):
        return  # AUFS metadata, or no file
    elif (existing_type := _get_file_type(path)) is None:
        os.mknod(path, stat.S_IFCHR, 0)
    elif existing_type == stat.S_IFDIR:
        _mark_opaque(path)


def _mark_opaque(path: str) -> None:
    os.setxattr(path, f"{_OVERLAY_ATTRIBUTES}opaque", b"y")


def _get_file_type(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except FileNotFoundError:
        return None


def _get_mtime(member: tarfile.TarInfo) -> float:
    return max(0, min(member.mtime, _MAX_MTIME))


def _set_metadata(member: tarfile.TarInfo, path: str) -> None:
    # In this order, because chown clears the setuid bit and file capabilities.
    os.lchown(path, *(owner if 0 <= owner < ID_COUNT else _NOBODY for owner in (member.uid, member.gid)))
    if not member.issym():
        os.chmod(path, member.mode & 0o7777)
    for key, value in member.pax_headers.items():
        name = key.removeprefix(_PAX_ATTRIBUTE)
        if name != key and not name.startswith(_OVERLAY_ATTRIBUTES) and name.startswith(("user.", "security.cap")):
            with suppress(OSError):  # as on a symlink, or a file system without extended attributes
                os.setxattr(path, name, value.encode(errors="surrogateescape"), follow_symlinks=False)
    os.utime(path, (_get_mtime(member),) * 2, follow_symlinks=False)
