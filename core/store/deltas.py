"""Archives that are stored as their difference from another archive, the reference.

A delta is a zstd skippable frame that holds the reference's digest, then a frame that was compressed with the
reference's tar stream as its prefix, as by `zstd --patch-from`. A reference is never a delta.
"""

import shutil
import struct
from compression import zstd
from pathlib import Path

from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified

_HEADER = struct.pack("<II", 0x184D2A5E, 64)
# A reference is held in memory. The window must span it, and as much of the archive again.
_MAX_REFERENCE_BYTES, _WINDOW_LOG = 1 << 28, 29


def write_delta(store: Store, archive: Path, reference_digest: str, target: Path) -> bool:
    """Write `archive` to `target` as a delta. Return False, and write nothing, if the reference is too large."""
    if (prefix := _load_prefix(store, reference_digest, target)) is None:
        return False
    options: dict[int, int] = {
        zstd.CompressionParameter.window_log: _WINDOW_LOG,
        zstd.CompressionParameter.enable_long_distance_matching: True,
    }
    with target.open("wb") as file:
        file.write(_HEADER + reference_digest.encode())
        with zstd.open(archive) as source, zstd.open(file, "wb", options=options, zstd_dict=prefix.as_prefix) as frame:
            shutil.copyfileobj(source, frame)
    return True


def download_archive(store: Store, digest: str, target: Path) -> Path:
    """Download the blob `digest` to `target` as a self-contained archive, whether or not it is a delta."""
    download_verified(store, layout.get_blob_key(digest), digest, target)
    with target.open("rb") as file:
        if file.read(len(_HEADER)) != _HEADER:
            return target
        target.unlink()  # `file` stays readable
        prefix = _load_prefix(store, file.read(64).decode(), target)
        assert prefix
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _WINDOW_LOG}
        with (
            zstd.open(file, options=options, zstd_dict=prefix.as_prefix) as source,
            zstd.open(target, "wb", level=-5) as archive,
        ):
            shutil.copyfileobj(source, archive)
    return target


def _load_prefix(store: Store, digest: str, temporary_path: Path) -> zstd.ZstdDict | None:
    with zstd.open(download_verified(store, layout.get_blob_key(digest), digest, temporary_path)) as stream:
        temporary_path.unlink()
        content = stream.read(_MAX_REFERENCE_BYTES + 1)
    return zstd.ZstdDict(content, is_raw=True) if len(content) <= _MAX_REFERENCE_BYTES else None
