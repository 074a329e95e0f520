"""The layer beneath the readers: opening, decompression and decoding."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast
lazy import bz2
lazy import gzip
lazy import lzma
lazy import zipfile
lazy import zlib
lazy from compression import zstd

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import INVALID_CHARACTER, NOT_UTF8_MESSAGE, Source, format_columns
from evalfleet.settings import Limits, format_limit_error
lazy from evalfleet.filesystem.scratch import get_scratch_root

ZIP_SIGNATURE = b"PK\x03\x04"
_COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_SUFFIXES else path


def _open_file(path: Path) -> IO[bytes]:
    if not path.is_file():
        raise UsageError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    try:
        return path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, limits: Limits) -> str:
    with io.TextIOWrapper(_open_file(path), "utf-8-sig", "surrogateescape") as file:
        text = file.read(limits.max_row + 1)
    if len(text) > limits.max_row:
        raise UsageError(format_limit_error(str(path), limits, "max_row"))
    if INVALID_CHARACTER.search(text):
        raise UsageError(f"{path}: {NOT_UTF8_MESSAGE}")
    return text


def peek_bytes(stream: IO[bytes], size: int) -> bytes:
    head = stream.read(size)
    stream.seek(0)
    return head


@contextmanager
def open_decompressed(path: Path) -> Iterator[tuple[IO[bytes], str]]:
    """Yield the decompressed content of `path`, and the lower-case suffix of that content's name."""
    with ExitStack() as stack:
        file = stream = stack.enter_context(_open_file(path))
        signature, name = peek_bytes(file, 10), strip_compression_suffix(path)
        try:
            if signature.startswith(b"\x1f\x8b"):
                stream = cast(IO[bytes], gzip.open(file))  # noqa: SIM115
            elif signature.startswith(b"BZh") and signature.endswith(b"1AY&SY"):
                stream = bz2.open(file)  # noqa: SIM115
            elif signature.startswith(b"\xfd7zXZ\x00"):
                stream = lzma.open(file)  # noqa: SIM115
            elif signature.startswith(b"\x28\xb5\x2f\xfd"):
                stream = cast(IO[bytes], zstd.open(file))
            elif signature.startswith(ZIP_SIGNATURE) and (member := _open_zip_member(path, file)):
                stream, name = member, Path(member.name)
            else:
                file.seek(0)
            yield stack.enter_context(stream), name.suffix.lower()
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile) as error:
            raise UsageError(f"cannot read {path}, which may be truncated or corrupt: {error}") from None


def _open_zip_member(path: Path, file: IO[bytes]) -> IO[bytes] | None:
    """Open the only file of the archive. Return None if the archive is itself a workbook."""
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "[Content_Types].xml" in names:
        return None
    if len(names) != 1:
        raise UsageError(f"{path} holds {format_columns(names)}; extract it and name one file")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # encrypted, or an unsupported method
        raise UsageError(f"cannot read {path}: {error}") from None


@contextmanager
def open_random_access(source: Source, stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yield `stream` or, if it is being decompressed, a temporary copy in which seeking is fast."""
    if isinstance(stream, io.BufferedReader):
        yield stream
        return
    with tempfile.TemporaryFile(dir=get_scratch_root(None)) as copy:
        while chunk := stream.read(1 << 20):
            copy.write(chunk)
            if copy.tell() > source.limits.max_bundle:
                raise UsageError(format_limit_error(f"{source.path}, decompressed,", source.limits, "max_bundle"))
        copy.seek(0)
        yield copy


def iter_lines(source: Source, stream: IO[bytes]) -> Iterator[str]:
    max_bytes = source.limits.max_row
    with io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(max_bytes + 2), ""), 1):
            if INVALID_CHARACTER.search(line):
                raise source.create_error(f"line {number}", NOT_UTF8_MESSAGE)
            if len(line) > max_bytes // 4 and len(line.rstrip("\n").encode()) > max_bytes:
                raise source.create_size_error(f"line {number}")
            yield line.removeprefix("\ufeff")  # concatenated files keep their byte-order marks
