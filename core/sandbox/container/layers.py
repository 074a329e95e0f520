"""The lower directories that are stacked on an image's own."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path

from evalfleet.filesystem.trees import Entry, extract_entries, prepend_ancestors
from evalfleet.images.base import LocalImage
from evalfleet.sandbox.container.filesystem import ImageFileSystem
from evalfleet.sandbox.container.ownership import get_host_owner
from evalfleet.sandbox.container.programs import CachedDirectoryGetter
from evalfleet.sandbox.container.runtime.init import HOSTNAME
from evalfleet.sandbox.listeners import PROXY_ADDRESS

_MOUNT_POINTS = ("dev", "proc", "sys")
_FILES = {
    "etc/hostname": f"{HOSTNAME}\n",
    "etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
}
_APT_DIRECTORY = "etc/apt/apt.conf.d"
# sudo and su drop the proxy variables.
_APT_SETTINGS = "".join(
    f'Acquire::{scheme}::Proxy "http://{PROXY_ADDRESS}";\n'
    + "".join(f'Acquire::{scheme}::Proxy::{host} "DIRECT";\n' for host in ("localhost", "127.0.0.1"))
    for scheme in ("http", "https")
)


def list_layer_directories(
    image: LocalImage, layers: Sequence[Path], get_cached_directory: CachedDirectoryGetter
) -> list[Path]:
    """Return the image's layers, one with the sandbox's mount points and network files, and then `layers`."""
    has_apt = any(os.path.lexists(directory / _APT_DIRECTORY) for directory in image.layer_directories)
    files = _FILES | ({f"{_APT_DIRECTORY}/00proxy": _APT_SETTINGS} if has_apt else {})
    directory = get_cached_directory(f"system-layer-{has_apt:d}", partial(write_system_layer, files))
    return [*image.layer_directories, directory / "layer", *layers]


def write_system_layer(files: dict[str, str], directory: Path) -> None:
    entries = [Entry(name, "directory", 0o755) for name in _MOUNT_POINTS]
    for path, text in files.items():
        entries += prepend_ancestors(Entry(path, "file", size=len(text), open=partial(BytesIO, text.encode())))
    (directory / "layer").mkdir()
    extract_entries(entries, directory / "layer", default_owner=get_host_owner(0, 0))


def unpack_layer(change: Iterable[Entry], lower_directories: Sequence[Path], target: Path) -> None:
    """Create the lower directory `target`, which applies `change` to `lower_directories`."""
    target.mkdir()
    with closing(ImageFileSystem(lower_directories, target)) as files:
        files.write_entries("/", change, (0, 0))
