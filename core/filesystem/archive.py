"""Snapshot archives: a pax tar archive compressed with zstd, in which a character device marks a deletion."""

import os
import shutil
import tarfile
import tempfile
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from compression import zstd
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import IO, cast
from urllib.parse import quote, unquote

from evalfleet.errors import LimitError
from evalfleet.filesystem.scratch import get_scratch_root
from evalfleet.filesystem.trees import Entry, EntryKind, Extents

_TYPES: dict[EntryKind, bytes] = {
    "file": tarfile.REGTYPE,
    "directory": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "fifo": tarfile.FIFOTYPE,
    "deleted": tarfile.CHRTYPE,
}
_KINDS: dict[bytes, EntryKind] = {code: kind for kind, code in _TYPES.items()} | {tarfile.LNKTYPE: "file"}
# For entries with no mtime, so that equal content has an equal digest. Zip needs 1980 or later.
_FIXED_MTIME = 1_600_000_000
_XATTR_PREFIX = "LIBARCHIVE.xattr."


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # A new compressor clears a megabyte of tables, which takes longer than packing a small change.
        self.compressor = zstd.ZstdCompressor(level=3)


_thread_state = _ThreadState()


def enforce_size_limit(entries: Iterable[Entry], max_bytes: int, message: str) -> list[Entry]:
    """Return `entries` as a list. Raise `LimitError` if their archived size exceeds `max_bytes`."""
    accepted, size = [], 0
    for entry in entries:
        size += entry.data_size + tarfile.BLOCKSIZE
        if size > max_bytes:
            raise LimitError(message)
        accepted.append(entry)
    return accepted


def write_archive(entries: Iterable[Entry], path: Path) -> None:
    compressor = _thread_state.compressor
    with path.open("wb") as file:
        try:
            size = 0
            for block in _encode_entries(entries):
                size += len(block)
                file.write(compressor.compress(block))
            # Pad as `TarFile` does, so that an include has the digest that earlier versions recorded for it.
            file.write(compressor.compress(bytes(-size % tarfile.RECORDSIZE)))
        finally:
            end_of_frame = compressor.flush()  # also resets the compressor for the next archive
        file.write(end_of_frame)


def _encode_entries(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield the blocks of a tar archive. `TarFile` cannot write sparse files, so only its headers are used."""
    files: set[str] = set()
    for entry in entries:
        member = tarfile.TarInfo(entry.path)
        member.type, member.mode, member.linkname = _TYPES[entry.kind], entry.mode, entry.target
        mtime = _FIXED_MTIME if entry.mtime is None else entry.mtime
        member.mtime = int(mtime) if mtime == int(mtime) else mtime
        if entry.hard_link in files:
            member.type, member.linkname = tarfile.LNKTYPE, entry.hard_link
        elif entry.kind == "file":
            files.add(entry.path)
            member.size = sum(length for _, length in entry.get_extents())
            if entry.extents is not None:
                member.pax_headers = _create_sparse_headers(entry, member.size)
        if entry.owner:
            (member.uid, member.gid), member.uname = entry.owner, str(entry.owner[0])
        for name, value in (entry.xattrs or {}).items():
            member.pax_headers = {
                **member.pax_headers,
                _XATTR_PREFIX + quote(os.fsencode(name)): b64encode(value).decode(),
            }
        yield member.tobuf(encoding="utf-8")
        if member.size:
            remaining = member.size
            for _, chunk in entry.read_chunks():
                remaining -= len(chunk)
                yield chunk
            if remaining:
                raise OSError(f"{entry.path} changed size while it was being archived")
            yield bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _create_sparse_headers(entry: Entry, stored_size: int) -> dict[str, str]:
    """Return the headers of GNU sparse format 0.1. A last, empty extent marks the end of the file."""
    extents = [*entry.get_extents(), (entry.size, 0)]
    return {
        "GNU.sparse.numblocks": str(len(extents)),
        "GNU.sparse.map": ",".join(f"{offset},{length}" for offset, length in extents),
        "size": str(stored_size),  # readers apply these in order, so the real size must come last
        "GNU.sparse.size": str(entry.size),
    }


def read_archive(path: Path) -> Iterator[Entry]:
    """Yield the entries of an archive. The content of each is readable only until the next is yielded."""
    with ExitStack() as stack:
        tar = tarfile.TarFile(fileobj=stack.enter_context(zstd.open(path)), encoding="utf-8")
        layouts: dict[str, tuple[int, Extents | None]] = {}

        @cache
        def index_members() -> tuple[tarfile.TarFile, dict[str, tarfile.TarInfo]]:
            """Decompress to a seekable file, since a hard link's content precedes it in the stream."""
            copy = stack.enter_context(tempfile.TemporaryFile(dir=get_scratch_root(None)))
            with zstd.open(path) as stream:
                shutil.copyfileobj(stream, copy)
            copy.seek(0)
            seekable = tarfile.TarFile(fileobj=copy, encoding="utf-8")
            return seekable, {member.name: member for member in seekable}

        def open_link_target(name: str) -> IO[bytes]:
            seekable, members = index_members()
            return _open_member(seekable, members[name])

        while member := tar.next():
            entry = Entry(member.name, _KINDS[member.type], member.mode, member.mtime)
            if member.uname:
                entry.owner, entry.xattrs = (member.uid, member.gid), _read_xattrs(member) or None
            if member.islnk():
                entry.hard_link, entry.open = member.linkname, partial(open_link_target, member.linkname)
                entry.size, entry.extents = layouts[member.linkname]
            elif member.isreg():
                entry.size, entry.open = member.size, partial(_open_member, tar, member)
                entry.extents = cast(Extents, member.sparse)[:-1] if member.sparse else None
                layouts[entry.path] = entry.size, entry.extents
            else:
                entry.target = member.linkname
            yield entry
            # tarfile keeps every header, which for a large tree is most of a worker's memory.
            tar.members.clear()  # type: ignore[attr-defined]


def _read_xattrs(member: tarfile.TarInfo) -> dict[str, bytes]:
    headers = {key: value for key, value in member.pax_headers.items() if key.startswith(_XATTR_PREFIX)}
    return {
        unquote(key.removeprefix(_XATTR_PREFIX), errors="surrogateescape"): b64decode(value)
        for key, value in headers.items()
    }


def _open_member(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], tar.extractfile(member))
