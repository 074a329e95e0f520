"""The bwrap arguments for one command's file system: a read-only root and a few private directories."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from evalfleet.environments.base import Mount, is_under
from evalfleet.filesystem.scratch import get_worker_uid
from evalfleet.sandbox.bubblewrap.namespace_pool import ROOT, SOURCES, NamespaceTemplate


class RootFileSystem:
    """An environment's root, which many commands share."""

    def __init__(self, mounts: list[Mount], home: str, scratch_root: Path) -> None:
        self.arguments = tuple(_format_mounts(mounts))
        self.scratch_prefix = f"{scratch_root}/"
        self.private_directories = "/tmp", "/var/tmp", "/dev/shm", "/run", home
        targets = [mount.target for mount in mounts if is_under(mount.target, self.private_directories)]
        self.shadowed_targets = [path for index, path in enumerate(targets) if not is_under(path, targets[:index])]


class MountTable:
    def __init__(self, root: RootFileSystem, mounts: list[Mount]) -> None:
        self._root, self._mounts = root, mounts
        self._private_mounts = [mount for mount in mounts if mount.target in root.private_directories]
        self._other_mounts = [mount for mount in mounts if mount.target not in root.private_directories]
        targets = {mount.target for mount in mounts}
        if not any(target.startswith("/run/") for target in targets):
            targets.add("/run")
        self._tmpfs_targets = [path for path in root.private_directories if path not in targets]
        self._tmpfs_targets += _list_hardware_directories()

    def build_standalone_arguments(self) -> list[str]:
        arguments = ["--dev", "/dev", *self._format_private_mounts(""), *self._root.arguments]
        return [*arguments, *_format_mounts(self._other_mounts), "--remount-ro", "/dev", "--remount-ro", "/"]

    def build_pooled_arguments(self) -> list[str]:
        """Return arguments for the same file system, for a bwrap that starts in the namespace of `build_template`."""
        arguments = ["--dev-bind", ROOT, "/", *self._format_private_mounts(SOURCES)]
        arguments += [word for path in self._root.shadowed_targets for word in ("--ro-bind-try", ROOT + path, path)]
        return arguments + _format_mounts(self._other_mounts, SOURCES)

    def build_template(self) -> NamespaceTemplate:
        root = self._root
        targets = [mount.target for mount in self._other_mounts if not mount.target.startswith("/run/")]
        directories = [word for target in ["/proc", *root.private_directories, *targets] for word in ("--dir", target)]
        sources = [mount.source for mount in self._mounts if mount.kind != "symlink"]
        sources = [source for source in sources if not source.startswith(root.scratch_prefix)]
        return NamespaceTemplate(("--dev", "/dev", *directories, *root.arguments), (root.scratch_prefix, *sources))

    def measure_tmpfs_bytes(self, processes: list[psutil.Process]) -> int:
        with suppress(OSError, IndexError):
            root = f"/proc/{processes[0].pid}/root"
            if not os.path.samefile(root, "/"):  # a sandbox that is still starting has the host's root
                return sum(shutil.disk_usage(root + target).used for target in self._tmpfs_targets)
        return 0

    def _format_private_mounts(self, source_prefix: str) -> list[str]:
        # Under root, a command owns the kernel settings in /proc even without capabilities.
        arguments = ["--proc", "/proc", *(["--ro-bind", "/proc/sys", "/proc/sys"] if get_worker_uid() == 0 else [])]
        arguments += [word for target in self._tmpfs_targets for word in ("--tmpfs", target)]
        return arguments + _format_mounts(self._private_mounts, source_prefix)


def _format_mounts(mounts: Iterable[Mount], source_prefix: str = "") -> list[str]:
    arguments = []
    for kind, source, target in mounts:
        sources = [] if kind == "tmpfs" else [source if kind == "symlink" else source_prefix + source]
        arguments += [f"--{kind}", *sources, target]
    return arguments


@cache
def _list_hardware_directories() -> list[str]:
    directories = [Path("/proc", name) for name in ("irq", "bus", "acpi", "scsi")] if get_worker_uid() == 0 else []
    return [str(directory) for directory in directories if any(directory.glob("*"))]
